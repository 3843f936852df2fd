"""A model's values added up over some modes, and the largest of them along one, without forming all the values."""

import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hpctensor.analysis.arguments import as_list, is_whole, one_tensor
from hpctensor.analysis.data import read_data
from hpctensor.analysis.prediction import Predictor, cell_finder, located, with_values
from hpctensor.analysis.queries import CellFinder, Located
from hpctensor.analysis.sources import sources_with, tensor_and_data
from hpctensor.backends.base import slices
from hpctensor.config.given_labels import column_names
from hpctensor.config.request import is_configuration
from hpctensor.cp.ktensor import khatri_rao_rows
from hpctensor.errors import InputError
from hpctensor.io.files import TABLE_FORMATS, format_of
from hpctensor.io.models.fitted import FittedModel
from hpctensor.io.tables.header import plain
from hpctensor.labels import label_series
from hpctensor.observations import slope_of_mean
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.spread_array import distinct, own_share
from hpctensor.tensor import axes_of

MOST_ROWS = 5 * 10**7
MOST_CELLS_VISITED = 10**10
"""By each process, where a link keeps a sum from being taken mode by mode."""
_NUMBERS_AT_ONCE = 2**22
_CELLS_IN_A_SECOND = 10**8


def totals(
    model: FittedModel,
    modes: str | Sequence[str],
    tensor: str | None,
    units: str,
    settings: Mapping[str, Any],
    comm: Communicator,
) -> pl.DataFrame:
    """Returns the model's marginal sums: a column of labels for each of `modes`, and `total`. Collective."""
    wanted = as_list(modes)
    name, kept = _axes_named(model, tensor, wanted)
    # A misspelt keyword is refused, though only the loss matters here.
    sources_with(model, settings, comm)
    spans = model.fitted_to(name).spans
    # The grand total is that of any mode's totals.
    *outer, along = kept or [0]
    _check_length(math.prod(len(spans[n]) for n in kept), "Ask for fewer modes.")
    questions = math.prod(len(spans[n]) for n in outer)
    given = dict(zip(outer, _cells([spans[n] for n in outer], slice(0, questions)), strict=True))
    predictor = Predictor.of(model, name, units, settings, comm)
    own = [sums.ravel() for _, sums in _sums(predictor, spans, given, questions, along, comm)]
    values = np.concatenate(comm.allgather(np.concatenate([np.zeros(0), *own])))
    coords = _cells([spans[n] for n in kept], slice(0, len(values)))
    labels = [
        label_series(heading, model.labels[model.modes[name][n]].gather()).gather(index)
        for heading, n, index in zip(wanted, kept, coords, strict=True)
    ]
    return with_values(labels, total=values if kept else values.sum(keepdims=True))


def is_quick_to_total(model: FittedModel, modes: Any, tensor: str | None, units: str) -> bool:
    """Returns whether one process gives these totals in about a second: there is no link, or there are few cells."""
    name, _ = _axes_named(model, tensor, as_list(modes))
    loss = model.settings.tensors[name].loss
    cells = math.prod(map(len, model.fitted_to(name).spans))
    return str(units) == "model" or slope_of_mean(loss) is not None or cells <= _CELLS_IN_A_SECOND


def top(
    model: FittedModel,
    mode: str,
    given: Any,
    count: int,
    exclude: Any,
    tensor: str | None,
    units: str,
    settings: Mapping[str, Any],
    comm: Communicator,
) -> pl.DataFrame:
    """Returns the `count` rows of `mode` with the largest values, for each line of process 0's `given`. Collective.

    The frame has the columns of `given`, the labels of `mode` and `prediction`. Other modes are summed over.
    """
    if not is_whole(count, 1, math.inf):
        raise InputError(f"count: give a whole number above 0, not {count!r}.")
    headings = comm.broadcast(list(given) if isinstance(given, Mapping) else column_names(given))
    name, [along] = _axes_named(model, tensor, [mode], headings)
    modes, finder = model.modes[name], cell_finder(model, name, settings, comm)
    with comm.agreement():
        asked = _questions(given, replace(finder, argument="given"), along) if comm.is_root else Located({}, [])
    rows, columns = comm.broadcast(asked)
    questions, length = len(columns[0]) if columns else 1, len(model.labels[modes[along]])
    _check_length(questions * min(count, length), "Lower `count`, or ask in several parts.")
    barred = _known_cells(exclude, finder, rows, along, settings, comm)
    if finder.sources[name].diagonal == "missing":
        selves = [np.arange(questions) * length + rows[n] for n in rows if modes[n] == modes[along]]
        barred = np.sort(np.concatenate([barred, *selves]))

    # Any row may be the largest, even one that only another tensor has data for.
    spans = [range(length) if n == along else span for n, span in enumerate(model.fitted_to(name).spans)]
    own = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    for first, sums in _sums(Predictor.of(model, name, units, settings, comm), spans, rows, questions, along, comm):
        low, high = np.searchsorted(barred, [first * length, first * length + sums.size])
        np.put(sums, barred[low:high] - first * length, np.nan)
        question, row = _largest(sums, min(count, length))
        own.append((first + question, row, sums[question, row]))
    question, row, values = map(np.concatenate, zip(*(p for parts in comm.allgather(own) for p in parts), strict=True))
    labels = label_series(mode, model.labels[modes[along]].take(row))
    return with_values([*(each.gather(question) for each in columns if each.name != mode), labels], prediction=values)


