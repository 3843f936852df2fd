"""What each row of a mode holds, and how well a model explains it."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from hpctensor.analysis.sampling_noise import Noise, deviance_moments, expected_totals, sum_over_rows
from hpctensor.backends.base import slices
from hpctensor.backends.reference import NUMBERS_IN_CACHE
from hpctensor.cp.ktensor import khatri_rao_rows
from hpctensor.expectation.calibration import (
    RESOLUTION,
    Residuals,
    detrended,
    heavy_tailed,
    misfit_residuals,
    one_sided,
    quantile,
    stratified,
)
from hpctensor.io.models.fitted import FittedModel
from hpctensor.objective.losses import Poisson
from hpctensor.observations import Observations, slope_of_mean
from hpctensor.parallel.spread_array import own_share

_LEAST_RATE = 0.01
"""Least squares may give a count no rate, or a negative one. It then gets this share of the tensor's mean."""


def sizes_of(model: FittedModel, tensor: str, mode: str, as_totals: bool = True) -> np.ndarray:
    """What each component adds to a row's total, or else to its norm, for an entry of 1 in the mode's factor."""
    sizes = model.weights[tensor].astype(float)
    own = model.modes[tensor].index(mode)
    for axis, (other, span) in enumerate(zip(model.modes[tensor], model.fitted_to(tensor).spans, strict=True)):
        if axis != own:
            rows = model.factors[other].whole()[span.start : span.stop].astype(float)
            sizes = sizes * (rows.sum(axis=0) if as_totals else np.linalg.norm(rows, axis=0))
    return sizes


def slice_gram(model: FittedModel, tensor: str, mode: str) -> np.ndarray:
    """The inner products of the components' slices, for weights of 1 in the mode."""
    gram = np.outer(model.weights[tensor], model.weights[tensor]).astype(float)
    for other in model.modes[tensor]:
        if other != mode:
            rows = model.factors[other].whole().astype(float)
            gram *= rows.T @ rows
    return gram


def mean_gram(model: FittedModel, tensors: list[str], mode: str) -> np.ndarray:
    """The mean of these tensors' `slice_gram`, each scaled to a trace of 1."""
    grams = [slice_gram(model, name, mode) for name in tensors]
    return np.mean([gram / (gram.trace() or 1) for gram in grams], axis=0)


def is_nonnegative(model: FittedModel, tensors: list[str]) -> bool:
    """Whether no weight and no factor of these tensors has a negative entry."""
    modes = {mode for name in tensors for mode in model.modes[name]}
    parts = [model.weights[name] for name in tensors] + [model.factors[mode].whole() for mode in modes]
    return all((part >= 0).all() for part in parts)


def totals_along(model: FittedModel, tensor: str, mode: str) -> np.ndarray:
    """Each row's observed total where that is stored, or else the model's if it has a closed form. NaN is unknown."""
    model = model.expanded()
    fitted = model.fitted_to(tensor)
    if fitted.totals is not None and model.time and model.time.mode == mode:
        return fitted.totals
    totals = np.full(len(model.labels[mode]), np.nan)
    if slope := slope_of_mean(model.settings.tensors[tensor].loss.settled()):
        span = fitted.spans[model.modes[tensor].index(mode)]
        totals[span] = slope * model.factors[mode].whole()[span] @ sizes_of(model, tensor, mode)
    return totals


class RowTotals(NamedTuple):
    """One tensor's total in each row of a mode. The arrays have an entry for each row."""

    observed: np.ndarray
    """NaN for a row with no observed cell."""
    modelled: np.ndarray
    """The fitted model's total over the same cells."""
    whole: np.ndarray
    """The fitted model's total over all cells, observed or missing."""
    cells: np.ndarray
    """How many are observed."""
    is_told: np.ndarray
    """Rows x rank: whether enough of a component's cells are observed to tell its weight. Or else a penalty has."""
    noise: Noise

    @classmethod
    def measured(cls, observations: Observations, axis: int, noise: Noise | None = None) -> "RowTotals":
        """From the data, and their noise if that is known already. Collective."""
        rows = observations.grouped([axis])
        cells = rows.cells()
        covered = observations.rows[axis]
        own = covered[own_share(len(covered), observations.comm)]
        whole = np.zeros(len(rows))
        whole[own] = expected_totals(observations, [axis], [own], len(covered))
        whole = observations.comm.sum(whole)
        modelled = rows.sum(lambda x, m: observations.loss.mean(m))
        if observations.tensor.absent == "zero":
            missing = np.zeros(len(rows))
            for part in observations.missing():
                np.add.at(missing, part.coords[axis], observations.loss.mean(observations.values_at(part.coords)))
            modelled = whole - observations.comm.sum(missing)
        observed = np.where(cells > 0, rows.totals(), np.nan)
        return cls(
            observed, modelled, whole, cells, _are_told(observations, axis, cells), noise or Noise.of(observations)
        )

    @classmethod
    def stored(cls, model: FittedModel, tensor: str, mode: str) -> "RowTotals":
        """As far as a model knows them without its data."""
        totals, fitted = totals_along(model, tensor, mode), model.fitted_to(tensor)
        has_weights = model.factors[mode].whole().any(axis=1)
        if fitted.observed < 1 and fitted.totals is None:
            # A row of zeros is then one that was not observed, and not one in which nothing happened.
            totals = np.where(has_weights, totals, np.nan)
        is_positive = not (totals < 0).any()
        event = RESOLUTION**2 * np.nanmax(abs(totals), initial=1e-100) * is_positive
        if model.settings.tensors[tensor].loss.counts_events:
            # Amounts that are smaller than 1 are no counts, whatever their loss.
            event = max(event, min(np.nansum(totals) / max(fitted.nonzeros, 1), 1))
        is_told = np.tile((~np.isnan(totals) | has_weights)[:, None], model.rank)
        return cls(totals, totals, totals, 1.0 * ~np.isnan(totals), is_told, Noise(is_positive, float(event)))

    @property
    def completed(self) -> np.ndarray:
        """The totals as they would be with no cell missing. That takes all the components' weights."""
        totals = self.observed / self._share if self.noise.is_positive else self.observed + self.whole - self.modelled
        return np.where(self.is_told.all(axis=1), totals, np.nan)

    def over_observed_cells(self, completed: np.ndarray) -> np.ndarray:
        """The part of such totals that falls to the observed cells."""
        return completed * self._share if self.noise.is_positive else completed - self.whole + self.modelled

    @property
    def _share(self) -> np.ndarray:
        of_cells = np.maximum(self.cells, 1) / max(self.cells.max(), 1)
        is_sound = (self.modelled > 0) & (self.modelled <= self.whole * (1 + RESOLUTION))
        return np.divide(self.modelled, self.whole, out=of_cells, where=is_sound)


