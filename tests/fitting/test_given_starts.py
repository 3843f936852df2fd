"""`init` with a saved model, a model in memory, or matrices."""

import numpy as np
import polars as pl
import pytest
from oracles import dense, planted, reconstruct

import hpctensor as ht


def counts():
    rng = np.random.default_rng(0)
    return rng.poisson(5 * dense(planted((9, 8, 7), 3, rng))).astype(float)


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("name", ["m.h5", "m.ktensor"])
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_a_fit_goes_on_from_its_own_result(loss, name, folder):
    first = ht.fit(counts(), 3, loss=loss, starts=1, output=folder / name)
    again = ht.fit(counts(), 3, loss=loss, init=folder / name, max_iterations=3)
    cold = ht.fit(counts(), 3, loss=loss, starts=1, max_iterations=3)
    best = first.summary["objective"]
    assert abs(again.summary["objective"] - best) < 0.01 * (cold.summary["objective"] - best)
    assert again.summary["starts"] == 1


def test_rows_go_by_label_and_new_ones_are_fitted(tmp_path):
    x = dense(planted((6, 5, 4), 2, np.random.default_rng(1)))
    a, b, c = np.indices(x.shape).reshape(3, -1)
    table = pl.DataFrame({"a": [f"u{n}" for n in a], "b": b, "c": c, "v": x.ravel()})
    keys = {"rank": 2, "value": {"sum": "v"}, "modes": {"a": "a", "b": "b", "c": "c"}}
    ht.fit(table.filter(a > 1), output=tmp_path / "m.h5", **keys)
    model = ht.fit(table, init=tmp_path / "m.h5", method="als", max_iterations=1, **keys)
    np.testing.assert_allclose(reconstruct(model), x, atol=1e-4)
    with pytest.raises(ht.InputError, match="has none of the labels of mode a"):
        ht.fit(table.with_columns(a="x" + pl.col("a")), init=tmp_path / "m.h5", **keys)


@pytest.mark.parametrize(
    "x, rank, complaint",
    [(counts(), 2, "has rank 3, not 2"), (counts()[0], 3, "no tensor like x"), (counts()[1:], 3, "9 rows for mode")],
)
def test_a_model_that_does_not_suit_is_refused(x, rank, complaint, tmp_path):
    ht.fit(counts(), 3, starts=1, max_iterations=1, output=tmp_path / "m.ktensor")
    with pytest.raises(ht.InputError, match=complaint):
        ht.fit(x, rank, init=tmp_path / "m.ktensor")


def as_pyttb(weights, factors):
    import pyttb

    return pyttb.ktensor(factors, weights)


def as_tensorly(weights, factors):
    from tensorly.cp_tensor import CPTensor

    return CPTensor((weights, factors))


FORMS = {
    "pyttb": as_pyttb,
    "tensorly": as_tensorly,
    "pair": lambda weights, factors: (weights, factors),
    "list": lambda weights, factors: [factors[0] * weights, *factors[1:]],
    "nested lists": lambda weights, factors: [factor.tolist() for factor in (factors[0] * weights, *factors[1:])],
    "dict": lambda weights, factors: {"c": factors[2], "a": factors[0] * weights, "b": factors[1]},
    "model": lambda weights, factors: ht.fit(
        dense(factors, weights), 3, tolerance=0, modes=["a", "b", "c"], backend="numpy"
    ),
}


@pytest.mark.parametrize(
    ("form", "in_any_job"),
    [
        *((form, "alone") for form in FORMS),
        *(pytest.param(form, "job", marks=pytest.mark.mpi) for form in ("dict", "model")),
    ],
)
def test_a_start_at_the_answer_is_there_after_one_step(form, in_any_job):
    rng = np.random.default_rng(3)
    weights, factors = np.array([2.0, -5.0, 1.0]), [rng.normal(size=(rows, 3)) for rows in (6, 5, 4)]
    x, copies = dense(factors, weights), [factor.copy() for factor in factors]
    model = ht.fit(x, 3, init=FORMS[form](weights, factors), modes=["a", "b", "c"], method="lbfgs", max_iterations=1)
    np.testing.assert_allclose(reconstruct(model), x, atol=1e-5)
    assert all(map(np.array_equal, factors, copies))


@pytest.mark.usefixtures("in_any_job")
def test_a_models_own_factors_are_a_start():
    first = ht.fit(counts(), 3, starts=1, tolerance=1e-12)
    again = ht.fit(counts(), 3, init=first.factors, method="als", max_iterations=1)
    np.testing.assert_allclose(reconstruct(again), reconstruct(first), atol=1e-3)


