"""A model's values for a table of labels, or for coordinates."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import polars as pl

from hpctensor.analysis.queries import CellFinder, Located
from hpctensor.analysis.recorded import config_for, one_tensor, recorded_sources, recorded_standardization
from hpctensor.config.given_data import axis_order, is_data_array
from hpctensor.cp.ktensor import Ktensors, values_at
from hpctensor.errors import InputError, reading
from hpctensor.io.files import format_of, open_bytes
from hpctensor.io.labels import are_indices, label_series, match_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import CHUNK_ENTRIES, axes_of

Units: TypeAlias = Literal["model", "data"]
Unknown: TypeAlias = Literal["refuse", "nan"]
_PROBES = np.array([0.1, 2.0, 7.0])


@dataclass(frozen=True)
class Predictor:
    """One tensor's model, as whole factors. Its value at a cell is the `link` of the usual sum over components."""

    factors: list[np.ndarray]
    weights: np.ndarray
    link: Callable[[np.ndarray], np.ndarray] | None = None

    @staticmethod
    def of(model: Ktensors, tensor: str, units: str, settings: Mapping[str, Any], comm: Communicator) -> "Predictor":
        """In the data's units, a value is the expected datum, before any standardization. Collective."""
        _check_choice("units", units, Units)
        factors = [model.factors[mode].whole() for mode in model.modes[tensor]]
        weights = model.weights[tensor].astype(float)
        if units == "model":
            return Predictor(factors, weights)
        given = {key: value for key, value in settings.items() if key.rpartition(".")[2] == "loss"}
        mean = config_for(model, {tensor: np.zeros(0)}, None, given, comm).tensors[tensor].loss.settled().mean
        standardization = recorded_standardization(tensor, recorded_sources(model, {}, comm)[tensor], model, comm)
        slope = mean(np.ones(1))[0]
        if not np.allclose(mean(_PROBES), slope * _PROBES):
            if standardization:
                raise InputError(
                    f"Tensor {tensor} is standardized, and its loss has a link. Ask for the model's units."
                )
            return Predictor(factors, weights, mean)
        plain = Predictor(factors, slope * weights)
        if not standardization:
            return plain
        rows = match_rows(model.labels[standardization.mode], standardization.labels)
        means = np.where(rows < 0, np.nan, standardization.means[rows])
        deviations = np.nan_to_num(standardization.deviations[rows], posinf=0)
        return plain._unstandardized(model.modes[tensor].index(standardization.mode), means, deviations)

    def _unstandardized(self, axis: int, means: np.ndarray, deviations: np.ndarray) -> "Predictor":
        """The means are one more component, which is constant in the other modes."""
        factors = [
            np.column_stack([own * deviations[:, None], means] if n == axis else [own, np.ones(len(own))])
            for n, own in enumerate(self.factors)
        ]
        return Predictor(factors, np.append(self.weights, 1.0))

    def at(self, coords: Sequence[np.ndarray]) -> np.ndarray:
        """NaN for a cell with a row of -1."""
        values = values_at(self.factors, self.weights, coords)
        for index in coords:
            values[index < 0] = np.nan
        return self.link(values) if self.link else values


def _check_choice(argument: str, given: Any, choices: Any) -> None:
    if given not in get_args(choices):
        raise InputError(f"{argument}: give {' or '.join(get_args(choices))}, not {given!r}.")


def cell_finder(model: Ktensors, tensor: str, settings: Mapping[str, Any], comm: Communicator) -> CellFinder:
    """Collective."""
    # A table of questions is UTF-8 like any other, whatever the fitted one was.
    return CellFinder(model, tensor, recorded_sources(model, {"encoding": None, **settings}, comm))


def predictions(
    model: Ktensors,
    cells: Any,
    tensor: str | None,
    settings: Mapping[str, Any],
    comm: Communicator,
    units: str = "model",
    unknown: str = "refuse",
) -> pl.DataFrame:
    """The columns that name each of process 0's cells, and last the model's value. Collective; empty elsewhere."""
    finder, predictor = _prepared(model, tensor, settings, comm, units, unknown)
    frame = pl.DataFrame()
    with comm.agreement():
        if comm.is_root:
            rows, columns = located(cells, finder)
            frame = with_values(columns, prediction=predictor.at(list(rows.values())))
    return frame


