"""The key `where`, which chooses the rows of a table."""

from datetime import date, datetime
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from hpctensor.io.bin_keys import TimeFormat
from hpctensor.io.dates import ISO_TIME
from hpctensor.io.fields import Column, Point, listed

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

    among: _Cells | None = Field(None, alias="in")
    not_among: _Cells | None = Field(None, alias="not")
    above: Point | None = None
    below: Point | None = None
    at_least: Point | None = None
    at_most: Point | None = None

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


def _expand(given: Any) -> Any:
    return given if isinstance(given, dict | Condition) else {"in": given}


Where = dict[
    Column, Annotated[Condition, BeforeValidator(_expand, json_schema_input_type=_Written | list[_Written] | Condition)]
]
