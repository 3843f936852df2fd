"""The keys that say how times are written, and how wide bins are."""

from datetime import datetime, time
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hpctensor.io.durations import MONTHS, SECONDS, counted_in, unit_of
from hpctensor.io.fields import Keys, Point, Time, Width

Unit = Annotated[Literal["ns", "us", "ms", "s", "min", "h", "d", "w"], BeforeValidator(lambda word: unit_of(str(word)))]


class TimeFormat(Keys):
    """How a column writes times: as text in a `format`, or as a number of `unit` since `origin`."""

    format: str | None = None
    unit: Unit | None = None
    origin: Time | None = None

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
    every: Width | None = None
    start: Point | None = Field(None, alias="from")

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
