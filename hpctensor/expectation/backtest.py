"""Forecasts of several steps, with the same forecasts from earlier origins, whose errors give the intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from hpctensor.expectation.calibration import FEWEST_RESIDUALS, LARGE_SAMPLE, quantile
from hpctensor.expectation.seasons import proposed_seasons
from hpctensor.expectation.smoothing import Smoother

_LONGEST_TRIAL = 400
"""The most steps that are forecast from an earlier origin. With the origins, it bounds the backtest's cost."""
_CYCLES_IN_THE_MEAN = 4


@dataclass(frozen=True)
class SeriesForecast:
    """The forecast of some series, and its rolling-origin backtest."""

    expected: np.ndarray
    """Steps x series."""
    season: int
    """The length of the season that counts most, or 1."""
    is_positive: np.ndarray
    origins: np.ndarray
    """The steps from which earlier forecasts began."""
    actual: np.ndarray
    """Origins x steps x series, with NaN for what has not come yet. The next two are alike."""
    predicted: np.ndarray
    seasonal_mean: np.ndarray

    def relative_errors(self, columns: slice, metric: np.ndarray) -> dict[str, float] | None:
        """The norm of the past errors over that of the values, in a metric: of the forecasts and the seasonal mean."""
        table = np.array([self.actual, self.predicted - self.actual, self.seasonal_mean - self.actual])[..., columns]
        table = table[:, ~np.isnan(table).any(axis=(0, -1))]
        size, *errors = np.sqrt(abs(table @ metric * table).sum(axis=(1, 2))).tolist()
        return {"forecast": errors[0] / size, "seasonal_mean": errors[1] / size} if size else None

    def intervals(self, column: int, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bound of a series at each step. With too few past errors they are NaN."""
        expected = self.expected[:, column]
        errors, units = self._scaled_errors(column)
        half_widths = units * _half_widths(errors, coverage, len(expected))
        low = expected - half_widths
        return np.maximum(low, 0) if self.is_positive[column] else low, expected + half_widths

    def covered(self, column: int, coverage: float) -> float | None:
        """The share of past values that lay within the intervals of the time, made from the errors known by then."""
        errors, _ = self._scaled_errors(column)
        arrivals = self.origins[:, None] + np.arange(errors.shape[1])
        # Each origin needs quantiles of its own, so a long backtest uses every fifth.
        stride = 5 if len(self.origins) > LARGE_SAMPLE // 2 else 1
        margins = [
            _half_widths(np.where(arrivals < origin, errors, np.nan), coverage, len(own)) - own
            for origin, own in zip(self.origins[::-stride], errors[::-stride], strict=True)
        ]
        known = np.compress(~np.isnan(margins).ravel(), margins)
        return float(np.mean(known >= 0)) if len(known) else None

    def _scaled_errors(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """The past errors' sizes, origins x steps, in units that grow with the forecast; and the new steps' units.

        For a positive series the unit is the forecast to the power 0, 1/2 or 1, whichever makes the one-step errors
        likeliest under a Laplace law. Half the smallest value is added, so that a forecast of zero has a unit too.
        """
        actual, predicted = self.actual[..., column], self.predicted[..., column]
        errors = abs(actual - predicted)
        is_known = ~np.isnan(errors[:, 0])
        if not self.is_positive[column] or not (actual[is_known, 0] > 0).any():
            return errors, np.ones(len(self.expected))
        shift = actual[:, 0][actual[:, 0] > 0].min() / 2
        first, sizes = errors[is_known, 0], predicted[is_known, 0] + shift
        power = min((0, 0.5, 1), key=lambda p: np.mean(first / sizes**p) * np.exp(p * np.log(sizes).mean()))
        return errors / (predicted + shift) ** power, (self.expected[:, column] + shift) ** power


def _half_widths(errors: np.ndarray, coverage: float, steps: int) -> np.ndarray:
    """For each step ahead, the conformal quantile of the sizes of past errors, which are origins x steps.

    Where they are too few to reach it, Student's t does. It never falls from one step to the next, and beyond the
    steps that were tried it grows as a random walk's does.
    """
    counts = np.count_nonzero(~np.isnan(errors), axis=0)
    tried = int(np.count_nonzero(np.minimum.accumulate(counts) >= FEWEST_RESIDUALS))
    if not tried:
        return np.full(steps, np.nan)
    errors, counts = errors[:, :tried], counts[:tried]
    student = stdtrit(counts, (1 + coverage) / 2) * np.sqrt(np.nanmean(errors**2, axis=0))
    widths = np.maximum(quantile(errors, coverage), student * (coverage * (counts + 1) > counts))
    ahead = np.arange(steps)
    return np.maximum.accumulate(widths)[np.minimum(ahead, tried - 1)] * np.sqrt(np.maximum((ahead + 1) / tried, 1))


def forecast_series(series: np.ndarray, is_positive: np.ndarray, calendar: Sequence[int], steps: int) -> SeriesForecast:
    """Forecast each column of steps x series. What is said of a step does not depend on how many are asked for."""
    count = len(series)
    smoother = Smoother.starting(series, is_positive, proposed_seasons(series, calendar))
    # No forecast is tried from the steps that the smoother was started from.
    first = int(min(max(smoother.settings[1].max(), FEWEST_RESIDUALS), count // 2))
    # A stride of 6k + 1 does not keep meeting the same hour of the day.
    stride = (count - first) // LARGE_SAMPLE // 6 * 6 + 1
    origins = np.arange(count - 1, first - 1, -stride)[:LARGE_SAMPLE][::-1]
    horizon = min(steps, max((count - origins[0]) // 2, 1), _LONGEST_TRIAL)
    predicted = []
    wanted = set(origins.tolist())
    for step, values in enumerate(series):
        if step in wanted:
            predicted.append(smoother.expected(horizon))
        smoother.update(values)
    season = smoother.season_in_use()
    times = origins[:, None] + np.arange(horizon)
    padded = np.vstack([series, np.full((horizon, series.shape[1]), np.nan)])
    mean = _seasonal_mean(padded, times, season)
    return SeriesForecast(
        smoother.expected(steps), season, is_positive, origins, padded[times], np.array(predicted), mean
    )


def _seasonal_mean(padded: np.ndarray, times: np.ndarray, season: int) -> np.ndarray:
    """For origins x steps of times, the mean of the last cycles before the origin. `padded` ends in a row of NaN."""
    latest = times - season * (1 + np.arange(times.shape[1]) // season)
    sums = np.zeros((2, *times.shape, padded.shape[1]))
    for cycle in range(_CYCLES_IN_THE_MEAN):
        like = padded[np.maximum(latest - cycle * season, -1)]
        sums += [np.nan_to_num(like), ~np.isnan(like)]
    with np.errstate(invalid="ignore"):
        return sums[0] / sums[1]
