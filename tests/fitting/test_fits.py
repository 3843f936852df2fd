"""Whole fits of planted models and of real data."""

import time

import numpy as np
import pytest
from oracles import LOSS_TABLE, dense, match_score, planted, reconstruct
from ruamel.yaml import YAML

import hpctensor as ht

SHAPE = 22, 17, 26


def found(model):
    return list(model.factors.values())


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize(
    "settings", [{}, {"method": "als"}, {"method": "lbfgs"}, {"nonnegative": True}, {"dtype": "float32"}], ids=str
)
def test_a_planted_model_is_recovered_in_standard_form(fast_backend, settings):
    truth = planted(SHAPE, 3, np.random.default_rng(0))
    model = ht.fit(dense(truth), 3, backend=fast_backend, starts=2, **settings)
    assert model.status == "converged"
    assert match_score(found(model), truth) > 0.9999
    np.testing.assert_allclose(reconstruct(model), dense(truth), atol=0.05)
    np.testing.assert_allclose([np.linalg.norm(factor, axis=0) for factor in found(model)], 1, rtol=1e-5)
    assert (np.diff(model.weights["x"]) <= 0).all() and model.weights["x"][-1] > 0
    assert all(factor.dtype == settings.get("dtype", "float64") for factor in found(model))
    assert (np.diff(model.history["passes"]) > 0).any() and (np.diff(model.history["seconds"]) > 0).all()


def noisy(name, rng):
    """Data drawn as the loss assumes, and the model that they were drawn from."""
    m = dense(planted(SHAPE, 3, rng)) / 2
    if name in ("poisson_log", "bernoulli_logit"):
        m = dense([rng.normal(size=(rows, 2)) for rows in SHAPE]) * 0.3 - 1
    draw = {
        "gaussian": lambda: rng.normal(m, 0.2),
        "huber": lambda: rng.normal(m, 0.2) + 9 * (rng.random(SHAPE) < 0.02),
        "poisson": lambda: rng.poisson(m),
        "poisson_log": lambda: rng.poisson(np.exp(m)),
        "bernoulli": lambda: rng.random(SHAPE) < m / (1 + m),
        "bernoulli_logit": lambda: rng.random(SHAPE) < 1 / (1 + np.exp(-m)),
        "beta": lambda: rng.gamma(4, m / 4) * (rng.random(SHAPE) < 0.99),
        "gamma": lambda: rng.gamma(4, m / 4),
        "rayleigh": lambda: rng.rayleigh(m * (2 / np.pi) ** 0.5),
        "negative_binomial": lambda: rng.negative_binomial(3, 1 / (1 + m)),
    }
    return draw[name]().astype(float), m


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "adam"])
@pytest.mark.parametrize("name", [name for name in LOSS_TABLE if name not in ("beta0", "beta1")])
def test_every_loss_does_as_well_as_the_model_that_made_the_data(fast_backend, name, method):
    loss, formula, _ = LOSS_TABLE[name]
    x, m = noisy(name, np.random.default_rng(1))
    model = ht.fit(
        x, 3, loss=loss, method=method, backend=fast_backend, starts=2 if method == "auto" else 1, prior=0, ridge=0
    )
    reached = formula(x, reconstruct(model)).sum()
    assert reached < formula(x, m).sum()
    assert model.history["objective"][-1] == pytest.approx(reached, rel=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver",
    [
        {"method": "sgd"},
        {"method": "adam", "sampling": "stratified", "rate": 1e4},
        {"method": "lbfgs", "zeros": "sample"},
    ],
    ids=["sgd", "absurd rate", "fixed sample"],
)
def test_the_other_sampled_paths(fast_backend, solver):
    x, m = noisy("bernoulli", np.random.default_rng(2))
    model = ht.fit(x, 3, loss="bernoulli", solver=solver, backend=fast_backend, starts=1)
    formula = LOSS_TABLE["bernoulli"][1]
    assert formula(x, reconstruct(model)).sum() < formula(x, m).sum()
    assert model.summary["tensors"]["x"]["exact"] == ("zeros" not in solver)


class Cauchy(ht.Loss):
    def value(self, x, m):
        return np.log1p(np.square(x - m))

    def slope(self, x, m):
        return 2 * (m - x) / (1 + np.square(x - m))


@pytest.mark.slow
def test_a_loss_of_the_users_own(backend_name):
    x, m = noisy("huber", np.random.default_rng(3))
    model = ht.fit(x, 3, loss=Cauchy(), backend=backend_name, starts=2)
    assert np.sqrt(np.mean((reconstruct(model) - m) ** 2)) < 0.05


def test_a_loss_that_cannot_be_compiled_is_refused():
    class Branching(Cauchy):
        def slope(self, x, m):
            return 1.0 if m > x else -1.0

    with pytest.raises(ht.InputError, match="cannot branch"):
        ht.fit(np.eye(3), 1, loss=Branching())


