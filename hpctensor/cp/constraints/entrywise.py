"""Constraints and penalties that take each entry alone."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from hpctensor.cp.constraints.base import Constraint, Piece, column_sums
from hpctensor.options import Number, Strength
from hpctensor.tensor import Array


@dataclass(frozen=True)
class Nonnegative(Constraint):
    name = "nonnegative"
    bounds = 0.0, math.inf


@dataclass(frozen=True)
class Between(Constraint):
    """Every entry lies between two limits. None is no limit."""

    limits: tuple[Annotated[float, Number] | None, Annotated[float, Number] | None]
    name = "between"

    def __post_init__(self) -> None:
        low, high = self.limits
        vars(self).update(bounds=(-math.inf if low is None else low, math.inf if high is None else high))
        if not self.bounds[0] < self.bounds[1]:
            raise ValueError("the first limit has to lie below the second")
        # JSON has no infinity.
        vars(self).update(limits=tuple(self._limits))


@dataclass(frozen=True)
class Ridge(Constraint):
    """The strength times the sum of squares."""

    strength: Strength
    name = "ridge"
    together = "entry"
    degree = 2

    @property
    def curvature(self) -> float:
        return 2 * self.strength

    def value(self, rows: Array) -> Array:
        return self.strength * column_sums(rows * rows)

    def gradient(self, rows: Array) -> Array:
        return 2 * self.strength * rows


@dataclass(frozen=True)
class L1(Constraint):
    """The strength times the sum of absolute values."""

    strength: Strength
    name = "l1"
    together = "entry"
    degree = 1
    fixes_sign = False

    def is_smooth(self, nonnegative: bool) -> bool:
        return nonnegative

    def value(self, rows: Array) -> Array:
        return self.strength * column_sums(abs(rows))

    def gradient(self, rows: Array) -> Array:
        return self.strength * (np.sign(rows) + (rows == 0))

    def prox(self, rows: Array, step: Array) -> Array:
        return np.sign(rows) * np.maximum(abs(rows) - self.strength * step, 0)

    def piece(self, rows: Array, gradient: Array) -> Piece:
        signs = np.sign(np.where(rows != 0, rows, -gradient))
        return Piece(self.strength * signs, np.where(signs < 0, -np.inf, 0), np.where(signs > 0, np.inf, 0))


@dataclass(frozen=True)
class Fixed(Constraint):
    """The factor keeps the values that `init` gives it."""

    name = "fixed"
    is_fixed = True


@dataclass(frozen=True)
class Absent(Constraint):
    """These columns are zero. On a tensor's weights, they are the components that it lacks."""

    columns: tuple[int, ...] = ()
    name = "private"
    together = "entry"
    fixes_scale = False
    fixes_sign = False

    def prox(self, rows: Array, step: Array) -> Array:
        return np.where(self._is_free(rows), rows, 0)

    def piece(self, rows: Array, gradient: Array) -> Piece:
        reach = np.where(self._is_free(rows), np.inf, 0)
        return Piece(0.0, -reach, reach)

    def _is_free(self, rows: Array) -> Array:
        is_free = np.ones_like(rows, bool)
        for r in self.columns:
            is_free[:, r] = False
        return is_free
