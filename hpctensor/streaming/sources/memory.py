"""Makes a slice of the arrays or data frames that a Python program hands over."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpctensor.config.given_data import has_labels, unlabelled
from hpctensor.config.given_labels import as_array
from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.dataset import read_dataset
from hpctensor.io.tensors.arrays import checked_chunks, checked_modes, given_array
from hpctensor.labels import Labels
from hpctensor.streaming.slices import Slice, TensorSchema, cut_into_slices, no_entries
from hpctensor.streaming.sources.slicing import without_empty_bins
from hpctensor.streaming.tracker import Tracker
from hpctensor.tensor import Absent, Entries


def slice_from_memory(data: Any, label: Any, tracker: Tracker) -> Slice:
    """Returns the data as a slice, after entering its tensors and labels with the tracker. Collective."""
    comm = tracker.comm
    tensors = tracker.config.tensors
    streamed = tracker.settings.mode
    parts = dict(data) if isinstance(data, Mapping) else dict.fromkeys(tensors, data)
    names = comm.broadcast(list(parts) if isinstance(data, Mapping) or len(tensors) == 1 else None)
    if names is None or not set(names) <= set(tensors):
        raise InputError(f"Give a slice as a mapping from the tensors' names, {', '.join(tensors)}, to their data.")
    entries = {}
    for name in (name for name in tensors if name in names):
        source = tensors[name].model_copy(update={"data": parts.get(name), "path": None})
        if source.table_modes and not comm.max([0 if source.data is None else len(source.data)])[0]:
            if name in tracker.schemas:
                entries[name] = no_entries(len(tracker.schemas[name].modes) - 1)
            continue
        if source.table_modes:
            cells = _table(name, source, tracker)
        elif comm.broadcast(has_labels(source.data)):
            cells = _labelled(name, source, tracker)
        else:
            cells = _array(name, source, tracker, {})
        named = list(source.modes or cells.modes)
        schema = TensorSchema(tuple(named if streamed in named else [*named, streamed]), cells.absent)
        if (known := tracker.schemas.setdefault(name, schema)) != schema:
            raise InputError(f"Tensor {name}: a slice has {len(known.modes) - 1} modes, not {len(schema.modes) - 1}.")
        entries[name] = dict(cut_into_slices(cells.chunks, cells.shape, comm)).get(0) or no_entries(
            len(cells.shape) - 1
        )
        label = cells.label if label is None else label
    return Slice(_checked(comm.broadcast(label), tracker), entries, tracker.book.lengths)


class _Cells(NamedTuple):
    """One tensor's part of a slice, in the rows of the tracker's labels, and with the streamed mode last."""

    modes: Sequence[str]
    absent: Absent
    chunks: list[Entries]
    shape: list[int]
    label: Any = None


def _table(name: str, source: Source, tracker: Tracker) -> _Cells:
    streamed = tracker.settings.mode
    dataset = read_dataset(
        {name: without_empty_bins(source.unstandardized(), streamed)}, tracker.comm, tracker.backend.threads
    )
    [tensor] = dataset.tensors
    times = dataset.labels[streamed].gather().tolist() if streamed in dataset.labels else []
    if len(times) > 1:
        raise InputError(f"Tensor {name}: the table holds {len(times)} slices, {times[0]} to {times[-1]}. Give one.")
    return _Cells(tensor.modes, tensor.absent, *tracker.book.renumber(tensor, dataset, streamed), *times)


def _labelled(name: str, source: Source, tracker: Tracker) -> _Cells:
    """Returns the cells of a DataArray or a Series, whose rows go by its labels."""
    comm = tracker.comm
    streamed = tracker.settings.mode
    known = tracker.schemas[name].modes if name in tracker.schemas else source.modes
    with comm.agreement():
        modes = [mode for mode in known or () if mode != streamed]
        found: Any = (
            unlabelled(f"tensors.{name}", source.data, modes, as_bins=False) if comm.is_root else {"data": None}
        )
    entries: list[Any] = comm.broadcast(found.get("modes", []))
    labels = {entry["name"]: as_array(entry["labels"]) for entry in entries if "labels" in entry}
    plain = source.model_copy(update={"data": found["data"], "modes": [entry["name"] for entry in entries]})
    return _array(name, plain, tracker, labels)


def _array(name: str, source: Source, tracker: Tracker, labels: Mapping[str, np.ndarray]) -> _Cells:
    """Returns the cells of an array. In a mode without `labels`, its rows are the model's, in order."""
    comm = tracker.comm
    book = tracker.book
    key = f"tensors.{name}"
    is_vector = comm.broadcast(getattr(source.data, "ndim", None) == 1)
    data = source.data[:, None] if is_vector and source.data is not None else source.data
    bare = source.model_copy(update={"data": data, "modes": None})
    tensor = given_array(key, bare, comm)
    axes = checked_modes(tensor.shape, f"{key}.data", key, bare, comm)
    absent = source.absent or tensor.absent
    chunks = [chunk.on_host() for chunk in checked_chunks(tensor, axes, absent, f"{key}.data", comm)]
    shape = list(axes.values())[: 1 if is_vector else None]
    modes = [mode for mode in source.modes or list(axes)[: len(shape)] if mode != tracker.settings.mode]
    if len(modes) != len(shape):
        raise InputError(f"Tensor {name}: a slice has the modes {', '.join(modes)}, but this one has {len(shape)}.")
    for n, (mode, rows) in enumerate(zip(modes, shape, strict=True)):
        if mode in labels:
            move = book.enter(mode, labels[mode])
            shape[n] = len(book.labels[mode])
            chunks = [
                Entries((*c.coords[:n], move[c.coords[n]], *c.coords[n + 1 :]), c.values).narrowed() for c in chunks
            ]
        elif rows > len(known := book.labels.get(mode, Labels(np.zeros(0, np.int64)))):
            if known.dtype == object:
                raise InputError(
                    f"Tensor {name}: mode {mode} has {len(known):,} labels, but the slice has {rows:,} rows."
                )
            book.count_on(mode, rows)
    chunks = [Entries((*chunk.coords[: len(shape)], np.zeros(len(chunk), np.uint16)), chunk.values) for chunk in chunks]
    return _Cells(modes, absent, chunks, [*shape, 1])


def _checked(label: Any, tracker: Tracker) -> Any:
    """Returns the slice's label as a number or as text, and refuses one that is closed or of another kind."""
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
