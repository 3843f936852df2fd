"""FROSTT text: on each line a cell's indices, then its value. It states neither its shape nor its base."""

import re
from collections.abc import Iterator
from dataclasses import replace

from hpctensor.io.tensors.header import Header, Line
from hpctensor.io.tensors.numbers import parse_entries
from hpctensor.io.text import Block

_NAME = re.compile(r"\"?(?!nan$|inf$)[^\W\d].*", re.IGNORECASE)
_VALUE_NAME = re.compile(r"(value|val|count|weight|rating)s?|data", re.IGNORECASE)


def read_header(first: Line, lines: Iterator[Line]) -> Header:
    """The first entry gives the order. A data frame may have left its column names above it, and its commas."""
    separator = next((mark for mark in ";," if _is_parted_by(mark, first)), " ")
    entry = _spaced(first, separator)
    if len(names := entry.words) > 2 and all(map(_NAME.fullmatch, names)):
        # Were the values in another column, whole ones would pass for indices.
        if not _VALUE_NAME.fullmatch(names[-1].strip('"')):
            raise first.error(
                f'this is no entry, and its last word, "{names[-1][:40]}", is not a name for values. If each line '
                "below holds indices and then a value, start this one with #. Otherwise read the file as a table."
            )
        entry = _spaced(next((line for line in lines if line.words), first), separator)
        if len(entry.words) != len(names):
            raise entry.error(f"found {len(entry.words)} fields, under {len(names)} column names. Make them agree.")
    order = len(entry.words) - 1
    parse_entries(Block(entry.path, entry.number, entry.text.encode()), order)
    return Header(f"{entry.place}: the entry", order, last_line=entry.number - 1, separator=separator)


def _is_parted_by(mark: str, line: Line) -> bool:
    fields = " ".join(line.words).split(mark)
    return len(fields) > 2 and all(len(field.split()) == 1 for field in fields)


def _spaced(line: Line, separator: str) -> Line:
    return replace(line, text=line.text.replace(separator, " "))
