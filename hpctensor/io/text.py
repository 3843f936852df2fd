"""Text files as bounded blocks of whole records, which know their line numbers."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.files import open_bytes, reading

BLOCK_BYTES = 2**21


@dataclass(frozen=True)
class Block:
    path: Path
    first_line: int
    data: bytes
    """UTF-8, with every line ended by a line feed alone."""

    def error(self, line: int, complaint: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {complaint}")

    def after(self, line: int) -> "Block":
        """The part of the block that follows a line."""
        if (skipped := line + 1 - self.first_line) <= 0:
            return self
        return Block(self.path, line + 1, b"".join(self.data.split(b"\n", skipped)[skipped:]))


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    key: str
    """The tensor's key in the configuration, for messages."""
    quoted: bool = False
    """Whether a line break between double quotes belongs to the record."""

    def blocks(self, window: range | None = None, first_line: int = 1) -> Iterator[Block]:
        """The whole file, or a range of bytes that starts and ends between records."""
        with reading(self.path), open_bytes(self.path) as file:
            source = file if window is None else io.BufferedReader(_Window(file, window))
            stream = io.TextIOWrapper(source, self.encoding, errors="surrogateescape")
            while data := self._next_records(stream, first_line):
                yield Block(self.path, first_line, data)
                first_line += count(data, b"\n")

    def _next_records(self, stream: IO[str], line: int) -> bytes:
        try:
            text = stream.read(BLOCK_BYTES) + stream.readline()
            if self.quoted and text.count('"') % 2:
                text += _rest_of_quote(stream)
            if text and not text.endswith("\n"):
                text += "\n"
            return (text.removeprefix("\ufeff") if line == 1 else text).encode()
        except UnicodeError as error:
            place = ""
            # Bytes that could not be decoded were escaped, and fail to encode where they stand.
            if isinstance(error, UnicodeEncodeError):
                line += error.object.count("\n", 0, error.start)
                place = f", line {line}"
            raise InputError(
                f"{self.path}{place}: this is not {self.encoding} text. "
                f"Set {self.key}.encoding; Windows programs write cp1252 or utf-16."
            ) from None


def count(data: bytes, character: bytes) -> int:
    """`data.count(character)`, several times as fast."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


def _rest_of_quote(stream: IO[str]) -> str:
    """The lines up to the one that closes an open quote. A stray quote has none, hence the limit."""
    rest = io.StringIO()
    while rest.tell() < 2**20 and (line := stream.readline()):
        rest.write(line)
        if line.count('"') % 2:
            break
    return rest.getvalue()


class _Window(io.RawIOBase):
    """A range of a file's bytes, as a file."""

    def __init__(self, file: IO[bytes], window: range) -> None:
        self._file, self._left = file, len(window)
        file.seek(window.start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), self._left))
        buffer[: len(data)] = data
        self._left -= len(data)
        return len(data)
