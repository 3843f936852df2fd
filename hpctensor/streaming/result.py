"""A stream's model in the standard form of any other."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from hpctensor.cp.ktensor import Components, standard_form
from hpctensor.expectation.surprise import component_name, explain
from hpctensor.fitting.result import TensorResult, assemble
from hpctensor.io.labels import sort_order
from hpctensor.io.models.fitted import FittedModel
from hpctensor.labels import Labels
from hpctensor.objective.data import TensorStats
from hpctensor.parallel.ownership import SpreadRows
from hpctensor.solvers import SolverConfig
from hpctensor.streaming.log import Alarm
from hpctensor.streaming.model import StreamModel
from hpctensor.streaming.slices import Slice
from hpctensor.streaming.tracker import Tracker
from hpctensor.streaming.warmup import label_array


def stream_result(
    tracker: Tracker,
    left_out: dict[str, dict[str, int]] | None = None,
    facts: dict[str, Any] | None = None,
    global_losses: tuple[np.ndarray, np.ndarray] | None = None,
    seconds_reading: float = 0.0,
) -> FittedModel:
    """`global_losses` are each slice's, normalised, and each tensor's in all. Collective."""
    assert tracker.warmup is not None
    model, log = tracker.model, tracker.log
    # A stream that has only just been resumed has no rows in focus.
    model.select_rows(Slice(None, {}, {}))
    components, labels = _components(tracker)
    found = log.series
    renumbered = np.append(np.argsort(components.order), np.arange(model.rank, found.statistics.shape[1]))
    signs = np.where(found.cause >= 0, renumbered[np.nan_to_num(found.cause).astype(int)], -1)
    series = {name: getattr(found, name).copy() for name in ("local_loss", "anomaly", "seconds")}
    series |= {"observed": found.observed[:, 0].copy(), "expected": found.expected[:, 0].copy()}
    series |= {"sign": signs, "ratio": found.ratio.copy()}
    series |= {"global_loss": global_losses[0]} if global_losses else {}
    tensors = []
    for t, tensor in enumerate(model.tensors):
        totals = log.totals[tensor.name]
        modes = tracker.outlines[tensor.name].modes
        spans = tuple(range(len(labels[mode])) for mode in modes)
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
                totals=found.observed[:, t].copy() if tensor.absent == "zero" and not totals.missing else None,
                left_out=(left_out or {}).get(tensor.name, {}),
            )
        )
    summary: dict[str, Any] = {
        "stream": {
            **tracker.settings.model_dump(exclude_none=True),
            "slices": len(log),
            "warmup_slices": tracker.warmup.slices,
            "losses": "global" if global_losses else "local",
            "anomalies": [_reworded(entry, log.labels, series, components, labels, model) for entry in log.alarms],
            "adapted": list(map(asdict, tracker.takeovers)),
            **(facts or {}),
        },
        "overlaps": {},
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
    return replace(
        assemble(config, model.layout, components, labels, tensors, "streamed", history, summary), stream=series
    )


def _reworded(
    alarm: Alarm,
    slices: list[Any],
    series: dict[str, np.ndarray],
    components: Components,
    labels: dict[str, Labels],
    model: StreamModel,
) -> dict[str, Any]:
    """One of the highest slices, with its cause in the result's numbering of the components."""
    number = alarm.number
    verdict = [series[name][number] for name in ("anomaly", "sign", "ratio")]
    modes = [model.structure.names[n] for n in model.structure.modes[0] if n != model.time]

    def name_of(r: int) -> str:
        columns = {
            mode: replace(own, rows=own.rows[:, [r]]) for mode, own in components.factors.items() if mode in modes
        }
        return component_name(r, {mode: labels[mode].item(own.largest(1)[0].item()) for mode, own in columns.items()})

    cause = explain(verdict, name_of, model.rank, model.structure.tensors)
    return {"slice": slices[number], "anomaly": float(verdict[0]), "cause": cause, "cells": alarm.cells}


def _components(tracker: Tracker) -> tuple[Components, dict[str, Labels]]:
    """The factors, and the labels, in the order of the labels."""
    model, comm = tracker.model, tracker.comm
    factors, labels = [], {}
    for n, factor in enumerate(model.structure.factors):
        if n == model.time:
            labels[factor.name] = label_array(tracker.log.labels)
            rows = tracker.log.series.time_rows.astype(model.backend.dtype)
            ids = np.arange(comm.index, len(rows), comm.size)
            own = SpreadRows(rows[ids], ids, len(rows), comm)
        elif factor.is_weights:
            own = model.distributed(n)
        else:
            own, labels[factor.name] = _in_order(
                model.distributed(n), tracker.book.labels[factor.name].gather()[: model.lengths[n]]
            )
        factors.append(own)
    return standard_form(model.structure, factors), {mode: Labels(own) for mode, own in labels.items()}


def _in_order(factor: SpreadRows, labels: np.ndarray) -> tuple[SpreadRows, np.ndarray]:
    if labels.dtype != object and (labels[1:] > labels[:-1]).all():
        return factor, labels
    order = sort_order(labels)
    ids = np.argsort(order)[factor.ids]
    return replace(factor, rows=factor.rows[np.argsort(ids)], ids=np.sort(ids)), labels[order]
