"""Robust exponential smoothing with a level, a damped trend and a season, for many series and settings at once.

It is Holt and Winters' method in error-correction form (Hyndman and others, 2008). A series that cannot be negative is
expected at level * exp(trend) * season, and any other at level + trend + season. No parameter is optimised: a grid of
settings runs side by side, and each counts by the likelihood of its recent one-step errors. So a step takes a fixed
time. An outlier updates nothing but the scale of the errors (after Gelper, Fried and Croux, 2010), and NaN is skipped.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from hpctensor.backends.base import slices
from hpctensor.backends.reference import NUMBERS_IN_CACHE
from hpctensor.expectation.calibration import FEWEST_RESIDUALS, RESOLUTION, quantile
from hpctensor.expectation.seasons import LONGEST_SEASON

HISTORY = 4 * LONGEST_SEASON
"""The most steps that a smoother is started from."""

OUTLIER = 3.5
"""The standard deviations beyond which a value is not learned from (Iglewicz and Hoaglin, 1993)."""

LONGEST_BURST = 4
"""So many outliers in a row leave the expectation as it was. More are taken for a change."""

_LEVEL_RATES = 0.02, 0.1, 0.3, 0.6, 0.95
_TRENDS = (0.0, 0.0), (0.01, 1.0), (0.3, 0.9)
"""The share of a change of level that goes into the trend, and the damping: no trend, a steady one, a passing one."""
_SEASON_RATES = 0.08, 0.3
_MEMORY = 60
"""A setting's weight is the normal likelihood of so many errors. Their mean square is taken over as many steps, or
over two of the longest season. It was chosen among 30, 60 and 120 on the series of benchmarks/forecast_totals.py."""
_CYCLES = 3
"""The most cycles that the first states come from: the fewest whose median withstands an outlier."""
_TINY = 1e-150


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
    """Of the errors, in units: the latest, their mean square, their autocovariance at lag 1, and the mean square of
    what that leaves."""
    run: np.ndarray
    """How many outliers have come in a row, with their sign."""
    demand: np.ndarray
    """For each series, the share of steps that are not zero, and the mean of those (Croston, 1972)."""
    peak: np.ndarray
    """For each series, its highest value."""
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
        return cls(
            is_positive,
            settings=np.array(settings).T,
            level=np.array(levels),
            trend=np.array(trends),
            season=np.concatenate(phases, axis=1),
            errors=np.zeros((4, len(settings), len(is_positive))),
            run=np.zeros((len(settings), len(is_positive))),
            demand=np.zeros((2, len(is_positive))),
            peak=np.fmax.reduce(series[: max((1, *seasons))], axis=0, initial=0),
            seen=np.zeros(len(is_positive)),
        )

    @property
    def seasons(self) -> list[int]:
        return sorted({int(length) for length in self.settings[0]} - {1})

    def season_in_use(self, series: np.ndarray | slice = slice(None)) -> int:
        """The length that has the most weight in these series, or 1 for no season."""
        return int(np.bincount(self.settings[0].astype(int), self._weights()[:, series].sum(axis=1)).argmax())

    def expected(self, ahead: int = 1) -> np.ndarray:
        """The value of each series at each of the next steps, as steps x series, or NaN for one that has had none."""
        weights, autocorrelation = self._weights(), self._autocorrelation()
        dampings = np.cumsum(self.settings[5] ** np.arange(1, ahead + 1)[:, None], axis=0)
        expected = np.empty((ahead, len(self.seen)))
        for part in slices(ahead, self.level.size, NUMBERS_IN_CACHE):
            steps = np.arange(ahead)[part, None]
            levels = self._grown(dampings[part, :, None] * self.trend)
            each = self._joined(levels, self._indices(self.season[:, self._phases(steps)]))
            lingering = self.errors[0] * autocorrelation ** (steps[..., None] + 1)
            expected[part] = (weights * self._moved(each, lingering)).sum(axis=1)
        return np.where(self.seen > 0, expected, np.nan)

    def skip(self, steps: int) -> None:
        """Pass over steps with no values, in constant time. A trend is carried no further than it has been seen."""
        self.level = self._grown(np.minimum(steps, self.seen) * self.trend)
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
        is_known = ~np.isnan(values)
        phases = self._phases(0)
        of_phase = self.season[:, phases]
        indices = self._indices(of_phase)
        self.trend *= np.where(is_known, damping, 1)
        level = self._grown(self.trend)
        each = self._joined(level, indices)
        lingered = self._moved(each, self.errors[0] * self._autocorrelation())
        expected = (self._weights() * lingered).sum(axis=0)

        self._count_demand(values)
        unit = self._unit(expected)
        errors = np.where(is_known, (values - np.stack([each, lingered])) / unit, 0)
        limit = self._limit(expected / unit)
        # Outliers that outlast a burst, or come back in every cycle, are a change: each one doubles the limit.
        side = np.sign(errors[0]) * (abs(errors[0]) > limit)
        repeats = np.maximum(side * self.run - LONGEST_BURST + 1, side * of_phase[2]).clip(0, _MEMORY)
        accepted = np.clip(errors[0], -limit * 2**repeats, limit * 2**repeats) * ((side == 0) | (repeats > 0))
        self.run = side * (np.maximum(side * self.run, 0) + 1)

        change = level_rates * accepted * unit / np.where(self.is_positive, np.maximum(indices, 1), 1)
        self.level = level + change
        # Among rare events a level is below one event, and its relative changes are no growth.
        base = np.maximum(level + change / 2, (1 - self.demand[0]) * self.demand[1] + _TINY)
        self.trend += trend_rates * change / np.where(self.is_positive, base, 1)
        # A trend that outruns the data makes outliers of them all, and would grow for ever.
        self.trend[self.run * np.sign(self.trend) < -LONGEST_BURST] = 0
        cycles = np.maximum(self.seen, started_from) // lengths
        rates = np.maximum(season_rates, 1 / (cycles + 1)) * (is_known & (lengths > 1) & (self.steps >= started_from))
        of_phase[:2] += rates * (np.stack([each + accepted * unit, self.level]) - of_phase[:2])
        of_phase[2] = side * (np.maximum(side * of_phase[2], 0) + 1) * (lengths > 1)
        self.season[:, phases] = of_phase

        self._charge(errors, limit, is_known)
        self.errors[0] = accepted
        expected[self.seen == 0] = np.nan
        self.seen += is_known
        self.steps += 1
        return expected

    @property
    def _memory(self) -> float:
        return max(_MEMORY, 2 * self.settings[0].max())

    def _count_demand(self, values: np.ndarray) -> None:
        self.peak = np.fmax(self.peak, values)
        share, size = self.demand
        is_active = self.is_positive & (values > RESOLUTION * size)
        share += ~np.isnan(values) * (is_active - share) / np.minimum(self.seen + 1, self._memory)
        size += np.where(is_active, values - size, 0) / np.clip(share * (self.seen + 1), 1, self._memory)

    def _unit(self, expected: np.ndarray) -> np.ndarray:
        """What divides an error, so that busy steps and quiet ones err alike: for a positive series, as Pearson's."""
        share, size = self.demand
        return np.where(self.is_positive, np.sqrt(abs(expected) + size * (1 - share + RESOLUTION) / 4 + _TINY), 1)

    def _limit(self, expected: np.ndarray) -> np.ndarray:
        """The largest error that is no outlier, in units. There is none until a series has shown its noise."""
        share, size = self.demand
        # In a series that is mostly zero, an event of the usual size is no outlier.
        deviation = np.sqrt(np.maximum(self.errors[1], (share < 1 / 2) * size))
        is_judged = (self._trials() >= FEWEST_RESIDUALS) & (deviation > RESOLUTION**2 * abs(expected))
        return np.where(is_judged, OUTLIER * np.maximum(deviation, RESOLUTION * abs(expected)), np.inf)

    def _charge(self, errors: np.ndarray, limit: np.ndarray, is_known: np.ndarray) -> None:
        """Enter each setting's errors, without and with what lingers of the last one, in the running moments."""
        lengths, started_from = self.settings[:2, :, None]
        # Against a mean of c cycles, the errors of those cycles have the variance 1 - 1/c, and later ones 1 + 1/c.
        cycles = started_from / lengths
        optimism = np.where(self.steps < started_from, np.sqrt((cycles + 1) / np.maximum(cycles - 1, 1)), 1)
        plain, lingered = np.clip(optimism * errors, -limit, limit)
        moments = np.stack([plain**2, plain * np.clip(self.errors[0], -limit, limit), lingered**2])
        self.errors[1:] += is_known / np.clip(self._trials() + 1, 1, self._memory) * (moments - self.errors[1:])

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
        # When a series wakes up, its level and its indices both leap, and their product would count that twice.
        ratios = np.minimum(
            (abs(values) + _TINY) / (abs(levels) + _TINY), (2 * self.peak + _TINY) / (abs(self.level) + _TINY)
        )
        return np.where(self.is_positive, ratios, values - levels)

    def _grown(self, growth: np.ndarray) -> np.ndarray:
        """The level after so much growth, which compounds only up to a doubling and is linear beyond."""
        compounded = np.minimum(growth, np.log(2))
        factor = np.exp(compounded) * (1 + growth - compounded)
        return np.where(self.is_positive, self.level * factor, self.level + growth)

    def _joined(self, levels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return np.where(self.is_positive, levels * indices, levels + indices)

    def _moved(self, values: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """The values plus errors that are in units."""
        moved = values + errors * self._unit(values)
        return np.where(self.is_positive, np.maximum(moved, 0), moved)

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
