"""A tensor's block, packed for the kernels, with the totals that the objective needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpctensor.backends.base import Backend, Tile
from hpctensor.backends.tiling import arrange, sorted_tiles
from hpctensor.objective.loss import Loss
from hpctensor.objective.tally import Tally, Totals
from hpctensor.parallel.blocks import Block
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import Ownership
from hpctensor.tensor import Absent, Entries, SparseTensor


class Cells(NamedTuple):
    listed: Entries
    missing: Entries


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
    coordinates: Cells | None
    """The cells once more, unpacked, where zeros are sampled or summed."""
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
    arrangement, only_listed = arrange(block.row_counts), tensor.absent == "missing"
    tally = Tally(factors, only_listed, backend)
    listed_tiles: list[Tile] = []
    missing_tiles: list[Tile] = []
    nothing = Entries(tuple(backend.xp.zeros(0, np.uint16) for _ in factors), backend.xp.zeros(0, np.float32))
    kept = [Cells(nothing, nothing)]
    for entries in sorted_tiles(block.chunks, block.row_counts, arrangement, backend):
        cells = _split(entries, only_listed)
        tally.add(cells.listed, cells.missing, arrangement, loss)
        listed_tiles += backend.pack(cells.listed, arrangement)
        missing_tiles += backend.pack(cells.missing, arrangement)
        if keep_coordinates:
            kept.append(cells)
    coordinates = Cells(*map(Entries.join, zip(*kept, strict=True)))
    if not only_listed and not loss.admits(np.zeros(1)).all():
        tally.note_first_unlisted(Entries.join(coordinates), block.rows)
    shape = [len(span) for span in tensor.spans]
    row_mass, row_coverage = tally.rows(shape, comm)
    return PackedTensor(
        name=tensor.name,
        modes=tensor.modes,
        spans=tensor.spans,
        absent=tensor.absent,
        grid=block.grid,
        block_rows=block.rows,
        block_counts=block.row_counts,
        listed=listed_tiles,
        missing=missing_tiles,
        coordinates=coordinates if keep_coordinates else None,
        totals=tally.totals(math.prod(shape), block.busy_cells, comm),
        row_mass=row_mass,
        row_coverage=row_coverage,
        outside_domain=tally.first_outside_domain(comm),
    )


def _split(entries: Entries, only_listed: bool) -> Cells:
    unknown = np.isnan(entries.values)
    useless = unknown if only_listed else unknown | (entries.values == 0)
    if not useless.any():
        return Cells(entries, entries[:0])
    missing = entries[:0] if only_listed else entries[unknown]
    return Cells(entries[~useless], Entries(missing.coords, np.ones_like(missing.values, dtype=np.float32)))
