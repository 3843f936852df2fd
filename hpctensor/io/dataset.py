"""Reads the tensors of a run, and couples them by their labels."""

import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.config.sources import FILE_KEYS, Source
from hpctensor.cp.structure import finest_first
from hpctensor.errors import InputError
from hpctensor.io.cells import row_statistics, weighted_cells
from hpctensor.io.diagonal import leave_out_diagonal
from hpctensor.io.files import find_files
from hpctensor.io.labels.coupling import JoinedMode, join_all, user_of
from hpctensor.io.reading import FILE_MODE, NUMBER_BYTES, TEXT_BYTES, Reading, check_length
from hpctensor.io.same_files import check_same_files
from hpctensor.io.tables.spelling import ColumnSpelling, Spelling
from hpctensor.io.tensors import check_tensor_files, tensor_reader
from hpctensor.io.tensors.arrays import read_array
from hpctensor.io.text import Task, read_shared
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.labels import SpreadLabels
from hpctensor.parallel.spread_array import SpreadArray
from hpctensor.tensor import (
    CHUNK_ENTRIES,
    Dataset,
    Entries,
    SparseTensor,
    Standardization,
    StoredEntries,
    index_type,
    mode_of,
    module_of,
)


@dataclass
class ReadDataset(Dataset):
    spelling: Spelling = field(default_factory=Spelling)
    """The spelling that the reading was given, with all that these files have settled besides."""
    left_out_by_file: dict[str, np.ndarray] = field(default_factory=dict)
    """After a reading by file, the rows that each cause took from each file."""


def read_dataset(
    sources: Mapping[str, Source],
    comm: Communicator,
    threads: int = 1,
    *,
    spelling: Spelling | None = None,
    standardizations: Mapping[str, Standardization] | None = None,
    named_as: Mapping[str, Source] | None = None,
    keep_on_device: bool = False,
    by_file: bool = False,
    keep_spread: bool = False,
    file_labels: Mapping[Path, str] | None = None,
    may_be_zero: bool = False,
) -> ReadDataset:
    """Each process reads its part of every tensor, on at most `threads` threads. Collective.

    Tables are read under the `spelling` that earlier files have settled. A tensor that is in `standardizations` gets
    those means and deviations, by label, whatever its keys say; a row that they lack gets missing values. A table's
    mode that has no `names` of its own takes those of `named_as`. With `by_file`, one table of events gets
    `FILE_MODE`, with a row for each file in their natural order, and keeps the cells that add up to zero. With
    `keep_spread`, the labels of a long mode may be `SpreadLabels`, whose methods are collective.
    `file_labels` replace those that `file_column` would make of the files' names. A tensor of zeros is refused,
    unless it `may_be_zero`.
    """
    # Polars looks at this once, when it is imported, so the readers are imported no earlier.
    os.environ.setdefault("POLARS_MAX_THREADS", str(threads))
    with comm.agreement():
        found = {name: _files(name, source) for name, source in sources.items()} if comm.is_root else {}
    files = comm.broadcast(found)
    if any(files.values()):
        check_same_files([path for paths in files.values() for path in paths], comm)
    readings, spelling = _read(sources, files, spelling or Spelling(), keep_on_device, by_file, file_labels, comm)
    for name, reading in readings.items():
        subject = f"{files[name][0]} (tensor {name})" if files[name] else f"Tensor {name}"
        if reading.is_weighted:
            reading.chunks = weighted_cells(reading, subject, comm)
        if not may_be_zero:
            _check_values(reading.chunks, subject, comm)
        for axis in reading.axes:
            if (keys := sources[name].labelled_modes.get(mode_of(axis))) and (keys.labels or keys.every):
                from hpctensor.io.labels.assigned import relabelled

                reading.axes[axis] = relabelled(reading.axes[axis], keys, f"tensors.{name}.modes.{keys.name}", comm)
    # In a few cells that are put to a model, no sender need be a receiver too.
    must_meet = len(sources) > 1 or not named_as
    modes = join_all(readings, [name for name, source in sources.items() if source.table_modes], must_meet)
    groups = _nest(modes, sources, comm)
    labels = {}
    for mode, joined in modes.items():
        uses = [use for use in _uses(mode, sources).values() if hasattr(use, "names")]
        borrows = uses and not any(use.names for use in uses)
        own = joined.labels if keep_spread else _gathered(mode, joined.labels, comm)
        labels[mode] = shown(mode, own, named_as if named_as and borrows else sources, comm)
    dataset = ReadDataset(
        tensors=[_coupled(name, reading, modes, comm) for name, reading in readings.items()],
        labels=labels,
        overlaps={mode: joined.overlaps for mode, joined in modes.items() if joined.overlaps},
        spelling=spelling,
        left_out_by_file=next(iter(readings.values())).left_out_by_file,
        groups=groups,
    )
    for tensor in dataset.tensors:
        if sources[tensor.name].diagonal == "missing":
            leave_out_diagonal(tensor, comm)
        _standardize(dataset, tensor, sources[tensor.name], (standardizations or {}).get(tensor.name), comm)
    return dataset


