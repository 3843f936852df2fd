"""What a stream's alarms name, and how they allow for a slice's time and length."""

import numpy as np
import pandas as pd
import pytest
from oracles import dense

import hpctensor as ht
from hpctensor.streaming.sources import watch

QUICK = {"rank": 2, "backend": "numpy", "starts": 1, "max_iterations": 30, "loss": "poisson"}


def traffic(slices=50, seed=0):
    """Heavy, overdispersed counts of 40 hosts and 90 addresses. The last host and the last 30 addresses are unused."""
    rng = np.random.default_rng(seed)
    hosts, addresses = rng.lognormal(0, 1, (40, 2)), rng.gamma(0.1, 5, (90, 2))
    hosts[-1] = addresses[-30:] = 0
    rates = dense([hosts, addresses, rng.gamma(20, 1 / 20, (slices, 2))])
    return rng.poisson(rates * rng.gamma(1, 1, rates.shape)).astype(float)


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("loss", ["poisson", "gaussian"])
def test_a_new_host_that_sweeps_new_addresses_is_named_first(loss, folder):
    x = traffic()
    x[-1, -30:, 44] = 1
    stream = ht.Stream(**QUICK | {"loss": loss}, modes=["host", "address"])
    reports = [stream.update(x[:, :, t] if t >= 44 else x[:-1, :-30, t]) for t in range(50)]
    stream.model().save(folder / "m.h5")
    model = ht.load(folder / "m.h5")
    first = model.summary["stream"]["anomalies"][0]
    assert first["slice"] == 44 and first["rows"] == reports[44]["rows"]
    assert first["cause"] == reports[44]["cause"] == "host 39 is active where that was not expected, in 30 cells"
    row = {"tensor": "x", "mode": "host", "label": 39, "nonzeros": 30, "observed": 30}
    assert row.items() <= first["rows"][0].items() and abs(first["rows"][0]["expected"]) < 1


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("absent", ["zero", "missing"])
def test_the_rows_of_an_alarm_have_their_true_totals(absent):
    rng = np.random.default_rng(1)
    rates = 20 * np.outer(rng.uniform(0.5, 2, 12), rng.uniform(0.5, 2, 9))
    stream = ht.Stream(**QUICK | {"rank": 1}, absent=absent)
    for t in range(40):
        x = rng.poisson(rates) * np.where(rng.random(rates.shape) < 0.2, np.nan, 1)
        x[4] *= 0.2 if t == 39 else 1
        report = stream.update(np.floor(x))
    assert report["anomaly"] > 3 and (report["rows"][0]["mode"], report["rows"][0]["label"]) == ("mode0", 4)
    for row in report["rows"]:
        own, true = (each.take(row["label"], int(row["mode"][-1])) for each in (np.floor(x), rates + 0 * x))
        assert row["observed"] == np.nansum(own) and row["expected"] == pytest.approx(np.nansum(true), rel=0.08)


def test_a_row_keeps_its_name_when_the_result_sorts_the_labels():
    rng, stream = np.random.default_rng(2), ht.Stream(**QUICK | {"rank": 1}, modes={"shop": "shop", "item": "item"})
    for t in range(36):
        shops = [*rng.choice(list("bcdefgh"), 300), *["a"] * (25 * (t == 33))]
        stream.update(pd.DataFrame({"shop": shops, "item": rng.integers(8, size=len(shops))}))
    assert stream.model().summary["stream"]["anomalies"][0]["cause"].startswith("shop a is")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["replay", "labels"])
def test_working_days_keep_their_week_across_holidays(how):
    rng, days = np.random.default_rng(3), pd.bdate_range("2023-01-02", periods=90).delete([35, 52, 67, 68])
    counts = rng.poisson(np.array([200, 100, 100, 100, 50])[days.day_of_week, None], (len(days), 4))
    if how == "replay":
        table = pd.DataFrame({"day": days.repeat(4), "shop": [*range(4)] * len(days), "n": counts.ravel()})
        modes = {"day": {"column": "day", "every": "1d", "empty_bins": "drop"}, "shop": "shop"}
        model = ht.stream(table, **QUICK | {"rank": 1}, mode="day", value={"sum": "n"}, modes=modes)
    else:
        stream = ht.Stream(**QUICK | {"rank": 1})
        for day, row in zip(days, counts, strict=True):
            stream.update(row, day)
        model = stream.model()
    np.testing.assert_allclose(model.stream["expected"][30:], model.stream["observed"][30:], rtol=0.25)
    assert model.stream["anomaly"].max() < 3.5


@pytest.mark.parametrize(("start", "length"), [("2023-10-27", 2), ("2023-03-24", 0)])
def test_an_hour_that_the_clocks_repeat_or_skip_is_expected_to_be_so(start, length):
    rng, hours = np.random.default_rng(4), pd.date_range(start, periods=60, freq="h", tz="Europe/Paris")
    table = pd.DataFrame({"t": hours.repeat(3), "shop": [*"abc"] * 60, "n": rng.poisson(300, 180)})
    keys = {"value": {"sum": "n"}, "modes": {"t": {"column": "t", "every": "1h"}, "shop": "shop"}}
    series = ht.stream(table, **QUICK | {"rank": 1}, mode="t", timezone="Europe/Paris", **keys).stream
    assert series["expected"][50] == pytest.approx(900 * length, rel=0.05) and series["anomaly"].max() < 3.5


@pytest.mark.slow
@pytest.mark.parametrize("how", [{}, {"idle": 0}], ids=["replayed", "followed"])
@pytest.mark.parametrize(("hours", "share", "is_alarm"), [(9, 1, False), (24, 0.4, True)])
def test_a_log_that_ends_early_in_its_last_day_is_no_drop(hours, share, is_alarm, how, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "QUIET_SECONDS", 0.0)
    monkeypatch.setattr(watch, "_open_for_writing", set)
    rng = np.random.default_rng(5)
    seconds = np.sort(rng.integers(30 * 86400, size=9000))
    seconds = seconds[(seconds < 29 * 86400) | (seconds % 86400 < 3600 * hours) & (rng.random(9000) < share)]
    table = pd.DataFrame({"t": pd.to_datetime(seconds, unit="s"), "shop": rng.integers(5, size=len(seconds))})
    table.to_csv(tmp_path / "log.csv", index=False)
    modes = {"day": {"column": "t", "every": "1d"}, "hour": {"column": "t", "part": "hour"}, "shop": "shop"}
    model = ht.stream(tmp_path / "log.csv", **QUICK | {"rank": 1}, mode="day", modes=modes, **how)
    assert model.stream["observed"][29] < 150 and (model.stream["anomaly"][29] > 2.5) == is_alarm
