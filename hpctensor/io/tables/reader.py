"""Reads the wanted columns of text files, Parquet files or a data frame."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import polars as pl

from hpctensor.errors import InputError
from hpctensor.io.files import compression_of, open_bytes, own_ranges, reading, survey
from hpctensor.io.sharing import Task
from hpctensor.io.tables.delimited import parse
from hpctensor.io.tables.frames import piece_of_frame
from hpctensor.io.tables.header import Header, Wanted, find_header
from hpctensor.io.tables.pieces import Piece, stack_of, table_of
from hpctensor.io.tables.table import Stack, Table
from hpctensor.io.text import Block, TextFile
from hpctensor.parallel.communicator import Communicator


class TableReader:
    """Run its `tasks`, then take `table`. With no paths it reads process 0's `frame`. Collective."""

    def __init__(
        self,
        key: str,
        paths: Sequence[Path],
        encoding: str | None,
        wanted: Wanted,
        comm: Communicator,
        frame: Any = None,
    ) -> None:
        self._wanted, self._comm = wanted, comm
        self._name = f"{paths[0] if paths else f'{key}.data'}" + (f" (and {len(paths) - 1} more)" if paths[1:] else "")
        self._pieces: list[Piece] = []
        are_parquet = dict(zip(paths, survey(paths, partial(_is_parquet, key=key), comm), strict=True))
        texts = {path: TextFile(path, encoding or "utf-8", key, quoted=True) for path in paths if not are_parquet[path]}
        if encoding and not texts:
            raise InputError(f"{key}.encoding has no effect on {self._name}. Remove it.")
        headers = survey(list(texts), lambda path: find_header(texts[path], wanted), comm)
        self._has_semicolons = any(header.separator == ";" for header in headers)
        self.tasks = [
            Task(file, partial(self._take, header)) for file, header in zip(texts.values(), headers, strict=True)
        ]
        self._read_parquet([path for path in paths if are_parquet[path]])
        with comm.agreement():
            if not paths and comm.is_root:
                self._pieces.append(piece_of_frame(frame, wanted, key))

    @cached_property
    def table(self) -> Table:
        return table_of(self._name, self._pieces, list(self._wanted.columns), self._has_semicolons, self._comm)

    @cached_property
    def stack(self) -> Stack:
        return stack_of(self.table, self._pieces)

    def _take(self, header: Header, block: Block) -> None:
        lines, cells = parse(block, header)
        self._pieces.append(Piece.of(f"{block.path}, line", lines, header.chosen, cells))

    def _read_parquet(self, paths: list[Path]) -> None:
        def scan(path: Path) -> pl.LazyFrame:
            return pl.scan_parquet(path, glob=False, hive_partitioning=False)

        lengths = survey(paths, lambda path: scan(path).select(pl.len()).collect().item(), self._comm)
        with self._comm.agreement():
            for number, rows in own_ranges(lengths, self._comm).items():
                path = paths[number]
                with reading(path):
                    chosen = self._wanted.find(scan(path).collect_schema().names(), path)
                    frame = scan(path).slice(rows.start, len(rows)).select(pl.nth(chosen.positions)).collect()
                    cells = dict(zip(chosen.positions, frame, strict=True))
                    self._pieces.append(Piece.of(f"{path}, row", range(rows.start + 1, rows.stop + 1), chosen, cells))


def _is_parquet(path: Path, key: str) -> bool:
    """By content, whatever the name says. Refuses what is neither that nor text."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        with path.open("rb") as workbook:
            if workbook.read(4) in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
                raise InputError(f"{path} is a workbook. Save the sheet as CSV.")
    with open_bytes(path) as file:
        start = file.read(5)
    if start.startswith(b"\x89HDF"):
        raise InputError(f"{path} is a tensor file, with no columns. Make {key}.modes a list.")
    # After the mark comes a byte of Thrift, where a column called PAR1 would be followed by text.
    is_parquet = start.startswith(b"PAR1") and start[4:] < b" " and not start[4:].isspace()
    if is_parquet and compression_of(path):
        raise InputError(f"{path} cannot be read while it is compressed. Unpack it.")
    return is_parquet
