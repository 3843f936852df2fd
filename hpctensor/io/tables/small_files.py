"""Delimited files that start alike are read as one, since a call to Polars costs more than a small file's rows."""

import codecs
import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from hpctensor.errors import InputError
from hpctensor.io import text
from hpctensor.io.tables.delimited import Header
from hpctensor.io.tables.first_rows import are_types, pattern_of
from hpctensor.io.text import TextBlock

_FIRST_BYTES = 2**13


class KnownHeaders:
    """Headers that are simply the first line of a file in UTF-8, by that line."""

    def __init__(self) -> None:
        self._headers: dict[bytes, Header] = {}
        self._patterns: set[tuple[bytes, str]] = set()
        """Each first line, with the patterns of numbers and words that ordinary rows under it have had."""

    def learn(self, path: Path, header: Header) -> None:
        is_plain = header.last_line == 1 and not (header.types or header.units or header.is_zeek)
        if is_plain and header.dialect.quotes is not False and header.dialect.separator != " ":
            first, second = _first_lines(path)
            names = _plain_cells(first.removeprefix(codecs.BOM_UTF8), header.dialect.separator)
            if names == header.names and sum(map(bool, names)) > 1:
                self._headers[first] = header
                self._patterns.add((first, pattern_of(_plain_cells(second, header.dialect.separator))))

    def find(self, path: Path) -> Header | None:
        """What `find_header` would give, if the first line is known and the second is an ordinary row."""
        if not self._headers:
            return None
        first, second = _first_lines(path)
        if (header := self._headers.get(first)) is None or not second:
            return header
        cells = _plain_cells(second, header.dialect.separator)
        is_row = len(cells) == len(header.names) and any(cells) and cells != header.names and not are_types(cells)
        return header if is_row and (first, pattern_of(cells)) in self._patterns else None


class FilePart(NamedTuple):
    """Some rows of one file."""

    path: Path
    place: str
    numbers: Sequence[int] | np.ndarray


class JoinedBlocks:
    """Collects blocks that have the same header, and has `take` called with their columns once they fill one."""

    def __init__(self, take: Callable[[Header, dict[int, pl.Series], list[FilePart]], None]) -> None:
        self._take = take
        self._header: Header | None = None
        self._blocks: list[TextBlock] = []
        self._size = 0

    def add(self, header: Header, block: TextBlock) -> None:
        size = len(block.data)
        # A quote that is left open must not be closed by the next file.
        is_alone = not block.is_whole or header.positions.across or 2 * size > text.BLOCK_BYTES
        if is_alone or header != self._header:
            self.flush()
        self._header = header
        self._blocks.append(block.after(header.last_line))
        self._size += size
        if is_alone or self._size >= text.BLOCK_BYTES:
            self.flush()

    def flush(self) -> None:
        header, blocks = self._header, self._blocks
        self._blocks, self._size = [], 0
        if header is None or not blocks:
            return
        first = header.last_line + 1
        try:
            lines, columns = header.parse(TextBlock(blocks[0].path, first, b"".join(each.data for each in blocks)))
        except InputError:
            # Alone, the block at fault names its own file and line.
            for block in blocks:
                header.parse(block)
            raise
        starts = np.cumsum([first, *(block.data.count(b"\n") for block in blocks[:-1])])
        edges = [*np.searchsorted(lines, starts).tolist(), len(lines)]
        lines += np.repeat([block.first_line for block in blocks] - starts, np.diff(edges))
        parts = zip(blocks, pairwise(edges), strict=True)
        self._take(
            header, columns, [FilePart(block.path, f"{block.path}, line", lines[a:b]) for block, (a, b) in parts]
        )


def _first_lines(path: Path) -> tuple[bytes, bytes]:
    with path.open("rb", _FIRST_BYTES) as file:
        return file.readline(_FIRST_BYTES), file.readline(_FIRST_BYTES)


def _plain_cells(line: bytes, separator: str) -> list[str]:
    """The cells of a whole line in which quotes do nothing but enclose cells. Any other line has none."""
    cell, row = _patterns(separator)
    if not (match := row.fullmatch(line.decode(errors="replace"))):
        return []
    return [found.strip('"').strip() for found in cell.findall(match[1] + separator)]


@cache
def _patterns(separator: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    edge = re.escape(separator)
    cell = rf'"[^"\r\n]*"|[^"\r\n{edge}]*'
    return re.compile(f"({cell}){edge}"), re.compile(rf"((?:(?:{cell}){edge})*(?:{cell}))\r?\n")
