"""Gathers what a report says of a model beside its components, and decides whether to read its data for that."""

from dataclasses import dataclass, field, replace
from typing import Any

from hpctensor.analysis.sources import has_own_data
from hpctensor.cp.ktensor import FORECAST, IMPORTED
from hpctensor.errors import InputError, argument
from hpctensor.io.files import find_files
from hpctensor.io.models.fitted import FittedModel, Forecast
from hpctensor.plots.panels import in_rows
from hpctensor.report.agreement import cells_panel, totals_panel
from hpctensor.report.cards import Card
from hpctensor.report.subject import Subject
from hpctensor.report.timeline import anomalies_card, forecast_card, forecast_of, stream_card

# One process reads the data, so by default only those that take it seconds.
_MOST_BYTES, _MOST_NONZEROS = 200 * 2**20, 5 * 10**6
_MOST_TENSORS = 6


@dataclass(frozen=True)
class Evidence:
    agreement: Card | None = None
    stream: Card | None = None
    anomalies: Card | None = None
    unusual: list[dict[str, Any]] = field(default_factory=list)
    """The leading rows of the anomalies' frame."""
    forecast: Card | None = None
    ahead: Forecast | None = None
    """The forecast in numbers."""


def evidence_of(subject: Subject, steps: int | None, read_data: bool | None) -> Evidence:
    """`steps` are the bins to forecast. With `read_data` left at None, the data are read if they are few. Local."""
    model = subject.model
    if steps and model.time and not subject.shows_time:
        raise InputError(f"A forecast shows the labels of {model.time.mode}. Add it to the modes to show.")
    ahead = None if model.time and not subject.shows_time else forecast_of(model, steps)
    forecast = forecast_card(model, ahead) if ahead else None
    if model.status in (IMPORTED, FORECAST):
        return Evidence(forecast=forecast, ahead=ahead)
    cells, obstacles = {}, {}
    tensors = [name for name, keys in model.settings.tensors.items() if keys.loss.models_mean][:_MOST_TENSORS]
    for name in () if read_data is False else model.modes:
        try:
            if obstacle := _obstacle(model, name, bool(read_data)):
                obstacles[name] = obstacle
            elif name in tensors:
                cells[name] = cells_panel(model, name)
        except InputError:
            if read_data:
                raise
            # The error itself would put paths and labels on the page.
            obstacles[name] = (
                f"They cannot be read, or have changed since the fit: {argument('read_data', True)} says why."
            )
    if read_data and obstacles:
        raise InputError(next(iter(obstacles.values())))
    remarks = [f"The cells of {name} are not compared. {obstacle}" for name, obstacle in obstacles.items()]
    if any(cells.values()):
        remarks.append("Dots on the orange line are where the model and the data agree.")
    totals = {name: totals_panel(model, name) for name in tensors if subject.shows_time}
    panels = [panel for name in tensors for panel in (cells.get(name), totals.get(name)) if panel]
    agreement = Card("Observed against fitted", "", in_rows(panels), remarks) if panels or remarks else None
    if not subject.shows_time:
        return Evidence(agreement)
    has_data = read_data is not False and not obstacles
    anomalies, unusual = anomalies_card(model if has_data else _without_data(model), subject.hidden)
    return Evidence(agreement, stream_card(model) if model.stream else None, anomalies, unusual, forecast, ahead)


def _without_data(model: FittedModel) -> FittedModel:
    """Returns the model with no way to its data, so that it is judged by the totals that it holds."""
    tensors = {name: keys.model_copy(update={"path": None}) for name, keys in model.settings.tensors.items()}
    return replace(model, settings=model.settings.model_copy(update={"tensors": tensors}), data={})


def _obstacle(model: FittedModel, tensor: str, at_any_size: bool) -> str | None:
    """Returns why the tensor's data are not to be read, if there is a reason."""
    patterns = model.settings.tensors[tensor].path
    if not has_own_data(model, tensor):
        return f"The model records no file for tensor {tensor}."
    size = sum(path.stat().st_size for path in find_files(patterns)) if patterns else 0
    if not at_any_size and (size > _MOST_BYTES or model.fitted_to(tensor).nonzeros > _MOST_NONZEROS):
        return f"They are many: {argument('read_data', True)} reads them all the same."
    return None
