"""Arrays within binary files, of which each process reads its own range in bounded pieces."""

import math
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.files import open_bytes, own_ranges, packing_of, reading
from hpctensor.io.numbered import Numbered, dense_entries
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import CHUNK_ENTRIES, Entries


@dataclass(frozen=True)
class Stored:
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
        with reading(self.path), open_member(self.path, self.member) as file:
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
def open_member(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    with open_bytes(path) as file:
        if member is None:
            yield file
        else:
            with zipfile.ZipFile(file) as archive, archive.open(member) as inner:
                yield inner


def dense_tensor(array: Stored, comm: Communicator) -> Numbered:
    own = array.own(comm)
    pieces = zip(array.pieces(own), own[::CHUNK_ENTRIES], strict=True)
    return Numbered(array.shape, (dense_entries(piece, start, array.shape, array.order) for piece, start in pieces))


def column_entries(columns: Sequence[Stored], comm: Communicator) -> Iterator[Entries]:
    """From an array for each mode's indices, and then one for the values."""
    own = columns[-1].own(comm)
    for *coords, values in zip(*(column.pieces(own) for column in columns), strict=True):
        yield Entries(tuple(coords), values)


def unpack(file: IO[bytes], layout: str, path: Path) -> tuple[int, ...]:
    """The next numbers of a header, which `layout` describes as `struct` does. Little-endian."""
    if len(data := file.read(struct.calcsize(f"<{layout}"))) < struct.calcsize(f"<{layout}"):
        raise damaged(path, "it ends within its header")
    return struct.unpack(f"<{layout}", data)


def damaged(path: Path, fault: str) -> InputError:
    return InputError(f"{path} cannot be read: {fault}. Check that it is whole, or write it again.")
