"""Tests each slice against what the slices before it led one to expect.

A slice gives several statistics (`expectation.slice_causes.Kind`). Exponential smoothing predicts each, and the
prediction's error is tested against an empirical null of the recent errors (`expectation.calibration`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, stdtr

from hpctensor.config.modes import Bins
from hpctensor.expectation.calibration import (
    BULK,
    FEWEST_RESIDUALS,
    RESOLUTION,
    EmpiricalNull,
    Residuals,
    combined,
    misfit_residuals,
    normal_score,
    total_residuals,
)
from hpctensor.expectation.seasons import calendar_seasons, proposed_seasons
from hpctensor.expectation.slice_causes import NOTABLE, Kind, Statistics
from hpctensor.expectation.smoothing import HISTORY, Smoother, smoothed
from hpctensor.expectation.timeline import MEAN_MONTH, Timeline
from hpctensor.labels import Labels
from hpctensor.streaming.log import SliceLog
from hpctensor.streaming.measures import Measures
from hpctensor.streaming.warmup import label_array

_REFERENCE = 200
"""The slices whose residuals give the null. The quantile that it is matched at then has 30 beyond it."""
_STRATUM = 20
"""The fewest slices of about one size that give a null of their own. Three then lie beyond its quantile."""
_EFFICIENCY = 0.5
"""The degrees of freedom that each residual adds to a null. Each tail is estimated from its own half of them."""
_ORDINARY = 4.0
"""The normal score up to which a slice has full weight in the update. Chance exceeds it once in 30,000 slices."""
_LEAST_WEIGHT = 1e-11
"""Above 0, since a pattern that comes where nothing was expected has to be learned some time."""
_LONGEST_BETWEEN_SEARCHES = 1024
_FAMILIES = (Kind.COMPONENT,), (Kind.TOTAL,), (Kind.MISFIT, Kind.CELL), (Kind.ROW_TOTAL, Kind.ROW_CELLS)
"""They share the false alarms equally."""


class Observation(NamedTuple):
    """What the tests of a slice need. The log has the same for all slices, along a first axis."""

    statistics: np.ndarray
    """Components and totals are for an exposure of 1, and the two misfits are logarithms."""
    exposures: np.ndarray
    """For each component and each total."""
    listed: np.ndarray
    """Each tensor's listed cells."""


class TestResult(NamedTuple):
    """What the tests of one slice found."""

    score: float
    """The normal score of the slice's p-value, or 0 if nothing could be tested."""
    cause: int
    """The statistic with the least p-value, or -1."""
    expected: np.ndarray
    """Each statistic's expectation."""
    p_values: np.ndarray
    lasting_misfit: float = np.nan
    """The highest normal score of a tensor's misfit against its long-run level."""
    weight: float = 1.0
    """The weight that the slice should have in the update. It is below 1 for an outlier."""


@dataclass
class DetectorState:
    """What the detector has learned from the log."""

    smoother: Smoother
    reference: Residuals
    """Those of the latest slices, each against a prediction that had not seen it."""
    sizes: np.ndarray
    """For the same slices, what was expected of each component and each total."""
    is_count: np.ndarray
    """For each component and each total, whether it counts events, and so has at least Poisson's noise."""
    every: str | float | None
    """The width of a slice, given or inferred from the labels. None if those lie on no grid."""
    seasons: tuple[int, int] = (1, 1)
    """At the latest search, the length of the shortest season that divides the main one, and the main one's."""


