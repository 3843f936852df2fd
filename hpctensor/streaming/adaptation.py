"""Says when a stream's model is to be challenged, and keeps the slices for that.

Updates follow a drift, but cannot leave a minimum. An alarm is raised by a run of slices that fit badly, or that hold
far more than any fit has seen. Page's cumulative sum finds that run, and one odd slice cannot start it. What is too
slight for an alarm is left to audits, which come ever more rarely.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hpctensor.config import StreamConfig
from hpctensor.streaming.model import StreamModel
from hpctensor.streaming.slices import Slice

# In standard deviations of the misfit: what a slice may exceed for free, the most that it counts, and the alarm.
_SLACK, _MOST_EXCESS, _ALARM = 1.0, 4.0, 8.0
_OUTGROWN = 4.0
_SHORTEST_RUN, _AUDITED_RUN, _LONGEST_RUN = 12, 64, 400
_TRIALS = 3
_FIRST_PAUSE = 100
_MOST_CELLS_KEPT = 2**20
_AUDITED_CELLS_PER_UNKNOWN = 10


class Suspect(NamedTuple):
    """A slice of a run."""

    number: int
    piece: Slice
    trust: float
    cells: int
    loss: float
    """Under the model as it was when the slice came."""
    deviance: float


@dataclass
class Vigil:
    """What it is told has to be the same on every process."""

    usual_size: float
    """That of the largest slice that a fit has seen."""
    run: list[Suspect] = field(default_factory=list)
    evidence: float = 0.0
    suspects: int = 0
    """How many of the latest slices the evidence comes from."""
    alarm: float = _ALARM
    """It doubles after an alarm that changed nothing, so that data that never settle cost few fits."""
    due: int = 0
    """After an alarm, the length of the run at which the next challenger is due."""
    trials: int = 0
    has_changed: bool = False
    largest: float = 0.0
    pause: int = _FIRST_PAUSE
    """The slices between two audits."""
    waited: int = 0

    def watch(self, suspect: Suspect, excess: float, size: float, seasons: tuple[int, int], model: StreamModel) -> bool:
        """Whether a challenger is due. `excess` is the slice's misfit, and `seasons` the shortest and the main one."""
        excess = _MOST_EXCESS if size > _OUTGROWN * self.usual_size else _SLACK if np.isnan(excess) else excess
        self.evidence = max(self.evidence + min(excess, _MOST_EXCESS) - _SLACK, 0.0)
        self.suspects = min(self.suspects + 1, _SHORTEST_RUN) if self.evidence else 0
        self.largest = max(self.largest, size * suspect.trust)
        self.waited += 1
        self.run.append(suspect)
        # A run has to hold every pattern that comes round, or the challenger would forget some.
        shortest = max(_SHORTEST_RUN, model.rank + 3, min(2 * seasons[0], _LONGEST_RUN // 2))
        unknowns = model.rank * sum(model.lengths)
        if not self.due and self.evidence > self.alarm:
            self.run = self.run[-self.suspects :]
            self.due = shortest
        if self.due:
            return self._is_trial_due(unknowns)
        return self._is_audit_due(max(shortest, 2 * seasons[1]), unknowns)

    def conclude(self, has_won: bool) -> None:
        """Takes the outcome of a challenge."""
        self.trials += 1
        self.has_changed |= has_won
        if not self.due or self.trials == _TRIALS or self.due > _LONGEST_RUN or self._cells > _MOST_CELLS_KEPT:
            self._end()

    def freeze(self) -> dict[str, Any]:
        return vars(self) | {"run": [each._asdict() | {"piece": vars(each.piece)} for each in self.run]}

    @classmethod
    def thaw(cls, frozen: dict[str, Any]) -> "Vigil":
        vigil = cls(**frozen)
        vigil.run = [Suspect(**own | {"piece": Slice(**own["piece"])}) for own in frozen["run"]]
        return vigil

    @property
    def _cells(self) -> int:
        return sum(each.cells for each in self.run)

    def _is_trial_due(self, unknowns: int) -> bool:
        if len(self.run) < self.due:
            return False
        self.due *= 2
        # With fewer cells than unknowns, a challenger would only learn the noise.
        if self._cells >= unknowns:
            return True
        if self._cells / len(self.run) * _LONGEST_RUN < 2 * unknowns or self.due > _LONGEST_RUN:
            self._end()
        return False

    def _is_audit_due(self, shortest: int, unknowns: int) -> bool:
        if self.waited <= self.pause:
            self.run = self.run[len(self.run) - self.suspects :]
            return False
        if len(self.run) < min(shortest, _LONGEST_RUN) or (
            len(self.run) < _AUDITED_RUN and self._cells < _MOST_CELLS_KEPT
        ):
            return False
        if shortest <= _LONGEST_RUN and self._cells >= _AUDITED_CELLS_PER_UNKNOWN * unknowns:
            return True
        self._end()
        return False

    def _end(self) -> None:
        alarm = _ALARM if self.has_changed else 2 * self.alarm if self.due else max(self.alarm / 2, _ALARM)
        pause = _FIRST_PAUSE if self.has_changed else self.pause if self.due else 2 * self.pause
        vars(self).update(vars(Vigil(max(self.usual_size, self.largest), alarm=alarm, pause=pause)))


def may_adapt(settings: StreamConfig, model: StreamModel) -> bool:
    """The published methods stay as published, a decay of 1 never forgets, and a fixed factor ties the components."""
    is_free = len(model.free) == len(model.spatial)
    return settings.method in ("running_sums", "rehearsal") and settings.decay != 1 and is_free
