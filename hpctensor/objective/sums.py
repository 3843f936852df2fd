"""Ways to add up a loss over a tensor's cells, and its gradient with it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, Protocol, TypeAlias

import numpy as np

from hpctensor.backends.base import INNER_PRODUCT, Backend, Integrand, Tile
from hpctensor.objective.data import PackedTensor
from hpctensor.objective.loss import Loss
from hpctensor.tensor import Array

Path: TypeAlias = Literal["closed form", "listed cells", "all cells", "fixed sample"]

_HOST_BOX, _DEVICE_BOX = 2**15, 2**25


class Part(Protocol):
    def add(self, factors: Sequence[Array], gradients: Sequence[Array | None], weight: float) -> Array:
        """This process's weighted share of a sum. Adds its gradient in each mode that is not None."""


@dataclass(frozen=True)
class OverEntries:
    backend: Backend
    tiles: Sequence[Tile]
    integrand: Integrand
    scale: float = 1.0

    def add(self, factors: Sequence[Array], gradients: Sequence[Array | None], weight: float) -> Array:
        return self.backend.mttkrp(self.tiles, factors, gradients, self.integrand, weight * self.scale)


@dataclass(frozen=True)
class OverAllCells:
    """The loss if every cell of the block were zero, by matrix products over one small box at a time."""

    backend: Backend
    rows: Sequence[np.ndarray]
    loss: Loss

    def add(self, factors: Sequence[Array], gradients: Sequence[Array | None], weight: float) -> Array:
        modes = sorted(range(len(factors)), key=lambda mode: len(self.rows[mode]))
        total = 0.0
        for box in self._boxes([self.backend.xp.asarray(self.rows[mode]) for mode in modes]):
            *outer, last = (factors[mode][rows].astype(float) for mode, rows in zip(modes, box, strict=True))
            grids = [rows.reshape(-1, *[1] * (len(outer) - 1 - n), rows.shape[1]) for n, rows in enumerate(outer)]
            fibers = reduce(np.multiply, grids)
            flat = fibers.reshape(-1, last.shape[1])
            m = flat @ last.T
            total += weight * self.loss.value(0.0, m).sum()
            if gradients[0] is None:
                continue
            slopes = weight * self.loss.slope(0.0, m)
            along = (slopes @ last).reshape(fibers.shape)
            sums = [
                reduce(np.multiply, grids[:n] + grids[n + 1 :], along).sum(
                    axis=tuple(k for k in range(len(outer)) if k != n)
                )
                for n in range(len(outer))
            ]
            for mode, rows, addend in zip(modes, box, [*sums, slopes.T @ flat], strict=True):
                gradient: Array = gradients[mode]
                gradient[rows] += addend
        return total

    def _boxes(self, rows: Sequence[Array]) -> Iterator[tuple[Array, ...]]:
        room, pieces = _HOST_BOX if self.backend.xp is np else _DEVICE_BOX, []
        for index in reversed(rows):
            step = max(min(len(index), room), 1)
            pieces.append([index[start : start + step] for start in range(0, len(index), step)])
            room //= step
        return itertools.product(*reversed(pieces))


def exact_parts(data: PackedTensor, loss: Loss, path: Path, backend: Backend) -> list[Part]:
    """Everything but the closed-form sum over zeros, which needs no pass over cells."""
    if path == "listed cells":
        return [OverEntries(backend, data.listed, loss.whole)]
    missing = OverEntries(backend, data.missing, loss.weighted_zero, -1.0)
    if path == "closed form" and loss.zero_sum == "squares":
        return [OverEntries(backend, data.listed, INNER_PRODUCT, -2.0), missing]
    parts: list[Part] = [OverEntries(backend, data.listed, loss.excess), missing]
    return parts if path == "closed form" else [*parts, OverAllCells(backend, data.block_rows, loss)]
