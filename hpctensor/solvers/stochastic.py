"""Adam and plain SGD on sampled gradients, in epochs (Kolda and Hong, 2020). Bounds and corners are met by the prox.

One step of the solver is an epoch. An epoch that makes the objective worse is undone, and the rate falls.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from hpctensor.backends.hashing import derive_key
from hpctensor.cp.constraints import Constraints
from hpctensor.objective.objective import Objective, Point
from hpctensor.objective.sampling import Scheme
from hpctensor.options import Count, Positive, Word
from hpctensor.solvers.base import Frozen, Samples, SamplingOptions, Solver, State
from hpctensor.solvers.preconditioner import Preconditioner, row_scale
from hpctensor.tensor import Array

_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.999
_RATES_TO_TRY = 1.0, 0.3, 0.1, 0.03, 0.01
_RATE_CUT = 0.1
_CUTS_TO_CONVERGE, _CUTS_TO_GIVE_UP = 3, 12
# Sampling noise hides smaller gains than this share of the objective's height above its floor.
_SMALLEST_VISIBLE_GAIN = 1e-4


def adam_step(mean: Array, mean_square: Array, gradient: Array, steps: Array) -> tuple[Array, Array]:
    """Updates the moments in place (Kingma and Ba, 2015). Returns the direction uphill, and each entry's step."""
    mean += (1 - _MOMENTUM) * (gradient - mean)
    mean_square += (1 - _SQUARES_MOMENTUM) * (gradient * gradient - mean_square)
    size = np.sqrt(mean_square + float(np.finfo(mean.dtype).tiny))
    return mean / (1 - _MOMENTUM**steps), (1 - _SQUARES_MOMENTUM**steps) ** 0.5 / size


class _Options(SamplingOptions):
    sampling: Annotated[Scheme, Word] | None = Field(None, description="How zeros are told from the listed cells.")
    """`semi_stratified`, the default, draws any cell as a zero, and corrects for that at the listed ones. `stratified`,
    the default where cells are NaN, rejects draws that hit a listed cell. Both are unbiased."""
    nonzero_samples: Samples | None = Field(None, description="The listed cells drawn for each step and tensor.")
    """By default a twentieth of the nonzeros, but at least 10,000 and four for each row, over all processes."""
    epoch_steps: Count | None = Field(None, description="The steps between two measurements of the objective.")
    """They are 100 by default."""
    rate: Positive | None = Field(
        None, description="For Adam, a share of each row's size. For SGD, a share of a diagonal Newton step."
    )
    """By default it is the best of five short trials."""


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