@pytest.mark.parametrize("method", ["gauss_newton", "lbfgs", "als"])
def test_modes_that_are_left_out_are_found(method):
    _, b, c = truth = planted((9, 8, 7), 3, np.random.default_rng(4))
    model = ht.fit(dense(truth), 3, init=[None, b, c], method=method, tolerance=1e-14)
    np.testing.assert_allclose(reconstruct(model), dense(truth), atol=1e-4)


def test_a_coupled_model_in_memory_is_a_start():
    a, b, c, d = planted((6, 5, 4, 3), 2, np.random.default_rng(5))
    data = {"x": ([a, b, c], "abc", [1, 2]), "y": ([a, b], "ab", [-3, 1]), "z": ([c, d], "cd", [1, 1])}
    tensors = {
        name: {"data": dense(own, weights), "modes": list(modes)} for name, (own, modes, weights) in data.items()
    }
    first = ht.fit({"tensors": tensors}, 2, tolerance=0)
    again = ht.fit({"tensors": tensors}, 2, init=first, method="lbfgs", max_iterations=1)
    for name, tensor in tensors.items():
        np.testing.assert_allclose(reconstruct(again, name), tensor["data"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pair", "list", "dict", "model"])
@pytest.mark.parametrize("keys", [{}, {"warmup": 4}])
def test_a_stream_starts_from_each_form(form, keys):
    factors = planted((6, 12, 5), 3, np.random.default_rng(6))
    x = dense(factors)
    model = ht.stream(x, 3, init=FORMS[form](np.ones(3), factors), modes=["a", "b", "c"], mode="b", tolerance=0, **keys)
    np.testing.assert_allclose(reconstruct(model), x, atol=1e-3)


def test_a_stream_takes_the_rows_of_ktensor_text_by_position(tmp_path):
    x = dense(planted((6, 5, 12), 3, np.random.default_rng(6)))
    ht.fit(x, 3, tolerance=0, output=tmp_path / "m.ktensor")
    model = ht.stream(x, 3, init=tmp_path / "m.ktensor", mode="mode2")
    np.testing.assert_allclose(reconstruct(model), x, atol=1e-3)
    with pytest.raises(ht.InputError, match="6 rows for mode mode0, and the stream starts with 5"):
        ht.stream(x[1:], 3, init=tmp_path / "m.ktensor", mode="mode2")


def test_matrices_are_refused_for_labels_that_came_in_no_order():
    modes = {"shop": "shop", "item": "item", "day": "day"}
    stream = ht.Stream(rank=1, mode="day", warmup=2, modes=modes, init={"shop": [[1.0], [2.0]]})
    stream.update(pl.DataFrame({"shop": ["south"], "item": ["tea"], "day": [1]}))
    with pytest.raises(ht.InputError, match="labels of mode shop came in no order"):
        stream.update(pl.DataFrame({"shop": ["north"], "item": ["tea"], "day": [2]}))


ONES = [np.ones((rows, 3)) for rows in (9, 8, 7)]


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize(
    ("init", "complaint"),
    [
        (ONES[:2], "for each of the modes mode0, mode1, mode2"),
        ([], "for each of the modes"),
        ([None] * 4, "for each of the modes"),
        ({"day": ONES[0]}, "for each of the modes"),
        ({0: ONES[0]}, "for each of the modes"),
        (ONES[::-1], r"mode0 has the shape \(7, 3\), not \(9, 3\)"),
        ({"mode1": ONES[1][:, :2]}, r"mode1 has the shape \(8, 2\), not \(8, 3\)"),
        ({"mode1": ONES[1] * np.nan}, "finite numbers"),
        ({"mode1": np.ones(8)}, "a matrix of finite numbers"),
        ({"mode1": "ones"}, "a matrix of finite numbers"),
        ({"mode1": ONES[1] * 1j}, "a matrix of finite numbers"),
        ((np.ones(2), ONES), "a column for each weight"),
        ((np.ones(3), []), "has no factors"),
        ((np.ones(2), [matrix[:, :2] for matrix in ONES]), "has rank 2, not 3"),
        ((None, ONES[::-1]), "7 rows for mode mode0"),
        (ONES[0], "a model or matrices"),
        (3, "a model or matrices"),
    ],
)
def test_a_start_that_does_not_suit_is_refused(init, complaint):
    with pytest.raises(ht.InputError, match=complaint):
        ht.fit(counts(), 3, init=init)
