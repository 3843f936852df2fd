"""Evens out a grid's blocks.

Slabs of equal weight are not enough: modes are correlated, so with short modes and many processes some
blocks are much fuller than others. Heavy rows are moved and swapped between slabs to lower the sum of the
squared block loads.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.grid import Grid
from hpctensor.tensor import Entries

_GOOD_ENOUGH = 1.03
_ROUNDS, _SWEEPS, _MOVABLE_ROWS = 3, 4, 1024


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
