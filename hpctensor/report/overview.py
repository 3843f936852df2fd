"""A model at a glance: why to doubt it, how well it fits, and a line for each component. It needs no plots."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader

from hpctensor.cp.ktensor import FORECAST
from hpctensor.io.models.fitted import FittedModel
from hpctensor.words import printable, rounded, shortened

MOST_LABELS = 3
_LINES_IN_A_NOTEBOOK = 20
_UNFINISHED = {
    "max_iterations": "The fit did not converge: it stopped at the limit of iterations.",
    "stalled": "The fit did not converge: it stalled.",
    "interrupted": "The fit did not converge: it was interrupted.",
}


@dataclass(frozen=True)
class Line:
    number: int
    name: str
    share: float
    stability: float | None
    tensors: list[str]
    """Those that it belongs to, if that is not all of them."""
    leading: dict[str, list[str]]
    """A few labels for each mode or category."""


@cache
def templates() -> Environment:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters.update(printable=printable, formatted=format, rounded=rounded, shortened=shortened)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def largest_first(model: FittedModel) -> list[int]:
    """The components' numbers, which count from 1."""
    return (np.argsort(-model.shares.round(12), kind="stable") + 1).tolist()


def warnings_of(model: FittedModel, general: Mapping[str, str]) -> list[str]:
    """`general` has, for some kinds of warning, words to use in place of their messages."""
    messages = [
        f"Tensor {own['tensor']}: {general[own['kind']]}" if own["kind"] in general else own["message"]
        for own in model.warnings
    ]
    unfinished = [_UNFINISHED[model.status]] if model.status in _UNFINISHED else []
    return list(dict.fromkeys(messages)) + unfinished


def line_of(model: FittedModel, number: int, leading: Mapping[str, Sequence[str]]) -> Line:
    tensors = model.tensors_of(number - 1)
    return Line(
        number,
        model.component_names.get(number, ""),
        float(model.shares[number - 1]),
        model.stability[number - 1] if model.stability else None,
        tensors if len(tensors) < len(model.modes) else [],
        {mode: list(labels) for mode, labels in leading.items() if labels},
    )


def leading_rows(values: np.ndarray, most: int) -> np.ndarray:
    """The rows of the largest entries, the largest first, without zeros."""
    sizes = abs(values)
    rows = np.sort(np.argpartition(-sizes, most)[:most]) if len(sizes) > most else np.arange(len(sizes))
    rows = rows[np.argsort(-sizes[rows], kind="stable")]
    return rows[sizes[rows] > 0]


def leading_labels(labels: Iterable[Any], values: np.ndarray) -> list[str]:
    """The first few of some labels that are in order of size. Those far below the first would only mislead."""
    pairs = zip(labels, values[:MOST_LABELS], strict=False)
    return [
        shortened(printable(label), 40) + " (\u2212)" * bool(value < 0)
        for label, value in pairs
        if abs(value) > 0.1 * abs(values[0])
    ]


def overview_of(model: FittedModel, lines: list[Line], warnings: list[str]) -> dict[str, Any]:
    """What the macros of overview.html take."""
    columns = dict.fromkeys(
        column for line in sorted(lines, key=lambda line: -len(line.leading)) for column in line.leading
    )
    lengths = {column: [len(", ".join(line.leading.get(column, ()))) for line in lines] for column in columns}
    widths = {column: 3 + min(max(np.quantile(own, 0.75), len(column)), 45) for column, own in lengths.items()}
    facts = {"model": model, "warnings": warnings, "is_forecast": model.status == FORECAST}
    return facts | {"lines": lines, "widths": widths}


def notebook_html(model: FittedModel) -> str:
    """The overview alone. It is not collective: a fit's leading labels were noted when it ended."""
    lines = []
    for number in largest_first(model)[:_LINES_IN_A_NOTEBOOK]:
        if model.run.components and (noted := model.run.components[number - 1]).top:
            found = {mode: (top, np.array(noted.signs.get(mode, [1] * len(top)))) for mode, top in noted.top.items()}
        else:
            modes = [mode for name in model.tensors_of(number - 1) for mode in model.modes[name]]
            columns = {mode: model.factors[mode].whole()[:, number - 1] for mode in modes}
            rows = {mode: leading_rows(column, MOST_LABELS) for mode, column in columns.items()}
            found = {mode: (model.labels[mode].take(own).tolist(), columns[mode][own]) for mode, own in rows.items()}
        lines.append(line_of(model, number, {mode: leading_labels(*pair) for mode, pair in found.items()}))
    return templates().get_template("notebook.html").render(overview_of(model, lines, warnings_of(model, {})))
