"""Brings together the entries that list one cell, wherever in the job they are, and takes statistics of cells."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hpctensor.backends.tiling import run_starts
from hpctensor.errors import InputError
from hpctensor.io.reading import Reading, unmatched_warnings
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.delivery import by_destination
from hpctensor.tensor import CHUNK_ENTRIES, Dataset, Entries, SparseTensor

_SAMPLES_A_BUCKET = 64
# The square of a weighted gradient then stays within the range of float32.
_WEIGHT_LIMIT = 1e15


def distinct_cells(
    chunks: Sequence[Entries], shape: Sequence[int], comm: Communicator, combine: np.ufunc = np.add
) -> Iterator[Entries | None]:
    """Yields each cell once, with its values combined and its weights added, in float64. Collective, at every step.

    It is a sample sort in bounded rounds. Every process yields once a round, None if it has no cells, and
    the cells are in order by round and then by process.
    """
    total = int(comm.sum([sum(map(len, chunks))])[0])
    if not total:
        return
    rounds = -(-total // (CHUNK_ENTRIES * comm.size))
    buckets = rounds * comm.size
    stride = max(1, total // (buckets * _SAMPLES_A_BUCKET))
    own_sample = [_place(chunk[::stride], shape) for chunk in chunks]
    sample = np.sort(np.concatenate([part for parts in comm.allgather(own_sample) for part in parts]))
    splitters = sample[np.arange(1, buckets) * len(sample) // buckets]
    dealers = [_by_bucket(chunk, shape, splitters) for chunk in chunks]
    for _ in range(rounds):
        parcels = [[piece for dealer in dealers if len(piece := next(dealer))] for _ in range(comm.size)]
        received = [piece for parcel in comm.alltoall(parcels) for piece in parcel]
        yield combined(Entries.join(received), combine) if received else None


def combined(entries: Entries, combine: np.ufunc) -> Entries:
    """This process's entries in order, each cell once. There has to be at least one."""
    entries = entries[np.lexsort(entries.coords[::-1])]
    starts = run_starts(entries.coords)
    with np.errstate(over="ignore", invalid="ignore"):
        values = combine.reduceat(entries.values.astype(np.float64), starts)
        weights = None if entries.weights is None else np.add.reduceat(entries.weights.astype(np.float64), starts)
    return Entries(tuple(index[starts] for index in entries.coords), values, weights)


def weighted_cells(reading: Reading, subject: str, comm: Communicator) -> list[Entries]:
    """Returns each cell of a reading with weights once. One whose weights add up to 0 is missing. Collective."""
    shape = [len(axis.labels) for axis in reading.axes.values()]
    chunks = []
    largest = 0.0
    for cells in filter(None, distinct_cells(reading.chunks, shape, comm)):
        weights = cells.weighted(1.0)
        is_missing = (weights == 0) | np.isnan(cells.values)
        largest = max(largest, float(np.max(weights, where=~is_missing, initial=0)))
        cells = Entries(cells.coords, np.where(is_missing, np.nan, cells.values), np.where(is_missing, 1, weights))
        chunks.append(cells[~is_missing] if reading.absent == "missing" else cells)
    largest = comm.max([largest])[0]
    if not largest:
        raise InputError(f"{subject} is empty: its cell_weights are all 0. Check them.")
    if not 1 / _WEIGHT_LIMIT < largest < _WEIGHT_LIMIT:
        limits = f"{1 / _WEIGHT_LIMIT:.0e} to {_WEIGHT_LIMIT:.0e}"
        raise InputError(f"{subject}: the largest of its cell_weights, {largest:g}, is outside {limits}. Scale them.")
    return list(filter(None, chunks))


def _place(entries: Entries, shape: Sequence[int]) -> np.ndarray:
    """The linear index, as a float since it may overflow an integer. Rounding only joins neighbours."""
    place = np.zeros(len(entries))
    for index, rows in zip(entries.coords, shape, strict=True):
        place = place * rows + index
    return place


def _by_bucket(chunk: Entries, shape: Sequence[int], splitters: np.ndarray) -> Iterator[Entries]:
    buckets = by_destination(np.searchsorted(splitters, _place(chunk, shape)), len(splitters) + 1)
    return (chunk[positions] for positions in buckets)


def row_statistics(
    chunks: Sequence[Entries], mode: int, rows: int, comm: Communicator
) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and deviation of each row's cells, which are listed once each. Collective."""

    def totals(values: Iterable[np.ndarray]) -> np.ndarray:
        own = (
            np.bincount(chunk.coords[mode], chunk.weighted(each), rows)
            for chunk, each in zip(chunks, values, strict=True)
        )
        return comm.sum(sum(own, np.zeros(rows)))

    counts = totals(np.ones(len(chunk)) for chunk in chunks)
    means = totals(chunk.values for chunk in chunks) / np.where(counts > 0, counts, 1)
    squares = totals((chunk.values - means[chunk.coords[mode]]) ** 2 for chunk in chunks)
    return means, deviations_of(counts, means, squares)


def deviations_of(counts: np.ndarray, means: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """From sums of squares about the means. A constant row's is infinite, or its rounding errors would be enlarged."""
    deviations = np.sqrt(squares / np.where(counts > 0, counts, 1))
    return np.where(deviations > 1e-11 * abs(means), deviations, np.inf)


def describe(dataset: Dataset, comm: Communicator) -> dict[str, Any]:
    """Facts that JSON can hold, the same on every process. Collective."""
    tensors = {
        tensor.name: _describe_tensor(tensor, [len(dataset.labels[mode]) for mode in tensor.modes], comm)
        for tensor in dataset.tensors
    }
    warnings = [each for tensor in dataset.tensors for each in unmatched_warnings(tensor.name, tensor.unmatched)]
    return {"tensors": tensors, "overlaps": dataset.overlaps} | ({"warnings": warnings} if warnings else {})


def _describe_tensor(tensor: SparseTensor, shape: list[int], comm: Communicator) -> dict[str, Any]:
    counts, total = np.zeros(3, np.int64), 0.0
    for cells in filter(None, distinct_cells(tensor.chunks, shape, comm)):
        counts += np.array([len(cells), np.sum(cells.values == 0), np.sum(np.isnan(cells.values))])
        total += np.nansum(cells.values)
    listed, zeros, missing = comm.sum(counts).tolist()
    return {
        "modes": list(tensor.modes),
        "shape": shape,
        "nonzeros": listed - zeros - missing,
        "listed_zeros": zeros if tensor.absent == "missing" else 0,
        "listed_missing": missing,
        "sum": float(comm.sum([total])[0]),
        "absent": tensor.absent,
        "left_out": tensor.left_out,
        **({"cell_weights": True} if tensor.is_weighted else {}),
    }
