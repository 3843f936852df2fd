"""Finds the model's rows for the cells that a user asks about. One process does it alone."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl

from hpctensor.analysis.aligned import rows_of_labels
from hpctensor.analysis.sources import as_frame
from hpctensor.config.modes import Mode
from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.dataset import shown
from hpctensor.io.files import TABLE_FORMATS, find_files, format_of
from hpctensor.io.models.fitted import FittedModel
from hpctensor.io.tables.axes import ModeIndexer, distinct_rows
from hpctensor.io.tables.bins import part_rows
from hpctensor.io.tables.columns import ColumnParser
from hpctensor.io.tables.derive import with_possible
from hpctensor.io.tables.header import Positions, Selection, plain
from hpctensor.io.tables.reader import TableReader
from hpctensor.io.tables.table import Table, cell_texts
from hpctensor.io.text import read_shared
from hpctensor.labels import Labels, label_series
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import axes_of, mode_of

Reader = TypeVar("Reader", bound=TableReader)


@dataclass(frozen=True)
class _AnyOf(Selection):
    """A selection of columns that are all optional. Those that a table turns out to lack are dropped from it."""

    columns: dict[str, str]

    def find(self, names: Sequence[str], place: Path | str) -> Positions:
        present = set(map(plain, names))
        for column in [column for column in self.columns if plain(column) not in present]:
            del self.columns[column]
        return super().find(names, place)


class Located(NamedTuple):
    """The cells that a table or a list of indices names, by the model's rows."""

    rows: dict[int, np.ndarray]
    """For each axis that the table has columns for, each cell's row, or -1."""
    columns: list[pl.Series]
    """The columns that gave them."""


