"""Symmetric and skew-symmetric matrices, of which a file holds one triangle."""

from collections.abc import Sequence

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.tensors.header import Header
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries


def mirrored(entries: Entries, sign: int) -> Entries:
    """The entries on the other side of the diagonal."""
    others = entries[np.not_equal(*entries.coords)]
    return Entries(others.coords[::-1], sign * others.values)


def check_one_triangle(chunks: Sequence[Entries], header: Header, comm: Communicator) -> None:
    """Mirroring a matrix that is listed in full would double it. Collective."""
    sides = [any(side(*chunk.coords).any() for chunk in chunks) for side in (np.less, np.greater)]
    if comm.max(list(map(int, sides))).all():
        raise InputError(
            f"{header.place}: the matrix is called symmetric, but has entries on both sides of the diagonal. "
            'List one side, or end the first line in "general".'
        )


def triangle_entries(values: np.ndarray, start: int, rows: int, sign: int) -> Entries:
    """Consecutive cells of a lower triangle that is stored by columns. A skew one leaves out its diagonal."""
    lengths = np.arange(rows, 0, -1) - (sign < 0)
    starts, positions = np.cumsum(lengths) - lengths, np.arange(start, start + len(values))
    columns = np.searchsorted(starts, positions, "right") - 1
    return Entries((positions - starts[columns] + columns + (sign < 0), columns), values)
