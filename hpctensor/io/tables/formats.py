"""Tables whose cells have types: Parquet, JSON Lines, workbooks and data frames.

- In JSON Lines, a key that an object lacks, `null` and `NaN` are empty. A wanted key has to occur in the first 100,000
  lines. Nested objects and lists are for `derive`.
- A folder of Parquet files leaves out those under a name that starts with `_` or `.`. A folder called `year=2023` in a
  file's path gives it a column `year`.
- In a workbook, a cell that holds an error is empty. Merged cells below the header hold for each of their rows, and if
  they are not text for each of their columns. In an `.ods` only the first is filled.
- A named pandas index counts as a column.

In a typed column only nulls and a float's NaN are empty. A workbook's or a pandas column that mixes `NA` and the like
with numbers or times has those as empty too.
"""

import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote
from uuid import UUID

import numpy as np
import polars as pl

from hpctensor.config.sources import MISSING_VALUES, Source
from hpctensor.errors import InputError
from hpctensor.io.tables.first_rows import SAMPLE_ROWS, UnitRows, unit_rows
from hpctensor.io.tables.header import Positions, Selection, plain
from hpctensor.io.tables.table import ColumnCells
from hpctensor.io.text import TextBlock, TextFile
from hpctensor.labels import label_text

_IGNORE_ZONES = "POLARS_IGNORE_TIMEZONE_PARSE_ERROR"
_UNNEST = "Take one value of it with `derive`, as in who.name or tags[1]."
_MOST_TITLE_ROWS = 100
_MOST_LINES_FOR_KEYS = 100_000


class TableRows(NamedTuple):
    """Some rows of a file, with the wanted columns by their position."""

    place: str
    numbers: Sequence[int] | np.ndarray
    positions: Positions
    cells: dict[int, ColumnCells]
    units: UnitRows | None = None


@contextmanager
def _any_zone() -> Iterator[None]:
    """Keeps Polars from panicking on a table that has a column in a zone such as +05:30, even an unused one."""
    before = os.environ.get(_IGNORE_ZONES)
    os.environ[_IGNORE_ZONES] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_IGNORE_ZONES]
        else:
            os.environ[_IGNORE_ZONES] = before


@_any_zone()
def parquet_length(path: Path) -> int:
    return _scan(path).select(pl.len()).collect().item()


@_any_zone()
def read_parquet(path: Path, rows: range, selection: Selection) -> TableRows:
    """A folder called key=value gives a column that the file lacks, as in a partitioned data set."""
    names = _scan(path).collect_schema().names()
    lacking = selection.sought - set(map(plain, names))
    folders = (map(unquote, folder.split("=", 1)) for folder in path.parent.parts if "=" in folder)
    partition = {key: value for key, value in folders if plain(key) in lacking}
    positions = selection.find([*names, *partition], path)
    stored = [position for position in positions.all if position < len(names)]
    frame = _scan(path).slice(rows.start, len(rows)).select(pl.nth(stored)).collect()
    cells = {at: typed_cells(series) for at, series in zip(stored, frame, strict=True)}
    _check_flat(cells, positions, names, path)
    for position, value in enumerate(partition.values(), len(names)):
        text = None if value == "__HIVE_DEFAULT_PARTITION__" else value
        cells[position] = ColumnCells(pl.repeat(text, len(rows), dtype=pl.String, eager=True), "untyped")
    return TableRows(f"{path}, row", range(rows.start + 1, rows.stop + 1), positions, cells)


def _scan(path: Path) -> pl.LazyFrame:
    return pl.scan_parquet(path, glob=False, hive_partitioning=False)


