"""Model files: `ktensor` text and labelled CSV."""

import csv
import gzip
import importlib.util
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import dense, reconstruct
from rigs import launch

import hpctensor as ht
from hpctensor.cp.ktensor import Ktensors, LocalRows
from hpctensor.io.models import is_model, read_model
from hpctensor.io.models.fitted import without_record
from hpctensor.labels import Labels
from hpctensor.parallel import ownership

TEXT = "ktensor\n2\n2 1\n2\n1 2\nmatrix\n2\n2 2\n1 2\n3 4\nmatrix\n2\n1 2\n5 6\n"


def model_of(factors, weights, labels=None):
    modes = [f"m{n}" for n in range(len(factors))]
    labels = {mode: np.arange(len(factor)) for mode, factor in zip(modes, factors, strict=True)} | (labels or {})
    labels = {mode: Labels(own) for mode, own in labels.items()}
    factors = dict(zip(modes, map(LocalRows, factors), strict=True))
    return ht.Model(
        without_record(Ktensors(factors, labels, {"x": weights}, {"x": tuple(modes)}, {"x": "gaussian"}, {}, ""))
    )


@pytest.fixture
def awkward():
    """With a negative weight, which GenTen would refuse, and float32 factors."""
    rng = np.random.default_rng(0)
    return model_of([rng.normal(size=(n, 2)).astype(np.float32) for n in (4, 1, 3)], np.array([1e-20, -3e-21]))


@pytest.mark.parametrize(
    ("name", "shape", "total"),
    [
        ("pyttb/ktensor.tns", (4, 5, 3), 3 * 10 * 20 * 12 + 2 * 26 * 45 * 21),
        ("genten/E_ktensor.txt", (2, 3, 3), 1 * 1 * 9 * 0.06 + 2 * 1 * 12 * 0.15),
    ],
)
def test_the_peers_own_files_load(shared, name, shape, total):
    formats = shared / "data/formats"
    x = reconstruct(ht.load(formats / name))
    assert (x.shape, x.sum()) == (shape, pytest.approx(total))
    assert [path for path in (formats / name).parent.iterdir() if is_model(path)] == [formats / name]


@given(
    shape=st.lists(st.integers(1, 4), min_size=2, max_size=5),
    rank=st.integers(1, 3),
    exponent=st.integers(-30, 30),
    ending=st.sampled_from([".ktensor", ".TXT", ".tns.gz", ".ktensor.xz"]),
)
def test_ktensor_text_round_trips(tmp_path, shape, rank, exponent, ending):
    rng = np.random.default_rng(sum(shape))
    factors = [rng.normal(size=(n, rank)) * (rng.random((n, rank)) < 0.8) * 10.0**exponent for n in shape]
    weights = rng.normal(size=rank)
    model_of(factors, weights).save(tmp_path / f"m{ending}")
    loaded, x = ht.load(tmp_path / f"m{ending}"), dense(factors, weights)
    np.testing.assert_allclose(reconstruct(loaded), x, rtol=0, atol=1e-13 * abs(x).max())
    assert all(set(np.linalg.norm(factor, axis=0).round(12)) <= {0, 1} for factor in loaded.factors.values())


@given(
    space=st.sampled_from([" ", "\t", "   "]),
    end=st.sampled_from(["\n", "\r\n", "\r", " \n\n", "\n// note\n", "\n% é\n"]),
    start=st.sampled_from(["", "\ufeff", "# title\n"]),
    word=st.sampled_from(["matrix", "facmatrix", "Matrix"]),
)
def test_spelling_and_name_do_not_matter(tmp_path, space, end, start, word):
    text = start + TEXT.replace(" ", space).replace("matrix", word).replace("\n", end)
    (tmp_path / "m.h5.gz").write_bytes(gzip.compress(text.encode()))
    np.testing.assert_allclose(reconstruct(ht.load(tmp_path / "m.h5.gz")), [[29], [63]])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3 4\n", "3 4 5\n", "line 10: expected a factor's row of 2 numbers"),
        ("3 4\n", "3 nan\n", "line 10"),
        ("3 4\n", "3 4,5\n", "line 10"),
        ("5 6\n", "", "line 13: the file ends here"),
        ("5 6\n", "5 6\n7 8\n", "line 15: expected the end"),
        ("2\n2 1\n", "2\n999999999999 1\n", "line 8: expected 999999999999 2"),
        ("ktensor\n2", "ktensor\n99", "line 2: a model has 2 to 16 modes"),
        ("ktensor", "sptensor", "is not a model"),
    ],
)
def test_a_damaged_file_is_refused_by_line(tmp_path, old, new, message):
    (tmp_path / "m.txt").write_text(TEXT.replace(old, new))
    with pytest.raises(ht.InputError, match=f"m.txt,? {message}"):
        ht.load(tmp_path / "m.txt")


