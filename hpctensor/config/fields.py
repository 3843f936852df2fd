"""The plain kinds of value that keys hold, as users write them: names, paths, times and durations."""

import math
import os
import re
from datetime import date, datetime, time
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from hpctensor.options import Count, Strength
from hpctensor.times import MONTHS, SECONDS, counted_in, in_largest_unit, read_time

_WIDEST = 10**12  # seconds; more would overflow a count of microseconds


def expecting(forms: str) -> WrapValidator:
    """One message for a key that takes several forms, where pydantic would give one for each."""

    def validate(given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(given)
        except ValidationError:
            raise ValueError(f"give {forms}, not {given!r}") from None

    return WrapValidator(validate)


def number_in(given: Any) -> float | None:
    try:
        number = float(str(given))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def absolute(given: Any, info: ValidationInfo) -> Path:
    """Paths start at the configuration's folder."""
    if not isinstance(given, str | os.PathLike) or not given or "\0" in str(given):
        raise ValueError("give a file's path")
    folder = Path((info.context or {}).get("folder", ".")).resolve()
    return Path(os.path.normpath(folder / os.path.expanduser(given)))  # noqa: PTH111


def listed(given: Any) -> Any:
    return list(given) if isinstance(given, list | tuple | range) else [given]


def _check_name(name: str) -> str:
    if not name.strip() or name == "." or "/" in name or "\0" in name:
        raise ValueError(f'"{name}" cannot be a name: a name is not empty or ".", and holds no "/"')
    return name


def _read_column(given: Any) -> str:
    if not isinstance(given, str | int | float | date):
        raise ValueError("give a column's name")
    return str(given).strip()


def _read_cell(given: Any) -> str:
    if not isinstance(given, str | int | float):
        raise ValueError('give the text of a cell, such as "-"')
    return str(given).strip()


def _check_distinct(columns: list[str]) -> list[str]:
    if len(set(columns)) < len(columns):
        raise ValueError(f'"{max(columns, key=columns.count)}" is listed twice. Remove one')
    return columns


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f'"{name}" is not an encoding such as utf-8, utf-16 or cp1252') from None
    return name


def _read_time(given: Any) -> datetime:
    if isinstance(given, date):
        return given if isinstance(given, datetime) else datetime.combine(given, time())
    if found := read_time(str(given).strip()):
        return found
    raise ValueError(f'"{given}" is not a time such as 2023-01-31 08:00')


def _read_point(given: Any) -> float | datetime:
    try:
        return _read_time(given) if (number := number_in(given)) is None else number
    except ValueError:
        raise ValueError(f'"{given}" is not a number, nor a time such as 2023-01-31 08:00') from None


def _read_width(given: Any) -> float | str:
    """A duration comes out in its largest unit, so that 60min and 1h compare equal."""
    if (width := number_in(given)) is not None:
        if width <= 0:
            raise ValueError("must be above 0")
        return width
    for units, most in ((SECONDS, _WIDEST), (MONTHS, 120_000)):
        if (count := counted_in(units, str(given))) and count.denominator == 1 and count <= most:
            return in_largest_unit(units, int(count))
    raise ValueError(f'"{given}" is not a number, nor a whole number of s, min, h, d, w, mo or y (as in 15min)')


def _read_duration(given: Any) -> float:
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", str(given).strip()):
        units = ("d", "h", "min", "s")
        return sum(float(count or 0) * SECONDS[unit] for count, unit in zip(clock.groups(), units, strict=True))
    if (seconds := counted_in(SECONDS, str(given))) is None:
        raise ValueError(f"give a duration such as 90s, 10min, 1.5h or 01:30:00, not {given!r}")
    return float(seconds)


Name = Annotated[str, AfterValidator(_check_name)]
"""The name of a mode or a tensor, which has to serve in an HDF5 file."""
Column = Annotated[str, BeforeValidator(_read_column, json_schema_input_type=str | float)]
Columns = Annotated[
    list[Column],
    Field(min_length=1),
    BeforeValidator(listed, json_schema_input_type=Column | list[Column]),
    AfterValidator(_check_distinct),
]
Cell = Annotated[str, BeforeValidator(_read_cell, json_schema_input_type=str | float)]
CellList = Annotated[list[Cell], BeforeValidator(listed, json_schema_input_type=Cell | list[Cell])]
File = Annotated[Path, BeforeValidator(absolute, json_schema_input_type=str)]
Encoding = Annotated[str, AfterValidator(_check_encoding)]
Time = Annotated[datetime, BeforeValidator(_read_time, json_schema_input_type=str)]
Point = Annotated[float | datetime, BeforeValidator(_read_point, json_schema_input_type=float | str)]
Width = Annotated[float | str, BeforeValidator(_read_width)]
Strengths = Annotated[Strength | dict[str, Strength], expecting("a number of 0 or more, or {mode: number}")]
AutoCount = Annotated[Literal["auto"] | Count, expecting("auto or a whole number above 0")]
Duration = Annotated[float, PlainValidator(_read_duration, json_schema_input_type=str)]
AutoDuration = Annotated[
    Any, PlainValidator(lambda given: given if given == "auto" else _read_duration(given), json_schema_input_type=str)
]
