"""Finds the columns that a configuration names."""

import csv
import difflib
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hpctensor.errors import InputError
from hpctensor.io.text import TextFile

_SEPARATORS = ",\t;| "
_MOST_TITLE_LINES = 100


@dataclass(frozen=True)
class Header:
    last_line: int
    separator: str
    names: list[str]
    positions: dict[str, int]
    """Where each wanted column stands."""


def find_header(file: TextFile, wanted: Mapping[str, str]) -> Header:
    """The first record that names the wanted columns, under the separator that makes it do so."""
    block = next(file.blocks(), None)
    lines = block.data.decode().split("\n", _MOST_TITLE_LINES)[:_MOST_TITLE_LINES] if block else []
    plain = {_plain(column) for column in wanted}
    candidates = []
    for separator in _SEPARATORS:
        records = csv.reader((line[: 2**17] + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
        try:
            for names in records:
                found = len(plain & set(map(_plain, names)))
                # Spaces are the last resort, or a title that mentions the columns would pass for the header.
                if any(map(str.strip, names)) and (separator != " " or found == len(plain) > 1):
                    merit = found, separator != " ", len(names) > 1, -records.line_num, len(names)
                    candidates.append((merit, records.line_num, separator, names))
        except csv.Error:
            continue
    if not candidates:
        raise InputError(f"{file.path} is empty. It needs a line of column names, and a line for each event.")
    _, line, separator, names = max(candidates)
    return Header(line, separator, names, find_columns(names, wanted, f"{file.path}, line {line}"))


def find_columns(names: Sequence[str], wanted: Mapping[str, str], place: Path | str) -> dict[str, int]:
    """The position of each wanted column, which `wanted` maps to its key in the configuration."""
    positions = {}
    for column, key in wanted.items():
        exact = [at for at, name in enumerate(names) if name.strip() == column]
        matches = exact or [at for at, name in enumerate(names) if _plain(name) == _plain(column)]
        if len(matches) > 1:
            raise InputError(f'{place}: {len(matches)} columns are called "{column}". Rename all but one.')
        if not matches:
            known = {_plain(name): name.strip() for name in names}
            nearest = difflib.get_close_matches(_plain(column), known, n=1)
            listed = ", ".join(known.values())[:400]
            hint = f'The nearest is "{known[nearest[0]]}"' if nearest else f"The columns are {listed}"
            raise InputError(f'{place}: there is no column "{column}". {hint}. Correct {key}.')
        positions[column] = matches[0]
    return positions


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
