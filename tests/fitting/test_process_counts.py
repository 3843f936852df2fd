"""A job gives the answer that one process gives."""

import numpy as np
import pytest
from oracles import LOSS_TABLE, draw, reconstruct

import hpctensor as ht

pytestmark = pytest.mark.mpi

TEN = {"max_iterations": 10, "tolerance": 0, "seed": 3}


def alone(*arguments, **settings):
    from mpi4py import MPI

    return ht.fit(*arguments, comm=MPI.COMM_SELF, backend="numpy", **settings)


def assert_same(model, reference):
    assert len(model.history["objective"]) == 10
    np.testing.assert_allclose(model.history["objective"], reference.history["objective"], rtol=1e-8)
    for name in model.weights:
        np.testing.assert_allclose(reconstruct(model, name), reconstruct(reference, name), atol=1e-5)


@pytest.mark.parametrize("exchange", ["allreduce", "alltoallv"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"starts": 1, "init": "random", "ridge": 1},
        {"starts": 1, "nonnegative": ["a"], "l1": {"b": 1e-3}},
        {"starts": 1, "method": "als"},
        {"starts": 1, "method": "gauss_newton"},
        {"starts": 1, "method": "lbfgs"},
    ],
    ids=["default", "random", "bounds", "als", "gauss_newton", "lbfgs"],
)
def test_coupled_least_squares(backend_name, exchange, settings):
    rng = np.random.default_rng(0)
    tensors = {
        "x": {"data": draw("counts", (13, 17, 11), rng, 0.1), "modes": ["a", "b", "c"], "weight": 1},
        "y": {"data": draw("real", (7, 13), rng), "modes": ["d", "a"], "weight": 2},
    }
    model = ht.fit({"tensors": tensors}, 3, backend=backend_name, exchange=exchange, **TEN, **settings)
    assert_same(model, alone({"tensors": tensors}, 3, **TEN, **settings))


@pytest.mark.parametrize("name", LOSS_TABLE)
def test_every_loss_with_missing_cells(fast_backend, name):
    loss, _, kind = LOSS_TABLE[name]
    rng = np.random.default_rng(1)
    x = draw(kind, (7, 5, 11), rng)
    x[rng.random(x.shape) < 0.1] = np.nan
    settings = {"loss": loss, "starts": 1, **TEN}
    assert_same(ht.fit(x, 3, backend=fast_backend, exchange="alltoallv", **settings), alone(x, 3, **settings))


def test_each_process_may_bring_its_own_share(comm):
    x = draw("counts", (7, 5, 11), np.random.default_rng(2))
    cells = np.argwhere(x)[comm.index :: comm.size]
    assert_same(ht.fit(ht.Share(cells, x[tuple(cells.T)], x.shape), 3, starts=1, **TEN), alone(x, 3, starts=1, **TEN))


def test_a_sampled_fit_agrees_statistically(fast_backend):
    x = draw("binary", (7, 5, 11), np.random.default_rng(3))
    settings = {"loss": "bernoulli", "starts": 1}
    model = ht.fit(x, 1, method="adam", backend=fast_backend, epoch_steps=30, **settings)
    assert model.history["objective"][-1] == pytest.approx(alone(x, 1, **settings).history["objective"][-1], rel=1e-3)
