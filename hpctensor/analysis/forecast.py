"""A model of the next bins, with intervals for their totals and a backtest beside the seasonal mean."""

from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np

from hpctensor.analysis.derived import with_new_rows
from hpctensor.analysis.row_measures import totals_along
from hpctensor.config.modes import Bins
from hpctensor.cp.ktensor import FORECAST, TimeAxis
from hpctensor.errors import InputError, argument
from hpctensor.expectation.backtest import SeriesForecast, forecast_series
from hpctensor.expectation.seasons import calendar_seasons
from hpctensor.expectation.smoothing import HISTORY
from hpctensor.io.models.fitted import FittedModel, Forecast, typed
from hpctensor.io.tables.bins import bin_grid
from hpctensor.labels import Labels
from hpctensor.objective.losses import LOSSES
from hpctensor.parallel.communicator import Communicator

MOST_STEPS = 100_000
_FEWEST_ROWS = 3


def forecast(model: FittedModel, steps: int, mode: str | None, coverage: float, comm: Communicator) -> FittedModel:
    """It holds the tensors that have the mode. Collective."""
    time = _checked_time(model, mode)
    if isinstance(steps, bool) or not isinstance(steps, int | np.integer) or not 1 <= steps <= MOST_STEPS:
        raise InputError(f"Ask for a whole number of steps from 1 to {MOST_STEPS:,}, not {steps}.")
    if not 0 < coverage < 1:
        raise InputError(f"An interval's coverage is a share below 1, such as 0.9, not {coverage}.")
    model, mode = model.gathered(), time.mode
    tensors = [name for name, modes in model.modes.items() if mode in modes]
    bins = [own for source in model.settings.tensors.values() if (own := source.table_modes.get(mode))]
    if any(own.part for own in bins):
        raise InputError(f"Mode {mode} is a part of the calendar, which comes round again. Forecast bins of `every`.")
    width = bins[0].every if bins else None
    places, labels = _timeline(model.labels[mode].gather(), mode, time.every or width, steps + 1)
    basis, inverse = comm.broadcast(_basis(model, mode, tensors))
    series, is_positive = _series(model, mode, tensors, basis, places)
    calendar = calendar_seasons(time.every)
    found: Any = forecast_series(series, is_positive, calendar, steps) if comm.is_root else None
    outlook: SeriesForecast = comm.broadcast(found)

    rows = np.nan_to_num(outlook.expected[:, : model.rank]) @ inverse
    facts = {
        "mode": mode,
        "labels": labels[:-1].tolist(),
        "season": outlook.season,
        "coverage": coverage,
        "tensors": {
            name: _judged(outlook, model.rank + t, inverse @ _gram(model, name, mode) @ inverse.T, coverage)
            for t, name in enumerate(tensors)
        },
    }
    future = with_new_rows(model, mode, labels[:-1], rows, FORECAST, until=labels.item(-1))
    return replace(future, forecast=typed(Forecast, facts), time=time)


def _checked_time(model: FittedModel, mode: str | None) -> TimeAxis:
    if model.status == FORECAST:
        raise InputError("This is a forecast already. Ask the model that it was made from for more steps.")
    times = [each for each, labels in model.labels.items() if labels.kind() == "times"]
    mode = mode or (model.time.mode if model.time else times[0] if len(times) == 1 else None)
    if mode is None or mode not in model.factors:
        cause = (
            f"Say which mode is time, with {argument('mode')}" if mode is None else f'The model has no mode "{mode}"'
        )
        raise InputError(f"{cause}. Choose from {', '.join(model.factors)}.")
    if len(model.labels[mode]) < _FEWEST_ROWS:
        raise InputError(f"Mode {mode} has {len(model.labels[mode])} rows, and a forecast needs {_FEWEST_ROWS}.")
    return model.time if model.time and model.time.mode == mode else TimeAxis(mode)


