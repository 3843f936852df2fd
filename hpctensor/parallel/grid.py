"""Cuts a tensor into one block for each process, and evens the blocks out.

Slabs of equal weight are not enough: modes are correlated, so with short modes and many processes some
blocks are much fuller than others. Heavy rows are moved and swapped between slabs to lower the sum of the
squared block loads.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hpctensor.backends.tiling import estimate_fibers
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries

_ROWS_DEALT_PER_SLAB = 64
# Cutting across fibers makes more of them, and each costs the kernel about this much of moving a row.
_ROWS_PER_FIBER = 0.05

_GOOD_ENOUGH = 1.03
_ROUNDS, _SWEEPS, _MOVABLE_ROWS = 3, 4, 1024


@dataclass(frozen=True)
class Grid:
    """Each mode's rows are grouped into slabs. A process's block is one slab of every mode."""

    shape: tuple[int, ...]
    slab_of_row: tuple[np.ndarray, ...]

    def process_of(self, entries: Entries) -> np.ndarray:
        process = np.zeros(len(entries), np.int32)
        for slabs, slab_of_row, index in zip(self.shape, self.slab_of_row, entries.coords, strict=True):
            if slabs > 1:
                process = process * slabs + slab_of_row.take(index)
        return process

    def rows_of(self, process: int) -> list[np.ndarray]:
        """For each mode, a mask of the rows in the process's block."""
        position = np.unravel_index(process, self.shape)
        return [slab_of_row == slab for slab_of_row, slab in zip(self.slab_of_row, position, strict=True)]


def plan_grid(row_counts: Sequence[np.ndarray], processes: int) -> Grid:
    """The grid that moves the fewest rows and splits the fewest fibers, with equal entries in its slabs."""
    shape = _cheapest_shape(row_counts, processes)
    return Grid(shape, tuple(map(_slabs, row_counts, shape)))


def _cheapest_shape(row_counts: Sequence[np.ndarray], processes: int) -> tuple[int, ...]:
    divisors = [n for n in range(1, processes + 1) if processes % n == 0]
    # For each number of blocks, the cheapest way to get it from the modes seen so far.
    best: dict[int, tuple[float, tuple[int, ...]]] = {1: (0.0, ())}
    fiber_mode, _, fibers = estimate_fibers(row_counts)
    for mode, counts in enumerate(row_counts):
        sizes, rows = np.unique(counts, return_counts=True)
        options: dict[int, list] = {}
        for slabs in divisors:
            cost = _rows_moved(sizes, rows, processes // slabs) + _overload(sizes, rows, slabs)
            if mode == fiber_mode:
                cost += _ROWS_PER_FIBER * min(fibers * slabs, sizes @ rows)
            for blocks, (so_far, shape) in best.items():
                if processes % (blocks * slabs) == 0:
                    options.setdefault(blocks * slabs, []).append((so_far + cost, (*shape, slabs)))
        best = {blocks: min(ways) for blocks, ways in options.items()}
    return best[processes][1]


def _rows_moved(sizes: np.ndarray, rows: np.ndarray, sharers: int) -> float:
    """The expected copies of a mode's rows, when each row's entries fall at random among the sharers."""
    return float(rows @ (sharers * (1 - (1 - 1 / sharers) ** sizes)))


def _overload(sizes: np.ndarray, rows: np.ndarray, slabs: int) -> float:
    """The entries' worth of waiting caused by a row too heavy for one slab."""
    return float(max(sizes[-1] * slabs - sizes @ rows, 0))


def _slabs(counts: np.ndarray, slabs: int) -> np.ndarray:
    """Deals the heaviest rows to the emptiest slabs, then tops each slab up with a range of the rest."""
    slab_of_row = np.zeros(len(counts), np.int32)
    if slabs == 1:
        return slab_of_row
    # Empty rows weigh a little, so that they spread out too.
    weights = counts + 1 / len(counts)
    heavy = np.argsort(-weights, kind="stable")[: _ROWS_DEALT_PER_SLAB * slabs]
    loads = [(0.0, slab) for slab in range(slabs)]
    for row in heavy:
        load, slab_of_row[row] = loads[0]
        heapq.heapreplace(loads, (load + weights[row], loads[0][1]))
    light = np.delete(np.arange(len(counts)), heavy)
    if len(light):
        filled = np.array([load for load, _ in sorted(loads, key=lambda pair: pair[1])])
        room = np.cumsum(np.maximum(math.fsum(weights) / slabs - filled, 0))
        reach = np.cumsum(weights[light])
        slab_of_row[light] = np.searchsorted(room[:-1] / room[-1], (reach - weights[light] / 2) / reach[-1])
    return slab_of_row


def block_loads(grid: Grid, chunks: Sequence[Entries], comm: Communicator) -> np.ndarray:
    """The entries in each block. The grid need not be one for this job. Collective."""
    loads = np.zeros(math.prod(grid.shape), np.int64)
    for chunk in chunks:
        loads += np.bincount(grid.process_of(chunk), minlength=len(loads))
    return comm.sum(loads).reshape(grid.shape)


def even_out(grid: Grid, row_counts: Sequence[np.ndarray], chunks: Sequence[Entries], comm: Communicator) -> Grid:
    """Takes a pass over the entries for each mode that it tries. Collective."""
    cut_modes = [mode for mode, slabs in enumerate(grid.shape) if slabs > 1]
    if len(cut_modes) < 2:
        return grid
    loads = block_loads(grid, chunks, comm)
    for mode in cut_modes * _ROUNDS:
        if loads.max() <= _GOOD_ENOUGH * loads.mean():
            break
        movable = np.argsort(-row_counts[mode], kind="stable")[:_MOVABLE_ROWS]
        profiles = _profiles(grid, mode, movable, chunks, comm)
        by_slab, slab_of_row = np.moveaxis(loads, mode, 0), grid.slab_of_row[mode].copy()
        before = slab_of_row[movable]
        after = comm.broadcast(
            _rearranged(before, profiles, by_slab.reshape(len(by_slab), -1)) if comm.is_root else before
        )
        np.subtract.at(by_slab, before, profiles.reshape(-1, *by_slab.shape[1:]))
        np.add.at(by_slab, after, profiles.reshape(-1, *by_slab.shape[1:]))
        slab_of_row[movable] = after
        grid = replace(grid, slab_of_row=(*grid.slab_of_row[:mode], slab_of_row, *grid.slab_of_row[mode + 1 :]))
    return grid


def _profiles(grid: Grid, mode: int, rows: np.ndarray, chunks: Sequence[Entries], comm: Communicator) -> np.ndarray:
    """How each of the rows spreads its entries over the blocks of its slab."""
    across = replace(grid, shape=(*grid.shape[:mode], 1, *grid.shape[mode + 1 :]))
    number = np.full(len(grid.slab_of_row[mode]), len(rows))
    number[rows] = np.arange(len(rows))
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
