"""A tensor's statistics, gathered while its block is packed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpctensor.backends.base import Arrangement, Backend
from hpctensor.backends.tiling import run_starts
from hpctensor.objective.loss import Loss
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import Ownership
from hpctensor.tensor import Array, Entries


@dataclass(frozen=True)
class Totals:
    """Counts and sums over the whole tensor."""

    cells: int
    listed: int
    missing: int
    zeros: int
    """Cells that are zero because they are not listed."""
    sum: float
    sum_of_squares: float
    mass: float
    """The sum of absolute values."""
    largest: float
    typical_model: float
    """About what a model's value is at a listed cell."""
    imbalance: float
    """The largest block's entries over the mean."""

    @property
    def observed(self) -> int:
        return self.listed + self.zeros


class Tally:
    """Adds up a block's statistics tile by tile, while each tile's coordinates are at hand."""

    def __init__(self, factors: Sequence[Ownership], only_listed: bool, backend: Backend) -> None:
        self._factors, self._only_listed, self._backend = factors, only_listed, backend
        self._counts, self._sums = np.zeros(2, np.int64), np.zeros(3)
        self._largest = 0.0
        self._rows = [backend.xp.zeros((2, len(factor.local))) for factor in factors]
        self._outside_domain: list[tuple[tuple[int, ...], float]] = []

    def add(self, listed: Entries, missing: Entries, arrangement: Arrangement, loss: Loss) -> None:
        x = listed.values.astype(float)
        sizes = abs(x)
        self._counts += len(listed), len(missing)
        with np.errstate(over="ignore"):
            self._sums += float(x.sum()), float(x @ x), float(sizes.sum())
        marked = listed if self._only_listed else missing
        self._largest = max(self._largest, float(sizes.max()) if len(sizes) else 0.0)
        if len(listed):
            self._add_masses(listed.coords, sizes, arrangement)
        for rows, index in zip(self._rows, marked.coords, strict=True):
            self._backend.xp.add.at(rows[1], index, 1.0)
        if not (admitted := loss.admits(x)).all():
            bad = listed[~admitted]
            coords = [self._backend.to_host(index) for index in bad.coords]
            first = int(np.lexsort(coords[::-1])[0])
            cell = tuple(int(f.local[index[first]]) for f, index in zip(self._factors, coords, strict=True))
            self._outside_domain.append((cell, float(bad.values[first])))

    def _add_masses(self, coords: Sequence[Array], sizes: Array, arrangement: Arrangement) -> None:
        # Additions to one row wait for each other, so each run is added up first.
        add, starts = self._backend.xp.add, run_starts([coords[mode] for mode in arrangement.outer])
        of_runs = add.reduceat(sizes, starts)
        for mode in arrangement.outer:
            add.at(self._rows[mode][0], coords[mode].take(starts), of_runs)
        for mode in arrangement.inner:
            add.at(self._rows[mode][0], coords[mode], sizes)

    def note_first_unlisted(self, entries: Entries, block_rows: Sequence[np.ndarray]) -> None:
        """Narrows down, mode by mode, on the first row that has fewer entries than cells."""
        if len(entries) == math.prod(map(len, block_rows)):
            return
        coords, cell = [self._backend.to_host(index) for index in entries.coords], []
        for n, (rows, factor) in enumerate(zip(block_rows, self._factors, strict=True)):
            cells = float(math.prod(map(len, block_rows[n + 1 :])))
            row = rows[np.argmax(np.bincount(coords[n], minlength=len(factor.local))[rows] < cells)]
            coords = [index[coords[n] == row] for index in coords]
            cell.append(int(factor.local[row]))
        self._outside_domain.append((tuple(cell), 0.0))

    def first_outside_domain(self, comm: Communicator) -> tuple[tuple[int, ...], float] | None:
        return min(filter(None, comm.allgather(min(self._outside_domain, default=None))), default=None)

    def totals(self, cells: int, busy_cells: float, comm: Communicator) -> Totals:
        listed, missing = comm.sum(self._counts).tolist()
        zeros = 0 if self._only_listed else cells - listed - missing
        imbalance = comm.max(self._counts[:1])[0] * comm.size / max(listed, 1)
        total, squares, mass = comm.sum(self._sums).tolist()
        largest = float(comm.max([self._largest])[0])
        typical = mass / max(listed, busy_cells if zeros else 1)
        return Totals(
            cells, listed, cells - listed - zeros, zeros, total, squares, mass, largest, typical, float(imbalance)
        )

    def rows(self, shape: Sequence[int], comm: Communicator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        mass, coverage = [], []
        for factor, local, length in zip(self._factors, self._rows, shape, strict=True):
            everywhere = np.zeros((2, factor.length))
            everywhere[:, factor.local] = self._backend.to_host(local)
            sums, marked = comm.sum(everywhere)[:, factor.owned]
            share = marked / float(math.prod(shape) // length)
            mass.append(sums)
            coverage.append(share if self._only_listed else 1 - share)
        return mass, coverage