@dataclass(frozen=True)
class CellFinder:
    """Finds the model's rows for cells of one tensor. `sources` say how the fit made labels of a table's columns."""

    model: FittedModel
    tensor: str
    sources: Mapping[str, Source]
    argument: str = "cells"
    """What messages call a table in memory."""
    is_strict: bool = True
    """Whether an unknown or empty label is refused."""

    def in_table(self, cells: Any, needed: Collection[int], optional: Collection[int] = ()) -> Located:
        """Reads a file or a table in memory, and returns the model's rows for each of its lines.

        The table must have columns for the axes that are `needed`, and may have some for the `optional` ones.
        """
        reader = self.reader(TableReader, cells)
        read_shared(reader.tasks, Communicator())
        table, key = reader.table, f"tensors.{self.tensor}.data"
        if not isinstance(cells, str | os.PathLike):
            locate = table.locate
            table = replace(
                table, name=self.argument, locate=lambda *cell: locate(*cell).replace(key, self.argument, 1)
            )
        return self.in_rows(table, needed, optional)

    def in_rows(self, table: Table, needed: Collection[int], optional: Collection[int] = ()) -> Located:
        """Like `in_table`, for rows that a `reader` has read."""
        source, modes = self.sources[self.tensor], self.model.modes[self.tensor]
        parser = ColumnParser(table, source, f"tensors.{self.tensor}")
        rows: dict[int, np.ndarray] = {}
        used: dict[str, pl.Series] = {}
        for n, (axis, heading) in enumerate(zip(axes_of(modes), axes_of(modes, "_"), strict=True)):
            heading = heading if heading in parser.table.columns else source.written_names.get(axis, heading)
            raw = source.table_modes[axis].own_columns if axis in source.table_modes else []
            is_added = any(column in source.added_columns for column in raw)
            if is_added and self._holds_labels(table, heading, modes[n]):
                raw = []
            own = with_possible(parser, raw if n in needed or raw != [source.file_column] else [])
            has_raw = bool(raw) and all(column in own.table.columns for column in raw)
            if has_raw or heading in parser.table.columns:
                if n in needed or n in optional:
                    rows[n] = self._rows(axis, heading, raw if has_raw else [], own)
                    used |= {name: own.table.columns[name].alias(name) for name in (raw if has_raw else [heading])}
            elif n in needed:
                others = f", or {' and '.join(raw)}" if raw and raw != [heading] else ""
                raise InputError(
                    f"{parser.table.name} has no column for mode {modes[n]}. Add one called {heading}{others}."
                )
        return Located(rows, list(used.values()))

    def _holds_labels(self, table: Table, heading: str, mode: str) -> bool:
        """Whether a column with a mode's name has its labels. One that `derive` reads may hold their sources."""
        if heading not in table.columns or heading not in self.sources[self.tensor].derived_from:
            return heading in table.columns
        known, cells = self.model.labels[mode], table.columns[heading]
        return not cells.dtype.is_nested() and known.find_all(cell_texts(cells.drop_nulls())) is not None

    def at_indices(self, indices: np.ndarray, bases: Sequence[int], subject: str) -> Located:
        """Returns the cells at `indices`, of modes x cells. Each mode's first row has the number in `bases`."""
        rows = []
        for index, base, mode in zip(indices, bases, self.model.modes[self.tensor], strict=True):
            last = base + len(self.model.labels[mode]) - 1
            is_known = (index >= base) & (index <= last) & (index == np.floor(index))
            if self.is_strict and not is_known.all():
                raise InputError(
                    f"{subject}: index {index[~is_known][0]:.15g} is not in the model's {mode}, "
                    f"which runs from {base} to {last}. Correct it."
                )
            rows.append(np.where(is_known, index - base, -1).astype(np.int64))
        labels = labels_at(self.model, self.tensor, rows)
        columns = [own.scatter(np.flatnonzero(index < 0), None) for own, index in zip(labels, rows, strict=True)]
        return Located(dict(enumerate(rows)), columns)

    def reader(self, kind: type[Reader], cells: Any) -> Reader:
        """Returns a reader of the given class for those columns of a file or a table in memory that may name cells."""
        source, key, alone = self.sources[self.tensor], f"tensors.{self.tensor}", Communicator()
        raw_columns = [column for mode in source.table_modes.values() for column in mode.own_columns]
        headings = [*axes_of(self.model.modes[self.tensor], "_"), *source.written_names.values(), *raw_columns]
        paths = find_files([Path(cells)]) if isinstance(cells, str | os.PathLike) else []
        if paths and format_of(paths[0]) not in (None, *TABLE_FORMATS):
            raise InputError(f"{paths[0]} holds a tensor, with no columns of labels. Give a table, such as a CSV file.")
        # The questions are a file of their own, which need not have the form of the one that was fitted.
        update = {"data": None if paths else as_frame(cells, self.argument), "quotes": None, "sheet": None}
        columns = dict.fromkeys([*headings, *source.derived_from], key)
        selection = _AnyOf(dict(columns), nested=source.derived_from)
        try:
            reader = kind(key, paths, source.model_copy(update=update | {"header": None}), selection, alone)
            if source.header and paths and len(selection.columns) < 2:
                with suppress(InputError):
                    selection = _AnyOf(columns, nested=source.derived_from)
                    return kind(key, paths, source.model_copy(update=update), selection, alone)
            return reader
        except InputError as error:
            raise InputError(str(error).replace(f"{key}.data", self.argument)) from None

    def _rows(self, axis: str, heading: str, raw: list[str], parser: ColumnParser) -> np.ndarray:
        """Returns the model's row in one axis for each line of the table, or -1.

        It is found from the `raw` columns that the fit read, or if there are none, from the labels in the column
        `heading`.
        """
        table, mode, name, used = parser.table, parser.source.table_modes.get(axis), mode_of(axis), raw or [heading]
        for column in used if self.is_strict else []:
            if (empty := table.columns[column].is_null().arg_true()).len():
                raise InputError(f"{table.locate(column, empty[0])} is empty. Fill it in, or remove the row.")
        is_filled = np.logical_and.reduce([table.columns[column].is_not_null().to_numpy() for column in used])
        rows, are_written = np.full(len(is_filled), -1), table.kinds(used[0]) != {"value"}
        if not is_filled.any():
            return rows
        if list(map(plain, used)) == [plain(heading)]:
            known = self.model.labels[name]
            if (exact := known.find_all(cell_texts(table.columns[used[0]].drop_nulls()))) is not None:
                rows[is_filled] = exact
                return rows
            # As they are written, since these rows may be too few to show that 250.0 is a code.
            own, places = distinct_rows(parser, used[0], is_filled, "text" if are_written else None)
            rows[is_filled] = rows_of_labels(own.labels.gather(), self.model, name, parser.source, are_written)[places]
        # A number in a column called hour is an hour, and never a time to take the hour of.
        if (rows[is_filled] < 0).any() and mode and (raw or (len(mode.own_columns) < 2 and not mode.part)):
            labels, placed = self._placed(name, mode.model_copy(update={"columns": used}), parser, is_filled)
            # Names that are mistyped are not to be blamed on the table of names.
            with nullcontext() if raw and self.is_strict and (rows < 0).all() else suppress(InputError):
                labels = shown(name, labels, self.sources, table.comm)
                of_labels = rows_of_labels(labels.gather(), self.model, name, parser.source, are_written)
                found = np.append(of_labels, -1)[placed]
                rows = np.where(found < 0, rows, found)
        if self.is_strict:
            ends = f'whose labels run from "{self.model.labels[name].item(0)}" to "{self.model.labels[name].item(-1)}"'
            table.refuse(used[0], rows < 0, f"is not in the model's {name}, {ends}. Correct it, or remove the row.")
        return rows

    def _placed(self, name: str, mode: Mode, parser: ColumnParser, kept: np.ndarray) -> tuple[Labels, np.ndarray]:
        """Returns the labels that the fit would have made of a mode's columns, and each line's label, or -1."""
        table, column = parser.table, mode.own_columns[0]
        if table.columns[column].dtype.is_temporal():
            mode = mode.model_copy(update={"format": None, "unit": None, "origin": None})
            parser = replace(parser, source=parser.source.model_copy(update={"modes": {name: mode}, "where": None}))
        if not mode.is_binned and not mode.type and len(mode.own_columns) == 1 and table.kinds(column) != {"value"}:
            mode = mode.model_copy(update={"type": "text"})
        places = np.full(len(kept), -1)
        if mode.part and table.columns[column].cast(pl.String).str.contains(":").any():
            # A fit refuses hours of times that are all midnight, but a question may well be about midnight.
            axis, places[kept] = part_rows(parser.times(column, mode, f"{parser.key}.modes.{name}")[kept], mode)
            return axis.labels, places
        limits = {"start": None, "until": None} if mode.part else {"empty_bins": "drop"}
        indexer = ModeIndexer(parser, name, mode.model_copy(update=limits))
        for _, is_outside in indexer.out_of_range():
            if self.is_strict:
                table.refuse(column, is_outside, f"lies outside the model's {name}. Correct it, or remove the row.")
            kept = kept & ~is_outside
        if not kept.any():
            return Labels(np.zeros(0)), places
        axis, places[kept] = indexer.rows(kept)
        return axis.labels, places


def labels_at(model: FittedModel, tensor: str, rows: Any) -> list[pl.Series]:
    """Returns a column of labels for each axis of the tensor, at the cells with these coordinates."""
    modes = model.modes[tensor]
    return [
        label_series(name, model.labels[m].take(own))
        for name, m, own in zip(axes_of(modes, "_"), modes, rows, strict=True)
    ]
