"""The preconditioner of a factor whose penalty links each row to its neighbours. It runs on the owner's host."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from hpctensor.cp.constraints import Constraint

_DAMPING = 1e-12


@dataclass(frozen=True)
class Band:
    """A penalty's Hessian in one column, with the rows in an order in which it is banded."""

    order: np.ndarray
    diagonals: np.ndarray
    """The main diagonal and those below it, as LAPACK stores them."""

    @property
    def diagonal(self) -> np.ndarray:
        return self.diagonals[0, np.argsort(self.order)]


@lru_cache(maxsize=16)
def band_of(penalty: Constraint, length: int) -> Band:
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    hessian = penalty.hessian(length).tocsr()
    # A cycle's corners would otherwise make the band as wide as the matrix.
    order = reverse_cuthill_mckee(hessian, symmetric_mode=True)
    entries = hessian[order][:, order].tocoo()
    below = entries.row >= entries.col
    depths = (entries.row - entries.col)[below]
    diagonals = np.zeros((depths.max(initial=0) + 1, length))
    diagonals[depths, entries.col[below]] = entries.data[below]
    return Band(order, diagonals)


class BandedInverse:
    """Solves `(diag(own) + S P S) u = g` for each column, where `P` is the band and `S = diag(scales)`."""

    def __init__(self, band: Band, own: np.ndarray, scales: np.ndarray, turn: np.ndarray | None = None) -> None:
        """Both are rows x rank. The columns are those of `g @ turn`, if there is a turn."""
        from scipy.linalg import cholesky_banded

        self._order, self._turn = band.order, turn
        own, scales = own[band.order].T, scales[band.order].T
        # The columns are stacked into one system, and the zeros that end each diagonal keep them apart.
        stacked = [entries * scales * np.roll(scales, -depth, axis=1) for depth, entries in enumerate(band.diagonals)]
        stacked[0] = (1 + _DAMPING) * stacked[0] + np.maximum(own, 1e-300)
        self._factor = cholesky_banded(np.reshape(stacked, (len(stacked), -1)), lower=True, check_finite=False)

    def times(self, rows: np.ndarray) -> np.ndarray:
        from scipy.linalg import cho_solve_banded

        turned = rows if self._turn is None else rows @ self._turn
        solved = cho_solve_banded((self._factor, True), turned[self._order].T.ravel(), check_finite=False)
        result = np.empty(rows.shape)
        result[self._order] = solved.reshape(rows.shape[::-1]).T
        return result if self._turn is None else result @ self._turn.T


@dataclass(frozen=True)
class Link:
    """A factor's Hessian at one point: a diagonal, and a band for each column. The arrays are rows x rank."""

    band: Band
    strengths: np.ndarray
    """What each column's band is multiplied by."""
    own: np.ndarray
    """The diagonal without the band."""
    slopes: np.ndarray
    """Each entry's derivative in its unknown."""

    @cached_property
    def diagonal(self) -> np.ndarray:
        return self.band.diagonal[:, None] * self.strengths * self.slopes**2

    @cached_property
    def inverse(self) -> BandedInverse:
        return BandedInverse(self.band, self.own, np.sqrt(self.strengths) * self.slopes)

    def inverse_across_columns(self, hessian: np.ndarray) -> BandedInverse:
        """Where each row's own Hessian is a multiple of this one, of which `own` has the diagonal.

        The generalised eigenvectors of that matrix and the strengths make the columns independent.
        """
        from scipy.linalg import eigh

        is_alive = hessian.diagonal() > 0
        values, turn = eigh(np.diag(self.strengths * is_alive), hessian + np.diag(~is_alive))
        multiples = (self.own / np.maximum(hessian.diagonal(), 1e-300) * is_alive).mean(axis=1, keepdims=True)
        own, scales = np.broadcast_arrays(multiples, np.sqrt(np.maximum(values, 0)))
        return BandedInverse(self.band, own, scales, turn * is_alive[:, None])

    def smoothed(self, move: np.ndarray) -> np.ndarray:
        """What is left of a move once the penalty has had its say. It keeps noisy steps from roughening a column."""
        return self.inverse.times(self.own * move)
