"""Planted tensors, against dense sums over the model that is saved with them."""

import json
import math

import h5py
import numpy as np
import pytest
from rigs import launch
from scipy import stats
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli import app
from hpctensor.cluster.generation import generate_files, recipe_of_shape
from hpctensor.config import read_yaml
from hpctensor.parallel.communicator import Communicator


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(app, ["generate", *line.split()])


@pytest.fixture(autouse=True)
def small_boxes(monkeypatch):
    monkeypatch.setattr("hpctensor.cluster.planted.BOX_ENTRIES", 1500)


def entries(path):
    with h5py.File(path) as file:
        return np.column_stack([file["indices"][mode][:] for mode in file.attrs["modes"]]), file["values"][:]


def planted(path, name="x"):
    with h5py.File(path) as file:
        weights = file["weights"][name]
        return weights[:], [file["factors"][mode][:] for mode in weights.attrs["modes"]]


@pytest.mark.slow
@pytest.mark.parametrize("density", [0.11, 0.6, 0.95])
@pytest.mark.parametrize("shape", [(5, 200, 300), (3000, 10, 10), (2, 3, 50_000)])
def test_counts_are_poisson_about_the_planted_model(run, shape, density):
    wanted = round(density * math.prod(shape))
    assert run(f"x.h5 --shape {','.join(map(str, shape))} --nonzeros {wanted} --rank 3").exit_code == 0
    (coords, values), (weights, factors) = entries("x.h5"), planted("x.planted.h5")
    assert (np.diff(np.ravel_multi_index(tuple(coords.T), shape)) > 0).all() and values.min() >= 1
    assert (coords.dtype, values.dtype) == (np.uint16, np.float32)
    means, counts = np.einsum("r,ir,jr,kr->ijk", weights, *factors), np.zeros(shape)
    counts[tuple(coords.T)] = values
    assert (1 - np.exp(-means)).sum() == pytest.approx(wanted, rel=0.005)
    assert len(values) == pytest.approx(wanted, rel=0.02)
    # Spread evenly over its step of the Poisson distribution function, each count is uniform.
    jitter = np.random.default_rng(0).random(shape)
    levels = stats.poisson.cdf(counts - 1, means) + jitter * stats.poisson.pmf(counts, means)
    assert stats.kstest(levels.ravel(), "uniform").pvalue > 1e-4
    assert (counts * means).sum() == pytest.approx((means**2).sum(), abs=5 * (means**3).sum() ** 0.5)


def test_a_shape_may_have_more_cells_than_an_int64_counts(run):
    assert run(f"x.h5 --shape {','.join(['70000'] * 6)} --nonzeros 1e5 --rank 1").exit_code == 0
    (coords, _), (_, factors) = entries("x.h5"), planted("x.planted.h5")
    assert len(coords) == pytest.approx(1e5, rel=0.015) and np.array_equal(coords, np.unique(coords, axis=0))
    for rows, factor in zip(coords.T, factors, strict=True):
        chances = factor[:, 0] / factor.sum()
        assert chances[rows].mean() == pytest.approx((chances**2).sum(), rel=0.02)


def test_a_seed_gives_one_tensor_in_any_format_and_job(in_any_job, comm, folder):
    def write(name, seed, job):
        recipe = recipe_of_shape((7, 50, 60), 9000, 1, 3, seed)
        generate_files(recipe, folder / name, [], False, job, lambda *_: None)

    write("job.tns", 5, comm)
    write(f"alone{comm.index}.h5", 5, Communicator())
    write(f"other{comm.index}.h5", 6, Communicator())
    coords, values = entries(folder / f"alone{comm.index}.h5")
    assert np.array_equal(np.loadtxt(folder / "job.tns"), np.column_stack([coords + 1, values]))
    assert not np.array_equal(coords, entries(folder / f"other{comm.index}.h5")[0])


