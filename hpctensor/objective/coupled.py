"""The objective: the weighted losses of all the tensors, plus the penalties."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.dense import add_products
from hpctensor.objective.layout import Layout, Segment
from hpctensor.objective.moments import Moments, local_moments
from hpctensor.objective.penalties import Penalty, penalty
from hpctensor.objective.sums import Part
from hpctensor.objective.term import Term
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.exchange import RowExchange
from hpctensor.tensor import Array


@dataclass(frozen=True)
class Point:
    """The objective at one value of the unknowns."""

    x: Array
    value: float
    gradient: Array
    """Without the L1 penalty of signed factors, which has none at zero."""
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
    terms: Sequence[Term]
    layout: Layout
    exchange: RowExchange
    backend: Backend
    comm: Communicator
    work: Work

    @cached_property
    def floor(self) -> float:
        """The objective of a perfect fit. Progress is relative to the height above it."""
        return sum(term.weight * term.scales.floor for term in self.terms)

    def noise(self, point: Point) -> float:
        """The change in the objective that rounding alone can cause."""
        errors = [
            term.rounding_error(loss, self.backend.dtype) for term, loss in zip(self.terms, point.losses, strict=True)
        ]
        return float(np.dot(errors, [term.weight for term in self.terms])) + 1e-14 * point.penalty.value

    def evaluate(self, x: Array, with_gradient: bool = True) -> Point:
        factors = self.layout.to_factors(x)
        shares, gradient = self._sum_parts([term.parts for term in self.terms], factors, with_gradient)
        self.work.passes += 1
        sums, moments = self._reduce(shares, factors)
        losses = np.array([self._loss(t, weighted, moments) for t, weighted in enumerate(sums)])
        cost = penalty(moments)
        if with_gradient:
            self._add_closed_forms(gradient, factors, moments, cost, range(len(self.terms)))
            self.layout.apply_chain_rule(gradient, x)
        value = float(losses @ [term.weight for term in self.terms]) + cost.value
        return Point(x, value, gradient, losses, moments, cost)

    def estimate_gradient(self, x: Array, samples: Sequence[Sequence[Part]], passes: float) -> Array:
        """The gradient from one sample of each tensor. Without penalties, nothing leaves the device."""
        factors = self.layout.to_factors(x)
        _, gradient = self._sum_parts(samples, factors, with_gradient=True)
        self.work.passes += passes
        if any(factor.penalised for factor in self.layout.factors):
            moments = self.moments(factors)
            cost = penalty(moments)
            self._add_closed_forms(gradient, factors, moments, cost, ())
            for n, rows in enumerate(self.layout.rows):
                if self.layout.factors[n].kinked:
                    gradient[rows] += np.sign(x[rows]) * self.on_device(cost.l1[n])
        self.layout.apply_chain_rule(gradient, x)
        return gradient

    def sums(self, parts: Sequence[Sequence[Part]], factors: Array) -> np.ndarray:
        """Other sums than the losses, one for each tensor, weighted."""
        return self._reduce(self._sum_parts(parts, factors, with_gradient=False)[0], factors)[0]

    def moments(self, factors: Array) -> Moments:
        return self._reduce([], factors)[1]

    def _closed_form(
        self, segment: Segment, moments: Moments, cost: Penalty, tensors: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """`Q` and `c`, where `rows @ Q + c` is the gradient of the smooth penalties and the tensors' zeros."""
        n = segment.factor
        quadratic, linear = np.diag(2 * cost.ridge[n]), cost.l1[n] * (not self.layout.factors[n].kinked)
        for t in segment.tensors:
            if t in tensors and (term := self.terms[t]).zero_sum:
                grams, sums = moments.product(t, without=n)
                if term.zero_sum == "squares":
                    quadratic += 2 * term.weight * grams
                else:
                    linear += term.weight * sums
        return quadratic, linear

    def add_up(self, pieces: Sequence[Array]) -> np.ndarray:
        """Joins small device arrays, and adds them over processes: one synchronisation and one collective."""
        return self.comm.sum(self.backend.to_host(np.concatenate(pieces)))

    def on_device(self, array: np.ndarray) -> Array:
        return self.backend.xp.asarray(array.astype(self.backend.dtype))

    def _sum_parts(self, parts: Sequence[Sequence[Part]], factors: Array, with_gradient: bool) -> tuple[list, Array]:
        sent = self.comm.row_bytes_sent
        local = self.exchange.split(self.exchange.expand(factors))
        start = time.perf_counter()
        partial = self.backend.zeros((self.exchange.local_rows, factors.shape[1])) if with_gradient else None
        gradients = self.exchange.split(partial) if with_gradient else [None] * len(local)
        sums = [
            sum(part.add([local[n] for n in modes], [gradients[n] for n in modes], term.weight) for part in own)
            for term, modes, own in zip(self.terms, self.layout.modes, parts, strict=True)
        ]
        self.work.kernel_seconds += time.perf_counter() - start
        if not with_gradient:
            return sums, None
        gradient = self.exchange.fold(partial)
        self.work.gradient_bytes = self.comm.row_bytes_sent - sent
        return sums, gradient

    def _reduce(self, sums: Sequence[Array], factors: Array) -> tuple[np.ndarray, Moments]:
        scalars = [self.backend.xp.asarray(total, float).reshape(1) for total in sums]
        flat = self.add_up(scalars + local_moments(self.backend, self.layout, factors, self.layout.segments))
        return flat[: len(sums)], Moments(self.layout, flat[len(sums) :], factors.shape[1])

    def _loss(self, t: int, weighted_sum: float, moments: Moments) -> float:
        term = self.terms[t]
        loss = weighted_sum / term.weight
        if term.zero_sum == "squares":
            return loss + term.data.totals.sum_of_squares + moments.product(t)[0].sum()
        return loss + moments.product(t)[1].sum() if term.zero_sum == "total" else loss

    def _add_closed_forms(
        self, gradient: Array, factors: Array, moments: Moments, cost: Penalty, tensors: Sequence[int]
    ) -> None:
        for segment in self.layout.segments:
            quadratic, linear = self._closed_form(segment, moments, cost, tensors)
            if quadratic.any():
                add_products(self.backend, gradient[segment.rows], (factors[segment.rows], self.on_device(quadratic)))
            if linear.any():
                gradient[segment.rows] += self.on_device(linear)
