"""Constraints on the shape of each column, for rows that lie in order along time or some other scale."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np

from hpctensor.cp.constraints.base import UNBOUNDED, Constraint, Constraints
from hpctensor.options import Number, Strength, Word
from hpctensor.tensor import Array

# Between a column's longest step and its shortest. Running sums would lose lighter rows to rounding.
_WIDEST_RATIO = 1e8


@dataclass(frozen=True)
class Smooth(Constraint):
    """The strength times the sum of squared differences of some order, as in Whittaker's smoother."""

    strength: Strength | Annotated[Literal["auto"], Word] = "auto"
    cyclic: bool = False
    """Whether the last row is next to the first."""
    order: Annotated[Literal[1, 2], Number] = 2
    name = "smooth"
    degree = 2
    needs_order = True

    def value(self, rows: Array) -> Array:
        return self._strength * np.square(_differences(len(rows), self.order, self.cyclic) @ rows).sum(axis=0)

    def gradient(self, rows: Array) -> Array:
        differences = _differences(len(rows), self.order, self.cyclic)
        return 2 * self._strength * (differences.T @ (differences @ rows))

    def hessian(self, length: int) -> Any:
        differences = _differences(length, self.order, self.cyclic)
        return 2 * self._strength * (differences.T @ differences)

    @property
    def is_open(self) -> bool:
        """Whether its strength is left to held-out data."""
        return self.strength == "auto"

    @property
    def _strength(self) -> float:
        return 0.0 if self.strength == "auto" else self.strength


class _AlongColumns(Constraint):
    """Its prox takes each column alone, with a step for each entry."""

    needs_order = True

    def steps(self, wanted: Array) -> Array:
        return np.minimum(wanted, _WIDEST_RATIO * wanted.min(axis=0))


@dataclass(frozen=True)
class TotalVariation(_AlongColumns):
    """The strength times the sizes of the jumps between neighbours, which makes columns flat in stretches."""

    strength: Strength
    name = "total_variation"
    degree = 1
    fixes_sign = False

    def value(self, rows: Array) -> Array:
        return self.strength * abs(np.diff(rows, axis=0)).sum(axis=0, dtype=float)

    def prox(self, rows: Array, step: Array) -> Array:
        from hpctensor.backends.cpu.chains import fused

        # A component that has vanished has no penalty, and so no step.
        reach = np.maximum(np.broadcast_to(self.strength * step, rows.shape), 1e-150, dtype=float)
        return np.column_stack([fused(column, 1 / own) for column, own in zip(rows.T, reach.T, strict=True)])

    def prox_with(self, others: Constraints, rows: Array, step: Array) -> Array:
        if any(other.is_penalty for other in others):
            return super().prox_with(others, rows, step)
        return others.prox(self.prox(rows, step), step)


@dataclass(frozen=True)
class Unimodal(_AlongColumns):
    """Each column rises to one peak, and then falls."""

    name = "unimodal"
    fixes_scale = False

    def prox(self, rows: Array, step: Array) -> Array:
        return self._within(UNBOUNDED, rows, step)

    def prox_with(self, others: Constraints, rows: Array, step: Array) -> Array:
        """An entrywise penalty is met first, which is exact for entries of one sign."""
        return self._within(others.bounds, others.where(lambda other: other.is_penalty).prox(rows, step), step)

    def _within(self, bounds: tuple[float, float], rows: Array, step: Array) -> Array:
        """The best split into a rising part and a falling one (Stout, 2008)."""
        from scipy.optimize import isotonic_regression

        from hpctensor.backends.cpu.chains import isotonic_gains

        result = np.empty_like(rows)
        for column, weights, out in zip(
            rows.T, np.broadcast_to(np.min(step) / step, rows.shape).T, result.T, strict=True
        ):
            falling = isotonic_gains(column[::-1], weights[::-1], *bounds)[::-1]
            split = int(np.argmax(isotonic_gains(column, weights, *bounds) + falling))
            for part, rises in ((slice(split), True), (slice(split, None), False)):
                if len(column[part]):
                    out[part] = isotonic_regression(column[part], weights=weights[part], increasing=rises).x
        return np.clip(result, *bounds)


@lru_cache(maxsize=16)
def _differences(length: int, order: int, cyclic: bool) -> Any:
    """The sparse matrix that takes a column to its differences."""
    from scipy.sparse import eye_array

    matrix = eye_array(length, format="csr")
    for _ in range(order):
        matrix = matrix[np.roll(np.arange(length), -1)] - matrix if cyclic else matrix[1:] - matrix[:-1]
    return matrix
