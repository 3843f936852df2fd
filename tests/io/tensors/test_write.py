import errno
import gzip
import os
import resource
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hpctensor.errors import InputError
from hpctensor.io.tensors.hdf5 import hdf5_writer
from hpctensor.io.tensors.write import write_tensor
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import world
from hpctensor.tensor import Entries, Share, SparseTensor


@pytest.fixture
def convert(comm, folder):
    def convert(dataset, name, number=0):
        write_tensor(folder / name, dataset.tensors[number], dataset.labels, comm)
        return folder / name

    return convert


@pytest.mark.parametrize("name", ["x.tns", "x.tns.gz", "x.tns.xz", "x.h5"])
def test_values_come_back_exactly(read, cells, convert, name):
    array = np.array([[0.1, 0, np.float32(0.1)], [1e300, -3, 0]])
    shift = 0 if name == "x.h5" else 1
    expected = {(i + shift, j + shift): value for (i, j), value in np.ndenumerate(array) if value}
    assert cells(read(convert(read(data=array), name))) == expected


def test_cells_are_written_once_and_in_order_over_many_rounds(read, convert, comm, monkeypatch):
    monkeypatch.setattr("hpctensor.io.cells.CHUNK_ENTRIES", 16)
    coords = np.random.default_rng(0).integers(0, 6, (300, 3))
    own = coords[comm.index :: comm.size]
    path = convert(read(data=Share(own, np.ones(len(own)), (6, 6, 6))), "x.tns")
    counts = Counter(map(tuple, (coords + 1).tolist()))
    assert path.read_text() == "".join(f"{i} {j} {k} {n}\n" for (i, j, k), n in sorted(counts.items()))


@pytest.mark.parametrize("together", [True, False])
def test_converted_tables_couple_as_the_tables_do(save, read, cells, convert, together):
    modes = {"who": "who", "day": {"column": "when", "every": "1d"}}
    x = save("x.csv", "who,when,c\nZoë,2023-01-01,0\nal,2023-01-03,2\n")
    y = save("y.csv", "who,when\nal,2023-01-02\nbo,2023-01-05\n")
    tables = {"x": {"path": x, "modes": modes, "value": {"mean": "c"}}, "y": {"path": y, "modes": modes}}
    before = read(tensors=tables)
    after = read(
        tensors={
            name: {"path": convert(before, f"{name}.h5", n) if together else convert(read(**table), f"{name}.h5")}
            for n, (name, table) in enumerate(tables.items())
        }
    )
    np.testing.assert_equal(*({mode: own.gather() for mode, own in each.labels.items()} for each in (after, before)))
    for n, (old, new) in enumerate(zip(before.tensors, after.tensors, strict=True)):
        assert (new.modes, new.absent, new.spans) == (old.modes, old.absent, old.spans)
        assert cells(after, n) == cells(before, n)


@pytest.mark.parametrize(
    ("keys", "measure"),
    [
        ({}, "count"),
        ({"value": {"count": "n"}}, "count"),
        ({"value": "any", "modes": {"a": "a", "b": {"column": "b", "factor": "a"}}, "diagonal": "missing"}, "presence"),
        ({"value": {"sum": "n"}}, None),
        ({"value": "count", "modes": {"a": "a", "b": {"across": ["n"], "standardize": True}}}, None),
    ],
)
def test_a_converted_table_remembers_what_it_measures(save, read, convert, keys, measure):
    table = read(save("t.csv", "a,b,n\np,q,1\np,q,2\nq,p,4\n"), **{"modes": {"a": "a", "b": "b"}} | keys)
    assert table.tensors[0].measure == read(convert(table, "t.h5")).tensors[0].measure == measure


def test_a_file_of_format_1_opens_whole(save, read, cells):
    dataset = read(save("x.h5", gzip.decompress(Path(__file__).with_name("format1.hdf5.gz").read_bytes())))
    assert cells(dataset) == {("Zoë", 7): 2, ("al", 8): 1}
    assert (dataset.tensors[0].measure, dataset.tensors[0].absent) == (None, "zero")


