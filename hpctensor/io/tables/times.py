"""Columns as times on the local clock.

- Dates may be ISO 8601, numbers in any order, or have English month names, with a 12- or 24-hour clock. The order of
  day and month is decided once for a column, over all its files. Where no row settles it, the mode needs a `format`.
- A month alone (`2023-02`) serves for bins of months, and a clock time alone for `hour` and `time_of_day`. A part that
  is finer than the data, such as the hour of a date, is refused.
- Times with an offset need the tensor's `timezone`, and are binned on its clock. The hour that daylight saving skips is
  empty, and the one that it repeats holds both. Other times are taken as written.
- A zone in a `format` counts as an offset. `%z` takes `Z` and `+05:30`. `%Z` takes `UTC`, `GMT`, `GMT+2`, and the names
  that the `timezone` uses. Others are refused, since `CST` and `IST` each stand for several zones. A zone that is
  spelled out, as in `%H:%M:%SZ`, is converted from if there is a `timezone`.
"""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from hpctensor.config.fields import number_in
from hpctensor.config.modes import Mode, TimeFormat
from hpctensor.errors import InputError
from hpctensor.io.labels.numbering import factorize
from hpctensor.io.tables.spelling import AmbiguousSpelling
from hpctensor.io.tables.table import Table
from hpctensor.times import DAY_ORDERS, SECONDS, TIME_PARTS, DayOrder, partial_format, read_day

_MICROSECONDS = {"ns": 1e-3, "us": 1, "ms": 10**3} | {unit: size * 10**6 for unit, size in SECONDS.items()}
_YEARS = np.array(["0001", "10000"], "datetime64[us]").astype(np.int64)
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f%p", "%I:%M%p")
# A format may name a zone by a directive, or spell one out.
_ZONE_IN_FORMAT = re.compile(
    r"%Z|%[:#]*z|(?:(?<=%[A-Z])|(?<![%A-Z]))(?:Z|UTC|GMT|[A-Z]{1,3}[SDE]T)(?![A-Z])|[+-]\d\d:?\d\d$"
)


def read_times(
    table: Table, column: str, form: TimeFormat, counts: np.ndarray | None, zone: str | None, key: str, own_key: str
) -> np.ndarray:
    """Times without an offset, and NaT for empty cells. `counts` is the column as numbers of a unit. Collective."""
    cells = table.columns[column]
    if counts is not None:
        times, is_utc = _split_zone(_counted(table, column, counts, form, zone is not None, own_key))
    elif cells.dtype in (pl.Date, pl.Datetime):
        times, is_utc = _split_zone(cells if cells.dtype == pl.Datetime else cells.cast(pl.Datetime))
    elif form.format:
        times = _in_form(table, column, form.format, zone, f"{own_key}.format")
        times, is_utc = _split_zone(times.dt.replace_time_zone("UTC") if zone and form.format == "%s" else times)
    else:
        times, is_utc = _in_usual_forms(table, column, own_key)
    if zone is None:
        complaint = f"has an offset from UTC. Set {key}.timezone to the zone to bin it in, such as UTC."
        table.refuse(column, is_utc, complaint)
    elif is_utc.any():
        local = times.dt.replace_time_zone("UTC").dt.convert_time_zone(zone).dt.replace_time_zone(None)
        times = local.zip_with(is_utc, times)
    return times.to_numpy()


def implied_format(table: Table, column: str, mode: Mode) -> str | None:
    """The format of a column that holds no whole dates, if the mode can do without them. Collective."""
    sample = first_cell(table, column)
    if mode.needs_clock_alone:
        return partial_format(sample, "clock")
    if mode.months or mode.part == "month":
        return partial_format(sample, "year" if mode.months and mode.months % 12 == 0 else "month")
    return None


def check_resolution(table: Table, column: str, times: np.ndarray, mode: Mode, key: str) -> None:
    """Refuses a part that is finer than the data. Collective."""
    if mode.part in ("hour", "hour_of_week", "time_of_day") and not table.known(column).has_clock:
        has_days, has_clock = table.comm.max(
            [int((~np.isnan(times)).any()), int((times > times.astype("datetime64[D]")).any())]
        )
        if has_clock:
            table.learn(column, has_clock=True)
        elif has_days:
            raise AmbiguousSpelling(
                f"{table.name}: {column} holds dates with no time of day, so it has no {mode.part}. Change {key}.part."
            )


def first_cell(table: Table, column: str) -> str:
    """The first cell that matters, as text. Collective."""
    rows = np.flatnonzero(table.columns[column].is_not_null().to_numpy() & table.needed)[:1]
    own = table.columns[column][rows].cast(pl.String).to_list()
    return next((cell for cells in table.comm.allgather(own) for cell in cells), "")


def _counted(table: Table, column: str, counts: np.ndarray, form: TimeFormat, in_utc: bool, key: str) -> pl.Series:
    """On the origin's own clock, or else in UTC."""
    origin = form.origin or datetime(1970, 1, 1)
    shift = (origin.utcoffset() if in_utc else None) or timedelta(0)
    start = (np.datetime64(origin.replace(tzinfo=None), "us") - np.timedelta64(shift)).astype(np.int64)
    size = _MICROSECONDS[form.unit or "s"]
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


