"""The checkpoint file. Its layout is in docs/checkpoints.md, and every later version must read this one."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpctensor.cp.ktensor import Rows
from hpctensor.errors import InputError
from hpctensor.io.files import check_format_version
from hpctensor.io.hdf5 import open_hdf5, write_matrices
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import NUMBERS_IN_A_PIECE

FORMAT_VERSION = 2


def write_checkpoint(
    path: Path, record: dict[str, Any], matrices: Iterable[tuple[str, Rows]], comm: Communicator
) -> None:
    def write_record(file: h5py.File) -> None:
        file.attrs.update(kind="checkpoint", format_version=FORMAT_VERSION)
        file.create_dataset("record", data=np.frombuffer(json.dumps(record).encode(), np.uint8), fletcher32=True)

    write_matrices(path, write_record, ((f"rows/{name}", rows) for name, rows in matrices), comm)


def read_record(path: Path) -> dict[str, Any]:
    """Returns the record as it was stored, with the file's version added under `format_version`."""
    with _intact(path), open_hdf5(path) as file:
        if file.attrs.get("kind") != "checkpoint":
            raise InputError(f"{path} is not a checkpoint. Move it, or set checkpoint.path to another name.")
        version = int(file.attrs["format_version"])
        check_format_version(path, version, FORMAT_VERSION)
        return json.loads(file["record"][:].tobytes()) | {"format_version": version}


def read_rows(path: Path, wanted: Mapping[str, np.ndarray], comm: Communicator) -> list[np.ndarray]:
    """The rows with the given ascending ids, of each matrix. Collective."""
    with ExitStack() as stack:
        with comm.agreement(), _intact(path):
            file = stack.enter_context(open_hdf5(path))
            stored = [file["rows"][name] for name in wanted]
        return [_fetch(path, matrix, ids, comm) for matrix, ids in zip(stored, wanted.values(), strict=True)]


@contextmanager
def read_matrices(path: Path) -> Iterator[Callable[[str, slice], np.ndarray]]:
    """Yields a function that reads some rows of a matrix. An empty one is not stored. Local."""
    with _intact(path), open_hdf5(path) as file:
        yield lambda name, rows: file["rows"][name][rows] if f"rows/{name}" in file else np.zeros(0)


def _fetch(path: Path, stored: h5py.Dataset, ids: np.ndarray, comm: Communicator) -> np.ndarray:
    """In each round every process reads one piece, and hands its rows to those who ask."""
    step, received = max(NUMBERS_IN_A_PIECE // stored.shape[1], 1), []
    for first in range(0, len(stored), step * comm.size):
        edges = first + step * np.arange(comm.size + 1)
        requests = comm.alltoall(np.split(ids, np.searchsorted(ids, edges))[1:-1])
        with comm.agreement(), _intact(path):
            piece = stored[edges[comm.index] : edges[comm.index + 1]]
        received += comm.alltoall([piece[request - edges[comm.index]] for request in requests])
    return np.concatenate(received)


@contextmanager
def _intact(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, RuntimeError, json.JSONDecodeError) as error:
        raise InputError(
            f"{path} is damaged or cannot be read ({error}). Put back a whole copy, or pass --restart to discard it."
        ) from error
