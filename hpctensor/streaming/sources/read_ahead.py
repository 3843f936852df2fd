"""Reads a backlog of small tables together, since a reading costs far more than their rows do.

It gives what reading each file alone would give, and steps aside wherever that is in doubt.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.dataset import ReadDataset
from hpctensor.io.labels.order import natural_order
from hpctensor.io.reading import FILE_MODE
from hpctensor.io.tables.spelling import Spelling
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator
from hpctensor.streaming.sources.watch import Stamp
from hpctensor.tensor import Entries

_FEWEST_FILES, _MOST_FILES = 4, 128
_LARGEST_BYTES = 2**17


class ReadAhead:
    """Every process makes each call."""

    def __init__(
        self, source: Source, streamed: str, read: Callable[[list[Path]], list[ReadDataset]], comm: Communicator
    ) -> None:
        """`read` reads files by file, under the spelling that is settled."""
        modes = source.table_modes
        self._read = read
        self._comm = comm
        self._own_labels = [name for name, mode in modes.items() if not (mode.part or mode.edges)]
        # The empty bins between a file's values, and a wide table's columns, are rows that no cell shows.
        self._is_possible = (
            bool(modes)
            and not source.diagonal
            and not any(
                mode.across
                or (mode.is_binned and len(mode.own_columns) > 1)
                or (mode.every and not mode.part and name != streamed)
                for name, mode in modes.items()
            )
        )
        self._files = _FEWEST_FILES
        self._ready: dict[tuple[str, Stamp], int | None] = {}
        """The files of the last reading, and their rows in it. None is for those that have to be read alone."""
        self._datasets: list[ReadDataset] = []

    def take(
        self, file: str, stamp: Stamp, later: Iterable[tuple[str, Stamp]], spelling: Spelling
    ) -> list[ReadDataset] | None:
        """A file's datasets, or None if it has to be read alone. `later` are the new files that come after it."""
        if not self._is_possible or stamp.size > _LARGEST_BYTES:
            return None
        if (file, stamp) not in self._ready:
            small = [(name, own) for name, own in islice(later, self._files - 1) if 0 < own.size <= _LARGEST_BYTES]
            self._read_together(dict([(file, stamp), *small]), spelling)
        row = self._ready.pop((file, stamp))
        if row is None or self._datasets[0].spelling != spelling:
            return None
        if self._comm.broadcast(Stamp.of(Path(file)) if self._comm.is_root else None) != stamp:
            return None
        own = [self._part(dataset, row) for dataset in self._datasets]
        # A file with nothing but zeros is refused, in the words of a reading of its own.
        filled = [any(chunk.values.any() for chunk in dataset.tensors[0].chunks) for dataset in own]
        return own if self._comm.sum(np.array(filled, int)).all() else None

    def _read_together(self, stamps: dict[str, Stamp], spelling: Spelling) -> None:
        names = natural_order(stamps).tolist()
        try:
            self._datasets = self._read(list(map(Path, names))) if len(names) > 1 else []
        except InputError:
            self._datasets = []
        # What one file settles must not count for those before it.
        is_sound = bool(self._datasets) and self._datasets[0].spelling == spelling
        self._ready = {(name, stamps[name]): row if is_sound else None for row, name in enumerate(names)}
        self._files = min(2 * self._files, _MOST_FILES) if is_sound else _FEWEST_FILES

    def _part(self, dataset: ReadDataset, row: int) -> ReadDataset:
        [tensor], labels = dataset.tensors, {}
        modes = tensor.modes[: tensor.modes.index(FILE_MODE)]
        nothing = Entries((np.zeros(0, np.uint16),) * len(tensor.modes), np.zeros(0, np.float32))
        cells = Entries.join([nothing, *(chunk[np.flatnonzero(chunk.coords[-1] == row)] for chunk in tensor.chunks)])
        coords = list(cells.coords[:-1])
        for k, mode in enumerate(modes):
            labels[mode] = dataset.labels[mode]
            if mode in self._own_labels:
                used = np.flatnonzero(self._comm.sum(np.bincount(coords[k], minlength=len(labels[mode]))))
                labels[mode] = Labels(labels[mode].take(used))
                coords[k] = np.searchsorted(used, coords[k]).astype(coords[k].dtype)
        cells = Entries(tuple(coords), cells.values)
        cells = cells[np.flatnonzero(cells.values)] if tensor.absent == "zero" else cells
        own = replace(
            tensor,
            modes=modes,
            chunks=[cells] if len(cells) else [],
            spans=tuple(range(len(labels[mode])) for mode in modes),
            left_out={cause: int(rows[row]) for cause, rows in dataset.left_out_by_file.items() if rows[row]},
        )
        return ReadDataset([own], labels, spelling=dataset.spelling)
