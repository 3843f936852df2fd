"""Tensors that are already in memory. Other packages' types are known by their attributes, not imported."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.numbered import Numbered, absent_for, dense_entries, read_numbered
from hpctensor.io.reading import Reading
from hpctensor.io.sources import Source
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import CHUNK_ENTRIES, Absent, Entries, Share


def read_array(key: str, source: Source, comm: Communicator) -> Reading:
    """Takes every process's `Share`, or else the whole tensor from process 0."""
    subject = f"{key}.data"
    shared = bool(comm.max([int(isinstance(source.data, Share))])[0])
    data = source.data if shared or comm.is_root else None
    with comm.agreement():
        if shared and not isinstance(data, Share | None):
            raise InputError(f"{subject} is a Share on some processes only. Pass a Share on all of them.")
        own = None if data is None else _unpack(data, subject)
    whole = None if own is None else (own.shape, own.absent)
    wholes = list(dict.fromkeys(filter(None, comm.allgather(whole))))
    if not wholes:
        raise InputError(f"{key} has no input. Give it a `path`, or `data` on process 0.")
    (shape, absent), *others = wholes
    if others:
        raise InputError(f"{subject} has the shapes {shape} and {others[0][0]}. Give that of the whole tensor.")
    return read_numbered(own or Numbered(shape, (), absent), subject, key, source, comm)


def _unpack(data: Any, subject: str) -> Numbered:
    if isinstance(data, Share):
        return _listed(np.atleast_2d(_numbers(data.coords, subject)).T, data.values, data.shape, subject)
    if hasattr(data, "asformat") and hasattr(data, "fill_value"):  # pydata/sparse
        data = data.asformat("coo")
        absent = absent_for(_numbers(data.fill_value, subject), subject)
        return _listed(data.coords, data.data, data.shape, subject, absent)
    if hasattr(data, "tocoo"):  # SciPy
        data = data.tocoo()
        return _listed(data.coords if hasattr(data, "coords") else (data.row, data.col), data.data, data.shape, subject)
    if hasattr(data, "subs") and hasattr(data, "vals"):  # pyttb's sptensor
        return _listed(data.subs.T, data.vals.ravel(), data.shape, subject)
    if hasattr(data, "factor_matrices") or hasattr(data, "factors"):
        raise InputError(f"{subject} is a fitted model, not a tensor. Pass the data that it was fitted to.")
    is_pyttb = hasattr(data, "double") and hasattr(data, "data") and hasattr(data, "ndims")
    array = _numbers(data.data if is_pyttb else data, subject)
    return Numbered(array.shape, _dense_chunks(array))


def _listed(coords: Any, values: Any, given_shape: Any, subject: str, absent: Absent = "zero") -> Numbered:
    shape = _numbers(given_shape, subject)
    if shape.ndim != 1 or (shape % 1 != 0).any() or (shape < 0).any():
        raise InputError(f"{subject} has the shape {given_shape}. Give a whole number for each mode.")
    values = _numbers(values, subject)
    coords = tuple(_numbers(index, subject) for index in coords)
    fits = len(coords) == len(shape) and all(index.shape == values.shape for index in coords)
    if values.ndim != 1 or (not fits and (values.size or any(index.size for index in coords))):
        raise InputError(f"{subject} needs a list of values, and a row of {len(shape)} indices for each.")
    chunks = (Entries(coords, values)[start : start + CHUNK_ENTRIES] for start in range(0, len(values), CHUNK_ENTRIES))
    return Numbered(tuple(map(int, shape)), chunks, absent)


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
            "Pass a NumPy, CuPy, SciPy or pydata/sparse array, a pyttb tensor or a Share."
        )
    return array if np.ma.isMaskedArray(array) else np.asarray(array)


def _dense_chunks(array: np.ndarray) -> Iterator[Entries]:
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, CHUNK_ENTRIES):
        yield dense_entries(flat[start : start + CHUNK_ENTRIES], start, array.shape, "C")
