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
    """For each factor, the sums for its local rows. They are views of the buffers."""
    owned: Array
    copies: list[Array]
    """A buffer for each leg of the exchange."""


class _Member(NamedTuple):
    """A factor in an exchange."""

    number: int
    ownership: Ownership
    owned: slice
    """Its rows in the buffer of the owned rows."""


class RowExchange:
    """A plan, built once, for several factors stacked in one buffer.

    Each direction takes a collective call for each route on which rows move, however many factors there are, and one
    for each long factor that every process has a copy of. A factor whose local rows are just those owned here is not
    copied at all.
    """

    def __init__(self, factors: Sequence[Ownership], backend: Backend, comm: Communicator) -> None:
        self._backend = backend
        self._owned = _stacked([len(factor.owned) for factor in factors])
        groups: dict[Route | int, list[_Member]] = {}
        for n, factor in enumerate(factors if comm.size > 1 else ()):
            group = n if _travels_as_it_lies(factor) else factor.route
            groups.setdefault(group, []).append(_Member(n, factor, self._owned[n]))
        transport = _Transport(backend, comm)
        self._legs = [
            (_BorrowedRows if group == "alltoallv" else _ReplicatedRows)(members, transport)
            for group, members in groups.items()
        ]

    def expand(self, owned: Array) -> list[Array]:
        """For each factor, the rows that the local entries need. They may be views of `owned`."""
        return self._parts(owned, [leg.expand(owned) for leg in self._legs])

    def zeros(self, width: int) -> PartialSums:
        owned = self._backend.zeros((self._owned[-1].stop, width))
        copies = [self._backend.zeros((leg.size, width)) if leg.size else owned[:0] for leg in self._legs]
        return PartialSums(self._parts(owned, copies), owned, copies)

    def fold(self, sums: PartialSums) -> Array:
        """Every process's contributions to the rows owned here, added up. It uses up `sums`."""
        for leg, copies in zip(self._legs, sums.copies, strict=True):
            leg.fold(copies, sums.owned)
        return sums.owned

    def _parts(self, owned: Array, copies: Sequence[Array]) -> list[Array]:
        parts = [owned[rows] for rows in self._owned]
        for leg, buffer in zip(self._legs, copies, strict=True):
            for n, rows in leg.places.items():
                parts[n] = buffer[rows]
        return parts


class _Transport:
    """Makes a call on the device's arrays if MPI takes them, and otherwise on copies in pinned host memory."""

    def __init__(self, backend: Backend, comm: Communicator) -> None:
        self.backend = backend
        self.comm = comm
        self._staged: dict[tuple, np.ndarray] = {}

    def call(self, collective: Collective, send: Array, receive: Array, adds: bool = False) -> None:
        """A call in which MPI `adds` never gets device arrays: CUDA-aware Open MPI 5 crashes in Reduce_scatter."""
        xp = self.backend.xp
        send = xp.ascontiguousarray(send, self.backend.dtype)
        if xp is np or (self.comm.takes_device_arrays and not adds):
            self.backend.synchronize()
            collective(send, receive)
            return
        landing = self._staging(collective, receive.shape)
        collective(send.get(out=self._staging("send", send.shape)), landing)
        # The upload need not be waited for: the next exchange reads from the device before it writes here again.
        receive[:] = xp.asarray(landing)

    def _staging(self, role: Hashable, shape: tuple[int, ...]) -> np.ndarray:
        if (role, shape) not in self._staged:
            self._staged[role, shape] = self.backend.staging(shape)
        return self._staged[role, shape]


class _ReplicatedRows:
    """The leg of factors that every process has a copy of. They travel by the two halves of an Allreduce."""

    def __init__(self, members: Sequence[_Member], transport: _Transport) -> None:
        self._transport = transport
        xp = transport.backend.xp
        owners = np.concatenate([member.ownership.owner_of_local for member in members])
        self.size = len(owners)
        self.places = _places(members)
        """Each factor's rows in the buffer of the copies."""
        counts = np.bincount(owners, minlength=transport.comm.size)
        self._gather = partial(transport.comm.allgatherv, counts=counts)
        self._reduce = partial(transport.comm.reduce_scatter, counts=counts)
        # Rows travel by owner, then by factor, then by id.
        order = np.argsort(owners, kind="stable")
        self._is_in_order = bool((owners[1:] >= owners[:-1]).all())
        self._packing = None if self._is_in_order else xp.asarray(order)
        self._unpacking = None if self._is_in_order else xp.asarray(np.argsort(order))
        rows = np.concatenate([np.arange(member.owned.start, member.owned.stop) for member in members])
        first = int(rows[0]) if len(rows) else 0
        is_consecutive = np.array_equal(rows, first + np.arange(len(rows)))
        self._owned = slice(first, first + len(rows)) if is_consecutive else xp.asarray(rows)

    def expand(self, owned: Array) -> Array:
        copies = self._transport.backend.empty((self.size, owned.shape[1]))
        self._transport.call(self._gather, owned[self._owned], copies)
        if not self._is_in_order:
            copies[:] = copies.take(self._unpacking, axis=0)
        return copies

    def fold(self, copies: Array, owned: Array) -> None:
        send = copies if self._is_in_order else copies.take(self._packing, axis=0)
        sums = owned[self._owned]
        self._transport.call(self._reduce, send, sums, adds=True)
        if not isinstance(self._owned, slice):
            owned[self._owned] = sums


