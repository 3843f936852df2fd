"""Moves factor rows between their owners and the processes whose entries touch them."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import Ownership, Route
from hpctensor.tensor import Array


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
        if self._legs:
            self._arrival = backend.xp.asarray(np.argsort(np.concatenate([leg.order for leg in self._legs])))
            self._departures = [backend.xp.asarray(leg.order) for leg in self._legs]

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
        received = [self._move(leg.expand, owned.take(leg.owned_rows, axis=0), len(leg.order)) for leg in self._legs]
        rows = received[0] if len(received) == 1 else np.concatenate(received)
        return rows.take(self._arrival, axis=0)

    def fold(self, partial: Array) -> Array:
        """Every process's contributions to the rows owned here, added up."""
        if not self._legs:
            return partial
        owned = self._backend.zeros((int(self._owned_starts[-1]), partial.shape[1]))
        for leg, departure in zip(self._legs, self._departures, strict=True):
            received = self._move(leg.fold, partial.take(departure, axis=0), len(leg.owned_rows))
            # One sender at a time, since several may add to one row.
            for sender in leg.senders:
                rows = leg.owned_rows[sender]
                owned[rows] = owned.take(rows, axis=0) + received[sender]
        return owned

    def _move(self, collective: Callable[[Array, Array], None], send: Array, rows: int) -> Array:
        xp, shape = self._backend.xp, (rows, send.shape[1])
        if xp is np or self._comm.takes_device_arrays:
            received = xp.empty(shape, send.dtype)
            self._backend.synchronize()
            collective(send, received)
            return received
        landing = self._staging("receive", shape)
        collective(send.get(out=self._staging("send", send.shape)), landing)
        return xp.asarray(landing, blocking=True)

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
        self.order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
        """The local rows in the order in which they travel: by owner, then by factor, then by id."""
        self._local_counts = np.bincount(owners[self.order], minlength=comm.size)
        if route == "allreduce":
            requests = [[factors[n].owned for n in chosen]]
        else:
            wanted = [_by_owner(factors[n], comm.size) for n in chosen]
            requests = comm.deliver([list(ids) for ids in zip(*wanted, strict=True)])
        positions = [
            np.concatenate(
                [starts[n] + np.searchsorted(factors[n].owned, ids) for n, ids in zip(chosen, request, strict=True)]
            )
            for request in requests
        ]
        self.owned_rows = backend.xp.asarray(np.concatenate(positions))
        self._owned_counts = np.array([len(rows) for rows in positions])
        bounds = np.cumsum([0, *self._owned_counts]).tolist()
        self.senders = [slice(start, stop) for start, stop in pairwise(bounds) if stop > start]

    def expand(self, send: Array, receive: Array) -> None:
        if self._route == "allreduce":
            self._comm.gather_rows(send, receive, self._local_counts)
        else:
            self._comm.swap_rows(send, self._owned_counts, receive, self._local_counts)

    def fold(self, send: Array, receive: Array) -> None:
        if self._route == "allreduce":
            self._comm.sum_rows(send, receive, self._local_counts)
        else:
            self._comm.swap_rows(send, self._local_counts, receive, self._owned_counts)


def _by_owner(factor: Ownership, processes: int) -> list[np.ndarray]:
    order = np.argsort(factor.owner_of_local, kind="stable")
    return np.split(factor.local[order], np.searchsorted(factor.owner_of_local[order], range(1, processes)))
