"""A model's values for a table of labels, or for coordinates."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import numpy as np
import polars as pl

from hpctensor.analysis.aligned import standardization_of
from hpctensor.analysis.arguments import one_tensor
from hpctensor.analysis.batches import IndexFile, answers
from hpctensor.analysis.queries import CellFinder, Located
from hpctensor.analysis.sources import loss_of, sources_with
from hpctensor.config.given_data import axis_order, is_data_array
from hpctensor.cp.ktensor import values_at
from hpctensor.errors import InputError
from hpctensor.io.files import format_of
from hpctensor.io.models.fitted import FittedModel
from hpctensor.labels import Labels
from hpctensor.observations import slope_of_mean
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import CHUNK_ENTRIES, axes_of

T = TypeVar("T")
Units: TypeAlias = Literal["model", "data"]
Unknown: TypeAlias = Literal["refuse", "nan"]


@dataclass(frozen=True)
class Predictor:
    """One tensor's model, with whole factors A_n. Its value at a cell is link(sum_r w_r prod_n A_n[i_n, r])."""

    factors: list[np.ndarray]
    weights: np.ndarray
    link: Callable[[np.ndarray], np.ndarray] | None = None

    @staticmethod
    def of(model: FittedModel, tensor: str, units: str, settings: Mapping[str, Any], comm: Communicator) -> "Predictor":
        """Returns the predictor of the model's value, or in the data's units, of the expected datum. Collective.

        The expected datum is the inverse link of the model's value, with any standardization undone.
        """
        _check_choice("units", units, Units)
        model = model.expanded()
        factors = [model.factors[mode].whole() for mode in model.modes[tensor]]
        weights = model.weights[tensor].astype(float)
        if units == "model":
            return Predictor(factors, weights)
        loss = loss_of(model, tensor, settings, comm)
        standardization = standardization_of(model, tensor, comm)
        if (slope := slope_of_mean(loss)) is None:
            if standardization:
                raise InputError(
                    f"Tensor {tensor} is standardized, and its loss has a link. Ask for the model's units."
                )
            return Predictor(factors, weights, loss.mean)
        plain = Predictor(factors, slope * weights)
        if not standardization:
            return plain
        rows = Labels(standardization.labels).find(model.labels[standardization.mode].gather())
        means = np.where(rows < 0, np.nan, standardization.means[rows])
        deviations = np.nan_to_num(standardization.deviations[rows], posinf=0)
        return plain._unstandardized(model.modes[tensor].index(standardization.mode), means, deviations)

    def _unstandardized(self, axis: int, means: np.ndarray, deviations: np.ndarray) -> "Predictor":
        """Returns the predictor of deviation * value + mean. The means become one more component."""
        factors = [
            np.column_stack([own * deviations[:, None], means] if n == axis else [own, np.ones(len(own))])
            for n, own in enumerate(self.factors)
        ]
        return Predictor(factors, np.append(self.weights, 1.0))

    def at(self, coords: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the value at each cell, or NaN for one that has -1 among its coordinates."""
        values = values_at(self.factors, self.weights, coords)
        for index in coords:
            values[index < 0] = np.nan
        return self.link(values) if self.link else values


def _check_choice(argument: str, given: Any, choices: Any) -> None:
    if not isinstance(given, str) or given not in get_args(choices):
        raise InputError(f"{argument}: give {' or '.join(get_args(choices))}, not {given!r}.")


def cell_finder(model: FittedModel, tensor: str, settings: Mapping[str, Any], comm: Communicator) -> CellFinder:
    """Returns what finds the tensor's cells in a table of questions. Collective."""
    # A table of questions is UTF-8 like any other, whatever the fitted one was.
    sources = dict(sources_with(model, settings, comm))
    if not any(key.rpartition(".")[2] == "encoding" for key in settings):
        sources[tensor] = sources[tensor].model_copy(update={"encoding": None})
    return CellFinder(model, tensor, sources)


def predictions(
    model: FittedModel,
    cells: Any,
    tensor: str | None,
    settings: Mapping[str, Any],
    comm: Communicator,
    units: str,
    unknown: str,
    form: Callable[[pl.DataFrame], T],
) -> Iterator[T | None]:
    """Yields a `form` of each batch of process 0's cells in turn, and on the others as many times None. Collective.

    A batch has the columns that name its cells, and last the model's value. All processes work on those of a file.
    """
    finder, predictor = _prepared(model, tensor, settings, comm, units, unknown)

    def answer(found: Located) -> T:
        return form(with_values(found.columns, prediction=predictor.at(list(found.rows.values()))))

    if path := comm.broadcast(Path(cells) if isinstance(cells, str | os.PathLike) else None):
        yield from answers(path, finder, answer, comm)
        return
    with comm.agreement():
        found = located(cells, finder) if comm.is_root else None
    yield None if found is None else answer(found)


def predicted(
    model: FittedModel,
    cells: Any,
    tensor: str | None,
    settings: Mapping[str, Any],
    comm: Communicator,
    units: str,
    unknown: str,
) -> Any:
    """Returns the values at process 0's cells, on every process. A DataArray gets one like it. Collective."""
    if not comm.broadcast(is_data_array(cells)):
        batches = predictions(model, cells, tensor, settings, comm, units, unknown, lambda table: table.to_series(-1))
        parts = [part.to_numpy() for part in batches if part is not None]
        return comm.broadcast(np.concatenate(parts) if comm.is_root else None)
    finder, predictor = _prepared(model, tensor, settings, comm, units, unknown)
    with comm.agreement():
        found = _on_grid(cells, finder, predictor) if comm.is_root else None
    return comm.broadcast(found)


def _prepared(
    model: FittedModel, tensor: str | None, settings: Mapping[str, Any], comm: Communicator, units: str, unknown: str
) -> tuple[CellFinder, Predictor]:
    _check_choice("unknown", unknown, Unknown)
    name = one_tensor(model, tensor)
    finder = replace(cell_finder(model, name, settings, comm), is_strict=unknown == "refuse")
    return finder, Predictor.of(model, name, units, settings, comm)


def _on_grid(grid: Any, finder: CellFinder, predictor: Predictor) -> Any:
    """Returns the values at all the cells of a DataArray. A dimension with no coordinate goes by position."""
    modes = finder.model.modes[finder.tensor]
    order, rows = axis_order(finder.argument, list(map(str, grid.dims)), list(modes)), []
    for n, (heading, axis) in enumerate(zip(axes_of(modes, "_"), order, strict=True)):
        if (labels := grid.indexes.get(grid.dims[axis])) is not None:
            rows.append(finder.in_table(labels.to_flat_index().to_frame(False, heading), [n]).rows[n])
        elif grid.shape[axis] == len(predictor.factors[n]):
            rows.append(np.arange(grid.shape[axis]))
        else:
            raise InputError(f"{finder.argument}: {heading} has another length than the model's. Give it a coordinate.")
    values = np.empty(grid.size)
    for start in range(0, grid.size, CHUNK_ENTRIES):
        places = np.unravel_index(np.arange(start, min(start + CHUNK_ENTRIES, grid.size)), grid.shape)
        values[start : start + CHUNK_ENTRIES] = predictor.at(
            [own[places[n]] for own, n in zip(rows, order, strict=True)]
        )
    return grid.copy(data=values.reshape(grid.shape)).drop_encoding()


def with_values(labels: list[pl.Series], **values: np.ndarray) -> pl.DataFrame:
    """Returns a frame of the labels and the values. A value's name that a mode has gets an underscore."""
    taken = {column.name for column in labels}
    return pl.DataFrame([*labels, *(pl.Series(name + "_" * (name in taken), each) for name, each in values.items())])


def located(cells: Any, finder: CellFinder, optional: Collection[int] = ()) -> Located:
    """Returns all the cells of a table, a .tns file or an array of indices. A table may lack the `optional` axes."""
    order = len(finder.model.modes[finder.tensor])
    if isinstance(cells, str | os.PathLike) and format_of(Path(cells)) == "tns":
        file = IndexFile(Path(cells), finder)
        return file.located(list(file.pieces()), file.bases())
    if isinstance(cells, np.ndarray | list | tuple):
        return finder.at_indices(_as_indices(cells, order, finder.argument).T, [0] * order, finder.argument)
    return finder.in_table(cells, set(range(order)) - set(optional))


def _as_indices(cells: Any, order: int, argument: str) -> np.ndarray:
    try:
        indices = np.array(cells, float, ndmin=2)
    except (TypeError, ValueError):
        indices = np.zeros(1)
    if indices.size and indices.shape[1:] != (order,):
        raise InputError(
            f"{argument}: give a row of {order} indices for each cell. For labels, pass a table or a dict."
        )
    return indices.reshape(-1, order)
