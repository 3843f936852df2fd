"""Reads text that lists entries, and settles its index base and shape."""

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.numbered import checked_modes, numbered_axes
from hpctensor.io.reading import NUMBER_BYTES, Reading, check_length, mode_names
from hpctensor.io.sources import Source
from hpctensor.io.tensors.header import Header
from hpctensor.io.tensors.numbers import parse_entries
from hpctensor.io.tensors.symmetry import check_one_triangle, mirrored
from hpctensor.io.text import Block
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import MAX_ROWS, Entries


class ListedReader:
    """Reads files that together list one tensor: have it `take` their blocks, then `finish`. Collective."""

    def __init__(self, header: Header, key: str, source: Source, comm: Communicator) -> None:
        self._header, self._key, self._source, self._comm = header, key, source, comm
        self._modes = mode_names(source.modes, header.order, header.place, key)
        if source.shape and len(source.shape) != header.order:
            raise InputError(f"{header.place} has {header.order} modes, but {key}.shape has {len(source.shape)}.")
        if header.shape:
            checked_modes(header.shape, header.place, key, source, comm)
        self._stated_base = header.base if source.index_base is None else source.index_base
        self._chunks: list[Entries] = []
        self._zero = ""  # where an index 0 stands
        self._largest = [(-1, "")] * header.order  # each mode's index, and where it stands

    def take(self, block: Block) -> None:
        lines, entries = parse_entries(block, self._header.order, self._header.has_values)
        if not entries:
            return
        least = self._stated_base or 0
        for number, (mode, indices) in enumerate(zip(self._modes, entries.coords, strict=True)):
            low, high = indices.argmin(), indices.argmax()
            if indices[low] < least or indices[high] > MAX_ROWS:
                at = low if indices[low] < least else high
                advice = f"set {self._key}.index_base to 0" if indices[at] == 0 else "number the rows afresh"
                raise block.error(
                    lines[at],
                    f"index {indices[at]:.0f} of {mode} is outside {least} to {MAX_ROWS}. Correct it, or {advice}.",
                )
            if indices[low] == 0 and not self._zero:
                self._zero = f"{block.path}, line {lines[low]}"
            if indices[high] > self._largest[number][0]:
                self._largest[number] = int(indices[high]), f"{block.path}, line {lines[high]}"
        self._chunks.append(entries.narrowed())

    def finish(self) -> Reading:
        comm, header, source = self._comm, self._header, self._source
        header.check_count(int(comm.sum([sum(map(len, self._chunks))])[0]))
        largest = [max(found, key=lambda each: each[0]) for found in zip(*comm.allgather(self._largest), strict=True)]
        zero = next(filter(None, comm.allgather(self._zero)), "")
        base = self._base(zero, [index for index, _ in largest])
        declared = header.shape or source.shape
        modes = dict(zip(self._modes, declared or [index + 1 - base for index, _ in largest], strict=True))
        with comm.agreement():
            for (mode, rows), (index, place) in zip(modes.items(), largest, strict=True):
                found = f"{place}: index {index} of {mode}"
                if index >= rows + base:
                    why = f" ({zero} has an index 0)" if zero and self._stated_base is None else ""
                    keys = f"the header or {self._key}." if header.shape else f"{self._key}.shape or "
                    raise InputError(
                        f"{found} is outside {base} to {rows + base - 1}{why}. Correct it, or {keys}index_base."
                    )
                cause = f"{self._key}.shape" if source.shape else found
                check_length(rows, NUMBER_BYTES, cause, "Correct it, or number the rows without gaps.", comm)
        for chunk in self._chunks:
            for indices in chunk.coords:
                indices -= base
        if header.mirror:
            check_one_triangle(self._chunks, header, comm)
            self._chunks += [mirrored(chunk, header.mirror) for chunk in self._chunks]
        return Reading(numbered_axes(modes, base, bool(declared)), self._chunks, source.absent or "zero")

    def _base(self, zero: str, largest: list[int]) -> int:
        if self._stated_base is not None:
            return self._stated_base
        shape = self._header.shape
        if not zero and shape and self._header.count and np.less(largest, shape).all():
            raise InputError(
                f"{self._header.place}: no index is 0 or the length of its mode, so rows may count from either 0 or 1. "
                f"Set {self._key}.index_base: 1 if pyttb or MATLAB wrote the file, and 0 if GenTen did."
            )
        return 0 if zero else 1
