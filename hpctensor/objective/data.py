"""A tensor's entries on this process, packed for the kernels, with the statistics that the objective needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hpctensor.backends.base import Arrangement, Backend, Tile
from hpctensor.backends.reference import NumpyBackend
from hpctensor.backends.tiling import arrange, run_starts, run_sums, sorted_tiles
from hpctensor.objective.domain import BadCell, first_outside_domain, first_unlisted
from hpctensor.objective.losses import Loss
from hpctensor.parallel.blocks import Block
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.exchange import RowExchange
from hpctensor.parallel.ownership import Ownership
from hpctensor.tensor import Absent, Array, Entries, SparseTensor


class Cells(NamedTuple):
    listed: Entries
    missing: Entries
    """Cells marked NaN, each with the value 1."""

    @staticmethod
    def of(entries: Entries, absent: Absent) -> "Cells":
        """Leaves out what the unlisted cells are anyway."""
        unknown = np.isnan(entries.values)
        useless = unknown if absent == "missing" else unknown | entries.are_plain_zeros()
        if not useless.any():
            return Cells(entries, entries[:0])
        missing = entries[:0] if absent == "missing" else entries[unknown]
        return Cells(entries[~useless], Entries(missing.coords, np.ones_like(missing.values, dtype=np.float32)))

    def sums(self, backend: Backend) -> np.ndarray:
        """This process's share of what `TensorStats.of` takes."""
        x = self.listed.values.astype(float)
        with np.errstate(over="ignore"):
            weighted = self.listed.weighted(x)
            sums = backend.to_host(np.stack([weighted.sum(), weighted @ x, abs(weighted).sum()]))
        return np.array([len(x), len(self.missing), *sums])


@dataclass(frozen=True)
class TensorStats:
    """Counts and sums over the whole tensor. In the sums, each cell counts by its weight."""

    cells: int
    listed: int
    zeros: int
    """Cells that are zero because they are not listed."""
    sum: float
    sum_of_squares: float
    mass: float
    """The sum of absolute values."""
    largest: float = 0.0
    typical_model: float = 1.0
    """About what a model's value is at a listed cell."""
    imbalance: float = 1.0
    """The largest block's entries over the mean."""
    listed_weight: float | None = None
    """The sum of the listed cells' weights, if they have any."""

    @staticmethod
    def of(sums: np.ndarray, cells: int, absent: Absent) -> "TensorStats":
        listed, marked, total, squares, mass = sums.tolist()
        zeros = cells - int(listed) - int(marked) if absent == "zero" else 0
        return TensorStats(cells, int(listed), zeros, total, squares, mass)

    @property
    def observed(self) -> int:
        return self.listed + self.zeros

    @property
    def missing(self) -> int:
        return self.cells - self.observed

    @property
    def is_weighted(self) -> bool:
        return self.listed_weight is not None

    @property
    def total_weight(self) -> float:
        """The sum of the observed cells' weights. Without weights it is their number."""
        return self.observed if self.listed_weight is None else self.listed_weight + self.zeros

    @property
    def mean_listed_weight(self) -> float:
        return 1.0 if self.listed_weight is None else self.listed_weight / self.listed

    @property
    def mean(self) -> float:
        return self.sum / self.total_weight


@dataclass(frozen=True)
class PackedTensor:
    """A block of a tensor that is fitted, or this process's cells of a stream's slice."""

    name: str
    absent: Absent
    listed: list[Tile]
    missing: list[Tile]
    cells: Cells | None
    """The same once more, unpacked, where zeros are sampled or summed, and in a stream."""
    stats: TensorStats
    backend: Backend
    comm: Communicator
    grid: tuple[int, ...] = ()
    block_rows: Sequence[np.ndarray] = ()
    """For each mode, the local rows that lie in the block."""
    block_counts: Sequence[np.ndarray] = ()
    row_mass: list[np.ndarray] = field(default_factory=list)
    """In a fit, for each mode, the weighted sum of absolute values in each row owned here."""
    row_coverage: list[np.ndarray] = field(default_factory=list)
    """Likewise, the mean weight of the row's cells, where a missing one has 0: without weights, the share observed."""
    outside_domain: BadCell | None = None
    """The first cell that the loss does not admit, by global row ids."""
    arrangement: Arrangement | None = None
    """The order of a fit's sorted tiles."""
    array: np.ndarray | None = None
    """The dense array that the tiles are views of, if they are."""


