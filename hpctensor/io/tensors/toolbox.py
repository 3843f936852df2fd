"""The text of the MATLAB Tensor Toolbox, pyttb and GenTen: a word, the order, the shape, and then the data."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import IO

from hpctensor.errors import InputError
from hpctensor.io.tensors.header import Header, Line, next_numbers
from hpctensor.io.tensors.numbers import write_lines
from hpctensor.io.tensors.spool import Spool

WORDS = ("sptensor", "tensor", "matrix", "facmatrix", "ktensor")
_STATED_BASES = {"": None, "indices-start-at-zero": 0, "indices-start-at-one": 1}


def read_header(first: Line, lines: Iterator[Line]) -> Header:
    word, _, statement = " ".join(first.words).lower().partition(" ")
    if word == "ktensor":
        raise InputError(f"{first.path} is a fitted model, not a tensor. Name the data that it was fitted to.")
    if statement not in _STATED_BASES:
        raise first.error(f"only indices-start-at-zero or indices-start-at-one may follow {word}. Correct the line.")
    base = _STATED_BASES[statement]
    line, (order,) = next_numbers(lines, first, "the number of modes", 1)
    line, shape = next_numbers(lines, line, f"the lengths of {order} modes", order)
    if word == "sptensor":
        last, (count,) = next_numbers(lines, line, "the number of entries", 1)
        return Header(line.place, order, last.number, shape, count, base)
    by_columns = word == "tensor" or _is_from_matlab(line, lines)
    return Header(line.place, order, line.number, shape, math.prod(shape), base, "F" if by_columns else "C")


def _is_from_matlab(shape: Line, lines: Iterator[Line]) -> bool:
    """MATLAB writes a matrix by columns and the others by rows, under the same header but for one space.

    It alone ends the shape in a space, and then puts one value on a line, with no space after it.
    """
    values = islice((line for line in lines if line.words), 100)
    return shape.text.endswith(" ") and all(len(line.words) == 1 and not line.text.endswith(" ") for line in values)


def write(file: IO[bytes], spool: Spool) -> None:
    # GenTen counts from 0 unless it is told, and the others count from 1 and look only at the first word.
    shape = " ".join(map(str, spool.shape))
    file.write(f"sptensor indices-start-at-one\n{len(spool.shape)}\n{shape}\n{spool.count}\n".encode())
    for entries in spool:
        write_lines(file, entries)
