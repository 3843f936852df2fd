"""Products of long dense arrays, a piece at a time. Sums accumulate in float64, whatever the arrays' type."""

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.tensor import Array


def dots(backend: Backend, vectors: Array, vector: Array) -> Array:
    """The dot product of each row of `vectors` with `vector`."""
    return _total(backend.over_pieces(lambda part: _wide(vectors[:, part]) @ _wide(vector[part]), len(vector), 1))


def dot(backend: Backend, left: Array, right: Array) -> Array:
    """The sum of the elementwise product, as an array of one number."""
    return dots(backend, left.reshape(1, -1), right.reshape(-1))


def moments(backend: Backend, rows: Array, absolute_sums: bool = False) -> Array:
    """The Gram matrix, above a row of column sums."""

    def of_piece(part: slice) -> Array:
        piece = _wide(rows[part])
        # As a product: both NumPy and CuPy are slow to add along the long axis of a narrow array.
        sums = np.dot(backend.xp.ones((1, len(piece))), abs(piece) if absolute_sums else piece)
        # Unlike @, np.dot lets other threads run even when its result is small.
        return np.concatenate([np.dot(piece.T, piece), sums])

    return _total(backend.over_pieces(of_piece, *rows.shape))


def joint_gram(backend: Backend, left: Array, right: Array) -> Array:
    """The Gram matrix of the two side by side."""

    def of_piece(part: slice) -> Array:
        both = _wide(np.concatenate([left[part], right[part]], axis=1))
        return np.dot(both.T, both)

    return _total(backend.over_pieces(of_piece, len(left), 2 * left.shape[1]))


def mix(backend: Backend, target: Array, rows: tuple[Array, Array], matrices: tuple[Array, Array]) -> None:
    """Sets the target to the sum of the two products."""
    backend.over_pieces(
        lambda part: np.add(rows[0][part] @ matrices[0], rows[1][part] @ matrices[1], out=target[part]), *target.shape
    )


def add_product(backend: Backend, target: Array, rows: Array, matrix: Array) -> None:
    def of_piece(part: slice) -> None:
        piece = target[part]
        piece += rows[part] @ matrix

    backend.over_pieces(of_piece, *rows.shape)


def combine(backend: Backend, scale: float, vector: Array, coefficients: np.ndarray, vectors: Array) -> Array:
    """`scale * vector + coefficients @ vectors`."""
    result, weights = np.empty_like(vector), backend.xp.asarray(coefficients.astype(vector.dtype))
    backend.over_pieces(
        lambda part: np.add(scale * vector[part], weights @ vectors[:, part], out=result[part]), len(vector), 1
    )
    return result


def _wide(array: Array) -> Array:
    return array.astype(float, copy=False)


def _total(parts: list[Array]) -> Array:
    return sum(parts[1:], parts[0])
