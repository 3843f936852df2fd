"""Alternating least squares, with coordinate descent (HALS) for factors that have a bound or a corner."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpctensor.backends.base import INNER_PRODUCT, Backend
from hpctensor.cp.constraints import Constraint, Constraints, Nonnegative
from hpctensor.cp.factors import Factors
from hpctensor.cp.penalties import penalty
from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import OverEntries
from hpctensor.solvers.base import Frozen, Solver, State
from hpctensor.solvers.preconditioner import damped_inverse, loss_hessian
from hpctensor.tensor import Array

COORDINATE_SWEEPS = 3
_PROXIMAL_STEPS = 30


class ALS(Solver):
    name = "als"
    scope = (
        "the gaussian loss with no missing cells, no cell_weights or offsets, no `of` or factor used twice, "
        "and entrywise constraints"
    )

    @classmethod
    def supports(cls, objective: Objective) -> bool:
        return can_sweep(objective) and has_separate_entries(objective)

    def start(self, x: Array, memory: Frozen | None = None) -> State:
        return State(self.objective.evaluate(x, with_gradient=False))

    def step(self, state: State) -> State:
        return self.start(sweep(self.objective, state.point.x, 1))


def can_sweep(objective: Objective, filling_in: bool = False) -> bool:
    """`filling_in` admits a few missing cells."""
    is_plain = (t.is_nearly_plain_least_squares if filling_in else t.is_plain_least_squares for t in objective.terms)
    return all(is_plain) and not objective.layout.structure.sources and not objective.layout.offsets


def has_separate_entries(objective: Objective) -> bool:
    """Whether only the losses tie one unknown to another."""
    structure = objective.layout.structure
    is_entrywise = all(_is_entrywise(each) for f in structure.factors for each in f.constraints)
    return is_entrywise and not structure.sources and not structure.offsets


def _is_entrywise(constraint: Constraint) -> bool:
    return constraint.together == "entry" and not constraint.is_joint


def _relaxed(constraints: Constraints) -> Constraints:
    """The entrywise part of them that leaves a column's scale free."""
    kept = constraints.where(lambda each: _is_entrywise(each) and not each.fixes_scale)
    return (
        replace(kept, nonsmooth=(*kept.nonsmooth, Nonnegative()))
        if constraints.bounds[0] >= 0 > kept.bounds[0]
        else kept
    )


def sweep(objective: Objective, start: Array, times: int, is_start: bool = False, modes: Sequence[int] = ()) -> Array:
    """Solves for each factor in turn, or for those `modes`, so many times over.

    Missing cells are filled in from the model as it goes. For a start, the constraints are relaxed.
    """
    layout, backend = objective.layout, objective.backend
    factors = Factors(layout, backend.zeros(start.shape))
    factors.buffer[:] = start
    is_complete = can_sweep(objective)
    parts = [
        [OverEntries(backend, t.data.listed, INNER_PRODUCT, -2.0)] if is_complete else t.parts for t in objective.terms
    ]
    listed = np.array([term.data.stats.listed for term in objective.terms])
    free = modes or [n for n, factor in enumerate(layout.factors) if not factor.is_fixed]
    # Signed factors go first: a bounded one that meets the wrong signs goes to zero, and stays there.
    for n in sorted(free, key=lambda n: layout.factors[n].nonnegative) * times:
        from_data = objective.factor_gradient(parts, factors, n)
        objective.work.passes += listed[layout.structure.incidence[:, n] > 0].sum() / listed.sum()
        constraints = penalty(factors.moments).constraints[n]
        constraints = _relaxed(constraints) if is_start else constraints
        offset = layout.rows[n].start
        for segment in layout.segments_of[n]:
            hessian = loss_hessian(objective, factors.moments, segment, filled=True)
            linear = from_data[segment.rows.start - offset : segment.rows.stop - offset]
            if not is_complete:
                rest = objective.closed_form(segment, factors.moments)[0] - hessian
                linear = linear + factors.buffer[segment.rows] @ backend.to_device(rest)[0]
            minimise_rows(factors.buffer[segment.rows], hessian, linear, constraints, backend)
        factors.refresh(n)
    return factors.buffer


def minimise_rows(rows: Array, hessian: np.ndarray, linear: Array, constraints: Constraints, backend: Backend) -> None:
    """Lowers `a @ hessian @ a / 2 + linear @ a` and the penalties in each row `a`, in place.

    With smooth constraints alone it is a Newton step, and else a few sweeps of HALS (Cichocki and Phan, 2009).
    """
    hessian, linear = with_smooth_penalties(rows, hessian, linear, constraints, backend)
    if constraints.joint:
        _descend_jointly(rows, hessian, linear, constraints, backend)
        return
    if not constraints.nonsmooth:
        # Enough to keep a rank that is too high from blowing up, and too little to move a solution.
        damping = float(np.finfo(backend.dtype).eps) ** 0.6
        matrix, inverse = backend.to_device(hessian, damped_inverse(hessian, damping))
        rows -= (rows @ matrix + linear) @ inverse
        return
    [matrix] = backend.to_device(hessian)
    columns = [
        (r, 1 / size, constraints.of_column(r)) for r, size in enumerate(hessian.diagonal().tolist()) if size > 0
    ]
    for r, step, own in columns * COORDINATE_SWEEPS:
        target = rows[:, r] - step * (rows @ matrix[r] + linear[:, r])
        rows[:, r : r + 1] = own.prox(target[:, None], step)


def _descend_jointly(
    rows: Array, hessian: np.ndarray, linear: Array, constraints: Constraints, backend: Backend
) -> None:
    """Accelerated proximal gradient steps (Beck and Teboulle, 2009), for a constraint that takes a whole row."""
    bound = np.maximum(abs(hessian).sum(axis=1), 1e-30)
    matrix, wanted = backend.to_device(hessian, 1 / bound[None])
    step, ahead = constraints.steps(wanted), rows
    for k in range(_PROXIMAL_STEPS):
        moved = constraints.prox(ahead - step * (ahead @ matrix + linear), step)
        ahead = moved + k / (k + 3) * (moved - rows)
        rows[:] = moved


def with_smooth_penalties(
    rows: Array, hessian: np.ndarray, linear: Array, constraints: Constraints, backend: Backend
) -> tuple[np.ndarray, Array]:
    """Adds to a quadratic the one that has the smooth penalties' gradient and curvature at these rows."""
    if not constraints.smooth:
        return hessian, linear
    curvature = constraints.curvature(len(hessian))
    return hessian + np.diag(curvature), linear + constraints.gradient(rows) - rows * backend.to_device(curvature)[0]
