"""Operations on whole factors, a piece at a time. Sums accumulate in float64, whatever the arrays' type."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from hpctensor.tensor import Array

if TYPE_CHECKING:
    from hpctensor.backends.base import Backend


class Products:
    """Products of pieces of long, narrow arrays, by BLAS on the host or the device."""

    def cross(self, left: Array, right: Array) -> Array:
        """`left.T @ right`, above the column sums of `right`."""
        wide = _wide(right)
        # The sums are a product too: both NumPy and CuPy are slow to add along the long axis of a narrow array.
        # Unlike @, np.dot lets other threads run even when its result is small.
        products = np.dot((wide if left is right else _wide(left)).T, wide)
        return np.concatenate([products, np.dot(np.ones_like(wide, shape=(1, len(wide))), wide)])

    def inner(self, left: Array, right: Array) -> Array:
        """`left.T @ right` alone."""
        return np.dot(_wide(left).T, _wide(right))

    def add_product(self, target: Array, rows: Array, matrix: Array) -> None:
        target += rows @ matrix

    def dots(self, vectors: Array, vector: Array) -> Array:
        """Of each row of `vectors`."""
        return _wide(vectors) @ _wide(vector)

    def add_combination(self, target: Array, coefficients: Array, vectors: Array) -> None:
        target += coefficients @ vectors


def _wide(array: Array) -> Array:
    return array.astype(float, copy=False)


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
    return sum_over_pieces(backend, lambda part: products.inner(left[part], right[part]), left.shape)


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


def add_products(backend: Backend, target: Array, *pairs: tuple[Array, Array], to: Array = None) -> None:
    """Adds `rows @ matrix`, for each pair of those: to what the target holds, or else `to` other rows in its place."""
    products = backend.products(target.shape)

    def of_piece(part: slice) -> None:
        if to is not None:
            target[part] = to[part]
        for rows, matrix in pairs:
            products.add_product(target[part], rows[part], matrix)

    backend.over_pieces(of_piece, *target.shape)


def elementwise(backend: Backend, function: Callable[..., object], left: Array, right: Array, out: Array) -> Array:
    backend.over_pieces(lambda part: function(left[part], right[part], out=out[part]), *out.shape)
    return out
