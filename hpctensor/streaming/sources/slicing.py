"""Cuts tensors into slices, places those in time, and finds the stray times: outliers at either end of the data.

One wrong date must not close every slice before it. So these rows neither open nor close a slice:

- the rows at either end of a file's times, as long as they add up to less than 5% of a usual slice;
- a few rows, up to 1% of a file, whose times are far from the rest;
- a whole file that is more than 100 slices ahead, until a second file confirms that time.

A stray from the future is kept, and joins its slice if the stream gets there. Other strays are left out, and counted as
rows under `count` and `distinct`, and otherwise as cells. A replay also leaves out strays at the start and the end of
its data, unless `from` or `until` fixes that end.
"""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from hpctensor.config.modes import Mode
from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.cells import combined
from hpctensor.io.tables.bins import bin_grid, on_clock
from hpctensor.parallel.delivery import by_destination
from hpctensor.streaming.slices import TensorSchema, cut_into_slices, no_entries, send_to_owners
from hpctensor.streaming.tracker import Tracker
from hpctensor.tensor import Dataset, Entries, SparseTensor
from hpctensor.times import clock_times, usual_step

LONG_GAP = 100
"""In slices: a longer gap has to be borne out."""

_THIN = 0.05
_FEW_ROWS = 3
_FEW_SHARE = 0.01


@dataclass(frozen=True)
class SlicedTensor:
    """A tensor's cells, grouped by their row of the streamed mode."""

    cells: dict[int, Entries]
    """For each row of the streamed mode, this process's cells, if it has any."""
    rows: np.ndarray
    """For each, over all processes: the table rows that it counts, or else its cells."""


def bins_of(source: Source, streamed: str) -> Mode | None:
    """Returns the keys of the streamed mode, if it is made of consecutive bins."""
    mode = source.table_modes.get(streamed)
    return mode if mode and mode.every and mode.column and not mode.part else None


def without_empty_bins(source: Source, streamed: str) -> Source:
    """Returns the source with empty bins dropped, so that a stray time costs nothing. The stream puts them back."""
    if not (bins := bins_of(source, streamed)):
        return source
    modes = source.table_modes | {streamed: bins.model_copy(update={"empty_bins": "drop"})}
    return source.model_copy(update={"modes": modes})


def schema_of(tensor: SparseTensor, dataset: Dataset, tracker: Tracker) -> TensorSchema:
    """Returns a tensor's schema, and refuses one that cannot be streamed or that differs from its earlier slices."""
    streamed = tracker.settings.mode
    schema = TensorSchema(tensor.modes, tensor.absent)
    if streamed not in tensor.modes:
        raise InputError(
            f'stream.mode: tensor {tensor.name} has no mode "{streamed}". Its modes are {", ".join(tensor.modes)}.'
        )
    if (known := tracker.schemas.get(tensor.name, schema)) != schema:
        raise InputError(
            f"Tensor {tensor.name} has the modes {', '.join(known.modes)} and unlisted cells that are {known.absent}, "
            f"but these data have {', '.join(schema.modes)} and {schema.absent}."
        )
    for mode, span in zip(tensor.modes, tensor.spans, strict=True):
        if mode != streamed and len(span) < len(dataset.labels[mode]):
            raise InputError(
                f"Tensor {tensor.name} covers only part of mode {mode}, and a stream allows that only in time."
            )
    return schema


def slice_tensor(tensor: SparseTensor, dataset: Dataset, tracker: Tracker) -> SlicedTensor:
    """Returns a tensor cut into slices. It enters its labels with the tracker, and uses up its chunks. Collective."""
    source = tracker.config.tensors[tensor.name]
    chunks, shape = tracker.book.renumber(tensor, dataset, tracker.settings.mode)
    cells = dict(cut_into_slices(chunks, shape, tracker.comm))
    rows = np.zeros(shape[-1], np.int64)
    counts_rows = isinstance(source.modes, dict) and source.statistic[0] == "count"
    for row, entries in cells.items():
        rows[row] = entries.values.sum(dtype=float) if counts_rows else len(entries)
    return SlicedTensor(cells, tracker.comm.sum(rows))


