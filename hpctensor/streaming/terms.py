"""One tensor's loss over one slice, and its gradient."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from hpctensor.backends.base import Arrangement, CellDistribution, Integrand
from hpctensor.backends.hashing import cell_keys, derive_key
from hpctensor.backends.reference import NumpyBackend
from hpctensor.objective.sampling import urn_slots
from hpctensor.parallel.blocks import count_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.streaming.basis import Basis, Member
from hpctensor.streaming.slices import Slice, no_entries, send_home
from hpctensor.tensor import Array, Entries

_ZEROS_PER_LISTED_CELL_OR_ROW, _FEWEST_ZEROS = 8, 5000
_DRAWS_IN_A_BLOCK = 2**16


class Term:
    """Its methods give this process's share, unweighted. The first process adds the closed forms."""

    def __init__(self, member: Member, entries: Entries, shape: Sequence[int], key: int, basis: Basis) -> None:
        """Collective."""
        self.member, self._basis = member, basis
        unknown = np.isnan(entries.values)
        listed = entries[~unknown if member.absent == "missing" else ~unknown & (entries.values != 0)]
        x = listed.values.astype(float)
        self.count, self.missing, self.sum, self.squares = basis.comm.sum([len(x), unknown.sum(), x.sum(), x @ x])
        if member.absent == "missing":
            zeros = no_entries(len(shape))
        elif member.zero_sum:
            zeros = Entries(entries[unknown].coords, np.full(unknown.sum(), -1.0))
        else:
            wanted = max(_ZEROS_PER_LISTED_CELL_OR_ROW * max(int(self.count), sum(shape)), _FEWEST_ZEROS)
            zeros = _zeros(entries[entries.values != 0], shape, wanted, key, basis.comm)
        self.listed, self.zeros = self._placed(listed), self._placed(zeros)
        """A value of `zeros` is the number of zero cells that it stands for."""

    @property
    def size(self) -> float:
        """What its loss is divided by: the squared norm for least squares, events for Poisson, else listed cells."""
        return {"squares": self.squares, "total": self.sum, None: self.count}[self.member.loss.zero_sum]

    def loss(self, time_row: np.ndarray) -> float:
        member, wanted = self.member, [None] * (len(self.member.modes) + 1)
        loss = self._sum(0, member.at_listed, time_row, wanted, 1.0)
        loss = float(loss + self._sum(1, member.loss.weighted_zero, time_row, wanted, 1.0))
        if member.zero_sum and self._basis.comm.is_root:
            grams, sums = self._basis.moments(member)
            loss += time_row @ grams @ time_row if member.zero_sum == "squares" else sums @ time_row
        return loss

    def add_gradient(
        self, time_row: np.ndarray, gradients: dict[str, Array], scale: float, at_listed: str | None = "listed"
    ) -> None:
        """`at_listed` names the slope that the listed cells take, if any."""
        member, basis = self.member, self._basis
        if at_listed:
            self.add_listed(time_row, gradients, scale, at_listed)
        self._sum(1, member.slopes["zeros"], time_row, [*map(gradients.get, member.modes), None], scale)
        for mode in member.modes if member.zero_sum and basis.comm.is_root else ():
            if mode in gradients:
                grams, sums = basis.moments(member, without=mode)
                if member.zero_sum == "squares":
                    gradients[mode] += basis.factors[mode] @ basis.on_device(
                        2 * scale * grams * np.outer(time_row, time_row)
                    )
                else:
                    gradients[mode] += basis.on_device(scale * sums * time_row)

    def add_listed(self, time_row: np.ndarray, gradients: dict[str, Array], scale: float, slope: str) -> None:
        self._sum(0, self.member.slopes[slope], time_row, [*map(gradients.get, self.member.modes), None], scale)

    def design(self, cells: Entries) -> Array:
        """The matrix that takes a time row to the model's values at the cells."""
        product = self._basis.backend.xp.asarray(self.member.signs)
        for mode, index in zip(self.member.modes, cells.coords, strict=False):
            product = product * self._basis.factors[mode].take(index, axis=0)
        return product

    def _sum(self, part: int, integrand: Integrand, time_row: np.ndarray, gradients: list, scale: float) -> Array:
        basis, member = self._basis, self.member
        if not self._tiles[part]:
            return 0.0
        factors = [*(basis.factors[mode] for mode in member.modes), basis.on_device([time_row * member.signs])]
        return basis.backend.mttkrp(self._tiles[part], factors, gradients, integrand, scale)

    @cached_property
    def _tiles(self) -> list:
        unsorted = Arrangement.unsorted(len(self.member.modes) + 1)
        return [self._basis.backend.pack(cells, unsorted) for cells in (self.listed, self.zeros)]

    def _placed(self, cells: Entries) -> Entries:
        """On the device, in one set of types for every slice, and with row 0 of the time mode and the weights."""
        xp = self._basis.backend.xp
        padding = [xp.zeros(len(cells), np.uint32)] * (len(self.member.modes) + 1 - len(cells.coords))
        coords = (xp.asarray(index.astype(np.uint32)) for index in cells.coords)
        return Entries((*coords, *padding), xp.asarray(cells.values.astype(float)))


def terms_of(piece: Slice, key: int, basis: Basis) -> list[Term]:
    """Collective."""
    terms = []
    for t, (name, member) in enumerate(basis.members.items()):
        if name in piece.entries:
            shape = [piece.lengths[mode] for mode in member.modes if mode in piece.lengths]
            terms.append(Term(member, piece.entries[name], shape, derive_key(key, t), basis))
    return terms


def _zeros(taken: Entries, shape: Sequence[int], wanted: int, key: int, comm: Communicator) -> Entries:
    """All the zeros if they are few, and else a sample that is the same on any number of processes."""
    is_sampled, chunks = math.prod(shape) > 2 * wanted, []
    count = wanted if is_sampled else math.prod(shape)
    if is_sampled:
        counts = [comm.sum(own) for own in count_rows([taken], shape)]
        urn = CellDistribution(*urn_slots([np.arange(rows) for rows in shape], counts), rejected=np.zeros(0, np.uint64))
    for start in range(comm.index * _DRAWS_IN_A_BLOCK, count, comm.size * _DRAWS_IN_A_BLOCK):
        size = min(_DRAWS_IN_A_BLOCK, count - start)
        if is_sampled:
            drawn = NumpyBackend(np.dtype(float)).sample_cells(urn, size, derive_key(key, start))
            chunks.append(Entries(drawn.coords, drawn.values / count))
        else:
            chunks.append(Entries(np.unravel_index(np.arange(start, start + size), shape), np.ones(size)))
    cells = Entries.join([no_entries(len(shape)), *send_home(chunks, len(shape), comm)])
    return cells[~np.isin(cell_keys(cells.coords), cell_keys(taken.coords))]
