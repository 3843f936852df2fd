"""A model's values at given cells."""

from collections.abc import Sequence

import numpy as np

from hpctensor.backends.base import slices
from hpctensor.backends.reference import NUMBERS_IN_CACHE


def values_at(factors: Sequence[np.ndarray], weights: np.ndarray, coords: Sequence[np.ndarray]) -> np.ndarray:
    values = np.empty(len(coords[0]))
    for cells in slices(len(values), len(weights), NUMBERS_IN_CACHE):
        product = factors[0][coords[0][cells]].astype(float, copy=False)
        for factor, index in zip(factors[1:], coords[1:], strict=True):
            product *= factor[index[cells]]
        values[cells] = product @ weights
    return values
