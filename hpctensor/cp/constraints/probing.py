"""Finds out what a user's penalty has not said of itself."""

import copy
import math

import numpy as np

from hpctensor.cp.constraints.base import Constraint, value_of

_TOLERANCE = 1e-9


def with_degree(penalty: Constraint, length: int, rank: int) -> Constraint:
    """A copy that knows the power of the scale with which it grows, if there is one.

    Measured as it stands, such a penalty would do nothing: its columns would shrink, and the other modes' would grow.
    """
    rows = np.random.default_rng(0).uniform(0.1, 1, (length, rank)) * np.resize([1, 1, -1], length)[:, None]
    rows = abs(rows) if penalty.bounds[0] >= 0 else rows
    with np.errstate(all="ignore"):
        small, plain, large = (value_of(penalty, scale * rows).sum() for scale in (1 / 16, 1, 16))
        degree = round(float(np.log2(large / plain)) / 4, 6)
        if not (degree > 0 and math.isclose(small * large, plain * plain, rel_tol=_TOLERANCE)):
            return penalty

    def by_column(rows: np.ndarray) -> np.ndarray:
        columns = np.ones_like(rows, shape=rows.shape[1]).cumsum()
        return np.stack([value_of(penalty, rows * (columns == r + 1)).sum() for r in range(rows.shape[1])])

    known = copy.copy(penalty)
    is_separable = math.isclose(by_column(rows).sum(), plain, rel_tol=_TOLERANCE)
    vars(known).update(degree=penalty.degree or degree, mixes_columns=not is_separable)
    if is_separable and not np.ndim(penalty.value(rows)):
        vars(known).update(value=by_column)
    return known
