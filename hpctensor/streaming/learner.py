"""A stream's model together with the method that keeps it current."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hpctensor.backends.hashing import derive_key
from hpctensor.config import StreamConfig
from hpctensor.objective.objective import Objective
from hpctensor.streaming.methods import UPDATERS
from hpctensor.streaming.model import Seen, StreamModel
from hpctensor.streaming.slices import Slice
from hpctensor.streaming.time_row import solve_time_row

_USUAL_DECAY = 0.9


class Learner:
    """It is primed or thawed before it takes slices. Its methods are collective."""

    def __init__(self, model: StreamModel, settings: StreamConfig, key: int) -> None:
        self.model = model
        self._key = key
        self._updater = UPDATERS[settings.method](model, settings, key)
        self._usual = np.zeros(model.rank)
        """A running mean of the time rows, from which the next one is looked for."""

    def prime(self, past: Sequence[Seen]) -> None:
        """Takes the model as fitted to these slices."""
        rows = np.array([seen.time_row for seen in past])
        self._usual = rows[rows.any(axis=1)].mean(axis=0)
        self.count_time_rows(rows)
        self.model.focus(with_copies=False)
        self._updater.prime(past)
        self.model.store()

    def objective_at(self, piece: Slice, row: np.ndarray, *counters: int) -> Objective:
        """The objective of a slice whose time row is known. The counters choose its sample of zeros."""
        self.model.focus(piece)
        self.model.set_time_row(row)
        return self.model.objective_of(piece, derive_key(self._key, *counters))

    def solve(self, piece: Slice, number: int) -> tuple[Objective, np.ndarray]:
        """A new slice's objective and its time row, which the model then has. No other factor changes."""
        model = self.model
        model.grow(piece.lengths)
        model.focus(None if self._updater.needs_all_rows else piece, number)
        objective = model.objective_of(piece, derive_key(self._key, number))
        row = solve_time_row(objective, model, self._usual)
        model.set_time_row(row)
        return objective, row

    def learn(self, seen: Seen, objective: Objective) -> None:
        """Updates the model from the slice that was solved last."""
        # A slice with no model has no gradient either, and should not make the past fade.
        if seen.time_row.any():
            self.count_time_rows([seen.time_row])
            self._updater.update(seen, objective)
            self.model.store()
            self._usual = self._usual + (1 - _USUAL_DECAY) * seen.trust * (seen.time_row - self._usual)

    def count_time_rows(self, rows: Iterable[np.ndarray]) -> None:
        """Enters them in the penalties."""
        for row in rows if self.model.structure.is_penalised else ():
            if row.any():
                self.model.time_sums = self._updater.decay * self.model.time_sums + self.model.sums_of(row[None])

    def freeze(self) -> dict[str, Any]:
        model = self.model
        return {
            "factors": {model.structure.names[n]: model.spread(n) for n in model.spatial},
            "time_sums": model.time_sums,
            "usual": self._usual,
            "updater": self._updater.freeze(),
        }

    def thaw(self, frozen: dict[str, Any], time_rows: np.ndarray) -> None:
        """The model has the frozen factors already."""
        self._updater.thaw(frozen["updater"])
        self._usual = frozen["usual"]
        if "time_sums" in frozen:
            self.model.time_sums = frozen["time_sums"]
        else:
            self.count_time_rows([self._usual, *time_rows])
