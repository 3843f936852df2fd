"""Decides when a challenger is to be fitted, and buffers the slices for it.

Updates follow a drift, but cannot leave a local minimum. A change is signalled by Page's cumulative sum (CUSUM) of
the slices' standardized misfits z: S <- max(0, S + min(z, 4) - 1). The cap keeps one outlier from signalling. A change
that is too slight for it is left to scheduled refits, at intervals that double while they change nothing.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hpctensor.config import StreamConfig
from hpctensor.streaming.model import StreamModel
from hpctensor.streaming.slices import Slice

_ALLOWANCE = 1.0
"""CUSUM's reference value, in standard deviations: half the shift of 2 that it is to find."""
_CAP = 4.0
_THRESHOLD = 8.0
"""With the cap and the allowance, a signal takes three slices in a row."""
_GROWTH = 4.0
"""A slice that is so many times as large as any that a fit has seen counts as the worst misfit."""
_SHORTEST_RUN = 12
"""Nine slices to fit a challenger to, and three to test it on."""
_SCHEDULED_RUN = 64
_TRIALS = 3
"""The challengers after one signal, each on a run twice as long."""
_FIRST_INTERVAL = 100
"""The slices before the first scheduled refit: the memory of the default decay."""
_CELLS_PER_UNKNOWN = 10
"""What a scheduled refit needs, to have a chance against a model that has seen more."""
# These two bound the buffer, in memory and in the checkpoint.
_LONGEST_RUN = 400
_MOST_CELLS_KEPT = 2**20


class BufferedSlice(NamedTuple):
    """A slice that is kept for a challenger, with how the model did on it when it came."""

    number: int
    piece: Slice
    weight: float
    cells: int
    loss: float
    deviance: float


@dataclass
class ChangeDetector:
    """The state of the CUSUM and of the schedule. Its arguments have to be the same on every process."""

    fitted_size: float
    """The size of the largest slice that a fit has seen."""
    run: list[BufferedSlice] = field(default_factory=list)
    """The consecutive slices that the next challenger will get."""
    cusum: float = 0.0
    cusum_slices: int = 0
    """How many of the latest slices the sum comes from."""
    threshold: float = _THRESHOLD
    """It doubles after a signal that changed nothing, so that data that never settle cost few fits."""
    due_at: int = 0
    """After a signal, the length of the run at which the next challenger is due. Otherwise 0."""
    trials: int = 0
    has_changed: bool = False
    """Whether a challenger of this run has won."""
    largest_size: float = 0.0
    interval: int = _FIRST_INTERVAL
    """The slices between two scheduled refits."""
    waited: int = 0

    def add(self, new: BufferedSlice, misfit: float, size: float, seasons: tuple[int, int], model: StreamModel) -> bool:
        """Takes a slice, and returns whether a challenger is due.

        `misfit` is in standard deviations, or NaN. `seasons` are the lengths of the shortest and the main season.
        """
        if size > _GROWTH * self.fitted_size:
            misfit = _CAP
        if not np.isnan(misfit):
            self.cusum = max(self.cusum + min(misfit, _CAP) - _ALLOWANCE, 0.0)
        self.cusum_slices = min(self.cusum_slices + 1, _SHORTEST_RUN) if self.cusum else 0
        self.largest_size = max(self.largest_size, size * new.weight)
        self.waited += 1
        self.run.append(new)
        # A run has to hold every pattern that recurs, or the challenger would forget some.
        shortest = max(_SHORTEST_RUN, model.rank + 3, min(2 * seasons[0], _LONGEST_RUN // 2))
        unknowns = model.rank * sum(model.lengths)
        if not self.due_at and self.cusum > self.threshold:
            self.run = self.run[-self.cusum_slices :]
            self.due_at = shortest
        if self.due_at:
            return self._is_trial_due(unknowns)
        return self._is_refit_due(max(shortest, 2 * seasons[1]), unknowns)

    def conclude(self, has_won: bool) -> None:
        """Takes the outcome of a challenge."""
        self.trials += 1
        self.has_changed |= has_won
        is_full = self.due_at > _LONGEST_RUN or self._cells > _MOST_CELLS_KEPT
        if not self.due_at or self.trials == _TRIALS or is_full:
            self._end_run()

    @property
    def _cells(self) -> int:
        return sum(each.cells for each in self.run)

    def _is_trial_due(self, unknowns: int) -> bool:
        if len(self.run) < self.due_at:
            return False
        self.due_at *= 2
        # With fewer cells than unknowns, a challenger would only learn the noise.
        if self._cells >= unknowns:
            return True
        if self._cells / len(self.run) * _LONGEST_RUN < 2 * unknowns or self.due_at > _LONGEST_RUN:
            self._end_run()
        return False

    def _is_refit_due(self, shortest: int, unknowns: int) -> bool:
        if self.waited <= self.interval:
            self.run = self.run[len(self.run) - self.cusum_slices :]
            return False
        if len(self.run) < min(shortest, _LONGEST_RUN):
            return False
        if len(self.run) < _SCHEDULED_RUN and self._cells < _MOST_CELLS_KEPT:
            return False
        if shortest <= _LONGEST_RUN and self._cells >= _CELLS_PER_UNKNOWN * unknowns:
            return True
        self._end_run()
        return False

    def _end_run(self) -> None:
        """Empties the buffer, and backs off whichever of the two triggers was in vain."""
        if self.has_changed:
            self.threshold = _THRESHOLD
            self.interval = _FIRST_INTERVAL
        elif self.due_at:
            self.threshold *= 2
        else:
            self.threshold = max(self.threshold / 2, _THRESHOLD)
            self.interval *= 2
        self.fitted_size = max(self.fitted_size, self.largest_size)
        self.run = []
        self.cusum = self.largest_size = 0.0
        self.cusum_slices = self.due_at = self.trials = self.waited = 0
        self.has_changed = False


def may_adapt(settings: StreamConfig, model: StreamModel) -> bool:
    """Returns whether challengers are fitted at all.

    They are not for the published methods, for a decay of 1, which never forgets, or beside a fixed factor.
    """
    is_free = len(model.free) == len(model.spatial)
    return settings.method in ("running_sums", "rehearsal") and settings.decay != 1 and is_free
