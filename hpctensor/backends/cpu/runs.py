"""The CPU's tiles: entries in runs that share their outer rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpctensor.backends.base import TYPE_NAMES, Arrangement
from hpctensor.backends.cpu.machine import address
from hpctensor.backends.tiling import run_starts
from hpctensor.tensor import Entries


@dataclass(frozen=True)
class Runs:
    """Outer modes have an index for each run, inner modes for each entry, in sort order."""

    arrangement: Arrangement
    ends: np.ndarray
    indices: tuple[np.ndarray, ...]
    values: np.ndarray

    @staticmethod
    def of(entries: Entries, arrangement: Arrangement) -> "Runs":
        outer = [entries.coords[mode] for mode in arrangement.outer]
        starts = run_starts(outer) if outer else np.zeros(1, np.int64)
        return Runs(
            arrangement,
            ends=np.append(starts[1:], len(entries)),
            indices=(
                *(index.take(starts).astype(np.uint32) for index in outer),
                *(np.ascontiguousarray(entries.coords[mode]) for mode in arrangement.inner),
            ),
            values=np.ascontiguousarray(entries.values),
        )

    @cached_property
    def types(self) -> tuple[tuple[str, ...], str]:
        return tuple(TYPE_NAMES[index.dtype] for index in self.indices), TYPE_NAMES[self.values.dtype]

    @cached_property
    def arguments(self) -> tuple[int, ...]:
        """The kernel's first ones."""
        return len(self.ends), len(self.values), *map(address, (self.ends, self.values, *self.indices))
