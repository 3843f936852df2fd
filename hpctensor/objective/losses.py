"""What a loss is, and those of Hong, Kolda and Duersch (SIAM Review, 2020). A new one is a class and its name."""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, is_dataclass
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from hpctensor.backends.base import Integrand
from hpctensor.tensor import Array

ZeroSum: TypeAlias = Literal["squares", "total"] | None


class Loss(ABC):
    """The cost `f(x, m)` of a model value `m` for a datum `x`.

    Write `value` and `slope` with arithmetic and NumPy's elementwise functions. They are called on arrays,
    and are also traced once, to be compiled into the CPU and GPU kernels.

    They may use comparisons, `abs`, and NumPy's `where`, `minimum`, `maximum`, `sign`, `square`, `sqrt`, `exp`,
    `expm1`, `log`, `log1p` and `tanh`, but no `if` on `x` or `m`. Set `nonnegative = True` if the model must be.
    Override `admits(x)` and `domain` to have other data refused, and `mean` if the expected datum is not `m`.

    Examples:
        >>> class Cauchy(ht.Loss):
        ...     def value(self, x, m):
        ...         return np.log1p((m - x) ** 2)
        ...     def slope(self, x, m):
        ...         return 2 * (m - x) / (1 + (m - x) ** 2)
        >>> ht.fit(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]), 1, loss=Cauchy()).weights["x"].round(2)
        array([15.])
    """

    nonnegative: bool = False
    """Whether the model must not be negative."""
    domain: str = "any number"
    epsilon: float = 1e-10
    """To add to the model under a logarithm or a power. It is lowered where the model is that small itself."""
    zero_sum: ZeroSum = None
    """Set where `f(0, m)` is `m * m` or `m`, whose sums over all cells have a closed form."""
    models_mean: bool = False
    """Whether the model is the data's mean, and not its logarithm or odds, so that its totals stand for the data's."""
    is_likelihood: bool = False
    """Whether it is a negative log-likelihood as it stands, with no variance to be divided by."""
    counts_events: bool = False
    """Whether the data are counts, or yes and no."""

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

    @property
    def parameters(self) -> dict[str, Any]:
        """Those of a built-in loss. One that is None is open: it is to be estimated from the data."""
        return asdict(self) if is_dataclass(self) and type(self) in LOSSES.values() else {}

    @property
    def is_open(self) -> bool:
        return None in self.parameters.values()

    def settled(self, **parameters: float) -> Self:
        """The loss with its open parameters set, to 1 unless they are given."""
        own = {key: parameters.get(key, 1.0) if value is None else value for key, value in self.parameters.items()}
        return type(self)(**own) if self.is_open else self

    def estimate(self, x: np.ndarray, mean: np.ndarray, cells: np.ndarray) -> dict[str, float]:
        """The open parameters, from data, their expected values, and the number of cells that each stands for."""
        return {}

    def mean(self, m: Array) -> Array:
        """The datum that a model value leads one to expect."""
        return m

    def dispersion(self, deviance: float) -> float:
        """What divides the loss to make it a negative log-likelihood, from the mean deviance of a cell.

        That of a likelihood is a half at most, so more than that is overdispersion.
        """
        return max(2 * deviance, 1.0 if self.is_likelihood else 0.0)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves out the cached formulas, which are closures over this instance."""
        return {key: value for key, value in vars(self).items() if not isinstance(value, Integrand)}

    def for_models_of_size(self, size: float) -> Self:
        epsilon = 10.0 ** math.floor(math.log10(size) - 3)
        if not self.nonnegative or epsilon >= self.epsilon:
            return self
        loss = copy.copy(self)
        vars(loss)["epsilon"] = epsilon
        return loss

    @cached_property
    def favours_zero(self) -> bool:
        """Whether a zero model is the best for a zero datum, and costs nothing."""
        zero = np.zeros(1)
        with np.errstate(all="ignore"):
            slope, value = self.settled().slope(zero, zero), self.settled().value(zero, zero)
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
            counted=Integrand(lambda x, m: self.value(0.0, m), lambda x, m: self.slope(0.0, m)),
        )

    @cached_property
    def weighted_zero(self) -> Integrand:
        """The loss at zeros, for entries whose stored value says how many cells each stands for."""
        return Integrand(lambda cells, m: cells * self.value(0.0, m), lambda cells, m: cells * self.slope(0.0, m))

    @cached_property
    def at_zero(self) -> Integrand:
        """The slope that a listed cell would have as a zero."""
        return Integrand(None, lambda x, m: self.slope(0.0, m))

    @cached_property
    def pull(self) -> Integrand:
        """How far a listed cell's slope lies below that of a zero."""
        return Integrand(None, lambda x, m: self.slope(0.0, m) - self.slope(x, m))

    @cached_property
    def misfit(self) -> Integrand:
        """A high power of a cell's residual, as a slope, so that its sum over a row is led by the row's worst cell."""
        if self.nonnegative:
            # Pearson's, with an event added so that a lone event in a quiet place does not count.
            return Integrand(None, lambda x, m: np.square(np.square(np.square(x - m) / (m + 1))))
        return Integrand(None, lambda x, m: np.square(np.square(self.slope(x, m))))

    def deviance(self, x: Array, m: Array) -> Array:
        """How far the loss lies above that of a perfect fit."""
        with np.errstate(all="ignore"):
            return self.value(x, m) - self.value(x, self.best_fit(x))


