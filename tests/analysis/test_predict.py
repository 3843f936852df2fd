"""A model's values at given cells, the cells that it explains worst, and its forms for other packages."""

import csv
import io
import json
import runpy
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from oracles import LOSS_TABLE, dense, draw, reconstruct
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli.analysis import predict
from hpctensor.observations.peaks import peaks

QUICK = {"backend": "numpy", "starts": 1, "max_iterations": 5}
TRIPS = """
rank: 2
tensors:
  trips:
    path: trips.csv
    loss: poisson
    modes:
      zone: {column: id, names: {path: zones.csv, key: id, show: name}}
      hour: {column: pickup, part: hour}
      day: {column: pickup, every: 1d, from: 2023-01-01, until: 2023-01-06}
      miles: {column: distance, every: 0.5}
"""


@pytest.fixture(scope="module")
def trips(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("trips"), np.random.default_rng(0)
    times = [datetime(2023, 1, 1) + timedelta(minutes=int(m)) for m in rng.integers(0, 5 * 1440, 900)]
    table = {"id": rng.integers(7, 10, 900), "pickup": times, "distance": rng.uniform(0, 2, 900)}
    pl.DataFrame(table).write_csv(folder / "trips.csv")
    (folder / "zones.csv").write_text("id,name\n7,Astoria\n8,=Bronx\n9,Corona\n")
    (folder / "run.yaml").write_text(TRIPS)
    return ht.fit(folder / "run.yaml", output=folder / "m.h5", **QUICK), folder


def run(*arguments):
    app = typer.Typer()
    app.command()(predict)
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_it_agrees_with_the_independent_scorer(in_any_job, shared, folder, comm):
    rng = np.random.default_rng(0)
    ht.fit(draw("counts", (6, 5, 4), rng), 2, loss="poisson", output=folder / "m.h5", **QUICK)
    score, coords = runpy.run_path(shared / "tools/score.py"), rng.integers(0, 4, (30, 3))
    expected, model = score["values_at"](score["read"](folder / "m.h5")[0], coords), ht.load(folder / "m.h5")
    if comm.is_root:
        np.savetxt(folder / "cells.tns", coords + 1, "%d")
    for cells in (coords, folder / "cells.tns", {f"mode{n}": coords[:, n] for n in range(3)}):
        np.testing.assert_allclose(model.predict(cells if comm.is_root else None), expected, 1e-12)
    with pytest.raises(ht.InputError, match="index -1 is not in the model's mode1"):
        model.predict([[0, -1, 0]])


@pytest.mark.parametrize(
    "text",
    [
        "zone,hour,day,miles\nCorona,0,2023-01-03,1.5\n",
        "id,pickup,distance\n9,2023-01-03 00:00,1.7\n",
        "Questions\n\nDistance;Zone;note;HOUR;day\n1,9;9.0;a;0;3 Jan 2023 17:00\n",
    ],
)
def test_labels_and_raw_values_find_the_same_cell(trips, tmp_path, text):
    (tmp_path / "q.csv").write_text(text)
    assert trips[0].predict(tmp_path / "q.csv") == pytest.approx([reconstruct(trips[0], "trips")[2, 0, 2, 3]])


def test_a_data_frame_keeps_its_order(trips):
    model, table = trips[0], pl.read_csv(trips[1] / "trips.csv", try_parse_dates=True)
    cells = table["id"] - 7, table["pickup"].dt.hour(), table["pickup"].dt.day() - 1, table["distance"] // 0.5
    expected = reconstruct(model, "trips")[tuple(np.array(cells, int))]
    np.testing.assert_allclose(model.predict(table), expected)
    np.testing.assert_allclose(model.predict(table.to_pandas()), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Atlantis,0,2023-01-03,1", 'line 3: zone "Atlantis" is not in the model\'s zone'),
        ("Corona,24,2023-01-03,1", 'line 3: hour "24" is not in'),
        ("Corona,0,2022-12-31,1", 'line 3: day "2022-12-31" lies outside'),
        ("Corona,0,2023-01-03,9", 'line 3: miles "9" is not in'),
        ("Corona,0,,1", "line 3: day is empty"),
    ],
)
def test_an_unknown_label_is_named(trips, tmp_path, line, message):
    (tmp_path / "q.csv").write_text(f"zone,hour,day,miles\nCorona,0,2023-01-03,1\n{line}\n")
    done = run(trips[1] / "m.h5", tmp_path / "q.csv")
    assert done.exit_code == 2 and f"q.csv, {message}" in done.stderr


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("hpctensor.io.text.BLOCK_BYTES", 100)
    monkeypatch.setattr("hpctensor.analysis.batches._LARGEST_BATCH", 100)
    monkeypatch.setattr("hpctensor.io.tables.pieces._ROWS_LIKE_A_BLOCK", 7)


