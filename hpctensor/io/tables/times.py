"""Columns as times on the local clock."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

import numpy as np
import polars as pl

from hpctensor.errors import InputError
from hpctensor.io.bin_keys import Spelling
from hpctensor.io.durations import SECONDS
from hpctensor.io.tables.spelling import settle
from hpctensor.io.tables.table import Table

_PARTS = (
    r"^(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? +)?"
    r"(?<day>[0-9]{8}|[0-9A-Z]+[-/., ]+[0-9A-Z]+[-/., ]+[0-9]{1,4})"
    r"(?:[T, ]+(?<clock>[0-9:.,]+(?: ?[AP]M)?) *(?<offset>Z|UTC|GMT|[+-][0-9]{2}(?::?[0-9]{2})?)?)?$"
)
_MICROSECONDS = {"ns": 1e-3, "us": 1, "ms": 10**3} | {unit: size * 10**6 for unit, size in SECONDS.items()}
_YEARS = np.array(["0001", "10000"], "datetime64[us]").astype(np.int64)
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f%p", "%I:%M%p")
_PLAIN_DAYS = ("%Y-%m-%d", "%Y%m%d", "%d-%B-%y", "%B-%d-%y", "%d-%B-%Y", "%B-%d-%Y", "%Y-%B-%d")
_DAY_ORDERS = {
    "the month first (%m/%d/%Y)": ("%m-%d-%y", "%m-%d-%Y"),
    "the day first (%d/%m/%Y)": ("%d-%m-%y", "%d-%m-%Y"),
    "the year first (%y/%m/%d)": ("%y-%m-%d",),
}


def read_times(
    table: Table, column: str, spelling: Spelling, counts: np.ndarray | None, zone: str | None, key: str, own_key: str
) -> np.ndarray:
    """Times without an offset, and NaT for empty cells. `counts` is the column as numbers of a unit. Collective."""
    cells = table.columns[column]
    if counts is not None:
        times, is_utc = _split_zone(_counted(table, column, counts, spelling, zone is not None, own_key))
    elif cells.dtype.is_temporal():
        times, is_utc = _split_zone(cells if cells.dtype == pl.Datetime else cells.cast(pl.Datetime))
    elif spelling.format:
        times = _in_form(table, column, spelling.format, f"{own_key}.format")
        times, is_utc = _split_zone(times.dt.replace_time_zone("UTC") if zone and spelling.format == "%s" else times)
    else:
        times, is_utc = _in_usual_forms(table, column, own_key)
    if zone is None:
        complaint = f"has an offset from UTC. Set {key}.timezone to the zone to bin it in, such as UTC."
        table.refuse(column, is_utc, complaint)
    elif is_utc.any():
        local = times.dt.replace_time_zone("UTC").dt.convert_time_zone(zone).dt.replace_time_zone(None)
        times = local.zip_with(is_utc, times)
    return times.to_numpy()


def _counted(table: Table, column: str, counts: np.ndarray, spelling: Spelling, in_utc: bool, key: str) -> pl.Series:
    """On the origin's own clock, or else in UTC."""
    origin = spelling.origin or datetime(1970, 1, 1)
    shift = (origin.utcoffset() if in_utc else None) or timedelta(0)
    start = (np.datetime64(origin.replace(tzinfo=None), "us") - np.timedelta64(shift)).astype(np.int64)
    size = _MICROSECONDS[spelling.unit or "s"]
    # A spreadsheet's 0.33333 of a day is meant to be 08:00:00.
    step = 10**6 if size > 10**6 else 1
    with np.errstate(over="ignore"):
        since_1970 = start + np.rint(counts * (size / step)) * step
    is_outside = (since_1970 < _YEARS[0]) | (since_1970 >= _YEARS[1])
    table.refuse(column, is_outside, f"is outside the years 1 to 9999. Correct it, or {key}.unit.")
    times = pl.Series(np.where(is_outside, np.nan, since_1970), nan_to_null=True).cast(pl.Int64)
    return times.cast(pl.Datetime("us", "UTC" if in_utc else None))


