"""Draws a tensor of far fewer entries that equals a large one on average, for starts to race on.

A cell is kept with a chance in proportion to its size, and its value is divided by that chance.
Its coordinates decide, so the draw is the same on any number of processes.
"""

from collections.abc import Sequence

import numpy as np

from hpctensor.backends.base import Arrangement, Backend, Tile
from hpctensor.backends.hashing import scramble
from hpctensor.objective.losses import Loss
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import Ownership
from hpctensor.tensor import Array, Entries

FEWEST_ENTRIES = 2**19
# With fewer, the work on rows would take longer than that on entries. Least squares gets over rows that were guesses,
# but a positive model, which has far more minima, ends in a worse one.
_ENTRIES_PER_ROW, _ENTRIES_PER_POSITIVE_ROW = 12, 100
_LARGEST_SHARE = 1 / 4


class Thinner:
    """Takes a block's sorted tiles one by one."""

    def __init__(self, least_kept: float, factors: Sequence[Ownership], backend: Backend) -> None:
        self._least_kept, self._backend = least_kept, backend
        self._of_rows = [
            backend.xp.asarray(scramble(np.uint64(n), factor.local.astype(np.uint64)).astype(np.uint32))
            for n, factor in enumerate(factors)
        ]
        self.tiles: list[Tile] = []

    @staticmethod
    def if_worth_it(
        chunks: Sequence[Entries], factors: Sequence[Ownership], loss: Loss, backend: Backend, comm: Communicator
    ) -> "Thinner | None":
        """None where a draw that is large enough would not be much smaller than the tensor. Collective."""
        if not (loss.zero_sum or loss.nonnegative):
            return None
        entries, rows = comm.sum([sum(map(len, chunks)), sum(len(factor.owned) for factor in factors)]).tolist()
        wanted = max(FEWEST_ENTRIES, rows * (_ENTRIES_PER_POSITIVE_ROW if loss.nonnegative else _ENTRIES_PER_ROW))
        if wanted > _LARGEST_SHARE * entries:
            return None
        mass = comm.sum([sum((_mass(chunk.values) for chunk in chunks), 0.0)])[0]
        # Rounded, so that the order of the sum does not matter.
        return Thinner(float(f"{mass / wanted:.2g}"), factors, backend) if 0 < mass < np.inf else None

    def add(self, listed: Entries, arrangement: Arrangement) -> Entries:
        """Gives those that it keeps."""
        bits = sum(own.take(index) for own, index in zip(self._of_rows, listed.coords, strict=True))
        # Plain sums would keep the fourth corner of a rectangle whenever they kept the other three.
        bits = (bits ^ (bits >> np.uint32(15))) * np.uint32(0x9E3779B1)
        kept = listed[np.flatnonzero(bits * (self._least_kept / 2**32) < abs(listed.values))]
        kept = Entries(kept.coords, np.sign(kept.values) * np.maximum(abs(kept.values), self._least_kept))
        self.tiles += self._backend.pack(kept, arrangement)
        return kept


def _mass(values: Array) -> float:
    return float(np.where(np.isnan(values), 0, abs(values)).sum(dtype=float))