def _axes_named(
    model: FittedModel, tensor: str | None, names: list[str], headings: Collection[str] = ()
) -> tuple[str, list[int]]:
    """Returns the tensor that is meant, and its axis for each name of a mode or key under `modes`.

    Of several tensors that have those modes, it is the one that has most of the `headings` too.
    """
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"Name a mode, not {names[0]!r}. Choose from {', '.join(model.factors)}.")
    axes = {}
    for name, modes in model.modes.items():
        written = model.settings.tensors[name].written_names
        axes[name] = {heading: n for n, heading in enumerate(axes_of(modes, "_"))}
        axes[name] |= {written[axis]: n for n, axis in enumerate(axes_of(modes)) if axis in written}
    able = [name for name in axes if set(names) <= axes[name].keys()]
    if tensor is None and not able and len(axes) > 1:
        tensors = ", ".join(f"{name}({', '.join(modes)})" for name, modes in model.modes.items())
        raise InputError(f"No tensor has {' and '.join(map(str, names))}. The model has {tensors}.")
    matches = {name: sum(heading in axes[name] for heading in headings) for name in able}
    able = [name for name in able if matches[name] == max(matches.values())]
    tensor = one_tensor(model, tensor, able if tensor is None else None)
    for name in names:
        if name not in axes[tensor]:
            raise InputError(f'Tensor {tensor} has no mode "{name}". Choose from {", ".join(axes[tensor])}.')
    if len({axes[tensor][name] for name in names}) < len(names):
        raise InputError(f"modes: {', '.join(names)} name one mode twice. Remove one.")
    return tensor, [axes[tensor][name] for name in names]


def _check_length(rows: int, advice: str) -> None:
    if rows > MOST_ROWS:
        raise InputError(f"The answer would have {rows:,} rows, and it can have {MOST_ROWS:,}. {advice}")


def _cells(spans: Sequence[range], part: slice) -> list[np.ndarray]:
    """Returns the coordinates of a `part` of the spans' cells, in lexicographic order."""
    shape = list(map(len, spans))
    places = np.unravel_index(np.arange(part.start, min(part.stop, math.prod(shape))), shape) if spans else ()
    return [span.start + index for span, index in zip(spans, places, strict=True)]


