"""Updates the factors by Adam, on a slice's loss and on what each method keeps of the past."""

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

# Of its column's mean size: an entry at zero has to move too.
_SMALLEST_REACH = 0.1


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
    """It sees the latest slice alone (after Mardani, Mateos and Giannakis, 2015)."""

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
        for seen in past:
            self._remember(seen)
        for n in self.model.free:
            self._keep_positive(n)
        self.model.moved()

    def update(self, seen: SolvedSlice, objective: Objective) -> None:
        model = self.model
        share, caution = self._begin(seen)
        self._grow()
        reaches = {n: self.options.rate * caution * self._size(n) for n in model.free}
        for step in range(self.options.steps):
            gradient = self._gradient(seen, objective, step)
            penalty = model.penalty()
            for n, (mean, mean_square, ages) in self._adam.items():
                factor, own, constraints = model.factors[n], gradient[model.layout.rows[n]], penalty.constraints[n]
                if constraints.smooth:
                    own += share * constraints.gradient(factor)
                ages += 1
                uphill, length = adam_step(mean, mean_square, own, ages)
                length *= reaches[n]
                length = constraints.steps(np.maximum(length, 1e-30)) if constraints.joint else length
                factor -= length * uphill
                self._keep_positive(n)
                if model.structure.factors[n].nonsmooth:
                    factor[:] = constraints.prox(factor, share * length)
            model.moved()
        model.set_time_row(seen.time_row)
        self._remember(seen)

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

    def _begin(self, seen: SolvedSlice) -> tuple[float, float]:
        """The share of the penalties that falls to this slice, and of the rate that its steps should take."""
        return 1.0, 1.0

    def _gradient(self, seen: SolvedSlice, objective: Objective, step: int) -> Array:
        return objective.loss_gradient(self.model.factors, self.model.free)

    def _remember(self, seen: SolvedSlice) -> None:
        pass

    def _grow(self) -> None:
        self._adam = {n: [self.model.extended(n, rows) for rows in own] for n, own in self._adam.items()}

    def _size(self, n: int) -> Array:
        """What the rate is a share of."""
        sizes = abs(self.model.factors[n])
        usual = self.model.column_means(sizes)
        return sizes + _SMALLEST_REACH * usual if self.model.structure.factors[n].positive else usual

    def _keep_positive(self, n: int) -> None:
        if self.model.structure.factors[n].positive:
            factor = self.model.factors[n]
            np.maximum(factor, FLOOR * self.model.column_means(factor), out=factor)


class _Windowed(OnlineSGD):
    """It keeps a reservoir: a random sample of the past, which leans to recent slices as the decay does."""

    def __init__(self, model: StreamModel, options: Any, key: int) -> None:
        super().__init__(model, options, key)
        self._kept: list[SolvedSlice] = []
        self._memory = 0.0
        """The decayed number of slices seen."""

    def to_record(self) -> AdamRecord:
        return replace(super().to_record(), reservoir=self._kept, effective_slices=self._memory)

    def restore(self, record: AdamRecord) -> None:
        super().restore(record)
        self._kept = record.reservoir
        self._memory = record.effective_slices

    def _remember(self, seen: SolvedSlice) -> None:
        size = self.options.window
        self._memory = self.options.decay * self._memory + 1
        if len(self._kept) < size:
            self._kept.append(seen)
        elif (place := int(self._uniform(seen.number) * max(self._memory, size))) < size:
            self._kept[place] = seen

    def _uniform(self, *counters: int) -> float:
        return (derive_key(self.key, *counters) >> 11) / 2**53


class OnlineGCP(_Windowed):
    """It keeps the model near what it was, at the window's time rows (Phipps, Johnson and Kolda, 2023)."""

    def _begin(self, seen: SolvedSlice) -> tuple[float, float]:
        self._old = {n: self.model.factors[n].copy() for n in self.model.spatial}
        times = np.zeros((self.model.rank, self.model.rank))
        for past in self._kept:
            times += self.options.decay ** (seen.number - past.number) * np.outer(past.time_row, past.time_row)
        self._times = 2 * self.options.history_weight * times
        return 1.0, 1.0

    def _gradient(self, seen: SolvedSlice, objective: Objective, step: int) -> Array:
        model, layout = self.model, self.model.layout
        gradient = super()._gradient(seen, objective, step)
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

    def _remember(self, seen: SolvedSlice) -> None:
        super()._remember(seen._replace(piece=None))


class Rehearsal(_Windowed):
    """Every other step is on a slice from the window, so that the past counts in the data's own loss."""

    def __init__(self, model: StreamModel, options: Any, key: int) -> None:
        super().__init__(model, options, key)
        self._objectives: dict[int, Objective] = {}

    @property
    def decay(self) -> float:
        return self.options.decay

    def _begin(self, seen: SolvedSlice) -> tuple[float, float]:
        return 1 / (self._memory + 1), seen.weight * (self._memory + 1) ** -0.5

    def _gradient(self, seen: SolvedSlice, objective: Objective, step: int) -> Array:
        slices = [past for past in self._kept if past.piece]
        if step % 2 and slices:
            seen = slices[int(self._uniform(seen.number, step) * len(slices))]
            if seen.number not in self._objectives and seen.piece:
                self._objectives[seen.number] = self.model.objective_of(seen.piece, derive_key(self.key, seen.number))
            objective = replace(self._objectives[seen.number], layout=self.model.layout)
        self.model.set_time_row(seen.time_row)
        return super()._gradient(seen, objective, step)

    def _remember(self, seen: SolvedSlice) -> None:
        # An odd slice would be rehearsed as if it were usual.
        if seen.weight > OUTLIER_WEIGHT:
            super()._remember(seen)
        kept = {past.number for past in self._kept}
        self._objectives = {number: objective for number, objective in self._objectives.items() if number in kept}
