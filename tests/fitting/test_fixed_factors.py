"""`constraints`: a factor that is fixed at its `init`, and constraints of a user's own."""

import numpy as np
import pytest
from oracles import LOSS_TABLE, dense, planted, reconstruct
from scipy.optimize import minimize, nnls

import hpctensor as ht

FIRST, FIRST_TWO = {"mode0": "fixed"}, {"mode0": "fixed", "mode1": "fixed"}


def case(shape=(9, 8, 7), noise=0.3):
    rng = np.random.default_rng(0)
    truth = planted(shape, 2, rng)
    return dense(truth) + rng.normal(0, noise, shape), truth


def counts(shape=(9, 8, 7)):
    rng = np.random.default_rng(1)
    truth = planted(shape, 2, rng)
    return rng.poisson(5 * dense(truth)).astype(float), truth


def fit(x, **keys):
    return ht.fit(x, 2, **{"backend": "numpy", "prior": 0, **keys})


def assert_kept(model, mode, given, tolerance=1e-12):
    """A result's columns have unit norm, and may come in another order and with another sign."""
    units = given / np.linalg.norm(given, axis=0)
    cosines = model.factors[mode].T @ units
    order = abs(cosines).argmax(axis=0)
    signs = np.sign(cosines[order, range(len(order))])
    np.testing.assert_allclose(model.factors[mode][:, order] * signs, units, atol=tolerance)


def design(a, b):
    return (a[:, None] * b).reshape(-1, a.shape[1])


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("method", ["auto", "gauss_newton", "lbfgs", "als", "adam", "sgd"])
def test_with_two_modes_fixed_every_solver_solves_the_linear_problem(method):
    x, (a, b, _) = case()
    a, b = a - 0.3, b + 0.1
    is_sampled = method in ("adam", "sgd")
    keys = {"epoch_steps": 10, "max_iterations": 15} if is_sampled else {"tolerance": 1e-14}
    model = fit(x, init=[a, b, None], constraints=FIRST_TWO, method=method, **keys)
    _, residuals, *_ = np.linalg.lstsq(design(a, b), x.reshape(-1, 7))
    assert np.square(x - reconstruct(model)).sum() == pytest.approx(residuals.sum(), rel=0.02 if is_sampled else 1e-8)
    assert_kept(model, "mode0", a)
    assert_kept(model, "mode1", b)


@pytest.mark.parametrize("method", ["lbfgs", "als"])
def test_a_nonnegative_mode_beside_signed_fixed_ones_is_that_of_nnls(method):
    x, (a, b, _) = case()
    a = a - 0.8
    model = fit(x, init=[a, b, None], constraints=FIRST_TWO, nonnegative=["mode2"], method=method, tolerance=1e-14)
    rows = np.array([nnls(design(a, b), column)[0] for column in x.reshape(-1, 7).T])
    np.testing.assert_allclose(reconstruct(model), dense([a, b, rows]), atol=1e-5)


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("name", ["poisson", "negative_binomial", "poisson_log", "huber"])
def test_under_other_losses_the_free_mode_is_the_optimum(name):
    x, (a, b, _) = counts()
    a[0] = a[0] * [0, 1]
    loss, formula, _ = LOSS_TABLE[name]
    model = fit(x, loss=loss, init={"mode0": a, "mode1": b}, constraints=FIRST_TWO, tolerance=1e-12, ridge=0, prior=0)
    bounds = [(1e-9, None)] * 14 if name in ("poisson", "negative_binomial") else None
    best = minimize(lambda c: formula(x, dense([a, b, c.reshape(7, 2)])).sum(), np.full(14, 0.3), bounds=bounds)
    assert formula(x, reconstruct(model)).sum() == pytest.approx(best.fun, rel=1e-5)
    assert_kept(model, "mode0", a)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"starts": 4}, {"ridge": 1e-9}, {"l1": 1e-9}, {"nonnegative": True, "starts": 3}])
def test_the_other_modes_are_found_around_a_fixed_one(keys, backend_name):
    x, (a, _, _) = case(noise=0)
    model = fit(x, init={"mode0": a}, constraints=FIRST, tolerance=1e-12, backend=backend_name, **keys)
    np.testing.assert_allclose(reconstruct(model), x, atol=1e-4)
    assert_kept(model, "mode0", a)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_fixed_row_stays_where_the_data_have_none(dtype):
    x, (a, _, _) = counts()
    x[2], x[4] = 0, np.nan
    model = fit(x, loss="poisson", init={"mode0": a}, constraints=FIRST, starts=2, dtype=dtype)
    assert_kept(model, "mode0", a, tolerance=1e-6)
    assert model.summary["objective"] == pytest.approx(np.nansum(LOSS_TABLE["poisson"][1](x, reconstruct(model))), 1e-4)


