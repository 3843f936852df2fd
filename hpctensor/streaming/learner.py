"""A stream's model together with the method that updates it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hpctensor.backends.hashing import derive_key
from hpctensor.config import StreamConfig
from hpctensor.objective.objective import Objective
from hpctensor.streaming.methods import UPDATERS
from hpctensor.streaming.methods.gradient_steps import AdamRecord
from hpctensor.streaming.methods.running_sums import SumsRecord
from hpctensor.streaming.model import SolvedSlice, StreamModel
from hpctensor.streaming.rows import Matrix
from hpctensor.streaming.slices import Slice
from hpctensor.streaming.time_row import solve_time_row

_MEAN_ROW_RATE = 0.1
"""The weight of the latest time row in their moving average, which is only the start of Newton's method."""


@dataclass(frozen=True)
class LearnerRecord:
    """The factors, and what the method keeps of the past."""

    factors: dict[str, Matrix]
    """Every factor but the streamed mode's."""
    mean_time_row: np.ndarray
    time_sums: np.ndarray | None
    """`StreamModel.time_sums`, or None if they are to be added up from the log."""
    method: AdamRecord | dict[str, SumsRecord]


class Learner:
    """Solves for each slice's time row, and then updates the other factors. Its methods are collective.

    Call `initialize` or `restore` before the first slice.
    """

    def __init__(self, model: StreamModel, settings: StreamConfig, key: int) -> None:
        self.model = model
        self._key = key
        self._updater = UPDATERS[settings.method](model, settings, key)
        self._mean_time_row = np.zeros(model.rank)

    def initialize(self, past: Sequence[SolvedSlice]) -> None:
        """Sets up the method for factors that were fitted to these slices."""
        rows = np.array([solved.time_row for solved in past])
        self._mean_time_row = rows[rows.any(axis=1)].mean(axis=0)
        self._add_to_penalties(rows)
        self.model.select_rows(with_copies=False)
        self._updater.initialize(past)
        self.model.store()

    def objective_at(self, piece: Slice, row: np.ndarray, *counters: int) -> Objective:
        """Returns the objective of a slice whose time row is known. The counters seed its sample of zeros."""
        self.model.select_rows(piece)
        self.model.set_time_row(row)
        return self.model.objective_of(piece, derive_key(self._key, *counters))

    def solve(self, piece: Slice, number: int) -> tuple[Objective, np.ndarray]:
        """Returns a new slice's objective and its time row, which the model then has. No other factor changes."""
        model = self.model
        model.grow(piece.lengths)
        model.select_rows(None if self._updater.needs_all_rows else piece, number)
        objective = model.objective_of(piece, derive_key(self._key, number))
        row = solve_time_row(objective, model, self._mean_time_row)
        model.set_time_row(row)
        return objective, row

    def learn(self, solved: SolvedSlice, objective: Objective) -> None:
        """Updates the factors from the slice that was solved last."""
        # A time row of zeros gives no gradient, and should not make the past decay.
        if not solved.time_row.any():
            return
        self._add_to_penalties([solved.time_row])
        self._updater.update(solved, objective)
        self.model.store()
        step = _MEAN_ROW_RATE * solved.weight * (solved.time_row - self._mean_time_row)
        self._mean_time_row = self._mean_time_row + step

    def to_record(self) -> LearnerRecord:
        model = self.model
        factors: dict[str, Matrix] = {model.structure.names[n]: model.distributed(n) for n in model.spatial}
        return LearnerRecord(factors, self._mean_time_row, model.time_sums, self._updater.to_record())

    def restore(self, record: LearnerRecord, time_rows: np.ndarray) -> None:
        """Takes a record whose factors the model has already. `time_rows` are those of all slices so far."""
        self._updater.restore(record.method)
        self._mean_time_row = record.mean_time_row
        if record.time_sums is None:
            self._add_to_penalties([record.mean_time_row, *time_rows])
        else:
            self.model.time_sums = record.time_sums

    def _add_to_penalties(self, time_rows: Iterable[np.ndarray]) -> None:
        """Adds time rows to the decayed sums from which the streamed mode's part in the penalties is found."""
        model = self.model
        for row in time_rows if model.structure.is_penalised else ():
            if row.any():
                model.time_sums = self._updater.decay * model.time_sums + model.sums_of(row[None])
