"""Constraints and penalties on a factor. A new one is a class here, and its name in `CONSTRAINTS`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hpctensor.options import Strength
from hpctensor.tensor import Array


class Piece(NamedTuple):
    """For each entry, an interval in which a constraint is smooth, and its slope there. None is no limit."""

    slope: Array
    low: Array | None
    high: Array | None


class Constraint:
    """A restriction of one factor, or a penalty on it.

    A restriction to an interval sets `bounds`. A smooth penalty sets `degree` and `curvature`, and has `value` and
    `gradient`. A penalty with a corner has `prox` and `piece` too. The methods take some rows x rank, on the host or
    on a GPU, so write them with NumPy's functions.

    Examples:
        >>> import numpy as np
        >>> import hpctensor as ht
        >>> class RarelyNegative(ht.Constraint):
        ...     degree, curvature = 2, 200.0
        ...     def value(self, rows):
        ...         return 100 * np.square(np.minimum(rows, 0)).sum(axis=0)
        ...     def gradient(self, rows):
        ...         return 200 * np.minimum(rows, 0)
        >>> x = np.outer([4.0, 3.0, -1.0], [1.0, 2.0])
        >>> model = ht.fit(x, 1, constraints={"mode0": RarelyNegative()})
        >>> model.factors["mode0"].round(2).ravel().tolist()
        [0.8, 0.6, -0.0]
    """

    bounds: tuple[float, float] = -math.inf, math.inf
    degree: int = 0
    """The power of a column's scale with which the penalty grows. With 0, a column is measured as it stands."""
    curvature: Any = 0.0
    """The penalty's second derivative in one entry, or a bound on it."""
    is_fixed = False
    """Whether the factor stays at its start."""
    is_about_mean = False
    """Whether it draws rows towards their mean, through `pooled` and `about`. Rows with no data then get a value."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def is_penalty(self) -> bool:
        return type(self).value is not Constraint.value

    def is_smooth(self, nonnegative: bool) -> bool:
        """Whether `gradient` holds for all rows, or for all that are `nonnegative`."""
        return self.bounds == Constraint.bounds and type(self).prox is Constraint.prox

    def value(self, rows: Array) -> Array:
        """The penalty on each column, as a sum over these rows."""
        return np.zeros_like(rows, shape=rows.shape[1])

    def gradient(self, rows: Array) -> Array:
        """The derivative of `value` in each entry. At a corner, it is the one from above."""
        return np.zeros_like(rows)

    def pooled(self, value: np.ndarray, sums: np.ndarray, rows: int) -> np.ndarray:
        """The penalty on each column, from `value` and the column sums, each added over all of so many rows."""
        return value

    def about(self, mean: Array) -> "Constraint":
        """The constraint with the factor's mean row held at this one."""
        return self

    def prox(self, rows: Array, step: Array) -> Array:
        """The allowed `a` that minimises `step * value(a) + (a - rows)^2 / 2`. The step broadcasts against the rows."""
        return np.clip(rows, *self._limits)

    def piece(self, rows: Array, gradient: Array) -> Piece:
        """The smooth piece that each entry lies in, or that it enters from a corner against the `gradient`."""
        return Piece(0.0, *self._limits)

    @property
    def _limits(self) -> list[Any]:
        return [bound if math.isfinite(bound) else None for bound in self.bounds]


@dataclass(frozen=True)
class Nonnegative(Constraint):
    name = "nonnegative"
    bounds = 0.0, math.inf


@dataclass(frozen=True)
class Ridge(Constraint):
    """The strength times the sum of squares."""

    strength: Strength
    name = "ridge"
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
    degree = 1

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


CONSTRAINTS: dict[str, Any] = {constraint.name: constraint for constraint in (Nonnegative, Ridge, L1, Fixed)}


@dataclass(frozen=True)
class Scaled(Constraint):
    """A constraint whose penalty is multiplied by a number for each component."""

    constraint: Constraint
    multipliers: np.ndarray
    on_device: Array
    """The same numbers, where the rows are."""

    def __post_init__(self) -> None:
        vars(self).update(bounds=self.constraint.bounds, curvature=self.multipliers * self.constraint.curvature)

    @property
    def is_penalty(self) -> bool:
        return self.constraint.is_penalty

    def is_smooth(self, nonnegative: bool) -> bool:
        return self.constraint.is_smooth(nonnegative)

    def value(self, rows: Array) -> Array:
        return self.on_device * self.constraint.value(rows)

    def gradient(self, rows: Array) -> Array:
        return self.on_device * self.constraint.gradient(rows)

    def prox(self, rows: Array, step: Array) -> Array:
        return self.constraint.prox(rows, step * self.on_device)

    def piece(self, rows: Array, gradient: Array) -> Piece:
        piece = self.constraint.piece(rows, gradient)
        return piece._replace(slope=self.on_device * piece.slope)

    def of_column(self, r: int) -> "Scaled":
        inner = self.constraint.of_column(r) if isinstance(self.constraint, Scaled) else self.constraint
        return Scaled(inner, self.multipliers[r : r + 1], self.on_device[r : r + 1])


@dataclass(frozen=True)
class Constraints:
    """All that holds for one factor, in the two parts that solvers treat apart."""

    smooth: tuple[Constraint, ...] = ()
    nonsmooth: tuple[Constraint, ...] = ()
    """Penalties come before restrictions, which is the order in which their proxes compose."""

    def __iter__(self) -> Iterator[Constraint]:
        return iter(self.smooth + self.nonsmooth)

    def curvature(self, rank: int) -> np.ndarray:
        return sum((constraint.curvature for constraint in self.smooth), np.zeros(rank))

    def gradient(self, rows: Array) -> Array:
        """The gradient of the smooth part, or 0 if there is none."""
        first, *others = [constraint.gradient(rows) for constraint in self.smooth] or [0.0]
        return sum(others, first)

    def prox(self, rows: Array, step: Array) -> Array:
        for constraint in self.nonsmooth:
            rows = constraint.prox(rows, step)
        return rows

    def piece(self, rows: Array, gradient: Array) -> Piece:
        """The piece in which all of the nonsmooth part is smooth."""
        whole = Piece(0.0, None, None)
        for constraint in self.nonsmooth:
            slope, low, high = constraint.piece(rows, gradient)
            whole = Piece(
                whole.slope + slope, _tighter(np.maximum, whole.low, low), _tighter(np.minimum, whole.high, high)
            )
        return whole

    def of_column(self, r: int) -> "Constraints":
        """For the prox of one column alone."""
        return replace(self, nonsmooth=tuple(c.of_column(r) if isinstance(c, Scaled) else c for c in self.nonsmooth))


def column_sums(rows: Array) -> Array:
    # A product, since both NumPy and CuPy are slow to add along the long axis of a narrow array.
    return np.dot(np.ones_like(rows, float, shape=len(rows)), rows.astype(float, copy=False))


def _tighter(choose: np.ufunc, one: Array | None, other: Array | None) -> Array | None:
    return other if one is None else one if other is None else choose(one, other)
