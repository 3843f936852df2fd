"""Facts about every row of a mode, kept so that no process holds more than its share of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from hpctensor.parallel.communicator import Communicator

_MOST_ARRIVALS = 2**20


@dataclass(frozen=True)
class Directory:
    """A long vector, of which process `p` keeps the rows from `edges[p]` up to `edges[p + 1]`.

    Any process can add to any row, or look it up. The methods that do so are collective.
    """

    values: np.ndarray
    edges: np.ndarray
    comm: Communicator

    @staticmethod
    def zeros(length: int, dtype: type, comm: Communicator) -> "Directory":
        edges = even_edges(length, comm.size)
        return Directory(np.zeros(edges[comm.index + 1] - edges[comm.index], dtype), edges, comm)

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def first(self) -> int:
        """The row of `values[0]`."""
        return int(self.edges[self.comm.index])

    def part(self, rows: range) -> np.ndarray:
        """A view of the values that are kept here of some rows."""
        return self.values[max(rows.start - self.first, 0) : max(rows.stop - self.first, 0)]

    def combine(self, operation: np.ufunc, rows: np.ndarray, values: np.ndarray) -> None:
        """Applies `operation.at` for every process's ascending `rows`."""
        for parts in rounds(rows, self.edges, self.comm):
            for theirs, given in self.comm.alltoall([(rows[part], values[part]) for part in parts]):
                operation.at(self.values, theirs - self.first, given)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The values of some rows, which may come in any order and more than once."""
        if self.comm.size == 1 or len(self) <= self.comm.max([len(rows)])[0]:
            return self.whole().take(rows)
        order, found = np.argsort(rows), np.empty(len(rows), self.values.dtype)
        rows = rows[order].astype(np.int64, copy=False)
        for parts in rounds(rows, self.edges, self.comm):
            questions = self.comm.alltoall([rows[part] for part in parts])
            answers = self.comm.alltoall([self.values[theirs - self.first] for theirs in questions])
            for part, answer in zip(parts, answers, strict=True):
                found[order[part]] = answer
        return found

    def whole(self) -> np.ndarray:
        return self.values if self.comm.size == 1 else np.concatenate(self.comm.allgather(self.values))

    def nonzero(self) -> "Directory":
        """The ascending list of the rows whose values are not zero."""
        rows = self.first + np.flatnonzero(self.values)
        return replace(self, values=rows, edges=np.cumsum([0, *self.comm.allgather(len(rows))]))


def even_edges(rows: int, processes: int) -> np.ndarray:
    """Where each process's range of rows starts, and where the last one ends."""
    return -(-np.arange(processes + 1) * rows // processes)


def rounds(keys: np.ndarray, edges: np.ndarray, comm: Communicator) -> Iterator[list[slice]]:
    """For each round of an `alltoall`, the part of the ascending `keys` that goes to each process. Collective.

    Every process may have the same popular rows, and their keeper could not take them all at once.
    """
    bounds = np.searchsorted(keys, edges)
    count = math.ceil(comm.sum(np.diff(bounds)).max() / _MOST_ARRIVALS)
    for turn in range(count):
        yield [slice(start + turn, stop, count) for start, stop in pairwise(bounds.tolist())]


def distinct(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The numbers in any of the parts, ascending. None may be negative."""
    ordered = np.concatenate(parts, dtype=np.int64)
    ordered.sort()
    return ordered[np.diff(ordered, prepend=-1) != 0]
