"""Finds the model's rows for the cells that a user asks about. One process does it alone."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hpctensor.analysis.aligned import rows_of_labels
from hpctensor.config.modes import Mode
from hpctensor.config.sources import Source
from hpctensor.cp.ktensor import Ktensors
from hpctensor.errors import InputError
from hpctensor.io.dataset import shown
from hpctensor.io.files import find_files
from hpctensor.io.reading import Axis
from hpctensor.io.tables.axes import ModeIndexer, distinct_rows
from hpctensor.io.tables.bins import part_rows
from hpctensor.io.tables.columns import ColumnParser
from hpctensor.io.tables.header import Positions, Selection, plain
from hpctensor.io.tables.reader import TableReader
from hpctensor.io.tables.table import Table
from hpctensor.io.text import read_shared
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import axes_of, mode_of


@dataclass(frozen=True)
class _AnyOf(Selection):
    """Forgets the columns that a table does not have."""

    columns: dict[str, str]

    def find(self, names: Sequence[str], place: Path | str) -> Positions:
        present = set(map(plain, names))
        for column in [column for column in self.columns if plain(column) not in present]:
            del self.columns[column]
        return super().find(names, place)


def rows_in_table(
    cells: Any, model: Ktensors, tensor: str, sources: Mapping[str, Source]
) -> tuple[list[np.ndarray], list[pl.Series]]:
    """Each mode's rows, and the columns that gave them. `cells` is a path or a data frame."""
    source, key, alone = sources[tensor], f"tensors.{tensor}", Communicator()
    headings = axes_of(model.modes[tensor], "_")
    raw_columns = [column for mode in source.table_modes.values() for column in mode.own_columns]
    wanted = _AnyOf(dict.fromkeys([*headings, *source.written_names.values(), *raw_columns], key))
    paths = find_files([cells]) if isinstance(cells, Path) else []
    # The questions are a file of their own, which need not have the form of the one that was fitted.
    questions = source.model_copy(update={"data": None if paths else cells, "quotes": None, "sheet": None})
    reader = TableReader(key, paths, questions, wanted, alone)
    read_shared(reader.tasks, alone)
    parser = ColumnParser(reader.table if paths else replace(reader.table, name="The table of cells"), source, key)
    rows: list[np.ndarray] = []
    used: dict[str, pl.Series] = {}
    for axis, heading in zip(axes_of(model.modes[tensor]), headings, strict=True):
        written = source.written_names.get(axis, heading)
        own, names = _rows_of(axis, heading if heading in parser.table.columns else written, parser, model, sources)
        rows.append(own)
        used |= {name: parser.table.columns[name].alias(name) for name in names}
    return rows, list(used.values())


def _rows_of(
    key: str, heading: str, parser: ColumnParser, model: Ktensors, sources: Mapping[str, Source]
) -> tuple[np.ndarray, list[str]]:
    """From the columns that the fit read, or else from one with the mode's own name, which holds labels."""
    table, mode, name = parser.table, parser.source.table_modes.get(key), mode_of(key)
    raw = mode.own_columns if mode else []
    has_raw = bool(raw) and all(column in table.columns for column in raw)
    if not has_raw and heading not in table.columns:
        others = f", or {' and '.join(raw)}" if raw and raw != [heading] else ""
        raise InputError(f"{table.name} has no column for mode {name}. Add one called {heading}{others}.")
    used = raw if has_raw else [heading]
    for column in used:
        if (empty := table.columns[column].is_null().arg_true()).len():
            raise InputError(f"{table.locate(column, empty[0])} is empty. Fill it in, or remove the row.")
    if not len(table.columns[used[0]]):
        return np.zeros(0, np.int64), used
    rows, are_written = np.full(1, -1), table.kinds(used[0]) != {"value"}
    if list(map(plain, used)) == [plain(heading)]:
        # As they are written, since these rows may be too few to show that 250.0 is a code.
        label_type = "text" if are_written else None
        axis, places = distinct_rows(parser, used[0], np.ones(len(table.columns[used[0]]), bool), label_type)
        rows = rows_of_labels(axis.labels, model, name, parser.source, are_written)[places]
    # A number in a column called hour is an hour, and never a time to take the hour of.
    if (rows < 0).any() and mode and (has_raw or (len(raw) < 2 and not mode.part)):
        axis, places = _placed(name, mode.model_copy(update={"columns": used}), parser)
        # Names that are mistyped are not to be blamed on the table of names.
        with nullcontext() if has_raw and (rows < 0).all() else suppress(InputError):
            placed = shown(name, axis.labels, sources, table.comm)
            rows = rows_of_labels(placed, model, name, parser.source, are_written)[places]
    _refuse_unknown(table, used[0], rows < 0, name, model.labels[name])
    return rows, used


def _placed(name: str, mode: Mode, parser: ColumnParser) -> tuple[Axis, np.ndarray]:
    table, column = parser.table, mode.own_columns[0]
    if table.columns[column].dtype.is_temporal():
        mode = mode.model_copy(update={"format": None, "unit": None, "origin": None})
        parser = replace(parser, source=parser.source.model_copy(update={"modes": {name: mode}, "where": None}))
    if not mode.is_binned and not mode.type and len(mode.own_columns) == 1 and table.kinds(column) != {"value"}:
        mode = mode.model_copy(update={"type": "text"})
    if mode.part and table.columns[column].cast(pl.String).str.contains(":").any():
        # A fit refuses hours of times that are all midnight, but a question may well be about midnight.
        return part_rows(parser.times(column, mode, f"{parser.key}.modes.{name}"), mode)
    limits = {"start": None, "until": None} if mode.part else {"empty_bins": "drop"}
    indexer = ModeIndexer(parser, name, mode.model_copy(update=limits))
    for _, is_outside in indexer.out_of_range():
        table.refuse(column, is_outside, f"lies outside the model's {name}. Correct it, or remove the row.")
    return indexer.rows(np.ones(len(table.columns[column]), bool))


def _refuse_unknown(table: Table, column: str, is_unknown: np.ndarray, mode: str, labels: np.ndarray) -> None:
    known = f'whose labels run from "{labels[0]}" to "{labels[-1]}"'
    table.refuse(column, is_unknown, f"is not in the model's {mode}, {known}. Correct it, or remove the row.")