@pytest.mark.slow
def test_coupled_tensors_come_with_a_configuration_that_recovers_them(tmp_path):
    line = "-m hpctensor generate c.tns.gz --shape 20,30,40 --nonzeros 8e3 --rank 3 --tensors 2 --json"
    facts = json.loads(launch(*line.split(), processes=2, folder=tmp_path).stdout)
    model = ht.fit(tmp_path / facts["configuration"], backend="numpy", starts=2)
    assert len(model.factors) == 5
    for name, tensor in facts["tensors"].items():
        assert model.summary["tensors"][name]["nonzeros"] == tensor["nonzeros"]
        _, truth = planted(tmp_path / facts["planted"], name)
        cosines = math.prod(true.T @ model.factors[mode] for true, mode in zip(truth, tensor["modes"], strict=True))
        assert cosines.max(axis=1).min() > 0.95


@pytest.mark.slow
def test_a_likeness_keeps_the_coupling_and_suits_the_losses(run, tmp_path):
    run("c.h5 --shape 20,30,40 --nonzeros 4e3 --rank 3 --tensors 2")
    done = run(
        "d.h5 --like c.yaml --longer 3 --denser 2 --set tensors.x1.loss=bernoulli --set tensors.x0.loss=gamma --json"
    )
    for tensor in json.loads(done.stdout)["tensors"].values():
        assert tensor["shape"] == [20, 30, 120] and tensor["modes"][0] == "mode0"
        assert tensor["nonzeros"] == pytest.approx(24_000, rel=0.05)
    assert entries("d.x0.h5")[1].max() > 1 and entries("d.x1.h5")[1].max() == 1
    fitted = ht.fit(tmp_path / "d.yaml", backend="numpy", starts=1, max_iterations=1).summary["tensors"]
    assert [tensor["loss"] for tensor in fitted.values()] == ["gamma", "bernoulli"]
    assert "is an input" in run("c.h5 --like c.yaml --overwrite").stderr


def test_a_likeness_keeps_the_settings_but_no_model_to_start_from(run, tmp_path):
    run("c.h5 --shape 20,30,40 --nonzeros 4e3 --rank 3")
    run("d.h5 --like c.h5 --rank 3 --set init=random --set prior=2 --set constraints.mode1=unimodal --set loss=poisson")
    kept = read_yaml((tmp_path / "d.yaml").read_text(), "")
    assert (kept["init"], kept["prior"], [*kept["constraints"]]) == ("random", 2, ["mode1"])
    ht.fit(tmp_path / "c.h5", 3, starts=1, max_iterations=1, output=tmp_path / "m.h5")
    run("e.h5 --like c.h5 --rank 3 --longer 2 --set init=m.h5 --set constraints.mode2=fixed")
    assert ht.fit(tmp_path / "e.yaml", starts=1, max_iterations=1).factors["mode2"].shape == (80, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x.h5 --shape 3,4 --nonzeros 13 --rank 1", "Ask for 1 to 12"),
        ("x.h5 --shape 3x4 --nonzeros 5 --rank 1", "--shape 3x4"),
        ("x.h5 --shape 30 --nonzeros 5 --rank 1", "2 to 16 modes"),
        ("x.h5 --shape 3,0 --nonzeros 5 --rank 1", "mode1 would have 0 rows"),
        ("x.h5 --shape 3,4 --nonzeros nan --rank 1", "--nonzeros nan"),
        ("x.h5 --shape 2000000000,4 --nonzeros 5 --rank 1000", "GB on each process"),
        ("x.h5 --shape 3,4 --nonzeros 5", "--rank"),
        ("x.h5 --shape 3,4 --nonzeros 5 --rank 1 --longer 2", "--longer has no effect"),
        ("x.csv --shape 3,4 --nonzeros 5 --rank 1", "end the name in .h5"),
        ("old.h5 --shape 3,4 --nonzeros 5 --rank 1 --tensors 2", "old.yaml already exists"),
    ],
)
def test_bad_input_writes_nothing(run, tmp_path, line, message):
    (tmp_path / "old.yaml").write_text("precious")
    done = run(line)
    assert done.exit_code == 2 and message in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.yaml": "precious"}
