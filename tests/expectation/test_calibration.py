"""The empirical null, judged by how often it rejects draws from known laws."""

import numpy as np
import pytest
from scipy.stats import poisson

from hpctensor.expectation.calibration import (
    EmpiricalNull,
    Residuals,
    combined,
    size_p_values,
    stratified,
    total_residuals,
    two_sided,
)

RNG = np.random.default_rng


@pytest.mark.parametrize("count", [12, 200])
@pytest.mark.parametrize(("mean", "shape"), [(0.3, None), (500, None), (500, 200), (50, 1)])
def test_counts_are_rejected_no_more_often_than_is_said(count, mean, shape):
    rng, size = RNG(0), (count, 20_000 // count)
    x = rng.poisson(mean * (rng.gamma(shape, 1 / shape, size) if shape else np.ones(size)))
    residuals = total_residuals(x, np.full(size, float(mean)), True, True)
    p = two_sided(residuals, residuals)
    assert (p < 0.01).mean() < 0.012 and 0.01 < (p < 0.1).mean() < 0.11 and (p.min(axis=0) < 0.05 / count).mean() < 0.08


def test_with_no_excess_the_score_is_that_of_the_poisson_law():
    x, mean = np.array([9.0, 15, 40]), np.array([2.0, 6, 20])
    null = EmpiricalNull(np.zeros(1), np.zeros(1), np.array([10**9]))
    expected = poisson.sf(x, mean) + poisson.pmf(x, mean) / 2
    np.testing.assert_allclose(null.p_values(total_residuals(x, mean, True, True)), expected, rtol=0.01)


def test_a_tenth_of_outliers_do_not_hide_each_other():
    x = RNG(1).poisson(100.0, 200)
    x[:20] *= 3
    residuals = total_residuals(x, np.full(200, 100.0), True, True)
    assert np.flatnonzero(two_sided(residuals, residuals) < 1e-4).tolist() == list(range(20))


def test_busy_rows_are_not_judged_by_the_noise_of_idle_ones():
    rng, mean = RNG(2), np.where(np.arange(700) % 7 < 6, 0.01, 1000.0)
    residuals = total_residuals(rng.poisson(mean * rng.gamma(20, 1 / 20, 700)), mean, True, True)
    assert stratified(two_sided, residuals, mean).min() > 1e-3 > 1e-6 > two_sided(residuals, residuals).min()


@pytest.mark.parametrize("count", [100, 5000])
def test_the_largest_of_a_power_law_is_no_outlier(count):
    sizes = np.floor(1 + RNG(3).pareto(1.1, (60, count)))
    least = [size_p_values(total_residuals(x, np.full(count, np.median(x)), True, True)).min() for x in sizes]
    assert np.mean(np.array(least) < 0.05 / count) <= 0.1


def test_combined_p_values_are_uniform_whatever_is_missing():
    first, second = RNG(4).random((2, 20_000, 5))
    first[::2, 1:] = second[::3] = np.nan
    p, statistic = combined(first, second)
    np.testing.assert_allclose(np.quantile(p, [0.01, 0.1, 0.5]), [0.01, 0.1, 0.5], rtol=0.15)
    assert (statistic[::3] < 5).all() and combined(np.full((1, 2), np.nan))[1] == -1
    assert np.isnan(two_sided(*[Residuals(np.arange(5.0), np.ones(5))] * 2)).all()
