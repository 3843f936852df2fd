"""A stream's labels. A row keeps its number for good, so new labels go at the end."""

import numpy as np

from hpctensor.io.labels import find_rows, joined
from hpctensor.tensor import Dataset, Entries, SparseTensor, index_type


class LabelBook:
    """The same on every process."""

    def __init__(self) -> None:
        self.labels: dict[str, np.ndarray] = {}

    @property
    def lengths(self) -> dict[str, int]:
        return {mode: len(labels) for mode, labels in self.labels.items()}

    def enter(self, mode: str, labels: np.ndarray) -> np.ndarray:
        """The row of each label."""
        known = self.labels.get(mode, labels[:0])
        rows = find_rows(labels, known)
        new = rows < 0
        rows[new] = len(known) + np.arange(new.sum())
        self.labels[mode] = joined(known, labels[new]) if new.any() else known
        return rows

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
