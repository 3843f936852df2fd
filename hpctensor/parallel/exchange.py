"""Moves factor rows between their owners and the processes whose entries touch them."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import Ownership, Route
from hpctensor.tensor import Array

Collective = Callable[[Array, Array], None]


class _End:
    """Where a route's rows lie in one buffer: that of the owned rows, or that of the local ones."""

    def __init__(self, staying: np.ndarray, moving: Sequence[np.ndarray], backend: Backend) -> None:
        self.staying, self.moving = backend.xp.asarray(staying), backend.xp.asarray(np.concatenate(moving))
        picks = backend.xp.arange(len(self.moving))
        bounds = np.cumsum([0, *map(len, moving)]).tolist()
        self.batches = [(self.moving[a:b], picks[a:b]) for a, b in pairwise(bounds) if b > a]
        """Positions in the buffer and in the message. No batch has a row twice."""


class RowExchange:
    """A plan, built once, for several factors stacked in one buffer.

    However many factors there are, each direction takes at most two collective calls: one for each route.
    """

    def __init__(self, factors: Sequence[Ownership], backend: Backend, comm: Communicator) -> None:
        self._backend, self._comm = backend, comm
        self._owned_starts = np.cumsum([0, *(len(factor.owned) for factor in factors)])
        self._local_starts = np.cumsum([0, *(len(factor.local) for factor in factors)])
        self._staged: dict[tuple, np.ndarray] = {}
        routes = sorted({factor.route for factor in factors}) if comm.size > 1 else []
        self._legs = [_Leg(route, factors, self._owned_starts, backend, comm) for route in routes]

    @property
    def local_rows(self) -> int:
        return int(self._local_starts[-1])

    def split(self, local: Array) -> list[Array]:
        """Each factor's part of a buffer of local rows."""
        return [local[start:stop] for start, stop in pairwise(self._local_starts.tolist())]

    def expand(self, owned: Array) -> Array:
        """The rows that the local entries need."""
        if not self._legs:
            return owned
        local = self._backend.zeros((self.local_rows, owned.shape[1]))
        for leg in self._legs:
            self._backend.add_rows(local, leg.local.staying, owned, leg.owned.staying)
            self._move(leg.expand, owned, leg.owned, local, leg.local)
        return local

    def fold(self, partial: Array) -> Array:
        """Every process's contributions to the rows owned here, added up."""
        if not self._legs:
            return partial
        owned = self._backend.zeros((int(self._owned_starts[-1]), partial.shape[1]))
        for leg in self._legs:
            self._backend.add_rows(owned, leg.owned.staying, partial, leg.local.staying)
            self._move(leg.fold, partial, leg.local, owned, leg.owned)
        return owned

    def _move(self, collective: Collective, source: Array, start: _End, target: Array, end: _End) -> None:
        received = self._exchanged(collective, source.take(start.moving, axis=0), len(end.moving))
        for positions, picks in end.batches:
            self._backend.add_rows(target, positions, received, picks)

    def _exchanged(self, collective: Collective, send: Array, rows: int) -> Array:
        xp, shape = self._backend.xp, (rows, send.shape[1])
        if xp is np or self._comm.takes_device_arrays:
            received = xp.empty(shape, send.dtype)
            self._backend.synchronize()
            collective(send, received)
            return received
        landing = self._staging("receive", shape)
        collective(send.get(out=self._staging("send", send.shape)), landing)
        # The upload need not be waited for: the next exchange reads from the device before it writes here again.
        return xp.asarray(landing)

    def _staging(self, role: str, shape: tuple[int, ...]) -> np.ndarray:
        if (role, shape) not in self._staged:
            self._staged[role, shape] = self._backend.staging(shape)
        return self._staged[role, shape]


class _Leg:
    """The rows of all the factors that take one route."""

    def __init__(
        self,
        route: Route,
        factors: Sequence[Ownership],
        starts: np.ndarray,
        backend: Backend,
        comm: Communicator,
    ) -> None:
        self._route, self._comm = route, comm
        chosen = [n for n, factor in enumerate(factors) if factor.route == route]
        owners = np.concatenate([f.owner_of_local if f.route == route else np.full(len(f.local), -1) for f in factors])
        # The local rows in the order in which they travel: by owner, then by factor, then by id.
        order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
        if route == "allreduce":
            requests = [[factors[n].owned for n in chosen]]
        else:
            wanted = [_by_owner(factors[n], comm.size) for n in chosen]
            requests = comm.alltoall([list(ids) for ids in zip(*wanted, strict=True)])
        positions = [
            np.concatenate(
                [starts[n] + np.searchsorted(factors[n].owned, ids) for n, ids in zip(chosen, request, strict=True)]
            )
            for request in requests
        ]
        stays, kept = np.zeros(len(order), bool), order[:0]
        if route == "alltoallv":
            # Most of a long factor's rows are used where they are owned, and need not pass through MPI.
            stays = owners[order] == comm.index
            kept, positions[comm.index] = positions[comm.index], kept
        self.owned, self.local = _End(kept, positions, backend), _End(order[stays], [order[~stays]], backend)
        self._owned_counts = np.array([len(rows) for rows in positions])
        self._local_counts = np.bincount(owners[order[~stays]], minlength=comm.size)

    def expand(self, send: Array, receive: Array) -> None:
        if self._route == "allreduce":
            self._comm.allgatherv(send, receive, self._local_counts)
        else:
            self._comm.alltoallv(send, self._owned_counts, receive, self._local_counts)

    def fold(self, send: Array, receive: Array) -> None:
        if self._route == "allreduce":
            self._comm.reduce_scatter(send, receive, self._local_counts)
        else:
            self._comm.alltoallv(send, self._local_counts, receive, self._owned_counts)


def _by_owner(factor: Ownership, processes: int) -> list[np.ndarray]:
    order = np.argsort(factor.owner_of_local, kind="stable")
    return np.split(factor.local[order], np.searchsorted(factor.owner_of_local[order], range(1, processes)))


class RowSums:
    """A plan for a linear map between two factors: each row of the one is the sum of a group of the other's rows."""

    def __init__(
        self, source: Ownership, target: Ownership, groups: np.ndarray, backend: Backend, comm: Communicator
    ) -> None:
        """`groups` has for each of the source's rows the target's row that it adds to, or -1. Collective."""
        self._backend = backend
        own = groups[source.owned]
        members = np.argsort(own, kind="stable")[np.count_nonzero(own < 0) :]
        touched, starts = np.unique(own[members], return_index=True)
        plan = target.borrowed(touched, comm)
        self._exchange = RowExchange([plan], backend, comm)
        places = np.searchsorted(plan.local, own[members])
        self._members, self._places, self._starts, self._touched, self._each = map(
            backend.xp.asarray, (members, places, starts, places[starts], np.arange(len(starts)))
        )

    def apply(self, rows: Array) -> Array:
        """The target's owned rows, from the source's. Collective."""
        backend = self._backend
        partial = backend.zeros((self._exchange.local_rows, rows.shape[1]))
        if len(self._starts) == len(self._members):
            backend.add_rows(partial, self._places, rows, self._members)
        else:
            sums = backend.xp.add.reduceat(rows.take(self._members, axis=0), self._starts, axis=0)
            backend.add_rows(partial, self._touched, sums, self._each)
        return self._exchange.fold(partial)

    def add_transposed(self, source_rows: Array, target_rows: Array) -> None:
        """Adds each of the target's rows to the source's rows of its group. Collective."""
        self._backend.add_rows(source_rows, self._members, self._exchange.expand(target_rows), self._places)
