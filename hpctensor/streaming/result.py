"""Makes a result of a stream's present state, in the standard form of any other model."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from hpctensor.cp.ktensor import Components, standard_form
from hpctensor.expectation.slice_causes import Statistics, described_causes
from hpctensor.fitting.result import TensorResult, assemble
from hpctensor.io.labels import sort_order
from hpctensor.io.models.fitted import FittedModel
from hpctensor.io.reading import unmatched_warnings
from hpctensor.labels import Labels
from hpctensor.objective.data import TensorStats
from hpctensor.parallel.ownership import SpreadRows
from hpctensor.solvers import SolverConfig
from hpctensor.streaming.rows import own_ids
from hpctensor.streaming.slices import Slice
from hpctensor.streaming.tracker import Tracker
from hpctensor.streaming.warmup import label_array


def stream_result(
    tracker: Tracker,
    left_out: dict[str, dict[str, int]] | None = None,
    facts: dict[str, Any] | None = None,
    global_losses: tuple[np.ndarray, np.ndarray] | None = None,
    seconds_reading: float = 0.0,
    unmatched: dict[str, list[tuple[str, str]]] | None = None,
) -> FittedModel:
    """Returns the model of all slices so far. Collective.

    `global_losses` are the losses under the final factors: each slice's, normalised, and each tensor's in all.
    """
    assert tracker.warmup is not None
    model, log = tracker.model, tracker.log
    # A stream that has only just been resumed has no working set.
    model.select_rows(Slice(None, {}, {}))
    components, labels, new_rows = _components(tracker)
    series = _series(tracker, components, new_rows)
    series |= {"global_loss": global_losses[0]} if global_losses else {}
    tensors = []
    for t, tensor in enumerate(model.tensors):
        totals = log.totals[tensor.name]
        modes = tracker.schemas[tensor.name].modes
        span = _span(log.series.observed, t)
        spans = tuple(span if mode == tracker.settings.mode else range(len(labels[mode])) for mode in modes)
        cells, listed = math.prod(map(len, spans)), int(totals.nonzeros)
        zeros = cells - listed - int(totals.missing) if tensor.absent == "zero" else 0
        tensors.append(
            TensorResult(
                name=tensor.name,
                modes=modes,
                spans=spans,
                stats=TensorStats(cells, listed, zeros, totals.sum, sum_of_squares=totals.size, mass=math.nan),
                loss=tensor.loss,
                weight=tensor.weight,
                loss_value=float(global_losses[1][t]) if global_losses else totals.loss,
                is_exact=tensor.path != "fixed sample",
                standardization=tracker.standardizations.get(tensor.name),
                totals=log.series.observed[:, t].copy() if tensor.absent == "zero" and not totals.missing else None,
                left_out=(left_out or {}).get(tensor.name, {}),
            )
        )
    summary: dict[str, Any] = {
        "stream": {
            **tracker.settings.model_dump(exclude_none=True),
            "slices": len(log),
            "warmup_slices": tracker.warmup.slices,
            "losses": "global" if global_losses else "local",
            "anomalies": _alarms(tracker, series, components, labels),
            "adapted": list(map(asdict, tracker.takeovers)),
            **(facts or {}),
        },
        "overlaps": {},
        "warnings": [each for name, own in (unmatched or {}).items() for each in unmatched_warnings(name, own)],
        "seconds": {
            "reading": seconds_reading,
            "warming up": tracker.warmup.seconds,
            "streaming": float(series["seconds"].sum()),
        },
    }
    if global_losses:
        penalty = model.penalty(model.sums_of(log.series.time_rows)).value
        summary["objective"] = sum(tensor.weight * tensor.loss_value for tensor in tensors) + penalty
    keys: dict[str, Any] = {"stream": tracker.settings}
    if search := tracker.warmup.keys:
        keys |= {"starts": search["starts"], "solver": SolverConfig.model_validate(search["solver"])}
        keys |= {"init": "mixed"} if tracker.config.init == "auto" else {}
    config, history = tracker.config.model_copy(update=keys), tracker.warmup.history
    result = assemble(config, model.layout, components, labels, tensors, "streamed", history, summary)
    records = {
        name: replace(own, uncovered=(0.0, tracker.uncovered.get(name, 0.0))) for name, own in result.tensors.items()
    }
    return replace(result, tensors=records, stream=series)


def _series(tracker: Tracker, components: Components, new_rows: dict[int, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the result's `stream`, in which components and rows have the result's numbers."""
    model, logged = tracker.model, tracker.log.series
    statistics = Statistics(model.rank, model.structure.tensors)
    causes = np.nan_to_num(logged.cause, nan=-1).astype(int)
    new_numbers = np.concatenate([np.argsort(components.order), np.arange(model.rank, len(statistics.kinds)), [-1]])
    series = {name: getattr(logged, name).copy() for name in ("local_loss", "anomaly", "seconds", "ratio")}
    series["sign"] = new_numbers[causes]
    tensors = statistics.tensor_of(causes)
    for name in ("observed", "expected"):
        totals = getattr(logged, name)
        series[name] = totals[:, 0].copy()
        if len(model.tensors) > 1:
            series[f"cause_{name}"] = totals[np.arange(len(causes)), tensors]
    factors, series["row"] = logged.row.T.astype(int)
    series["row_axis"] = np.full(len(causes), -1)
    for t, modes in enumerate(model.structure.modes):
        for axis, n in enumerate(modes):
            slices = np.flatnonzero((tensors == t) & (factors == n))
            series["row_axis"][slices] = axis
            if n in new_rows:
                series["row"][slices] = new_rows[n][series["row"][slices]]
    return series


