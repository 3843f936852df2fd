"""What holds for every constraint. A new one needs a line in `PROXES` or `PENALTIES`, and one in `shaped.SHAPES`."""

from functools import partial

import numpy as np
import pytest
from oracles import LOSS_TABLE, dense, draw, match_score, reconstruct
from rigs import Rig
from scipy.optimize import minimize
from shaped import SHAPES, NearNeighbours, Rising, planted_case

import hpctensor as ht
from hpctensor.cp.constraints import (
    CONSTRAINTS,
    L1,
    Between,
    GroupL1,
    Nonnegative,
    Orthogonal,
    Simplex,
    TotalVariation,
    Unimodal,
)
from hpctensor.cp.structure import Factor

ROWS, RANK = 5, 2
UP = np.diff(np.eye(ROWS), axis=0)


def sizes(of):
    """A sum of absolute values, as a smooth problem: extra unknowns that lie above each of them."""
    return lambda a, extra: [extra[: of(a).size] - of(a).ravel(), extra[: of(a).size] + of(a).ravel()]


def peaked(peaks):
    return lambda a, _: [(UP @ a * np.where(np.arange(ROWS - 1)[:, None] < peaks, 1, -1)).ravel()]


def within(low, high):
    return lambda a, _: [a.ravel() - low, high - a.ravel()]


def row_norms(a, extra):
    return [extra[:ROWS] - np.sqrt(np.square(a).sum(axis=1) + 1e-14)]


def equal(of):
    return lambda a, _: [of(a).ravel() + 1e-9, 1e-9 - of(a).ravel()]


ANY_PEAKS = [[peaked(np.array(peaks))] for peaks in np.ndindex(*[ROWS] * RANK)]
JUMPS = sizes(lambda a: UP @ a)
# The constraints; and sets of inequalities, of which any one may hold. Each extra unknown costs 0.4.
PROXES = {
    "nonnegative": ([Nonnegative()], [[within(0, 99)]]),
    "between": ([Between((-0.2, 0.5))], [[within(-0.2, 0.5)]]),
    "l1": ([L1(0.4), Between((-1, 0.5))], [[sizes(lambda a: a), within(-1, 0.5)]]),
    "total_variation": ([TotalVariation(0.4)], [[JUMPS]]),
    "total_variation, between": ([TotalVariation(0.4), Between((0, 0.5))], [[JUMPS, within(0, 0.5)]]),
    "total_variation, l1": ([TotalVariation(0.4), L1(0.4)], [[sizes(lambda a: np.vstack([UP @ a, a]))]]),
    "unimodal": ([Unimodal()], ANY_PEAKS),
    "unimodal, between": ([Unimodal(), Between((0, 0.5))], [[*each, within(0, 0.5)] for each in ANY_PEAKS]),
    "simplex": ([Simplex("rows"), Nonnegative()], [[within(0, 99), equal(lambda a: a.sum(axis=1) - 1)]]),
    "group_l1": ([GroupL1(0.4)], [[row_norms]]),
    "group_l1, nonnegative": ([GroupL1(0.4), Nonnegative()], [[row_norms, within(0, 99)]]),
    "group_l1, between": ([GroupL1(0.4), Between((-0.1, 0.5))], [[row_norms, within(-0.1, 0.5)]]),
    "orthogonal": ([Orthogonal()], [[equal(lambda a: (a.T @ a - np.eye(RANK))[np.triu_indices(RANK)])]]),
    "own, nonnegative": ([Rising(), Nonnegative()], [[peaked(ROWS), within(0, 99)]]),
}
PENALTIES = {
    "ridge": {"ridge": 0.3},
    "smooth": {"smooth": 0.3},
    "cyclic": {"smooth": 0.3, "cyclic": True},
    "first differences": {"smooth": 0.3, "order": 1},
    "own": NearNeighbours(),
}
BRIEF = {"starts": 1, "max_iterations": 4, "tolerance": 0, "ridge": 0, "prior": 0}


