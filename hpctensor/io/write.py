"""Writes a tensor that is spread over a job to one file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.cells import distinct_cells
from hpctensor.io.files import check_compression, compression_of, create_bytes, format_of
from hpctensor.io.outputs import root_writer
from hpctensor.io.tensors.spool import spooled
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries, SparseTensor

# These state the number of entries before listing them. Each has a module with a function `write`.
_COUNTED = {"sptensor": "toolbox", "mtx": "market", "npz": "npz", "splatt": "splatt", "genten": "genten"}
FORMATS = ("hdf5", "tns", *_COUNTED)


def check_tensor_name(path: Path) -> None:
    """Refuses a name that asks for neither HDF5 nor FROSTT text, the formats that are written in one pass."""
    if format_of(path) not in ("hdf5", "tns"):
        raise InputError(f"{path}: end the name in .h5, .tns, .tns.gz, .tns.xz, .tns.bz2 or .tns.zst.")
    output_format(path)


def output_format(path: Path, chosen: str | None = None) -> str:
    """The format that the user chose, or else the one that the name asks for."""
    form, compression = chosen or format_of(path), compression_of(path)
    if chosen and chosen not in FORMATS:
        raise InputError(f"--format {chosen} is not a format for a tensor. Choose from {', '.join(FORMATS)}.")
    if form is None or form not in FORMATS:
        raise InputError(
            f"{path}: end the name in .h5, .tns, .sptensor, .mtx or .npz, or pass --format ({', '.join(FORMATS)})."
        )
    if compression and form in ("hdf5", "npz"):
        raise InputError(f"{path}: {form} files are not written compressed. Leave out .{compression}.")
    check_compression(path)
    return form


def check_fits_format(path: Path, tensor: SparseTensor, form: str) -> None:
    if form == "mtx" and len(tensor.modes) != 2:
        raise InputError(
            f"{path}: Matrix Market holds matrices, but {tensor.name} has {len(tensor.modes)} modes. "
            "Write .tns or .sptensor instead."
        )


def write_tensor(
    path: Path, tensor: SparseTensor, labels: Mapping[str, np.ndarray], comm: Communicator, form: str | None = None
) -> None:
    """Writes each cell once and in order, in one of `FORMATS` or by the name's ending. Collective."""
    rounds = distinct_cells(tensor.chunks, [len(labels[mode]) for mode in tensor.modes], comm)
    if tensor.absent == "zero":
        rounds = (cells and cells[cells.values != 0] for cells in rounds)
    write_rounds(path, tensor, labels, rounds, comm, form)


def write_rounds(
    path: Path,
    tensor: SparseTensor,
    labels: Mapping[str, np.ndarray],
    rounds: Iterable[Entries | None],
    comm: Communicator,
    form: str | None = None,
) -> None:
    """Writes entries as they come: round by round, and in each round process by process. Collective.

    Every process has as many rounds. `tensor` gives the header, and only the root needs `labels`.
    """
    form = output_format(path, form)
    check_fits_format(path, tensor, form)

    @contextmanager
    def opener(temporary: Path) -> Iterator[Callable[[Entries], None]]:
        if form == "hdf5":
            from hpctensor.io.tensors.hdf5 import hdf5_writer

            with hdf5_writer(temporary, tensor, labels) as append:
                yield append
        elif form == "tns":
            from hpctensor.io.tensors.numbers import write_lines

            with create_bytes(temporary, compression_of(path)) as file:
                yield lambda entries: write_lines(file, entries)
        else:
            with spooled(path.parent, tuple(len(labels[mode]) for mode in tensor.modes), tensor.absent) as spool:
                yield spool.append
                with create_bytes(temporary, compression_of(path)) as file:
                    import_module(f"hpctensor.io.tensors.{_COUNTED[form]}").write(file, spool)

    with root_writer(path, opener, comm) as append:
        for cells in rounds:
            for process in np.flatnonzero(comm.allgather(bool(cells))):
                received = comm.gather(cells if process == comm.index else None)
                append(next(filter(None, received), Entries((), ())))
