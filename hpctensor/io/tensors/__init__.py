"""Files that hold a tensor as it stands. Their content chooses the reader.

Rows are labelled with their numbers, from the first row on. NaN marks a missing cell, an infinite value is refused, and
the values of a cell that is listed twice are added. A file that is shorter or longer than its header says is refused.

Any format but HDF5, NetCDF and `.mat` may be compressed with gzip, xz, bzip2, zstd or zip; a zip holds one file. Each
process reads its own range of a file. Compressed text has one reader, which deals out blocks to all, and of a
compressed binary file each process unpacks all that comes before its own range.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from hpctensor.config.sources import Source
from hpctensor.errors import InputError, reading
from hpctensor.io.files import TABLE_FORMATS, format_of, open_bytes, packing_of, refuse_binary
from hpctensor.io.reading import Reading
from hpctensor.io.tensors.arrays import IndexedTensor, read_indexed
from hpctensor.io.tensors.binary import read_genten, read_splatt
from hpctensor.io.tensors.matlab import read_mat
from hpctensor.io.tensors.netcdf import read_netcdf
from hpctensor.io.tensors.numpy_files import read_npy, read_npz
from hpctensor.io.tensors.text_headers import has_header
from hpctensor.io.text import Task
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Measure

# Where a format's signature stands, and what it is. Whatever has none is text.
_SIGNATURES = {
    "hdf5": (0, (b"\x89HDF",)),
    "netcdf": (0, (b"CDF\1", b"CDF\2", b"CDF\5")),
    "npy": (0, (b"\x93NUMPY",)),
    "npz": (0, (b"PK\x03\x04",)),
    "genten": (0, (b"sptn", b"dntn")),
    "splatt": (0, (b"\0\0\0\0\x04\0\0\0\0\0\0\0", b"\0\0\0\0\x08\0\0\0\0\0\0\0")),
    "parquet": (0, (b"PAR1",)),
    "matlab": (0, (b"MATLAB 5.0 MAT", b"MATLAB 7.3 MAT")),
    "tar": (257, (b"ustar\0", b"ustar  \0")),
}
_BINARY_READERS = {"npy": read_npy, "npz": read_npz, "genten": read_genten, "splatt": read_splatt}
_WHOLE_READERS = {"matlab": read_mat, "netcdf": read_netcdf}
"""Those that the first process runs alone."""
_KEYS_USED = {
    "text": ("encoding", "shape", "index_base"),
    "hdf5": (),
    "npz": ("index_base", "array"),
    "matlab": ("index_base", "array"),
    "netcdf": ("index_base", "array"),
}


def check_tensor_files(key: str, source: Source, paths: list[Path]) -> None:
    """Refuses files that the source's keys do not suit. Local."""
    for path in paths:
        form = "xlsx" if format_of(path) == "xlsx" else _form(path)
        if form == "tar":
            raise InputError(f"{path} is a tar archive. Unpack it, and name the tensor's file.")
        if form == "text":
            refuse_binary(path, source.encoding)
        if form in ("parquet", "xlsx") or (form == "text" and _is_table(path)):
            raise InputError(
                f"{path} is a table. In a configuration, have {key}.modes map names to its columns, "
                "as in {origin: from_zone, hour: {column: pickup, part: hour}}."
            )
        if form in ("hdf5", *_WHOLE_READERS) and packing_of(path):
            raise InputError(f"{path} cannot be read while it is compressed. Unpack it.")
        if form != "text" and len(paths) > 1:
            raise InputError(f"{path} is a whole tensor, but {key}.path names more files. Name one.")
        for name in ("encoding", "shape", "index_base", "array"):
            if getattr(source, name) is not None and name not in _KEYS_USED.get(form, ("index_base",)):
                raise InputError(f"{key}.{name} has no effect on {path}. Remove it.")


def tensor_reader(
    key: str, source: Source, paths: list[Path], is_coupled: bool, comm: Communicator
) -> tuple[list[Task], Callable[[], Reading]]:
    """Gives the text to be read, and what to call after that. Every process makes the call."""
    with comm.agreement():
        form = _form(paths[0]) if comm.is_root else ""
    form = comm.broadcast(form)
    if form == "text":
        from hpctensor.io.tensors.text import text_reader

        return text_reader(key, source, paths, comm)
    if form == "hdf5":
        from hpctensor.io.tensors.hdf5 import read_hdf5

        return [], partial(read_hdf5, key, source, paths[0], comm)
    return [], partial(_read_binary, form, key, source, paths[0], is_coupled, comm)


def stored_measure(source: Source) -> Measure | None:
    """Returns what a converted table's file says that its values measure, or None for any other source. Local."""
    if source.table_modes or not source.path or not source.path[0].is_file() or _form(source.path[0]) != "hdf5":
        return None
    from hpctensor.io.tensors.hdf5 import read_measure

    return read_measure(source.path[0])


def _form(path: Path) -> str:
    with reading(path), open_bytes(path) as file:
        start = file.read(512)
    form = next((form for form, (at, marks) in _SIGNATURES.items() if start.startswith(marks, at)), "text")
    if form == "hdf5" and not packing_of(path):
        from hpctensor.io.hdf5 import open_hdf5

        # NetCDF-4 is kept in HDF5. Its early releases do not mark their files.
        with reading(path), open_hdf5(path) as file:
            is_ours = "format_version" in file.attrs and file.attrs.get("kind") in ("tensor", "model", "checkpoint")
            return "netcdf" if not is_ours and ("_NCProperties" in file.attrs or format_of(path) == "nc") else form
    return form


def _is_table(path: Path) -> bool:
    """Lines of numbers could be either a tensor or a table, so short of a tensor's header the name decides."""
    return format_of(path) in TABLE_FORMATS and not has_header(path)


def _read_binary(form: str, key: str, source: Source, path: Path, is_coupled: bool, comm: Communicator) -> Reading:
    with comm.agreement(), reading(path):
        if form in _BINARY_READERS:
            tensor = _BINARY_READERS[form](path, key, source, comm)
        else:
            tensor = _WHOLE_READERS[form](path, key, source) if comm.is_root else IndexedTensor((), ())
    if form in _WHOLE_READERS:
        tensor = replace(comm.broadcast(replace(tensor, chunks=())), chunks=tensor.chunks)
    # Rows that only a coupled tensor has are not zeros of a labelled array.
    if is_coupled and any(entry.keys() - {"name"} for entry in tensor.modes):
        tensor = replace(tensor, absent="missing")
    return read_indexed(tensor, path, key, source, comm)
