"""The labels of a mode's rows: their text, their order, and how to find them among others.

A label is its text. A mode keeps its labels as numbers where that loses nothing, so 7 and "7" are one label.
"""

import re
import unicodedata
from collections.abc import Hashable, Iterable
from contextlib import suppress
from datetime import datetime

import numpy as np

from hpctensor.times import ISO_TIME

WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
WHOLE_WITH_ZEROS = r"^(-?[0-9]+)[.,]00?$"
"""How a column of floats writes a whole number."""
_WEEKDAY = re.compile(rf"({'|'.join(WEEKDAYS)})( \d\d:\d\d)?")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-][0-9]+)?")
_NUMBERS = re.compile(r"-?\d+(\.\d+)?(, -?\d+(\.\d+)?)+")
_CODE = re.compile(r"[+-]?0\d.*|\d+[eE]\d+")
_DIGITS = re.compile(r"\d+")


def label_text(label: object) -> str:
    """A number as a person writes it: 7 for 7.0, and no exponent."""
    return np.format_float_positional(label + 0.0, trim="-") if isinstance(label, float) else str(label)


def as_text(labels: np.ndarray) -> np.ndarray:
    if labels.dtype == object:
        return labels
    return np.array(list(map(label_text, labels.tolist())), object)


def compound_label(parts: Iterable[str]) -> str:
    """Parts are quoted as in CSV where they need it, so that no two combinations read the same."""
    return ", ".join(
        '"{}"'.format(part.replace('"', '""')) if ", " in part or part[:1] == '"' else part for part in parts
    )


def kind_of_labels(labels: np.ndarray) -> str:
    if labels.dtype != object:
        return "numbers"
    return "times" if all(map(ISO_TIME.fullmatch, labels)) else "text"


def are_indices(labels: np.ndarray) -> bool:
    """An array counts its rows from 0, and most files from 1."""
    return any(np.array_equal(labels, base + np.arange(len(labels))) for base in (0, 1))


def natural_order(texts: Iterable[str]) -> np.ndarray:
    """The distinct texts, sorted so that a2 comes before A10, Thu before Fri, and a grid's cells by their corners."""

    def key(text: str) -> tuple[int, tuple[float, ...], str, str]:
        day = WEEKDAYS.index(text[:3]) if _WEEKDAY.fullmatch(text) else len(WEEKDAYS)
        corner = tuple(map(float, text.split(","))) if _NUMBERS.fullmatch(text) else ()
        return day, corner, _DIGITS.sub(lambda digits: digits[0].zfill(24), text.casefold()), text

    distinct = set(texts)
    if all(map(_NUMBER.fullmatch, distinct)):
        return np.array(sorted(distinct, key=lambda text: (float(text.replace(",", ".")), key(text))), dtype=object)
    return np.array(sorted(distinct, key=key), dtype=object)


def sort_order(labels: np.ndarray) -> np.ndarray:
    return find_rows(natural_order(labels), labels) if labels.dtype == object else np.argsort(labels)


def joined(labels: np.ndarray, more: np.ndarray) -> np.ndarray:
    is_text = object in (labels.dtype, more.dtype)
    return np.concatenate([as_text(labels), as_text(more)] if is_text else [labels, more])


def find_rows(wanted: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Where each of `wanted` stands among `labels`, which are in any order, or -1."""
    if object in (wanted.dtype, labels.dtype) or not len(labels):
        rows = {label: row for row, label in enumerate(as_text(labels))}
        return np.fromiter((rows.get(label, -1) for label in as_text(wanted)), np.int64, len(wanted))
    order = np.argsort(labels, kind="stable")
    nearest = order[np.searchsorted(labels, wanted, sorter=order).clip(max=len(labels) - 1)]
    return np.where(labels[nearest] == wanted, nearest, -1)


def match_rows(wanted: np.ndarray, labels: np.ndarray, by_value: bool = True) -> np.ndarray:
    """Like `find_rows`, but a label that is not there takes the row of its one twin, as "7.0" does that of "7".

    With `by_value`, "1.50" also finds the number 1.5 and the other way round, alone or as part of a compound label.
    """
    rows = find_rows(wanted, labels)
    keys = [_twin_of, *([_value_of if wanted.dtype != labels.dtype else _values_of_parts] if by_value else [])]
    for key in keys if object in (wanted.dtype, labels.dtype) else []:
        if len(lost := np.flatnonzero(rows < 0)):
            twins: dict[Hashable, int] = {}
            for row, twin in enumerate(map(key, as_text(labels))):
                twins[twin] = -1 if twin in twins else row
            rows[lost] = [twins.get(key(text), -1) for text in as_text(wanted[lost])]
    return rows


def _twin_of(text: str) -> Hashable:
    """What two programs' spellings of one label have in common."""
    text = unicodedata.normalize("NFC", re.sub("[\u00a0\u202f]", " ", text).replace("\0", "").strip())
    with suppress(ValueError):
        if ISO_TIME.match(text) and (instant := datetime.fromisoformat(text)).tzinfo:
            return instant
    return tuple(re.sub(WHOLE_WITH_ZEROS, r"\1", part) for part in text.split(", "))


def _values_of_parts(text: str) -> Hashable:
    return tuple(map(_value_of, text.split(", "))) if ", " in text else text


def _value_of(text: str) -> Hashable:
    """The number that a text spells, unless it is a code such as 007 or 12E3."""
    if not _CODE.fullmatch(text := text.strip()) and "_" not in text:
        bare = re.sub("[' \u00a0\u202f\u2019]", "", text).replace("\u2212", "-")
        thousands = "." if bare.count(".") > 1 or (bare.count(",") == 1 and bare.find(",") > bare.find(".")) else ","
        for read in (int, float):
            with suppress(ValueError):
                return read(bare.replace(thousands, "").replace(",", "."))
    return text
