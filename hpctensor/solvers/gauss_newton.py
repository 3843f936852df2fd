"""Damped Gauss-Newton (Levenberg-Marquardt), for least squares with few missing cells, and no bounds or corners.

The Gauss-Newton matrix maps `[A G] @ C`, a mix of a factor's columns and its gradient's, to another such mix. So a
whole linear solve runs on the coefficients `C`, and needs nothing of the rows but the Gram matrix of `[A G]`.

The damping follows Nielsen's rule. It needs about half the passes of L-BFGS, but its inner steps cost the rank cubed.
"""

import math
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from hpctensor.backends.dense import add_products, cross
from hpctensor.objective.objective import Objective, Point
from hpctensor.solvers.als import has_separate_entries
from hpctensor.solvers.base import Frozen, Solver, State
from hpctensor.solvers.preconditioner import damped_inverse, row_hessian
from hpctensor.tensor import Array

_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 0.1, 1e-9, 1e12
_INNER_TOLERANCE = 1e-2
# A rough step will do while there is damping. Without, it is a swamp or a close fit, and accuracy pays.
_INNER_STEPS, _INNER_STEPS_UNDAMPED, _NEXT_TO_NO_DAMPING = 10, 30, 1e-4
# It takes half the passes of L-BFGS, but its inner steps cost the rank cubed for each factor.
_RANK_OF_NO_ACCOUNT, _NONZEROS_PER_RANK_SQUARED = 16, 50


class GaussNewton(Solver):
    """Its memory is the damping, as a share of the Hessian's diagonal."""

    name = "gauss_newton"
    scope = (
        "the gaussian loss with few missing cells, no cell_weights or offsets, no `of` or factor used twice, "
        "and no constraint but ridge"
    )

    @classmethod
    def supports(cls, objective: Objective) -> bool:
        is_smooth = has_separate_entries(objective) and not any(factor.nonsmooth for factor in objective.layout.factors)
        return is_smooth and all(term.is_nearly_plain_least_squares for term in objective.terms)

    @classmethod
    def is_preferred(cls, objective: Objective, rank: int) -> bool:
        listed = sum(term.data.stats.listed for term in objective.terms)
        enough = _NONZEROS_PER_RANK_SQUARED * len(objective.layout.factors) * rank**2
        return rank <= _RANK_OF_NO_ACCOUNT or listed >= enough

    def start(self, x: Array, memory: Frozen | None = None) -> State:
        return State(self.objective.evaluate(x), (memory.facts if memory else {}).get("damping", _FIRST_DAMPING))

    def freeze(self, state: State) -> Frozen:
        return Frozen({}, {"damping": state.memory})

    def step(self, state: State) -> State:
        point, damping, comm = state.point, state.memory, self.objective.comm
        curvature = Curvature(self.objective, point)
        growth = 4.0
        while damping < _MOST_DAMPING:
            step, promised = comm.agreed(partial(curvature.solve, damping))
            if not promised > self.objective.noise(point):
                return replace(state, status="converged")
            with np.errstate(all="ignore"):
                trial = self.objective.evaluate(self._moved(point, step))
            if (kept := (point.value - trial.value) / promised) > 0:
                # Nielsen's rule: the better the promise is kept, the less damping.
                return State(trial, max(damping * max(1 / 3, 1 - (2 * kept - 1) ** 3), _LEAST_DAMPING))
            damping *= growth
            growth *= 2
        return replace(state, status="stalled")

    def _moved(self, point: Point, step: np.ndarray) -> Array:
        backend, rank = self.objective.backend, point.x.shape[1]
        x = backend.empty(point.x.shape)
        [mixes] = backend.to_device(step.reshape(-1, 2, rank, rank))
        for segment in self.objective.layout.segments:
            rows, (of_x, of_gradient) = segment.rows, mixes[segment.number]
            add_products(backend, x[rows], (point.x[rows], of_x), (point.gradient[rows], of_gradient), to=point.x[rows])
        return x


