"""Cuts a tensor into one block for each process, and evens the blocks out.

Slabs of equal weight are not enough: modes are correlated, so with short modes and many processes some
blocks are much fuller than others. Heavy rows are moved and swapped between slabs to lower the sum of the
squared block loads.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hpctensor.backends.tiling import effective_length
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.spread_array import SpreadArray, distinct
from hpctensor.tensor import Entries

_ROWS_DEALT_PER_SLAB = 64
# Cutting across fibers makes more of them, and each costs the kernel about this much of moving a row.
_ROWS_PER_FIBER = 0.05

_GOOD_ENOUGH = 1.03
_ROUNDS, _SWEEPS, _MOVABLE_ROWS = 3, 4, 1024
_BITS_OF_A_TABLE = 18


@dataclass(frozen=True)
class RowMap:
    """A number for each row of a mode, which is the same from each of the ascending `starts` up to the next."""

    length: int
    starts: np.ndarray
    values: np.ndarray
    """None is negative."""

    @staticmethod
    def constant(length: int, value: int) -> "RowMap":
        return RowMap(length, np.zeros(1, np.int64), np.array([value]))

    def take(self, rows: np.ndarray) -> np.ndarray:
        shift, table = self._table
        if not shift:
            return table.take(rows)
        found = table.take(rows.astype(np.uint32, copy=False) >> shift)
        unsure = np.flatnonzero(found < 0)
        found[unsure] = self._search(rows[unsure])
        return found

    def changed(self, rows: np.ndarray, values: np.ndarray) -> "RowMap":
        starts = distinct([self.starts, rows, rows + 1])
        merged = self._search(starts)
        merged[np.searchsorted(starts, rows)] = values
        return RowMap(self.length, starts, merged)

    def rows_with(self, value: int, span: range) -> np.ndarray:
        edges = np.append(self.starts, self.length).clip(span.start, span.stop)
        starts, lengths = edges[:-1][self.values == value], np.diff(edges)[self.values == value]
        return np.arange(lengths.sum()) + np.repeat(starts + lengths - np.cumsum(lengths), lengths)

    @cached_property
    def _table(self) -> tuple[int, np.ndarray]:
        """A search takes ten times as long as a look-up. This has the value of each 2^shift rows, or -1 if several."""
        shift = max(self.length.bit_length() - _BITS_OF_A_TABLE, 0)
        table = self._search(np.arange(0, self.length, 2**shift)).astype(np.int32)
        table[self.starts[self.starts % 2**shift != 0] >> shift] = -1
        return shift, table

    def _search(self, rows: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.starts, rows, "right") - 1]


@dataclass(frozen=True)
class RowLoads:
    """How many entries each row of a tensor's mode has, over all processes."""

    counts: SpreadArray
    sizes: np.ndarray
    """The distinct counts, ascending."""
    rows: np.ndarray
    """How many rows have each size."""

    @staticmethod
    def of(counts: SpreadArray) -> "RowLoads":
        """Collective."""
        sizes, rows = np.unique(counts.own, return_counts=True)
        all_sizes = distinct(counts.comm.allgather(sizes))
        all_rows = np.zeros(len(all_sizes), np.int64)
        all_rows[np.searchsorted(all_sizes, sizes)] = rows
        return RowLoads(counts, all_sizes, counts.comm.sum(all_rows))

    @property
    def total(self) -> int:
        return int(self.sizes @ self.rows)

    @property
    def effective_length(self) -> float:
        return effective_length(self.sizes, self.rows)

    @property
    def busy_rows(self) -> int:
        """How many rows have an entry."""
        return int(self.rows[self.sizes > 0].sum())

    def with_cost_of_rows(self, rows: int) -> "RowLoads":
        """Returns loads in which the `rows`, which are all or the busy ones, weigh what the entries do. Collective."""
        own = self.counts.own
        counts = True if rows > self.busy_rows else own > 0
        return RowLoads.of(replace(self.counts, own=own + counts * math.ceil(self.total / max(rows, 1))))

    def heaviest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """So many rows and their counts, from the fullest down and then by id. Collective."""
        counts, comm = self.counts.own, self.counts.comm
        count = min(count, len(self.counts))
        least = self.sizes[::-1][np.searchsorted(np.cumsum(self.rows[::-1]), count)]
        tied = np.flatnonzero(counts == least)
        room = count - self.rows[self.sizes > least].sum() - sum(comm.allgather(len(tied))[: comm.index])
        own = np.append(np.flatnonzero(counts > least), tied[: max(room, 0)])
        rows, sizes = np.concatenate(comm.allgather(np.array([self.counts.first + own, counts[own]])), axis=1)
        order = np.lexsort((rows, -sizes))
        return rows[order], sizes[order]


