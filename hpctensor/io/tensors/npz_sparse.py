"""The layouts in which the `save_npz` of SciPy and of pydata/sparse store a sparse array.

Their `load_npz` would put the whole array on one process, so each process reads its own range of `data`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from hpctensor.io.numbered import Numbered, absent_for
from hpctensor.io.reading import check_order
from hpctensor.io.tensors.npy import check_real
from hpctensor.io.tensors.stored import Stored, column_entries, damaged, dense_tensor
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries

Parts: TypeAlias = Mapping[str, Stored]


def is_sparse(parts: Parts) -> bool:
    return {"data", "shape"} <= parts.keys() and ("format" in parts or "fill_value" in parts)


def sparse_tensor(parts: Parts, path: Path, comm: Communicator) -> Numbered:
    for name in parts.keys() & {"shape", "coords", "row", "col", "indices", "indptr", "offsets", "compressed_axes"}:
        if parts[name].dtype.kind not in "iu":
            raise damaged(path, f"`{name}` does not hold whole numbers")
    check_order(parts["shape"].size, path)
    data, shape = check_real(parts["data"]), tuple(parts["shape"].whole().tolist())
    if min(shape, default=0) < 0:
        raise damaged(path, f"it gives the shape {shape}")
    form = parts["format"].whole().astype(str)[0] if "format" in parts else ""
    if "coords" in parts or {"row", "col"} <= parts.keys():
        chunks = _coordinates(parts, shape, comm)
    elif "offsets" in parts and len(data.shape) == len(shape) == 2:
        chunks = _diagonals(parts, shape, comm)
    elif {"indices", "indptr"} <= parts.keys() and form == "bsr" and len(data.shape) == 3:
        chunks = _blocks(parts, shape, comm)
    elif {"indices", "indptr"} <= parts.keys() and ("compressed_axes" in parts or form in ("csr", "csc")):
        axes = parts["compressed_axes"].whole().tolist() if "compressed_axes" in parts else [int(form == "csc")]
        chunks = _compressed(parts, shape, axes, comm)
    else:
        raise damaged(path, "some parts of its sparse array are absent")
    fill_value = check_real(parts["fill_value"]).whole()[0] if "fill_value" in parts else 0
    return Numbered(shape, chunks, absent_for(fill_value, path))


def _coordinates(parts: Parts, shape: Sequence[int], comm: Communicator) -> Iterator[Entries]:
    data, coords = parts["data"], parts.get("coords")
    if coords is None:
        _require(len(shape) == 2 and parts["row"].shape == parts["col"].shape == (data.size,), data)
        yield from column_entries([parts["row"], parts["col"], data], comm)
        return
    _require(coords.shape == (len(shape), data.size), data)
    if coords.order == "C":
        offsets = [coords.offset + mode * data.size * coords.dtype.itemsize for mode in range(len(shape))]
        columns = [replace(coords, offset=at, shape=(data.size,), is_last=at == offsets[-1]) for at in offsets]
        yield from column_entries([*columns, data], comm)
    else:
        cells = replace(coords, dtype=np.dtype((coords.dtype, len(shape))), shape=(data.size,))
        yield from (Entries(tuple(chunk.coords[0].T), chunk.values) for chunk in column_entries([cells, data], comm))


def _compressed(parts: Parts, shape: Sequence[int], axes: list[int], comm: Communicator) -> Iterator[Entries]:
    """CSR, CSC and GCXS: a matrix whose rows stand for `axes`, and whose columns stand for the other modes."""
    data = parts["data"]
    others = [mode for mode in range(len(shape)) if mode not in axes]
    _require(len(axes) + len(others) == len(shape) and bool(axes and others), data)
    rows, columns = ([shape[mode] for mode in modes] for modes in (axes, others))
    _require(parts["indices"].shape == (data.size,) and math.prod(columns) < 2**63, data)
    starts, position = _row_starts(parts, math.prod(rows), data.size), data.own(comm).start
    for chunk in column_entries([parts["indices"], data], comm):
        row = np.searchsorted(starts, np.arange(position, position + len(chunk)), "right") - 1
        position += len(chunk)
        column = chunk.coords[0].astype(np.int64)
        _require(column.min() >= 0 and column.max() < math.prod(columns), data)
        coords = np.unravel_index(row, rows) + np.unravel_index(column, columns)
        yield Entries(tuple(coords[at] for at in np.argsort(axes + others)), chunk.values)


def _blocks(parts: Parts, shape: Sequence[int], comm: Communicator) -> Iterator[Entries]:
    data = parts["data"]
    count, height, width = data.shape
    _require(len(shape) == 2 and parts["indices"].shape == (count,) and height > 0, data)
    starts, columns = _row_starts(parts, shape[0] // height, count), parts["indices"].whole()
    for chunk in dense_tensor(data, comm).chunks:
        block, down, across = chunk.coords
        row = np.searchsorted(starts, block, "right") - 1
        yield Entries((row * height + down, columns[block].astype(np.int64) * width + across), chunk.values)


def _diagonals(parts: Parts, shape: Sequence[int], comm: Communicator) -> Iterator[Entries]:
    _require(parts["offsets"].shape == parts["data"].shape[:1], parts["data"])
    offsets = parts["offsets"].whole().astype(np.int64)
    for chunk in dense_tensor(parts["data"], comm).chunks:
        diagonal, column = chunk.coords
        row = column - offsets[diagonal]
        is_listed = (row >= 0) & (row < shape[0]) & (column < shape[1]) & (chunk.values != 0)
        yield Entries((row, column), chunk.values)[is_listed]


def _row_starts(parts: Parts, rows: int, count: int) -> np.ndarray:
    _require(parts["indptr"].shape == (rows + 1,), parts["data"])
    starts = parts["indptr"].whole().astype(np.int64)
    _require(starts[0] == 0 and starts[-1] == count and (np.diff(starts) >= 0).all(), parts["data"])
    return starts


def _require(holds: object, data: Stored) -> None:
    if not holds:
        raise damaged(data.path, "the parts of its sparse array do not fit one another")