class Gaussian(Loss):
    name = "gaussian"
    zero_sum: ZeroSum = "squares"
    models_mean = True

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
    d: Any = None
    name = "huber"
    zero_sum = None

    def __post_init__(self) -> None:
        _require(self.d is None or self.d > 0, "d must be above 0")

    def estimate(self, x: np.ndarray, mean: np.ndarray, cells: np.ndarray) -> dict[str, float]:
        """1.345 robust deviations of the residuals keep 95% of the efficiency of least squares under normal noise."""
        listed = x != 0
        size = np.median(abs(x - np.median(x))[listed]) or np.median(abs(x[listed]))
        residuals = abs(x - mean)[listed]
        order = np.argsort(residuals)
        so_far = np.cumsum(cells[listed][order])
        # The weighted median. An even split lies between two residuals.
        middle = [order[np.searchsorted(so_far, so_far[-1] / 2, side)] for side in ("left", "right")]
        return {"d": 1.345 * 1.4826 * max(residuals[middle].mean(), 1e-4 * size)}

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
    is_likelihood = counts_events = True
    nonnegative = True
    zero_sum = "total"
    models_mean = True

    def value(self, x: Array, m: Array) -> Array:
        return m - x * np.log(m + self.epsilon)

    def slope(self, x: Array, m: Array) -> Array:
        return 1 - x / (m + self.epsilon)

    def best_fit(self, x: Array) -> Array:
        return x


class PoissonLog(_OfAmounts):
    name = "poisson_log"
    is_likelihood = counts_events = True

    def value(self, x: Array, m: Array) -> Array:
        return np.exp(m) - x * m

    def slope(self, x: Array, m: Array) -> Array:
        return np.exp(m) - x

    def best_fit(self, x: Array) -> Array:
        return np.log(x + 1e-300)

    def mean(self, m: Array) -> Array:
        return np.exp(np.minimum(m, 700))


class _OfYesOrNo(Loss):
    domain = "0 or 1"
    is_likelihood = counts_events = True

    def admits(self, x: Array) -> Array:
        return (x == 0) | (x == 1)


class Bernoulli(_OfYesOrNo):
    name = "bernoulli"
    nonnegative = True

    def value(self, x: Array, m: Array) -> Array:
        return np.log1p(m) - x * np.log(m + self.epsilon)

    def slope(self, x: Array, m: Array) -> Array:
        return 1 / (1 + m) - x / (m + self.epsilon)

    def mean(self, m: Array) -> Array:
        return m / (1 + m)


class BernoulliLogit(_OfYesOrNo):
    name = "bernoulli_logit"

    def value(self, x: Array, m: Array) -> Array:
        return np.maximum(m, 0) + np.log1p(np.exp(-abs(m))) - x * m

    def slope(self, x: Array, m: Array) -> Array:
        return self.mean(m) - x

    def mean(self, m: Array) -> Array:
        return 1 / (1 + np.exp(np.minimum(-m, 700)))


@dataclass(frozen=True)
class NegativeBinomial(Loss):
    r: Any = None
    name = "negative_binomial"
    is_likelihood = counts_events = True
    nonnegative = True
    domain = "a whole number, 0 or more"

    def __post_init__(self) -> None:
        _require(self.r is None or self.r > 0, "r must be above 0")

    def estimate(self, x: np.ndarray, mean: np.ndarray, cells: np.ndarray) -> dict[str, float]:
        """The likeliest on a grid, up to where the counts might as well be Poisson's."""
        from scipy.special import gammaln

        def likelihood(r: float) -> float:
            return cells @ (gammaln(x + r) - gammaln(r) - r * np.log1p(mean / r) - x * np.log(mean + r))

        return {"r": max(np.geomspace(0.01, 1000, 51).tolist(), key=likelihood)}

    def mean(self, m: Array) -> Array:
        return self.r * m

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
    models_mean = True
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
    models_mean = False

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
    models_mean = True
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
