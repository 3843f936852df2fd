"""Comparison of models, core consistency and the fit of rows."""

import json

import numpy as np
import polars as pl
import pytest
from oracles import dense, planted, reconstruct
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli import app

QUICK = {"backend": "numpy", "starts": 2, "max_iterations": 80}


def noisy(seed, shape=(12, 11, 10), rank=3, noise=0.3):
    rng = np.random.default_rng(seed)
    factors = [rng.normal(size=(rows, rank)) for rows in shape]
    return rng.normal(dense(factors), noise), factors


def table_of(x, shops, first_day):
    rows = [(shops[i], j, first_day + k, x[i, j, k]) for i, j, k in np.ndindex(x.shape)]
    return pl.DataFrame(rows, ["shop", "item", "day", "n"], orient="row")


def test_compare_matches_rows_by_label(in_any_job):
    x, _ = noisy(0)
    shops = [f"s{n}" for n in range(12)]
    keys = {"value": {"sum": "n"}, **QUICK}
    one = ht.fit(table_of(x[:9], shops, 0), 3, modes={"shop": "shop", "item": "item", "day": "day"}, **keys)
    other = ht.fit(table_of(x[3:], shops[3:], 50), 2, modes={"day": "day", "shop": "shop", "item": "item"}, **keys)
    found = ht.compare(one, other)
    assert found["component"].to_list() == [1, 2, 3] and found["other"].null_count() == 1
    assert found["cosine_day"].is_null().all()
    for row in found.drop_nulls("other").iter_rows(named=True):
        r, s = row["component"] - 1, row["other"] - 1
        a, b = one.factors["shop"][3:, r], other.factors["shop"][:6, s]
        items = abs(one.factors["item"][:, r] @ other.factors["item"][:, s])
        assert row["similarity"] == pytest.approx(abs(a @ b) / np.linalg.norm(a) / np.linalg.norm(b) * items)
        assert row["similarity"] > 0.95
    assert ht.compare(other, one)["component"].to_list() == [1, 2, None]


def test_the_compare_command_takes_imported_models_and_keeps_its_inputs(tmp_path):
    x, _ = noisy(1)
    ht.fit(x, 3, modes=["a", "b", "c"], **QUICK).save(tmp_path / "a.h5")
    ht.fit(x, 3, seed=1, **QUICK).save(tmp_path / "b.ktensor")
    ht.fit(x, 3, **QUICK).save(tmp_path / "c.h5")
    for other in ("b.ktensor", "c.h5"):
        result = CliRunner().invoke(app, ["compare", str(tmp_path / "a.h5"), str(tmp_path / other), "--json"])
        assert min(json.loads(result.stdout)["similarity"]) > 0.999
    with pytest.raises(ht.InputError, match="no mode with a label in common"):
        ht.compare(tmp_path / "a.h5", ht.fit(x[0], 1, **QUICK))


@pytest.mark.parametrize("shape", [(12, 11, 10), (6, 5, 7, 6)])
def test_core_consistency_agrees_with_a_dense_tucker_core(shape, in_any_job):
    x, _ = noisy(2, shape)
    x[abs(x) < 0.05] = 0
    found = []
    for rank in (3, 5):
        model, core = ht.fit(x, rank, **QUICK), x
        for factor in model.factors.values():
            core = np.tensordot(core, np.linalg.pinv(factor * model.weights["x"] ** (1 / x.ndim)), (0, 1))
        core[np.diag_indices(rank, x.ndim)] -= 1
        found.append(model.core_consistency())
        assert found[-1] == pytest.approx(100 - 100 * (core**2).sum() / rank)
    assert found[0] > 95 > found[1]
    x[0, 0, 0] = np.nan
    assert ht.fit(x, 3, ridge=0, **QUICK).core_consistency() is None


def test_the_fit_of_rows_agrees_with_brute_force(in_any_job):
    rng = np.random.default_rng(3)
    x = rng.poisson(dense(planted((9, 8, 7), 2, rng))) * 1.0
    x[:, 5] = rng.poisson(2, (9, 7))
    model = ht.fit(x, 2, **QUICK)
    found, squares = model.row_fit("mode1"), ((x - reconstruct(model)) ** 2).sum(axis=(0, 2))
    np.testing.assert_allclose(found["loss"], squares)
    np.testing.assert_allclose(found["relative_loss"], squares / (x**2).sum(axis=(0, 2)))
    np.testing.assert_allclose(found["leverage"], (np.linalg.qr(model.factors["mode1"])[0] ** 2).sum(axis=1))
    assert found["cells"].to_list() == np.count_nonzero(x, axis=(0, 2)).tolist()
