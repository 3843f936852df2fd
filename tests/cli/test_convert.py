"""`convert` and `info`, against the readers of other packages."""

import json

import numpy as np
import pytest
import pyttb
import scipy.io
import scipy.sparse
import sparse
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli import app
from hpctensor.config.sources import Source
from hpctensor.io.dataset import read_dataset

# The last rows are empty, so that only a header can tell the shape and the base.
CUBE = np.pad(np.random.default_rng(0).normal(size=(2, 3, 2)) * [1, 0], (0, 1))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("cube.npy", CUBE)
    np.save("matrix.npy", CUBE[:, :, 0])

    def run(line, status=0):
        done = CliRunner().invoke(app, line.split())
        assert done.exit_code == status, done.output
        return done.output

    return run


@pytest.fixture
def dense(comm):
    def dense(**keys):
        dataset = read_dataset({"x": Source(**keys)}, comm)
        [tensor] = dataset.tensors
        array = np.full(tuple(map(len, dataset.labels.values())), 0.0 if tensor.absent == "zero" else np.nan)
        for chunk in tensor.chunks:
            array[chunk.coords] = chunk.values
        return array

    return dense


def test_other_packages_read_what_is_written(run):
    run("convert cube.npy x.tns --format sptensor")
    assert np.array_equal(pyttb.import_data("x.tns").double(), CUBE)
    run("convert matrix.npy x.mtx.gz")
    assert np.array_equal(scipy.io.mmread("x.mtx.gz", spmatrix=False).toarray(), CUBE[:, :, 0])
    for name, array in {"cube": CUBE, "matrix": CUBE[:, :, 0]}.items():
        run(f"convert {name}.npy {name}.npz")
        assert np.array_equal(scipy.sparse.load_npz(f"{name}.npz").toarray(), array)
        assert np.array_equal(sparse.load_npz(f"{name}.npz").todense(), array)


@pytest.mark.slow
@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_pydata_sparse_in_memory_and_saved(run, dense, fill_value):
    expected = np.where(CUBE == 0, fill_value, CUBE)
    cells = np.nonzero(CUBE)
    coo = sparse.COO(np.array(cells), CUBE[cells], CUBE.shape, has_duplicates=False, sorted=True, fill_value=fill_value)
    # Made from its parts, since converting would have Numba compile for seconds.
    rows = scipy.sparse.csr_array(CUBE.transpose(0, 2, 1).reshape(-1, CUBE.shape[1]))
    gcxs = sparse.GCXS((rows.data, rows.indices, rows.indptr), CUBE.shape, (0, 2), fill_value=fill_value)
    np.testing.assert_array_equal(dense(data=coo), expected)
    for array in (coo, gcxs):
        sparse.save_npz("x.npz", array)
        np.testing.assert_array_equal(dense(path="x.npz"), expected)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("cube.npy x.bin", "--format"),
        ("cube.npy x.bin --format alto", "Choose from"),
        ("cube.npy x.mtx", "holds matrices"),
        ("cube.npy x.npz.gz", "Leave out .gz"),
        ("cube.npy cube.npy --format npz --overwrite", "is an input"),
        ("cube.npy matrix.npy --format npz", "already exists"),
    ],
)
def test_refusals_write_nothing(run, tmp_path, line, words):
    assert words in run(f"convert {line}", status=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cube.npy", "matrix.npy"]
    assert np.array_equal(np.load("cube.npy"), CUBE)


def test_a_model_goes_in_and_out(run, tmp_path):
    model = pyttb.ktensor([np.array([[3.0], [4.0]]), np.array([[1.0], [0.0], [0.0]])], np.array([2.0]))
    pyttb.export_data(model, "m.tns")
    run("convert m.tns m.h5")
    for name in ("m.tns", "m.h5"):
        assert "rank 1 for a tensor of 2 x 3" in run(f"info {name}")
        assert json.loads(run(f"info {name} --json"))["tensors"]["x"]["weights"] == [10]
        assert "is a fitted model" in run(f"fit {name} --rank 1", status=2)
    run("convert m.h5 back.ktensor")
    assert np.allclose(pyttb.import_data("back.ktensor").double(), model.double())
    run("convert m.h5 m.csv")
    assert '"mode0",2,0.8' in (tmp_path / "m.csv").read_text()
    assert "is an input" in run("convert m.tns m.tns --overwrite", status=2)
    assert "--format would be ignored" in run("convert m.h5 x.npz --format npz", status=2)


@pytest.mark.parametrize("name", ["aminoacid_data.txt.gz", "aminoacid_data_dense.txt.gz"])
def test_amino_acids(shared, name):
    model = ht.fit(shared / "data/amino" / name, 3, starts=1)
    assert model.summary["tensors"]["x"]["fit"] == pytest.approx(0.97495, abs=1e-5)
