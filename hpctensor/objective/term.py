"""One tensor's term of the objective, and the scales that make different losses and units comparable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from hpctensor.objective.data import PackedTensor
from hpctensor.objective.losses import Gaussian, Loss
from hpctensor.objective.sampling import Sampler
from hpctensor.objective.sums import Part, Summation, exact_parts
from hpctensor.tensor import Array

# Far enough above the 1e-10 that losses add to the model for it not to distort their shape.
_SMALLEST_TYPICAL_VALUE = 1e-6
_AMPLE_SHARE = 0.7


@dataclass(frozen=True)
class Scales:
    baseline: float = 0.0
    """The constant model that a fit is measured against."""
    floor: float = 0.0
    """The loss of a model that fits every cell perfectly."""
    spread: float = 1.0
    """How far the baseline's loss lies above the floor. For least squares, the data's squared norm."""
    stiffness: float = 1.0
    """The loss's second derivative at the baseline, times the baseline if the model is nonnegative."""
    stiffening: float = 0.0
    """For a nonnegative model, the power of its level that the stiffness follows: 0 for Poisson, -1 for gamma."""


@dataclass(frozen=True)
class Term:
    data: PackedTensor
    loss: Loss
    weight: float
    path: Summation
    parts: Sequence[Part]
    scales: Scales = field(default_factory=Scales)
    """Only the solvers of a fit need them, so a stream does not `measure` its slices."""

    @classmethod
    def measured(cls, data: PackedTensor, loss: Loss, weight: float | None, path: Summation) -> "Term":
        """With no weight given, it adds about 1 to the objective. A fixed sample is left to be drawn. Collective."""
        loss = loss.settled().for_models_of_size(data.stats.typical_model)
        scales = data.comm.broadcast(measure(data, loss))
        parts = [] if path == "fixed sample" else exact_parts(data, loss, path)
        return cls(data, loss, weight or 1 / scales.spread, path, parts, scales)

    def as_least_squares(self) -> "Term":
        """Returns the term of the squared residuals, for one whose sum has a closed form. Its scales stay."""
        return replace(self, loss=Gaussian(), parts=exact_parts(self.data, Gaussian(), self.path))

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.data)

    @property
    def variation(self) -> float:
        """How far the loss of the data's mean lies above the floor; under Huber's loss, that of least squares."""
        stats = self.data.stats
        if not self.models_the_data:
            return self.scales.spread
        return max(stats.sum_of_squares - stats.sum * stats.sum / stats.total_weight, 1e-12 * stats.sum_of_squares)

    @property
    def model_variance(self) -> float:
        """About how much a real model's values vary. Those of a logarithm vary by about 1."""
        return self.variation / self.data.stats.total_weight if self.models_the_data else 1.0

    @property
    def models_the_data(self) -> bool:
        """Whether the model is of either sign and in the data's units, as in least squares."""
        return not self.loss.nonnegative and not self.scales.baseline

    @property
    def is_of_logarithms(self) -> bool:
        return bool(self.scales.baseline) and not self.loss.nonnegative

    @property
    def zero_sum(self) -> str | None:
        return self.loss.zero_sum if self.path == "closed form" else None

    @property
    def is_plain_least_squares(self) -> bool:
        stats = self.data.stats
        return self.loss.zero_sum == "squares" and not stats.missing and not stats.is_weighted

    @cached_property
    def is_nearly_plain_least_squares(self) -> bool:
        """Whether every row has enough cells for the curvature of a complete tensor to be a guide. Collective."""
        if self.loss.zero_sum != "squares" or not self.data.stats.missing or self.data.stats.is_weighted:
            return self.is_plain_least_squares
        least = min(float(coverage[coverage > 0].min(initial=1)) for coverage in self.data.row_coverage)
        stats = self.data.stats
        return stats.observed >= _AMPLE_SHARE * stats.cells and -self.data.comm.max([-least])[0] >= _AMPLE_SHARE / 2

    def rounding_error(self, loss: float, dtype: np.dtype) -> float:
        """How much of this loss may be rounding error."""
        precision, size = float(np.finfo(dtype).eps), self.scales.spread + abs(self.scales.floor)
        if self.path == "listed cells" and not self.loss.nonnegative and not self.scales.baseline:
            # A sum of residuals: nothing cancels, and the errors of single cells average out.
            residuals = max(loss - self.scales.floor, 0)
            return (
                precision * math.sqrt(residuals * size / self.data.stats.listed)
                + precision**2 * size
                + 1e-14 * abs(loss)
            )
        if self.loss.nonnegative:
            # Nothing is added up in the factors' own type here, so the errors of single cells average out.
            stats = self.data.stats
            precision *= math.sqrt(stats.sum_of_squares * (stats.total_weight / stats.observed)) / stats.mass
        return size * max(precision / 4, 1e-14)


def measure(data: PackedTensor, loss: Loss) -> Scales:
    stats = data.stats
    # Shrunk by one cell, so that data that are all ones have finite odds.
    mean = stats.sum / (stats.total_weight + stats.total_weight / max(stats.observed, 1))
    typical = max(mean, _SMALLEST_TYPICAL_VALUE) if loss.nonnegative else mean
    baseline = loss.baseline(typical) * (mean / typical if loss.nonnegative else 1)

    def losses(values: Array, weights: Array | None = None) -> np.ndarray:
        x = values.astype(float)
        with np.errstate(all="ignore"):
            each = (loss.value(x, m) for m in (loss.best_fit(x), np.full_like(x, baseline)))
            return np.array([float((own if weights is None else weights * own).sum()) for own in each])

    sums = data.comm.sum(sum((losses(tile.values, tile.weights) for tile in data.listed), np.zeros(2)))
    if stats.zeros:
        sums += float(stats.zeros) * losses(np.zeros(1))
    floor = float(sums[0])
    spread = float(sums[1] - sums[0])
    stiffness = _stiffness(loss, typical)
    stiffening = round(float(np.log2(stiffness / _stiffness(loss, typical / 2))), 1) if loss.nonnegative else 0.0
    stiffness *= (mean / typical) ** stiffening if stiffening else 1
    return Scales(baseline, floor, spread if spread > 0 else float(stats.listed), stiffness, max(stiffening, -1.0))


def _stiffness(loss: Loss, datum: float) -> float:
    x = np.array([datum])
    m = float(loss.best_fit(x)[0])
    step = 1e-6 * (abs(m) or 1.0)
    curvature = float(np.sum(loss.slope(x, np.array([m + step])) - loss.slope(x, np.array([m - step])))) / (2 * step)
    # Rounded, or the difference quotient's noise would make the steps depend on the order of a sum.
    return float(f"{curvature * (m if loss.nonnegative else 1):.3g}") if curvature > 0 else 1.0
