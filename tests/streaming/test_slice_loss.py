"""One slice's loss, gradient and time row, against dense sums and SciPy."""

import numpy as np
import pytest
from oracles import LOSS_TABLE, dense, draw
from scipy.optimize import minimize

from hpctensor.backends.choice import make_backend
from hpctensor.config import StreamConfig
from hpctensor.config.request import load_config
from hpctensor.problem.formulation import structure_of
from hpctensor.streaming.methods.gradient_steps import OnlineGCP
from hpctensor.streaming.model import SolvedSlice, StreamedTensor, StreamModel
from hpctensor.streaming.rows import cyclic_share
from hpctensor.streaming.slices import Slice, owns_cells
from hpctensor.streaming.time_row import solve_time_row
from hpctensor.tensor import Entries

pytestmark = pytest.mark.usefixtures("in_any_job")


def model_and_objective(x, name, comm, rng, absent="zero", key=0, **keys):
    config = load_config(x, {"rank": 3, "loss": LOSS_TABLE[name][0], **keys}, comm)
    tensor = StreamedTensor("x", absent, config.tensors["x"].loss, 1.0, 1.0, 1.0)
    factors = {mode: rng.uniform(0.2, 1, (rows, 3)) for mode, rows in zip("ab", x.shape, strict=True)}
    structure = structure_of(config, {"x": ("a", "t", "b")})
    own = {mode: cyclic_share(rows, comm) for mode, rows in factors.items()}
    model = StreamModel(structure, "t", [tensor], own, make_backend("numpy", "float64"), comm)
    model.select_rows()
    cells = np.nonzero((x != 0) | (absent == "missing"))
    piece = Slice(0, {"x": Entries(cells, x[cells])[owns_cells(cells, comm)]}, dict(zip("ab", x.shape, strict=True)))
    return model, model.objective_of(piece, key)


def wholes(model):
    return [model.distributed(n, model.factors[n]).whole() for n in model.spatial]


def brute_force(name, x, factors, row):
    return np.nansum(LOSS_TABLE[name][1](x, dense(factors, row)))


@pytest.mark.parametrize("absent", ["zero", "missing"])
@pytest.mark.parametrize("name", LOSS_TABLE)
def test_the_loss_gradient_and_time_row_are_those_of_the_dense_sum(name, absent, comm):
    rng, row = np.random.default_rng(0), np.array([0.5, 1.0, 0.3])
    x = draw(LOSS_TABLE[name][2], (7, 5), rng)
    x[2, 3] = np.nan
    model, objective = model_and_objective(x, name, comm, rng, absent)
    model.set_time_row(row)
    a, b = wholes(model)
    assert objective.losses(model.factors)[0] == pytest.approx(brute_force(name, x, [a, b], row), rel=1e-10)

    gradient = model.distributed(0, objective.loss_gradient(model.factors, [0])[model.layout.rows[0]]).whole()
    step = rng.normal(size=(7, 3))
    above, below = (brute_force(name, x, [a + move * step, b], row) for move in (1e-6, -1e-6))
    assert np.sum(gradient * step) == pytest.approx((above - below) / 2e-6, rel=1e-5)

    found = solve_time_row(objective, model, row)
    bounds = [(0 if model.tensors[0].loss.nonnegative else None, None)] * 3
    best = minimize(lambda s: brute_force(name, x, [a, b], s), found + 0.01, bounds=bounds)
    assert brute_force(name, x, [a, b], found) <= best.fun + 1e-5


@pytest.mark.parametrize("nonnegative", [False, True])
def test_the_time_row_heeds_penalties_and_bounds(nonnegative, comm):
    rng = np.random.default_rng(1)
    x = rng.normal(0.3, 1, (7, 5))
    model, objective = model_and_objective(x, "gaussian", comm, rng, ridge=0.1, l1=6.0, nonnegative=nonnegative)
    factors = wholes(model)

    def cost(s):
        return brute_force("gaussian", x, factors, s) + 0.1 * s @ s + 6 * abs(s).sum()

    found = solve_time_row(objective, model, np.ones(3))
    halves = [(0, None)] * 3 + [(0, 0 if nonnegative else None)] * 3
    best = minimize(lambda z: cost(z[:3] - z[3:]) + 12 * np.minimum(z[:3], z[3:]).sum(), np.zeros(6), bounds=halves)
    assert cost(found) <= best.fun + 1e-7 and (found == 0).any() and (not nonnegative or found.min() >= 0)


def test_sampled_zeros_are_unbiased(comm):
    x, row, estimates = draw("binary", (150, 140), np.random.default_rng(2), density=0.01), np.full(3, 0.1), []
    for key in range(12):
        model, objective = model_and_objective(x, "bernoulli", comm, np.random.default_rng(3), key=key)
        model.set_time_row(row)
        estimates.append(objective.losses(model.factors)[0])
    assert np.std(estimates) > 0
    assert np.mean(estimates) == pytest.approx(brute_force("bernoulli", x, wholes(model), row), rel=0.01)


def test_the_history_term_is_the_published_one(comm):
    rng = np.random.default_rng(4)
    model, _ = model_and_objective(np.ones((4, 3)), "gaussian", comm, rng)
    method = OnlineGCP(model, StreamConfig(mode="t", window=5, decay=0.5, history_weight=2.0), key=0)
    rows = rng.normal(size=(3, 3))
    method.initialize([SolvedSlice(number, row, None) for number, row in enumerate(rows)])
    old, now = wholes(model), SolvedSlice(3, rows[0], None)
    method._begin(now)
    a, b = (factor + rng.normal(size=factor.shape) for factor in old)
    model.factors.buffer[:] = model.layout.scatter([a, rows[:1], b])
    model.invalidate()
    gradient = method._gradient(now, model.objective_of(Slice(3, {}, {}), 0), 0)
    expected = sum(
        2 * 2.0 * 0.5 ** (3 - h) * (dense([a, b], row) - dense(old, row)) @ (b * row) for h, row in enumerate(rows)
    )
    np.testing.assert_allclose(model.distributed(0, gradient[model.layout.rows[0]]).whole(), expected)
