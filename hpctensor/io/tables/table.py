"""The columns that a run needs from a table, with each process holding its share of the rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
import polars as pl

from hpctensor.errors import InputError
from hpctensor.io.tables.first_rows import UnitRows
from hpctensor.io.tables.header import plain
from hpctensor.io.tables.spelling import AmbiguousSpelling, ColumnSpelling
from hpctensor.labels import label_text
from hpctensor.parallel.communicator import Communicator

HEADING, VALUE = "(headings)", "(cells)"
Choice = TypeVar("Choice", bound=str)
Kind: TypeAlias = Literal["untyped", "string", "value"]
"""Cells are text from a file with no types, strings by their type, or values of another type, perhaps held as text."""


class ColumnCells(NamedTuple):
    series: pl.Series
    """An empty cell is null."""
    kind: Kind


class Origin(NamedTuple):
    """Where some rows of one file stand."""

    file: int
    """The file's place in the natural order of the table's files."""
    place: str
    numbers: Sequence[int] | np.ndarray
    """The numbers of its lines or rows, for messages."""
    units: UnitRows


@dataclass(frozen=True)
class Batch:
    """Some rows of one file, or those of several small files that have no columns under `across`."""

    origins: list[Origin]
    columns: dict[str, ColumnCells]
    across: list[str]
    melted: list[ColumnCells]
    """The cells under the headings of `across`, column after column."""

    @property
    def height(self) -> int:
        return sum(len(origin.numbers) for origin in self.origins)


class CellRun(NamedTuple):
    """Cells of a column that follow one another, and come from one file."""

    file: int
    length: int
    kind: Kind | None
    """None if they are all empty."""


@dataclass(frozen=True)
class Table:
    name: str
    height: int
    """How many rows this process has."""
    columns: dict[str, pl.Series]
    """An empty cell is null."""
    runs: dict[str, list[CellRun]]
    locate: Callable[[str, int], str]
    """Where the cell of a column and a row stands, in words."""
    comm: Communicator
    spelling: dict[str, ColumnSpelling]
    """What earlier files have settled, to which the reading of these columns adds."""
    has_semicolons: bool = False
    file_names: pl.Series | None = None
    """Each row's cell of `file_column`."""
    epoch_columns: frozenset[str] = frozenset()
    """The columns that their files declare to be seconds since 1970."""
    way_out: str = "leave its row out with `where`"
    """How to do without a cell that cannot be read."""
    needed: np.ndarray | bool = True
    """The rows in which a mistake matters."""
    parsed: dict[tuple[Any, ...], np.ndarray] = field(default_factory=dict)
    """Columns as times or numbers, kept for the other modes and tensors that use them."""

    def needing(self, rows: np.ndarray) -> "Table":
        return replace(self, needed=rows & self.needed, parsed={})

    def with_column(self, name: str, cells: ColumnCells) -> "Table":
        runs = [CellRun(0, len(cells.series), cells.kind if cells.series.count() else None)]
        return replace(self, columns=self.columns | {name: cells.series}, runs=self.runs | {name: runs}, parsed={})

    def kinds(self, column: str) -> set[Kind]:
        """The kinds of the column's cells, over all processes. Collective."""
        return set().union(*self.comm.allgather({run.kind for run in self.runs[column] if run.kind}))

    def is_of_kind(self, column: str, kind: Kind) -> np.ndarray:
        runs = self.runs[column]
        return np.repeat(np.array([run.kind == kind for run in runs], bool), [run.length for run in runs])

    def slices(self, column: str) -> Iterator[tuple[CellRun, slice]]:
        start = 0
        for run in self.runs[column]:
            yield run, slice(start, start := start + run.length)

    def known(self, column: str) -> ColumnSpelling:
        return self.spelling.get(column, ColumnSpelling())

    def learn(self, column: str, **facts: Any) -> None:
        self.spelling[column] = self.known(column).model_copy(update=facts)

    def refuse(self, column: str, is_wrong: pl.Series | np.ndarray, complaint: str) -> None:
        """Raises an error that shows the first wrong cell, if any process has one. Collective."""
        with self.comm.agreement():
            if (wrong := np.asarray(is_wrong, bool) & self.needed).any():
                row = int(wrong.argmax())
                raise InputError(f'{self.locate(column, row)} "{str(self.columns[column][row])[:60]}" {complaint}')

    def settle(
        self,
        column: str,
        readings: Mapping[Choice, pl.Series],
        words: Mapping[Choice, str],
        allowed: Sequence[Choice] | None,
        kind: str,
        key: str,
    ) -> tuple[Choice, ...]:
        """The `allowed` readings that make sense of every cell. They agree on these cells. Collective.

        A reading is null where it fails, and its `words` follow "read with".
        """
        filled = self.columns[column].is_not_null()
        failures = {name: filled & reading.is_null() for name, reading in readings.items()}
        totals = dict(zip(readings, self.comm.sum([int(rows.sum()) for rows in failures.values()]), strict=True))
        fewest = min(totals[name] for name in allowed or readings)
        best, *others = (name for name in allowed or readings if totals[name] == fewest)
        if fewest:
            hopeless = np.logical_and.reduce([rows.to_numpy() for rows in failures.values()])
            self.refuse(column, hopeless, f"is not {kind}. Correct it, {self.way_out}, or set {key}.")
            self.refuse(column, failures[best], f"cannot be read with {words[best]}, as other rows are. Correct it.")
        for other in others:
            complaint = f"can be read with {words[best]} or with {words[other]}, and no row settles which. Set {key}."
            try:
                self.refuse(column, readings[best].ne_missing(readings[other]), complaint)
            except InputError as error:
                raise AmbiguousSpelling(str(error)) from None
        return best, *others


