"""Preconditioned L-BFGS on all the factors at once. Bounds and corners are met as in OWL-QN (Andrew and Gao, 2007).

For a positive model the unknowns are the factors' square roots. A square root near zero has next to no slope, so a step
in the factors themselves is tried before the descent counts as converged.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from hpctensor.backends.base import Backend
from hpctensor.backends.dense import dot
from hpctensor.cp.constraints import Piece
from hpctensor.objective.objective import Objective, Point
from hpctensor.options import Count, Word
from hpctensor.solvers.base import Frozen, SamplingOptions, Solver, State
from hpctensor.solvers.preconditioner import Preconditioner, row_scale
from hpctensor.solvers.proximal import GradientMapping
from hpctensor.solvers.two_loop import CurvaturePairs
from hpctensor.tensor import Array

DEFAULT_MEMORY = 5
UNKNOWNS_WORTH_A_CALL = 2**14
"""For each process. Up to so many, preconditioning every remembered change takes less than a second reduction."""
# Where the unknowns outnumber the nonzeros, and fill the cache, the remembered vectors cost more than the pass.
_SHORT_MEMORY, _UNKNOWNS_IN_CACHE = 3, 2**20
# A promised gain within this many times the rounding error cannot be told from none.
_ROUNDING_MARGIN = 100
_SUFFICIENT_DECREASE = 1e-4
_MOST_TRIALS, _TRIALS_BEFORE_A_PLAIN_STEP = 30, 5
# Of what an entry would be if its row were shared evenly among the components.
_NEAR_ZERO, _LONGEST_LIFT = 0.01, 0.1
# Of an entry's value. A positive model's loss can be infinite at zero, so only the prox or the active set leads there.
# Under a prior, an entry that came near zero would throw the next step far off.
_DEEPEST_FALL = 0.4
_PATIENCE = 10
# Of the objective's height above its floor.
_NEGLIGIBLE_GAIN = 1e-3


class _Options(SamplingOptions):
    memory: Annotated[Count, Field(le=100)] | None = Field(None, description="The steps that L-BFGS remembers.")
    """By default 5, or 3 where the unknowns number over a million, and more than the nonzeros."""
    zeros: Annotated[Literal["all", "sample"], Word] | None = Field(
        None, description="Whether zeros that have no closed form are all summed, or sampled once."
    )
    """A fit could learn a fixed sample, so it is judged on a second one, and keeps its best point by that."""


class _Surroundings(NamedTuple):
    point: Point
    preconditioner: Preconditioner
    mapping: GradientMapping


class LBFGS(Solver):
    name = "lbfgs"
    Options = _Options
    warm_sweeps = 4

    def __init__(self, objective: Objective, options: _Options, seed: int = 0, start: int = 0) -> None:
        super().__init__(objective, options, seed, start)
        self._row_scale = row_scale(objective)
        self._latest: _Surroundings | None = None
        layout = objective.layout
        # Each factor's own Newton step would undo the whole error, so together they must share it.
        self._first_step = 1 / max(sum(not layout.factors[n].is_fixed for n in modes) for modes in layout.modes)

    @classmethod
    def create(cls, objective: Objective, options: _Options, seed: int, start: int) -> Solver:
        return (_Validated if options.zero_samples else cls)(objective, options, seed, start)

    @classmethod
    def defaults(cls, objective: Objective, rank: int) -> dict[str, Any]:
        unknowns = rank * sum(each.length for each in objective.layout.ownership)
        is_long = unknowns > max(sum(term.data.stats.listed for term in objective.terms), _UNKNOWNS_IN_CACHE)
        defaults: dict[str, Any] = {"memory": _SHORT_MEMORY if is_long else DEFAULT_MEMORY}
        paths = {term.path for term in objective.terms}
        if "fixed sample" in paths:
            return defaults | {"zeros": "sample", "zero_samples": objective.fixed_sample_size}
        return defaults | ({"zeros": "all"} if "all cells" in paths else {})

    def start(self, x: Array, memory: Frozen | None = None) -> State:
        size = len(memory.facts["cross"]) if memory else self.options.memory
        layout = self.objective.layout
        is_short = sum(layout.row_counts) * x.shape[1] <= UNKNOWNS_WORTH_A_CALL * layout.comm.size
        pairs = CurvaturePairs(size, x.size, layout.backend, layout.comm, is_short)
        if memory:
            pairs.thaw(memory)
        return State(self.objective.evaluate(x), pairs)

    def freeze(self, state: State) -> Frozen:
        return state.memory.freeze(state.point.x.shape)

    def step(self, state: State) -> State:
        point, pairs = state.point, state.memory
        here = self._surroundings(point)
        better, slope = self._search(here, pairs)
        if better is None and len(pairs):
            pairs.clear()
            better, slope = self._search(here, pairs)
        if better is None:
            at_rounding_level = -slope <= _ROUNDING_MARGIN * self.objective.noise(point)
            return replace(state, status="converged" if at_rounding_level else "stalled")
        gradient = self._surroundings(better).mapping.gradient if here.mapping else better.gradient
        pairs.remember(point.x, better.x, here.mapping.gradient, gradient)
        return State(better, pairs)

    def check_convergence(self, state: State, least_gain: float) -> State:
        if (better := self._escape_zeros(state.point, least_gain)) is None:
            return replace(state, status="converged")
        state.memory.clear()
        return State(better, state.memory)

    def _surroundings(self, point: Point) -> _Surroundings:
        """Under a joint constraint they are needed at the end of one step and the start of the next, and so kept."""
        if self._latest and self._latest.point is point:
            return self._latest
        preconditioner = Preconditioner(self.objective, point, self._row_scale)
        mapping = GradientMapping(self.objective, point, preconditioner, self._first_step)
        found = _Surroundings(point, preconditioner, mapping)
        self._latest = found if mapping else None
        return found

    def _search(self, here: _Surroundings, pairs: CurvaturePairs) -> tuple[Point | None, float]:
        objective, (point, preconditioner, mapping) = self.objective, here
        active = _active_set(objective, here, self._first_step)
        is_plain = mapping and not len(pairs)
        gradient = mapping.without_joint(active.gradient) if is_plain else active.gradient
        direction, slope = pairs.direction(gradient, preconditioner, self._first_step, active.free, active.held)
        slope += mapping.make_plain(direction) if is_plain else 0

        def evaluate(step: float) -> Point:
            x = objective.backend.empty(point.x.shape)
            for factor, rows in zip(objective.layout.factors, objective.layout.rows, strict=True):
                is_kept_up = factor.positive and (factor.nonsmooth or factor.is_about_mean) and not is_plain
                fall = is_kept_up * _DEEPEST_FALL ** (0.5 if factor.sqrt_parametrized else 1)
                free = None if active.free is None else active.free[rows]
                _move(objective.backend, x[rows], point.x[rows], float(step), direction[rows], fall, free)
            if objective.layout.offsets:
                rows = objective.layout.offset_rows
                _move(objective.backend, x[rows], point.x[rows], float(step), direction[rows], 0, None)
            active.project(x)
            mapping.project(x, float(step))
            return objective.evaluate(x)

        trials = _TRIALS_BEFORE_A_PLAIN_STEP if mapping and not is_plain else _MOST_TRIALS
        return _backtrack(evaluate, point.value, slope, objective.noise(point), trials), slope

    def _escape_zeros(self, point: Point, least_gain: float) -> Point | None:
        """A step in the factors themselves, if it gains at least so much.

        Near zero a square root has next to no slope, however much its entry would gain by growing.
        """
        objective, layout = self.objective, self.objective.layout
        if not (segments := [s for s in layout.segments if layout.factors[s.factor].sqrt_parametrized]):
            return None
        preconditioner = Preconditioner(objective, point, self._row_scale)
        lift, gradient = np.zeros_like(point.x), np.zeros_like(point.x)
        column_sums = np.array([point.moments.of(segment.factor)[-1] for segment in segments])
        for segment, sums in zip(
            segments, *layout.backend.to_device(np.where(column_sums > 0, column_sums, 1)), strict=True
        ):
            roots = point.x[segment.rows]
            even = (roots * roots / sums).mean(axis=1, keepdims=True) * sums
            gradient[segment.rows] = point.gradient[segment.rows] / np.where(roots == 0, 1, 2 * roots)
            pull = np.clip(-4 * gradient[segment.rows] / preconditioner.diagonal(segment), 0, 1)
            lift[segment.rows] = _LONGEST_LIFT * pull * even * (roots * roots < _NEAR_ZERO * even)

        def evaluate(step: float) -> Point:
            lifted = np.copysign(np.sqrt(point.x * point.x + float(step) * lift), point.x)
            return objective.evaluate(np.where(lift > 0, lifted, point.x))

        slope = layout.add_up([dot(objective.backend, gradient, lift)])[0]
        better = _backtrack(evaluate, point.value, slope, least_gain)
        return better if better is not None and point.value - better.value > least_gain else None


class _Validated(Solver):
    """L-BFGS on a fixed sample of the zeros, judged on another.

    Left alone it would learn the sample: the model can grow without limit at the cells that were not drawn. So the
    state is the best point by the other sample, with the learner's state and its values since.
    """

    def __init__(self, objective: Objective, options: _Options, seed: int, start: int) -> None:
        super().__init__(objective, options, seed, start)
        self._learner = LBFGS(objective.resampled(options.zero_samples, seed, draw=1), options)

    def start(self, x: Array, memory: Frozen | None = None) -> State:
        learning = self._learner.start(memory.arrays["learner"] if memory else x, memory)
        since_best = memory.facts["since_best"] if memory else [learning.point.value]
        return State(self.objective.evaluate(x, with_gradient=False), (learning, since_best))

    def freeze(self, state: State) -> Frozen:
        learning, since_best = state.memory
        frozen = self._learner.freeze(learning)
        return Frozen(frozen.arrays | {"learner": learning.point.x}, frozen.facts | {"since_best": since_best})

    def step(self, state: State) -> State:
        learning, since_best = state.memory
        learning = self._learner.step(learning)
        trial = self.objective.evaluate(learning.point.x, with_gradient=False)
        if trial.value < state.point.value:
            return State(trial, (learning, [learning.point.value]), learning.status)
        state = State(state.point, (learning, [*since_best, learning.point.value]))
        if len(since_best) < _PATIENCE and not learning.status:
            return state
        settled = since_best[0] - learning.point.value <= _NEGLIGIBLE_GAIN * (state.point.value - self.objective.floor)
        return replace(state, status="converged" if settled and learning.status != "stalled" else "stalled")

    def check_convergence(self, state: State, least_gain: float) -> State:
        return replace(state, status="converged") if len(state.memory[1]) == 1 else state


def _move(backend: Backend, x: Array, start: Array, step: float, direction: Array, fall: float, free: Array) -> None:
    """Sets `x`. With a `fall`, no unknown that is free ends below that share of its start."""

    def of_piece(part: slice) -> None:
        np.add(start[part], direction[part] if step == 1 else step * direction[part], out=x[part])
        if fall:
            np.maximum(x[part], fall * (start[part] if free is None else start[part] * free[part]), out=x[part])

    backend.over_pieces(of_piece, *x.shape)


def _backtrack(
    evaluate: Callable[[float], Point], value: float, slope: float, noise: float, trials: int = _MOST_TRIALS
) -> Point | None:
    """Armijo's line search. It tries a whole step first, and gives up when the gain to be had is lost in rounding."""
    step = 1.0
    for _ in range(trials):
        if not -step * slope > noise:
            break
        with np.errstate(all="ignore"):
            trial = evaluate(step)
        finite = np.isfinite(trial.value) and np.isfinite(trial.moments.table).all()
        if finite and trial.value <= value + _SUFFICIENT_DECREASE * step * slope:
            return trial
        # The minimum of the parabola through what is known, kept within sensible limits.
        shrink = -step * slope / (2 * (trial.value - value - step * slope)) if finite else 0.0
        step *= min(max(shrink, 0.1), 0.5)
    return None


