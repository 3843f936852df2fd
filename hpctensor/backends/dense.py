"""Products of long dense arrays that accumulate in float64, whatever the arrays' type."""

from collections.abc import Iterator

import numpy as np

from hpctensor.tensor import Array

_HOST_PIECE, _DEVICE_PIECE = 2**16, 2**25


def dots(vectors: Array, vector: Array) -> Array:
    """The dot product of each row of `vectors` with `vector`."""
    if vector.dtype == np.float64:
        return vectors @ vector
    return sum(vectors[:, part].astype(float) @ vector[part].astype(float) for part in _pieces(vectors.T))


def dot(left: Array, right: Array) -> Array:
    """The sum of the elementwise product, as an array of one number."""
    return dots(left.reshape(1, -1), right.reshape(-1))


def gram(rows: Array) -> Array:
    if rows.dtype == np.float64:
        return rows.T @ rows
    return sum(gram(rows[part].astype(float)) for part in _pieces(rows))


def column_sums(rows: Array) -> Array:
    # As a product: both NumPy and CuPy are slow to add along the long axis of a narrow array.
    return dots(rows.T, np.ones_like(rows[:, 0]))


def _pieces(rows: Array) -> Iterator[slice]:
    """At least one slice; together they cover the rows, and each is small enough to convert."""
    step = max((_HOST_PIECE if isinstance(rows, np.ndarray) else _DEVICE_PIECE) // max(rows.shape[1], 1), 1)
    return (slice(start, start + step) for start in range(0, max(len(rows), 1), step))
