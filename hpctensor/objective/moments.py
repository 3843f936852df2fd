"""Rank-sized summaries of the factors, from which every closed form follows."""

from collections.abc import Sequence

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.dense import moments
from hpctensor.objective.layout import Layout, Segment
from hpctensor.tensor import Array


def local_moments(backend: Backend, layout: Layout, factors: Array, segments: Sequence[Segment]) -> list[Array]:
    """This process's share of the segments' moments, flat, ready to be joined and added over processes."""
    # Of a signed factor's sums, only L1 makes any use.
    return [moments(backend, factors[s.rows], absolute_sums=layout.factors[s.factor].kinked).ravel() for s in segments]


class Moments:
    """The Gram matrix and the column sums of each segment, over all processes."""

    def __init__(self, layout: Layout, flat: np.ndarray, rank: int) -> None:
        self.layout, self.rank = layout, rank
        self.table = flat.reshape(len(layout.segments), rank + 1, rank)

    def of(self, factor: int, tensor: int | None = None) -> np.ndarray:
        """A factor's Gram matrix above its column sums, over the tensor's rows or over all."""
        total = np.zeros(self.table.shape[1:])
        for number, segment in self.layout.segments_of[factor]:
            if tensor is None or tensor in segment.tensors:
                total += self.table[number]
        return total

    def product(self, tensor: int, without: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The elementwise products, over the tensor's factors, of their Gram matrices and of their sums."""
        product = np.ones(self.table.shape[1:])
        for factor in self.layout.modes[tensor]:
            if factor != without:
                product *= self.of(factor, tensor)
        return product[:-1], product[-1]

    def squared_norms(self) -> np.ndarray:
        """Factors by components."""
        return np.array([self.of(factor).diagonal() for factor in range(len(self.layout.factors))])
