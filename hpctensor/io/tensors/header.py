"""What the first lines of a text file say about its tensor."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hpctensor.errors import InputError
from hpctensor.io.text import Block, TextFile

# A per cent sign counts only at the start, or 50% would be read as 50.
COMMENT = r"^\s*%.*|#.*|//.*"


@dataclass(frozen=True)
class Header:
    place: str
    order: int
    last_line: int = 0
    shape: tuple[int, ...] | None = None
    count: int | None = None
    """Of the entries or values that follow."""
    base: int | None = None
    dense: Literal["C", "F"] | None = None
    """The order of the values, if no indices are listed: by rows (C) or by columns (F)."""
    has_values: bool = True
    mirror: int = 0
    """If a matrix lists one triangle only, what the other is multiplied by: 1 or -1."""
    separator: str = " "

    def body(self, block: Block) -> Block:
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


def lines_of(file: TextFile) -> Iterator[Line]:
    for block in file.blocks():
        for number, data in enumerate(io.BytesIO(block.data), block.first_line):
            yield Line(file.path, number, data.decode().removesuffix("\n"))


def next_numbers(lines: Iterator[Line], after: Line, what: str, count: int | None) -> tuple[Line, tuple[int, ...]]:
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
