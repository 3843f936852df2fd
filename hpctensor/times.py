"""Lengths of time and dates as people write them, in the columns of tables and the keys of a configuration alike."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime
from fractions import Fraction
from typing import Literal, TypeAlias

import numpy as np

DAY = 86_400
SECONDS = {"s": 1, "min": 60, "h": 3_600, "d": DAY, "w": 7 * DAY}
MONTHS = {"mo": 1, "y": 12}
_WORDS = {"second": "s", "sec": "s", "minute": "min", "hour": "h", "day": "d", "week": "w", "month": "mo", "year": "y"}

DayOrder: TypeAlias = Literal["mdy", "dmy", "ymd"]

DAY_ORDERS: dict[DayOrder, str] = {
    "mdy": "the month first (%m/%d/%Y)",
    "dmy": "the day first (%d/%m/%Y)",
    "ymd": "the year first (%y/%m/%d)",
}
ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?")
TIME_PARTS = (
    r"^(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? +)?"
    r"(?P<day>[0-9]{8}|[0-9A-Z]+[-/., ]+[0-9A-Z]+[-/., ]+[0-9]{1,4})"
    r"(?:[T, ]+(?P<clock>[0-9:.,]+(?: ?[AP]M)?) *(?P<offset>Z|UTC|GMT|[+-][0-9]{2}(?::?[0-9]{2})?)?)?$"
)
"""The pattern of a time in capitals, which Python and Polars both read."""

_MONTH_NAMES = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_MONTH_NUMBERS = {"SEPT": 9} | {
    form: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for form in (name, name[:3])
}
_YEARS = {r"\d{4}": "%Y"}
_MONTHS = {r"\d{4}-\d\d": "%Y-%m", r"\d\d?/\d{4}": "%m/%Y", r"[A-Za-z]+ \d{4}": "%B %Y", r"[A-Za-z]+-\d{4}": "%B-%Y"}
_CLOCKS = {r"\d\d?:\d\d": "%H:%M", r"\d\d?:\d\d:\d\d": "%H:%M:%S", r"\d\d?:\d\d [APap][Mm]": "%I:%M %p"}


def unit_of(word: str) -> str:
    """The short form of a unit: h for Hours."""
    word = word.strip().lower()
    return _WORDS.get(word.removesuffix("s"), "min" if word == "mins" else word)


def counted_in(units: dict[str, int], text: str) -> Fraction | None:
    """A duration such as 1.5h, in `SECONDS` or in `MONTHS`. None if it is no such thing."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) *([a-z]+)", text.strip().lower())
    return Fraction(match[1]) * units[unit] if match and (unit := unit_of(match[2])) in units else None


def in_largest_unit(units: dict[str, int], count: int) -> str:
    unit = next(unit for unit in reversed(units) if count % units[unit] == 0)
    return f"{count // units[unit]}{unit}"


def clock_times(labels: Iterable[str]) -> np.ndarray:
    """Labels in ISO form as NumPy times, as their own clocks show them. It raises ValueError for any other text."""
    return np.array([datetime.fromisoformat(label).replace(tzinfo=None) for label in labels], "M8[us]")


def usual_step(starts: np.ndarray) -> np.timedelta64 | float:
    """The lower median of the steps between two or more ascending numbers or times, which gaps do not change.

    It is a number of months for times that all lie equally far from their month's start, or from its end.
    """
    if starts.dtype.kind == "M":
        months = starts.astype("M8[M]")
        if any(len(np.unique(starts - edge)) == 1 for edge in (months, months + 1)):
            starts = months
    return np.sort(np.diff(starts))[(len(starts) - 2) // 2]


def read_day(text: str, order: DayOrder | None) -> date | None:
    """The day of `TIME_PARTS`, or None. `order` is used only where the text does not show its own."""
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", re.sub(r"(?<=\d)(ST|ND|RD|TH)", "", text))
    parts = re.split("[-/., ]+", text)
    if parts[0] in _MONTH_NUMBERS:
        order = "mdy"
    elif len(parts[0]) == 4:
        order = "ymd"
    elif parts[1] in _MONTH_NUMBERS:
        order = "dmy"
    with suppress(ValueError):
        if order:
            year, month, day = (parts[order.index(letter)] for letter in "ymd")
            century = 0 if len(year) > 2 else 2000 if int(year) < 70 else 1900
            if century + int(year) >= 1000 and len(day) <= 2:
                return date(century + int(year), _MONTH_NUMBERS.get(month) or int(month), int(day))
    return None


def read_time(text: str) -> datetime | None:
    """A time that can be read in one way only, or None."""
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    parts = re.match(TIME_PARTS, text.upper())
    if parts and not parts["offset"] and re.search(r"\d{4}", parts["day"]) and (day := read_day(parts["day"], None)):
        clock = parts["clock"] or "0:00"
        with suppress(ValueError):
            if form := _form_among(_CLOCKS, clock):
                return datetime.combine(day, datetime.strptime(clock, form).time())
    return None


def partial_format(text: str, needs: Literal["clock", "month", "year"]) -> str | None:
    """The format of a text that is no whole date, but holds the part of a time that is needed."""
    return _form_among({"clock": _CLOCKS, "month": _MONTHS, "year": _MONTHS | _YEARS}[needs], text)


def _form_among(forms: dict[str, str], text: str) -> str | None:
    return next((form for pattern, form in forms.items() if re.fullmatch(pattern, text)), None)