class JsonKeys(NamedTuple):
    """The keys of the objects in a file of JSON Lines."""

    names: list[str]
    positions: Positions

    def parse(self, block: TextBlock) -> TableRows:
        data = block.data
        if b"NaN" in data:  # which Python writes, though it is no JSON
            data = re.sub(rb'("(?:[^"\\\n]|\\.)*+")|NaN', lambda found: found[1] or b"null", data)
        lines = pl.Series([data]).cast(pl.String).str.split("\n").explode().str.strip_chars_start()
        numbers = block.first_line + np.flatnonzero(lines.str.len_bytes().to_numpy())
        schema = {self.names[position]: pl.String for position in self.positions.all}
        frame = None if len(numbers) else pl.DataFrame(schema=schema)
        with suppress(pl.exceptions.PolarsError):
            frame = pl.read_ndjson(data, schema=schema) if frame is None else frame
        if frame is None or not frame.height == len(numbers) == lines.str.starts_with("{").sum():
            list(_objects(block))
            raise block.error(block.first_line, "the JSON from here on cannot be read. Check it for Infinity.")
        cells = {}
        for position, series in zip(self.positions.all, frame, strict=True):
            keys = "|".join(re.escape(json.dumps(series.name, ensure_ascii=escaped)) for escaped in (False, True))
            if (series.str.starts_with("{") | series.str.starts_with("[")).any():
                lines_of_nested = (n for n, each in _objects(block) if isinstance(each.get(series.name), list | dict))
                if line := next(lines_of_nested, None):
                    cells[position] = self._nested(series, position, block, line)
                    continue
            cells[position] = ColumnCells(
                series, "string" if re.search(rf'(?:{keys})\s*:\s*"'.encode(), data) else "value"
            )
        return TableRows(f"{block.path}, line", numbers, self.positions, cells)

    def _nested(self, texts: pl.Series, position: int, block: TextBlock, line: int) -> ColumnCells:
        if position not in self.positions.nested:
            raise block.error(line, f"{texts.name} holds a list or an object. {_UNNEST}")
        try:
            return typed_cells(texts.str.json_decode(infer_schema_length=None))
        except pl.exceptions.PolarsError:
            raise block.error(line, f"{texts.name} does not keep this form in the lines nearby. Give it one.") from None


def find_keys(file: TextFile, selection: Selection) -> JsonKeys:
    """An object may leave keys out, so lines are read until each wanted key has been seen."""
    names: dict[str, None] = {}
    unseen = selection.sought
    for line, each in (pair for block in file.blocks() for pair in _objects(block)):
        unseen -= {plain(name) for name in each if name not in names}
        names |= dict.fromkeys(each)
        if not selection.rest and (not unseen or line >= _MOST_LINES_FOR_KEYS):
            break
    return JsonKeys(list(names), selection.find(list(names), file.path))


def _objects(block: TextBlock) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, text in enumerate(io.BytesIO(block.data), block.first_line):
        if text.strip():
            each = None
            with suppress(ValueError, RecursionError):
                each = json.loads(text, parse_constant=["NaN"].index)  # which refuses Infinity
            if not isinstance(each, dict):
                raise block.error(line, "this is not a JSON object. Write one on each line, with finite numbers.")
            yield line, each


def read_workbook(path: Path, source: Source, selection: Selection, key: str) -> TableRows:
    """The sheet that is named, or the only one that has the wanted columns."""
    try:
        from python_calamine import CalamineWorkbook, MergedCellsNotSupported
    except ImportError:
        raise InputError(f"{path} is a workbook. Install hpctensor[excel], or save the sheet as CSV.") from None
    with path.open("rb") as file:
        workbook = CalamineWorkbook.from_filelike(file)
    if source.sheet is not None and source.sheet not in workbook.sheet_names:
        sheets = ", ".join(workbook.sheet_names)
        raise InputError(f'{path} has no sheet "{source.sheet}". Set {key}.sheet to one of {sheets}.')
    candidates = []
    for name in workbook.sheet_names if source.sheet is None else [source.sheet]:
        try:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
            merged = sheet.merged_cell_ranges
        except MergedCellsNotSupported:
            sheet, merged = workbook.get_sheet_by_name(name, load_merged_cells=False), []
        if rows := sheet.to_python(skip_empty_area=False):
            candidates.append((*_heading_row(rows, source.header, selection), name, rows, merged))
    if not candidates:
        raise InputError(f"{path} is empty. It needs a row of column names, and a row for each event.")
    merit, at, names, name, rows, merged = max(candidates, key=lambda candidate: candidate[0])
    if len(names) != len(rows[0]):
        raise InputError(f"{path}, sheet {name}: {key}.header names too few or too many columns. Name each.")
    positions = selection.find(names, f"{path}, sheet {name}, row {at + 1}")
    if len(alike := [candidate[3] for candidate in candidates if candidate[0] == merit]) > 1:
        raise InputError(f"{path} has these columns in the sheets {', '.join(alike)}. Set {key}.sheet.")
    heading = rows[at] if at >= 0 else None
    numbers = [n for n in range(at + 1, len(rows)) if rows[n] != heading and any(cell != "" for cell in rows[n])]
    _fill_merged(rows, [cells for cells in merged if cells[0][0] > at])
    units = unit_rows(names, {n + 1: [_text_of(cell).strip() for cell in rows[n]] for n in numbers[:SAMPLE_ROWS]})
    cells = {}
    for position in positions.all:
        # Units say nothing of their column's type.
        values = [_typed_in(rows[n][position]) for n in numbers]
        above, below = _from_objects(values[: len(units)]), _from_objects(values[len(units) :])
        cells[position] = ColumnCells(above.series.append(below.series), below.kind)
    return TableRows(f"{path}, sheet {name}, row", np.array(numbers, np.int64) + 1, positions, cells, units)


