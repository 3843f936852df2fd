"""A few numbers by which a model knows the data that it was fitted to.

A cell's value may be listed in parts, which differ with the number of processes, so a hash of the entries would not do.
The fingerprint is linear in the values instead: the tensor's inner product with a fixed random tensor of rank one.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np

from hpctensor.backends.base import slices
from hpctensor.backends.hashing import derive_key, uniform
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Absent, Array, Dataset, Entries, SparseTensor, StoredEntries, module_of, on_host

# Far above the rounding error of blocked sums in float64, and below one typical value among 10^10.
_TOLERANCE = 1e-11
_DIGIT_BITS = 16
_CELLS_AT_ONCE = 2**14


@dataclass(frozen=True)
class Fingerprint:
    """Four sums over a tensor's entries, in which the cell (i, j, ...) has the weight w = u_1(i) u_2(j) ...

    Result files hold them, so the weights must never change.
    """

    values: float
    """The sum of w x."""
    magnitudes: float
    """The sum of w |x|, which is the scale of the rounding error in `values`."""
    missing: float
    """The sum of w over the cells that are marked as missing among zeros."""
    cell_weights: float = 0.0
    """The sum of w times the cell's own weight, over the listed cells of a tensor that has such weights."""

    def matches(self, other: "Fingerprint") -> bool:
        has_same_values = abs(self.values - other.values) <= _TOLERANCE * self.magnitudes
        has_same_weights = math.isclose(self.cell_weights, other.cell_weights, rel_tol=_TOLERANCE)
        return has_same_values and has_same_weights and math.isclose(self.missing, other.missing, rel_tol=_TOLERANCE)


def fingerprints_of(dataset: Dataset, comm: Communicator) -> dict[str, Fingerprint]:
    """Returns each tensor's fingerprint. Collective."""
    return {tensor.name: fingerprint_of(tensor, comm) for tensor in dataset.tensors}


def fingerprint_of(tensor: SparseTensor, comm: Communicator) -> Fingerprint:
    """Returns the same, but for rounding, however the entries are ordered, split or shared out. Collective."""
    if (array := StoredEntries.array_of(tensor.chunks)) is None:
        return fingerprint_of_entries(tensor.chunks, tensor.absent, comm)
    return _combined([_sums_of_array(array)], tensor.absent, comm)


def fingerprint_of_entries(chunks: Iterable[Entries], absent: Absent, comm: Communicator) -> Fingerprint:
    """Returns the fingerprint of a tensor whose entries come a chunk at a time. Collective."""
    return _combined(map(_sums_of_entries, chunks), absent, comm)


def _combined(sums: Iterable[np.ndarray], absent: Absent, comm: Communicator) -> Fingerprint:
    values, magnitudes, missing, cell_weights = comm.broadcast(comm.sum(sum(sums, np.zeros(4))).tolist())
    return Fingerprint(values, magnitudes, missing if absent == "zero" else 0.0, cell_weights)


# Values that are too large are for the fit to refuse.
@np.errstate(over="ignore", invalid="ignore")
def _sums_of_entries(chunk: Entries) -> np.ndarray:
    coords, values = chunk.coords, chunk.values
    xp = module_of(values)
    sums = xp.zeros(4)
    # On the host, a block's temporaries stay in the cache.
    for part in slices(len(values), 1, _CELLS_AT_ONCE if xp is np else len(values)):
        weights = _row_weights(0, coords[0][part])
        for axis, index in enumerate(coords[1:], 1):
            weights *= _row_weights(axis, index[part])
        own = values[part].astype(float)
        if chunk.weights is not None:
            sums[3] += weights @ xp.where(xp.isnan(own), 0.0, chunk.weights[part].astype(float))
        if xp is not np or np.isnan(own).any():
            sums[2] += (weights * xp.isnan(own)).sum()
            own = xp.where(xp.isnan(own), 0.0, own)
        sums[0] += weights @ own
        sums[1] += weights @ abs(own)
    return on_host(sums)


@np.errstate(over="ignore", invalid="ignore")
def _sums_of_array(array: np.ndarray) -> np.ndarray:
    """Unfolds the array into a matrix that is about square, and multiplies it by a vector on each side."""
    vectors = [_row_weights(axis, np.arange(length)) for axis, length in enumerate(array.shape)]
    if not array.flags.c_contiguous:
        array, vectors = array.T, vectors[::-1]
    cut = min(range(1, array.ndim), key=lambda n: max(math.prod(array.shape[:n]), math.prod(array.shape[n:])))
    left, right = _kronecker(vectors[:cut]), _kronecker(vectors[cut:])
    matrix = array.reshape(len(left), len(right))
    sums = np.zeros(4)
    for part in slices(len(left), len(right), _CELLS_AT_ONCE):
        block = matrix[part].astype(float)
        if (is_missing := np.isnan(block)).any():
            block[is_missing] = 0
            sums[2] += left[part] @ (is_missing @ right)
        sums[0] += left[part] @ (block @ right)
        sums[1] += left[part] @ (abs(block) @ right)
    return sums


def _kronecker(vectors: Sequence[np.ndarray]) -> np.ndarray:
    return reduce(np.multiply.outer, vectors).ravel()


def _row_weights(axis: int, rows: Array) -> Array:
    """Returns u(i) for each row i, as a product of random numbers for its two digits. A long mode needs no table."""
    xp = module_of(rows)
    low, high = _digit_weights(axis)
    if rows.dtype == np.uint16:
        return xp.asarray(low).take(rows)
    return xp.asarray(low).take(rows & (len(low) - 1)) * xp.asarray(high).take(rows >> _DIGIT_BITS)


@cache
def _digit_weights(axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns numbers from 0.5 to 1.5 for each value of the low digit and of the high one. A high digit of 0 has 1."""
    low, high = (0.5 + uniform(derive_key(axis, place), np.arange(2**_DIGIT_BITS)) for place in range(2))
    high[0] = 1.0
    return low, high
