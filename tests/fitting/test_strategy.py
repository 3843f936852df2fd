"""What the default fit decides from its data, judged by planted models."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import dense, reconstruct
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli import app

BRIEF = {"starts": 1, "max_iterations": 3, "backend": "numpy"}
LOG = pl.DataFrame(np.random.default_rng(0).integers(0, 6, (300, 3)), ["a", "b", "n"], orient="row")


def error(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def signed(rng, shape, rank):
    return dense([rng.normal(size=(rows, rank)) for rows in shape])


def steps(model):
    return [step["step"] for step in model.summary["search"]]


def kinds(model):
    return {warning["kind"] for warning in model.summary["warnings"]}


@pytest.mark.parametrize(
    ("keys", "loss"),
    [
        ({}, "poisson"),
        ({"loss": "Auto", "nonnegative": True}, "poisson"),
        ({"value": "any"}, "bernoulli"),
        ({"value": {"sum": "n"}}, "gaussian"),
        ({"method": "als"}, "gaussian"),
        ({"nonnegative": False}, "gaussian"),
        ({"nonnegative": ["a"]}, "gaussian"),
        ({"shrink": 0.1}, "gaussian"),
        ({"constraints": {"a": "orthogonal"}}, "gaussian"),
        ({"constraints": {"a": {"between": [-1, 1]}}}, "gaussian"),
        ({"init": [-np.ones((6, 1)), None]}, "gaussian"),
    ],
)
def test_the_loss_follows_what_a_table_measures_unless_a_key_needs_least_squares(keys, loss):
    model = ht.fit(LOG, 1, modes=["a", "b"], **BRIEF, **keys)
    assert model.summary["tensors"]["x"]["loss"] == loss and f"loss: {loss}" in model.config


def test_a_converted_table_keeps_its_loss_and_a_saved_start_its_own(tmp_path):
    LOG.write_csv(tmp_path / "log.csv")
    (tmp_path / "run.yaml").write_text("rank: 1\ntensors: {x: {path: log.csv, modes: {a: a, b: b}}}")
    assert not CliRunner().invoke(app, ["convert", str(tmp_path / "run.yaml"), str(tmp_path / "x.h5")]).exit_code
    assert ht.fit(tmp_path / "x.h5", 1, **BRIEF).summary["tensors"]["x"]["loss"] == "poisson"
    ht.fit(tmp_path / "x.h5", 1, loss="gaussian", output=tmp_path / "m.h5", **BRIEF)
    assert ht.fit(tmp_path / "x.h5", 1, init=tmp_path / "m.h5", **BRIEF).summary["tensors"]["x"]["loss"] == "gaussian"


@pytest.mark.slow
@given(st.integers(0, 2**16), st.sampled_from([(), (0,), (2,), (1, 3)]), st.booleans())
def test_what_is_held_out_mirrors_what_is_missing(seed, along, as_share):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(12, 11, 10, 9))
    x[np.broadcast_to(rng.random([1 if n in along else rows for n, rows in enumerate(x.shape)]) < 0.7, x.shape)] = (
        np.nan
    )
    seen = ~np.isnan(x)
    data, keys = (ht.Share(np.argwhere(seen), x[seen], x.shape), {"absent": "missing"}) if as_share else (x, {})
    found = ht.select_rank(data, [1], starts=1, max_iterations=1, ridge=0, backend="numpy", **keys)
    assert not along or found.held_out_cells["x"] % np.prod([x.shape[n] for n in along]) == 0
    model = ht.fit(data, 3, starts=1, max_iterations=1, backend="numpy", **keys)
    assert model.summary["tensors"]["x"]["held_out_by"] == ("fibers" if along else "cells")


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
def test_rows_are_held_out_only_where_another_tensor_tells_of_them():
    rng = np.random.default_rng(0)
    people, *others = (rng.normal(size=(rows, 2)) for rows in (120, 8, 7, 10))
    truth = dense([people, *others[:2]])
    x = np.where(np.arange(120)[:, None, None] < 40, np.nan, rng.normal(truth, 0.1))
    tensors = {"x": {"data": x, "modes": list("ijk")}}
    assert ht.fit({"tensors": tensors}, 2, **BRIEF).summary["tensors"]["x"]["held_out_by"] == "cells"
    tensors["y"] = {"data": rng.normal(people @ others[2].T, 0.3), "modes": ["i", "column"]}
    model = ht.fit({"tensors": tensors}, 2)
    assert model.summary["tensors"]["x"]["held_out_by"] == "rows"
    unexplained = error(reconstruct(model)[:40], truth[:40]) ** 2
    assert unexplained < 0.05 and 0.3 < model.summary["tensors"]["x"]["held_out"] / unexplained < 3


@pytest.mark.slow
def test_nearly_complete_least_squares_is_plain_and_a_scarce_log_link_is_not():
    rng = np.random.default_rng(1)
    x = rng.normal(signed(rng, (20, 18, 16), 2), 0.3)
    x[rng.random(x.shape) < 0.05] = np.nan
    model = ht.fit(x, 2)
    assert not model.summary["penalties"] and steps(model) == ["multi-start", "replacement", "solve"]
    chances = np.full((40, 40, 4), 0.01)
    chances[:10, 10:20, 0] = 0.6
    model = ht.fit(1.0 * (rng.random(chances.shape) < chances), 4, loss="bernoulli_logit", max_iterations=60)
    assert steps(model)[0] == "tuning" and "shrink of x" in model.summary["search"][0]["reason"]
    assert sum(step["passes"] for step in model.summary["search"]) == pytest.approx(model.summary["passes"])
    assert error(1 / (1 + np.exp(-reconstruct(model))), chances) < 0.5


def test_a_users_penalty_adds_to_the_automatic_ones_and_keeps_its_meaning():
    rng = np.random.default_rng(2)
    complete = rng.normal(signed(rng, (14, 12, 10), 1), 0.01)
    x = np.where(rng.random(complete.shape) < 0.6, np.nan, complete)
    found = ht.fit(x, 1, ridge={"mode0": 1e-5}, shrink={"mode1": 2e-5}, **BRIEF).summary["penalties"]
    assert found["ridge"]["mode0"] == 1e-5 and found["shrink"]["mode1"] == 2e-5
    assert found["shrink"].keys() == {"mode0", "mode1", "mode2"}
    # The scale must not escape from the user's penalty into modes that have only a slight one.
    alone, beside = (ht.fit(x, 1, l1={"mode2": 1}, **keys) for keys in ({"ridge": 0}, {"shrink": 1e-4, "ridge": 1e-6}))
    assert error(reconstruct(alone), complete) > 0.03 and error(reconstruct(beside), reconstruct(alone)) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_a_small_block_beside_a_large_pattern_is_found_whole(loss):
    rng = np.random.default_rng(3)
    columns = [rng.dirichlet(np.full(rows, 0.5), 2).T for rows in (1500, 40, 12)]
    rates = dense(columns, 12_000.0)
    block = np.ix_(range(6), range(4), range(3))
    rates[block] += 4
    model = ht.fit(rng.poisson(rates) * 1.0, 3, loss=loss)
    assert reconstruct(model)[block].sum() == pytest.approx(rates[block].sum(), rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_zeros_are_held_out_in_empty_rows_too_so_that_a_prior_does_not_fill_them(seed):
    x = np.random.default_rng(seed).poisson(3, (6, 7, 70)) * 1.0
    x[..., 6::7] = 0
    model = ht.fit(x, 1, loss="poisson", seed=seed)
    assert reconstruct(model)[..., 6::7].mean() < 0.1 and model.summary["tensors"]["x"]["held_out"] < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_two_shops_that_share_a_component_are_parted(seed):
    rng = np.random.default_rng(seed)
    popularity = rng.dirichlet(np.full(3000, 0.3))
    products = popularity[:, None] * rng.gamma(1, 1, (3000, 5))
    counts = rng.poisson(dense([products, np.eye(5), np.full((30, 5), 200.0)])) * 1.0
    model = ht.fit(counts, 5, loss="poisson", prior=2, seed=seed)
    assert sorted(model.factors["mode1"].argmax(axis=0)) == [0, 1, 2, 3, 4]
    assert model.factors["mode1"].max(axis=0).min() > 0.95


@pytest.mark.slow
def test_bursts_are_called_overdispersed():
    rng = np.random.default_rng(4)
    counts = rng.poisson(dense([rng.gamma(1, 0.4, (rows, 1)) for rows in (30, 20, 10)])) * 1.0
    assert "overdispersed" not in kinds(ht.fit(counts, 1, loss="poisson"))
    assert "overdispersed" in kinds(ht.fit(counts * rng.geometric(0.2, counts.shape), 1, loss="poisson"))


def test_the_communities_of_a_symmetric_matrix_are_distinct_and_a_cell_is_held_out_with_its_mirror():
    rng = np.random.default_rng(5)
    x = rng.poisson(np.kron(np.diag([8.0, 5]), np.ones((10, 10)))) * 1.0
    assert not kinds(ht.fit(x + x.T, 2, modes=["p", "p"]))
    # A model of the cells that were left in would predict their mirror images.
    noise = rng.normal(size=(40, 40))
    [trial] = ht.select_rank(noise @ noise.T - 40 * np.eye(40), [8], modes=["p", "p"], starts=1).trials
    assert trial.held_out_loss > 0.9 > trial.training_loss


@pytest.mark.mpi
def test_standardized_data_give_one_model_on_any_number_of_processes():
    from mpi4py import MPI

    rng = np.random.default_rng(6)
    x = rng.normal(signed(rng, (30, 12, 8), 5), 1)
    columns = {f"c{k}": x[..., k].ravel() for k in range(8)}
    table = pl.DataFrame(np.argwhere(x[..., 0]), list("ij"), orient="row").with_columns(**columns)
    modes = {"i": "i", "j": "j", "k": {"across": list(columns), "standardize": True}}
    together, alone = (ht.fit(table, 3, modes=modes, comm=comm) for comm in (None, MPI.COMM_SELF))
    assert error(reconstruct(together), reconstruct(alone)) < 1e-6
