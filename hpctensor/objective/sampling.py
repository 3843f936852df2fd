"""Unbiased estimates of a loss and its gradient from samples (Kolda and Hong, 2020).

Each process samples its own block. Cells are drawn with more weight on busy rows, where the model and so
the loss at zeros is largest; a draw counts for one over its probability.
"""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from hpctensor.backends.base import Arrangement, Backend, CellDistribution, Integrand
from hpctensor.backends.hashing import cell_keys, derive_key
from hpctensor.objective.data import PackedTensor
from hpctensor.objective.loss import Loss
from hpctensor.objective.sums import OverEntries, Part
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries

Scheme: TypeAlias = Literal["stratified", "semi_stratified"]

# Every row has one slot, which bounds the weight of a draw; the busy rows share these.
_EXTRA_SLOTS_PER_ROW = 8


class Sampler:
    def __init__(self, data: PackedTensor, backend: Backend, comm: Communicator) -> None:
        assert data.coordinates is not None
        self._data, self._backend, self._comm = data, backend, comm
        self._listed, self._missing = data.coordinates
        self._unsorted = Arrangement.unsorted(len(data.modes))
        self._has_zeros = data.totals.zeros > 0 and all(len(rows) for rows in data.block_rows)
        if self._has_zeros:
            rows, odds, starts = map(backend.xp.asarray, urn_slots(data.block_rows, data.block_counts))
            taken = np.concatenate([cell_keys(self._listed.coords), cell_keys(self._missing.coords)])
            self._any_cell = CellDistribution(rows, odds, starts, rejected=taken[:0])
            self._zero_cell = CellDistribution(rows, odds, starts, rejected=np.sort(taken))

    def fixed_sample(self, loss: Loss, zeros: int, key: int) -> list[Part]:
        """All the listed cells and a sample of the zeros. Unlike a semi-stratified sum, it is bounded below."""
        listed = OverEntries(self._backend, self._data.listed, loss.whole)
        return [listed, *self._cells("stratified", loss.weighted_zero, zeros, key)]

    def gradient_sample(self, loss: Loss, scheme: Scheme, nonzeros: int, zeros: int, key: int) -> list[Part]:
        """Sizes are for the whole job. The parts give a gradient, and no value."""
        at_zero = Integrand(None, loss.weighted_zero.slope)
        counted_twice = scheme == "semi_stratified" and self._data.totals.zeros > 0
        listed = Integrand(None, (loss.excess if counted_twice else loss.whole).slope)
        parts = [self._entries(self._listed, self._data.listed, listed, 1.0, nonzeros, derive_key(key, 0))]
        if counted_twice:
            parts += [self._entries(self._missing, self._data.missing, at_zero, -1.0, nonzeros, derive_key(key, 1))]
        return parts + self._cells(scheme, at_zero, zeros, derive_key(key, 2))

    def _entries(self, entries: Entries, tiles: list, integrand: Integrand, sign: float, wanted: int, key: int) -> Part:
        count = self._share(wanted)
        if count >= len(entries):
            return OverEntries(self._backend, tiles, integrand, sign)
        sample = self._backend.sample_entries(entries, count, derive_key(key, self._comm.index))
        return self._part(sample, integrand, sign * len(entries) / count)

    def _cells(self, scheme: Scheme, integrand: Integrand, wanted: int, key: int) -> list[Part]:
        if not self._has_zeros:
            return []
        urn, count = self._zero_cell if scheme == "stratified" else self._any_cell, self._share(wanted)
        sample = self._backend.sample_cells(urn, count, derive_key(key, self._comm.index))
        return [self._part(sample, integrand, 1 / count)]

    def _part(self, sample: Entries, integrand: Integrand, scale: float) -> Part:
        return OverEntries(self._backend, self._backend.pack(sample, self._unsorted), integrand, scale)

    def _share(self, wanted: int) -> int:
        return math.ceil(wanted / self._comm.size)


def urn_slots(rows: Sequence[np.ndarray], counts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `rows`, `odds` and `starts` of an urn, from each mode's rows and the entries in each."""
    slot_rows, odds = [], []
    for own, busy in zip(rows, counts, strict=True):
        slots = 1 + np.rint(_EXTRA_SLOTS_PER_ROW * len(own) * (busy[own] / max(busy.sum(), 1))).astype(np.int64)
        slot_rows.append(np.repeat(own.astype(np.uint32), slots))
        odds.append(np.repeat(slots.sum() / slots, slots))
    return np.concatenate(slot_rows), np.concatenate(odds), np.cumsum([0, *map(len, slot_rows)])
