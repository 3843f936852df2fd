"""Columns as numbers, with a decimal point or a decimal comma."""

import re

import numpy as np
import polars as pl

from hpctensor.io.tables.spelling import settle
from hpctensor.io.tables.table import Table

_MARKS = {".": "a decimal point", ",": "a decimal comma"}


def read_numbers(table: Table, column: str, decimal: str | None, key: str) -> np.ndarray:
    """Finite floats, and NaN for empty cells. Collective."""
    cells = table.columns[column]
    numbers = (cells if cells.dtype.is_numeric() else cells.cast(pl.String)).cast(pl.Float64, strict=False)
    if not cells.dtype.is_numeric():
        all_plain = not table.comm.max([numbers.null_count() - cells.null_count()])[0]
        # Semicolons come from lands where 1.234 may be a thousand and more.
        if not all_plain or decimal == "," or (table.has_semicolons and not decimal):
            marks = [decimal] if decimal else list(_MARKS)
            readings = {_MARKS[mark]: with_mark(cells.cast(pl.String), mark) for mark in marks}
            numbers = settle(table, column, readings, "a number", f'{key}.decimal to "." or ","')
    table.refuse(column, numbers.is_infinite().fill_null(False), "is infinite. Correct it, or empty the cell.")
    return numbers.to_numpy()


def with_mark(text: pl.Series, mark: str) -> pl.Series:
    """The numbers that `text` spells with this decimal mark and any thousands separator; else null."""
    other = "," if mark == "." else "."
    thousands = f"[{other}' \u00a0\u202f\u2019]"
    text = text.str.replace("\u2212", "-", literal=True)
    is_grouped = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}({thousands}\d{{3}})+({re.escape(mark)}\d*)?$")
    text = text.str.replace_all(thousands, "").zip_with(is_grouped, text)
    return (
        text.str.replace(other, "?", literal=True).str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)
    )
