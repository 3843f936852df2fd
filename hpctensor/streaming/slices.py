"""Slices of tensors, whose cells are distributed by a hash of their coordinates, and the labels of their rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from hpctensor.backends.base import Arrangement
from hpctensor.backends.hashing import cell_keys
from hpctensor.backends.reference import NumpyBackend
from hpctensor.backends.tiling import run_starts, sorted_tiles
from hpctensor.labels import Labels
from hpctensor.parallel.blocks import count_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.delivery import send_entries
from hpctensor.tensor import Absent, Array, Dataset, Entries, SparseTensor, index_type


@dataclass(frozen=True)
class Slice:
    """One step of the streamed mode, in all the tensors."""

    label: Any
    entries: dict[str, Entries]
    """This process's cells of each tensor, without the streamed mode. A tensor that is left out is missing."""
    lengths: dict[str, int]
    """The rows that each mode has so far."""
    uncovered: dict[str, float] = field(default_factory=dict)
    """For each tensor whose table ends within the slice, the share of the slice that lies after that."""


@dataclass(frozen=True)
class TensorSchema:
    """What all slices of a tensor have in common: its modes, and what an unlisted cell means."""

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
    return send_entries(chunks, lambda chunk: cell_owners(chunk.coords[:order], comm), comm)


def cut_into_slices(chunks: list[Entries], shape: Sequence[int], comm: Communicator) -> Iterator[tuple[int, Entries]]:
    """Yields each row of the last mode in which this process has cells, with those cells. Collective.

    Cells go to their owners first, and duplicates are merged.
    """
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
        self.labels: dict[str, Labels] = {}

    @property
    def lengths(self) -> dict[str, int]:
        return {mode: len(labels) for mode, labels in self.labels.items()}

    def enter(self, mode: str, labels: np.ndarray) -> np.ndarray:
        """Returns the row of each label, after giving new rows to those that the mode lacks."""
        rows, self.labels[mode] = self.labels.get(mode, Labels(labels[:0])).entered(labels)
        return rows

    def count_on(self, mode: str, rows: int) -> None:
        """Gives a mode of numbers so many rows, with labels that count on from its largest."""
        known = self.labels.setdefault(mode, Labels(np.zeros(0, np.int64)))
        self.enter(mode, np.arange(rows - len(known)) + (known.largest() + 1))

    def renumber(self, tensor: SparseTensor, dataset: Dataset, streamed: str) -> tuple[list[Entries], list[int]]:
        """Returns a tensor's entries, which it uses up, and its shape: in the stream's rows, and with time last."""
        spatial = [mode for mode in tensor.modes if mode != streamed]
        moves = [self.enter(mode, dataset.labels[mode].gather()) for mode in spatial]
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
