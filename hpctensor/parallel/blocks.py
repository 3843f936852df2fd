"""Sends each entry to the process whose block holds it, and renumbers it by that process's rows."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hpctensor.backends.tiling import effective_length
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.grid import Grid, even_out, plan_grid
from hpctensor.parallel.ownership import Ownership, Route, assign_rows
from hpctensor.tensor import Entries, SparseTensor, index_type, module_of, on_host

_MOST_ARRIVALS = 2**24
_ROWS_ALWAYS_FILLED = 2**16


@dataclass(frozen=True)
class Block:
    """This process's part of a tensor. Its indices are positions in each factor's `Ownership.local`."""

    grid: tuple[int, ...]
    chunks: list[Entries]
    row_counts: list[np.ndarray]
    rows: list[np.ndarray]
    """For each mode, the local rows that lie in the block."""
    busy_cells: float
    """About how many cells of the whole tensor its entries are spread over."""


@dataclass(frozen=True)
class Placement:
    """The tensors to distribute, and which rows they need."""

    tensors: Sequence[SparseTensor]
    lengths: Mapping[str, int]
    routes: Mapping[str, Route]
    visit_zeros: bool
    """Whether a block needs all its rows, and not only those that its entries touch."""
    keep_empty_rows: Collection[str]
    """The tensors whose rows count even if no entry touches them. Other such rows are left out of the problem."""
    whole_modes: Collection[str] = ()
    """The modes whose rows all count, since a constraint keeps them from being zero."""
    filled_modes: Collection[str] = ()
    """Those in which a prior gives empty rows a value. They count unless most are only gaps in the numbering."""
    undivided: Sequence[str] = ()
    """The modes that one process has to own."""
    groups: Sequence[tuple[str, str, np.ndarray]] = ()
    """Each mode that is made of another, after that one; that one; and its own row for each row of that, or -1."""

    def owner(self, mode: str, processes: int) -> int | None:
        return self.undivided.index(mode) % processes if mode in self.undivided else None

    def shape(self, tensor: SparseTensor) -> list[int]:
        return [self.lengths[mode] for mode in tensor.modes]

    def visits_zeros_of(self, tensor: SparseTensor) -> bool:
        return self.visit_zeros and tensor.absent == "zero"

    def mark_kept(self, kept: dict[str, np.ndarray], tensor: SparseTensor, totals: Sequence[np.ndarray]) -> None:
        for mode, span, counts in zip(tensor.modes, tensor.spans, totals, strict=True):
            kept[mode][span.start : span.stop] |= tensor.name in self.keep_empty_rows or mode in self.whole_modes
            if mode in self.filled_modes and len(span) <= max(2 * counts.sum(), _ROWS_ALWAYS_FILLED):
                kept[mode][span.start : span.stop] = True
            kept[mode] |= counts > 0

    def keep_groups_whole(self, kept: dict[str, np.ndarray]) -> None:
        """A row counts if one that is made of it does, and the other way round."""
        for mode, source, groups in reversed(self.groups):
            kept[source] |= kept[mode][groups] & (groups >= 0)
        for mode, source, groups in self.groups:
            kept[mode][groups[kept[source] & (groups >= 0)]] = True


def fit_grid(tensor: SparseTensor, totals: Sequence[np.ndarray], processes: int, comm: Communicator) -> Grid:
    # Planned once: on other processors, grids of equal cost would round to another winner.
    return even_out(comm.broadcast(plan_grid(totals, processes)), totals, tensor.chunks, comm)


def distribute(placement: Placement, comm: Communicator) -> tuple[list[Block], dict[str, Ownership]]:
    """Takes the tensors' chunks from them."""
    tensors, placed = placement.tensors, []
    kept, needed = ({mode: np.zeros(rows, bool) for mode, rows in placement.lengths.items()} for _ in range(2))
    for tensor in tensors:
        counts = count_rows(tensor.chunks, placement.shape(tensor))
        totals = [comm.sum(mine) for mine in counts]
        grid, chunks = fit_grid(tensor, totals, comm.size, comm), tensor.chunks
        if comm.size > 1:
            chunks = _send_to_blocks(chunks, grid, comm)
            counts = count_rows(chunks, placement.shape(tensor))
        placement.mark_kept(kept, tensor, totals)
        in_block = grid.rows_of(comm.index)
        for mode, span, mask, mine in zip(tensor.modes, tensor.spans, in_block, counts, strict=True):
            mask[: span.start] = mask[span.stop :] = False
            needed[mode] |= mask if placement.visits_zeros_of(tensor) else mine > 0
        placed.append((grid.shape, chunks, counts, in_block, math.prod(map(effective_length, totals))))
    placement.keep_groups_whole(kept)
    factors = {
        mode: assign_rows(rows, needed[mode] & rows, placement.routes.get(mode), comm, placement.owner(mode, comm.size))
        for mode, rows in kept.items()
    }
    blocks = []
    for tensor, (grid_shape, chunks, counts, in_block, busy_cells) in zip(tensors, placed, strict=True):
        own = [factors[mode] for mode in tensor.modes]
        _renumber(chunks, own)
        counts = [mine[factor.local] for mine, factor in zip(counts, own, strict=True)]
        rows = [np.flatnonzero(mask[factor.local]) for mask, factor in zip(in_block, own, strict=True)]
        blocks.append(Block(grid_shape, chunks, counts, rows, busy_cells))
    return blocks, factors


def count_rows(chunks: Sequence[Entries], shape: Sequence[int]) -> list[np.ndarray]:
    counts = [np.zeros(length, np.int64) for length in shape]
    for chunk in chunks:
        for total, index in zip(counts, chunk.coords, strict=True):
            if isinstance(index, np.ndarray):
                np.add.at(total, index, 1)
            else:
                total += on_host(np.bincount(index.astype(np.int32), minlength=len(total)))
    return counts


def _send_to_blocks(chunks: list[Entries], grid: Grid, comm: Communicator) -> list[Entries]:
    """One chunk from each process in each round, which bounds both messages and memory."""
    nothing = Entries((np.zeros(0, np.uint16),) * len(grid.shape), np.zeros(0, np.float32))
    received = []
    for _ in range(comm.max([len(chunks)])[0]):
        chunk = chunks.pop() if chunks else nothing
        process = grid.process_of(chunk).astype(np.min_scalar_type(comm.size))
        chunk, counts = chunk[np.argsort(process, kind="stable")], np.bincount(process, minlength=comm.size)
        parcels = [chunk[start:stop] for start, stop in pairwise(np.cumsum([0, *counts]))]
        # From a sorted file, every process's chunk may be bound for the same block.
        parts = math.ceil(comm.sum(counts).max() / _MOST_ARRIVALS)
        received += [Entries.join(comm.alltoall([parcel[n::parts] for parcel in parcels])) for n in range(parts)]
    return [chunk for chunk in received if len(chunk)]


def _renumber(chunks: list[Entries], factors: Sequence[Ownership]) -> None:
    positions = []
    for factor in factors:
        positions.append(np.zeros(factor.length, index_type(len(factor.local))))
        positions[-1][factor.local] = np.arange(len(factor.local))
    for n, chunk in enumerate(chunks):
        positions = list(map(module_of(chunk.values).asarray, positions))
        chunks[n] = Entries(tuple(map(np.take, positions, chunk.coords)), chunk.values)
