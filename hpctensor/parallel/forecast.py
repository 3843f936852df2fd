"""What a job of any size would hold and send, worked out with the real partitioner and no such job."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hpctensor.parallel.blocks import Placement, count_rows, fit_grid
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.grid import Grid, block_loads
from hpctensor.parallel.ownership import Route, bids, cheaper_route, even_owners
from hpctensor.tensor import SparseTensor


@dataclass(frozen=True)
class FactorForecast:
    """Arrays have a number for each process. Traffic is for one gradient: rows out, and their sums back."""

    route: Route
    owned: np.ndarray
    local: np.ndarray
    rows_sent: np.ndarray
    links: np.ndarray
    """The distinct `owner * processes + borrower` between which rows go point to point."""


def forecast(
    placement: Placement, processes: int, comm: Communicator
) -> tuple[list[np.ndarray], dict[str, FactorForecast]]:
    """Each tensor's block loads, in the shape of its grid, and each factor's rows. Collective."""
    kept = {mode: np.zeros(length, bool) for mode, length in placement.lengths.items()}
    needs = {mode: [np.zeros(0, np.int64)] for mode in placement.lengths}
    loads = []
    for tensor in placement.tensors:
        totals = [comm.sum(counts) for counts in count_rows(tensor.chunks, placement.shape(tensor))]
        grid = fit_grid(tensor, totals, processes, comm)
        loads.append(block_loads(grid, tensor.chunks, comm))
        placement.mark_kept(kept, tensor, totals)
        for mode, pairs in _needs(tensor, grid, processes, placement.visits_zeros_of(tensor)):
            needs[mode].append(pairs)
            if sum(map(len, needs[mode])) > 2 * len(needs[mode][0]):
                needs[mode] = [_distinct(needs[mode])]
    return loads, {
        mode: _factor(kept[mode], _distinct(comm.allgather(_distinct(pairs))), placement.routes.get(mode), processes)
        for mode, pairs in needs.items()
    }


def _needs(tensor: SparseTensor, grid: Grid, processes: int, whole_blocks: bool) -> Iterator[tuple[str, np.ndarray]]:
    """A mode, and some `row * processes + process` where the process needs the row."""
    if whole_blocks:
        for process in range(processes):
            for mode, mask, span in zip(tensor.modes, grid.rows_of(process), tensor.spans, strict=True):
                yield mode, (span.start + np.flatnonzero(mask[span.start : span.stop])) * processes + process
        return
    for chunk in tensor.chunks:
        process_of = grid.process_of(chunk)
        for mode, index in zip(tensor.modes, chunk.coords, strict=True):
            yield mode, index.astype(np.int64) * processes + process_of


def _distinct(parts: Sequence[np.ndarray]) -> np.ndarray:
    ordered = np.sort(np.concatenate(parts))
    return ordered[np.diff(ordered, prepend=-1) != 0]


def _factor(kept: np.ndarray, pairs: np.ndarray, route: Route | None, processes: int) -> FactorForecast:
    def per_process(process: np.ndarray) -> np.ndarray:
        return np.bincount(process, minlength=processes)

    row, needer = np.divmod(pairs[kept[pairs // processes]], processes)
    rows = int(kept.sum())
    route = route or cheaper_route(rows, len(row), processes)
    if route == "allreduce":
        owned = per_process(even_owners(rows, processes))
        return FactorForecast(route, owned, np.full(processes, rows), owned * (processes - 2) + rows, pairs[:0])
    best = np.zeros(len(kept), np.int64)
    np.maximum.at(best, row, bids(row, needer, True, processes))
    owner = best[row] % processes
    lent = owner != needer
    # Rows that no process needs are owned all the same, and spread evenly.
    owned = per_process(owner[~lent]) + (rows - np.count_nonzero(~lent)) // processes
    sent = per_process(owner[lent]) + per_process(needer[lent])
    return FactorForecast(route, owned, per_process(needer), sent, _distinct([owner[lent] * processes + needer[lent]]))