class AnomalyDetector:
    """Its methods are local. Every process keeps the same state, up to rounding."""

    def __init__(self, layout: Statistics, log: SliceLog, every: str | None, is_least_squares: bool) -> None:
        """`every` is the width of a slice, if the configuration gives one. The flag is about the first tensor,
        and holds under Huber's loss too.
        """
        self.layout = layout
        self.state: DetectorState | None = None
        """With None, the next test starts from the log."""
        self._log = log
        self._every = every
        self._is_least_squares = is_least_squares
        self._amounts = layout.of(Kind.COMPONENT, Kind.TOTAL)

    def observe(self, activities: np.ndarray, measures: Sequence[Measures], lengths: np.ndarray) -> Observation:
        """Returns a slice's statistics. `lengths` has for each tensor the slice's length over the nominal one."""
        total, exposure, listed, deviance, size = np.array(
            [(each.total, each.exposure, each.listed, each.deviance, each.size) for each in measures], float
        ).T
        # One event's worth is added, since the deviances of small counts move in leaps.
        worst = [each.worst_cells[0].deviance + each.is_count if each.worst_cells else np.nan for each in measures]
        exposures = np.concatenate([np.full(len(activities), lengths[0]), exposure * lengths])
        with np.errstate(all="ignore"):
            # An exact fit leaves only rounding error, which is no anomaly.
            negligible = RESOLUTION**2 * size / listed
            statistics = np.concatenate(
                [
                    np.concatenate([activities, total]) / exposures,
                    np.log(np.maximum(deviance / listed, negligible)),
                    np.log(np.maximum(worst, 10 * negligible)),
                    [each.row_total.score for each in measures],
                    [each.row_cells.score for each in measures],
                ]
            )
        return Observation(np.where(np.isfinite(statistics), statistics, np.nan), exposures, listed)

    def untested(self) -> TestResult:
        """Returns the result for a slice of the warm-up."""
        unknown = np.full(len(self.layout.kinds), np.nan)
        return TestResult(0.0, -1, unknown, unknown)

    def test(self, label: Any, new: Observation, limits: np.ndarray) -> TestResult:
        """Tests the slice that follows those of the log, and learns from it.

        `limits` are 2 x tensors: the least and the most of its exposure that the slice may really have had.
        """
        state = self._current_state(new)
        if gap := self._gap_before(label, state.every):
            state.smoother.skip(gap)
        settled = state.smoother.settled()
        expected = state.smoother.update(new.statistics)
        if (limits != 1).any():
            new, expected = self._within(limits, new, expected)
        residuals = self._residuals(new, expected, state)
        null = EmpiricalNull.fit(self._with_drops(self._reference_for(expected[self._amounts], state)))
        both_sides = self._with_drops(residuals)
        p_values = self._p_values(null, both_sides)
        # A row has to stand out from the slice's other rows, and not only from the extreme rows of the past.
        rows = self.layout.of(Kind.ROW_TOTAL, Kind.ROW_CELLS)
        p_values[rows] = np.maximum(p_values[rows], np.exp(-new.statistics[rows]))
        p_value, cause = combined(*(p_values[self.layout.of(*kinds)] for kinds in _FAMILIES))
        # A row that would be notable by itself says more than the slice's sums and misfits do.
        of_rows = np.nan_to_num(p_values[rows], nan=1.0)
        if of_rows.min() * len(of_rows) * len(_FAMILIES) < ndtr(-NOTABLE):
            cause = rows.start + of_rows.argmin()

        from_settled = both_sides._replace(value=both_sides.value.copy())
        misfits = self.layout.of(Kind.MISFIT)
        from_settled.value[misfits] = new.statistics[misfits] - settled[misfits]
        lasting_misfit = float(np.fmax.reduce(null.scores(from_settled)[misfits]))
        weight = self._weight(both_sides.value - null.limit(_ORDINARY, both_sides.variance), state)

        state.reference = Residuals(
            *(np.vstack([past[1 - _REFERENCE :], own]) for past, own in zip(state.reference, residuals, strict=True))
        )
        state.sizes = np.vstack([state.sizes[1 - _REFERENCE :], expected[self._amounts]])
        return TestResult(float(normal_score(p_value)), int(cause), expected, p_values, lasting_misfit, weight)

    def _within(self, limits: np.ndarray, new: Observation, expected: np.ndarray) -> tuple[Observation, np.ndarray]:
        """Moves each expected amount towards the observed one, as far as the limits of the exposure allow.

        A slice that may lack much of its events has the shape of only a part, so that and its rows' totals go untested.
        """
        tensors = self.layout.tensor_of(np.arange(len(expected)))
        low, high = np.sort(limits[:, tensors] * expected, axis=0)
        is_amount = (self.layout.kinds <= Kind.TOTAL) & ~np.isnan(new.statistics)
        is_untested = np.isin(self.layout.kinds, [Kind.MISFIT, Kind.ROW_TOTAL]) & (limits[0, tensors] < BULK)
        new = new._replace(statistics=np.where(is_untested, np.nan, new.statistics))
        return new, np.where(is_amount, np.clip(new.statistics, low, high), expected)

    def _residuals(self, observed: Observation, expected: np.ndarray, state: DetectorState) -> Residuals:
        """Returns the errors of the expectations of one slice or many, with their sampling variances."""
        layout = self.layout
        amounts = self._amounts
        value = observed.statistics - expected
        variance = np.full_like(value, RESOLUTION**2)
        is_positive = state.smoother.is_positive[amounts]
        totals = observed.statistics[..., amounts] * observed.exposures
        means = expected[..., amounts] * observed.exposures
        components = layout.of(Kind.COMPONENT)
        typical = abs(means[..., components]).mean(axis=-1, keepdims=True)
        # Components overlap, so each is seen against a background of the others, whose noise it shares.
        totals[..., components] += typical
        means[..., components] += typical
        value[..., amounts], variance[..., amounts] = total_residuals(totals, means, is_positive, state.is_count)
        if self._is_least_squares:
            # A component's weight is a projection of the slice, so it is no noisier than the noisiest cell.
            noise = np.sqrt(np.exp(expected[..., layout.of(Kind.CELL)][..., :1]))
            value[..., components] = (totals - means)[..., components] / np.maximum(noise, RESOLUTION * typical)
            variance[..., components] = 1
        else:
            variance[..., components] += np.square(RESOLUTION * typical) * ~is_positive[components]

        # The largest of n chi-squares has the relative variance of one with about log(n)^2 degrees of freedom.
        listed = np.maximum(observed.listed, 1)
        freedom = np.concatenate([listed, np.square(1 + np.log(listed))], axis=-1)
        misfits = layout.of(Kind.MISFIT, Kind.CELL)
        ratios = np.exp(np.minimum(value[..., misfits], np.log(np.finfo(float).max) / 2))
        value[..., misfits], variance[..., misfits] = misfit_residuals(ratios, np.ones(1), freedom)
        return Residuals(value, variance)

    def _reference_for(self, sizes: np.ndarray, state: DetectorState) -> Residuals:
        """Returns the reference, in which an amount keeps only the slices within a factor of 2 of the expected size.

        Quiet slices and busy ones vary differently. An amount that has too few such slices keeps the others too. But
        a component never keeps those in which it was much smaller, since its background damped its errors there.
        """
        is_smaller = 2 * state.sizes < sizes
        is_like = ~is_smaller & (state.sizes <= 2 * sizes)
        is_component = self.layout.kinds[self._amounts] == Kind.COMPONENT
        is_dropped = np.where(is_like.sum(axis=0) >= _STRATUM, ~is_like, is_smaller & is_component)
        value = state.reference.value.copy()
        value[:, self._amounts][is_dropped & state.smoother.is_positive[self._amounts]] = np.nan
        return Residuals(value, state.reference.variance)

    def _with_drops(self, residuals: Residuals) -> Residuals:
        """Appends the negated residuals of the components and totals, which are tested on both sides."""
        drops = residuals.at((..., self._amounts)).negated()
        return Residuals(*(np.concatenate(pair, axis=-1) for pair in zip(residuals, drops, strict=True)))

    def _p_values(self, null: EmpiricalNull, both_sides: Residuals) -> np.ndarray:
        """Returns each statistic's p-value. Student's t allows for the null's being an estimate."""
        tails = stdtr(_EFFICIENCY * null.count, -null.scores(both_sides))
        p_values = tails[: len(self.layout.kinds)]
        of_drops = tails[len(self.layout.kinds) :]
        p_values[self._amounts] = np.minimum(2 * np.minimum(p_values[self._amounts], of_drops), 1)
        return p_values

    def _weight(self, beyond_ordinary: np.ndarray, state: DetectorState) -> float:
        """Returns the share of a slice that would have had its totals and misfits within the ordinary.

        The residuals of both are logarithms of ratios.
        """
        totals = self.layout.of(Kind.TOTAL)
        logs = (
            *beyond_ordinary[totals][state.smoother.is_positive[totals]],
            *beyond_ordinary[self.layout.of(Kind.MISFIT)],
        )
        return max(float(np.exp(-np.fmax.reduce([0.0, *logs]))), _LEAST_WEIGHT)

    def _gap_before(self, label: Any, every: str | float | None) -> int:
        """Returns how many bins lie between the latest slice and the one with this label."""
        if every is None or not len(self._log):
            return 0
        return max(_bins_between(self._log.labels[-1], label, every) - 1, 0)

    def _current_state(self, new: Observation) -> DetectorState:
        """Returns the state, after a search for seasons if one is due. Searches come ever more rarely."""
        state = self.state
        count = len(self._log)
        if state is not None:
            interval = min(2 ** max(count.bit_length() - 3, 0), _LONGEST_BETWEEN_SEARCHES)
            likely = _calendar_seasons(state.every) or [7 * length for length in state.smoother.seasons]
            has_turned = (new.statistics[state.smoother.is_positive] < 0).any()
            if count % interval and state.smoother.steps not in likely and not has_turned:
                return state
        self.state = state = self._searched(state, new)
        main = state.smoother.season_in_use(self._amounts)
        state.seasons = min((length for length in state.smoother.seasons if main % length == 0), default=1), main
        return state

    def _searched(self, state: DetectorState | None, new: Observation) -> DetectorState:
        """Returns the state if it still suits the log, and else a new one that has learned from the log."""
        past, bins, every = self._history(new)
        on_grid = np.full((bins[-1] + 1, len(self.layout.kinds)), np.nan)
        on_grid[bins] = past.statistics
        seasons = set(proposed_seasons(on_grid[:, self._amounts], calendar_seasons(every)))
        is_positive = np.zeros(len(self.layout.kinds), bool)
        is_positive[self._amounts] = ~(np.vstack([past.statistics, new.statistics])[:, self._amounts] < 0).any(axis=0)
        totals = (past.statistics[:, self._amounts] * past.exposures)[:, self.layout.of(Kind.TOTAL)]
        are_whole = ~(abs(totals - np.rint(totals)) > RESOLUTION**3 * abs(totals)).any(axis=0)
        is_count = np.append([are_whole[0]] * self.layout.rank, are_whole) & is_positive[self._amounts]
        if state is not None:
            is_same = (is_positive == state.smoother.is_positive).all() and (is_count == state.is_count).all()
            if is_same and every == state.every and seasons <= set(state.smoother.seasons):
                return state
            seasons.add(state.smoother.season_in_use())

        if len(self._log):
            smoother, expected = smoothed(on_grid, is_positive, sorted(seasons - {1}))
        else:
            smoother = Smoother.starting(on_grid, is_positive, [])
            expected = on_grid
        expected = expected[bins]
        # The warm-up was fitted to its slices, and will fit no later one so closely.
        expected[np.flatnonzero(np.isnan(self._log.series.cause[-len(bins) :])), self._amounts.stop :] = np.nan
        # The smoother's first states come from the first bins, whose errors are therefore too small.
        unseen = np.flatnonzero(bins >= max(smoother.settings[1].max(), FEWEST_RESIDUALS))[-_REFERENCE:]
        sizes = expected[unseen, self._amounts]
        new_state = DetectorState(smoother, Residuals(sizes, sizes), sizes, is_count, every)
        new_state.reference = self._residuals(past, expected, new_state).at(unseen)
        if state is not None and len(unseen) < _STRATUM:
            # Too few are left, so the errors of the smoother so far stand in, but for those on another scale.
            value = np.where(is_positive == state.smoother.is_positive, state.reference.value, np.nan)
            new_state.reference = Residuals(value, state.reference.variance).at(slice(-2 * _STRATUM, None))
            new_state.sizes = state.sizes[-2 * _STRATUM :]
        return new_state

    def _history(self, new: Observation) -> tuple[Observation, np.ndarray, str | float | None]:
        """Returns the slices of the latest `HISTORY` bins, the bin of each from 0, and the bins' width."""
        if not len(self._log):
            return Observation(*(each[None] for each in new)), np.zeros(1, int), self._every
        labels = self._log.labels[-HISTORY:]
        array = label_array(labels)
        timeline = Timeline.of(array, self._every) if len(array) > 1 and Labels(array).kind() != "text" else None
        positions = timeline.positions if timeline else np.arange(len(labels))
        positions = positions[positions > positions[-1] - HISTORY]
        series = self._log.series
        past = Observation(*(each[-len(positions) :] for each in (series.statistics, series.exposures, series.listed)))
        return past, positions - positions[0], timeline.every if timeline else self._every


_calendar_seasons = cache(calendar_seasons)


def _bins_between(earlier: Any, later: Any, every: str | float) -> int:
    """Returns the whole number of bins from one label to another, or 1 if they are not of the bins' kind."""
    if isinstance(every, str) != isinstance(later, str):
        return 1
    if not isinstance(every, str):
        return round((later - earlier) / every)
    try:
        seconds = (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds()
    except (TypeError, ValueError):
        return 1
    return round(seconds / _nominal_seconds(every))


@cache
def _nominal_seconds(every: str) -> float:
    bins = Bins.model_validate({"every": every})
    return bins.seconds or bins.months * MEAN_MONTH
