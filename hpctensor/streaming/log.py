"""What a stream keeps of every slice: its time row, its loss, and the statistics behind its anomaly score."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hpctensor.objective.objective import Objective
from hpctensor.objective.term import Term

_ALARMS_KEPT = 10
"""As many as the summary lists."""


def size_of(term: Term) -> float:
    """Returns what a slice's loss is divided by: its squared norm, its events (Poisson), or else its listed cells."""
    stats = term.data.stats
    return {"squares": stats.sum_of_squares, "total": stats.sum, None: stats.listed}[term.loss.zero_sum]


def weighted_size(objective: Objective) -> float:
    return objective.weighted(list(map(size_of, objective.terms)))


def normalised(objective: Objective, losses: np.ndarray) -> float | None:
    """Returns a slice's weighted loss over its weighted size, or None if it is empty."""
    size = weighted_size(objective)
    return objective.weighted(losses) / size if size else None


class Series(NamedTuple):
    """Arrays whose first axis is the slices. NaN stands for what is not known."""

    time_rows: np.ndarray
    """Slices x rank: the streamed mode's factor."""
    local_loss: np.ndarray
    seconds: np.ndarray
    anomaly: np.ndarray
    observed: np.ndarray
    """Slices x tensors: the totals."""
    expected: np.ndarray
    statistics: np.ndarray
    """Slices x test statistics. This and the next two are the fields of an `Observation`."""
    exposures: np.ndarray
    listed: np.ndarray
    cause: np.ndarray
    """The number of the statistic with the least p-value; -1 if none could be tested, and NaN in the warm-up."""
    ratio: np.ndarray
    """The number with which that is described, such as the statistic over its expectation."""
    row: np.ndarray
    """Slices x 2: the factor and the row that the cause is about, or -1."""


@dataclass
class Totals:
    """One tensor's sums over all slices."""

    nonzeros: float = 0.0
    missing: float = 0.0
    sum: float = 0.0
    size: float = 0.0
    loss: float = 0.0


@dataclass(frozen=True)
class Alarm:
    """A slice with one of the highest scores, and the rows and cells that its report named."""

    number: int
    rows: list[dict[str, Any]]
    cells: list[dict[str, Any]]


@dataclass
class SliceLog:
    """Grows by one slice at a time, in amortised constant time."""

    labels: list[Any] = field(default_factory=list)
    series: Series = field(default_factory=lambda: Series(*np.zeros((len(Series._fields), 0))))
    totals: dict[str, Totals] = field(default_factory=dict)
    alarms: list[Alarm] = field(default_factory=list)
    """In descending order of score."""

    def __post_init__(self) -> None:
        self._buffers = list(self.series)
        """The arrays of which `series` are views, with room to spare."""

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, label: Any, row: Series, terms: Sequence[Term], losses: np.ndarray, alarm: Alarm) -> None:
        """Appends a slice. `row` has its entry of each series."""
        count = len(self)
        if count == len(self._buffers[0]):
            room = count + count // 4 + 16
            self._buffers = [np.resize(old, (room, *np.shape(new))) for old, new in zip(self.series, row, strict=True)]
        for buffer, value in zip(self._buffers, row, strict=True):
            buffer[count] = value
        self.series = Series(*(buffer[: count + 1] for buffer in self._buffers))
        self.labels.append(label)
        for term, loss in zip(terms, losses.tolist(), strict=True):
            totals = self.totals.setdefault(term.data.name, Totals())
            totals.nonzeros += term.data.stats.listed
            totals.missing += term.data.stats.missing
            totals.sum += float(term.data.stats.sum)
            totals.size += float(size_of(term))
            totals.loss += loss
        if row.anomaly > 0:
            ranked = sorted([*self.alarms, alarm], key=lambda each: -self.series.anomaly[each.number])
            self.alarms = ranked[:_ALARMS_KEPT]
