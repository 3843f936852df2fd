"""Moves factor rows between their owners and the processes whose entries touch them."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.tiling import run_sums
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.delivery import by_destination
from hpctensor.parallel.ownership import Ownership, Route
from hpctensor.tensor import Array

Collective = Callable[[Array, Array], None]

ROWS_WORTH_A_CALL = 2**14
"""To pack and unpack a factor of so many rows takes longer than a collective call of its own."""


class PartialSums(NamedTuple):
    """What this process adds to the rows of some factors."""

    parts: list[Array]
    """For each factor, the sums for its local rows. They are views of the two buffers."""
    owned: Array
    copies: Array


class _End:
    """Where a route's rows lie in one buffer: that of the owned rows, or that of the copies."""

    def __init__(self, staying: np.ndarray, moving: Sequence[np.ndarray], backend: Backend) -> None:
        self.staying, self.moving = backend.xp.asarray(staying), backend.xp.asarray(np.concatenate(moving))
        picks = backend.xp.arange(len(self.moving))
        bounds = np.cumsum([0, *map(len, moving)]).tolist()
        self.batches = [(self.moving[a:b], picks[a:b]) for a, b in pairwise(bounds) if b > a]
        """Positions in the buffer and in the message. No batch has a row twice."""


class RowExchange:
    """A plan, built once, for several factors stacked in one buffer.

    Each direction takes a collective call for each route, however many factors there are, and one for each long factor
    that every process has a copy of. A factor whose local rows are just those owned here is not copied at all.
    """

    def __init__(self, factors: Sequence[Ownership], backend: Backend, comm: Communicator) -> None:
        self._backend, self._comm = backend, comm
        self._is_copied = [comm.size > 1 and _needs_copy(factor) for factor in factors]
        copies = [len(factor.local) * is_copied for factor, is_copied in zip(factors, self._is_copied, strict=True)]
        self._owned, self._copies = _stacked([len(factor.owned) for factor in factors]), _stacked(copies)
        self._staged: dict[tuple, np.ndarray] = {}
        self._alone: dict[int, np.ndarray] = {}
        """For each factor that travels as it lies, how many rows each process owns."""
        together: dict[Route, list[int]] = {}
        for n, factor in enumerate(factors if comm.size > 1 else ()):
            if _travels_as_it_lies(factor):
                self._alone[n] = np.bincount(factor.owner_of_local, minlength=comm.size)
            else:
                together.setdefault(factor.route, []).append(n)
        self._legs = [
            _Leg([(factors[n], self._owned[n], self._copies[n]) for n in chosen], backend, comm)
            for chosen in together.values()
        ]

    def expand(self, owned: Array) -> list[Array]:
        """For each factor, the rows that the local entries need. They may be views of `owned`."""
        copies = self._new_copies(self._backend.empty if self._alone else self._backend.zeros, owned)
        for n, rows in enumerate(self._copies if self._alone else ()):
            if n not in self._alone:
                copies[rows] = 0
        for n, counts in self._alone.items():
            gather = partial(self._comm.allgatherv, counts=counts)
            self._exchange(gather, owned[self._owned[n]], copies[self._copies[n]], n)
        for leg in self._legs:
            self._move(leg.expand, owned, leg.owned, copies, leg.copies)
        return self._parts(owned, copies)

    def zeros(self, width: int) -> PartialSums:
        owned = self._backend.zeros((self._owned[-1].stop, width))
        copies = self._new_copies(self._backend.zeros, owned)
        return PartialSums(self._parts(owned, copies), owned, copies)

    def fold(self, sums: PartialSums) -> Array:
        """Every process's contributions to the rows owned here, added up. It uses up `sums`."""
        for n, counts in self._alone.items():
            reduce = partial(self._comm.reduce_scatter, counts=counts)
            self._exchange(reduce, sums.copies[self._copies[n]], sums.owned[self._owned[n]], n, adds=True)
        for leg in self._legs:
            self._move(leg.fold, sums.copies, leg.copies, sums.owned, leg.owned, adds=leg.route == "allreduce")
        return sums.owned

    def _new_copies(self, allocate: Callable[[tuple[int, ...]], Array], owned: Array) -> Array:
        rows = self._copies[-1].stop
        return allocate((rows, owned.shape[1])) if rows else owned[:0]

    def _parts(self, owned: Array, copies: Array) -> list[Array]:
        return [
            copies[self._copies[n]] if is_copied else owned[self._owned[n]]
            for n, is_copied in enumerate(self._is_copied)
        ]

    def _move(
        self, collective: Collective, source: Array, start: _End, target: Array, end: _End, adds: bool = False
    ) -> None:
        backend = self._backend
        if len(end.staying):
            backend.add_rows(target, end.staying, source, start.staying)
        received = backend.empty((len(end.moving), source.shape[1]))
        self._exchange(collective, source.take(start.moving, axis=0), received, collective, adds)
        for positions, picks in end.batches:
            backend.add_rows(target, positions, received, picks)

    def _exchange(
        self, collective: Collective, send: Array, receive: Array, user: Hashable, adds: bool = False
    ) -> None:
        """Makes the call on the device's arrays if MPI takes them, and otherwise on copies in pinned host memory.

        A call in which MPI `adds` never gets device arrays: CUDA-aware Open MPI 5 crashes in their Reduce_scatter.
        """
        xp = self._backend.xp
        send = xp.ascontiguousarray(send, self._backend.dtype)
        if xp is np or (self._comm.takes_device_arrays and not adds):
            self._backend.synchronize()
            collective(send, receive)
            return
        landing = self._staging((user, "receive"), receive.shape)
        collective(send.get(out=self._staging("send", send.shape)), landing)
        # The upload need not be waited for: the next exchange reads from the device before it writes here again.
        receive[:] = xp.asarray(landing)

    def _staging(self, role: Hashable, shape: tuple[int, ...]) -> np.ndarray:
        if (role, shape) not in self._staged:
            self._staged[role, shape] = self._backend.staging(shape)
        return self._staged[role, shape]


