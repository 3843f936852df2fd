"""Reads the tensors of a run, and couples them by their labels."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.arrays import read_array
from hpctensor.io.files import compression_of, find_files, format_of
from hpctensor.io.labels import JoinedMode, join
from hpctensor.io.reading import Reading
from hpctensor.io.sharing import Task, read_shared
from hpctensor.io.sources import Source
from hpctensor.io.tensor_files import check_tensor_files, tensor_reader
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import CHUNK_ENTRIES, Dataset, Entries, SparseTensor


def read_dataset(sources: Mapping[str, Source], comm: Communicator, threads: int = 1) -> Dataset:
    """Each process reads its part of every tensor, on at most `threads` threads. Collective."""
    # Polars looks at this once, when it is imported, so the readers are imported no earlier.
    os.environ.setdefault("POLARS_MAX_THREADS", str(threads))
    with comm.agreement():
        found = {name: _files(name, source) for name, source in sources.items()} if comm.is_root else {}
    files = comm.broadcast(found)
    readings = _read(sources, files, comm)
    for name, reading in readings.items():
        _check_values(reading, f"{files[name][0]} (tensor {name})" if files[name] else f"Tensor {name}", comm)
    modes = {
        mode: join(mode, {name: each.axes[mode] for name, each in readings.items() if mode in each.axes})
        for mode in dict.fromkeys(mode for reading in readings.values() for mode in reading.axes)
    }
    return Dataset(
        tensors=[_coupled(name, reading, modes) for name, reading in readings.items()],
        labels={mode: joined.labels for mode, joined in modes.items()},
        overlaps={mode: joined.overlaps for mode, joined in modes.items() if joined.overlaps},
    )


def _files(name: str, source: Source) -> list[Path]:
    """The source's files, once it is clear that its keys suit them."""
    paths = find_files(source.path or [])
    if not isinstance(source.modes, dict):
        check_tensor_files(f"tensors.{name}", source, paths)
        return paths
    for path in paths:
        if format_of(path) in ("tns", "hdf5"):
            raise InputError(f"{path} is a tensor file, with no columns. Make tensors.{name}.modes a list.")
        if format_of(path) == "parquet" and compression_of(path):
            raise InputError(f"{path} cannot be read while it is compressed. Unpack it.")
    if source.encoding and all(format_of(path) == "parquet" for path in paths):
        raise InputError(f"tensors.{name}.encoding has no effect on {paths[0]}. Remove it.")
    return paths


def _read(sources: Mapping[str, Source], files: dict[str, list[Path]], comm: Communicator) -> dict[str, Reading]:
    """The text of all tensors is read in one go, so that their compressed files are unpacked side by side."""
    tasks: list[Task] = []
    finish: dict[str, Callable[[], Reading]] = {}
    tables: dict[tuple[tuple[Path, ...], str | None], dict[str, Source]] = {}
    for name, source in sources.items():
        key, paths = f"tensors.{name}", files[name]
        if not paths:
            finish[name] = partial(read_array, key, source, comm)
        elif isinstance(source.modes, dict):
            tables.setdefault((tuple(paths), source.encoding), {})[name] = source
        else:
            own_tasks, finish[name] = tensor_reader(key, source, paths, comm)
            tasks += own_tasks
    for (table_paths, encoding), users in tables.items():
        from hpctensor.io.tables.events import columns_of, tabulate
        from hpctensor.io.tables.table import Table

        table = Table(table_paths, encoding or "utf-8", columns_of(users), f"tensors.{next(iter(users))}", comm)
        tasks += table.tasks
        finish |= {name: partial(tabulate, f"tensors.{name}", users[name], table, comm) for name in users}
    read_shared(tasks, comm)
    return {name: finish[name]() for name in sources}


def _check_values(reading: Reading, subject: str, comm: Communicator) -> None:
    if not comm.max([int(any((np.abs(chunk.values) > 0).any() for chunk in reading.chunks))])[0]:
        raise InputError(f"{subject} is empty: it has no value other than zero. Check the input.")


def _coupled(name: str, reading: Reading, modes: dict[str, JoinedMode]) -> SparseTensor:
    """The tensor with its indices moved to the joined labels. Its chunks are used up, to save memory."""
    moves = [modes[mode].rows.get(name) for mode in reading.axes]
    chunks = []
    reading.chunks.reverse()
    while reading.chunks:
        chunk = reading.chunks.pop()
        if reading.absent == "zero" and not chunk.values.all():
            chunk = chunk[chunk.values != 0]
        coords = (index if move is None else move[index] for index, move in zip(chunk.coords, moves, strict=True))
        chunk = Entries(tuple(coords), chunk.values)
        chunks += [chunk[at : at + CHUNK_ENTRIES].narrowed() for at in range(0, len(chunk), CHUNK_ENTRIES)]
    spans = tuple(modes[mode].spans[name] for mode in reading.axes)
    return SparseTensor(name, tuple(reading.axes), chunks, reading.absent, spans, reading.left_out)
