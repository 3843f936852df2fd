"""MATLAB files, written by SciPy and mat-io, and in the HDF5 layout of `save -v7.3` by h5py alone."""

import sys

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from scipy.io.matlab import MatlabObject

matio = pytest.importorskip("matio")

CUBE = np.arange(24.0).reshape(2, 3, 4) % 5
CELLS = {tuple(index + 1 for index in cell): value for cell, value in np.ndenumerate(CUBE) if value}
SPTENSOR = {"subs": np.argwhere(CUBE) + 1.0, "vals": CUBE[CUBE != 0][:, None], "size": np.array([[2.0, 3, 6]])}
TENSOR = {"data": CUBE, "size": np.array([[2.0, 3, 4]])}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    for module in ("matlab", "arrays"):
        monkeypatch.setattr(f"hpctensor.io.tensors.{module}.CHUNK_ENTRIES", 5)


def struct(fields):
    record = np.empty((1, 1), [(name, object) for name in fields])
    record[0, 0] = tuple(fields.values())
    return record


def as_old_object(kind, fields):
    return lambda path: scipy.io.savemat(path, {"X": MatlabObject(struct(fields), kind)}, do_compression=True)


def as_struct(_, fields):
    return lambda path: scipy.io.savemat(path, {"X": fields})


def as_old_object_in_hdf5(kind, fields):
    def write(path):
        with h5py.File(path, "w", userblock_size=512) as file:
            file.create_group("X").attrs.update(MATLAB_class=np.bytes_(kind), MATLAB_object_decode=np.int32(2))
            for name, array in fields.items():
                file["X"].create_dataset(name, data=array.T).attrs["MATLAB_class"] = np.bytes_("double")
        with path.open("r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file".ljust(116) + bytes(8) + b"\0\2IM")

    return write


def as_classdef(version):
    def writer(kind, fields):
        variable = matio.utils.matclass.MatlabOpaque({"any": struct(fields)}, kind)
        return lambda path: matio.save_to_mat(path, {"X": variable}, version, saveobj_classes=[kind])

    return writer


@pytest.mark.parametrize(
    "writer", [as_old_object, as_struct, as_old_object_in_hdf5, as_classdef("v7"), as_classdef("v7.3")]
)
def test_the_toolbox_s_tensors_are_read_however_they_are_saved(writer, save, read, cells):
    dataset = read(save("a.mat", writer("sptensor", SPTENSOR)))
    assert cells(dataset) == CELLS and dataset.labels["mode2"].gather().tolist() == [1, 2, 3, 4, 5, 6]
    assert cells(read(save("b.mat", writer("tensor", TENSOR)))) == CELLS


@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_an_incomplete_tensor_keeps_its_zeros(version, save, read, cells):
    fields = {"subs": np.array([[1.0, 2], [2, 1]]), "vals": np.array([[0.0], [7]]), "size": np.array([[2.0, 2]])}
    for kind, absent, listed in [("incomplete", "missing", {(1, 2): 0}), ("sparse", "zero", {})]:
        dataset = read(save("a.mat", as_classdef(version)("sptensor", fields | {"type": np.array([kind])})))
        assert dataset.tensors[0].absent == absent and cells(dataset) == listed | {(2, 1): 7}


@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_a_variable_is_chosen_by_name_if_there_are_several(version, save, read, refusal, cells):
    variables = {"X": CUBE.astype(np.int16), "note": np.array(["counts"]), "rank": np.array([[3.0]])}
    assert cells(read(save("a.mat", lambda path: matio.save_to_mat(path, variables, version)))) == CELLS
    more = variables | {"S": scipy.sparse.csc_array([[0, 2.5], [0, 0], [4, 0]]), "mask": np.eye(2, dtype=bool)}
    path = save("b.mat", lambda path: matio.save_to_mat(path, more, version))
    assert "X (2x3x4 int16)" in refusal(path) and "Set tensors.x.array" in refusal(path, array="Y")
    assert cells(read(path, array="S")) == {(1, 2): 2.5, (3, 1): 4}
    assert cells(read(path, array="mask", index_base=0)) == {(0, 0): 1, (1, 1): 1}


def test_a_last_mode_of_one_row_is_kept(save, read):
    path = save("a.mat", as_old_object("tensor", {"data": np.ones((2, 3)), "size": np.array([[2.0, 3, 1]])}))
    assert [len(labels) for labels in read(path).labels.values()] == [2, 3, 1]


@pytest.mark.parametrize(
    ("variable", "complaint"),
    [
        (CUBE * 1j, "X is not a tensor of real numbers"),
        (np.array([[CUBE, "a"]], object), "X is not a tensor of real numbers"),
        ({"lambda": np.ones(2), "u": np.ones((2, 2))}, "is a fitted model"),
        (SPTENSOR | {"subs": np.argwhere(CUBE).astype(np.uint8)}, "index 0 of mode0 is not a whole number from 1 to 2"),
        (SPTENSOR | {"size": np.array([2, 3])}, "a row of 2 subscripts"),
        (SPTENSOR | {"size": np.array([2, 3, np.inf])}, "Give a whole number for each mode"),
        (SPTENSOR | {"size": np.array([2, 3, 1e12])}, "1,000,000,000,000 rows"),
        (np.array([[1, np.inf]]), "the value at (1, 2) is infinite"),
    ],
)
def test_what_is_no_tensor_is_refused(variable, complaint, save, refusal):
    assert complaint in refusal(save("a.mat", lambda path: scipy.io.savemat(path, {"X": variable})))


def test_a_file_that_cannot_be_opened_says_why(save, refusal, monkeypatch):
    path = save("a.mat", as_old_object("tensor", TENSOR))
    content = path.read_bytes()
    assert "cannot be read" in refusal(save("b.mat", content[:-20]))
    assert "cannot be read" in refusal(save("c.tns", "MATLAB 5.0 MAT-file"))
    assert "Unpack it" in refusal(save("d.mat.gz", content))
    monkeypatch.setitem(sys.modules, "matio", None)
    assert "hpctensor[matlab]" in refusal(path)


@pytest.mark.parametrize("writer", [as_old_object, as_classdef("v7.3")])
def test_a_dataset_of_the_pls_toolbox_has_its_labels_and_only_the_rows_that_it_includes(writer, save, read, cells):
    def by_mode(*cells):
        field = np.empty((3, 2), object)
        for mode, cell in enumerate(cells):
            field[mode, 0], field[mode, 1] = np.array(cell), np.array([""])
        return field

    fields = {
        "data": CUBE,
        "label": by_mode(["ab", "c "], [], ["x"] * 4),
        "axisscale": by_mode([], [[250.0, 255, 260]], []),
        "include": by_mode([[1.0, 2]], [[1.0, 3]], [[1.0, 2, 3, 4]])[:, :1],
    }
    dataset = read(save("a.mat", writer("dataset", fields)))
    assert cells(dataset) == {(("ab", "c")[i - 1], 245 + 5 * j, k): x for (i, j, k), x in CELLS.items() if j != 2}
    assert dataset.tensors[0].left_out == {"cells that the dataset excludes": 8}
