"""How far a slice lies from what was expected of it, as one p-value and its largest cause.

A slice shows several signs: how active each component is, and for each tensor its total, its misfit and its worst
cell. Each is measured against its own residuals in other slices, which allows for any overdispersion.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr

from hpctensor.objective.losses import Loss

NOTABLE = 2.0
"""The score above which a slice is given a cause."""

KINDS = "component", "total", "misfit", "cell"
_SHARES = 0.3, 0.4, 0.2, 0.1
"""Of the false alarms, for each kind of sign."""
_INDEPENDENT = 0.85
"""The total moves with the components, so the signs raise fewer false alarms than independent ones would."""
_MOST_FREEDOM = 30, 60, 40, 12
"""The degrees of freedom of Student's t, which give each kind the tails that it has."""

_FEWEST_RESIDUALS, _FEWEST_TO_TRIM = 4, 20
_POWERS = np.array([1, 1 / 2, 1 / 4, 1 / 8])[:, None, None]
_OUTLIER = 4 * 1.4826
_SMALLEST_P = 1e-300
# An exact fit leaves only rounding error, which is no anomaly.
_NEGLIGIBLE_MISFIT, _NEGLIGIBLE_CHANGE = 1e-6, 3e-3


class Measures(NamedTuple):
    """What slices hold. Each array has a row for each slice and a column for each tensor, and NaN for unknown."""

    total: np.ndarray
    exposure: np.ndarray
    """The share of the total that the observed cells can be expected to hold."""
    listed: np.ndarray
    deviance: np.ndarray
    """How far the loss lies above that of a perfect fit."""
    worst: np.ndarray
    """The largest deviance of a listed cell."""
    size: np.ndarray
    """The sum of squares under least squares, and else of absolute values. Beside it, a deviance may be negligible."""


def exposure_of(cells: Any, observed: Any, whole: Any, total: Any, mass: Any, loss: Loss) -> np.ndarray:
    """From the share of cells that are observed, the model's sum over those and over all, and the data's sum and mass.

    It is NaN if cells are missing among values that cancel, whose total then says nothing.
    """
    with np.errstate(all="ignore"):
        share = np.where(loss.models_mean & (whole != 0), np.divide(observed, whole), cells)
    is_sound = (total >= 0.9 * mass) & (share > 0.01 * cells) & (share < 1.1)
    return np.where(cells == 1, 1.0, np.where(is_sound, share, np.nan))


class Verdicts(NamedTuple):
    """Each array has an entry for each slice."""

    score: np.ndarray
    """The standard normal quantile that is exceeded with the slice's p-value."""
    sign: np.ndarray
    """The number of the sign that is the largest cause, or -1 where there was nothing to compare with."""
    ratio: np.ndarray
    """That sign over its expectation."""


@dataclass(frozen=True)
class Signs:
    """Numbers the signs: the components, and then each other kind for each tensor."""

    rank: int
    losses: Sequence[Loss]
    are_weights_positive: bool

    @cached_property
    def kinds(self) -> np.ndarray:
        return np.repeat(np.arange(len(KINDS)), [self.rank, *[len(self.losses)] * 3])

    @cached_property
    def is_positive(self) -> np.ndarray:
        is_positive = (self.kinds == 0) & self.are_weights_positive
        is_positive[self.kinds == 1] = [not loss.admits(-np.ones(1))[0] for loss in self.losses]
        return is_positive

    def series(self, activities: np.ndarray, measures: Measures) -> np.ndarray:
        """Slices x signs. Misfits are logarithms, and that of the whole slice is for each listed cell."""
        with np.errstate(all="ignore"):
            least = _NEGLIGIBLE_MISFIT * measures.size / measures.listed
            misfits = np.maximum(measures.deviance / measures.listed, least), np.maximum(measures.worst, 10 * least)
            series = np.hstack([activities, measures.total / measures.exposure, *map(np.log, misfits)])
        return np.where(np.isfinite(series), series, np.nan)

    def judge(self, series: np.ndarray, expected: np.ndarray, measures: Measures, noise: "Noise") -> Verdicts:
        """The least of the signs' p-values, corrected for their number as Sidak does."""
        kinds = self.kinds
        z = self.deviations(series, expected, measures, noise)
        freedom = np.minimum(np.take(_MOST_FREEDOM, kinds), 0.8 * noise.count)
        is_judged = ~np.isnan(z)
        p = np.where(kinds < 2, 2 * stdtr(freedom, -abs(z)), stdtr(freedom, -z))
        shares = (np.array(_SHARES) / np.bincount(kinds))[kinds] * is_judged
        with np.errstate(all="ignore"):
            rates = np.where(is_judged, -np.log1p(-p) * shares.sum(axis=1, keepdims=True) / shares, np.inf)
            scores = -ndtri(np.clip(-np.expm1(-_INDEPENDENT * rates.min(axis=1)), _SMALLEST_P, 1 - 1e-6))
            ratios = np.where(kinds < 2, series / expected, np.exp(series - expected))
        sign, has_any = rates.argmin(axis=1), is_judged.any(axis=1)
        ratio = np.take_along_axis(ratios, sign[:, None], axis=1)[:, 0]
        return Verdicts(np.where(has_any, scores, 0.0), np.where(has_any, sign, -1), np.where(has_any, ratio, np.nan))

    def deviations(self, series: np.ndarray, expected: np.ndarray, measures: Measures, noise: "Noise") -> np.ndarray:
        """Each sign's residual, in standard deviations."""
        return noise.standardized(series, expected, self._least_spread(expected, measures))

    def _least_spread(self, expected: np.ndarray, measures: Measures) -> np.ndarray:
        """Counts vary at least as Poisson's do, and a mean over few cells as a mean of few squares."""
        sizes = np.nan_to_num(abs(expected))
        least = _NEGLIGIBLE_CHANGE * sizes
        least[:, : self.rank] = least[:, : self.rank].max(axis=1, keepdims=True)
        # Amounts that are smaller than 1 are no counts, whatever their loss.
        mean = np.where(measures.listed > 0, measures.size / np.fmax(measures.listed, 1), 0)
        event = np.fmin(mean, 1) * [loss.zero_sum == "total" for loss in self.losses]
        event = np.hstack([event[:, [0] * self.rank], event])
        events = sizes[:, self.kinds < 2]
        least[:, self.kinds < 2] = np.maximum(least[:, self.kinds < 2], np.sqrt(event * (events + event)))
        least[:, self.kinds == 2] = np.sqrt(1 / np.fmax(measures.listed, 1) + 1e-4)
        least[:, self.kinds == 3] = 0.1
        return least