def _timeline(labels: np.ndarray, mode: str, every: str | float | None, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The bin of each label, counted from the first, and the labels of the next bins."""
    kind = Labels(labels).kind()
    if kind == "text":
        raise InputError(
            f'Mode {mode} has labels such as "{labels[-1]}", which have no next. Bin its column with `every`.'
        )
    starts = labels
    if kind == "times":
        starts = np.array([datetime.fromisoformat(label).replace(tzinfo=None) for label in labels], "M8[us]")
    if every is None or isinstance(every, str) != (kind == "times"):
        every = _width_of(starts)
    grid = bin_grid(Bins.model_validate({"every": every}), starts.min() if kind == "times" else float(starts.min()))
    places = grid.bin_of(starts).astype(np.int64)
    if (np.diff(places) <= 0).any():
        raise InputError(f"The labels of {mode} do not rise in steps of {every}. Bin its column with `every`.")
    return places, grid.labels(places[-1] + 1 + np.arange(steps))


def _width_of(starts: np.ndarray) -> str | float:
    """The usual step between rising labels."""
    months = starts.astype("M8[M]") if starts.dtype.kind == "M" else None
    if months is not None and (months == starts).all():
        return f"{max(np.diff(months).min().astype(int), 1)}mo"
    step = np.sort(abs(np.diff(starts)))[(len(starts) - 2) // 2]
    return float(f"{step:.10g}") if months is None else f"{max(step // np.timedelta64(1, 's'), 1)}s"


def _gram(model: FittedModel, tensor: str, mode: str) -> np.ndarray:
    """The inner products of the components' slices, for weights of 1 in the mode."""
    gram = np.outer(model.weights[tensor], model.weights[tensor]).astype(float)
    for other in model.modes[tensor]:
        if other != mode:
            rows = model.factors[other].whole().astype(float)
            gram *= rows.T @ rows
    return gram


def _basis(model: FittedModel, mode: str, tensors: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """What turns the mode's rows into the series that are forecast, and its inverse.

    Signed components can cancel, which their separate errors would not. So they give way to orthogonal ones.
    """
    grams = [_gram(model, name, mode) for name in tensors]
    gram = np.sum([own / (own.trace() or 1) for own in grams], axis=0)
    parts = [
        part
        for name in tensors
        for part in (model.weights[name], *(model.factors[m].whole() for m in model.modes[name]))
    ]
    if all((part >= 0).all() for part in parts):
        basis = np.diag(np.sqrt(gram.diagonal()))
    else:
        values, vectors = np.linalg.eigh(gram)
        basis = vectors * np.sqrt(np.maximum(values, 0))
        rows = model.factors[mode].whole() @ basis
        basis = basis @ np.linalg.eigh(rows.T @ rows)[1]
        basis *= np.where((model.factors[mode].whole() @ basis).sum(axis=0) < 0, -1, 1)
    return basis, np.linalg.pinv(basis, 1e-7)


def _series(
    model: FittedModel, mode: str, tensors: list[str], basis: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each of the latest bins, the components' weights and each tensor's total; and which of those are positive."""
    rows = model.factors[mode].whole() @ basis
    losses = [LOSSES.get(model.losses[name]) for name in tensors]
    totals = np.array(
        [
            totals_along(model, name, mode, bool(loss and loss.models_mean))
            for name, loss in zip(tensors, losses, strict=True)
        ]
    ).T
    # A row of zeros is a bin in which nothing happened, unless it was not observed.
    is_complete = all(
        model.fitted_to(name).observed == 1 or model.fitted_to(name).totals is not None for name in tensors
    )
    is_missing = ~rows.any(axis=1) & (np.isnan(totals).all(axis=1) | (not is_complete))
    known = np.where(is_missing[:, None], np.nan, np.hstack([rows, totals]))
    is_kept = places > places[-1] - HISTORY
    series = np.full((places[-1] + 1 - places[is_kept][0], known.shape[1]), np.nan)
    series[places[is_kept] - places[is_kept][0]] = known[is_kept]
    return series, np.array(~(series < 0).any(axis=0))


def _judged(outlook: SeriesForecast, column: int, metric: np.ndarray, coverage: float) -> dict[str, Any]:
    """A tensor's totals with their intervals, and how the same forecasts would have done in the past."""
    low, high = outlook.intervals(column, coverage)
    totals = {"total": outlook.expected[:, column], "low": low, "high": high}
    backtest = {
        "forecasts": len(outlook.origins),
        "cells": outlook.relative_errors(slice(len(metric)), metric),
        "totals": outlook.relative_errors(slice(column, column + 1), np.ones((1, 1))),
        "covered": outlook.covered(column, coverage),
    }
    return {name: [None if np.isnan(x) else x for x in own.tolist()] for name, own in totals.items()} | {
        "backtest": backtest
    }