def test_a_rate_too_low_to_move_is_not_called_convergence():
    x, _ = noisy("poisson", np.random.default_rng(2))
    assert ht.fit(x, 3, loss="poisson", method="adam", rate=1e-12, epoch_steps=2).status == "stalled"


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
def test_coupling_determines_a_factor_that_neither_tensor_does_alone(fast_backend):
    rng = np.random.default_rng(4)
    shared, b, c, d, e = (rng.normal(size=(rows, 3)) for rows in (20, 9, 8, 7, 6))
    # In each tensor two components are parallel in one mode, and so can be mixed at will.
    c[:, 1], e[:, 2] = c[:, 0], e[:, 1]
    tensors = {
        "first": {"data": dense([shared, b, c]), "modes": ["shared", "b", "c"]},
        "second": {"data": 1e4 * dense([shared, d, e]), "modes": ["shared", "d", "e"]},
    }

    def score(*names, method="lbfgs"):
        config = {"tensors": {name: tensors[name] for name in names}}
        model = ht.fit(config, 3, backend=fast_backend, starts=3, method=method)
        return match_score([model.factors["shared"]], [shared])

    assert min(score("first", "second", method=method) for method in ("lbfgs", "gauss_newton")) > 0.9999
    assert max(score("first"), score("second")) < 0.99


def test_tensors_with_no_mode_of_their_own_take_their_own_weights():
    truth, weights = planted(SHAPE, 2, np.random.default_rng(5)), {"x": [1.0, 2.0], "y": [-30.0, 5.0]}
    model = ht.fit({"tensors": {name: {"data": dense(truth, w)} for name, w in weights.items()}}, 2)
    for name, w in weights.items():
        np.testing.assert_allclose(reconstruct(model, name), dense(truth, w), atol=1e-2)


@pytest.mark.slow
def test_auto_weights_ignore_units_across_losses():
    rng = np.random.default_rng(6)
    a, b, c, d = planted((*SHAPE, 4), 3, rng)
    counts, weather = rng.poisson(dense([a, b, c])), a @ (d - 1).T + rng.normal(0, 0.1, (22, 4))
    weather[:3] = np.nan

    def fit(unit):
        trips = {"data": counts, "loss": "poisson", "modes": ["day", "b", "c"]}
        return ht.fit({"tensors": {"trips": trips, "weather": {"data": unit * weather, "modes": ["day", "d"]}}}, 3)

    plain, scaled = fit(1), fit(1e6)
    assert match_score(found(plain), [a, b, c, d - 1]) > 0.97
    assert match_score(found(plain), found(scaled)) > 0.9999
    assert plain.factors["day"].min() >= 0 > plain.factors["d"].min()


@pytest.mark.usefixtures("in_any_job")
def test_matrices_come_out_in_svd_form():
    rng = np.random.default_rng(7)
    x, y = rng.normal(size=(12, 7)), rng.normal(size=(5, 12))
    tensors = {"x": {"data": x, "modes": ["a", "b"], "weight": 1}, "y": {"data": y, "modes": ["c", "a"], "weight": 1}}
    model = ht.fit({"tensors": tensors}, 3, tolerance=1e-13)
    vectors, values, _ = np.linalg.svd(np.hstack([x, y.T]))
    assert model.summary["svd_form"] and match_score([model.factors["a"]], [vectors[:, :3]]) > 0.99999
    np.testing.assert_allclose(sorted(np.hypot(*model.weights.values()))[::-1], values[:3], rtol=1e-5)


@pytest.mark.parametrize("method", ["lbfgs", "als"])
@pytest.mark.parametrize("nonnegative", [False, True])
def test_l1_on_one_mode_meets_the_lasso_conditions(fast_backend, method, nonnegative):
    rng = np.random.default_rng(8)
    x = dense(planted(SHAPE, 3, rng)) + rng.normal(0, 0.3, SHAPE)
    settings = {"method": method, "nonnegative": nonnegative, "tolerance": 1e-12, "starts": 1}
    model = ht.fit(x, 3, l1={"mode0": 4.0}, backend=fast_backend, **settings)
    a, b, c = found(model)
    gradient = 2 * np.einsum("ijk,jr,kr->ir", reconstruct(model) - x, b, c)
    assert 0.25 < (a == 0).mean() < 0.6
    np.testing.assert_allclose(gradient[a != 0], -4 * np.sign(a[a != 0]), atol=0.01)
    assert abs(gradient[a == 0]).max() <= 4


def test_a_time_outside_a_tensors_span_is_missing_not_zero(tmp_path):
    level = {day: day % 3 + 1 for day in range(1, 13)}
    for name, days in (("long", range(1, 13)), ("short", range(4, 9))):
        rows = [f"2023-01-{day:02},{key}" for day in days for key in "abb" * level[day]]
        (tmp_path / f"{name}.csv").write_text("\n".join(["when,key", *rows]))
    day = {"column": "when", "every": "1d"}
    tensors = {
        name: {"path": tmp_path / f"{name}.csv", "modes": {"day": day, name: "key"}} for name in ("long", "short")
    }
    for method in ("lbfgs", "als", "gauss_newton"):
        model = ht.fit({"tensors": tensors}, 1, method=method)
        np.testing.assert_allclose(reconstruct(model, "short"), np.outer(list(level.values()), [1, 2]), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"loss": "bernoulli", "method": "adam", "max_iterations": 3}], ids=str)
