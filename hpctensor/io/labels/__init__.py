"""The labels of a mode's rows: their text, who holds them, and how to find them among others.

A label is its text. A mode keeps its labels as numbers where that loses nothing, so 7 and "7" are one label.
"""

import hashlib
from collections.abc import Iterable
from typing import cast

import numpy as np

from hpctensor.io.labels.order import natural_order
from hpctensor.labels import WHOLE_WITH_ZEROS as WHOLE_WITH_ZEROS
from hpctensor.labels import Labels
from hpctensor.labels import as_text as as_text
from hpctensor.labels import joined as joined
from hpctensor.labels import label_series as label_series
from hpctensor.labels import label_text as label_text
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.spread_array import SpreadArray, own_share
from hpctensor.times import ISO_TIME

MOST_HELD_WHOLE = 2**16
"""In a job of several processes, the labels of a longer mode are spread over them."""


def is_spread(length: int, comm: Communicator) -> bool:
    return comm.size > 1 and length > MOST_HELD_WHOLE


def held(labels: SpreadArray) -> np.ndarray:
    """A short mode's labels whole, and a long one's as they are, to stand in for an array. Collective."""
    return cast(np.ndarray, labels) if is_spread(len(labels), labels.comm) else np.asarray(labels)


def own_rows(length: int, comm: Communicator) -> range:
    """This process's even share of a mode's rows."""
    return own_share(length, comm)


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


def find_rows(wanted: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return Labels(labels).find(wanted, by="text")


def match_rows(wanted: np.ndarray, labels: np.ndarray, by_value: bool = True) -> np.ndarray:
    return Labels(labels).find(wanted, by="value" if by_value else "spelling")
