"""What a constraint is, and how those on one factor act together."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from hpctensor.tensor import Array

Together: TypeAlias = Literal["entry", "row", "factor"]

UNBOUNDED = -math.inf, math.inf
_DYKSTRA_ROUNDS = 100


class Piece(NamedTuple):
    """For each entry, an interval in which a constraint is smooth, and its slope there. None is no limit."""

    slope: Array
    low: Array | None
    high: Array | None


class Constraint:
    """A restriction of one factor, or a penalty on it.

    A restriction has `prox`, which projects onto what it allows, or only sets `bounds`. A smooth penalty has `value`
    and `gradient`, and one with a corner has `value` and `prox`. The methods take the whole factor as a NumPy array
    of rows x rank, unless `together` says that less will do.

    With `together` set to "row" or "entry", the factor stays divided among the processes, and on the GPU. A model
    records only the class's name, so pass the constraint again to `project`.

    Examples:
        >>> import numpy as np
        >>> import hpctensor as ht
        >>> from scipy.optimize import isotonic_regression
        >>> class Rising(ht.Constraint):
        ...     def prox(self, rows, step):
        ...         return np.column_stack([isotonic_regression(column).x for column in rows.T])
        >>> x = np.outer([1.0, 3.0, 1.0, 4.0], [1.0, 2.0])
        >>> model = ht.fit(x, 1, constraints={"mode0": Rising()})
        >>> (5 * model.factors["mode0"]).round(2).ravel().tolist()
        [1.0, 2.0, 2.0, 4.0]
    """

    bounds: tuple[float, float] = UNBOUNDED
    degree: float = 0
    """The power of a column's scale with which the penalty grows, or 0 if none. A fit finds it for a user's own."""
    curvature: Any = 0.0
    """The penalty's second derivative in one entry, or a bound on it."""
    is_fixed = False
    """Whether the factor stays at its start."""
    is_about_mean = False
    """Whether it draws rows towards their mean, through `pooled` and `about`. Rows with no data then get a value."""
    needs_order = False
    """Whether it takes a row's neighbours to be its neighbours in time, or along some other scale."""
    mixes_columns = False
    """Whether the penalty is no sum over columns, so that one strength has to hold for them all."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("hpctensor.")

    @property
    def together(self) -> Together:
        """What the methods have to see at once. Under "entry" or "row" they get any rows, on the host or on a GPU."""
        return "factor" if self.is_penalty or self.has("prox") else "entry"

    @property
    def is_penalty(self) -> bool:
        return self.has("value")

    @property
    def is_joint(self) -> bool:
        """Whether solvers know it by its prox alone, and cannot meet it entry by entry in a `piece`."""
        return self.has("prox") and not self.has("piece")

    @property
    def fixes_scale(self) -> bool:
        """Whether a column that is allowed may cease to be so when it is multiplied by a number above 0."""
        return (self.has("prox") and not self.is_penalty) or any(0 < abs(bound) < math.inf for bound in self.bounds)

    @property
    def fixes_sign(self) -> bool:
        """Whether a column and its negative may fare differently."""
        return self.bounds[0] != -self.bounds[1] or self.has("prox") or (self.is_penalty and not self.is_built_in)

    def has(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Constraint, method)

    def is_smooth(self, nonnegative: bool) -> bool:
        """Whether `gradient` holds for all rows, or for all that are `nonnegative`."""
        return self.is_penalty and not self.has("prox")

    def value(self, rows: Array) -> Array:
        """The penalty on each column, as a sum over these rows. One number is shared equally among the columns."""
        return np.zeros_like(rows, shape=rows.shape[1])

    def gradient(self, rows: Array) -> Array:
        """The derivative of `value` in each entry. At a corner, it is any slope between those on its sides."""
        return np.zeros_like(rows)

    def pooled(self, value: np.ndarray, sums: np.ndarray, rows: int) -> np.ndarray:
        """The penalty on each column, from `value` and the column sums, each added over all of so many rows."""
        return value

    def about(self, mean: Array) -> "Constraint":
        """The constraint with the factor's mean row held at this one."""
        return self

    def hessian(self, length: int) -> Any:
        """The second derivative in one column, as a sparse matrix with a narrow band, if it links rows so."""
        return None

    def prox(self, rows: Array, step: Array) -> Array:
        """The allowed `a` that minimises `value(a) + (a - rows)^2 / (2 step)`. The step broadcasts against the rows."""
        return np.clip(rows, *self._limits)

    def prox_with(self, others: "Constraints", rows: Array, step: Array) -> Array:
        """The prox of this and of some entrywise constraints at once, by Dykstra's algorithm."""
        own = theirs = 0.0
        rounding = 100 * np.finfo(rows.dtype).eps * abs(rows).max()
        for _ in range(_DYKSTRA_ROUNDS):
            halfway = self.prox(rows + own, step)
            own = own + rows - halfway
            rows = others.prox(halfway + theirs, step)
            theirs = theirs + halfway - rows
            if abs(rows - halfway).max() <= rounding:
                break
        return rows

    def steps(self, wanted: Array) -> Array:
        """From a step for each entry, steps no longer than those for which `prox` is right."""
        if self.together == "entry":
            return wanted
        return wanted.min(axis=1, keepdims=True) if self.together == "row" else wanted.min()

    def piece(self, rows: Array, gradient: Array) -> Piece:
        """The smooth piece that each entry lies in, or that it enters from a corner against the `gradient`."""
        return Piece(0.0, *self._limits)

    def in_a_fit(self) -> "Constraint":
        """What a solver has to heed, if that is simpler."""
        return self

    def conflict(self, other: "Constraint") -> str | None:
        """Why it cannot hold together with another, if that is so."""
        if max(self.bounds[0], other.bounds[0]) >= min(self.bounds[1], other.bounds[1]):
            return "their ranges do not overlap"
        if self.is_joint and other.is_joint:
            return "a mode takes only one constraint that moves several entries at once"
        return None

    def misfit(self, length: int, rank: int) -> str | None:
        """Why it cannot hold for a factor of this shape, if that is so."""
        return None

    @property
    def _limits(self) -> list[Any]:
        return [bound if math.isfinite(bound) else None for bound in self.bounds]


