"""A model's values for a table of labels, or for coordinates."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hpctensor.analysis.queries import rows_in_table
from hpctensor.analysis.recorded import one_tensor, recorded_sources
from hpctensor.config.sources import Source
from hpctensor.cp.ktensor import Ktensors, values_at
from hpctensor.errors import InputError, reading
from hpctensor.io.files import format_of, open_bytes
from hpctensor.io.labels import are_indices
from hpctensor.io.models.labelled_csv import label_series
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import axes_of


def predictions(
    model: Ktensors, cells: Any, tensor: str | None, settings: Mapping[str, Any], comm: Communicator
) -> pl.DataFrame:
    """The columns that name each of process 0's cells, and last the model's value. Collective; empty elsewhere."""
    name = one_tensor(model, tensor)
    # A table of questions is UTF-8 like any other, whatever the fitted one was.
    sources = recorded_sources(model, {"encoding": None, **settings}, comm)
    factors, frame = [model.factors[mode].whole() for mode in model.modes[name]], pl.DataFrame()
    with comm.agreement():
        if comm.is_root:
            rows, columns = _located(cells, model, name, sources)
            frame = with_values(columns, prediction=values_at(factors, model.weights[name], rows))
    return frame


def with_values(labels: list[pl.Series], **values: np.ndarray) -> pl.DataFrame:
    taken = {column.name for column in labels}
    return pl.DataFrame([*labels, *(pl.Series(name + "_" * (name in taken), each) for name, each in values.items())])


def labels_at(model: Ktensors, tensor: str, rows: Any) -> list[pl.Series]:
    modes = model.modes[tensor]
    return [
        label_series(name, model.labels[m][own]) for name, m, own in zip(axes_of(modes, "_"), modes, rows, strict=True)
    ]


def _located(
    cells: Any, model: Ktensors, tensor: str, sources: Mapping[str, Source]
) -> tuple[list[np.ndarray], list[pl.Series]]:
    modes = model.modes[tensor]
    if isinstance(cells, str | os.PathLike) and format_of(Path(cells)) == "tns":
        indices, source = _read_indices(Path(cells), len(modes)), sources[tensor]
        # Indices are as in the file that was fitted. Failing one, they count from 1 unless there is a 0.
        as_fitted = source.path and not source.table_modes
        base = source.index_base if source.index_base is not None else int(not (indices == 0).any())
        bases = [model.labels[m][0] if as_fitted and are_indices(model.labels[m]) else base for m in modes]
        rows = _checked(indices, bases, model, modes, str(cells))
    elif isinstance(cells, np.ndarray | list | tuple):
        rows = _checked(_as_indices(cells, len(modes)), [0] * len(modes), model, modes, "The coordinates")
    else:
        return rows_in_table(_as_table(cells), model, tensor, sources)
    return rows, labels_at(model, tensor, rows)


def _as_table(cells: Any) -> Any:
    if not isinstance(cells, Mapping):
        return Path(cells) if isinstance(cells, str | os.PathLike) else cells
    try:
        return pl.DataFrame(dict(cells), strict=False)
    except (pl.exceptions.PolarsError, TypeError, ValueError):
        raise InputError("The cells need a list of labels for each mode, all of one length.") from None


def _as_indices(cells: Any, order: int) -> np.ndarray:
    try:
        indices = np.array(cells, float, ndmin=2)
    except (TypeError, ValueError):
        indices = np.zeros(1)
    if indices.size and indices.shape[1:] != (order,):
        raise InputError(
            f"Coordinates need a row of {order} indices for each cell. For labels, pass a table or a dict."
        )
    return indices.reshape(-1, order)


def _read_indices(path: Path, order: int) -> np.ndarray:
    with reading(path), open_bytes(path) as file, warnings.catch_warnings(action="ignore"):
        lines = np.loadtxt(file, ndmin=2, encoding="utf-8-sig")
    if lines.shape[1] not in (order, order + 1):
        raise InputError(f"{path} needs {order} indices on each line, which a value may follow.")
    return lines[:, :order]


def _checked(
    indices: np.ndarray, bases: list[int], model: Ktensors, modes: tuple[str, ...], subject: str
) -> list[np.ndarray]:
    for index, base, mode in zip(indices.T, bases, modes, strict=True):
        last = base + len(model.labels[mode]) - 1
        if (is_wrong := ~((index >= base) & (index <= last) & (index == np.floor(index)))).any():
            raise InputError(
                f"{subject}: index {index[is_wrong][0]:.15g} is not in the model's {mode}, "
                f"which runs from {base} to {last}. Correct it."
            )
    return list((indices - bases).astype(np.int64).T)
