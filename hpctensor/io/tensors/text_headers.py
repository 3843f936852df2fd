"""Tells the text formats apart by their first lines, and reads what those say about the tensor.

In all of them blank lines are skipped, `#` and `//` start a comment, and so does `%` at the start of a line.

**FROSTT.** A line holds a cell's indices and then its value, parted by any white space, or throughout by commas or
semicolons. A first line of column names is skipped if the last is `value`, `val`, `count`, `weight`, `rating` or
`data`. Rows count from 0 if any index is 0. A file whose name ends in `.csv` or `.tsv` is taken for a table instead.

**Tensor Toolbox.** The first lines give a word (`sptensor`, `tensor` or `matrix`), the number of modes, their lengths
and, for an `sptensor`, the number of entries. pyttb and MATLAB count its rows from 1, and GenTen from 0. The base is
`index_base`; or else what the first line says, as in `indices-start-at-zero`; or else 0 if any index is 0, or 1 if any
equals its mode's length. If none of those applies, the file is refused.

A `tensor` lists its values with the first index changing fastest. A `matrix` is listed by rows in pyttb and GenTen, but
by columns in MATLAB, whose files are known by a space after the lengths and none after the values. If an editor may
have stripped that space, change the first word to `tensor`.

**Matrix Market.** Both `coordinate` and `array` files are read, with `real`, `integer` or `pattern` values. The other
triangle of a symmetric or skew-symmetric matrix is filled in, and such a file with entries on both sides of the
diagonal is refused. taco's `%%MatrixMarket tensor` has any number of modes.
"""

import io
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal

from hpctensor.errors import InputError
from hpctensor.io.files import format_of
from hpctensor.io.text import TextBlock, TextFile

# A per cent sign counts only at the start, or 50% would be read as 50.
COMMENT = r"^\s*%.*|#.*|//.*"
_NAME = re.compile(r"\"?(?!nan$|inf$)[^\W\d].*", re.IGNORECASE)
_VALUE_NAME = re.compile(r"(value|val|count|weight|rating)s?|data", re.IGNORECASE)
_MARKET_BANNER = re.compile(r"\s*%+\s*MatrixMarket\s+(?=matrix\b|tensor\b|vector\b)", re.IGNORECASE)
_MARKET_KINDS = re.compile(
    r"(matrix|tensor) (coordinate|array) (real|double|integer|unsigned-integer|pattern)"
    r"(?: (general|symmetric|hermitian|skew-symmetric))?"
)
_MIRRORS = {"symmetric": 1, "hermitian": 1, "skew-symmetric": -1}
_TOOLBOX_WORDS = ("sptensor", "tensor", "matrix", "facmatrix", "ktensor")
_STATED_BASES = {"": None, "indices-start-at-zero": 0, "indices-start-at-one": 1}


@dataclass(frozen=True)
class TensorHeader:
    """What the first lines of a text file say about its tensor."""

    place: str
    order: int
    last_line: int = 0
    shape: tuple[int, ...] | None = None
    count: int | None = None
    """How many entries or values follow."""
    base: int | None = None
    dense: Literal["C", "F"] | None = None
    """The order of the values, if no indices are listed: by rows (C) or by columns (F)."""
    has_values: bool = True
    mirror: int = 0
    """If a matrix lists one triangle only, what the other is multiplied by: 1 or -1."""
    separator: str = " "
    first_entry: TextBlock | None = None
    """The line from which the order was counted, if the file does not state it."""

    def body(self, block: TextBlock) -> TextBlock:
        """The part of a block that lies below the header, with white space between its numbers."""
        block = block.after(self.last_line)
        return (
            block if self.separator == " " else replace(block, data=block.data.replace(self.separator.encode(), b" "))
        )

    def check_count(self, found: int) -> None:
        if self.count is not None and found != self.count:
            what = "values" if self.dense else "entries"
            advice = "Check that the file is whole" if found < self.count else "Correct the header"
            raise InputError(
                f"{self.place}: the header promises {self.count:,} {what}, but {found:,} follow. {advice}."
            )


@dataclass(frozen=True)
class Line:
    path: Path
    number: int
    text: str

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.number}"

    @property
    def words(self) -> list[str]:
        return re.sub(COMMENT, "", self.text).split()

    def error(self, complaint: str) -> InputError:
        return InputError(f"{self.place}: {complaint}")


def _lines_of(file: TextFile) -> Iterator[Line]:
    for block in file.blocks():
        for number, data in enumerate(io.BytesIO(block.data), block.first_line):
            yield Line(file.path, number, data.decode().removesuffix("\n"))


def _next_numbers(lines: Iterator[Line], after: Line, what: str, count: int | None) -> tuple[Line, tuple[int, ...]]:
    """The next line that is not blank or a comment, and its `count` whole numbers."""
    line = next((line for line in lines if line.words), None)
    if line is None:
        raise after.error(f"the file ends before its header gives {what}. Check that it is whole.")
    try:
        numbers = [float(word) for word in line.words]
    except ValueError:
        numbers = [-1.0]
    if count not in (None, len(numbers)) or not all(number.is_integer() and number >= 0 for number in numbers):
        raise line.error(f'"{line.text.strip()[:60]}" stands where the header needs {what}. Correct it.')
    return line, tuple(map(int, numbers))


