"""What the other steps of a series, before and after, lead one to expect of each step.

It is a seasonal-trend decomposition in the manner of STL (Cleveland and others, 1990), with each step left out of its
own estimate, and with gaps. Running medians first find the outliers, which no estimate then uses. Seasonal indices are
means or lines over nearby cycles, and the level is a local line. The season and the rest are chosen by the clipped
errors, which are already cross-validated.
"""

from collections.abc import Sequence
from itertools import product
from math import isqrt
from typing import NamedTuple

import numpy as np
from scipy.ndimage import correlate1d, median_filter
from scipy.special import ndtri

from hpctensor.expectation.calibration import BULK, FEWEST_RESIDUALS, RESOLUTION, quantile
from hpctensor.expectation.smoothing import LONGEST_BURST, OUTLIER

_SPANS = LONGEST_BURST, LONGEST_BURST**2, LONGEST_BURST**3
"""The steps on each side that may give a level. As many cycles as the first give a seasonal index."""


class Expectation(NamedTuple):
    mean: np.ndarray
    inflation: np.ndarray
    """The variance of a step's error over that of the step's own noise. It is highest at the ends."""


def leave_one_out(
    values: np.ndarray, positions: np.ndarray, seasons: Sequence[int], is_positive: bool, event: float
) -> Expectation:
    """The expectation of one series, at ascending positions in time. It is NaN where the series is.

    Season and level multiply if the series `is_positive`, and else are added. `event` is the size of one event in a
    positive series, whose noise is then at least Poisson's, and which is never expected to be quite zero.
    """
    result = Expectation(np.full(len(values), np.nan), np.ones(len(values)))
    is_known = ~np.isnan(values)
    if is_known.sum() < FEWEST_RESIDUALS:
        return result
    series = _Series(values[is_known], positions[is_known], is_positive, event * is_positive)
    fits = [series.decomposed(1, None)]
    for season in sorted(seasons):
        if 2 * season <= series.positions[-1] - series.positions[0] + 1:
            fits.append(series.decomposed(season, series.best_of(fits).mean))
    best = series.best_of(fits)
    # A line blurs a lasting step, where a median keeps its edge.
    mean = np.where(series.are_outliers(best.mean) & best.is_ordinary, best.median, best.mean)
    # What returns in every cycle is no outlier, though it be too rare to win its season the choice.
    for fit in fits[1:]:
        mean = np.where(series.are_outliers(mean) & fit.is_ordinary & ~series.are_outliers(fit.mean), fit.mean, mean)
    result.mean[is_known] = np.maximum(mean, event * (best.inflation - 1)) if is_positive else mean
    result.inflation[is_known] = best.inflation
    return result


def stabilized(values: np.ndarray, is_positive: np.ndarray | bool) -> np.ndarray:
    """The values on a scale where busy steps and quiet ones err about alike: the square root, for positive series."""
    return np.where(is_positive, np.sqrt(abs(values)), values)


class _Decomposition(NamedTuple):
    mean: np.ndarray
    inflation: np.ndarray
    median: np.ndarray
    is_ordinary: np.ndarray


