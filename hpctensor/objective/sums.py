"""Ways to add up a loss over a tensor's cells, and its gradient with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from hpctensor.backends.base import INNER_PRODUCT, Backend, Integrand, Tile
from hpctensor.objective.boxes import OverAllCells
from hpctensor.objective.data import PackedTensor
from hpctensor.objective.loss import Loss
from hpctensor.tensor import Array

Summation: TypeAlias = Literal["closed form", "listed cells", "all cells", "fixed sample"]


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


def exact_parts(data: PackedTensor, loss: Loss, path: Summation, backend: Backend) -> list[Part]:
    """Everything but the closed-form sum over zeros, which needs no pass over cells."""
    if path == "listed cells":
        return [OverEntries(backend, data.listed, loss.whole)]
    listed = OverEntries(backend, data.listed, loss.excess)
    if path == "all cells":
        assert data.coordinates is not None
        return [listed, OverAllCells(backend, data.block_rows, data.coordinates.missing, loss)]
    if loss.zero_sum == "squares":
        listed = OverEntries(backend, data.listed, INNER_PRODUCT, -2.0)
    return [listed, OverEntries(backend, data.missing, loss.weighted_zero, -1.0)]
