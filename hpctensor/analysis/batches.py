"""Shares a file of cells among the processes, a bounded batch at a time, and keeps its order."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from hpctensor.analysis.queries import CellFinder, Located
from hpctensor.errors import InputError
from hpctensor.io.files import format_of
from hpctensor.io.tables.pieces import Piece, PieceReader
from hpctensor.io.tables.spelling import AmbiguousSpelling, ColumnSpelling
from hpctensor.io.tensors.text import count_fields, parse_entries
from hpctensor.io.text import BLOCK_BYTES, TextBlock, TextFile
from hpctensor.parallel.communicator import Communicator

T = TypeVar("T")

# A batch with a label that is not as the model writes it takes a pass over the model's labels, so it grows with them.
_BYTES_FOR_A_LABEL, _LARGEST_BATCH = 16, 16 * BLOCK_BYTES


class IndexFile:
    """A .tns file of cells. Indices count as in the file that was fitted, or else from 1 unless there is a 0."""

    def __init__(self, path: Path, finder: CellFinder) -> None:
        self._path, self._finder = path, finder
        self._file = TextFile(path, "utf-8", f"tensors.{finder.tensor}")
        self._modes = finder.model.modes[finder.tensor]
        fields = next(filter(None, map(count_fields, self._file.blocks())), 0)
        if fields - len(self._modes) not in (0, 1):
            raise InputError(f"{path} needs {len(self._modes)} indices on each line, which a value may follow.")
        self._has_values = fields > len(self._modes)

    def pieces(self) -> Iterator[Piece]:
        return (Piece(self._path, block) for block in self._file.blocks())

    def located(self, pieces: Sequence[Piece], bases: Sequence[int]) -> Located:
        parts = [self._indices(piece.part) for piece in pieces if isinstance(piece.part, TextBlock)]
        return self._finder.at_indices(np.concatenate(parts, axis=1), bases, str(self._path))

    def bases(self) -> list[int]:
        """Returns the index of each mode's first row. That may take a pass over the file."""
        source, labels = self._finder.sources[self._finder.tensor], self._finder.model.labels
        as_fitted = source.path and not source.table_modes
        return [int(labels[m].item(0)) if as_fitted and labels[m].are_indices() else self._base for m in self._modes]

    @cached_property
    def _base(self) -> int:
        stated = self._finder.sources[self._finder.tensor].index_base
        return int(all(self._indices(block).all() for block in self._file.blocks())) if stated is None else stated

    def _indices(self, block: TextBlock) -> np.ndarray:
        return np.array(parse_entries(block, len(self._modes), self._has_values)[1].coords)


def answers(path: Path, finder: CellFinder, answer: Callable[[Located], T], comm: Communicator) -> Iterator[T | None]:
    """Yields the `answer` to each batch of a file's cells on process 0, and None on the others. Collective."""
    batches = (_IndexBatches if format_of(path) == "tns" else _TableBatches)(path, finder, comm)
    for batch, count in batches.rounds():
        found = batches.locate(batch)
        given = None if found is None else answer(found)
        yield from (comm.fetch(given, process) for process in range(count))


class _Batches:
    """Deals a file out in batches, whose limits do not depend on the number of processes. Methods are collective."""

    _source: IndexFile | PieceReader

    def __init__(self, finder: CellFinder, comm: Communicator) -> None:
        self._finder, self._comm = finder, comm
        labels = sum(len(finder.model.labels[mode]) for mode in finder.model.modes[finder.tensor])
        self._size = min(max(_BYTES_FOR_A_LABEL * labels, BLOCK_BYTES), _LARGEST_BATCH)

    def rounds(self) -> Iterator[tuple[list[Piece] | None, int]]:
        """Yields, for each round, this process's batch or None, and the number of processes that have one."""
        comm, batches = self._comm, self._cut()
        while True:
            with comm.agreement():
                batch = comm.deal(batches)
            if not (count := int(comm.sum([int(batch is not None)])[0])):
                return
            yield batch, count

    def _cut(self) -> Iterator[list[Piece]]:
        """Yields the batches in order. There is always one, so that a table with no rows gets its header."""
        batch: list[Piece] = []
        size = 0
        for piece in self._source.pieces():
            if size >= self._size:
                yield batch
                batch, size = [], 0
            batch.append(piece)
            size += piece.size
        yield batch


class _IndexBatches(_Batches):
    _source: IndexFile

    def __init__(self, path: Path, finder: CellFinder, comm: Communicator) -> None:
        super().__init__(finder, comm)
        with comm.agreement():
            self._source = IndexFile(path, finder)
            bases = self._source.bases() if comm.is_root else []
        self._bases = comm.broadcast(bases)

    def locate(self, batch: list[Piece] | None) -> Located | None:
        with self._comm.agreement():
            return None if batch is None else self._source.located(batch, self._bases)


class _TableBatches(_Batches):
    """Batches of a table, which are all read with one order of day and month and one decimal mark."""

    _source: PieceReader

    def __init__(self, path: Path, finder: CellFinder, comm: Communicator) -> None:
        super().__init__(finder, comm)
        with comm.agreement():
            self._source = finder.reader(PieceReader, path)
        self._spelling: dict[str, ColumnSpelling] = {}
        self._has_seen_all = False

    def locate(self, batch: list[Piece] | None) -> Located | None:
        found, is_ambiguous = self._settle(batch)
        if not is_ambiguous:
            return found
        # Rows further down may show whether 01/02/2023 is in January.
        for other, _ in self.rounds():
            self._settle(other)
        self._has_seen_all = True
        return self._settle(batch)[0]

    def _settle(self, batch: list[Piece] | None) -> tuple[Located | None, bool]:
        """Returns the cells of this process's batch, and whether any process found its batch's spelling ambiguous.

        What one batch shows of a column's spelling holds for all, so the round is read again until none shows more.
        """
        finder = self._finder
        while True:
            found, spelling, is_ambiguous = None, dict(self._spelling), False
            with self._comm.agreement():
                try:
                    if batch is not None:
                        table = self._source.table_of(batch, spelling)
                        found = finder.in_rows(table, range(len(finder.model.modes[finder.tensor])))
                except AmbiguousSpelling:
                    if self._has_seen_all:
                        raise
                    is_ambiguous = True
            spellings, doubts = zip(*self._comm.allgather((spelling, is_ambiguous)), strict=True)
            if not (news := [each for each in spellings if each != self._spelling]):
                return found, any(doubts)
            self._spelling = news[0]
