"""Constraints on whole rows or whole columns, whatever the order of the rows."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

from hpctensor.cp.constraints.base import UNBOUNDED, Constraint, Constraints, column_sums
from hpctensor.cp.constraints.entrywise import Nonnegative
from hpctensor.options import Strength, Word
from hpctensor.tensor import Array

# Between the longest step and the shortest. Beyond it, the SVD would lose the lightest columns to rounding.
_WIDEST_RATIO = 1e6


@dataclass(frozen=True)
class Simplex(Constraint):
    """Each column, or each row, is nonnegative and adds up to 1."""

    each_of: Annotated[Literal["columns", "rows"], Word] = "columns"
    name = "simplex"
    together = "row"
    bounds = 0.0, math.inf

    @property
    def is_joint(self) -> bool:
        return self.each_of == "rows"

    def in_a_fit(self) -> Constraint:
        """A component's weight takes up the sum of any nonnegative column, so the two fits are the same."""
        return self if self.each_of == "rows" else Nonnegative()

    def prox(self, rows: Array, step: Array) -> Array:
        """`max(rows - step * shift, 0)`. Each round finds the shift for the entries still above 0 (Michelot, 1986)."""
        step, ones = np.zeros_like(rows) + step, np.ones_like(rows, shape=(rows.shape[1], 1))
        is_above = np.ones_like(rows, bool)
        for _ in range(rows.shape[1]):
            shift = ((rows * is_above) @ ones - 1) / ((step * is_above) @ ones)
            moved = (rows - step * shift) * is_above
            if not (moved < 0).any():
                break
            is_above = moved > 0
        return abs(moved) / (moved @ ones)

    def prox_with(self, others: Constraints, rows: Array, step: Array) -> Array:
        """Any bound that does not conflict with it holds already."""
        return self.prox(rows, step)

    def steps(self, wanted: Array) -> Array:
        return np.minimum(wanted, wanted.min(axis=1, keepdims=True) * float(np.finfo(wanted.dtype).eps) ** -0.5)

    def conflict(self, other: Constraint) -> str | None:
        if other.bounds[0] > 0 or other.bounds[1] < 1 or (isinstance(other, Simplex) and other != self):
            return "each of them sets the factor's scale"
        return super().conflict(other)


@dataclass(frozen=True)
class GroupL1(Constraint):
    """The strength times the sum of the rows' norms, which makes whole rows zero."""

    strength: Strength
    name = "group_l1"
    together = "row"
    degree = 1
    mixes_columns = True
    fixes_sign = False

    def value(self, rows: Array) -> Array:
        return self.strength * column_sums(rows * rows / _norms(rows))

    def gradient(self, rows: Array) -> Array:
        return self.strength * rows / _norms(rows)

    def prox(self, rows: Array, step: Array) -> Array:
        norms = _norms(rows)
        return rows * (np.maximum(norms - self.strength * step, 0) / norms)

    def prox_with(self, others: Constraints, rows: Array, step: Array) -> Array:
        if any(other.fixes_scale for other in others):
            return super().prox_with(others, rows, step)
        return self.prox(others.prox(rows, step), step)

    def conflict(self, other: Constraint) -> str | None:
        return "no row could become zero" if other.bounds[0] > 0 or other.bounds[1] < 0 else super().conflict(other)


@dataclass(frozen=True)
class Orthogonal(Constraint):
    """The columns are orthonormal."""

    name = "orthogonal"
    fixes_sign = False

    def prox(self, rows: Array, step: Array) -> Array:
        """The polar factor. Since every column has unit norm, a column's step only weighs it against the others."""
        left, _, right = np.linalg.svd(np.nan_to_num(rows * (np.min(step) / step)), full_matrices=False)
        return left @ right

    def steps(self, wanted: Array) -> Array:
        return np.minimum(wanted.min(axis=0), _WIDEST_RATIO * wanted.min())

    def conflict(self, other: Constraint) -> str | None:
        if other.bounds != UNBOUNDED:
            return "orthogonal columns need entries of any sign and size"
        return "a column of unit norm cannot shrink" if other.has("piece") else super().conflict(other)

    def misfit(self, length: int, rank: int) -> str | None:
        return f"{length:,} rows allow at most {length:,} orthogonal columns. Lower the rank" if rank > length else None


def _norms(rows: Array) -> Array:
    return np.sqrt(np.einsum("ir,ir->i", rows, rows) + float(np.finfo(rows.dtype).tiny))[:, None]
