"""Gives the cells in each row of a mode a mean of 0 and a variance of 1."""

from collections.abc import Iterable, Sequence

import numpy as np

from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries


def row_statistics(
    chunks: Sequence[Entries], mode: int, rows: int, comm: Communicator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's count of cells, their mean and their deviation. Each cell is listed once. Collective."""

    def totals(values: Iterable[np.ndarray]) -> np.ndarray:
        own = (np.bincount(chunk.coords[mode], each, rows) for chunk, each in zip(chunks, values, strict=True))
        return comm.sum(sum(own, np.zeros(rows)))

    counts = totals(np.ones(len(chunk)) for chunk in chunks)
    means = totals(chunk.values for chunk in chunks) / np.maximum(counts, 1)
    squares = totals((chunk.values - means[chunk.coords[mode]]) ** 2 for chunk in chunks)
    deviations = np.sqrt(squares / np.maximum(counts, 1))
    # A constant row becomes zeros, not its rounding errors enlarged.
    return counts, means, np.where(deviations > 1e-11 * abs(means), deviations, np.inf)


def standardized(chunks: Sequence[Entries], mode: int, means: np.ndarray, deviations: np.ndarray) -> list[Entries]:
    return [
        Entries(chunk.coords, (chunk.values - means[chunk.coords[mode]]) / deviations[chunk.coords[mode]])
        for chunk in chunks
    ]
