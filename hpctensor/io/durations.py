"""Lengths of time, as users write them."""

import re
from fractions import Fraction

DAY = 86_400
SECONDS = {"s": 1, "min": 60, "h": 3_600, "d": DAY, "w": 7 * DAY}
MONTHS = {"mo": 1, "y": 12}
_WORDS = {"second": "s", "sec": "s", "minute": "min", "hour": "h", "day": "d", "week": "w", "month": "mo", "year": "y"}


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
