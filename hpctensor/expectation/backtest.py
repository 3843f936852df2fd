"""Forecasts of several steps, with the same forecasts from earlier steps, from which their errors are known."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpctensor.expectation.seasons import proposed_seasons
from hpctensor.expectation.smoothing import Smoother

_MOST_ORIGINS = 365
_MOST_NUMBERS = 2**22
_CYCLES_IN_THE_MEAN = 4
_FEWEST_ERRORS, _ERRORS_WANTED = 5, 200


@dataclass(frozen=True)
class Outlook:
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

    @property
    def trials(self) -> int:
        return len(self.origins)

    def relative_errors(self, columns: slice, metric: np.ndarray) -> dict[str, float] | None:
        """The norm of the past errors over that of the values, in a metric: of the forecasts and the seasonal mean."""
        table = np.array([self.actual, self.predicted - self.actual, self.seasonal_mean - self.actual])[..., columns]
        table = table[:, ~np.isnan(table).any(axis=(0, -1))]
        size, *errors = np.sqrt(abs(table @ metric * table).sum(axis=(1, 2))).tolist()
        return {"forecast": errors[0] / size, "seasonal_mean": errors[1] / size} if size else None

    def intervals(self, column: int, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        """Bounds for each step of a series, from the quantiles of its past errors. With too few they are NaN."""
        errors, expected = self._errors(column), self._even(self.expected[:, column], column)
        tried = np.array([_quantiles(errors, step, coverage) for step in range(min(len(expected), errors.shape[1]))])
        bounds = np.full((len(expected), 2), np.nan)
        if known := int((~np.isnan(tried)).all(axis=1).sum()):
            # Beyond what could be tried, errors are taken to grow as a random walk's do.
            steps = np.arange(len(expected))
            bounds = tried[np.minimum(steps, known - 1)] * np.sqrt(np.maximum((steps + 1) / known, 1))[:, None]
        low, high = expected + np.minimum(bounds[:, 0], 0), expected + np.maximum(bounds[:, 1], 0)
        return (np.maximum(low, 0) ** 2, high**2) if self.is_positive[column] else (low, high)

    def covered(self, column: int, coverage: float) -> float | None:
        """The share of past values that lay within intervals from the errors that were known at the time."""
        errors, hits = self._errors(column), []
        arrivals = self.origins[:, None] + np.arange(errors.shape[1])
        for trial in np.unique(np.linspace(0, self.trials - 1, min(self.trials, 60)).astype(int)):
            earlier = np.where(arrivals < self.origins[trial], errors, np.nan)
            for step in np.unique(np.linspace(0, errors.shape[1] - 1, 7).astype(int)):
                low, high = _quantiles(earlier, step, coverage)
                hits += (
                    [] if np.isnan(low + errors[trial, step]) else [min(low, 0) <= errors[trial, step] <= max(high, 0)]
                )
        return float(np.mean(hits)) if hits else None

    def _errors(self, column: int) -> np.ndarray:
        return self._even(self.actual[..., column], column) - self._even(self.predicted[..., column], column)

    def _even(self, values: np.ndarray, column: int) -> np.ndarray:
        """The values on a scale where busy steps and quiet ones err about alike."""
        return np.sqrt(abs(values)) if self.is_positive[column] else values


def look_ahead(series: np.ndarray, is_positive: np.ndarray, calendar: Sequence[int], steps: int) -> Outlook:
    """Forecasts each column of steps x series."""
    count, seasons = len(series), proposed_seasons(series, calendar)
    horizon = min(steps, max(count // 2, 1))
    most = max(min(_MOST_ORIGINS, _MOST_NUMBERS // (horizon * series.shape[1])), 2)
    # An odd stride does not keep meeting the same hour or day.
    stride = 1 if count <= 2 * most else min(count // most, max(horizon // 7, 1)) // 6 * 6 + 1
    origins = np.arange(count - 1, 1, -stride)[:most][::-1]
    smoother, predicted = Smoother.starting(series, is_positive, seasons), []
    levels: deque[np.ndarray] = deque(maxlen=max(min((horizon + 1) // 2, count // 8), 1))
    wanted = set(origins.tolist())
    for step, values in enumerate(series):
        predicted += [smoother.expected(horizon)] if step in wanted else []
        levels.append(smoother.levels())
        smoother.update(values, levels[0])
    season = smoother.season_in_use()
    is_fair = origins >= min(2 * season, count // 2)
    times = origins[is_fair, None] + np.arange(horizon)
    padded = np.vstack([series, np.full((horizon, series.shape[1]), np.nan)])
    latest = times - season * (1 + np.arange(horizon) // season)
    sums = np.zeros((2, *times.shape, series.shape[1]))
    for cycle in range(_CYCLES_IN_THE_MEAN):
        like = padded[np.maximum(latest - cycle * season, -1)]
        sums += [np.nan_to_num(like), ~np.isnan(like)]
    with np.errstate(invalid="ignore"):
        mean = sums[0] / sums[1]
    past = np.reshape(predicted, (-1, horizon, series.shape[1]))[is_fair]
    return Outlook(smoother.expected(steps), season, is_positive, origins[is_fair], padded[times], past, mean)


def _quantiles(errors: np.ndarray, step: int, coverage: float) -> np.ndarray:
    """Of the errors so many steps ahead, joined by those of the nearest steps where they are few."""
    counts = (~np.isnan(errors)).sum(axis=0)
    if counts[step] < _FEWEST_ERRORS:
        return np.full(2, np.nan)
    reach = _ERRORS_WANTED // counts[step] // 2
    near = errors[:, max(step - reach, 0) : step + reach + 1]
    # Forecasts of one step from several origins err together, so there are only as many errors as origins.
    tail = max((1 - coverage) / 2 - coverage / 2 / counts[step], 0)
    return np.nanquantile(near, [tail, 1 - tail])
