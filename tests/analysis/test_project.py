"""Factor rows for new data."""

import json
from datetime import date, timedelta

import h5py
import numpy as np
import polars as pl
import pytest
import typer
from oracles import LOSS_TABLE, dense, draw, planted
from scipy.optimize import nnls
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli.analysis import project

TIGHT = {"backend": "numpy", "starts": 1, "tolerance": 1e-13, "max_iterations": 400}
RUN = """
rank: 2
prior: 0
tensors:
  trips:
    path: trips.csv
    loss: poisson
    value: {sum: n}
    modes: {zone: zone, kind: kind, day: {column: date, every: 1d, from: 2023-01-01, until: 2023-01-13}}
  weather:
    path: weather.csv
    modes: {day: {column: date, every: 1d}, variable: {across: [rain, wind], standardize: true}}
"""


def sample(kind, rng, shape=(6, 12, 10)):
    mean = dense(planted(shape, 2, rng, share=0.8))
    if kind == "binary":
        return (rng.random(shape) < mean / (mean + 9)) * 1.0
    return {"real": rng.normal(mean), "counts": rng.poisson(mean + 1), "positive": rng.gamma(9, mean + 1) / 9}[
        kind
    ] * 1.0


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSS_TABLE)
def test_a_tensors_own_slices_give_back_their_rows(name):
    loss, _, kind = LOSS_TABLE[name]
    x = sample(kind, np.random.default_rng(0))
    x[1, :3, 2] = np.nan
    model = ht.fit(x, 1 if kind == "binary" else 2, loss=loss, **TIGHT)
    np.testing.assert_allclose(model.project(x[[4, 1]], "mode0").rows, model.factors["mode0"][[4, 1]], atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"ridge": 3},
        {"l1": 4},
        {"ridge": 1, "l1": 2, "nonnegative": True},
        {"ridge": {"j": 0.1}},
        {"l1": {"i": 1, "k": 3}},
    ],
)
def test_so_they_do_under_penalties_and_coupling(keys, tmp_path):
    x = sample("real", np.random.default_rng(1))
    data = {"a": x, "b": x[:, :, 0] + x[:, :, 1]}
    tensors = {name: {"data": data[name], "modes": list("ijk")[: data[name].ndim], "weight": 1} for name in data}
    model = ht.fit({"tensors": tensors}, 2, **keys, **TIGHT)
    model.save(tmp_path / "older.h5")
    with h5py.File(tmp_path / "older.h5", "r+") as file:
        del file["fit"]
    for either in (model, ht.load(tmp_path / "older.h5")):
        found = either.project({name: each[2:5] for name, each in data.items()}, "i")
        np.testing.assert_allclose(found.rows, model.factors["i"][2:5], atol=2e-4)


def test_new_rows_are_those_of_nonnegative_least_squares(in_any_job):
    rng = np.random.default_rng(2)
    model = ht.fit(sample("real", rng), 3, nonnegative=True, backend="numpy", starts=1, max_iterations=8)
    # Most rows of the fixed modes have no entry, and count all the same.
    new = draw("real", (5, 12, 10), rng, density=0.02)
    new[0, 0, 0], new[4] = np.nan, np.nan
    design = (model.factors["mode1"][:, None] * model.factors["mode2"] * model.weights["x"]).reshape(-1, 3)
    expected = [nnls(design[~np.isnan(y)], y[~np.isnan(y)])[0] for y in new[:4].reshape(4, -1)]
    np.testing.assert_allclose(model.project(new, "mode0").rows, [*expected, [0, 0, 0]], atol=1e-7)
    assert 0 < np.count_nonzero(expected) < 12
    with pytest.raises(ht.InputError, match="11 rows of mode1, but the model has 12"):
        model.project(new[:, 1:], "mode0")


