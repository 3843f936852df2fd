"""The two-loop recursion on dot products alone: vector-free L-BFGS (Chen, Wang and Zhou, 2014)."""

import math
from collections.abc import Callable, Sequence
from operator import mul
from typing import Protocol

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.dense import dot, elementwise, sum_over_pieces
from hpctensor.parallel.communicator import Communicator
from hpctensor.solvers.base import Frozen
from hpctensor.tensor import Array

Apply = Callable[[Array, int, Array], None]
"""Takes a piece of a vector and its first row, and adds the product to a piece of another."""


class Precondition(Protocol):
    @property
    def apply(self) -> Apply:
        """Takes any piece, and leaves out the rows of the `blocks`."""

    @property
    def blocks(self) -> Sequence[tuple[slice, Apply]]:
        """Rows that have to be taken in one piece, and what takes them."""

    def apply_to_each(self, vectors: Array, results: Array) -> None:
        """Takes a stack of whole vectors."""


class CurvaturePairs:
    """The last few steps `s` and gradient changes `y`, in a ring of slots. Each process holds its own rows of them."""

    def __init__(self, size: int, length: int, backend: Backend, comm: Communicator, is_short: bool = False) -> None:
        """`is_short` says, alike on all processes, that a collective call costs more than a pass over the vectors."""
        self._backend, self._comm, self._is_short = backend, comm, is_short
        self._steps, self._changes = backend.empty((size, length)), backend.empty((size, length))
        self._cross = backend.xp.zeros((size, size))
        """`s[i] . y[j]`, which the recursion needs only where `i` is no newer than `j`."""
        self._upper = backend.xp.triu(backend.xp.ones((size, size)))
        self._ring = backend.xp.arange(2 * size) % size
        self._slots: list[int] = []
        """The oldest comes first."""

    def __len__(self) -> int:
        return len(self._slots)

    def clear(self) -> None:
        self._slots = []

    def freeze(self, shape: tuple[int, ...]) -> Frozen:
        arrays = {name: vector.reshape(shape) for name, vector in self._vectors().items()}
        return Frozen(arrays, {"slots": self._slots, "cross": self._backend.to_host(self._cross).tolist()})

    def thaw(self, frozen: Frozen) -> None:
        self._slots = list(frozen.facts["slots"])
        self._cross = self._backend.xp.asarray(frozen.facts["cross"])
        for name, vector in self._vectors().items():
            vector[:] = frozen.arrays[name].ravel()

    def _vectors(self) -> dict[str, Array]:
        kinds = {"step": self._steps, "change": self._changes}
        return {f"{kind}{slot}": vectors[slot] for kind, vectors in kinds.items() for slot in self._slots}

    def remember(self, x: Array, new_x: Array, gradient: Array, new_gradient: Array) -> None:
        """Takes a pair. Call `direction` before the next."""
        slot = len(self) if len(self) < len(self._steps) else self._slots.pop(0)
        elementwise(self._backend, np.subtract, new_x, x, self._steps[slot].reshape(x.shape))
        elementwise(self._backend, np.subtract, new_gradient, gradient, self._changes[slot].reshape(x.shape))
        self._slots.append(slot)

    def direction(
        self, gradient: Array, precondition: Precondition, first_step: float, free: Array = None, held: Array = None
    ) -> tuple[Array, float]:
        """Returns the quasi-Newton direction in the `free` variables, less the `held` distances; and its slope."""
        g_dot_held = [] if held is None else [dot(self._backend, gradient, held)]
        find = self._in_one_call if self._is_short else self._in_two_calls
        direction, slope = find(gradient, precondition, first_step, free, g_dot_held)
        if held is not None:
            direction -= held
        return direction, slope

    def _in_one_call(
        self, gradient: Array, precondition: Precondition, first_step: float, free: Array, g_dot_held: list[Array]
    ) -> tuple[Array, float]:
        """Preconditions every change, so that one table, `[H Y, H g, S]' [Y, g]`, has all that both loops need."""
        used, backend = len(self), self._backend
        vectors = np.concatenate([self._changes[:used], gradient.reshape(1, gradient.size)])
        basis = np.concatenate([np.zeros_like(vectors), self._steps[:used]])
        if free is not None:
            vectors *= free.ravel()
        stack = used + 1, *gradient.shape
        precondition.apply_to_each(vectors.reshape(stack), basis[: used + 1].reshape(stack))
        if free is not None:
            basis *= free.ravel()
        own = basis.astype(float, copy=False) @ vectors.astype(float, copy=False).T
        flat = self._comm.sum(backend.to_host(np.concatenate([own.ravel(), *g_dot_held])))
        table = flat[: own.size].reshape(own.shape)
        self._cross[:used, :used] = backend.xp.asarray(table[used + 1 :, :used])
        of_preconditioned, cross = table[: used + 1].T.tolist(), table[used + 1 :].tolist()
        s_dot_g = [row.pop() for row in cross]

        curved = [i for i in self._slots if cross[i][i] > 0]
        alpha = [0.0] * used
        for i in reversed(curved):
            alpha[i] = (s_dot_g[i] - _exact_dot(alpha, cross[i])) / cross[i][i]
        # r = H (g - alpha @ y)
        of_r = [*(-each for each in alpha), 1.0]
        *y_dot_r, g_dot_r = (_exact_dot(of_r, row) for row in of_preconditioned)
        newest_size = of_preconditioned[curved[-1]][curved[-1]] if curved else 0.0
        gamma, coefficients = _second_loop(curved, cross, alpha, y_dot_r, newest_size, first_step)
        [weights] = backend.to_device(-np.array([*(gamma * each for each in of_r), *coefficients]))
        slope = -float(flat[own.size :].sum()) - gamma * g_dot_r - _exact_dot(coefficients, s_dot_g)
        return (weights @ basis).reshape(gradient.shape), slope

    def _in_two_calls(
        self, gradient: Array, precondition: Precondition, first_step: float, free: Array, g_dot_held: list[Array]
    ) -> tuple[Array, float]:
        """Preconditions two vectors. The first loop runs on the device, so a lone process reads from there once."""
        used, backend = len(self), self._backend
        sweeps = _Sweeps(self._steps[:used], self._changes[:used], gradient, free, backend)
        known, alpha, newest = self._first_loop(sweeps, is_masked=free is not None) if used else ([], None, None)
        r, products = sweeps.precondition(alpha, precondition, newest)
        flat = backend.to_host(np.concatenate([*known, products, *g_dot_held]))
        # What is known already comes from the first process alone, so that all go on from the same bits.
        flat[: used * (used + 2) * (not self._comm.is_root)] = 0
        flat = self._comm.sum(flat)
        *cross, alpha, s_dot_g = flat[: used * (used + 2)].reshape(used + 2, used).tolist()
        g_dot_r, *others = flat[used * (used + 2) :].tolist()
        slope = -others.pop() if g_dot_held else 0.0

        curved = [i for i in self._slots if cross[i][i] > 0]
        gamma, coefficients = _second_loop(curved, cross, alpha, others, others[-1] if curved else 0.0, first_step)
        direction = sweeps.combine(-gamma, r, -np.array(coefficients))
        return direction, slope - gamma * g_dot_r - _exact_dot(coefficients, s_dot_g)

    def _first_loop(self, sweeps: "_Sweeps", is_masked: bool) -> tuple[list[Array], Array, Array]:
        """The cross products, `alpha` and `s . g`, flat; `alpha` again; and the slot of the newest curved pair."""
        used, xp = len(self), self._backend.xp
        cross = self._cross[:used, :used]
        # A new mask changes every product; without one, only the newest change is unknown.
        stale = slice(0, used) if is_masked else slice(self._slots[-1], self._slots[-1] + 1)
        products = sweeps.steps_times(stale).reshape(-1, used)
        if self._comm.size > 1:
            products = xp.asarray(self._comm.sum(self._backend.to_host(products)))
        cross[:, stale], s_dot_g = products[:-1].T, products[-1]

        # By age, the loop is back substitution in a triangle. A pair that is not curved gets 0.
        by_age = self._ring[self._slots[0] : self._slots[0] + used]
        triangle = cross.take(by_age, axis=0).take(by_age, axis=1) * self._upper[:used, :used]
        is_curved = triangle.diagonal() > 0
        triangle = xp.where(is_curved[:, None], triangle, xp.eye(used))
        alpha = xp.zeros(used)
        alpha[by_age] = xp.linalg.solve(triangle, s_dot_g.take(by_age) * is_curved)
        newest = by_age.take((is_curved * (1 + self._ring[:used])).argmax().reshape(1))
        return [cross.ravel(), alpha, s_dot_g], alpha, newest


