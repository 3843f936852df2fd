"""The losses of Hong, Kolda and Duersch (SIAM Review, 2020)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpctensor.objective.loss import Loss, ZeroSum
from hpctensor.tensor import Array


class Gaussian(Loss):
    name = "gaussian"
    zero_sum: ZeroSum = "squares"

    def value(self, x: Array, m: Array) -> Array:
        return (x - m) * (x - m)

    def slope(self, x: Array, m: Array) -> Array:
        return 2 * (m - x)

    def best_fit(self, x: Array) -> Array:
        return x

    def baseline(self, mean: float) -> float:
        return 0.0


@dataclass(frozen=True)
class Huber(Gaussian):
    d: float = 1.0
    name = "huber"
    zero_sum = None

    def __post_init__(self) -> None:
        _require(self.d > 0, "d must be above 0")

    def value(self, x: Array, m: Array) -> Array:
        within = np.minimum(abs(x - m), self.d)
        return within * (2 * abs(x - m) - within)

    def slope(self, x: Array, m: Array) -> Array:
        return 2 * np.minimum(np.maximum(m - x, -self.d), self.d)


class _OfAmounts(Loss):
    domain = "0 or more"

    def admits(self, x: Array) -> Array:
        return x >= 0


class Poisson(_OfAmounts):
    name = "poisson"
    nonnegative = True
    zero_sum = "total"

    def value(self, x: Array, m: Array) -> Array:
        return m - x * np.log(m + self.epsilon)

    def slope(self, x: Array, m: Array) -> Array:
        return 1 - x / (m + self.epsilon)

    def best_fit(self, x: Array) -> Array:
        return x


class PoissonLog(_OfAmounts):
    name = "poisson_log"

    def value(self, x: Array, m: Array) -> Array:
        return np.exp(m) - x * m

    def slope(self, x: Array, m: Array) -> Array:
        return np.exp(m) - x

    def best_fit(self, x: Array) -> Array:
        return np.log(x + 1e-300)


class _OfYesOrNo(Loss):
    domain = "0 or 1"

    def admits(self, x: Array) -> Array:
        return (x == 0) | (x == 1)


class Bernoulli(_OfYesOrNo):
    name = "bernoulli"
    nonnegative = True

    def value(self, x: Array, m: Array) -> Array:
        return np.log1p(m) - x * np.log(m + self.epsilon)

    def slope(self, x: Array, m: Array) -> Array:
        return 1 / (1 + m) - x / (m + self.epsilon)


class BernoulliLogit(_OfYesOrNo):
    name = "bernoulli_logit"

    def value(self, x: Array, m: Array) -> Array:
        return np.maximum(m, 0) + np.log1p(np.exp(-abs(m))) - x * m

    def slope(self, x: Array, m: Array) -> Array:
        return 1 / (1 + np.exp(np.minimum(-m, 700))) - x


@dataclass(frozen=True)
class NegativeBinomial(Loss):
    r: float = 1.0
    name = "negative_binomial"
    nonnegative = True
    domain = "a whole number, 0 or more"

    def __post_init__(self) -> None:
        _require(self.r > 0, "r must be above 0")

    def value(self, x: Array, m: Array) -> Array:
        return (self.r + x) * np.log1p(m) - x * np.log(m + self.epsilon)

    def slope(self, x: Array, m: Array) -> Array:
        return (self.r + x) / (1 + m) - x / (m + self.epsilon)

    def admits(self, x: Array) -> Array:
        return (x >= 0) & (x == np.floor(x))

    def best_fit(self, x: Array) -> Array:
        return x / self.r


class Gamma(Loss):
    name = "gamma"
    nonnegative = True
    domain = "above 0"

    def value(self, x: Array, m: Array) -> Array:
        return x / (m + self.epsilon) + np.log(m + self.epsilon)

    def slope(self, x: Array, m: Array) -> Array:
        return (1 - x / (m + self.epsilon)) / (m + self.epsilon)

    def admits(self, x: Array) -> Array:
        return x > 0

    def best_fit(self, x: Array) -> Array:
        return x


class Rayleigh(Gamma):
    name = "rayleigh"

    def value(self, x: Array, m: Array) -> Array:
        return 2 * np.log(m + self.epsilon) + math.pi / 4 * np.square(x / (m + self.epsilon))

    def slope(self, x: Array, m: Array) -> Array:
        return (2 - math.pi / 2 * np.square(x / (m + self.epsilon))) / (m + self.epsilon)

    def best_fit(self, x: Array) -> Array:
        return x * math.sqrt(math.pi / 4)


@dataclass(frozen=True)
class Beta(Loss):
    b: float = 0.5
    name = "beta"
    nonnegative = True

    def __post_init__(self) -> None:
        _require(abs(self.b) <= 4, "b must lie between -4 and 4")
        object.__setattr__(self, "domain", "0 or more" if self.b > 0 else "above 0")

    def value(self, x: Array, m: Array) -> Array:
        safe = m + self.epsilon
        if self.b in (0, 1):
            return m - x * np.log(safe) if self.b else x / safe + np.log(safe)
        return safe ** (self.b - 1) * (safe / self.b - x / (self.b - 1))

    def slope(self, x: Array, m: Array) -> Array:
        return (m + self.epsilon) ** (self.b - 1) * (1 - x / (m + self.epsilon))

    def admits(self, x: Array) -> Array:
        return x >= 0 if self.b > 0 else x > 0

    def best_fit(self, x: Array) -> Array:
        return x


LOSSES: dict[str, Any] = {
    loss.name: loss
    for loss in (
        Gaussian,
        Poisson,
        PoissonLog,
        Bernoulli,
        BernoulliLogit,
        Beta,
        Gamma,
        Rayleigh,
        NegativeBinomial,
        Huber,
    )
}


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
