"""A mode of a model as a sequence in time: where its rows lie, how long they last, and what to expect of each."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpctensor.analysis.row_measures import RowTotals, is_nonnegative, mean_gram, sizes_of
from hpctensor.config.modes import Mode
from hpctensor.expectation.calibration import BULK, FEWEST_RESIDUALS, quantile
from hpctensor.expectation.decomposition import Expectation, leave_one_out, stabilized
from hpctensor.expectation.seasons import calendar_seasons, proposed_seasons
from hpctensor.expectation.smoothing import HISTORY
from hpctensor.expectation.timeline import PEAK_RATE, Timeline
from hpctensor.io.models.fitted import FittedModel
from hpctensor.labels import Labels
from hpctensor.objective.losses import Loss
from hpctensor.observations import slope_of_mean
from hpctensor.parallel.communicator import Communicator
from hpctensor.times import ISO_TIME, read_time

_ALIKE = 1 / 2
"""Rows are alike if the bulk of them differ from their median by less than this share of it."""


def bins_of(model: FittedModel, mode: str) -> Mode | None:
    """The keys by which a table's column was made into the mode, if one was."""
    return next((own for source in model.settings.tensors.values() if (own := source.table_modes.get(mode))), None)


def timeline_of(model: FittedModel, mode: str) -> Timeline | None:
    """None for a mode of text, for a part of the calendar, and for labels that fit no regular grid."""
    labels, bins = model.labels[mode], bins_of(model, mode)
    if not (labels.kind() == "numbers" or are_times(labels)) or (bins and bins.part):
        return None
    every = model.time.every if model.time and model.time.mode == mode else None
    return Timeline.of(labels.gather(), every or (bins.every if bins else None))


def exposure_of(model: FittedModel, tensor: str, mode: str, timeline: Timeline, positions: np.ndarray) -> np.ndarray:
    """The relative length of each of these bins, where the tensor's cells add up what happened in them; or else 1."""
    source = model.settings.tensors[tensor]
    bins = source.table_modes.get(mode)
    if bins and bins.is_time and source.statistic[0] in ("count", "sum"):
        return timeline.exposure(positions, source.timezone)
    return np.ones(len(positions))


