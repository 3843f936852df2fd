"""Who owns the rows of a stream's factors, which of them a slice needs, and the lazy update of the others."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.cp.constraints import column_sums
from hpctensor.cp.factors import Layout
from hpctensor.cp.ktensor import Rows
from hpctensor.cp.structure import Structure
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.delivery import Delivery
from hpctensor.parallel.ownership import Ownership, SpreadRows
from hpctensor.parallel.spread_array import distinct
from hpctensor.tensor import Array

ROWS_IN_TURN = 2048
"""Each slice also takes so many rows of a long factor, in turn, so that none stays out of date for good."""

Matrix = SpreadRows | np.ndarray
"""A checkpoint's matrix with a row for each label: distributed cyclically, or whole on every process."""

_SMALLEST_SCALE = 1e-9
"""Below it the pending scale is applied, before dividing by it could overflow single precision."""
_SPARE = 0.25
"""The room that is added when the rows outgrow their array, which makes growth linear in time."""


def own_ids(length: int, comm: Communicator) -> np.ndarray:
    """Returns this process's rows. The distribution is cyclic, so a row keeps its owner as its factor grows."""
    return np.arange(comm.index, length, comm.size)


def cyclic_share(rows: Rows | np.ndarray, comm: Communicator) -> np.ndarray:
    """Returns a copy of this process's rows of a matrix that is whole, or distributed in any way. Collective."""
    if not isinstance(rows, SpreadRows) or rows.comm.size != comm.size:
        return np.array((rows if isinstance(rows, np.ndarray) else rows.whole())[comm.index :: comm.size])
    own = np.zeros((len(range(comm.index, rows.length, comm.size)), rows.shape[1]), rows.rows.dtype)
    to_owners = Delivery(rows.ids % comm.size, comm)
    for ids, part in zip(to_owners.send(rows.ids), to_owners.send(rows.rows), strict=True):
        own[ids // comm.size] = part
    return own


def rows_of(matrix: Matrix, comm: Communicator) -> np.ndarray:
    """Returns this process's rows of a checkpoint's matrix, with no copy if it has only those."""
    return matrix.rows if isinstance(matrix, SpreadRows) else cyclic_share(matrix, comm)


def own_rows(length: int, comm: Communicator) -> Ownership:
    """Returns the ownership in which each process has its own rows, and no copies of others'."""
    own = own_ids(length, comm)
    return Ownership(length, "alltoallv", own, own, np.broadcast_to(comm.index, len(own)))


def touched_rows(length: int, touched: np.ndarray, turn: int | None, comm: Communicator) -> Ownership:
    """Returns the ownership of the rows that any process's cells touch, and those whose turn it is. Collective."""
    first = 0 if turn is None else turn * ROWS_IN_TURN % length
    in_turn = (first + np.arange(0 if turn is None else ROWS_IN_TURN)) % length
    local = distinct([touched, in_turn[in_turn % comm.size == comm.index]])
    owners = local % comm.size
    owned = distinct(Delivery(owners, comm).send(local)) if comm.size > 1 else local
    return Ownership(length, "alltoallv", owned, local, owners)


class WorkingSetLayout(Layout):
    """The layout of the rows that one slice needs. Its moments are still those of the whole factors."""

    def __init__(
        self, structure: Structure, ownership: Mapping[str, Ownership], backend: Backend, comm: Communicator
    ) -> None:
        super().__init__(structure, ownership, backend, comm)
        self.left_out: dict[int, list[Array]] = {}
        """For each factor of which it has a part, the `local_moments` of this process's other rows."""

    @cached_property
    def row_counts(self) -> list[int]:
        return [each.length for each in self.ownership]

    def local_moments(self, buffer: Array, factors: Sequence[int] | None = None) -> list[Array]:
        tables = []
        costs = []
        for n in range(len(self.factors)) if factors is None else factors:
            own = super().local_moments(buffer, [n])
            table, *of_penalties = map(np.add, own, self.left_out[n]) if n in self.left_out else own
            tables.append(table)
            costs += of_penalties
        return tables + costs


class LazyRows:
    """This process's rows of a growing matrix, whose columns can be scaled and shifted in constant time.

    The matrix is stored * scale + shift, as in the lazy updates of sparse stochastic gradient descent. `open` takes out
    some rows to be changed, and `close` puts them back.
    """

    def __init__(self, rows: Array, backend: Backend) -> None:
        self._stored = rows
        self._count = len(rows)
        self._backend = backend
        self._scale = np.ones(rows.shape[1])
        self._shift = np.zeros(rows.shape[1])
        self._sums: Array | None = None
        """The column sums of the rows that are not open, if they are known."""
        self._positions: Array | None = None

    def __len__(self) -> int:
        return self._count

    def whole(self) -> Array:
        """Applies the pending scale and shift, and returns a view of all the rows. None may be open."""
        rows = self._stored[: self._count]
        if (self._scale != 1).any() or self._shift.any():
            scale, shift = self._backend.to_device(self._scale, self._shift)
            rows *= scale
            rows += shift
            self._scale = np.ones_like(self._scale)
            self._shift = np.zeros_like(self._shift)
        return rows

    def peek(self, positions: Array) -> Array:
        """Returns a copy of the rows at some positions."""
        scale, shift = self._backend.to_device(self._scale, self._shift)
        rows = self._stored.take(positions, axis=0)
        rows *= scale
        rows += shift
        return rows

    def open(self, positions: Array | None) -> Array:
        """Takes out the rows at some positions, or with None all, and returns them."""
        self._positions = positions
        if positions is None:
            self._sums = None
            return self.whole()
        sums = self.sums()
        rows = self.peek(positions)
        self._sums = sums - column_sums(rows)
        return rows

    def sums(self) -> Array:
        """Returns the column sums of all the rows but those that were opened by position."""
        if self._sums is None:
            self._sums = column_sums(self.whole())
        return self._sums

    def change_others(self, scale: np.ndarray | float, shift: np.ndarray | float = 0.0) -> None:
        """Scales and then shifts the rows that are not open."""
        if self._positions is None:
            return
        scale, shift = (np.broadcast_to(each, self._scale.shape) for each in (scale, shift))
        self._scale = self._scale * scale
        self._shift = self._shift * scale + shift
        on_device = self._backend.xp.asarray(np.array([scale, shift * (self._count - len(self._positions))]))
        self._sums = self.sums() * on_device[0] + on_device[1]
        if self._scale.min() < _SMALLEST_SCALE:
            self.whole()

    def close(self, rows: Array) -> None:
        """Puts back the rows that are open, with these values."""
        if self._positions is None:
            self._stored[: self._count] = rows
            self._sums = None
            return
        scale, shift = self._backend.to_device(self._scale, self._shift)
        self._stored[self._positions] = (rows - shift) / scale
        self._sums = self.sums() + column_sums(rows)
        self._positions = None

    def extend(self, count: int, fill: np.ndarray) -> None:
        """Appends copies of the row `fill` until there are `count` rows."""
        if count > len(self._stored):
            longer = self._backend.zeros((int(count * (1 + _SPARE)), len(fill)))
            longer[: self._count] = self._stored[: self._count]
            self._stored = longer
        [self._stored[self._count : count]] = self._backend.to_device((fill - self._shift) / self._scale)
        if self._sums is not None:
            self._sums = self._sums + self._backend.xp.asarray(fill * (count - self._count))
        self._count = count
