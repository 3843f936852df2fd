"""Ways to add up a loss over a tensor's cells, and its gradient with it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, Protocol, TypeAlias

import numpy as np

from hpctensor.backends.base import INNER_PRODUCT, Backend, Integrand, Tile
from hpctensor.errors import InputError
from hpctensor.objective.data import PackedTensor
from hpctensor.objective.losses import Loss
from hpctensor.tensor import Array, Entries

Summation: TypeAlias = Literal["closed form", "listed cells", "all cells", "fixed sample"]

_HOST_BOX_CELLS, _DEVICE_BOX_CELLS = 2**15, 2**23

# w (x - m)^2 is w x^2, which is constant; m^2, which the closed form has; and this, which is -2 w x m + (w - 1) m^2.
_WEIGHTED_SQUARES = Integrand(
    lambda x, m: -2 * x * m, lambda x, m: -2 * x, counted=Integrand(lambda x, m: m * m, lambda x, m: 2 * m)
)

# Zeros are enumerated while that takes no longer than sampling them would.
_ZEROS_ALWAYS_ENUMERATED = 2_000_000
_ZEROS_ENUMERATED_PER_NONZERO = 10
_MOST_ZEROS_ENUMERATED = 10**13


def are_enumerated(zeros: int, listed: int, asked: str | None = None) -> bool:
    """Returns whether a tensor's zeros are visited one by one, and not sampled. `asked` is the key `solver.zeros`."""
    if asked == "all" and zeros > _MOST_ZEROS_ENUMERATED:
        raise InputError(f"solver.zeros: all cannot visit more than {_MOST_ZEROS_ENUMERATED:.0e} cells. Use sample.")
    if asked and zeros:
        return asked == "all"
    return zeros <= max(_ZEROS_ALWAYS_ENUMERATED, _ZEROS_ENUMERATED_PER_NONZERO * listed)


class Part(Protocol):
    def add(self, factors: Sequence[Array], gradients: Sequence[Array | None], weight: float) -> Array:
        """This process's weighted share of a sum. Adds its gradient in each mode that is not None."""


@dataclass(frozen=True)
class OverEntries:
    backend: Backend
    tiles: Sequence[Tile]
    integrand: Integrand
    scale: float = 1.0
    cells: Entries | None = None
    """What the tiles hold, where that has been kept."""

    def add(self, factors: Sequence[Array], gradients: Sequence[Array | None], weight: float) -> Array:
        return self.backend.mttkrp(self.tiles, factors, gradients, self.integrand, weight * self.scale)


def exact_parts(data: PackedTensor, loss: Loss, path: Summation) -> list[Part]:
    """Everything but the closed-form sum over zeros, which needs no pass over cells. The listed cells come first."""
    listed, missing = data.cells or (None, None)
    if path == "listed cells":
        return [OverEntries(data.backend, data.listed, loss.whole, cells=listed)]
    excess = OverEntries(data.backend, data.listed, loss.excess, cells=listed)
    if path == "all cells":
        assert missing is not None
        return [excess, OverAllCells(data.backend, data.block_rows, missing, loss)]
    if loss.zero_sum == "squares":
        integrand, scale = (_WEIGHTED_SQUARES, 1.0) if data.stats.is_weighted else (INNER_PRODUCT, -2.0)
        excess = OverEntries(data.backend, data.listed, integrand, scale, listed)
    return [excess, OverEntries(data.backend, data.missing, loss.weighted_zero, -1.0, missing)]


class OverAllCells:
    """Sums a loss over all the cells of a block as if they were zero, by matrix products over small boxes.

    Missing cells are masked. Subtracting them afterwards would not do: nothing keeps their loss small.
    """

    def __init__(self, backend: Backend, rows: Sequence[np.ndarray], missing: Entries, loss: Loss) -> None:
        self._loss, xp = loss, backend.xp
        self._modes = sorted(range(len(rows)), key=lambda mode: len(rows[mode]))
        rows = [rows[mode] for mode in self._modes]
        room = _HOST_BOX_CELLS if xp is np else _DEVICE_BOX_CELLS
        sides: list[int] = []
        for index in reversed(rows):
            sides.insert(0, max(min(len(index), room), 1))
            room //= sides[0]
        self._pieces = [
            [xp.asarray(index[start : start + side]) for start in range(0, len(index), side)]
            for index, side in zip(rows, sides, strict=True)
        ]
        self._masked: dict[int, tuple[Array, ...]] = {}
        """For each box that has missing cells, by its number, their positions in it."""
        if len(missing):
            cells = [
                np.searchsorted(index, backend.to_host(missing.coords[m]))
                for index, m in zip(rows, self._modes, strict=True)
            ]
            piece, within = np.divmod(cells, np.array(sides)[:, None])
            box = np.ravel_multi_index(tuple(piece), [len(pieces) for pieces in self._pieces])
            order = np.argsort(box)
            for group in np.split(order, np.flatnonzero(np.diff(box[order])) + 1):
                self._masked[int(box[group[0]])] = tuple(xp.asarray(within[:, group].astype(np.int32)))

    def add(self, factors: Sequence[Array], gradients: Sequence[Array | None], weight: float) -> Array:
        total = 0.0
        for number, box in enumerate(itertools.product(*self._pieces)):
            *outer, last = (factors[mode][rows].astype(float) for mode, rows in zip(self._modes, box, strict=True))
            # Each outer mode gets an axis of its own, so that their product has a row for every fiber.
            spread = [rows.reshape(-1, *[1] * (len(outer) - 1 - n), rows.shape[1]) for n, rows in enumerate(outer)]
            fibers = reduce(np.multiply, spread)
            flat = fibers.reshape(-1, last.shape[1])
            m = flat @ last.T
            total += weight * self._without_missing(self._loss.value(0.0, m), number, box).sum()
            if any(gradient is not None for gradient in gradients):
                slopes = self._without_missing(weight * self._loss.slope(0.0, m), number, box)
                addends = [*_sums_over_fibers((slopes @ last).reshape(fibers.shape), spread), slopes.T @ flat]
                for mode, rows, addend in zip(self._modes, box, addends, strict=True):
                    if (gradient := gradients[mode]) is not None:
                        gradient[rows] += addend
        return total

    def _without_missing(self, cells: Array, number: int, box: Sequence[Array]) -> Array:
        if number in self._masked:
            cells = cells.copy()
            cells.reshape([len(rows) for rows in box])[self._masked[number]] = 0
        return cells


def _sums_over_fibers(of_fiber: Array, spread: list[Array]) -> list[Array]:
    """For each outer mode, the fibers' gradients times the other outer rows, added up by row."""
    axes = set(range(len(spread)))
    return [
        reduce(np.multiply, spread[:n] + spread[n + 1 :], of_fiber).sum(axis=tuple(axes - {n})) for n in sorted(axes)
    ]