class Exposure(NamedTuple):
    """How much of an ordinary bin's events each row of a mode can be expected to hold."""

    length: np.ndarray
    least: np.ndarray
    most: np.ndarray
    """The limits, where the length does not settle it: the hour that the clocks repeat may or may not be busy."""

    @classmethod
    def of(cls, model: FittedModel, tensor: str, mode: str, timeline: Timeline | None) -> "Exposure":
        if timeline is None:
            return cls(*np.ones((3, len(model.labels[mode]))))
        length = exposure_of(model, tensor, mode, timeline, timeline.positions)
        nominal = length if timeline.into_month is not None else 1
        least = np.minimum(length, nominal)
        fitted = model.fitted_to(tensor)
        span = fitted.spans[model.modes[tensor].index(mode)]
        if model.time and model.time.mode == mode:
            for row, uncovered in zip((span[0], span[-1]), fitted.uncovered, strict=True):
                least[row] *= max(1 - PEAK_RATE * uncovered, 0)
        return cls(length, least, np.maximum(length, nominal))

    def rates(self, totals: np.ndarray) -> np.ndarray:
        """The totals for bins of the nominal length."""
        return totals / np.where(self.length > 0, self.length, 1)

    def likeliest(self, totals: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """The exposure within the limits that brings these expected rates nearest to the totals."""
        with np.errstate(all="ignore"):
            return np.clip(np.nan_to_num(totals / rates, nan=1), self.least, self.most)


class Activities(NamedTuple):
    """A mode's factor in the units of the data: each component in the tensor of which it has the largest share."""

    factor: np.ndarray
    is_positive: bool
    """Whether the data and the components are all nonnegative."""
    sizes: np.ndarray
    """What an entry of 1 adds to a row's total if so, or else to its norm."""
    values: np.ndarray
    """Their product, rows x rank. It is NaN where too few cells are observed to tell."""
    sources: np.ndarray
    """For each component, the number of its tensor."""
    cosines: np.ndarray
    """Between the components' slices, in the mean over the tensors."""

    @classmethod
    def of(cls, model: FittedModel, mode: str, tensors: list[str], totals: list[RowTotals]) -> "Activities":
        factor = model.factors[mode].whole().astype(float)
        losses = [_loss(model, name) for name in tensors]
        slopes = np.array([[slope_of_mean(loss) or float(loss.nonnegative)] for loss in losses])
        is_positive = (
            bool(slopes.all()) and all(own.noise.is_positive for own in totals) and is_nonnegative(model, tensors)
        )
        sources = np.argmax([model.shares_of(name) for name in tensors], axis=0)
        own = sources, np.arange(model.rank)
        sizes = np.array([sizes_of(model, name, mode, is_positive) for name in tensors])
        sizes = (sizes * slopes if is_positive else sizes)[own]
        is_told = np.array([each.is_told.T for each in totals])[own].T
        gram = mean_gram(model, tensors, mode) * np.outer(np.sign(sizes), np.sign(sizes))
        norms = np.sqrt(gram.diagonal()) + np.finfo(float).tiny ** 0.5
        values = np.where(is_told, factor * sizes, np.nan)
        return cls(factor, is_positive, sizes, values, sources, gram / np.outer(norms, norms))

    def norms(self, values: np.ndarray) -> np.ndarray:
        """The norm of the slice that each row of such values makes."""
        return np.sqrt(abs((values @ self.cosines * values).sum(axis=-1)))

    def are_near(self, expected: np.ndarray | None = None) -> bool:
        """Whether most rows are close to these, or to the median row, as steady bins are and hosts seldom."""
        expected = quantile(self.values, 0.5) if expected is None else expected
        values, expected = (stabilized(each, self.is_positive) for each in (self.values, expected))
        # A square root changes by half the share that its square does.
        distances = self.norms(np.nan_to_num(values - expected)) * (1 + self.is_positive)
        return bool(np.quantile(distances, BULK) < _ALIKE * np.quantile(self.norms(np.nan_to_num(expected)), BULK))


@dataclass(frozen=True)
class ExpectedRows:
    """What the other rows of a sequence lead one to expect of each row's totals and component weights."""

    totals: list[Expectation]
    """For each of the totals that were given, over the observed cells."""
    weights: Expectation
    """Rows x rank, in the units of `Activities.values`."""
    activities: Activities

    @property
    def factor(self) -> np.ndarray:
        """The mode's factor as it was to be expected, or as it is where nothing was."""
        with np.errstate(all="ignore"):
            expected = self.weights.mean / self.activities.sizes
        return np.where(np.isfinite(expected), expected, self.activities.factor)


def is_time(model: FittedModel, mode: str) -> bool:
    return bool(model.time and model.time.mode == mode) or are_times(model.labels[mode])


def are_times(labels: Labels) -> bool:
    """Whether they are all times in ISO form, with or without an offset from UTC."""
    if labels.kind() != "text":
        return labels.kind() == "times"
    return all(ISO_TIME.match(label) and read_time(label) for label in labels.gather())


def expected_rows(model: FittedModel, mode: str, tensors: list[str], totals: list[RowTotals]) -> ExpectedRows | None:
    """From these tensors' totals and a gathered model's factor. None if the mode's rows are no sequence.

    Times are one. Numbers may be ids, and are one only if their rows are alike, or a season predicts them.
    """
    count, bins = len(model.labels[mode]), bins_of(model, mode)
    is_known = is_time(model, mode)
    could_be = model.labels[mode].kind() == "numbers" and count <= HISTORY and not (bins and bins.part)
    if count < FEWEST_RESIDUALS or not (is_known or could_be):
        return None
    timeline = timeline_of(model, mode)
    positions = timeline.positions if timeline else np.arange(count)
    activities = Activities.of(model, mode, tensors, totals)
    exposures = [Exposure.of(model, name, mode, timeline) for name in tensors]
    total_rates = [exposure.rates(own.completed) for exposure, own in zip(exposures, totals, strict=True)]
    rates = [exposures[t].rates(values) for t, values in zip(activities.sources, activities.values.T, strict=True)]
    recent = on_grid(np.transpose(total_rates + rates), positions)
    seasons = proposed_seasons(recent, calendar_seasons(timeline.every if timeline else None))
    is_known = is_known or activities.are_near()
    if not (is_known or seasons):
        return None

    of_totals, usual_rates, lengths = [], [], []
    for own, series, exposure in zip(totals, total_rates, exposures, strict=True):
        mean, inflation = leave_one_out(series, positions, seasons, own.noise.is_positive, own.noise.size)
        usual_rates.append(mean)
        lengths.append(exposure.likeliest(own.completed, mean))
        of_totals.append(Expectation(own.over_observed_cells(mean * lengths[-1]), inflation))
    of_components = []
    for series, t in zip(rates, activities.sources, strict=True):
        scale = lengths[t]
        if totals[t].noise.is_positive and not activities.is_positive and slope_of_mean(_loss(model, tensors[t])):
            # Signed weights grow with the total, which an added trend and season cannot follow. Their shares do not.
            series = series / np.where(total_rates[t] > 0, total_rates[t], np.nan)
            scale = scale * usual_rates[t]
        mean, inflation = leave_one_out(series, positions, seasons, activities.is_positive, totals[t].noise.size)
        of_components.append((mean * scale, inflation))
    weights = Expectation(*np.transpose(of_components, (1, 2, 0)))
    return ExpectedRows(of_totals, weights, activities) if is_known or activities.are_near(weights.mean) else None


def _loss(model: FittedModel, tensor: str) -> Loss:
    return model.settings.tensors[tensor].loss.settled()


def expected_factor(model: FittedModel, mode: str, comm: Communicator) -> np.ndarray:
    """A gathered model's factor as the other rows lead one to expect it, if they are a sequence. Collective."""
    tensors = [name for name, modes in model.modes.items() if mode in modes]
    totals = [RowTotals.stored(model, name, mode) for name in tensors]
    found = expected_rows(model, mode, tensors, totals) if comm.is_root else None
    factor = comm.broadcast(found.factor if found else None)
    return model.factors[mode].whole() if factor is None else factor


def on_grid(rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The latest `HISTORY` bins of rows x series that lie at these positions, with NaN in the gaps."""
    is_kept = positions > positions[-1] - HISTORY
    places = positions[is_kept] - positions[is_kept][0]
    series = np.full((places[-1] + 1, rows.shape[1]), np.nan)
    series[places] = rows[is_kept]
    return series
