"""Slices of tensors, with each cell on the one process that its coordinates pick."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from hpctensor.backends.base import Arrangement
from hpctensor.backends.hashing import cell_keys
from hpctensor.backends.reference import NumpyBackend
from hpctensor.backends.tiling import run_starts, sorted_tiles
from hpctensor.parallel.blocks import count_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries


@dataclass(frozen=True)
class Slice:
    label: Any
    entries: dict[str, Entries]
    """This process's cells of each tensor, without the streamed mode. A tensor that is left out is missing."""
    lengths: dict[str, int]
    """The rows that each mode has so far."""


def no_entries(order: int) -> Entries:
    return Entries((np.zeros(0, np.uint16),) * order, np.zeros(0, np.float32))


def homes(coords: Sequence[np.ndarray], comm: Communicator) -> np.ndarray:
    return cell_keys(coords) % np.uint64(comm.size)


def send_home(chunks: list[Entries], order: int, comm: Communicator) -> list[Entries]:
    """Sends entries to the processes that their first `order` coordinates pick. Uses up `chunks`. Collective."""
    if comm.size == 1:
        return chunks
    received: list[Entries] = []
    for _ in range(comm.max([len(chunks)])[0]):
        parcels: list[Entries | None] = [None] * comm.size
        if chunks:
            chunk = chunks.pop()
            home = homes(chunk.coords[:order], comm)
            by_home = np.argsort(home, kind="stable")
            bounds = np.searchsorted(home[by_home], np.arange(comm.size + 1))
            parcels = [chunk[by_home[start:stop]] for start, stop in pairwise(bounds)]
        received += filter(None, comm.alltoall(parcels))
    return received


def cut_into_slices(chunks: list[Entries], shape: Sequence[int], comm: Communicator) -> Iterator[tuple[int, Entries]]:
    """Each row of the last mode of which this process has cells, and those cells, once each. Collective."""
    *spatial, time = range(len(shape))
    chunks = send_home(chunks, len(spatial), comm)
    arrangement = Arrangement((time,), tuple(spatial))
    for tile in sorted_tiles(chunks, count_rows(chunks, shape), arrangement, NumpyBackend(np.dtype(float))):
        for start, stop in pairwise([*run_starts(tile.coords[-1:]).tolist(), len(tile)]):
            yield int(tile.coords[-1][start]), Entries(tile.coords[:-1], tile.values)[start:stop]
