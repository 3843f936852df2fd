"""A vector of which each process holds one consecutive part, such as a long mode's labels, counts or owners."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from hpctensor.parallel.communicator import Communicator

_ITEMS_IN_A_PIECE = 2**15
_MOST_ARRIVALS = 2**20


@dataclass(frozen=True, eq=False)
class SpreadArray:
    """Its length and type are known everywhere. It cannot be indexed, so that every collective call shows as one."""

    own: np.ndarray
    starts: np.ndarray
    """Where each process's part starts, and last the length."""
    comm: Communicator

    __array__ = None

    @classmethod
    def of_parts(cls, own: np.ndarray, comm: Communicator) -> "SpreadArray":
        return cls(own, np.cumsum([0, *comm.allgather(len(own))]), comm)

    @classmethod
    def zeros(cls, length: int, dtype: type, comm: Communicator) -> "SpreadArray":
        return cls(np.zeros(len(own_share(length, comm)), dtype), even_starts(length, comm.size), comm)

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def dtype(self) -> np.dtype:
        return self.own.dtype

    @property
    def first(self) -> int:
        """The row of `own[0]`."""
        return int(self.starts[self.comm.index])

    @property
    def own_rows(self) -> np.ndarray:
        return np.arange(*self.starts[self.comm.index : self.comm.index + 2])

    def gather(self) -> np.ndarray:
        """Returns the whole vector on every process. Collective."""
        return self.own if self.comm.size == 1 else np.concatenate(self.comm.allgather(self.own))

    def take(self, rows: Any) -> np.ndarray:
        """Returns the items at an array of rows. Each process may ask for others. Collective."""
        wanted = np.asarray(rows, np.int64)
        if self.comm.size == 1 or len(self) <= self.comm.max([len(wanted)])[0]:
            return self.gather().take(wanted)
        return self._fetched(np.where(wanted < 0, wanted + len(self), wanted))

    def part(self, rows: range) -> np.ndarray:
        """A view of the items that this process holds of some rows. It is not collective."""
        return self.own[max(rows.start - self.first, 0) : max(rows.stop - self.first, 0)]

    def combine(self, operation: np.ufunc, rows: np.ndarray, values: np.ndarray) -> None:
        """Applies `operation.at` for every process's ascending `rows`."""
        for parts in rounds(rows, self.starts, self.comm):
            for theirs, given in self.comm.alltoall([(rows[part], values[part]) for part in parts]):
                operation.at(self.own, theirs - self.first, given)

    def nonzero(self) -> "SpreadArray":
        """The ascending list of the rows whose items are not zero."""
        return SpreadArray.of_parts(self.first + np.flatnonzero(self.own), self.comm)

    def pieces(self) -> Iterator[np.ndarray]:
        """Consecutive bounded pieces. Only on the first process do they hold anything."""
        for start in range(-self.first, len(self) - self.first, _ITEMS_IN_A_PIECE):
            own = self.own[max(start, 0) : max(start + _ITEMS_IN_A_PIECE, 0)]
            yield np.concatenate([own[:0], *self.comm.gather(own)])

    def _fetched(self, rows: np.ndarray) -> np.ndarray:
        order, found = np.argsort(rows), np.empty(len(rows), self.dtype)
        rows = rows[order]
        for parts in rounds(rows, self.starts, self.comm):
            questions = self.comm.alltoall([rows[part] for part in parts])
            answers = self.comm.alltoall([self.own[theirs - self.first] for theirs in questions])
            for part, answer in zip(parts, answers, strict=True):
                found[order[part]] = answer
        return found


def even_starts(rows: int, processes: int) -> np.ndarray:
    """Where each process's range of rows starts, and where the last one ends."""
    return -(-np.arange(processes + 1) * rows // processes)


def own_share(items: int, comm: Communicator) -> range:
    """Returns this process's even share of so many consecutive items."""
    return range(*even_starts(items, comm.size)[comm.index : comm.index + 2].tolist())


def rounds(keys: np.ndarray, starts: np.ndarray, comm: Communicator) -> Iterator[list[slice]]:
    """For each round of an `alltoall`, the part of the ascending `keys` that goes to each process. Collective.

    Every process may have the same popular rows, and their holder could not take them all at once.
    """
    bounds = np.searchsorted(keys, starts)
    count = math.ceil(comm.sum(np.diff(bounds)).max() / _MOST_ARRIVALS)
    for turn in range(count):
        yield [slice(start + turn, stop, count) for start, stop in pairwise(bounds.tolist())]


def distinct(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The numbers in any of the parts, ascending. None may be negative."""
    ordered = np.concatenate(parts, dtype=np.int64)
    ordered.sort()
    return ordered[np.diff(ordered, prepend=-1) != 0]
