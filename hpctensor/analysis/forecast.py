"""A model of the next bins, with intervals for their totals and a backtest beside the seasonal mean."""

from dataclasses import replace
from numbers import Real

import numpy as np

from hpctensor.analysis.arguments import checked_mode, is_whole, tensors_with
from hpctensor.analysis.derived import with_new_rows
from hpctensor.analysis.row_measures import RowTotals, is_nonnegative, mean_gram, slice_gram
from hpctensor.analysis.time_modes import Exposure, are_times, bins_of, exposure_of, on_grid, timeline_of
from hpctensor.cp.ktensor import FORECAST, TimeAxis
from hpctensor.errors import InputError
from hpctensor.expectation.backtest import SeriesForecast, forecast_series
from hpctensor.expectation.seasons import calendar_seasons
from hpctensor.expectation.timeline import Timeline
from hpctensor.io.models.fitted import FittedModel, Forecast, ForecastTotals
from hpctensor.parallel.communicator import Communicator

MOST_STEPS = 100_000
_FEWEST_ROWS = 3
_MOST_DOUBT = 0.1
"""A bin whose exposure is more uncertain than this, such as the last of a log, is not learned from."""


def forecast(model: FittedModel, steps: int, mode: str | None, coverage: float, comm: Communicator) -> FittedModel:
    """Returns a model of the next `steps` bins of the tensors that have the mode. Collective."""
    time = _checked_time(model, mode)
    if not is_whole(steps, 1, MOST_STEPS):
        raise InputError(f"Ask for a whole number of steps from 1 to {MOST_STEPS:,}, not {steps!r}.")
    if not (isinstance(coverage, Real) and 0 < coverage < 1):
        raise InputError(f"An interval's coverage is a share below 1, such as 0.9, not {coverage!r}.")
    model = model.gathered().expanded()
    timeline = _checked_timeline(model, time.mode)
    labels = timeline.labels(timeline.following(steps + 1))
    found = _forecast(model, time.mode, timeline, labels[:-1], coverage) if comm.is_root else None
    rows, facts = comm.broadcast(found) or ()
    future = with_new_rows(model, time.mode, labels[:-1], rows, FORECAST, until=labels.item(-1))
    return replace(future, forecast=facts, time=time)


def _forecast(
    model: FittedModel, mode: str, timeline: Timeline, labels: np.ndarray, coverage: float
) -> tuple[np.ndarray, Forecast]:
    """The new rows of the mode's factor, and each tensor's totals."""
    tensors = tensors_with(model, mode)
    basis, inverse = _basis(model, mode, tensors)
    series = _series(model, mode, tensors, basis, timeline)
    found = forecast_series(series, np.array(~(series < 0).any(axis=0)), calendar_seasons(timeline.every), len(labels))
    exposures = [exposure_of(model, name, mode, timeline, timeline.following(len(labels))) for name in tensors]
    totals = {
        name: _totals(
            found, model.rank + t, exposures[t], inverse @ slice_gram(model, name, mode) @ inverse.T, coverage
        )
        for t, name in enumerate(tensors)
    }
    rows = exposures[0][:, None] * np.nan_to_num(found.expected[:, : model.rank]) @ inverse
    return rows, Forecast(mode, labels.tolist(), found.season, float(coverage), totals)


def _checked_time(model: FittedModel, mode: str | None) -> TimeAxis:
    if model.status == FORECAST:
        raise InputError("This is a forecast already. Ask the model that it was made from for more steps.")
    times = [each for each, labels in model.labels.items() if are_times(labels)]
    usual = model.time.mode if model.time else times[0] if len(times) == 1 else None
    mode = checked_mode(model, usual if mode is None else mode, "which mode is time")
    if len(model.labels[mode]) < _FEWEST_ROWS:
        raise InputError(f"Mode {mode} has {len(model.labels[mode])} rows, and a forecast needs {_FEWEST_ROWS}.")
    return model.time if model.time and model.time.mode == mode else TimeAxis(mode)


def _checked_timeline(model: FittedModel, mode: str) -> Timeline:
    if timeline := timeline_of(model, mode):
        return timeline
    if (bins := bins_of(model, mode)) and bins.part:
        raise InputError(f"Mode {mode} is a part of the calendar, which comes round again. Forecast bins of `every`.")
    if model.labels[mode].kind() == "text" and not are_times(model.labels[mode]):
        cause = f'Mode {mode} has labels such as "{model.labels[mode].item(-1)}", which have no next'
    else:
        cause = f"The labels of {mode} do not rise in even steps"
    raise InputError(f"{cause}. Bin its column with `every`.")


def _basis(model: FittedModel, mode: str, tensors: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The matrix that turns the mode's factor into the series that are forecast, and its inverse.

    Signed components can cancel, which their separate errors would not. So orthogonal ones are forecast instead.
    """
    gram = mean_gram(model, tensors, mode)
    if is_nonnegative(model, tensors):
        basis = np.diag(np.sqrt(gram.diagonal()))
    else:
        values, vectors = np.linalg.eigh(gram)
        basis = vectors * np.sqrt(np.maximum(values, 0))
        rows = model.factors[mode].whole() @ basis
        basis = basis @ np.linalg.eigh(rows.T @ rows)[1]
        basis *= np.where((model.factors[mode].whole() @ basis).sum(axis=0) < 0, -1, 1)
    return basis, np.linalg.pinv(basis, 1e-7)


def _series(model: FittedModel, mode: str, tensors: list[str], basis: np.ndarray, timeline: Timeline) -> np.ndarray:
    """The latest bins x the components' weights and then each tensor's total, as for bins of nominal length."""
    rows = model.factors[mode].whole() @ basis
    totals = np.transpose([RowTotals.stored(model, name, mode).observed for name in tensors])
    # A row of zeros is a bin in which nothing happened, unless it was not observed.
    if any(model.fitted_to(name).observed < 1 for name in tensors):
        rows[~rows.any(axis=1) & np.isnan(totals).all(axis=1)] = np.nan
    exposures = [Exposure.of(model, name, mode, timeline) for name in tensors]
    rates = [
        np.where(exposure.most - exposure.least > _MOST_DOUBT, np.nan, exposure.rates(values))
        for values, exposure in zip([*rows.T, *totals.T], exposures[:1] * model.rank + exposures, strict=True)
    ]
    series = on_grid(np.transpose(rates), timeline.positions)
    if (bins := bins_of(model, mode)) and bins.empty_bins == "drop":
        # One dropped bin may be a gap in the record. Those of every weekend are bins in which nothing happens.
        for season in calendar_seasons(timeline.every):
            phases = np.arange(len(series)) % season
            is_empty = ~np.isin(phases, phases[~np.isnan(series).all(axis=1)])
            series[is_empty & (len(series) >= 2 * season)] = 0
    return series


def _totals(
    found: SeriesForecast, column: int, exposure: np.ndarray, metric: np.ndarray, coverage: float
) -> ForecastTotals:
    """A tensor's totals with their intervals, and how the same forecasts would have done in the past."""
    table = exposure * np.array([found.expected[:, column], *found.intervals(column, coverage)])
    total, low, high = ([None if np.isnan(x) else x for x in own] for own in table.tolist())
    backtest = {
        "forecasts": len(found.origins),
        "cells": found.relative_errors(slice(len(metric)), metric),
        "totals": found.relative_errors(slice(column, column + 1), np.ones((1, 1))),
        "covered": found.covered(column, coverage),
    }
    return ForecastTotals(total, low, high, backtest)
