"""A dense array as tiles, and the MTTKRP over them by matrix products.

The array is seen as a matrix, whose rows run over its first modes and whose columns run over the others. The model is
then `left @ right.T`, for the Khatri-Rao products of the two groups of factors (Phan, Tichavsky and Cichocki, 2013).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np

from hpctensor.backends.base import Arrangement, slices

Counted: TypeAlias = Literal["all", "known", "nonzero", "unknown"]
"""The cells of an array that are entries. An unknown one is NaN, and has the value 1 as an entry."""

_WIDEST, _CELLS = 384, 2**15


@dataclass(frozen=True)
class Box:
    """A view of some rows and columns of the matrix. Its rows run over the outer modes."""

    arrangement: Arrangement
    rows: slice
    columns: slice
    cells: np.ndarray
    counted: Counted
    weights: None = None

    @property
    def values(self) -> np.ndarray:
        if self.counted == "all":
            return self.cells.ravel()
        is_unknown = np.isnan(self.cells)
        if self.counted == "unknown":
            return np.ones(np.count_nonzero(is_unknown))
        return self.cells[~is_unknown & (self.cells != 0) if self.counted == "nonzero" else ~is_unknown]


def boxes_of(array: np.ndarray, counted: Counted) -> list[Box]:
    """Row by row. The array is contiguous in some order of its modes, and is not copied."""
    modes = tuple(sorted(range(array.ndim), key=lambda mode: -array.strides[mode]))
    stored = array.transpose(modes)
    split = min(range(1, array.ndim), key=lambda n: math.prod(stored.shape[:n]) + math.prod(stored.shape[n:]))
    matrix = stored.reshape(math.prod(stored.shape[:split]), -1)
    width = math.ceil(matrix.shape[1] / math.ceil(matrix.shape[1] / _WIDEST))
    rows, columns = slices(len(matrix), width, _CELLS), slices(matrix.shape[1], 1, width)
    arrangement = Arrangement(modes[:split], modes[split:])
    return [Box(arrangement, down, across, matrix[down, across], counted) for down in rows for across in columns]


def khatri_rao(factors: Sequence[np.ndarray]) -> np.ndarray:
    """The last factor's rows change fastest."""
    return reduce(lambda slow, fast: (slow[:, None] * fast).reshape(-1, fast.shape[1]), factors)


def add_through_khatri_rao(
    scale: float, of_product: np.ndarray, factors: Sequence[np.ndarray], gradients: Sequence[np.ndarray | None]
) -> None:
    """From a gradient in the factors' Khatri-Rao product, adds `scale` times those in the factors."""
    by_last = of_product.reshape(-1, *factors[-1].shape)
    if (last := gradients[-1]) is not None:
        last += scale * (np.einsum("ijr,ir->jr", by_last, khatri_rao(factors[:-1])) if factors[:-1] else of_product)
    if any(gradient is not None for gradient in gradients[:-1]):
        add_through_khatri_rao(scale, np.einsum("ijr,jr->ir", by_last, factors[-1]), factors[:-1], gradients[:-1])
