"""Slices of tensors, with each cell on the one process that its coordinates pick, and the labels of their rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from hpctensor.backends.base import Arrangement
from hpctensor.backends.hashing import cell_keys
from hpctensor.backends.reference import NumpyBackend
from hpctensor.backends.tiling import run_starts, sorted_tiles
from hpctensor.io.labels import as_text, find_rows, joined
from hpctensor.parallel.blocks import count_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Absent, Array, Dataset, Entries, SparseTensor, index_type


@dataclass(frozen=True)
class Slice:
    label: Any
    entries: dict[str, Entries]
    """This process's cells of each tensor, without the streamed mode. A tensor that is left out is missing."""
    lengths: dict[str, int]
    """The rows that each mode has so far."""


@dataclass(frozen=True)
class Outline:
    """What is known of a tensor before there is a model."""

    modes: tuple[str, ...]
    absent: Absent


def no_entries(order: int) -> Entries:
    return Entries((np.zeros(0, np.uint16),) * order, np.zeros(0, np.float32))


def cell_owners(coords: Sequence[np.ndarray], comm: Communicator) -> np.ndarray:
    return cell_keys(coords) % np.uint64(comm.size)


def owns_cells(coords: Sequence[Array], comm: Communicator) -> Array:
    return cell_owners(coords, comm) == comm.index


def send_to_owners(chunks: list[Entries], order: int, comm: Communicator) -> list[Entries]:
    """Sends entries to the processes that their first `order` coordinates pick. Uses up `chunks`. Collective."""
    if comm.size == 1:
        return chunks
    received: list[Entries] = []
    for _ in range(comm.max([len(chunks)])[0]):
        parcels: list[Entries | None] = [None] * comm.size
        if chunks:
            chunk = chunks.pop()
            home = cell_owners(chunk.coords[:order], comm)
            by_home = np.argsort(home, kind="stable")
            bounds = np.searchsorted(home[by_home], np.arange(comm.size + 1))
            parcels = [chunk[by_home[start:stop]] for start, stop in pairwise(bounds)]
        received += filter(None, comm.alltoall(parcels))
    return received


def cut_into_slices(chunks: list[Entries], shape: Sequence[int], comm: Communicator) -> Iterator[tuple[int, Entries]]:
    """Each row of the last mode of which this process has cells, and those cells, once each. Collective."""
    *spatial, time = range(len(shape))
    chunks = send_to_owners(chunks, len(spatial), comm)
    arrangement = Arrangement((time,), tuple(spatial))
    # Tiles are cut by the counts of the first mode in the arrangement. Of the others, only the lengths matter.
    counts = [np.broadcast_to(np.int64(0), rows) for rows in shape[:-1]]
    counts += count_rows([Entries(chunk.coords[-1:], chunk.values) for chunk in chunks], shape[-1:])
    for tile in sorted_tiles(chunks, counts, arrangement, NumpyBackend(np.dtype(float))):
        for start, stop in pairwise([*run_starts(tile.coords[-1:]).tolist(), len(tile)]):
            yield int(tile.coords[-1][start]), Entries(tile.coords[:-1], tile.values)[start:stop]


