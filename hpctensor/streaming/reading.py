"""Reads tensors for a stream, and cuts them into slices."""

from dataclasses import dataclass

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.modes import Mode
from hpctensor.io.sources import Source
from hpctensor.streaming.basis import Outline
from hpctensor.streaming.slices import cut_into_slices
from hpctensor.streaming.tracker import Tracker
from hpctensor.tensor import Dataset, Entries, SparseTensor


@dataclass(frozen=True)
class Cut:
    cells: dict[int, Entries]
    """For each row of the streamed mode, this process's cells, if it has any."""
    rows: np.ndarray
    """For each, over all processes: the table rows that it counts, or else its cells."""


def bins_of(source: Source, streamed: str) -> Mode | None:
    """The streamed mode, if it is made of consecutive bins."""
    mode = source.table_modes.get(streamed)
    return mode if mode and mode.every and mode.column and not mode.part else None


def without_empty_bins(source: Source, streamed: str) -> Source:
    """So that a stray time costs nothing. The stream puts back the empty slices that it needs."""
    if not (bins := bins_of(source, streamed)):
        return source
    modes = source.table_modes | {streamed: bins.model_copy(update={"empty_bins": "drop"})}
    return source.model_copy(update={"modes": modes})


def outline_of(tensor: SparseTensor, dataset: Dataset, tracker: Tracker) -> Outline:
    streamed, outline = tracker.settings.mode, Outline(tensor.modes, tensor.absent)
    if streamed not in tensor.modes:
        raise InputError(
            f'stream.mode: tensor {tensor.name} has no mode "{streamed}". Its modes are {", ".join(tensor.modes)}.'
        )
    if (known := tracker.outlines.get(tensor.name, outline)) != outline:
        raise InputError(
            f"Tensor {tensor.name} has the modes {', '.join(known.modes)} and unlisted cells that are {known.absent}, "
            f"but these data have {', '.join(outline.modes)} and {outline.absent}."
        )
    for mode, span in zip(tensor.modes, tensor.spans, strict=True):
        if mode != streamed and len(span) < len(dataset.labels[mode]):
            raise InputError(
                f"Tensor {tensor.name} covers only part of mode {mode}, and a stream allows that only in time."
            )
    return outline


def cut(tensor: SparseTensor, dataset: Dataset, tracker: Tracker) -> Cut:
    """Enters the tensor and its labels with the tracker, and uses up its chunks. Collective."""
    source = tracker.config.tensors[tensor.name]
    chunks, shape = tracker.book.renumber(tensor, dataset, tracker.settings.mode)
    cells, rows = dict(cut_into_slices(chunks, shape, tracker.comm)), np.zeros(shape[-1], np.int64)
    counts_rows = isinstance(source.modes, dict) and source.statistic[0] == "count"
    for row, entries in cells.items():
        rows[row] = entries.values.sum(dtype=float) if counts_rows else len(entries)
    return Cut(cells, tracker.comm.sum(rows))