@dataclass(frozen=True)
class Scaled(Constraint):
    """A constraint whose penalty is multiplied by a number for each component."""

    constraint: Constraint
    multipliers: np.ndarray
    on_device: Array
    """The same numbers, where the rows are."""

    def __post_init__(self) -> None:
        vars(self).update(
            {key: getattr(self.constraint, key) for key in ("bounds", "needs_order", "mixes_columns", "is_about_mean")}
        )
        vars(self).update(curvature=self.multipliers * self.constraint.curvature)

    @property
    def together(self) -> Together:
        return self.constraint.together

    def has(self, method: str) -> bool:
        return self.constraint.has(method)

    def is_smooth(self, nonnegative: bool) -> bool:
        return self.constraint.is_smooth(nonnegative)

    def value(self, rows: Array) -> Array:
        return self._beside(rows) * value_of(self.constraint, rows)

    def gradient(self, rows: Array) -> Array:
        return self._beside(rows) * self.constraint.gradient(rows)

    def prox(self, rows: Array, step: Array) -> Array:
        return self.constraint.prox(rows, step * self._beside(rows) if self.constraint.degree else step)

    def prox_with(self, others: "Constraints", rows: Array, step: Array) -> Array:
        if any(other.is_penalty for other in others):
            return super().prox_with(others, rows, step)
        return self.constraint.prox_with(others, rows, step * self._beside(rows) if self.constraint.degree else step)

    def steps(self, wanted: Array) -> Array:
        return self.constraint.steps(wanted)

    def piece(self, rows: Array, gradient: Array) -> Piece:
        piece = self.constraint.piece(rows, gradient)
        return piece._replace(slope=self.on_device * piece.slope)

    def of_column(self, r: int) -> "Scaled":
        inner = self.constraint.of_column(r) if isinstance(self.constraint, Scaled) else self.constraint
        return Scaled(inner, self.multipliers[r : r + 1], self.on_device[r : r + 1])

    def unscaled(self) -> tuple[Constraint, np.ndarray]:
        """The plain constraint, and all that it is multiplied by."""
        plain, inner = self.constraint.unscaled() if isinstance(self.constraint, Scaled) else (self.constraint, 1.0)
        return plain, inner * self.multipliers

    def _beside(self, rows: Array) -> Array:
        return self.on_device if type(rows) is type(self.on_device) else self.multipliers


