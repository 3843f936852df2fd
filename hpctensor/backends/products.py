"""Products of pieces of long, narrow arrays. Sums accumulate in float64, whatever the arrays' type."""

import numpy as np

from hpctensor.tensor import Array


class Products:
    """By BLAS, on the host or the device."""

    def cross(self, left: Array, right: Array) -> Array:
        """`left.T @ right`, above the column sums of `right`."""
        wide = _wide(right)
        # The sums are a product too: both NumPy and CuPy are slow to add along the long axis of a narrow array.
        # Unlike @, np.dot lets other threads run even when its result is small.
        products = np.dot((wide if left is right else _wide(left)).T, wide)
        return np.concatenate([products, np.dot(np.ones_like(wide, shape=(1, len(wide))), wide)])

    def add_product(self, target: Array, rows: Array, matrix: Array) -> None:
        target += rows @ matrix

    def dots(self, vectors: Array, vector: Array) -> Array:
        """Of each row of `vectors`."""
        return _wide(vectors) @ _wide(vector)

    def add_combination(self, target: Array, coefficients: Array, vectors: Array) -> None:
        target += coefficients @ vectors


def _wide(array: Array) -> Array:
    return array.astype(float, copy=False)
