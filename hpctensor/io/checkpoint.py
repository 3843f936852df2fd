"""The checkpoint file. Its layout is in docs/reference/stored.md, and every later version must read this one."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from hpctensor.cp.ktensor import LocalRows, Rows
from hpctensor.errors import InputError, argument
from hpctensor.io.files import check_format_version
from hpctensor.io.hdf5 import open_hdf5, read_matrix, rows_in_a_piece, write_matrices
from hpctensor.io.same_files import check_same_files
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import SpreadRows
from hpctensor.tensor import Entries

FORMAT_VERSION = 2

# The keys that mark a reference to an array. No mode, tensor or field has a slash in its name.
_ARRAY = "/array"
_TEXT = "/text"
_ENTRIES = "/entries"


def write_checkpoint(
    path: Path, record: dict[str, Any], matrices: Iterable[tuple[str, Rows]], comm: Communicator
) -> None:
    def write_record(file: h5py.File) -> None:
        file.attrs.update(kind="checkpoint", format_version=FORMAT_VERSION)
        file.create_dataset("record", data=np.frombuffer(json.dumps(record).encode(), np.uint8), fletcher32=True)

    write_matrices(path, write_record, ((f"rows/{name}", rows) for name, rows in matrices), comm)


def write_tree(path: Path, tree: Any, comm: Communicator) -> None:
    """Writes a tree of dataclasses, named tuples, pydantic models, plain data and arrays as the record. Collective.

    Every process contributes its own part of each `SpreadRows` and `Entries`. All else is the first process's.
    """
    arrays: list[np.ndarray | Entries | SpreadRows] = []

    def encode(node: Any) -> Any:
        if isinstance(node, np.ndarray) and node.dtype == object:
            return {_TEXT: node.tolist()}
        if isinstance(node, np.ndarray | Entries | SpreadRows):
            arrays.append(node)
            return _reference(str(len(arrays)), node)
        if isinstance(node, BaseModel):
            return node.model_dump(mode="json")
        if is_dataclass(node):
            return {field.name: encode(getattr(node, field.name)) for field in fields(node)}
        if hasattr(node, "_asdict"):
            return encode(node._asdict())
        if isinstance(node, dict):
            return {key: encode(value) for key, value in node.items()}
        return list(map(encode, node)) if isinstance(node, list | tuple) else node

    write_checkpoint(path, encode(tree), _matrices(arrays, comm), comm)


def read_record(path: Path) -> dict[str, Any]:
    """Returns the record as plain data and arrays, with the file's version added under `format_version`. Local.

    Distributed matrices and entries stay references, for `read_tree`.
    """
    with _intact(path), open_hdf5(path) as file:
        if file.attrs.get("kind") != "checkpoint":
            raise InputError(f"{path} is not a checkpoint. Move it, or set checkpoint.path to another name.")
        version = int(file.attrs["format_version"])
        check_format_version(path, version, FORMAT_VERSION)
        record = json.loads(file["record"][:].tobytes(), object_hook=partial(_with_array, file))
    return record | {"format_version": version}


def read_tree(
    path: Path, tree: Any, kind: type, is_own: Callable[[Sequence[np.ndarray]], np.ndarray], comm: Communicator
) -> Any:
    """Returns a part of the record as an instance of `kind`, checked against its declared types. Collective.

    Of a distributed matrix, process p of P reads the rows p, p + P, ... Of entries, it keeps those for whose
    coordinates `is_own` is true.
    """

    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return list(map(decode, node)) if isinstance(node, list | tuple) else node
        if _ARRAY in node:
            length = node["shape"][0]
            rows = _read(file, node[_ARRAY], comm.index, comm.size)
            return SpreadRows(rows, np.arange(comm.index, length, comm.size), length, comm)
        if _ENTRIES in node:
            *coords, values = _read(file, node[_ENTRIES]).reshape(-1, node["order"] + 1).T
            entries = Entries(tuple(index.astype(np.uint32) for index in coords), values)
            return entries[is_own(entries.coords)]
        return {key: decode(value) for key, value in node.items()}

    check_same_files([path], comm)
    with comm.agreement(), _intact(path), open_hdf5(path) as file:
        return TypeAdapter(kind).validate_python(decode(tree))


def checked(path: Path, record: dict[str, Any], kind: type) -> Any:
    """Returns a record that holds no distributed arrays as an instance of `kind`, checked against its types. Local."""
    with _intact(path):
        return TypeAdapter(kind).validate_python(record)


def read_rows(path: Path, wanted: Mapping[str, np.ndarray], comm: Communicator) -> list[np.ndarray]:
    """The rows with the given ascending ids, of each matrix. Collective."""
    check_same_files([path], comm)
    with ExitStack() as stack:
        with comm.agreement(), _intact(path):
            file = stack.enter_context(open_hdf5(path))
            stored = [file["rows"][name] for name in wanted]
        return [_fetch(path, matrix, ids, comm) for matrix, ids in zip(stored, wanted.values(), strict=True)]


def _reference(name: str, array: np.ndarray | Entries | SpreadRows) -> dict[str, Any]:
    if isinstance(array, Entries):
        return {_ENTRIES: name, "order": len(array.coords)}
    if isinstance(array, SpreadRows):
        return {_ARRAY: name, "shape": array.shape, "type": array.rows.dtype.name, "spread": True}
    return {_ARRAY: name, "shape": array.shape, "type": array.dtype.name}


def _matrices(arrays: Sequence[np.ndarray | Entries | SpreadRows], comm: Communicator) -> Iterator[tuple[str, Rows]]:
    """Yields each array that is not empty as a matrix, under its number from 1. Collective."""
    for number, array in enumerate(arrays, 1):
        if isinstance(array, SpreadRows):
            yield str(number), array
            continue
        if isinstance(array, Entries):
            shares = comm.gather(np.column_stack([*array.coords, array.values.astype(float)]))
            matrix = np.concatenate(shares) if shares else np.zeros(0)
        else:
            matrix = array.reshape(-1, 1)
        if comm.broadcast(matrix.size):
            yield str(number), LocalRows(matrix if comm.is_root else np.zeros((1, 1)))


def _with_array(file: h5py.File, node: dict[str, Any]) -> Any:
    """Returns the array that a JSON object refers to, if every process needs all of it, and else the object."""
    if _TEXT in node:
        return np.array(node[_TEXT], object)
    if _ARRAY in node and not node.get("spread"):
        return _read(file, node[_ARRAY]).astype(node["type"]).reshape(node["shape"])
    return node


def _read(file: h5py.File, name: str, first: int = 0, stride: int = 1) -> np.ndarray:
    """Returns the rows `first`, `first + stride`, ... of a matrix. An empty one is not stored."""
    if (stored := file.get(f"rows/{name}")) is None:
        return np.zeros(0)
    step = rows_in_a_piece(stored)
    starts = range(0, max(len(stored), 1), step)
    return np.concatenate([read_matrix(stored, at, at + step)[(first - at) % stride :: stride].copy() for at in starts])


def _fetch(path: Path, stored: h5py.Dataset, ids: np.ndarray, comm: Communicator) -> np.ndarray:
    """In each round every process reads one piece, and hands its rows to those who ask."""
    step, received = rows_in_a_piece(stored), []
    for first in range(0, len(stored), step * comm.size):
        edges = first + step * np.arange(comm.size + 1)
        requests = comm.alltoall(np.split(ids, np.searchsorted(ids, edges))[1:-1])
        with comm.agreement(), _intact(path):
            piece = read_matrix(stored, edges[comm.index], edges[comm.index + 1])
        received += comm.alltoall([piece[request - edges[comm.index]] for request in requests])
    return np.concatenate(received)


@contextmanager
def _intact(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, RuntimeError, json.JSONDecodeError, ValidationError) as error:
        raise InputError(
            f"{path} is damaged or cannot be read ({error}). "
            f"Put back a whole copy, or pass {argument('restart', True)} to discard it."
        ) from error
