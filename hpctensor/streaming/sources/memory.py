"""Makes a slice of the arrays or data frames that a Python program hands over."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.dataset import read_dataset
from hpctensor.io.tensors.arrays import read_array
from hpctensor.streaming.slices import Outline, Slice, cut_into_slices, no_entries
from hpctensor.streaming.sources.slicing import without_empty_bins
from hpctensor.streaming.tracker import Tracker
from hpctensor.tensor import Dataset, Entries, SparseTensor


def slice_from_memory(data: Any, label: Any, tracker: Tracker) -> Slice:
    """Enters the slice's tensors and labels with the tracker. Collective."""
    comm, tensors, streamed = tracker.comm, tracker.config.tensors, tracker.settings.mode
    parts = dict(data) if isinstance(data, Mapping) else dict.fromkeys(tensors, data)
    names = comm.broadcast(list(parts) if isinstance(data, Mapping) or len(tensors) == 1 else None)
    if names is None or not set(names) <= set(tensors):
        raise InputError(f"Give a slice as a mapping from the tensors' names, {', '.join(tensors)}, to their data.")
    entries = {}
    for name in (name for name in tensors if name in names):
        source = tensors[name].model_copy(update={"data": parts.get(name), "path": None})
        if source.table_modes and not comm.max([0 if source.data is None else len(source.data)])[0]:
            if name in tracker.outlines:
                entries[name] = no_entries(len(tracker.outlines[name].modes) - 1)
            continue
        dataset = _table(name, source, tracker) if source.table_modes else _array(name, source, tracker)
        [tensor], times = dataset.tensors, dataset.labels.get(streamed, np.zeros(0)).tolist()
        if len(times) > 1:
            raise InputError(
                f"Tensor {name}: the table holds {len(times)} slices, {times[0]} to {times[-1]}. Give one."
            )
        named = list(source.modes or tensor.modes)
        outline = Outline(tuple(named if streamed in named else [*named, streamed]), tensor.absent)
        if (known := tracker.outlines.setdefault(name, outline)) != outline:
            raise InputError(f"Tensor {name}: a slice has {len(known.modes) - 1} modes, not {len(outline.modes) - 1}.")
        chunks, shape = tracker.book.renumber(tensor, dataset, streamed)
        entries[name] = dict(cut_into_slices(chunks, shape, comm)).get(0) or no_entries(len(shape) - 1)
        label = times[0] if label is None and times else label
    return Slice(_checked(comm.broadcast(label), tracker), entries, tracker.book.lengths)


def _table(name: str, source: Source, tracker: Tracker) -> Dataset:
    if any(mode.standardize for mode in source.table_modes.values()):
        raise InputError(f"Tensor {name}: `standardize` needs all the data at once. Remove it.")
    return read_dataset(
        {name: without_empty_bins(source, tracker.settings.mode)}, tracker.comm, tracker.backend.threads
    )


def _array(name: str, source: Source, tracker: Tracker) -> Dataset:
    """An array has no labels, so its rows are the model's, in order."""
    is_vector = tracker.comm.broadcast(getattr(source.data, "ndim", None) == 1)
    data = source.data[:, None] if is_vector and source.data is not None else source.data
    reading = read_array(f"tensors.{name}", source.model_copy(update={"data": data, "modes": None}), tracker.comm)
    shape = [len(axis.labels) for axis in reading.axes.values()][: 1 if is_vector else None]
    modes = [mode for mode in source.modes or list(reading.axes)[: len(shape)] if mode != tracker.settings.mode]
    if len(modes) != len(shape):
        raise InputError(f"Tensor {name}: a slice has the modes {', '.join(modes)}, but this one has {len(shape)}.")
    labels = {}
    for mode, rows in zip(modes, shape, strict=True):
        known = tracker.book.labels.get(mode, np.zeros(0, np.int64))
        if rows > len(known) and known.dtype == object:
            raise InputError(f"Tensor {name}: mode {mode} has {len(known):,} labels, but the slice has {rows:,} rows.")
        more = [known.max(initial=-1) + 1 + np.arange(rows - len(known))] if rows > len(known) else []
        labels[mode] = np.concatenate([known[:rows], *more])
    chunks = [Entries(chunk.coords[: len(shape)], chunk.values) for chunk in reading.chunks]
    return Dataset([SparseTensor(name, tuple(modes), chunks, reading.absent, tuple(map(range, shape)))], labels)


def _checked(label: Any, tracker: Tracker) -> Any:
    earlier = [piece.label for piece in tracker.waiting] or tracker.log.labels
    label = len(earlier) if label is None else label.item() if isinstance(label, np.number) else label
    label = label if isinstance(label, int | float) else getattr(label, "isoformat", label.__str__)()
    if earlier and isinstance(label, str) != isinstance(earlier[-1], str):
        raise InputError(
            f"The slice's label, {label}, is of another kind than the last one, {earlier[-1]}. Give `label`."
        )
    if earlier and (label in earlier if isinstance(label, str) and label <= earlier[-1] else label <= earlier[-1]):
        raise InputError(f"The slice {label} is closed already: the latest is {earlier[-1]}.")
    return label
