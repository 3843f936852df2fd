"""Where a tensor comes from: the keys of a `tensors` entry that concern reading."""

from collections.abc import Mapping
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveInt,
    PrivateAttr,
    TypeAdapter,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from hpctensor.config.expressions import Expression
from hpctensor.config.fields import Cell, CellList, Column, Columns, Encoding, Point, absolute, listed
from hpctensor.config.modes import ListedMode, ListedModes, Mode, TableModes, TimeFormat
from hpctensor.options import Keys, Word
from hpctensor.tensor import MAX_ORDER, Absent, Measure, axes_of, mode_of
from hpctensor.times import ISO_TIME

MISSING_VALUES = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", r"\N")
"""What stands for an empty cell in a text file, unless `missing_values` says otherwise."""
FILE_KEYS = ("encoding", "quotes", "sheet", "header", "file_column")
"""The keys that mean nothing for a table in memory."""
_TABLE_MODES, _LISTED_MODES = TypeAdapter(TableModes), TypeAdapter(ListedModes)
_TABLE_KEYS = ("derive", "where", "value", "timezone", "decimal", "missing_values", *FILE_KEYS[1:])
_STATISTICS = ("count", "sum", "mean", "max")
_MEASURES: dict[str, Measure] = {"count": "count", "distinct": "count", "any": "presence"}
_Value = (
    Literal["count", "any", "sum", "mean", "max"] | dict[Literal["count", "sum", "mean", "max", "distinct"], Column]
)
Value = bool | int | float | str
_Written = str | float | bool


def _read_cells(given: Any) -> list[Value]:
    cells = [cell.item() if isinstance(cell, np.generic) else cell for cell in listed(given)]
    if not cells or not all(isinstance(cell, Value | date) for cell in cells):
        raise ValueError("give a value, or a list of values")
    return [str(cell) if isinstance(cell, date) else cell for cell in cells]


_Cells = Annotated[list[Value], BeforeValidator(_read_cells, json_schema_input_type=_Written | list[_Written])]


class Condition(TimeFormat):
    """What a row's cell has to satisfy: every key that is given."""

    among: _Cells | None = Field(default=None, alias="in", description="The values to keep.")
    not_among: _Cells | None = Field(default=None, alias="not", description="The values to leave out.")
    above: Point | None = Field(default=None, description="Keeps values above this.")
    below: Point | None = Field(default=None, description="Keeps values below this.")
    at_least: Point | None = Field(default=None, description="Keeps this value and those above.")
    at_most: Point | None = Field(default=None, description="Keeps this value and those below.")

    @property
    def bounds(self) -> dict[str, float | datetime]:
        keys = ("above", "below", "at_least", "at_most")
        return {key: getattr(self, key) for key in keys if getattr(self, key) is not None}

    @property
    def cells(self) -> list[Value]:
        return (self.among or []) + (self.not_among or [])

    @property
    def is_time(self) -> bool:
        bounds = (isinstance(bound, datetime) for bound in self.bounds.values())
        return all(bounds) and all(ISO_TIME.fullmatch(str(cell)) for cell in self.cells)

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        if not self.bounds and not self.cells:
            raise ValueError("give a value, a list, or any of in, not, above, below, at_least and at_most")
        if self.is_time:
            np.array(self.cells, "datetime64[us]")  # refuses 2023-02-30
        elif self.has_format or any(isinstance(bound, datetime) for bound in self.bounds.values()):
            raise ValueError("compare a column with times alone, such as 2023-01-31, or with no time, format or unit")
        return self


def _expand_condition(given: Any) -> Any:
    return given if isinstance(given, dict | Condition) else {"in": given}


Where = dict[
    Column,
    Annotated[
        Condition, BeforeValidator(_expand_condition, json_schema_input_type=_Written | list[_Written] | Condition)
    ],
]


def _check_expression(text: str) -> str:
    Expression.parse(text)
    return text


