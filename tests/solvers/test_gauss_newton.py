import numpy as np
import pytest
from oracles import dense, planted
from rigs import Rig

import hpctensor as ht
from hpctensor.solvers.gauss_newton import Curvature


@pytest.mark.usefixtures("in_any_job")
def test_the_matrix_is_that_of_the_dense_jacobian(comm):
    rng, days = np.random.default_rng(0), {"name": "day", "every": "1d"}
    tensors = {
        "x": {"data": rng.normal(size=(4, 3, 5)), "modes": ["a", "b", days | {"from": "2023-01-01"}], "weight": 2},
        "y": {"data": rng.normal(size=(4, 6)), "modes": [days | {"from": "2023-01-04"}, "c"], "weight": 0.5},
    }
    rig = Rig({"tensors": tensors}, comm, ridge=0.3)
    factors = rig.random_factors(rng)
    point = rig.objective.evaluate(rig.scatter(factors))
    curvature = Curvature(rig.objective, point)

    def in_full(coefficients):
        buffer = np.zeros_like(point.x)
        for segment, own in zip(rig.layout.segments, coefficients, strict=True):
            buffer[segment.rows] = np.hstack([point.x[segment.rows], point.gradient[segment.rows]]) @ own
        return np.concatenate(rig.gather(buffer)).ravel()

    def weighted_models(unknowns):
        a, b, day, c = np.split(unknowns.reshape(-1, 3), [4, 7, 14])
        return np.concatenate([2**0.5 * dense([a, b, day[:5]]).ravel(), 0.5**0.5 * dense([day[3:], c]).ravel()])

    at = np.concatenate(factors).ravel()
    jacobian = np.array([weighted_models(at + move) - weighted_models(at) for move in np.eye(len(at))]).T
    left, right = rng.normal(size=(2, *curvature.gradient.shape))
    expected = 2 * (jacobian.T @ jacobian + 0.3 * np.eye(len(at))) @ in_full(right)
    np.testing.assert_allclose(in_full(curvature.times(right)), expected, rtol=1e-9, atol=1e-9)
    assert curvature.dot(left, right) == pytest.approx(in_full(left) @ in_full(right))


@pytest.mark.slow
def test_it_crosses_swamps_in_far_fewer_passes_than_lbfgs(backend_name):
    passes = np.zeros(2)
    for rng in map(np.random.default_rng, range(1, 7)):
        truth = [rng.normal(size=(rows, 1)) + 0.3 * rng.normal(size=(rows, 3)) for rows in (15, 14, 13)]
        newton, lbfgs = (ht.fit(dense(truth), 3, method=m, starts=1, backend=backend_name) for m in ("auto", "lbfgs"))
        assert newton.summary["solver"]["method"] == "gauss_newton" and newton.status == "converged"
        assert newton.summary["tensors"]["x"]["fit"] > lbfgs.summary["tensors"]["x"]["fit"] - 1e-4
        passes += newton.summary["passes"], lbfgs.summary["passes"]
    assert passes[0] < passes[1] / 2


@pytest.mark.parametrize("settings", [{"nonnegative": True}, {"l1": 1}, {"loss": "poisson"}, {"absent": "missing"}])
def test_it_is_chosen_and_allowed_only_where_it_applies(settings):
    x = ht.Share(np.array([[0, 0], [1, 1], [1, 0]]), np.ones(3), (2, 3))
    assert ht.fit(x, 1, **settings).summary["solver"]["method"] == "lbfgs"
    with pytest.raises(ht.InputError, match="gauss_newton is for the gaussian loss"):
        ht.fit(x, 1, method="gauss_newton", **settings)


def test_auto_keeps_lbfgs_where_the_rank_is_high_for_the_data():
    x = dense(planted((9, 8, 7), 2, np.random.default_rng(2)))
    assert ht.fit(x, 20, starts=1, max_iterations=1).summary["solver"]["method"] == "lbfgs"
