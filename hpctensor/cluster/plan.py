"""The memory, traffic and time of a job that has not been run, worked out with the real partitioner."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from hpctensor.config import Config
from hpctensor.parallel.blocks import Placement, fit_grid, total_counts, touched_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.exchange import ROWS_WORTH_A_CALL
from hpctensor.parallel.grid import Grid, RowLoads, block_loads
from hpctensor.parallel.ownership import Route, bids, cheaper_route, owned_counts
from hpctensor.parallel.spread_array import SpreadArray, distinct, even_starts, rounds
from hpctensor.problem.formulation import placement_of, structure_of
from hpctensor.problem.losses import with_default_losses
from hpctensor.problem.statistics import statistics_of
from hpctensor.runtime.resources import PLANNING_BYTES_PER_ROW, entry_bytes, solver_bytes_per_row, widest_row_bytes
from hpctensor.search.strategy import choose_strategy
from hpctensor.tensor import CHUNK_ENTRIES, Dataset

_PAIRS_AT_ONCE = 2**22
_SMALL_REDUCTIONS = 3
_PROGRAM_BYTES = 250e6
# What reading, sending and sorting take for a chunk of entries.
_WORKING_BYTES_PER_ENTRY = 60
# A label; an owned row's id, mass and coverage; and a local row's id, owner, count and place in its block.
_BYTES_PER_LABEL, _BYTES_PER_OWNED_ROW, _BYTES_PER_LOCAL_ROW = 8, 24, 28
# Beside the entries that are kept for the fit proper, the copy for training and the held-out cells.
_COPIES_FOR_VALIDATION = 1.5
# Measured on one core of an AMD EPYC (Zen 5), for least squares.
_SECONDS_PER_ENTRY_AND_COMPONENT, _SECONDS_PER_UNKNOWN = 0.25e-9, 25e-9
_FIXED_SECONDS = 0.3e-3
# In Amdahl's law for a process's threads. Two have been measured at 1.6 times as fast as one, and no more have.
_SERIAL_SHARE = 0.25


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
    copies: np.ndarray
    """The local rows, unless they are just the owned ones."""
    rows_sent: np.ndarray
    links: np.ndarray
    """Some of the distinct `owner * processes + borrower` between which rows go point to point."""


@dataclass
class _Needs:
    """Which processes of the planned job need which rows of a factor, as `row * processes + process`."""

    kept: SpreadArray
    processes: int
    pairs: list[np.ndarray] = field(default_factory=lambda: [np.zeros(0, np.int64)])
    blocks: list[tuple[Grid, int, range]] = field(default_factory=list)
    """Where processes need all the rows of their blocks: a tensor's grid, its axis and the span."""

    def add(self, pairs: np.ndarray) -> None:
        self.pairs.append(pairs)
        if sum(map(len, self.pairs)) > 2 * len(self.pairs[0]):
            self.pairs = [distinct(self.pairs)]

    def send_to_keepers(self) -> None:
        """Leaves each process with the pairs of the rows that it keeps. Collective."""
        own, comm = distinct(self.pairs), self.kept.comm
        self.pairs = [np.zeros(0, np.int64)]
        for parts in rounds(own, self.kept.starts * self.processes, comm):
            self.add(np.concatenate(comm.alltoall([own[part] for part in parts])))
        self.pairs = [distinct(self.pairs)]

    def batches(self) -> Iterator[tuple[range, np.ndarray, np.ndarray]]:
        """Some rows that are kept here; and in order, each need of one that counts, as the row and the process."""
        first, processes, [listed] = self.kept.first, self.processes, self.pairs
        own = range(first, first + len(self.kept.own))
        step = max(_PAIRS_AT_ONCE // max(sum(processes // grid.shape[n] for grid, n, _ in self.blocks), 4), 1)
        for start in own[::step]:
            rows = range(start, min(start + step, own.stop))
            parts = [listed[slice(*np.searchsorted(listed, [rows.start * processes, rows.stop * processes]))]]
            for grid, n, span in self.blocks:
                ids = rows.start + np.flatnonzero(self.kept.part(rows))
                ids = ids[(ids >= span.start) & (ids < span.stop)]
                sharers = np.moveaxis(np.arange(processes).reshape(grid.shape), n, 0).reshape(grid.shape[n], -1)
                parts.append((ids[:, None] * processes + sharers[grid.slab_of_row[n].take(ids)]).ravel())
            yield rows, *np.divmod(distinct(parts), processes)


def estimate_job(
    config: Config, dataset: Dataset, processes: int, network: Network, comm: Communicator, threads: int = 1
) -> dict[str, Any]:
    """Plain data that JSON can hold. An iteration is one of L-BFGS, with one gradient. Collective."""
    config = with_default_losses(config, comm)
    strategy = choose_strategy(config, structure_of(config, dataset.modes), statistics_of(dataset, comm))
    config = strategy.untuned.applied_to(config, dataset.labels)
    placement = placement_of(config, structure_of(config, dataset.modes), dataset)
    row_bytes = config.rank * np.dtype(config.dtype).itemsize
    loads, factors = _partition(placement, processes, comm)
    owned, sent = _total(factors, "owned"), _total(factors, "rows_sent")
    entries = np.sum([load.ravel() for load in loads], axis=0)
    memory = _memory(config, placement, loads, factors, is_validated=bool(strategy.to_tune))
    fullest = np.sum(list(memory.values()), axis=0).argmax()

    # A collective takes log2(processes) messages; point to point, each link carries one each way.
    shared = [int(factor.local[0]) for factor in factors.values() if factor.route == "allreduce"]
    alone = sum(rows >= ROWS_WORTH_A_CALL for rows in shared)
    collectives = _SMALL_REDUCTIONS + 2 * (alone + (alone < len(shared)))
    links = _links_of_each([factor.links for factor in factors.values()], processes, comm)
    messages = collectives * math.ceil(math.log2(processes)) + links
    alone_seconds = config.rank * (_SECONDS_PER_ENTRY_AND_COMPONENT * entries + _SECONDS_PER_UNKNOWN * owned).max()
    seconds = {
        "computing": _FIXED_SECONDS + alone_seconds * (_SERIAL_SHARE + (1 - _SERIAL_SHARE) / threads),
        "communicating": (network.latency * messages + sent * row_bytes / network.bandwidth).max(),
    }
    return {
        "processes": processes,
        "threads": threads,
        "tensors": {
            tensor.name: {"grid": list(load.shape[: len(tensor.modes)]), "imbalance": float(load.max() / load.mean())}
            for tensor, load in zip(dataset.tensors, loads, strict=True)
        },
        "exchange": {mode: factors[mode].route for mode in dataset.labels},
        "memory_per_process": sum(int(part[fullest]) for part in memory.values()),
        "memory": {use: int(part[fullest]) for use, part in memory.items()},
        "rows": {
            "all": sum(placement.lengths.values()),
            "owned": int(owned[fullest]),
            "local": int(_total(factors, "local")[fullest]),
        },
        "undivided": {mode: int(factors[mode].owned.sum()) for mode in placement.undivided if processes > 1},
        "rows_per_gradient": int(sent.sum()),
        "bytes_per_gradient": int(sent.sum()) * row_bytes,
        "messages_per_iteration": int(messages.sum()),
        "network": asdict(network),
        "seconds_per_iteration": {phase: float(time) for phase, time in seconds.items()},
    }


def _total(factors: Mapping[str, _FactorTraffic], part: str) -> np.ndarray:
    return np.sum([getattr(factor, part) for factor in factors.values()], axis=0)


def _memory(
    config: Config,
    placement: Placement,
    loads: list[np.ndarray],
    factors: Mapping[str, _FactorTraffic],
    is_validated: bool,
) -> dict[str, np.ndarray]:
    """Each process's bytes at its peak, by their use."""
    entries = np.array([load.ravel() for load in loads])
    held = [float(entry_bytes(placement.shape(tensor))) for tensor in placement.tensors] @ entries
    owned, local, copies, sent = (_total(factors, part) for part in ("owned", "local", "copies", "rows_sent"))
    share = sum(placement.lengths.values()) / len(owned)
    solving = (solver_bytes_per_row(config) + _BYTES_PER_OWNED_ROW) * owned + _BYTES_PER_LABEL * share
    return {
        "program": _PROGRAM_BYTES + _WORKING_BYTES_PER_ENTRY * np.minimum(entries.sum(axis=0), CHUNK_ENTRIES),
        "entries": held * (1 + placement.visit_zeros) * (1 + _COPIES_FOR_VALIDATION * is_validated),
        "own_rows": np.maximum(solving, PLANNING_BYTES_PER_ROW * share),
        # The factors and their gradients, and the messages that carry them.
        "local_rows": _BYTES_PER_LOCAL_ROW * local + widest_row_bytes(config) * (2 * copies + sent),
    }


def _partition(
    placement: Placement, processes: int, comm: Communicator
) -> tuple[list[np.ndarray], dict[str, _FactorTraffic]]:
    """Each tensor's block loads, in the shape of its grid, and each factor's rows. Collective."""
    kept = {mode: SpreadArray.zeros(length, bool, comm) for mode, length in placement.lengths.items()}
    needs = {mode: _Needs(marks, processes) for mode, marks in kept.items()}
    loads = []
    for tensor in placement.tensors:
        shape = placement.shape(tensor)
        row_loads = list(map(RowLoads.of, total_counts(touched_rows(tensor.chunks, shape), shape, comm)))
        grid = fit_grid(tensor, row_loads, processes, comm, placement)
        loads.append(block_loads(grid, tensor.chunks, comm))
        placement.mark_kept(kept, tensor, row_loads)
        if placement.visits_zeros_of(tensor):
            for n, (mode, span) in enumerate(zip(tensor.modes, tensor.spans, strict=True)):
                needs[mode].blocks.append((grid, n, span))
            continue
        for chunk in tensor.chunks:
            process_of = grid.process_of(chunk)
            for mode, index in zip(tensor.modes, chunk.coords, strict=True):
                needs[mode].add(index.astype(np.int64) * processes + process_of)
    placement.keep_groups_whole(kept)
    return loads, {
        mode: _factor(needs.pop(mode), placement.routes.get(mode), placement.owner(mode, processes)) for mode in kept
    }


def _factor(needs: _Needs, route: Route | None, sole_owner: int | None) -> _FactorTraffic:
    """Does for every process what `assign_rows` does for one. Collective."""
    comm, processes = needs.kept.comm, needs.processes
    keepers, links = even_starts(len(needs.kept), processes), np.zeros(0, np.int64)
    counts = owned, local, sent = np.zeros((3, processes), np.int64)
    needs.send_to_keepers()
    for rows, row, needer in needs.batches():
        owners = np.searchsorted(keepers, np.arange(rows.start, rows.stop), "right") - 1
        if sole_owner is None:
            np.maximum.at(owners, row - rows.start, bids(row, needer, processes))
            owners %= processes
        else:
            owners[:] = sole_owner
        owner = owners[row - rows.start]
        is_lent = owner != needer
        owned += np.bincount(owners[needs.kept.part(rows)], minlength=processes)
        local += np.bincount(needer, minlength=processes)
        sent += np.bincount(np.append(owner[is_lent], needer[is_lent]), minlength=processes)
        links = distinct([links, owner[is_lent] * processes + needer[is_lent]])
    owned, local, sent = comm.sum(counts)
    total = int(owned.sum())
    route = route or cheaper_route(total, int(local.sum()), processes)
    if route == "alltoallv" and processes > 1:
        return _FactorTraffic(route, owned, local, local * ((local != owned) | (sent > 0)), sent, links)
    owned = owned_counts(total, processes, sole_owner)
    local = np.full(processes, total)
    return _FactorTraffic(route, owned, local, local * (processes > 1), owned * (processes - 2) + total, links[:0])


def _links_of_each(links: list[np.ndarray], processes: int, comm: Communicator) -> np.ndarray:
    """For each process, how many it lends rows to and how many it borrows from. Collective."""
    own, received = distinct(links), np.zeros(0, np.int64)
    for parts in rounds(own, even_starts(processes**2, comm.size), comm):
        received = distinct([received, *comm.alltoall([own[part] for part in parts])])
    return comm.sum(np.bincount(np.concatenate(np.divmod(received, processes)), minlength=processes))
