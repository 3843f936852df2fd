"""Holds the rows of followed files until later ones close their slices."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpctensor.io.cells import combined
from hpctensor.streaming.slices import Slice, no_entries
from hpctensor.streaming.sources.slicing import (
    LONG_GAP,
    SlicedTensor,
    Timeline,
    each_once,
    typical_rows,
    without_strays,
)
from hpctensor.streaming.tracker import Tracker
from hpctensor.tensor import Entries

_RECENT_FILES = 5


@dataclass(frozen=True)
class FilePiece:
    """What one file brought to one open slice."""

    file: int
    """The file's number among those taken."""
    rows: int
    label: Any
    lengths: dict[str, int]
    """The rows that each mode had once the file was read."""
    entries: list[Entries]
    """This process's values: for a mean its sums and its counts, and for `distinct` the hashes in each cell."""
    uncovered: float = 0.0
    """If this is the file's last slice, the share of it that lies after the file's times."""


@dataclass
class TensorBuffer:
    """One tensor's open slices. All but the entries is the same on every process."""

    pieces: dict[float, list[FilePiece]] = field(default_factory=dict)
    """For each open slice's position, what each file brought to it."""
    first: float | None = None
    watermark: float | None = None
    """The latest slice that has arrived, strays apart."""
    claimed: float | None = None
    """The watermark by the latest file's word alone."""
    sizes: list[float] = field(default_factory=list)
    """The typical slice's rows in each of the latest files."""

    def withdraw(self, file: int) -> int:
        """Takes back what a file brought to the open slices, and returns how many rows that was."""
        rows = 0
        for position, pieces in list(self.pieces.items()):
            rows += sum(piece.rows for piece in pieces if piece.file == file)
            self.pieces[position] = [piece for piece in pieces if piece.file != file]
        return rows

    def advance(self, positions: np.ndarray, rows: np.ndarray, timeline: Timeline) -> None:
        """Moves the watermark for a file with so many rows at ascending positions."""
        self.sizes = [*self.sizes[1 - _RECENT_FILES :], typical_rows(rows)]
        step = timeline.step(positions)
        typical = sorted(self.sizes)[len(self.sizes) // 2]
        if not len(kept := positions[without_strays(positions, rows, step, typical)].tolist()):
            return
        reached = kept[-1]
        # A leap far ahead counts only once a second file has made it too.
        if self.watermark is not None and self.claimed is not None:
            is_leap = min(kept[0] - self.watermark, abs(kept[0] - self.claimed)) > LONG_GAP * step
            reached = min(reached, self.claimed) if is_leap else reached
        self.first = kept[0] if self.first is None else min(self.first, kept[0])
        self.watermark = reached if self.watermark is None else max(self.watermark, reached)
        self.claimed = kept[-1]


@dataclass(frozen=True)
class BufferRecord:
    """The open slices of all the tensors."""

    tensors: dict[str, TensorBuffer]
    closed: float
    """The position of the latest slice that has closed."""
    lengths: dict[str, int]
    """The rows that each mode had in it."""


class SliceBuffer:
    """The open slices of all the tensors, which close in order."""

    def __init__(self, tracker: Tracker, timelines: dict[str, Timeline], record: BufferRecord | None) -> None:
        self._tracker = tracker
        self._timelines = timelines
        record = record or BufferRecord({name: TensorBuffer() for name in timelines}, -np.inf, tracker.book.lengths)
        self.tensors = record.tensors
        self._closed = record.closed
        self._lengths = record.lengths

    def to_record(self) -> BufferRecord:
        return BufferRecord(self.tensors, self._closed, self._lengths)

    def add(self, name: str, file: int, parts: list[SlicedTensor], labels: np.ndarray, uncovered: float) -> int:
        """Adds a file's values, or for a mean its sums and counts. Returns how many rows are for closed slices."""
        buffer = self.tensors[name]
        modes = self._tracker.schemas[name].modes
        lengths = {mode: rows for mode, rows in self._tracker.book.lengths.items() if mode in modes}
        filled = np.flatnonzero(parts[0].rows)
        positions = self._timelines[name].positions(labels[filled])
        rows = parts[0].rows[filled]
        for row, position, count in zip(filled.tolist(), positions.tolist(), rows.tolist(), strict=True):
            if position > self._closed:
                entries = [part.cells.get(row) or no_entries(len(modes) - 1) for part in parts]
                piece = FilePiece(file, count, labels.item(row), lengths, entries, uncovered * (row == len(labels) - 1))
                buffer.pieces.setdefault(position, []).append(piece)
        ascending = np.argsort(positions)
        buffer.advance(positions[ascending], rows[ascending], self._timelines[name])
        return int(rows[positions <= self._closed].sum())

    def next_slice(self, is_over: bool) -> Slice | None:
        """Returns the next slice that can close. It stays until `close` is called, so that a checkpoint holds it."""
        watermarks = [own.watermark for own in self.tensors.values() if own.watermark is not None]
        if not watermarks or (len(watermarks) < len(self.tensors) and not is_over):
            return None
        timeline = next(iter(self._timelines.values()))
        if self._closed == -np.inf:
            position = min(self._starts().values())
        elif timeline.has_bins:
            position = timeline.following(self._closed)
        else:
            position = min((at for own in self.tensors.values() for at in own.pieces), default=np.inf)
        if position > max(watermarks):
            return None
        end = timeline.following(position) if timeline.has_bins else position
        if not is_over and (min(watermarks) <= position or min(watermarks) - end < self._tracker.settings.lateness):
            return None
        self._next = position
        label = timeline.label(position) if timeline.has_bins else None
        for piece in (piece for own in self.tensors.values() for piece in own.pieces.get(position, [])):
            label = label if timeline.has_bins else piece.label
            self._lengths |= {mode: max(rows, self._lengths.get(mode, 0)) for mode, rows in piece.lengths.items()}
        entries = {name: self._merged(name, position) for name in self._covering(position)}
        uncovered = {
            name: min(piece.uncovered for piece in own.pieces[position])
            for name, own in self.tensors.items()
            if position == own.watermark and own.pieces.get(position)
        }
        return Slice(label, entries, self._tracker.book.lengths | self._lengths, uncovered)

    def close(self) -> Counter[tuple[str, int]]:
        """Closes the slice that `next_slice` gave, and returns the strays that it leaves behind."""
        self._closed = self._next
        for name in self._covering(self._closed):
            self.tensors[name].pieces.pop(self._closed, None)
        return self.drop_strays(self._closed)

    def drop_strays(self, last: float) -> Counter[tuple[str, int]]:
        """Drops the rows up to a position that no slice has taken, and counts them by tensor and file."""
        strays: Counter[tuple[str, int]] = Counter()
        for name, own in self.tensors.items():
            for position in [at for at in own.pieces if at <= last]:
                for piece in own.pieces.pop(position):
                    strays[name, piece.file] += piece.rows
        return strays

    def _starts(self) -> dict[str, Any]:
        """Returns the position at which each tensor that has had rows begins."""
        starts = {name: self._timelines[name].start for name, own in self.tensors.items() if own.first is not None}
        return {name: self.tensors[name].first if start is None else start for name, start in starts.items()}

    def _covering(self, position: float) -> list[str]:
        """Returns the tensors that have begun by a position, and have reached it."""
        ends = {name: own.watermark for name, own in self.tensors.items() if own.watermark is not None}
        return [name for name, start in self._starts().items() if start <= position <= ends[name]]

    def _merged(self, name: str, position: float) -> Entries:
        """Returns a tensor's cells in a slice, with the files' pieces combined as its `value` says."""
        nothing = no_entries(len(self._tracker.schemas[name].modes) - 1)
        pieces = self.tensors[name].pieces.get(position, [])
        parts = [Entries.join([nothing, *own]) for own in zip(*(piece.entries for piece in pieces), strict=True)]
        if not parts or not len(parts[0]):
            return nothing
        statistic, _ = self._tracker.config.tensors[name].statistic
        if statistic == "distinct":
            pairs = each_once(parts[0])
            parts = [Entries(pairs.coords, np.ones(len(pairs)))]
        is_largest = statistic in ("any", "max")
        cells, *counts = (combined(part, np.maximum if is_largest else np.add) for part in parts)
        return Entries(cells.coords, cells.values / counts[0].values) if counts else cells
