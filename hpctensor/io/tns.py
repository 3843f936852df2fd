"""Reads a tensor from FROSTT text, and settles its index base and shape."""

from pathlib import Path

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.files import survey
from hpctensor.io.reading import NUMBER_BYTES, Axis, Reading, check_length, mode_names
from hpctensor.io.sharing import Task
from hpctensor.io.sources import Source
from hpctensor.io.text import Block, TextFile
from hpctensor.io.tns_text import first_entry, parse
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import MAX_ROWS, Entries


class TnsReader:
    """Reads files that together list one tensor: run its `tasks`, then `finish`. Collective."""

    def __init__(self, key: str, source: Source, paths: list[Path], comm: Communicator) -> None:
        self._key, self._source, self._comm = key, source, comm
        files = {path: TextFile(path, source.encoding or "utf-8", key) for path in paths}
        firsts = [first for first in survey(paths, lambda path: first_entry(files[path]), comm) if first]
        if not firsts:
            raise InputError(f"{paths[0]} is empty. It needs a line for each nonzero: indices, then a value.")
        place, order = firsts[0]
        self._modes = mode_names(source.modes, order, f"{place}: the entry", key)
        if source.shape and len(source.shape) != order:
            raise InputError(f"{place}: the entry has {order} modes, but {key}.shape has {len(source.shape)}.")
        self.tasks = [Task(file, self._take) for file in files.values()]
        self._chunks: list[Entries] = []
        self._has_zero = False
        self._largest = [(-1, "")] * order  # each mode's index, and where it stands

    def finish(self) -> Reading:
        comm, source = self._comm, self._source
        has_zero = comm.max([int(self._has_zero)])[0]
        base = source.index_base if source.index_base is not None else 0 if has_zero else 1
        largest = [max(found, key=lambda each: each[0]) for found in zip(*comm.gather_all(self._largest), strict=True)]
        shape = source.shape or [index + 1 - base for index, _ in largest]
        with comm.agreement():
            for mode, rows, (index, place) in zip(self._modes, shape, largest, strict=True):
                found = f"{place}: index {index} of {mode}"
                if index >= rows + base:
                    raise InputError(
                        f"{found} is outside {base} to {rows + base - 1}. "
                        f"Correct it, or {self._key}.shape or index_base."
                    )
                cause = f"{self._key}.shape" if source.shape else found
                check_length(rows, NUMBER_BYTES, cause, "Correct it, or number the rows without gaps.", comm)
        for chunk in self._chunks:
            for indices in chunk.coords:
                indices -= base
        axes = [Axis(np.arange(base, base + rows), declared=bool(source.shape)) for rows in shape]
        return Reading(dict(zip(self._modes, axes, strict=True)), self._chunks, source.absent or "zero")

    def _take(self, block: Block) -> None:
        width = len(self._modes) + 1
        lines, (*coords, values) = parse(block, width)
        if not len(values):
            return
        if np.isinf(values).any():
            line = lines[np.isinf(values).argmax()]
            raise block.error(line, "the value is infinite. Correct it, or write nan for a missing cell.")
        least = self._source.index_base or 0
        for number, (mode, indices) in enumerate(zip(self._modes, coords, strict=True)):
            low, high = indices.argmin(), indices.argmax()
            if indices[low] < least or indices[high] > MAX_ROWS:
                at = low if indices[low] < least else high
                advice = f"set {self._key}.index_base to 0" if indices[at] == 0 else "number the rows afresh"
                raise block.error(
                    lines[at],
                    f"index {indices[at]:.0f} of {mode} is outside {least} to {MAX_ROWS}. Correct it, or {advice}.",
                )
            self._has_zero |= bool(indices[low] == 0)
            if indices[high] > self._largest[number][0]:
                self._largest[number] = int(indices[high]), f"{block.path}, line {lines[high]}"
        self._chunks.append(Entries(tuple(coords), values).narrowed())
