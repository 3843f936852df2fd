"""An approximate inverse Hessian that needs no communication: it acts row by row, or on a factor that has one owner.

For least squares it is exact for each factor on its own. For a positive model it is the scaling of EM.
"""

from functools import cached_property, partial

import numpy as np

from hpctensor.backends.dense import Products
from hpctensor.cp.constraints import Constraint, Scaled
from hpctensor.cp.factors import Moments, Segment
from hpctensor.objective.objective import Objective, Point
from hpctensor.objective.term import Term
from hpctensor.solvers.banded import BandedInverse, Link, band_of
from hpctensor.solvers.two_loop import Apply
from hpctensor.tensor import Array

_DAMPING = 1e-4
_LOWEST_LEVEL = 1e-9
# Of what an entry would be if its row were shared evenly among the components.
_LEAST_SHARE = 1e-3


class Preconditioner:
    def __init__(self, objective: Objective, point: Point, row_scale: Array | None) -> None:
        self._objective, self._row_scale = objective, row_scale
        layout = objective.layout
        on_host = _coefficients(objective, point, row_scale is not None)
        uploaded = iter(objective.backend.to_device(*(array for own in on_host for array in own)))
        self._inverses: list[Array | None] = []
        self._diagonals: list[Array] = []
        self._penalty_shares: list[list[Array]] = []
        """Where rows differ in coverage and have a penalty: its share of each eigenvalue and diagonal entry."""
        for segment, own in zip(layout.segments, on_host, strict=True):
            matrix, *vectors = (next(uploaded) for _ in own)
            if layout.factors[segment.factor].is_scaled_as_em:
                self._inverses.append(None)
                self._diagonals.append(_em_curvature(objective, point, segment, matrix, vectors))
            else:
                self._inverses.append(matrix)
                self._diagonals.append(vectors[0])
            self._penalty_shares.append([] if self._inverses[-1] is None else vectors[1:])
        self._point = point
        self.links = {
            n: self._link(n, *each.unscaled())
            for n, constraints in enumerate(point.penalty.constraints)
            if layout.factors[n].is_linked
            for each in constraints.where(lambda each: each.has("hessian")).smooth[:1]
            if isinstance(each, Scaled) and len(layout.ownership[n].owned)
        }
        """For each factor that is owned here, and whose penalty links its rows."""

    @cached_property
    def blocks(self) -> list[tuple[slice, Apply]]:
        return [(self._objective.layout.rows[n], partial(self._apply_whole, self._inverse(n))) for n in self.links]

    def apply(self, piece: Array, first_row: int, result: Array) -> None:
        """Adds to `result` its product with a piece of a vector, or with each in a stack of pieces."""
        layout = self._objective.layout
        own = layout.offset_rows
        if (start := max(own.start, first_row)) < (stop := min(own.stop, first_row + piece.shape[-2])):
            part = slice(start - first_row, stop - first_row)
            steps = self._objective.offset_steps[start - own.start : stop - own.start]
            result[..., part, :] += piece[..., part, :] * steps
        products = layout.backend.products((layout.size, piece.shape[1])) if piece.ndim == 2 else Products()
        for segment, inverse, diagonal in zip(layout.segments, self._inverses, self._diagonals, strict=True):
            start, stop = max(segment.rows.start, first_row), min(segment.rows.stop, first_row + piece.shape[-2])
            if start >= stop or segment.factor in self.links:
                continue
            within = ..., slice(start - first_row, stop - first_row), slice(None)
            rows, scale = piece[within], None if self._row_scale is None else self._row_scale[start:stop]
            if shares := self._penalty_shares[segment.number]:
                rows = (rows @ inverse.T) / (shares[0] + (1 - shares[0]) / scale)  # type: ignore[union-attr]
            elif scale is not None:
                rows = rows * scale
            if inverse is not None:
                products.add_product(result[within], rows, inverse)
            else:
                result[within] += rows / diagonal[start - segment.rows.start : stop - segment.rows.start]

    def apply_to_each(self, vectors: Array, results: Array) -> None:
        """Adds to `results` its product with each in a stack of whole vectors."""
        self.apply(vectors, 0, results)
        for rows, apply in self.blocks:
            for n in range(len(vectors)):
                apply(vectors[n, rows], rows.start, results[n, rows])

    def own_diagonal(self, segment: Segment) -> Array:
        """The Hessian's diagonal in a segment, in a shape that broadcasts against its rows."""
        diagonal = self._diagonals[segment.number]
        if self._row_scale is not None:
            share = shares[1] if (shares := self._penalty_shares[segment.number]) else 0
            diagonal = diagonal * (share + (1 - share) / self._row_scale[segment.rows])
        return diagonal

    def diagonal(self, segment: Segment) -> Array:
        """The same, with a penalty that links rows."""
        if (link := self.links.get(segment.factor)) is None:
            return self.own_diagonal(segment)
        first = self._objective.layout.rows[segment.factor].start
        [added] = self._objective.backend.to_device(
            link.diagonal[segment.rows.start - first : segment.rows.stop - first]
        )
        return self.own_diagonal(segment) + added

    def _link(self, n: int, penalty: Constraint, strengths: np.ndarray) -> Link:
        layout, x = self._objective.layout, self._point.x
        to_host = layout.backend.to_host
        own = to_host(np.concatenate([np.zeros_like(x[s.rows]) + self.own_diagonal(s) for s in layout.segments_of[n]]))
        slopes = 2 * to_host(x[layout.rows[n]]) if layout.factors[n].sqrt_parametrized else np.ones_like(own)
        return Link(band_of(penalty, len(own)), strengths, own.astype(float), slopes)

    def _inverse(self, n: int) -> BandedInverse:
        layout = self._objective.layout
        if layout.factors[n].is_scaled_as_em:
            return self.links[n].inverse
        hessian = np.mean([row_hessian(self._objective, self._point, s) for s in layout.segments_of[n]], axis=0)
        return self.links[n].inverse_across_columns(hessian + _DAMPING * np.diag(hessian.diagonal()))

    def _apply_whole(self, inverse: BandedInverse, rows: Array, _first_row: int, result: Array) -> None:
        backend = self._objective.backend
        result += backend.to_device(inverse.times(backend.to_host(rows)))[0]


