"""Writes a tensor that is spread over a job to one file, in any of the formats."""

import io
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from hpctensor.errors import InputError
from hpctensor.io.cells import distinct_cells
from hpctensor.io.files import check_compression, compression_of, create_bytes, format_of
from hpctensor.io.outputs import root_writer
from hpctensor.io.tensors.binary import SPLATT_INTEGERS, entries_of
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Absent, Entries, SparseTensor

FORMATS = ("hdf5", "tns", "sptensor", "mtx", "npz", "splatt", "genten")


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
    if tensor.is_weighted and form != "hdf5":
        raise InputError(f"{path}: {form} has no place for the cell_weights of {tensor.name}. Write .h5 instead.")
    if form == "mtx" and len(tensor.modes) != 2:
        raise InputError(
            f"{path}: Matrix Market holds matrices, but {tensor.name} has {len(tensor.modes)} modes. "
            "Write .tns or .sptensor instead."
        )


def write_tensor(
    path: Path, tensor: SparseTensor, labels: Mapping[str, Labels], comm: Communicator, form: str | None = None
) -> None:
    """Writes each cell once and in order, in one of `FORMATS` or by the name's ending. Collective."""
    rounds = distinct_cells(tensor.chunks, [len(labels[mode]) for mode in tensor.modes], comm)
    if tensor.absent == "zero":
        rounds = (cells and cells[~cells.are_plain_zeros()] for cells in rounds)
    write_rounds(path, tensor, labels, rounds, comm, form)


def write_rounds(
    path: Path,
    tensor: SparseTensor,
    labels: Mapping[str, Labels],
    rounds: Iterable[Entries | None],
    comm: Communicator,
    form: str | None = None,
) -> None:
    """Writes entries as they come: round by round, and in each round process by process. Collective.

    Every process has as many rounds. `tensor` gives the header, and only the root needs `labels`, which it has whole.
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
            with create_bytes(temporary, compression_of(path)) as file:
                yield lambda entries: _write_lines(file, entries)
        else:
            with _spooled(path.parent, tuple(len(labels[mode]) for mode in tensor.modes), tensor.absent) as spool:
                yield spool.append
                with create_bytes(temporary, compression_of(path)) as file:
                    _COUNTED_WRITERS[form](file, spool)

    with root_writer(path, opener, comm) as append:
        for cells in rounds:
            for process in np.flatnonzero(comm.allgather(bool(cells))):
                received = comm.gather(cells if process == comm.index else None)
                append(next(filter(None, received), Entries((), ())))


@dataclass
class Spool:
    """Holds entries on disk until they are counted. After that they can be gone through any number of times."""

    file: IO[bytes]
    shape: tuple[int, ...]
    absent: Absent
    count: int = 0

    def append(self, entries: Entries) -> None:
        self.file.write(np.rec.fromarrays([*entries.coords, entries.values], self._record).tobytes())
        self.count += len(entries)

    @property
    def _record(self) -> np.dtype:
        return np.dtype("<u4," * len(self.shape) + "<f8")

    def __iter__(self) -> Iterator[Entries]:
        self.file.seek(0)
        while data := self.file.read(2**16 * self._record.itemsize):
            yield entries_of(np.frombuffer(data, self._record))

    def write_records(self, file: IO[bytes]) -> None:
        """Writes each entry as 32-bit indices and a 64-bit value."""
        self.file.seek(0)
        shutil.copyfileobj(self.file, file)

    def write_columns(self, file: IO[bytes], index_type: str) -> None:
        """Writes the indices of one mode after another."""
        for mode in range(len(self.shape)):
            for entries in self:
                file.write(entries.coords[mode].astype(index_type).tobytes())

    def write_values(self, file: IO[bytes]) -> None:
        for entries in self:
            file.write(entries.values.tobytes())


@contextmanager
def _spooled(folder: Path, shape: tuple[int, ...], absent: Absent) -> Iterator[Spool]:
    # Beside the output, since on a cluster the temporary folder is often small, or memory.
    with tempfile.TemporaryFile(dir=folder) as file:
        yield Spool(file, shape, absent)


def _write_lines(file: IO[bytes], entries: Entries) -> None:
    """Writes a line for each entry, with indices from 1."""
    import polars as pl

    values = entries.values.astype(np.float64)
    if ((values == np.round(values)) & (abs(values) < 2**53)).all():
        values = values.astype(np.int64)
    columns = [*(indices.astype(np.int64) + 1 for indices in entries.coords), values]
    text = io.BytesIO()
    pl.DataFrame(columns, orient="col").write_csv(text, include_header=False, separator=" ")
    file.write(text.getvalue())


def _write_sptensor(file: IO[bytes], spool: Spool) -> None:
    # GenTen counts from 0 unless it is told, and the others count from 1 and look only at the first word.
    shape = " ".join(map(str, spool.shape))
    file.write(f"sptensor indices-start-at-one\n{len(spool.shape)}\n{shape}\n{spool.count}\n".encode())
    for entries in spool:
        _write_lines(file, entries)


def _write_matrix_market(file: IO[bytes], spool: Spool) -> None:
    rows, columns = spool.shape
    file.write(f"%%MatrixMarket matrix coordinate real general\n{rows} {columns} {spool.count}\n".encode())
    for entries in spool:
        _write_lines(file, entries)


def _write_npz(file: IO[bytes], spool: Spool) -> None:
    """Writes a COO array, with the parts that SciPy looks for and those that pydata/sparse does."""
    fill_value = 0.0 if spool.absent == "zero" else np.nan
    facts = {"format": "coo", "shape": spool.shape, "fill_value": fill_value, "_is_array": True}

    def member(name: str, kind: str, shape: tuple[int, ...]) -> IO[bytes]:
        inner = archive.open(f"{name}.npy", "w", force_zip64=True)
        npy_format.write_array_header_1_0(inner, {"descr": kind, "fortran_order": False, "shape": shape})
        return inner

    with zipfile.ZipFile(file, "w") as archive:
        for name, fact in facts.items():
            with archive.open(f"{name}.npy", "w") as inner:
                np.save(inner, np.array(fact))
        with member("coords", "<i8", (len(spool.shape), spool.count)) as inner:
            spool.write_columns(inner, "<i8")
        with member("data", "<f8", (spool.count,)) as inner:
            spool.write_values(inner)


def _write_splatt(file: IO[bytes], spool: Spool) -> None:
    order, width = len(spool.shape), 4 if spool.count < 2**32 else 8
    file.write(struct.pack(f"<iQQ{order + 2}{SPLATT_INTEGERS[width]}", 0, width, 8, order, *spool.shape, spool.count))
    spool.write_columns(file, f"<u{width}")
    spool.write_values(file)


def _write_genten(file: IO[bytes], spool: Spool) -> None:
    order = len(spool.shape)
    file.write(struct.pack(f"<4sII{2 * order + 1}Q", b"sptn", order, 64, *spool.shape, *[32] * order, spool.count))
    spool.write_records(file)


# These formats state the number of entries before listing them.
_COUNTED_WRITERS = {
    "sptensor": _write_sptensor,
    "mtx": _write_matrix_market,
    "npz": _write_npz,
    "splatt": _write_splatt,
    "genten": _write_genten,
}