@dataclass(frozen=True)
class _ActiveSet:
    """A step may bring a variable to the end of its smooth piece, but not across it."""

    gradient: Array
    """The steepest slope that can be followed: zero where a variable rests against an end."""
    free: Array | None = None
    """False for variables at an end, or so close to it and so pressed that they go straight there."""
    held: Array | None = None
    """How far those lie from their end."""
    pieces: tuple[tuple[slice, Piece], ...] = ()

    def project(self, x: Array) -> None:
        for rows, piece in self.pieces:
            for end, within in ((piece.low, np.maximum), (piece.high, np.minimum)):
                if end is not None:
                    within(x[rows], end, out=x[rows])


def _active_set(objective: Objective, here: _Surroundings, caution: float) -> _ActiveSet:
    """A variable is held if `caution` times its own Newton step would take it to the end of its piece."""
    layout, (point, preconditioner, mapping) = objective.layout, here
    has_pieces = [factor.nonsmooth and not factor.constraints.joint for factor in layout.factors]
    if not (segments := [segment for segment in layout.segments if has_pieces[segment.factor]]):
        return _ActiveSet(mapping.gradient)
    gradient = mapping.gradient.copy()
    free = np.ones_like(point.x, dtype=bool)
    held = np.zeros_like(point.x)
    pieces = []
    for segment in segments:
        x, g = point.x[segment.rows], gradient[segment.rows]
        piece = point.penalty.constraints[segment.factor].piece(x, g)
        g += piece.slope
        reach = preconditioner.diagonal(segment) / caution
        for end, reaches in ((piece.low, np.less_equal), (piece.high, np.greater_equal)):
            if end is not None:
                distance = x - end
                with np.errstate(invalid="ignore"):
                    is_pressed = reaches(distance * reach, g)
                free[segment.rows] &= ~is_pressed
                held[segment.rows] += np.where(is_pressed, distance, 0)
                g *= ~(is_pressed & (distance == 0))
        pieces.append((segment.rows, piece))
    return _ActiveSet(gradient, free, held, tuple(pieces))
