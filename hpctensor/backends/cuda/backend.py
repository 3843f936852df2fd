"""Packs entries on the device, and launches the kernels.

Entries are sorted into tiles, so a device can hold more than 2^31. A group of 4 to 32 threads, one for each component,
takes a stretch of a tile. The rows that change slowly stay in registers, which leaves one atomic row update for each
entry, or one for each mode but the longest where fibers are short. Short modes have several copies of their gradient,
so that those updates seldom collide.
"""

import math
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from types import ModuleType
from typing import Any

import cupy
import cupyx
import numpy as np

from hpctensor.backends.base import INNER_PRODUCT, TYPE_NAMES, Arrangement, CellDistribution, Integrand, T, slices
from hpctensor.backends.cuda import source
from hpctensor.backends.cuda.source import Variant
from hpctensor.backends.dense import Products
from hpctensor.backends.formulas import spelled
from hpctensor.tensor import Array, Entries

_NUMBERS_IN_A_PIECE = 2**25
_LONGEST_STRETCH = 128
_BLOCKS_PER_MULTIPROCESSOR = 32
_NUMBERS_IN_COPIES, _MOST_COPIES = 2**18, 32
_ENTRIES_WORTH_COPIES = 2**17


@dataclass(frozen=True)
class DeviceTile:
    """An index for each mode, in sort order, and a value and any weight for each entry, padded to whole batches."""

    arrangement: Arrangement
    indices: Array
    values: Array
    weights: Array | None