def _second_loop(
    curved: list[int],
    cross: list[list[float]],
    alpha: list[float],
    y_dot_r: list[float],
    newest_size: float,
    first_step: float,
) -> tuple[float, list[float]]:
    """Returns `gamma` and `c`, where the direction is `-(gamma r + c @ s)`.

    `curved` are the slots with `s . y > 0`, the oldest first, and `newest_size` is the last one's `y . H y`.
    """
    gamma = cross[curved[-1]][curved[-1]] / newest_size if newest_size > 0 else first_step
    coefficients = [0.0] * len(alpha)
    for i in curved:
        overlap = _exact_dot(coefficients, [row[i] for row in cross])
        coefficients[i] = alpha[i] - (gamma * y_dot_r[i] + overlap) / cross[i][i]
    return gamma, coefficients


def _exact_dot(left: list[float], right: list[float]) -> float:
    """It rounds alike on every processor."""
    products = list(map(mul, left, right))
    return math.fsum(products) if math.isfinite(sum(products)) else math.nan


class _Sweeps:
    """The recursion's work on long vectors. Each sweep does all it can with a piece while that is in the cache."""

    def __init__(self, steps: Array, changes: Array, gradient: Array, free: Array | None, backend: Backend) -> None:
        self._steps, self._changes, self._gradient, self._free = steps, changes, gradient, free
        self._backend = backend
        self._products = backend.products(gradient.shape)

    def steps_times(self, changes: slice) -> Array:
        """The steps' dot products with each of these changes, and then with the gradient."""

        def of_piece(rows: slice) -> Array:
            steps = self._cut(self._steps, rows)
            vectors = [*self._cut(self._changes, rows)[changes], self._gradient[rows].ravel()]
            return np.concatenate([self._products.dots(steps, self._masked(vector, rows)) for vector in vectors])

        return sum_over_pieces(self._backend, of_piece, self._gradient.shape)

    def precondition(self, alpha: Array | None, precondition: Precondition, newest: Array) -> tuple[Array, Array]:
        """`r = H (g - alpha @ y)`; and `g . r`, then if there are pairs each `y . r`, and the newest's `y . H y`."""
        r = self._backend.empty(self._gradient.shape)
        coefficients = None if alpha is None else (-alpha).astype(r.dtype)
        dots, width = self._products.dots, r.shape[1]

        def of_piece(rows: slice, apply: Apply = precondition.apply) -> Array:
            g = self._masked(self._gradient[rows].ravel(), rows)
            changes = self._cut(self._changes, rows)
            q, r[rows] = g.copy(), 0
            if coefficients is not None:
                self._products.add_combination(q, coefficients, changes)
            apply(self._masked(q, rows).reshape(-1, width), rows.start, r[rows])
            if self._free is not None:
                r[rows] *= self._free[rows]
            if coefficients is None:
                return dots(g[None], r[rows].ravel())
            y = self._masked(changes[newest][0], rows)
            q[:] = 0
            apply(y.reshape(-1, width), rows.start, q.reshape(-1, width))
            return np.concatenate([dots(g[None], r[rows].ravel()), dots(changes, r[rows].ravel()), dots(y[None], q)])

        products = sum_over_pieces(self._backend, of_piece, r.shape)
        return r, sum((of_piece(*block) for block in precondition.blocks), products)

    def combine(self, scale: float, r: Array, coefficients: np.ndarray) -> Array:
        """`scale * r + coefficients @ s`, in place."""
        [on_device] = self._backend.to_device(coefficients)

        def of_piece(rows: slice) -> None:
            r[rows] *= scale
            if coefficients.any():
                self._products.add_combination(r[rows].ravel(), on_device, self._cut(self._steps, rows))
                if self._free is not None:
                    r[rows] *= self._free[rows]

        self._backend.over_pieces(of_piece, *r.shape)
        return r

    def _cut(self, vectors: Array, rows: slice) -> Array:
        width = self._gradient.shape[1]
        return vectors[:, rows.start * width : rows.stop * width]

    def _masked(self, vector: Array, rows: slice) -> Array:
        return vector if self._free is None else vector * self._free[rows].ravel()
