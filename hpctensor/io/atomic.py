"""Files that appear whole or not at all. Nothing here is collective."""

import glob
import io
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hpctensor.errors import InputError


def check_writable(path: Path, overwrite: bool) -> None:
    """Refuses, before any work, an output that could not be written after it."""
    with writing(path):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file to write.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not an ordinary file. Name a file to write.")
        if path.exists() and not overwrite:
            raise InputError(f"{path} already exists. Choose another name, or pass --overwrite.")
        if not path.parent.is_dir():
            raise InputError(f"{path} cannot be written: there is no folder {path.parent}. Create it first.")
        _create_sibling(path).unlink()


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yields an empty temporary file, which takes the place of `path` if the block succeeds."""
    with writing(path):
        temporary = _create_sibling(path)
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            with suppress(OSError):
                temporary.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(f"{path} cannot be written: {reason}. Check the folder's rights and space.") from error


class ShieldedFile(io.FileIO):
    """A file for h5py to write to. The HDF5 library can crash after a failed write, so it is told of none.

    The failure is raised by `check`, and on closing.
    """

    def __init__(self, path: Path) -> None:
        self._failure: OSError | None = None
        super().__init__(path, "w+")

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        length = len(rest)
        with self._shield():
            while rest:
                rest = rest[super().write(rest) :]
        return length

    def truncate(self, size: int | None = None) -> int:
        with self._shield():
            return super().truncate(size)
        return size or 0

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        if not self.closed:
            super().close()
            self.check()

    @contextmanager
    def _shield(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = self._failure or error


def remove_leftovers(path: Path) -> None:
    """Removes what a process that was killed while writing `path` left behind."""
    for leftover in path.parent.glob(f"{glob.escape(_sibling_prefix(path))}*.partial"):
        with suppress(OSError):
            leftover.unlink()


def _sibling_prefix(path: Path) -> str:
    return f".{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}."


def _create_sibling(path: Path) -> Path:
    # The tempfile module would make it unreadable to the user's group.
    sibling = path.with_name(f"{_sibling_prefix(path)}{secrets.token_hex(4)}.partial")
    sibling.touch(exist_ok=False)
    return sibling
