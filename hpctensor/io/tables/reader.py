"""Reads the wanted columns of a table's files, whatever their formats, or of a data frame.

A table's format is told from its content, whatever its name, and the files of one table may differ in format. An empty
file among others adds nothing. The tensor is the same on any number of processes.

| format | who reads it |
| --- | --- |
| delimited text, or JSON Lines | each process, a range of bytes |
| either, if not UTF-8, or in gzip, xz, bzip2, zstd or zip | one process a file, which deals out blocks to all |
| Parquet | each process, a range of rows |
| a workbook | one process a file |
| a data frame | process 0 |

The columns that a run uses stay in memory, spread over the processes, until its tensors are built. Tensors without
`across` that read the same files in the same way share one reading.
"""

import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from hpctensor.config.fields import number_in
from hpctensor.config.sources import MISSING_VALUES, Source
from hpctensor.errors import InputError, reading
from hpctensor.io.files import compression_of, labels_of_files, open_bytes, own_ranges, refuse_binary, survey
from hpctensor.io.labels.order import natural_order
from hpctensor.io.tables import formats
from hpctensor.io.tables.delimited import Header, find_header, given_header, top_of
from hpctensor.io.tables.first_rows import UnitRows
from hpctensor.io.tables.formats import JsonKeys, TableRows
from hpctensor.io.tables.header import Positions, Selection, plain
from hpctensor.io.tables.small_files import FilePart, JoinedBlocks, KnownHeaders
from hpctensor.io.tables.spelling import ColumnSpelling
from hpctensor.io.tables.table import (
    VALUE,
    Batch,
    ColumnCells,
    Melted,
    Origin,
    Table,
    cell_texts,
    melt,
    origins_of,
    table_of,
)
from hpctensor.io.text import Task, TextBlock, TextFile
from hpctensor.parallel.communicator import Communicator

_ZEEK_MISSING_VALUES = ("-", "(empty)")
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}


