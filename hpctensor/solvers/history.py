"""The two-loop recursion on dot products alone: vector-free L-BFGS (Chen, Wang and Zhou, 2014)."""

from collections.abc import Callable, Sequence

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.dense import elementwise, sum_over_pieces
from hpctensor.solvers.base import Frozen
from hpctensor.tensor import Array

Precondition = Callable[[Array, int, Array], None]
"""Takes a piece of a vector and its first row, and adds the product to a piece of another."""


class History:
    """The last few steps `s` and gradient changes `y`. Each process holds its own rows of them."""

    def __init__(
        self, size: int, length: int, backend: Backend, add_up: Callable[[Sequence[Array]], np.ndarray]
    ) -> None:
        self._backend, self._add_up = backend, add_up
        self._steps, self._changes = backend.zeros((size, length)), backend.zeros((size, length))
        self._cross = np.zeros((size, size))
        """`s[i] . y[j]`, which the recursion needs only where `i` is no newer than `j`."""
        self._slots: list[int] = []

    def __len__(self) -> int:
        return len(self._slots)

    def clear(self) -> None:
        self._slots = []

    def freeze(self, shape: tuple[int, ...]) -> Frozen:
        arrays = {name: vector.reshape(shape) for name, vector in self._vectors().items()}
        return Frozen(arrays, {"slots": self._slots, "cross": self._cross.tolist()})

    def thaw(self, frozen: Frozen) -> None:
        self._slots, self._cross = list(frozen.facts["slots"]), np.array(frozen.facts["cross"])
        for name, vector in self._vectors().items():
            vector[:] = frozen.arrays[name].ravel()

    def _vectors(self) -> dict[str, Array]:
        kinds = {"step": self._steps, "change": self._changes}
        return {f"{kind}{slot}": vectors[slot] for kind, vectors in kinds.items() for slot in self._slots}

    def remember(self, x: Array, new_x: Array, gradient: Array, new_gradient: Array) -> None:
        """Call `direction` before the next call of this."""
        slot = len(self) if len(self) < len(self._steps) else self._slots.pop(0)
        elementwise(self._backend, np.subtract, new_x, x, self._steps[slot].reshape(x.shape))
        elementwise(self._backend, np.subtract, new_gradient, gradient, self._changes[slot].reshape(x.shape))
        self._slots.append(slot)

    def direction(
        self, gradient: Array, precondition: Precondition, first_step: float, free: Array | None = None
    ) -> tuple[Array, float]:
        """The quasi-Newton direction in the `free` variables, and the slope along it. Two collective calls."""
        used, cross = len(self), self._cross
        sweeps = _Sweeps(self._steps[:used], self._changes[:used], gradient, free, self._backend)
        alpha, s_dot_g = np.zeros(used), np.zeros(used)
        if used:
            # A new mask changes every product; without one, only the newest change is unknown.
            stale = self._slots[-1:] if free is None else self._slots
            *s_dot_y, s_dot_g = self._add_up([sweeps.steps_times(stale)]).reshape(-1, used)
            cross[:used, stale] = np.transpose(s_dot_y)
        curved = [i for i in self._slots if cross[i, i] > 0]
        for i in reversed(curved):
            alpha[i] = (s_dot_g[i] - cross[i, :used] @ alpha) / cross[i, i]

        r, products = sweeps.precondition(alpha, precondition, curved[-1] if curved else None)
        g_dot_r, *others = self._add_up([products])
        gamma = float(cross[curved[-1], curved[-1]] / others[-1]) if curved and others[-1] > 0 else first_step

        coefficients = np.zeros(used)
        for i in curved:
            coefficients[i] = alpha[i] - (gamma * others[i] + coefficients @ cross[:used, i]) / cross[i, i]
        return sweeps.combine(-gamma, r, -coefficients), -float(gamma * g_dot_r + coefficients @ s_dot_g)


class _Sweeps:
    """The recursion's work on long vectors. Each sweep does all it can with a piece while that is in the cache."""

    def __init__(self, steps: Array, changes: Array, gradient: Array, free: Array | None, backend: Backend) -> None:
        self._steps, self._changes, self._gradient, self._free = steps, changes, gradient, free
        self._backend, self._products = backend, backend.products(gradient.shape)

    def steps_times(self, changes: Sequence[int]) -> Array:
        """The steps' dot products with each of these changes, and then with the gradient."""

        def of_piece(rows: slice) -> Array:
            steps, vectors = self._cut(self._steps, rows), [self._cut(self._changes, rows)[j] for j in changes]
            vectors.append(self._gradient[rows].ravel())
            return np.concatenate([self._products.dots(steps, self._masked(vector, rows)) for vector in vectors])

        return sum_over_pieces(self._backend, of_piece, self._gradient.shape)

    def precondition(self, alpha: np.ndarray, apply: Precondition, newest: int | None) -> tuple[Array, Array]:
        """`r = H (g - alpha @ y)`; and `g . r`, then if there is a newest change each `y . r`, and its `y . H y`."""
        r, coefficients = self._backend.zeros(self._gradient.shape), self._on_device(-alpha)
        dots, width = self._products.dots, r.shape[1]

        def of_piece(rows: slice) -> Array:
            g, changes = self._masked(self._gradient[rows].ravel(), rows), self._cut(self._changes, rows)
            q = g.copy()
            if newest is not None:
                self._products.add_combination(q, coefficients, changes)
            apply(self._masked(q, rows).reshape(-1, width), rows.start, r[rows])
            if self._free is not None:
                r[rows] *= self._free[rows]
            if newest is None:
                return dots(g[None], r[rows].ravel())
            y, q[:] = self._masked(changes[newest], rows), 0
            apply(y.reshape(-1, width), rows.start, q.reshape(-1, width))
            return np.concatenate([dots(g[None], r[rows].ravel()), dots(changes, r[rows].ravel()), dots(y[None], q)])

        return r, sum_over_pieces(self._backend, of_piece, r.shape)

    def combine(self, scale: float, r: Array, coefficients: np.ndarray) -> Array:
        """`scale * r + coefficients @ s`, in place."""
        on_device = self._on_device(coefficients)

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

    def _on_device(self, numbers: np.ndarray) -> Array:
        return self._backend.xp.asarray(numbers.astype(self._backend.dtype))
