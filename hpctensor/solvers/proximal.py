"""Lets a quasi-Newton method meet constraints of which only the prox is known.

The gradient is replaced by the gradient mapping `G = (x - prox(x - step g)) / step`, which is zero at a solution. Where
the constraint's active part stays the same, `G` is the gradient along it and `G - g` is the force that holds `x` there.
A trial point is `prox(x + direction + step (G - g))`: that force cancels the prox's own pull, so a direction along the
active part is followed exactly, and any other is brought back to it.
"""

from dataclasses import dataclass

import numpy as np

from hpctensor.backends.dense import dot
from hpctensor.cp.constraints import Constraints
from hpctensor.objective.objective import Objective, Point
from hpctensor.solvers.preconditioner import Preconditioner
from hpctensor.tensor import Array


@dataclass(frozen=True)
class _Mapped:
    rows: slice
    constraints: Constraints
    step: Array
    force: Array
    """How far the prox moves these rows, reversed."""


class GradientMapping:
    """At one point. It needs no communication, and changes only the factors that have a joint constraint."""

    def __init__(self, objective: Objective, point: Point, preconditioner: Preconditioner, caution: float) -> None:
        """Each entry's step is `caution` times its own Newton step, or as near to that as its constraint allows."""
        layout = objective.layout
        self._layout, self._point = layout, point
        self._factors: list[_Mapped] = []
        joint = [n for n, factor in enumerate(layout.factors) if factor.constraints.joint]
        self.gradient = point.gradient.copy() if joint else point.gradient
        for n in joint:
            rows, constraints = layout.rows[n], point.penalty.constraints[n]
            x, wanted = point.x[rows], np.zeros_like(point.x[rows])
            for segment in layout.segments_of[n]:
                within = slice(segment.rows.start - rows.start, segment.rows.stop - rows.start)
                wanted[within] = caution / np.maximum(preconditioner.diagonal(segment), 1e-30)
            step = constraints.steps(wanted)
            downhill = x - step * point.gradient[rows]
            target = constraints.prox(downhill.copy(), step)
            self.gradient[rows] = (x - target) / step
            self._factors.append(_Mapped(rows, constraints, step, downhill - target))

    def __bool__(self) -> bool:
        return bool(self._factors)

    def without_joint(self, gradient: Array) -> Array:
        gradient = gradient.copy()
        for each in self._factors:
            gradient[each.rows] = 0
        return gradient

    def make_plain(self, direction: Array) -> float:
        """Turns these factors' direction into that of a proximal gradient step, which is sure to lead downhill.

        Returns the slope along it. Collective.
        """
        slopes = []
        for each in self._factors:
            direction[each.rows] = -each.step * self.gradient[each.rows]
            slopes.append(dot(self._layout.backend, direction[each.rows], self.gradient[each.rows]))
        return float(self._layout.add_up([sum(slopes[1:], slopes[0])])[0])

    def project(self, x: Array, share: float) -> None:
        """Makes a trial point of one that lies this share of the way along a direction."""
        for each in self._factors:
            x[each.rows] = each.constraints.prox(x[each.rows] + share * each.force, share * each.step)
