"""The columns that a run needs from a table, with each process holding its share of the rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from hpctensor.errors import InputError
from hpctensor.parallel.communicator import Communicator

HEADING, VALUE = "heading", "value"


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, pl.Series]
    """An empty cell is null."""
    locate: Callable[[str, int], str]
    """Where the cell of a column and a row stands, in words."""
    comm: Communicator
    has_semicolons: bool = False
    way_out: str = "leave its row out with `where`"
    """How to do without a cell that cannot be read."""
    needed: np.ndarray | bool = True
    """The rows in which a mistake matters."""
    parsed: dict[tuple[Any, ...], np.ndarray] = field(default_factory=dict)
    """Columns as times or numbers, kept for the other modes and tensors that use them."""

    def needing(self, rows: np.ndarray) -> "Table":
        return replace(self, needed=rows & self.needed, parsed={})

    def refuse(self, column: str, is_wrong: pl.Series | np.ndarray, complaint: str) -> None:
        """Raises an error that shows the first wrong cell, if any process has one. Collective."""
        with self.comm.agreement():
            if (wrong := np.asarray(is_wrong, bool) & self.needed).any():
                row = int(wrong.argmax())
                raise InputError(f'{self.locate(column, row)} "{str(self.columns[column][row])[:60]}" {complaint}')


class Stack(NamedTuple):
    """The columns of a wide table that `across` names, laid end to end."""

    headings: Table
    """Their names, in the column `HEADING`. Every process holds them all."""
    cells: Table
    """Their cells, in the column `VALUE`."""
    row_of_cell: np.ndarray
    heading_of_cell: np.ndarray
