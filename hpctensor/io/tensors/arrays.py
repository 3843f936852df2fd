"""Tensors whose entries come as arrays, from memory or a binary file, and whose rows are labelled by their indices.

Other packages' types are known by their attributes, not imported.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from hpctensor.backends.memory import free_host_bytes
from hpctensor.config.modes import ListedMode
from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.labels import counted_labels
from hpctensor.io.reading import NUMBER_BYTES, Axis, Reading, check_length, mode_names
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import (
    CHUNK_ENTRIES,
    FEWEST_DENSE_CELLS,
    Absent,
    Array,
    Entries,
    Share,
    StoredEntries,
    WeightedData,
    module_of,
    on_host,
)


@dataclass(frozen=True)
class IndexedTensor:
    """A tensor as a reader finds it, before its checks."""

    shape: tuple[int, ...]
    chunks: Iterable[Entries]
    """This process's entries, unchecked. They are fetched only after the shape has passed its checks."""
    absent: Absent = "zero"
    base: int = 0
    """The number by which the format calls the first row. The entries count from 0 all the same."""
    array: Array | None = None
    """The same cells, where they are a dense array in memory."""
    modes: Sequence[dict[str, Any]] = ()
    """The names and labels that a file gives its modes, as the entries of a list of `modes` would."""
    left_out: dict[str, int] = field(default_factory=dict)
    is_weighted: bool = False


def read_array(key: str, source: Source, comm: Communicator, keep_on_device: bool = False) -> Reading:
    """A CuPy array is checked on its GPU. Every process makes the call."""
    reading = read_indexed(given_array(key, source, comm), f"{key}.data", key, source, comm)
    if not keep_on_device:
        reading.chunks = [chunk.on_host() for chunk in reading.chunks]
    return reading


def given_array(key: str, source: Source, comm: Communicator) -> IndexedTensor:
    """Takes every process's `Share`, or else the whole tensor from process 0."""
    subject = f"{key}.data"
    data, weights = source.data, None
    if isinstance(data, WeightedData):
        data, weights = data.data, data.cell_weights
    shared = bool(comm.max([int(isinstance(data, Share))])[0])
    data = data if shared or comm.is_root else None
    with comm.agreement():
        if shared and not isinstance(data, Share | None):
            raise InputError(f"{subject} is a Share on some processes only. Pass a Share on all of them.")
        own = None if data is None else _unpack(data, subject)
        if own is not None and weights is not None:
            own = _with_weights(own, weights, isinstance(data, Share), f"{key}.cell_weights")
    whole = None if own is None else (own.shape, own.absent, own.is_weighted)
    wholes = list(dict.fromkeys(filter(None, comm.allgather(whole))))
    if not wholes:
        raise InputError(f"{key} has no input. Give it a `path`, or `data` on process 0.")
    (shape, absent, is_weighted), *others = wholes
    if any(other[2] != is_weighted for other in others):
        raise InputError(f"{key}.cell_weights are given on some processes only. Give them with every Share.")
    if others:
        raise InputError(f"{subject} has the shapes {shape} and {others[0][0]}. Give that of the whole tensor.")
    return own or IndexedTensor(shape, (), absent, is_weighted=is_weighted)


def _with_weights(tensor: IndexedTensor, weights: Any, is_share: bool, subject: str) -> IndexedTensor:
    """Returns the tensor with weights: one for each entry of a `Share`, or else an array of its own kind and shape."""
    chunks = [chunk.on_host() for chunk in tensor.chunks]
    given = _unpack(weights, subject)
    wanted = (sum(map(len, chunks)),) if is_share else tensor.shape
    if given.shape != wanted:
        advice = "a weight for each value" if is_share else "an array of the data's shape"
        raise InputError(f"{subject} has the shape {given.shape}, and not {wanted}. Give {advice}.")
    if (given.array is not None) != (is_share or tensor.array is not None):
        raise InputError(f"{subject}: give a dense array for dense data, and a sparse one for sparse data.")
    if not chunks:
        return replace(tensor, chunks=(), array=None, is_weighted=True)
    cells = Entries.join([chunk.with_values(_floats(chunk.values)) for chunk in chunks])
    if given.array is not None:
        numbers = _floats(on_host(given.array))
        numbers = numbers if is_share else numbers[cells.coords]
    else:
        cells = cells[np.lexsort(cells.coords)]
        listed = Entries.join([cells[:0], *(chunk.on_host() for chunk in given.chunks)])
        listed = listed[np.lexsort(listed.coords)]
        if not all(map(np.array_equal, listed.coords, cells.coords)):
            raise InputError(f"{subject} lists other cells than the data do. Give a weight for each listed cell.")
        numbers = _floats(listed.values)
    # A missing cell needs no weight.
    numbers = np.where(np.isnan(cells.values), 1.0, numbers)
    if (is_bad := ~np.isfinite(numbers) | (numbers < 0)).any():
        at = is_bad.argmax()
        fault = "empty" if np.isnan(numbers[at]) else "negative" if numbers[at] < 0 else "infinite"
        cell = tuple(int(index[at]) for index in cells.coords)
        raise InputError(f"{subject}: the weight at {cell} is {fault}. Give a number, or 0 for a missing cell.")
    cells = replace(cells, weights=numbers)
    chunks = [cells[start : start + CHUNK_ENTRIES] for start in range(0, len(cells), CHUNK_ENTRIES)]
    return replace(tensor, chunks=chunks, array=None, is_weighted=True)


