"""Sends items to the processes that are to hold them."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries

_MOST_ARRIVALS = 2**24


def by_destination(destinations: np.ndarray, count: int) -> list[np.ndarray]:
    """Returns, for each of `count` destinations, the ascending positions of the items that go there."""
    # NumPy sorts short integers by radix.
    destinations = destinations.astype(np.min_scalar_type(count))
    order = np.argsort(destinations, kind="stable").astype(np.min_scalar_type(len(destinations)))
    return _consecutive(order, np.bincount(destinations, minlength=count))


class Delivery:
    """Takes each of this process's items to a process of its choice, and answers back. Its methods are collective."""

    def __init__(self, destinations: np.ndarray, comm: Communicator) -> None:
        self._comm = comm
        self._positions = by_destination(destinations, comm.size)
        self._received_counts: list[int] = []

    def send(self, items: Any) -> list[Any]:
        """Returns what each process sent here. `items` is an array, or a Polars series or frame."""
        received = self._comm.alltoall([items[positions] for positions in self._positions])
        self._received_counts = list(map(len, received))
        return received

    def answer(self, answers: np.ndarray) -> np.ndarray:
        """Takes an answer to each item that came here, and returns one for each that was sent."""
        returned = np.concatenate(self._comm.alltoall(_consecutive(answers, self._received_counts)))
        in_order = np.empty_like(returned)
        in_order[np.concatenate(self._positions)] = returned
        return in_order


def send_entries(
    chunks: list[Entries], process_of: Callable[[Entries], np.ndarray], comm: Communicator
) -> list[Entries]:
    """Sends each entry to the process that `process_of` gives it, and returns those that came here. Collective.

    It uses up `chunks`, one in each round, which bounds both messages and memory.
    """
    if comm.size == 1:
        return chunks
    received = []
    for _ in range(comm.max([len(chunks)])[0]):
        parcels = []
        if chunks:
            chunk = chunks.pop()
            parcels = [chunk[positions] for positions in by_destination(process_of(chunk), comm.size)]
        # From a sorted file, every process's chunk may be bound for the same process.
        parts = math.ceil(comm.sum(list(map(len, parcels)) or [0] * comm.size).max() / _MOST_ARRIVALS)
        for part in range(parts):
            sent: list[Entries | None] = [parcel[part::parts] for parcel in parcels]
            if arrived := list(filter(None, comm.alltoall(sent or [None] * comm.size))):
                received.append(Entries.join(arrived))
    return received


def _consecutive(items: np.ndarray, counts: Any) -> list[np.ndarray]:
    return [items[start:stop] for start, stop in pairwise([0, *np.cumsum(counts).tolist()])]
