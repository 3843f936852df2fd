"""Opens HDF5 files, and writes those of matrices whose rows are spread over a job."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np

from hpctensor.cp.ktensor import Rows
from hpctensor.io.outputs import ShieldedFile, root_writer
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.spread_array import SpreadArray


def open_hdf5(path: Path) -> h5py.File:
    """Opens a file for reading. It takes no lock, which parallel file systems often lack, unless it has to."""
    # HDF5 opens a file twice in one process only with the same locking, and the user's program may have it open.
    for locking in (False, True):
        with suppress(OSError):
            return h5py.File(path, "r", locking=locking)
    return h5py.File(path, "r")


def write_matrices(
    path: Path,
    write_rest: Callable[[h5py.File], None],
    matrices: Iterable[tuple[str, Rows | SpreadArray]],
    comm: Communicator,
) -> None:
    """The first process writes, with checksums, taking the rows from their owners in bounded pieces. Collective.

    A data set that `write_rest` has made is filled as it is.
    """

    @contextmanager
    def opener(temporary: Path) -> Iterator[Callable[[str, tuple[int, ...], int, np.ndarray], None]]:
        def store(name: str, shape: tuple[int, ...], start: int, piece: np.ndarray) -> None:
            if name not in file:
                chunk = min(shape[0], max(2**15 // shape[1], 1)), shape[1]
                file.create_dataset(name, shape, piece.dtype, chunks=chunk, fletcher32=True)
            file[name][start : start + len(piece)] = piece
            shield.check()

        with ShieldedFile(temporary) as shield, h5py.File(shield, "w", track_order=True) as file:
            write_rest(file)
            yield store

    with root_writer(path, opener, comm) as store:
        for name, matrix in matrices:
            start = 0
            for piece in matrix.pieces():
                store(name, matrix.shape, start, piece)
                start += len(piece)
