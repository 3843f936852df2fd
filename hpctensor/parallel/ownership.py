"""Gives each row of a factor one owner, picks how its rows travel, and gathers them when they are asked for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from hpctensor.backends.hashing import uniform
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.spread_array import SpreadArray, distinct, even_starts
from hpctensor.tensor import Array

Route: TypeAlias = Literal["allreduce", "alltoallv"]

# A collective moves a row more cheaply than point-to-point messages do, up to about this many times.
_ALLREDUCE_ADVANTAGE = 2
_ROWS_TOO_FEW_TO_MATTER = 512

NUMBERS_IN_A_PIECE = 2**21


@dataclass(frozen=True)
class Ownership:
    """One factor's rows on this process, as ascending global row ids."""

    length: int
    route: Route
    owned: np.ndarray
    local: np.ndarray
    """The rows that this process's kernels index. Those owned elsewhere are scratch copies."""
    owner_of_local: np.ndarray

    def borrowed(self, wanted: np.ndarray, comm: Communicator) -> "Ownership":
        """The same owners, for a process that needs those of the `wanted` rows that have one. Collective."""
        if comm.size == 1:
            return self
        claims, wanted = SpreadArray.zeros(self.length, np.int32, comm), distinct([wanted])
        claims.combine(np.maximum, self.owned, np.full(len(self.owned), comm.index + 1, np.int32))
        owners = claims.take(wanted) - 1
        return Ownership(self.length, "alltoallv", self.owned, wanted[owners >= 0], owners[owners >= 0])


def all_rows(length: int, comm: Communicator) -> Ownership:
    """Every process has a copy of every row."""
    rows = np.arange(length)
    return Ownership(length, "allreduce", rows[comm.index :: comm.size], rows, rows % comm.size)


def assign_rows(kept: SpreadArray, needed: np.ndarray, route: Route | None, owner: int | None = None) -> Ownership:
    """Shares out the rows that are marked as `kept`, or gives them to one `owner`. Collective.

    `needed` are the ascending ids of those of them that this process's kernels index.
    """
    comm = kept.comm
    rows, copies = comm.sum([np.count_nonzero(kept.own), len(needed)]).tolist()
    route = route or cheaper_route(rows, copies, comm.size)
    if route == "allreduce" or comm.size == 1:
        local = kept.nonzero().gather()
        counts = owned_counts(rows, comm.size, owner)
        owned = local[counts[: comm.index].sum() :][: counts[comm.index]]
        return Ownership(len(kept), route, owned, local, np.repeat(np.arange(comm.size, dtype=np.int32), counts))
    if owner is not None:
        own = kept.nonzero().own
        owned = np.concatenate(comm.alltoall([own if p == owner else own[:0] for p in range(comm.size)]))
        return Ownership(len(kept), route, owned, needed, np.full(len(needed), owner, np.int32))
    best = SpreadArray.zeros(len(kept), np.int64, comm)
    best.combine(np.maximum, needed, bids(needed, comm.index, comm.size))
    owners = (best.take(needed) % comm.size).astype(np.int32)
    # A row that nobody needs stays with the process that keeps its mark.
    unneeded = kept.first + np.flatnonzero(kept.own & (best.own == 0))
    return Ownership(len(kept), route, distinct([needed[owners == comm.index], unneeded]), needed, owners)


def owned_counts(rows: int, processes: int, owner: int | None) -> np.ndarray:
    """How many rows each process owns of a factor that all of them have a copy of."""
    return np.diff(even_starts(rows, processes)) if owner is None else rows * (np.arange(processes) == owner)


def bids(rows: np.ndarray, process: Array, processes: int) -> np.ndarray:
    """Positive numbers. The highest wins the row, and its remainder names the bidder."""
    return ((uniform(0, rows * processes + process) + 1) * 2**30).astype(np.int64) * processes + process


def cheaper_route(rows: int, copies: int, processes: int) -> Route:
    dense, sparse = rows * (processes - 1), max(copies - rows, 0)
    return "allreduce" if rows <= _ROWS_TOO_FEW_TO_MATTER or dense < _ALLREDUCE_ADVANTAGE * sparse else "alltoallv"


@dataclass(frozen=True)
class SpreadRows:
    """`rows` are those with the ascending global `ids`. Rows that no process has are zero."""

    rows: np.ndarray
    ids: np.ndarray
    length: int
    comm: Communicator

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, self.rows.shape[1]

    def pieces(self) -> Iterator[np.ndarray]:
        step = max(NUMBERS_IN_A_PIECE // self.shape[1], 1)
        for start in range(0, self.length, step):
            mine = slice(*np.searchsorted(self.ids, [start, start + step]))
            piece = np.zeros((min(step, self.length - start) * self.comm.is_root, self.shape[1]), self.rows.dtype)
            for ids, rows in self.comm.gather((self.ids[mine], self.rows[mine])):
                piece[ids - start] = rows
            yield piece

    def whole(self) -> np.ndarray:
        with self.comm.abort_on_fault():
            return np.concatenate([self.comm.broadcast(piece) for piece in self.pieces()])

    def largest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and values of each column's largest entries by size, as `count` x rank arrays."""

        def select(ids: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if len(rows) > count:
                best = np.argpartition(-abs(rows), count, axis=0)[:count]
                ids, rows = np.take_along_axis(ids, best, 0), np.take_along_axis(rows, best, 0)
            order = np.lexsort((ids, -abs(rows)), axis=0)
            return np.take_along_axis(ids, order, 0), np.take_along_axis(rows, order, 0)

        ids, rows = zip(
            *self.comm.allgather(select(np.broadcast_to(self.ids[:, None], self.rows.shape), self.rows)),
            strict=True,
        )
        return select(np.concatenate(ids), np.concatenate(rows))
