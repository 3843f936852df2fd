"""What every reader returns: a tensor with labels of its own, before it is coupled to others."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hpctensor.backends.memory import free_host_bytes
from hpctensor.errors import InputError
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import MAX_ORDER, MAX_ROWS, Absent, Entries, Measure, axes_of
from hpctensor.words import printable

_MOST_LISTED = 10
NUMBER_BYTES = 8
TEXT_BYTES = 160

FILE_MODE = "."
"""The last mode of a table that is read by file. No user's mode can have this name."""
HASHES = "hashes"
"""A `value` for followed streams, which no user can give: each row lists its cell, with a hash of its value."""


@dataclass(frozen=True)
class Axis:
    """The rows that one tensor gives a mode."""

    labels: Labels
    declared: bool = False
    """Whether the user stated the length."""
    bins: str | None = None
    """How values were binned, in words. Bins of two widths can have a label in common by chance."""
    span: range | None = None
    """The rows that the tensor covers, if not all."""
    uncovered: tuple[float, float] = (0.0, 0.0)
    """For bins of time, the shares of the first and of the last that lie outside the table's times."""


@dataclass
class Reading:
    axes: dict[str, Axis]
    chunks: list[Entries]
    absent: Absent
    left_out: dict[str, int] = field(default_factory=dict)
    left_out_by_file: dict[str, np.ndarray] = field(default_factory=dict)
    measure: Measure | None = None
    unmatched: list[tuple[str, str]] = field(default_factory=list)
    is_weighted: bool = False


class NoRows(InputError):
    """A table was read, and none of its rows is left. The attributes are as in a `Reading`."""

    def __init__(self, message: str, left_out: dict[str, int], unmatched: list[tuple[str, str]]) -> None:
        super().__init__(message)
        self.left_out = left_out
        self.unmatched = unmatched

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return InputError, (str(self),)


def unmatched_warnings(tensor: str, unmatched: Sequence[tuple[str, str]]) -> list[dict[str, str]]:
    """For a summary: a warning for each column that lacks some of the values that `where` lists for it."""
    values: dict[str, list[str]] = {}
    for column, value in unmatched:
        values.setdefault(column, []).append(f'"{printable(value)}"')
    messages = (
        f"Tensor {tensor}: no row has {' or '.join(own[:_MOST_LISTED])}{', among others,' * (len(own) > _MOST_LISTED)} "
        f"in {column}. `where` compares whole cells; for a pattern or a subnet, `derive` a column with LIKE."
        for column, own in values.items()
    )
    return [{"kind": "unmatched", "tensor": tensor, "message": message} for message in messages]


def check_order(order: int, subject: object) -> None:
    if not 2 <= order <= MAX_ORDER:
        raise InputError(f"{subject} has {order} modes, but a tensor needs 2 to {MAX_ORDER}.")


def mode_names(given: object, order: int, subject: object, key: str) -> list[str]:
    """The names of the axes of `subject`, a file or an array, from the `modes` that the user gave."""
    check_order(order, subject)
    if not isinstance(given, list):
        return [f"mode{mode}" for mode in range(order)]
    if len(given) != order:
        raise InputError(f"{subject} has {order} modes, but {key}.modes names {len(given)}. Name each.")
    return list(axes_of(given))


def check_length(
    rows: float, label_bytes: int, cause: str, advice: str, comm: Communicator, spread: bool = False
) -> None:
    """Refuses a mode before its labels are made: all on each process, or `spread` evenly over the job.

    It is local, since nodes may differ in memory.
    """
    # Most of the memory has to be left for the factors.
    each = free_host_bytes(comm.size_on_node) // (4 * label_bytes)
    most = min(MAX_ROWS, each * (comm.size if spread else 1))
    if rows > most:
        limit = "a mode can have" if most == MAX_ROWS else "there is memory for"
        raise InputError(f"{cause} makes {rows:,.0f} rows, and {limit} at most {most:,}. {advice}")
