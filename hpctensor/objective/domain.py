"""Refuses data that a loss, or the floating-point type, cannot take."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hpctensor.errors import InputError
from hpctensor.labels import Labels
from hpctensor.objective.losses import Loss
from hpctensor.tensor import Entries


class BadCell(NamedTuple):
    rows: tuple[int, ...]
    value: float

    def renumbered(self, ids: Sequence[np.ndarray]) -> "BadCell":
        return BadCell(tuple(int(own[row]) for own, row in zip(ids, self.rows, strict=True)), self.value)


def first_outside_domain(entries: Entries, loss: Loss) -> BadCell | None:
    """The first cell, in the order of the modes, whose value is known and is not one that the loss admits."""
    x = entries.values.astype(float)
    if (is_fine := loss.admits(x) | np.isnan(x)).all():
        return None
    bad = entries[~is_fine]
    first = int(np.lexsort(np.stack(bad.coords[::-1]))[0])
    return BadCell(tuple(int(index[first]) for index in bad.coords), float(bad.values[first]))


def first_unlisted(coords: Sequence[np.ndarray], rows: Sequence[np.ndarray]) -> BadCell | None:
    """Narrows down, mode by mode, on the first of the rows that has fewer entries than cells."""
    if len(coords[0]) == math.prod(map(len, rows)):
        return None
    cell = []
    for n, own in enumerate(rows):
        cells = float(math.prod(map(len, rows[n + 1 :])))
        row = own[np.argmax(np.bincount(coords[n], minlength=own[-1] + 1)[own] < cells)]
        coords = [index[coords[n] == row] for index in coords]
        cell.append(int(row))
    return BadCell(tuple(cell), 0.0)


def refuse_cell(
    subject: str, cell: BadCell, modes: Sequence[str], labels: Mapping[str, Labels], loss: Loss, is_listed: bool
) -> None:
    named = [f"{mode} = {labels[mode].item(row)}" for mode, row in zip(modes, cell.rows, strict=False)]
    cause = "" if is_listed else ", since it is not listed"
    _refuse(f"{subject}: the value at {', '.join(named)} is {cell.value:g}{cause}", loss, cell.value)


def check_values(
    subject: str, entries: Entries, modes: Sequence[str], loss: Loss, labels: Mapping[str, Labels], dtype: str
) -> None:
    """Checks some of a stream's cells on this process, before the model has seen them."""
    if cell := first_outside_domain(entries, loss):
        refuse_cell(subject, cell, modes, labels, loss, is_listed=True)
    # A slice may be as small as it likes, since the model has its scale from the others.
    check_range(subject, float(np.fmax.reduce(abs(entries.values), initial=1.0)), np.dtype(dtype))


def check_zeros(subject: str, listed: int, shape: Sequence[int], loss: Loss) -> None:
    if listed < math.prod(shape) and not loss.admits(np.zeros(1)).all():
        _refuse(f"{subject}: some cells are 0, since they are not listed", loss, 0)


def check_range(subject: str, largest: float, dtype: np.dtype) -> None:
    # Squares of gradients have to be representable too.
    limit = float(np.finfo(dtype).max) ** 0.25
    if not 1 / limit < largest < limit:
        remedy = "Change its units" + (", or use dtype: float64." if dtype == np.float32 else ".")
        raise InputError(
            f"{subject}: its largest value, {largest:g}, is outside "
            f"{1 / limit:.0e} to {limit:.0e}, the range for {dtype}. {remedy}"
        )


def _refuse(finding: str, loss: Loss, value: float) -> None:
    if value < 0:
        advice = "For signed data, use loss: gaussian or huber."
    elif value == 0:
        advice = "If such cells are unknown, leave them out and set absent: missing. For true zeros, use loss: beta."
    elif loss.name.startswith("bernoulli"):
        advice = "For counts, use loss: poisson; or turn a table's counts into yes or no with value: any."
    else:
        advice = "For amounts that are not whole, use loss: poisson or beta."
    raise InputError(f"{finding}, but under the {loss.name} loss a value must be {loss.domain}. {advice}")
