"""The objective: the weighted losses of all the tensors, plus the penalties.

Its scalars steer the solvers, so every process has to find the same bits. They are therefore added by `math.fsum`,
and never by BLAS, whose rounding depends on the processor.
"""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.dense import add_products
from hpctensor.backends.hashing import derive_key
from hpctensor.cp.constraints import Constraints
from hpctensor.cp.factors import Factors, Layout, Moments, Segment
from hpctensor.cp.offsets import add_narrowed, widened
from hpctensor.cp.penalties import Penalty, penalty
from hpctensor.objective.losses import Poisson
from hpctensor.objective.sums import Part
from hpctensor.objective.term import Term
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Array, mode_of

Parts = Sequence[Sequence[Part]]
"""For each tensor, the parts of one sum."""


@dataclass(frozen=True)
class Point:
    """The objective at one value of the unknowns."""

    x: Array
    value: float
    gradient: Array
    """Without the penalties that have a corner."""
    losses: np.ndarray
    """For each tensor, unweighted."""
    moments: Moments
    penalty: Penalty


@dataclass
class Work:
    passes: float = 0.0
    kernel_seconds: float = 0.0
    gradient_bytes: int = 0
    """The rows that this process sent for the latest gradient."""


@dataclass(frozen=True)
class Objective:
    """It has a term for each tensor of the layout's structure. Its methods are collective."""

    layout: Layout
    terms: Sequence[Term]
    work: Work = field(default_factory=Work)

    @property
    def backend(self) -> Backend:
        return self.layout.backend

    @property
    def comm(self) -> Communicator:
        return self.layout.comm

    @property
    def modes(self) -> dict[str, list[str]]:
        """Each tensor's modes, as its data have them."""
        structure = self.layout.structure
        return {
            name: [mode_of(structure.names[n]) for n in own if not structure.factors[n].is_weights]
            for name, own in zip(structure.tensors, structure.modes, strict=True)
        }

    @cached_property
    def floor(self) -> float:
        """The objective of a perfect fit. Progress is relative to the height above it."""
        return self.weighted([term.scales.floor for term in self.terms])

    @property
    def of_baseline(self) -> float:
        """The losses of the constant models that fits are measured against."""
        return self.floor + self.weighted([term.scales.spread for term in self.terms])

    def weighted(self, losses: Sequence[float] | np.ndarray) -> float:
        products = [float(term.weight * loss) for term, loss in zip(self.terms, losses, strict=True)]
        return math.fsum(products) if math.isfinite(sum(products)) else math.nan

    def noise(self, point: Point) -> float:
        """The change in the objective that rounding alone can cause."""
        return self.rounding_error(point.losses) + 1e-14 * point.penalty.value

    def rounding_error(self, losses: Sequence[float] | np.ndarray) -> float:
        """How much of these losses' weighted sum may be rounding error."""
        pairs = zip(self.terms, losses, strict=True)
        return self.weighted([term.rounding_error(loss, self.backend.dtype) for term, loss in pairs])

    @property
    def fixed_sample_size(self) -> int:
        """Ten zeros for each nonzero and a million at least, falling to two for each as tensors grow large."""
        listed = max(term.data.stats.listed for term in self.terms)
        return min(max(10 * listed, 10**6), max(2 * listed, 10**7), 10**9)

    def resampled(self, zero_samples: int | None, seed: int, draw: int) -> "Objective":
        """The objective with this draw of its fixed samples. Draw 0 is made once."""
        zero_samples = zero_samples or self.fixed_sample_size
        terms = list(self.terms)
        for t, term in enumerate(terms):
            if term.path == "fixed sample" and (draw or not term.parts):
                sample = term.sampler.fixed_sample(term.loss, zero_samples, derive_key(seed, draw, t))
                terms[t] = replace(term, parts=sample)
        return replace(self, terms=terms)

    def with_poisson_losses(self) -> "Objective":
        """Returns the objective with Poisson's loss for every other positive model; or itself, if there is none.

        That surrogate has nearly the same patterns at its minima, and needs no pass over the zeros.
        """
        terms = list(self.terms)
        for t, term in enumerate(terms):
            stats = term.data.stats
            if term.loss.nonnegative and not term.loss.zero_sum and stats.mass == stats.sum:
                poisson = Term.measured(term.data, Poisson(), 1.0, "closed form" if stats.zeros else "listed cells")
                # The tensor keeps its say beside the others, and beside the penalties.
                terms[t] = replace(poisson, weight=term.weight * term.scales.spread / poisson.scales.spread)
        is_same = all(new is old for new, old in zip(terms, self.terms, strict=True))
        return self if is_same or any(term.path == "fixed sample" for term in terms) else replace(self, terms=terms)

    def evaluate(self, x: Array, with_gradient: bool = True) -> Point:
        sent = self.comm.row_bytes_sent
        factors = Factors(self.layout, self.layout.to_factors(x))
        sums, gradient = self._sum_parts(self._parts, factors, self._free if with_gradient else ())
        self.work.passes += 1
        losses = self._losses(factors.add_up(sums), factors)
        cost = penalty(factors.moments)
        if self.layout.offsets:
            cost = replace(cost, value=cost.value + factors.offset_moments.penalty)
        if with_gradient:
            self.work.gradient_bytes = self.comm.row_bytes_sent - sent
            self._add_closed_forms(gradient, factors, self._free)
            self._add_all_penalties(gradient, factors, cost)
            self.layout.apply_chain_rule(gradient, x)
        return Point(x, self.weighted(losses) + cost.value, gradient, losses, factors.moments, cost)

    def estimate_gradient(self, x: Array, samples: Parts) -> tuple[Array, Sequence[Constraints]]:
        """The gradient from a sample of each tensor, and the constraints. Without penalties, nothing is read back."""
        factors = Factors(self.layout, self.layout.to_factors(x))
        _, gradient = self._sum_parts(samples, factors, self._free)
        constraints = [factor.constraints for factor in self.layout.factors]
        if self.layout.structure.is_penalised or self.layout.offsets:
            cost = penalty(factors.moments)
            self._add_all_penalties(gradient, factors, cost)
            constraints = cost.constraints
        self.layout.apply_chain_rule(gradient, x)
        return gradient, constraints

    def losses(self, factors: Factors) -> np.ndarray:
        """Each tensor's loss, unweighted."""
        return self._losses(self.sums(self._parts, factors), factors)

    def loss_gradient(self, factors: Factors, wanted: Collection[int]) -> Array:
        """The gradient of the weighted losses in the factors that are wanted. In the others it is zero."""
        _, gradient = self._sum_parts(self._parts, factors, wanted)
        self._add_closed_forms(gradient, factors, wanted)
        return gradient

    def sums(self, parts: Parts, factors: Factors) -> np.ndarray:
        """Other sums than the losses, one for each tensor, weighted."""
        return factors.add_up(self._sum_parts(parts, factors, ())[0])

    def gradient_of(self, parts: Parts, factors: Factors) -> Array:
        """The gradient of other weighted sums than the losses, in the rows that are owned here."""
        return self._sum_parts(parts, factors, range(len(self.layout.factors)))[1]

    def factor_gradient(self, parts: Parts, factors: Factors, n: int) -> Array:
        """The gradient of weighted sums in the rows that are owned here of one factor."""
        partial = self.layout.exchanges[n].zeros(factors.buffer.shape[1])
        users = [own if n in modes else () for own, modes in zip(parts, self.layout.modes, strict=True)]
        self._run(users, factors, [partial.parts[0] if m == n else None for m in range(len(factors.local))])
        return self.layout.exchanges[n].fold(partial)

    def closed_form(self, segment: Segment, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        """`Q` and `c`, where `rows @ Q + c` is the gradient of the sums over zeros that have a closed form."""
        quadratic = np.zeros((moments.rank, moments.rank))
        linear = np.zeros(moments.rank)
        for t in segment.tensors:
            if (term := self.terms[t]).zero_sum:
                grams, sums = moments.product(t, without=segment.factor)
                if term.zero_sum == "squares":
                    quadratic += 2 * term.weight * grams
                else:
                    linear += term.weight * sums
        return quadratic, linear

    def add_penalties(self, gradient: Array, factors: Factors, cost: Penalty, wanted: Collection[int]) -> None:
        """Adds the gradient of the smooth penalties."""
        for n in wanted:
            if cost.constraints[n].smooth:
                _add_gradient(gradient[self.layout.rows[n]], cost.constraints[n], factors[n], self.backend)

    @cached_property
    def offset_curvatures(self) -> list[np.ndarray]:
        """For each offset, about the second derivative of the weighted loss in each row that is owned here."""
        curvatures = []
        for placed in self.layout.offsets:
            term = self.terms[placed.tensor]
            axis = self.layout.modes[placed.tensor].index(placed.factor)
            cells = term.data.stats.cells / len(self.layout.spans[placed.tensor][axis])
            spanned = self.layout.spanned(placed.tensor, placed.factor)
            own = np.zeros_like(term.data.row_coverage[axis])
            own[spanned] = np.maximum(term.data.row_coverage[axis][spanned], 0)
            curvatures.append(term.weight * term.scales.stiffness * cells * own)
        return curvatures

    @cached_property
    def offset_steps(self) -> Array:
        """A column with the inverse of the objective's curvature in each row of the offsets, or 0 if it is to stay."""
        steps = [np.zeros(0)]
        for placed, of_loss in zip(self.layout.offsets, self.offset_curvatures, strict=True):
            curvature = of_loss + 2 * placed.offset.strength
            steps.append((curvature > 0) * (not placed.offset.is_fixed) / np.where(curvature > 0, curvature, 1))
        return self.backend.to_device(np.concatenate(steps)[:, None])[0]

    def _add_all_penalties(self, gradient: Array, factors: Factors, cost: Penalty) -> None:
        self.add_penalties(gradient, factors, cost, [n for n in self._free if n < len(self.layout.factors)])
        if self.layout.offsets:
            factors.offset_moments.add_penalty_gradient(gradient)

    @cached_property
    def _parts(self) -> Parts:
        return [term.parts for term in self.terms]

    @cached_property
    def _free(self) -> list[int]:
        """The numbers of the factors and offsets that have unknowns."""
        factors = [n for n, factor in enumerate(self.layout.factors) if not factor.is_fixed]
        return factors + [placed.number for placed in self.layout.offsets if not placed.offset.is_fixed]

    def _sum_parts(self, parts: Parts, factors: Factors, wanted: Collection[int]) -> tuple[list[Array], Array]:
        if not wanted:
            return self._run(parts, factors, [None] * len(factors.local)), None
        exchange = self.layout.exchange
        partial = exchange.zeros(factors.buffer.shape[1])
        sums = self._run(parts, factors, [g if n in wanted else None for n, g in enumerate(partial.parts)])
        return sums, exchange.fold(partial)

    def _run(self, parts: Parts, factors: Factors, gradients: Sequence[Array | None]) -> list[Array]:
        local = factors.local
        start = time.perf_counter()
        sums = [self._run_tensor(t, own, local, gradients) for t, own in enumerate(parts)]
        self.work.kernel_seconds += time.perf_counter() - start
        return sums

    def _run_tensor(
        self, t: int, parts: Sequence[Part], local: Sequence[Array], gradients: Sequence[Array | None]
    ) -> Array:
        layout = self.layout
        modes = layout.modes[t]
        weight = self.terms[t].weight
        if not (parts and layout.offsets_of[t]):
            return sum(part.add([local[n] for n in modes], [gradients[n] for n in modes], weight) for part in parts)
        matrices = widened(layout, t, local)
        if all(gradient is None for gradient in gradients):
            return sum(part.add(matrices, [None] * len(modes), weight) for part in parts)
        wide = [self.backend.zeros(matrix.shape) for matrix in matrices]
        total = sum(part.add(matrices, wide, weight) for part in parts)
        add_narrowed(layout, t, wide, gradients)
        return total

    def _losses(self, weighted_sums: np.ndarray, factors: Factors) -> np.ndarray:
        moments = factors.moments
        losses = weighted_sums / [term.weight for term in self.terms]
        for t, term in enumerate(self.terms):
            if term.zero_sum == "squares":
                losses[t] += term.data.stats.sum_of_squares + moments.product(t)[0].sum()
                losses[t] += factors.offset_moments.added_squares(t) if self.layout.offsets_of[t] else 0
            elif term.zero_sum == "total":
                losses[t] += moments.product(t)[1].sum()
        return losses

    def _add_closed_forms(self, gradient: Array, factors: Factors, wanted: Collection[int]) -> None:
        if not any(term.zero_sum for term in self.terms):
            return
        for t, term in enumerate(self.terms):
            if term.zero_sum and self.layout.offsets_of[t]:
                factors.offset_moments.add_squares_gradient(t, term.weight, gradient, wanted)
        segments = [segment for segment in self.layout.segments if segment.factor in wanted]
        forms = [self.closed_form(segment, factors.moments) for segment in segments]
        on_device = self.backend.to_device(*(array for form in forms for array in form))
        for k, (segment, (quadratic, linear)) in enumerate(zip(segments, forms, strict=True)):
            if quadratic.any():
                add_products(self.backend, gradient[segment.rows], (factors.buffer[segment.rows], on_device[2 * k]))
            if linear.any():
                _add_row(gradient[segment.rows], on_device[2 * k + 1], self.backend)


def _add_row(target: Array, row: Array, backend: Backend) -> None:
    backend.over_pieces(lambda part: np.add(target[part], row, out=target[part]), *target.shape)


def _add_gradient(target: Array, constraints: Constraints, rows: Array, backend: Backend) -> None:
    def of_piece(part: slice) -> None:
        target[part] += constraints.gradient(rows[part])

    if any(each.together == "factor" for each in constraints.smooth):
        of_piece(slice(None))
    else:
        backend.over_pieces(of_piece, *rows.shape)
