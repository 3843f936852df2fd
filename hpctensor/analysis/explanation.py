"""The cells that a component accounts for most, or that lie behind an anomaly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from hpctensor.analysis.arguments import MOST_CELLS, check_count, checked_mode, is_whole, one_tensor
from hpctensor.analysis.data import observations_of, read_data
from hpctensor.analysis.prediction import with_values
from hpctensor.analysis.queries import labels_at
from hpctensor.analysis.source_rows import source_rows
from hpctensor.analysis.sources import data_by_tensor
from hpctensor.analysis.time_modes import expected_factor
from hpctensor.cp.ktensor import FORECAST, values_at
from hpctensor.errors import InputError, argument, by_front_end
from hpctensor.io.models.fitted import FittedModel
from hpctensor.labels import label_text
from hpctensor.observations import Observations
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries, axes_of

_ROWS_CITED = 5


@dataclass(frozen=True)
class Question:
    """The arguments of `Model.events` that say what to find."""

    component: int | None
    count: int
    at: Mapping[str, Any]
    rows: int
    columns: Sequence[str]
    tensor: str | None

    def check(self, model: FittedModel) -> None:
        if model.status == FORECAST:
            raise InputError("A forecast has no data behind it. Ask the model that it was made from.")
        if not isinstance(self.at, Mapping):
            raise InputError('`at` gives a label for some modes, as in {"day": "2023-02-23"}.')
        if self.component is None and not self.at:
            row = by_front_end("--at day=LABEL", 'at={"day": label}')
            raise InputError(
                f"Say what to explain: a component, as in {argument('component', 1)}, or a row, as in {row}."
            )
        if self.component is not None and not is_whole(self.component, 1, model.rank):
            raise InputError(f"There is no component {self.component!r}. They count from 1 to {model.rank}.")
        check_count(self.count)
        if not is_whole(self.rows, 0, MOST_CELLS // self.count):
            raise InputError(f"Ask for 0 to {MOST_CELLS // self.count:,} rows for each cell, not {self.rows!r}.")
        if self.columns and not self.rows:
            raise InputError(
                f"The columns are those of the table's rows. Ask for those too, as in {argument('rows', 5)}."
            )


def explain(
    model: FittedModel, question: Question, data: Any, settings: Mapping[str, Any], comm: Communicator
) -> pl.DataFrame:
    """Returns the cells behind a component or an anomaly, or their source rows, highest score first. Collective."""
    model = model.gathered().expanded()
    question.check(model)
    among = _tensors_meant(model, question)
    given = data_by_tensor(model, data, among, comm, default=among[0])
    name = next(iter(given or among))
    at = _rows_at(model, name, question.at)
    config, aligned = read_data(model, {name: given.get(name)}, settings, comm)
    source = config.tensors[name]
    observations = observations_of(model, config, aligned, comm)[name].within(at)
    if question.rows and not source.table_modes:
        raise InputError(f"Tensor {name} is not read from a table, so its cells are all that there is. Leave rows out.")
    if question.component is None:
        factors = list(observations.factors)
        for axis in at:
            factors[axis] = expected_factor(model, model.modes[name][axis], comm)
        observations = observations.with_model(factors)
        cells = observations.worst(question.count)
        expected = observations.values_at(cells.coords)
        values = {"expected": expected, "score": cells.weighted(source.loss.deviance(cells.values, expected))}
    else:
        attribution = partial(_attribution, observations, question.component - 1)
        cells = observations.highest(lambda some, modelled: attribution(some, modelled)["score"], question.count)
        values = attribution(cells, observations.values_at(cells.coords))
    frame = with_values(labels_at(model, name, cells.coords), observed=cells.values, **values)
    if not source.table_modes:
        return frame
    found = source_rows(model, name, source, cells, question.rows or _ROWS_CITED, question.columns, comm)
    if question.rows:
        # A column that has a mode's name, and that mode's labels, would say nothing new.
        plain = [mode.column for key, mode in source.table_modes.items() if _is_verbatim(key, mode)]
        return _beside(frame[found.cells], [*found.origins, *(own for own in found.table if own.name not in plain)])
    cited: list[dict[str, list[str]]] = [{} for _ in range(len(cells))]
    for cell, (file, line) in zip(found.cells.tolist(), found.origins.iter_rows(), strict=True):
        cited[cell].setdefault(file, []).append(str(line))
    texts = ["; ".join(f"{file}:{','.join(lines)}" for file, lines in files.items()) or None for files in cited]
    return _beside(frame, [pl.Series("rows", found.counts), pl.Series("source", texts, pl.String)])


def _is_verbatim(name: str, mode: Any) -> bool:
    return mode.column == name and not mode.is_binned and not mode.names


def _beside(frame: pl.DataFrame, columns: Sequence[pl.Series]) -> pl.DataFrame:
    """Returns the frame with more columns. One whose name is taken gets underscores after it."""
    for column in columns:
        name = column.name
        while name in frame.columns:
            name += "_"
        frame = frame.hstack([column.alias(name)])
    return frame


def _tensors_meant(model: FittedModel, question: Question) -> list[str]:
    """Returns the tensor that was named, or else those that have the modes of `at`.

    Those in which the component is negligible come last.
    """
    if question.tensor is not None:
        return [one_tensor(model, question.tensor)]
    having = [name for name, modes in model.modes.items() if question.at.keys() <= set(axes_of(modes, "_"))]
    its_own = model.modes if question.component is None else model.tensors_of(question.component - 1)
    return sorted(having or model.modes, key=lambda name: name not in its_own)


def _rows_at(model: FittedModel, tensor: str, at: Mapping[str, Any]) -> dict[int, int]:
    """Returns the model's row for each label in `at`, by its axis in the tensor."""
    axes, rows = axes_of(model.modes[tensor], "_"), {}
    for axis, label in at.items():
        if axis not in axes:
            checked_mode(model, axis)
            raise InputError(f'Tensor {tensor} has no mode "{axis}". Choose from {", ".join(axes)}.')
        labels = model.labels[model.modes[tensor][axes.index(axis)]]
        [row] = labels.find(np.array([label_text(label)], object))
        if row < 0:
            first, last = labels.take([0, -1])
            raise InputError(f'The model has no {axis} "{label}". Its labels run from "{first}" to "{last}".')
        rows[axes.index(axis)] = int(row)
    return rows


def _attribution(observations: Observations, r: int, cells: Entries, m: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the model's value m at each cell, the contribution c of component r to it, and a score.

    A nonnegative model shares a cell's value x among its components, so the score is x c / m. For any other it is
    f(x, m - c) - f(x, m): how much the loss f would rise without the component. Either is times the cell's weight.
    """
    x, loss = cells.values, observations.loss
    columns = [factor[:, r : r + 1] for factor in observations.factors]
    own = values_at(columns, observations.weights[r : r + 1], cells.coords) if len(cells) else m
    score = x * own / np.maximum(m, 1e-300) if loss.nonnegative else loss.value(x, m - own) - loss.value(x, m)
    return {"prediction": m, "contribution": own, "score": cells.weighted(score)}
