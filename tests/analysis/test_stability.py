"""Planted components come back in refits to halves of the data, and surplus ones do not."""

import json
import shutil

import h5py
import numpy as np
import polars as pl
import pytest
from oracles import dense, planted
from scipy.optimize import linear_sum_assignment
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.analysis import resampling
from hpctensor.cli import app
from hpctensor.objective.losses import Gaussian, Poisson
from hpctensor.tensor import Entries, SparseTensor


def sample(kind, seed):
    rng, shape = np.random.default_rng(seed), (24, 20, 16)
    if kind == "sparse counts":
        factors = [rng.dirichlet(np.full(3 * rows, 0.2), 2).T for rows in shape]
        return rng.poisson(dense(factors, 4000.0)) * 1.0, factors
    factors = planted(shape, 2, rng, 0.5) if kind == "counts" else [rng.normal(size=(rows, 2)) for rows in shape]
    x = rng.poisson(dense(factors)) * 1.0 if kind == "counts" else rng.normal(dense(factors), 0.4)
    return np.where(rng.random(shape) < 0.5 * (kind == "missing"), np.nan, x), factors


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["real", "missing", "counts", "sparse counts"])
def test_planted_components_are_stable_and_surplus_ones_are_not(kind):
    x, truth = sample(kind, 71)
    model = ht.fit(x, 4, loss="poisson" if "counts" in kind else "gaussian")
    found = model.stability()["stability"].to_numpy()
    pairs = zip(model.factors.values(), truth, strict=True)
    cosines = np.prod([abs(ours.T @ theirs) / np.linalg.norm(theirs, axis=0) for ours, theirs in pairs], axis=0)
    real, _ = linear_sum_assignment(-cosines)
    assert found[real].min() > 0.9 and 0 <= np.delete(found, real).min() <= np.delete(found, real).max() < 0.6
    assert [component["stability"] for component in model.summary["components"]] == found.tolist()


@pytest.mark.parametrize(("loss", "absent"), [(Poisson(), "zero"), (Gaussian(), "zero"), (Gaussian(), "missing")])
@pytest.mark.parametrize("density", [0.1, 0.9])
def test_two_halves_make_the_whole(loss, absent, density, comm, in_any_job, monkeypatch):
    monkeypatch.setattr(resampling, "_CELLS_ALWAYS_LISTED", 0)
    rng, shape = np.random.default_rng(0), (20, 30, 10)
    x = rng.integers(1, 9, shape) * (rng.random(shape) < density) * 1.0
    # Each cell is listed in several pieces, which lie on several processes.
    coords = np.repeat(np.argwhere(x), x[x > 0].astype(int), axis=0)[comm.index :: comm.size]
    tensor = SparseTensor(
        "x", ("a", "b", "c"), [Entries(tuple(coords.T), np.ones(len(coords)))], absent, tuple(map(range, shape))
    )
    halves = np.zeros((2, *shape))
    for side, half in enumerate(halves):
        for chunk in resampling.half_of(tensor, shape, loss, 5, bool(side), comm).chunks:
            np.add.at(half, chunk.coords, chunk.values)
    halves = comm.sum(halves)
    is_thinned = absent == "zero" and density < 0.25
    np.testing.assert_array_equal(np.nansum(halves, axis=0), x * (1 + is_thinned))
    assert (np.isnan(halves).sum(axis=0) == (absent == "zero" and not is_thinned)).all()
    assert np.nansum(halves[0]) == pytest.approx(np.nansum(halves[1]), rel=0.2)
    assert (halves > 0).all(axis=0).any() == (is_thinned and loss.counts_events)


