"""Tests the total of each combination of rows in several modes, such as a host in an hour.

There may be far more combinations than nonzeros. Those that hold something are tested for a rise, given that they do,
and those of which most is expected for a drop, empty or not. They stay shared among the processes.

Under a link that is not linear, empty ones are tested only in small tables. No combination is judged in a bin of time
that lacks most of some component's cells.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hpctensor.analysis.row_measures import RowTotals
from hpctensor.analysis.sampling_noise import FEWEST_DRAWS, Noise, expected_totals, marginal_weights
from hpctensor.backends.hashing import cell_keys
from hpctensor.expectation.calibration import LARGE_SAMPLE, Residuals, heavy_tailed, one_sided, stratified, two_sided
from hpctensor.io.cells import distinct_cells
from hpctensor.observations import Observations, slope_of_mean
from hpctensor.observations.peaks import peaks
from hpctensor.tensor import Entries

MOST_LISTED = 10_000
"""The most combinations in an answer."""


class TestedGroups(NamedTuple):
    coords: Sequence[np.ndarray]
    observed: np.ndarray
    expected: np.ndarray
    p_value: np.ndarray
    tests: float
    """How many combinations there are in all."""


def tested_groups(fitted: Observations, axes: Sequence[int], sequence: tuple[int, np.ndarray] | None) -> TestedGroups:
    """The `MOST_LISTED` combinations of rows in `axes` with the least p-values. Collective.

    `sequence` is the one of the axes that is time, if any, with its expected factor. That replaces the fitted one,
    into which a fit takes part of an anomaly.
    """
    comm, factors = fitted.comm, list(fitted.factors)
    if sequence:
        factors[sequence[0]] = sequence[1]
    groups = _Groups.of(fitted.with_model(factors), axes)
    if sequence is None:
        expected, p_value = groups.p_values(groups.expected, 0.0)
    else:
        # A burst raises its row's weights, and so what is expected at every other time. Later rounds leave it out.
        # Until then those other times look like drops, so the first round sets only rises aside.
        is_ordinary = np.ones(len(groups.observed), bool)
        for is_later in (False, True, True):
            expected, p_value = groups.p_values(*groups.by_own_history(fitted, sequence[0], is_ordinary))
            is_outlier = p_value * groups.count < 1
            if not comm.sum([np.sum(is_outlier == is_ordinary)])[0]:
                break
            is_ordinary = ~(is_outlier & (is_later | (groups.observed > expected)))
        p_value = np.where(groups.are_told(sequence[0]), p_value, np.nan)
    table = np.array([*groups.coords, groups.observed, expected, p_value])
    table = _least(np.hstack(comm.gather(_least(table)) or [table]))
    *coords, observed, expected, p_value = comm.broadcast(table)
    return TestedGroups([index.astype(np.int64) for index in coords], observed, expected, p_value, groups.count)


def _least(table: np.ndarray) -> np.ndarray:
    """The columns whose last entry, a p-value, is least. Ties go to the first combination."""
    table = table[:, ~np.isnan(table[-1])]
    if table.shape[1] > MOST_LISTED:
        table = table[:, table[-1] <= np.partition(table[-1], MOST_LISTED)[MOST_LISTED]]
    return table[:, np.lexsort((*table[-2::-1], table[-1]))[:MOST_LISTED]]


@dataclass(frozen=True)
class _Groups:
    """This process's share of the combinations that are tested. The methods are collective."""

    observations: Observations
    axes: Sequence[int]
    noise: Noise
    coords: Sequence[np.ndarray]
    observed: np.ndarray
    expected: np.ndarray
    """The model's total over the observed cells."""
    cells: np.ndarray
    """How many cells are listed."""
    share: np.ndarray
    """The share of the cells that are observed."""
    bar: float
    """Every combination with a higher `expected` is among them."""

    @classmethod
    def of(cls, observations: Observations, axes: Sequence[int]) -> "_Groups":
        comm, mean = observations.comm, observations.loss.mean
        shape = [len(observations.factors[n]) for n in axes]
        listed = list(observations.listed())
        missing = [(cells, observations.values_at(cells.coords)) for cells in observations.missing()]
        empty, bar = _most_expected(observations, axes)
        places = [tuple(cells.coords[n] for n in axes) for cells, _ in listed + missing] + [empty]

        def added(of_listed: Iterable[np.ndarray], of_missing: Iterable[np.ndarray] = ()) -> Entries:
            values = [*of_listed, *of_missing]
            values += [np.zeros(len(coords[0])) for coords in places[len(values) :]]
            chunks = [Entries(coords, own) for coords, own in zip(places, values, strict=True) if len(own)]
            nothing = Entries((np.zeros(0, np.int64),) * len(axes), np.zeros(0))
            return Entries.join([nothing, *filter(None, distinct_cells(chunks, shape, comm))])

        totals = added(cells.values for cells, _ in listed)
        cells = added(np.ones(len(part)) for part, _ in listed).values
        size = math.prod(float(len(rows)) for n, rows in enumerate(observations.rows) if n not in axes)
        if observations.tensor.absent == "zero":
            expected = expected_totals(observations, axes, totals.coords, int(comm.sum([len(totals)])[0]))
            share = np.ones(len(totals))
            if comm.sum([len(missing)])[0]:
                expected -= added((0 * m for _, m in listed), (mean(m) for _, m in missing)).values
                share -= added((0 * m for _, m in listed), (np.ones(len(m)) for _, m in missing)).values / size
        else:
            expected = added(mean(m) for _, m in listed).values
            share = cells / size
        kept = share > 0
        totals, noise = totals[kept], Noise.of(observations)
        return cls(
            observations, axes, noise, totals.coords, totals.values, expected[kept], cells[kept], share[kept], bar
        )

    @property
    def _is_least_squares(self) -> bool:
        """Whether the model is a mean that may be negative. Its errors do not shrink with the total."""
        return self.observations.loss.models_mean and not self.observations.loss.nonnegative

    @cached_property
    def _margins(self) -> list[RowTotals]:
        return [RowTotals.measured(self.observations, axis, self.noise) for axis in self.axes]

    @cached_property
    def count(self) -> float:
        if self.observations.tensor.absent == "zero":
            return math.prod(float(len(self.observations.rows[n])) for n in self.axes)
        return float(self.observations.comm.sum([len(self.observed)])[0])

    def are_told(self, sequence: int) -> np.ndarray:
        """Whether each combination's time has cells enough to tell every component's weight, as a bin's test asks."""
        place = list(self.axes).index(sequence)
        return np.take(self._margins[place].is_told.all(axis=1), self.coords[place])

    def by_own_history(self, fitted: Observations, sequence: int, is_ordinary: np.ndarray) -> tuple[np.ndarray, Any]:
        """The expected totals, made to add up to the observed ones over each row's ordinary combinations.

        The rows are those of the first axis that is not time. A row for which the model expects too much is scaled
        down. What it expects too little, and one event more, is spread in proportion to the other axes' totals.

        It also returns the least that a rise is measured from. Least squares says little about small totals, and its
        components mix, which makes their weights hard to predict. Under it the least is all of the row's total, spread
        in this way, or the fitted value up to twice the expected.
        """
        comm = self.observations.comm
        own = next(k for k, axis in enumerate(self.axes) if axis != sequence)
        rows = self.coords[own]

        def by_row(values: np.ndarray) -> np.ndarray:
            return comm.sum(np.bincount(rows, values, len(self.observations.factors[self.axes[own]])).astype(float))

        observed = by_row(self.observed * is_ordinary)
        if not self.noise.is_positive:
            shortfall = observed - by_row(self.expected * is_ordinary)
            return self.expected + (shortfall / np.maximum(by_row(self.cells * is_ordinary), 1))[rows] * self.cells, 0.0
        expected = np.maximum(self.expected, 0)
        modelled = self._margins[own].modelled - by_row(expected * ~is_ordinary)
        modelled = np.maximum(modelled, by_row(expected * is_ordinary))
        event = self.noise.size
        spread = self.share.copy()
        for k, index in enumerate(self.coords):
            if k != own:
                totals = np.maximum(self._margins[k].whole, 0) + event
                spread *= (totals / totals.sum())[index]
        scale = np.minimum((observed + event) / (modelled + event), 1)
        expected = expected * scale[rows] + (np.maximum(observed - modelled, 0) + event)[rows] * spread
        if not self._is_least_squares:
            return expected, 0.0
        modelled = self.share * scale[rows] * expected_totals(fitted, self.axes, self.coords, len(rows))
        return expected, np.maximum(observed[rows] * spread, np.minimum(modelled, 2 * expected))

    def p_values(self, expected: np.ndarray, least: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each expected total, and the two-sided p-value. A rise is measured from `least`, if that is higher."""
        noise = self.noise
        if not noise.is_positive:
            residuals = noise.residuals(self.observed, expected, self.cells)
            return expected, stratified(
                two_sided, residuals, self.cells, self._sample(residuals, self.cells), LARGE_SAMPLE
            )
        # A model can expect nothing at all, but the data cannot show a rate below one event in a whole row.
        low = np.maximum(expected, noise.size * min(len(self.observations.rows[n]) for n in self.axes) / self.count)
        high = np.maximum(low, least)
        rise = self._tail(1, np.where(self.observed > 0, self.observed, np.nan), high)
        rise = np.where(self.observed > 0, rise * -np.expm1(-high / noise.size), 1)
        drop = self._tail(-1, np.where(self.expected >= self.bar, self.observed, np.nan), low)
        return low, np.minimum(2 * np.fmin(rise, drop), 1)

    def _tail(self, side: int, observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """The p-values of a rise given that there is any event, for side 1, or of a drop, for side -1."""

        def residuals(totals: np.ndarray) -> Residuals:
            value, variance = self.noise.residuals(totals, expected, self.cells, given_any=side > 0)
            return Residuals(side * value, variance)

        # Half an event turns a mid-p-value into the chance of a total as extreme as this one.
        corrected = np.maximum(observed - side * self.noise.size / 2, observed / 2)
        # Among so many tests a null is used far out in its tail, where its own error counts: so strata are large.
        reference = self._sample(residuals(observed), expected)
        test = heavy_tailed if self._is_least_squares else one_sided
        return stratified(test, residuals(corrected), expected, reference, LARGE_SAMPLE)

    def _sample(self, residuals: Residuals, sizes: np.ndarray) -> tuple[Residuals, np.ndarray]:
        """Those of a sample of the combinations, which does not depend on which process has which."""
        comm = self.observations.comm
        is_known = ~np.isnan(residuals.value)
        stride = max(int(comm.sum([is_known.sum()])[0]) // FEWEST_DRAWS, 1)
        is_drawn = is_known & (cell_keys(self.coords) % np.uint64(stride) == 0)
        value, variance, sizes = np.hstack(comm.allgather(np.array([*residuals, sizes])[:, is_drawn]))
        return Residuals(value, variance), sizes


def _most_expected(observations: Observations, axes: Sequence[int]) -> tuple[tuple[np.ndarray, ...], float]:
    """The combinations whose expected total is above a bar, on the first process, and that bar. Collective.

    They have to be tested though they be empty. The bar admits no more of them than there are listed cells, or than
    `FEWEST_DRAWS`. Under a link that is not linear the totals have no closed form, and so it admits all or none.
    """
    comm = observations.comm
    listed, zeros = observations.counts()
    rows = [observations.rows[n] for n in axes]
    most, slope = max(listed, FEWEST_DRAWS), slope_of_mean(observations.loss)
    none = tuple(np.zeros(0, np.int64) for _ in axes)
    if not zeros:
        return none, -np.inf
    if math.prod(map(len, rows)) <= most:
        every = tuple(index.ravel() for index in np.meshgrid(*rows, indexing="ij"))
        return every if comm.is_root else none, -np.inf
    if slope is None:
        return none, np.inf
    weights = marginal_weights(observations, axes) * slope
    factors = [observations.factors[n] for n in axes]
    mass = abs(weights) @ np.prod(
        [abs(factor[own]).sum(axis=0) for factor, own in zip(factors, rows, strict=True)], axis=0
    )
    return peaks(factors, weights, rows, abs, mass / most) if comm.is_root else none, mass / most
