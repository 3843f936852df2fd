"""A slice's time row, with the other factors fixed: projected Newton steps on `rank` unknowns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpctensor.objective.preconditioner import damped_inverse
from hpctensor.streaming.basis import Basis
from hpctensor.streaming.terms import Term

_MOST_STEPS, _MOST_TRIALS = 60, 25
_TOLERANCE = 1e-9
_DIFFERENCE = 1e-5
# In usual time rows: how far a step may go where the loss has next to no curvature.
_REACH = 10


class _Quadratic(NamedTuple):
    value: float
    gradient: np.ndarray
    hessian: np.ndarray


def solve_time_row(terms: Sequence[Term], usual: np.ndarray, nonnegative: bool, basis: Basis) -> np.ndarray:
    """Starts from `usual`. Collective."""
    if all(not term.count and (term.member.absent == "missing" or term.member.loss.favours_zero) for term in terms):
        return np.zeros_like(usual)
    loss, row = _SliceLoss(terms, basis), usual
    here = loss.at(row)
    least_gain = _TOLERANCE * (row @ here.hessian @ row + abs(row) @ abs(here.gradient))
    for _ in range(_MOST_STEPS):
        signs = np.ones_like(row) if nonnegative else np.sign(np.where(row != 0, row, -here.gradient)) * (basis.l1 > 0)
        gradient = here.gradient + basis.l1 * signs
        # Those that their own Newton step would take to zero go straight there.
        free = (signs == 0) | (abs(row) * here.hessian.diagonal() > signs * gradient)
        damping = np.diag(abs(gradient) / (_REACH * (abs(usual).max() + abs(row))))
        direction = -row
        direction[free] = -damped_inverse((here.hessian + damping)[np.ix_(free, free)], 1e-12) @ gradient[free]
        for trial in range(_MOST_TRIALS):
            moved = row + direction / 2**trial
            moved *= moved * signs >= 0
            if -gradient @ direction / 2**trial <= least_gain:
                return row if trial else moved
            if (there := loss.at(moved)).value < here.value:
                break
        else:
            break
        row, here = moved, there
    return row


class _SliceLoss:
    def __init__(self, terms: Sequence[Term], basis: Basis) -> None:
        self._basis, rank = basis, len(terms[0].member.signs)
        self._quadratic, self._linear = 2 * basis.ridge * np.eye(rank), np.zeros(rank)
        self._parts = []
        for term in terms:
            member = term.member
            for cells, integrand in ((term.listed, member.at_listed), (term.zeros, member.loss.weighted_zero)):
                if len(cells):
                    self._parts.append((member, term.design(cells), cells.values, integrand))
            if member.zero_sum == "squares":
                self._quadratic += 2 * member.weight * basis.moments(member)[0]
            elif member.zero_sum:
                self._linear += member.weight * basis.moments(member)[1]

    def at(self, row: np.ndarray) -> _Quadratic:
        """Where the loss is concave in a cell, that cell adds nothing to the Hessian."""
        basis, rank = self._basis, len(row)
        sums, on_device = basis.backend.xp.zeros((rank + 2, rank)), basis.backend.xp.asarray(row)
        with np.errstate(all="ignore"):
            for member, design, x, integrand in self._parts:
                m = design @ on_device
                step = _DIFFERENCE * (m + member.loss.epsilon if member.loss.nonnegative else abs(m) + member.typical)
                slope = integrand.slope(x, m)
                curvature = (integrand.slope(x, m + step) - slope) / step
                curvature = curvature if member.zero_sum else np.maximum(curvature, 0)
                sums[0, 0] += member.weight * integrand.value(x, m).sum()  # type: ignore[misc]
                sums[1] += member.weight * (slope @ design)
                sums[2:] += member.weight * ((design.T * curvature) @ design)
        sums = basis.comm.sum(basis.backend.to_host(sums))
        value = sums[0, 0] + (self._quadratic @ row / 2 + self._linear) @ row + basis.l1 * abs(row).sum()
        return _Quadratic(value, sums[1] + self._quadratic @ row + self._linear, sums[2:] + self._quadratic)