def has_header(path: Path) -> bool:
    # Any bytes are Latin-1, and the headers are ASCII.
    first = _first_line(_lines_of(TextFile(path, "latin-1", "")))
    return first is not None and _header_reader(first) is not _frostt_header


def read_header(file: TextFile) -> TensorHeader | None:
    """Gives None for a file with nothing but comments in it."""
    lines = _lines_of(file)
    if (first := _first_line(lines)) is None:
        return None
    header = _header_reader(first)(first, lines)
    if format_of(file.path) == "mtx" and not header.shape and header.order == 2:
        raise first.error(
            "this may be the sizes or an entry, since no %%MatrixMarket line comes before it. "
            "Add that line, or if the file lists only entries, end its name in .tns."
        )
    return header


def _first_line(lines: Iterator[Line]) -> Line | None:
    return next((line for line in lines if line.words or _MARKET_BANNER.match(line.text)), None)


def _header_reader(first: Line) -> Callable[[Line, Iterator[Line]], TensorHeader]:
    if _MARKET_BANNER.match(first.text):
        return _market_header
    return _toolbox_header if first.words[0].lower() in _TOOLBOX_WORDS else _frostt_header


def _frostt_header(first: Line, lines: Iterator[Line]) -> TensorHeader:
    """FROSTT text has none, so the first entry gives the order. A data frame may have left column names and commas."""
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
    example = TextBlock(entry.path, entry.number, entry.text.encode())
    return TensorHeader(f"{entry.place}: the entry", order, entry.number - 1, separator=separator, first_entry=example)


def _is_parted_by(mark: str, line: Line) -> bool:
    fields = " ".join(line.words).split(mark)
    return len(fields) > 2 and all(len(field.split()) == 1 for field in fields)


def _spaced(line: Line, separator: str) -> Line:
    return replace(line, text=line.text.replace(separator, " "))


def _market_header(banner: Line, lines: Iterator[Line]) -> TensorHeader:
    """Matrix Market has a banner, comments and the sizes, and then entries or the values of an array."""
    description = " ".join(_MARKET_BANNER.sub("", banner.text).lower().split())
    if not (match := _MARKET_KINDS.fullmatch(description)) or "array pattern" in description:
        raise banner.error(
            f'a "{description[:60]}" cannot be read. It has to be a matrix of real numbers, '
            'such as "matrix coordinate real general".'
        )
    kind, layout, field, symmetry = match.groups()
    is_listed, mirror = layout == "coordinate", _MIRRORS.get(symmetry, 0)
    what = "the rows, columns and entries" if is_listed else "the rows and columns"
    # A tensor, which is taco's extension, has any number of lengths.
    line, numbers = _next_numbers(lines, banner, what, 2 + is_listed if kind == "matrix" else None)
    shape = numbers[:-1] if is_listed else numbers
    if mirror and (len(shape) != 2 or shape[0] != shape[1]):
        raise line.error(f"a {symmetry} matrix has to be square. Correct the sizes, or the first line.")
    if is_listed:
        return TensorHeader(
            line.place, len(shape), line.number, shape, numbers[-1], 1, None, field != "pattern", mirror
        )
    count = shape[0] * (shape[0] + mirror) // 2 if mirror else math.prod(shape)
    return TensorHeader(line.place, len(shape), line.number, shape, count, 1, "F", mirror=mirror)


def _toolbox_header(first: Line, lines: Iterator[Line]) -> TensorHeader:
    """The MATLAB Tensor Toolbox, pyttb and GenTen write a word, the order, the shape, and then the data."""
    word, _, statement = " ".join(first.words).lower().partition(" ")
    if word == "ktensor":
        raise InputError(f"{first.path} is a fitted model, not a tensor. Name the data that it was fitted to.")
    if statement not in _STATED_BASES:
        raise first.error(f"only indices-start-at-zero or indices-start-at-one may follow {word}. Correct the line.")
    base = _STATED_BASES[statement]
    line, (order,) = _next_numbers(lines, first, "the number of modes", 1)
    line, shape = _next_numbers(lines, line, f"the lengths of {order} modes", order)
    if word == "sptensor":
        last, (count,) = _next_numbers(lines, line, "the number of entries", 1)
        return TensorHeader(line.place, order, last.number, shape, count, base)
    by_columns = word == "tensor" or _is_from_matlab(line, lines)
    return TensorHeader(line.place, order, line.number, shape, math.prod(shape), base, "F" if by_columns else "C")


def _is_from_matlab(shape: Line, lines: Iterator[Line]) -> bool:
    """MATLAB writes a matrix by columns and the others by rows, under the same header but for one space.

    It alone ends the shape in a space, and then puts one value on a line, with no space after it.
    """
    values = islice((line for line in lines if line.words), 100)
    return shape.text.endswith(" ") and all(len(line.words) == 1 and not line.text.endswith(" ") for line in values)
