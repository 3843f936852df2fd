"""How questions get their data, and what they say when they cannot."""

import json

import numpy as np
import polars as pl
import pytest
from oracles import reconstruct
from rigs import launch
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli import app

QUICK = {"backend": "numpy", "starts": 1, "max_iterations": 5, "ridge": 0, "prior": 0}


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def log(seed, count=300):
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {"station": rng.choice(list("ABC"), count, p=[0.6, 0.2, 0.2]), "hour": rng.integers(6, size=count)}
    )


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log(0).write_csv("log.csv")
    tensors = {"log": {"path": "log.csv", "loss": "poisson", "modes": {"station": "station", "hour": "hour"}}}
    tensors["staff"] = {"data": np.arange(12.0).reshape(6, 2), "loss": "gaussian", "modes": ["hour", "role"]}
    return ht.fit({"tensors": tensors}, 2, output="m.h5", **QUICK | {"ridge": {"role": 0.1}})


@pytest.mark.slow
def test_every_question_takes_its_data_in_the_same_ways(saved):
    new = log(1)
    new.write_csv("new.csv")
    configuration = {"tensors": {"log": {"path": "new.csv", "modes": {"station": "station", "hour": "hour"}}}}
    questions = [
        lambda data, **keys: saved.score(data, **keys)["rmse"],
        lambda data, **keys: saved.worst_cells(data, **keys)["loss"].sum(),
        lambda data, **keys: saved.row_fit("station", data, **keys)["loss"].sum(),
        lambda data, **keys: saved.events(1, data=data, **keys)["score"].sum(),
        lambda data, **keys: saved.project(data, "hour", **keys).rows.sum(),
        lambda data, **keys: saved.anomalies("hour", data, **keys)["observed"].max(),
    ]
    for ask in questions:
        found = [ask(data, tensor="log") for data in ("new.csv", new, new.to_pandas(), new.to_dict(as_series=False))]
        found += [ask({"log": new}), ask(configuration)]
        assert found == pytest.approx([found[0]] * 6) and found[0] != ask(None, tensor="log")


def test_changed_data_are_refused_unless_they_are_named(saved):
    log(0).reverse().write_csv("log.csv")
    before = saved.score(tensor="log")
    for table in (log(0, 301), log(0).with_columns(pl.col("station").replace("C", "D"))):
        table.write_csv("log.csv")
        for ask in (saved.stability, lambda: saved.project(mode="hour"), lambda: saved.score(tensor="log")):
            with pytest.raises(ht.InputError, match=r"log.csv, have changed since the fit.* pass them as data="):
                ask()
    assert "after the model's" in run("score", "m.h5", "--tensor", "log").stderr
    assert saved.score("log.csv", "log") != before and "stability" not in saved.summary["components"][0]


def test_an_array_that_was_changed_in_place_is_refused(in_any_job):
    x = np.arange(24.0).reshape(2, 3, 4)
    model = ht.fit(x, 1, **QUICK)
    x[1, 2] = x[1, 2, ::-1].copy()
    with pytest.raises(ht.InputError, match="changed since the fit"):
        model.worst_cells()


def test_a_label_that_other_data_never_name_had_no_events(saved):
    assert set(saved.worst_cells(log(1).filter(station="B"), 6, "log")["station"]) == {"A"}


def test_no_output_replaces_an_input(saved):
    text = pl.read_csv("log.csv")
    for model in saved, ht.load("m.h5"), saved.with_rows(saved.project(log(1), "station")):
        with pytest.raises(ht.InputError, match="is an input"):
            model.save("log.csv")
    with pytest.raises(ht.InputError, match="name of a configuration"):
        saved.save("run.yaml")
    assert "is an input" in run("convert", "m.h5", "log.csv", "--overwrite").stderr
    assert pl.read_csv("log.csv").equals(text)


