"""How columns of a table become a mode, and how the rows of a tensor file get their labels."""

import json
import os
import re
from collections.abc import Mapping
from datetime import datetime, time
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    Json,
    TypeAdapter,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)

from hpctensor.config.fields import Column, Columns, Encoding, File, Name, Point, Time, Width, absolute
from hpctensor.config.given_labels import GivenLabels, names_as_json, read_labels
from hpctensor.options import Keys, Word
from hpctensor.times import DAY, MONTHS, SECONDS, counted_in, unit_of

_COLUMNS = TypeAdapter(Columns)
Unit = Annotated[Literal["ns", "us", "ms", "s", "min", "h", "d", "w"], BeforeValidator(lambda word: unit_of(str(word)))]


class TimeFormat(Keys):
    """How a column writes times: as text in a `format`, or as a number of `unit` since `origin`."""

    format: str | None = Field(default=None, description="How times are written, as for strptime: %d/%m/%Y %H:%M.")
    unit: Unit | None = Field(default=None, description="What a time that is written as a number counts.")
    """The time is rounded to the second if the unit is larger. A column of the type `time` in a Zeek log needs none."""
    origin: Time | None = Field(default=None, description="The time that is written as 0. By default 1970-01-01.")
    """A spreadsheet's days are `unit: d, origin: 1899-12-30`. With a `timezone`, the origin is in UTC unless it has an
    offset."""

    @property
    def has_format(self) -> bool:
        return bool(self.format or self.unit)

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        if self.format and self.unit:
            raise ValueError("`format` is for text, and `unit` for numbers. Remove one of them")
        if self.origin and not self.unit:
            raise ValueError("`origin` needs the `unit` that the numbers count, such as s")
        return self


class Bins(Keys):
    """Bins of one width, in numbers or in time."""

    every: Width | None = Field(
        default=None, description="The width of a bin: a number such as 0.5, or a length of time such as 15min."
    )
    """Time takes `s`, `min`, `h`, `d`, `w`, `mo` and `y`. A bin is labelled by its start. A mode has at most 50,000,000
    bins."""
    start: Point | None = Field(default=None, alias="from", description="Where the first bin starts.")
    """Otherwise bins are counted from 0, from Monday 1970-01-05, or from January 2000."""

    @property
    def is_time(self) -> bool:
        return isinstance(self.every, str)

    @property
    def seconds(self) -> int:
        """The width of a time bin, or 0 if it is counted in months."""
        return int(counted_in(SECONDS, str(self.every)) or 0)

    @property
    def months(self) -> int:
        return int(counted_in(MONTHS, str(self.every)) or 0)

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        start = self.start
        if self.months and isinstance(start, datetime) and (start.day, start.time()) != (1, time()):
            raise ValueError("bins of months or years need a `from` on the first of a month")
        return self