def noisy(name, seed, loss="gaussian"):
    rng = np.random.default_rng(seed)
    factors = planted_case(name, rng)
    mean = dense(factors)
    return factors, rng.poisson(mean).astype(float) if loss == "poisson" else mean + rng.normal(size=mean.shape)


def fitted(name, x, rank=3, **settings):
    model = ht.fit(x, rank, constraints={"mode0": SHAPES[name][0]}, **settings)
    assert SHAPES[name][2](model.factors["mode0"] * model.scales["mode0"]) or settings.keys() & {"max_iterations"}
    return model


def assert_same(model, other, tolerance=1e-6):
    assert np.linalg.norm(reconstruct(model) - reconstruct(other)) <= tolerance * np.linalg.norm(reconstruct(other))


def test_every_constraint_is_covered():
    assert set(CONSTRAINTS) - {"fixed"} <= PROXES.keys() | PENALTIES.keys()
    assert set(CONSTRAINTS) - {"fixed", "nonnegative", "ridge", "l1"} <= SHAPES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", PROXES)
def test_the_prox_is_what_a_general_minimiser_finds(name, seed):
    given, choices = PROXES[name]
    rng = np.random.default_rng(seed)
    constraints = Factor("a", tuple(given)).constraints
    rows, step = rng.normal(size=(ROWS, RANK)), constraints.steps(rng.uniform(0.3, 3, (ROWS, RANK)))

    def split(z):
        return z[: rows.size].reshape(rows.shape), z[rows.size :]

    def cost(z):
        return (np.square(split(z)[0] - rows) / (2 * step)).sum() + 0.4 * split(z)[1].sum()

    def slack(rules, z):
        return np.concatenate([split(z)[1], *(part for rule in rules for part in rule(*split(z)))])

    start = np.append(rows, np.full(2 * rows.size * any(each.is_penalty for each in given), 3.0))
    rules = [{"type": "ineq", "fun": partial(slack, each)} for each in choices]
    runs = [
        minimize(cost, start, method="SLSQP", constraints=each, options={"ftol": 1e-13, "maxiter": 500})
        for each in rules
    ]
    np.testing.assert_allclose(constraints.prox(rows, step), split(min(runs, key=lambda run: run.fun).x)[0], atol=2e-4)


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
@pytest.mark.parametrize("name", [*PENALTIES, "total_variation", "group_l1"])
def test_the_gradient_agrees_with_finite_differences(comm, name, loss):
    """A penalty with a corner is left out of its own factor's gradient, but it still pulls on the others."""
    rng = np.random.default_rng(0)
    constraints = {"mode1": PENALTIES.get(name) or {name: 0.3}}
    rig = Rig(draw("counts", (4, 7, 5), rng, 0.9), comm, loss=loss, constraints=constraints)
    x, direction = rig.random_factors(rng), rig.random_factors(rng)
    direction[1] *= name in PENALTIES
    slope = sum(map(np.vdot, rig.gather(rig.objective.evaluate(rig.scatter(x)).gradient), direction))
    ahead, behind = (rig.objective.evaluate(rig.scatter(x) + h * rig.scatter(direction)).value for h in (1e-6, -1e-6))
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


