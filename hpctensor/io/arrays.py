"""Tensors that are already in memory. Other packages' types are known by their attributes, not imported."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.reading import NUMBER_BYTES, Axis, Reading, check_length, mode_names
from hpctensor.io.sources import Source
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import CHUNK_ENTRIES, Entries, Share


def read_array(key: str, source: Source, comm: Communicator) -> Reading:
    """Takes every process's `Share`, or else the whole tensor from process 0."""
    subject = f"{key}.data"
    shared = bool(comm.max([int(isinstance(source.data, Share))])[0])
    data = source.data if shared or comm.is_root else None
    with comm.agreement():
        if shared and not isinstance(data, Share | None):
            raise InputError(f"{subject} is a Share on some processes only. Pass a Share on all of them.")
        shape, chunks = (None, iter(())) if data is None else _unpack(data, subject)
    shapes = list(dict.fromkeys(shape for shape in comm.gather_all(shape) if shape is not None))
    if not shapes:
        raise InputError(f"{key} has no input. Give it a `path`, or `data` on process 0.")
    if len(shapes) > 1:
        raise InputError(f"{subject} has the shapes {shapes[0]} and {shapes[1]}. Give that of the whole tensor.")
    modes = dict(zip(mode_names(source.modes, len(shapes[0]), subject, key), shapes[0], strict=True))
    absent = source.absent or "zero"
    kept = []
    with comm.agreement():
        for mode, rows in modes.items():
            check_length(rows, NUMBER_BYTES, f"{subject}: {mode}", "Number its rows without gaps.", comm)
        for chunk in chunks:
            _check_entries(chunk, modes, subject)
            kept.append((chunk[chunk.values != 0] if absent == "zero" else chunk).narrowed())
    return Reading({mode: Axis(np.arange(rows), declared=True) for mode, rows in modes.items()}, kept, absent)


def _unpack(data: Any, subject: str) -> tuple[tuple[int, ...], Iterator[Entries]]:
    coords: Any
    if isinstance(data, Share):
        coords, values = np.atleast_2d(_numbers(data.coords, subject)).T, data.values
    elif hasattr(data, "tocoo"):  # SciPy
        data = data.tocoo()
        coords, values = data.coords if hasattr(data, "coords") else (data.row, data.col), data.data
    elif hasattr(data, "subs") and hasattr(data, "vals"):  # pyttb's sptensor
        coords, values = data.subs.T, data.vals.ravel()
    else:
        is_pyttb = hasattr(data, "ttv") and hasattr(data, "data")
        array = _numbers(data.data if is_pyttb else data, subject)
        return array.shape, _dense_chunks(array)
    shape = _numbers(data.shape, subject)
    if shape.ndim != 1 or (shape % 1 != 0).any() or (shape < 0).any():
        raise InputError(f"{subject} has the shape {data.shape}. Give a whole number for each mode.")
    values = _numbers(values, subject)
    coords = tuple(_numbers(index, subject) for index in coords)
    fits = len(coords) == len(shape) and all(index.shape == values.shape for index in coords)
    if values.ndim != 1 or (not fits and (values.size or any(index.size for index in coords))):
        raise InputError(f"{subject} needs a list of values, and a row of {len(shape)} indices for each.")
    return tuple(map(int, shape)), _listed_chunks(Entries(coords, values))


def _numbers(data: Any, subject: str) -> np.ndarray:
    """An array of real numbers on the host."""
    if hasattr(data, "get") and not hasattr(data, "keys"):  # CuPy
        data = data.get()
    try:
        array = np.asanyarray(data)
    except (ValueError, TypeError):
        array = np.array(None)
    if array.dtype.kind not in "biuf" or hasattr(data, "columns"):
        raise InputError(
            f"{subject}: this {type(data).__name__} is not an array of real numbers. "
            "Pass a NumPy, CuPy or SciPy array, a pyttb tensor or a Share."
        )
    return array if np.ma.isMaskedArray(array) else np.asarray(array)


def _dense_chunks(array: np.ndarray) -> Iterator[Entries]:
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, CHUNK_ENTRIES):
        values = _floats(flat[start : start + CHUNK_ENTRIES])
        yield Entries(np.unravel_index(np.arange(start, start + len(values)), array.shape), values)


def _listed_chunks(entries: Entries) -> Iterator[Entries]:
    for start in range(0, len(entries), CHUNK_ENTRIES):
        chunk = entries[start : start + CHUNK_ENTRIES]
        yield Entries(chunk.coords, _floats(chunk.values))


def _floats(values: np.ndarray) -> np.ndarray:
    return np.ma.filled(values.astype(np.float64), np.nan)


def _check_entries(chunk: Entries, modes: dict[str, int], subject: str) -> None:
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
