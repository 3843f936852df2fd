"""The penalties that a fit adds where the data say little of the unknowns: `shrink`, and the two parts of `prior`.

One that draws rows towards their mean is the least, over a row `m`, of a sum over rows. So with `m` at the mean, that
sum has its value and its gradient.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hpctensor.cp.constraints import Constraint, column_sums
from hpctensor.tensor import Array

_ROOT_OF_TINY = {code: float(np.finfo(code).tiny) ** 0.5 for code in "fd"}


@dataclass(frozen=True)
class _AboutMean(Constraint):
    strength: float
    mean: Any = None
    """The row to draw towards. Until `about` has set it, `value` gives only the sums that `pooled` takes."""
    together = "entry"
    is_about_mean = True

    def about(self, mean: Array) -> Self:
        return replace(self, mean=mean)


class Shrinkage(_AboutMean):
    """The strength times the sum of squares about each column's mean: a Gaussian prior whose centre is free.

    A component can then be an offset, or one row's bias, at next to no cost in the modes where it is constant.
    """

    name = "shrink"
    degree = 2

    @property
    def curvature(self) -> float:
        return 2 * self.strength

    def value(self, rows: Array) -> Array:
        deviations = rows.astype(float, copy=False) if self.mean is None else rows - self.mean
        return self.strength * column_sums(deviations * deviations)

    def pooled(self, value: np.ndarray, sums: np.ndarray, rows: int) -> np.ndarray:
        return value if self.mean is not None else np.maximum(value - self.strength * sums * sums / rows, 0)

    def gradient(self, rows: Array) -> Array:
        return 2 * self.strength * (rows - self.mean)


class PseudoEvents(_AboutMean):
    """A Dirichlet prior on each column of a positive factor: each row gets `strength` more events in all.

    With `k` of them for each entry, it is `k * sum(a / mean - log(a / mean) - 1)`, whatever the column's scale.
    That is for equal components. `penalties.weigh` gives each a part of the events in proportion to its size.
    """

    name = "prior"

    def value(self, rows: Array) -> Array:
        share = self.strength / rows.shape[1]
        if self.mean is None:
            return -share * column_sums(np.log(abs(rows.astype(float, copy=False)) + 1e-300))
        ratios = _above_zero(rows) / _above_zero(self.mean)
        return share * column_sums(ratios - np.log(ratios) - 1)

    def pooled(self, value: np.ndarray, sums: np.ndarray, rows: int) -> np.ndarray:
        if self.mean is not None:
            return value
        return value + self.strength / len(sums) * rows * np.log(sums / rows + 1e-300)

    def gradient(self, rows: Array) -> Array:
        share = self.strength / rows.shape[1]
        return share / _above_zero(self.mean) - share / _above_zero(rows)


@dataclass(frozen=True)
class Perplexity(Constraint):
    """The strength times the effective number of rows in each positive column: sum(sqrt(a))^2 / sum(a).

    A free parameter gains half a unit of log-likelihood from noise alone. Unless it pays that, a small component takes
    in stray events from many rows, until its own pattern is lost. The methods give only sum(sqrt(a)), from which
    `penalties.weigh` makes the rest.
    """

    strength: float
    name = "prior"
    together = "entry"

    def value(self, rows: Array) -> Array:
        return column_sums(np.sqrt(abs(rows.astype(float, copy=False))))

    def gradient(self, rows: Array) -> Array:
        return 0.5 / np.sqrt(_above_zero(rows))


def _above_zero(rows: Array) -> Array:
    return rows + _ROOT_OF_TINY[rows.dtype.char]
