"""Robust exponential smoothing with a level, a damped trend and a season, for many series and settings at once.

It is Holt and Winters' method in error-correction form (Hyndman and others, 2008). A series that cannot be negative is
expected at level * exp(trend) * season, and any other at level + trend + season. No parameter is optimised: a grid of
settings runs side by side, and each counts by the likelihood of its recent one-step errors. So a step takes a fixed
time. Large errors are clipped before they update anything (Gelper, Fried and Croux, 2010), and NaN is skipped.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from hpctensor.expectation.calibration import FEWEST_RESIDUALS, RESOLUTION, quantile
from hpctensor.expectation.seasons import LONGEST_SEASON

HISTORY = 4 * LONGEST_SEASON
"""The most steps that a smoother is started from."""

OUTLIER = 3.5
"""The standard deviations beyond which a value is not learned from (Iglewicz and Hoaglin, 1993)."""

LONGEST_BURST = 4
"""So many outliers in a row leave the expectation as it was. More are taken for a change."""

_LEVEL_RATES = 0.02, 0.1, 0.3, 0.6, 0.95
_TRENDS = (0.0, 0.0), (0.01, 1.0), (0.15, 0.9)
"""The share of a change of level that goes into the trend, and the damping: no trend, a steady one, a passing one."""
_SEASON_RATES = 0.08, 0.3
_MEMORY = 60
"""A setting's weight is the normal likelihood of so many errors. Their mean square is taken over as many steps, or
over two of the longest season. It was chosen among 30, 60 and 120 on the series of benchmarks/forecast_totals.py."""
_CYCLES = 3
"""The most cycles that the first states come from: the fewest whose median withstands an outlier."""
_TINY = 1e-150


def stabilized(values: np.ndarray, is_positive: np.ndarray | bool) -> np.ndarray:
    """The values on a scale where busy steps and quiet ones err about alike: the square root, for positive series."""
    return np.where(is_positive, np.sqrt(abs(values)), values)


@dataclass
class Smoother:
    """Its arrays have a row for each setting, or for each phase of each setting, and a column for each series."""

    is_positive: np.ndarray
    """For each series, whether trend and season multiply the level. Otherwise they are added."""
    settings: np.ndarray
    """Six rows: the season's length, the steps that it was started from, the rates of level, trend and season, and
    the damping."""
    level: np.ndarray
    trend: np.ndarray
    season: np.ndarray
    """For each phase, the smoothed values, the smoothed levels that they had, and its own `run`."""
    errors: np.ndarray
    """Of the stabilized errors: the latest, their mean square, their autocovariance at lag 1, and the mean square of
    what that leaves."""
    run: np.ndarray
    """How many outliers have come in a row, with their sign."""
    seen: np.ndarray
    """For each series, how many values it has had."""
    steps: int = 0

    @classmethod
    def starting(cls, series: np.ndarray, is_positive: np.ndarray, seasons: Sequence[int]) -> "Smoother":
        """A smoother that is about to be given these steps x series, with its first states from the first of them."""
        settings, levels, trends, phases = [], [], [], []
        for length in (1, *seasons):
            is_seasonal = length > 1
            period = length if is_seasonal else FEWEST_RESIDUALS
            head = series[: period * np.clip(len(series) // (2 * period), 1, _CYCLES)]
            start = _first_states(head, is_positive, period, is_seasonal)
            season_rates = _SEASON_RATES if is_seasonal else [0.0]
            for rate, (share, damping), season_rate in product(_LEVEL_RATES, _TRENDS, season_rates):
                level, trend, season = start[bool(share)]
                settings.append((length, len(head) * is_seasonal, rate, share, season_rate, damping))
                levels.append(level)
                trends.append(trend)
                phases.append(season)
        errors = np.zeros((4, len(settings), len(is_positive)))
        season = np.concatenate(phases, axis=1)
        seen = np.zeros(len(is_positive))
        return cls(
            is_positive,
            np.array(settings).T,
            np.array(levels),
            np.array(trends),
            season,
            errors,
            errors[0].copy(),
            seen,
        )

    @property
    def seasons(self) -> list[int]:
        return sorted({int(length) for length in self.settings[0]} - {1})

    def season_in_use(self, series: np.ndarray | slice = slice(None)) -> int:
        """The length that has the most weight in these series, or 1 for no season."""
        return int(np.bincount(self.settings[0].astype(int), self._weights()[:, series].sum(axis=1)).argmax())

    def expected(self, ahead: int = 1) -> np.ndarray:
        """The value of each series at each of the next steps, as steps x series, or NaN for one that has had none."""
        steps = np.arange(ahead)[:, None]
        growth = np.cumsum(self.settings[5] ** (steps + 1), axis=0)[..., None] * self.trend
        seasons = self._indices(self.season[:, self._phases(steps)])
        each = self._joined(self._grown(growth), seasons)
        lingering = self.errors[0] * self._autocorrelation() ** (steps[..., None] + 1)
        mixed = (self._weights() * self._moved(each, lingering)).sum(axis=1)
        return np.where(self.seen > 0, mixed, np.nan)

    def skip(self, steps: int) -> None:
        """Pass over steps that have no values, in a time that does not grow with their number."""
        self.level = self._grown(steps * self.trend)
        self.errors[0] = 0
        self.steps += steps

    def settled(self) -> np.ndarray:
        """What the slowest settings with no trend expect of the next step. A lasting change stands out for longer."""
        is_slowest = (self.settings[2] == _LEVEL_RATES[0]) & (self.settings[3] == 0)
        each = self._joined(self.level, self._indices(self.season[:, self._phases(0)]))
        return np.where(self.seen > 0, (self._weights(is_slowest) * each).sum(axis=0), np.nan)

    def update(self, values: np.ndarray) -> np.ndarray:
        """Take the next step's values, and return what was expected of them."""
        lengths, started_from, level_rates, trend_rates, season_rates, damping = self.settings[:, :, None]
        phases = self._phases(0)
        of_phase = self.season[:, phases]
        indices = self._indices(of_phase)
        self.trend *= np.where(np.isnan(values), 1, damping)
        level = self._grown(self.trend)
        each = self._joined(level, indices)
        weights = self._weights()
        lingering = self.errors[0] * self._autocorrelation()
        expected = (weights * self._moved(each, lingering)).sum(axis=0)

        is_known = ~np.isnan(values)
        is_fair = self.steps >= started_from
        observed = stabilized(values, self.is_positive)
        error = np.where(is_known, observed - stabilized(each, self.is_positive), 0)
        limit = self._limit(observed)
        # Outliers that outlast a burst, or come back in every cycle, are a change: each one doubles the limit.
        side = np.sign(error) * (abs(error) > limit)
        repeats = np.maximum(side * self.run - LONGEST_BURST + 1, side * of_phase[2]).clip(0, _MEMORY)
        clipped = np.clip(error, -limit * 2**repeats, limit * 2**repeats)
        self.run = side * (np.maximum(side * self.run, 0) + 1)
        cleaned = self._moved(each, clipped)

        change = level_rates * (cleaned - each) / np.where(self.is_positive, np.maximum(indices, 1), 1)
        self.level = level + change
        self.trend += trend_rates * change / np.where(self.is_positive, level + change / 2 + _TINY, 1)
        cycles = np.maximum(self.seen, started_from) // lengths
        rates = np.maximum(season_rates, 1 / (cycles + 1)) * (is_known & (lengths > 1) & is_fair)
        of_phase[:2] += rates * (np.stack([cleaned, self.level]) - of_phase[:2])
        of_phase[2] = side * (np.maximum(side * of_phase[2], 0) + 1) * (lengths > 1)
        self.season[:, phases] = of_phase

        # Against a mean of c cycles, the errors of those cycles have the variance 1 - 1/c, and later ones 1 + 1/c.
        cycles = started_from / lengths
        optimism = np.where(is_fair, 1, np.sqrt((cycles + 1) / np.maximum(cycles - 1, 1)))
        charged = np.clip(optimism * np.stack([error, error - lingering]), -limit, limit)
        latest = np.clip(self.errors[0], -limit, limit)
        moments = np.stack([charged[0] ** 2, charged[0] * latest, charged[1] ** 2])
        memory = max(_MEMORY, 2 * lengths.max())
        self.errors[1:] += is_known / np.clip(self._trials() + 1, 1, memory) * (moments - self.errors[1:])
        self.errors[0] = clipped
        expected[self.seen == 0] = np.nan
        self.seen += is_known
        self.steps += 1
        return expected

    def _limit(self, observed: np.ndarray) -> np.ndarray:
        """The largest stabilized error that counts in full. There is none until a series has shown its noise."""
        deviation = np.sqrt(self.errors[1])
        is_judged = (self._trials() >= FEWEST_RESIDUALS) & (deviation > RESOLUTION**2 * abs(observed))
        return np.where(is_judged, OUTLIER * np.fmax(deviation, RESOLUTION * abs(observed)), np.inf)

    def _trials(self) -> np.ndarray:
        """How many errors each setting has been judged by. A season that starts from one cycle has none in it."""
        lengths, started_from = self.settings[:2, :, None]
        return np.minimum(self.seen, self.steps - lengths * (started_from <= lengths))

    def _phases(self, ahead: np.ndarray | int) -> np.ndarray:
        lengths = self.settings[0].astype(int)
        return np.cumsum(lengths) - lengths + (self.steps + ahead) % lengths

    def _indices(self, of_phases: np.ndarray) -> np.ndarray:
        """The seasonal indices. As ratios of sums, they learn little from steps at which the level was low."""
        values, levels, _ = of_phases
        return np.where(self.is_positive, (abs(values) + _TINY) / (abs(levels) + _TINY), values - levels)

    def _grown(self, growth: np.ndarray) -> np.ndarray:
        """The level after so much growth, which compounds only up to a doubling and is linear beyond."""
        compounded = np.minimum(growth, np.log(2))
        factor = np.exp(compounded) * (1 + growth - compounded)
        return np.where(self.is_positive, self.level * factor, self.level + growth)

    def _joined(self, levels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return np.where(self.is_positive, levels * indices, levels + indices)

    def _moved(self, values: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """The values plus errors that are on the stabilized scale."""
        moved = stabilized(values, self.is_positive) + errors
        return np.where(self.is_positive, np.square(np.maximum(moved, 0)), moved)

    def _autocorrelation(self) -> np.ndarray:
        """The share of an error that lasts into the next step (Taylor, 2003), so that the level need not chase it."""
        return np.clip(self.errors[2] / (self.errors[1] + _TINY), 0, max(_LEVEL_RATES))

    def _weights(self, among: np.ndarray | bool = True) -> np.ndarray:
        lengths, started_from = self.settings[:2, :, None]
        is_ready = (self._trials() > 0) | (lengths < started_from) | (lengths == 1)
        squares = np.where(is_ready & np.reshape(among, (-1, 1)), self.errors[3] + _TINY, np.inf)
        weights = (squares.min(axis=0) / squares) ** (_MEMORY / 2)
        return weights / weights.sum(axis=0)


def _first_states(
    head: np.ndarray, is_positive: np.ndarray, period: int, is_seasonal: bool
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The level, trend and season before the first step, by classical decomposition: without a trend, and with one.

    `head` holds whole cycles of this period, or part of one. The trend is the median change over a cycle.
    """
    cycles = np.pad(head, ((0, -len(head) % period), (0, 0)), constant_values=np.nan).reshape(-1, period, head.shape[1])
    with np.errstate(all="ignore"):
        logs = np.where(is_positive, np.log(np.where(cycles > 0, cycles, np.nan)), cycles)
    slope = np.nan_to_num(quantile(np.diff(logs, axis=0).reshape(-1, head.shape[1]), 0.5)) / period
    growth = slope * (1 + np.arange(len(cycles) * period)).reshape(-1, period, 1)
    detrended = np.where(is_positive, cycles * np.exp(-growth * is_positive), cycles - growth)
    states = []
    for trend, values in ((0 * slope, cycles), (slope, detrended)):
        profile = quantile(values, 0.5)
        level = np.nansum(profile, axis=0) / np.maximum(np.count_nonzero(~np.isnan(profile), axis=0), 1)
        profile = np.where(np.isnan(profile), level, profile) if is_seasonal else level[None]
        states.append((level, trend, np.array(np.broadcast_arrays(profile, level, 0.0))))
    return states


def smoothed(series: np.ndarray, is_positive: np.ndarray, seasons: Sequence[int]) -> tuple[Smoother, np.ndarray]:
    """The smoother after these steps x series, and what it expected of each step from those before."""
    smoother = Smoother.starting(series, is_positive, seasons)
    return smoother, np.array([smoother.update(values) for values in series])