@dataclass(frozen=True)
class Grid:
    """Each mode's rows are grouped into slabs. A process's block is one slab of every mode."""

    shape: tuple[int, ...]
    slab_of_row: tuple[RowMap, ...]

    def process_of(self, entries: Entries) -> np.ndarray:
        process = np.zeros(len(entries), np.int32)
        for slabs, slab_of_row, index in zip(self.shape, self.slab_of_row, entries.coords, strict=True):
            if slabs > 1:
                process = process * slabs + slab_of_row.take(index)
        return process

    def slabs_of(self, process: int) -> list[int]:
        """For each mode, the slab of the process's block."""
        return list(map(int, np.unravel_index(process, self.shape)))


def plan_grid(
    loads: Sequence[RowLoads], processes: int, comm: Communicator, whole_rows: Sequence[int] | None = None
) -> Grid:
    """Returns the grid that moves the fewest rows and splits the fewest fibers, with equal loads in its slabs.

    Where a block needs every row of its slabs, `whole_rows` says how many rows each mode has. Collective.
    """
    lengths = [load.effective_length for load in loads]
    fiber_mode = np.argmax(lengths)
    fibers = math.prod(sorted(lengths)[:-1])

    def cost(mode: int, slabs: int) -> float:
        load = loads[mode]
        sharers = processes // slabs
        moved = whole_rows[mode] * sharers if whole_rows else _rows_moved(load.sizes, load.rows, sharers)
        cut_fibers = _ROWS_PER_FIBER * min(fibers * slabs, load.total) if mode == fiber_mode else 0
        return moved + _overload(load.sizes, load.rows, slabs) + cut_fibers

    # Chosen once: on other processors, grids of equal cost would round to another winner.
    shape = comm.broadcast(_cheapest_shape(cost, len(loads), processes) if comm.is_root else ())
    if whole_rows:
        # Where ids follow popularity, a slab with its share of the entries could have nearly all the rows.
        loads = [load.with_cost_of_rows(rows) for load, rows in zip(loads, whole_rows, strict=True)]
    return Grid(shape, tuple(map(_slabs, loads, shape)))


def rows_of_whole_slabs(rows: Sequence[int], processes: int) -> list[int]:
    """Returns about how many of each mode's rows a block has, on the grid that gives it the fewest in all."""
    shape = _cheapest_shape(lambda mode, slabs: rows[mode] / slabs, len(rows), processes)
    return [math.ceil(count / slabs) for count, slabs in zip(rows, shape, strict=True)]


def _cheapest_shape(cost: Callable[[int, int], float], order: int, processes: int) -> tuple[int, ...]:
    """Returns each mode's slabs, with the product `processes`, for which the sum of `cost(mode, slabs)` is least."""
    divisors = [n for n in range(1, processes + 1) if processes % n == 0]
    # For each number of blocks, the cheapest way to get it from the modes seen so far.
    best: dict[int, tuple[float, tuple[int, ...]]] = {1: (0.0, ())}
    for mode in range(order):
        options: dict[int, list] = {}
        for slabs in divisors:
            own = cost(mode, slabs)
            for blocks, (so_far, shape) in best.items():
                if processes % (blocks * slabs) == 0:
                    options.setdefault(blocks * slabs, []).append((so_far + own, (*shape, slabs)))
        best = {blocks: min(ways) for blocks, ways in options.items()}
    return best[processes][1]


def _rows_moved(sizes: np.ndarray, rows: np.ndarray, sharers: int) -> float:
    """The expected copies of a mode's rows, when each row's entries fall at random among the sharers."""
    return float(rows @ (sharers * (1 - (1 - 1 / sharers) ** sizes)))


def _overload(sizes: np.ndarray, rows: np.ndarray, slabs: int) -> float:
    """The entries' worth of waiting caused by a row too heavy for one slab."""
    return float(max(sizes[-1] * slabs - sizes @ rows, 0))


def _slabs(load: RowLoads, slabs: int) -> RowMap:
    """Deals the heaviest rows to the emptiest slabs, then tops each slab up with a range of the rest. Collective."""
    length = len(load.counts)
    if slabs == 1:
        return RowMap.constant(length, 0)
    heavy, sizes = load.heaviest(_ROWS_DEALT_PER_SLAB * slabs)
    dealt, loads = [], [(0.0, slab) for slab in range(slabs)]
    # Empty rows weigh a little, so that they spread out too.
    for weight in (sizes + 1 / length).tolist():
        filled, slab = loads[0]
        dealt.append(slab)
        heapq.heapreplace(loads, (filled + weight, slab))
    fills = np.array([filled for filled, _ in sorted(loads, key=lambda pair: pair[1])])
    rest = load.total - sizes.sum() + 1
    room = np.cumsum(np.maximum((math.fsum(fills) + rest) / slabs - fills, 0))
    cuts = _rows_up_to(room[:-1] / room[-1] * rest, load.counts, heavy)
    return RowMap(length, np.append(0, cuts), np.arange(slabs)).changed(heavy, np.array(dealt))