def test_a_text_model_goes_by_position_even_as_a_result_file(tmp_path, awkward):
    (tmp_path / "m.txt").write_text(TEXT)
    ht.load(tmp_path / "m.txt").save(tmp_path / "text.h5")
    awkward.save(tmp_path / "own.h5")
    assert [read_model(tmp_path / name).status == "imported" for name in ("text.h5", "own.h5")] == [True, False]


def test_pyttb_reads_what_we_write(tmp_path, awkward):
    pyttb = pytest.importorskip("pyttb")
    awkward.save(tmp_path / "m.ktensor")
    np.testing.assert_allclose(pyttb.import_data(str(tmp_path / "m.ktensor")).double(), reconstruct(awkward), 1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("pygenten"), reason="needs pygenten")
def test_genten_reads_what_we_write(tmp_path, awkward):
    awkward.save(tmp_path / "m.ktensor")
    # In a process of its own, since pygenten can crash while Python shuts down.
    program = (
        "import os, pygenten; k = pygenten.import_ktensor('m.ktensor');"
        "print([part.tolist() for part in (k.weights, *k.factor_matrices)], flush=True); os._exit(0)"
    )
    weights, *factors = map(np.array, json.loads(launch("-c", program, folder=tmp_path).stdout.splitlines()[-1]))
    np.testing.assert_allclose(dense(factors, weights), reconstruct(awkward), 1e-5)


@given(st.lists(st.text("=+-@\t\r\n \",'aé1", min_size=1, max_size=4), min_size=1, max_size=5))
def test_labels_in_csv_stay_text(tmp_path, labels):
    model = model_of([np.ones((len(labels), 1)), -np.ones((1, 1))], np.ones(1), {"m0": np.array(labels, object)})
    model.save(tmp_path / "m.csv")
    with (tmp_path / "m.csv").open(newline="", encoding="utf-8") as file:
        cells = [row["label"] for row in csv.DictReader(file) if row["mode"] == "m0"]
    for cell, label in zip(cells, labels, strict=True):
        is_risky = label.lstrip().startswith(tuple("=+-@")) or label[0] in "\t\r\n"
        assert cell == "'" * is_risky + label


def test_a_coupled_model_is_one_csv_or_a_ktensor_for_each_tensor(in_any_job, folder, monkeypatch):
    monkeypatch.setattr(ownership, "NUMBERS_IN_A_PIECE", 6)
    rng = np.random.default_rng(0)
    tensors = {"a": {"data": rng.random((7, 4, 3)), "modes": ["i", "j", "k"]}}
    tensors["b"] = {"data": -rng.random((7, 4)), "modes": ["i", "j"]}
    model = ht.fit({"tensors": tensors}, 2, backend="numpy", starts=1, max_iterations=3)
    model.save(folder / "m.ktensor")
    model.save(folder / "m.csv")
    with (folder / "m.csv").open(newline="") as file:
        header, *lines = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["mode", "label", "component_1", "component_2"]
    assert [line[1] for line in lines if line[0] == "i"] == list(range(7))
    for name, modes in model.modes.items():
        weights, *factors = (np.array([x[2:] for x in lines if x[0] == mode]) for mode in (f"weights/{name}", *modes))
        np.testing.assert_array_equal(dense(factors, weights), reconstruct(model, name))
        np.testing.assert_allclose(reconstruct(ht.load(folder / f"m.{name}.ktensor")), reconstruct(model, name))
    with pytest.raises(ht.InputError, match=r"m\.a\.ktensor already exists"):
        model.save(folder / "m.ktensor", overwrite=False)


def test_the_text_of_a_symmetric_model_with_a_negative_weight_is_that_model(tmp_path):
    x = np.array([[0.0, 5], [5, 0]])
    ht.fit(x, 2, modes=["person", "person"], backend="numpy", starts=3).save(tmp_path / "m.ktensor")
    model = ht.load(tmp_path / "m.ktensor")
    np.testing.assert_allclose(dense(list(model.factors.values()), model.weights["x"]), x, atol=1e-2)