def row_scale(objective: Objective) -> Array | None:
    """A row with few observed cells has little curvature, and can take a longer step."""
    if not any(term.data.stats.missing or term.data.stats.is_weighted for term in objective.terms):
        return None
    coverage, tensors = np.zeros((2, objective.layout.size, 1))
    for term, modes in zip(objective.terms, objective.layout.modes, strict=True):
        stats = term.data.stats
        for n, observed in zip(modes, term.data.row_coverage, strict=True):
            coverage[objective.layout.rows[n], 0] += observed * (stats.cells / stats.total_weight)
            tensors[objective.layout.rows[n]] += 1
    coverage, tensors = map(objective.layout.with_derived, (coverage, tensors))
    least = np.full_like(coverage, 1e-3)
    for factor, rows in zip(objective.layout.factors, objective.layout.rows, strict=True):
        if factor.is_linked:
            # Its neighbours hold such a row in place.
            least[rows] = 1e-8
    return objective.backend.to_device(tensors / np.maximum(coverage, least))[0]


def damped_inverse(hessian: np.ndarray, damping: float) -> np.ndarray:
    """Damped in proportion to the diagonal, so that the components' scales do not matter. Dead ones get 0."""
    diagonal = hessian.diagonal(axis1=-2, axis2=-1)
    scale = (diagonal > 0) / np.sqrt(np.maximum(diagonal, 1e-300))
    rows, columns = scale[..., None], scale[..., None, :]
    return rows * np.linalg.inv(rows * hessian * columns + damping * np.eye(hessian.shape[-1])) * columns


def loss_hessian(objective: Objective, moments: Moments, segment: Segment, filled: bool = False) -> np.ndarray:
    """A row's Hessian under the losses of real models: a typical one's, or with its missing cells `filled`."""
    hessian = np.zeros((moments.rank, moments.rank))
    for t, n in objective.layout.uses(segment):
        if not (term := objective.terms[t]).loss.nonnegative:
            strength = term.weight * term.scales.stiffness if filled else _strength(term)
            hessian += strength * moments.product(t, without=n)[0]
    return hessian


def row_hessian(objective: Objective, point: Point, segment: Segment) -> np.ndarray:
    """The same with the smooth penalties. A fixed factor gets zeros, so that `damped_inverse` leaves it alone."""
    hessian = loss_hessian(objective, point.moments, segment)
    if (constraints := point.penalty.constraints[segment.factor]).smooth:
        hessian += np.diag(constraints.curvature(point.moments.rank))
    return np.zeros_like(hessian) if objective.layout.factors[segment.factor].is_fixed else hessian


