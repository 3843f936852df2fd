"""Gives each row of a factor one owner, and picks how its rows travel."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from hpctensor.backends.hashing import derive_key, uniform
from hpctensor.parallel.communicator import Communicator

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
    route = route or _cheaper_route(len(rows), int(comm.sum([needed.sum()])[0]), comm.size)
    if route == "allreduce" or comm.size == 1:
        owners = np.arange(len(rows)) * comm.size // max(len(rows), 1)
        return Ownership(len(kept), route, rows[owners == comm.index], rows, owners)
    # The highest random bid wins, and a process that needs a row outbids any that does not.
    bids = ((uniform(derive_key(comm.index), rows) + needed[rows]) * 2**30).astype(np.int64)
    owners = comm.max(bids * comm.size + comm.index) % comm.size
    return Ownership(len(kept), route, rows[owners == comm.index], rows[needed[rows]], owners[needed[rows]])


def _cheaper_route(rows: int, copies: int, processes: int) -> Route:
    dense, sparse = rows * (processes - 1), max(copies - rows, 0)
    return "allreduce" if rows <= _ROWS_TOO_FEW_TO_MATTER or dense < _ALLREDUCE_ADVANTAGE * sparse else "alltoallv"