class CudaBackend:
    name = "gpu"
    xp: ModuleType = cupy
    threads = 1
    tile_entries = 2**26

    def __init__(self, dtype: np.dtype, index_on_node: int = 0) -> None:
        self.dtype = dtype
        self._device = cupy.cuda.Device(index_on_node % cupy.cuda.runtime.getDeviceCount())
        self._device.use()
        properties = cupy.cuda.runtime.getDeviceProperties(self._device.id)
        self.description = properties["name"].decode()
        self.location = f"{socket.gethostname()} {self._device.pci_bus_id}"
        self._blocks_to_fill_it = properties["multiProcessorCount"] * _BLOCKS_PER_MULTIPROCESSOR
        self._copies: dict[int, Array] = {}

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return cupy.zeros(shape, self.dtype)

    def empty(self, shape: tuple[int, ...]) -> Array:
        return cupy.empty(shape, self.dtype)

    def products(self, shape: tuple[int, ...]) -> Products:
        return Products()

    def to_device(self, *arrays: np.ndarray) -> list[Array]:
        if not arrays:
            return []
        flat = cupy.asarray(np.concatenate(arrays, axis=None, dtype=self.dtype))
        starts = accumulate(map(np.size, arrays), initial=0)
        return [flat[at : at + np.size(a)].reshape(np.shape(a)) for a, at in zip(arrays, starts, strict=False)]

    def to_host(self, array: Array) -> np.ndarray:
        return cupy.asnumpy(array)

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def staging(self, shape: tuple[int, ...]) -> np.ndarray:
        return cupyx.empty_pinned(shape, self.dtype)

    def free_bytes(self, sharers: int) -> int:
        return self._device.mem_info[0] // sharers + cupy.get_default_memory_pool().free_bytes()

    def over_pieces(self, task: Callable[[slice], T], rows: int, width: int) -> list[T]:
        return list(map(task, slices(rows, width, _NUMBERS_IN_A_PIECE)))

    def add_rows(self, target: Array, positions: Array, rows: Array, picks: Array) -> None:
        np.add.at(target, positions, rows[picks])

    def pack(self, entries: Entries, arrangement: Arrangement) -> list:
        if not (count := len(entries)):
            return []
        padded = count + -count % source.BATCH
        indices = cupy.zeros((len(entries.coords), padded), np.result_type(*(index.dtype for index in entries.coords)))
        for row, mode in enumerate(arrangement.modes):
            indices[row, :count] = entries.coords[mode]

        def with_padding(numbers: Array) -> Array:
            copy = cupy.zeros(padded, numbers.dtype)[:count]
            copy[:] = numbers
            return copy

        weights = None if entries.weights is None else with_padding(entries.weights)
        return [DeviceTile(arrangement, indices, with_padding(entries.values), weights)]

    def unpack(self, tile: Any) -> Entries:
        modes = tile.arrangement.modes
        coords = tuple(tile.indices[modes.index(n), : len(tile.values)] for n in sorted(modes))
        return Entries(coords, tile.values, tile.weights)

    def mttkrp(
        self,
        tiles: Sequence,
        factors: Sequence[Array],
        gradients: Sequence[Array | None],
        integrand: Integrand,
        scale: float,
    ) -> Array:
        total = cupy.zeros(())
        if not tiles:
            return total
        crowded = len(tiles[0].values) >= _ENTRIES_WORTH_COPIES
        lead = tiles[0].arrangement.outer[:1]
        # A raw kernel checks neither types nor strides.
        factors = [cupy.ascontiguousarray(factor, self.dtype) for factor in factors]
        plain = [None if each is None else cupy.ascontiguousarray(each, self.dtype) for each in gradients]
        targets = [
            self._copies_of(mode, gradient) if gradient is not None and crowded and mode not in lead else gradient
            for mode, gradient in enumerate(plain)
        ]
        for tile in tiles:
            kernels = self._launch(tile, factors, targets, integrand, scale, total)
        for gradient, sums, copies in zip(gradients, plain, targets, strict=True):
            if copies is not None and copies is not sums:
                size = copies[0].size
                _for_each(kernels["add_copies"], size, sums, copies, np.int64(len(copies)), np.int64(size))
            if gradient is not None and sums is not gradient:
                gradient[...] = sums
        return total

    def sample_entries(self, entries: Entries, count: int, key: int) -> Entries:
        positions = cupy.empty(count, np.int64)
        arguments = np.int64(len(entries)), np.uint64(key), np.int64(count), positions
        _for_each(_samplers().get_function("draw_positions"), count, *arguments)
        return entries.map(lambda array: array.take(positions))

    def sample_cells(self, cells: CellDistribution, count: int, key: int) -> Entries:
        order = len(cells.starts) - 1
        coords, weights = cupy.empty((order, count), np.uint32), cupy.empty(count)
        sizes = np.int64(len(cells.rejected)), np.uint64(key), np.int64(order), np.int64(count)
        _for_each(
            _samplers().get_function("draw_cells"),
            count,
            cells.rows,
            cells.odds,
            cells.starts,
            cells.rejected,
            *sizes,
            coords,
            weights,
        )
        return Entries(tuple(coords), weights)

    def _copies_of(self, mode: int, gradient: Array) -> Array:
        """Zeroed copies of a short mode's gradient. A long mode's atomics seldom collide anyway."""
        count = min(_NUMBERS_IN_COPIES // gradient.size, _MOST_COPIES)
        if count < 2:
            return gradient
        # One buffer serves every shape, since a stream's modes keep growing.
        if mode not in self._copies:
            self._copies[mode] = self.zeros((_NUMBERS_IN_COPIES,))
        return self._copies[mode][: count * gradient.size].reshape(count, *gradient.shape)

    def _launch(
        self,
        tile: DeviceTile,
        factors: Sequence[Array],
        gradients: Sequence[Array | None],
        integrand: Integrand,
        scale: float,
        result: Array,
    ) -> dict[str, Any]:
        value, slope = spelled(integrand, tile.weights is not None)
        variant = Variant(
            order=len(factors),
            outer_modes=len(tile.arrangement.outer),
            rank=factors[0].shape[1],
            index_type=TYPE_NAMES[tile.indices.dtype],
            data_type=TYPE_NAMES[tile.values.dtype],
            dtype=TYPE_NAMES[self.dtype],
            value=value,
            slope=slope,
            linear=integrand is INNER_PRODUCT,
            weight_type=None if tile.weights is None else TYPE_NAMES[tile.weights.dtype],
        )
        fields = [(factors[mode].data.ptr, *_locate(gradients[mode])) for mode in tile.arrangement.modes]
        modes = np.array([(fields,)], [("of", np.uint64, (len(fields), 4))])
        count, groups = len(tile.values), source.THREADS // 32 * (32 // variant.lanes)
        batches = math.ceil(count / (groups * self._blocks_to_fill_it * source.BATCH))
        stretch = min(max(batches, 4) * source.BATCH, _LONGEST_STRETCH)
        sizes = np.int64(count), np.int64(tile.indices.shape[1]), np.int64(stretch)
        kernels = _kernels(variant)
        weights = tile.values if tile.weights is None else tile.weights
        kernels["mttkrp"](
            (math.ceil(count / (groups * stretch)),),
            (source.THREADS,),
            (modes, tile.indices, tile.values, weights, *sizes, np.float64(scale), result),
        )
        return kernels


def _locate(gradient: Array | None) -> tuple[int, int, int]:
    """A gradient's address, its number of copies and their size."""
    if gradient is None:
        return 0, 1, 0
    copies = len(gradient) if gradient.ndim == 3 else 1
    return gradient.data.ptr, copies, gradient.size // copies


def _for_each(kernel: Any, count: int, *arguments: Any) -> None:
    # The driver refuses an empty grid.
    if count:
        kernel((math.ceil(count / source.THREADS),), (source.THREADS,), arguments)


@cache
def _kernels(variant: Variant) -> dict[str, Any]:
    module = cupy.RawModule(code=source.mttkrp_source(variant), options=source.OPTIONS)
    return {name: module.get_function(name) for name in ("mttkrp", "add_copies")}


@cache
def _samplers() -> Any:
    return cupy.RawModule(code=source.sampling_source(), options=source.OPTIONS)