@pytest.mark.slow
def test_refits_keep_couplings_coarse_modes_and_constraints(in_any_job):
    rng = np.random.default_rng(3)
    shops, items, hours, kinds = planted((12, 10, 24, 30), 2, rng)
    sales = rng.poisson(8 * dense([shops, items, hours])) * 1.0
    staff = rng.normal(dense([hours.reshape(6, 4, 2).sum(axis=1), kinds]), 0.1)
    hour = {"name": "hour", "from": 0, "every": 1}
    shift = {"name": "shift", "from": 0, "every": 4, "of": "hour"}
    tensors = {
        "sales": {"data": sales, "loss": "poisson", "modes": ["shop", "item", hour]},
        "staff": {"data": staff, "modes": [shift, "kind"]},
    }
    model = ht.fit({"tensors": tensors}, 2, init={"item": items}, constraints={"item": "fixed"}, starts=2)
    # Half the starts end where the signed kinds make up for wrong hours. Without the nesting it is under 0.9.
    for data in None, {"sales": sales, "staff": staff}:
        assert model.stability(data, refits=1, starts=8)["stability"].min() > 0.95


@pytest.fixture
def saved(tmp_path):
    x, _ = sample("real", 1)
    rows = [(f"s{i}", j, k, x[i, j, k]) for i, j, k in np.ndindex(x.shape)]
    pl.DataFrame(rows, ["shop", "item", "day", "n"], orient="row").write_csv(tmp_path / "x.csv")
    modes = {"shop": "shop", "item": "item", "day": "day"}
    ht.fit(tmp_path / "x.csv", 3, modes=modes, value={"sum": "n"}, output=tmp_path / "m.h5")
    return tmp_path / "m.h5"


def run(*arguments):
    return CliRunner().invoke(app, ["stability", *map(str, arguments), "--refits", "2"])


@pytest.mark.slow
def test_the_command_stores_stability_and_changes_nothing_else(saved):
    with h5py.File(saved, "r+") as file:
        file["note"] = "mine"
    saved.chmod(0o640)
    (link := saved.with_name("link.h5")).symlink_to(saved)
    before, facts = ht.load(saved), json.loads(run(link, "--json").stdout)
    after = ht.load(saved)
    stored = [component.pop("stability") for component in after.summary["components"]]
    assert stored == [component["stability"] for component in facts["components"]]
    assert stored == before.stability(refits=2)["stability"].to_list() and stored[1] > 0.9 > 0.6 > stored[2]
    assert facts["core_consistency"] == before.core_consistency()
    assert after.summary["tensors"] == before.summary["tensors"]
    np.testing.assert_array_equal(after.factors["shop"], before.factors["shop"])
    with h5py.File(saved) as file:
        assert file["note"][()] == b"mine"
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o640
    assert "stability 1.00" in CliRunner().invoke(app, ["info", str(saved)]).stdout


@pytest.mark.slow
def test_a_failure_or_another_output_leaves_the_model_as_it_was(saved, monkeypatch):
    original, other = saved.read_bytes(), saved.with_name("n.h5")
    assert "2 of 3 came back firmly" in run(saved, "--output", other).stdout
    assert ht.load(other).summary["components"][0]["stability"] > 0.9
    assert "already exists" in run(saved, "--output", other).stderr
    assert "only a result file" in run(saved, "--output", saved.with_name("x.csv")).stderr

    def fill_the_disk(_, copy):
        copy._failure = OSError(28, "full")

    monkeypatch.setattr(shutil, "copyfileobj", fill_the_disk)
    assert "No space left" in run(saved).stderr
    saved.with_name("x.csv").unlink()
    assert run(saved).exit_code == 2
    assert saved.read_bytes() == original and sorted(path.name for path in saved.parent.iterdir()) == ["m.h5", "n.h5"]


def test_an_imported_model_needs_its_data_and_an_output(tmp_path):
    x, _ = sample("real", 2)
    np.save(tmp_path / "x.npy", x)
    ht.fit(x, 2).save(text := tmp_path / "m.ktensor")
    assert "--output" in run(text).stderr
    assert "Give its data" in run(text, "--output", tmp_path / "m.h5").stderr
    assert "2 of 2 came back" in run(text, tmp_path / "x.npy", "--output", tmp_path / "m.h5").stdout
