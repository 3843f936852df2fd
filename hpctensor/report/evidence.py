"""Sets a model beside its data: observed against fitted, and the cards of its course in time."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from hpctensor.analysis.aligned import read_aligned
from hpctensor.analysis.recorded import config_for
from hpctensor.analysis.row_measures import sizes_of
from hpctensor.cp.ktensor import FORECAST, IMPORTED, Ktensors, values_at
from hpctensor.errors import InputError
from hpctensor.io.cells import distinct_cells
from hpctensor.io.files import find_files
from hpctensor.objective.losses import LOSSES
from hpctensor.parallel.communicator import Communicator
from hpctensor.plots.charts import against, lines, scale_of
from hpctensor.plots.panels import Panel, in_rows
from hpctensor.report.cards import Card
from hpctensor.report.subject import Subject
from hpctensor.report.timeline import anomalies_card, forecast_card, stream_card
from hpctensor.tensor import mode_of
from hpctensor.words import printable

# One process reads the data, so by default only those that take it seconds.
_MOST_BYTES, _MOST_NONZEROS = 200 * 2**20, 5 * 10**6
_CELLS_SHOWN, _MOST_TENSORS = 3000, 6


@dataclass(frozen=True)
class Evidence:
    agreement: Card | None = None
    stream: Card | None = None
    anomalies: Card | None = None
    unusual: list[dict[str, Any]] = field(default_factory=list)
    """The leading rows of the anomalies' frame."""
    forecast: Card | None = None


def evidence_of(subject: Subject, steps: int | None, read_data: bool | None, data: Mapping[str, Any]) -> Evidence:
    """`steps` are the bins to forecast, and `data` the arrays and frames that were fitted, by tensor. Local."""
    model = subject.model
    if model.status in (IMPORTED, FORECAST):
        return Evidence(forecast=forecast_card(model, steps))
    forecast = forecast_card(model, steps)
    panels, remarks = [], []
    tensors = [name for name, loss in model.losses.items() if loss in LOSSES and LOSSES[loss].models_mean]
    has_data = read_data is not False
    for name in model.modes if has_data else ():
        try:
            _check_readable(subject, name, name in data, bool(read_data))
            panels += _cell_panels(model, name, data.get(name)) if name in tensors[:_MOST_TENSORS] else []
        except InputError as error:
            if read_data:
                raise
            has_data = False
            remarks.append(f"The cells of {name} are not compared. {error}")
    panels += [panel for name in tensors[:_MOST_TENSORS] if (panel := _totals_panel(model, name))]
    agreement = Card("Observed against fitted", "", in_rows(panels), remarks) if panels or remarks else None
    if model.stream:
        return Evidence(agreement, stream_card(model), forecast=forecast)
    # Without its configuration a model names no files, and is judged by the totals that it holds.
    anomalies, unusual = anomalies_card(model if has_data else replace(model, config=""), data if has_data else {})
    return Evidence(agreement, None, anomalies, unusual, forecast)


def _check_readable(subject: Subject, tensor: str, is_in_memory: bool, at_any_size: bool) -> None:
    patterns = subject.sources[tensor].path
    if not patterns and not is_in_memory:
        raise InputError(f"The model records no file for {tensor}.")
    size = sum(path.stat().st_size for path in find_files(patterns)) if patterns else 0
    if not at_any_size and (size > _MOST_BYTES or subject.model.fitted_to(tensor).nonzeros > _MOST_NONZEROS):
        raise InputError("They are many: --read-data reads them all the same.")


def _cell_panels(model: Ktensors, name: str, data: Any) -> list[Panel]:
    """A random sample of the cells that are listed."""
    comm, fitted, rng = Communicator(), model.fitted_to(name), np.random.default_rng(0)
    [tensor] = read_aligned(model, config_for(model, {name: data}, None, {}, comm).tensors, None, comm).dataset.tensors
    factors = [model.factors[mode_of(axis)].whole() for axis in model.modes[name]]
    pairs, count, total, magnitude = [], 0, 0.0, 0.0
    for cells in filter(None, distinct_cells(tensor.chunks, list(map(len, factors)), comm)):
        cells = cells[~np.isnan(cells.values) & ((cells.values != 0) | (tensor.absent != "zero"))]
        count += len(cells)
        total += cells.values.sum()
        magnitude += abs(cells.values).sum()
        if len(sample := cells[rng.random(len(cells)) * fitted.nonzeros < _CELLS_SHOWN]):
            pairs.append([values_at(factors, model.weights[name], sample.coords), sample.values])
    recorded = model.summary.get("tensors", {}).get(name, {}).get("sum", total)
    if not model.stream and (count != fitted.nonzeros or abs(total - recorded) > 1e-5 * magnitude):
        raise InputError(f"The data of {name} have changed since the fit.")
    if not pairs:
        return []
    modelled, observed = np.hstack(pairs)
    kind = "nonzeros" if tensor.absent == "zero" else "cells"
    note = f"observed up, fitted across; {len(observed):,} of {count:,} {kind}"
    return [Panel(name, note, partial(against, fitted_values=modelled, observed=observed), 230, note)]


def _totals_panel(model: Ktensors, name: str) -> Panel | None:
    observed = model.fitted_to(name).totals
    if observed is None or not model.time:
        return None
    mode = model.time.mode
    fitted = np.where(np.isnan(observed), np.nan, model.factors[mode].whole() @ sizes_of(model, name, mode))
    scale = scale_of(model.labels[mode])
    draw = partial(lines, scale=scale, series={"observed": observed, "fitted": fitted}, beside=0)
    return Panel(name, f"total by {printable(mode)}; {scale.note}".removesuffix("; "), draw, 500)
