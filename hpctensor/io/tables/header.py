"""Finds the columns that a configuration names."""

import csv
import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpctensor.errors import InputError
from hpctensor.io.text import TextFile

_SEPARATORS = ",\t;| "
_MOST_TITLE_LINES = 100


@dataclass(frozen=True)
class Chosen:
    """Where the wanted columns stand in one file."""

    columns: dict[str, int]
    across: dict[str, int]

    @property
    def positions(self) -> list[int]:
        return sorted({*self.columns.values(), *self.across.values()})


@dataclass(frozen=True)
class Wanted:
    """Columns, each with the key of the configuration that names it."""

    columns: Mapping[str, str]
    across: Mapping[str, str] = field(default_factory=dict)
    rest: str | None = None
    """The key that asks for all other columns, if one does."""

    def find(self, names: Sequence[str], place: Path | str) -> Chosen:
        columns = _find(names, self.columns, place)
        if not self.rest:
            return Chosen(columns, _find(names, self.across, place))
        rest = {name.strip(): self.rest for at, name in enumerate(names) if name.strip() and at not in columns.values()}
        if not rest:
            raise InputError(f"{place}: no column is left for {self.rest}. Check the file's header.")
        return Chosen(columns, _find(names, rest, place))


@dataclass(frozen=True)
class Header:
    last_line: int
    separator: str
    names: list[str]
    chosen: Chosen


def find_header(file: TextFile, wanted: Wanted) -> Header:
    """The first record that names the wanted columns, under the separator that makes it do so."""
    block = next(file.blocks(), None)
    lines = block.data.decode().split("\n", _MOST_TITLE_LINES)[:_MOST_TITLE_LINES] if block else []
    sought = {plain(column) for column in (*wanted.columns, *wanted.across)}
    candidates = []
    for separator in _SEPARATORS:
        records = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
        try:
            for names in records:
                found, is_split = len(sought & set(map(plain, names))), sum(map(bool, map(str.strip, names))) > 1
                # Spaces are the last resort, or a title that mentions the columns would pass for the header.
                if any(map(str.strip, names)) and (separator != " " or (found == len(sought) and is_split)):
                    merit = found, separator != " ", is_split, -records.line_num, len(names)
                    candidates.append((merit, records.line_num, separator, names))
                    if found == len(sought) and is_split:
                        break
        except csv.Error:
            continue
    if not candidates:
        raise InputError(f"{file.path} is empty. It needs a line of column names, and a line for each event.")
    _, line, separator, names = max(candidates)
    return Header(line, separator, names, wanted.find(names, f"{file.path}, line {line}"))


def plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _find(names: Sequence[str], wanted: Mapping[str, str], place: Path | str) -> dict[str, int]:
    alike = defaultdict(list)
    for at, name in enumerate(names):
        alike[plain(name)].append(at)
    positions = {}
    for column, key in wanted.items():
        matches = alike.get(plain(column), [])
        matches = [at for at in matches if names[at].strip() == column] or matches
        if len(matches) > 1:
            raise InputError(f'{place}: {len(matches)} columns are called "{column}". Rename all but one.')
        if not matches:
            nearest = difflib.get_close_matches(plain(column), alike, n=1)
            listed = ", ".join(map(str.strip, names))[:400]
            hint = f'The nearest is "{names[alike[nearest[0]][0]].strip()}"' if nearest else f"The columns are {listed}"
            raise InputError(f'{place}: there is no column "{column}". {hint}. Correct {key}.')
        positions[column] = matches[0]
    return positions
