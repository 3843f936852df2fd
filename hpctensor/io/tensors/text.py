"""Reads the numbers below a text file's header, as a list of entries or as every cell's value in turn."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.files import survey
from hpctensor.io.reading import NUMBER_BYTES, Reading, check_length, mode_names
from hpctensor.io.tensors.arrays import checked_modes, dense_entries, index_axes
from hpctensor.io.tensors.text_headers import COMMENT, TensorHeader, read_header
from hpctensor.io.text import Task, TextBlock, TextFile
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import MAX_ROWS, Entries


def text_reader(
    key: str, source: Source, paths: list[Path], comm: Communicator
) -> tuple[list[Task], Callable[[], Reading]]:
    """Gives the text to be read, and what to call after that. Every process makes the call."""
    files = {path: TextFile(path, source.encoding or "utf-8", key) for path in paths}
    found = zip(paths, survey(paths, lambda path: _checked_header(files[path]), comm), strict=True)
    headers = {path: header for path, header in found if header}
    if not headers:
        raise InputError(f"{paths[0]} is empty. It needs a line for each nonzero: indices, then a value.")
    for path, header in headers.items():
        if header.shape and len(paths) > 1:
            raise InputError(f"{path} is a whole tensor, but {key}.path names more files. Name one.")
        if header.shape and source.shape:
            raise InputError(f"{key}.shape has no effect on {path}, which states its own. Remove it.")
    first = next(iter(headers.values()))
    reader = (DenseReader if first.dense else CoordinateReader)(first, key, source, comm)

    def task(path: Path) -> Task:
        return Task(files[path], lambda block: reader.take(headers[path].body(block)))

    return list(map(task, headers)), reader.finish


def _checked_header(file: TextFile) -> TensorHeader | None:
    """Refuses a first line that is no entry, before its number of words is taken for the order."""
    header = read_header(file)
    if header and header.first_entry:
        parse_entries(header.first_entry, header.order)
    return header


class CoordinateReader:
    """Reads files that together list one tensor: have it `take` their blocks, then `finish`. Collective."""

    def __init__(self, header: TensorHeader, key: str, source: Source, comm: Communicator) -> None:
        self._header = header
        self._key = key
        self._source = source
        self._comm = comm
        self._modes = mode_names(source.modes, header.order, header.place, key)
        if source.shape and len(source.shape) != header.order:
            raise InputError(f"{header.place} has {header.order} modes, but {key}.shape has {len(source.shape)}.")
        if header.shape:
            checked_modes(header.shape, header.place, key, source, comm)
        self._stated_base = header.base if source.index_base is None else source.index_base
        self._chunks: list[Entries] = []
        self._zero = ""  # where an index 0 stands
        self._largest = [(-1, "")] * header.order  # each mode's index, and where it stands

    def take(self, block: TextBlock) -> None:
        lines, entries = parse_entries(block, self._header.order, self._header.has_values)
        if not entries:
            return
        least = self._stated_base or 0
        for number, (mode, indices) in enumerate(zip(self._modes, entries.coords, strict=True)):
            low, high = indices.argmin(), indices.argmax()
            if indices[low] < least or indices[high] > MAX_ROWS:
                at = low if indices[low] < least else high
                advice = f"set {self._key}.index_base to 0" if indices[at] == 0 else "number the rows afresh"
                raise block.error(
                    lines[at],
                    f"index {indices[at]:.0f} of {mode} is outside {least} to {MAX_ROWS}. Correct it, or {advice}.",
                )
            if indices[low] == 0 and not self._zero:
                self._zero = f"{block.path}, line {lines[low]}"
            if indices[high] > self._largest[number][0]:
                self._largest[number] = int(indices[high]), f"{block.path}, line {lines[high]}"
        self._chunks.append(entries.narrowed())

    def finish(self) -> Reading:
        comm, header, source = self._comm, self._header, self._source
        header.check_count(int(comm.sum([sum(map(len, self._chunks))])[0]))
        largest = [max(found, key=lambda each: each[0]) for found in zip(*comm.allgather(self._largest), strict=True)]
        zero = next(filter(None, comm.allgather(self._zero)), "")
        base = self._base(zero, [index for index, _ in largest])
        declared = header.shape or source.shape
        modes = dict(zip(self._modes, declared or [index + 1 - base for index, _ in largest], strict=True))
        with comm.agreement():
            for (mode, rows), (index, place) in zip(modes.items(), largest, strict=True):
                found = f"{place}: index {index} of {mode}"
                if index >= rows + base:
                    why = f" ({zero} has an index 0)" if zero and self._stated_base is None else ""
                    keys = f"the header or {self._key}." if header.shape else f"{self._key}.shape or "
                    raise InputError(
                        f"{found} is outside {base} to {rows + base - 1}{why}. Correct it, or {keys}index_base."
                    )
                cause = f"{self._key}.shape" if source.shape else found
                check_length(
                    rows, NUMBER_BYTES, cause, "Correct it, or number the rows without gaps.", comm, spread=True
                )
        for chunk in self._chunks:
            for indices in chunk.coords:
                indices -= base
        if header.mirror:
            _check_one_triangle(self._chunks, header, comm)
            self._chunks += [_mirrored(chunk, header.mirror) for chunk in self._chunks]
        return Reading(index_axes(modes, base, self._comm, bool(declared)), self._chunks, source.absent or "zero")

    def _base(self, zero: str, largest: list[int]) -> int:
        if self._stated_base is not None:
            return self._stated_base
        shape = self._header.shape
        if not zero and shape and self._header.count and np.less(largest, shape).all():
            raise InputError(
                f"{self._header.place}: no index is 0 or the length of its mode, so rows may count from either 0 or 1. "
                f"Set {self._key}.index_base: 1 if pyttb or MATLAB wrote the file, and 0 if GenTen did."
            )
        return 0 if zero else 1


class DenseReader:
    """Reads one file: have it `take` the blocks, then `finish`. Collective.

    A value's cell depends on how many come before it, which is known only when all blocks have been read.
    """

    def __init__(self, header: TensorHeader, key: str, source: Source, comm: Communicator) -> None:
        self._header = header
        self._source = source
        self._comm = comm
        self._modes = checked_modes(header.shape or (), header.place, key, source, comm)
        self._values: dict[int, np.ndarray] = {}  # by the first line of their block

    def take(self, block: TextBlock) -> None:
        if len(values := _parse_values(block)):
            self._values[block.first_line] = values

    def finish(self) -> Reading:
        header, source = self._header, self._source
        own = [(line, len(values)) for line, values in self._values.items()]
        counts = dict(sorted(pair for pairs in self._comm.allgather(own) for pair in pairs))
        header.check_count(sum(counts.values()))
        starts = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
        chunks = [chunk for line, _ in own for chunk in self._entries(self._values.pop(line), starts[line])]
        base = next(base for base in (source.index_base, header.base, 1) if base is not None)
        return Reading(index_axes(self._modes, base, self._comm), chunks, source.absent or "zero")

    def _entries(self, values: np.ndarray, start: int) -> list[Entries]:
        shape, sign = list(self._modes.values()), self._header.mirror
        if sign:
            entries = _triangle_entries(values, start, shape[0], sign)
        else:
            entries = dense_entries(values, start, shape, self._header.dense or "F")
        entries = (entries if self._source.absent == "missing" else entries[entries.values != 0]).narrowed()
        return [entries, _mirrored(entries, sign)] if sign else [entries]


def _mirrored(entries: Entries, sign: int) -> Entries:
    """The entries on the other side of the diagonal."""
    others = entries[np.not_equal(*entries.coords)]
    return Entries(others.coords[::-1], sign * others.values)


def _check_one_triangle(chunks: Sequence[Entries], header: TensorHeader, comm: Communicator) -> None:
    """Mirroring a matrix that is listed in full would double it. Collective."""
    sides = [any(side(*chunk.coords).any() for chunk in chunks) for side in (np.less, np.greater)]
    if comm.max(list(map(int, sides))).all():
        raise InputError(
            f"{header.place}: the matrix is called symmetric, but has entries on both sides of the diagonal. "
            'List one side, or end the first line in "general".'
        )


def _triangle_entries(values: np.ndarray, start: int, rows: int, sign: int) -> Entries:
    """Consecutive cells of a lower triangle that is stored by columns. A skew one leaves out its diagonal."""
    lengths = np.arange(rows, 0, -1) - (sign < 0)
    starts, positions = np.cumsum(lengths) - lengths, np.arange(start, start + len(values))
    columns = np.searchsorted(starts, positions, "right") - 1
    return Entries((positions - starts[columns] + columns + (sign < 0), columns), values)


def parse_entries(block: TextBlock, order: int, has_values: bool = True) -> tuple[Any, Entries]:
    """The line number of each entry, and the entries with their indices as written. With no values, each is 1."""
    lines, columns = _parse_regular(block, order, has_values) or _parse_any(block, order, has_values)
    values = _finite(columns[order], lines, block) if has_values else np.ones(len(lines))
    return lines, Entries(tuple(columns[:order]), values)


def count_fields(block: TextBlock) -> int:
    """Those of the first line that is not blank or a comment, or 0."""
    return next(iter(_words(block)[1].list.len()), 0)


def _parse_values(block: TextBlock) -> np.ndarray:
    """All the numbers, however many stand on a line."""
    if regular := _parse_regular(block, 0, True):
        lines, (values,) = regular
    else:
        lines, words = _words(block)
        lines = np.repeat(lines, words.list.len().to_numpy())
        values = _cast(words.explode(), lines, block, False, "Only values may follow the header.")
    return _finite(values, lines, block)


def _parse_regular(block: TextBlock, order: int, has_values: bool) -> tuple[Any, list[np.ndarray]] | None:
    """The fast way, for lines with one space or one tab between numbers, and nothing else."""
    schema = {f"{mode}": pl.Int32 for mode in range(order)} | ({"value": pl.Float64} if has_values else {})
    separator = "\t" if b"\t" in block.data else " "
    with suppress(pl.exceptions.PolarsError):
        frame = pl.read_csv(block.data, has_header=False, separator=separator, quote_char=None, schema=schema)
        if not any(column.has_nulls() for column in frame):
            return range(block.first_line, block.first_line + frame.height), [c.to_numpy() for c in frame]
    return None


def _parse_any(block: TextBlock, order: int, has_values: bool) -> tuple[Any, list[np.ndarray]]:
    """Takes any spacing and comments, and can say what is wrong."""
    lines, words = _words(block)
    if len(wrong := (words.list.len() != order + has_values).arg_true()):
        raise block.error(
            lines[wrong[0]],
            f"found {len(words[wrong[0]])} fields, not {order} indices{' and a value' * has_values}. "
            "Correct the line, or start it with # to skip it.",
        )
    advice = "A line holds indices and then a value, parted by spaces, or starts with #."
    return lines, [_cast(words.list.get(at), lines, block, at < order, advice) for at in range(order + has_values)]


def _words(block: TextBlock) -> tuple[np.ndarray, pl.Series]:
    """The numbers of the lines that are not blank or comments, and a list of words for each."""
    text = pl.Series([block.data.decode()]).str.split("\n").explode()
    words = text.str.replace(COMMENT, "").str.extract_all(r"\S+")
    is_used = words.list.len() > 0
    return is_used.arg_true().to_numpy().astype(np.int64) + block.first_line, words.filter(is_used)


def _cast(words: pl.Series, lines: np.ndarray, block: TextBlock, whole: bool, advice: str) -> np.ndarray:
    numbers = words.cast(pl.Float64, strict=False)
    if len(wrong := ((numbers % 1).ne_missing(0) if whole else numbers.is_null()).arg_true()):
        expected = "a whole number" if whole else "a number such as 1.5"
        raise block.error(lines[wrong[0]], f'"{words[wrong[0]][:40]}" is not {expected}. {advice}')
    return numbers.to_numpy()


def _finite(values: np.ndarray, lines: Any, block: TextBlock) -> np.ndarray:
    if (infinite := np.isinf(values)).any():
        complaint = "the value is infinite. Correct it, or write nan for a missing cell."
        raise block.error(lines[infinite.argmax()], complaint)
    return values
