"""Solves for a slice's time row with the other factors fixed, by Newton's method on `rank` unknowns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hpctensor.backends.reference import NumpyBackend
from hpctensor.cp.constraints import Constraints
from hpctensor.cp.ktensor import khatri_rao_rows
from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import OverEntries
from hpctensor.solvers.als import minimise_rows
from hpctensor.solvers.preconditioner import damped_inverse
from hpctensor.streaming.model import StreamModel

_MOST_STEPS = 60
_MOST_TRIALS = 25
_TOLERANCE = 1e-7
"""The predicted gain, relative to the size of the objective's terms, at which the last step is taken."""
_DIFFERENCE = 1e-5
"""The relative step of the finite difference that gives a loss's curvature."""
_REACH = 10
"""In usual time rows: how far a step may go where the loss has next to no curvature."""
_LEAST_CURVATURE = 1e-200
"""Keeps the inverse finite where a logit has saturated."""
_INTERIOR_STEPS = 3
_LEAST_LEFT = 0.3
"""The first steps leave this share of each entry. Under a logarithm, an entry that has overshot to 0 only doubles with
each step. On the taxi trips, this lowers a slice's evaluations from 9 to 5."""
_HOST = NumpyBackend(np.dtype(float))


class _Quadratic(NamedTuple):
    """A second-order model of the objective at one row."""

    value: float
    gradient: np.ndarray
    hessian: np.ndarray


def solve_time_row(objective: Objective, model: StreamModel, usual: np.ndarray) -> np.ndarray:
    """Returns the time row that minimises the slice's objective, starting from the row `usual`. Collective."""
    if not model.structure.factors[model.time].fixes_scale and all(
        not term.data.stats.listed and (not term.data.stats.zeros or term.loss.favours_zero) for term in objective.terms
    ):
        return np.zeros_like(usual)
    comm = model.comm
    constraints = model.penalty(backend=_HOST).constraints[model.time]
    at = _RowObjective(objective, model, constraints)
    # The first process steers, and the others only add their cells: apart, their steps could round differently.
    if comm.is_root:

        def on_all(row: np.ndarray) -> _Quadratic:
            return at(comm.broadcast(row))

        if constraints.joint:
            row = _proximal_newton(on_all, usual, constraints)
        else:
            row = _newton(on_all, usual, constraints, model.structure.factors[model.time].positive)
        comm.broadcast(None)
        return comm.broadcast(row)
    while (row := comm.broadcast(usual)) is not None:
        at(row)
    return comm.broadcast(usual)


def _newton(
    at: Callable[[np.ndarray], _Quadratic], usual: np.ndarray, constraints: Constraints, is_positive: bool
) -> np.ndarray:
    """Projected Newton's method (Bertsekas, 1982), with a backtracking line search."""
    row = usual
    here = at(usual)
    least_gain = _TOLERANCE * (row @ here.hessian @ row + abs(row) @ abs(here.gradient))
    for step in range(_MOST_STEPS):
        slope, low, high = constraints.piece(row, here.gradient)
        low = -np.inf if low is None else low
        high = np.inf if high is None else high
        if is_positive and step < _INTERIOR_STEPS:
            low = np.maximum(low, _LEAST_LEFT * row)
        gradient = here.gradient + slope
        # Those that their own Newton step would take to the end of their piece go straight there.
        direction = np.where(gradient < 0, high, low) - row
        with np.errstate(invalid="ignore"):
            free = ~(abs(direction) * here.hessian.diagonal() <= abs(gradient))
        damping = np.diag(abs(gradient) / (_REACH * (abs(usual).max() + abs(row))) + _LEAST_CURVATURE)
        direction[free] = -damped_inverse((here.hessian + damping)[free][:, free], 1e-12) @ gradient[free]
        for trial in range(_MOST_TRIALS):
            moved = np.minimum(np.maximum(row + direction / 2**trial, low), high)
            if -gradient @ direction / 2**trial <= least_gain:
                return row if trial else moved
            if (there := at(moved)).value < here.value:
                break
        else:
            break
        row = moved
        here = there
    return row


def _proximal_newton(at: Callable[[np.ndarray], _Quadratic], usual: np.ndarray, constraints: Constraints) -> np.ndarray:
    """Proximal Newton's method (Lee, Sun and Saunders, 2014), for a constraint that takes the whole row."""
    nonsmooth = Constraints((), constraints.nonsmooth)
    row = nonsmooth.where(lambda each: not each.is_penalty).prox(usual[None], 1.0)[0]
    here = at(row)
    least_gain = _TOLERANCE * (row @ here.hessian @ row + abs(row) @ abs(here.gradient))
    for _ in range(_MOST_STEPS):
        target = row[None].copy()
        minimise_rows(target, here.hessian, (here.gradient - here.hessian @ row)[None], nonsmooth, _HOST)
        trials = (row + (target[0] - row) / 2**trial for trial in range(_MOST_TRIALS))
        found = next(((moved, there) for moved in trials if (there := at(moved)).value <= here.value), None)
        if found is None or here.value - found[1].value <= least_gain:
            return found[0] if found else row
        row, here = found
    return row


class _RowObjective:
    """The objective as a function of the time row alone, up to a constant, with its derivatives."""

    def __init__(self, objective: Objective, model: StreamModel, constraints: Constraints) -> None:
        self._model = model
        self._constraints = constraints
        [segment] = model.layout.segments_of[model.time]
        self._quadratic, self._linear = objective.closed_form(segment, model.factors.moments)
        local = model.factors.local
        self._parts = []
        for term, tensor, modes in zip(objective.terms, model.tensors, model.layout.modes, strict=True):
            others = [k for k, n in enumerate(modes) if n != model.time]
            for part in term.parts:
                assert isinstance(part, OverEntries) and part.cells is not None
                if len(part.cells):
                    factors = [local[modes[k]] for k in others]
                    design = khatri_rao_rows(factors, [part.cells.coords[k] for k in others])
                    self._parts.append((term, tensor.typical, part, design, part.cells.values))

    def __call__(self, row: np.ndarray) -> _Quadratic:
        """Returns the value, gradient and Hessian. A cell whose loss is concave adds no curvature. Collective."""
        backend = self._model.backend
        rank = len(row)
        sums = backend.xp.zeros((rank + 2, rank))
        on_device = backend.xp.asarray(row)
        with np.errstate(all="ignore"):
            for term, typical, part, design, x in self._parts:
                m = design @ on_device
                step = _DIFFERENCE * (m + term.loss.epsilon if term.loss.nonnegative else abs(m) + typical)
                slope = part.integrand.slope(x, m)
                curvature = (part.integrand.slope(x, m + step) - slope) / step
                curvature = curvature if term.zero_sum else np.maximum(curvature, 0)
                weight = term.weight * part.scale
                sums[0, 0] += weight * part.integrand.value(x, m).sum()  # type: ignore[misc]
                sums[1] += weight * (slope @ design)
                sums[2:] += weight * ((design.T * curvature) @ design)
        sums = self._model.comm.sum(backend.to_host(sums))
        value = sums[0, 0] + (self._quadratic @ row / 2 + self._linear) @ row
        gradient = sums[1] + self._quadratic @ row + self._linear
        hessian = sums[2:] + self._quadratic
        if self._model.structure.is_penalised:
            value += sum(each.value(row[None]).sum() for each in self._constraints if each.is_penalty)
            gradient += np.ravel(self._constraints.gradient(row[None]))
            hessian += np.diag(self._constraints.curvature(rank))
        return _Quadratic(value, gradient, hessian)