def _coefficients(objective: Objective, point: Point, is_uneven: bool) -> list[list[np.ndarray]]:
    """Returns for each segment the inverse Hessian and the diagonal, a `_pencil`, or what `_em_curvature` takes."""
    layout = objective.layout
    found: dict[int, list[np.ndarray]] = {}
    hessians = {}
    for segment in layout.segments:
        if layout.factors[segment.factor].is_scaled_as_em:
            found[segment.number] = _em_coefficients(objective, point, segment)
            continue
        hessian = row_hessian(objective, point, segment)
        if is_uneven and (curvature := point.penalty.constraints[segment.factor].curvature(len(hessian))).any():
            found[segment.number] = _pencil(hessian, curvature)
        else:
            hessians[segment.number] = hessian
    # In one call, whose overhead is most of the work.
    inverses = damped_inverse(np.array(list(hessians.values())), _DAMPING) if hessians else ()
    for (number, hessian), inverse in zip(hessians.items(), inverses, strict=True):
        found[number] = [inverse, hessian.diagonal()]
    return [found[segment.number] for segment in layout.segments]


def _em_coefficients(objective: Objective, point: Point, segment: Segment) -> list[np.ndarray]:
    layout, n = objective.layout, segment.factor
    arrays = [abs(loss_hessian(objective, point.moments, segment))]
    if not layout.factors[n].sqrt_parametrized:
        means = point.moments.of(n)[-1] / layout.ownership[n].length
        arrays.append(np.where(means > 0, means, means.max() or 1.0))
    for t, axis in layout.uses(segment):
        if (term := objective.terms[t]).loss.nonnegative:
            sums = point.moments.product(t, without=axis)[1]
            rows = len(layout.spans[t][layout.modes[t].index(axis)])
            # A tensor's own column of a component that it lacks has no curvature, and a prior would send it anywhere.
            is_idle = (sums == 0) & layout.structure.is_private(n)
            arrays += [
                np.where(is_idle, 1e15, _strength(term) * sums),
                sums * rows / (term.data.stats.cells * term.scales.baseline),
            ]
    return arrays


def _pencil(hessian: np.ndarray, penalty: np.ndarray) -> list[np.ndarray]:
    """Diagonalises the losses' part of a Hessian and the penalty's at once, since only the first follows the coverage.

    A row of coverage `c` has the inverse `V.T @ diag(1 / (p + c (1 - p))) @ V`. It returns `V`, the diagonal, `p`, and
    the penalty's share of the diagonal.
    """
    diagonal = np.maximum(hessian.diagonal(), 1e-300)
    scale = (hessian.diagonal() > 0) / np.sqrt(diagonal)
    whitening = (
        np.linalg.inv(np.linalg.cholesky(scale[:, None] * hessian * scale + _DAMPING * np.eye(len(scale)))) * scale
    )
    shares, vectors = np.linalg.eigh(whitening * penalty @ whitening.T)
    return [vectors.T @ whitening, diagonal, np.clip(shares, 0, 1), penalty / diagonal]


def _em_curvature(objective: Objective, point: Point, segment: Segment, hessian: Array, vectors: list) -> Array:
    """The denominator of each entry's multiplicative update: times four for a square root, and else over the entry."""
    x = point.x[segment.rows]
    means = None if objective.layout.factors[segment.factor].sqrt_parametrized else vectors.pop(0)
    terms = [objective.terms[t] for t, _ in objective.layout.uses(segment)]
    positive = [term for term in terms if term.loss.nonnegative]
    constraints = point.penalty.constraints[segment.factor]
    if objective.layout.factors[segment.factor].is_undivided:
        constraints = constraints.where(lambda each: each.together != "factor")
    is_alike = not constraints.smooth and all(term.loss.nonnegative and not term.scales.stiffening for term in terms)
    if means is None and is_alike:
        return np.broadcast_to(4 * sum(vectors[::2], 1e-30), x.shape)
    curvature = objective.backend.empty(x.shape)

    def of_piece(part: slice) -> None:
        values = np.square(x[part]) if means is None else x[part]
        denominator: Array = 1e-30
        for term, addend, to_level in zip(positive, vectors[::2], vectors[1::2], strict=True):
            if term.scales.stiffening:
                level = np.maximum(values @ to_level, _LOWEST_LEVEL)
                addend = addend * level[:, None] ** term.scales.stiffening
            denominator = denominator + addend
        if constraints.smooth:
            denominator = denominator + np.maximum(constraints.gradient(values), 0)
        if len(positive) < len(terms):
            denominator = denominator + values @ hessian
        if means is None:
            curvature[part] = 4 * denominator
        else:
            # An entry at zero has to be able to leave it.
            size = (values / means).mean(axis=1, keepdims=True)
            least = _LEAST_SHARE * np.where(size > 0, size, _LEAST_SHARE) * means
            curvature[part] = denominator / np.maximum(values, least)

    objective.backend.over_pieces(of_piece, *x.shape)
    return curvature


def _strength(term: Term) -> float:
    return term.weight * term.scales.stiffness * (term.data.stats.total_weight / term.data.stats.cells)
