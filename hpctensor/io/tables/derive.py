"""Adds the columns of `file_column` and `derive` to a table.

Whatever the file's format, an expression gets a column as text, unless it needs a number, a time or a truth value.
Those are read as they are for a mode, so the decimal mark and the order of day and month are never guessed.

- Text goes in single quotes. A name with a space or a full stop, such as `"id.orig_h"`, or one that is a word of SQL,
  goes in double quotes. `who.home.city` reads nested JSON, Parquet or dicts, and `tags[1]` a list's first item.
- `+` never joins texts; `||` does. `code::text < other::text` compares numbers as text, and `strptime(day, '%d/%m/%Y')`
  gives a date its format. An empty cell is NULL.
- The result is a typed column, which takes the place of any column of its name. It may use those derived before it.
- Conditions under `where` on the file's own columns come first, and one on a derived column as soon as that is made.
- An expression reads its row and nothing else. Subqueries, aggregates, windows, `unnest`, the clock, random numbers and
  comments are refused, also in a stored model. It has at most 10,000 characters, but its time and memory are not
  limited.
- A question to a model may give a mode's labels, or the columns that they were derived from. If the mode has the name
  of such a column, its cells count as labels where all of them are.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations, islice, product
from typing import Any

import numpy as np
import polars as pl

from hpctensor.config.expressions import Expression, without_plus
from hpctensor.config.modes import TimeFormat
from hpctensor.errors import InputError
from hpctensor.io.tables.columns import ColumnParser, tidied
from hpctensor.io.tables.first_rows import is_number
from hpctensor.io.tables.formats import typed_cells
from hpctensor.io.tables.table import ColumnCells, cell_texts
from hpctensor.io.tables.times import first_cell
from hpctensor.times import TIME_PARTS

_MOST_TYPINGS = 256
"""All those of eight columns, which take a fraction of a second to try."""
_FAULTS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)


def with_added(parser: ColumnParser, name: str) -> ColumnParser:
    """A parser whose table has one of the added columns too, in the rows that are needed. Collective."""
    is_derived = name != parser.source.file_column
    cells = _derived(parser, name) if is_derived else ColumnCells(pl.Series(parser.table.file_names), "untyped")
    return replace(parser, table=parser.table.with_column(name, cells))


def with_possible(parser: ColumnParser, wanted: Collection[str]) -> ColumnParser:
    """Adds those of the `wanted` columns that a table lacks, and for which it has what is needed. Collective."""
    source, needed = parser.source, set(wanted)
    inputs = {name: expression.columns for name, expression in source.expressions.items()}
    missing = []
    for name in reversed(source.added_columns):
        if name in needed and (name not in parser.table.columns or name in inputs.get(name, ())):
            missing.append(name)
            needed.update(inputs.get(name, ()))
    for name in reversed(missing):
        if parser.table.columns.keys() >= {*inputs[name]} if name in inputs else parser.table.file_names is not None:
            parser = with_added(parser, name)
    return parser


def _derived(parser: ColumnParser, name: str) -> ColumnCells:
    key, expression = f"{parser.key}.derive.{name}", parser.source.expressions[name]
    table, inputs = parser.table, [".".join(path) for path in expression.paths]
    for path, column in zip(expression.paths, inputs, strict=True):
        table = table.with_column(column, _field(parser.table.columns[path[0]], path, key)) if path[1:] else table
    own = replace(parser, table=table)
    options = tuple(_possible_types(own, column, expression, place) for place, column in enumerate(inputs))
    try:
        types, parsed = _typing(expression, options, key)
    except InputError:
        # A first cell may be wrong, and reading it as the expression needs it shows that best.
        widened = (own if own[0].is_nested() else dict.fromkeys((*own, pl.Int64, pl.Datetime)) for own in options)
        types, parsed = _typing(expression, tuple(map(tuple, widened)), key)
    frame = pl.DataFrame({"needed": np.broadcast_to(table.needed, table.height)}).with_columns(
        _as_type(own, column, dtype, key).alias(f"c{place}")
        for place, (column, dtype) in enumerate(zip(inputs, types, strict=True))
    )
    with table.comm.agreement():
        try:
            rows = frame if frame["needed"].all() else frame.filter("needed")
            series = rows.lazy().with_columns(value=parsed).select("value").collect()["value"]
        except _FAULTS as error:
            raise InputError(f"{key} fails on {table.name}: {_reason(error, inputs)}. Correct it.") from None
    if series.dtype.is_nested():
        raise InputError(f"{key} gives a list or an object. Take one value of it, as in tags[1] or who.name.")
    cells = typed_cells(series)
    if len(series) < table.height:
        places = frame.select(pl.when("needed").then(pl.col("needed").cum_sum() - 1)).to_series()
        cells = ColumnCells(cells.series.gather(places), cells.kind)
    return cells


def _field(series: pl.Series, path: Sequence[str], key: str) -> ColumnCells:
    for depth, name in enumerate(path[1:], 1):
        fields = series.struct.fields if series.dtype == pl.Struct else []
        if name not in fields:
            owner, others = ".".join(path[:depth]), ", ".join(fields) or "none"
            raise InputError(f'{key}: {owner} has no field "{name}". It has {others}. Correct it.')
        series = series.struct.field(name)
    return typed_cells(series)


def _possible_types(parser: ColumnParser, column: str, expression: Expression, place: int) -> tuple[Any, ...]:
    """The types that a column can be read as, the likeliest first. Collective."""
    table, dtype = parser.table, parser.table.columns[column].dtype
    if dtype.is_nested():
        return (dtype,)
    sample = first_cell(table, column)
    is_time = column in table.epoch_columns or re.fullmatch(TIME_PARTS, sample.upper()) or dtype.is_temporal()
    suits = {pl.Int64: is_number(sample), pl.Datetime: is_time, pl.Boolean: sample.lower() in ("true", "false")}
    others = [pl.Date] if dtype == pl.Date else [each for each in suits if suits[each] or not sample]
    is_typed = (table.kinds(column) == {"value"} and not expression.has_text) or suits[pl.Boolean]
    return (*others, pl.String) if is_typed or expression.uses_as_quantity(place) else (pl.String, *others)


@lru_cache
def _typing(expression: Expression, options: tuple[tuple[Any, ...], ...], key: str) -> tuple[list[Any], pl.Expr]:
    """Types for the columns under which the expression is valid, mostly their likeliest; and the expression."""
    faults = []
    texts = dict.fromkeys([expression.sql(), expression.sql(with_times=True)])
    for types, text in product(islice(_typings(options), _MOST_TYPINGS), texts):
        row = pl.DataFrame(schema={f"c{place}": dtype for place, dtype in enumerate(types)}).clear(1)
        try:
            parsed = pl.sql_expr(text)
            # Polars would join two texts for +.
            row.select(parsed, pl.sql_expr(without_plus(text)).alias("with -"))
            if _is_of_the_row(parsed, row.schema):
                return types, parsed
        except _FAULTS as error:
            faults.append(error)
            continue
        raise InputError(
            f"{key}: an expression gives one value from its row and nothing else, so it cannot use an aggregate, "
            "unnest, or a date with no format. Correct it."
        )
    reason = _reason(faults[0], [".".join(path) for path in expression.paths])
    raise InputError(f"{key}: {reason}. Correct it, or CAST its columns to the types that it needs.")


def _is_of_the_row(parsed: pl.Expr, schema: pl.Schema) -> bool:
    """Whether an expression gives one value for each row, and the same whatever the other rows are."""
    is_one_value = parsed.meta.is_length_preserving(schema=schema) or parsed.meta.is_scalar(schema=schema)
    return is_one_value and parsed.meta.is_row_separable(schema=schema)


def _typings(options: Sequence[Sequence[Any]]) -> Iterator[list[Any]]:
    open_places = [place for place, own in enumerate(options) if own[1:]]
    for count in range(len(open_places) + 1):
        for changed in combinations(open_places, count):
            yield from map(list, product(*(own[1:] if at in changed else own[:1] for at, own in enumerate(options))))


def _as_type(parser: ColumnParser, column: str, dtype: Any, key: str) -> pl.Series:
    """Collective."""
    cells = parser.table.columns[column]
    try:
        if dtype == pl.Int64:
            return parser.exact_numbers(column)
        if dtype == pl.Boolean:
            return pl.Series(parser.numbers(column), nan_to_null=True) != 0
        if dtype == pl.Datetime:
            return pl.Series(parser.times(column, TimeFormat(), key))
    except InputError as error:
        message = str(error).replace(f"{key}.format", f"the format, as in strptime({column}, '%d/%m/%Y')")
        message = message.replace(f"{key}.unit, such as s", f"the format, as in strptime({column}, '%s')")
        error.args = (f"{key}: {message}",)
        raise
    if dtype != pl.String:
        return cells
    if "untyped" not in parser.table.kinds(column):
        return cell_texts(cells)
    return cells if cells.str.len_bytes().equals(cells.str.len_chars()) else tidied(cells)


def _reason(error: BaseException, inputs: Sequence[str]) -> str:
    """The first line of Polars' message, with the user's names for the columns."""
    names = {f"c{place}": name for place, name in enumerate(inputs)}
    reason = str(error).partition("\n")[0].rstrip(".")
    if "from string to date" in reason:
        return "text that an expression makes needs a format to be a time, as in strptime(text, '%Y-%m-%d')"
    return re.sub(r"\bc\d+\b", lambda found: names.get(found[0], found[0]), reason)
