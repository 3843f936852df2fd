"""Operations on whole factors, a piece at a time."""

from collections.abc import Callable

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.tensor import Array


def sum_over_pieces(backend: Backend, of_piece: Callable[[slice], Array], shape: tuple[int, ...]) -> Array:
    first, *others = backend.over_pieces(of_piece, *shape)
    return sum(others, first)


def dot(backend: Backend, left: Array, right: Array) -> Array:
    """The sum of the elementwise product, as an array of one number."""
    products = backend.products(left.shape)
    return sum_over_pieces(backend, lambda p: products.dots(left[p].reshape(1, -1), right[p].ravel()), left.shape)


def cross(backend: Backend, left: Array, right: Array) -> Array:
    """`left.T @ right`."""
    products = backend.products(left.shape)
    return sum_over_pieces(backend, lambda part: products.cross(left[part], right[part]), left.shape)[:-1]


def moments(backend: Backend, rows: Array, absolute_sums: bool = False) -> Array:
    """The Gram matrix, above a row of column sums."""
    products = backend.products(rows.shape)

    def of_piece(part: slice) -> Array:
        piece = rows[part]
        table = products.cross(piece, piece)
        if absolute_sums:
            table[-1] = products.cross(piece[:, :0], abs(piece))[-1]
        return table

    return sum_over_pieces(backend, of_piece, rows.shape)


def add_products(backend: Backend, target: Array, *pairs: tuple[Array, Array]) -> None:
    """Adds `rows @ matrix`, for each pair of those."""
    products = backend.products(target.shape)

    def of_piece(part: slice) -> None:
        for rows, matrix in pairs:
            products.add_product(target[part], rows[part], matrix)

    backend.over_pieces(of_piece, *target.shape)


def elementwise(backend: Backend, function: np.ufunc, left: Array, right: Array, out: Array) -> Array:
    backend.over_pieces(lambda part: function(left[part], right[part], out=out[part]), *out.shape)
    return out
