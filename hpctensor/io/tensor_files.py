"""Chooses the reader for files that hold a tensor as it stands."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from hpctensor.errors import InputError
from hpctensor.io.files import compression_of, format_of
from hpctensor.io.reading import Reading
from hpctensor.io.sharing import Task
from hpctensor.io.sources import Source
from hpctensor.parallel.communicator import Communicator


def check_tensor_files(key: str, source: Source, paths: list[Path]) -> None:
    """Refuses files that the source's keys do not suit. Local."""
    for path in paths:
        form = format_of(path)
        if form in ("csv", "parquet"):
            raise InputError(
                f"{path} is a table. In a configuration, have {key}.modes map names to its columns, "
                "as in {origin: from_zone, hour: {column: pickup, part: hour}}."
            )
        if form == "hdf5" and compression_of(path):
            raise InputError(f"{path} cannot be read while it is compressed. Unpack it.")
        if form == "hdf5" and len(paths) > 1:
            raise InputError(f"{path} is a whole tensor, but {key}.path names more files. Name one.")
        for name in ("encoding", "shape", "index_base") if form == "hdf5" else ():
            if getattr(source, name) is not None:
                raise InputError(f"{key}.{name} has no effect on {path}. Remove it.")


def tensor_reader(
    key: str, source: Source, paths: list[Path], comm: Communicator
) -> tuple[list[Task], Callable[[], Reading]]:
    """The text to be read, and what to call after that. Collective."""
    if format_of(paths[0]) == "hdf5":
        from hpctensor.io.hdf5 import read_hdf5

        return [], partial(read_hdf5, key, source, paths[0], comm)
    from hpctensor.io.tns import TnsReader

    reader = TnsReader(key, source, paths, comm)
    return reader.tasks, reader.finish
