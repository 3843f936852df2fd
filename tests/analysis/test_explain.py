"""From components and anomalies back to cells, and to the rows of the files."""

import json
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from oracles import dense, planted, reconstruct
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli import app

QUICK = {"backend": "numpy", "starts": 1, "prior": 0, "max_iterations": 60}
MODES = {"shop": "shop", "item": "sku", "day": {"column": "sold", "every": "1d"}}
BURST, CLOSED = "2023-01-24", "2023-02-07"


def sales():
    """A line for each sale, in no order. One shop sells jam wildly on one day, and on another it is closed."""
    rng = np.random.default_rng(0)
    counts = rng.poisson(2 * dense(planted((4, 3), 2, rng, share=1))[..., None] * np.tile([1, 1, 1, 1, 1, 3, 2], 8))
    counts[2, 1, 23] = 150
    counts[1, :, 37] = 0
    events = rng.permutation(np.repeat(np.argwhere(counts), counts[counts > 0], axis=0)).tolist()
    rows = [(f"s{s}", ["ham", "jam", "tea"][i], str(date(2023, 1, 1) + timedelta(d))) for s, i, d in events]
    return pl.DataFrame(rows, ["shop", "sku", "sold"], orient="row").with_row_index("receipt")


@pytest.fixture
def shop(folder, comm):
    table = sales()
    if comm.is_root:
        table[:3000].write_csv(folder / "sales1.csv")
        table[3000:].write_csv(folder / "sales2.csv")
    comm.allgather(None)
    keys = {"modes": MODES, "loss": "poisson", "where": {"receipt": {"above": 40}}}
    return ht.fit(folder / "sales*.csv", 2, **keys, **QUICK), table[41:]


@pytest.mark.parametrize("loss", ["poisson", "gaussian"])
def test_a_components_cells_agree_with_brute_force(loss, in_any_job):
    rng = np.random.default_rng(1)
    x = rng.poisson(dense(planted((7, 6, 5), 3, rng)) + 0.5) * 1.0
    x[0, 0] = np.nan
    model = ht.fit(x, 3, loss=loss, ridge=0, **QUICK)
    m = reconstruct(model)
    own = dense([factor[:, 1:2] for factor in model.factors.values()], model.weights["x"][1])
    scores = np.where(x > 0, x * own / m if loss == "poisson" else (x - m + own) ** 2 - (x - m) ** 2, -np.inf)
    found = model.events(component=2, count=9)
    cells = tuple(found.select("mode0", "mode1", "mode2").to_numpy().T)
    np.testing.assert_allclose(found["score"], np.sort(scores, axis=None)[::-1][:9])
    expected = np.array([x[cells], m[cells], own[cells], scores[cells]]).T
    np.testing.assert_allclose(found.select("observed", "prediction", "contribution", "score"), expected)
    there = model.events(component=2, count=2, at={"mode1": 4})
    np.testing.assert_allclose(there["score"], np.sort(scores[:, 4], axis=None)[::-1][:2])


def test_source_rows_are_the_first_lines_of_each_cell(shop, folder, in_any_job):
    model, table = shop
    cells, rows = model.events(1, 3), model.events(1, 3, rows=4, columns=["receipt"])
    assert cells["rows"].to_list() == cells["observed"].to_list()
    wanted = [table.filter(shop=s, sku=i, sold=d)["receipt"][:4] for s, i, d in cells[:, :3].rows()]
    assert rows["receipt"].cast(int).to_list() == pl.concat(wanted).to_list()
    for row in rows.iter_rows(named=True):
        line = (folder / row["file"]).read_text().splitlines()[row["line"] - 1]
        assert line == "{receipt},{shop},{item},{day}".format(**row)
    assert cells["source"][0].startswith(f"{rows['file'][0]}:{rows['line'][0]}")


def test_an_anomaly_is_traced_to_its_cells_though_the_model_has_taken_it_in(shop, in_any_job):
    model, _ = shop
    assert model.anomalies("day")["label"][0] == BURST
    first = model.events(at={"day": date.fromisoformat(BURST)}).row(0, named=True)
    assert (first["shop"], first["item"], first["day"]) == ("s2", "jam", BURST)
    assert first["rows"] > 140 and first["expected"] < 20
    assert model.predict({"shop": ["s2"], "item": ["jam"], "day": [BURST]})[0] > 2 * first["expected"]
    closed = model.events(at={"day": CLOSED}, count=2)
    assert closed.select("shop", "observed", "rows", "source").rows() == [("s1", 0, 0, None)] * 2


def test_rows_of_a_wide_table_with_names(tmp_path):
    values = np.outer(np.arange(1.0, 9), [1, 5, 2])
    table = pl.DataFrame({"id": np.arange(8)[::-1], "a": values[:, 0], "b": values[:, 1], "c": values[:, 2]})
    table.write_parquet(tmp_path / "wide.parquet")
    pl.DataFrame({"id": range(8), "name": list("hgfedcba")[::-1]}).write_csv(tmp_path / "names.csv")
    names = {"path": tmp_path / "names.csv", "key": "id", "show": "name"}
    modes = {"who": {"column": "id", "names": names}, "what": {"across": "rest"}}
    found = ht.fit(tmp_path / "wide.parquet", 1, modes=modes, **QUICK).events(1, 2, rows=3)
    assert found.select("who", "what", "observed", "line", "id").rows() == [("a", "b", 40, 8, 0), ("b", "b", 35, 7, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Say what to explain"),
        (["--component", "0"], "count from 1 to 2"),
        (["--at", "day=2024-01-01"], 'no day "2024-01-01"'),
        (["--at", "week=1"], 'no mode "week"'),
        (["--at", "day"], "give one label"),
        (["--component", "1", "--count", "0"], "Ask for 1 to"),
        (["--component", "1", "--rows", "2", "--column", "reciept"], 'nearest is "receipt"'),
    ],
)
def test_the_command_refuses(shop, folder, arguments, message):
    shop[0].save(folder / "m.h5")
    result = CliRunner().invoke(app, ["explain", str(folder / "m.h5"), *arguments])
    assert result.exit_code == 2 and message in result.stderr


def test_the_command_gives_what_python_does(shop, folder):
    shop[0].save(folder / "m.h5")
    result = CliRunner().invoke(app, ["explain", str(folder / "m.h5"), "--at", f"day={BURST}", "--rows", "2", "--json"])
    assert json.loads(result.stdout)["line"] == shop[0].events(at={"day": BURST}, rows=2)["line"].to_list()
