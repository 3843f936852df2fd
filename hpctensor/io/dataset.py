"""Reads the tensors of a run, and couples them by their labels."""

import os
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.arrays import read_array
from hpctensor.io.files import find_files
from hpctensor.io.labels import JoinedMode, join
from hpctensor.io.reading import Reading
from hpctensor.io.relabelling import relabelled
from hpctensor.io.sharing import Task, read_shared
from hpctensor.io.sources import Source
from hpctensor.io.tensor_files import check_tensor_files, tensor_reader
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import CHUNK_ENTRIES, Dataset, Entries, SparseTensor, index_type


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
        for mode, keys in sources[name].labelled_modes.items():
            reading.axes[mode] = relabelled(reading.axes[mode], keys, f"tensors.{name}.modes.{mode}", comm)
    modes = {
        mode: join(mode, {name: each.axes[mode] for name, each in readings.items() if mode in each.axes})
        for mode in dict.fromkeys(mode for reading in readings.values() for mode in reading.axes)
    }
    return Dataset(
        tensors=[_coupled(name, reading, modes) for name, reading in readings.items()],
        labels={mode: shown(mode, joined.labels, sources, comm) for mode, joined in modes.items()},
        overlaps={mode: joined.overlaps for mode, joined in modes.items() if joined.overlaps},
    )


def _files(name: str, source: Source) -> list[Path]:
    """The source's files, once it is clear that its keys suit them."""
    key, paths = f"tensors.{name}", find_files(source.path or [])
    if not source.table_modes:
        check_tensor_files(key, source, paths)
        if hasattr(source.data, "columns") or hasattr(source.data, "column_names"):
            raise InputError(
                f"{key}.data is a table. Have `modes` map names to its columns, as in "
                'modes={"zone": "from_zone", "hour": {"column": "pickup", "part": "hour"}}.'
            )
    return paths


def _read(sources: Mapping[str, Source], files: dict[str, list[Path]], comm: Communicator) -> dict[str, Reading]:
    """The text of all tensors is read in one go, so that their compressed files are unpacked side by side."""
    tasks: list[Task] = []
    finish: dict[str, Callable[[], Reading]] = {}
    tables: dict[Hashable, dict[str, Source]] = {}
    for name, source in sources.items():
        key, paths = f"tensors.{name}", files[name]
        if source.table_modes:
            can_share = paths and not source.wide_mode
            tables.setdefault((*paths, source.encoding) if can_share else name, {})[name] = source
        elif paths:
            own_tasks, finish[name] = tensor_reader(key, source, paths, comm)
            tasks += own_tasks
        else:
            finish[name] = partial(read_array, key, source, comm)
    for users in tables.values():
        from hpctensor.io.tables.events import columns_of, tabulate
        from hpctensor.io.tables.reader import TableReader

        first, source = next(iter(users.items()))
        reader = TableReader(f"tensors.{first}", files[first], source.encoding, columns_of(users), comm, source.data)
        tasks += reader.tasks
        finish |= {name: partial(tabulate, f"tensors.{name}", users[name], reader, comm) for name in users}
    read_shared(tasks, comm)
    return {name: finish[name]() for name in sources}


def shown(mode: str, labels: np.ndarray, sources: Mapping[str, Source], comm: Communicator) -> np.ndarray:
    """The labels under the `names` that any of the tensors gives the mode. Collective."""
    uses = {f"tensors.{name}.modes.{mode}.names": source.table_modes.get(mode) for name, source in sources.items()}
    if lookups := {key: use.names for key, use in uses.items() if use and use.names}:
        from hpctensor.io.tables.names import named

        return named(labels, lookups, comm)
    return labels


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
        chunks += [_narrow(chunk[at : at + CHUNK_ENTRIES]) for at in range(0, len(chunk), CHUNK_ENTRIES)]
    spans = tuple(modes[mode].spans[name] for mode in reading.axes)
    return SparseTensor(name, tuple(reading.axes), chunks, reading.absent, spans, reading.left_out)


def _narrow(chunk: Entries) -> Entries:
    """`narrowed`, without a copy of any array that would keep its type."""
    coords = (np.ascontiguousarray(index, index_type(int(index.max()) + 1)) for index in chunk.coords)
    if chunk.values.dtype == np.float32:
        return Entries(tuple(coords), chunk.values)
    narrowed = Entries((), chunk.values).narrowed().values
    return Entries(tuple(coords), chunk.values if narrowed.dtype == chunk.values.dtype else narrowed)