class Melted(NamedTuple):
    """The columns of a wide table that `across` names, laid end to end."""

    headings: Table
    """Their names, in the column `HEADING`. Every process holds them all."""
    cells: Table
    """Their cells, in the column `VALUE`."""
    row_of_cell: np.ndarray
    heading_of_cell: np.ndarray


def origins_of(batches: list[Batch]) -> list[Origin]:
    return [origin for batch in batches for origin in batch.origins]


def table_of(
    name: str, batches: list[Batch], wanted: Sequence[str], spelling: dict[str, ColumnSpelling], comm: Communicator
) -> Table:
    """Joins the batches that this process has read, and uses up their columns to save memory. Collective."""

    def locate(column: str, row: int) -> str:
        for origin in origins_of(batches):
            if row < len(origin.numbers):
                break
            row -= len(origin.numbers)
        return f"{origin.place} {origin.numbers[row]}: {column}"

    columns, runs = {}, {}
    for column in wanted:
        parts = [(batch.origins, batch.columns.pop(column)) for batch in batches]
        columns[column], runs[column] = _joined(f"{name}: {column}", parts, comm)
    height = sum(batch.height for batch in batches)
    return Table(name, height, columns, runs, locate, comm, spelling)


def melt(table: Table, batches: list[Batch], derived: Sequence[str]) -> Melted:
    """Lays the batches' columns under `across` end to end, and uses them up. Some of the table's follow. Collective."""
    for name in derived:
        cells, kind = table.columns[name], table.runs[name][0].kind or "value"
        for batch in batches:
            batch.across.append(name)
            batch.melted.append(ColumnCells(cells[: batch.height], kind))
            cells = cells[batch.height :]
    headings = _number_headings(batches, table.comm)
    first_spellings = {number: name for name, number in reversed(headings.items())}
    titles = pl.Series([first_spellings[number] for number in sorted(first_spellings)], dtype=pl.String)
    rows, columns, first = [np.zeros(0, np.uint32)], [np.zeros(0, np.uint32)], 0
    for batch in batches:
        height = batch.height
        rows.append(np.tile(np.arange(first, first + height, dtype=np.uint32), len(batch.across)))
        columns.append(np.repeat(np.array([headings[name] for name in batch.across], np.uint32), height))
        first += height
    row_of, heading_of = np.concatenate(rows), np.concatenate(columns)

    def locate(_: str, cell: int) -> str:
        return table.locate(titles[int(heading_of[cell])], int(row_of[cell]))

    cells, runs = _joined(table.name, [(batch.origins, part) for batch in batches for part in batch.melted], table.comm)
    if cells.dtype.is_nested():
        raise InputError(f"{table.name}: the columns under `across` hold lists or objects. Name columns of numbers.")
    for batch in batches:
        batch.melted.clear()
    wide = replace(table, needed=True, way_out="leave its column out of `across` (after rest, with `except`)")
    return Melted(
        replace(
            wide,
            columns={HEADING: titles},
            runs={HEADING: [CellRun(0, len(titles), "untyped")]},
            locate=lambda *_: f"{table.name}: the heading",
            parsed={},
        ),
        replace(wide, columns={VALUE: cells}, runs={VALUE: runs}, locate=locate, parsed={}),
        row_of,
        heading_of,
    )


