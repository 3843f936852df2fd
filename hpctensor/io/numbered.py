"""Tensors whose rows are simply numbered, and whose entries come as arrays: from memory or a binary file."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.reading import NUMBER_BYTES, Axis, Reading, check_length, mode_names
from hpctensor.io.sources import Source
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Absent, Entries


@dataclass(frozen=True)
class Numbered:
    shape: tuple[int, ...]
    chunks: Iterable[Entries]
    """This process's entries, unchecked. They are fetched only after the shape has passed its checks."""
    absent: Absent = "zero"


def read_numbered(tensor: Numbered, subject: object, key: str, source: Source, comm: Communicator) -> Reading:
    """Collective."""
    modes = checked_modes(tensor.shape, subject, key, source, comm)
    absent = source.absent or tensor.absent
    kept = []
    with comm.agreement():
        for chunk in tensor.chunks:
            chunk = Entries(chunk.coords, _floats(chunk.values))
            _check_entries(chunk, modes, subject)
            kept.append((chunk[chunk.values != 0] if absent == "zero" else chunk).narrowed())
    return Reading(numbered_axes(modes, source.index_base or 0), kept, absent)


def checked_modes(
    shape: Sequence[int], subject: object, key: str, source: Source, comm: Communicator
) -> dict[str, int]:
    """The name and length of each mode of a shape that is within the limits. Collective."""
    modes = dict(zip(mode_names(source.modes, len(shape), subject, key), shape, strict=True))
    with comm.agreement():
        for mode, rows in modes.items():
            check_length(rows, NUMBER_BYTES, f"{subject}: {mode}", "Number its rows without gaps.", comm)
    return modes


def numbered_axes(modes: dict[str, int], base: int, declared: bool = True) -> dict[str, Axis]:
    return {mode: Axis(np.arange(base, base + rows), declared) for mode, rows in modes.items()}


def dense_entries(values: np.ndarray, start: int, shape: Sequence[int], order: Literal["C", "F"]) -> Entries:
    """Consecutive cells of a dense array, the first of them at position `start`."""
    return Entries(np.unravel_index(np.arange(start, start + len(values)), shape, order), values)


def absent_for(fill_value: Any, subject: object) -> Absent:
    """What the cells are that an array of pydata/sparse does not list."""
    if fill_value != 0 and not math.isnan(fill_value):
        raise InputError(f"{subject} has the fill value {fill_value}. Use 0, or NaN if those cells are missing.")
    return "zero" if fill_value == 0 else "missing"


def _floats(values: np.ndarray) -> np.ndarray:
    return np.ma.filled(values.astype(np.float64, copy=False), np.nan)


def _check_entries(chunk: Entries, modes: dict[str, int], subject: object) -> None:
    for index, (mode, rows) in zip(chunk.coords, modes.items(), strict=True):
        inside = (index >= 0) & (index < rows)
        if index.dtype.kind == "f":
            inside &= index == np.floor(index)
        if not inside.all():
            raise InputError(
                f"{subject}: index {index[inside.argmin()]} of {mode} is not a whole number "
                f"from 0 to {rows - 1}. Correct it, or the shape."
            )
    if (infinite := np.isinf(chunk.values)).any():
        cell = tuple(int(index[infinite.argmax()]) for index in chunk.coords)
        raise InputError(f"{subject}: the value at {cell} is infinite. Correct it, or use NaN if it is missing.")