def _heading_row(rows: list[list[Any]], given: list[str] | None, selection: Selection) -> tuple[Any, int, list[str]]:
    """How well a sheet suits the selection, the index of its header or else -1, and the names of its columns."""
    tops = [[_text_of(cell) for cell in row] for row in rows[:_MOST_TITLE_ROWS]]
    if given:
        margin = next(at for at in range(len(rows[0])) if at + 1 == len(rows[0]) or any(row[at] != "" for row in rows))
        names = [""] * margin + given
        return len(names) == len(rows[0]), tops.index(names) if names in tops[:1] else -1, names
    merits = [(len(selection.sought & set(map(plain, each))), sum(map(bool, each)) > 1) for each in tops]
    at = merits.index(max(merits))
    return merits[at], at, tops[at]


def _fill_merged(rows: list[list[Any]], merged: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """Gives each cell of a range its value. Text that spans columns is a caption, and stays in the first."""
    for (top, left), (bottom, right) in merged:
        if top < len(rows) and left < len(rows[top]):
            value = rows[top][left]
            width = 1 if isinstance(value, str) else len(rows[top][left : right + 1])
            for row in rows[top : bottom + 1]:
                row[left : left + width] = [value] * width


def _typed_in(cell: Any) -> Any:
    """People type into a sheet, so the spaces round a text mean nothing."""
    return cell.strip() or None if isinstance(cell, str) else cell


@_any_zone()
def read_frame(frame: Any, selection: Selection, key: str) -> TableRows:
    """Rows are counted from 0, as in Python. pandas and Arrow are known by their attributes, not imported."""
    place = f"{key}.data"
    try:
        if hasattr(frame, "iloc") and hasattr(frame, "columns"):
            levels = [at for at, name in enumerate(frame.index.names) if name is not None and name not in frame.columns]
            frame = frame.reset_index(levels) if levels else frame
            positions = selection.find([str(name) for name in frame.columns], place)
            cells = {at: _from_pandas(frame.iloc[:, at], at in positions.nested) for at in positions.all}
        elif isinstance(frame, pl.LazyFrame) or hasattr(frame, "__arrow_c_stream__"):
            frame = frame.collect() if isinstance(frame, pl.LazyFrame) else pl.DataFrame(frame)
            positions = selection.find(frame.columns, place)
            cells = {at: typed_cells(frame.to_series(at)) for at in positions.all}
        else:
            raise InputError(
                f"{key}.modes maps names to columns, so it needs a table: a `path`, or on process 0 a pandas, "
                "Polars or Arrow table. For an array, make it a list of names."
            )
    except (pl.exceptions.PolarsError, UnicodeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{place} cannot be read: {reason}. Use columns of numbers, text or times.") from None
    _check_flat(cells, positions, frame.columns, place)
    return TableRows(f"{place}, row", range(len(frame)), positions, cells)


def _check_flat(cells: dict[int, ColumnCells], positions: Positions, names: Sequence[str], place: object) -> None:
    for at, (series, _) in cells.items():
        if series.dtype == pl.Object or (series.dtype.is_nested() and at not in positions.nested):
            advice = "Use numbers, text or times." if series.dtype == pl.Object else _UNNEST
            raise InputError(f"{place}: {names[at]} cannot be read, since it has the type {series.dtype}. {advice}")


def _from_pandas(column: Any, may_nest: bool = False) -> ColumnCells:
    """By way of NumPy, since Polars' own conversion needs PyArrow and fails on a column of mixed objects."""
    if getattr(column.dtype, "tz", None):
        return ColumnCells(_from_pandas(column.dt.tz_convert(None)).series.dt.replace_time_zone("UTC"), "value")
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufMm":
        unit = {"M": "datetime64[us]", "m": "timedelta64[us]"}.get(column.dtype.kind)
        return typed_cells(pl.Series(column.to_numpy(unit)))
    values = column.astype(object).to_numpy(object, na_value=None).tolist()
    if may_nest and isinstance(next((value for value in values if value is not None), None), dict | list):
        return typed_cells(pl.DataFrame([(value,) for value in values], orient="row", infer_schema_length=None)[:, 0])
    return _from_objects(values)


def _from_objects(values: list[Any]) -> ColumnCells:
    """A column in which each cell has a type of its own. Among numbers or times, NA marks a gap."""
    types = set(map(type, values)) - {type(None)}
    if types == {str}:
        return ColumnCells(pl.Series(values, dtype=pl.String), "string")
    if {value for value in values if isinstance(value, str)} <= set(MISSING_VALUES):
        texts = [None if value is None or isinstance(value, str) else _text_of(value) for value in values]
        return ColumnCells(pl.Series(texts, dtype=pl.String), "value")
    return ColumnCells(
        pl.Series([None if value is None else _text_of(value) for value in values], dtype=pl.String), "string"
    )


def _text_of(value: Any) -> str:
    match value:
        case bool() | np.bool_():
            return str(value).lower()
        case date() | time():
            return value.isoformat()
        case timedelta():
            return label_text(value.total_seconds())
        case Decimal():
            return re.sub(r"(\.\d*[1-9])0+$|\.0+$", r"\1", f"{value:f}")
        case bytes():
            with suppress(UnicodeError):
                if (text := value.decode()).isprintable():
                    return text
            return str(UUID(bytes=value)) if len(value) == 16 else value.hex()
    return label_text(value)


def typed_cells(series: pl.Series) -> ColumnCells:
    """The column in one of a few types: integers, floats, times in UTC or on no clock, text, lists and objects."""
    series = series.alias("")  # Polars takes a name such as ^a$ for a pattern
    dtype = series.dtype
    if isinstance(dtype, pl.BaseExtension):
        return typed_cells(series.ext.storage())
    if dtype.is_nested() or dtype == pl.Object:
        return ColumnCells(series, "value")
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return ColumnCells(series.cast(pl.String), "string")
    if dtype == pl.Binary:
        distinct = series.drop_nulls().unique()
        texts = pl.Series(list(map(_text_of, distinct)), dtype=pl.String)
        return ColumnCells(series.replace_strict(distinct, texts, default=None, return_dtype=pl.String), "string")
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        # By way of integers, since Polars can do nothing else with a zone such as +05:30.
        series = series.to_physical().cast(pl.Datetime(dtype.time_unit, "UTC"))
    elif isinstance(dtype, pl.Duration):
        series = pl.Series(series.to_numpy() / np.timedelta64(1, "s"), nan_to_null=True)
    elif dtype.is_float():
        # A float32 goes by way of text, so that its 0.7 stays in the bin that starts at 0.7.
        series = (series if dtype == pl.Float64 else series.cast(pl.String).cast(pl.Float64)).fill_nan(None)
    elif dtype.is_decimal():
        series = series.cast(pl.String).str.replace(r"(\.\d*[1-9])0+$|\.0+$", "$1")
    elif not dtype.is_integer() and dtype not in (pl.Date, pl.Datetime):
        series = series.cast(pl.String)
    return ColumnCells(series, "value")
