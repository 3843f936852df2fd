"""Expectations of planted series, from before and from both sides, and the calendar that places them."""

import numpy as np
import pandas as pd
import pytest

from hpctensor.expectation.backtest import forecast_series
from hpctensor.expectation.decomposition import leave_one_out
from hpctensor.expectation.smoothing import smoothed
from hpctensor.expectation.timeline import Timeline, bin_exposure

DAYS = np.arange(140)
TRUTH = 1000 * np.exp(0.01 * DAYS) * np.array([1, 1.2, 1, 1, 0.8, 0.3, 0])[DAYS % 7]


def texts(times):
    return np.array([time.isoformat() for time in times], object)


@pytest.mark.parametrize("sides", [1, 2])
def test_a_burst_and_gaps_bend_no_expectation_of_a_growing_week(sides):
    rng = np.random.default_rng(0)
    x = rng.poisson(TRUTH).astype(float)
    x[70:74] *= 30
    x[[30, 45, 46, 100]] = np.nan
    if sides == 1:
        expected = smoothed(x[:, None], np.array([True]), [7])[1][:, 0]
    else:
        expected, kept = np.full(140, np.nan), ~np.isnan(x)
        expected[kept] = leave_one_out(x[kept], DAYS[kept], [7], True, 1.0).mean
    assert np.nanmax(abs(expected - TRUTH)[21:] / np.sqrt(TRUTH + 1)[21:]) < 3


def test_a_lasting_change_is_learned_and_rare_events_keep_their_rate():
    rng = np.random.default_rng(1)
    series = np.column_stack([rng.poisson(np.where(np.arange(300) < 280, 1000, 3000)), rng.poisson(0.1, (300, 40))])
    expected = smoothed(series.astype(float), np.full(41, True), [])[0].expected()[0]
    assert expected[0] == pytest.approx(3000, rel=0.05) and expected[1:].mean() == pytest.approx(0.1, rel=0.25)


def test_a_step_is_forecast_alike_however_many_are_asked_for_and_the_backtest_is_of_that_forecast():
    series, is_positive = np.random.default_rng(2).poisson(TRUTH)[:, None].astype(float), np.array([True])
    short, long = (forecast_series(series, is_positive, [7], steps) for steps in (3, 100))
    np.testing.assert_array_equal(short.expected, long.expected[:3])
    np.testing.assert_allclose(short.intervals(0, 0.9), np.array(long.intervals(0, 0.9))[:, :3])
    earlier = forecast_series(series[: short.origins[-30]], is_positive, [7], 3)
    np.testing.assert_allclose(short.predicted[-30], earlier.expected)


@pytest.mark.parametrize(
    ("zone", "width"), [("Europe/Paris", "1h"), ("Australia/Lord_Howe", "15min"), ("America/Havana", "1d")]
)
def test_exposure_is_the_number_of_real_minutes_in_a_bin(zone, width):
    minutes = pd.date_range("2023-03-01", "2023-11-10", freq="min", tz=zone, inclusive="left").tz_localize(None)
    counts = pd.Series(1, minutes).resample(width.replace("d", "D")).sum()
    timeline, wanted = Timeline.of(texts(counts.index), width), counts / counts.median()
    np.testing.assert_allclose(timeline.exposure(timeline.positions, zone), wanted)
    assert bin_exposure(wanted.idxmax().isoformat(), width, zone) == wanted.max() > 1


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2019-01-31", periods=14, freq="ME"),
        pd.date_range("2019-03-31", periods=9, freq="QE"),
        pd.date_range("2019-01-01", periods=9, freq="MS") + pd.Timedelta(days=14),
        pd.date_range("2023-10-20", periods=20, tz="Europe/Paris").tz_convert("UTC"),
        pd.date_range("2023-10-28T20:00", periods=20, freq="h", tz="UTC"),
    ],
)
def test_the_next_labels_continue_a_calendar_with_a_gap(times):
    timeline = Timeline.of(texts(times[:-2].delete(3)))
    assert timeline.positions.tolist() == [0, 1, 2, *range(4, len(times) - 2)]
    assert [pd.Timestamp(label) for label in timeline.labels(timeline.following(2))] == list(times[-2:])


def test_a_morning_at_the_start_is_not_taken_for_growth_without_end():
    hours = np.arange(900)
    truth = 300 * np.exp(3 * np.sin(hours * np.pi / 12 - 2.5))
    series = np.random.default_rng(3).poisson(truth)[:, None].astype(float)
    smoother, expected = smoothed(series, np.array([True]), [24, 2016])
    np.testing.assert_allclose(expected[100:, 0], truth[100:], rtol=0.5)
    assert smoother.level.max() < 1e6


def test_series_that_stop_and_start_are_never_expected_far_above_their_peak():
    rng, hours = np.random.default_rng(4), np.arange(700)[:, None]
    is_on = np.cumsum(rng.random((700, 20)) < 0.01, axis=0) % 2
    series = rng.poisson(is_on * np.exp(3 + 4 * np.sin(hours * np.pi / 12)) * rng.lognormal(0, 1, (700, 20)))
    expected = smoothed(series.astype(float), np.full(20, True), [24, 168])[1]
    assert (expected[168:] <= 5 * np.maximum.accumulate(series)[168:] + 1e-9).all()


def test_a_whole_day_of_outage_is_not_absorbed_and_a_weekly_job_is_expected():
    hours = np.arange(672)
    truth = 150 * np.exp(np.sin(hours * np.pi / 12)) * np.where(hours % 168 == 3, 30, 1)
    x = np.random.default_rng(5).poisson(truth) * ((hours < 120) | (hours >= 144))
    expected = leave_one_out(x.astype(float), hours, [24, 168], True, 1.0).mean
    np.testing.assert_allclose(expected, truth, rtol=0.25)
