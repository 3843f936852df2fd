"""Sends each entry to the process whose block holds it, and renumbers it by that process's rows."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.delivery import send_entries
from hpctensor.parallel.grid import Grid, RowLoads, even_out, plan_grid
from hpctensor.parallel.ownership import Ownership, Route, assign_rows
from hpctensor.parallel.spread_array import SpreadArray, distinct
from hpctensor.tensor import Array, Entries, SparseTensor, index_type, module_of, on_host

_ROWS_ALWAYS_FILLED = 2**16
_ROWS_ALWAYS_TABULATED = 2**16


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

    def keeps_empty_rows(self, tensor: SparseTensor, mode: str, span: range, load: RowLoads) -> bool:
        is_filled = mode in self.filled_modes and len(span) <= max(2 * load.total, _ROWS_ALWAYS_FILLED)
        return is_filled or tensor.name in self.keep_empty_rows or mode in self.whole_modes

    def mark_kept(self, kept: Mapping[str, SpreadArray], tensor: SparseTensor, loads: Sequence[RowLoads]) -> None:
        for mode, span, load in zip(tensor.modes, tensor.spans, loads, strict=True):
            if self.keeps_empty_rows(tensor, mode, span, load):
                kept[mode].part(span).fill(True)
            kept[mode].own[load.counts.own > 0] = True

    def keep_groups_whole(self, kept: Mapping[str, SpreadArray]) -> None:
        """A row counts if one that is made of it does, and the other way round. Collective."""
        own = [
            (kept[mode], kept[fine], groups[kept[fine].first :][: len(kept[fine].own)])
            for mode, fine, groups in self.groups
        ]
        for coarse, fine, groups in reversed(own):
            fine.own[groups >= 0] |= coarse.take(groups[groups >= 0])
        for coarse, fine, groups in own:
            rows = distinct([groups[fine.own & (groups >= 0)]])
            coarse.combine(np.maximum, rows, np.ones(len(rows), bool))


class Touched(NamedTuple):
    """The ascending ids of the rows that this process's entries have in one mode, and how many have each."""

    rows: np.ndarray
    counts: np.ndarray


def fit_grid(
    tensor: SparseTensor,
    loads: Sequence[RowLoads],
    processes: int,
    comm: Communicator,
    placement: Placement,
) -> Grid:
    """Returns the tensor's grid for a job of so many processes. Collective."""
    whole_rows = None
    if placement.visits_zeros_of(tensor):
        whole_rows = [
            len(span) if placement.keeps_empty_rows(tensor, mode, span, load) else load.busy_rows
            for mode, span, load in zip(tensor.modes, tensor.spans, loads, strict=True)
        ]
    return even_out(plan_grid(loads, processes, comm, whole_rows), loads, tensor.chunks, comm)


def distribute(placement: Placement, comm: Communicator) -> tuple[list[Block], dict[str, Ownership]]:
    """Takes the tensors' chunks from them."""
    kept = {mode: SpreadArray.zeros(rows, bool, comm) for mode, rows in placement.lengths.items()}
    placed = [_place(tensor, placement, kept, comm) for tensor in placement.tensors]
    placement.keep_groups_whole(kept)
    needed = {mode: [np.zeros(0, np.int64)] for mode in kept}
    for tensor, (grid, _, touched, _) in zip(placement.tensors, placed, strict=True):
        for n, (mode, span, slab) in enumerate(zip(tensor.modes, tensor.spans, grid.slabs_of(comm.index), strict=True)):
            if placement.visits_zeros_of(tensor):
                rows = grid.slab_of_row[n].rows_with(slab, span)
                needed[mode].append(rows[kept[mode].take(rows)])
            else:
                needed[mode].append(touched[n].rows)
    factors = {
        mode: assign_rows(
            marks, distinct(needed.pop(mode)), placement.routes.get(mode), placement.owner(mode, comm.size)
        )
        for mode, marks in kept.items()
    }
    blocks = []
    for tensor, (grid, chunks, touched, busy_cells) in zip(placement.tensors, placed, strict=True):
        own = [factors[mode] for mode in tensor.modes]
        _renumber(chunks, own)
        counts = [np.zeros(len(factor.local), np.int64) for factor in own]
        in_block = []
        for n, (factor, span, slab) in enumerate(zip(own, tensor.spans, grid.slabs_of(comm.index), strict=True)):
            counts[n][np.searchsorted(factor.local, touched[n].rows)] = touched[n].counts
            start, stop = np.searchsorted(factor.local, [span.start, span.stop])
            in_block.append(start + np.flatnonzero(grid.slab_of_row[n].take(factor.local[start:stop]) == slab))
        blocks.append(Block(grid.shape, chunks, counts, in_block, busy_cells))
    return blocks, factors