@dataclass(frozen=True)
class Constraints:
    """All that holds for one factor, in the two parts that solvers treat apart."""

    smooth: tuple[Constraint, ...] = ()
    nonsmooth: tuple[Constraint, ...] = ()
    """Penalties come before restrictions, which is the order in which entrywise proxes compose."""

    def __iter__(self) -> Iterator[Constraint]:
        return iter(self.smooth + self.nonsmooth)

    def where(self, is_kept: Callable[[Constraint], bool]) -> "Constraints":
        return Constraints(tuple(filter(is_kept, self.smooth)), tuple(filter(is_kept, self.nonsmooth)))

    @property
    def joint(self) -> Constraint | None:
        return next((constraint for constraint in self.nonsmooth if constraint.is_joint), None)

    @property
    def bounds(self) -> tuple[float, float]:
        lows, highs = zip(UNBOUNDED, *(constraint.bounds for constraint in self), strict=True)
        return max(lows), min(highs)

    def curvature(self, rank: int) -> np.ndarray:
        return sum((constraint.curvature for constraint in self.smooth), np.zeros(rank))

    def gradient(self, rows: Array) -> Array:
        """The gradient of the smooth part, or 0 if there is none."""
        first, *others = [_applied(each, each.gradient, rows) for each in self.smooth] or [0.0]
        return sum(others, first)

    def steps(self, wanted: Array) -> Array:
        return self.joint.steps(wanted) if self.joint and len(wanted) else wanted

    def prox(self, rows: Array, step: Array) -> Array:
        """The prox of the nonsmooth part, for a step that `steps` has given."""
        if joint := self.joint:
            others = Constraints((), tuple(each for each in self.nonsmooth if each is not joint))
            return _applied(joint, partial(joint.prox_with, others) if others.nonsmooth else joint.prox, rows, step)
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


def value_of(penalty: Constraint, rows: Array) -> Array:
    """The penalty's value on each column, wherever the rows lie."""
    if penalty.together == "factor" and not isinstance(rows, np.ndarray):
        return _uploaded(value_of(penalty, rows.get()), rows, float)
    rank = rows.shape[1]
    value = penalty.value(rows) if len(rows) else 0.0
    return value if np.ndim(value) else np.zeros_like(rows, float, shape=rank) + value / rank


def column_sums(rows: Array) -> Array:
    # A product, since both NumPy and CuPy are slow to add along the long axis of a narrow array.
    return np.dot(np.ones_like(rows, float, shape=(len(rows),)), rows.astype(float, copy=False))


def _applied(constraint: Constraint, method: Callable[..., Array], rows: Array, *more: Array) -> Array:
    """One that takes the whole factor runs on the host of the process that owns it, on a copy that it may change."""
    if not len(rows):
        return rows
    if constraint.together != "factor":
        return method(rows, *more)
    on_host = [each.get()[()] if hasattr(each, "get") else each for each in (rows, *more)]
    result = np.asarray(method(on_host[0].astype(float), *on_host[1:]), rows.dtype)
    return result if isinstance(rows, np.ndarray) else _uploaded(result, rows, rows.dtype)


def _uploaded(array: np.ndarray, beside: Array, dtype: Any) -> Array:
    copy = np.empty_like(beside, dtype, shape=array.shape)
    copy.set(np.ascontiguousarray(array, dtype))
    return copy


def _tighter(choose: np.ufunc, one: Array | None, other: Array | None) -> Array | None:
    return other if one is None else one if other is None else choose(one, other)