def _stacked(lengths: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def _needs_copy(factor: Ownership) -> bool:
    return factor.route == "allreduce" or not np.array_equal(factor.local, factor.owned)


def _travels_as_it_lies(factor: Ownership) -> bool:
    """Every process comes to the same answer."""
    owners = factor.owner_of_local
    return factor.route == "allreduce" and len(owners) >= ROWS_WORTH_A_CALL and bool((owners[1:] >= owners[:-1]).all())


class _Leg:
    """The rows of the factors that take one route together."""

    def __init__(self, members: Sequence[tuple[Ownership, slice, slice]], backend: Backend, comm: Communicator) -> None:
        """Each factor comes with its rows in the buffer of the owned ones, and in that of the copies."""
        self.route, self._comm = members[0][0].route, comm
        owners = np.concatenate([factor.owner_of_local[: rows.stop - rows.start] for factor, _, rows in members])
        # The copies in the order in which they travel: by owner, then by factor, then by id.
        order = np.argsort(owners, kind="stable")
        owners = owners[order]
        copies = np.concatenate([np.arange(rows.start, rows.stop) for _, _, rows in members])[order]
        if self.route == "allreduce":
            requests = [[factor.owned for factor, _, _ in members]]
        else:
            wanted = [_by_owner(factor, rows.stop - rows.start, comm.size) for factor, _, rows in members]
            requests = comm.alltoall([list(ids) for ids in zip(*wanted, strict=True)])
        positions = [
            np.concatenate(
                [
                    rows.start + np.searchsorted(factor.owned, ids)
                    for (factor, rows, _), ids in zip(members, request, strict=True)
                ]
            )
            for request in requests
        ]
        stays, kept = np.zeros(len(order), bool), order[:0].copy()
        if self.route == "alltoallv":
            # Most of a long factor's rows are used where they are owned, and need not pass through MPI.
            stays = owners == comm.index
            kept, positions[comm.index] = positions[comm.index], kept
        self.owned, self.copies = _End(kept, positions, backend), _End(copies[stays], [copies[~stays]], backend)
        self._owned_counts = np.array([len(rows) for rows in positions])
        self._local_counts = np.bincount(owners[~stays], minlength=comm.size)

    def expand(self, send: Array, receive: Array) -> None:
        if self.route == "allreduce":
            self._comm.allgatherv(send, receive, self._local_counts)
        else:
            self._comm.alltoallv(send, self._owned_counts, receive, self._local_counts)

    def fold(self, send: Array, receive: Array) -> None:
        if self.route == "allreduce":
            self._comm.reduce_scatter(send, receive, self._local_counts)
        else:
            self._comm.alltoallv(send, self._local_counts, receive, self._owned_counts)


def _by_owner(factor: Ownership, copies: int, processes: int) -> list[np.ndarray]:
    return [factor.local[positions] for positions in by_destination(factor.owner_of_local[:copies], processes)]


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
        totals = self._exchange.zeros(rows.shape[1])
        if len(self._starts) == len(self._members):
            backend.add_rows(totals.parts[0], self._places, rows, self._members)
        else:
            sums = run_sums(rows.take(self._members, axis=0), self._starts)
            backend.add_rows(totals.parts[0], self._touched, sums, self._each)
        return self._exchange.fold(totals)

    def add_transposed(self, source_rows: Array, target_rows: Array) -> None:
        """Adds each of the target's rows to the source's rows of its group. Collective."""
        self._backend.add_rows(source_rows, self._members, self._exchange.expand(target_rows)[0], self._places)
