"""The unknowns: one buffer on each process, holding the rows that it owns of every factor."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hpctensor.objective.data import PackedTensor
from hpctensor.parallel.ownership import Ownership
from hpctensor.tensor import Array


@dataclass(frozen=True)
class Factor:
    name: str
    ownership: Ownership
    nonnegative: bool = False
    rooted: bool = False
    """The unknowns are square roots: losses that are infinite at zero converge far faster so."""
    ridge: float = 0.0
    l1: float = 0.0

    @property
    def penalised(self) -> bool:
        return self.ridge > 0 or self.l1 > 0

    @property
    def bounded(self) -> bool:
        return self.nonnegative and not self.rooted

    @property
    def kinked(self) -> bool:
        """Its L1 penalty has a corner at zero. For a nonnegative factor the penalty is simply linear."""
        return self.l1 > 0 and not self.nonnegative


@dataclass(frozen=True)
class Segment:
    """Rows of one factor that the same tensors cover. Most factors are a single segment."""

    factor: int
    rows: slice
    tensors: tuple[int, ...]


class Layout:
    def __init__(self, factors: Sequence[Factor], tensors: Sequence[PackedTensor]) -> None:
        self.factors = factors
        number = {factor.name: n for n, factor in enumerate(factors)}
        self.modes = [tuple(number[mode] for mode in tensor.modes) for tensor in tensors]
        """For each tensor, the numbers of its factors."""
        starts = np.cumsum([0, *(len(factor.ownership.owned) for factor in factors)]).tolist()
        self.rows = [slice(start, stop) for start, stop in pairwise(starts)]
        self.size = starts[-1]
        self.segments = [segment for n in range(len(factors)) for segment in self._segments(n, tensors)]
        self.segments_of = [
            [pair for pair in enumerate(self.segments) if pair[1].factor == n] for n in range(len(factors))
        ]
        """For each factor, its segments with their numbers."""
        self._rooted = [rows for rows, factor in zip(self.rows, factors, strict=True) if factor.rooted]

    def is_private(self, factor: int) -> bool:
        return sum(factor in modes for modes in self.modes) == 1

    def to_factors(self, unknowns: Array) -> Array:
        if not self._rooted:
            return unknowns
        if len(self._rooted) == len(self.factors):
            return unknowns * unknowns
        factors = unknowns.copy()
        for rows in self._rooted:
            factors[rows] *= unknowns[rows]
        return factors

    def to_unknowns(self, factors: Array) -> Array:
        unknowns = factors.copy() if self._rooted else factors
        for rows in self._rooted:
            unknowns[rows] = np.sqrt(factors[rows])
        return unknowns

    def apply_chain_rule(self, gradient: Array, unknowns: Array) -> None:
        for rows in self._rooted:
            gradient[rows] *= 2 * unknowns[rows]

    def _segments(self, n: int, tensors: Sequence[PackedTensor]) -> list[Segment]:
        name, owned = self.factors[n].name, self.factors[n].ownership.owned
        spans = {t: tensor.spans[tensor.modes.index(name)] for t, tensor in enumerate(tensors) if name in tensor.modes}
        edges = sorted({edge for span in spans.values() for edge in (span.start, span.stop)})
        starts = (self.rows[n].start + np.searchsorted(owned, edges)).tolist()
        return [
            Segment(n, slice(*bounds), tuple(t for t, span in spans.items() if edge in span))
            for edge, bounds in zip(edges[:-1], pairwise(starts), strict=True)
        ]
