"""Forecasts of planted series, judged by the future that was kept from them."""

import json

import numpy as np
import polars as pl
import pytest
from oracles import dense, reconstruct
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli import app
from hpctensor.expectation.backtest import forecast_series
from hpctensor.expectation.seasons import calendar_seasons, seasons_in

QUICK = {"rank": 2, "backend": "numpy", "starts": 1}


def seasonal(season, steps, seed=0):
    rng = np.random.default_rng(seed)
    weights = rng.gamma(2, 4, (season, 2))[np.arange(steps) % season]
    return dense([rng.gamma(0.5, 1, (9, 2)), rng.gamma(0.5, 1, (8, 2)), weights]), rng


def trips(days=49):
    rng = np.random.default_rng(1)
    counts = rng.poisson(np.where(np.arange(days) % 7 < 5, 300, 60))
    when = np.datetime64("2023-01-02T08:00", "ms") + np.repeat(np.arange(days), counts).astype("m8[D]")
    return pl.DataFrame({"when": when, "zone": rng.choice(["a", "b", "c"], len(when))})


MODES = {"zone": "zone", "day": {"column": "when", "every": "1d", "until": "2023-02-20"}}


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize(
    ("how", "loss", "season"), [(ht.fit, "poisson", 7), (ht.fit, "gaussian", 11), (ht.stream, "poisson", 5)]
)
def test_the_next_bins_are_near_the_truth_and_beat_the_seasonal_mean(how, loss, season):
    truth, rng = seasonal(season, 11 * season)
    x = rng.poisson(truth[..., :-season])
    model = how(x, loss=loss, **QUICK, **({"mode": "mode2"} if how is ht.stream else {}))
    future = model.forecast(season, "mode2")
    facts, truth = future.summary["forecast"], truth[..., -season:]
    assert facts["season"] % season == 0 and future.labels["mode2"].tolist() == list(range(10 * season, 11 * season))
    mean = x[..., -4 * season :].reshape(9, 8, 4, season).mean(axis=2)
    assert np.linalg.norm(reconstruct(future) - truth) < 0.5 * np.linalg.norm(mean - truth)
    np.testing.assert_allclose(facts["tensors"]["x"]["total"], truth.sum(axis=(0, 1)), rtol=0.15)


def test_a_day_and_a_week_are_found_in_hours_and_nothing_in_noise():
    rng, hours = np.random.default_rng(2), np.arange(24 * 28)
    series = (2 + np.sin(hours * np.pi / 12)) * np.where(hours % 168 < 120, 1, 0.5) + rng.normal(0, 0.2, len(hours))
    assert seasons_in(series[:, None]) == [24, 168] == calendar_seasons("1h")
    assert not seasons_in(rng.normal(size=(300, 3))) and not seasons_in(np.arange(300.0)[:, None])
    assert [calendar_seasons(every) for every in ("1d", "3mo", "1w", "5h", None)] == [[7], [4], [52], [], []]


def test_intervals_cover_as_they_say_and_the_backtest_is_that_of_the_last_four_cycles():
    rng, covered = np.random.default_rng(3), []
    for _ in range(12):
        series = rng.gamma(20, 5 + 10 * (np.arange(134) % 7 < 5))[:, None]
        outlook = forecast_series(series[:120], np.array([True]), [7], 14)
        low, high = outlook.intervals(0, 0.9)
        covered += list((low <= series[120:, 0]) & (series[120:, 0] <= high))
    assert 0.84 < np.mean(covered) < 0.96
    origin = outlook.origins[50]
    expected = series[origin - 28 : origin, 0].reshape(4, 7).mean(axis=0)
    np.testing.assert_allclose(outlook.seasonal_mean[50, :, 0], np.tile(expected, 2))


def test_a_forecast_is_a_model_that_is_saved_asked_and_drawn(tmp_path):
    trips().write_csv(tmp_path / "trips.csv")
    ht.fit(tmp_path / "trips.csv", modes=MODES, loss="poisson", output=tmp_path / "m.h5", **QUICK | {"rank": 1})
    run = CliRunner().invoke
    done = run(app, ["forecast", str(tmp_path / "m.h5"), "--steps", "7", "--output", str(tmp_path / "f.h5"), "--json"])
    facts = json.loads(done.stdout)["forecast"]
    assert facts["labels"] == [f"2023-02-{day}" for day in range(20, 27)] and facts["season"] == 7
    values = ht.load(tmp_path / "f.h5").predict({"zone": ["a", "a"], "when": ["2023-02-21 09:00", "2023-02-26 09:00"]})
    np.testing.assert_allclose(values, [100, 20], rtol=0.15)
    assert "of the seasonal mean" in run(app, ["info", str(tmp_path / "f.h5")]).stdout
    assert run(app, ["report", str(tmp_path / "f.h5"), "--output", str(tmp_path / "f.html")]).exit_code == 0
    assert run(app, ["forecast", str(tmp_path / "m.h5"), "--output", str(tmp_path / "m.h5"), "--overwrite"]).exit_code


def test_bins_that_were_dropped_keep_the_week_in_step():
    frame = trips().filter(pl.col("when").dt.day() != 11)
    modes = MODES | {"day": MODES["day"] | {"empty_bins": "drop"}}
    future = ht.fit(frame, modes=modes, loss="poisson", **QUICK | {"rank": 1}).forecast(7)
    np.testing.assert_allclose(reconstruct(future).sum(axis=0), [300] * 5 + [60] * 2, rtol=0.2)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [((0,), "whole number of steps"), ((7, "zone"), "have no next"), ((7, "x"), "no mode"), ((7, None, 90), "a share")],
)
def test_bad_questions_are_refused(arguments, complaint):
    with pytest.raises(ht.InputError, match=complaint):
        ht.fit(trips(14), modes=MODES, **QUICK | {"rank": 1}).forecast(*arguments)


def test_a_series_that_wakes_up_is_not_forecast_far_above_its_peak():
    series = np.r_[np.zeros(59), 35, 50, 205, 275, 256, 231, 178, 142, 50, 204, 300][:, None]
    expected = forecast_series(series, np.array([True]), [7], 7).expected
    assert 50 < expected.mean() < expected.max() < 350


def test_weekends_that_were_always_dropped_are_forecast_empty():
    modes = MODES | {"day": MODES["day"] | {"empty_bins": "drop"}}
    frame = trips().filter(pl.col("when").dt.weekday() < 6)
    future = ht.fit(frame, modes=modes, loss="poisson", **QUICK | {"rank": 1}).forecast(4)
    np.testing.assert_allclose(reconstruct(future).sum(axis=0), [0, 0, 300, 300], atol=30)


def test_a_month_is_forecast_by_its_length():
    days = np.arange("2022-06-01", "2023-02-01", dtype="M8[D]")
    frame = pl.DataFrame({"when": days.repeat(2), "zone": ["a", "b"] * len(days)})
    modes = {"zone": "zone", "month": {"column": "when", "every": "1mo", "until": "2023-02-01"}}
    facts = ht.fit(frame, modes=modes, loss="poisson", **QUICK | {"rank": 1}).forecast(2).summary["forecast"]
    np.testing.assert_allclose(facts["tensors"]["x"]["total"], [56, 62], rtol=1e-3)