def _unpack(data: Any, subject: str) -> IndexedTensor:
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
    return IndexedTensor(array.shape, dense_chunks(array), array=array)


def _listed(coords: Any, values: Any, given_shape: Any, subject: str, absent: Absent = "zero") -> IndexedTensor:
    shape = on_host(_numbers(given_shape, subject))
    if shape.ndim != 1 or (shape % 1 != 0).any() or (shape < 0).any():
        raise InputError(f"{subject} has the shape {given_shape}. Give a whole number for each mode.")
    values = _numbers(values, subject)
    coords = tuple(_numbers(index, subject) for index in coords)
    if any(isinstance(index, np.ndarray) != isinstance(values, np.ndarray) for index in coords):
        coords, values = tuple(map(on_host, coords)), on_host(values)
    fits = len(coords) == len(shape) and all(index.shape == values.shape for index in coords)
    if values.ndim != 1 or (not fits and (values.size or any(index.size for index in coords))):
        raise InputError(f"{subject} needs a list of values, and a row of {len(shape)} indices for each.")
    chunks = (Entries(coords, values)[start : start + CHUNK_ENTRIES] for start in range(0, len(values), CHUNK_ENTRIES))
    return IndexedTensor(tuple(map(int, shape)), chunks, absent)


def _numbers(data: Any, subject: str) -> Array:
    """An array of real numbers, on the host or a GPU."""
    is_cupy = hasattr(data, "get") and hasattr(data, "device")
    try:
        array = data if is_cupy else np.asanyarray(data)
    except (ValueError, TypeError):
        array = np.array(None)
    if array.dtype.kind not in "biuf" or hasattr(data, "columns"):
        raise InputError(
            f"{subject}: this {type(data).__name__} is not an array of real numbers. "
            "Pass a NumPy, CuPy, SciPy or pydata/sparse array, a pyttb tensor or a Share."
        )
    return array if is_cupy or np.ma.isMaskedArray(array) else np.asarray(array)


def dense_chunks(array: np.ndarray) -> Iterator[Entries]:
    """Every cell of an array, in bounded pieces and in the order in which it is stored."""
    order: Literal["C", "F"] = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    is_strided = isinstance(array, np.ndarray) and not array.flags.forc
    flat = array.flat if is_strided else (array.T if order == "F" else array).reshape(-1)
    for start in range(0, array.size, CHUNK_ENTRIES):
        yield dense_entries(flat[start : start + CHUNK_ENTRIES], start, array.shape, order)


def read_indexed(tensor: IndexedTensor, subject: object, key: str, source: Source, comm: Communicator) -> Reading:
    """Checks the shape and the entries, and labels the rows. Every process makes the call."""
    if tensor.modes and not source.modes:
        source = source.model_copy(update={"modes": [entry["name"] for entry in tensor.modes]})
    modes = checked_modes(tensor.shape, subject, key, source, comm)
    absent = source.absent or tensor.absent
    chunks = _in_place(tensor.array, absent, comm) or checked_chunks(tensor, modes, absent, subject, comm)
    base = tensor.base if source.index_base is None else source.index_base
    axes = index_axes(modes, base, comm)
    for axis, entry in zip(modes, tensor.modes, strict=False):
        if entry.keys() - {"name"}:
            from hpctensor.io.labels.assigned import relabelled

            axes[axis] = relabelled(axes[axis], ListedMode.model_validate(entry), f"{subject}: {axis}", comm)
    return Reading(axes, chunks, absent, tensor.left_out, is_weighted=tensor.is_weighted)


