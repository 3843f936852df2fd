"""Gives each row of a factor one owner, picks how its rows travel, and gathers them when they are asked for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from hpctensor.backends.hashing import uniform
from hpctensor.parallel.communicator import Communicator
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

    @staticmethod
    def of_all(length: int) -> "Ownership":
        """For a process that works alone."""
        return Ownership(length, "allreduce", np.arange(length), np.arange(length), np.zeros(length, np.int64))


def assign_rows(
    kept: np.ndarray, needed: np.ndarray, route: Route | None, comm: Communicator, owner: int | None = None
) -> Ownership:
    """Shares out the `kept` rows, or gives them to one `owner`, from the mask of those `needed` here."""
    rows = np.flatnonzero(kept)
    route = route or cheaper_route(len(rows), int(comm.sum([needed.sum()])[0]), comm.size)
    is_everywhere = route == "allreduce" or comm.size == 1
    if owner is not None:
        owners = np.full(len(rows), owner)
    elif is_everywhere:
        owners = even_owners(len(rows), comm.size)
    else:
        owners = comm.max(bids(rows, comm.index, needed[rows], comm.size)) % comm.size
    local = slice(None) if is_everywhere else needed[rows]
    return Ownership(len(kept), route, rows[owners == comm.index], rows[local], owners[local])


def even_owners(rows: int, processes: int) -> np.ndarray:
    return np.arange(rows) * processes // max(rows, 1)


def bids(rows: np.ndarray, process: Array, needed: Array, processes: int) -> np.ndarray:
    """The highest wins the row, and its remainder names the bidder. A process that needs a row outbids the rest."""
    return ((uniform(0, rows * processes + process) + needed) * 2**30).astype(np.int64) * processes + process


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