class Names(Keys):
    """A table that gives the name to `show` for each label in its column `key`; or the `pairs` themselves."""

    path: File | None = Field(default=None, description="The table of names, from the configuration's folder.")
    key: Column = Field(default_factory=str, description="The column that holds the labels.")
    show: Columns = Field(default_factory=list, description="The columns that hold the names.")
    encoding: Encoding | None = Field(
        default=None, description="The text's encoding: utf-8 by default. Windows programs write cp1252 or utf-16."
    )
    # One string, since YAML takes many seconds to read a mapping of thousands.
    pairs: Json[list[tuple[int | float | str, str]]] | None = Field(
        default=None, description="In place of a table, a JSON list of labels, each with its name."
    )

    @model_validator(mode="before")
    @classmethod
    def _read_from_memory(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and "data" in given:
            rest = {word: value for word, value in given.items() if word not in ("data", "key", "show")}
            return rest | {"pairs": names_as_json(given["data"], given.get("key"), given.get("show"))}
        if isinstance(given, cls) or (isinstance(given, Mapping) and given.keys() & cls.model_fields.keys()):
            return given
        return {"pairs": names_as_json(given)}

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if (self.pairs is None) != (bool(self.path) and {"key", "show"} <= self.model_fields_set):
            raise ValueError("give the table's `path`, its column `key` and what to `show`")
        return self

    @model_serializer(mode="wrap")
    def _with_pairs_as_json(self, serialize: Any) -> Any:
        return serialize(self) if self.pairs is None else {"pairs": json.dumps(self.pairs)}


class Nesting(Bins):
    """Makes each row of a mode's factor the sum of some rows of a finer mode's."""

    of: Name | None = Field(
        default=None, description="A finer mode. Each row of this one is the sum of the finer rows that lie in it."
    )
    """Bins nest by their edges, and a `part` by the calendar. Weeks, which straddle months, are refused. A coarse row
    that holds no fine one is left out, and one that the fine mode covers in part is the sum of that part. Constraints
    and penalties go on the fine mode."""
    through: Names | None = Field(
        default=None,
        description="A table with each finer label under `key`, and its row here under `show`.",
    )

    @property
    def is_binned(self) -> bool:
        return self.every is not None

    @model_validator(mode="after")
    def _check_nesting(self) -> Self:
        if self.through and not self.of:
            raise ValueError("`through` goes with `of`. Name the finer mode")
        if self.of and not self.through and not self.is_binned:
            raise ValueError("`of` needs bins, or under `through` a table that says which row lies in which")
        return self


class Mode(TimeFormat, Nesting):
    """A row for each distinct value, for each bin (`every`, `edges`), or for each `part` of a time."""

    column: Column | None = Field(default=None, description="A row for each distinct value or bin of this column.")
    columns: Columns | None = Field(
        default=None,
        description="A row for each combination of these columns' values, or with `every` for each cell of a grid.",
    )
    """The label is `Ada, Byron`, or the lower corner of a cell. A part that holds `, ` is put in double quotes."""
    across: Literal["rest"] | Columns | None = Field(
        default=None,
        description="A row for each of these columns, whose cells hold the values. rest is every other column.",
    )
    """`rest` takes those that have a heading and that no other key names. A column with no heading is called `""`. Rows
    that fall in one cell are averaged, unless `value` is `sum`, `max` or `count`. Headings that are text keep their
    order, unless coupling adds others, and numbers and times can be binned with `every`."""
    excepted: Columns | None = Field(default=None, alias="except", description="Columns that across: rest passes over.")
    type: Annotated[Literal["text", "number"], Word] | None = Field(
        default=None, description="Whether labels are read as text or as numbers."
    )
    """`text` keeps every label as it is written. `number` makes `1.50` 1.5, `007` 7 and `1 500` 1500, and refuses other
    text."""
    standardize: bool | None = Field(
        default=None, description="Gives each column under `across` a mean of 0 and a variance of 1."
    )
    """A constant column becomes zeros."""
    part: Annotated[Literal["hour", "weekday", "hour_of_week", "month", "time_of_day"], Word] | None = Field(
        default=None, description="A row for each such part of a time."
    )
    """`time_of_day` needs an `every` that divides a day."""
    edges: Annotated[list[float], Field(min_length=2)] | None = Field(
        default=None, description="The edges of bins. Each bin includes its lower edge."
    )
    until: Point | None = Field(default=None, description="Where the last bin ends. Not included.")
    empty_bins: Annotated[Literal["keep", "drop"], Word] | None = Field(
        default=None, description="Whether bins of `every` that hold no row become rows."
    )
    """They are kept by default. With `drop`, a stray date costs one row."""
    names: Names | None = Field(default=None, description="A table with a name to show for each label.")
    """Rows are coupled and ordered by their labels first, so one tensor can name a mode for all. A label with no name
    stays as it is, and a name that several share is followed by the label: `Corona (56)`. In Python it may also be a
    dict or a pandas Series from labels to names, a frame of two columns, or `{"data": frame, "key": ..., "show": ...}`.
    """
    factor: Name | None = Field(
        default=None, description="The name of its factor, if not its own. Two modes of one tensor may have the same."
    )
    """Tables of cells then call the two columns `person` and `person_2`."""

    @property
    def is_time(self) -> bool:
        return self.part is not None or super().is_time

    @property
    def is_binned(self) -> bool:
        return bool(self.part or self.every or self.edges)

    @property
    def needs_clock_alone(self) -> bool:
        return self.part in ("hour", "time_of_day") and self.start is None and self.until is None

    @property
    def own_columns(self) -> list[str]:
        """The columns whose cells choose a row. Under `across` there are none: the headings do."""
        return self.columns or ([] if self.column is None else [self.column])

    @field_validator("across", mode="wrap")
    @classmethod
    def _read_across(cls, given: Any, _: Any) -> Any:
        return (
            given if given is None or (isinstance(given, str) and given == "rest") else _COLUMNS.validate_python(given)
        )

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if sum(given is not None for given in (self.column, self.columns, self.across)) != 1:
            raise ValueError("give one of `column`, `columns` and `across`")
        if self.standardize and not self.across:
            raise ValueError("`standardize` goes with `across`. Remove it")
        if self.type and self.is_binned:
            raise ValueError("`type` is for labels that are not binned. Remove it")
        if self.excepted and self.across != "rest":
            raise ValueError("`except` goes with across: rest. Remove it")
        if len(self.own_columns) > 1 and (self.is_time or self.empty_bins == "keep"):
            raise ValueError("several `columns` make labels, or a grid of numbers that has no empty bins")
        return self

    @model_validator(mode="after")
    def _check_bins(self) -> Self:
        if self.part == "time_of_day" and (not self.seconds or DAY % self.seconds):
            raise ValueError("part: time_of_day needs an `every` that divides a day, such as 15min")
        if self.part not in (None, "time_of_day") and self.every is not None:
            raise ValueError(f"`every` does not go with part: {self.part}. Remove one of them")
        if self.edges and (self.part or self.every):
            raise ValueError("`edges` does not go with `every` or `part`. Remove one of them")
        if self.edges and not all(float("-inf") < low < high for low, high in pairwise(self.edges)):
            raise ValueError("`edges` must rise, and only the last may be infinite")
        if self.empty_bins and (self.part or self.every is None):
            raise ValueError("`empty_bins` goes with `every`, and not with `part`. Remove it")
        if self.has_format and not self.is_time:
            raise ValueError("`format` and `unit` are for times. Add `part`, or an `every` such as 1d")
        if self.format and self.part not in (None, "hour", "time_of_day"):
            directives = "mbBhjFDxcs+" if self.part == "month" else "dejFDxcs+"
            if not re.search(f"%[-_0]?[{directives}]", self.format):
                raise ValueError(f"times in the form {self.format} have no {self.part}. Change `part`")
        return self

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        limits: list[Any] = [limit for limit in (self.start, self.until) if limit is not None]
        if limits and self.part is None and self.every is None:
            raise ValueError("`from` and `until` go with `every` or `part`. Add one of them")
        if any(isinstance(limit, datetime) != self.is_time for limit in limits):
            raise ValueError(
                "`from` and `until` are dates with `part` or an `every` such as 1d, "
                "and numbers with an `every` such as 0.5"
            )
        if self.is_time and len({limit.tzinfo is None for limit in limits}) > 1:
            raise ValueError("give `from` and `until` both with an offset from UTC, or both without")
        if len(limits) == 2 and limits[0] >= limits[1]:
            raise ValueError("`from` must come before `until`")
        return self


class ListedMode(Nesting):
    """A mode of a tensor file or an array. Its rows are labelled by a file's lines, or as bins."""

    name: Name = Field(description="The mode's name.")
    labels: Path | GivenLabels | None = Field(
        default=None, description="A text file with a label on each line, or a list."
    )
    """In Python it may also be an array, a series, a frame of one column, or a dict by row number. Where the tensor
    declares no shape, more labels than rows add empty rows."""
    encoding: Encoding | None = Field(
        default=None, description="The text's encoding: utf-8 by default. Windows programs write cp1252 or utf-16."
    )

    @field_validator("labels", mode="plain", json_schema_input_type=str | list[str | float] | None)
    @classmethod
    def _read_labels(cls, given: Any, info: ValidationInfo) -> Path | GivenLabels | None:
        if given is None:
            return None
        return absolute(given, info) if isinstance(given, str | os.PathLike) else read_labels(given)

    @field_serializer("labels")
    def _as_path(self, labels: Any) -> Any:
        return labels

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        if self.labels == ():
            raise ValueError("`labels` is empty. Give one for each row")
        if self.labels and (self.every or self.start is not None):
            raise ValueError("give `labels`, or `from` and `every`, not both")
        if self.encoding and not isinstance(self.labels, Path):
            raise ValueError("`encoding` is that of `labels`. Remove it")
        if (self.every is None) != (self.start is None) or isinstance(self.start, datetime) != self.is_time:
            raise ValueError("give `from` with `every`: a date with a width such as 1d, or two numbers")
        return self


def _expand_column(given: Any) -> Any:
    if isinstance(given, list | tuple):
        raise ValueError("give a column's name, or a mapping such as {columns: [first, last]}")
    return given if isinstance(given, dict | Mode) else {"column": given}


def _expand_name(given: Any) -> Any:
    return given if isinstance(given, dict | ListedMode) else {"name": given}


TableModes = dict[Name, Annotated[Mode, BeforeValidator(_expand_column, json_schema_input_type=Column | Mode)]]
ListedModes = list[Annotated[ListedMode, BeforeValidator(_expand_name, json_schema_input_type=str | ListedMode)]]