class _Series(NamedTuple):
    values: np.ndarray
    positions: np.ndarray
    is_positive: bool
    event: float

    def best_of(self, fits: list[_Decomposition]) -> _Decomposition:
        """The fit with the least mean error. An outlier counts as if at the limit, so absorbing one gains little."""
        limit = min(self._limit(fit.mean) for fit in fits)
        return min(fits, key=lambda fit: np.minimum(self._distances(fit.mean), limit).mean())

    def are_outliers(self, expected: np.ndarray) -> np.ndarray:
        return self._distances(expected) > self._limit(expected)

    def _limit(self, expected: np.ndarray) -> float:
        """The square root of a Poisson count has the deviation 1/2, which is the least that is assumed."""
        deviation = quantile(self._distances(expected), BULK) / ndtri((1 + BULK) / 2)
        least = max(np.sqrt(self.event) / 2, RESOLUTION * abs(stabilized(expected, self.is_positive)).mean())
        return OUTLIER * max(deviation, least)

    def _distances(self, expected: np.ndarray) -> np.ndarray:
        return abs(stabilized(self.values, self.is_positive) - stabilized(expected, self.is_positive))

    def decomposed(self, season: int, simpler: np.ndarray | None) -> _Decomposition:
        """With a season of this length. Where too few cycles decide, the `simpler` expectation does."""
        count = len(self.values)
        if simpler is None:
            reach = min(max(LONGEST_BURST, 2 * isqrt(count)), (count - 1) // 2)
            median = np.pad(median_filter(self.values, 2 * reach + 1)[reach:-reach], reach, "edge")
        else:
            windows = _same_phase(self.positions % season)
            sizes = (windows >= 0).sum(axis=1)
            votes = np.column_stack([np.append(self.values, np.inf)[windows], np.where(sizes % 2, np.inf, simpler)])
            median = np.sort(votes, axis=1)[np.arange(count), sizes // 2]
        is_ordinary = ~self.are_outliers(median)

        def fitted(is_ordinary: np.ndarray) -> _Decomposition:
            profiles = [(np.full(count, float(self.is_positive)), np.zeros(count))]
            if simpler is not None:
                is_used = (windows >= 0) & is_ordinary[windows] & (windows != np.arange(count)[:, None])
                profiles = self._indices(season, np.where(is_ordinary, self.values, median), windows, is_used, simpler)
            fits = []
            for (indices, uncertainty), span in product(profiles, _SPANS):
                mean, leverage = self._with_level(indices, is_ordinary, span, median)
                fits.append(_Decomposition(mean, 1 + leverage + uncertainty, median, is_ordinary))
            return self.best_of(fits)

        # A median lags a trend at the ends, so what the first fit explains is no outlier after all.
        first = fitted(is_ordinary)
        is_explained = is_ordinary | ~self.are_outliers(first.mean)
        return first if (is_explained == is_ordinary).all() else fitted(is_explained)

    def _indices(
        self, season: int, cleaned: np.ndarray, windows: np.ndarray, is_used: np.ndarray, simpler: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each step's seasonal index and its relative variance: as a mean over other cycles, and as a line."""
        # The trend is the mean over one cycle about each step. The phases' means allow for those that a gap leaves out.
        begin = np.clip(self.positions - season // 2, self.positions[0], self.positions[-1] + 1 - season)
        first, last = np.searchsorted(self.positions, [begin, begin + season])
        phases = self.positions % season
        profile = np.bincount(phases, cleaned)[phases] / np.bincount(phases)[phases]
        running = np.pad(np.cumsum([cleaned, profile], axis=1), ((0, 0), (1, 0)))
        actual, usual = (running[:, last] - running[:, first]) / (last - first)
        if self.is_positive:
            trend = np.divide(actual, usual, out=np.ones(len(usual)), where=usual > 0)
            weights, weighted = trend, cleaned
            fallback = np.divide(simpler, trend, out=profile.copy(), where=trend > 0)
        else:
            trend = actual - usual
            weights, weighted, fallback = np.ones(len(trend)), cleaned - trend, simpler - trend
        offsets = (self.positions[windows] - self.positions[:, None]) / season
        sums = [
            (each[windows] * is_used * offsets**power).sum(axis=1) for each in (weights, weighted) for power in range(3)
        ]
        profiles = []
        for ridge in (1 / RESOLUTION**2, LONGEST_BURST):
            indices, leverage = self._line(np.array(sums), ridge, weights)
            indices = np.where(np.isnan(indices), fallback, indices)
            profiles.append((indices / (profile.mean() or 1) if self.is_positive else indices, leverage))
        return profiles

    def _with_level(
        self, indices: np.ndarray, is_ordinary: np.ndarray, span: int, fallback: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The expectation under a line through the `span` steps on each side, and that line's relative variance.

        In a positive series a step weighs as much as its seasonal index, as it would for counts.
        """
        weights = indices if self.is_positive else np.ones(len(indices))
        weighted = self.values if self.is_positive else self.values - indices
        offsets = np.arange(-span, span + 1)
        kernel = (1 - abs(offsets) / (span + 1)) * (offsets != 0)
        sums = [
            correlate1d(each * is_ordinary, kernel * offsets**power, mode="constant")
            for each in (weights, weighted)
            for power in range(3)
        ]
        level, leverage = self._line(np.array(sums), span**2 / LONGEST_BURST, weights)
        mean = level * indices if self.is_positive else level + indices
        return np.where(np.isnan(mean), fallback, mean), leverage

    def _line(self, sums: np.ndarray, ridge: float, own_weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The value at offset 0 of a line by weighted least squares, or NaN; and its variance over the step's own.

        `sums` are those of w, w d and w d^2, and then of w y and w y d, for weights w at offsets d. The ridge on the
        slope keeps a few neighbours on one side from being extrapolated far.
        """
        w0, w1, w2, y0, y1, _ = sums
        w2 = w2 + ridge
        with np.errstate(all="ignore"):
            determinant = np.where(w0 > RESOLUTION, w0 * w2 - w1**2, np.nan)
            value = (y0 * w2 - y1 * w1) / determinant
            value = np.maximum(value, y0 / w0 / 2) if self.is_positive else value
            return value, np.fmin(own_weight * w2 / determinant, 1)


def _same_phase(phases: np.ndarray) -> np.ndarray:
    """For each step, itself and its nearest of the same phase, `LONGEST_BURST` a side. -1 is one that it lacks."""
    order = np.argsort(phases, kind="stable")
    first, last = (np.searchsorted(phases[order], phases, side) for side in ("left", "right"))
    start = np.maximum(np.minimum(np.argsort(order) - LONGEST_BURST, last - 2 * LONGEST_BURST - 1), first)
    places = start[:, None] + np.arange(2 * LONGEST_BURST + 1)
    return np.where(places < last[:, None], order[np.minimum(places, len(order) - 1)], -1)