def _place(
    tensor: SparseTensor, placement: Placement, kept: Mapping[str, SpreadArray], comm: Communicator
) -> tuple[Grid, list[Entries], list[Touched], float]:
    """The tensor's grid, this process's entries and their rows, and the busy cells. It marks the rows that count."""
    shape, chunks = placement.shape(tensor), tensor.chunks
    touched = touched_rows(chunks, shape)
    loads = [RowLoads.of(totals) for totals in total_counts(touched, shape, comm)]
    grid = fit_grid(tensor, loads, comm.size, comm, placement)
    placement.mark_kept(kept, tensor, loads)
    if comm.size > 1:
        touched.clear()
        chunks = send_entries(chunks, grid.process_of, comm)
        touched = touched_rows(chunks, shape)
    return grid, chunks, touched, math.prod(load.effective_length for load in loads)


def touched_rows(chunks: Sequence[Entries], shape: Sequence[int]) -> list[Touched]:
    touched = []
    for n, length in enumerate(shape):
        if not chunks or _is_worth_a_table(length, chunks):
            [counts] = count_rows(
                [Entries((chunk.coords[n],), chunk.values) for chunk in chunks], [length * bool(chunks)]
            )
            rows = np.flatnonzero(counts)
            counts = counts[rows]
        else:
            rows, counts = np.unique(np.concatenate([chunk.coords[n] for chunk in chunks]), return_counts=True)
        touched.append(Touched(rows.astype(np.int64, copy=False), counts))
    return touched


def total_counts(touched: Sequence[Touched], shape: Sequence[int], comm: Communicator) -> list[SpreadArray]:
    """For each mode, the entries in each row over all processes. Collective."""
    totals = [SpreadArray.zeros(length, np.int64, comm) for length in shape]
    for total, own in zip(totals, touched, strict=True):
        total.combine(np.add, *own)
    return totals


def _is_worth_a_table(length: int, chunks: Sequence[Entries]) -> bool:
    """Whether an array as long as a mode is small beside the entries. Only a job of one has them on a GPU."""
    is_on_device = any(module_of(chunk.values) is not np for chunk in chunks)
    return is_on_device or length <= max(sum(map(len, chunks)) // 2, _ROWS_ALWAYS_TABULATED)


def count_rows(chunks: Sequence[Entries], shape: Sequence[int]) -> list[np.ndarray]:
    counts = [np.zeros(length, np.int64) for length in shape]
    for chunk in chunks:
        for total, index in zip(counts, chunk.coords, strict=True):
            if isinstance(index, np.ndarray):
                np.add.at(total, index, 1)
            else:
                # CuPy 14.0 adds no signed 64-bit integers, and its bincount overflows beyond two million rows.
                on_device = np.zeros_like(index, np.uint32, shape=total.shape)
                np.add.at(on_device, index, 1)
                total += on_host(on_device)
    return counts


def _renumber(chunks: list[Entries], factors: Sequence[Ownership]) -> None:
    lookups = [_position_finder(factor, chunks) for factor in factors] if chunks else []
    for n, chunk in enumerate(chunks):
        chunks[n] = chunk.with_coords(find(index) for find, index in zip(lookups, chunk.coords, strict=True))


def _position_finder(factor: Ownership, chunks: Sequence[Entries]) -> Callable[[Array], Array]:
    """A function from ids to positions among the factor's local rows."""
    dtype = index_type(len(factor.local))
    if factor.length <= 2 * len(factor.local) or _is_worth_a_table(factor.length, chunks):
        table = np.zeros(factor.length, dtype)
        table[factor.local] = np.arange(len(factor.local))
        return module_of(chunks[0].values).asarray(table).take

    def search(index: np.ndarray) -> np.ndarray:
        # In order, the searches stay in the cache.
        order, positions = np.argsort(index), np.empty(len(index), dtype)
        positions[order] = np.searchsorted(factor.local, index[order])
        return positions

    return search