def test_a_message_is_in_the_terms_of_its_caller(saved):
    with pytest.raises(ht.InputError, match=r'as in tensor="log"\.$'):
        saved.score()
    assert run("score", "m.h5").stderr.endswith("as in --tensor log.\n")
    assert "--set data: that is no key" in run("score", "m.h5", "--set", "data=1").stderr
    wrong = [
        (saved.totals, {"tensor": "log", "tensr": 1}),
        (saved.row_fit, {"mode": ["hour"]}),
        (saved.save, {"path": 3}),
        (saved.plot, {"components": 2.5}),
        (saved.name_components, {"names": ["First"]}),
    ]
    for ask, arguments in wrong:
        with pytest.raises(ht.InputError):
            ask(**arguments)


def test_totals_and_top_are_commands_too(saved):
    m = reconstruct(saved, "log")
    found = json.loads(run("totals", "m.h5", "--mode", "hour", "--mode", "station", "--json").stdout)
    assert list(found) == ["hour", "station", "total"] and found["total"] == pytest.approx(m.T.ravel())
    pl.DataFrame({"station": ["B"], "hour": [m[1].argmax()]}).write_csv("seen.csv")
    for given in (["--at", "station=B"], ["seen.csv", "--tensor", "log"]):
        done = run("top", "m.h5", "--mode", "hour", *given, "--count", 2, "--exclude", "seen.csv", "--json")
        assert json.loads(done.stdout)["hour"] == np.argsort(-m[1])[1:3].tolist()
    done = run("top", "m.h5", "--mode", "station", "--exclude-fitted", "--json")
    assert json.loads(done.stdout) == {"station": [], "prediction": []}


def test_a_component_lists_nothing_of_a_tensor_in_which_it_is_negligible():
    a, b = (np.kron(np.eye(2), np.ones((rows, 1))) for rows in (5, 3))
    x, y = 20 * a @ b.T, 20 * a[:, :1] @ b[:, :1].T
    y[-1, -1] = 1
    tensors = {"x": {"data": x, "modes": ["host", "port"]}, "y": {"data": y, "modes": ["host", "query"]}}
    model = ht.fit({"tensors": tensors}, 2, loss="poisson", **QUICK | {"max_iterations": 30, "starts": 3})
    assert [(each["tensors"], list(each["top"])) for each in model.summary["components"]] == [
        (["x", "y"], ["host", "port", "query"]),
        (["x"], ["host", "port"]),
    ]


@pytest.mark.slow
def test_one_process_alone_may_read_a_small_model(tmp_path):
    script = """
import pickle, numpy as np, hpctensor as ht
from mpi4py import MPI
model = ht.fit(np.ones((9, 8, 7)), 1, backend="numpy", starts=1)
if MPI.COMM_WORLD.rank == 1:
    copy = pickle.loads(pickle.dumps(model))
    totals = [round(each.totals()[0, 0]) for each in (model, copy)]
    print(model.factors["mode0"].shape, len(model.to_polars("mode1")), *totals)
"""
    assert launch("-c", script, processes=2, seconds=60).stdout == "(9, 1) 8 504 504\n"


def test_a_replay_knows_the_cells_that_it_took(tmp_path):
    days = np.datetime64("2023-01-02") + np.arange(300) % 30
    days[days == np.datetime64("2023-01-20")] += 1
    days[0] = "2021-05-01"
    table = log(0).with_columns(day=days)
    table.write_csv(tmp_path / "log.csv")
    modes = {"day": {"column": "day", "every": "1d"}, "station": "station"}
    model = ht.stream(tmp_path / "log.csv", 1, loss="poisson", modes=modes, mode="day", backend="numpy", starts=1)
    assert model.summary["tensors"]["x"]["left_out"] == {"at stray times": 1}
    assert model.score()["cells"] == 90 and model.row_fit("day")["cells"][18] == 0
    table[:-1].write_csv(tmp_path / "log.csv")
    with pytest.raises(ht.InputError, match="changed since the fit"):
        model.score()
