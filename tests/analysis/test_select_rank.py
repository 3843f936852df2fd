"""Choosing a rank."""

import json

import numpy as np
import pytest
import typer
from oracles import LOSS_TABLE, dense, planted, reconstruct
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli.analysis import select_rank
from hpctensor.config.sources import Source
from hpctensor.cp.congruence import flaws
from hpctensor.cp.ktensor import Components
from hpctensor.io.dataset import read_dataset
from hpctensor.objective import sums
from hpctensor.objective.losses import Gaussian
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import SpreadRows
from hpctensor.tensor import Entries
from hpctensor.tuning import splits

QUICK = {"backend": "numpy", "starts": 1}


def run(*arguments):
    app = typer.Typer()
    app.command()(select_rank)
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_the_planted_rank_is_recommended(loss):
    rng = np.random.default_rng(0)
    mean = dense(planted((16, 14, 12), 3, rng, share=0.4))
    x = rng.normal(mean, 0.3) if loss == "gaussian" else rng.poisson(mean)
    assert ht.select_rank(x, range(2, 5), loss=loss, backend="numpy").recommended == 3


@pytest.mark.slow
def test_the_amino_acids_have_rank_three_though_the_loss_goes_on_falling(shared, tmp_path):
    # With this seed, the fits of rank 4 agree too.
    done = run(
        shared / "data/amino/aminoacid_data.txt.gz",
        "--ranks",
        "3:4",
        "--seed",
        1,
        "--json",
        "--output",
        tmp_path / "r.pdf",
    )
    found = json.loads(done.stdout)
    three, four = (trial["held_out_loss"] for trial in found["trials"])
    assert found["recommended"] == 3 and three > four
    assert three == pytest.approx((1 - 0.974951) ** 2, rel=0.2)
    assert (tmp_path / "r.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["poisson_log", "bernoulli_logit", "gamma", "negative_binomial", "huber"])
def test_so_it_is_under_other_losses(name):
    rng, shape = np.random.default_rng(0), (16, 15, 14)
    m, signed = (
        dense([rng.gamma(1.5, 0.7, (n, 2)) + 0.05 for n in shape]),
        dense([rng.uniform(-1.5, 1.5, (n, 2)) for n in shape]),
    )
    x = {
        "poisson_log": rng.poisson(np.exp(signed)),
        "bernoulli_logit": rng.logistic(size=shape) < 3 * signed,
        "gamma": rng.gamma(9, m),
        "negative_binomial": rng.negative_binomial(3, 1 / (1 + m)),
        "huber": rng.normal(m, 0.3),
    }[name]
    keys = {"loss": LOSS_TABLE[name][0], "max_iterations": 50, "backend": "numpy"}
    found = ht.select_rank(x, [1, 2, 3], **keys)
    assert found.recommended == 2 and found.trials[0].training_loss > found.trials[1].training_loss
    # A penalty may empty the surplus component, so only the plain fit has to gain by it.
    one, two, three = ht.select_rank(x, [1, 2, 3], ridge=0, prior=0, **keys).trials
    assert one.training_loss > two.training_loss > three.training_loss


def test_the_held_out_loss_is_that_of_a_fit_that_never_saw_the_cells(in_any_job, comm, monkeypatch):
    rng = np.random.default_rng(1)
    x = rng.poisson(dense(planted((12, 10, 9), 1, rng, share=1))) * 1.0
    x[0, :5] = np.nan
    is_held = rng.random(x.shape) < 0.1
    monkeypatch.setattr(splits, "_unit_keys", lambda cells, *_: np.ravel_multi_index(cells.coords, x.shape))
    monkeypatch.setattr(splits, "uniform", lambda _, keys: 1.0 - is_held.flat[keys.astype(int) % x.size])
    found = ht.select_rank(x, [1], tolerance=1e-12, ridge=0, **QUICK)
    m = reconstruct(ht.fit(np.where(is_held, np.nan, x), 1, tolerance=1e-12, ridge=0, **QUICK))
    assert found.held_out_cells == {"x": (is_held & ~np.isnan(x)).sum()}
    assert found.trials[0].held_out_loss == pytest.approx(
        np.nansum((x - m)[is_held] ** 2) / np.nansum(x[is_held] ** 2), 1e-4
    )


def test_zeros_that_are_left_in_stand_for_those_too_many_to_list(monkeypatch):
    rng = np.random.default_rng(2)
    x = rng.poisson(0.015 * dense(planted((60, 50, 40), 1, rng, share=1)))
    exact = ht.select_rank(x, [1], loss="poisson", **QUICK)
    monkeypatch.setattr(sums, "_ZEROS_ALWAYS_ENUMERATED", 0)
    monkeypatch.setattr(splits, "_FEWEST_DRAWS", 2**14)
    sampled = ht.select_rank(x, [1], loss="poisson", **QUICK)
    assert sampled.held_out_cells["x"] < exact.held_out_cells["x"] / 4
    assert sampled.trials[0].held_out_loss == pytest.approx(exact.trials[0].held_out_loss, abs=0.01)


def test_holding_out_follows_the_nonzeros_and_not_the_processes(in_any_job, comm, monkeypatch):
    monkeypatch.setattr(splits, "_FEWEST_DRAWS", 2**13)
    shape, found = (10**4,) * 6, []
    coords = np.random.default_rng(3).integers(0, shape, (3000, 6))
    for job in (Communicator(), comm):
        own = coords[job.index :: job.size]
        [tensor] = read_dataset({"x": Source(data=ht.Share(own, np.ones(len(own)), shape))}, job).tensors
        held = Entries.join(job.allgather(splits.hold_out(tensor, shape, Gaussian(), (), 0, job).cells))
        left = Entries.join([chunk for chunks in job.allgather(tensor.chunks) for chunk in chunks])
        found.append(sorted(zip(*held.coords, strict=True)))
        assert sorted(zip(*left[np.isnan(left.values)].coords, strict=True)) == found[-1]
        assert held.values.sum() + np.nansum(left.values) == 3000
        assert 250 < held.values.sum() < 350 and 700 < (held.values == 0).sum() < 950
    assert found[0] == found[1]


def test_cancelling_split_and_empty_components_are_flagged():
    factors = np.random.default_rng(4).normal(size=(3, 30, 6))
    factors[:, :, 1] = -factors[:, :, 0] + 0.2 * factors[:, :, 1]
    factors[1:, :, 3] = factors[1:, :, 2]
    factors /= np.linalg.norm(factors, axis=1, keepdims=True)
    rows = {
        mode: SpreadRows(factor, np.arange(30), 30, Communicator()) for mode, factor in zip("ijk", factors, strict=True)
    }
    weights = np.array([9.0, 9, 1, 1, 1, 0])
    fit = Components(rows, {"x": weights}, {}, np.arange(6), {"x": weights**2 / (weights**2).sum()})
    assert flaws(fit, {"x": tuple("ijk")}) == {"degenerate": [[1, 2]], "duplicated": [[3, 4]], "empty": [6]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ranks", "5:2"], "--ranks 5:2: give a range"),
        (["--ranks", "1:999999999"], "1025 is not a whole number from 1 to 1024"),
        (["--output", "plot.svg"], "end the plot's name in .png or .pdf"),
        (["--output", "old.png"], "already exists"),
        ([], "too few to hold some out"),
    ],
)
def test_bad_input_is_refused(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.tns").write_text("1 1 1 2\n2 2 2 3\n")
    (tmp_path / "old.png").write_text("precious")
    done = run("x.tns", "--backend", "numpy", *arguments)
    assert done.exit_code == 2 and message in done.stderr