@pytest.mark.mpi
@pytest.mark.parametrize("exchange", ["allreduce", "alltoallv"])
@pytest.mark.parametrize("name", SHAPES)
def test_any_number_of_processes_gives_the_same(name, exchange):
    from mpi4py import MPI

    loss = "poisson" if exchange == "alltoallv" and name != "orthogonal" else "gaussian"
    _, x = noisy(name, 5, loss)
    x[3] = x[7, :, 2] = np.nan
    together, alone = (
        fitted(name, x, loss=loss, exchange=exchange, comm=comm, **BRIEF) for comm in (None, MPI.COMM_SELF)
    )
    assert_same(together, alone)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_it_holds_and_recovers_a_planted_model_better(name):
    """Judged by the factor that has the constraint, over several draws."""
    gains = []
    for seed in (11, 12, 13):
        truth, x = noisy(name, seed)
        free, held = ht.fit(x, 3, starts=2), fitted(name, x, starts=2)
        assert held.status == "converged"
        gains.append(np.diff([match_score([model.factors["mode0"]], truth[:1]) for model in (free, held)]))
    assert np.mean(gains) > 0


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSS_TABLE)
def test_every_loss_with_missing_cells(loss):
    rng = np.random.default_rng(0)
    x = draw(LOSS_TABLE[loss][2], (8, 5, 6), rng)
    x[rng.random(x.shape) < 0.1] = np.nan
    constraints = {"mode0": [{"smooth": 0.1}, "unimodal"], "mode1": {"simplex": "rows"}, "mode2": {"between": [0.1, 1]}}
    model = ht.fit(x, 2, loss=LOSS_TABLE[loss][0], constraints=constraints, starts=1, max_iterations=15)
    for mode, name in zip(constraints, ("unimodal", "simplex rows"), strict=False):
        assert SHAPES[name][2](model.factors[mode] * model.scales[mode])
    assert abs(model.factors["mode2"] * model.scales["mode2"] - 0.55).max() <= 0.45 + 1e-12
    assert model.history["objective"][-1] < model.history["objective"][0]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["adam", "sgd"])
@pytest.mark.parametrize("name", ["smooth unimodal", "simplex rows", "orthogonal"])
def test_sampled_solvers(name, method):
    truth, x = noisy(name, 3)
    model = fitted(name, x, method=method, epoch_steps=20, nonzero_samples=1000)
    assert match_score(list(model.factors.values()), truth) > 0.9


@pytest.mark.slow
@pytest.mark.usefixtures("guard")
@pytest.mark.parametrize("name", SHAPES)
def test_the_stand_in_for_cupy_gives_the_same(name):
    cases = [{}, {"method": "adam", "epoch_steps": 2}] + [{"loss": "poisson"}] * (name != "orthogonal")
    for settings in cases:
        _, x = noisy(name, 5, settings.get("loss"))
        x[3] = np.nan
        assert_same(*(fitted(name, x, backend=backend, **BRIEF, **settings) for backend in ("gpu", "numpy")))


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("name", ["smooth unimodal", "simplex rows", "own gradient"])
def test_a_fit_goes_on_from_its_checkpoints(folder, name):
    _, x = noisy(name, 5)
    for stops in range(20):
        try:
            model = fitted(name, x, checkpoint={"path": folder / "saved"}, time_limit="0s", **BRIEF)
        except ht.Interrupted:
            continue
        assert stops >= 2
        return assert_same(model, fitted(name, x, **BRIEF), 1e-10)
    raise AssertionError("resuming makes no progress")


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_bins_with_no_observation_are_filled_from_their_neighbours(loss):
    rng = np.random.default_rng(0)
    mean = 50 * dense(planted_case("cyclic", rng, (200, 9, 8), rank=2))
    x = rng.poisson(mean).astype(float)
    gaps = np.r_[:6, 90:110, 194:200]
    x[gaps] = np.nan
    model = ht.fit(x, 2, loss=loss, constraints={"mode0": {"smooth": 10, "cyclic": True}}, starts=2)
    assert np.linalg.norm((reconstruct(model) - mean)[gaps]) < 0.05 * np.linalg.norm(mean[gaps])


def test_a_users_penalty_cannot_be_dodged_by_shrinking_its_factor():
    _, x = noisy("smooth", 0)
    own, built_in = ({"mode0": each} for each in (NearNeighbours(), {"smooth": 3, "order": 1}))
    assert_same(*(ht.fit(x, 3, constraints=each, tolerance=1e-12, starts=2) for each in (own, built_in)), 1e-4)