def _are_told(observations: Observations, axis: int, cells: np.ndarray) -> np.ndarray:
    """Rows x rank: whether a row's observed cells hold over half as much of a component as the median row's do."""
    others = [n for n in range(len(observations.factors)) if n != axis]
    sizes = [abs(observations.factors[n]) for n in others]
    has_zeros = observations.tensor.absent == "zero"
    mass = np.zeros((len(observations.weights), len(cells)))
    for part in observations.missing() if has_zeros else (part for part, _ in observations.listed()):
        for some in slices(len(part), len(mass), NUMBERS_IN_CACHE) if len(part) else ():
            products = khatri_rao_rows(sizes, [part.coords[n][some] for n in others])
            for sums, column in zip(mass, products.T, strict=True):
                np.add.at(sums, part.coords[axis][some], column)
    mass = observations.comm.sum(mass).T
    if has_zeros:
        mass = (
            np.prod([size[observations.rows[n]].sum(axis=0) for n, size in zip(others, sizes, strict=True)], 0) - mass
        )
    return (cells > 0)[:, None] & (mass >= np.median(mass[cells > 0], axis=0) / 2)


class Misfits(NamedTuple):
    p_value: np.ndarray
    ratio: np.ndarray
    """Each row's deviance over what is usual at its size."""


def row_misfits(observations: Observations, axis: int, totals: RowTotals) -> Misfits:
    """Test each row's deviance against those of rows of like size. Collective.

    The deviance of counts is first divided by its mean under the fitted model, so that rows with different components
    are comparable. Any other is divided by the number of listed cells.
    """
    loss, noise, rows = observations.loss, totals.noise, observations.grouped([axis])
    listed = rows.listed()
    # A signed row's own size would grow with its noise, and so excuse it.
    mass = totals.observed + noise.size if noise.is_positive else rows.sum(lambda x, m: abs(m))
    with np.errstate(all="ignore"):
        log_sizes = np.log(mass / totals.cells)
        if loss.counts_events or (noise.are_counts and loss.models_mean):
            residuals = _count_misfits(observations, axis, totals)
            # A fit has spent parameters on its rows, which lowers the deviance of small ones. That makes none unusual.
            residuals = residuals._replace(value=np.minimum(residuals.value, detrended(residuals, log_sizes).value))
            return Misfits(stratified(one_sided, residuals, listed), np.exp(residuals.value))
        # An exact fit leaves only rounding error, which is no anomaly.
        least = rows.sum(lambda x, m: loss.deviance(x, loss.best_fit(x) * (1 + RESOLUTION)))
        deviance = np.maximum(_deviances(observations, axis), least)
        residuals = misfit_residuals(deviance, listed * np.exp(quantile(np.log(deviance / listed), 0.5)), listed)
        residuals = detrended(residuals, log_sizes * (1 if loss.nonnegative else 2))
    if not noise.is_positive:
        return Misfits(stratified(one_sided, residuals, listed), np.exp(residuals.value))
    # The noise of amounts grows with their values, so a few cells may decide, and a chi-square explains nothing.
    reference = residuals._replace(variance=np.zeros(len(listed))), listed
    return Misfits(stratified(heavy_tailed, residuals, listed, reference), np.exp(residuals.value))


def _count_misfits(observations: Observations, axis: int, totals: RowTotals) -> Residuals:
    """Counts that were fitted by least squares get Poisson's deviance, in which an event counts where none is due."""
    loss = observations.loss
    if loss.counts_events:
        deviance = _deviances(observations, axis)
    else:
        loss = Poisson()
        least = _LEAST_RATE * np.nansum(totals.observed) / totals.cells.sum()
        rows = observations.grouped([axis])
        deviance = rows.sum(lambda x, m: xlogy(x, x / np.maximum(m, least)) - x)
        deviance += sum_over_rows(observations, axis, lambda m: np.maximum(m, 0))
    mean, variance = sum_over_rows(observations, axis, deviance_moments(loss, totals.noise.size))
    return misfit_residuals(deviance, mean, np.where(variance > 0, 2 * mean**2 / variance, np.nan))


def _deviances(observations: Observations, axis: int) -> np.ndarray:
    """Each row's. Where its zeros have to be sampled, every row gets a sample of its own cells."""
    loss, rows = observations.loss, observations.grouped([axis])
    if loss.zero_sum or observations.has_few_zeros():
        return rows.deviance()
    as_zero = partial(loss.deviance, np.zeros(1))
    return rows.sum(lambda x, m: loss.deviance(x, m) - as_zero(m)) + sum_over_rows(observations, axis, as_zero)
