"""Columns that hold only a part of a time: a month, a date or a clock time."""

import re

import numpy as np
import polars as pl

from hpctensor.errors import InputError
from hpctensor.io.modes import Mode
from hpctensor.io.tables.table import Table

_YEARS = {r"\d{4}": "%Y"}
_MONTHS = {r"\d{4}-\d\d": "%Y-%m", r"\d\d?/\d{4}": "%m/%Y", r"[A-Za-z]+ \d{4}": "%B %Y", r"[A-Za-z]+-\d{4}": "%B-%Y"}
_CLOCKS = {r"\d\d?:\d\d": "%H:%M", r"\d\d?:\d\d:\d\d": "%H:%M:%S", r"\d\d?:\d\d [APap][Mm]": "%I:%M %p"}


def implied_format(table: Table, column: str, mode: Mode) -> str | None:
    """The format of a column that holds no whole dates, if the mode can do without them. Collective."""
    forms = _CLOCKS if mode.needs_clock_alone else _MONTHS if mode.months or mode.part == "month" else {}
    forms = forms | (_YEARS if mode.months and mode.months % 12 == 0 else {})
    own = table.columns[column].drop_nulls().head(1).cast(pl.String).to_list()
    samples = [cell for cells in table.comm.allgather(own) for cell in cells]
    return next((forms[look] for look in forms if samples and all(re.fullmatch(look, cell) for cell in samples)), None)


def check_grain(table: Table, column: str, times: np.ndarray, mode: Mode, key: str) -> None:
    """Refuses a part that is finer than the data. Collective."""
    if mode.part in ("hour", "hour_of_week", "time_of_day"):
        has_days, has_clock = table.comm.max(
            [int((~np.isnan(times)).any()), int((times > times.astype("datetime64[D]")).any())]
        )
        if has_days and not has_clock:
            raise InputError(
                f"{table.name}: {column} holds dates with no time of day, so it has no {mode.part}. Change {key}.part."
            )
