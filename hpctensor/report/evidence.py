"""Gathers what a report says of a model beside its components, and decides whether to read its data for that."""

from dataclasses import dataclass, field, replace
from typing import Any

from hpctensor.analysis.sources import has_own_data
from hpctensor.cp.ktensor import FORECAST, IMPORTED
from hpctensor.errors import InputError, argument
from hpctensor.io.files import find_files
from hpctensor.io.models.fitted import FittedModel
from hpctensor.plots.panels import in_rows
from hpctensor.report.agreement import cells_panel, totals_panel
from hpctensor.report.cards import Card
from hpctensor.report.subject import Subject
from hpctensor.report.timeline import anomalies_card, forecast_card, stream_card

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


def evidence_of(subject: Subject, steps: int | None, read_data: bool | None) -> Evidence:
    """`steps` are the bins to forecast. With `read_data` left at None, the data are read if they are few. Local."""
    model = subject.model
    if model.status in (IMPORTED, FORECAST):
        return Evidence(forecast=forecast_card(model, steps))
    forecast = forecast_card(model, steps)
    cells, remarks = {}, []
    tensors = [name for name, keys in model.settings.tensors.items() if keys.loss.models_mean][:_MOST_TENSORS]
    has_data = read_data is not False
    for name in model.modes if has_data else ():
        try:
            _check_readable(subject, name, bool(read_data))
            cells[name] = cells_panel(model, name) if name in tensors else None
        except InputError as error:
            if read_data:
                raise
            has_data = False
            remarks.append(f"The cells of {name} are not compared. {error}")
    panels = [panel for name in tensors for panel in (cells.get(name), totals_panel(model, name)) if panel]
    agreement = Card("Observed against fitted", "", in_rows(panels), remarks) if panels or remarks else None
    if model.stream:
        return Evidence(agreement, stream_card(model), forecast=forecast)
    anomalies, unusual = anomalies_card(model if has_data else _without_data(model))
    return Evidence(agreement, None, anomalies, unusual, forecast)


def _without_data(model: FittedModel) -> FittedModel:
    """Returns the model with no way to its data, so that it is judged by the totals that it holds."""
    tensors = {name: keys.model_copy(update={"path": None}) for name, keys in model.settings.tensors.items()}
    return replace(model, settings=model.settings.model_copy(update={"tensors": tensors}), data={})


def _check_readable(subject: Subject, tensor: str, at_any_size: bool) -> None:
    patterns = subject.model.settings.tensors[tensor].path
    if not has_own_data(subject.model, tensor):
        raise InputError(f"The model records no file for tensor {tensor}.")
    size = sum(path.stat().st_size for path in find_files(patterns)) if patterns else 0
    if not at_any_size and (size > _MOST_BYTES or subject.model.fitted_to(tensor).nonzeros > _MOST_NONZEROS):
        raise InputError(f"They are many: {argument('read_data', True)} reads them all the same.")
