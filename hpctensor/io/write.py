"""Writes a tensor that is spread over a job to one file."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.atomic import whole_file
from hpctensor.io.cells import distinct_cells
from hpctensor.io.files import compression_of, format_of, stem_of
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries, SparseTensor


def check_tensor_name(path: Path) -> None:
    """Refuses a name that gives no format to write."""
    form, compression = format_of(path), compression_of(path)
    if (form, compression) != ("hdf5", None) and (form != "tns" or compression == "zip"):
        raise InputError(f"{path}: end the name in .h5, .tns, .tns.gz, .tns.xz, .tns.bz2 or .tns.zst.")


def tensor_paths(output: Path, names: Collection[str]) -> dict[str, Path]:
    """One tensor goes to `output`. Several get their names before its ending."""
    stem = stem_of(output)
    ending = output.name.removeprefix(stem)
    return {name: output.with_name(f"{stem}.{name}{ending}") if len(names) > 1 else output for name in names}


def write_tensor(path: Path, tensor: SparseTensor, labels: Mapping[str, np.ndarray], comm: Communicator) -> None:
    """Writes each cell once and in order, as HDF5 or FROSTT text by the name's ending. Collective."""
    check_tensor_name(path)
    rounds = distinct_cells(tensor.chunks, [len(labels[mode]) for mode in tensor.modes], comm)
    if tensor.absent == "zero":
        rounds = (cells and cells[cells.values != 0] for cells in rounds)
    write_rounds(path, tensor, labels, rounds, np.dtype(np.float64), comm)


def write_rounds(
    path: Path,
    tensor: SparseTensor,
    labels: Mapping[str, np.ndarray],
    rounds: Iterable[Entries | None],
    value_type: np.dtype,
    comm: Communicator,
) -> None:
    """Writes entries as they come: round by round, and in each round process by process. Collective.

    Every process has as many rounds. `tensor` gives the header, and only the root needs `labels`.
    """
    with ExitStack() as stack:
        with _step(stack, comm):
            if comm.is_root:
                temporary = stack.enter_context(whole_file(path))
                append = stack.enter_context(_writer(path, temporary, tensor, labels, value_type))
        for cells in rounds:
            for process in range(comm.size):
                received = comm.gather(cells if process == comm.index else None)
                with _step(stack, comm):
                    for piece in filter(None, received):
                        append(piece)
        with comm.agreement():
            stack.close()


@contextmanager
def _step(stack: ExitStack, comm: Communicator) -> Iterator[None]:
    """On a failure the root removes its file before the others hear of it, since they may end the job."""
    with comm.agreement():
        try:
            yield
        except (OSError, InputError):
            with stack:
                raise


def _writer(
    path: Path, temporary: Path, tensor: SparseTensor, labels: Mapping[str, np.ndarray], value_type: np.dtype
) -> AbstractContextManager[Callable[[Entries], None]]:
    if format_of(path) == "hdf5":
        from hpctensor.io.hdf5 import hdf5_writer

        return hdf5_writer(temporary, tensor, labels, value_type)
    from hpctensor.io.tns_text import tns_writer

    return tns_writer(temporary, compression_of(path))
