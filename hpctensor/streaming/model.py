"""A stream's current model, and the objective of one slice under it.

It has the structure and the layout of any fit. Its factor for the streamed mode has one row, the time row: the weights
of the components in the slice at hand.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from hpctensor.backends.base import Arrangement, Backend
from hpctensor.backends.dense import moments
from hpctensor.backends.hashing import derive_key
from hpctensor.cp.constraints import L1, Nonnegative, Ridge, value_of
from hpctensor.cp.factors import Factors
from hpctensor.cp.penalties import Penalty, scaled_constraints, weigh
from hpctensor.cp.structure import Structure
from hpctensor.objective.data import Cells, PackedTensor, TensorStats
from hpctensor.objective.losses import Loss
from hpctensor.objective.objective import Objective
from hpctensor.objective.sampling import Sampler
from hpctensor.objective.sums import Summation, exact_parts
from hpctensor.objective.term import Term
from hpctensor.parallel.blocks import count_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import SpreadRows, all_rows
from hpctensor.streaming.rows import (
    ROWS_IN_TURN,
    LazyRows,
    Matrix,
    WorkingSetLayout,
    own_ids,
    own_rows,
    rows_of,
    touched_rows,
)
from hpctensor.streaming.slices import Slice, no_entries, owns_cells
from hpctensor.tensor import Absent, Array, Entries

FLOOR = 2e-3
"""A positive factor's entries are kept above this share of their column's mean, so that a row can come alive."""

OUTLIER_WEIGHT = 0.5
"""A slice with no more weight than this is an outlier, which is neither rehearsed nor given to a challenger."""

# The sample of zeros, where their loss has no closed form.
_ZEROS_PER_LISTED_CELL_OR_ROW = 8
_FEWEST_ZEROS = 5000


@dataclass(frozen=True)
class StreamedTensor:
    """What a stream needs to know of a tensor to make the objective of a slice."""

    name: str
    absent: Absent
    loss: Loss
    weight: float
    typical: float
    """About what the model's value is at a listed cell."""
    observed: float
    """The share of its cells that are not missing."""

    @property
    def path(self) -> Summation:
        """How a slice's loss is summed over its cells."""
        return "listed cells" if self.absent == "missing" else "closed form" if self.loss.zero_sum else "fixed sample"


