"""Damped Gauss-Newton (Levenberg-Marquardt), for least squares with no missing cells, bounds or L1."""

from dataclasses import replace

import numpy as np

from hpctensor.backends.dense import add_products
from hpctensor.objective.coupled import Objective, Point
from hpctensor.objective.curvature import Curvature
from hpctensor.solvers.base import Frozen, State
from hpctensor.tensor import Array

_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 0.1, 1e-9, 1e12
_INNER_TOLERANCE = 1e-2
# A rough step will do while there is damping. Without, it is a swamp or a close fit, and accuracy pays.
_INNER_STEPS, _INNER_STEPS_UNDAMPED, _NEXT_TO_NO_DAMPING = 10, 30, 1e-4


class GaussNewton:
    """Its memory is the damping, as a share of the Hessian's diagonal."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def start(self, x: Array, memory: Frozen | None = None) -> State:
        return State(self.objective.evaluate(x), (memory.facts if memory else {}).get("damping", _FIRST_DAMPING))

    def freeze(self, state: State) -> Frozen:
        return Frozen({}, {"damping": state.memory})

    def step(self, state: State) -> State:
        point, damping, growth = state.point, state.memory, 4.0
        curvature = Curvature(self.objective, point)
        while damping < _MOST_DAMPING:
            step = _conjugate_gradients(curvature, damping)
            promised = -curvature.dot(step, curvature.gradient + curvature.times(step) / 2)
            if not promised > self.objective.noise(point):
                return replace(state, status="converged")
            with np.errstate(all="ignore"):
                trial = self.objective.evaluate(self._moved(point, step))
            if (kept := (point.value - trial.value) / promised) > 0:
                # Nielsen's rule: the better the promise is kept, the less damping.
                return State(trial, max(damping * max(1 / 3, 1 - (2 * kept - 1) ** 3), _LEAST_DAMPING))
            damping, growth = damping * growth, 2 * growth
        return replace(state, status="stalled")

    def judge(self, state: State, least_gain: float) -> State:
        return replace(state, status="converged")

    def _moved(self, point: Point, step: np.ndarray) -> Array:
        objective, rank = self.objective, point.x.shape[1]
        x, layout = objective.backend.zeros(point.x.shape), objective.layout
        for segment, (of_x, of_gradient) in zip(layout.segments, step.reshape(-1, 2, rank, rank), strict=True):
            rows, matrices = segment.rows, map(objective.on_device, (of_x + np.eye(rank), of_gradient))
            add_products(objective.backend, x[rows], *zip((point.x[rows], point.gradient[rows]), matrices, strict=True))
        return x


def _conjugate_gradients(curvature: Curvature, damping: float) -> np.ndarray:
    """Preconditioned by each factor's own block."""
    inverses, residual = curvature.block_inverses(damping), -curvature.gradient
    step, direction = np.zeros_like(residual), residual @ inverses
    first = size = curvature.dot(residual, direction)
    for _ in range(_INNER_STEPS if damping > _NEXT_TO_NO_DAMPING else _INNER_STEPS_UNDAMPED):
        product = curvature.times(direction, damping)
        if not (size > _INNER_TOLERANCE**2 * first and (bend := curvature.dot(direction, product)) > 0):
            break
        step, residual = step + size / bend * direction, residual - size / bend * product
        preconditioned, earlier = residual @ inverses, size
        size = curvature.dot(residual, preconditioned)
        direction = preconditioned + size / earlier * direction
    return step
