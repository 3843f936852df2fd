"""Finds the columns that a configuration names among those of a file."""

import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from hpctensor.errors import InputError


@dataclass(frozen=True)
class Positions:
    """Where the wanted columns stand in one file."""

    columns: dict[str, int]
    across: dict[str, int]
    nested: frozenset[int]
    """Those that may hold lists and objects."""

    @property
    def all(self) -> list[int]:
        return sorted({*self.columns.values(), *self.across.values()})


@dataclass(frozen=True)
class Selection:
    """Columns, each with the key of the configuration that names it."""

    columns: Mapping[str, str]
    across: Mapping[str, str] = field(default_factory=dict)
    rest: str | None = None
    """The key that asks for all other columns, if one does."""
    nested: Collection[str] = ()
    """The columns that only expressions read, and that may therefore hold lists and objects."""

    @property
    def sought(self) -> set[str]:
        """The columns that are asked for by name, each as `plain` gives it."""
        return {plain(column) for column in (*self.columns, *self.across)}

    def find(self, names: Sequence[str], place: Path | str) -> Positions:
        columns = _find(names, self.columns, place)
        nested = frozenset(at for column, at in columns.items() if column in self.nested)
        nested -= {at for column, at in columns.items() if column not in self.nested}
        if not self.rest:
            return Positions(columns, _find(names, self.across, place), nested)
        rest = {name.strip(): self.rest for at, name in enumerate(names) if name.strip() and at not in columns.values()}
        if not rest:
            raise InputError(f"{place}: no column is left for {self.rest}. Check the file's header.")
        return Positions(columns, _find(names, rest, place), nested)


@lru_cache(maxsize=2**16)
def plain(name: str) -> str:
    """A column's name without what people vary: case, stray spaces, and underscores for spaces."""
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
