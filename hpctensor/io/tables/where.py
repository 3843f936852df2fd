"""Finds the rows that satisfy a condition."""

import re

import numpy as np
import polars as pl

from hpctensor.io.conditions import Condition
from hpctensor.io.fields import number_in
from hpctensor.io.tables.columns import Columns
from hpctensor.io.tables.distinct import canonical

_COMPARISONS = {"above": np.greater, "below": np.less, "at_least": np.greater_equal, "at_most": np.less_equal}


def satisfies(columns: Columns, column: str, condition: Condition) -> np.ndarray:
    """An empty cell satisfies `not` alone. Collective."""
    key = f"{columns.key}.where.{column}"
    times = columns.times(column, condition, key) if condition.is_time else None
    holds = np.ones(len(columns.table.columns[column]), bool)
    for word, bound in condition.bounds.items():
        holds &= _COMPARISONS[word](columns.numbers(column) if times is None else times, columns.limit(bound, key))
    for values, expected in ((condition.among, True), (condition.not_among, False)):
        if values:
            holds &= (_is_among(columns, column, values) if times is None else _is_during(times, values)) == expected
    return holds


def _is_during(times: np.ndarray, values: list[str]) -> np.ndarray:
    """A date stands for its whole day."""
    periods = (np.datetime64(value) for value in values)
    return np.logical_or.reduce([times.astype(period.dtype) == period for period in periods])


def _is_among(columns: Columns, column: str, values: list[str]) -> np.ndarray:
    numbers = [number for value in values if (number := number_in(value)) is not None]
    if len(numbers) == len(values) and any(number % 1 for number in numbers):
        return np.isin(columns.numbers(column), numbers)
    cells = canonical(columns.table.columns[column].cast(pl.String))
    matches = cells.is_in(canonical(pl.Series(values)).to_list())
    # YAML has already made 7 of 007, and true of TRUE.
    if integers := [int(value) for value in values if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value)]:
        matches |= cells.cast(pl.Int64, strict=False).is_in(integers)
    if truths := [value for value in values if value in ("true", "false")]:
        matches |= cells.str.to_lowercase().is_in(truths)
    return matches.fill_null(False).to_numpy()
