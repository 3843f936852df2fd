"""Lays factors out for the kernels, and spreads those over threads."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from hpctensor.backends.base import INNER_PRODUCT, TYPE_NAMES, Arrangement, CellDistribution, Integrand, T, slices
from hpctensor.backends.boxes import Box, add_through_khatri_rao, khatri_rao
from hpctensor.backends.cpu.dense import WIDEST, CompiledProducts, write_add_rows, write_slopes
from hpctensor.backends.cpu.machine import Machine, address, host
from hpctensor.backends.cpu.sparse import CpuVariant, Runs, write_draw_cells, write_draw_positions, write_mttkrp
from hpctensor.backends.dense import Products
from hpctensor.backends.formulas import spelled
from hpctensor.backends.reference import NUMBERS_IN_CACHE, HostArrays
from hpctensor.backends.tiling import ENTRIES_WORTH_A_THREAD
from hpctensor.tensor import Array, Entries
from hpctensor.words import counted

_PREFETCH_ABOVE_BYTES = 2**18
_PIECES_WORTH_A_THREAD = 2
# What a thread holds while it sorts a tile or passes over it grows with the tile, so many threads get smaller ones.
_SMALLEST_TILE, _LARGEST_TILE, _ENTRIES_IN_ALL_THREADS = 2**17, 2**19, 2**21
# At rank 16, so many entries take about the memory of a row. Whole copies may take as much as the entries do.
_ENTRIES_WORTH_A_COPIED_ROW = 8
# By the size of a vector. Wider rows would spill from the registers, and their factors from the cache.
_VECTORS_IN_A_SLAB = {64: 4, 32: 4, 16: 8}
_NUMBERS_WORTH_COMPILING = 2**19


class CpuBackend(HostArrays):
    name = "cpu"

    def __init__(self, dtype: np.dtype, threads: int = 1, machine: Machine | None = None) -> None:
        self.dtype, self.threads, self._machine = dtype, threads, machine or host()
        self.tile_entries = min(max(_ENTRIES_IN_ALL_THREADS // threads, _SMALLEST_TILE), _LARGEST_TILE)
        self._pool = ThreadPoolExecutor(max(threads - 1, 1))
        self.description = f"{8 * self._machine.vector_bytes}-bit SIMD, {counted(threads, 'thread')}"

    def zeros(self, shape: tuple[int, ...]) -> Array:
        if math.prod(shape) <= NUMBERS_IN_CACHE:
            return super().zeros(shape)
        # Written at once: a fresh page that is added to faults twice, to be read and then to be written.
        flat = self.empty((math.prod(shape),))
        self.over_pieces(lambda part: flat[part].fill(0), len(flat), 1)
        return flat.reshape(shape)

    def over_pieces(self, task: Callable[[slice], T], rows: int, width: int) -> list[T]:
        if rows * width <= NUMBERS_IN_CACHE:
            return [task(slice(0, rows))]
        pieces = slices(rows, width, NUMBERS_IN_CACHE)
        threads = min(self.threads, max(len(pieces) // _PIECES_WORTH_A_THREAD, 1))
        bounds = [len(pieces) * thread // threads for thread in range(threads + 1)]
        results = self._on_threads(lambda n: list(map(task, pieces[bounds[n] : bounds[n + 1]])), threads)
        return [result for of_thread in results for result in of_thread]

    def products(self, shape: tuple[int, ...]) -> Products:
        is_worth_it = math.prod(shape) >= _NUMBERS_WORTH_COMPILING and shape[1] <= WIDEST and self.dtype == np.float64
        return CompiledProducts(self._machine) if is_worth_it else Products()

    def add_rows(self, target: Array, positions: Array, rows: Array, picks: Array) -> None:
        rows = np.ascontiguousarray(rows, self.dtype)
        positions, picks = (np.ascontiguousarray(index, np.int64) for index in (positions, picks))

        def boundary(at: int) -> int:
            """Two threads must not add to one row."""
            while 0 < at < len(positions) and positions[at] == positions[at - 1]:
                at += 1
            return at

        def of_piece(part: slice) -> None:
            part = slice(boundary(part.start), boundary(part.stop))
            self._add_rows(target, positions[part], rows, picks[part])

        self.over_pieces(of_piece, len(picks), target.shape[1])

    def pack(self, entries: Entries, arrangement: Arrangement) -> list:
        if not len(entries):
            return []
        if arrangement.outer:
            return [Runs.of(entries, arrangement)]
        parts = min(self.threads, max(len(entries) // ENTRIES_WORTH_A_THREAD, 1))
        bounds = [len(entries) * part // parts for part in range(parts + 1)]
        return [Runs.of(entries[start:stop], arrangement) for start, stop in pairwise(bounds)]

    def unpack(self, tile: Any) -> Entries:
        return tile.entries()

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
        if isinstance(tiles[0], Box):
            return self._add_boxes(tiles, factors, gradients, integrand, scale)
        # The inner product is a sum over components, so it can take a few of them at a time.
        slabs = self._slabs(factors[0].shape[1]) if integrand is INNER_PRODUCT else [slice(None)]
        return sum(
            self._add_slab(
                tiles,
                [self._padded(factor[:, slab]) for factor in factors],
                [None if gradient is None else gradient[:, slab] for gradient in gradients],
                integrand,
                scale,
            )
            for slab in slabs
        )

    def sample_entries(self, entries: Entries, count: int, key: int) -> Entries:
        positions = np.empty(count, np.int64)
        self._machine.kernel(write_draw_positions)(len(entries), key, count, address(positions))
        return entries[positions]

    def sample_cells(self, cells: CellDistribution, count: int, key: int) -> Entries:
        coords, weights = np.empty((len(cells.starts) - 1, count), np.uint32), np.empty(count)
        # Keys are hashes, so their top bits lead to a few of them, where a whole search would miss the cache often.
        bits = max(min(len(cells.rejected), count // 8).bit_length(), 1)
        lowest = np.arange(2**bits, dtype=np.uint64) << np.uint64(64 - bits)
        buckets = np.append(np.searchsorted(cells.rejected, lowest), len(cells.rejected))
        arrays = map(address, (cells.rows, cells.odds, cells.starts, cells.rejected, buckets, coords, weights))
        self._machine.kernel(write_draw_cells)(*arrays, 64 - bits, key, len(coords), count)
        return Entries(tuple(coords), weights)

    def _add_slab(
        self, tiles: Sequence[Runs], factors: list[np.ndarray], gradients: list, integrand: Integrand, scale: float
    ) -> float:
        """Threads share the rows of the first outer mode, which no two tiles do, and add to copies of the others.

        Where whole copies would be large, each tile adds to a copy of just the rows that it touches.
        """
        shared = [
            gradient if gradient is None or self._is_padded(gradient) else self.zeros(factor.shape)
            for factor, gradient in zip(factors, gradients, strict=True)
        ]
        threads = min(self.threads, len(tiles))
        if threads == 1:
            total, copies = self._run(tiles, factors, shared, integrand, scale), [shared]
        else:
            total, copies = self._run_on_threads(tiles, factors, shared, integrand, scale, threads)
        for gradient, own in zip(gradients, zip(*copies, strict=True), strict=True):
            if addends := [copy for copy in own if copy is not None and copy is not gradient]:
                self._add_into(gradient, addends)
        return total

    def _run_on_threads(
        self, tiles: Sequence[Runs], factors: list, shared: list, integrand: Integrand, scale: float, threads: int
    ) -> tuple[float, list[list]]:
        """Returns the sum, and for each thread the whole copies that it added to. The first thread's are `shared`."""
        entries = sum(len(tile.values) for tile in tiles)
        copied = [n for n, rows in enumerate(shared) if rows is not None and n not in tiles[0].arrangement.outer[:1]]
        # One copy is always quicker whole.
        compact = [n for n in copied if (threads - 2) * len(shared[n]) * _ENTRIES_WORTH_A_COPIED_ROW > entries]
        copies = [shared, *([None] * len(shared) for _ in range(1, threads))]
        # Not this class's own, which would wait for the threads that are at work here.
        own_zeros = super().zeros

        # One block for all the tiles in turn. Arrays that threads allocated would stay in their own heaps.
        most_rows = {n: max(len(tile.compacted(n)[0]) for tile in tiles) for n in compact}
        room = {n: self.empty((threads - 1, rows, shared[n].shape[1])) for n, rows in most_rows.items()}

        def work(batch: Sequence[Runs], thread: int) -> tuple[float, list]:
            if not thread:
                return self._run(batch[::threads], factors, shared, integrand, scale), shared
            sums = list(shared)
            for n in copied:
                if n in compact:
                    sums[n] = room[n][thread - 1, : len(batch[thread].compacted(n)[0])]
                    sums[n].fill(0)
                elif copies[thread][n] is None:
                    sums[n] = copies[thread][n] = own_zeros(shared[n].shape)
                else:
                    sums[n] = copies[thread][n]
            return self._run(batch[thread::threads], factors, sums, integrand, scale, compact), sums

        def of_batch(batch: Sequence[Runs]) -> float:
            totals, sums = zip(*self._on_threads(partial(work, batch), min(threads, len(batch))), strict=True)
            for n in compact:
                addends = [(tile.compacted(n)[0], own[n]) for tile, own in zip(batch[1:], sums[1:], strict=True)]
                self._add_compact(shared[n], addends, threads)
            return sum(totals)

        step = threads if compact else len(tiles)
        return sum(of_batch(tiles[start : start + step]) for start in range(0, len(tiles), step)), copies

    def _add_compact(self, target: np.ndarray, addends: list[tuple[np.ndarray, np.ndarray]], threads: int) -> None:
        """Adds rows at ascending positions. Each thread takes a range of the target, so the order of a sum is fixed."""

        def work(thread: int) -> None:
            bounds = len(target) * thread // threads, len(target) * (thread + 1) // threads
            for positions, rows in addends:
                start, stop = positions.searchsorted(bounds)
                self._add_rows(target, positions[start:stop], rows, np.arange(start, stop))

        self._on_threads(work, threads)

    def _add_rows(self, target: np.ndarray, positions: np.ndarray, rows: np.ndarray, picks: np.ndarray) -> None:
        width = target.shape[1]
        kernel = self._machine.kernel(write_add_rows, TYPE_NAMES[self.dtype], self._lanes(width))
        kernel(len(picks), width, address(positions), address(picks), address(target), address(rows))

    def _add_boxes(
        self, boxes: Sequence[Box], factors: Sequence[Array], gradients: Sequence, integrand: Integrand, scale: float
    ) -> float:
        """Threads share the matrix's longer side, and add to copies of the other."""
        first = boxes[0]
        sides = first.arrangement.outer, first.arrangement.inner
        parts = [[np.asarray(factors[n], float) for n in modes] for modes in sides]
        left, right = map(khatri_rao, parts)
        is_linear, is_tall = integrand is INNER_PRODUCT, len(left) >= len(right)
        wants_left, wants_right = (
            any(gradient is not None for gradient in map(gradients.__getitem__, modes)) for modes in sides
        )
        # The inner product follows from either gradient.
        wants_left |= is_linear and not wants_right
        formulas = spelled(integrand, is_weighted=False)
        lanes = self._machine.vector_bytes // 8
        kernel = self._machine.kernel(write_slopes, TYPE_NAMES[first.cells.dtype], first.counted, *formulas, lanes)
        shared, threads = np.zeros_like(left if is_tall else right), min(self.threads, len(boxes))

        def work(thread: int) -> tuple[float, np.ndarray]:
            own, total, room = np.zeros_like(right if is_tall else left), 0.0, np.zeros(first.cells.size)
            of_left, of_right = (shared, own) if is_tall else (own, shared)
            for box in boxes:
                if (box.rows if is_tall else box.columns).start * threads // len(shared) != thread:
                    continue
                slopes = cells = box.cells
                if not (is_linear and box.counted == "all"):
                    slopes = room[: cells.size].reshape(cells.shape)
                    if not is_linear:
                        np.dot(left[box.rows], right[box.columns].T, out=slopes)
                    total += kernel(*cells.shape, cells.strides[0] // cells.itemsize, address(cells), address(slopes))
                if wants_left:
                    of_left[box.rows] += slopes @ right[box.columns]
                if wants_right:
                    of_right[box.columns] += slopes.T @ left[box.rows]
            return total, own

        totals, copies = zip(*self._on_threads(work, threads), strict=True)
        sums = [shared, sum(copies[1:], copies[0])][:: 1 if is_tall else -1]
        for of_product, own, modes in zip(sums, parts, sides, strict=True):
            add_through_khatri_rao(scale, of_product, own, [gradients[n] for n in modes])
        if is_linear:
            return scale * float(np.vdot(sums[0], left) if wants_left else np.vdot(sums[1], right))
        return scale * sum(totals)

    def _add_into(self, gradient: np.ndarray, addends: list[np.ndarray]) -> None:
        def of_piece(part: slice) -> None:
            first, *others = (addend[part] for addend in addends)
            for other in others:
                first += other
            gradient[part] += first[:, : gradient.shape[1]]

        self.over_pieces(of_piece, *addends[0].shape)

    def _run(
        self,
        tiles: Sequence[Runs],
        factors: Sequence[np.ndarray],
        gradients: Sequence[np.ndarray | None],
        integrand: Integrand,
        scale: float,
        compact: Sequence[int] = (),
    ) -> float:
        model = None if integrand is INNER_PRODUCT else np.empty(max(len(tile.values) for tile in tiles))
        modes, outer_modes = tiles[0].arrangement.modes, len(tiles[0].arrangement.outer)
        factors, gradients = [factors[mode] for mode in modes], [gradients[mode] for mode in modes]
        width = factors[0].shape[1]
        kernels = {}
        for types in {tile.types for tile in tiles}:
            index_types, data_type, weight_type = types
            value, slope = spelled(integrand, weight_type is not None)
            kernels[types] = self._machine.kernel(
                write_mttkrp,
                CpuVariant(
                    outer_modes,
                    index_types,
                    data_type,
                    dtype=TYPE_NAMES[self.dtype],
                    lanes=self._lanes(width),
                    vectors=width // self._lanes(width),
                    wanted=tuple(n for n, gradient in enumerate(gradients) if gradient is not None),
                    prefetched=tuple(
                        n for n in range(outer_modes, len(modes)) if factors[n].nbytes > _PREFETCH_ABOVE_BYTES
                    ),
                    value=value,
                    slope=slope,
                    linear=integrand is INNER_PRODUCT,
                    value_lanes=self._machine.vector_bytes // 8,
                    compact=tuple(map(modes.index, compact)),
                    weight_type=weight_type,
                ),
            )
        arrays = [address(array) for array in (*factors, *gradients, model)]
        return sum(
            kernels[tile.types](*tile.arguments, *arrays, *(address(tile.compacted(n)[1]) for n in compact), scale)
            for tile in tiles
        )

    def _on_threads(self, work: Callable[[int], T], threads: int) -> list[T]:
        # Each thread inherits the caller's context, in which NumPy keeps its error settings.
        others = [self._pool.submit(copy_context().run, work, thread) for thread in range(1, threads)]
        return [work(0), *(other.result() for other in others)]

    def _lanes(self, width: int) -> int:
        return min(self._machine.vector_bytes // self.dtype.itemsize, 1 << (width - 1).bit_length())

    def _slabs(self, rank: int) -> list[slice]:
        lanes = self._lanes(rank)
        vectors = math.ceil(rank / lanes)
        count = max(math.ceil((vectors - 1) / _VECTORS_IN_A_SLAB[self._machine.vector_bytes]), 1)
        return [slice(*bounds) for bounds in pairwise(lanes * math.ceil(vectors * n / count) for n in range(count + 1))]

    def _is_padded(self, rows: np.ndarray) -> bool:
        return rows.shape[1] % self._lanes(rows.shape[1]) == 0 and rows.flags.c_contiguous and rows.dtype == self.dtype

    def _padded(self, factor: np.ndarray) -> np.ndarray:
        """The factor with zero columns that fill its last vector."""
        if self._is_padded(factor):
            return factor
        rows, rank = factor.shape
        padded = self.zeros((rows, rank + -rank % self._lanes(rank)))
        self.over_pieces(lambda part: np.copyto(padded[part, :rank], factor[part]), rows, rank)
        return padded
