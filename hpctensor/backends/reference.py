"""The plain back end: gather, multiply, scatter-add. The others are tested against it."""

import math
import socket
from collections.abc import Callable, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from hpctensor.backends.base import Arrangement, CellDistribution, Integrand, T, slices
from hpctensor.backends.dense import Products
from hpctensor.backends.hashing import cell_keys, uniform
from hpctensor.backends.memory import Recycler, free_host_bytes
from hpctensor.tensor import Array, Entries

NUMBERS_IN_CACHE = 2**16


class HostArrays:
    """The part of a back end that only depends on its arrays being NumPy's."""

    xp: ModuleType = np
    location = socket.gethostname()
    dtype: np.dtype

    def zeros(self, shape: tuple[int, ...]) -> Array:
        array = self.empty(shape)
        array.fill(0)
        return array

    def empty(self, shape: tuple[int, ...]) -> Array:
        return self._recycler.take(math.prod(shape) * self.dtype.itemsize).view(self.dtype).reshape(shape)

    @cached_property
    def _recycler(self) -> Recycler:
        return Recycler()

    def products(self, shape: tuple[int, ...]) -> Products:
        return Products()

    def to_device(self, *arrays: np.ndarray) -> list[Array]:
        return [np.asarray(array, self.dtype) for array in arrays]

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def synchronize(self) -> None:
        """Work on the host is done when its call returns."""

    def staging(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.empty(shape, self.dtype)

    def free_bytes(self, sharers: int) -> int:
        return free_host_bytes(sharers)


class NumpyBackend(HostArrays):
    name = "numpy"
    description = "plain NumPy"
    threads = 1
    tile_entries = 2**16

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype

    def over_pieces(self, task: Callable[[slice], T], rows: int, width: int) -> list[T]:
        return list(map(task, slices(rows, width, NUMBERS_IN_CACHE)))

    def add_rows(self, target: Array, positions: Array, rows: Array, picks: Array) -> None:
        np.add.at(target, positions, rows[picks])

    def pack(self, entries: Entries, arrangement: Arrangement) -> list:
        step = self.tile_entries
        return [entries[start : start + step] for start in range(0, len(entries), step)]

    def unpack(self, tile: Any) -> Entries:
        return tile

    def mttkrp(
        self,
        tiles: Sequence,
        factors: Sequence[Array],
        gradients: Sequence[Array | None],
        integrand: Integrand,
        scale: float,
    ) -> Array:
        total = 0.0
        for tile in tiles:
            x, rows = tile.values.astype(float), _rows(tile, factors)
            m = np.sum(math.prod(rows), axis=1, dtype=float)
            value, slope = integrand.formulas(tile.weights is not None)
            arguments = (x, m) if tile.weights is None else (x, m, tile.weights.astype(float))
            slopes = scale * np.broadcast_to(slope(*arguments), m.shape)[:, None]
            for mode, gradient in enumerate(gradients):
                if gradient is not None:
                    others = math.prod(rows[:mode] + rows[mode + 1 :])
                    np.add.at(gradient, tile.coords[mode], (slopes * others).astype(self.dtype))
            if value is not None:
                total += scale * value(*arguments).sum()
        return total

    def sample_entries(self, entries: Entries, count: int, key: int) -> Entries:
        return entries[(uniform(key, np.arange(count)) * len(entries)).astype(np.int64)]

    def sample_cells(self, cells: CellDistribution, count: int, key: int) -> Entries:
        lengths = np.diff(cells.starts)[:, None]
        draws = uniform(key, np.arange(len(lengths) * count)).reshape(len(lengths), count)
        slots = cells.starts[:-1, None] + (draws * lengths).astype(np.int64)
        coords = tuple(cells.rows[slots])
        return Entries(coords, cells.odds[slots].prod(axis=0) * ~np.isin(cell_keys(coords), cells.rejected))


def _rows(tile: Entries, factors: Sequence[Array]) -> list[Array]:
    return [factor[index] for factor, index in zip(factors, tile.coords, strict=True)]
