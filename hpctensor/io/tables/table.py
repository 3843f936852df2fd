"""The columns that a run needs from a set of files, with each process holding its share of the rows."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from hpctensor.errors import InputError
from hpctensor.io.files import format_of, own_ranges, reading, survey
from hpctensor.io.sharing import Task
from hpctensor.io.tables.delimited import parse
from hpctensor.io.tables.header import Header, find_columns, find_header
from hpctensor.io.text import Block, TextFile
from hpctensor.parallel.communicator import Communicator

_EMPTY_CELLS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", r"\N"]


class _Rows(NamedTuple):
    place: str
    numbers: Sequence[int] | np.ndarray
    columns: dict[str, pl.Series]


class Table:
    """Run its `tasks`, then take `columns`. An empty cell is null. Collective."""

    def __init__(
        self, paths: Sequence[Path], encoding: str, wanted: Mapping[str, str], key: str, comm: Communicator
    ) -> None:
        self.comm = comm
        self.name = f"{paths[0]}" + (f" (and {len(paths) - 1} more)" if len(paths) > 1 else "")
        self.parsed: dict[tuple[Any, ...], np.ndarray] = {}
        """Columns as times or numbers, kept for the other modes and tensors that use them."""
        self._wanted = wanted
        self._pieces: list[_Rows] = []
        texts = {path: TextFile(path, encoding, key, quoted=True) for path in paths if format_of(path) != "parquet"}
        headers = survey(list(texts), lambda path: find_header(texts[path], wanted), comm)
        self.has_semicolons = any(header.separator == ";" for header in headers)
        self.tasks = [
            Task(file, partial(self._take, header)) for file, header in zip(texts.values(), headers, strict=True)
        ]
        self._read_parquet([path for path in paths if path not in texts])

    @cached_property
    def columns(self) -> dict[str, pl.Series]:
        """A column keeps its type where all files agree on it, and is text otherwise."""
        columns = {}
        for name in self._wanted:
            parts = [piece.columns.pop(name) for piece in self._pieces]
            types = set().union(*self.comm.gather_all({part.dtype for part in parts}))
            dtype = types.pop() if len(types) == 1 else pl.String
            columns[name] = pl.concat([pl.Series(dtype=dtype), *(part.cast(dtype).alias("") for part in parts)])
        return columns

    def refuse(self, column: str, is_wrong: pl.Series | np.ndarray, complaint: str) -> None:
        """Raises an error that shows the first wrong cell, if any process has one."""
        with self.comm.agreement():
            if is_wrong.any():
                row = int(np.argmax(np.asarray(is_wrong)))
                cell = str(self.columns[column][row])[:60]
                for piece in self._pieces:
                    if row < len(piece.numbers):
                        raise InputError(f'{piece.place} {piece.numbers[row]}: {column} "{cell}" {complaint}')
                    row -= len(piece.numbers)

    def _take(self, header: Header, block: Block) -> None:
        lines, columns = parse(block, header)
        self._pieces.append(_Rows(f"{block.path}, line", lines, {c: _tidy(columns[c]) for c in columns}))

    def _read_parquet(self, paths: list[Path]) -> None:
        def scan(path: Path) -> pl.LazyFrame:
            return pl.scan_parquet(path, glob=False, hive_partitioning=False)

        lengths = survey(paths, lambda path: scan(path).select(pl.len()).collect().item(), self.comm)
        with self.comm.agreement():
            for number, rows in own_ranges(lengths, self.comm).items():
                path = paths[number]
                with reading(path):
                    positions = find_columns(scan(path).collect_schema().names(), self._wanted, path)
                    chosen = (pl.nth(position).alias(column) for column, position in positions.items())
                    frame = scan(path).slice(rows.start, len(rows)).select(chosen).collect()
                    columns = {cells.name: _tidy(cells) for cells in frame}
                self._pieces.append(_Rows(f"{path}, row", range(rows.start + 1, rows.stop + 1), columns))


def _tidy(cells: pl.Series) -> pl.Series:
    # A float32 goes by way of text, so that its 0.7 stays in the bin that starts at 0.7.
    if cells.dtype == pl.Float64:
        return cells.fill_nan(None)
    if cells.dtype.is_integer() or cells.dtype in (pl.Date, pl.Datetime):
        return cells
    text = cells.cast(pl.String).str.strip_chars()
    return text.set(text.is_in(_EMPTY_CELLS).fill_null(False), None)
