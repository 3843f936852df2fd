"""Default settings on real data, scored here from the files themselves."""

import numpy as np
import polars as pl
import pytest
from oracles import reconstruct

import hpctensor as ht


@pytest.fixture(scope="module")
def trips(shared):
    """The labels of each cell, and its count."""
    pickup = pl.col("lpep_pickup_datetime")
    table = pl.concat(pl.read_csv(path, columns=[1, 5, 6]) for path in (shared / "data/taxi").glob("green*.gz"))
    keys = {"origin": "PULocationID", "destination": "DOLocationID"}
    keys |= {"hour": pickup.str.slice(11, 2).cast(int), "day": pickup.str.slice(0, 10)}
    return table.filter(pickup >= "2023", pickup < "2023-05").group_by(**keys).len()


def at_trips(model, trips):
    rows = [model.factors[mode][np.searchsorted(model.labels[mode], trips[mode].to_numpy())] for mode in model.factors]
    return np.prod(rows, axis=0) @ model.weights["trips"], trips["len"].to_numpy().astype(float)


@pytest.mark.slow
def test_taxi_least_squares(shared, trips):
    model = ht.fit(shared / "configs/taxi-gaussian.yaml", loss="gaussian")
    (m, x), w = at_trips(model, trips), model.weights["trips"]
    error = x @ x - 2 * x @ m + w @ np.prod([f.T @ f for f in model.factors.values()], axis=0) @ w
    assert 1 - np.sqrt(error / (x @ x)) == pytest.approx(model.summary["tensors"]["trips"]["fit"])
    assert model.summary["tensors"]["trips"]["fit"] >= 0.2465


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_taxi_poisson(shared, trips, seed):
    model = ht.fit(shared / "configs/taxi-poisson.yaml", seed=seed)
    m, x = at_trips(model, trips)
    total = np.prod([f.sum(axis=0) for f in model.factors.values()], axis=0) @ model.weights["trips"]
    assert (total - x @ np.log(m + 1e-10)) / x.sum() <= 3.115


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_taxi_bernoulli(shared, trips, seed):
    model = ht.fit(shared / "configs/taxi-poisson.yaml", seed=seed, loss="bernoulli", value="any")
    origins, *others = model.factors.values()
    rest = (others[0][:, None, None] * others[1][:, None] * others[2]).reshape(-1, model.rank)
    everywhere = sum(np.log1p(rest @ (row * model.weights["trips"])).sum() for row in origins)
    exact = (everywhere - np.log(at_trips(model, trips)[0] + 1e-10).sum()) / len(trips)
    summary = model.summary["tensors"]["trips"]
    assert exact <= 3.75
    assert not summary["exact"] and summary["loss_per_nonzero"] == pytest.approx(exact, abs=0.01)


@pytest.mark.slow
def test_hidden_kinetic_cells_are_predicted(shared):
    x = np.load(shared / "data/kinetic/kinetic.npz")["x"].astype(float)
    hidden = (np.random.default_rng(0).random(x.shape) < 0.3) & ~np.isnan(x)
    model = ht.fit(np.where(hidden, np.nan, x), 4)
    assert np.sqrt(np.mean((reconstruct(model) - x)[hidden] ** 2) / np.nanmean(x**2)) <= 0.030


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"ridge": 0, "weight": "equal", "init": "marginals"}], ids=["default", "plain"])
def test_the_weeks_components_are_daily_and_weekly_rhythms(shared, keys):
    model = ht.fit(shared / "configs/taxi-weeks.yaml", loss="gaussian", **keys)
    weeks = model.factors["time"].T.reshape(10, 7, 24)
    weekday_likeness = [np.corrcoef(week[1], week[3])[0, 1] for week in weeks]
    assert np.median(weekday_likeness) > 0.9
    # A component of the weekend has a busiest hour on weekdays too, which is no rush hour.
    rush = [week for week in weeks if week[:5].sum(axis=0).argmax() in (7, 8) and (keys or week.argmax() < 5 * 24)]
    assert rush and all(week[5:].mean() < 0.5 * week[:5].mean() for week in rush)
