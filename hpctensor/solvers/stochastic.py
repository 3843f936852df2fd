"""Adam and plain SGD on sampled gradients, in epochs (Kolda and Hong, 2020).

One step of the solver is an epoch. An epoch that makes the objective worse is undone, and the rate falls.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from hpctensor.backends.hashing import derive_key
from hpctensor.objective.coupled import Objective, Point
from hpctensor.objective.preconditioner import Preconditioner, row_scale
from hpctensor.objective.sampling import Sampler, Scheme
from hpctensor.solvers.base import Frozen, State
from hpctensor.tensor import Array

_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.999
_RATES_TO_TRY = 1.0, 0.3, 0.1, 0.03, 0.01
_RATE_CUT = 0.1
_CUTS_TO_CONVERGE, _CUTS_TO_GIVE_UP = 3, 12
# Sampling noise hides smaller gains than this share of the objective's height above its floor.
_SMALLEST_VISIBLE_GAIN = 1e-4


@dataclass(frozen=True)
class Schedule:
    method: Literal["adam", "sgd"]
    tolerance: float
    epoch_steps: int
    nonzero_samples: int
    zero_samples: int = 0
    sampling: Scheme = "stratified"
    rate: float = 0.0
    """For Adam, a share of each row's size. For SGD, a share of a diagonal Newton step."""


@dataclass(frozen=True)
class _Memory:
    mean: Array
    mean_square: Array
    steps: int
    rate: float
    epochs: int = 0
    cuts: int = 0
    settling_cuts: int = 0
    has_progressed: bool = False


class Stochastic:
    def __init__(self, objective: Objective, samplers: Sequence[Sampler], schedule: Schedule, key: int) -> None:
        self.objective, self.schedule, self._samplers, self._key = objective, schedule, samplers, key
        self._row_scale = row_scale(objective)
        listed = [term.data.totals.listed for term in objective.terms]
        drawn = [
            min(schedule.nonzero_samples, term.data.totals.listed)
            + schedule.zero_samples * (term.data.totals.zeros > 0)
            for term in objective.terms
        ]
        self._passes_per_step = sum(drawn) / sum(listed)

    def start(self, x: Array, memory: Frozen | None = None) -> State:
        point = self.objective.evaluate(x, with_gradient=False)
        if memory:
            return State(point, _Memory(**memory.arrays, **memory.facts))
        return State(point, _Memory(np.zeros_like(x), np.zeros_like(x), 0, self.schedule.rate))

    def freeze(self, state: State) -> Frozen:
        facts = dict(vars(state.memory))
        return Frozen({name: facts.pop(name) for name in ("mean", "mean_square")}, facts)

    def step(self, state: State) -> State:
        point, before = state.point, state.memory
        trial, memory = self._epoch(point, before, self.schedule.epoch_steps)
        gain = point.value - trial.value if np.isfinite(trial.value) else -np.inf
        visible = max(self.schedule.tolerance, _SMALLEST_VISIBLE_GAIN) * (point.value - self.objective.floor)
        if gain < 0:
            trial, memory = point, replace(before, epochs=memory.epochs)
        if gain > visible:
            return State(trial, replace(memory, has_progressed=True))
        # Cuts of a rate that was too high or too low from the outset say nothing about convergence.
        settling = memory.has_progressed or (-gain <= visible and self.schedule.rate >= min(_RATES_TO_TRY))
        memory = replace(
            memory,
            rate=memory.rate * _RATE_CUT,
            cuts=memory.cuts + 1,
            settling_cuts=memory.settling_cuts + int(settling),
        )
        if self.schedule.tolerance and memory.settling_cuts >= _CUTS_TO_CONVERGE and -gain <= visible:
            return State(trial, memory, "converged")
        return State(trial, memory, "stalled" if self.schedule.tolerance and memory.cuts >= _CUTS_TO_GIVE_UP else None)

    def judge(self, state: State, least_gain: float) -> State:
        """Epochs without gain only cut the rate; `step` says when that has gone far enough."""
        return state

    def best_rate(self, x: Array) -> float:
        """The rate that gains the most in a short trial."""
        state, steps = self.start(x), max(self.schedule.epoch_steps // 4, 1)
        values = [self._epoch(state.point, replace(state.memory, rate=rate), steps)[0].value for rate in _RATES_TO_TRY]
        # Of equals, and where all have diverged, the lowest rate wins.
        return min(zip(np.nan_to_num(values, nan=np.finfo(float).max).tolist(), _RATES_TO_TRY, strict=True))[1]

    def _epoch(self, point: Point, memory: _Memory, steps: int) -> tuple[Point, _Memory]:
        layout, adam = self.objective.layout, self.schedule.method == "adam"
        x, mean, mean_square = point.x.copy(), memory.mean.copy(), memory.mean_square.copy()
        reach = memory.rate * (np.sqrt(np.square(x).mean(axis=1, keepdims=True)) if adam else self._newton_scale(point))
        tiny = float(np.finfo(x.dtype).tiny)
        with np.errstate(all="ignore"):
            for step in range(1, steps + 1):
                g = self.sampled_gradient(x, derive_key(self._key, memory.epochs, step))
                if adam:
                    mean += (1 - _MOMENTUM) * (g - mean)
                    mean_square += (1 - _SQUARES_MOMENTUM) * (g * g - mean_square)
                    t = memory.steps + step
                    unbias = (1 - _SQUARES_MOMENTUM**t) ** 0.5 / (1 - _MOMENTUM**t)
                    g = unbias * mean / np.sqrt(mean_square + tiny)
                x -= reach * g
                for factor, rows in zip(layout.factors, layout.rows, strict=True):
                    if factor.bounded:
                        np.maximum(x[rows], 0, out=x[rows])
            trial = self.objective.evaluate(x, with_gradient=False)
        return trial, replace(
            memory, mean=mean, mean_square=mean_square, steps=memory.steps + steps, epochs=memory.epochs + 1
        )

    def sampled_gradient(self, x: Array, key: int) -> Array:
        plan = self.schedule
        samples = [
            sampler.gradient_sample(
                term.loss, plan.sampling, plan.nonzero_samples, plan.zero_samples, derive_key(key, t)
            )
            for t, (term, sampler) in enumerate(zip(self.objective.terms, self._samplers, strict=True))
        ]
        return self.objective.estimate_gradient(x, samples, self._passes_per_step)

    def _newton_scale(self, point: Point) -> Array:
        preconditioner, scale = Preconditioner(self.objective, point, self._row_scale), np.zeros_like(point.x)
        for number, segment in enumerate(self.objective.layout.segments):
            diagonal = preconditioner.diagonal(number)
            scale[segment.rows] = (diagonal > 0) / np.maximum(diagonal, 1e-30)
        return scale