class LabelBook:
    """A stream's labels, the same on every process. A row keeps its number for good, so new labels go at the end."""

    def __init__(self) -> None:
        self.labels: dict[str, np.ndarray] = {}
        self._indexes: dict[str, _LabelIndex] = {}

    @property
    def lengths(self) -> dict[str, int]:
        return {mode: len(labels) for mode, labels in self.labels.items()}

    def enter(self, mode: str, labels: np.ndarray) -> np.ndarray:
        """The row of each label."""
        index = self._index(mode, labels)
        rows = index.find(labels)
        new = rows < 0
        rows[new] = len(index.labels) + np.arange(new.sum())
        index.append(labels[new])
        self.labels[mode] = index.labels
        return rows

    def count_on(self, mode: str, rows: int) -> None:
        """Gives a mode of numbers so many rows, with labels that count on from its largest."""
        index = self._index(mode, np.zeros(0, np.int64))
        index.append(np.arange(rows - len(index.labels)) + (index.largest() + 1))
        self.labels[mode] = index.labels

    def _index(self, mode: str, like: np.ndarray) -> "_LabelIndex":
        # Whoever restores a state sets `labels`, and the index then starts afresh.
        if mode not in self._indexes or self._indexes[mode].labels is not self.labels.get(mode):
            self.labels[mode] = self.labels.get(mode, like[:0])
            self._indexes[mode] = _LabelIndex(self.labels[mode])
        return self._indexes[mode]

    def renumber(self, tensor: SparseTensor, dataset: Dataset, streamed: str) -> tuple[list[Entries], list[int]]:
        """The tensor's chunks, which it uses up, and its shape: in the book's rows, and with the streamed mode last."""
        spatial = [mode for mode in tensor.modes if mode != streamed]
        moves = [self.enter(mode, dataset.labels[mode]) for mode in spatial]
        shape = [len(self.labels[mode]) for mode in spatial]
        moves = [move.astype(index_type(rows)) for move, rows in zip(moves, shape, strict=True)]
        chunks = []
        while tensor.chunks:
            chunk = tensor.chunks.pop()
            coords = dict(zip(tensor.modes, chunk.coords, strict=True))
            times = coords.get(streamed, np.zeros(len(chunk), np.uint16))
            moved = (move.take(coords[mode]) for move, mode in zip(moves, spatial, strict=True))
            chunks.append(Entries((*moved, times), chunk.values))
        return chunks, [*shape, len(dataset.labels.get(streamed, [0]))]


class _LabelIndex:
    """Finds and adds labels in a time that does not grow with those that it has."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels
        self._room = labels
        self._row_of_text: dict[str, int] = {}
        self._sorted = labels[:0]
        """The first labels in ascending order, if they are numbers. Later ones are few, and are searched apart."""
        self._order: np.ndarray | None = None
        self._largest: Any = -1
        self._compared = 0

    def find(self, wanted: np.ndarray) -> np.ndarray:
        """The row of each, or -1."""
        if object in (wanted.dtype, self.labels.dtype):
            known = len(self._row_of_text)
            self._row_of_text.update(zip(as_text(self.labels[known:]), range(known, len(self.labels)), strict=True))
            return np.fromiter((self._row_of_text.get(text, -1) for text in as_text(wanted)), np.int64, len(wanted))
        if (len(self.labels) - len(self._sorted)) ** 2 > len(self._sorted) * max(len(wanted), 100):
            self._order = None if (self.labels[1:] > self.labels[:-1]).all() else np.argsort(self.labels)
            self._sorted = self.labels if self._order is None else self.labels[self._order]
        later = find_rows(wanted, self.labels[len(self._sorted) :]) if len(self.labels) > len(self._sorted) else -1
        rows = np.where(later < 0, np.full(len(wanted), -1), later + len(self._sorted))
        if not len(self._sorted):
            return rows
        nearest = np.searchsorted(self._sorted, wanted).clip(max=len(self._sorted) - 1)
        return np.where(self._sorted[nearest] == wanted, nearest if self._order is None else self._order[nearest], rows)

    def largest(self) -> Any:
        """The largest of labels that are numbers, or -1."""
        self._largest = self.labels[self._compared :].max(initial=self._largest)
        self._compared = len(self.labels)
        return self._largest

    def append(self, labels: np.ndarray) -> None:
        start, stop = len(self.labels), len(self.labels) + len(labels)
        if start == stop:
            return
        if not start:
            self._room = labels.copy()
        elif stop <= len(self._room) and joined(self.labels[:0], labels).dtype == self.labels.dtype:
            self._room[start:stop] = joined(self.labels[:0], labels)
        else:
            whole = joined(self.labels, labels)
            self._room = np.concatenate([whole, whole[: stop // 4]])
        self.labels = self._room[:stop]
