"""Reads text that gives every cell's value in turn."""

from itertools import accumulate

import numpy as np

from hpctensor.io.numbered import checked_modes, dense_entries, numbered_axes
from hpctensor.io.reading import Reading
from hpctensor.io.sources import Source
from hpctensor.io.tensors.header import Header
from hpctensor.io.tensors.numbers import parse_values
from hpctensor.io.tensors.symmetry import mirrored, triangle_entries
from hpctensor.io.text import Block
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries


class DenseReader:
    """Reads one file: have it `take` the blocks, then `finish`. Collective.

    A value's cell depends on how many come before it, which is known only when all blocks have been read.
    """

    def __init__(self, header: Header, key: str, source: Source, comm: Communicator) -> None:
        self._header, self._source, self._comm = header, source, comm
        self._modes = checked_modes(header.shape or (), header.place, key, source, comm)
        self._values: dict[int, np.ndarray] = {}  # by the first line of their block

    def take(self, block: Block) -> None:
        if len(values := parse_values(block)):
            self._values[block.first_line] = values

    def finish(self) -> Reading:
        header, source = self._header, self._source
        own = [(line, len(values)) for line, values in self._values.items()]
        counts = dict(sorted(pair for pairs in self._comm.allgather(own) for pair in pairs))
        header.check_count(sum(counts.values()))
        starts = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
        chunks = [chunk for line, _ in own for chunk in self._entries(self._values.pop(line), starts[line])]
        base = next(base for base in (source.index_base, header.base, 1) if base is not None)
        return Reading(numbered_axes(self._modes, base), chunks, source.absent or "zero")

    def _entries(self, values: np.ndarray, start: int) -> list[Entries]:
        shape, sign = list(self._modes.values()), self._header.mirror
        if sign:
            entries = triangle_entries(values, start, shape[0], sign)
        else:
            entries = dense_entries(values, start, shape, self._header.dense or "F")
        entries = (entries if self._source.absent == "missing" else entries[entries.values != 0]).narrowed()
        return [entries, mirrored(entries, sign)] if sign else [entries]
