"""Anomalies in planted tensors: what is found, what it is put down to, and how often nothing is."""

import json

import numpy as np
import polars as pl
import pytest
from oracles import dense
from scipy.stats import false_discovery_control
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.analysis import group_tests, sampling_noise
from hpctensor.cli import app

QUICK = {"rank": 2, "backend": "numpy", "starts": 1, "loss": "poisson", "modes": ["station", "hour", "day"]}
BY_HOUR = {"rank": 1, "backend": "numpy", "starts": 1, "modes": {"shop": "shop", "t": {"column": "t", "every": "1h"}}}


def weekly(days=120, seed=0, stations=12):
    rng = np.random.default_rng(seed)
    weights = np.where(np.arange(days)[:, None] % 7 < 5, [20.0, 4.0], [2.0, 10.0])
    return [rng.gamma(1, 1, (stations, 2)), np.kron(np.eye(2), np.ones((4, 1))) + 0.05, weights], rng


def scored(x, how, **keys):
    model = ht.stream(x, mode="day", **QUICK | keys) if how == "stream" else ht.fit(x, **QUICK | keys)
    return model, model.anomalies("day")


def log(start, seconds, rng):
    """Events at random times, 200 an hour."""
    times = np.datetime64(start, "ms") + rng.integers(1000 * seconds, size=seconds // 18).astype("m8[ms]")
    return pl.DataFrame({"t": times, "shop": rng.integers(3, size=len(times))})


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("how", ["stream", "fit"])
def test_each_kind_is_found_and_put_down_to_its_cause(how):
    factors, rng = weekly()
    factors[2][49] = 0
    factors[2][63] *= [1.08, 0.05]
    factors[2][77] *= 2
    rates = dense(factors)
    rates[..., 91] = rates[::-1, :, 91]
    x = rng.poisson(rates)
    x[3, 0, 105] += 70
    model, frame = scored(x, how)
    top = {row["label"]: row for row in frame.head(5).iter_rows(named=True)}
    assert set(top) == {49, 63, 77, 91, 105} and frame["score"].is_sorted(descending=True)
    assert top[49]["cause"] == "the total is at 0% of the expected" and top[49]["observed"] == 0
    assert top[49]["expected"] == pytest.approx(rates[..., 42].sum(), rel=0.05)
    evening = model.factors["hour"][4:].sum(axis=0).argmax() + 1
    assert top[63]["cause"].startswith(f"component {evening} (") and top[77]["observed"] == x[..., 77].sum()
    causes = ("the shape", "the worst cell", "station") if how == "stream" else "the shape"
    assert top[91]["cause"].startswith(causes) and top[105]["cause"].startswith(causes)
    assert set(model.anomalies("day", fdr=0.01)["label"]) <= set(top)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stream", "fit"])
@pytest.mark.parametrize("noise", ["none", "days", "cells"])
def test_ordinary_days_raise_no_more_alarms_than_their_p_values_say(how, noise):
    factors, rng = weekly(400, seed=1)
    shape = {"none": None, "days": 400, "cells": (12, 8, 400)}[noise]
    x = rng.poisson(dense(factors) * (rng.gamma(10, 0.1, shape) if shape else 1))
    frame = scored(x, how, **({"decay": 1} if how == "stream" else {}))[1]
    assert (frame["p_value"] < 0.01).mean() <= 0.02 and 0.02 < (frame["p_value"] < 0.1).mean() < 0.14
    assert frame["q_value"].min() > 0.05
    if how == "fit":
        np.testing.assert_allclose(frame["q_value"], false_discovery_control(frame["p_value"]))


@pytest.mark.slow
@pytest.mark.parametrize("is_sampled", [False, True])
def test_odd_stations_are_found_whatever_their_size(tmp_path, monkeypatch, is_sampled):
    if is_sampled:
        monkeypatch.setattr(sampling_noise, "FEWEST_DRAWS", 1)
    factors, rng = weekly(70, stations=150)
    rates = dense(factors) / 10
    rates[[20, 90]] = np.roll(rates[[20, 90]], 2, axis=1)
    np.save(tmp_path / "x.npy", rng.poisson(rates))
    ht.fit(tmp_path / "x.npy", output=tmp_path / "m.h5", **QUICK)
    arguments = ["anomalies", str(tmp_path / "m.h5"), "--mode", "station", "--fdr", "0.05", "--json"]
    assert sorted(json.loads(CliRunner().invoke(app, arguments).stdout)["label"]) == [20, 90]


def test_hosts_sorted_by_group_and_by_size_are_no_sequence():
    rng = np.random.default_rng(3)
    hosts = np.repeat(np.eye(2), 40, axis=0) * 300 / np.arange(1, 81)[:, None]
    x = rng.poisson(dense([hosts, rng.dirichlet(np.full(15, 0.2), 2).T, np.ones((20, 2))]))
    model = ht.fit(x, **QUICK)
    assert model.anomalies("station", fdr=0.05).is_empty() and model.anomalies(["station", "day"], fdr=0.05).is_empty()


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize(("loss", "sample"), [("poisson", 2**17), ("poisson", 500), ("gaussian", 2**17)])
def test_a_station_is_judged_in_each_day_by_its_own_history(monkeypatch, loss, sample):
    monkeypatch.setattr(group_tests, "FEWEST_DRAWS", sample)
    factors, rng = weekly(70, stations=20)
    quiet, *_, middling, busy = np.argsort(factors[0].sum(axis=1))
    x = rng.poisson(dense(factors))
    x[quiet, :, 30] += 12
    x[busy, :, 44] = 0
    x[middling, :, 50:54] *= 20 if loss == "poisson" else 3
    frame = ht.fit(x, **QUICK | {"loss": loss}).anomalies(["day", "station"], fdr=0.01)
    assert frame.columns[:3] == ["day", "station", "score"]
    assert set(frame.select("station", "day").rows()) == {(quiet, 30), (busy, 44)} | {
        (middling, t) for t in range(50, 54)
    }
    np.testing.assert_array_equal(frame["observed"], x.sum(axis=1)[frame["station"], frame["day"]])
    np.testing.assert_allclose(frame["expected"], dense(factors).sum(axis=1)[frame["station"], frame["day"]], rtol=0.2)


@pytest.mark.slow
def test_pairs_cost_by_the_nonzeros_and_the_command_takes_several_modes(tmp_path):
    rng = np.random.default_rng(4)
    rows = rng.integers([20_000, 20_000, 3], size=(30_000, 3))
    pl.DataFrame(np.vstack([rows, [[7, 9, 1]] * 25]), ["a", "b", "c"]).write_csv(tmp_path / "x.csv")
    ht.fit(tmp_path / "x.csv", output=tmp_path / "m.h5", **QUICK | {"rank": 1, "modes": {each: each for each in "abc"}})
    arguments = ["anomalies", str(tmp_path / "m.h5"), "--mode", "a", "--mode", "b", "--fdr", "0.05", "--json"]
    found = json.loads(CliRunner().invoke(app, arguments).stdout)
    assert (found["a"], found["b"], found["observed"]) == ([7], [9], [25])


def test_the_totals_shown_are_those_of_the_tensor_that_the_cause_names():
    factors, rng = weekly(70)
    first, second = rng.poisson(dense(factors)), rng.poisson(dense(factors)[:5].sum(axis=1))
    second[:, 33] *= 2
    tensors = {
        "trips": {"data": first, "modes": QUICK["modes"], "loss": "poisson"},
        "sales": {"data": second, "modes": ["shop", "day"], "loss": "poisson"},
    }
    top = ht.fit({"rank": 2, "backend": "numpy", "starts": 1, "tensors": tensors}).anomalies("day").row(0, named=True)
    assert (top["label"], top["tensor"], top["observed"]) == (33, "sales", second[:, 33].sum())
    assert f"the total of sales is at {top['observed'] / top['expected']:.0%} of the expected" in top["cause"]


def test_a_saved_model_of_an_array_judges_days_alone_and_stations_with_the_data(tmp_path):
    factors, rng = weekly(70)
    factors[2][30] *= 0.3
    x = rng.poisson(dense(factors))
    ht.fit(x, output=tmp_path / "m.h5", **QUICK)
    model = ht.load(tmp_path / "m.h5")
    assert model.anomalies("day")["label"][0] == 30
    for modes in ("station", ["station", "day"]):
        with pytest.raises(ht.InputError, match="only by their data"):
            model.anomalies(modes)
    with pytest.raises(ht.InputError, match="No tensor has the modes day, day"):
        model.anomalies(["day", "day"], x)
    np.testing.assert_allclose(model.anomalies("station", x).sort("label")["observed"], x.sum(axis=(1, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stream", "fit"])
def test_missing_cells_and_days_are_no_drop(how):
    factors, rng = weekly(70)
    x = dense(factors) + rng.normal(0, 0.5, (12, 8, 70))
    x[rng.random(x.shape) < 0.05] = np.nan
    x[..., 40] = np.nan
    x[:, :4, 56] = np.nan
    x[..., 50] *= 0.5
    model, frame = scored(x, how, loss="gaussian")
    assert frame.filter(frame["score"] > 4)["label"].to_list() == [50]
    assert set(model.anomalies(["station", "day"], x, fdr=0.01)["day"]) == {50}


@pytest.mark.parametrize("start", ["2023-03-24T00:40", "2023-10-27T00:40"])
def test_a_change_of_the_clocks_and_the_partial_ends_of_a_log_are_no_anomalies(tmp_path, start):
    frame = log(start, 96 * 3600 - 1800, np.random.default_rng(5)).with_columns(pl.col("t").dt.replace_time_zone("UTC"))
    ht.fit(frame, loss="poisson", timezone="Europe/Paris", output=tmp_path / "m.h5", **BY_HOUR)
    model = ht.load(tmp_path / "m.h5")
    assert model.anomalies("t", fdr=0.05).is_empty() and model.anomalies(["shop", "t"], frame, 0.05).is_empty()
    assert model.forecast(1).summary["forecast"]["tensors"]["x"]["total"][0] == pytest.approx(200, rel=0.05)


def test_a_drop_in_the_last_bin_is_found_if_the_log_runs_to_its_end():
    frame = log("2023-05-01", 48 * 3600, np.random.default_rng(6))
    frame = frame.filter((pl.col("t") < np.datetime64("2023-05-02T23:00")) | (pl.col("shop") == 0))
    assert ht.fit(frame, loss="poisson", **BY_HOUR).anomalies(fdr=0.05)["label"].to_list() == ["2023-05-02T23:00:00"]
