"""`init:` with a saved model."""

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
