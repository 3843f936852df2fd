"""NumPy's .npy and .npz files, with the sparse arrays that SciPy and pydata/sparse store in the latter. Their
`load_npz` would put the whole array on one process, so each process reads its own range of `data`.

A dense array may hold booleans, integers or floats, and nothing is unpickled. SciPy's files may be COO of any order,
CSR, CSC, BSR or DIA. Those of pydata/sparse may be COO or GCXS, with a fill value of 0 or NaN.
"""

import math
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from numpy.lib import format as npy_format

from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.files import open_bytes
from hpctensor.io.reading import check_order
from hpctensor.io.tensors.arrays import IndexedTensor, absent_for
from hpctensor.io.tensors.binary import StoredArray, column_entries, damaged, dense_tensor
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries

Parts: TypeAlias = Mapping[str, StoredArray]


def read_npy(path: Path, key: str, source: Source, comm: Communicator) -> IndexedTensor:
    with open_bytes(path) as file:
        array = _stored_array(file, path)
    _check_real(array).check_end()
    return dense_tensor(array, comm)


def read_npz(path: Path, key: str, source: Source, comm: Communicator) -> IndexedTensor:
    """Reads the dense array that `array` names or that stands alone, or else the parts of a sparse one."""
    arrays, name = _arrays(path), source.array
    if name is None and _is_sparse(arrays):
        return _sparse_tensor(arrays, path, comm)
    if name is None and len(arrays) == 1:
        [name] = arrays
    if name not in arrays:
        listing = ", ".join(f"{name} {array.shape}" for name, array in list(arrays.items())[:20])
        raise InputError(f"{path} holds the arrays {listing}. Set {key}.array to the name of the tensor's.")
    return dense_tensor(_check_real(arrays[name]), comm)


def _stored_array(file: IO[bytes], path: Path, member: str | None = None) -> StoredArray:
    """Reads only the header, so nothing is allocated for the array, and nothing is ever unpickled."""
    major, _ = npy_format.read_magic(file)
    read_header = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    shape, by_columns, dtype = read_header(file)
    if min(shape, default=0) < 0:
        raise damaged(path, f"its header gives the shape {shape}")
    return StoredArray(path, file.tell(), dtype, shape, "F" if by_columns else "C", member)


def _check_real(array: StoredArray) -> StoredArray:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{array.path} holds values of the type {array.dtype}. Save an array of real numbers.")
    return array


def _arrays(path: Path) -> dict[str, StoredArray]:
    arrays = {}
    with open_bytes(path) as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy") and not member.filename.rpartition("/")[2].startswith("."):
                with archive.open(member) as inner:
                    array = arrays[member.filename.removesuffix(".npy")] = _stored_array(inner, path, member.filename)
                if not array.dtype.hasobject:
                    array.check_end(member.file_size)
    if not arrays:
        raise InputError(f"{path} is an archive with no NumPy array in it. Unpack it.")
    return arrays


def _is_sparse(parts: Parts) -> bool:
    return {"data", "shape"} <= parts.keys() and ("format" in parts or "fill_value" in parts)


def _sparse_tensor(parts: Parts, path: Path, comm: Communicator) -> IndexedTensor:
    for name in parts.keys() & {"shape", "coords", "row", "col", "indices", "indptr", "offsets", "compressed_axes"}:
        if parts[name].dtype.kind not in "iu":
            raise damaged(path, f"`{name}` does not hold whole numbers")
    check_order(parts["shape"].size, path)
    data, shape = _check_real(parts["data"]), tuple(parts["shape"].whole().tolist())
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
    fill_value = _check_real(parts["fill_value"]).whole()[0] if "fill_value" in parts else 0
    return IndexedTensor(shape, chunks, absent_for(fill_value, path))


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
    row_of, position = _row_finder(parts, math.prod(rows), data.size, data.own(comm)), data.own(comm).start
    for chunk in column_entries([parts["indices"], data], comm):
        row = row_of(np.arange(position, position + len(chunk)))
        position += len(chunk)
        column = chunk.coords[0].astype(np.int64)
        _require(column.min() >= 0 and column.max() < math.prod(columns), data)
        coords = np.unravel_index(row, rows) + np.unravel_index(column, columns)
        yield Entries(tuple(coords[at] for at in np.argsort(axes + others)), chunk.values)


def _blocks(parts: Parts, shape: Sequence[int], comm: Communicator) -> Iterator[Entries]:
    data = parts["data"]
    count, height, width = data.shape
    _require(len(shape) == 2 and parts["indices"].shape == (count,) and height > 0, data)
    row_of, columns = _row_finder(parts, shape[0] // height, count, range(count)), parts["indices"].whole()
    for chunk in dense_tensor(data, comm).chunks:
        block, down, across = chunk.coords
        row = row_of(block)
        yield Entries((row * height + down, columns[block].astype(np.int64) * width + across), chunk.values)


def _diagonals(parts: Parts, shape: Sequence[int], comm: Communicator) -> Iterator[Entries]:
    _require(parts["offsets"].shape == parts["data"].shape[:1], parts["data"])
    offsets = parts["offsets"].whole().astype(np.int64)
    for chunk in dense_tensor(parts["data"], comm).chunks:
        diagonal, column = chunk.coords
        row = column - offsets[diagonal]
        is_listed = (row >= 0) & (row < shape[0]) & (column < shape[1]) & (chunk.values != 0)
        yield Entries((row, column), chunk.values)[is_listed]


def _row_finder(parts: Parts, rows: int, count: int, own: range) -> Callable[[np.ndarray], np.ndarray]:
    """A function that gives the row at each of some `own` positions. It keeps only the ends of their rows."""
    _require(parts["indptr"].shape == (rows + 1,), parts["data"])
    kept, passed, last = [], 0, 0
    for n, piece in enumerate(parts["indptr"].pieces(range(rows + 1))):
        ends = piece.astype(np.int64)
        _require((n or ends[0] == 0) and (np.diff(ends, prepend=last) >= 0).all(), parts["data"])
        passed += int(np.count_nonzero(ends <= own.start))
        kept.append(ends[(ends > own.start) & (ends < own.stop)])
        last = ends[-1]
    _require(last == count, parts["data"])
    starts = np.concatenate(kept)
    return lambda positions: passed - 1 + np.searchsorted(starts, positions, "right")


def _require(holds: object, data: StoredArray) -> None:
    if not holds:
        raise damaged(data.path, "the parts of its sparse array do not fit one another")
