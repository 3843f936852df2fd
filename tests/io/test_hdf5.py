"""Matrices that every process writes a part of."""

import errno
import zlib

import h5py
import numpy as np
import pytest

from hpctensor.cp.ktensor import LocalRows
from hpctensor.errors import InputError
from hpctensor.io import hdf5
from hpctensor.io.hdf5 import mapped_matrix, read_matrix, write_matrices
from hpctensor.parallel.ownership import SpreadRows
from hpctensor.parallel.spread_array import SpreadArray, own_share

pytestmark = pytest.mark.usefixtures("in_any_job")


def spread_matrix(length, dtype, comm):
    """A matrix, and its rows dealt at random. Some belong to no process."""
    rng = np.random.default_rng(length)
    owners = rng.integers(-1, comm.size, length)
    whole = (rng.random((length, 3)) * (owners >= 0)[:, None]).astype(dtype)
    ids = np.flatnonzero(owners == comm.index)
    return whole, SpreadRows(whole[ids], ids, length, comm)


@pytest.mark.parametrize(("length", "dtype"), [(1, "float64"), (4096, "float32"), (41_003, "float64")])
def test_a_file_holds_every_process_s_rows_under_their_checksums(monkeypatch, comm, folder, length, dtype):
    monkeypatch.setattr(hdf5, "NUMBERS_IN_A_PIECE", 2 * 3 * 4096)
    whole, spread = spread_matrix(length, dtype, comm)
    numbers = SpreadArray.of_parts(np.array(own_share(length, comm), np.int64), comm)
    arrays = {"spread": spread, "local": LocalRows(whole), "numbers": numbers}
    arrays["empty"] = spread_matrix(0, dtype, comm)[1]
    write_matrices(folder / "m.h5", lambda file: None, arrays.items(), comm)
    with h5py.File(folder / "m.h5", locking=False) as file:
        for name, expected in {"spread": whole, "local": whole, "numbers": np.arange(length)}.items():
            np.testing.assert_array_equal(file[name][:], expected, strict=True)
            np.testing.assert_array_equal(mapped_matrix(file[name]), expected)
            np.testing.assert_array_equal(read_matrix(file[name], 4000, 9000), expected[4000:9000])
            assert file[name].attrs["crc32"][0] == zlib.crc32(expected[: file[name].attrs["crc32_rows"]])


def test_one_changed_bit_is_noticed(comm, folder):
    write_matrices(path := folder / "m.h5", lambda file: None, [("m", spread_matrix(9000, "float64", comm)[1])], comm)
    if comm.is_root:
        with h5py.File(path) as file:
            place = file["m"].id.get_offset() + 24 * 5000
        content = bytearray(path.read_bytes())
        content[place] ^= 1
        path.write_bytes(content)
        with h5py.File(path) as file:
            for read in (read_matrix, mapped_matrix):
                with pytest.raises(OSError, match="checksums"):
                    read(file["m"])


def test_a_writer_whose_disk_is_full_leaves_the_old_file(monkeypatch, comm, folder):
    matrices = [("m", spread_matrix(4096 * comm.size, "float64", comm)[1])]
    write_matrices(path := folder / "m.h5", lambda file: None, matrices, comm)
    before = path.read_bytes()

    def fail(_):
        raise OSError(errno.ENOSPC, "full")

    if comm.index == comm.size - 1:
        monkeypatch.setattr(hdf5.os, "fsync", fail)
    with pytest.raises(InputError, match="No space left"):
        write_matrices(path, lambda file: file.attrs.create("new", 1), matrices, comm)
    comm.allgather(None)
    assert list(folder.iterdir()) == [path] and path.read_bytes() == before