def _rows_up_to(weights: np.ndarray, counts: SpreadArray, without: np.ndarray) -> np.ndarray:
    """How many rows from the first on make each weight, if some are taken to be empty. Collective."""
    comm, own = counts.comm, counts.own.copy()
    own[without[(without >= counts.first) & (without < counts.first + len(own))] - counts.first] = 0
    # Only whole numbers are added up, so that the result does not depend on how the rows are shared out.
    middles = sum(comm.allgather(own.sum())[: comm.index]) + np.cumsum(own) - own / 2
    middles += (np.arange(counts.first, counts.first + len(own)) + 0.5) / len(counts)
    return comm.sum(np.searchsorted(middles, weights, "right"))


def block_loads(grid: Grid, chunks: Sequence[Entries], comm: Communicator) -> np.ndarray:
    """The entries in each block. The grid need not be one for this job. Collective."""
    loads = np.zeros(math.prod(grid.shape), np.int64)
    for chunk in chunks:
        loads += np.bincount(grid.process_of(chunk), minlength=len(loads))
    return comm.sum(loads).reshape(grid.shape)


def even_out(grid: Grid, row_loads: Sequence[RowLoads], chunks: Sequence[Entries], comm: Communicator) -> Grid:
    """Takes a pass over the entries for each mode that it tries. Collective."""
    cut_modes = [mode for mode, slabs in enumerate(grid.shape) if slabs > 1]
    if len(cut_modes) < 2:
        return grid
    loads = block_loads(grid, chunks, comm)
    for mode in cut_modes * _ROUNDS:
        if loads.max() <= _GOOD_ENOUGH * loads.mean():
            break
        movable, _ = row_loads[mode].heaviest(_MOVABLE_ROWS)
        profiles = _profiles(grid, mode, movable, chunks, comm)
        by_slab = np.moveaxis(loads, mode, 0)
        before = grid.slab_of_row[mode].take(movable)
        after = comm.broadcast(
            _rearranged(before, profiles, by_slab.reshape(len(by_slab), -1)) if comm.is_root else before
        )
        np.subtract.at(by_slab, before, profiles.reshape(-1, *by_slab.shape[1:]))
        np.add.at(by_slab, after, profiles.reshape(-1, *by_slab.shape[1:]))
        slab_of_row = grid.slab_of_row[mode].changed(movable, after)
        grid = replace(grid, slab_of_row=(*grid.slab_of_row[:mode], slab_of_row, *grid.slab_of_row[mode + 1 :]))
    return grid


def _profiles(grid: Grid, mode: int, rows: np.ndarray, chunks: Sequence[Entries], comm: Communicator) -> np.ndarray:
    """How each of the rows spreads its entries over the blocks of its slab."""
    across = replace(grid, shape=(*grid.shape[:mode], 1, *grid.shape[mode + 1 :]))
    number = RowMap.constant(grid.slab_of_row[mode].length, len(rows)).changed(rows, np.arange(len(rows)))
    table = np.zeros((len(rows) + 1, math.prod(across.shape)), np.int64)
    for chunk in chunks:
        np.add.at(table.ravel(), number.take(chunk.coords[mode]) * table.shape[1] + across.process_of(chunk), 1)
    return comm.sum(table[:-1])


def _rearranged(slabs: np.ndarray, profiles: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """Gives each row in turn its best move or swap. Dot products are all that it takes to price one."""
    slabs, rows, weights = slabs.copy(), np.arange(len(slabs)), profiles.astype(float)
    overlap, pressure = weights @ weights.T, weights @ loads.T
    for row in np.tile(rows, _SWEEPS):
        home = slabs[row]
        moves = pressure[row] - pressure[row, home] + overlap[row, row]
        swaps = moves[slabs] + pressure[:, home] - pressure[rows, slabs] + overlap.diagonal() - 2 * overlap[row]
        partner, target = swaps.argmin(), moves.argmin()
        changes = [(row, slabs[partner]), (partner, home)] if swaps[partner] < moves[target] else [(row, target)]
        if min(swaps[partner], moves[target]) < 0:
            for moved, slab in changes:
                pressure[:, slabs[moved]] -= overlap[moved]
                pressure[:, slab] += overlap[moved]
                slabs[moved] = slab
    return slabs
