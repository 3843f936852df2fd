"""Judges convergence in the factors themselves, where the unknowns are their square roots.

Near zero a root has next to no slope, however much its entry would gain by growing.
"""

import numpy as np

from hpctensor.backends.dense import dot
from hpctensor.objective.coupled import Objective, Point
from hpctensor.objective.preconditioner import Preconditioner
from hpctensor.solvers.line_search import backtrack

# Of what an entry would be if its row were shared evenly among the components.
_NEAR_ZERO, _LONGEST_STEP = 0.01, 0.1


def revive(objective: Objective, point: Point, preconditioner: Preconditioner, least_gain: float) -> Point | None:
    """A step that lifts such entries, if it gains at least so much."""
    layout = objective.layout
    if not any(factor.rooted for factor in layout.factors):
        return None
    lift, gradient = np.zeros_like(point.x), np.zeros_like(point.x)
    for number, segment in enumerate(layout.segments):
        if layout.factors[segment.factor].rooted:
            roots, sums = point.x[segment.rows], point.moments.of(segment.factor)[-1]
            sums = objective.on_device(np.where(sums > 0, sums, 1))
            even = (roots * roots / sums).mean(axis=1, keepdims=True) * sums
            gradient[segment.rows] = point.gradient[segment.rows] / np.where(roots == 0, 1, 2 * roots)
            pull = np.clip(-4 * gradient[segment.rows] / preconditioner.diagonal(number), 0, 1)
            lift[segment.rows] = _LONGEST_STEP * pull * even * (roots * roots < _NEAR_ZERO * even)

    def evaluate(step: float) -> Point:
        lifted = np.copysign(np.sqrt(point.x * point.x + float(step) * lift), point.x)
        return objective.evaluate(np.where(lift > 0, lifted, point.x))

    slope = objective.add_up([dot(objective.backend, gradient, lift)])[0]
    better = backtrack(evaluate, point.value, slope, least_gain)
    return better if better is not None and point.value - better.value > least_gain else None
