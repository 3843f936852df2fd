"""Minimises a quadratic in each row of a factor, where all the rows share one Hessian."""

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.objective.preconditioner import damped_inverse
from hpctensor.tensor import Array

_COORDINATE_SWEEPS = 3


def minimise_rows(
    rows: Array, hessian: np.ndarray, linear: Array, l1: np.ndarray, nonnegative: bool, backend: Backend
) -> None:
    """Lowers `a @ hessian @ a / 2 + linear @ a + l1 @ abs(a)` in place: exactly, or with a bound or L1, by HALS."""

    def on_device(matrix: np.ndarray) -> Array:
        return backend.xp.asarray(matrix.astype(backend.dtype))

    if nonnegative or l1.any():
        _descend_by_columns(rows, linear, on_device(hessian), hessian.diagonal(), l1, nonnegative)
    else:
        # Enough to keep a rank that is too high from blowing up, and too little to move a solution.
        damping = float(np.finfo(backend.dtype).eps) ** 0.6
        rows -= (rows @ on_device(hessian) + linear) @ on_device(damped_inverse(hessian, damping))


def _descend_by_columns(
    rows: Array, linear: Array, hessian: Array, diagonal: np.ndarray, l1: np.ndarray, nonnegative: bool
) -> None:
    for _ in range(_COORDINATE_SWEEPS):
        for r in np.flatnonzero(diagonal > 0).tolist():
            target = rows[:, r] - (rows @ hessian[r] + linear[:, r]) / float(diagonal[r])
            threshold = float(l1[r] / diagonal[r])
            rows[:, r] = np.maximum(target - threshold, 0)
            if not nonnegative:
                rows[:, r] += np.minimum(target + threshold, 0)
