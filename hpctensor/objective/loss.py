"""What a loss is."""

import copy
import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Literal, Self, TypeAlias

import numpy as np

from hpctensor.backends.base import Integrand
from hpctensor.tensor import Array

ZeroSum: TypeAlias = Literal["squares", "total"] | None


class Loss(ABC):
    """The cost `f(x, m)` of a model value `m` for a datum `x`.

    Write `value` and `slope` with arithmetic and NumPy's elementwise functions. They are called on arrays,
    and are also traced once, to be compiled into the CPU and GPU kernels.
    """

    nonnegative: bool = False
    """Whether the model must not be negative."""
    domain: str = "any number"
    epsilon: float = 1e-10
    """To add to the model under a logarithm or a power. It is lowered where the model is that small itself."""
    zero_sum: ZeroSum = None
    """Set where `f(0, m)` is `m * m` or `m`, whose sums over all cells have a closed form."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def value(self, x: Array, m: Array) -> Array: ...

    @abstractmethod
    def slope(self, x: Array, m: Array) -> Array:
        """The derivative of `value` in `m`."""

    def admits(self, x: Array) -> Array:
        """Which of the data lie in the loss's domain."""
        return np.isfinite(x)

    def best_fit(self, x: Array) -> Array:
        """The model value with the least loss for each datum. By default it is found by bisection."""
        data, position = np.unique(x, return_inverse=True)
        # On this scale, a few dozen steps cover both signs and thirty orders of magnitude.
        low, high = np.full_like(data, 0.0 if self.nonnegative else -70.0), np.full_like(data, 70.0)
        with np.errstate(all="ignore"):
            for _ in range(48):
                middle = (low + high) / 2
                rising = self.slope(data, 1e-12 * np.sinh(middle)) >= 0
                low, high = np.where(rising, low, middle), np.where(rising, middle, high)
        return 1e-12 * np.sinh(low)[position]

    def baseline(self, mean: float) -> float:
        """The constant model that a fit is measured against."""
        return float(self.best_fit(np.array([mean]))[0])

    def for_models_of_size(self, size: float) -> Self:
        epsilon = 10.0 ** math.floor(math.log10(size) - 3)
        if not self.nonnegative or epsilon >= self.epsilon:
            return self
        loss = copy.copy(self)
        vars(loss)["epsilon"] = epsilon
        for formulas in ("whole", "excess", "weighted_zero"):
            vars(loss).pop(formulas, None)
        return loss

    @cached_property
    def favours_zero(self) -> bool:
        """Whether a zero model is the best for a zero datum, and costs nothing."""
        zero = np.zeros(1)
        with np.errstate(all="ignore"):
            slope, value = self.slope(zero, zero), self.value(zero, zero)
        return bool(np.all((value == 0) & (slope >= 0 if self.nonnegative else slope == 0)))

    @cached_property
    def whole(self) -> Integrand:
        return Integrand(self.value, self.slope)

    @cached_property
    def excess(self) -> Integrand:
        """What a listed cell adds to a sum that has counted it as a zero."""
        return Integrand(
            lambda x, m: self.value(x, m) - self.value(0.0, m),
            lambda x, m: self.slope(x, m) - self.slope(0.0, m),
        )

    @cached_property
    def weighted_zero(self) -> Integrand:
        """The loss at zeros, for entries whose stored value says how many cells each stands for."""
        return Integrand(lambda cells, m: cells * self.value(0.0, m), lambda cells, m: cells * self.slope(0.0, m))
