"""The labels of a mode's rows: their text, who holds them, and how to find them among others.

A label is its text. A mode keeps its labels as numbers where that loses nothing, so 7 and "7" are one label.
"""

import hashlib
import re
import unicodedata
from collections.abc import Hashable, Iterable
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, cast

import numpy as np

from hpctensor.io.labels.order import natural_order
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.spread_array import SpreadArray
from hpctensor.times import ISO_TIME

if TYPE_CHECKING:
    import polars as pl

MOST_HELD_WHOLE = 2**16
"""In a job of several processes, the labels of a longer mode are spread over them."""
WHOLE_WITH_ZEROS = r"^(-?[0-9]+)[.,]00?$"
"""How a column of floats writes a whole number."""
_CODE = re.compile(r"[+-]?0\d.*|\d+[eE]\d+")


def is_spread(length: int, comm: Communicator) -> bool:
    return comm.size > 1 and length > MOST_HELD_WHOLE


def held(labels: SpreadArray) -> np.ndarray:
    """A short mode's labels whole, and a long one's as they are, to stand in for an array. Collective."""
    return cast(np.ndarray, labels) if is_spread(len(labels), labels.comm) else np.asarray(labels)


def own_rows(length: int, comm: Communicator) -> range:
    """This process's even share of a mode's rows."""
    return range(length * comm.index // comm.size, length * (comm.index + 1) // comm.size)


def counted_labels(first: int, length: int, comm: Communicator) -> np.ndarray:
    """Consecutive numbers, as `held` gives them. Collective."""
    if not is_spread(length, comm):
        return np.arange(first, first + length)
    rows = own_rows(length, comm)
    return held(SpreadArray.of_parts(np.arange(first + rows.start, first + rows.stop), comm))


def are_distinct(labels: np.ndarray | SpreadArray) -> bool:
    if not isinstance(labels, SpreadArray):
        return bool((labels[1:] > labels[:-1]).all()) or len(set(labels)) == len(labels)
    following = labels[labels.own_rows[labels.own_rows < len(labels) - 1] + 1]
    if all(labels.comm.allgather(bool((following > labels.own[: len(following)]).all()))):
        return True
    from hpctensor.io.labels.numbering import number_labels

    return len(number_labels(label_series("", labels.own), labels.comm)[0]) == len(labels)


def label_text(label: object) -> str:
    """A number as a person writes it: 7 for 7.0, and no exponent."""
    return np.format_float_positional(label + 0.0, trim="-") if isinstance(label, float) else str(label)


def as_text(labels: np.ndarray) -> np.ndarray:
    if labels.dtype == object:
        return labels
    return np.array(list(map(label_text, labels.tolist())), object)


def label_series(name: str, labels: np.ndarray) -> "pl.Series":
    import polars as pl

    return pl.Series(name, labels.tolist(), pl.String) if labels.dtype == object else pl.Series(name, labels)


def compound_label(parts: Iterable[str]) -> str:
    """Parts are quoted as in CSV where they need it, so that no two combinations read the same."""
    return ", ".join(
        '"{}"'.format(part.replace('"', '""')) if ", " in part or part[:1] == '"' else part for part in parts
    )


def kind_of_labels(labels: np.ndarray | SpreadArray) -> str:
    if labels.dtype != object:
        return "numbers"
    if isinstance(labels, SpreadArray):
        return "text" if "text" in labels.comm.allgather(kind_of_labels(labels.own)) else "times"
    return "times" if all(map(ISO_TIME.fullmatch, labels)) else "text"


def digest(labels: np.ndarray | SpreadArray) -> str:
    """What a checkpoint knows the labels by, however they are held."""
    total = hashlib.sha256()
    for n, piece in enumerate(labels.pieces() if isinstance(labels, SpreadArray) else [labels]):
        if labels.dtype == object:
            total.update(("\0" * bool(n) + "\0".join(piece)).encode())
        else:
            total.update(piece.astype("<f8").tobytes())
    return labels.comm.broadcast(total.hexdigest()) if isinstance(labels, SpreadArray) else total.hexdigest()


def are_indices(labels: np.ndarray) -> bool:
    """An array counts its rows from 0, and most files from 1."""
    return any(np.array_equal(labels, base + np.arange(len(labels))) for base in (0, 1))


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
