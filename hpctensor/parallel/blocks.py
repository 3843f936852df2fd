"""Sends each entry to the process whose block holds it, and renumbers it by that process's rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.grid import Grid, plan_grid
from hpctensor.parallel.ownership import Ownership, Route, assign_rows
from hpctensor.tensor import Entries, SparseTensor, index_type


@dataclass(frozen=True)
class Block:
    """This process's part of a tensor. Its indices are positions in each factor's `Ownership.local`."""

    grid: tuple[int, ...]
    chunks: list[Entries]
    row_counts: list[np.ndarray]
    rows: list[np.ndarray]
    """For each mode, the local rows that lie in the block."""


def distribute(
    tensors: Sequence[SparseTensor],
    lengths: Mapping[str, int],
    routes: Mapping[str, Route],
    visit_zeros: Collection[str],
    keep_empty_rows: Collection[str],
    comm: Communicator,
) -> tuple[list[Block], dict[str, Ownership]]:
    """Takes the tensors' chunks from them.

    A tensor named in `visit_zeros` gets all the rows of its block, not only those that its entries touch.
    Rows that no entry touches anywhere are left out of the problem, except for tensors in `keep_empty_rows`.
    """
    kept = {mode: np.zeros(length, bool) for mode, length in lengths.items()}
    needed = {mode: np.zeros(length, bool) for mode, length in lengths.items()}
    placed = []
    for tensor in tensors:
        shape = [lengths[mode] for mode in tensor.modes]
        counts = _row_counts(tensor.chunks, shape)
        totals = [comm.sum(mine) for mine in counts]
        grid, chunks = plan_grid(totals, comm.size), tensor.chunks
        if comm.size > 1:
            chunks = _send_to_blocks(chunks, grid, len(shape), comm)
            counts = _row_counts(chunks, shape)
        in_block = grid.rows_of(comm.index)
        for n, (mode, span) in enumerate(zip(tensor.modes, tensor.spans, strict=True)):
            in_block[n][: span.start] = in_block[n][span.stop :] = False
            kept[mode][span.start : span.stop] |= tensor.name in keep_empty_rows
            kept[mode] |= totals[n] > 0
            needed[mode] |= in_block[n] if tensor.name in visit_zeros else counts[n] > 0
        placed.append((grid.shape, chunks, counts, in_block))
    factors = {mode: assign_rows(kept[mode], needed[mode] & kept[mode], routes.get(mode), comm) for mode in lengths}
    blocks = []
    for tensor, (grid_shape, chunks, counts, in_block) in zip(tensors, placed, strict=True):
        own = [factors[mode] for mode in tensor.modes]
        _renumber(chunks, own)
        counts = [mine[factor.local] for mine, factor in zip(counts, own, strict=True)]
        rows = [np.flatnonzero(mask[factor.local]) for mask, factor in zip(in_block, own, strict=True)]
        blocks.append(Block(grid_shape, chunks, counts, rows))
    return blocks, factors


def _row_counts(chunks: Sequence[Entries], shape: Sequence[int]) -> list[np.ndarray]:
    counts = [np.zeros(length, np.int64) for length in shape]
    for chunk in chunks:
        for total, index in zip(counts, chunk.coords, strict=True):
            np.add.at(total, index, 1)
    return counts


def _send_to_blocks(chunks: list[Entries], grid: Grid, order: int, comm: Communicator) -> list[Entries]:
    """One chunk from each process in each round, which bounds both messages and memory."""
    nothing = Entries((np.zeros(0, np.uint16),) * order, np.zeros(0, np.float32))
    received = []
    for _ in range(comm.max([len(chunks)])[0]):
        chunk = chunks.pop() if chunks else nothing
        process = grid.process_of(chunk).astype(np.min_scalar_type(comm.size))
        chunk = chunk[np.argsort(process, kind="stable")]
        bounds = np.cumsum([0, *np.bincount(process, minlength=comm.size)])
        received.append(Entries.join(comm.deliver([chunk[start:stop] for start, stop in pairwise(bounds)])))
    return [chunk for chunk in received if len(chunk)]


def _renumber(chunks: list[Entries], factors: Sequence[Ownership]) -> None:
    positions = []
    for factor in factors:
        positions.append(np.zeros(factor.length, index_type(len(factor.local))))
        positions[-1][factor.local] = np.arange(len(factor.local))
    for n, chunk in enumerate(chunks):
        chunks[n] = Entries(tuple(map(np.take, positions, chunk.coords)), chunk.values)
