"""Opens HDF5 files, and writes and reads their matrices.

h5py's wheel cannot write from several processes. So the first process lays a file out, with a contiguous data set for
each matrix, and the others write their ranges of bytes into it. HDF5 keeps no checksums of such a data set. Its
attribute `crc32` has one for each block of `crc32_rows` rows.
"""

import math
import mmap
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from hpctensor.cp.ktensor import Rows
from hpctensor.io.outputs import ShieldedFile, root_writer, writing
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import NUMBERS_IN_A_PIECE, SpreadRows
from hpctensor.parallel.spread_array import SpreadArray

# Blocks start at multiples of this many bytes, since NFS clients that write to one page can undo each other's writes.
_PAGE = 4096
# An attribute holds 64 kB.
_MOST_BLOCKS = 2**13


def open_hdf5(path: Path) -> h5py.File:
    """Opens a file for reading. It takes no lock, which parallel file systems often lack, unless it has to."""
    # HDF5 opens a file twice in one process only with the same locking, and the user's program may have it open.
    for locking in (False, True):
        with suppress(OSError):
            return h5py.File(path, "r", locking=locking)
    return h5py.File(path, "r")


def read_matrix(stored: h5py.Dataset, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Returns a range of a data set's rows. It raises `OSError` if they do not match their checksums."""
    if "crc32" not in stored.attrs:
        return stored[start:stop]
    stop = len(stored) if stop is None else min(stop, len(stored))
    start = min(start, stop)
    step = int(stored.attrs["crc32_rows"])
    blocks = range(start // step, math.ceil(stop / step))
    first = blocks.start * step
    rows = stored[first : blocks.stop * step]
    if _checksums(rows, step) != stored.attrs["crc32"][blocks.start : blocks.stop].tolist():
        raise OSError(f"{stored.name} does not match its checksums")
    return rows[start - first : stop - first]


def rows_in_a_piece(stored: h5py.Dataset) -> int:
    """Returns how many rows to read at a time, so that memory is bounded and no block is read twice."""
    return _piece_rows(stored.shape, int(stored.attrs.get("crc32_rows", 1)))


def mapped_matrix(stored: h5py.Dataset) -> np.ndarray:
    """Returns a checked matrix in memory that the processes of a node share, if it has checksums of its own."""
    if "crc32" not in stored.attrs or stored.id.get_offset() is None:
        return read_matrix(stored)
    step = rows_in_a_piece(stored)
    for start in range(0, len(stored), step):
        read_matrix(stored, start, start + step)
    pages = mmap.mmap(stored.file.id.get_vfd_handle(), 0, access=mmap.ACCESS_COPY)
    return np.ndarray(stored.shape, stored.dtype, pages, stored.id.get_offset())


def write_matrices(
    path: Path,
    write_rest: Callable[[h5py.File], None],
    matrices: Iterable[tuple[str, Rows | SpreadArray]],
    comm: Communicator,
) -> None:
    """Writes a file that appears whole or not at all. Collective.

    The first process writes what `write_rest` does, the matrices that are not spread, and vectors of text. The rest is
    shared among the processes that see its file. `write_rest` makes the data sets for text. An empty matrix
    is left out.
    """
    arrays = {name: array for name, array in matrices if array.shape[0]}
    texts = {name: each for name, each in arrays.items() if isinstance(each, SpreadArray) and each.dtype == object}
    spread = {name: each for name, each in arrays.items() if _is_spread(each) and name not in texts}
    offsets: dict[str, int] = {}
    temporaries: list[Path] = []

    @contextmanager
    def opener(temporary: Path) -> Iterator[Callable[[Callable[[h5py.File], None]], None]]:
        def edit(change: Callable[[h5py.File], None], mode: str = "r+") -> None:
            # Opened anew each time: on NFS, only opening a file shows what other nodes have written.
            options = {"track_order": True, "alignment_threshold": _PAGE, "alignment_interval": _PAGE}
            with ShieldedFile(temporary, "r+") as shield, h5py.File(shield, mode, **options) as file:
                change(file)

        temporaries.append(temporary)
        edit(lay_out, "w")
        yield edit

    def lay_out(file: h5py.File) -> None:
        write_rest(file)
        for name, array in arrays.items():
            if name in spread:
                offsets[name] = _allocate(file, name, array.shape, _own_rows(spread[name])[1].dtype)
            elif not _is_spread(array):
                rows = array.whole()  # type: ignore[union-attr]
                _set_checksums(file.create_dataset(name, data=rows), _checksums(rows, _block_rows(len(rows))))

    with root_writer(path, opener, comm) as edit_on_root:
        for name, text in texts.items():
            start = 0
            for piece in text.pieces():
                edit_on_root(partial(_store, name, start, piece))
                start += len(piece)
        if spread:
            [temporary], offsets = comm.broadcast((temporaries, offsets))
            checksums = _write_spread(path, temporary, spread, offsets, comm)
            edit_on_root(partial(_set_all_checksums, checksums))


def _is_spread(array: Rows | SpreadArray) -> bool:
    return isinstance(array, SpreadRows | SpreadArray)


def _own_rows(array: Rows | SpreadArray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ascending ids of the rows that this process has of a spread array, and those rows as a matrix."""
    if isinstance(array, SpreadArray):
        return array.own_rows, array.own[:, None]
    assert isinstance(array, SpreadRows)
    return array.ids, array.rows


def _allocate(file: h5py.File, name: str, shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Makes room for a data set without writing to it, and returns where in the file it starts."""
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    return file.create_dataset(name, shape, dtype, dcpl=settings, fill_time="never").id.get_offset()


def _write_spread(
    path: Path,
    temporary: Path,
    arrays: Mapping[str, Rows | SpreadArray],
    offsets: Mapping[str, int],
    comm: Communicator,
) -> dict[str, np.ndarray]:
    """Writes each array at its offset, in rounds of a piece for each writer, and returns the checksums. Collective."""
    blocks = {name: math.ceil(array.shape[0] / _block_rows(array.shape[0])) for name, array in arrays.items()}
    # An output on a node's own disk is seen by that node's processes alone.
    is_writer = comm.is_root or (comm.index < max(blocks.values()) and os.access(temporary, os.W_OK))
    writers = np.flatnonzero(comm.allgather(is_writer))
    checksums = np.zeros(sum(blocks.values()), np.int64)
    of_array = dict(zip(arrays, np.split(checksums, np.cumsum(list(blocks.values()))[:-1]), strict=True))
    # A process whose writing has failed goes on passing rows, and all hear of it at the end.
    file, failure = None, None
    for name, array in arrays.items():
        block = _block_rows(array.shape[0])
        step = min(_piece_rows(array.shape, block), block * math.ceil(blocks[name] / len(writers)))
        for start, piece in _pieces_for_writers(*_own_rows(array), array.shape[0], step, writers, comm):
            own = _checksums(piece, block)
            of_array[name][start // block :][: len(own)] = own
            try:
                file = file or ShieldedFile(temporary, "r+")
                file.seek(offsets[name] + start * piece[0].nbytes)
                file.write(piece)
            except OSError as error:
                failure = error
    with comm.agreement(), writing(path):
        if file:
            with file:
                os.fsync(file.fileno())
        if failure:
            raise failure
    checksums[:] = comm.sum(checksums)
    return of_array


def _pieces_for_writers(
    ids: np.ndarray, rows: np.ndarray, length: int, step: int, writers: np.ndarray, comm: Communicator
) -> Iterator[tuple[int, np.ndarray]]:
    """Deals pieces of `step` consecutive rows to the writers, and yields this one's with their starts. Collective."""
    ids = ids.astype(np.int64, copy=False)
    for first in range(0, length, step * len(writers)):
        starts = first + step * np.searchsorted(writers, np.arange(comm.size + 1))
        bounds = np.searchsorted(ids, starts)
        own = slice(bounds[0], bounds[-1])
        their_ids, their_rows = comm.send_rows([ids[own, None], rows[own]], np.diff(bounds))
        start, stop = np.minimum(starts[comm.index : comm.index + 2], length).tolist()
        if stop > start:
            piece = np.zeros((stop - start, rows.shape[1]), rows.dtype)
            piece[their_ids[:, 0] - start] = their_rows
            yield start, piece


def _block_rows(length: int) -> int:
    return _PAGE * max(math.ceil(length / (_PAGE * _MOST_BLOCKS)), 1)


def _piece_rows(shape: tuple[int, ...], block: int) -> int:
    return block * max(NUMBERS_IN_A_PIECE // (block * math.prod(shape[1:])), 1)


def _checksums(rows: np.ndarray, block: int) -> list[int]:
    return [zlib.crc32(np.ascontiguousarray(rows[at : at + block]).data) for at in range(0, len(rows), block)]


def _set_checksums(stored: h5py.Dataset, checksums: Iterable[int]) -> None:
    stored.attrs["crc32"] = np.fromiter(checksums, np.uint32)
    stored.attrs["crc32_rows"] = _block_rows(len(stored))


def _set_all_checksums(checksums: Mapping[str, np.ndarray], file: h5py.File) -> None:
    for name, own in checksums.items():
        _set_checksums(file[name], own)


def _store(name: str, start: int, piece: np.ndarray, file: h5py.File) -> None:
    file[name][start : start + len(piece)] = piece
