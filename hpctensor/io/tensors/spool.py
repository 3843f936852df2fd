"""Holds entries on disk, for the formats that cannot be written until they have been counted."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from hpctensor.tensor import Absent, Entries


@dataclass
class Spool:
    """Once all entries are appended, it can be gone through any number of times."""

    file: IO[bytes]
    shape: tuple[int, ...]
    absent: Absent
    count: int = 0

    def append(self, entries: Entries) -> None:
        self.file.write(np.rec.fromarrays([*entries.coords, entries.values], self._record).tobytes())
        self.count += len(entries)

    @property
    def _record(self) -> np.dtype:
        return np.dtype("<u4," * len(self.shape) + "<f8")

    def __iter__(self) -> Iterator[Entries]:
        self.file.seek(0)
        while data := self.file.read(2**16 * self._record.itemsize):
            yield entries_of(np.frombuffer(data, self._record))

    def write_records(self, file: IO[bytes]) -> None:
        """Each entry as 32-bit indices and a 64-bit value."""
        self.file.seek(0)
        shutil.copyfileobj(self.file, file)

    def write_columns(self, file: IO[bytes], index_type: str) -> None:
        """The indices of one mode after another."""
        for mode in range(len(self.shape)):
            for entries in self:
                file.write(entries.coords[mode].astype(index_type).tobytes())

    def write_values(self, file: IO[bytes]) -> None:
        for entries in self:
            file.write(entries.values.tobytes())


def entries_of(records: np.ndarray) -> Entries:
    """Each record has a field for each index, and then one for the value."""
    *coords, values = (records[name] for name in records.dtype.names or ())
    return Entries(tuple(coords), values)


@contextmanager
def spooled(folder: Path, shape: tuple[int, ...], absent: Absent) -> Iterator[Spool]:
    # Beside the output, since on a cluster the temporary folder is often small, or memory.
    with tempfile.TemporaryFile(dir=folder) as file:
        yield Spool(file, shape, absent)
