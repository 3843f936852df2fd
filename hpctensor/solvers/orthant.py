"""Nonnegativity and L1 as one thing: a step may bring a variable to zero, but not across it (OWL-QN)."""

from dataclasses import dataclass

import numpy as np

from hpctensor.objective.coupled import Objective, Point
from hpctensor.objective.preconditioner import Preconditioner
from hpctensor.tensor import Array


@dataclass(frozen=True)
class Orthant:
    gradient: Array
    """The steepest slope that can be followed: zero where a variable rests at zero."""
    free: Array
    """False for variables at zero, or so close to it and so pressed that they go straight there."""
    signs: Array
    """The sign that each variable keeps, or 0 where it may take either."""

    def project(self, x: Array) -> None:
        x *= x * self.signs >= 0


def find_orthant(objective: Objective, point: Point, preconditioner: Preconditioner, caution: float) -> Orthant | None:
    """A variable is held if `caution` times its own Newton step would take it to zero."""
    layout = objective.layout
    if not any(factor.bounded or factor.kinked for factor in layout.factors):
        return None
    orthant = Orthant(point.gradient.copy(), np.ones_like(point.x, dtype=bool), np.zeros_like(point.x))
    for number, segment in enumerate(layout.segments):
        factor, rows = layout.factors[segment.factor], segment.rows
        x, g = point.x[rows], point.gradient[rows]
        if factor.bounded:
            g, signs = np.where(x > 0, g, np.minimum(g, 0)), 1
        elif factor.kinked:
            l1 = objective.on_device(point.penalty.l1[segment.factor])
            g = np.where(x != 0, g + l1 * np.sign(x), np.sign(g) * np.maximum(abs(g) - l1, 0))
            signs = np.sign(np.where(x != 0, x, -g))
        else:
            continue
        orthant.gradient[rows], orthant.signs[rows] = g, signs
        orthant.free[rows] = abs(x) * preconditioner.diagonal(number) > caution * signs * g
    return orthant
