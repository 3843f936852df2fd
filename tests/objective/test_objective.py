"""The objective against dense sums, its gradient against finite differences, and samples against both."""

import numpy as np
import pytest
from oracles import LOSS_TABLE, dense, draw
from rigs import Rig

from hpctensor import Share

pytestmark = pytest.mark.usefixtures("in_any_job")

SHAPE = 7, 5, 11


def check_gradient(rig, factors, rng):
    x = rig.unknowns(factors)
    gradient = rig.gather(rig.objective.evaluate(x).gradient)
    for _ in range(2):
        direction = [rng.normal(size=factor.shape) * (factor != 0) for factor in factors]
        above, below = (rig.objective.evaluate(x + step * rig.scatter(direction)).value for step in (1e-6, -1e-6))
        slope = sum((g * d).sum() for g, d in zip(gradient, direction, strict=True))
        assert slope == pytest.approx((above - below) / 2e-6, rel=1e-5, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("holes", ["none", "nan", "absent"])
@pytest.mark.parametrize("name", LOSS_TABLE)
def test_every_loss_equals_its_dense_sum_and_has_its_gradient(comm, backend_name, name, holes):
    loss, formula, kind = LOSS_TABLE[name]
    rng = np.random.default_rng(3)
    x = draw(kind, SHAPE, rng)
    x[2] *= kind == "positive"
    x[rng.random(SHAPE) < 0.2 * (holes != "none")] = np.nan
    rig = Rig(x, comm, backend_name, loss=loss, absent="missing" if holes == "absent" else "zero")
    factors = rig.random_factors(rng)
    expected = np.nansum(formula(x, dense(factors)))
    assert rig.objective.evaluate(rig.unknowns(factors)).value == pytest.approx(expected, rel=1e-11)
    assert rig.objective.floor <= expected
    check_gradient(rig, factors, rng)


@pytest.mark.parametrize("exchange", ["allreduce", "alltoallv"])
def test_coupled_tensors_with_their_own_losses_weights_and_penalties(comm, backend_name, exchange):
    rng = np.random.default_rng(4)
    counts, weather, tied = draw("counts", SHAPE, rng), draw("real", (7, 4), rng), draw("binary", (5, 11), rng)
    weather[3, 1] = np.nan
    tensors = {
        "counts": {"data": counts, "modes": ["a", "b", "c"], "loss": "poisson", "weight": 0.5},
        "weather": {"data": weather, "modes": ["a", "d"], "weight": 3},
        "tied": {"data": tied, "modes": ["b", "c"], "loss": "bernoulli", "weight": 2},
    }
    rig = Rig({"tensors": tensors}, comm, backend_name, exchange=exchange, ridge=0.3, l1={"a": 0.7})
    a, b, c, counts_weights, d, tied_weights = factors = rig.random_factors(rng)
    counts_weights[:] = tied_weights[:] = 1
    expected = (
        0.5 * LOSS_TABLE["poisson"][1](counts, dense([a, b, c])).sum()
        + 3 * np.nansum((weather - a @ d.T) ** 2)
        + 2 * LOSS_TABLE["bernoulli"][1](tied, b @ c.T).sum()
        + 0.3 * sum((factor**2).sum() for factor in (a, b, c, d))
        + 0.7 * a.sum()
    )
    assert [factor.nonnegative for factor in rig.layout.factors] == [True, True, True, True, False, True]
    assert rig.objective.evaluate(rig.unknowns(factors)).value == pytest.approx(expected, rel=1e-11)
    check_gradient(rig, factors, rng)


def test_unpenalised_modes_cannot_absorb_the_scale(comm):
    rng = np.random.default_rng(5)
    x = draw("real", SHAPE, rng)
    rig = Rig(x, comm, nonnegative=True, l1={"mode0": 2.0}, ridge={"mode0": 0.5})
    a, b, c = factors = rig.random_factors(rng)
    carried = a * np.linalg.norm(b, axis=0) * np.linalg.norm(c, axis=0)
    expected = ((x - dense(factors)) ** 2).sum() + 2 * carried.sum() + 0.5 * (carried**2).sum()
    for gauge in (factors, [a / 100, b * 25, c * 4]):
        assert rig.objective.evaluate(rig.unknowns(gauge)).value == pytest.approx(expected, rel=1e-11)
    check_gradient(rig, factors, rng)


def assert_unbiased(draws, expected):
    errors = abs(np.mean(draws, axis=0) - expected)
    standard_errors = np.std(draws, axis=0) / len(draws) ** 0.5
    assert (errors <= 4.5 * standard_errors + 1e-9).all()
    assert np.linalg.norm(standard_errors) < 0.03 * np.linalg.norm(expected), "too noisy to prove anything"


@pytest.mark.slow
@pytest.mark.parametrize("holes", ["none", "nan", "absent"])
@pytest.mark.parametrize("sampling", ["stratified", "semi_stratified"])
@pytest.mark.parametrize("name", LOSS_TABLE)
def test_sampled_gradients_are_unbiased(comm, name, sampling, holes):
    rig, x = sampled_rig(comm, name, sampling, holes, "numpy")
    solver = rig.solver()
    draws = [rig.backend.to_host(solver.sampled_gradient(x, key)[0]) for key in range(200)]
    exact = rig.backend.to_host(rig.objective.evaluate(x).gradient)
    assert_unbiased(np.concatenate(comm.allgather(np.array(draws)), axis=1), np.concatenate(comm.allgather(exact)))


@pytest.mark.parametrize("sampling", ["stratified", "semi_stratified"])
@pytest.mark.parametrize("name", ["bernoulli", "huber"])
def test_compiled_sampled_gradients_equal_the_reference(comm, name, sampling, fast_backend):
    def gradient(backend):
        rig, x = sampled_rig(comm, name, sampling, "nan", backend)
        return np.concatenate(rig.gather(rig.solver().sampled_gradient(x, 1)[0]))

    np.testing.assert_allclose(gradient(fast_backend), gradient("numpy"), rtol=1e-9, atol=1e-9)


def sampled_rig(comm, name, sampling, holes, backend):
    loss, _, kind = LOSS_TABLE[name]
    rng, shape = np.random.default_rng(6), (14, 12, 17)
    x = draw(kind, shape, rng)
    # A corner with no zeros, so that some process's block may have none.
    x[:, :, :6] = draw(kind, (14, 12, 6), rng, density=1)
    x[rng.random(shape) < 0.4 * (holes != "none")] = np.nan
    sizes = {"nonzero_samples": 800} | (
        {"zero_samples": 5000, "sampling": sampling} if holes != "absent" and kind != "positive" else {}
    )
    absent = "missing" if holes == "absent" else "zero"
    rig = Rig(x, comm, backend, loss=loss, absent=absent, method="adam", **sizes)
    size = 0.5 if rig.objective.terms[0].loss.nonnegative else 1.4 if name == "poisson_log" else 2.5
    return rig, rig.unknowns([factor * size for factor in rig.random_factors(rng)])


@pytest.mark.slow
def test_a_least_squares_tensor_is_sampled_fairly_beside_one_that_needs_sampling(comm):
    rng, shape = np.random.default_rng(8), (40, 300, 400)
    tensors = {
        "rare": {"data": Share([[0, 0, 0], [39, 299, 399]], [float(comm.is_root)] * 2, shape), "loss": "bernoulli"},
        "dense": {"data": draw("real", (40, 30), rng, density=0.05), "modes": ["mode0", "other"]},
    }
    rig = Rig({"tensors": tensors}, comm, exchange="alltoallv")
    x, solver = rig.unknowns(rig.random_factors(rng)), rig.solver()
    assert rig.settings.method == "adam"
    draws = [rig.gather(solver.sampled_gradient(x, key)[0])[-1] for key in range(100)]
    assert_unbiased(draws, rig.gather(rig.objective.evaluate(x).gradient)[-1])


def test_a_fixed_sample_estimates_the_loss(comm, fast_backend):
    rng = np.random.default_rng(7)
    x = draw("binary", SHAPE, rng)
    x[rng.random(SHAPE) < 0.2] = np.nan
    rig = Rig(x, comm, fast_backend, loss="bernoulli", method="lbfgs", zeros="sample", zero_samples=200_000)
    factors = rig.random_factors(rng)
    expected = np.nansum(LOSS_TABLE["bernoulli"][1](x, dense(factors)))
    value = rig.objective.evaluate(rig.unknowns(factors)).value
    assert value == pytest.approx(expected, rel=3e-3) and value != pytest.approx(expected, rel=1e-9)
    check_gradient(rig, factors, rng)
