"""Arrays within binary files, of which each process reads its own range, and the binaries of SPLATT and GenTen."""

import math
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import numpy as np

from hpctensor.config.sources import Source
from hpctensor.errors import InputError, reading
from hpctensor.io.files import open_bytes, own_ranges, packing_of
from hpctensor.io.reading import check_order
from hpctensor.io.tensors.arrays import IndexedTensor, dense_entries
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import CHUNK_ENTRIES, Entries

SPLATT_INTEGERS = {4: "I", 8: "Q"}  # by their bytes, as `struct` names them


@dataclass(frozen=True)
class StoredArray:
    """Where an array stands in a file. It is read in bounded pieces."""

    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    order: Literal["C", "F"] = "C"
    member: str | None = None
    """The file that it is in, if `path` is an .npz archive."""
    is_last: bool = True
    """Whether the file ends with it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        return self.offset + self.size * self.dtype.itemsize

    def check_end(self, length: int | None = None) -> None:
        """Refuses a file whose length is not what its header implies, if that is known without unpacking it."""
        if length is None and not packing_of(self.path):
            length = self.path.stat().st_size
        if length is not None and length != self.end:
            raise self._wrong_length(is_short=length < self.end)

    def own(self, comm: Communicator) -> range:
        return own_ranges([self.size], comm).get(0, range(0))

    def pieces(self, own: range) -> Iterator[np.ndarray]:
        """The elements in the order in which they are stored. A compressed file is unpacked up to the last."""
        if not own:
            return
        with reading(self.path), _open_member(self.path, self.member) as file:
            file.seek(self.offset + own.start * self.dtype.itemsize)
            for start in own[::CHUNK_ENTRIES]:
                length = min(CHUNK_ENTRIES, own.stop - start) * self.dtype.itemsize
                if len(data := file.read(length)) < length:
                    raise self._wrong_length(is_short=True)
                yield np.frombuffer(data, self.dtype)
            # Reading to the end is also what makes a decompressor test its checksum.
            if self.is_last and own.stop == self.size and file.read(1):
                raise self._wrong_length(is_short=False)

    def whole(self) -> np.ndarray:
        return np.concatenate([np.empty(0, self.dtype), *self.pieces(range(self.size))])

    def _wrong_length(self, is_short: bool) -> InputError:
        return damaged(self.path, f"it is {'shorter' if is_short else 'longer'} than its header says")


@contextmanager
def _open_member(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    with open_bytes(path) as file:
        if member is None:
            yield file
        else:
            with zipfile.ZipFile(file) as archive, archive.open(member) as inner:
                yield inner


def dense_tensor(array: StoredArray, comm: Communicator) -> IndexedTensor:
    own = array.own(comm)
    pieces = zip(array.pieces(own), own[::CHUNK_ENTRIES], strict=True)
    return IndexedTensor(
        array.shape, (dense_entries(piece, start, array.shape, array.order) for piece, start in pieces)
    )


def column_entries(columns: Sequence[StoredArray], comm: Communicator) -> Iterator[Entries]:
    """This process's entries, from an array for each mode's indices and then one for the values."""
    own = columns[-1].own(comm)
    for *coords, values in zip(*(column.pieces(own) for column in columns), strict=True):
        yield Entries(tuple(coords), values)


def _unpack(file: IO[bytes], layout: str, path: Path) -> tuple[int, ...]:
    """The next numbers of a header, which `layout` describes as `struct` does. Little-endian."""
    if len(data := file.read(struct.calcsize(f"<{layout}"))) < struct.calcsize(f"<{layout}"):
        raise damaged(path, "it ends within its header")
    return struct.unpack(f"<{layout}", data)


def damaged(path: Path, fault: str) -> InputError:
    return InputError(f"{path} cannot be read: {fault}. Check that it is whole, or write it again.")


def entries_of(records: np.ndarray) -> Entries:
    """Each record has a field for each index, and then one for the value."""
    *coords, values = (records[name] for name in records.dtype.names or ())
    return Entries(tuple(coords), values)


def read_splatt(path: Path, key: str, source: Source, comm: Communicator) -> IndexedTensor:
    """Reads SPLATT's binary file: a header, an array of indices for each mode, and an array of values."""
    with open_bytes(path) as file:
        _, index_bytes, value_bytes = _unpack(file, "iQQ", path)
        (order,) = _unpack(file, SPLATT_INTEGERS[index_bytes], path)
        check_order(order, path)
        *shape, count = _unpack(file, SPLATT_INTEGERS[index_bytes] * (order + 1), path)
        offset = file.tell()
    if value_bytes not in (4, 8):
        raise damaged(path, "its header gives values another width than 4 or 8 bytes")
    columns = [
        StoredArray(path, offset + at * count * index_bytes, np.dtype(kind), (count,), is_last=at == order)
        for at, kind in enumerate([f"<u{index_bytes}"] * order + [f"<f{value_bytes}"])
    ]
    columns[-1].check_end()
    return IndexedTensor(tuple(shape), column_entries(columns, comm))


def read_genten(path: Path, key: str, source: Source, comm: Communicator) -> IndexedTensor:
    """Reads GenTen's binary files: `sptn` has a record for each entry, and `dntn` every value, by columns."""
    with open_bytes(path) as file:
        is_sparse = file.read(4) == b"sptn"
        order, value_bits = _unpack(file, "II", path)
        check_order(order, path)
        shape = _unpack(file, f"{order}Q", path)
        index_bits = _unpack(file, f"{order}Q", path) if is_sparse else ()
        (count,) = _unpack(file, "Q", path)
        offset = file.tell()
    if not {value_bits, *index_bits} <= {16, 32, 64}:
        raise damaged(path, "its header gives numbers another width than 16, 32 or 64 bits")
    if not is_sparse and count != math.prod(shape):
        raise damaged(path, f"its header gives {count:,} values for the shape {shape}")
    record = np.dtype("".join(f"<u{bits // 8}," for bits in index_bits) + f"<f{value_bits // 8}")
    array = StoredArray(path, offset, record, (count,) if is_sparse else shape, "F")
    array.check_end()
    return (
        IndexedTensor(shape, map(entries_of, array.pieces(array.own(comm)))) if is_sparse else dense_tensor(array, comm)
    )