class _BorrowedRows:
    """The leg of factors whose rows go by Alltoallv, from their owners to just the processes that need them."""

    def __init__(self, members: Sequence[_Member], transport: _Transport) -> None:
        self._transport = transport
        comm = transport.comm
        copied = [member for member in members if not np.array_equal(member.ownership.local, member.ownership.owned)]
        self.places = _places(copied)
        """Each factor's rows in the buffer of the copies, unless its owned rows serve."""
        owners = np.concatenate([np.zeros(0, np.int32), *(member.ownership.owner_of_local for member in copied)])
        self.size = len(owners)
        wanted = [_by_owner(factor, len(factor.local) * (n in self.places), comm.size) for n, factor, _ in members]
        lent = [
            np.concatenate(
                [
                    rows.start + np.searchsorted(factor.owned, ids)
                    for (_, factor, rows), ids in zip(members, request, strict=True)
                ]
            )
            for request in comm.alltoall([list(ids) for ids in zip(*wanted, strict=True)])
        ]
        # Most of a long factor's rows are used where they are owned, and need not pass through MPI.
        kept = lent[comm.index]
        lent[comm.index] = kept[:0]
        # The copies travel by owner, then by factor, then by id.
        order = np.argsort(owners, kind="stable")
        stays = owners[order] == comm.index
        lent_counts = np.array([len(rows) for rows in lent])
        borrowed_counts = np.bincount(owners[owners != comm.index], minlength=comm.size)
        self._moves = bool(comm.max([lent_counts.sum()])[0])
        self._lend = lambda send, receive: comm.alltoallv(send, lent_counts, receive, borrowed_counts)
        self._give_back = lambda send, receive: comm.alltoallv(send, borrowed_counts, receive, lent_counts)
        upload = transport.backend.xp.asarray
        self._owned = _End.of(kept, np.concatenate(lent), upload)
        self._copies = _End.of(order[stays], order[~stays], upload)

    def expand(self, owned: Array) -> Array:
        copies = self._transport.backend.zeros((self.size, owned.shape[1])) if self.size else owned[:0]
        self._move(self._lend, owned, self._owned, copies, self._copies)
        return copies

    def fold(self, copies: Array, owned: Array) -> None:
        self._move(self._give_back, copies, self._copies, owned, self._owned)

    def _move(self, collective: Collective, source: Array, start: "_End", target: Array, end: "_End") -> None:
        backend = self._transport.backend
        if len(end.staying):
            backend.add_rows(target, end.staying, source, start.staying)
        if not self._moves:
            return
        received = backend.empty((len(end.moving), source.shape[1]))
        self._transport.call(collective, source.take(start.moving, axis=0), received)
        if len(end.moving):
            backend.add_rows(target, end.ascending, received, end.picks)


class _End(NamedTuple):
    """Where borrowed rows lie in one buffer: that of the owned rows, or that of the copies."""

    staying: Array
    moving: Array
    """In the order of the message."""
    ascending: Array
    """The same positions, sorted."""
    picks: Array
    """For each of those, its row of the message."""

    @staticmethod
    def of(staying: np.ndarray, moving: np.ndarray, upload: Callable[[np.ndarray], Array]) -> "_End":
        picks = np.argsort(moving, kind="stable")
        return _End(*map(upload, (staying, moving, moving[picks], picks)))


def _stacked(lengths: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def _places(members: Sequence[_Member]) -> dict[int, slice]:
    places = _stacked([len(member.ownership.local) for member in members])
    return {member.number: rows for member, rows in zip(members, places, strict=True)}


def _travels_as_it_lies(factor: Ownership) -> bool:
    """Every process comes to the same answer."""
    owners = factor.owner_of_local
    return factor.route == "allreduce" and len(owners) >= ROWS_WORTH_A_CALL and bool((owners[1:] >= owners[:-1]).all())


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
