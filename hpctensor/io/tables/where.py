"""Finds the rows that satisfy a condition.

- A date stands for its whole day. `not` also holds for an empty cell.
- Text is compared with the labels that the cells would have, so `version: "3.10"` is not `3.1`. YAML keeps no spelling
  for a number without quotes, so `version: 3.10` matches by value, and is refused if the column has two labels of that
  value.
- A row that `where` excludes, such as a row of totals, may hold anything in its other columns.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from hpctensor.config.fields import number_in
from hpctensor.config.sources import Condition, Value
from hpctensor.errors import InputError
from hpctensor.io.tables.columns import ColumnParser, respelled, tidied, with_mark
from hpctensor.io.tables.table import cell_texts
from hpctensor.labels import label_text

_COMPARISONS = {"above": np.greater, "below": np.less, "at_least": np.greater_equal, "at_most": np.less_equal}


def satisfies(parser: ColumnParser, column: str, condition: Condition) -> tuple[np.ndarray, list[str]]:
    """The rows that satisfy a condition, and the values in it that no row has. Collective.

    An empty cell satisfies `not` alone.
    """
    key, table = f"{parser.key}.where.{column}", parser.table
    times = parser.times(column, condition, key) if condition.is_time else None
    holds = np.ones(table.height, bool)
    found: list[bool] = []
    for word, bound in condition.bounds.items():
        holds &= _COMPARISONS[word](parser.numbers(column) if times is None else times, parser.limit(bound, key))
    for values, expected in ((condition.among, True), (condition.not_among, False)):
        if values and times is not None:
            each = [_is_during(times, value) for value in values]
            holds &= np.logical_or.reduce(each) == expected
            found += [bool(rows.any()) for rows in each]
        elif values:
            matches = _is_among(parser, column, values, key)
            holds &= matches == expected
            occurs = _occur(values, table.columns[column].filter(matches))
            if not all(occurs):
                # Rows that an earlier condition has excluded were not compared, but have their values all the same.
                occurs = _occur(values, table.columns[column].filter(matches | np.logical_not(table.needed)))
            found += occurs
    is_found = table.comm.max(np.array(found, int)).tolist() if found else found
    return holds, [_written(value) for value, known in zip(condition.cells, is_found, strict=True) if not known]


def _occur(values: list[Value], cells: pl.Series) -> list[bool]:
    """Whether each value is that of some cell, as text or as a number."""
    texts = tidied(cell_texts(cells.drop_nulls().unique()))
    given = tidied(pl.Series(map(_written, values), dtype=pl.String))
    occurs = given.is_in(texts.implode()) | (
        given.is_in(["true", "false"]) & given.is_in(texts.str.to_lowercase().implode())
    )
    numbers = pl.concat([with_mark(texts, mark) for mark in ".,"]).drop_nulls().implode()
    for mark in ".,":
        occurs |= with_mark(given, mark).is_in(numbers).fill_null(False)
    return occurs.to_list()


def _written(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else label_text(value)


def _is_during(times: np.ndarray, value: Value) -> np.ndarray:
    """A date stands for its whole day."""
    period = np.datetime64(str(value))
    return times.astype(period.dtype) == period


def _is_among(parser: ColumnParser, column: str, values: list[Value], key: str) -> np.ndarray:
    """Text is compared with the labels that the cells would have, and a number with their values."""
    table, strings = parser.table, [value for value in values if isinstance(value, str)]
    types = [mode.type for mode in parser.source.table_modes.values() if column in mode.own_columns]
    label_type = next(filter(None, types), None)
    # A cell that is named by a word, such as Total, says nothing of whether the others are numbers.
    words = [string for string in strings if number_in(string.replace(",", ".")) is None]
    is_named = np.zeros(len(table.columns[column]), bool)
    if words:
        is_named = cell_texts(table.columns[column]).is_in(words).fill_null(False).to_numpy()
    rows = table.columns[column].is_not_null().to_numpy() & table.needed & ~is_named
    labels = replace(parser, table=table.needing(rows)).labels(column, rows, label_type)
    texts, given = labels.texts, tidied(pl.Series(strings, dtype=pl.String))
    if label_type is None and table.known(column).labels == "number":
        given = respelled(given, parser.source.decimal)
    matches = texts.is_in([*strings, *given])
    if truths := [str(value).lower() for value in values if isinstance(value, bool) or value in ("true", "false")]:
        matches |= texts.str.to_lowercase().is_in(truths)
    numbers = [value for value in values if not isinstance(value, str | bool)]
    if label_type == "number" or table.kinds(column) == {"value"}:
        numbers += [number for value in strings if (number := number_in(value)) is not None and abs(number) < 2**53]
    if numbers:
        matches |= _has_value(texts, numbers, parser, key)
    result = is_named.copy()
    result[rows] = labels.spread(matches.to_numpy())
    return result


def _has_value(texts: pl.Series, numbers: list[int | float], parser: ColumnParser, key: str) -> pl.Series:
    """YAML has already made 7 of 007 and 3.1 of 3.10, so a number stands for any one spelling. Collective."""
    values = pl.select(pl.coalesce(with_mark(texts, mark) for mark in parser.source.decimal or ".,")).to_series()
    matches = values.is_in([float(number) for number in numbers if abs(number) < 2**53]).fill_null(False)
    own = set(zip(values.filter(matches), texts.filter(matches), strict=True))
    spellings: dict[float, str] = {}
    for value, text in sorted(set().union(*parser.table.comm.allgather(own))):
        if spellings.setdefault(value, text) != text:
            raise InputError(
                f'{key}: the number {label_text(value)} may mean "{spellings[value]}" or "{text}", which both occur in '
                f"{parser.table.name}. List the ones that are meant, in quotes."
            )
    return matches | texts.is_in([label_text(number) for number in numbers])
