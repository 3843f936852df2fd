"""Rows directly under a header that describe its columns, with their types or their units.

A row of types or dashes (`string,int`), QIIME's `#q2:types` and Zeek's lines that start with `#` are skipped.

A row of units is refused. That is one that has words in most of the columns that go on with numbers or times, shares no
word with the next rows, and would be used. Leave it out with `where: {wavelength: {not: nm}}`. If it is data, set the
mode's `type: text`, or list the word under `missing_values`.
"""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import TypeAlias

from hpctensor.config.sources import MISSING_VALUES
from hpctensor.times import TIME_PARTS

SAMPLE_ROWS = 12
"""How many rows under a header are looked at."""
_MOST_UNIT_ROWS = 3
_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d+(?:[.,' \u00a0\u202f]\d{3})*(?:[.,]\d*)?(?:E[-+]?\d+)?", re.IGNORECASE)
_TIME = re.compile(TIME_PARTS, re.IGNORECASE)
_WORD = re.compile(r"[^\W\d]|%")
_TYPE_NAME = re.compile(
    r"<[a-z]+>|:?-{3,}:?|(u?int|float|[ifu](?=\d))\d*|(var)?char(\(\d+\))?|str(ing)?|text|character|integer|bigint|long"
    r"|double|real|decimal|number|numeric|bool(ean)?|logical|date(time)?|time(stamp)?|categorical|category|factor|object",
    re.IGNORECASE,
)

UnitRows: TypeAlias = dict[int, dict[str, str]]
"""For each line that looks like a row of units, the words that it has above numbers, by their columns' headings."""


def are_types(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1 and all(map(_TYPE_NAME.fullmatch, filter(None, cells)))


def is_number(cell: str) -> bool:
    """Whether a cell is a number under some decimal mark."""
    return bool(_NUMBER.fullmatch(cell))


def pattern_of(cells: Sequence[str]) -> str:
    """A letter for each cell: `n` for a number or a time, `w` for a word, and `-` for neither."""

    def letter(cell: str) -> str:
        if is_number(cell) or _TIME.fullmatch(cell):
            return "n"
        return "w" if cell not in MISSING_VALUES and _WORD.search(cell) else "-"

    return "".join(map(letter, cells))


def unit_rows(names: Sequence[str], rows: dict[int, list[str]]) -> UnitRows:
    """The first of some rows, given by their lines, if they have words in most columns that go on with numbers.

    A row that shares a word with the rows below it is one of them.
    """
    columns = list(zip_longest(*rows.values(), fillvalue=""))[: len(names)]
    if not rows or "w" not in pattern_of(next(iter(rows.values()))):
        return {}
    patterns = list(map(pattern_of, columns))
    numeric = [
        at for at, pattern in enumerate(patterns) if re.fullmatch(rf"[w-]{{0,{_MOST_UNIT_ROWS}}}(n-*){{2,}}", pattern)
    ]
    found: UnitRows = {}
    for row, line in enumerate(rows):
        words = {names[at]: columns[at][row] for at in numeric if patterns[at][row] == "w"}
        numbers = sum(patterns[at][row] == "n" for at in numeric)
        recurs = any(
            pattern[row] == "w" and at not in numeric and column[row] in column[row + 1 :]
            for at, (column, pattern) in enumerate(zip(columns, patterns, strict=True))
        )
        if len(words) <= numbers or recurs:
            break
        found[line] = words
    return found
