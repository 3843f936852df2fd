"""The natural order of texts: a2 comes before A10, Thu before Fri, and a grid's cells go by their corners."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
NUMBER = r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-][0-9]+)?"
"""Texts that are all like this go by their values."""
_WEEKDAY = re.compile(rf"({'|'.join(WEEKDAYS)})( \d\d:\d\d)?")
_CORNER = re.compile(r"-?\d+(\.\d+)?(, -?\d+(\.\d+)?)+")
_MOST_DIGITS = 24
# Folded text has no capitals. So the signs between 9 and A can move up to Z, which leaves room above 0 for lengths.
_SIGNS_MOVE_BY = ord("Z") - ord("@")
_NOTHING = ord("0") + _MOST_DIGITS + 1


def natural_order(texts: Iterable[str]) -> np.ndarray:
    """The distinct texts, sorted."""
    distinct = list(set(texts))
    keys = natural_keys(distinct, all(map(re.compile(NUMBER).fullmatch, distinct)))
    return np.array([text for _, text in sorted(zip(keys, distinct, strict=True))], object)


def natural_keys(texts: Sequence[str], are_numbers: bool) -> list[str]:
    """Texts are in natural order when they are sorted by these keys, and those with equal keys by themselves.

    A key depends on no other text. `are_numbers` says whether all that are to be compared match `NUMBER`.
    """
    if not texts:
        return []
    whole = "\0".join(texts)
    if "\1" in whole or whole.count("\0") >= len(texts):
        whole = "\0".join(text.replace("\1", "\1\2").replace("\0", "\1\1") for text in texts)
    # Each key starts with its class: a for weekdays, c for corners, and b for the rest.
    keys = ("b" + _with_lengths(whole.casefold()).replace("\0", "\0b")).split("\0")
    if are_numbers:
        values = _sortable([float(text.replace(",", ".")) for text in texts])
        return [values[16 * n : 16 * n + 16] + key for n, key in enumerate(keys)]
    if any(day in whole for day in WEEKDAYS):
        for n in (n for n, text in enumerate(texts) if text[:3] in WEEKDAYS and _WEEKDAY.fullmatch(text)):
            keys[n] = f"a{WEEKDAYS.index(texts[n][:3])}{keys[n]}"
    if ", " in whole:
        for n in (n for n, text in enumerate(texts) if _CORNER.fullmatch(text)):
            keys[n] = f"c{_sortable(list(map(float, texts[n].split(','))))} {keys[n]}"
    return keys


def _with_lengths(text: str) -> str:
    """Each run of digits loses its leading zeros, and gets its length before it. A very long one goes by its start."""
    encoding, unit = ("ascii", "u1") if text.isascii() else ("utf-32-le", "<u4")
    codes = np.frombuffer(text.encode(encoding, "surrogatepass"), unit)
    is_digit = (codes >= ord("0")) & (codes <= ord("9"))
    if encoding != "ascii":
        others = np.flatnonzero(codes > 127)
        is_digit[others] = np.strings.isdecimal(codes[others].view("<U1"))
    starts, stops = np.flatnonzero(np.diff(is_digit, prepend=False, append=False)).reshape(-1, 2).T
    lengths = np.minimum(stops - starts, _MOST_DIGITS)
    # Before each character is a place for a length.
    slots = np.full(2 * len(codes), _NOTHING, unit)
    slots[1::2] = codes + ((codes > ord("9")) & (codes < ord("A"))) * np.uint8(_SIGNS_MOVE_BY)
    runs, zeros = np.flatnonzero(codes[starts] == ord("0")), 0
    while len(runs):
        slots[2 * (starts[runs] + zeros) + 1] = _NOTHING
        lengths[runs] -= 1
        zeros += 1
        runs = runs[lengths[runs] > 0]
        runs = runs[codes[starts[runs] + zeros] == ord("0")]
    slots[2 * starts] = ord("0") + lengths
    return slots.compress(slots != _NOTHING).tobytes().decode(encoding, "surrogatepass")


def _sortable(numbers: list[float]) -> str:
    """Sixteen hexadecimal digits for each number, which sort as it does."""
    bits = (np.array(numbers) + 0.0).view(np.int64)
    return (bits ^ ((bits >> 63) | np.iinfo(np.int64).min)).astype(">i8").tobytes().hex()