def test_files_count_from_one_and_arrays_from_zero(tmp_path):
    x = sample("counts", np.random.default_rng(3))
    x[2, :, -1] = 0
    for name, part in {"x.tns": x, "new.tns": x[2:3]}.items():
        np.savetxt(tmp_path / name, np.column_stack([np.argwhere(part) + 1, part[part != 0]]), "%d")
    for fitted, new in (
        (tmp_path / "x.tns", x[2:3]),
        (x, tmp_path / "new.tns"),
        (tmp_path / "x.tns", tmp_path / "new.tns"),
    ):
        model = ht.fit(fitted, 2, **TIGHT)
        np.testing.assert_allclose(model.project(new, "mode0").rows, model.factors["mode0"][2:3], atol=1e-5)


@pytest.fixture
def tables(tmp_path):
    rng, days = np.random.default_rng(4), np.array([date(2023, 1, 1) + timedelta(n) for n in range(12)])
    zone, day, kind = np.nonzero(x := sample("counts", rng))
    trips = pl.DataFrame({"zone": [f"z{n}" for n in zone], "kind": kind, "date": days[day].tolist(), "n": x[x != 0]})
    weather = pl.DataFrame({"date": days.tolist(), "rain": rng.normal(9, 3, 12), "wind": rng.normal(size=12)})
    trips.write_csv(tmp_path / "trips.csv")
    weather.write_csv(tmp_path / "weather.csv")
    (tmp_path / "run.yaml").write_text(RUN)
    return {"trips": trips, "weather": weather}


def test_later_days_are_read_and_standardized_as_the_fitted_ones_were(tables, tmp_path):
    model = ht.fit(tmp_path / "run.yaml", **TIGHT)
    later = {
        name: table.filter(pl.col("date").dt.day() > 9).with_columns(pl.col("date") + timedelta(31))
        for name, table in tables.items()
    }
    later["trips"] = pl.concat([later["trips"], later["trips"][:1].with_columns(zone=pl.lit("new"))])
    found = model.project(later, "day")
    assert found.labels.tolist() == ["2023-02-10", "2023-02-11", "2023-02-12"]
    assert found.left_out == {"trips": {"cells of an unknown zone": 1}}
    np.testing.assert_allclose(found.rows, model.factors["day"][9:], atol=2e-4)
    with pytest.raises(ht.InputError, match="Say which tensor"):
        model.project(later["trips"], "day")

    # A file from before the group `fit` needs its table, and one from since does not.
    model.save(tmp_path / "m.h5")
    model.save(tmp_path / "older.h5")
    with h5py.File(tmp_path / "older.h5", "r+") as file:
        del file["fit"]
    np.testing.assert_allclose(ht.load(tmp_path / "older.h5").project(later, "day").rows, found.rows, atol=1e-6)
    tables["weather"][1:].write_csv(tmp_path / "weather.csv")
    with pytest.raises(ht.InputError, match="it has changed"):
        ht.load(tmp_path / "older.h5").project(later, "day")
    (tmp_path / "weather.csv").unlink()
    np.testing.assert_allclose(ht.load(tmp_path / "m.h5").project(later, "day").rows, found.rows, atol=1e-9)


def test_the_command_takes_a_file_a_configuration_or_nothing(tables, tmp_path):
    model, app = ht.fit(tmp_path / "run.yaml", output=tmp_path / "m.h5", **TIGHT), typer.Typer()
    app.command()(project)
    for mode, data in (("zone", [tmp_path / "trips.csv"]), ("day", [tmp_path / "run.yaml"]), ("variable", [])):
        done = CliRunner().invoke(app, list(map(str, [tmp_path / "m.h5", *data, "--mode", mode, "--json"])))
        labels, *columns = json.loads(done.stdout).values()
        assert labels == model.labels[mode].tolist()
        np.testing.assert_allclose(np.transpose(columns), model.factors[mode], atol=2e-4)


def test_a_streamed_model_is_an_ordinary_one():
    rng = np.random.default_rng(5)
    x = dense(planted((20, 6, 5), 2, rng))
    model = ht.stream(x, 2, mode="mode0", warmup=8, backend="numpy")
    assert model.status == "streamed" and len(model.stream["local_loss"]) == 20
    np.testing.assert_allclose(model.project(x[-2:]).rows, model.factors["mode0"][-2:], atol=1e-2)
    assert model.predict([[19, 0, 0]]) == pytest.approx([x[19, 0, 0]], abs=1e-2)
