"""The cells that a component accounts for most, or that lie behind an anomaly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from hpctensor.analysis.anomalies import expected_rows
from hpctensor.analysis.misfits import MOST_CELLS, Observed, check_count
from hpctensor.analysis.prediction import with_values
from hpctensor.analysis.queries import labels_at
from hpctensor.analysis.recorded import by_tensor, check_mode, one_tensor
from hpctensor.analysis.source_rows import source_rows
from hpctensor.cp.ktensor import FORECAST, Ktensors, values_at
from hpctensor.errors import InputError
from hpctensor.io.labels import label_text, match_rows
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

    def check(self, model: Ktensors) -> None:
        if model.status == FORECAST:
            raise InputError("A forecast has no data behind it. Ask the model that it was made from.")
        if not isinstance(self.at, Mapping):
            raise InputError('`at` gives a label for some modes, as in {"day": "2023-02-23"}.')
        if self.component is None and not self.at:
            raise InputError("Say what to explain: a component, as in --component 1, or a row, as in --at day=LABEL.")
        if self.component is not None and not _is_whole(self.component, 1, model.rank):
            raise InputError(f"There is no component {self.component!r}. They count from 1 to {model.rank}.")
        check_count(self.count)
        if not _is_whole(self.rows, 0, MOST_CELLS // self.count):
            raise InputError(f"Ask for 0 to {MOST_CELLS // self.count:,} rows for each cell, not {self.rows!r}.")
        if self.columns and not self.rows:
            raise InputError("The columns are those of the table's rows. Ask for those too, as in --rows 5.")


def explain(
    model: Ktensors, question: Question, data: Any, settings: Mapping[str, Any], comm: Communicator
) -> pl.DataFrame:
    """A line for each cell, or for each of its source rows, highest score first. Collective."""
    question.check(model)
    model = model.gathered()
    name = _tensor_of(model, question)
    at = _rows_at(model, name, question.at)
    given = by_tensor(model, data, [name], comm)
    observed = _within(Observed.read(model, name, given.get(name), settings, comm), at)
    if question.rows and not observed.source.table_modes:
        raise InputError(f"Tensor {name} is not read from a table, so its cells are all that there is. Leave rows out.")
    if question.component is None:
        for axis in at:
            observed.factors[axis] = expected_rows(model, model.modes[name][axis], settings, comm)
        cells = observed.worst(question.count, comm)
        expected = values_at(observed.factors, observed.weights, cells.coords)
        values = {"expected": expected, "score": observed.source.loss.deviance(cells.values, expected)}
    else:
        r = question.component - 1
        cells = observed.highest(lambda some: _parts(observed, r, some)["score"], question.count, comm)
        values = _parts(observed, r, cells)
    frame = with_values(labels_at(model, name, cells.coords), observed=cells.values, **values)
    if not observed.source.table_modes:
        return frame
    columns = [question.columns] if isinstance(question.columns, str) else question.columns
    found = source_rows(model, name, observed.source, cells, question.rows or _ROWS_CITED, columns, comm)
    if question.rows:
        # A column that has a mode's name, and that mode's labels, would say nothing new.
        plain = [mode.column for key, mode in observed.source.table_modes.items() if _is_verbatim(key, mode)]
        return _beside(frame[found.cells], [*found.origins, *(own for own in found.table if own.name not in plain)])
    cited: list[dict[str, list[str]]] = [{} for _ in range(len(cells))]
    for cell, (file, line) in zip(found.cells.tolist(), found.origins.iter_rows(), strict=True):
        cited[cell].setdefault(file, []).append(str(line))
    texts = ["; ".join(f"{file}:{','.join(lines)}" for file, lines in files.items()) or None for files in cited]
    return _beside(frame, [pl.Series("rows", found.counts), pl.Series("source", texts, pl.String)])


def _is_whole(number: Any, least: int, most: int) -> bool:
    return hasattr(number, "__index__") and least <= number <= most


def _is_verbatim(name: str, mode: Any) -> bool:
    return mode.column == name and not mode.is_binned and not mode.names


def _beside(frame: pl.DataFrame, columns: Sequence[pl.Series]) -> pl.DataFrame:
    """A column whose name is taken gets underscores after it."""
    for column in columns:
        name = column.name
        while name in frame.columns:
            name += "_"
        frame = frame.hstack([column.alias(name)])
    return frame


def _tensor_of(model: Ktensors, question: Question) -> str:
    if question.tensor is not None:
        return one_tensor(model, question.tensor)
    having = (name for name, modes in model.modes.items() if question.at.keys() <= set(axes_of(modes, "_")))
    return next(having, next(iter(model.modes)))


def _rows_at(model: Ktensors, tensor: str, at: Mapping[str, Any]) -> dict[int, int]:
    """For each axis that has a label, its row."""
    axes, rows = axes_of(model.modes[tensor], "_"), {}
    for axis, label in at.items():
        if axis not in axes:
            check_mode(model, axis)
            raise InputError(f'Tensor {tensor} has no mode "{axis}". Choose from {", ".join(axes)}.')
        labels = model.labels[model.modes[tensor][axes.index(axis)]]
        [row] = match_rows(np.array([label_text(label)], object), labels)
        if row < 0:
            raise InputError(f'The model has no {axis} "{label}". Its labels run from "{labels[0]}" to "{labels[-1]}".')
        rows[axes.index(axis)] = int(row)
    return rows


def _within(observed: Observed, at: Mapping[int, int]) -> Observed:
    chunks, rows = observed.tensor.chunks, list(observed.rows)
    for axis, row in at.items():
        if row not in rows[axis]:
            raise InputError(
                f"The data of tensor {observed.tensor.name} do not cover that {observed.tensor.modes[axis]}."
            )
        chunks = [kept for chunk in chunks if len(kept := chunk[chunk.coords[axis] == row])]
        rows[axis] = np.array([row])
    return replace(observed, tensor=replace(observed.tensor, chunks=chunks), rows=rows)


def _parts(observed: Observed, r: int, cells: Entries) -> dict[str, np.ndarray]:
    """A positive model shares a cell's value among its components. Any other is asked how much worse it is without."""
    x, m = cells.values, values_at(observed.factors, observed.weights, cells.coords)
    own = values_at([factor[:, r : r + 1] for factor in observed.factors], observed.weights[r : r + 1], cells.coords)
    loss = observed.source.loss
    score = x * own / np.maximum(m, 1e-300) if loss.nonnegative else loss.value(x, m - own) - loss.value(x, m)
    return {"prediction": m, "contribution": own, "score": score}