class StreamModel:
    """The factors of a stream, with their rows distributed cyclically. Its methods are collective.

    `stored` has all rows. `factors` has the working set, which `select_rows` takes out and `store` puts back: all of a
    short factor, and of a long one only the rows that a slice needs.
    """

    def __init__(
        self,
        structure: Structure,
        streamed: str,
        tensors: Sequence[StreamedTensor],
        factors: Mapping[str, np.ndarray],
        backend: Backend,
        comm: Communicator,
    ) -> None:
        """`factors` are this process's rows, for every mode but the streamed one. It takes them over."""
        self.structure = structure
        self.tensors = tensors
        self.backend = backend
        self.comm = comm
        self.time = structure.names.index(streamed)
        self.spatial = [n for n in range(len(structure.factors)) if n != self.time]
        self.free = [n for n in self.spatial if not structure.factors[n].is_fixed]
        self.rank = next(iter(factors.values())).shape[1]
        self.lengths: list[int] = comm.sum([len(factors.get(name, ())) for name in structure.names]).tolist()
        self.lengths[self.time] = 1
        self.stored = {n: LazyRows(backend.to_device(factors[structure.names[n]])[0], backend) for n in self.spatial}
        self.positions: dict[int, Array] = {}
        """For each factor that is only partly in the working set, where that part lies among this process's rows."""
        self._moments: dict[int, list[Array]] = {}
        """For some long factors, the `local_moments` of all this process's rows."""
        self._pending_scales: dict[int, np.ndarray] = {}
        self._has_all_rows = False
        self.time_sums = self.sums_of(np.zeros((0, self.rank)))
        """The decayed `sums_of` the time rows so far, which stand for the streamed mode in the penalties."""

    def grow(self, lengths: Mapping[str, int]) -> None:
        """Adds rows until each mode has the given length. They are 0, or in a positive factor at the `FLOOR`."""
        for n in self.spatial:
            factor = self.structure.factors[n]
            rows = self.stored[n]
            if (wanted := lengths.get(factor.name, 0)) > self.lengths[n]:
                fill = FLOOR * self.means_of(rows, self.lengths[n]) * factor.positive
                added = len(range(self.comm.index, wanted, self.comm.size)) - len(rows)
                rows.extend(len(rows) + added, fill)
                if n in self._moments:
                    of_one = self._moments_of(n, self.backend.to_device(fill[None])[0])
                    self._moments[n] = [old + added * new for old, new in zip(self._moments[n], of_one, strict=True)]
                self.lengths[n] = wanted
                self._has_all_rows = False

    def select_rows(self, piece: Slice | None = None, turn: int | None = None, with_copies: bool = True) -> None:
        """Makes the working set: the rows that a slice touches, or with no slice all rows.

        With the slice's number as `turn`, it also takes the next `ROWS_IN_TURN` rows of each long factor. Without
        `with_copies`, a process gets only the rows that it owns.
        """
        touched = self._touched(piece) if piece else {}
        if self._has_all_rows and with_copies and not touched:
            return
        backend = self.backend
        comm = self.comm
        ownership = {}
        for n, (name, length) in enumerate(zip(self.structure.names, self.lengths, strict=True)):
            whole = all_rows if with_copies or n == self.time else own_rows
            ownership[name] = touched_rows(length, touched[n], turn, comm) if n in touched else whole(length, comm)
        self.layout = layout = WorkingSetLayout(self.structure, ownership, backend, comm)
        self.factors = Factors(layout, backend.zeros((layout.size, self.rank)))
        self.positions = {n: backend.xp.asarray(layout.ownership[n].owned // comm.size) for n in touched}
        self._has_all_rows = with_copies and not touched
        for n in self.spatial:
            if n not in touched:
                self.factors[n][:] = self.stored[n].whole()
                continue
            if n not in self._moments:
                self._moments[n] = self._moments_of(n, self.stored[n].whole())
            self.factors[n][:] = self.stored[n].peek(self.positions[n])
            layout.left_out[n] = list(map(np.subtract, self._moments[n], self._moments_of(n, self.factors[n])))

    def scale_other_rows(self, n: int, scale: np.ndarray) -> None:
        """Multiplies the columns of factor n by `scale` in the rows outside the working set, in constant time."""
        penalties = self.structure.factors[n].penalties
        parts = [np.outer(np.append(scale, 1), scale).ravel(), *(scale**each.degree for each in penalties)]
        self.layout.left_out[n] = list(map(np.multiply, self.layout.left_out[n], map(self.backend.xp.asarray, parts)))
        self._pending_scales[n] = scale

    def store(self) -> None:
        """Writes the working set back to the stored factors."""
        for n in self.free:
            rows = self.stored[n]
            rows.open(self.positions.get(n))
            rows.change_others(self._pending_scales.pop(n, 1.0))
            rows.close(self.factors[n])
            self._moments.pop(n, None)
            if n in self.positions:
                self._moments[n] = self.layout.local_moments(self.factors.buffer, [n])

    def extended(self, n: int, rows: Array) -> Array:
        """Returns an array that has a row for each owned row of factor n, padded with zeros if that has grown."""
        if len(rows) == len(self.stored[n]):
            return rows
        longer = self.backend.zeros((len(self.stored[n]), rows.shape[1]))
        longer[: len(rows)] = rows
        return longer

    def column_means(self, rows: Array, others: LazyRows | None = None) -> Array:
        """Returns the column means of a matrix, of which each process has some rows.

        If `rows` were opened from a longer matrix, that is given as `others`, and the means are over all of it.
        """
        sums = np.ones_like(rows, shape=(len(rows),)) @ rows
        count = len(rows)
        if others is not None:
            sums = (sums + others.sums()).astype(rows.dtype)
            count = len(others)
        if self.comm.size == 1:
            return sums / count
        *totals, count = self.comm.sum(np.append(self.backend.to_host(sums), count))
        return self.backend.to_device(np.array(totals) / count)[0]

    def means_of(self, rows: LazyRows, length: int) -> np.ndarray:
        """Returns the column means of a distributed matrix with `length` rows in all, on the host."""
        return self.comm.sum(self.backend.to_host(rows.sums())) / length

    def distributed(self, n: int, rows: Array | None = None) -> SpreadRows:
        """Returns factor n, or an array with its rows, as a distributed matrix on the host. It may be a view."""
        own = self.backend.to_host(self.stored[n].whole() if rows is None else rows)
        return SpreadRows(own, own_ids(self.lengths[n], self.comm), self.lengths[n], self.comm)

    def owned(self, matrix: Matrix) -> Array:
        """Returns this process's rows of a checkpoint's matrix, on the device."""
        return self.backend.to_device(rows_of(matrix, self.comm))[0]

    def set_time_row(self, row: np.ndarray) -> None:
        self.factors.assign(self.time, row[None])

    def invalidate(self) -> None:
        """Discards the cached copies and moments, after the factors have been changed in place."""
        self.factors = Factors(self.layout, self.factors.buffer)

    def sums_of(self, time_rows: np.ndarray) -> np.ndarray:
        """Returns the columns' squared norms, and below them the value of each of the streamed mode's penalties."""
        penalties = self.structure.factors[self.time].penalties
        return np.array([np.square(time_rows).sum(axis=0), *(each.value(time_rows) for each in penalties)])

    def penalty(self, time_sums: np.ndarray | None = None, backend: Backend | None = None) -> Penalty:
        """Returns the penalty of a fit whose streamed mode had these `sums_of`, by default the decayed ones."""
        if not self.structure.is_penalised:
            return Penalty(0.0, [factor.constraints for factor in self.structure.factors])
        squares = self.factors.moments.squared_norms()
        costs = list(self.factors.moments.costs)
        squares[self.time], *costs[self.time] = self.time_sums if time_sums is None else time_sums
        return scaled_constraints(self.structure, weigh(self.structure, squares, costs), backend or self.backend)

    def objective_of(self, piece: Slice, key: int) -> Objective:
        """Returns the objective of a slice whose rows are in the working set. `key` seeds its sample of zeros."""
        return Objective(self.layout, [self._term(t, piece, derive_key(key, t)) for t in range(len(self.tensors))])

    def _term(self, t: int, piece: Slice, key: int) -> Term:
        """Returns tensor t's term of the objective. It has no cells if the slice lacks that tensor."""
        tensor = self.tensors[t]
        modes = self.structure.modes[t]
        backend = self.backend
        comm = self.comm
        shape = [1 if n == self.time else piece.lengths.get(self.structure.names[n], 1) for n in modes]
        listed_modes = self._listed_modes(t)
        entries = piece.entries.get(tensor.name, no_entries(len(listed_modes)))
        # One set of types for every slice, so that one kernel serves.
        coords = np.zeros((len(modes), len(entries)), np.uint32)
        for k, index in zip(listed_modes, entries.coords, strict=True):
            is_part = modes[k] in self.positions
            coords[k] = np.searchsorted(self.layout.ownership[modes[k]].local, index) if is_part else index
        cells = Cells.of(
            Entries(tuple(backend.xp.asarray(coords)), backend.xp.asarray(entries.values, float)), tensor.absent
        )
        is_present = tensor.name in piece.entries
        stats = TensorStats.of(comm.sum(cells.sums(backend)), math.prod(shape) * is_present, tensor.absent)
        path = tensor.path if is_present else "listed cells"
        rows = []
        counts = []
        if path == "fixed sample":
            rows = [np.arange(length) for length in shape]
            counts = [comm.sum(own) for own in count_rows([Entries(tuple(coords), entries.values)], shape)]
        listed, missing = (backend.pack(each, Arrangement.unsorted(len(modes))) for each in cells)
        data = PackedTensor(tensor.name, tensor.absent, listed, missing, cells, stats, backend, comm, (), rows, counts)
        if path != "fixed sample":
            return Term(data, tensor.loss, tensor.weight, path, exact_parts(data, tensor.loss, path))
        zeros = max(_ZEROS_PER_LISTED_CELL_OR_ROW * max(stats.listed, sum(shape)), _FEWEST_ZEROS)
        parts = Sampler(data).shared_sample(tensor.loss, zeros, key, partial(_is_here, listed_modes, comm))
        return Term(data, tensor.loss, tensor.weight, path, parts)

    def _touched(self, piece: Slice) -> dict[int, np.ndarray]:
        """Returns, for each factor with far more rows than the slice has cells, the rows of this process's cells."""
        long = [n for n in self.spatial if self.lengths[n] > 2 * ROWS_IN_TURN and self._allows_lazy_update(n)]
        cells = self.comm.sum([sum(map(len, piece.entries.values()))])[0] if long else 0
        touched = {n: [np.zeros(0, np.int64)] for n in long if self.lengths[n] > 2 * ROWS_IN_TURN + cells}
        for t, tensor in enumerate(self.tensors):
            if entries := piece.entries.get(tensor.name):
                for k, index in zip(self._listed_modes(t), entries.coords, strict=True):
                    touched.get(self.structure.modes[t][k], []).append(index)
        return {n: np.concatenate(parts) for n, parts in touched.items()}

    def _allows_lazy_update(self, n: int) -> bool:
        """Returns whether a slice only scales the columns of factor n in the rows that it does not touch."""
        users = [tensor for tensor, modes in zip(self.tensors, self.structure.modes, strict=True) if n in modes]
        is_scalable = all(type(each) in (Nonnegative, Ridge, L1) for each in self.structure.factors[n].constraints)
        return is_scalable and all(tensor.path != "fixed sample" for tensor in users)

    def _listed_modes(self, t: int) -> list[int]:
        """Returns the axes of tensor t for which a slice has coordinates: all but time and a factor of weights."""
        factors = self.structure.factors
        return [k for k, n in enumerate(self.structure.modes[t]) if n != self.time and not factors[n].is_weights]

    def _moments_of(self, n: int, rows: Array) -> list[Array]:
        """Returns the Gram matrix, column sums and penalties of some rows of factor n, as `local_moments` does."""
        costs = [value_of(each, rows) for each in self.structure.factors[n].penalties]
        return [moments(self.backend, rows).ravel(), *costs]


def _is_here(modes: Sequence[int], comm: Communicator, coords: Sequence[Array]) -> Array:
    return comm.size == 1 or owns_cells([coords[k] for k in modes], comm)


class SolvedSlice(NamedTuple):
    """A slice with the time row that was found for it."""

    number: int
    time_row: np.ndarray
    piece: Slice | None
    """None for a row of a saved model."""
    weight: float = 1.0
    """Its weight beside other slices."""