def _split_zone(times: pl.Series) -> tuple[pl.Series, pl.Series]:
    has_zone = getattr(times.dtype, "time_zone", None) is not None
    if has_zone:
        times = times.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return times.dt.cast_time_unit("us"), times.is_not_null() & has_zone


def _in_form(table: Table, column: str, form: str, key: str) -> pl.Series:
    text = table.columns[column].cast(pl.String)
    with table.comm.agreement():
        try:
            times = _strptime(text, form)
        except pl.exceptions.PolarsError as error:
            raise InputError(f'{key}: "{form}" cannot be used. {str(error).splitlines()[0]}') from None
    is_wrong = times.is_null() | (times.dt.year() < 100 if "%Y" in form else False)
    table.refuse(column, text.is_not_null() & is_wrong, f"is not a date in the form {form}. Correct it, or {key}.")
    return times


def _strptime(text: pl.Series, form: str) -> pl.Series:
    """As Python reads a format. Polars would count nanoseconds for %f, and takes no hour alone."""
    if set(re.findall("%[-_0]?(.)", form)) <= set("HIMSTRfp."):  # a clock time
        text, form = "0001-01-01 " + text, f"%F {form}"
    if ("%H" in form or "%I" in form) and "%M" not in form:
        text, form = text + " 00", f"{form} %M"
    return text.str.to_datetime(form.replace(".%f", "%.f"), time_unit="us", strict=False)


def _in_usual_forms(table: Table, column: str, key: str) -> tuple[pl.Series, pl.Series]:
    """The times, and which of them had an offset and are now in UTC."""
    text = table.columns[column].cast(pl.String)
    is_number = table.comm.max([int(text.drop_nulls().head(1).cast(pl.Float64, strict=False).is_not_null().any())])[0]
    text = text.str.strip_suffix(".0") if is_number else text  # 20230131 in a column of floats
    day, clock, offset = text.str.to_uppercase().str.extract_groups(_PARTS).struct.unnest()
    since_midnight = _each_distinct(clock.fill_null("0:00"), _clock) - _each_distinct(offset.fill_null("Z"), _offset)
    readings = {
        order: _each_distinct(day, partial(_day, forms=_PLAIN_DAYS + forms)) + since_midnight
        for order, forms in _DAY_ORDERS.items()
    }
    advice = f"{key}.unit, such as s for seconds since 1970" if is_number else f"{key}.format"
    return settle(table, column, readings, "a date in a known form", advice), offset.is_not_null()


def _each_distinct(text: pl.Series, read: Callable[[pl.Expr], pl.Expr]) -> pl.Series:
    """Days and clock times repeat, so trying many forms on the distinct ones costs little."""
    distinct = text.unique().to_frame("text").with_columns(read=read(pl.col("text")))
    return text.to_frame("text").join(distinct, on="text", how="left", maintain_order="left")["read"]


def _day(text: pl.Expr, forms: tuple[str, ...]) -> pl.Expr:
    text = text.str.replace_all("[-/., ]+", "-").str.replace(r"(\d)(ST|ND|RD|TH)", "$1").str.replace("SEPT-", "SEP-")
    days = (text.str.to_date(form, strict=False) for form in forms)
    # %Y also takes a year of two digits, as if it were in the first century.
    return pl.coalesce(pl.when(day.dt.year() >= 1000).then(day) for day in days).cast(pl.Datetime("us"))


def _clock(text: pl.Expr) -> pl.Expr:
    text = text.str.replace(" ", "").str.replace(",", ".").str.replace(r"^(\d\d?)([AP]M)?$", "$1:00$2")
    text = text.str.replace(r"^(\d\d)(\d\d)", "$1:$2").str.replace(r":(\d\d)(\d\d)", ":$1:$2")  # 081500
    clock = pl.coalesce(text.str.to_time(form, strict=False) for form in _CLOCKS)
    return (clock.cast(pl.Int64) // 1000).cast(pl.Duration("us"))


def _offset(text: pl.Expr) -> pl.Expr:
    digits = text.str.replace(":", "").str.pad_end(5, "0").cast(pl.Int64, strict=False).fill_null(0)
    return pl.duration(minutes=digits.sign() * (digits.abs() // 100 * 60 + digits.abs() % 100), time_unit="us")
