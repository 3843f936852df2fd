"""Preconditioned L-BFGS on all the factors at once, with bounds and L1."""

from dataclasses import replace

import numpy as np

from hpctensor.backends.dense import dot, elementwise
from hpctensor.objective.coupled import Objective, Point
from hpctensor.objective.preconditioner import Preconditioner, row_scale
from hpctensor.solvers.base import Frozen, State
from hpctensor.solvers.history import History
from hpctensor.solvers.line_search import backtrack
from hpctensor.solvers.orthant import find_orthant
from hpctensor.solvers.revival import revive
from hpctensor.tensor import Array

# A promised gain within this many times the rounding error cannot be told from none.
_ROUNDING_MARGIN = 100


class LBFGS:
    def __init__(self, objective: Objective, memory: int) -> None:
        self.objective, self._memory = objective, memory
        self._row_scale = row_scale(objective)
        # Each factor's own Newton step would undo the whole error, so together they must share it.
        self._first_step = 1 / max(map(len, objective.layout.modes))

    def start(self, x: Array, memory: Frozen | None = None) -> State:
        history = History(
            len(memory.facts["cross"]) if memory else self._memory,
            x.size,
            self.objective.backend,
            self.objective.add_up,
        )
        if memory:
            history.thaw(memory)
        return State(self.objective.evaluate(x), history)

    def freeze(self, state: State) -> Frozen:
        return state.memory.freeze(state.point.x.shape)

    def step(self, state: State) -> State:
        point, history = state.point, state.memory
        better, slope = self._search(point, history)
        if better is None and len(history):
            history.clear()
            better, slope = self._search(point, history)
        if better is None:
            at_rounding_level = -slope <= _ROUNDING_MARGIN * self.objective.noise(point)
            return replace(state, status="converged" if at_rounding_level else "stalled")
        history.remember(point.x, better.x, point.gradient, better.gradient)
        return State(better, history)

    def judge(self, state: State, least_gain: float) -> State:
        preconditioner = Preconditioner(self.objective, state.point, self._row_scale)
        better = revive(self.objective, state.point, preconditioner, least_gain)
        if better is None:
            return replace(state, status="converged")
        state.memory.clear()
        return State(better, state.memory)

    def _search(self, point: Point, history: History) -> tuple[Point | None, float]:
        objective = self.objective
        preconditioner = Preconditioner(objective, point, self._row_scale)
        orthant = find_orthant(objective, point, preconditioner, self._first_step)
        if orthant is None:
            direction, slope = history.direction(point.gradient, preconditioner.apply, self._first_step)
        else:
            direction, slope = history.direction(orthant.gradient, preconditioner.apply, self._first_step, orthant.free)
            held = point.x * ~orthant.free
            direction -= held
            slope -= objective.add_up([dot(objective.backend, orthant.gradient, held)])[0]

        def evaluate(step: float) -> Point:
            x, move = objective.backend.zeros(point.x.shape), direction if step == 1 else float(step) * direction
            elementwise(objective.backend, np.add, point.x, move, x)
            if orthant is not None:
                orthant.project(x)
            return objective.evaluate(x)

        return backtrack(evaluate, point.value, slope, objective.noise(point)), slope