class SGD(Solver):
    name = "sgd"
    Options = _Options
    is_stochastic = True
    tuned = ("rate",)

    @classmethod
    def defaults(cls, objective: Objective, rank: int) -> dict[str, Any]:
        stats = [term.data.stats for term in objective.terms]
        rows = sum(each.length for each in objective.layout.ownership)
        # Enough to outweigh a step's work on the factors, and to reach most rows.
        samples = min(max(max(each.listed for each in stats) // 20, 4 * rows, 10_000), 10**9)
        defaults: dict[str, Any] = {"nonzero_samples": samples, "epoch_steps": 100}
        if not any(each.zeros for each in stats):
            return defaults
        # Semi-stratified sampling subtracts missing cells, where nothing keeps the loss small.
        scheme = "stratified" if any(each.zeros and each.missing for each in stats) else "semi_stratified"
        return defaults | {"zero_samples": samples, "sampling": scheme}

    def tune(self, option: str, x: Array) -> float:
        """The rate that gains the most in a short trial."""
        state = self.start(x)
        steps = max(self.options.epoch_steps // 4, 1)
        values = [self._epoch(state.point, replace(state.memory, rate=rate), steps)[0].value for rate in _RATES_TO_TRY]
        # Of equals, and where all have diverged, the lowest rate wins.
        return min(zip(np.nan_to_num(values, nan=np.finfo(float).max).tolist(), _RATES_TO_TRY, strict=True))[1]

    def start(self, x: Array, memory: Frozen | None = None) -> State:
        point = self.objective.evaluate(x, with_gradient=False)
        if memory:
            return State(point, _Memory(**memory.arrays, **memory.facts))
        if any(factor.is_linked for factor in self.objective.layout.factors):
            point = self._smooth_start(point)
        return State(point, _Memory(np.zeros_like(x), np.zeros_like(x), 0, self.options.rate))

    def freeze(self, state: State) -> Frozen:
        facts = dict(vars(state.memory))
        return Frozen({name: facts.pop(name) for name in ("mean", "mean_square")}, facts)

    def step(self, state: State) -> State:
        point, before, tolerance = state.point, state.memory, self.options.tolerance
        trial, memory = self._epoch(point, before, self.options.epoch_steps)
        gain = point.value - trial.value if np.isfinite(trial.value) else -np.inf
        visible = max(tolerance, _SMALLEST_VISIBLE_GAIN) * (point.value - self.objective.floor)
        if gain < 0:
            trial, memory = point, replace(before, epochs=memory.epochs)
        if gain > visible:
            return State(trial, replace(memory, has_progressed=True))
        # Cuts of a rate that was too high or too low from the outset say nothing about convergence.
        settling = memory.has_progressed or (-gain <= visible and self.options.rate >= min(_RATES_TO_TRY))
        memory = replace(
            memory,
            rate=memory.rate * _RATE_CUT,
            cuts=memory.cuts + 1,
            settling_cuts=memory.settling_cuts + int(settling),
        )
        if tolerance and memory.settling_cuts >= _CUTS_TO_CONVERGE and -gain <= visible:
            return State(trial, memory, "converged")
        return State(trial, memory, "stalled" if tolerance and memory.cuts >= _CUTS_TO_GIVE_UP else None)

    def check_convergence(self, state: State, least_gain: float) -> State:
        """Epochs without gain only cut the rate; `step` says when that has gone far enough."""
        return state

    def sampled_gradient(self, x: Array, key: int) -> tuple[Array, Sequence[Constraints]]:
        terms = self.objective.terms
        scheme: Scheme = self.options.sampling or "stratified"
        nonzeros, zeros = self.options.nonzero_samples, self.options.zero_samples or 0
        samples = [
            term.sampler.gradient_sample(term.loss, scheme, nonzeros, zeros, derive_key(key, t))
            for t, term in enumerate(terms)
        ]
        drawn = sum(min(nonzeros, term.data.stats.listed) + zeros * (term.data.stats.zeros > 0) for term in terms)
        self.objective.work.passes += drawn / sum(term.data.stats.listed for term in terms)
        return self.objective.estimate_gradient(x, samples)

    def _epoch(self, point: Point, memory: _Memory, steps: int) -> tuple[Point, _Memory]:
        layout = self.objective.layout
        key = derive_key(self.seed, self.start_number)
        x = point.x.copy()
        memory = replace(memory, mean=memory.mean.copy(), mean_square=memory.mean_square.copy())
        preconditioner = self._preconditioner(point)
        reach = memory.rate * self._scale(point, preconditioner)
        with np.errstate(all="ignore"):
            for step in range(1, steps + 1):
                gradient, constraints = self.sampled_gradient(x, derive_key(key, memory.epochs, step))
                uphill, length = self._direction(gradient, memory, memory.steps + step)
                length = reach * length
                for rows, own in zip(layout.rows, constraints, strict=True):
                    if own.joint:
                        length[rows] = own.steps(np.maximum(length[rows], 1e-30))
                x -= self._smoothed(length * uphill, preconditioner)
                for factor, rows, own in zip(layout.factors, layout.rows, constraints, strict=True):
                    if factor.nonsmooth:
                        x[rows] = own.prox(x[rows], own.steps(length[rows]))
            trial = self.objective.evaluate(x, with_gradient=False)
        return trial, replace(memory, steps=memory.steps + steps, epochs=memory.epochs + 1)

    def _preconditioner(self, point: Point) -> Preconditioner:
        return Preconditioner(self.objective, point, row_scale(self.objective))

    def _smoothed(self, move: Array, preconditioner: Preconditioner) -> Array:
        layout, backend = self.objective.layout, self.objective.backend
        for n, link in preconditioner.links.items():
            [move[layout.rows[n]]] = backend.to_device(link.smoothed(backend.to_host(move[layout.rows[n]])))
        return move

    def _smooth_start(self, point: Point) -> Point:
        """A rough start pays so high a penalty that the first steps would wipe out its components."""
        layout = self.objective.layout
        x = self._smoothed(point.x.copy(), self._preconditioner(point))
        for factor, rows, own in zip(layout.factors, layout.rows, point.penalty.constraints, strict=True):
            if factor.is_linked and factor.sqrt_parametrized:
                x[rows] = np.sqrt(abs(x[rows] * point.x[rows]))
            elif factor.is_linked:
                x[rows] = own.where(lambda each: not each.is_penalty).prox(x[rows], 1.0)
        smoother = self.objective.evaluate(x, with_gradient=False)
        return smoother if smoother.value < point.value else point

    def _scale(self, point: Point, preconditioner: Preconditioner) -> Array:
        """What the rate is a share of."""
        scale = np.zeros_like(point.x)
        for segment in self.objective.layout.segments:
            diagonal = preconditioner.own_diagonal(segment)
            scale[segment.rows] = (diagonal > 0) / np.maximum(diagonal, 1e-30)
        if self.objective.layout.offsets:
            scale[self.objective.layout.offset_rows] = self.objective.offset_steps
        return scale

    def _direction(self, gradient: Array, memory: _Memory, steps: int) -> tuple[Array, Array]:
        return gradient, 1.0


class Adam(SGD):
    name = "adam"

    @classmethod
    def is_preferred(cls, objective: Objective, rank: int) -> bool:
        return any(term.path == "fixed sample" for term in objective.terms)

    def _scale(self, point: Point, preconditioner: Preconditioner) -> Array:
        scale = np.sqrt(np.square(point.x).mean(axis=1, keepdims=True))
        for placed in self.objective.layout.offsets:
            scale[placed.rows] = self.objective.terms[placed.tensor].model_variance ** 0.5
        return scale

    def _direction(self, gradient: Array, memory: _Memory, steps: int) -> tuple[Array, Array]:
        return adam_step(memory.mean, memory.mean_square, gradient, steps)
