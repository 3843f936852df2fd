"""A model with the record of its fit, as typed values. It is what a result file holds."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from pydantic import TypeAdapter

from hpctensor.config import Config
from hpctensor.cp.ktensor import Ktensors
from hpctensor.io.fingerprint import Fingerprint
from hpctensor.io.models.settings import settings_from

T = TypeVar("T")


@dataclass(frozen=True)
class Quality:
    """How well one tensor was fitted. A measure that does not apply to its loss is None."""

    nonzeros: int | None = None
    left_out: dict[str, int] = field(default_factory=dict)
    fit: float | None = None
    deviance_explained: float | None = None
    loss_per_event: float | None = None
    loss_per_nonzero: float | None = None
    held_out: float | None = None
    unexplained: float | None = None


@dataclass(frozen=True)
class LeadingLabels:
    """For each mode, the labels of a component's largest entries, and those entries' signs."""

    top: dict[str, list[Any]] = field(default_factory=dict)
    signs: dict[str, list[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class StreamRun:
    mode: str
    method: str = ""
    slices: int = 0
    warmup_slices: int = 0
    anomalies: list[dict[str, Any]] = field(default_factory=list)
    """The reports of the slices with the highest scores."""


@dataclass(frozen=True)
class Run:
    """What a report shows of the run that found a model. The fields have the names of the summary's keys."""

    tensors: dict[str, Quality] = field(default_factory=dict)
    components: list[LeadingLabels] = field(default_factory=list)
    solver: dict[str, Any] = field(default_factory=dict)
    iterations: int = 0
    starts: int = 1
    processes: int | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    svd_form: bool = False
    stream: StreamRun | None = None


@dataclass(frozen=True)
class ForecastTotals:
    """One tensor's total in each new bin, with the ends of its interval. None is a total that is not known."""

    total: list[float | None]
    low: list[float | None]
    high: list[float | None]
    backtest: dict[str, Any]


@dataclass(frozen=True)
class Forecast:
    mode: str
    labels: list[Any]
    season: int | None
    coverage: float
    tensors: dict[str, ForecastTotals]


@dataclass(frozen=True, kw_only=True)
class FittedModel(Ktensors):
    """Kruskal tensors, with how their data were read and fitted and what has been found out about them since."""

    settings: Config
    """Each tensor's source, loss and weight, and the penalties and constraints, with no `auto` left."""
    config: str = ""
    """The YAML of the run. It is for people: nothing but the reader of a result file parses it."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What the run told of itself, for the summary alone."""
    run: Run = Run()
    warnings: tuple[dict[str, str], ...] = ()
    """Why the fit should not be trusted: a `kind`, a `tensor` and a `message` for each doubt."""
    stream: dict[str, np.ndarray] = field(default_factory=dict)
    """After a stream, series with an entry for each row of the streamed mode."""
    forecast: Forecast | None = None
    stability: list[float] | None = None
    component_names: dict[int, str] = field(default_factory=dict)
    """The names that people gave, by the components' numbers, which count from 1."""
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    labels_as_written: bool = True
    """False for a model from when a table's labels became numbers wherever they could, as 3.10 did 3.1."""
    data: Mapping[str, Any] = field(default_factory=dict)
    """The arrays and frames that it was fitted to, by tensor. No file holds them."""
    other_inputs: tuple[Path, ...] = ()
    """The files of the model that this one was derived from."""

    @property
    def inputs(self) -> list[Path]:
        """The files and patterns that no output may replace."""
        return [*self.settings.inputs, *self.other_inputs]

    def expanded(self) -> Self:
        """Returns the model with its offsets as further components, and with settings that say so. Collective."""
        if not self.offsets:
            return self
        wide = super().expanded()
        tensors = {name: keys.model_copy(update={"offsets": []}) for name, keys in self.settings.tensors.items()}
        return replace(wide, settings=self.settings.model_copy(update={"rank": wide.rank, "tensors": tensors}))

    @property
    def summary(self) -> dict[str, Any]:
        """What `--json` prints. It is derived from the rest, and nothing in the package reads it back."""
        summary = self.facts | ({"forecast": asdict(self.forecast)} if self.forecast else {})
        if self.stability and "components" not in summary:
            summary["components"] = [{"share": share} for share in self.shares.tolist()]
        return annotated(summary, self.component_names, self.stability)


def annotated(summary: dict[str, Any], names: Mapping[int, str], stability: list[float] | None) -> dict[str, Any]:
    """Returns a copy of a summary in which each component has its `name` and its `stability`, if there are any."""
    summary = copy.deepcopy(summary)
    for number, component in enumerate(summary.get("components", ()), 1):
        if number in names:
            component["name"] = names[number]
        if stability:
            component["stability"] = stability[number - 1]
    return summary


def typed(kind: type[T], content: Any) -> T:
    """Returns a record of the given kind from plain data such as JSON holds. Keys that it lacks are passed over."""
    return _adapter(kind).validate_python(content)


_adapter: Any = cache(TypeAdapter)


def outline_of(model: Ktensors) -> dict[str, Any]:
    """Returns the facts of a model that no run has described: its status, its rank and its tensors' shapes."""
    tensors = {
        name: {"modes": list(modes), "shape": [len(model.labels[mode]) for mode in modes]}
        for name, modes in model.modes.items()
    }
    return {"status": model.status, "rank": model.rank, "tensors": tensors}


def without_record(model: Ktensors) -> FittedModel:
    """Returns a model that another program fitted. It has no sources and no penalties."""
    keys = {"rank": model.rank, "tensors": {name: {"loss": loss} for name, loss in model.losses.items()}}
    return FittedModel(**vars(model), settings=settings_from(keys, model.modes), facts=outline_of(model))
