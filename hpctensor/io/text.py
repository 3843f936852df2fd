"""Text files as bounded blocks of whole records, shared among the processes of a job."""

import codecs
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from hpctensor.errors import InputError, reading
from hpctensor.io.files import open_bytes, own_ranges, packing_of, survey
from hpctensor.parallel.communicator import Communicator

BLOCK_BYTES = 2**21
MAX_RECORD_BYTES = 2**24
"""The limit on a record of several lines, past which its quote is taken to be a stray one."""
_MOST_BLOCKS_A_ROUND = 8


@dataclass(frozen=True)
class TextBlock:
    path: Path
    first_line: int
    data: bytes
    """UTF-8, with every line ended by a line feed alone."""
    is_whole: bool = True
    """False if it ends in a record that is still open."""

    def error(self, line: int, complaint: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {complaint}")

    def after(self, line: int) -> "TextBlock":
        """The part of the block that follows a line."""
        if (skipped := line + 1 - self.first_line) <= 0:
            return self
        return TextBlock(self.path, line + 1, b"".join(self.data.split(b"\n", skipped)[skipped:]))


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    key: str
    """The tensor's key in the configuration, for messages."""
    whole_records: Callable[[bytes], int] = len
    """How many bytes of some lines make whole records. By default each line is one."""

    def blocks(self, window: range | None = None, first_line: int = 1) -> Iterator[TextBlock]:
        """The whole file, or a range of bytes that starts and ends between records."""
        for data, is_whole in self._runs(window):
            if data:
                data = _with_line_feeds(data)
                try:
                    data.decode()
                except UnicodeDecodeError as error:
                    line = first_line + data.count(b"\n", 0, error.start)
                    raise self._undecodable(f"{self.path}, line {line}") from None
                yield TextBlock(self.path, first_line, data, is_whole)
                first_line += count(data, b"\n")

    def measure(self, window: range) -> tuple[int, int]:
        """Where the last whole record in a range of lines ends, and how many lines come before that."""
        stop, lines = window.stop, 0
        for data, is_whole in self._runs(window):
            if is_whole:
                lines += count(_with_line_feeds(data), b"\n")
            else:
                stop -= len(data) * (len(data) <= MAX_RECORD_BYTES)
        return stop, lines

    def _runs(self, window: range | None) -> Iterator[tuple[bytes, bool]]:
        """Runs of whole records in UTF-8, and last any record that does not end. Undecodable bytes are kept."""
        with reading(self.path), open_bytes(self.path) as file:
            source = file if window is None else io.BufferedReader(_Window(file, window))
            stream = io.TextIOWrapper(source, self.encoding, errors="surrogateescape", newline="")
            rest, at_start = b"", window is None or window.start == 0
            while len(rest) <= MAX_RECORD_BYTES and (data := self._next_lines(stream)):
                data = data.removeprefix(codecs.BOM_UTF8) if at_start else data
                data, at_start = rest + data, False
                whole = self.whole_records(data)
                yield data[:whole], True
                rest = data[whole:]
            yield rest, False

    def _next_lines(self, stream: IO[str]) -> bytes:
        try:
            text = stream.read(BLOCK_BYTES) + stream.readline()
            if text and not text.endswith(("\n", "\r")):
                text += "\n"
            return text.encode(errors="surrogateescape")
        except UnicodeError:
            raise self._undecodable(self.path) from None

    def _undecodable(self, place: object) -> InputError:
        return InputError(
            f"{place}: this is not {self.encoding} text. "
            f"Set {self.key}.encoding; Windows programs write cp1252 or utf-16."
        )


def count(data: bytes, character: bytes) -> int:
    """`data.count(character)`, several times as fast."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


def _with_line_feeds(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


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


class Task(NamedTuple):
    file: TextFile
    take: Callable[[TextBlock], None]
    """Local work on a block, which may raise an `InputError`."""


def read_shared(tasks: Sequence[Task], comm: Communicator) -> None:
    """Has every block of every file taken by one process. Collective."""
    facts = survey([task.file.path for task in tasks], lambda path: (path.stat().st_size, packing_of(path)), comm)
    ways: dict[Callable, list[tuple[Task, int]]] = {_read_ranges: [], _read_and_deal: []}
    for task, (size, packing) in zip(tasks, facts, strict=True):
        is_divisible = not packing and codecs.lookup(task.file.encoding).name == "utf-8"
        ways[_read_ranges if is_divisible else _read_and_deal].append((task, size))
    for read, chosen in ways.items():
        if chosen:
            read([task for task, _ in chosen], [size for _, size in chosen], comm)


def _read_ranges(tasks: list[Task], sizes: list[int], comm: Communicator) -> None:
    """Each process reads a range of bytes, moved at both ends to the start of a record."""
    with comm.agreement():
        windows = {
            n: own
            if len(own) == sizes[n]
            else range(*(_next_line(tasks[n].file.path, at) for at in (own.start, own.stop)))
            for n, own in own_ranges(sizes, comm).items()
        }
    # Only the first of a process's files can start in the middle, and only the last can end there.
    first, last = min(windows, default=None), max(windows, default=None)
    measured, end, lines_before, has_moved = None, None, 0, True
    # A range may start inside a quoted cell. The process before it finds that out, and the range is measured again.
    while comm.max([int(has_moved)])[0]:
        with comm.agreement():
            if last is not None and windows[last] != measured:
                measured = windows[last]
                is_cut = measured.stop < sizes[last]
                end = (last, *(tasks[last].file.measure(measured) if is_cut else (measured.stop, 0)))
        before = [each for each in comm.allgather(end)[: comm.index] if each and each[0] == first]
        has_moved = first is not None and bool(before) and before[-1][1] != windows[first].start
        if first is not None and before:
            windows[first] = range(before[-1][1], windows[first].stop)
            lines_before = sum(lines for _, _, lines in before)
    if end:
        windows[end[0]] = range(windows[end[0]].start, end[1])
    with comm.agreement():
        for number, window in windows.items():
            for block in tasks[number].file.blocks(window, 1 + lines_before * (number == first)):
                tasks[number].take(block)


def _next_line(path: Path, offset: int) -> int:
    """The first offset from this one on at which a line starts."""
    with reading(path), path.open("rb") as stream:
        stream.seek(max(offset - 1, 0))
        while offset and (data := stream.readline(BLOCK_BYTES)) and not data.endswith(b"\n"):
            continue
        return stream.tell()


def _read_and_deal(tasks: list[Task], sizes: list[int], comm: Communicator) -> None:
    """Each file has one reader, which deals its blocks to all processes, a few in each round."""
    loads, own = [0] * comm.size, []
    for number in sorted(range(len(tasks)), key=lambda number: -sizes[number]):
        reader = loads.index(min(loads))
        loads[reader] += sizes[number]
        if reader == comm.index:
            own.append(number)
    blocks = ((number, block) for number in own for block in tasks[number].file.blocks())
    dealt, readers = 0, min(len(tasks), comm.size)
    while readers:
        with comm.agreement():
            hand = list(islice(blocks, min(comm.size // readers, _MOST_BLOCKS_A_ROUND)))
        hands = comm.allgather(len(hand))
        first = dealt + sum(hands[: comm.index])
        parcels = [hand[(process - first) % comm.size :: comm.size] for process in range(comm.size)]
        received = comm.alltoall(parcels)
        with comm.agreement():
            for parcel in received:
                for number, block in parcel:
                    tasks[number].take(block)
        dealt, readers = dealt + sum(hands), comm.size - hands.count(0)
