"""An approximate inverse Hessian that acts row by row, and so needs no communication.

For least squares it is exact for each factor on its own. For square roots it is the scaling of EM.
"""

import numpy as np

from hpctensor.objective.coupled import Objective, Point
from hpctensor.objective.layout import Segment
from hpctensor.objective.moments import Moments
from hpctensor.objective.penalties import Penalty
from hpctensor.objective.term import Term
from hpctensor.tensor import Array

_DAMPING = 1e-4
_LOWEST_LEVEL = 1e-9


class Preconditioner:
    def __init__(self, objective: Objective, point: Point, row_scale: Array | None) -> None:
        self._objective, self._row_scale = objective, row_scale
        self._inverses: list[Array | None] = []
        self._diagonals: list[Array] = []
        for segment in objective.layout.segments:
            hessian = row_hessian(objective, point.moments, point.penalty, segment)
            if objective.layout.factors[segment.factor].rooted:
                self._inverses.append(None)
                self._diagonals.append(_root_curvature(objective, point, segment, hessian))
            else:
                self._inverses.append(objective.on_device(damped_inverse(hessian, _DAMPING)))
                self._diagonals.append(hessian.diagonal())

    def apply(self, piece: Array, first_row: int, result: Array) -> None:
        """Adds to `result` its product with a piece of a vector."""
        products = self._objective.backend.products((self._objective.layout.size, piece.shape[1]))
        if self._row_scale is not None:
            piece = piece * self._row_scale[first_row : first_row + len(piece)]
        for segment, inverse, diagonal in zip(
            self._objective.layout.segments, self._inverses, self._diagonals, strict=True
        ):
            start, stop = max(segment.rows.start, first_row), min(segment.rows.stop, first_row + len(piece))
            if start >= stop:
                continue
            rows, target = piece[start - first_row : stop - first_row], result[start - first_row : stop - first_row]
            if inverse is not None:
                products.add_product(target, rows, inverse)
            else:
                target += rows / diagonal[start - segment.rows.start : stop - segment.rows.start]

    def diagonal(self, number: int) -> Array:
        """The Hessian's diagonal in a segment, in a shape that broadcasts against its rows."""
        diagonal = self._objective.backend.xp.asarray(self._diagonals[number])
        rows = self._objective.layout.segments[number].rows
        return diagonal if self._row_scale is None else diagonal / self._row_scale[rows]


def row_scale(objective: Objective) -> Array | None:
    """A row with few observed cells has little curvature, and can take a longer step."""
    if not any(term.data.totals.missing for term in objective.terms):
        return None
    coverage, tensors = np.zeros((2, objective.layout.size, 1))
    for term, modes in zip(objective.terms, objective.layout.modes, strict=True):
        totals = term.data.totals
        for n, observed in zip(modes, term.data.row_coverage, strict=True):
            coverage[objective.layout.rows[n], 0] += observed * (totals.cells / totals.observed)
            tensors[objective.layout.rows[n]] += 1
    return objective.on_device(tensors / np.maximum(coverage, 1e-3))


def damped_inverse(hessian: np.ndarray, damping: float) -> np.ndarray:
    """Damped in proportion to the diagonal, so that the components' scales do not matter. Dead ones get 0."""
    diagonal = hessian.diagonal(axis1=-2, axis2=-1)
    scale = (diagonal > 0) / np.sqrt(np.maximum(diagonal, 1e-300))
    rows, columns = scale[..., None], scale[..., None, :]
    return rows * np.linalg.inv(rows * hessian * columns + damping * np.eye(hessian.shape[-1])) * columns


def row_hessian(objective: Objective, moments: Moments, cost: Penalty, segment: Segment) -> np.ndarray:
    """A row's Hessian under the ridge and the losses whose models are real."""
    hessian = np.diag(2 * cost.ridge[segment.factor])
    for t in segment.tensors:
        if not (term := objective.terms[t]).loss.nonnegative:
            hessian += _strength(term) * moments.product(t, without=segment.factor)[0]
    return hessian


def _root_curvature(objective: Objective, point: Point, segment: Segment, hessian: np.ndarray) -> Array:
    """The second derivative in each square root: four times the denominator of its multiplicative update."""
    n, roots = segment.factor, point.x[segment.rows]
    denominator = objective.on_device(point.penalty.l1[n] + 1e-30)
    if hessian.any():
        denominator = denominator + np.square(roots) @ objective.on_device(abs(hessian))
    for t in segment.tensors:
        if (term := objective.terms[t]).loss.nonnegative:
            sums = point.moments.product(t, without=n)[1]
            addend = objective.on_device(_strength(term) * sums)
            if term.scales.stiffening:
                rows = len(term.data.spans[objective.layout.modes[t].index(n)])
                level = np.square(roots) @ objective.on_device(
                    sums * rows / (term.data.totals.cells * term.scales.baseline)
                )
                addend = addend * np.maximum(level, _LOWEST_LEVEL)[:, None] ** term.scales.stiffening
            denominator = denominator + addend
    return np.broadcast_to(4 * denominator, roots.shape)


def _strength(term: Term) -> float:
    return term.weight * term.scales.stiffness * (term.data.totals.observed / term.data.totals.cells)
