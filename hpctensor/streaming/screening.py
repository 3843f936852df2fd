"""Refuses cells that would harm a stream's model, before it has seen them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from hpctensor.errors import InputError
from hpctensor.fitting.domain import advice, largest_value
from hpctensor.objective.loss import Loss
from hpctensor.tensor import Entries


def check_values(
    subject: str, entries: Entries, modes: Sequence[str], loss: Loss, labels: Mapping[str, np.ndarray], dtype: str
) -> None:
    """Local."""
    x = entries.values.astype(float)
    too_large = abs(x) >= largest_value(np.dtype(dtype))
    if (wrong := ~np.isnan(x) & (too_large | ~loss.admits(x))).any():
        at = int(wrong.argmax())
        cell = zip(modes, entries.coords, strict=True)
        where = ", ".join(f"{mode} = {labels[mode][index[at]]}" for mode, index in cell)
        complaint = f"but under the {loss.name} loss a value must be {loss.domain}. {advice(loss, x[at])}"
        complaint = f"which is too large for {dtype}. Correct it." if too_large[at] else complaint
        raise InputError(f"{subject}: the value at {where} is {x[at]:g}, {complaint}")


def check_zeros(subject: str, listed: int, shape: Sequence[int], loss: Loss) -> None:
    if listed < math.prod(shape) and not loss.admits(np.zeros(1)).all():
        raise InputError(
            f"{subject}: some cells are 0, since they are not listed, but under the {loss.name} loss "
            f"a value must be {loss.domain}. {advice(loss, 0)}"
        )
