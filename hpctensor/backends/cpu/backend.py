"""Packs entries into runs, and spreads the kernels over threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import pairwise
from types import ModuleType

import numpy as np
from numba.core import codegen, config

from hpctensor.backends.base import INNER_PRODUCT, TYPE_NAMES, Arrangement, Integrand, T, Urn, slices
from hpctensor.backends.cpu.cache import compiled
from hpctensor.backends.cpu.source import Variant, kernel_source
from hpctensor.backends.formulas import spell
from hpctensor.backends.reference import NUMBERS_IN_CACHE, HostArrays
from hpctensor.backends.tiling import ENTRIES_WORTH_A_THREAD, run_starts
from hpctensor.tensor import Array, Entries

_PREFETCH_ABOVE_BYTES = 2**18
_PIECES_WORTH_A_THREAD = 4


@dataclass(frozen=True)
class Runs:
    """A tile. Outer modes have an index for each run, inner modes for each entry, in sort order."""

    arrangement: Arrangement
    ends: np.ndarray
    indices: tuple[np.ndarray, ...]
    values: np.ndarray


class CpuBackend(HostArrays):
    name = "cpu"
    tile_entries = 2**19

    def __init__(self, dtype: np.dtype, threads: int = 1) -> None:
        self.dtype, self.threads = dtype, threads
        self._vector_bytes = _vector_bytes()
        self._pool = ThreadPoolExecutor(max(threads - 1, 1))
        self.description = f"{8 * self._vector_bytes}-bit SIMD, {threads} thread{'s' * (threads > 1)}"

    def over_pieces(self, task: Callable[[slice], T], rows: int, width: int) -> list[T]:
        pieces = slices(rows, width, NUMBERS_IN_CACHE)
        threads = min(self.threads, max(len(pieces) // _PIECES_WORTH_A_THREAD, 1))
        results = self._on_threads(lambda thread: list(map(task, pieces[thread::threads])), threads)
        return [result for of_thread in results for result in of_thread]

    def pack(self, entries: Entries, arrangement: Arrangement) -> list:
        if not len(entries):
            return []
        if arrangement.outer:
            return [_runs(entries, arrangement)]
        parts = min(self.threads, max(len(entries) // ENTRIES_WORTH_A_THREAD, 1))
        bounds = [len(entries) * part // parts for part in range(parts + 1)]
        return [_runs(entries[start:stop], arrangement) for start, stop in pairwise(bounds)]

    def values(self, tiles: Sequence, factors: Sequence[Array]) -> list[Array]:
        padded = [self._padded(factor) for factor in factors]

        def evaluate(tile: Runs) -> np.ndarray:
            model = np.empty(len(tile.values))
            self._run(tile, padded, [None] * len(factors), None, 1.0, model)
            return model

        return [evaluate(tile) for tile in tiles]

    def mttkrp(
        self,
        tiles: Sequence,
        factors: Sequence[Array],
        gradients: Sequence[Array | None],
        integrand: Integrand,
        scale: float,
    ) -> Array:
        if not tiles:
            return 0.0
        padded = [self._padded(factor) for factor in factors]
        shared = [
            self.zeros(factor.shape) if gradient is not None and gradient.shape != factor.shape else gradient
            for factor, gradient in zip(padded, gradients, strict=True)
        ]
        lead = tiles[0].arrangement.outer[:1]
        threads = min(self.threads, len(tiles))

        def work(thread: int) -> tuple[float, list]:
            sums = [
                rows if rows is None or thread == 0 or mode in lead else self.zeros(rows.shape)
                for mode, rows in enumerate(shared)
            ]
            mine = tiles[thread::threads]
            model = np.empty(0 if integrand is INNER_PRODUCT else max(len(tile.values) for tile in mine))
            return sum(self._run(tile, padded, sums, integrand, scale, model) for tile in mine), sums

        totals, sums = zip(*self._on_threads(work, threads), strict=True)
        for gradient, (first, *rest) in zip(gradients, zip(*sums, strict=True), strict=True):
            for private in rest:
                if private is not first:
                    first += private
            if first is not gradient:
                gradient += first[:, : factors[0].shape[1]]
        return sum(totals)

    def sample_entries(self, entries: Entries, count: int, key: int) -> Entries:
        positions = np.empty(count, np.int64)
        _samplers().draw_positions(len(entries), np.uint64(key), positions)
        return entries[positions]

    def sample_cells(self, urn: Urn, count: int, key: int) -> Entries:
        coords, weights = np.empty((len(urn.starts) - 1, count), np.uint32), np.empty(count)
        _samplers().draw_cells(urn.rows, urn.odds, urn.starts, urn.rejected, np.uint64(key), coords, weights)
        return Entries(tuple(coords), weights)

    def _on_threads(self, work: Callable[[int], T], threads: int) -> list[T]:
        # Each thread inherits the caller's context, in which NumPy keeps its error settings.
        others = [self._pool.submit(copy_context().run, work, thread) for thread in range(1, threads)]
        return [work(0), *(other.result() for other in others)]

    def _lanes(self, width: int) -> int:
        return min(self._vector_bytes // self.dtype.itemsize, 1 << (width - 1).bit_length())

    def _padded(self, factor: np.ndarray) -> np.ndarray:
        """The factor with zero columns that fill its last vector."""
        rows, rank = factor.shape
        if rank % self._lanes(rank) == 0:
            return np.ascontiguousarray(factor, self.dtype)
        padded = self.zeros((rows, rank + -rank % self._lanes(rank)))
        padded[:, :rank] = factor
        return padded

    def _run(
        self,
        tile: Runs,
        factors: Sequence[np.ndarray],
        gradients: Sequence[np.ndarray | None],
        integrand: Integrand | None,
        scale: float,
        model: np.ndarray,
    ) -> float:
        modes, outer_modes = tile.arrangement.modes, len(tile.arrangement.outer)
        factors, gradients = [factors[mode] for mode in modes], [gradients[mode] for mode in modes]
        width = factors[0].shape[1]
        variant = Variant(
            outer_modes=outer_modes,
            index_types=tuple(TYPE_NAMES[index.dtype] for index in tile.indices),
            data_type=TYPE_NAMES[tile.values.dtype],
            dtype=TYPE_NAMES[self.dtype],
            lanes=self._lanes(width),
            vectors=width // self._lanes(width),
            prefetched=tuple(n for n in range(outer_modes, len(modes)) if factors[n].nbytes > _PREFETCH_ABOVE_BYTES),
            value=spell(integrand.value) if integrand and integrand.value else None,
            slope=spell(integrand.slope) if integrand else None,
            linear=integrand is INNER_PRODUCT,
        )
        wanted = sum(1 << n for n, gradient in enumerate(gradients) if gradient is not None)
        outputs = [factors[0] if gradient is None else gradient for gradient in gradients]
        return _kernel(variant)(tile.ends, tile.values, model, scale, wanted, *tile.indices, *factors, *outputs)


def _runs(entries: Entries, arrangement: Arrangement) -> Runs:
    outer = [entries.coords[mode] for mode in arrangement.outer]
    starts = run_starts(outer) if outer else np.zeros(1, np.int64)
    return Runs(
        arrangement,
        ends=np.append(starts[1:], len(entries)),
        indices=(
            *(index.take(starts).astype(np.uint32) for index in outer),
            *(np.ascontiguousarray(entries.coords[mode]) for mode in arrangement.inner),
        ),
        values=np.ascontiguousarray(entries.values),
    )


@cache
def _kernel(variant: Variant) -> Callable[..., float]:
    return compiled(kernel_source(variant)).kernel


@cache
def _samplers() -> ModuleType:
    return compiled(files(__package__).joinpath("sampling.py").read_text())


def _vector_bytes() -> int:
    features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    enabled = features.split(",")
    return 64 if "+avx512f" in enabled else 32 if "+avx" in enabled else 16
