"""A vector of which each process holds one consecutive part, such as the labels of a long mode."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from hpctensor.parallel.communicator import Communicator

_ITEMS_IN_A_PIECE = 2**15


class Delivery:
    """Takes each of this process's items to a process of its choice, and answers back. Its methods are collective."""

    def __init__(self, destinations: np.ndarray, comm: Communicator) -> None:
        self._comm = comm
        self._order = np.argsort(destinations.astype(np.min_scalar_type(comm.size)), kind="stable").astype(np.uint32)
        self._counts = np.bincount(destinations, minlength=comm.size)
        self._received_counts: list[int] = []

    def send(self, items: Any) -> list[Any]:
        """What each process sent here. `items` is an array, or a Polars series or frame."""
        received = self._comm.alltoall([items[self._order[part]] for part in _parts(self._counts)])
        self._received_counts = list(map(len, received))
        return received

    def answer(self, answers: np.ndarray) -> np.ndarray:
        """Takes an answer to each item that came here, and gives one for each that was sent."""
        returned = np.concatenate(self._comm.alltoall([answers[part] for part in _parts(self._received_counts)]))
        in_order = np.empty_like(returned)
        in_order[self._order] = returned
        return in_order


@dataclass(frozen=True, eq=False)
class SpreadArray:
    """Its length and type are known everywhere. Indexing is collective, as is `np.asarray`, which gathers it."""

    own: np.ndarray
    starts: np.ndarray
    """Where each process's part starts, and last the length."""
    comm: Communicator

    __iter__ = None

    @classmethod
    def of_parts(cls, own: np.ndarray, comm: Communicator) -> "SpreadArray":
        return cls(own, np.cumsum([0, *comm.allgather(len(own))]), comm)

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def dtype(self) -> np.dtype:
        return self.own.dtype

    @property
    def own_rows(self) -> np.ndarray:
        return np.arange(*self.starts[self.comm.index : self.comm.index + 2])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate(self.comm.allgather(self.own), dtype=dtype)

    def __getitem__(self, rows: Any) -> Any:
        """The items at a row, or at an array of rows. Each process may ask for others."""
        wanted = np.atleast_1d(rows).astype(np.int64)
        delivery, asked = self._ask(np.where(wanted < 0, wanted + len(self), wanted))
        items = delivery.answer(self.own[asked])
        return items if np.ndim(rows) else items[0]

    def counts(self, rows: np.ndarray) -> "SpreadArray":
        """How often each row is among the `rows` of all processes."""
        return SpreadArray(np.bincount(self._ask(rows)[1], minlength=len(self.own)), self.starts, self.comm)

    def pieces(self) -> Iterator[np.ndarray]:
        """Consecutive bounded pieces. Only on the first process do they hold anything."""
        first = int(self.starts[self.comm.index])
        for start in range(-first, len(self) - first, _ITEMS_IN_A_PIECE):
            own = self.own[max(start, 0) : max(start + _ITEMS_IN_A_PIECE, 0)]
            yield np.concatenate([own[:0], *self.comm.gather(own)])

    def _ask(self, rows: np.ndarray) -> tuple[Delivery, np.ndarray]:
        """Sends rows to their holders, and gives the places in `own` of those that came here."""
        delivery = Delivery(np.searchsorted(self.starts, rows, side="right") - 1, self.comm)
        return delivery, np.concatenate(delivery.send(rows)) - self.starts[self.comm.index]


def _parts(counts: Any) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise([0, *np.cumsum(counts).tolist()])]