@pytest.mark.slow
def test_batches_keep_their_order_and_one_spelling(in_any_job, small_batches, folder, comm):
    rng, days = np.random.default_rng(0), [datetime(2023, 2, day) for day in range(1, 15)]
    shops, when = rng.integers(0, 3, 40), np.sort(np.append(rng.integers(0, 14, 38), [0, 13]))
    table = pl.DataFrame({"shop": np.array(["a", "b", "c"])[shops], "date": [days[n] for n in when]})
    modes = {"shop": "shop", "day": {"column": "date", "every": "1d"}}
    model = ht.fit({"tensors": {"x": {"data": table if comm.is_root else None, "modes": modes}}}, 2, **QUICK)
    expected = reconstruct(model)[shops, when]
    if comm.is_root:
        model_rows = np.column_stack([shops, when])
        # Only the last rows show that the day comes first, and that indices count from 0.
        table.write_csv(folder / "q.csv", datetime_format="%d/%m/%Y")
        np.savetxt(folder / "q.tns", np.vstack([np.ones((60, 2)), model_rows]), "%d")
        table.write_parquet(folder / "q.parquet")
        table[:20].write_csv(folder / "ambiguous.csv", datetime_format="%d/%m/%Y")
        (folder / "wrong.csv").write_text((folder / "q.csv").read_text() + "z,14/02/2023\n")
        (folder / "damaged.csv").write_bytes((folder / "q.csv").read_bytes() + b"\n" * 100 + b"\xff,14/02/2023\n")
    for name in ("q.csv", "q.parquet", "q.tns"):
        np.testing.assert_allclose(model.predict(folder / name)[-40:], expected)
    np.testing.assert_allclose(model.predict(folder / "wrong.csv", unknown="nan"), [*expected, np.nan])
    messages = {"wrong": 'line 42: shop "z" is not in', "ambiguous": "no row settles which", "damaged": "line 142"}
    for name, message in messages.items():
        with pytest.raises(ht.InputError, match=message):
            model.predict(folder / f"{name}.csv")


def test_the_command_joins_its_batches(trips, small_batches, tmp_path):
    model, cells = trips[1] / "m.h5", tmp_path / "q.csv"
    pl.read_csv(trips[1] / "trips.csv")[:12].write_csv(cells)
    listed = json.loads(run(model, cells, "--json", "--output", tmp_path / "p.csv").stdout)
    assert listed["prediction"] == pl.read_csv(tmp_path / "p.csv")["prediction"].to_list()
    assert len(listed["id"]) == 12 and run(model, cells).stdout == (tmp_path / "p.csv").read_text()
    cells.write_text("id,pickup,distance\n")
    assert run(model, cells).stdout == '"id","pickup","distance","prediction"\n'


def test_the_command_writes_safe_csv_and_spares_its_inputs(trips, tmp_path):
    model, folder = trips
    (tmp_path / "q.csv").write_text("zone,hour,day,miles\n=Bronx,1,2023-01-01,0\n")
    [row] = csv.DictReader(io.StringIO(run(folder / "m.h5", tmp_path / "q.csv").stdout))
    assert (row["zone"], float(row["prediction"])) == (
        "'=Bronx",
        pytest.approx(reconstruct(model, "trips")[1, 1, 0, 0]),
    )
    assert run(folder / "m.h5", "--worst", 3, "--output", tmp_path / "w.csv").exit_code == 0
    assert (
        pl.read_csv(tmp_path / "w.csv")["loss"].to_list()
        == json.loads(run(folder / "m.h5", "--json").stdout)["loss"][:3]
    )
    assert "already exists" in run(folder / "m.h5", "--output", tmp_path / "w.csv").stderr
    assert "is an input" in run(folder / "m.h5", "--output", folder / "trips.csv", "--overwrite").stderr
    assert "trips.csv is not a model" in run(folder / "trips.csv").stderr


@pytest.mark.parametrize("name", ["gaussian", "poisson", "bernoulli_logit"])
def test_the_worst_cells_are_those_of_brute_force_zeros_included(in_any_job, name):
    loss, formula, kind = LOSS_TABLE[name]
    x = abs(draw(kind, (7, 6, 5), np.random.default_rng(1), density=0.8))
    x[0, 0, :2] = np.nan
    model = ht.fit(x, 2, loss=loss, **QUICK)
    m = reconstruct(model)
    excess = np.nan_to_num(formula(x, m) - (formula(x, x) if kind != "binary" else 0), nan=-1)
    worst = model.worst_cells(x, 30)
    cells = tuple(worst[mode].to_numpy() for mode in model.modes["x"])
    np.testing.assert_allclose(worst["loss"], np.sort(excess.ravel())[::-1][:30], atol=1e-8)
    np.testing.assert_allclose(
        [worst["observed"], worst["prediction"], worst["loss"]], [x[cells], m[cells], excess[cells]], atol=1e-8
    )
    assert (worst["observed"] == 0).any()


@given(st.lists(st.integers(1, 6), min_size=2, max_size=4), st.integers(0, 99), st.floats(0, 9))
def test_no_peak_is_pruned(shape, seed, bar):
    rng = np.random.default_rng(seed)
    factors, weights = [rng.normal(size=(n, 3)) for n in shape], rng.normal(size=3)
    found = peaks(factors, weights, [np.arange(n) for n in shape], np.square, bar)
    assert sorted(np.transpose(found).tolist()) == np.argwhere(dense(factors, weights) ** 2 > bar).tolist()


def test_a_hole_is_found_among_more_cells_than_an_integer_counts():
    coords = np.argwhere(np.ones((2,) * 6))[1:] * 9_999
    x = ht.Share(coords, np.full(len(coords), 50.0), (10_000,) * 6)
    *cell, observed, prediction, _ = ht.fit(x, 1, loss="poisson", **QUICK).worst_cells(x, 1).row(0)
    assert (cell, observed) == ([0] * 6, 0) and prediction > 30


def test_other_packages_get_the_same_model(trips):
    model, tensorly = trips[0], pytest.importorskip("tensorly")
    np.testing.assert_allclose(model.to_pyttb().double(), reconstruct(model, "trips"))
    np.testing.assert_allclose(tensorly.cp_to_tensor(model.to_tensorly()), reconstruct(model, "trips"))
    assert model.to_pandas("zone").loc["Corona"].tolist() == model.factors["zone"][2].tolist()
    assert model.to_polars("zone").row(2) == ("Corona", *model.factors["zone"][2])
    assert len(model.plot([1], ["zone", "hour"]).axes) == 2