class Source(Keys):
    """One tensor's input. It is a table if `modes` is a mapping, and else a tensor as it stands.

    With neither `path` nor `data`, the process leaves it to process 0 to bring the data.
    """

    # Each validator sees only the fields above its own.
    path: list[Path] | None = Field(
        default=None, description="The file, pattern or list of files, from the configuration's folder."
    )
    """Several tables or FROSTT files add up to one tensor, and any other file is a whole one. A folder stands for the
    Parquet files under it."""
    data: Any = Field(default=None, exclude=True, repr=False, description="An array, a Share or a table in memory.")
    modes: dict[str, Mode] | list[str] | None = Field(
        default=None, description="For a table, a mapping from names to columns. For a tensor file, a list of names."
    )
    """A tensor file has the names that it stores, or else `mode0`, `mode1`, ... A data frame also takes a list of
    columns."""
    derive: dict[Column, Annotated[str, AfterValidator(_check_expression)]] | None = Field(
        default=None, description="Further columns, each from an SQL expression of its row."
    )
    where: Where | None = Field(
        default=None, description="For each column, the value, list of values or condition that a row must satisfy."
    )
    absent: Annotated[Absent, Word] | None = Field(default=None, description="What a cell that is not listed is.")
    """It is `zero`, except under `mean`, `max` and `across`, and in a file that says otherwise. Under `missing` a
    listed zero is kept."""
    diagonal: Annotated[Literal["keep", "missing"], Word] | None = Field(
        default=None, description="Whether cells in which one factor meets itself in the same row are fitted."
    )
    """Unless `absent` is `missing`, each cell that is left out takes as much memory and time as a nonzero."""
    value: str | dict[str, str] | None = Field(
        default=None, description="What a cell holds, from the table's rows that fall in it."
    )
    """`count`, the default; `any`; or `{sum: column}`, and likewise `mean`, `max`, `count` for the rows in which the
    column is not empty, and `distinct` for its different labels, compared by hashes of at least 53 bits."""
    cell_weights: Column | None = Field(
        default=None, description="The column by which each cell's loss is multiplied. In Python, also an array."
    )
    """The rows of one cell add their weights, and `mean` and `standardize` are weighted. With `across`, a row's weight
    goes to each of its cells. A dense array takes an array of its shape, a sparse one an array that lists the same
    cells, and a `Share` or a Series a weight for each value. Of the tensor files, only HDF5 keeps weights.

    An unlisted zero has the weight 1, and a weight of 0 is a missing cell. A negative, infinite or empty weight is
    refused, except where an array's value is NaN. The largest must lie between 1e-15 and 1e15. Streams, `anomalies`,
    `als` and `gauss_newton` refuse weights.
    """
    timezone: str | None = Field(
        default=None, description="The zone in which to bin times that carry an offset, such as America/New_York."
    )
    decimal: Literal[".", ","] | None = Field(default=None, description="The decimal mark, where no row settles it.")
    """It is asked for where nothing says what `1,234` means, or `1.234` in a file with semicolons."""
    missing_values: CellList | None = Field(default=None, description="The texts that stand for an empty cell.")
    r"""They replace the usual `NA`, `N/A`, `n/a`, `#N/A`, `NaN`, `nan`, `NULL`, `null` and `\N`, or Zeek's `-` and
    `(empty)`, and then apply to typed columns too. So `[""]` keeps Namibia's `NA`, and `[-999]` drops that number. A
    blank cell of delimited text is always empty, and a text that `where` names never is."""
    encoding: Encoding | None = Field(
        default=None, description="The text's encoding: utf-8 by default. Windows programs write cp1252 or utf-16."
    )
    quotes: bool | None = Field(default=None, description="Whether quotation marks enclose fields.")
    sheet: Cell | None = Field(default=None, description="A workbook's sheet.")
    """It is asked for where several have the columns."""
    header: Columns | None = Field(default=None, description="The names of the columns of a file that has no header.")
    """Every line is then a row, except comments at the top (`#` or `%`) and a first line that has just these names."""
    file_column: Column | None = Field(
        default=None, description="The name of a column that holds each row's file name."
    )
    """The rows of `runs/s1.csv.gz` have `s1`. Where names repeat, each is the path from the common folder, as in
    `north/s1`. Files that differ only in their endings keep those."""
    shape: list[PositiveInt] | None = Field(default=None, description="The length of each mode.")
    """It is for FROSTT text, whose modes otherwise end at their largest index."""
    index_base: Literal[0, 1] | None = Field(default=None, description="The number of the first row.")
    """In dense and binary files it only sets the labels, so that they meet those of a coupled tensor."""
    array: str | None = Field(default=None, description="Which array or variable of the file to read.")
    """It is for `.npz`, `.mat` and NetCDF."""
    _labelled: dict[str, ListedMode] = PrivateAttr({})

    @property
    def table_modes(self) -> dict[str, Mode]:
        """By the names of the axes, which are those of their factors unless one is used twice."""
        return dict(zip(self.written_names, self.modes.values(), strict=True)) if isinstance(self.modes, dict) else {}

    @property
    def written_names(self) -> dict[str, str]:
        """For each axis of a table, its key under `modes`."""
        modes = self.modes if isinstance(self.modes, dict) else {}
        return dict(zip(axes_of([mode.factor or mode_of(name) for name, mode in modes.items()]), modes, strict=True))

    @property
    def mode_keys(self) -> dict[str, Mode | ListedMode]:
        """The keys of each axis that has any."""
        return {**self.table_modes, **self._labelled}

    @property
    def wide_mode(self) -> str | None:
        """The mode that has `across`."""
        return next((name for name, mode in self.table_modes.items() if mode.across), None)

    def unstandardized(self) -> Self:
        """The keys that read the values as they are, for data that are not to be standardized by their own means."""
        modes = {name: mode.model_copy(update={"standardize": None}) for name, mode in self.table_modes.items()}
        return self.model_copy(update={"modes": modes}) if self.wide_mode else self

    @property
    def expressions(self) -> dict[str, Expression]:
        """Those of `derive`. Each can use the columns of those before it."""
        return {name: Expression.parse(text) for name, text in (self.derive or {}).items()}

    @property
    def added_columns(self) -> list[str]:
        """Those that the keys add to the table's own, in the order in which they are made. A frame has no files."""
        return [*([self.file_column] if self.file_column and self.path else []), *(self.derive or ())]

    @property
    def derived_from(self) -> dict[str, str]:
        """The table's own columns that `derive` reads, each with the first derived column that does."""
        columns: dict[str, str] = {}
        made = set(self.added_columns) - self.expressions.keys()
        for name, expression in self.expressions.items():
            columns = {column: name for column in expression.columns if column not in made} | columns
            made.add(name)
        return columns

    @property
    def named_cells(self) -> dict[str, list[str]]:
        """For each column, the texts that `where` asks for, which therefore do not stand for an empty cell."""
        cells = {column: condition.cells for column, condition in (self.where or {}).items()}
        return {column: [cell for cell in cells[column] if isinstance(cell, str)] for column in cells}

    @property
    def labelled_modes(self) -> dict[str, ListedMode]:
        """Those in a list of `modes` that were given labels. `modes` itself keeps only the names."""
        return self._labelled

    @property
    def inputs(self) -> list[Path]:
        """Every file or pattern that is read."""
        return [*(self.path or []), *self.label_files]

    @property
    def label_files(self) -> list[Path]:
        """The inputs other than `path`."""
        names = [mode.names.path for mode in self.table_modes.values() if mode.names]
        names += [mode.through.path for mode in self.mode_keys.values() if mode.through]
        return [path for path in (*names, *(mode.labels for mode in self._labelled.values())) if isinstance(path, Path)]

    @property
    def statistic(self) -> tuple[str, str | None]:
        """What a table's cells hold, and the column that it is taken of."""
        if isinstance(self.value, dict):
            return next(iter(self.value.items()))
        return self.value or ("mean" if self.wide_mode else "count"), None

    @property
    def measure(self) -> Measure | None:
        """What the keys alone say that the values are. A tensor file has to be read to know."""
        modes = self.table_modes.values()
        return _MEASURES.get(self.statistic[0]) if modes and not any(mode.standardize for mode in modes) else None

    @field_validator("path", mode="before", json_schema_input_type=str | list[str] | None)
    @classmethod
    def _make_absolute(cls, given: Any, info: ValidationInfo) -> list[Path] | None:
        return None if given is None else [absolute(path, info) for path in listed(given) or [None]]

    @field_validator("data")
    @classmethod
    def _refuse_beside_path(cls, data: Any, info: ValidationInfo) -> Any:
        if data is not None and info.data.get("path"):
            raise ValueError("give `path` or `data`, not both")
        return data

    @field_validator("modes", mode="before", json_schema_input_type=TableModes | ListedModes | None)
    @classmethod
    def _read_modes(cls, given: Any, info: ValidationInfo) -> dict[str, Mode] | list[str] | None:
        if given is None:
            return None
        modes: dict[str, Mode] | list[str]
        if isinstance(given, Mapping):
            modes = _TABLE_MODES.validate_python(given, context=info.context)
            if sum(bool(mode.across) for mode in modes.values()) > 1:
                raise ValueError("only one mode can have `across`")
        elif isinstance(given, list | tuple):
            modes = [mode.name for mode in _LISTED_MODES.validate_python(given)]
        else:
            raise ValueError("give a list of names, or for a table a mapping from names to columns")
        if not 2 <= len(modes) <= MAX_ORDER:
            raise ValueError(f"a tensor has 2 to {MAX_ORDER} modes, not {len(modes)}")
        return modes

    @field_validator("value", mode="before", json_schema_input_type=_Value | None)
    @classmethod
    def _read_value(cls, given: Any, info: ValidationInfo) -> Any:
        modes = info.data.get("modes")
        if given is None or "modes" not in info.data:
            return None
        given = given.strip().lower() if isinstance(given, str) else given
        if isinstance(modes, dict) and any(mode.across for mode in modes.values()):
            if given in _STATISTICS:
                return given
            raise ValueError("under `across` the cells hold the values. Give count, sum, mean or max")
        if isinstance(given, dict) and len(given) == 1:
            [(statistic, column)] = given.items()
            if statistic in (*_STATISTICS, "distinct") and isinstance(column, str | int) and str(column).strip():
                return {statistic: str(column).strip()}
        elif given in ("count", "any"):
            return given
        raise ValueError("give count, any, or {sum: column}, with count, mean, max or distinct in place of sum")

    @field_validator(*_TABLE_KEYS, "encoding", "shape", "index_base", "array")
    @classmethod
    def _refuse_if_ignored(cls, given: Any, info: ValidationInfo) -> Any:
        if given is None or "modes" not in info.data:
            return given
        key, modes = info.field_name, info.data["modes"]
        if info.data.get("data") is not None and (key in FILE_KEYS or not isinstance(modes, dict)):
            raise ValueError("has no effect on a tensor in memory. Remove it")
        if isinstance(modes, dict):
            if key in ("shape", "index_base", "array"):
                raise ValueError("is for tensor files, and has no effect on a table. Remove it")
            uses = [*modes.values(), *(info.data.get("where") or {}).values()]
            if key == "timezone" and not any(use.is_time for use in uses) and not info.data.get("derive"):
                raise ValueError("has no effect, since no mode bins a time. Remove it")
        elif key in _TABLE_KEYS:
            raise ValueError("is for tables, whose `modes` map names to columns. Remove it")
        elif key == "shape" and modes and len(given) != len(modes):
            raise ValueError(f"has {len(given)} lengths for {len(modes)} modes")
        return given

    @field_validator("cell_weights")
    @classmethod
    def _refuse_without_table(cls, column: str | None, info: ValidationInfo) -> str | None:
        if column is not None and "modes" in info.data and not isinstance(info.data["modes"], dict):
            raise ValueError("names a column, but this tensor is no table. In Python, give an array like the data")
        return column

    @field_validator("file_column")
    @classmethod
    def _refuse_derived_name(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name in (info.data.get("derive") or ()):
            raise ValueError(f'`derive` makes a column "{name}" too. Rename one')
        return name

    @field_validator("absent")
    @classmethod
    def _refuse_standardized_zeros(cls, absent: Absent | None, info: ValidationInfo) -> Absent | None:
        modes = info.data.get("modes")
        if absent == "zero" and isinstance(modes, dict) and any(mode.standardize for mode in modes.values()):
            raise ValueError("under `standardize`, zero would stand for a column's mean. Remove one of them")
        return absent

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str | None) -> str | None:
        try:
            return name if name is None else ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            raise ValueError(f'"{name}" is not a time zone such as America/New_York or UTC') from None

    @model_validator(mode="wrap")
    @classmethod
    def _keep_labels(cls, given: Any, validate: Any, info: ValidationInfo) -> Self:
        source = validate(given)
        if isinstance(given, Mapping) and isinstance(source.modes, list):
            modes = _LISTED_MODES.validate_python(given["modes"], context=info.context)
            source._labelled = {mode.name: mode for mode in modes if mode.labels or mode.every or mode.of}
            if any(mode != source._labelled[mode.name] for mode in modes if mode.labels or mode.every or mode.of):
                raise ValueError("a mode that is named twice has one set of labels. Give its keys once")
        return source

    @field_serializer("modes")
    def _with_labels(self, modes: Any) -> Any:
        """The labels of an array are left out: the model has them, and the array cannot be read again."""
        kept = {
            name: mode.model_copy(update={"labels": None}) if not self.path and isinstance(mode.labels, tuple) else mode
            for name, mode in self._labelled.items()
        }
        return [kept.get(name, name) for name in modes] if isinstance(modes, list) else modes
