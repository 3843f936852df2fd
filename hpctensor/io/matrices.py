"""Writes an HDF5 file of matrices whose rows are spread over a job."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import h5py

from hpctensor.io.atomic import ShieldedFile, whole_file, writing
from hpctensor.ktensor import Rows
from hpctensor.parallel.communicator import Communicator


def write_matrices(
    path: Path, write_rest: Callable[[h5py.File], None], matrices: Iterable[tuple[str, Rows]], comm: Communicator
) -> None:
    """The first process writes, with checksums, taking the rows from their owners in bounded pieces. Collective."""
    with ExitStack() as stack:
        with comm.agreement(), writing(path):
            if comm.is_root:
                shield = stack.enter_context(ShieldedFile(stack.enter_context(whole_file(path))))
                file = stack.enter_context(h5py.File(shield, "w", track_order=True))
                write_rest(file)
        for name, matrix in matrices:
            start, chunk = 0, (min(matrix.shape[0], max(2**15 // matrix.shape[1], 1)), matrix.shape[1])
            for piece in matrix.pieces():
                with comm.agreement(), writing(path):
                    if comm.is_root:
                        stored = file.require_dataset(name, matrix.shape, piece.dtype, chunks=chunk, fletcher32=True)
                        stored[start : start + len(piece)] = piece
                        start += len(piece)
                        shield.check()
        with comm.agreement():
            stack.close()