def count_rows(name: str, source: Source, path: Path, comm: Communicator) -> int:
    """The rows of one file of a table, whatever their cells hold. Collective."""
    from hpctensor.io.tables.events import columns_of
    from hpctensor.io.tables.reader import TableReader

    reader = TableReader(f"tensors.{name}", [path], source, columns_of({name: source}), comm)
    read_shared(reader.tasks, comm)
    return int(comm.sum([reader.table.height])[0])


def _gathered(mode: str, labels: Labels, comm: Communicator) -> Labels:
    """Returns a mode's labels whole on every process, if there is room for that. Collective."""
    if isinstance(labels, SpreadLabels):
        label_bytes = TEXT_BYTES if labels.dtype == object else NUMBER_BYTES
        with comm.agreement():
            check_length(len(labels), label_bytes, f"Mode {mode}", "Use fewer processes on a node.", comm)
    return labels.gathered()


def _files(name: str, source: Source) -> list[Path]:
    """The source's files, once it is clear that its keys suit them."""
    key, paths = f"tensors.{name}", find_files(source.path or [])
    if not source.table_modes:
        check_tensor_files(key, source, paths)
        if hasattr(source.data, "columns") or hasattr(source.data, "column_names"):
            raise InputError(
                f"{key}.data is a table. Have `modes` list its columns, or map names to them, as in "
                'modes={"zone": "from_zone", "hour": {"column": "pickup", "part": "hour"}}.'
            )
    return paths


def _read(
    sources: Mapping[str, Source],
    files: dict[str, list[Path]],
    spelling: Spelling,
    keep_on_device: bool,
    by_file: bool,
    file_labels: Mapping[Path, str] | None,
    comm: Communicator,
) -> tuple[dict[str, Reading], Spelling]:
    """The text of all tensors is read in one go, so that their compressed files are unpacked side by side."""
    tasks: list[Task] = []
    finish: dict[str, Callable[[], Reading]] = {}
    tables: dict[Hashable, dict[str, Source]] = {}
    for name, source in sources.items():
        key, paths = f"tensors.{name}", files[name]
        if source.table_modes:
            can_share = paths and not source.wide_mode
            how = [getattr(source, key) for key in (*FILE_KEYS, "derive", "missing_values", "named_cells")]
            tables.setdefault((*paths, repr(how)) if can_share else name, {})[name] = source
        elif paths:
            own_tasks, finish[name] = tensor_reader(key, source, paths, len(sources) > 1, comm)
            tasks += own_tasks
        else:
            finish[name] = partial(read_array, key, source, comm, keep_on_device)
    spellings: dict[str, dict[str, ColumnSpelling]] = {}
    for users in tables.values():
        from hpctensor.io.tables.events import columns_of, tabulate
        from hpctensor.io.tables.reader import TableReader

        first, source = next(iter(users.items()))
        known = {column: facts for name in users for column, facts in spelling.tensors.get(name, {}).items()}
        reader = TableReader(f"tensors.{first}", files[first], source, columns_of(users), comm, known, file_labels)
        spellings |= dict.fromkeys(users, known)
        tasks += reader.tasks
        finish |= {name: partial(tabulate, f"tensors.{name}", users[name], reader, comm, by_file) for name in users}
    read_shared(tasks, comm)
    readings = {name: finish[name]() for name in sources}
    settled = {name: columns for name, columns in spellings.items() if columns}
    return readings, Spelling(tensors=spelling.tensors | settled)


def _uses(mode: str, sources: Mapping[str, Source]) -> dict[str, Any]:
    """The keys that the tensors give a mode, by their place in the configuration."""
    return {
        f"tensors.{name}.modes.{source.written_names.get(axis, axis)}": keys
        for name, source in sources.items()
        for axis, keys in source.mode_keys.items()
        if mode_of(axis) == mode
    }


def _nest(modes: dict[str, JoinedMode], sources: Mapping[str, Source], comm: Communicator) -> dict[str, np.ndarray]:
    """The groups of each mode that is made of another one here. It loses the rows in which no finer one lies."""
    coarse: dict[str, tuple[str, Any]] = {}
    for mode in modes:
        uses = {key: keys for key, keys in _uses(mode, sources).items() if keys.of}
        if len({(keys.of, repr(keys.through)) for keys in uses.values()}) > 1:
            raise InputError(f"{' and '.join(uses)} differ in `of` or `through`. Give those keys once.")
        if nested := [(key, keys) for key, keys in uses.items() if keys.of in modes]:
            coarse[mode] = nested[0]
    groups = {}
    for mode in finest_first({mode: keys.of for mode, (_, keys) in coarse.items()}):
        from hpctensor.io.labels.nesting import nest

        key, keys = coarse[mode]
        fine_keys = next((each for each in _uses(keys.of, sources).values() if each.is_binned), None)
        modes[mode], groups[mode] = nest(key, keys, modes[mode], modes[keys.of].labels, fine_keys, comm)
    return groups


def shown(mode: str, labels: Labels, sources: Mapping[str, Source], comm: Communicator) -> Labels:
    """The labels under the `names` that any of the tensors gives the mode. Collective."""
    if lookups := {
        f"{key}.names": use.names for key, use in _uses(mode, sources).items() if getattr(use, "names", None)
    }:
        from hpctensor.io.labels.assigned import named

        return Labels(named(labels.gather(), lookups, comm))
    return labels