class Curvature:
    """The Gauss-Newton matrix at a point. A vector is an array of segments x 2 rank x rank."""

    def __init__(self, objective: Objective, point: Point) -> None:
        """Makes one collective call."""
        layout, segments = objective.layout, objective.layout.segments
        self._rank = rank = point.x.shape[1]
        own = [
            cross(objective.backend, side[segment.rows], point.gradient[segment.rows]).ravel()
            for side in (point.x, point.gradient)
            for segment in segments
        ]
        mixed, of_gradient = layout.add_up(own).reshape(2, len(segments), rank, rank)
        left = np.concatenate([point.moments.table[:, :-1], mixed.transpose(0, 2, 1)], axis=1)
        self._grams = np.concatenate([left, np.concatenate([mixed, of_gradient], axis=1)], axis=2)
        self._blocks = np.array([row_hessian(objective, point, segment) for segment in segments])
        self._diagonals = self._blocks * np.eye(rank)
        self._couplings = []
        for t, (term, modes) in enumerate(zip(objective.terms, layout.modes, strict=True)):
            grams = np.array([point.moments.of(n, t)[:-1] for n in modes])
            observed = term.data.stats.observed / term.data.stats.cells
            between = np.zeros((len(modes), *grams.shape))
            for n, m in combinations(range(len(modes)), 2):
                between[n, m] = between[m, n] = math.prod(
                    (gram for k, gram in enumerate(grams) if k not in (n, m)), start=2 * term.weight * observed
                )
            covers = np.array([[s.factor == n and t in s.tensors for s in segments] for n in modes], float)
            self._couplings.append((covers, between.reshape(len(modes), len(modes), -1)))
        self.gradient = np.zeros((len(segments), 2 * rank, rank))
        self.gradient[:, rank:] = np.eye(rank)

    def dot(self, left: np.ndarray, right: np.ndarray) -> float:
        return float(np.vdot(left, self._grams @ right))

    def times(self, vector: np.ndarray, damping: float = 0.0) -> np.ndarray:
        """The product with a vector. The damping is a share of the diagonal."""
        return self._times(vector, self._grams @ vector, self._blocks + damping * self._diagonals)

    def solve(self, damping: float) -> tuple[np.ndarray, float]:
        """A step by conjugate gradients, preconditioned by each factor's own block; and the gain that it promises.

        The direction's `image`, its product with the Gram matrices, follows the same recurrence as it does.
        """
        inverses = damped_inverse(self._blocks, damping)
        blocks = self._blocks + damping * self._diagonals
        residual = -self.gradient
        step = np.zeros_like(residual)
        direction = residual @ inverses
        image = self._grams @ direction
        first = size = float(np.vdot(residual, image))
        for _ in range(_INNER_STEPS if damping > _NEXT_TO_NO_DAMPING else _INNER_STEPS_UNDAMPED):
            if not size > _INNER_TOLERANCE**2 * first:
                break
            product = self._times(direction, image, blocks)
            if not (bend := float(np.vdot(image, product))) > 0:
                break
            step += size / bend * direction
            residual -= size / bend * product
            preconditioned = residual @ inverses
            own_image = self._grams @ preconditioned
            earlier, size = size, float(np.vdot(residual, own_image))
            direction = preconditioned + size / earlier * direction
            image = own_image + size / earlier * image
        return step, -self.dot(step, self.gradient + self.times(step) / 2)

    def _times(self, vector: np.ndarray, image: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        rank = self._rank
        product = vector @ blocks
        overlaps = image[:, :rank].transpose(0, 2, 1).reshape(len(vector), -1)
        for covers, between in self._couplings:
            mixes = np.einsum("nmk,mk->nk", between, covers @ overlaps)
            product[:, :rank] += (covers.T @ mixes).reshape(-1, rank, rank)
        return product
