"""Reads the columns of a table as numbers, times or labels, in the way that one tensor's keys ask.

In delimited text, a label is the cell as it is written, without the spaces round it. So `3.1`, `3.10`, `007` and
`1,500` all stay as they are. A mode's labels are kept as numbers where that changes none of them. The number 7 and the
text `7` are one label.

Two spellings may be read as numbers, so that files from different programs agree: a whole number with one or two zeros
after its mark, and a decimal comma. The first file that has either, in natural order, decides for the column.

| one file's column | another file's | labels |
| --- | --- | --- |
| `7`, `8` | `7.0`, `2,5` | 2.5, 7, 8: the second file holds only numbers |
| `250.0`, `V58.6` | `250.0` | `250.0`, `V58.6`: the first holds codes |
| `250.0` | `250`, `250.0` | `250`, `250.0`: a file that has both spellings overrules the others |

A typed column is what its type says. A string is its text, even if that is `NA` or empty, and 7.0 is 7. A Boolean is
`true` or `false`, a duration its seconds, and a timestamp ISO 8601, in UTC if it has a zone. Bytes are a UUID, the text
that they hold, or their hexadecimal digits.

A question to a model, and `init`, look a label up as it is written, and then under its other spelling. `1.50` also
finds 1.5 if one of the two was never written as text, as a typed number or a tensor file's index was not.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from hpctensor.config.modes import TimeFormat
from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.labels.numbering import factorize
from hpctensor.io.tables.bins import on_clock
from hpctensor.io.tables.table import Table, cell_texts
from hpctensor.io.tables.times import read_times
from hpctensor.labels import WHOLE_WITH_ZEROS
from hpctensor.parallel.communicator import Communicator

_MARKS: dict[Literal[".", ","], str] = {".": "a decimal point", ",": "a decimal comma"}
_TRUTHS = {"true": 1.0, "false": 0.0}


class ColumnLabels(NamedTuple):
    """The labels of this process's cells."""

    places: np.ndarray
    """Each cell's place among the distinct ones."""
    texts: pl.Series
    """The label of each of the distinct cells."""
    is_text: bool
    """Whether they are text even if they all look like numbers."""

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From a value for each of the distinct cells to one for each cell."""
        return values[self.places]


@dataclass(frozen=True)
class ColumnParser:
    """Parses a table's columns for one tensor. Its methods are collective."""

    table: Table
    source: Source
    key: str

    def numbers(self, column: str) -> np.ndarray:
        """Finite floats, and NaN for empty cells."""
        if (how := ("numbers", column, self.source.decimal)) not in self.table.parsed:
            cells = self.table.columns[column]
            numbers = cells.cast(pl.Float64) if cells.dtype.is_numeric() else self._parse_numbers(column)
            is_infinite = numbers.is_infinite().fill_null(False)
            self.table.refuse(column, is_infinite, "is infinite. Correct it, or empty the cell.")
            self.table.parsed[how] = numbers.to_numpy()
        return self.table.parsed[how]

    def times(self, column: str, form: TimeFormat, own_key: str, implied: str | None = None) -> np.ndarray:
        """A column is written one way, so a format or a unit given for one of its uses serves the others."""
        others = [mode for mode in self.source.table_modes.values() if column in mode.own_columns]
        uses = [form, *others, (self.source.where or {}).get(column, form)]
        declared = TimeFormat(unit="s") if column in self.table.epoch_columns else TimeFormat(format=implied)
        form = next((use for use in uses if use.has_format), declared)
        if form.has_format and self.table.columns[column].dtype.is_temporal():
            word = "unit" if form.unit else "format"
            raise InputError(
                f"{own_key}.{word} has no effect, since {self.table.name} stores {column} as times. Remove it."
            )
        zone = self.source.timezone
        if (how := ("times", column, form.format, form.unit, form.origin, zone)) not in self.table.parsed:
            numbers = self.numbers(column) if form.unit else None
            self.table.parsed[how] = read_times(self.table, column, form, numbers, zone, self.key, own_key)
        return self.table.parsed[how]

    def limit(self, limit: float | datetime | None, own_key: str) -> Any:
        """A limit in the type of a column, and on its clock."""
        return on_clock(limit, self.source.timezone, own_key)

    def labels(self, column: str, rows: np.ndarray, label_type: str | None) -> ColumnLabels:
        """The labels in some rows, none of them empty."""
        cells = self.exact_numbers(column) if label_type == "number" else self.table.columns[column]
        distinct, places = factorize(cells if rows.all() else cells.filter(rows))
        kinds = self.table.kinds(column)
        texts = tidied(distinct) if "untyped" in kinds and label_type != "number" else cell_texts(distinct)
        if "untyped" in kinds and label_type is None:
            numbers = respelled(texts, self.source.decimal)
            if self.table.comm.max([int((numbers != texts).any())])[0]:
                self.table.learn(column, labels=self._label_type(column, rows))
                texts = numbers if self.table.known(column).labels == "number" else texts
        return ColumnLabels(places, texts, label_type == "text" or (label_type is None and "string" in kinds))

    def _label_type(self, column: str, rows: np.ndarray) -> str:
        """Whether 7.0 is a number. The first file to write one so decides, unless some file tells 7 from 7.0."""
        known, decimal = self.table.known(column).labels, self.source.decimal
        if known == "text":
            return known
        cells = self.table.columns[column]
        untyped = tidied(cells.filter(self.table.is_of_kind(column, "untyped")).drop_nulls().unique())
        overall = set().union(*self.table.comm.allgather(_styles(untyped, decimal)))
        # Where all files write numbers in one way, none needs a look of its own.
        if "respelled" in overall and _are_numbers(overall) and not _is_mixed(overall):
            return "number"
        everywhere = self._by_file(column, cells.is_not_null().to_numpy())
        # Only a file that writes numbers in two ways can hold two spellings of one.
        styles = self._united({file: _styles(texts, decimal) for file, texts in everywhere.items()})
        mixed = self._united({file: set(texts) for file, texts in everywhere.items() if _is_mixed(styles[file])})
        if any(_has_twins(pl.Series(list(texts)), decimal) for texts in mixed.values()):
            if known:
                raise InputError(
                    f"{self.table.name}: {column} writes one number in two ways, as in 7 and 7.0, which earlier files "
                    "had as one label. Set the mode's type to text or number, and start again."
                )
            return "text"
        if known:
            return known
        if any("text" in found for found in styles.values()):
            # It may stand only in rows that are left out, such as a row of totals.
            styles = self._united(
                {file: _styles(texts, decimal) for file, texts in self._by_file(column, rows).items()}
            )
        first = next((styles[file] for file in sorted(styles) if "respelled" in styles[file]), {"text"})
        return "number" if _are_numbers(first) else "text"

    def _by_file(self, column: str, rows: np.ndarray) -> dict[int, pl.Series]:
        """The distinct cells in some of this process's rows, for each file without types."""
        parts = defaultdict(list)
        for run, part in self.table.slices(column):
            if run.kind == "untyped":
                parts[run.file].append(self.table.columns[column][part].filter(rows[part]).unique())
        return {file: tidied(pl.concat(parts[file]).unique()) for file in parts}

    def _united(self, own: dict[int, set[str]]) -> dict[int, set[str]]:
        """Each file's set, over all the processes that have read a part of it."""
        united: dict[int, set[str]] = defaultdict(set)
        for each in self.table.comm.allgather(own):
            for file, found in each.items():
                united[file] |= found
        return united

    def exact_numbers(self, column: str) -> pl.Series:
        """Integers if all the cells that matter are whole, and else floats."""
        cells = self.table.columns[column]
        integers = cell_texts(cells).str.replace(WHOLE_WITH_ZEROS, "$1").cast(pl.Int64, strict=False)
        if not self.table.comm.max(
            [int(((integers.is_null() & cells.is_not_null()).to_numpy() & self.table.needed).any())]
        )[0]:
            return integers
        numbers = self.numbers(column)
        self.table.refuse(column, abs(numbers) >= 2**53, "has too many digits for a number. Set the type to text.")
        return pl.Series(numbers, nan_to_null=True)

    def _parse_numbers(self, column: str) -> pl.Series:
        table, decimal = self.table, self.source.decimal
        text, known = table.columns[column].cast(pl.String), table.known(column).decimal_marks
        plain = text.cast(pl.Float64, strict=False).fill_nan(None)
        are_plain = not table.comm.max([plain.null_count() - text.null_count()])[0]
        allowed = (decimal,) if decimal else known
        if are_plain and table.kinds(column) <= {"value"}:
            return plain
        # Semicolons come from lands where 1.234 may be a thousand and more.
        if are_plain and (allowed == (".",) or not (allowed or table.has_semicolons)):
            if not allowed and table.comm.max([int(text.str.contains(".", literal=True).any())])[0]:
                table.learn(column, decimal_marks=(".",))
            return plain
        is_typed = table.is_of_kind(column, "value")
        truths = text.str.to_lowercase().replace_strict(_TRUTHS, default=None, return_dtype=pl.Float64)
        readings = {
            mark: plain.zip_with(pl.Series(is_typed), with_mark(text, mark)).fill_null(truths)
            for mark in ([decimal] if decimal else _MARKS)
        }
        marks = table.settle(column, readings, _MARKS, allowed, "a number", f'{self.key}.decimal to "." or ","')
        if not decimal and len(marks) == 1:
            table.learn(column, decimal_marks=marks)
        return readings[marks[0]]