def pack_tensor(
    tensor: SparseTensor,
    block: Block,
    factors: Sequence[Ownership],
    loss: Loss,
    keep_cells: bool,
    backend: Backend,
    comm: Communicator,
) -> PackedTensor:
    """Uses up the block's chunks. Collective."""
    arrangement = arrange(block.row_counts, block.chunks if backend.xp is np else ())
    marginals = _Marginals(factors, tensor.absent, backend)
    listed: list[Tile] = []
    missing: list[Tile] = []
    nothing = Entries(tuple(backend.xp.zeros(0, np.uint16) for _ in factors), backend.xp.zeros(0, np.float32))
    kept = [Cells(nothing, nothing)]
    sums = np.zeros(5)
    listed_weight = 0.0
    bad = []
    for entries in sorted_tiles(block.chunks, block.row_counts, arrangement, backend):
        cells = Cells.of(entries, tensor.absent)
        sums += cells.sums(backend)
        if tensor.is_weighted:
            listed_weight += float(cells.listed.weighted(backend.xp.ones(len(cells.listed))).sum())
        marginals.add(cells, arrangement)
        bad.append(first_outside_domain(cells.listed, loss))
        listed += backend.pack(cells.listed, arrangement)
        missing += backend.pack(cells.missing, arrangement)
        if keep_cells:
            kept.append(cells)
    joined = Cells(*map(Entries.join, zip(*kept, strict=True)))
    if tensor.absent == "zero" and not loss.admits(np.zeros(1)).all():
        bad.append(first_unlisted([backend.to_host(index) for index in Entries.join(joined).coords], block.rows))
    first = min((cell.renumbered([factor.local for factor in factors]) for cell in bad if cell), default=None)

    shape = [len(span) for span in tensor.spans]
    stats = TensorStats.of(comm.sum(sums), math.prod(shape), tensor.absent)
    largest, fullest, busy_cells = comm.max([marginals.largest, sums[0], block.busy_cells]).tolist()
    if tensor.is_weighted and stats.listed:
        stats = replace(stats, listed_weight=float(comm.sum([listed_weight])[0]))
    stats = replace(
        stats,
        largest=largest,
        typical_model=stats.mass / stats.mean_listed_weight / max(stats.listed, busy_cells if stats.zeros else 1),
        imbalance=fullest * comm.size / max(stats.listed, 1),
    )
    return PackedTensor(
        tensor.name,
        tensor.absent,
        listed,
        missing,
        joined if keep_cells else None,
        stats,
        backend,
        comm,
        block.grid,
        block.rows,
        block.row_counts,
        *marginals.of_owned_rows(shape, comm),
        outside_domain=min(filter(None, comm.allgather(first)), default=None),
        arrangement=arrangement,
    )


class _Marginals:
    """Adds up each row's mass and its marked cells tile by tile, while each tile's coordinates are at hand."""

    def __init__(self, factors: Sequence[Ownership], absent: Absent, backend: Backend) -> None:
        self._factors, self._absent, self._backend = factors, absent, backend
        self._rows = [backend.xp.zeros((2, len(factor.local))) for factor in factors]
        self.largest = 0.0

    def add(self, cells: Cells, arrangement: Arrangement) -> None:
        if len(cells.listed):
            sizes = abs(cells.listed.values.astype(float))
            self.largest = max(self.largest, float(sizes.max()))
            self._add_masses(cells.listed.coords, cells.listed.weighted(sizes), arrangement)
        weights = None if cells.listed.weights is None else cells.listed.weights.astype(float)
        if self._absent == "missing":
            self._mark(cells.listed, 1.0 if weights is None else weights)
            return
        self._mark(cells.missing, 1.0)
        if weights is not None:
            self._mark(cells.listed, 1 - weights)

    def _mark(self, cells: Entries, amounts: Array) -> None:
        """Adds up by row how far cells' weights lie from that of an unlisted cell."""
        for rows, index in zip(self._rows, cells.coords, strict=True):
            self._backend.xp.add.at(rows[1], index, amounts)

    def _add_masses(self, coords: Sequence[Array], sizes: Array, arrangement: Arrangement) -> None:
        # Additions to one row wait for each other, so each run is added up first.
        add = self._backend.xp.add
        starts = run_starts([coords[mode] for mode in arrangement.outer])
        of_runs = run_sums(sizes, starts)
        for mode in arrangement.outer:
            add.at(self._rows[mode][0], coords[mode].take(starts), of_runs)
        for mode in arrangement.inner:
            add.at(self._rows[mode][0], coords[mode], sizes)

    def of_owned_rows(self, shape: Sequence[int], comm: Communicator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """For each mode, the rows' masses; and likewise their coverage."""
        mass, coverage = [], []
        for factor, local, length in zip(self._factors, self._rows, shape, strict=True):
            exchange = RowExchange([factor], NumpyBackend(np.dtype(float)), comm)
            partial = exchange.zeros(2)
            partial.parts[0][:] = self._backend.to_host(local).T
            sums, marked = exchange.fold(partial).T
            share = marked / float(math.prod(shape) // length)
            mass.append(sums.copy())
            coverage.append(share if self._absent == "missing" else 1 - share)
        return mass, coverage
