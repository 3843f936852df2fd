"""Gives each row of a factor one owner, and picks how its rows travel."""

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


@dataclass(frozen=True)
class Ownership:
    """One factor's rows on this process, as ascending global row ids."""

    length: int
    route: Route
    owned: np.ndarray
    local: np.ndarray
    """The rows that this process's kernels index. Those owned elsewhere are scratch copies."""
    owner_of_local: np.ndarray


def assign_rows(kept: np.ndarray, needed: np.ndarray, route: Route | None, comm: Communicator) -> Ownership:
    """Shares out the `kept` rows, given the mask of those `needed` here. Rows not kept are zero."""
    rows = np.flatnonzero(kept)
    route = route or cheaper_route(len(rows), int(comm.sum([needed.sum()])[0]), comm.size)
    if route == "allreduce" or comm.size == 1:
        owners = even_owners(len(rows), comm.size)
        return Ownership(len(kept), route, rows[owners == comm.index], rows, owners)
    owners = comm.max(bids(rows, comm.index, needed[rows], comm.size)) % comm.size
    return Ownership(len(kept), route, rows[owners == comm.index], rows[needed[rows]], owners[needed[rows]])


def even_owners(rows: int, processes: int) -> np.ndarray:
    return np.arange(rows) * processes // max(rows, 1)


def bids(rows: np.ndarray, process: Array, needed: Array, processes: int) -> np.ndarray:
    """The highest wins the row, and its remainder names the bidder. A process that needs a row outbids the rest."""
    return ((uniform(0, rows * processes + process) + needed) * 2**30).astype(np.int64) * processes + process


def cheaper_route(rows: int, copies: int, processes: int) -> Route:
    dense, sparse = rows * (processes - 1), max(copies - rows, 0)
    return "allreduce" if rows <= _ROWS_TOO_FEW_TO_MATTER or dense < _ALLREDUCE_ADVANTAGE * sparse else "alltoallv"
