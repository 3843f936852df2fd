"""Unbiased estimates of a loss and its gradient from samples (Kolda and Hong, 2020).

Cells are drawn with more weight on busy rows, where the model and so the loss at zeros is largest; a draw counts for
one over its probability.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from hpctensor.backends.base import Arrangement, CellDistribution, Integrand
from hpctensor.backends.hashing import cell_keys, derive_key
from hpctensor.objective.data import PackedTensor
from hpctensor.objective.losses import Loss
from hpctensor.objective.sums import OverEntries, Part, exact_parts
from hpctensor.tensor import Array, Entries

Scheme: TypeAlias = Literal["stratified", "semi_stratified"]

# Every row has one slot, which bounds the weight of a draw; the busy rows share these.
_EXTRA_SLOTS_PER_ROW = 8


class Sampler:
    """Samples this process's cells of a tensor. Sizes are for the whole job."""

    def __init__(self, data: PackedTensor) -> None:
        assert data.cells is not None
        self._data, self._backend, self._comm = data, data.backend, data.comm
        self._listed, self._missing = data.cells

    def fixed_sample(self, loss: Loss, zeros: int, key: int) -> list[Part]:
        """All the listed cells and a sample of the zeros. Unlike a semi-stratified sum, it is bounded below."""
        return exact_parts(self._data, loss, "listed cells") + self._cells("stratified", loss.weighted_zero, zeros, key)

    def shared_sample(
        self, loss: Loss, zeros: int, key: int, is_here: Callable[[Sequence[Array]], Array]
    ) -> list[Part]:
        """A fixed sample where every block is the whole tensor, and `is_here` says which cells this process holds.

        Each process draws all of it, so it does not depend on their number. Zeros that are few are all taken.
        """
        shape = [len(rows) for rows in self._data.block_rows]
        if (cells := math.prod(shape)) > 2 * zeros:
            sample, scale = self._backend.sample_cells(self._zero_cell, zeros, key), 1 / zeros
        else:
            coords = tuple(index.astype(np.uint32) for index in np.unravel_index(self._backend.xp.arange(cells), shape))
            sample, scale = Entries(coords, 1.0 * ~np.isin(cell_keys(coords), self._zero_cell.rejected)), 1.0
        sample = sample[(sample.values > 0) & is_here(sample.coords)]
        return [*exact_parts(self._data, loss, "listed cells"), self._part(sample, loss.weighted_zero, scale, sample)]

    def gradient_sample(self, loss: Loss, scheme: Scheme, nonzeros: int, zeros: int, key: int) -> list[Part]:
        """Parts that give a gradient, and no value."""
        at_zero = Integrand(None, loss.weighted_zero.slope)
        counted_twice = scheme == "semi_stratified" and self._data.stats.zeros > 0
        listed = replace(loss.excess if counted_twice else loss.whole, value=None)
        parts = [self._entries(self._listed, self._data.listed, listed, 1.0, nonzeros, derive_key(key, 0))]
        if counted_twice:
            parts += [self._entries(self._missing, self._data.missing, at_zero, -1.0, nonzeros, derive_key(key, 1))]
        return parts + self._cells(scheme, at_zero, zeros, derive_key(key, 2))

    @cached_property
    def _any_cell(self) -> CellDistribution:
        slot_rows, odds = [], []
        for own, busy in zip(self._data.block_rows, self._data.block_counts, strict=True):
            slots = 1 + np.rint(_EXTRA_SLOTS_PER_ROW * len(own) * (busy[own] / max(busy.sum(), 1))).astype(np.int64)
            slot_rows.append(np.repeat(own.astype(np.uint32), slots))
            odds.append(np.repeat(slots.sum() / slots, slots))
        arrays = np.concatenate(slot_rows), np.concatenate(odds), np.cumsum([0, *map(len, slot_rows)])
        rows, odds, starts = map(self._backend.xp.asarray, arrays)
        return CellDistribution(rows, odds, starts, rejected=self._backend.xp.zeros(0, np.uint64))

    @cached_property
    def _zero_cell(self) -> CellDistribution:
        taken = np.concatenate([cell_keys(self._listed.coords), cell_keys(self._missing.coords)])
        return replace(self._any_cell, rejected=np.sort(taken))

    def _entries(self, entries: Entries, tiles: list, integrand: Integrand, sign: float, wanted: int, key: int) -> Part:
        count = self._share(wanted)
        if count >= len(entries):
            return OverEntries(self._backend, tiles, integrand, sign)
        sample = self._backend.sample_entries(entries, count, derive_key(key, self._comm.index))
        return self._part(sample, integrand, sign * len(entries) / count)

    def _cells(self, scheme: Scheme, integrand: Integrand, wanted: int, key: int) -> list[Part]:
        if not (self._data.stats.zeros and all(len(rows) for rows in self._data.block_rows)):
            return []
        distribution = self._zero_cell if scheme == "stratified" else self._any_cell
        count = self._share(wanted)
        sample = self._backend.sample_cells(distribution, count, derive_key(key, self._comm.index))
        return [self._part(sample, integrand, 1 / count)]

    def _part(self, sample: Entries, integrand: Integrand, scale: float, kept: Entries | None = None) -> Part:
        tiles = self._backend.pack(sample, Arrangement.unsorted(len(sample.coords)))
        return OverEntries(self._backend, tiles, integrand, scale, kept)

    def _share(self, wanted: int) -> int:
        return math.ceil(wanted / self._comm.size)