def _sums(
    predictor: Predictor,
    spans: Sequence[range],
    given: Mapping[int, np.ndarray],
    questions: int,
    along: int,
    comm: Communicator,
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields this process's share of the sums in blocks: the first question's number, and questions x rows.

    A question fixes a row in each axis of `given`, and gets a sum over the remaining axes for each row of `along`. With
    no link that is (w * given rows * column sums) A', for the weights w and the factor A of `along`. Under a link every
    cell is visited.
    """
    factors, link = predictor.factors, predictor.link
    inner = [factor[span.start : span.stop] for factor, span in zip(factors, spans, strict=True)]
    summed = [n for n in range(len(factors)) if n != along and n not in given]
    last, cells = inner[along].astype(float, copy=False).T, math.prod(len(spans[n]) for n in summed)
    if link and summed and (visits := questions * cells * len(spans[along])) > MOST_CELLS_VISITED * comm.size:
        raise InputError(
            f"Under this loss a total in the data's units visits every cell, and {visits:.1e} are more than "
            f"{MOST_CELLS_VISITED:.0e} for each process. Use more processes, or the model's units."
        )
    column_sums = math.prod(inner[n].sum(axis=0, dtype=float) for n in summed)
    own = own_share(questions, comm)
    step = max(_NUMBERS_AT_ONCE // max(last.shape), 1)
    for start in own[::step]:
        fixed = [index[start : min(start + step, own.stop)] for index in given.values()]
        left = (khatri_rao_rows([factors[n] for n in given], fixed) if given else np.ones((1, 1))) * predictor.weights
        if not (link and summed):
            yield start, link(left @ last) if link else (left * column_sums) @ last
            continue
        sums = np.zeros((len(left), last.shape[1]))
        for part in slices(cells, len(left) * max(last.shape), _NUMBERS_AT_ONCE):
            right = khatri_rao_rows([factors[n] for n in summed], _cells([spans[n] for n in summed], part))
            sums += link((right[:, None] * left).reshape(-1, len(last)) @ last).reshape(-1, *sums.shape).sum(axis=0)
        yield start, sums


def _largest(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row and column indices of each row's `count` largest values, largest first.

    NaN is passed over, and ties go to the first column.
    """
    bars = -np.partition(-values, count - 1, axis=1)[:, count - 1 : count]
    rows, columns = np.nonzero(values >= np.where(np.isnan(bars), -np.inf, bars))
    columns = columns[np.lexsort((-values[rows, columns], rows))]
    is_kept = np.arange(len(rows)) - np.searchsorted(rows, rows) < count
    return rows[is_kept], columns[is_kept]


def _questions(given: Any, finder: CellFinder, along: int) -> Located:
    """Returns the rows that `given` fixes, in any axes but `along`."""
    if given is None or (isinstance(given, Mapping) and not given):
        return Located({}, [])
    modes = finder.model.modes[finder.tensor]
    others = {n: heading for n, heading in enumerate(axes_of(modes, "_")) if n != along}
    found = finder.in_table(given, (), others)
    used = {plain(column.name) for column in found.columns}
    source = finder.sources[finder.tensor]
    if not used.isdisjoint(map(plain, source.added_columns)):
        used.update(map(plain, source.derived_from))
    # A mode that is not given is added up over, so a misspelt one would give a wrong answer.
    unused = [f'"{name}"' for name in given if plain(name) not in used] if isinstance(given, Mapping) else []
    if unused or not used:
        cause = f"{unused[0]} is none of" if unused else "no column is named after one of"
        raise InputError(f"given: {cause} the other modes. They are {', '.join(others.values())}.")
    return found


def _known_cells(
    exclude: Any,
    finder: CellFinder,
    given: Mapping[int, np.ndarray],
    along: int,
    settings: Mapping[str, Any],
    comm: Communicator,
) -> np.ndarray:
    """Returns the answers that `exclude` bars, as sorted linear indices into questions x rows. Collective."""
    model, name, axes = finder.model, finder.tensor, [*given, along]
    shape = tuple(len(model.labels[mode]) for mode in model.modes[name])
    parts: list[Any] = []
    if comm.broadcast(exclude is None or exclude is False):
        return np.zeros(0, np.int64)
    if comm.broadcast(_lists_cells(model, exclude, shape)):
        lenient = replace(finder, argument="exclude", is_strict=False)
        with comm.agreement():
            parts = [located(exclude, lenient, set(range(len(shape))) - set(axes)).rows] if comm.is_root else []
    else:
        _, data = tensor_and_data(model, None if comm.broadcast(exclude is True) else exclude, name, comm)
        [known] = read_data(model, {name: data}, settings, comm, is_lenient=True)[1].dataset.tensors
        parts = [chunk[~np.isnan(chunk.values)].coords for chunk in known.chunks]
    keys = list(map(str, given))
    asked = pl.DataFrame(dict(zip(keys, given.values(), strict=True))).with_row_index("question")
    places = [np.zeros(0, np.int64)]
    for coords in parts:
        cells = pl.DataFrame({str(n): coords[n].astype(np.int64) for n in axes}).filter(pl.col(str(along)) >= 0)
        cells = cells.unique().join(asked, keys) if given else cells.unique().with_columns(question=0)
        places.append(cells["question"].to_numpy().astype(np.int64) * shape[along] + cells[str(along)].to_numpy())
    return distinct(comm.allgather(distinct(places)))


def _lists_cells(model: FittedModel, exclude: Any, shape: tuple[int, ...]) -> bool:
    """Returns whether `exclude` is a list of cells, as `predict` takes them, and not a tensor's data."""
    if isinstance(exclude, str | os.PathLike):
        return not is_configuration(exclude) and format_of(Path(exclude)) in (None, "tns", *TABLE_FORMATS)
    if isinstance(exclude, Mapping):
        return "tensors" not in exclude and not exclude.keys() <= model.modes.keys() - model.factors.keys()
    if isinstance(exclude, np.ndarray):
        return exclude.shape != shape
    return isinstance(exclude, list | tuple) or any(hasattr(exclude, each) for each in ("columns", "levels"))