def check_cells(shape: Sequence[int], subject: str) -> None:
    """Refuses a dense array that one process could not hold beside its entries. Local."""
    if math.prod(shape) * NUMBER_BYTES * 2 > free_host_bytes(1):
        raise InputError(f"{subject} has {math.prod(shape):,} cells, more than there is memory for. Save a part of it.")


def _in_place(array: Array | None, absent: Absent, comm: Communicator) -> list[Entries]:
    """A large array of floats that passes the checks, and is mostly full, is not copied on one process."""
    if comm.size > 1 or type(array) is not np.ndarray or array.size < FEWEST_DENSE_CELLS:
        return []
    if array.dtype not in (np.float32, np.float64) or not array.flags.forc:
        return []
    chunks = [StoredEntries(array, start, absent == "missing") for start in range(0, array.size, CHUNK_ENTRIES)]
    is_suited = all(map(len, chunks)) and 2 * sum(map(len, chunks)) >= array.size
    return [*chunks] if is_suited and not any(np.isinf(chunk.values).any() for chunk in chunks) else []


def checked_chunks(
    tensor: IndexedTensor, modes: dict[str, int], absent: Absent, subject: object, comm: Communicator
) -> list[Entries]:
    """This process's entries, less the zeros that go without saying. Collective."""
    kept = []
    with comm.agreement():
        for chunk in tensor.chunks:
            chunk = chunk.with_values(_floats(chunk.values))
            _check_entries(chunk, modes, tensor.base, subject)
            keeps_zeros = absent == "missing" or tensor.is_weighted
            kept.append((chunk if keeps_zeros else chunk[np.flatnonzero(chunk.values != 0)]).narrowed())
    return kept


def checked_modes(
    shape: Sequence[int], subject: object, key: str, source: Source, comm: Communicator
) -> dict[str, int]:
    """The name and length of each mode of a shape that is within the limits. Collective."""
    modes = dict(zip(mode_names(source.modes, len(shape), subject, key), shape, strict=True))
    with comm.agreement():
        for mode, rows in modes.items():
            check_length(rows, NUMBER_BYTES, f"{subject}: {mode}", "Number its rows without gaps.", comm, spread=True)
    return modes


def index_axes(modes: dict[str, int], base: int, comm: Communicator, declared: bool = True) -> dict[str, Axis]:
    return {mode: Axis(counted_labels(base, rows, comm), declared) for mode, rows in modes.items()}


def dense_entries(values: np.ndarray, start: int, shape: Sequence[int], order: Literal["C", "F"]) -> Entries:
    """Consecutive cells of a dense array, the first of them at position `start`."""
    positions = module_of(values).arange(start, start + len(values))
    return Entries(np.unravel_index(positions, shape, order), values)


def absent_for(fill_value: Any, subject: object) -> Absent:
    """What the cells are that an array of pydata/sparse does not list."""
    if fill_value != 0 and not math.isnan(fill_value):
        raise InputError(f"{subject} has the fill value {fill_value}. Use 0, or NaN if those cells are missing.")
    return "zero" if fill_value == 0 else "missing"


def _floats(values: np.ndarray) -> np.ndarray:
    floats = values.astype(np.float64, copy=False)
    return floats.filled(np.nan) if isinstance(floats, np.ma.MaskedArray) else floats


def _check_entries(chunk: Entries, modes: dict[str, int], base: int, subject: object) -> None:
    for index, (mode, rows) in zip(chunk.coords, modes.items(), strict=True):
        inside = (index >= 0) & (index < rows)
        if index.dtype.kind == "f":
            inside &= index == np.floor(index)
        if not inside.all():
            raise InputError(
                f"{subject}: index {float(index[inside.argmin()]) + base:.15g} of {mode} is not a whole number "
                f"from {base} to {rows - 1 + base}. Correct it, or the shape."
            )
    if (infinite := np.isinf(chunk.values)).any():
        cell = tuple(int(index[infinite.argmax()]) + base for index in chunk.coords)
        raise InputError(f"{subject}: the value at {cell} is infinite. Correct it, or use NaN if it is missing.")
