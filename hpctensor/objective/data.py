"""A tensor's block, packed for the kernels, with the totals that the objective needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpctensor.backends.base import Backend, Tile
from hpctensor.backends.tiling import arrange, sorted_tiles
from hpctensor.objective.loss import Loss
from hpctensor.parallel.blocks import Block
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import Ownership
from hpctensor.tensor import Absent, Entries, SparseTensor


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
    imbalance: float
    """The largest block's entries over the mean."""

    @property
    def observed(self) -> int:
        return self.listed + self.zeros


@dataclass(frozen=True)
class PackedTensor:
    name: str
    modes: tuple[str, ...]
    spans: tuple[range, ...]
    absent: Absent
    grid: tuple[int, ...]
    block_rows: list[np.ndarray]
    block_counts: list[np.ndarray]
    listed: list[Tile]
    missing: list[Tile]
    """Cells marked NaN, each with the value 1."""
    coordinates: tuple[Entries, Entries] | None
    """The listed and the missing cells once more, for samplers."""
    totals: Totals
    row_mass: list[np.ndarray]
    """For each mode, the sum of absolute values in each row owned here."""
    row_coverage: list[np.ndarray]
    """Likewise, the share of the row's cells that are observed."""
    outside_domain: tuple[tuple[int, ...], float] | None
    """The first cell that the loss does not admit, by global row ids, and its value."""


def pack_tensor(
    tensor: SparseTensor,
    block: Block,
    factors: Sequence[Ownership],
    loss: Loss,
    keep_coordinates: bool,
    backend: Backend,
    comm: Communicator,
) -> PackedTensor:
    arrangement = arrange(block.row_counts)
    tally = _Tally(factors, tensor.absent == "missing", backend)
    tiles: tuple[list[Tile], list[Tile]] = [], []
    nothing = Entries(tuple(backend.xp.zeros(0, np.uint16) for _ in factors), backend.xp.zeros(0, np.float32))
    kept = [nothing], [nothing]
    for entries in sorted_tiles(block.chunks, block.row_counts, arrangement, backend):
        listed, missing = _split(entries, tensor.absent == "missing")
        tally.add(listed, missing, loss)
        for part, packed, coordinates in zip((listed, missing), tiles, kept, strict=True):
            packed += backend.pack(part, arrangement)
            coordinates += [part] * keep_coordinates
    spans = [len(span) for span in tensor.spans]
    totals = tally.totals(math.prod(spans), comm)
    mass, coverage = tally.rows(spans, comm)
    if tensor.absent == "zero" and not loss.admits(np.zeros(1)).all():
        tally.outside_domain += _first_unlisted(Entries.join(kept[0] + kept[1]), block.rows, factors, backend)
    return PackedTensor(
        tensor.name,
        tensor.modes,
        tensor.spans,
        tensor.absent,
        block.grid,
        block.rows,
        block.row_counts,
        *tiles,
        (Entries.join(kept[0]), Entries.join(kept[1])) if keep_coordinates else None,
        totals,
        mass,
        coverage,
        min(filter(None, comm.gather_all(min(tally.outside_domain, default=None))), default=None),
    )


def _split(entries: Entries, only_listed: bool) -> tuple[Entries, Entries]:
    unknown = np.isnan(entries.values)
    useless = unknown if only_listed else unknown | (entries.values == 0)
    if not useless.any():
        return entries, entries[:0]
    missing = entries[:0] if only_listed else entries[unknown]
    return entries[~useless], Entries(missing.coords, np.ones_like(missing.values, dtype=np.float32))


def _first_unlisted(
    entries: Entries, block_rows: Sequence[np.ndarray], factors: Sequence[Ownership], backend: Backend
) -> list[tuple[tuple[int, ...], float]]:
    """Narrows down, mode by mode, on the first row that has fewer entries than cells."""
    coords, cell = [backend.to_host(index) for index in entries.coords], []
    if len(entries) == math.prod(map(len, block_rows)):
        return []
    for n, (rows, factor) in enumerate(zip(block_rows, factors, strict=True)):
        cells = float(math.prod(map(len, block_rows[n + 1 :])))
        row = rows[np.argmax(np.bincount(coords[n], minlength=len(factor.local))[rows] < cells)]
        coords = [index[coords[n] == row] for index in coords]
        cell.append(int(factor.local[row]))
    return [(tuple(cell), 0.0)]


class _Tally:
    """Adds up a block's statistics tile by tile, while each tile's coordinates are at hand."""

    def __init__(self, factors: Sequence[Ownership], only_listed: bool, backend: Backend) -> None:
        self._factors, self._only_listed, self._backend = factors, only_listed, backend
        self._counts, self._sums = np.zeros(2, np.int64), np.zeros(3)
        self._largest = 0.0
        self._rows = [backend.xp.zeros((2, len(factor.local))) for factor in factors]
        self.outside_domain: list[tuple[tuple[int, ...], float]] = []

    def add(self, listed: Entries, missing: Entries, loss: Loss) -> None:
        x = listed.values.astype(float)
        self._counts += len(listed), len(missing)
        with np.errstate(over="ignore"):
            self._sums += float(x.sum()), float(x @ x), float(abs(x).sum())
        marked, sizes = listed if self._only_listed else missing, abs(x)
        self._largest = max(self._largest, float(sizes.max()) if len(sizes) else 0.0)
        for rows, index, marked_index in zip(self._rows, listed.coords, marked.coords, strict=True):
            self._backend.xp.add.at(rows[0], index, sizes)
            self._backend.xp.add.at(rows[1], marked_index, 1.0)
        if not (admitted := loss.admits(x)).all():
            bad = listed[~admitted]
            coords = [self._backend.to_host(index) for index in bad.coords]
            first = int(np.lexsort(coords[::-1])[0])
            cell = tuple(int(f.local[index[first]]) for f, index in zip(self._factors, coords, strict=True))
            self.outside_domain.append((cell, float(bad.values[first])))

    def totals(self, cells: int, comm: Communicator) -> Totals:
        listed, missing = comm.sum(self._counts).tolist()
        zeros = 0 if self._only_listed else cells - listed - missing
        imbalance = comm.max(self._counts[:1])[0] * comm.size / max(listed, 1)
        total, squares, mass = comm.sum(self._sums).tolist()
        largest = float(comm.max([self._largest])[0])
        return Totals(cells, listed, cells - listed - zeros, zeros, total, squares, mass, largest, float(imbalance))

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
