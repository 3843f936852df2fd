"""One slice's loss, gradient and time row, against dense sums and SciPy."""

import numpy as np
import pytest
from oracles import LOSS_TABLE, dense, draw
from scipy.optimize import minimize

from hpctensor.backends.choice import make_backend
from hpctensor.fitting.request import load_config
from hpctensor.streaming.basis import Basis, Member
from hpctensor.streaming.histories import ModelWindow
from hpctensor.streaming.slices import homes
from hpctensor.streaming.temporal import solve_time_row
from hpctensor.streaming.terms import Term
from hpctensor.streaming.updater import Seen
from hpctensor.tensor import Entries

pytestmark = pytest.mark.usefixtures("in_any_job")


def term_of(x, name, comm, rng, absent="zero", ridge=0.0, l1=0.0, key=0):
    loss = load_config(x, {"rank": 3, "loss": LOSS_TABLE[name][0]}, comm).tensors["x"].loss
    member = Member("x", ("a", "b"), absent, loss, 1.0, np.ones(3), 1.0, 1.0)
    factors = {mode: rng.uniform(0.2, 1, (rows, 3)) for mode, rows in zip("ab", x.shape, strict=True)}
    basis = Basis({"x": member}, factors, set(), ridge, l1, make_backend("numpy", "float64"), comm)
    cells = np.nonzero((x != 0) | (absent == "missing"))
    entries = Entries(cells, x[cells])[homes(cells, comm) == comm.index]
    return Term(member, entries, x.shape, key, basis), basis


def brute_force(name, x, basis, row):
    return np.nansum(LOSS_TABLE[name][1](x, dense(list(basis.factors.values()), row)))


@pytest.mark.parametrize("absent", ["zero", "missing"])
@pytest.mark.parametrize("name", LOSS_TABLE)
def test_the_loss_gradient_and_time_row_are_those_of_the_dense_sum(name, absent, comm):
    rng = np.random.default_rng(0)
    x = draw(LOSS_TABLE[name][2], (7, 5), rng)
    x[2, 3] = np.nan
    (term, basis), row = term_of(x, name, comm, rng, absent), np.array([0.5, 1.0, 0.3])
    assert comm.sum([term.loss(row)])[0] == pytest.approx(brute_force(name, x, basis, row), rel=1e-10)

    gradient, step = np.zeros((7, 3)), rng.normal(size=(7, 3))
    term.add_gradient(row, {"a": gradient}, 1.0)
    ends = []
    for move in (1e-6, -2e-6, 1e-6):
        basis.factors["a"] += move * step
        ends.append(brute_force(name, x, basis, row))
    assert np.sum(comm.sum(gradient) * step) == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-5)

    nonnegative = term.member.loss.nonnegative
    found = solve_time_row([term], row, nonnegative, basis)
    bounds = [(0 if nonnegative else None, None)] * 3
    best = minimize(lambda s: brute_force(name, x, basis, s), found + 0.01, bounds=bounds)
    assert brute_force(name, x, basis, found) <= best.fun + 1e-5


@pytest.mark.parametrize("nonnegative", [False, True])
def test_the_time_row_heeds_penalties_and_bounds(nonnegative, comm):
    rng = np.random.default_rng(1)
    x = rng.normal(0.3, 1, (7, 5))
    term, basis = term_of(x, "gaussian", comm, rng, ridge=0.1, l1=6.0)

    def cost(s):
        return brute_force("gaussian", x, basis, s) + 0.1 * s @ s + 6 * abs(s).sum()

    found = solve_time_row([term], np.ones(3), nonnegative, basis)
    halves = [(0, None)] * 3 + [(0, 0 if nonnegative else None)] * 3
    best = minimize(lambda z: cost(z[:3] - z[3:]) + 12 * np.minimum(z[:3], z[3:]).sum(), np.zeros(6), bounds=halves)
    assert cost(found) <= best.fun + 1e-7 and (found == 0).any() and (not nonnegative or found.min() >= 0)


def test_sampled_zeros_are_unbiased(comm):
    x, row = draw("binary", (150, 140), np.random.default_rng(2), density=0.01), np.full(3, 0.1)
    terms = [term_of(x, "bernoulli", comm, np.random.default_rng(3), key=key) for key in range(12)]
    estimates = comm.sum([term.loss(row) for term, _ in terms])
    assert estimates.std() > 0
    assert estimates.mean() == pytest.approx(brute_force("bernoulli", x, terms[0][1], row), rel=0.01)


def test_the_history_term_is_the_published_one(comm):
    rng = np.random.default_rng(4)
    _, basis = term_of(np.ones((4, 3)), "gaussian", comm, rng)
    window, rows = ModelWindow(basis, 5, 0.5, key=0, weight=2.0), rng.normal(size=(3, 3))
    for number, row in enumerate(rows):
        window.remember(Seen(number, row, None), None)
    old, now = [factor.copy() for factor in basis.factors.values()], Seen(3, rows[0], None)
    window.begin(now)
    for factor in basis.factors.values():
        factor += rng.normal(size=factor.shape)
    gradients = {mode: np.zeros_like(factor) for mode, factor in basis.factors.items()}
    window.add_gradient(now, [], 0, gradients)
    a, b = basis.factors.values()
    expected = sum(
        2 * 2.0 * 0.5 ** (3 - h) * (dense([a, b], row) - dense(old, row)) @ (b * row) for h, row in enumerate(rows)
    )
    np.testing.assert_allclose(comm.sum(gradients["a"]), expected)
