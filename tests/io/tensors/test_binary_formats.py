import io
import struct
import zipfile

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from hpctensor.errors import InputError
from hpctensor.parallel.communicator import world

MATRIX = np.array([[0, 1.5, 0, 0, 3, 0], [2, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0], [0, 4, 0, 0, 5, 6]])
CUBE = MATRIX.reshape(2, 3, 4)
COORDS, VALUES = np.argwhere(CUBE), CUBE[CUBE != 0]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("hpctensor.io.tensors.binary.CHUNK_ENTRIES", 2)


def cells_of(array, base=0):
    return {tuple(index + base for index in cell): value for cell, value in np.ndenumerate(array) if value}


def saved(write, *data, **parts):
    write(file := io.BytesIO(), *data, **parts)
    return file.getvalue()


def splatt(width=4, count=6, shape=CUBE.shape):
    numbers = np.array([len(shape), *shape, count, *COORDS.T.flat], f"<u{width}")
    return struct.pack("<iQQ", 0, width, width) + numbers.tobytes() + VALUES.astype(f"<f{width}").tobytes()


def genten(count=6):
    records = (struct.pack("<HIQf", *cell, value) for cell, value in zip(COORDS, VALUES, strict=True))
    return struct.pack("<4sII7Q", b"sptn", 3, 32, *CUBE.shape, 16, 32, 64, count) + b"".join(records)


def lying_npy(shape):
    return saved(np.lib.format.write_array_header_1_0, {"descr": "<f8", "fortran_order": False, "shape": shape})


CUBES = {
    "splatt32": splatt(4),
    "splatt64": splatt(8),
    "genten": genten(),
    "genten dense": struct.pack("<4sII4Q", b"dntn", 3, 64, *CUBE.shape, CUBE.size) + CUBE.tobytes("F"),
    "npy": saved(np.save, CUBE),
    "npz": saved(np.savez_compressed, CUBE),
    "coo": saved(scipy.sparse.save_npz, scipy.sparse.coo_array(CUBE)),
    "coo by cells": saved(np.savez, coords=COORDS.copy().T, data=VALUES, shape=CUBE.shape, fill_value=0),
}


@pytest.mark.parametrize("form", CUBES)
def test_each_format_plain_and_compressed(save, read, cells, comm, form):
    with zipfile.ZipFile(zipped := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.bin", CUBES[form])
    assert cells(read(save("x.tns", CUBES[form]), index_base=1)) == cells_of(CUBE, base=1)
    assert cells(read(save("x.zip", zipped.getvalue()))) == cells_of(CUBE)
    for name in ("x.gz", "x.xz", "x.bz2", "x.zst") if comm.size == 1 else ["x.gz"]:
        assert cells(read(save(name, CUBES[form]))) == cells_of(CUBE)


@settings(max_examples=40 if world().size == 1 else 5)
@given(
    array=arrays(st.sampled_from(["?", "u1", ">i4", "f2", ">f8"]), array_shapes(min_dims=2, max_dims=4, max_side=3)),
    order=st.sampled_from("CF"),
)
def test_any_dense_array(save, read, cells, array, order):
    array = np.nan_to_num(array).astype(array.dtype, order)
    array.flat[0] = 1
    assert cells(read(save("x.npy", saved(np.save, array)))) == cells_of(array)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "dia", "bsr"])
def test_what_scipy_saves(save, read, cells, layout):
    matrix = scipy.sparse.bsr_array(MATRIX, blocksize=(2, 3)).asformat(layout)
    assert cells(read(save("x.npz", saved(scipy.sparse.save_npz, matrix)))) == cells_of(MATRIX)


@settings(max_examples=40 if world().size == 1 else 5)
@given(form=st.sampled_from(list(CUBES)), place=st.floats(0, 1, exclude_max=True), byte=st.sampled_from([0, 127, 255]))
def test_a_damaged_byte_is_no_crash(save, read, form, place, byte):
    content = bytearray(CUBES[form])
    content[at := int(place * len(content))] = byte
    try:
        assert len(read(save("x.bin", content)).labels) == 3
    except InputError as error:
        assert "x.bin" in str(error)
    with pytest.raises(InputError, match=r"x\.bin"):
        read(save("x.bin", CUBES[form][:at]))


def test_an_array_is_chosen_by_its_name(save, read, refusal, cells):
    path = save("x.npz", saved(np.savez, x=CUBE, y=MATRIX, notes=np.array([None])))
    assert cells(read(path, array="y")) == cells_of(MATRIX)
    assert "Set tensors.x.array" in refusal(path, array="z")
    assert "array has no effect" in refusal(save("x.npy", CUBES["npy"]), array="x")


def test_files_that_count_from_0_and_from_1_are_not_coupled_askew(save, read, refusal):
    a = {"path": save("a.npy", saved(np.save, np.eye(2))), "modes": ["i", "j"]}
    b = {"path": save("b.tns", "sptensor\n2\n2 1\n1\n2 1 5\n"), "modes": ["i", "k"]}
    assert "index_base" in refusal(tensors={"a": a, "b": b})
    assert read(tensors={"a": a | {"index_base": 1}, "b": b}).labels["i"].gather().tolist() == [1, 2]


CSR = {"format": "csr", "shape": (2, 2), "data": [1.0], "indices": [0], "indptr": [0, 1, 1]}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("x.bin", splatt(8, count=10**12), "shorter than its header says"),
        ("x.bin.gz", genten(count=10**12), "shorter than its header says"),
        ("x.bin.gz", genten(count=5), "longer than its header says"),
        ("x.bin", splatt(8, shape=(2, 3, 10**12)), "makes 1,000,000,000,000 rows"),
        ("x.bin", splatt(shape=(2, 3, 3)), "index 3 of mode2"),
        ("x.bin", b"sptn" + b"\xff" * 8, "2 to 16"),
        ("x.npy.gz", lying_npy((10**5,) * 3), "shorter than its header says"),
        ("x.npy", saved(np.save, np.array([[None]])), "real numbers"),
        ("x.npz", saved(np.savez, x=CUBE, y=MATRIX), "x (2, 3, 4), y (4, 6). Set tensors.x.array"),
        ("x.npz", saved(np.savez, **CSR | {"indptr": [0, 2, 1]}), "do not fit"),
        ("x.npz", saved(np.savez, **CSR | {"indices": [2]}), "do not fit"),
        ("x.npz", saved(np.savez, **CSR | {"fill_value": 1}), "fill value 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(save, refusal, name, content, words):
    assert words in refusal(save(name, content))