def with_mark(texts: pl.Series, mark: str) -> pl.Series:
    """The numbers that `texts` spell with this decimal mark and any thousands separator; else null."""
    texts = _ungrouped(texts.str.replace("\u2212", "-", literal=True), mark)
    texts = texts.str.replace("," if mark == "." else ".", "?", literal=True).str.replace(mark, ".", literal=True)
    return texts.cast(pl.Float64, strict=False).fill_nan(None)


def _ungrouped(texts: pl.Series, mark: str) -> pl.Series:
    thousands = f"[{',' if mark == '.' else '.'}' \u00a0\u202f\u2019]"
    is_grouped = texts.str.contains(rf"^[+-]?[1-9]\d{{0,2}}({thousands}\d{{3}})+({re.escape(mark)}\d*)?$")
    return texts.str.replace_all(thousands, "").zip_with(is_grouped, texts)


def tidied(texts: pl.Series) -> pl.Series:
    """One spelling for each accented letter and for a space, and no padding with NUL."""
    if not texts.str.contains("[^ -~]").any():
        return texts.str.strip_chars()
    texts = texts.str.replace_all("[\u00a0\u202f]", " ").str.replace_all(r"\x00", "").str.strip_chars()
    return texts.str.normalize("NFC")


def respelled(texts: pl.Series, decimal: str | None) -> pl.Series:
    """Each text as a column of numbers would mean it: 7 for 7.0, and 2.5 for 2,5. Any other, such as 3.10, stays."""
    rows = texts.str.contains(r"^-?[0-9][0-9]*[.,' \u2019]" if decimal else r"^-?[0-9]+(,|\.00?$)").arg_true()
    if not len(rows):
        return texts
    numbers = (_ungrouped(texts[rows], decimal) if decimal else texts[rows]).str.replace(WHOLE_WITH_ZEROS, "$1")
    if decimal != ".":
        is_ambiguous = numbers.str.contains(r"^-?[1-9]\d{0,2},\d{3}$") & (decimal is None)
        numbers = numbers.zip_with(is_ambiguous, numbers.str.replace(",", ".", literal=True))
    return texts.clone().scatter(rows, numbers.zip_with(_is_plain(numbers), texts[rows]))


