"""The cards of a model's course in time: its stream, its anomalies and its forecast."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from hpctensor.analysis.anomalies import anomalies
from hpctensor.analysis.forecast import forecast
from hpctensor.analysis.row_measures import totals_along
from hpctensor.cp.ktensor import FORECAST
from hpctensor.errors import InputError
from hpctensor.expectation.seasons import calendar_seasons
from hpctensor.io.models.fitted import FittedModel, Forecast
from hpctensor.labels import joined, label_text
from hpctensor.parallel.communicator import Communicator
from hpctensor.plots.charts import Scale, extremes, lines, scale_of
from hpctensor.plots.panels import ORANGE, Panel, in_rows
from hpctensor.report.cards import Card
from hpctensor.words import HIDDEN, counted, printable

_FALSE_DISCOVERY_RATE = 0.05
_MOST_LISTED = 10
_FEWEST_BINS, _MOST_BINS_SCORED = 12, 20_000
_PAST_SHOWN = 5
_MOST_DETAILS = 2


def stream_card(model: FittedModel) -> Card:
    facts, series = model.run.stream, model.stream
    assert facts is not None
    labels = model.labels[facts.mode].gather()
    scale = scale_of(labels)
    note = _by(facts.mode, scale)
    names = {"local_loss": "local: just after it", "global_loss": "global: with the final factors"}
    losses = {name: series[key] for key, name in names.items() if key in series}
    panels = [
        Panel("loss of each slice", note, partial(lines, scale=scale, series=losses), 450),
        Panel("seconds", note, partial(lines, scale=scale, series={"": series["seconds"]}, beside=0), 300),
    ]
    heading = f"{facts.slices:,} slices, {facts.warmup_slices:,} of them in the warm-up; {facts.method}"
    return Card("The stream", heading, in_rows(panels))


def anomalies_card(model: FittedModel, hidden: Collection[str]) -> tuple[Card | None, list[dict[str, Any]]]:
    """The card, and the leading discoveries. Neither has a label of the `hidden` modes."""
    assert model.time is not None
    labels = model.labels[model.time.mode]
    # A stream has scored its slices already.
    if len(labels) < _FEWEST_BINS or (len(labels) > _MOST_BINS_SCORED and "sign" not in model.stream):
        return None, []
    try:
        frame = anomalies(model, None, None, None, {}, Communicator(), hidden)
    except InputError:
        return Card("Anomalies", "", [], ["None are scored: `hpctensor anomalies` says why."]), []
    rows = labels.find(frame["label"].to_numpy(), by="text")
    scores = np.empty(len(labels))
    scores[rows] = frame["score"].to_numpy()
    is_found = frame["q_value"] <= _FALSE_DISCOVERY_RATE
    unusual = [
        row | _details(model, row["label"], hidden) for row in frame.filter(is_found).head(_MOST_LISTED).to_dicts()
    ]
    note = f"{is_found.sum():,} of {len(labels):,} bins, at a false discovery rate of {_FALSE_DISCOVERY_RATE:.0%}"
    panel = _scores_panel(model.time.mode, labels.gather(), scores, rows[is_found.to_numpy()])
    remark = "Orange dots mark the significant bins." if unusual else "No bin is significant."
    return Card("Anomalies", note, in_rows([panel]), [remark]), unusual


def _details(model: FittedModel, label: Any, hidden: Collection[str]) -> dict[str, list[dict[str, Any]]]:
    """The `rows` and the `cells` that a stream explained worst in a slice, if it kept them."""
    alarms = model.run.stream.anomalies if model.run.stream else []
    alarm = next((own for own in alarms if label_text(own["slice"]) == label_text(label)), {})
    shown = [mode for mode in model.factors if mode not in hidden]
    rows = [row for row in alarm.get("rows", []) if row["mode"] in shown]
    cells = []
    for cell in alarm.get("cells", [])[:_MOST_DETAILS]:
        cells.append(
            cell | {"labels": {mode: own if mode in shown else HIDDEN for mode, own in cell["labels"].items()}}
        )
    return {"rows": rows[:_MOST_DETAILS], "cells": cells}


def forecast_of(model: FittedModel, steps: int | None) -> Forecast | None:
    """A model that is itself a forecast has its own. One that was asked for and cannot be made is refused."""
    if model.status == FORECAST and not steps:
        return model.forecast if steps is None else None
    if steps is None:
        return _usual_forecast(model)
    return forecast(model, steps, None, 0.9, Communicator()).forecast if steps else None


def forecast_card(model: FittedModel, facts: Forecast) -> Card | None:
    panels, remarks = [], []
    for name, own in facts.tensors.items():
        if all(total is None for total in own.total):
            continue
        panels.append(_forecast_panel(model, name, facts))
        if errors := own.backtest["totals"]:
            trials = counted(own.backtest["forecasts"], "earlier forecast")
            words = "missed the totals by {forecast:.1%}, and the seasonal mean by {seasonal_mean:.1%}".format(**errors)
            remarks.append(f"{printable(name)}: {trials} {words}.")
    note = f"the next {counted(len(facts.labels), 'bin')}, with {facts.coverage:.0%} intervals"
    return Card("Forecast", note, in_rows(panels), remarks) if panels else None


def _usual_forecast(model: FittedModel) -> Forecast | None:
    if not model.time or (bins := len(model.labels[model.time.mode])) < _FEWEST_BINS:
        return None
    steps = min(2 * min(calendar_seasons(model.time.every), default=4), bins // 4)
    try:
        return forecast(model, steps, None, 0.9, Communicator()).forecast
    except InputError:
        return None


def _by(mode: str, scale: Scale) -> str:
    return f"by {printable(mode)}" + f"; {scale.note}" * bool(scale.note)


def _scores_panel(mode: str, labels: np.ndarray, scores: np.ndarray, marked: np.ndarray) -> Panel:
    scale = scale_of(labels)

    def draw(axes: Axes) -> None:
        lines(axes, scale, {"": scores}, beside=0)
        axes.plot(scale.positions[marked], scores[marked], "o", color=ORANGE, markersize=3.5)

    return Panel("anomaly score", _by(mode, scale), draw, 840, ", ".join(map(printable, labels[marked[:_MOST_LISTED]])))


def _forecast_panel(model: FittedModel, tensor: str, facts: Forecast) -> Panel:
    """The next totals with their intervals, after the latest that are known."""
    mode = facts.mode
    labels = model.labels[mode].gather()
    ahead = np.array(facts.labels, object if labels.dtype == object else None)
    recent = slice(0) if model.status == FORECAST else slice(-_PAST_SHOWN * max(len(ahead), 8), None)
    scale = scale_of(joined(labels[recent], ahead))
    past = totals_along(model, tensor, mode)[recent]
    totals = facts.tensors[tensor]
    total, low, high = (np.r_[past * np.nan, np.array(own, float)] for own in (totals.total, totals.low, totals.high))
    known = {
        "fitted" if model.fitted_to(tensor).totals is None else "observed": np.r_[past, np.full(len(ahead), np.nan)]
    }

    def draw(axes: Axes) -> None:
        lines(axes, scale, (known if len(past) else {}) | {"forecast": total}, np.r_[0, low, high])
        rows = np.union1d(extremes(low), extremes(high))
        colour = axes.lines[-1].get_color()
        axes.fill_between(scale.positions[rows], low[rows], high[rows], color=colour, alpha=0.16, linewidth=0)

    return Panel(tensor, f"total {_by(mode, scale)}", draw, 400)
