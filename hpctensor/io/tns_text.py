"""The syntax of FROSTT text: on each line a cell's indices, then its value."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from xopen import xopen

from hpctensor.io.text import Block, TextFile
from hpctensor.tensor import Entries

_HEADER_WORDS = ("sptensor", "tensor", "ktensor", "matrix", "facmatrix", "%%matrixmarket")


def parse(block: Block, width: int) -> tuple[Any, list[np.ndarray]]:
    """The line number of each entry, and `width` columns of numbers."""
    return _parse_regular(block, width) or _parse_any(block, width)


def first_entry(file: TextFile) -> tuple[str, int] | None:
    """Where the first entry stands, and how many indices it has."""
    for block in file.blocks():
        if match := re.search(rb"^[ \t]*([^#\s][^#\n]*)", block.data, re.MULTILINE):
            line, words = (
                block.first_line + block.data.count(b"\n", 0, match.start()),
                match[1].decode().split(),
            )
            if words[0].lower() in _HEADER_WORDS:
                raise block.error(
                    line,
                    f'a file headed "{words[0]}" cannot be read. '
                    "Save it as FROSTT text: no header, and on each line a cell's indices, then its value.",
                )
            _parse_any(Block(block.path, line, match[1]), len(words))
            return f"{block.path}, line {line}", len(words) - 1
    return None


def _parse_regular(block: Block, width: int) -> tuple[Any, list[np.ndarray]] | None:
    """The fast way, for lines with one space or one tab between numbers, and nothing else."""
    schema = {f"{mode}": pl.Int32 for mode in range(width - 1)} | {"value": pl.Float64}
    separator = "\t" if b"\t" in block.data else " "
    with suppress(pl.exceptions.PolarsError):
        frame = pl.read_csv(block.data, has_header=False, separator=separator, quote_char=None, schema=schema)
        if not any(column.has_nulls() for column in frame):
            return range(block.first_line, block.first_line + frame.height), [c.to_numpy() for c in frame]
    return None


def _parse_any(block: Block, width: int) -> tuple[Any, list[np.ndarray]]:
    """Takes any spacing and comments, and can say what is wrong."""
    text = pl.Series([block.data.decode()]).str.split("\n").explode()
    words = text.str.replace("#.*", "").str.extract_all(r"\S+")
    is_entry = words.list.len() > 0
    words, lines = words.filter(is_entry), is_entry.arg_true().to_numpy().astype(np.int64) + block.first_line
    if len(wrong := (words.list.len() != width).arg_true()):
        raise block.error(
            lines[wrong[0]],
            f"found {len(words[wrong[0]])} fields, not {width - 1} indices and a value as at first. "
            "Correct the line, or start it with # to skip it.",
        )
    columns = []
    for position in range(width):
        column = words.list.get(position)
        numbers = column.cast(pl.Float64, strict=False)
        is_value = position == width - 1
        if len(wrong := (numbers.is_null() if is_value else (numbers % 1).ne_missing(0)).arg_true()):
            expected = "a number such as 1.5" if is_value else "a whole number"
            raise block.error(
                lines[wrong[0]],
                f'"{column[wrong[0]][:40]}" is not {expected}. '
                "A line holds indices and then a value, parted by spaces, or starts with #.",
            )
        columns.append(numbers.to_numpy())
    return lines, columns


@contextmanager
def tns_writer(path: Path, compression: Any) -> Iterator[Callable[[Entries], None]]:
    """Yields a function that appends entries, with indices from 1."""

    def append(entries: Entries) -> None:
        values = entries.values.astype(np.float64)
        if ((values == np.round(values)) & (abs(values) < 2**53)).all():
            values = values.astype(np.int64)
        columns = [*(indices.astype(np.int64) + 1 for indices in entries.coords), values]
        text = io.BytesIO()
        pl.DataFrame(columns, orient="col").write_csv(text, include_header=False, separator=" ")
        file.write(text.getvalue())

    with xopen(path, "wb", format=compression, threads=0) as file:
        yield append