def predicted(
    model: Ktensors,
    cells: Any,
    tensor: str | None,
    settings: Mapping[str, Any],
    comm: Communicator,
    units: str,
    unknown: str,
) -> Any:
    """On every process, the values at process 0's cells: an array, or for a DataArray, one like it. Collective."""
    if not comm.broadcast(is_data_array(cells)):
        table = predictions(model, cells, tensor, settings, comm, units, unknown)
        return comm.broadcast(table.to_series(-1).to_numpy(writable=True) if comm.is_root else None)
    finder, predictor = _prepared(model, tensor, settings, comm, units, unknown)
    with comm.agreement():
        found = _on_grid(cells, finder, predictor) if comm.is_root else None
    return comm.broadcast(found)


def _prepared(
    model: Ktensors, tensor: str | None, settings: Mapping[str, Any], comm: Communicator, units: str, unknown: str
) -> tuple[CellFinder, Predictor]:
    _check_choice("unknown", unknown, Unknown)
    name = one_tensor(model, tensor)
    finder = replace(cell_finder(model, name, settings, comm), is_strict=unknown == "refuse")
    return finder, Predictor.of(model, name, units, settings, comm)


def _on_grid(grid: Any, finder: CellFinder, predictor: Predictor) -> Any:
    """A DataArray's dimension goes by its coordinate, or if it has none, by position."""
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
    taken = {column.name for column in labels}
    return pl.DataFrame([*labels, *(pl.Series(name + "_" * (name in taken), each) for name, each in values.items())])


def labels_at(model: Ktensors, tensor: str, rows: Any) -> list[pl.Series]:
    modes = model.modes[tensor]
    return [
        label_series(name, model.labels[m][own]) for name, m, own in zip(axes_of(modes, "_"), modes, rows, strict=True)
    ]


def located(cells: Any, finder: CellFinder, optional: Collection[int] = ()) -> Located:
    """The cells of a table, a .tns file or an array of indices. A table may lack the `optional` axes."""
    model, modes = finder.model, finder.model.modes[finder.tensor]
    if isinstance(cells, str | os.PathLike) and format_of(Path(cells)) == "tns":
        indices, source = _read_indices(Path(cells), len(modes)), finder.sources[finder.tensor]
        # Indices are as in the file that was fitted. Failing one, they count from 1 unless there is a 0.
        as_fitted = source.path and not source.table_modes
        base = source.index_base if source.index_base is not None else int(not (indices == 0).any())
        bases = [model.labels[m][0] if as_fitted and are_indices(model.labels[m]) else base for m in modes]
        rows = _checked(indices, bases, finder, str(cells))
    elif isinstance(cells, np.ndarray | list | tuple):
        rows = _checked(_as_indices(cells, len(modes), finder.argument), [0] * len(modes), finder, finder.argument)
    else:
        return finder.in_table(cells, set(range(len(modes))) - set(optional))
    labels = labels_at(model, finder.tensor, rows)
    columns = [own.scatter(np.flatnonzero(index < 0), None) for own, index in zip(labels, rows, strict=True)]
    return Located(dict(enumerate(rows)), columns)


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


def _read_indices(path: Path, order: int) -> np.ndarray:
    with reading(path), open_bytes(path) as file, warnings.catch_warnings(action="ignore"):
        lines = np.loadtxt(file, ndmin=2, encoding="utf-8-sig")
    if lines.shape[1] not in (order, order + 1):
        raise InputError(f"{path} needs {order} indices on each line, which a value may follow.")
    return lines[:, :order]


def _checked(indices: np.ndarray, bases: list[int], finder: CellFinder, subject: str) -> list[np.ndarray]:
    rows = []
    for index, base, mode in zip(indices.T, bases, finder.model.modes[finder.tensor], strict=True):
        last = base + len(finder.model.labels[mode]) - 1
        is_known = (index >= base) & (index <= last) & (index == np.floor(index))
        if finder.is_strict and not is_known.all():
            raise InputError(
                f"{subject}: index {index[~is_known][0]:.15g} is not in the model's {mode}, "
                f"which runs from {base} to {last}. Correct it."
            )
        rows.append(np.where(is_known, index - base, -1).astype(np.int64))
    return rows
