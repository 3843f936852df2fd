"""Reads the columns of a table in the way that one tensor's keys ask."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.bin_keys import Spelling
from hpctensor.io.sources import Source
from hpctensor.io.tables.grids import on_clock
from hpctensor.io.tables.numbers import read_numbers
from hpctensor.io.tables.table import Table
from hpctensor.io.tables.times import read_times


@dataclass(frozen=True)
class Columns:
    """Its methods are collective."""

    table: Table
    source: Source
    key: str

    def numbers(self, column: str) -> np.ndarray:
        if (how := ("numbers", column, self.source.decimal)) not in self.table.parsed:
            self.table.parsed[how] = read_numbers(self.table, column, self.source.decimal, self.key)
        return self.table.parsed[how]

    def times(self, column: str, spelling: Spelling, own_key: str, implied: str | None = None) -> np.ndarray:
        """A column is spelt one way, so a format or a unit given for one of its uses serves the others."""
        others = [mode for mode in self.source.table_modes.values() if column in mode.own_columns]
        uses = [spelling, *others, (self.source.where or {}).get(column, spelling)]
        spelling = next((use for use in uses if use.is_spelt), Spelling(format=implied))
        if spelling.is_spelt and self.table.columns[column].dtype.is_temporal():
            word = "unit" if spelling.unit else "format"
            raise InputError(
                f"{own_key}.{word} has no effect, since {self.table.name} stores {column} as times. Remove it."
            )
        zone = self.source.timezone
        if (how := ("times", column, spelling.format, spelling.unit, spelling.origin, zone)) not in self.table.parsed:
            numbers = self.numbers(column) if spelling.unit else None
            self.table.parsed[how] = read_times(self.table, column, spelling, numbers, zone, self.key, own_key)
        return self.table.parsed[how]

    def limit(self, limit: float | datetime | None, own_key: str) -> Any:
        """In the type of a column, and on its clock."""
        return on_clock(limit, self.source.timezone, own_key)
