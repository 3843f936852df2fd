"""The memory, traffic and time of a job that has not been run, worked out with the real partitioner."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from hpctensor.config import Config
from hpctensor.fitting.problem import placement_of, structure_of
from hpctensor.fitting.resources import PLANNING_BYTES_PER_ROW, entry_bytes, solver_bytes_per_row
from hpctensor.parallel.blocks import Placement, count_rows, fit_grid
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.grid import Grid, block_loads
from hpctensor.parallel.ownership import Route, bids, cheaper_route, even_owners
from hpctensor.tensor import Dataset, SparseTensor

_SMALL_REDUCTIONS = 4
_PROGRAM_BYTES = 260e6
# Measured on one core of an AMD EPYC (Zen 5), for least squares.
_SECONDS_PER_ENTRY_AND_COMPONENT, _SECONDS_PER_UNKNOWN = 0.25e-9, 25e-9


@dataclass(frozen=True)
class Network:
    latency: float
    """Seconds for each message."""
    bandwidth: float
    """Bytes a second, for each process."""


@dataclass(frozen=True)
class _FactorTraffic:
    """Arrays have a number for each process. Traffic is for one gradient: rows out, and their sums back."""

    route: Route
    owned: np.ndarray
    local: np.ndarray
    rows_sent: np.ndarray
    links: np.ndarray
    """The distinct `owner * processes + borrower` between which rows go point to point."""


def estimate_job(
    config: Config, dataset: Dataset, processes: int, network: Network, comm: Communicator
) -> dict[str, Any]:
    """Plain data that JSON can hold. An iteration is one of L-BFGS, with one gradient. Collective."""
    placement = placement_of(config, structure_of(config, dataset.modes), dataset)
    row_bytes = config.rank * np.dtype(config.dtype).itemsize
    loads, factors = _partition(placement, processes, comm)
    owned, local, sent = (
        np.sum([getattr(f, part) for f in factors.values()], axis=0) for part in ("owned", "local", "rows_sent")
    )
    entries = np.sum([load.ravel() for load in loads], axis=0)
    held = np.sum(
        [load.ravel() * entry_bytes(placement.shape(t)) for load, t in zip(loads, placement.tensors, strict=True)],
        axis=0,
    )
    memory = held * (1 + placement.visit_zeros) + owned * solver_bytes_per_row(config) + 4 * local * row_bytes
    memory = memory + PLANNING_BYTES_PER_ROW * sum(placement.lengths.values()) + _PROGRAM_BYTES

    # A collective takes log2(processes) messages; point to point, each link carries one each way.
    collectives = _SMALL_REDUCTIONS + 2 * any(factor.route == "allreduce" for factor in factors.values())
    links = np.unique(np.concatenate([factor.links for factor in factors.values()]))
    messages = collectives * math.ceil(math.log2(processes)) + np.bincount(
        np.concatenate(np.divmod(links, processes)), minlength=processes
    )
    seconds = {
        "computing": config.rank * (_SECONDS_PER_ENTRY_AND_COMPONENT * entries + _SECONDS_PER_UNKNOWN * owned).max(),
        "communicating": (network.latency * messages + sent * row_bytes / network.bandwidth).max(),
    }
    return {
        "processes": processes,
        "tensors": {
            tensor.name: {"grid": list(load.shape[: len(tensor.modes)]), "imbalance": float(load.max() / load.mean())}
            for tensor, load in zip(dataset.tensors, loads, strict=True)
        },
        "exchange": {mode: factors[mode].route for mode in dataset.labels},
        "memory_per_process": int(memory.max()),
        "rows_per_gradient": int(sent.sum()),
        "bytes_per_gradient": int(sent.sum()) * row_bytes,
        "messages_per_iteration": int(messages.sum()),
        "network": asdict(network),
        "seconds_per_iteration": {phase: float(time) for phase, time in seconds.items()},
    }


def _partition(
    placement: Placement, processes: int, comm: Communicator
) -> tuple[list[np.ndarray], dict[str, _FactorTraffic]]:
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


def _factor(kept: np.ndarray, pairs: np.ndarray, route: Route | None, processes: int) -> _FactorTraffic:
    def per_process(process: np.ndarray) -> np.ndarray:
        return np.bincount(process, minlength=processes)

    row, needer = np.divmod(pairs[kept[pairs // processes]], processes)
    rows = int(kept.sum())
    route = route or cheaper_route(rows, len(row), processes)
    if route == "allreduce":
        owned = per_process(even_owners(rows, processes))
        return _FactorTraffic(route, owned, np.full(processes, rows), owned * (processes - 2) + rows, pairs[:0])
    best = np.zeros(len(kept), np.int64)
    np.maximum.at(best, row, bids(row, needer, True, processes))
    owner = best[row] % processes
    lent = owner != needer
    # Rows that no process needs are owned all the same, and spread evenly.
    owned = per_process(owner[~lent]) + (rows - np.count_nonzero(~lent)) // processes
    sent = per_process(owner[lent]) + per_process(needer[lent])
    return _FactorTraffic(route, owned, per_process(needer), sent, _distinct([owner[lent] * processes + needer[lent]]))
