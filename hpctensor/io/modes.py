"""How a column of a table becomes a mode."""

import math
import re
from datetime import date, datetime, time
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

DAY = 86_400
_SECONDS = {"s": 1, "min": 60, "h": 3_600, "d": DAY, "w": 7 * DAY}
_MONTHS = {"mo": 1, "y": 12}
_SPELLINGS = {"second": "s", "sec": "s", "minute": "min", "hour": "h", "day": "d", "week": "w"}
_SPELLINGS |= {"month": "mo", "year": "y"}


class Mode(BaseModel):
    """A row for each distinct value of the column, for each bin (`every`), or for each `part` of a time."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True)

    column: str = Field(min_length=1)
    part: Literal["hour", "weekday", "hour_of_week", "month", "time_of_day"] | None = None
    every: float | str | None = None
    start: float | datetime | None = Field(None, alias="from")
    until: float | datetime | None = None
    empty_bins: Literal["keep", "drop"] | None = None
    format: str | None = None

    @property
    def is_time(self) -> bool:
        return self.part is not None or isinstance(self.every, str)

    @property
    def seconds(self) -> int:
        """The width of a time bin, or 0 if it is counted in months."""
        return self._counted_in(_SECONDS)

    @property
    def months(self) -> int:
        return self._counted_in(_MONTHS)

    @property
    def width(self) -> str:
        """`every` in its largest unit, so that 60min and 1h compare equal."""
        for size, units in ((self.seconds, _SECONDS), (self.months, _MONTHS)):
            for unit in reversed(units):
                if size and size % units[unit] == 0:
                    return f"{size // units[unit]}{unit}"
        return f"{self.every}"

    def _counted_in(self, units: dict[str, int]) -> int:
        count, unit = _duration(self.every) if isinstance(self.every, str) else (0, "")
        return count * units.get(unit, 0)

    @model_validator(mode="before")
    @classmethod
    def _expand_column_name(cls, given: Any) -> Any:
        if isinstance(given, str | int):
            return {"column": given}
        if not isinstance(given, dict | Mode):
            raise ValueError("give a column's name, or a mapping such as {column: pickup, part: hour}")
        return given

    @field_validator("every", mode="before")
    @classmethod
    def _read_width(cls, given: Any) -> float | str | None:
        if given is None:
            return None
        width = _number(given)
        if width is None:
            return "{}{}".format(*_duration(str(given)))
        if width <= 0:
            raise ValueError("must be above 0")
        return width

    @field_validator("start", "until", mode="before")
    @classmethod
    def _read_limit(cls, given: Any) -> float | datetime | None:
        if given is None:
            return None
        if isinstance(given, date):
            return given if isinstance(given, datetime) else datetime.combine(given, time())
        if (number := _number(given)) is not None:
            return number
        try:
            return datetime.fromisoformat(str(given).strip())
        except ValueError:
            raise ValueError(f'"{given}" is not a number, nor a time such as 2023-01-31 08:00') from None

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        limits: list[Any] = [limit for limit in (self.start, self.until) if limit is not None]
        if self.part == "time_of_day" and (not self.seconds or DAY % self.seconds):
            raise ValueError("part: time_of_day needs an `every` that divides a day, such as 15min")
        if self.part not in (None, "time_of_day") and self.every is not None:
            raise ValueError(f"`every` does not go with part: {self.part}. Remove one of them")
        if self.empty_bins and (self.part or self.every is None):
            raise ValueError("`empty_bins` goes with `every`, and not with `part`. Remove it")
        if self.format is not None and not self.is_time:
            raise ValueError("`format` is for times. Add `part`, or an `every` such as 1d")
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
        start = self.start
        if self.months and isinstance(start, datetime) and (start.day, start.time()) != (1, time()):
            raise ValueError("bins of months or years need a `from` on the first of a month")
        return self


def _number(given: Any) -> float | None:
    try:
        number = float(str(given))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _duration(text: str) -> tuple[int, str]:
    if match := re.fullmatch(r"([1-9]\d{0,5}) *([a-z]+)", text.strip().lower()):
        word = match[2] if match[2] in ("s", "ms") else match[2].removesuffix("s")
        if (unit := _SPELLINGS.get(word, word)) in _SECONDS | _MONTHS:
            return int(match[1]), unit
    raise ValueError(f'"{text}" is not a number, nor a whole number of s, min, h, d, w, mo or y (as in 15min)')
