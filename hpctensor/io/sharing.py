"""Shares the reading of text files among the processes of a job."""

import codecs
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from hpctensor.io.files import own_ranges, packing_of, reading, survey
from hpctensor.io.text import BLOCK_BYTES, Block, TextFile, count
from hpctensor.parallel.communicator import Communicator

_MOST_BLOCKS_A_ROUND = 8


class Task(NamedTuple):
    file: TextFile
    take: Callable[[Block], None]
    """Local work on a block, which may raise an `InputError`."""


class _Tally(NamedTuple):
    lines: int
    quotes: int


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
    """Each process reads a range of bytes, moved on at both ends to the start of a record."""
    ranges = own_ranges(sizes, comm)
    # What lies before a byte gives its line number, and tells whether it is between quotes.
    with comm.agreement():
        own = {n: _tally(tasks[n].file, window) for n, window in ranges.items() if window.stop < sizes[n]}
    tallies = comm.allgather(own)

    def cut(number: int, offset: int, processes_before: int) -> tuple[int, int]:
        before = [tally[number] for tally in tallies[:processes_before] if number in tally]
        lines, quotes = sum(tally.lines for tally in before), sum(tally.quotes for tally in before)
        return _next_record(tasks[number].file, offset, _Tally(lines, quotes)) if offset else (0, 1)

    with comm.agreement():
        for number, window in ranges.items():
            start, line = cut(number, window.start, comm.index)
            stop, _ = cut(number, window.stop, comm.index + 1)
            for block in tasks[number].file.blocks(range(start, stop), line):
                tasks[number].take(block)


def _tally(file: TextFile, window: range) -> _Tally:
    lines = quotes = 0
    with reading(file.path), file.path.open("rb") as stream:
        stream.seek(window.start)
        for start in window[::BLOCK_BYTES]:
            data = stream.read(min(BLOCK_BYTES, window.stop - start))
            lines += count(data, b"\n")
            quotes += count(data, b'"') if file.quoted else 0
    return _Tally(lines, quotes)


def _next_record(file: TextFile, offset: int, before: _Tally) -> tuple[int, int]:
    """The offset and the line number of the first record that starts after `offset`."""
    lines, quotes = before
    with reading(file.path), file.path.open("rb") as stream:
        stream.seek(offset)
        while data := stream.readline(BLOCK_BYTES):
            quotes += data.count(b'"') if file.quoted else 0
            lines += data.endswith(b"\n")
            if data.endswith(b"\n") and quotes % 2 == 0:
                break
        return stream.tell(), lines + 1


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