def slice_hashes(tensor: SparseTensor, dataset: Dataset, tracker: Tracker) -> SlicedTensor:
    """As `slice_tensor`, for a tensor that lists a cell once for each table row, with a hash for its value."""
    chunks, shape = tracker.book.renumber(tensor, dataset, tracker.settings.mode)
    entries = Entries.join([no_entries(len(shape)), *send_to_owners(chunks, len(shape) - 1, tracker.comm)])
    *coords, times = entries.coords
    rows = by_destination(times, shape[-1])
    cells = {row: each_once(Entries(tuple(coords), entries.values)[own]) for row, own in enumerate(rows) if len(own)}
    return SlicedTensor(cells, tracker.comm.sum(np.array(list(map(len, rows)))))


def each_once(entries: Entries) -> Entries:
    """Returns the entries less those that repeat both the cell and the value of another."""
    *coords, values = combined(Entries((*entries.coords, entries.values), entries.values), np.maximum).coords
    return Entries(tuple(coords), values)


class Timeline:
    """Converts between slices' labels and their positions: the number, or the time in seconds, at which each starts."""

    def __init__(self, bins: Mode | None, zone: str | None, key: str) -> None:
        self._bins = bins
        self._key = key
        start, until = (on_clock(at, zone, key) for at in (bins.start, bins.until)) if bins else (None, None)
        self._grid: Any = bin_grid(bins, start) if bins else None
        self.start, self.until = (None if at is None else self._numbers(np.array([at]))[0] for at in (start, until))

    @property
    def has_bins(self) -> bool:
        return self._bins is not None

    def positions(self, labels: np.ndarray) -> np.ndarray:
        if labels.dtype != object:
            return labels.astype(float)
        try:
            return self._numbers(clock_times(labels))
        except ValueError as error:
            raise InputError(
                f"{self._key}: slices that arrive need labels that are numbers or times ({error}). "
                "Bin the column with `every`."
            ) from None

    def following(self, position: float) -> float:
        """Returns the position of the next bin."""
        return self._numbers(self._grid.starts(self._bin_of(position) + 1))[0]

    def label(self, position: float) -> Any:
        return self._grid.labels(self._bin_of(position)).item(0)

    def step(self, positions: np.ndarray) -> float:
        """Returns the width of a bin, or without bins the usual distance between these ascending positions."""
        if self.has_bins:
            return self.following(positions[0]) - positions[0]
        return cast(float, usual_step(positions)) if len(positions) > 1 else np.inf

    def _bin_of(self, position: float) -> np.ndarray:
        is_time = self._bins and self._bins.is_time
        return self._grid.bin_of(np.array([round(position * 1e6)], "M8[us]") if is_time else np.array([position]))

    @staticmethod
    def _numbers(starts: np.ndarray) -> np.ndarray:
        return starts.astype("M8[us]").astype(np.int64) / 1e6 if starts.dtype.kind == "M" else starts.astype(float)


def typical_rows(rows: np.ndarray) -> float:
    """Returns the median size of a slice, weighted by size: that of the slice that a typical row is in."""
    sizes = np.sort(rows)
    return float(sizes[np.searchsorted(np.cumsum(sizes), sizes.sum() / 2)])


def without_strays(positions: np.ndarray, rows: np.ndarray, step: float, typical: float = 0.0) -> slice:
    """Returns the part of some ascending positions that is left without the strays at either end.

    `rows` is the number of rows at each. Strays are a few rows beyond a long gap, or so few that together they are a
    small share of a `typical` slice.
    """
    total = rows.sum()
    before = np.cumsum(rows)
    after = np.cumsum(rows[::-1])
    few = max(_FEW_SHARE * total, min(_FEW_ROWS, total // 4))
    first = np.searchsorted(before, few, "right")
    last = len(rows) - 1 - np.searchsorted(after, few, "right")
    gaps = np.flatnonzero(np.diff(positions) > max(LONG_GAP * step, 2 * (positions[last] - positions[first])))
    trickle = _THIN * max(typical, typical_rows(rows))
    start = max(np.searchsorted(before, trickle), (gaps[gaps < first] + 1).max(initial=0))
    stop = min(len(rows) - np.searchsorted(after, trickle), (gaps[gaps >= last] + 1).min(initial=len(rows)))
    return slice(int(start), int(max(start, stop)))