@pytest.fixture
def by_hand(save):
    """A tensor file made from the manual's description, with some of its parts replaced."""

    def by_hand(**changes):
        attributes = {"format_version": 2, "kind": "tensor", "absent": "zero", "measure": "count"}
        attributes |= {"modes": ["i", "j"], "spans": [[0, 2], [0, 2]]}
        datasets = {"labels/i": ["a", "b"], "labels/j": [5, 6], "values": [1.5, 2.0]}
        datasets |= {"indices/i": [0, 1], "indices/j": [1, 1]}

        def write(path):
            with h5py.File(path, "w") as file:
                for name, content in (attributes | datasets | changes).items():
                    (file.attrs if name in attributes else file)[name] = content

        return save("x.h5", write)

    return by_hand


def test_the_documented_layout_is_read(by_hand, read, cells):
    assert cells(read(by_hand())) == {("a", 6): 1.5, ("b", 6): 2}
    assert list(read(by_hand(), modes=["p", "q"]).labels) == ["p", "q"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"kind": "model"}, "a fitted model"),
        ({"format_version": 3}, "Upgrade"),
        ({"measure": "weight"}, "neither count nor presence"),
        ({"indices/j": [1, 2]}, "index 2 of j, in entry 1"),
        ({"indices/j": [1]}, "/indices"),
        ({"labels/j": [5, 5]}, "distinct labels"),
        ({"values": [1, np.inf]}, "infinite"),
        ({"modes": ["i", "k"]}, "cannot be read"),
    ],
)
def test_a_damaged_tensor_file_is_refused(by_hand, refusal, changes, words):
    assert words in refusal(by_hand(**changes))


@pytest.mark.parametrize("name", ["x.tns", "x.tns.gz", "x.h5", "x.npz"])
@pytest.mark.parametrize("room", [0, 9_000])
def test_a_full_disk_fails_every_process_and_keeps_the_old_file(save, read, convert, folder, name, room, monkeypatch):
    # Under the limit, bytecode would be cut short, and later processes would read it.
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    old = save(name, "old").read_bytes()
    dataset = read(data=np.random.default_rng(0).random((200, 200)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(InputError, match=f"{name} cannot be written: {os.strerror(errno.EFBIG)}"):
            convert(dataset, name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (folder / name).read_bytes() == old
    assert [path.name for path in folder.iterdir()] == [name]


@settings(max_examples=40 if world().size == 1 else 5)
@given(
    array=arrays(float, (2, 3), elements=st.floats(allow_nan=False, allow_infinity=False)).filter(np.any),
    form=st.sampled_from(["sptensor", "mtx", "npz", "splatt", "genten"]),
    ending=st.sampled_from(["", ".gz"]),
)
def test_formats_with_a_header_keep_values_and_shape(read, cells, comm, folder, array, form, ending):
    before = read(data=np.pad(array, 1))
    path = folder / f"x{ending * (form != 'npz')}"
    write_tensor(path, before.tensors[0], before.labels, comm, form)
    after, shift = read(path), int(form in ("sptensor", "mtx"))
    assert cells(after) == {(i + shift, j + shift): value for (i, j), value in cells(before).items()}
    assert list(map(len, after.labels.values())) == [4, 5]


@pytest.mark.parametrize("last, stored_type", [(3.0, np.float32), (0.1, np.float64)])
def test_values_are_stored_as_narrowly_as_is_exact(last, stored_type, tmp_path):
    header = SparseTensor("x", ("a", "b"), [], "zero", (range(3), range(3)))
    with hdf5_writer(tmp_path / "x.h5", header, dict.fromkeys("ab", Labels(np.arange(3)))) as append:
        for row, value in enumerate([1.0, 2.5, last]):
            append(Entries((np.array([row]),) * 2, np.array([value])))
    with h5py.File(tmp_path / "x.h5") as file:
        assert file["values"].dtype == stored_type and file["values"][:].tolist() == [1.0, 2.5, last]


def test_a_tensor_file_that_is_open_in_h5py_opens_all_the_same(save, read, cells, comm, folder):
    dataset = read(save("a.tns", "1 2 3\n2 1 4\n"))
    write_tensor(folder / "a.h5", dataset.tensors[0], dataset.labels, comm)
    with h5py.File(folder / "a.h5"):
        assert cells(read(folder / "a.h5")) == {(1, 2): 3, (2, 1): 4}
