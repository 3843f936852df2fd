"""Updates the factors by Adam, on a slice's loss and on what each method keeps of the past.

`online_gcp` and `online_sgd` depart from their papers in solving for the time row exactly, and in sampling only the
zeros, and only where those have no closed form.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from hpctensor.backends.hashing import derive_key
from hpctensor.objective.objective import Objective
from hpctensor.solvers.stochastic import adam_step
from hpctensor.streaming.methods.base import Updater
from hpctensor.streaming.model import FLOOR, OUTLIER_WEIGHT, SolvedSlice, StreamModel
from hpctensor.streaming.rows import Matrix
from hpctensor.tensor import Array

_SMALLEST_SIZE = 0.1
"""What is added to an entry's size, as a share of its column's mean, so that an entry at zero moves too."""


class AdamMoments(NamedTuple):
    """Adam's state for one factor."""

    mean: Matrix
    """The gradient's moving average: rows x rank."""
    mean_square: Matrix
    steps: Matrix
    """How many steps each row has taken: rows x 1."""


@dataclass(frozen=True)
class AdamRecord:
    """The state of a method that takes gradient steps."""

    moments: dict[str, AdamMoments]
    reservoir: list[SolvedSlice] = field(default_factory=list)
    effective_slices: float = 0.0
    """The sum of the decayed weights of all slices that were offered to the reservoir."""


class OnlineSGD(Updater):
    """Takes gradient steps on the latest slice alone (after Mardani, Mateos and Giannakis, 2015)."""

    def __init__(self, model: StreamModel, options: Any, key: int) -> None:
        super().__init__(model, options, key)
        self._adam = {
            n: [model.backend.zeros((len(model.stored[n]), width)) for width in (model.rank, model.rank, 1)]
            for n in model.free
        }
        """For each free factor, the mean gradient, its mean square, and the steps that each row has taken."""

    @property
    def decay(self) -> float:
        return 0.0

    def initialize(self, past: Sequence[SolvedSlice]) -> None:
        for solved in past:
            self._offer(solved)
        for n in self.model.free:
            self._keep_positive(n)
        self.model.invalidate()

    def update(self, solved: SolvedSlice, objective: Objective) -> None:
        model = self.model
        share, rate_factor = self._begin(solved)
        self._grow()
        rates = {n: self.options.rate * rate_factor * self._size(n) for n in model.free}
        for step in range(self.options.steps):
            gradient = self._gradient(solved, objective, step)
            penalty = model.penalty()
            for n, (mean, mean_square, ages) in self._adam.items():
                factor = model.factors[n]
                own = gradient[model.layout.rows[n]]
                constraints = penalty.constraints[n]
                if constraints.smooth:
                    own += share * constraints.gradient(factor)
                ages += 1
                direction, length = adam_step(mean, mean_square, own, ages)
                length *= rates[n]
                length = constraints.steps(np.maximum(length, 1e-30)) if constraints.joint else length
                factor -= length * direction
                self._keep_positive(n)
                if model.structure.factors[n].nonsmooth:
                    factor[:] = constraints.prox(factor, share * length)
            model.invalidate()
        model.set_time_row(solved.time_row)
        self._offer(solved)

    def to_record(self) -> AdamRecord:
        model = self.model
        self._grow()
        moments = {
            model.structure.names[n]: AdamMoments(*(model.distributed(n, rows) for rows in own))
            for n, own in self._adam.items()
        }
        return AdamRecord(moments)

    def restore(self, record: AdamRecord) -> None:
        model = self.model
        self._adam = {n: list(map(model.owned, record.moments[model.structure.names[n]])) for n in model.free}

    def _begin(self, solved: SolvedSlice) -> tuple[float, float]:
        """Prepares for a slice. Returns its share of the penalties, and the factor on the learning rate."""
        return 1.0, 1.0

    def _gradient(self, solved: SolvedSlice, objective: Objective, step: int) -> Array:
        """Returns the gradient for one of the slice's steps."""
        return objective.loss_gradient(self.model.factors, self.model.free)

    def _offer(self, solved: SolvedSlice) -> None:
        """Offers a slice to the method's memory."""
        pass

    def _grow(self) -> None:
        self._adam = {n: [self.model.extended(n, rows) for rows in own] for n, own in self._adam.items()}

    def _size(self, n: int) -> Array:
        """Returns the size of factor n's entries, in units of which the learning rate is given."""
        sizes = abs(self.model.factors[n])
        usual = self.model.column_means(sizes)
        return sizes + _SMALLEST_SIZE * usual if self.model.structure.factors[n].positive else usual

    def _keep_positive(self, n: int) -> None:
        if self.model.structure.factors[n].positive:
            factor = self.model.factors[n]
            np.maximum(factor, FLOOR * self.model.column_means(factor), out=factor)


