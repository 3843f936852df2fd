"""Standardizes tables whose rows are still coming, by the means and deviations of all that have come."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hpctensor.config.sources import Source
from hpctensor.io.cells import deviations_of
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator
from hpctensor.streaming.slices import Slice
from hpctensor.tensor import Entries, Standardization


def standardized_mode(source: Source) -> str | None:
    """Returns the mode whose rows a tensor's keys ask to standardize, if any."""
    return source.wide_mode if source.wide_mode and source.table_modes[source.wide_mode].standardize else None


@dataclass
class RunningStandardization:
    """One tensor's running means and variances, for each row of its standardized mode.

    They end where a fit's would, and a column that was constant in the warm-up can still begin to vary.
    """

    tensor: str
    mode: str
    axis: int
    """The mode's place in a slice."""
    table: np.ndarray = field(default_factory=lambda: np.zeros((3, 0)))
    """3 x rows: the number of cells, their mean, and their sum of squares about that."""

    def start_from(self, saved: Standardization, labels: np.ndarray, cells: int) -> None:
        """Takes the means and deviations with which a saved model was fitted to so many cells."""
        rows = Labels(saved.labels).find(labels)
        counts = (rows >= 0) * max(cells / len(saved.labels), 1)
        squares = np.where(np.isfinite(saved.deviations), saved.deviations, 0) ** 2
        self.table = np.array([counts, saved.means[rows] * (rows >= 0), counts * squares[rows]])

    def add(self, pieces: Sequence[Slice], comm: Communicator) -> None:
        """Adds the slices' cells to the moments, by the formula of Chan, Golub and LeVeque (1979). Collective."""
        for piece in (piece for piece in pieces if self.tensor in piece.entries):
            rows = max(piece.lengths[self.mode], self.table.shape[1])
            entries = piece.entries[self.tensor]
            entries = entries[~np.isnan(entries.values)]
            index = entries.coords[self.axis]
            values = entries.values.astype(float)
            counts, sums = comm.sum(np.array([np.bincount(index, each, rows) for each in (None, values)], float))
            means = sums / np.maximum(counts, 1)
            squares = comm.sum(np.bincount(index, (values - means[index]) ** 2, rows).astype(float))
            before, mean, so_far = np.pad(self.table, ((0, 0), (0, rows - self.table.shape[1])))
            share = counts / np.maximum(before + counts, 1)
            step = means - mean
            self.table = np.array([before + counts, mean + share * step, so_far + squares + before * share * step**2])

    def applied(self, piece: Slice) -> Slice:
        """Returns the slice with this tensor standardized by the present moments."""
        if not (entries := piece.entries.get(self.tensor)):
            return piece
        now = self.result(np.zeros(0))
        rows = entries.coords[self.axis]
        values = (entries.values - now.means[rows]) / now.deviations[rows]
        return replace(piece, entries=piece.entries | {self.tensor: Entries(entries.coords, values)})

    def result(self, labels: np.ndarray) -> Standardization:
        counts, means, squares = self.table
        return Standardization(self.mode, labels[: len(means)], means, deviations_of(counts, means, squares))


def standardized(
    pieces: Sequence[Slice], running: Mapping[str, RunningStandardization], comm: Communicator
) -> list[Slice]:
    """Adds the slices to the running moments, and returns them standardized. Collective."""
    for each in running.values():
        each.add(pieces, comm)
        pieces = list(map(each.applied, pieces))
    return list(pieces)
