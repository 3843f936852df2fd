"""The two-loop recursion on dot products alone: vector-free L-BFGS (Chen, Wang and Zhou, 2014)."""

from collections.abc import Callable, Sequence

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.dense import combine, dot, dots
from hpctensor.solvers.base import Frozen
from hpctensor.tensor import Array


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
        np.subtract(new_x.ravel(), x.ravel(), out=self._steps[slot])
        np.subtract(new_gradient.ravel(), gradient.ravel(), out=self._changes[slot])
        self._slots.append(slot)

    def direction(
        self,
        gradient: Array,
        precondition: Callable[[Array], Array],
        first_step: float,
        free: Array | None = None,
    ) -> tuple[Array, float]:
        """The quasi-Newton direction in the `free` variables, and the slope along it. Two collective calls."""
        backend, used, cross = self._backend, len(self), self._cross
        steps, changes = self._steps[:used], self._changes[:used]

        def masked(vector: Array) -> Array:
            return vector.ravel() if free is None else vector.ravel() * free.ravel()

        def initial_inverse(vector: Array) -> Array:
            return masked(precondition(vector.reshape(gradient.shape)))

        g = masked(gradient)
        alpha, s_dot_g = np.zeros(used), np.zeros(used)
        if used:
            # A new mask changes every product; without one, only the newest change is unknown.
            stale = self._slots[-1:] if free is None else self._slots
            products = self._add_up(
                [*(dots(backend, steps, masked(changes[j])) for j in stale), dots(backend, steps, g)]
            )
            cross[:used, stale] = products[:-used].reshape(-1, used).T
            s_dot_g = products[-used:]
        curved = [i for i in self._slots if cross[i, i] > 0]
        for i in reversed(curved):
            alpha[i] = (s_dot_g[i] - cross[i, :used] @ alpha) / cross[i, i]

        if not curved:
            r = initial_inverse(g)
            return (-first_step * r).reshape(gradient.shape), -first_step * self._add_up([dot(backend, g, r)])[0]
        r = initial_inverse(masked(combine(backend, 1.0, g, -alpha, changes)))
        y = masked(changes[curved[-1]])
        *y_dot_r, g_dot_r, y_dot_y = self._add_up(
            [dots(backend, changes, r), dot(backend, g, r), dot(backend, y, initial_inverse(y))]
        )
        gamma = float(cross[curved[-1], curved[-1]] / y_dot_y) if y_dot_y > 0 else first_step

        coefficients = np.zeros(used)
        for i in curved:
            coefficients[i] = alpha[i] - (gamma * y_dot_r[i] + coefficients @ cross[:used, i]) / cross[i, i]
        direction = masked(combine(backend, -gamma, r, -coefficients, steps))
        return direction.reshape(gradient.shape), -float(gamma * g_dot_r + coefficients @ s_dot_g)
