"""Makes the labels of modes: numbers them, orders them, and joins those that several tensors give one mode."""

from collections.abc import Iterable

import numpy as np

from hpctensor.io.labels.order import natural_order
from hpctensor.labels import Labels, label_series
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.labels import SpreadLabels, from_held_rows, held_rows


def counted_labels(first: int, length: int, comm: Communicator) -> Labels:
    """Returns consecutive numbers. Collective."""
    rows = held_rows(length, comm)
    return from_held_rows(np.arange(first + rows.start, first + rows.stop), length, comm)


def are_distinct(labels: Labels) -> bool:
    """Collective."""
    if not isinstance(labels, SpreadLabels):
        return bool((labels.own[1:] > labels.own[:-1]).all()) or len(set(labels.own)) == len(labels)
    rows, comm = labels.parts.own_rows, labels.parts.comm
    following = labels.take(rows[rows < len(labels) - 1] + 1)
    if all(comm.allgather(bool((following > labels.own[: len(following)]).all()))):
        return True
    from hpctensor.io.labels.numbering import number_labels

    return len(number_labels(label_series("", labels.own), comm)[0]) == len(labels)


def compound_label(parts: Iterable[str]) -> str:
    """Parts are quoted as in CSV where they need it, so that no two combinations read the same."""
    return ", ".join(
        '"{}"'.format(part.replace('"', '""')) if ", " in part or part[:1] == '"' else part for part in parts
    )


def sort_order(labels: np.ndarray) -> np.ndarray:
    return Labels(labels).find(natural_order(labels), by="text") if labels.dtype == object else np.argsort(labels)
