"""The Gauss-Newton matrix of coupled least squares, on coefficients of the size of the rank.

It maps `[A G] @ C`, a mix of a factor's columns and its gradient's, to another such mix. So a whole linear solve runs
on the coefficients `C`, and needs nothing of the rows but the Gram matrix of `[A G]`: it is vector-free.
"""

import math
from itertools import combinations

import numpy as np

from hpctensor.backends.dense import cross
from hpctensor.objective.coupled import Objective, Point
from hpctensor.objective.preconditioner import damped_inverse, row_hessian


class Curvature:
    """A vector is an array of segments x 2 rank x rank."""

    def __init__(self, objective: Objective, point: Point) -> None:
        """One collective call."""
        layout, self._rank = objective.layout, point.x.shape[1]
        segments, rank = layout.segments, self._rank
        own = [
            cross(objective.backend, side[segment.rows], point.gradient[segment.rows]).ravel()
            for side in (point.x, point.gradient)
            for segment in segments
        ]
        mixed, of_gradient = objective.add_up(own).reshape(2, len(segments), rank, rank)
        left = np.concatenate([point.moments.table[:, :-1], mixed.transpose(0, 2, 1)], axis=1)
        self._grams = np.concatenate([left, np.concatenate([mixed, of_gradient], axis=1)], axis=2)
        self._blocks = np.array([row_hessian(objective, point.moments, point.penalty, s) for s in segments])
        self._diagonals = self._blocks * np.eye(rank)
        self._couplings = []
        for t, (term, modes) in enumerate(zip(objective.terms, layout.modes, strict=True)):
            grams = np.array([point.moments.of(n, t)[:-1] for n in modes])
            between = np.zeros((len(modes), *grams.shape))
            for n, m in combinations(range(len(modes)), 2):
                between[n, m] = between[m, n] = math.prod(
                    (gram for k, gram in enumerate(grams) if k not in (n, m)), start=2 * term.weight
                )
            covers = np.array([[s.factor == n and t in s.tensors for s in segments] for n in modes], float)
            self._couplings.append((covers, between))
        self.gradient = np.zeros((len(segments), 2 * rank, rank))
        self.gradient[:, rank:] = np.eye(rank)

    def dot(self, left: np.ndarray, right: np.ndarray) -> float:
        return float(np.vdot(left, self._grams @ right))

    def times(self, vector: np.ndarray, damping: float = 0.0) -> np.ndarray:
        """The damping is a share of the diagonal."""
        rank = self._rank
        product = vector @ (self._blocks + damping * self._diagonals)
        overlaps = (vector.transpose(0, 2, 1) @ self._grams[:, :, :rank]).reshape(len(vector), -1)
        for covers, between in self._couplings:
            mixes = (between * (covers @ overlaps).reshape(-1, rank, rank)).sum(axis=1)
            product[:, :rank] += (covers.T @ mixes.reshape(len(covers), -1)).reshape(-1, rank, rank)
        return product

    def block_inverses(self, damping: float) -> np.ndarray:
        return damped_inverse(self._blocks, damping)