def _in_form(table: Table, column: str, form: str, zone: str | None, key: str) -> pl.Series:
    text, pattern, advice = table.columns[column].cast(pl.String), form, f"Correct it, or {key}."
    # A zone that is spelled out is the same in every row, so with no timezone its clock serves.
    zones = _ZONE_IN_FORMAT.findall(form) if zone or re.search("%[:#]*[zZ]", form) else []
    if len(zones) == 1 or (len(zones) == 2 and zones[0] in ("UTC", "GMT")):
        # Polars would skip a zone's name, and takes Z only under %#z.
        pattern = _ZONE_IN_FORMAT.sub("%#z", form).replace("%#z%#z", "%#z")
        text = text.str.replace(r"(?:UTC|GMT)([+-])(\d)\b", "${1}0${2}").str.replace(r"(?:UTC|GMT)([+-])", "${1}")
        for name, offset in _zone_names(zone).items():
            text = text.str.replace(rf"(^|[^A-Za-z]){name}\b", "${1}" + offset)
        if not zones[-1].endswith("z"):
            advice += " A zone's name has to be UTC, GMT, or one that the tensor's timezone uses."
    with table.comm.agreement():
        try:
            times = _strptime(text, pattern)
        except pl.exceptions.PolarsError as error:
            raise InputError(f'{key}: "{form}" cannot be used. {str(error).splitlines()[0]}') from None
    is_wrong = times.is_null() | (times.dt.year() < 100 if "%Y" in form else False)
    table.refuse(column, text.is_not_null() & is_wrong, f"is not a date in the form {form}. {advice}")
    return times


def _zone_names(zone: str | None) -> dict[str, str]:
    """The offsets of the names that mean one thing here. CST and IST each stand for several zones of the world."""
    offsets: dict[str, set[str]] = {}
    for season in (datetime(year, month, 1) for year in range(1970, 2038) for month in (1, 7)):
        local = season.replace(tzinfo=ZoneInfo(zone or "UTC"))
        offsets.setdefault(f"{local:%Z}", set()).add(f"{local:%z}")
    names = {name: each.pop() for name, each in offsets.items() if name.isalpha() and len(each) == 1}
    return names | {"UTC": "+0000", "GMT": "+0000"}


def _strptime(text: pl.Series, form: str) -> pl.Series:
    """As Python reads a format. Polars would count nanoseconds for %f, and takes no hour alone."""
    if set(re.findall("%[-_0]?(.)", form)) <= set("HIMSTRfp.#"):  # a clock time
        text, form = "0001-01-01 " + text, f"%F {form}"
    if ("%H" in form or "%I" in form) and "%M" not in form:
        text, form = text + " 00", f"{form} %M"
    return text.str.to_datetime(form.replace(".%f", "%.f"), time_unit="us", strict=False)


def _in_usual_forms(table: Table, column: str, key: str) -> tuple[pl.Series, pl.Series]:
    """The times, and which of them had an offset and are now in UTC."""
    text, first = table.columns[column].cast(pl.String), first_cell(table, column)
    if iso := re.fullmatch(r"\d{4}-\d\d-\d\d([ T])\d\d:\d\d:\d\d", first):
        # Logs have this form, and so many distinct times that it pays to try it alone.
        times = text.str.to_datetime(f"%F{iso[1]}%T", time_unit="us", strict=False, cache=False)
        is_iso = times.count() == text.count() == (times >= datetime(1000, 1, 1)).sum()
        if not table.comm.max([int(not is_iso)])[0]:
            return times, pl.repeat(False, len(times), eager=True)
    text, places = factorize(text)
    is_number = number_in(first) is not None
    text = text.str.strip_suffix(".0") if is_number else text  # 20230131 in a column of floats
    day, clock, offset = text.str.to_uppercase().str.extract_groups(TIME_PARTS).struct.unnest()
    since_midnight = _each_distinct(clock.fill_null("0:00"), _clock) - _each_distinct(offset.fill_null("Z"), _offset)
    readings = {
        order: (_each_distinct(day, partial(_day, order=order)) + since_midnight).gather(places) for order in DAY_ORDERS
    }
    advice = f"{key}.unit, such as s for seconds since 1970" if is_number else f"{key}.format"
    orders = table.settle(
        column, readings, DAY_ORDERS, table.known(column).day_orders, "a date in a known form", advice
    )
    if len(orders) < len(DAY_ORDERS):
        table.learn(column, day_orders=orders)
    return readings[orders[0]], offset.is_not_null().gather(places)


def _each_distinct(text: pl.Series, read: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Days and clock times repeat, so trying many forms on the distinct ones costs little."""
    distinct = text.unique()
    known = pl.DataFrame({"text": distinct, "read": read(distinct)})
    return text.to_frame("text").join(known, on="text", how="left", maintain_order="left")["read"]


def _day(texts: pl.Series, order: DayOrder) -> pl.Series:
    return pl.Series([text and read_day(text, order) for text in texts], dtype=pl.Date).cast(pl.Datetime("us"))


def _clock(texts: pl.Series) -> pl.Series:
    text = pl.lit(texts).str.replace(" ", "").str.replace(",", ".").str.replace(r"^(\d\d?)([AP]M)?$", "$1:00$2")
    text = text.str.replace(r"^(\d\d)(\d\d)", "$1:$2").str.replace(r":(\d\d)(\d\d)", ":$1:$2")  # 081500
    clock = pl.coalesce(text.str.to_time(form, strict=False) for form in _CLOCKS)
    return pl.select((clock.cast(pl.Int64) // 1000).cast(pl.Duration("us"))).to_series()


def _offset(texts: pl.Series) -> pl.Series:
    digits = texts.str.replace(":", "").str.pad_end(5, "0").cast(pl.Int64, strict=False).fill_null(0)
    minutes = digits.sign() * (digits.abs() // 100 * 60 + digits.abs() % 100)
    return (minutes * 60 * 10**6).cast(pl.Duration("us"))
