"""Puts a table together from the pieces that this process has read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from hpctensor.io.tables.header import Chosen, plain
from hpctensor.io.tables.table import HEADING, VALUE, Stack, Table
from hpctensor.parallel.communicator import Communicator

_EMPTY_CELLS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", r"\N"]


@dataclass(frozen=True)
class Piece:
    """Some rows of one file."""

    place: str
    numbers: Sequence[int] | np.ndarray
    """Of the lines or rows, for messages."""
    columns: dict[str, pl.Series]
    headings: list[str]
    stacked: list[pl.Series]
    """The cells under the headings, column after column, as one series or none."""

    @staticmethod
    def of(place: str, numbers: Sequence[int] | np.ndarray, chosen: Chosen, cells: Mapping[int, pl.Series]) -> "Piece":
        """`cells` holds the chosen columns by their position."""
        columns = {column: _tidy(cells[position]) for column, position in chosen.columns.items()}
        wide = [cells[position] for position in chosen.across.values()]
        stacked = [_tidy(_joined(wide, {column.dtype for column in wide}).rechunk())] if wide else []
        return Piece(place, numbers, columns, list(chosen.across), stacked)


def table_of(name: str, pieces: list[Piece], wanted: Sequence[str], has_semicolons: bool, comm: Communicator) -> Table:
    """Uses up the pieces' columns, to save memory. Collective."""

    def locate(column: str, row: int) -> str:
        for piece in pieces:
            if row < len(piece.numbers):
                break
            row -= len(piece.numbers)
        return f"{piece.place} {piece.numbers[row]}: {column}"

    columns = {column: _column([piece.columns.pop(column) for piece in pieces], comm) for column in wanted}
    return Table(name, columns, locate, comm, has_semicolons)


def stack_of(table: Table, pieces: list[Piece]) -> Stack:
    """Collective."""
    comm, headings = table.comm, _number_headings(pieces, table.comm)
    first_spellings = {number: name for name, number in reversed(headings.items())}
    titles = pl.Series([first_spellings[number] for number in sorted(first_spellings)], dtype=pl.String)
    rows, columns, first = [np.zeros(0, np.uint32)], [np.zeros(0, np.uint32)], 0
    for piece in pieces:
        height = len(piece.numbers)
        rows.append(np.tile(np.arange(first, first + height, dtype=np.uint32), len(piece.headings)))
        columns.append(np.repeat(np.array([headings[name] for name in piece.headings], np.uint32), height))
        first += height
    row_of, heading_of = np.concatenate(rows), np.concatenate(columns)

    def locate(_: str, cell: int) -> str:
        return table.locate(titles[int(heading_of[cell])], int(row_of[cell]))

    cells = _column([piece.stacked.pop() for piece in pieces], comm)
    wide = replace(table, way_out="leave its column out of `across` (after rest, with `except`)")
    return Stack(
        replace(wide, columns={HEADING: titles}, locate=lambda *_: f"{table.name}: the heading", parsed={}),
        replace(wide, columns={VALUE: cells}, locate=locate, parsed={}),
        row_of,
        heading_of,
    )


def _number_headings(pieces: list[Piece], comm: Communicator) -> dict[str, int]:
    """Numbers the headings of all files in order. A later file may spell one in another letter case."""
    own = {piece.place: piece.headings for piece in pieces}
    files = {place: headings for part in comm.allgather(own) for place, headings in part.items()}
    numbers: dict[str, int] = {}
    count = 0
    for _, headings in sorted(files.items()):
        present = set(headings)
        earlier = {plain(name): number for name, number in numbers.items() if name not in present}
        for name in headings:
            if name not in numbers:
                numbers[name] = earlier.get(plain(name), count)
                count += numbers[name] == count
    return numbers


def _column(parts: list[pl.Series], comm: Communicator) -> pl.Series:
    return _joined(parts, set().union(*comm.allgather({part.dtype for part in parts})))


def _joined(parts: list[pl.Series], types: set[pl.DataType]) -> pl.Series:
    """A column keeps its type where all its parts agree on it, and is text otherwise."""
    dtype = types.pop() if len(types) == 1 else pl.String
    return pl.concat([pl.Series(dtype=dtype), *(part if part.dtype == dtype else part.cast(dtype) for part in parts)])


def _tidy(cells: pl.Series) -> pl.Series:
    # A float32 goes by way of text, so that its 0.7 stays in the bin that starts at 0.7.
    if cells.dtype == pl.Float64:
        return cells.fill_nan(None)
    if cells.dtype.is_integer() or cells.dtype in (pl.Date, pl.Datetime):
        return cells
    text = cells.cast(pl.String).str.strip_chars()
    return text.set(text.is_in(_EMPTY_CELLS).fill_null(False), None)