def typed_labels(texts: pl.Series, comm: Communicator) -> pl.Series:
    """Numbers if every process's texts are just how their numbers are written, so that nothing is lost. Collective."""

    def everywhere(holds: bool) -> bool:
        return not comm.max([int(not holds)])[0]

    if everywhere(not (integers := texts.cast(pl.Int64, strict=False)).has_nulls()):
        return integers if everywhere((integers.cast(pl.String) == texts).all()) else texts
    floats = texts.cast(pl.Float64, strict=False)
    are_exact = not floats.has_nulls() and (floats.abs() < 2**53).all() and _is_plain(texts).all()
    return floats if everywhere(are_exact) else texts


def labels_of_file(texts: pl.Series) -> np.ndarray:
    """The labels that the lines of one file spell."""
    texts = tidied(texts)
    are_numbers = _are_numbers(_styles(texts, None)) and not _has_twins(texts, None)
    return typed_labels(respelled(texts, None) if are_numbers else texts, Communicator()).to_numpy()


def _is_plain(texts: pl.Series) -> pl.Series:
    is_integer = texts.str.contains("^(0|-?[1-9][0-9]*)$")
    return is_integer | cell_texts(texts.cast(pl.Float64, strict=False)).eq_missing(texts)


def _styles(texts: pl.Series, decimal: str | None) -> set[str]:
    """The ways in which some labels are written: `text`, `respelled`, and shapes such as 1, 1.0, 1.00 and 1,5."""
    numbers = respelled(texts, decimal)
    is_number = _is_plain(numbers)
    shapes = (_ungrouped(texts, decimal) if decimal else texts).filter(is_number).str.replace(r"^-?\d+", "1")
    facts = {"text": not is_number.all(), "respelled": (numbers != texts).any()}
    return {*shapes.str.replace(r"([.,])\d*[1-9]$", "${1}5").unique(), *(fact for fact in facts if facts[fact])}


def _is_mixed(styles: set[str]) -> bool:
    return len(styles & {"1", "1.0", "1.00", "1,0", "1,00"}) > 1 or {"1.5", "1,5"} <= styles


def _has_twins(texts: pl.Series, decimal: str | None) -> bool:
    return respelled(texts, decimal).n_unique() < texts.n_unique()


def _are_numbers(styles: set[str]) -> bool:
    """Beside 401.9, 250.00 is a code."""
    has_cents = styles & {"1.00", "1,00"} and styles & {"1.5", "1,5"}
    return not ("text" in styles or has_cents)
