"""Exponential smoothing with a level and a season (Holt and Winters), for many series and many settings at once.

Nothing is fitted. Smoothers of several speeds and seasons run side by side, and each counts by its recent errors.
A step takes a fixed time, skips NaN, and is not bent by an outlier.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from hpctensor.expectation.seasons import LONGEST_SEASON

HISTORY = 4 * LONGEST_SEASON
"""The most steps that a smoother is started from."""

_LEVEL_RATES, _SEASON_RATES = (0.01, 0.05, 0.15, 0.4, 0.8), (0.1, 0.35)
_ERRORS_REMEMBERED = 60
_SHARPNESS = 12
_CLIP, _MOST_BEHIND = 4.0, 3.0
_SMALLEST_SEASON, _MOST_GROWTH = 0.01, 1.1
_TINY = 1e-150


@dataclass
class Smoother:
    """Its arrays have a row for each setting, or for each phase of each setting, and a column for each series."""

    is_positive: np.ndarray
    """For each series, whether its season multiplies the level. Otherwise it is added."""
    settings: np.ndarray
    """Three rows: the lengths of the seasons, and the rates of the levels and of the seasons."""
    level: np.ndarray
    """The smoothed values, above the smoothed seasons that they had."""
    season: np.ndarray
    """For each phase, the smoothed values, the smoothed levels that they had, and the latest error."""
    errors: np.ndarray
    """The errors' mean square, their mean size with outliers cut back, the two latest, and the values' recent peak."""
    seen: np.ndarray
    """For each series, how many values it has had."""
    steps: int = 0

    @classmethod
    def starting(cls, series: np.ndarray, is_positive: np.ndarray, seasons: Sequence[int]) -> "Smoother":
        """A smoother that is about to be given these steps x series. Each season starts as its first cycle."""
        settings = [(1, rate, 0.0) for rate in _LEVEL_RATES] + list(product(seasons, _LEVEL_RATES, _SEASON_RATES))
        levels, phases = [], []
        for length, _, _ in settings:
            cycle = series[:length]
            mean = np.nansum(cycle, axis=0) / np.maximum((~np.isnan(cycle)).sum(axis=0), 1)
            levels.append([mean, is_positive])
            phases.append(np.broadcast_arrays(np.where(np.isnan(cycle), mean, cycle), mean, 0.0))
        level, season = np.stack(levels, axis=1), np.concatenate(phases, axis=1)
        errors = np.zeros((5, *level.shape[1:]))
        return cls(is_positive, np.array(settings).T, level, season, errors, np.zeros(len(is_positive)))

    @property
    def seasons(self) -> list[int]:
        return sorted({int(length) for length in self.settings[0]} - {1})

    def season_in_use(self, series: np.ndarray | slice = slice(None)) -> int:
        """The length that has the most weight in these series, or 1 for no season."""
        return int(np.bincount(self.settings[0].astype(int), self._weights()[:, series].sum(axis=1)).argmax())

    def expected(self, ahead: int = 1) -> np.ndarray:
        """The value of each series at each of the next steps. It is NaN for one that has had none."""
        seasons = self._seasons(self.season[:, self._phases(np.arange(ahead)[:, None])])
        mixed = (self._weights() * self._joined(self.levels(), seasons)).sum(axis=1)
        return np.where(self.seen > 0, mixed, np.nan)

    def settled(self) -> np.ndarray:
        """What the slowest smoothers expect of the next step. A lasting change stands out from it for longer."""
        is_slowest = (self.settings[1] == _LEVEL_RATES[0]) & (self.settings[2] <= _SEASON_RATES[0])
        each = self._joined(self.levels(), self._seasons(self.season[:, self._phases(0)]))
        return np.where(self.seen > 0, (self._weights(is_slowest) * each).sum(axis=0), np.nan)

    def update(self, values: np.ndarray, earlier_levels: np.ndarray | None = None) -> np.ndarray:
        """Takes the next step, and returns what was expected of it.

        Given the `levels` of some steps ago, it weighs the settings by how well they forecast so far ahead.
        """
        lengths, level_rates, season_rates = self.settings[:, :, None]
        phases = self._phases(0)
        of_phase = self.season[:, phases]
        levels, seasons = self.levels(), self._seasons(of_phase)
        each = self._joined(levels, seasons)
        weights = self._weights()
        expected = (weights * each).sum(axis=0)
        is_known, has_begun = ~np.isnan(values), self.steps >= lengths
        is_judged = is_known & (self.seen > 0)
        judged = each if earlier_levels is None else self._joined(earlier_levels, seasons)
        # A season that is in its first cycle has seen the answer, so it is charged with the error of the others.
        judged = np.where(has_begun, judged, (weights * judged).sum(axis=0))
        error = np.where(is_judged, values - np.where(has_begun, each, expected), 0)
        unit = np.where(self.is_positive, np.sqrt(abs(expected) + 0.1 * abs(levels).mean(axis=0) + _TINY), 1)
        # What comes where nothing at all was expected would be infinitely far off.
        unit = np.where(self.is_positive, np.fmax(unit, 0.1 * np.sqrt(abs(values))), 1)
        cut = self._cut_back(error, unit, of_phase[2] * (lengths > 1))
        cleaned = np.where(is_known, values - error + cut, 0)
        moves = is_known & has_begun

        rates = np.maximum(level_rates, 1 / (self.seen + 1)) * moves
        self.level += rates * (np.stack([cleaned, seasons]) - self.level)
        rates = np.maximum(season_rates, 1 / (self.seen // lengths + 1)) * (moves & (lengths > 1))
        of_phase[:2] += rates * (np.stack([cleaned, self.levels()]) - of_phase[:2])
        of_phase[2] = error * moves
        self.season[:, phases] = of_phase
        self._charge(np.where(is_judged, abs(values - judged), 0) / unit, abs(cut) / unit, is_judged)
        self.errors[2:4] = error, self.errors[2].copy()
        self.errors[4] = np.fmax(self.errors[4] * (1 - is_known / (20 * self.settings[0].max() + 100)), values)
        expected[self.seen == 0] = np.nan
        self.seen += is_known
        self.steps += 1
        return expected

    def _charge(self, sizes: np.ndarray, cut_sizes: np.ndarray, is_judged: np.ndarray) -> None:
        """Enters each setting's error. What surprised them all says nothing of which is best, and is cut back."""
        usual = self.errors[1].min(axis=0)
        least, limit = sizes.min(axis=0), np.where((self.seen > 3) & (usual > 0), _CLIP * usual, np.inf)
        charged = np.minimum(least, limit) + np.minimum(sizes - least, _MOST_BEHIND * limit)
        # A long season shows its worth only in the steps at which a shorter one fails.
        memory = max(_ERRORS_REMEMBERED, 2 * self.settings[0].max())
        self.errors[0] += is_judged / np.clip(self.seen, 1, memory) * (charged**2 - self.errors[0])
        self.errors[1] += is_judged / np.clip(self.seen / 2, 1, _ERRORS_REMEMBERED / 2) * (cut_sizes - self.errors[1])

    def _cut_back(self, error: np.ndarray, unit: np.ndarray, last_cycle: np.ndarray) -> np.ndarray:
        """A large error counts in full only if it is the third in a row, or came at this phase the last time too."""
        sign = np.sign(error)
        repeated = np.maximum((sign * self.errors[2:4]).min(axis=0), sign * last_cycle)
        limit = np.where(self.seen > 3, np.maximum(_CLIP * self.errors[1] * unit, repeated), np.inf)
        return sign * np.minimum(abs(error), limit)

    def _phases(self, ahead: np.ndarray | int) -> np.ndarray:
        lengths = self.settings[0].astype(int)
        return np.cumsum(lengths) - lengths + (self.steps + ahead) % lengths

    def levels(self) -> np.ndarray:
        values, seasons = self.level
        return np.where(self.is_positive, values / np.maximum(seasons, _TINY), values - seasons)

    def _seasons(self, of_phases: np.ndarray) -> np.ndarray:
        values, levels, _ = of_phases
        ratios = np.maximum((abs(values) + _TINY) / (abs(levels) + _TINY), _SMALLEST_SEASON)
        return np.where(self.is_positive, ratios, values - levels)

    def _joined(self, levels: np.ndarray, seasons: np.ndarray) -> np.ndarray:
        # When a series wakes up, its level and its season both leap, and their product would count that twice.
        return np.where(self.is_positive, np.minimum(levels * seasons, _MOST_GROWTH * self.errors[4]), levels + seasons)

    def _weights(self, among: np.ndarray | bool = True) -> np.ndarray:
        is_ready = among & (self.settings[0] <= max(self.steps, 1))
        sizes = np.where(is_ready[:, None], self.errors[0] + _TINY, np.inf)
        weights = (sizes.min(axis=0) / sizes) ** _SHARPNESS
        return weights / weights.sum(axis=0)


def smoothed(series: np.ndarray, is_positive: np.ndarray, seasons: Sequence[int]) -> tuple[Smoother, np.ndarray]:
    """The smoother after these steps, and what it expected of each."""
    smoother = Smoother.starting(series, is_positive, seasons)
    return smoother, np.array([smoother.update(values) for values in series])
