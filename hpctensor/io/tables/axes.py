"""Finds the row of a mode that each row of a table belongs to."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import polars as pl

from hpctensor.config.modes import Mode
from hpctensor.io.labels import compound_label
from hpctensor.io.labels.numbering import number_labels
from hpctensor.io.reading import Axis
from hpctensor.io.tables.bins import bin_rows, edge_rows, part_rows
from hpctensor.io.tables.columns import ColumnParser, typed_labels
from hpctensor.io.tables.table import HEADING
from hpctensor.io.tables.times import check_resolution, implied_format
from hpctensor.labels import Labels, as_text
from hpctensor.parallel.communicator import Communicator

Cause: TypeAlias = tuple[str, np.ndarray]
"""A reason to leave rows out, and the rows that it applies to."""


class ModeIndexer:
    """Turns columns into the rows of one mode. Under `across` the table is that of the headings. Collective."""

    def __init__(self, parser: ColumnParser, name: str, mode: Mode) -> None:
        self._parser = parser
        self._table = parser.table
        self._mode = mode
        self._key = key = f"{parser.key}.modes.{parser.source.written_names.get(name, name)}"
        self._names = mode.own_columns or [HEADING]
        self._values = {column: self._read(column) for column in self._names if mode.is_binned}
        limits = (mode.edges[0], mode.edges[-1]) if mode.edges else (mode.start, mode.until)
        self._start, self._until = (parser.limit(limit, key) for limit in limits)

    def empty(self) -> Iterator[Cause]:
        for column in self._names:
            yield f"empty {column}", self._table.columns[column].is_null().to_numpy()

    def out_of_range(self) -> Iterator[Cause]:
        for column, values in self._values.items():
            if self._start is not None:
                yield f"{column} out of range", values < self._start
            if self._until is not None:
                yield f"{column} out of range", values >= self._until

    def rows(self, kept: np.ndarray) -> tuple[Axis, np.ndarray]:
        """The mode's labels, and the row for each of the table's rows that is kept."""
        parts = [self._rows_by(column, kept) for column in self._names]
        return _combinations(parts, self._table.comm) if len(parts) > 1 else parts[0]

    def _rows_by(self, column: str, kept: np.ndarray) -> tuple[Axis, np.ndarray]:
        mode, comm = self._mode, self._table.comm
        if not mode.is_binned:
            return distinct_rows(self._parser, column, kept, mode.type)
        values = self._values[column][kept]
        if mode.part:
            return part_rows(values, mode)
        if mode.edges:
            return edge_rows(values, mode.edges)
        keep_empty = mode.empty_bins != "drop" and len(self._names) == 1
        return bin_rows(values, mode, self._start, self._until, keep_empty, f"{self._key}: binning {column}", comm)

    def _read(self, column: str) -> np.ndarray:
        if not self._mode.is_time:
            return self._parser.numbers(column)
        implied = implied_format(self._table, column, self._mode)
        times = self._parser.times(column, self._mode, self._key, implied)
        check_resolution(self._table, column, times, self._mode, self._key)
        return times


def distinct_rows(
    parser: ColumnParser, column: str, kept: np.ndarray, label_type: str | None
) -> tuple[Axis, np.ndarray]:
    """A row for each distinct label in the table's rows that are kept, and the row of each of those. Collective."""
    own = parser.labels(column, kept, label_type)
    comm = parser.table.comm
    labels, rows = number_labels(own.texts if own.is_text else typed_labels(own.texts, comm), comm)
    return Axis(labels), own.spread(rows)


def _combinations(parts: list[tuple[Axis, np.ndarray]], comm: Communicator) -> tuple[Axis, np.ndarray]:
    """A row for each combination of the parts' rows that occurs."""
    own_rows = np.zeros(len(parts[0][1]), np.int64)
    for axis, rows in parts:
        # Numbered afresh at each step, since the product of the lengths may overflow.
        _, firsts, own_rows = np.unique(own_rows * len(axis.labels) + rows, return_index=True, return_inverse=True)
    texts = (_texts_at(axis.labels, rows[firsts]) for axis, rows in parts)
    own = pl.Series([compound_label(cell) for cell in zip(*texts, strict=True)], dtype=pl.String)
    labels, rows = number_labels(own, comm)
    return Axis(labels, bins=parts[0][0].bins), rows[own_rows]


def _texts_at(labels: Labels, rows: np.ndarray) -> np.ndarray:
    """Makes the text of each label once. Collective."""
    used, places = np.unique(rows, return_inverse=True)
    return as_text(labels.take(used))[places]
