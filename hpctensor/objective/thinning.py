"""Draws a tensor of far fewer entries that equals a large one on average, for starts to race on.

A cell is kept with a chance in proportion to its size, and its value is divided by that chance.
Its coordinates decide, so the draw is the same on any number of processes.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpctensor.backends.hashing import scramble
from hpctensor.objective.data import Cells, PackedTensor, TensorStats
from hpctensor.objective.losses import Loss
from hpctensor.parallel.ownership import Ownership
from hpctensor.tensor import Entries

FEWEST_ENTRIES = 2**19
# With fewer, the work on rows would take longer than that on entries. Least squares gets over rows that were guesses,
# but a positive model, which has far more minima, ends in a worse one.
_ENTRIES_PER_ROW, _ENTRIES_PER_POSITIVE_ROW = 12, 100
_LARGEST_SHARE = 1 / 4


def few_entries(data: PackedTensor, factors: Sequence[Ownership], loss: Loss) -> PackedTensor | None:
    """Missing cells are zeros in it. None where it would not be much smaller than the tensor. Collective."""
    backend, comm, stats = data.backend, data.comm, data.stats
    if data.absent == "missing" or data.arrangement is None or stats.listed < FEWEST_ENTRIES:
        return None
    rows = comm.sum([sum(len(factor.owned) for factor in factors)])[0]
    wanted = max(FEWEST_ENTRIES, rows * (_ENTRIES_PER_POSITIVE_ROW if loss.nonnegative else _ENTRIES_PER_ROW))
    if wanted > _LARGEST_SHARE * stats.listed:
        return None
    # Rounded, so that the order of the sum does not matter.
    least_kept = float(f"{stats.mass / wanted:.2g}")
    of_rows = [
        backend.xp.asarray(scramble(np.uint64(n), factor.local.astype(np.uint64)).astype(np.uint32))
        for n, factor in enumerate(factors)
    ]
    tiles, sums = [], np.zeros(5)
    for listed in map(backend.unpack, data.listed):
        bits = sum(own.take(index) for own, index in zip(of_rows, listed.coords, strict=True))
        # Plain sums would keep the fourth corner of a rectangle whenever they kept the other three.
        bits = (bits ^ (bits >> np.uint32(15))) * np.uint32(0x9E3779B1)
        kept = listed[np.flatnonzero(bits * (least_kept / 2**32) < abs(listed.values))]
        kept = Entries(kept.coords, np.sign(kept.values) * np.maximum(abs(kept.values), least_kept))
        tiles += backend.pack(kept, data.arrangement)
        sums += Cells(kept, kept[:0]).sums(backend)
    few = replace(TensorStats.of(comm.sum(sums), stats.cells, "zero"), typical_model=stats.typical_model)
    return replace(data, listed=tiles, missing=[], cells=None, stats=few)