def test_a_fixed_column_of_zeros_leaves_its_component_empty():
    x, (a, _, _) = case()
    model = fit(x, init={"mode0": a * [1, 0]}, constraints=FIRST, tolerance=1e-14)
    along = np.tensordot(a[:, 0] / np.linalg.norm(a[:, 0]), x, 1)
    np.testing.assert_allclose(model.weights["x"], [np.linalg.norm(along, 2), 0], atol=1e-6)


def test_with_every_mode_fixed_the_weights_are_fitted():
    x, (a, b, c) = case()
    model = fit(x, init=[-a, b, c], constraints=FIRST_TWO | {"mode2": "fixed"}, tolerance=1e-14)
    weights = np.linalg.lstsq(design(design(a, b), c), x.ravel())[0]
    np.testing.assert_allclose(reconstruct(model), dense([a, b, c], weights), atol=1e-6)


@pytest.mark.usefixtures("in_any_job")
def test_a_fixed_mode_may_be_shared():
    x, (a, _, _) = case(noise=0)
    y = np.random.default_rng(2).normal(size=(9, 4))
    tensors = {"x": {"data": x, "modes": ["a", "b", "c"]}, "y": {"data": y, "modes": ["a", "d"]}}
    model = fit({"tensors": tensors}, init={"a": a}, constraints={"a": "fixed"}, tolerance=1e-14)
    np.testing.assert_allclose(reconstruct(model, "x"), x, atol=1e-4)
    np.testing.assert_allclose(reconstruct(model, "y"), a @ np.linalg.lstsq(a, y)[0], atol=1e-4)
    assert_kept(model, "a", a)


@pytest.mark.usefixtures("in_any_job")
def test_a_stopped_fit_goes_on_with_the_same_init_alone(folder):
    x, (a, _, _) = counts()
    keys = {"loss": "poisson", "constraints": FIRST, "starts": 2, "max_iterations": 5}
    stopping = keys | {"output": folder / "m.h5", "time_limit": "0s"}
    with pytest.raises(ht.Interrupted):
        fit(x, init={"mode0": a}, **stopping)
    with pytest.raises(ht.InputError, match="other settings: init"):
        fit(x, init={"mode0": a + 1}, **stopping)
    with pytest.raises(ht.InputError, match="other settings: init"):
        fit(x, init={"mode1": a}, **stopping)
    resumed = fit(x, init={"mode0": a}, output=folder / "m.h5", **keys)
    np.testing.assert_allclose(reconstruct(resumed), reconstruct(fit(x, init={"mode0": a}, **keys)), rtol=1e-8)


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("method", ["running_sums", "rehearsal", "online_gcp", "online_sgd"])
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_a_stream_keeps_a_fixed_mode(loss, method):
    x, (a, _, _) = counts((9, 8, 12))
    a[0] = a[0] * [0, 1]
    keys = {"loss": loss, "constraints": FIRST, "backend": "numpy"}
    static = ht.fit(x, 2, init={"mode0": a}, **keys)
    for start in ({"init": {"mode0": a}, "warmup": 6}, {"init": static}):
        model = ht.stream(x, 2, mode="mode2", method=method, **keys, **start)
        assert_kept(model, "mode0", a)
        assert np.linalg.norm(x - reconstruct(model)) < 1.15 * np.linalg.norm(x - reconstruct(static))


def test_a_stream_refuses_what_it_cannot_keep_fixed():
    x, (a, _, c) = counts()
    with pytest.raises(ht.InputError, match=r"constraints\.mode2"):
        ht.stream(x, 2, mode="mode2", warmup=7, init={"mode2": c}, constraints={"mode2": "fixed"})
    stream = ht.Stream(rank=2, warmup=2, modes=["a", "b", "time"], init={"a": a[:8]}, constraints={"a": "fixed"})
    stream.update(x[:8, :, 0])
    stream.update(x[:8, :, 1])
    with pytest.raises(ht.InputError, match=r"constraints\.a: it is fixed"):
        stream.update(x[:, :, 2])
    assert stream.update(x[:8, :, 2])["slice"] == 2
    with pytest.raises(ht.InputError, match='init has no row "8"'):
        ht.stream(x, 2, mode="mode2", init=fit(x[:8]), constraints=FIRST)


def test_a_model_with_a_fixed_mode_projects_and_is_reported(tmp_path):
    x, (a, _, _) = case(noise=0)
    fit(x, init={"mode0": a}, constraints=FIRST, tolerance=1e-14, output=tmp_path / "m.h5")
    model = ht.load(tmp_path / "m.h5")
    for mode in ("mode0", "mode2"):
        np.testing.assert_allclose(model.project(x, mode).rows, model.factors[mode], atol=1e-5)
    assert model.worst_cells(x, 1)["loss"][0] < 1e-8