def _standardize(
    dataset: Dataset, tensor: SparseTensor, source: Source, given: Standardization | None, comm: Communicator
) -> None:
    """Gives the cells in each row of the wide mode a mean of 0 and a variance of 1, or applies what is `given`."""
    mode = given.mode if given else source.wide_mode
    if mode is None or not (given or source.table_modes[mode].standardize):
        return
    if mode not in tensor.modes:
        raise InputError(f"Tensor {tensor.name} has no mode {mode}, along which the model's was standardized. Add it.")
    n, labels = tensor.modes.index(mode), dataset.labels[mode].gather()
    if given:
        rows = Labels(given.labels).find(labels)
        means, deviations = np.where(rows < 0, np.nan, given.means[rows]), given.deviations[rows]
    else:
        means, deviations = row_statistics(tensor.chunks, n, len(labels), comm)
    for c, chunk in enumerate(tensor.chunks):
        rows = chunk.coords[n]
        tensor.chunks[c] = _narrow(chunk.with_values((chunk.values - means[rows]) / deviations[rows]))
    if not given:
        _check_values(tensor.chunks, f"Tensor {tensor.name}, once standardized,", comm)
    tensor.measure = None
    dataset.standardizations[tensor.name] = Standardization(mode, labels, means, deviations)


def _check_values(chunks: list[Entries], subject: str, comm: Communicator) -> None:
    if not comm.max([int(any((np.abs(chunk.values) > 0).any() for chunk in chunks))])[0]:
        raise InputError(f"{subject} is empty: it has no value other than zero. Check the input.")


def _coupled(name: str, reading: Reading, modes: dict[str, JoinedMode], comm: Communicator) -> SparseTensor:
    """The tensor with its indices moved to the joined labels. Its chunks are used up, to save memory."""
    moves: list[np.ndarray | None] = []
    for n, axis in enumerate(reading.axes):
        if isinstance(move := modes[mode_of(axis)].rows.get(user_of(name, axis)), SpreadArray):
            _move_rows(reading.chunks, n, move)
            move = None
        moves.append(move)
    chunks: list[Entries] = []
    left_out = dict(reading.left_out)
    for n, (axis, move) in enumerate(zip(reading.axes, moves, strict=True)):
        if move is not None and (move < 0).any():
            before = sum(map(len, reading.chunks))
            reading.chunks = [c[module_of(c.values).asarray(move)[c.coords[n]] >= 0] for c in reading.chunks]
            if lost := int(comm.sum([before - sum(map(len, reading.chunks))])[0]):
                left_out[f"cells of a {mode_of(axis)} that holds no finer row"] = lost
    reading.chunks.reverse()
    while reading.chunks:
        chunk = reading.chunks.pop()
        if isinstance(chunk, StoredEntries) and all(move is None for move in moves):
            chunks.append(chunk)
            continue
        if reading.absent == "zero" and FILE_MODE not in reading.axes and not chunk.values.all():
            chunk = chunk[~chunk.are_plain_zeros()]
        xp = module_of(chunk.values)
        coords = (
            index if move is None else xp.asarray(move)[index] for index, move in zip(chunk.coords, moves, strict=True)
        )
        chunk = chunk.with_coords(coords)
        chunks += [_narrow(chunk[at : at + CHUNK_ENTRIES]) for at in range(0, len(chunk), CHUNK_ENTRIES)]
    spans = tuple(modes[mode_of(axis)].spans[user_of(name, axis)] for axis in reading.axes)
    own_modes = tuple(map(mode_of, reading.axes))
    uncovered = {mode_of(key): axis.uncovered for key, axis in reading.axes.items() if any(axis.uncovered)}
    return SparseTensor(
        name,
        own_modes,
        chunks,
        reading.absent,
        spans,
        left_out,
        reading.measure,
        reading.unmatched,
        uncovered,
        reading.is_weighted,
    )


def _move_rows(chunks: list[Entries], n: int, move: SpreadArray) -> None:
    """Puts each index of mode `n` through `move`, a chunk at a time. Collective."""
    for c in range(move.comm.max([len(chunks)])[0]):
        used, places = np.unique(chunks[c].coords[n] if c < len(chunks) else [], return_inverse=True)
        moved = move.take(used)[places]
        if c < len(chunks):
            chunks[c] = chunks[c].with_coords((*chunks[c].coords[:n], moved, *chunks[c].coords[n + 1 :]))


def _narrow(chunk: Entries) -> Entries:
    """`narrowed`, without a copy of any array that would keep its type."""
    coords = (module_of(index).ascontiguousarray(index, index_type(int(index.max()) + 1)) for index in chunk.coords)
    if chunk.values.dtype == np.float32 and chunk.weights is None:
        return chunk.with_coords(coords)
    narrowed = chunk.with_coords(()).narrowed()
    values = chunk.values if narrowed.values.dtype == chunk.values.dtype else narrowed.values
    return Entries(tuple(coords), values, narrowed.weights)