class TableReader:
    """Run its `tasks`, then take `table`. With no paths it reads process 0's `source.data`. Collective.

    Parsing the table's columns adds to `spelling`. `file_labels` are for files that are only some of their table's.
    """

    def __init__(
        self,
        key: str,
        paths: Sequence[Path],
        source: Source,
        selection: Selection,
        comm: Communicator,
        spelling: dict[str, ColumnSpelling] | None = None,
        file_labels: Mapping[Path, str] | None = None,
    ) -> None:
        self._file_labels = file_labels or (labels_of_files(paths) if source.file_column else {})
        self._key = key
        self._source = source
        self._selection = selection
        self._comm = comm
        self._spelling = {} if spelling is None else spelling
        self._name = f"{paths[0] if paths else f'{key}.data'}" + (f" (and {len(paths) - 1} more)" if paths[1:] else "")
        self._order = {name: number for number, name in enumerate(natural_order(map(str, paths)))}
        self._batches: list[Batch] = []
        self._known_headers = KnownHeaders()
        self._blocks = JoinedBlocks(self._add_delimited)
        layouts = dict(zip(paths, survey(paths, self._layout, comm), strict=True))
        self._check_layouts(list(layouts.values()))
        self.tasks = [self._task(path, each) for path, each in layouts.items() if isinstance(each, Header | JsonKeys)]
        self._layouts = layouts
        self._read_typed(paths)

    def _read_typed(self, paths: Sequence[Path]) -> None:
        """Reads this process's share of all that is not text."""
        key, source, selection, comm, layouts = self._key, self._source, self._selection, self._comm, self._layouts
        parquets = [path for path in paths if layouts[path] == "parquet"]
        lengths = survey(parquets, formats.parquet_length, comm)
        with comm.agreement():
            for number, rows in own_ranges(lengths, comm).items():
                with reading(path := parquets[number]):
                    self._add(path, formats.read_parquet(path, rows, selection))
            for path in [path for path in paths if layouts[path] == "workbook"][comm.index :: comm.size]:
                with reading(path):
                    self._add(path, formats.read_workbook(path, source, selection, key))
            if not paths and comm.is_root:
                self._add(Path(), formats.read_frame(source.data, selection, key))

    @cached_property
    def table(self) -> Table:
        with self._comm.agreement():
            self._blocks.flush()
        table = table_of(self._name, self._batches, list(self._selection.columns), self._spelling, self._comm)
        if self._file_labels:
            labels = {str(path): label for path, label in self._file_labels.items()}
            by_number = pl.Series([labels[path] for path in self._order])
            table = replace(table, file_names=by_number.gather(self.file_of_row[0]))
        headers = [each for each in self._layouts.values() if isinstance(each, Header)]
        times = frozenset(column for each in headers for column in each.epoch_columns)
        has_semicolons = any(each.dialect.separator == ";" for each in headers)
        return replace(table, has_semicolons=has_semicolons, epoch_columns=times)

    def refuse_units(self, kept: np.ndarray, source: Source, key: str) -> None:
        """Refuses a row that is kept and looks like one of units, unless the keys explain its words. Collective."""
        gaps = source.missing_values or ()
        typed = {plain(column) for mode in source.table_modes.values() if mode.type for column in mode.own_columns}
        start = 0
        with self._comm.agreement():
            for origin in origins_of(self._batches):
                for line, words in origin.units.items():
                    rows = start + np.flatnonzero(np.equal(origin.numbers, line))
                    is_explained = any(plain(column) in typed or word in gaps for column, word in words.items())
                    if kept[rows].any() and not is_explained:
                        raise InputError(f"{origin.place} {line}: {self._about_units(words, int(rows[0]), key)}")
                start += len(origin.numbers)

    def _about_units(self, words: dict[str, str], row: int, key: str) -> str:
        column, word = next(iter(words.items()))
        # To name a column under `where` would take it out of `across: rest`.
        named = ((name, self.table.columns[name][row]) for name in self._selection.columns)
        name, cell = next((pair for pair in named if isinstance(pair[1], str) and pair[1]), (column, word))
        return (
            f'{column} "{word}" stands above numbers, so this looks like a row of units. Leave it out, with '
            f'{key}.where: {{"{name}": {{not: "{cell}"}}}}. If it is data, set the type of its mode to text, '
            f'or list "{word}" under missing_values.'
        )

    @property
    def file_of_row(self) -> tuple[np.ndarray, int]:
        """For each of this process's rows, its file's place in their natural order; and the number of files."""
        origins = origins_of(self._batches)
        files, heights = [origin.file for origin in origins], [len(origin.numbers) for origin in origins]
        return np.repeat(np.array(files, np.uint32), heights), len(self._order)

    def melted(self, table: Table) -> Melted:
        """The cells under `across`, once. `table` is the reader's own, with any derived columns."""
        across = self._source.table_modes[str(self._source.wide_mode)].across
        derived = [name for name in across if name in self._source.added_columns] if isinstance(across, list) else []
        return melt(table, self._batches, derived)

    def origins(self, rows: np.ndarray) -> pl.DataFrame:
        """Where some of this process's rows stand: the file's `number` and name, and the `line` or row in it."""
        order = np.argsort(rows, kind="stable")
        origins = origins_of(self._batches)
        starts = np.cumsum([0, *(len(origin.numbers) for origin in origins)])
        parts = [pl.DataFrame(schema={"number": pl.Int64, "file": pl.String, "line": pl.Int64})]
        pieces = np.split(rows[order], np.searchsorted(rows[order], starts[1:]))
        for origin, start, own in zip(origins, starts, pieces, strict=False):
            if not len(own):
                continue
            numbers, places = origin.numbers, own - start
            lines = numbers.start + places if isinstance(numbers, range) else np.take(numbers, places)
            file = {"number": pl.lit(origin.file, pl.Int64), "file": pl.lit(origin.place.rpartition(", ")[0])}
            parts.append(pl.DataFrame({"line": lines.astype(np.int64)}).with_columns(**file).select(parts[0].columns))
        return pl.concat(parts)[np.argsort(order)]

    def _text_file(self, path: Path, whole_records: Callable[[bytes], int] = len) -> TextFile:
        return TextFile(path, self._source.encoding or "utf-8", self._key, whole_records)

    def _layout(self, path: Path) -> Header | JsonKeys | Literal["parquet", "workbook"] | None:
        """A file's format, by its content whatever its name says. None stands for an empty file."""
        if known := self._known_headers.find(path):
            return known
        if _is_workbook(path):
            return "workbook"
        with open_bytes(path) as file:
            start = file.read(5)
        if start.startswith((b"\x89HDF", b"CDF\1", b"CDF\2")):
            raise InputError(f"{path} is a tensor file, with no columns. Make {self._key}.modes a list.")
        # After the mark comes a byte of Thrift, where a column called PAR1 would be followed by text.
        if start.startswith(b"PAR1") and start[4:] < b" " and not start[4:].isspace():
            if compression_of(path):
                raise InputError(f"{path} cannot be read while it is compressed. Unpack it.")
            return "parquet"
        try:
            return self._text_layout(path)
        except InputError:
            refuse_binary(path, self._source.encoding)
            raise

    def _text_layout(self, path: Path) -> Header | JsonKeys | None:
        text, source = self._text_file(path), self._source
        top = top_of(text)
        if not top.data.strip() and all(block.data.isspace() for block in text.blocks()):
            return None
        if re.match(rb'\s*\[?\s*\{\s*("|\}\s*\n)', top.data):
            return formats.find_keys(text, self._selection)
        if source.header:
            return given_header(top, source.header, self._selection, source.quotes, self._key)
        header = find_header(top, self._selection, source.quotes, self._key)
        self._known_headers.learn(path, header)
        return header

    def _check_layouts(self, layouts: list[Header | JsonKeys | str | None]) -> None:
        if layouts and not any(layouts):
            raise InputError(f"{self._name} is empty. It needs a line of column names, and a line for each event.")
        if self._source.encoding and not any(isinstance(each, Header | JsonKeys) for each in layouts):
            raise InputError(f"{self._key}.encoding has no effect on {self._name}. Remove it.")
        takes_header = not layouts or any(isinstance(each, Header) or each == "workbook" for each in layouts)
        if self._source.header and not takes_header:
            raise InputError(f"{self._key}.header has no effect on {self._name}, which names its columns. Remove it.")

    def _task(self, path: Path, layout: Header | JsonKeys) -> Task:
        if isinstance(layout, JsonKeys):
            return Task(self._text_file(path), partial(self._take_json, layout))
        return Task(self._text_file(path, layout.dialect.whole_records), partial(self._blocks.add, layout))

    def _take_json(self, keys: JsonKeys, block: TextBlock) -> None:
        self._blocks.flush()
        self._add(block.path, keys.parse(block))

    def _add_delimited(self, header: Header, columns: dict[int, pl.Series], parts: list[FilePart]) -> None:
        cells = {position: ColumnCells(series, "untyped") for position, series in columns.items()}
        gaps = _ZEEK_MISSING_VALUES if header.is_zeek else MISSING_VALUES
        self._add_batch(header.positions, cells, parts, gaps, header.units)

    def _add(self, path: Path, rows: TableRows) -> None:
        parts = [FilePart(path, rows.place, rows.numbers)]
        self._add_batch(rows.positions, rows.cells, parts, MISSING_VALUES, rows.units or {})

    def _add_batch(
        self,
        positions: Positions,
        cells: dict[int, ColumnCells],
        parts: list[FilePart],
        gaps: Sequence[str],
        units: UnitRows,
    ) -> None:
        columns = {name: self._emptied(cells[at], name, gaps) for name, at in positions.columns.items()}
        wide = [cells[position] for position in positions.across.values()]
        # A table may have thousands of columns, which are best dealt with in one go.
        if len({cells.series.dtype if cells.kind == "value" else cells.kind for cells in wide}) == 1:
            wide = [ColumnCells(pl.concat([cells.series for cells in wide], rechunk=True), wide[0].kind)]
        melted = [self._emptied(cells, VALUE, gaps) for cells in wide]
        origins = [Origin(self._order.get(str(part.path), 0), part.place, part.numbers, units) for part in parts]
        self._batches.append(Batch(origins, columns, list(positions.across), melted))

    def _emptied(self, cells: ColumnCells, column: str, usual: Sequence[str]) -> ColumnCells:
        """The cells with null for each that stands for nothing. What `where` asks for by name is something."""
        series, gaps = cells.series, self._source.missing_values
        if cells.kind == "untyped":
            gaps = ["", *(usual if gaps is None else gaps)]
        named = self._source.named_cells.get(column, ())
        if series.dtype.is_nested() or not (gaps := [gap for gap in gaps or () if not gap or gap not in named]):
            return cells
        if series.dtype.is_numeric():
            numbers = [number for gap in gaps if (number := number_in(gap)) is not None]
            is_gap = series.cast(pl.Float64).is_in(numbers)
        else:
            is_gap = cell_texts(series).is_in(gaps)
        return ColumnCells(series.set(is_gap.fill_null(False), None), cells.kind) if is_gap.any() else cells


def _is_workbook(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"PK\3\4":
        with zipfile.ZipFile(path) as archive:
            return not _WORKBOOK_PARTS.isdisjoint(archive.namelist())
    return start == b"\xd0\xcf\x11\xe0"