def test_modes_that_all_fix_their_scale_leave_it_to_the_weights():
    rng = np.random.default_rng(0)
    x = dense([np.linalg.qr(rng.normal(size=(rows, 3)))[0] for rows in (6, 5, 4)], np.array([900, 50, 7]))
    model = ht.fit(x, 3, constraints=dict.fromkeys(["mode0", "mode1", "mode2"], "orthogonal"))
    np.testing.assert_allclose(model.weights["x"], [900, 50, 7], rtol=1e-4)


class Shrinking(ht.Constraint):
    def prox(self, rows, step):
        return rows / (1 + step)


class OnlyValue(ht.Constraint):
    def value(self, rows):
        return rows.sum()


@pytest.mark.parametrize(
    ("constraints", "settings", "message"),
    [
        (["orthogonal", "nonnegative"], {}, "orthogonal contradicts nonnegative"),
        ("orthogonal", {"loss": "poisson"}, "orthogonal contradicts the loss"),
        ("orthogonal", {"l1": 0.1}, "orthogonal contradicts l1"),
        ("orthogonal", {"rank": 4}, "3 rows allow at most 3"),
        ({"between": [-2, -1]}, {"loss": "poisson"}, "between contradicts the loss"),
        ([{"between": [0, 1]}, {"between": [2, 3]}], {}, "do not overlap"),
        ({"between": [1, 0]}, {}, "first limit"),
        (["simplex", {"between": [0.5, 2]}], {}, "sets the factor's scale"),
        (["simplex", {"simplex": "rows"}], {}, "sets the factor's scale"),
        ([{"group_l1": 1}, {"between": [1, 2]}], {}, "no row could become zero"),
        (["unimodal", {"total_variation": 1}], {}, "only one constraint"),
        ({"smooth": -1}, {}, "smooth: strength"),
        ("unimodal", {"method": "als"}, "als is for"),
        (Shrinking(), {}, "Define `value` too"),
        (OnlyValue(), {}, "no gradient or prox"),
    ],
)
def test_contradictions_are_refused(constraints, settings, message):
    with pytest.raises(ht.InputError, match=message):
        ht.fit(np.arange(12.0).reshape(3, 4), **{"rank": 2} | settings, constraints={"mode0": constraints})


@pytest.mark.parametrize("constraint", [{"smooth": 1}, {"total_variation": 1}, "unimodal"])
def test_an_order_is_needed(tmp_path, constraint):
    days = [f"u{n % 3},2024-01-{n + 1:02}" for n in range(9)]
    (tmp_path / "log.csv").write_text("\n".join(["user,at", *days]))
    modes = {"user": "user", "day": {"column": "at", "part": "weekday"}}
    source = {"tensors": {"x": {"path": tmp_path / "log.csv", "modes": modes}}}
    assert ht.fit(source, 1, constraints={"day": constraint}).factors["day"].shape == (7, 1)
    with pytest.raises(ht.InputError, match=r'needs rows that lie in order, but labels such as "u0"'):
        ht.fit(source, 1, constraints={"user": constraint})


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_auto_smooths_as_much_as_the_truth_allows(loss):
    rng, errors = np.random.default_rng(31), {}
    for name in ("smooth", "between"):
        mean = dense(planted_case(name, rng, (150, 9, 8)))
        x = rng.poisson(mean).astype(float) if loss == "poisson" else mean + rng.normal(size=mean.shape)
        free, auto = (
            ht.fit(x, 3, loss=loss, starts=2, constraints=each) for each in ({}, {"mode0": {"smooth": "auto"}})
        )
        assert "smooth: auto" not in auto.config
        errors[name] = np.linalg.norm(reconstruct(auto) - mean) / np.linalg.norm(reconstruct(free) - mean)
    assert errors["smooth"] < 0.6 and errors["between"] < 1.1
