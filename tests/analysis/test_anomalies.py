"""Anomalies in planted tensors: what is found, what it is put down to, and how often nothing is."""

import json

import numpy as np
import pytest
from oracles import dense
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli import app

QUICK = {"rank": 2, "backend": "numpy", "starts": 1, "loss": "poisson", "modes": ["station", "hour", "day"]}


def weekly(days=120, seed=0, stations=12):
    rng = np.random.default_rng(seed)
    weights = np.where(np.arange(days)[:, None] % 7 < 5, [20.0, 4.0], [2.0, 10.0])
    return [rng.gamma(1, 1, (stations, 2)), np.kron(np.eye(2), np.ones((4, 1))) + 0.05, weights], rng


def scored(x, how, **keys):
    model = ht.stream(x, mode="day", **QUICK | keys) if how == "stream" else ht.fit(x, **QUICK | keys)
    return model, model.anomalies("day")


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("how", ["stream", "fit"])
def test_each_kind_is_found_and_put_down_to_its_cause(how):
    factors, rng = weekly()
    factors[2][49] = 0
    factors[2][63, 1] *= 0.05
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
    assert top[63]["cause"].startswith(f"component {evening} (") and top[91]["cause"].startswith(
        ("the shape", "the worst cell", "station")
    )
    assert top[105]["cause"].startswith("the worst cell") and top[77]["observed"] == x[..., 77].sum()
    assert set(model.anomalies("day", fdr=0.01)["label"]) <= set(top)


@pytest.mark.parametrize("how", ["stream", "fit"])
@pytest.mark.parametrize("noise", ["none", "days", "cells"])
def test_ordinary_days_raise_as_many_alarms_as_their_p_values_say(how, noise):
    factors, rng = weekly(400, seed=1)
    shape = {"none": None, "days": 400, "cells": (12, 8, 400)}[noise]
    x = rng.poisson(dense(factors) * (rng.gamma(10, 0.1, shape) if shape else 1))
    frame = scored(x, how, **({"decay": 1} if how == "stream" else {}))[1]
    assert (frame["p_value"] < 0.01).mean() <= 0.02 and 0.02 < (frame["p_value"] < 0.1).mean() < 0.14
    assert frame["q_value"].min() > 0.05


def test_odd_stations_are_found_whatever_their_size(tmp_path):
    factors, rng = weekly(28, stations=150)
    rates = dense(factors)
    rates[[20, 90]] = np.roll(rates[[20, 90]], 2, axis=1)
    np.save(tmp_path / "x.npy", rng.poisson(rates))
    ht.fit(tmp_path / "x.npy", output=tmp_path / "m.h5", **QUICK)
    arguments = ["anomalies", str(tmp_path / "m.h5"), "--mode", "station", "--fdr", "0.05", "--json"]
    assert sorted(json.loads(CliRunner().invoke(app, arguments).stdout)["label"]) == [20, 90]


def test_a_saved_model_of_an_array_judges_days_alone_and_stations_with_the_data(tmp_path):
    factors, rng = weekly(70)
    factors[2][30] *= 0.3
    x = rng.poisson(dense(factors))
    ht.fit(x, output=tmp_path / "m.h5", **QUICK)
    model = ht.load(tmp_path / "m.h5")
    assert model.anomalies("day")["label"][0] == 30
    with pytest.raises(ht.InputError, match="only by their data"):
        model.anomalies("station")
    np.testing.assert_allclose(model.anomalies("station", x).sort("label")["observed"], x.sum(axis=(1, 2)))


@pytest.mark.parametrize("how", ["stream", "fit"])
def test_missing_cells_and_days_are_no_drop(how):
    factors, rng = weekly(70)
    x = dense(factors) + rng.normal(0, 0.5, (12, 8, 70))
    x[rng.random(x.shape) < 0.05] = np.nan
    x[..., 40] = np.nan
    x[:, :4, 56] = np.nan
    x[..., 50] *= 0.5
    frame = scored(x, how, loss="gaussian")[1]
    assert frame.filter(frame["score"] > 4)["label"].to_list() == [50]