class _WithReservoir(OnlineSGD):
    """Keeps a random sample of the past slices, by reservoir sampling that the decay biases to recent ones."""

    def __init__(self, model: StreamModel, options: Any, key: int) -> None:
        super().__init__(model, options, key)
        self._reservoir: list[SolvedSlice] = []
        self._effective_slices = 0.0
        """The sum of the decayed weights of the slices so far."""

    def to_record(self) -> AdamRecord:
        return replace(super().to_record(), reservoir=self._reservoir, effective_slices=self._effective_slices)

    def restore(self, record: AdamRecord) -> None:
        super().restore(record)
        self._reservoir = record.reservoir
        self._effective_slices = record.effective_slices

    def _offer(self, solved: SolvedSlice) -> None:
        size = self.options.window
        self._effective_slices = self.options.decay * self._effective_slices + 1
        if len(self._reservoir) < size:
            self._reservoir.append(solved)
        elif (place := int(self._uniform(solved.number) * max(self._effective_slices, size))) < size:
            self._reservoir[place] = solved

    def _uniform(self, *counters: int) -> float:
        return (derive_key(self.key, *counters) >> 11) / 2**53


class OnlineGCP(_WithReservoir):
    """Penalises changing the model at the reservoir's time rows (Phipps, Johnson and Kolda, 2023).

    To the slice's loss it adds history_weight * sum_h decay^(t - h) ||M(s_h) - M_old(s_h)||^2, where M(s) is the model
    of a slice with the time row s, and M_old has the factors from before slice t.
    """

    def _begin(self, solved: SolvedSlice) -> tuple[float, float]:
        self._old = {n: self.model.factors[n].copy() for n in self.model.spatial}
        times = np.zeros((self.model.rank, self.model.rank))
        for past in self._reservoir:
            times += self.options.decay ** (solved.number - past.number) * np.outer(past.time_row, past.time_row)
        self._times = 2 * self.options.history_weight * times
        return 1.0, 1.0

    def _gradient(self, solved: SolvedSlice, objective: Objective, step: int) -> Array:
        model = self.model
        layout = self.model.layout
        gradient = super()._gradient(solved, objective, step)
        own = [(side[n].T @ model.factors[n]).ravel() for n in model.spatial for side in (model.factors, self._old)]
        grams = dict(zip(model.spatial, layout.add_up(own).reshape(-1, 2, model.rank, model.rank), strict=True))
        mixes = np.zeros((len(layout.factors), 2, model.rank, model.rank))
        for tensor, modes in zip(model.tensors, layout.modes, strict=True):
            for n in modes:
                others = [grams[other] for other in modes if other not in (n, model.time)]
                mixes[n] += math.prod(others, start=tensor.weight * self._times)
        [mixes] = model.backend.to_device(mixes)
        for n in model.free:
            gradient[layout.rows[n]] += model.factors[n] @ mixes[n, 0] - self._old[n] @ mixes[n, 1]
        return gradient

    def _offer(self, solved: SolvedSlice) -> None:
        super()._offer(solved._replace(piece=None))


class Rehearsal(_WithReservoir):
    """Takes every other step on a slice from the reservoir (experience replay), so the past keeps its own loss."""

    def __init__(self, model: StreamModel, options: Any, key: int) -> None:
        super().__init__(model, options, key)
        self._objectives: dict[int, Objective] = {}

    @property
    def decay(self) -> float:
        return self.options.decay

    def _begin(self, solved: SolvedSlice) -> tuple[float, float]:
        return 1 / (self._effective_slices + 1), solved.weight * (self._effective_slices + 1) ** -0.5

    def _gradient(self, solved: SolvedSlice, objective: Objective, step: int) -> Array:
        slices = [past for past in self._reservoir if past.piece]
        if step % 2 and slices:
            solved = slices[int(self._uniform(solved.number, step) * len(slices))]
            if solved.number not in self._objectives and solved.piece:
                self._objectives[solved.number] = self.model.objective_of(
                    solved.piece, derive_key(self.key, solved.number)
                )
            objective = replace(self._objectives[solved.number], layout=self.model.layout)
        self.model.set_time_row(solved.time_row)
        return super()._gradient(solved, objective, step)

    def _offer(self, solved: SolvedSlice) -> None:
        # An odd slice would be rehearsed as if it were usual.
        if solved.weight > OUTLIER_WEIGHT:
            super()._offer(solved)
        kept = {past.number for past in self._reservoir}
        self._objectives = {number: objective for number, objective in self._objectives.items() if number in kept}
