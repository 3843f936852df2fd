"""The text formats that have a header. The other programs' own writers make the files where they can."""

import gzip
import io
import zipfile

import numpy as np
import pytest
import pyttb
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from hpctensor.parallel.communicator import world

pytestmark = pytest.mark.usefixtures("small_blocks")

VALUES = st.sampled_from([0, 0, 1, -2.5, 0.1, 1e-30])
MARKET = "%%MatrixMarket matrix "
RESAVINGS = [
    lambda text: text,
    lambda text: "\ufeff" + text.replace("\n", "\r\n").rstrip(),
    lambda text: "// note\n\n" + text.replace("\n", "\n\n% note\n").replace(" ", " \t"),
]


def tensors(most_modes):
    return arrays(float, array_shapes(min_dims=2, max_dims=most_modes, max_side=3), elements=VALUES).filter(np.any)


def cells_of(array, base=1):
    return {tuple(index + base for index in cell): value for cell, value in np.ndenumerate(array) if value}


@settings(max_examples=40 if world().size == 1 else 5)
@given(array=tensors(4), kind=st.sampled_from(["sptensor", "tensor", "matrix"]), resave=st.sampled_from(RESAVINGS))
def test_what_pyttb_writes(save, read, cells, tmp_path, array, kind, resave):
    data = {"matrix": array, "tensor": pyttb.tensor(array), "sptensor": pyttb.tensor(array).to_sptensor()}[kind]
    pyttb.export_data(data, str(tmp_path / "written"))
    dataset = read(save("x.tns", resave((tmp_path / "written").read_text())), index_base=1)
    assert cells(dataset) == cells_of(array)
    assert tuple(map(len, dataset.labels.values())) == array.shape


@settings(max_examples=40 if world().size == 1 else 5)
@given(array=tensors(2), sign=st.sampled_from([0, 1, -1]), listed=st.booleans(), resave=st.sampled_from(RESAVINGS))
def test_what_scipy_writes_as_matrix_market(save, read, cells, array, sign, listed, resave):
    if sign:
        array = np.pad(array, [(0, 4 - length) for length in array.shape]) + np.eye(4, k=-3)
        array = array + sign * array.T
    symmetry = {0: "general", 1: "symmetric", -1: "skew-symmetric"}[sign]
    scipy.io.mmwrite(file := io.BytesIO(), scipy.sparse.coo_array(array) if listed else array, symmetry=symmetry)
    assert cells(read(save("x.mtx.gz", resave(file.getvalue().decode())))) == cells_of(array)


@pytest.mark.parametrize(
    ("content", "keys", "expected"),
    [
        ("sptensor\n2\n3 3\n1\n0 1 5\n", {}, {(0, 1): 5}),
        ("sptensor\n2\n3 3\n1\n3 1 5\n", {}, {(3, 1): 5}),
        ("sptensor indices-start-at-zero\n2\n3 3\n1\n2 1 5e+000\n", {}, {(2, 1): 5}),
        ("tensor\n2\n2 1\n0\n5\n", {"index_base": 0, "absent": "missing"}, {(0, 0): 0, (1, 0): 5}),
        ("matrix\n2 \n2 2 \n0\n5\n0\n0\n", {}, {(2, 1): 5}),  # MATLAB's
        ("matrix\n2\n2 2\n0\n5\n0\n0\n", {}, {(1, 2): 5}),  # pyttb's
        ("facmatrix\n2 \n2 2 \n0 5\n0 0\n", {}, {(1, 2): 5}),  # GenTen's
        (MARKET + "coordinate pattern symmetric\n3 3 2\n1 1\n3 2\n", {}, {(1, 1): 1, (3, 2): 1, (2, 3): 1}),
        ("%%MatrixMarket tensor coordinate integer general\n2 2 2 1\n1 2 1 5\n", {}, {(1, 2, 1): 5}),
        ("i j count\n1 2 5\n", {}, {(1, 2): 5}),
        ("i,j,count\n1,2,5\n2, 1, 0.5\n", {}, {(1, 2): 5, (2, 1): 0.5}),
    ],
)
def test_spellings(save, read, cells, content, keys, expected):
    assert cells(read(save("x.txt", content), **keys)) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("sptensor\n2\n3 3\n1\n2 1 5\n", "Set tensors.x.index_base"),
        ("sptensor\n2\n3 3\n2\n0 1 5\n3 1 5\n", "line 6: index 3 of mode0 is outside 0 to 2"),
        ("sptensor\n2\n3 3\n1000000000000\n3 1 5\n", "promises 1,000,000,000,000 entries, but 1 follow"),
        ("sptensor\n2\n3 1000000000000\n1\n3 1 5\n", "makes 1,000,000,000,000 rows"),
        ("sptensor\n3\n3 3\n1\n3 1 5\n", 'line 3: "3 3" stands where the header needs the lengths of 3 modes'),
        ("sptensor\n2\n", "ends before its header"),
        ("sptensor\n2\n3 3\n0\n", "is empty"),
        ("tensor\n17\n" + "1 " * 17 + "\n1\n", "2 to 16"),
        ("tensor\n4\n" + "100000 " * 4 + "\n1\n", "but 1 follow"),
        ("matrix\n2\n1 2\n1 2\n3\n", "promises 2 values, but 3 follow"),
        ("matrix\n2\n2 2\n1 2\n3 4,5\n", 'line 5: "4,5" is not a number'),
        ("matrix\n2\n2 2\n1 2\ninf 4\n", "line 5: the value is infinite"),
        ("// fitted\nktensor\n2\n", "is a fitted model"),
        (MARKET + "coordinate complex general\n1 1 1\n1 1 1 1\n", "real numbers"),
        (MARKET + "coordinate real symmetric\n2 3 1\n1 1 1\n", "square"),
        (MARKET + "coordinate real symmetric\n2 2 2\n1 2 1\n2 1 1\n", "both sides of the diagonal"),
        (MARKET + "coordinate real general\n2 2 1\n0 1 1\n", "line 3: index 0 of mode0"),
        ("count i j\n5 1 2\n", "not a name for values"),
        (" i j count\n0 1 2 5\n", "line 2: found 4 fields, under 3 column names"),
        ("% the banner is lost\n2 2 1\n1 1 1\n", "no %%MatrixMarket line"),
    ],
)
def test_bad_files(save, refusal, content, words):
    assert words in refusal(save("x.mtx", content))


def test_a_file_with_a_header_is_the_whole_tensor(save, refusal):
    path = save("x.tns", "tensor\n2\n1 1\n5\n")
    assert "Name one" in refusal([save("y.tns", "1 1 1\n"), path])
    assert "shape has no effect" in refusal(path, shape=[1, 1])


def test_the_content_decides_and_not_the_name(save, read, refusal, cells):
    content = b"sptensor\n2\n1 2\n1\n1 2 5\n"
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr("inner.txt", content)
    files = {"a.h5": content, "a.csv": content, "a.tns.gz": content, "a.tns": gzip.compress(content)}
    for name, data in (files | {"a.npz": zipped.getvalue()}).items():
        assert cells(read(save(name, lambda path, data=data: path.write_bytes(data)))) == {(1, 2): 5}
    assert "is a table" in refusal(save("b.csv", "i,j,count\n1,2,5\n"))
