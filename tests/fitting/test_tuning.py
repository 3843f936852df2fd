"""What a fit chooses for itself is judged by the planted truth, or by cells that it never saw."""

import json

import numpy as np
import pytest
from oracles import dense, match_score, planted, reconstruct
from rigs import Rig

import hpctensor as ht

PLAIN = {"ridge": 0, "prior": 0, "init": "marginals", "weight": "equal"}
BRIEF = {"starts": 1, "max_iterations": 8}


def error(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def signed(rng, shape, rank):
    return [rng.normal(size=(rows, rank)) for rows in shape]


def ratings(rng, shape=(150, 80), share=0.12):
    """Stars from 1 to 5, and the few of them that are known."""
    tastes = dense(signed(rng, shape, 2)) / 3 + rng.normal(0, 0.4, (shape[0], 1)) + rng.normal(0, 0.5, shape[1])
    stars = np.clip(np.round(3.5 + tastes + rng.normal(0, 0.6, shape)), 1, 5)
    return stars, np.where(rng.random(shape) < share, stars, np.nan)


def events(rng, shape=(120, 90, 20), count=2500):
    rates = dense([rng.gamma(0.3, 1, (rows, 4)) for rows in shape])
    rates *= count / rates.sum()
    return rates, rng.poisson(rates).astype(float)


def tensor_and_table(rng, table=None):
    people, *others = signed(rng, (30, 25, 20, 4), 3)
    truth = dense([people, *others[:2]])
    table = people @ others[2].T + rng.normal(0, 1.5, (30, 4)) if table is None else table
    tensors = {
        "x": {"data": truth + rng.normal(0, 0.3, truth.shape), "modes": ["person", "a", "b"]},
        "table": {"data": table, "modes": ["person", "column"]},
    }
    return truth, {"rank": 3, "tensors": tensors}


CASES = {
    "ratings": lambda rng: (ratings(rng, (40, 30), 0.4)[1], {"rank": 2}),
    "counts": lambda rng: (events(rng, (30, 20, 8), 600)[1], {"rank": 2, "loss": "poisson"}),
    "coupled": lambda rng: (tensor_and_table(rng)[1], {}),
    "huber": lambda rng: (rng.standard_t(2, (12, 10, 8)), {"rank": 2, "loss": "huber"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_ratings_are_predicted_better_than_by_row_means(seed):
    stars, known = ratings(np.random.default_rng(seed))
    known[0] = np.nan
    model, hidden = ht.fit(known, 5), np.isnan(known)
    found = reconstruct(model)
    means = np.nanmean(known[1:], axis=1, keepdims=True)
    assert error(found[1:][hidden[1:]], stars[1:][hidden[1:]]) < error(
        (means + 0 * stars[1:])[hidden[1:]], stars[1:][hidden[1:]]
    )
    assert 0 < found.min() < found.max() < 6.5
    # A row never seen is an average one.
    assert error(found[0], found.mean(axis=0)) < 0.05
    held_out = model.summary["tensors"]["x"]["held_out"]
    assert held_out == pytest.approx(error(found[hidden], stars[hidden]) ** 2, rel=0.35)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_sparse_counts_give_new_events_a_rate(seed):
    rng = np.random.default_rng(seed)
    rates, counts = events(rng)
    new = rng.poisson(rates)
    one, eight = (reconstruct(ht.fit(counts, rank, loss="poisson")) for rank in (1, 8))
    assert eight[new > 0].min() > 1e-9
    assert (new * np.log(eight)).sum() > (new * np.log(one)).sum() + 0.1 * new.sum()
    assert eight.sum() == pytest.approx(counts.sum(), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("is_noise", [False, True])
def test_a_small_table_does_not_spoil_a_large_tensor(is_noise):
    rng = np.random.default_rng(1)
    truth, config = tensor_and_table(rng, 100 * rng.normal(size=(30, 4)) if is_noise else None)
    alone, coupled = ht.fit(config["tensors"]["x"]["data"], 3), ht.fit(config)
    assert error(reconstruct(coupled), truth) < 1.1 * error(reconstruct(alone), truth)
    assert not is_noise or coupled.summary["tensors"]["table"]["fit"] < 0.15


def test_weights_are_one_over_the_noise():
    rng = np.random.default_rng(2)
    shared, *others = signed(rng, (30, 25, 20, 15, 12), 2)
    tensors = {}
    for name, own, noise in (("x", others[:2], 0.1), ("y", others[2:], 0.4)):
        truth = dense([shared, *own])
        tensors[name] = {"data": rng.normal(truth, noise), "modes": ["shared", f"{name}1", f"{name}2"]}
    found = ht.fit({"rank": 2, "tensors": tensors}).summary["tensors"]
    assert found["x"]["weight"] == 1 and found["y"]["weight"] == pytest.approx(1 / 16, rel=0.35)


def test_a_ridge_means_the_same_alone_and_coupled():
    _, config = tensor_and_table(np.random.default_rng(3))
    x = config["tensors"]["x"]["data"]
    alone, coupled = ht.fit(x, 3, ridge={"mode1": 0.2}), ht.fit(config, ridge={"a": 0.2})
    assert error(reconstruct(alone), x) > 0.2 and error(reconstruct(coupled), reconstruct(alone)) < 0.03


def test_one_complete_tensor_stays_unpenalised():
    summary = ht.fit(tensor_and_table(np.random.default_rng(0))[1]["tensors"]["x"]["data"], 3).summary
    assert not summary["penalties"] and not summary["warnings"] and "held_out" not in summary["tensors"]["x"]


@pytest.mark.parametrize("name", ["ratings", "counts", "coupled"])
def test_the_plain_keys_hold_nothing_out(name):
    data, keys = CASES[name](np.random.default_rng(0))
    summary = ht.fit(data, **keys, **BRIEF, **PLAIN).summary
    assert not summary["penalties"] and "validating" not in summary["seconds"]


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_huber_is_robust_in_any_unit(scale):
    rng = np.random.default_rng(4)
    truth = scale * dense(signed(rng, (20, 18, 16), 2))
    x = truth + scale * rng.normal(0, 0.05, truth.shape) + scale * 30 * (rng.random(truth.shape) < 0.03)
    model = ht.fit(x, 2, loss="huber")
    assert error(reconstruct(model), truth) < 0.03
    assert 0.03 < model.summary["tensors"]["x"]["loss_parameters"]["d"] / scale < 0.2


def test_the_negative_binomial_finds_its_dispersion():
    rng = np.random.default_rng(5)
    mean = 8 * dense(planted((25, 20, 15), 2, rng))
    model = ht.fit(rng.negative_binomial(3, 3 / (3 + mean)).astype(float), 2, loss="negative_binomial")
    assert model.summary["tensors"]["x"]["loss_parameters"]["r"] == pytest.approx(3, rel=0.35)


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize(("loss", "key"), [("gaussian", "shrink"), ("poisson", "prior")])
def test_a_pull_towards_the_mean_is_as_documented(comm, loss, key):
    rng = np.random.default_rng(0)
    x = rng.poisson(2, (6, 7, 5)).astype(float)
    plain, pulled = (Rig(x, comm, loss=loss, **keys) for keys in ({}, {key: 0.7}))
    factors, direction = plain.random_factors(rng), plain.random_factors(rng)

    def value(rig, step=0.0):
        return rig.objective.evaluate(rig.scatter(factors) + step * rig.scatter(direction)).value

    if key == "prior":
        entries = [np.square(each) for each in factors]
        totals = np.prod([rows.sum(axis=0) for rows in entries], axis=0)
        ratios = [rows / rows.mean(axis=0) for rows in entries]
        cost = sum((each - np.log(each) - 1).sum(axis=0) @ totals / totals.sum() for each in ratios)
        cost += sum(np.square(np.sqrt(rows).sum(axis=0)) @ (1 / rows.sum(axis=0)) for rows in entries) / 2
    else:
        cost = sum(np.square(rows - rows.mean(axis=0)).sum() for rows in factors)
    assert value(pulled) - value(plain) == pytest.approx(0.7 * cost)
    slope = sum(map(np.vdot, pulled.gather(pulled.objective.evaluate(pulled.scatter(factors)).gradient), direction))
    assert slope == pytest.approx((value(pulled, 1e-6) - value(pulled, -1e-6)) / 2e-6, rel=1e-6)


@pytest.mark.mpi
@pytest.mark.parametrize("name", CASES)
def test_any_number_of_processes_chooses_the_same(name):
    from mpi4py import MPI

    data, keys = CASES[name](np.random.default_rng(0))
    together, alone = (ht.fit(data, comm=comm, **keys, **BRIEF) for comm in (None, MPI.COMM_SELF))
    assert together.summary["penalties"] == alone.summary["penalties"]
    assert together.summary["tensors"]["x"]["held_out"] == pytest.approx(alone.summary["tensors"]["x"]["held_out"])
    assert error(reconstruct(together), reconstruct(alone)) < 1e-6


@pytest.mark.slow
@pytest.mark.usefixtures("guard")
@pytest.mark.parametrize("name", CASES)
def test_the_stand_in_for_cupy_chooses_the_same(name):
    data, keys = CASES[name](np.random.default_rng(0))
    keys |= {"starts": 2, "max_iterations": 3}
    assert error(*(reconstruct(ht.fit(data, backend=each, **keys)) for each in ("gpu", "numpy"))) < 1e-6


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("name", ["counts", "coupled"])
def test_the_search_goes_on_from_its_checkpoints(folder, name):
    data, keys = CASES[name](np.random.default_rng(0))
    keys |= {"starts": 2, "max_iterations": 2}
    unbroken, stages = ht.fit(data, **keys), set()
    for _ in range(100):
        try:
            stop = {"checkpoint": {"path": folder / "saved"}, "time_limit": "0s"}
            model = ht.fit(data, progress=lambda now: stages.add(now.stage), **stop, **keys)
            break
        except ht.Interrupted:
            continue
    assert "tuning, trial 2" in stages and model.summary["penalties"] == unbroken.summary["penalties"]
    assert error(reconstruct(model), reconstruct(unbroken)) < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ratings", "counts", "huber"])
def test_the_stored_config_repeats_the_run(tmp_path, name):
    data, keys = CASES[name](np.random.default_rng(0))
    np.save(tmp_path / "x.npy", data)
    model = ht.fit(tmp_path / "x.npy", **keys)
    (tmp_path / "again.yaml").write_text(model.config)
    again = ht.fit(tmp_path / "again.yaml")
    assert "validating" not in again.summary["seconds"]
    assert error(reconstruct(again), reconstruct(model)) < 1e-9


def test_new_rows_are_shrunk_as_the_fitted_ones_were():
    known = ratings(np.random.default_rng(0), (60, 40), 0.3)[1]
    model = ht.fit(known, 3, tolerance=1e-13)
    assert model.summary["penalties"]["shrink"]
    np.testing.assert_allclose(model.project(known, "mode0").rows, model.factors["mode0"], atol=2e-4)


def test_few_cells_of_signed_factors_are_enough():
    rng = np.random.default_rng(6)
    factors = signed(rng, (40, 40, 40), 3)
    x = np.where(rng.random((40, 40, 40)) < 0.05, dense(factors) + rng.normal(0, 0.1, (40, 40, 40)), np.nan)
    assert match_score(list(ht.fit(x, 3).factors.values()), factors) > 0.99


@pytest.mark.parametrize("seed", range(3))
def test_a_weak_block_beside_strong_ones_is_found(seed):
    rng = np.random.default_rng(seed)
    blocks = [np.kron(np.eye(4), np.ones((rows, 1))) for rows in (9, 8, 6)]
    x = rng.poisson(dense(blocks, np.array([24, 12, 6, 3]))).astype(float)
    assert match_score(list(ht.fit(x, 4).factors.values()), blocks) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["gaussian", "poisson", "bernoulli"])
def test_l1_gives_exact_zeros(loss):
    rng = np.random.default_rng(7)
    truth = [rows * (rows > 0.1) for rows in planted((20, 15, 10), 2, rng)]
    x = rng.poisson(dense(truth) + 0.02).astype(float)
    model = ht.fit(np.minimum(x, 1) if loss == "bernoulli" else x, 2, loss=loss, l1=3)
    assert np.mean(model.factors["mode0"] == 0) > 0.1 and model.weights["x"].all()


@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_a_share_is_a_part_of_what_was_observed(tmp_path, loss):
    rng = np.random.default_rng(8)
    x = rng.poisson(3 * dense(planted((14, 12, 10), 3, rng))).astype(float)
    x[:7, :9] = np.nan
    ht.fit(x, 3, loss=loss, output=tmp_path / "m.h5", **BRIEF)
    model = ht.load(tmp_path / "m.h5")
    parts = [dense(list(model.factors.values()), model.weights["x"] * one)[~np.isnan(x)] for one in np.eye(3)]
    sizes = np.sum(parts if loss == "poisson" else np.square(parts), axis=1)
    shares = [each["share"] for each in model.summary["components"]]
    assert shares == pytest.approx(sizes / sizes.sum()) and shares == sorted(shares, reverse=True)


def kinds(model):
    return {warning["kind"] for warning in model.summary["warnings"]}


@pytest.mark.slow
def test_flawed_components_are_warned_of():
    rng = np.random.default_rng(9)
    a, b = rng.normal(size=(2, 8))
    # It has rank 3, and rank 2 comes ever closer with two components that grow and cancel.
    border = sum(np.einsum("i,j,k", *order) for order in ((a, a, b), (a, b, a), (b, a, a)))
    assert "degenerate" in kinds(ht.fit(border, 2))
    x = dense(signed(rng, (8, 7, 6), 1))
    assert "duplicated" in kinds(ht.fit(x, 2, ridge={"mode0": 0.1}))
    assert "empty" in kinds(ht.fit(x, 2, l1=1))
    counts = np.round(100 * dense([rng.gamma(0.3, 1, (rows, 1)) for rows in (20, 15, 10)]))
    assert "empty" in kinds(ht.fit(counts, 2, loss="poisson", prior=20))


def test_overfitting_is_warned_of():
    rng = np.random.default_rng(10)
    noise = np.where(rng.random((30, 20, 10)) < 0.1, rng.normal(size=(30, 20, 10)), np.nan)
    assert "overfit" in kinds(ht.fit(noise, 8, ridge=0, **BRIEF))


def test_a_gap_in_a_log_is_warned_of(tmp_path):
    rng = np.random.default_rng(11)
    days = rng.choice(np.r_[:20, 27:40], 3000) + np.datetime64("2024-01-01")
    (tmp_path / "log.csv").write_text("day,shop\n" + "".join(f"{day},{rng.integers(6)}\n" for day in days))

    def fit(**keys):
        modes = {"day": {"column": "day", "every": "1d", **keys}, "shop": "shop"}
        return ht.fit(tmp_path / "log.csv", 1, modes=modes, loss="poisson")

    assert "2024-01-21 to 2024-01-27" in json.dumps(fit().summary["warnings"])
    assert not kinds(fit(empty_bins="drop"))
