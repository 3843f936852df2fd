"""Holds the rows of followed files until their slices close."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hpctensor.io.cells import combined
from hpctensor.streaming.slices import no_entries
from hpctensor.streaming.sources.slicing import LONG_GAP, SlicedTensor, Timeline, typical_rows, without_strays
from hpctensor.tensor import Entries

_RECENT_FILES = 5


@dataclass
class TensorBuffer:
    """All but the entries is the same on every process."""

    pieces: dict[float, list[dict[str, Any]]] = field(default_factory=dict)
    """For each open slice, what each file brought to it."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each file taken, its `stamp`, `checksum`, `rows` and `left_out`, and how many rows came `late`."""
    rejected: dict[str, str] = field(default_factory=dict)
    first: float | None = None
    frontier: float | None = None
    """The latest slice that has arrived, strays apart."""
    claimed: float | None = None
    """The same by the latest file's word alone."""
    sizes: list[float] = field(default_factory=list)

    def withdraw(self, name: str) -> int:
        """Takes back what a file brought to the open slices, and returns the rest of its rows."""
        rows = self.files.get(name, {}).get("rows", 0)
        for position, pieces in list(self.pieces.items()) if rows else []:
            rows -= sum(piece["rows"] for piece in pieces if piece["file"] == name)
            self.pieces[position] = [piece for piece in pieces if piece["file"] != name]
        return rows

    def add(
        self,
        name: str,
        cuts: list[SlicedTensor],
        labels: np.ndarray,
        lengths: dict[str, int],
        order: int,
        closed: float,
        timeline: Timeline,
    ) -> int:
        """Returns the rows for slices up to `closed`, which come too late."""
        filled = np.flatnonzero(cuts[0].rows)
        positions, rows = timeline.positions(labels[filled]), cuts[0].rows[filled]
        for row, position, count in zip(filled.tolist(), positions.tolist(), rows.tolist(), strict=True):
            if position > closed:
                entries = [own.cells.get(row) or no_entries(order) for own in cuts]
                piece = {"file": name, "rows": count, "label": labels.item(row), "lengths": lengths, "entries": entries}
                self.pieces.setdefault(position, []).append(piece)
        ascending = np.argsort(positions)
        self._advance(positions[ascending], rows[ascending], timeline)
        return int(rows[positions <= closed].sum())

    def _advance(self, positions: np.ndarray, rows: np.ndarray, timeline: Timeline) -> None:
        self.sizes = [*self.sizes[1 - _RECENT_FILES :], typical_rows(rows)]
        step, typical = timeline.step(positions), sorted(self.sizes)[len(self.sizes) // 2]
        if not len(kept := positions[without_strays(positions, rows, step, typical)].tolist()):
            return
        reached = kept[-1]
        # A leap far ahead counts only once a second file has made it too.
        if self.frontier is not None and self.claimed is not None:
            is_leap = min(kept[0] - self.frontier, abs(kept[0] - self.claimed)) > LONG_GAP * step
            reached = min(reached, self.claimed) if is_leap else reached
        self.first = kept[0] if self.first is None else min(self.first, kept[0])
        self.frontier, self.claimed = reached if self.frontier is None else max(self.frontier, reached), kept[-1]

    def freeze(self) -> dict[str, Any]:
        return vars(self) | {"pieces": list(self.pieces.items())}

    @staticmethod
    def thaw(frozen: dict[str, Any]) -> "TensorBuffer":
        return replace(TensorBuffer(**frozen), pieces=dict(frozen["pieces"]))


def merged(pieces: list[dict[str, Any]], statistic: str, order: int) -> Entries:
    """Each cell once. A mean comes as sums and counts."""
    parts = [
        Entries.join([no_entries(order), *own]) for own in zip(*(piece["entries"] for piece in pieces), strict=True)
    ]
    if not parts or not len(parts[0]):
        return no_entries(order)
    cells, *counts = (combined(part, np.maximum if statistic in ("any", "max") else np.add) for part in parts)
    return Entries(cells.coords, cells.values / counts[0].values) if counts else cells
