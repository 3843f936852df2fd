"""Reads a table's files a few bounded pieces at a time, for work that never needs all their rows."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hpctensor.errors import reading
from hpctensor.io.tables import formats
from hpctensor.io.tables.reader import TableReader
from hpctensor.io.tables.spelling import ColumnSpelling
from hpctensor.io.tables.table import Table
from hpctensor.io.text import BLOCK_BYTES, Task, TextBlock

_ROWS_LIKE_A_BLOCK = 2**17


class Piece(NamedTuple):
    path: Path
    part: TextBlock | range | None
    """Lines of text, rows of Parquet, or None for a whole workbook."""

    @property
    def size(self) -> int:
        """About its bytes as text."""
        if isinstance(self.part, range):
            return len(self.part) * BLOCK_BYTES // _ROWS_LIKE_A_BLOCK
        return len(self.part.data) if self.part else BLOCK_BYTES


class PieceReader(TableReader):
    """For a job of one. A piece may be read by another process's reader of the same files."""

    def pieces(self) -> Iterator[Piece]:
        """Those of each file in turn."""
        for path, layout in self._layouts.items():
            if layout == "parquet":
                with reading(path):
                    rows = range(formats.parquet_length(path))
                yield from (Piece(path, rows[at : at + _ROWS_LIKE_A_BLOCK]) for at in rows[::_ROWS_LIKE_A_BLOCK])
            elif layout == "workbook":
                yield Piece(path, None)
            elif layout:
                yield from (Piece(path, block) for block in self._tasks[path].file.blocks())

    def table_of(self, pieces: Sequence[Piece], spelling: dict[str, ColumnSpelling]) -> Table:
        """Parsing its columns adds to `spelling`."""
        self._batches, self._spelling = [], spelling
        vars(self).pop("table", None)
        for path, part in pieces:
            if isinstance(part, TextBlock):
                self._tasks[path].take(part)
            else:
                self._add(path, self._typed_rows(path, part))
        return self.table

    @cached_property
    def _tasks(self) -> dict[Path, Task]:
        return {task.file.path: task for task in self.tasks}

    def _read_typed(self, paths: Sequence[Path]) -> None:
        """Only shows the selection each file's columns, so that every piece has the same ones."""
        for path in paths:
            if self._layouts[path] == "parquet":
                self._typed_rows(path, range(0))
            elif self._layouts[path] == "workbook" and paths[1:]:
                self._typed_rows(path, None)

    def _typed_rows(self, path: Path, rows: range | None) -> formats.TableRows:
        with reading(path):
            if rows is None:
                return formats.read_workbook(path, self._source, self._selection, self._key)
            return formats.read_parquet(path, rows, self._selection)