def test_select_rank_refuses_a_fixed_mode():
    x, (a, _, _) = case()
    with pytest.raises(ht.InputError, match="Remove"):
        ht.select_rank(x, [1, 2], init={"mode0": a}, constraints=FIRST)


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({}, "fixed needs its values"),
        ({"init": {"mode1": np.ones((8, 2))}}, "fixed needs its values"),
        ({"init": {"mode0": -np.ones((9, 2))}, "loss": "poisson"}, "fixed at negative values"),
        ({"constraints": {"day": "fixed"}}, 'there is no mode "day"'),
        ({"constraints": {"mode0": "frozen"}}, "is not a constraint"),
        ({"constraints": {"mode0": {"fixed": 3}}}, "fixed takes no parameter"),
        ({"constraints": {"mode0": {"ridge": -1}}}, "ridge: strength"),
        ({"constraints": {"mode0": ht.Constraint}}, "give an instance"),
    ],
)
def test_bad_constraints_are_refused(keys, complaint):
    with pytest.raises(ht.InputError, match=complaint):
        fit(counts()[0], **{"constraints": FIRST, **keys})


def test_constraints_and_their_own_keys_mean_the_same():
    x, _ = case()
    by_key = fit(x, nonnegative=["mode0"], ridge={"mode0": 2}, l1={"mode1": 1}, starts=1)
    listed = fit(x, constraints={"mode0": ["nonnegative", {"ridge": 2}], "mode1": {"l1": 1}}, starts=1)
    np.testing.assert_array_equal(reconstruct(listed), reconstruct(by_key))


class Squares(ht.Constraint):
    degree = 2

    def __init__(self, strength):
        self.strength = strength
        self.curvature = 2 * strength

    def value(self, rows):
        return self.strength * np.square(rows).sum(axis=0)

    def gradient(self, rows):
        return 2 * self.strength * rows


class NeverPositive(ht.Constraint):
    bounds = -np.inf, 0.0


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("method", ["gauss_newton", "lbfgs", "als"])
def test_a_penalty_of_the_users_own_gives_ridge_regression(method):
    x, (a, b, _) = case()
    a, b = a / np.linalg.norm(a, axis=0), b / np.linalg.norm(b, axis=0)
    squares = type("Entrywise", (Squares,), {"together": "entry"})(0.5)
    model = fit(x, init=[a, b, None], constraints=FIRST_TWO | {"mode2": squares}, method=method, tolerance=1e-14)
    rows = np.linalg.solve(design(a, b).T @ design(a, b) + 0.5 * np.eye(2), design(a, b).T @ x.reshape(-1, 7))
    np.testing.assert_allclose(reconstruct(model), dense([a, b, rows.T]), atol=1e-5)


@pytest.mark.parametrize("method", ["lbfgs", "als"])
def test_a_bound_of_the_users_own_holds_in_the_result(method):
    x, (a, b, _) = case()
    a = 0.8 - a
    keys = {"init": [a, b, None], "method": method, "tolerance": 1e-14}
    model = fit(x, constraints=FIRST_TWO | {"mode2": NeverPositive()}, **keys)
    rows = -np.array([nnls(-design(a, b), column)[0] for column in x.reshape(-1, 7).T])
    np.testing.assert_allclose(reconstruct(model), dense([a, b, rows]), atol=1e-5)
    assert (model.factors["mode2"] <= 0).all()


def test_a_checkpoint_tells_one_users_penalty_from_another(tmp_path):
    keys = {"output": tmp_path / "m.h5", "time_limit": "0s"}
    with pytest.raises(ht.Interrupted):
        fit(case()[0], constraints={"mode0": Squares(1.0)}, **keys)
    with pytest.raises(ht.InputError, match="other settings"):
        fit(case()[0], constraints={"mode0": Squares(2.0)}, **keys)


def test_a_model_fitted_under_a_users_penalty_projects(tmp_path):
    x, _ = case()
    model = fit(x, constraints={"mode2": Squares(0.5)}, tolerance=1e-14)
    found = model.project(x, "mode2", constraints={"mode2": Squares(0.5)})
    np.testing.assert_allclose(found.rows, model.factors["mode2"], atol=1e-5)
    assert len(model.worst_cells(x, 3)) == len(model.predict([[0, 0, 0]] * 3))
    np.testing.assert_allclose(model.project(x, "mode2").rows, found.rows)
    model.save(tmp_path / "m.h5")
    with pytest.raises(ht.InputError, match=r"from Python, Squares\. Pass it again"):
        ht.load(tmp_path / "m.h5").project(x, "mode2")