def _span(observed: np.ndarray, t: int) -> range:
    """Returns the slices that a tensor covers: all but those at either end that only other tensors have."""
    is_unknown = np.isnan(observed)
    covered = np.flatnonzero(~is_unknown[:, t] | is_unknown.all(axis=1))
    return range(covered[0], covered[-1] + 1) if len(covered) else range(len(observed))


def _alarms(
    tracker: Tracker, series: dict[str, np.ndarray], components: Components, labels: dict[str, Labels]
) -> list[dict[str, Any]]:
    """Returns the summary's entries for the slices with the highest scores. Collective."""
    log = tracker.log
    modes = {name: schema.modes for name, schema in tracker.schemas.items()}
    numbers = [alarm.number for alarm in log.alarms]
    others = [mode for mode in next(iter(modes.values())) if mode != tracker.settings.mode]
    largest_rows = {mode: components.factors[mode].largest(1)[0].ravel() for mode in others}
    causes = described_causes(series, numbers, modes, largest_rows, labels)
    return [
        {
            "slice": log.labels[alarm.number],
            "anomaly": float(series["anomaly"][alarm.number]),
            "cause": cause,
            "rows": alarm.rows,
            "cells": alarm.cells,
        }
        for alarm, cause in zip(log.alarms, causes, strict=True)
    ]


def _components(tracker: Tracker) -> tuple[Components, dict[str, Labels], dict[int, np.ndarray]]:
    """Returns the factors and labels in the labels' order, and for each factor that this reorders its rows' places."""
    model, comm = tracker.model, tracker.comm
    factors, labels, new_rows = [], {}, {}
    for n, factor in enumerate(model.structure.factors):
        if n == model.time:
            labels[factor.name] = label_array(tracker.log.labels)
            rows = tracker.log.series.time_rows.astype(model.backend.dtype)
            ids = own_ids(len(rows), comm)
            factors.append(SpreadRows(rows[ids], ids, len(rows), comm))
            continue
        own = model.distributed(n)
        if not factor.is_weights:
            labels[factor.name] = arrived = tracker.book.labels[factor.name].gather()[: model.lengths[n]]
            if arrived.dtype == object or (arrived[1:] <= arrived[:-1]).any():
                order = sort_order(arrived)
                labels[factor.name] = arrived[order]
                new_rows[n] = np.argsort(order)
                ids = new_rows[n][own.ids]
                own = replace(own, rows=own.rows[np.argsort(ids)], ids=np.sort(ids))
        factors.append(own)
    return standard_form(model.structure, factors), {mode: Labels(own) for mode, own in labels.items()}, new_rows