@dataclass(frozen=True)
class Noise:
    """For each series, the spread of its residuals under the power (Box and Cox) that makes them most like normal."""

    power: np.ndarray
    shift: np.ndarray
    """What is added to a positive series under its power."""
    spread: np.ndarray
    count: np.ndarray

    @classmethod
    def of(cls, series: np.ndarray, expected: np.ndarray, is_positive: np.ndarray) -> "Noise":
        """From slices x series, less the outliers among them."""
        is_known = ~np.isnan(series + expected)
        count, columns = is_known.sum(axis=0), np.arange(series.shape[1])
        shift = is_positive * (0.02 * np.where(is_known, expected, 0).sum(axis=0) / np.maximum(count, 1) + 1e-100)
        with np.errstate(all="ignore"):
            shifted = np.stack([series, expected]) + shift
            roots = [shifted]
            for _ in _POWERS[1:]:
                roots.append(np.sqrt(roots[-1]))
            residuals = np.array([seen - wanted for seen, wanted in roots]) / _POWERS
            sizes = abs(np.where(is_positive, residuals[1], residuals[0]))
            median = np.sort(sizes, axis=0)[count // 2, columns] if len(series) else 0
            # Among few residuals, a large one may be the first sight of a season.
            is_kept = sizes <= np.where(count < _FEWEST_TO_TRIM, np.inf, _OUTLIER * median)
            kept = is_kept.sum(axis=0)
            spreads = np.sqrt(np.where(is_kept, residuals * residuals, 0).sum(axis=1) / kept)
            log_jacobian = (_POWERS[:, 0] - 1) * np.where(is_kept, np.log(shifted[0]), 0).sum(axis=0) / kept
            best = np.where(is_positive, np.argmin(np.log(spreads + 1e-300) - log_jacobian, axis=0), 0)
        spread = np.where(count >= _FEWEST_RESIDUALS, spreads[best, columns], np.nan)
        return cls(_POWERS[best, 0, 0], shift, spread, count)

    def standardized(self, series: np.ndarray, expected: np.ndarray, least_spread: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            seen, wanted = series + self.shift, expected + self.shift
            spread = np.maximum(self.spread, least_spread * (wanted + least_spread) ** (self.power - 1))
            return (seen**self.power - wanted**self.power) / self.power / (spread + 1e-150)


def explain(verdict: Sequence[float], name_of: Callable[[int], str], rank: int, tensors: Sequence[str]) -> str:
    """One slice's `Verdicts` in words, or "" if it is ordinary. `name_of` names a component, counted from 0."""
    score, sign, ratio = verdict
    if not (score > NOTABLE and sign >= 0):
        return ""
    kind, tensor = divmod(int(sign) - rank, len(tensors))
    of = f" of {tensors[tensor]}" * (len(tensors) > 1)
    if kind > 0:
        return f"the {'shape' if kind == 1 else 'worst cell'}{of} is {ratio:.3g} times as far off as usual"
    subject = f"the total{of}" if kind == 0 else name_of(int(sign))
    if not 0 <= ratio < 1e6:
        return f"{subject} has turned its sign" if ratio < 0 else f"{subject} is active, which was not expected"
    return f"{subject} is at {f'{ratio:.0%} of' if ratio < 10 else f'{ratio:,.0f} times'} the expected"


def component_name(number: int, leading: Mapping[str, Any]) -> str:
    """From its number, counted from 0, and the label of its largest row in each mode."""
    return f"component {number + 1} ({', '.join(f'{mode} {label}' for mode, label in leading.items())})"
