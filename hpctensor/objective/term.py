"""One tensor's term of the objective, and the scales that make different losses and units comparable."""

import math
from dataclasses import dataclass

import numpy as np

from hpctensor.objective.data import PackedTensor
from hpctensor.objective.loss import Loss
from hpctensor.objective.sums import Part, Summation
from hpctensor.parallel.communicator import Communicator

# Far enough above the 1e-10 that losses add to the model for it not to distort their shape.
_SMALLEST_TYPICAL_VALUE = 1e-6


@dataclass(frozen=True)
class Scales:
    baseline: float
    """The constant model that a fit is measured against."""
    floor: float
    """The loss of a model that fits every cell perfectly."""
    spread: float
    """How far the baseline's loss lies above the floor. For least squares, the data's squared norm."""
    stiffness: float
    """The loss's second derivative at the baseline, times the baseline if the model is nonnegative."""
    stiffening: float
    """For a nonnegative model, the power of its level that the stiffness follows: 0 for Poisson, -1 for gamma."""


@dataclass(frozen=True)
class Term:
    data: PackedTensor
    loss: Loss
    weight: float
    scales: Scales
    path: Summation
    parts: list[Part]

    @property
    def zero_sum(self) -> str | None:
        return self.loss.zero_sum if self.path == "closed form" else None

    @property
    def is_plain_least_squares(self) -> bool:
        return self.loss.zero_sum == "squares" and not self.data.totals.missing

    def rounding_error(self, loss: float, dtype: np.dtype) -> float:
        """How much of this loss may be rounding error."""
        precision, size = float(np.finfo(dtype).eps), self.scales.spread + abs(self.scales.floor)
        if self.path == "listed cells" and not self.loss.nonnegative and not self.scales.baseline:
            # A sum of residuals: nothing cancels, and the errors of single cells average out.
            residuals = max(loss - self.scales.floor, 0)
            return (
                precision * math.sqrt(residuals * size / self.data.totals.listed)
                + precision**2 * size
                + 1e-14 * abs(loss)
            )
        return size * max(precision / 4, 1e-14)


def measure(data: PackedTensor, loss: Loss, comm: Communicator) -> Scales:
    totals = data.totals
    # Shrunk by one cell, so that data that are all ones have finite odds.
    mean = totals.sum / (totals.observed + 1)
    typical = max(mean, _SMALLEST_TYPICAL_VALUE) if loss.nonnegative else mean
    baseline = loss.baseline(typical) * (mean / typical if loss.nonnegative else 1)

    def losses(x: np.ndarray) -> list[float]:
        with np.errstate(all="ignore"):
            return [float(loss.value(x, m).sum()) for m in (loss.best_fit(x), np.full_like(x, baseline))]

    sums = comm.sum(sum((np.array(losses(tile.values.astype(float))) for tile in data.listed), np.zeros(2)))
    if totals.zeros:
        sums += float(totals.zeros) * np.array(losses(np.zeros(1)))
    floor, spread = float(sums[0]), float(sums[1] - sums[0])
    stiffness = _stiffness(loss, typical)
    stiffening = round(float(np.log2(stiffness / _stiffness(loss, typical / 2))), 1) if loss.nonnegative else 0.0
    stiffness *= (mean / typical) ** stiffening if stiffening else 1
    return Scales(baseline, floor, spread if spread > 0 else float(totals.listed), stiffness, max(stiffening, -1.0))


def _stiffness(loss: Loss, datum: float) -> float:
    x = np.array([datum])
    m = float(loss.best_fit(x)[0])
    step = 1e-6 * (abs(m) or 1.0)
    curvature = float(np.sum(loss.slope(x, np.array([m + step])) - loss.slope(x, np.array([m - step])))) / (2 * step)
    # Rounded, or the difference quotient's noise would make the steps depend on the order of a sum.
    return float(f"{curvature * (m if loss.nonnegative else 1):.3g}") if curvature > 0 else 1.0