def test_the_stored_configuration_repeats_the_run(settings):
    x, _ = noisy("bernoulli", np.random.default_rng(9))
    first = ht.fit(x, 2, backend="cpu", **settings)
    assert "auto" not in first.config
    again = ht.fit(YAML(typ="safe").load(first.config), data=x)
    np.testing.assert_array_equal(again.history["objective"], first.history["objective"])


def test_cupy_arrays_are_accepted(gpu):
    import cupy

    truth = planted(SHAPE, 3, np.random.default_rng(0))
    model = ht.fit(cupy.asarray(dense(truth)), 3, starts=1, backend="gpu")
    assert model.summary["backend"] == "gpu" and match_score(found(model), truth) > 0.9999


def test_a_problem_too_large_for_the_gpu_is_refused_up_front(gpu):
    rows = np.arange(3_000_000)
    with pytest.raises(ht.InputError, match=r"needs about .* GB of memory on each GPU.* or run on \d+ GPUs"):
        ht.fit(ht.Share(np.column_stack([rows, rows]), np.ones(len(rows)), (len(rows),) * 2), 1000, backend="gpu")


def test_missing_cells_cannot_be_used_to_cheat_the_sum_over_zeros():
    rng = np.random.default_rng(10)
    x = rng.poisson(np.exp(dense([rng.normal(size=(rows, 2)) for rows in (20, 30)]) - 1)).astype(float)
    x[rng.random(x.shape) < 0.6] = np.nan
    model = ht.fit(x, 4, loss="poisson_log", starts=1, max_iterations=200)
    m, known = reconstruct(model), ~np.isnan(x)
    assert model.summary["objective"] == pytest.approx(LOSS_TABLE["poisson_log"][1](x[known], m[known]).sum())


@pytest.mark.slow
def test_a_fit_to_a_fixed_sample_is_judged_on_another():
    x = np.random.default_rng(11).poisson(dense(planted((30, 40, 50), 2, np.random.default_rng(11), 0.3)) / 4)
    model = ht.fit(x, 4, loss="poisson_log", method="lbfgs", zeros="sample", zero_samples=2000, ridge=0)
    exact = LOSS_TABLE["poisson_log"][1](x, reconstruct(model)).sum()
    assert model.summary["objective"] == pytest.approx(exact, rel=0.05)


def test_rates_far_below_the_usual_epsilon_are_fitted():
    cells = np.random.default_rng(12).integers(0, 300, (3000, 7))
    model = ht.fit(ht.Share(cells, np.ones(3000), (300,) * 7), 1, loss="poisson", starts=1, prior=0)
    # At rank 1 the answer is known: the counts' total, and their marginal sums.
    assert model.weights["x"] * np.prod([f.sum() for f in found(model)]) == pytest.approx(3000, rel=0.01)
    assert match_score(found(model), [np.bincount(index, minlength=300)[:, None] for index in cells.T]) > 0.999


@pytest.mark.parametrize("method", ["lbfgs", "als"])
def test_negative_data_with_a_bound_on_one_mode(method):
    x = -dense(planted(SHAPE, 3, np.random.default_rng(13)))
    assert ht.fit(x, 3, nonnegative=["mode0"], method=method, starts=1).summary["tensors"]["x"]["fit"] > 0.999


def test_a_large_offset_does_not_drown_the_signal_in_float32():
    rng = np.random.default_rng(14)
    m = 300 + dense(planted(SHAPE, 2, rng))
    x = rng.normal(m, 0.3)
    assert ((reconstruct(ht.fit(x, 3, dtype="float32")) - x) ** 2).sum() < 1.02 * ((m - x) ** 2).sum()


def test_the_summary_counts_components_that_a_penalty_wiped_out():
    assert ht.fit(dense(planted(SHAPE, 2, np.random.default_rng(15))), 2, ridge=1e4, starts=1).summary["vanished"] == 2


def test_a_problem_too_large_for_the_host_is_refused_up_front(monkeypatch):
    monkeypatch.setattr("hpctensor.backends.reference.free_host_bytes", lambda sharers: 10**9)
    rows = np.arange(50_000)
    with pytest.raises(ht.InputError, match=r"rank: 500 needs about .* GB of memory on each process.* or run on \d+"):
        ht.fit(ht.Share(np.column_stack([rows, rows]), np.ones(len(rows)), (len(rows),) * 2), 500)


def test_the_seconds_of_solving_leave_out_distributing(monkeypatch):
    clock, delays = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(delays))
    model = ht.fit(np.ones((2, 3)), 1, progress=lambda now: delays.append(1e6 * (now.stage == "distributing")))
    assert model.history["seconds"][-1] < 1e6 <= model.summary["seconds"]["distributing"]