def cell_texts(cells: pl.Series) -> pl.Series:
    """One text for each value, whichever type holds it: 7 for 7.0, and an instant in UTC at any resolution."""
    if isinstance(cells.dtype, pl.Datetime):
        return cells.dt.to_string("%Y-%m-%dT%H:%M:%S%.f" + ("%:z" if cells.dtype.time_zone else ""))
    if cells.dtype != pl.Float64:
        return cells.cast(pl.String)
    texts = cells.cast(pl.String).str.strip_suffix(".0")
    odd = texts.str.contains("e|^-0$").arg_true()
    return texts.scatter(odd, [label_text(number) for number in cells[odd]]) if len(odd) else texts


def _number_headings(batches: list[Batch], comm: Communicator) -> dict[str, int]:
    """Numbers the headings of all files in order. A later file may spell one in another letter case."""
    own = {batch.origins[0].place: batch.across for batch in batches}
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


def _runs(origins: list[Origin], cells: ColumnCells) -> list[CellRun]:
    if len(origins) == 1:
        return [CellRun(origins[0].file, len(cells.series), cells.kind if cells.series.count() else None)]
    lengths = [len(origin.numbers) for origin in origins]
    filled_before = np.append(0, np.cumsum(cells.series.is_not_null().to_numpy()))
    counts = np.diff(filled_before[np.cumsum([0, *lengths])]).tolist()
    return [
        CellRun(origin.file, length, cells.kind if count else None)
        for origin, length, count in zip(origins, lengths, counts, strict=True)
    ]


def _common_type(types: list[pl.DataType], name: str) -> pl.DataType:
    """A column keeps its type where all its parts agree on it, and is text otherwise. Objects get all their fields."""
    if not any(dtype.is_nested() for dtype in types):
        return types[0] if len(types) == 1 else pl.String()
    if len({dtype.base_type() for dtype in types}) == 1:
        with suppress(pl.exceptions.PolarsError):
            return pl.concat([pl.DataFrame(schema={"": dtype}) for dtype in types], how="vertical_relaxed").dtypes[0]
    raise InputError(f"{name} holds both {types[0]} and {types[-1]}. Give all its cells one form.")


def _joined(
    name: str, parts: list[tuple[list[Origin], ColumnCells]], comm: Communicator
) -> tuple[pl.Series, list[CellRun]]:
    """One column of its parts, and the runs of its cells. Collective."""
    runs = [run for origins, cells in parts for run in _runs(origins, cells)]
    series = [cells.series for _, cells in parts]
    types = set().union(*comm.allgather({part.dtype for part in series if part.count()}))
    dtype = _common_type(sorted(types, key=str), name)
    column = [pl.Series(dtype=dtype)]
    for part in series:
        if not part.count():
            part = column[0].clear(len(part))
        elif part.dtype != dtype:
            part = part.cast(dtype, strict=False) if dtype.is_nested() else cell_texts(part)
        column.append(part)
    return pl.concat(column), runs
