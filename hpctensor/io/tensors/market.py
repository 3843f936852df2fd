"""Matrix Market text: a banner, comments, the sizes, and then entries or the values of an array."""

import math
import re
from collections.abc import Iterator
from typing import IO

from hpctensor.io.tensors.header import Header, Line, next_numbers
from hpctensor.io.tensors.numbers import write_lines
from hpctensor.io.tensors.spool import Spool

BANNER = re.compile(r"\s*%+\s*MatrixMarket\s+(?=matrix\b|tensor\b|vector\b)", re.IGNORECASE)
_KINDS = re.compile(
    r"(matrix|tensor) (coordinate|array) (real|double|integer|unsigned-integer|pattern)"
    r"(?: (general|symmetric|hermitian|skew-symmetric))?"
)
_MIRRORS = {"symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


def read_header(banner: Line, lines: Iterator[Line]) -> Header:
    description = " ".join(BANNER.sub("", banner.text).lower().split())
    if not (match := _KINDS.fullmatch(description)) or "array pattern" in description:
        raise banner.error(
            f'a "{description[:60]}" cannot be read. It has to be a matrix of real numbers, '
            'such as "matrix coordinate real general".'
        )
    kind, layout, field, symmetry = match.groups()
    is_listed, mirror = layout == "coordinate", _MIRRORS.get(symmetry, 0)
    what = "the rows, columns and entries" if is_listed else "the rows and columns"
    # A tensor, which is taco's extension, has any number of lengths.
    line, numbers = next_numbers(lines, banner, what, 2 + is_listed if kind == "matrix" else None)
    shape = numbers[:-1] if is_listed else numbers
    if mirror and (len(shape) != 2 or shape[0] != shape[1]):
        raise line.error(f"a {symmetry} matrix has to be square. Correct the sizes, or the first line.")
    if is_listed:
        return Header(line.place, len(shape), line.number, shape, numbers[-1], 1, None, field != "pattern", mirror)
    count = shape[0] * (shape[0] + mirror) // 2 if mirror else math.prod(shape)
    return Header(line.place, len(shape), line.number, shape, count, 1, "F", mirror=mirror)


def write(file: IO[bytes], spool: Spool) -> None:
    rows, columns = spool.shape
    file.write(f"%%MatrixMarket matrix coordinate real general\n{rows} {columns} {spool.count}\n".encode())
    for entries in spool:
        write_lines(file, entries)
