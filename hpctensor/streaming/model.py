"""A stream's model as it stands, and the objective of one slice under it.

It has the structure and the layout of any fit. Its factor for the streamed mode has one row: that of the slice at hand.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hpctensor.backends.base import Arrangement, Backend
from hpctensor.backends.hashing import derive_key
from hpctensor.cp.factors import Factors, Layout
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
from hpctensor.parallel.ownership import Ownership
from hpctensor.streaming.slices import Slice, is_home, no_entries
from hpctensor.tensor import Absent, Array, Entries

PRIOR = 2e-3
"""A positive factor's entries are kept above this share of their column's mean, so that a row can come alive."""

_ZEROS_PER_LISTED_CELL_OR_ROW, _FEWEST_ZEROS = 8, 5000


@dataclass(frozen=True)
class StreamedTensor:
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
        return "listed cells" if self.absent == "missing" else "closed form" if self.loss.zero_sum else "fixed sample"


class StreamModel:
    """Rows are dealt to the processes in turn, so a row keeps its owner as its factor grows. Methods are collective."""

    def __init__(
        self,
        structure: Structure,
        streamed: str,
        tensors: Sequence[StreamedTensor],
        factors: Mapping[str, np.ndarray],
        backend: Backend,
        comm: Communicator,
    ) -> None:
        """`factors` are whole, for every mode but the streamed one."""
        self.structure, self.tensors, self.backend, self.comm = structure, tensors, backend, comm
        self.time = structure.names.index(streamed)
        self.spatial = [n for n in range(len(structure.factors)) if n != self.time]
        self.free = [n for n in self.spatial if not structure.factors[n].is_fixed]
        self.rank = next(iter(factors.values())).shape[1]
        wholes = [factors.get(name, np.zeros((1, self.rank))) for name in structure.names]
        self.layout = self._layout(list(map(len, wholes)))
        self.factors = Factors(self.layout, self.layout.scatter(wholes))
        self.time_sums = self.sums_of(np.zeros((0, self.rank)))
        """The `sums_of` the time rows that the penalties are to count."""

    def length(self, n: int) -> int:
        return self.layout.ownership[n].length

    def grow(self, lengths: Mapping[str, int]) -> None:
        """Gives new labels their rows."""
        wanted = [max(lengths.get(name, 0), self.length(n)) for n, name in enumerate(self.structure.names)]
        wanted[self.time] = 1
        if all(length == self.length(n) for n, length in enumerate(wanted)):
            return
        layout = self._layout(wanted)
        buffer = self.backend.zeros((layout.size, self.rank))
        for n, (factor, rows) in enumerate(zip(layout.factors, layout.rows, strict=True)):
            old = self.factors[n]
            if factor.positive and wanted[n] > self.length(n):
                buffer[rows] = PRIOR * self.column_means(old)
            buffer[rows][: len(old)] = old
        self.layout, self.factors = layout, Factors(layout, buffer)

    def extended(self, n: int, rows: Array, fill: Array = 0) -> Array:
        """An array with a row for each owned row of a factor, made as long as that has become."""
        if len(rows) == len(self.factors[n]):
            return rows
        longer = self.backend.zeros((len(self.factors[n]), rows.shape[1]))
        longer[:] = fill
        longer[: len(rows)] = rows
        return longer

    def column_means(self, rows: Array) -> Array:
        """The means over all processes, of the rows that each owns."""
        sums = np.ones_like(rows, shape=len(rows)) @ rows
        if self.comm.size == 1:
            return sums / len(rows)
        *totals, count = self.comm.sum(np.append(self.backend.to_host(sums), len(rows)))
        return self.backend.to_device(np.array(totals) / count)[0]

    def gathered(self, n: int, rows: Array) -> np.ndarray:
        return self.layout.spread(n, rows).whole()

    def owned(self, n: int, whole: np.ndarray) -> Array:
        return self.backend.to_device(whole[self.layout.ownership[n].owned])[0]

    def set_time_row(self, row: np.ndarray) -> None:
        self.factors.assign(self.time, row[None])

    def moved(self) -> None:
        """Forgets the copies and the moments, after all the factors have changed in place."""
        self.factors = Factors(self.layout, self.factors.buffer)

    def sums_of(self, time_rows: np.ndarray) -> np.ndarray:
        """The columns' squared norms, above the value of each of the streamed mode's penalties."""
        penalties = self.structure.factors[self.time].penalties
        return np.array([np.square(time_rows).sum(axis=0), *(each.value(time_rows) for each in penalties)])

    def penalty(self, time_sums: np.ndarray | None = None, backend: Backend | None = None) -> Penalty:
        """That of a fit whose streamed mode had these sums, for rows that lie on this back end."""
        if not self.structure.is_penalised:
            return Penalty(0.0, [factor.constraints for factor in self.structure.factors])
        squares, costs = self.factors.moments.squared_norms(), list(self.factors.moments.costs)
        squares[self.time], *costs[self.time] = self.time_sums if time_sums is None else time_sums
        return scaled_constraints(self.structure, *weigh(self.structure, squares, costs), backend or self.backend)

    def objective_of(self, piece: Slice, key: int) -> Objective:
        """The slice's objective. A tensor that it lacks gets a term of no cells."""
        return Objective(self.layout, [self._term(t, piece, derive_key(key, t)) for t in range(len(self.tensors))])

    def _term(self, t: int, piece: Slice, key: int) -> Term:
        tensor, modes = self.tensors[t], self.structure.modes[t]
        backend, comm = self.backend, self.comm
        shape = [1 if n == self.time else piece.lengths.get(self.structure.names[n], 1) for n in modes]
        listed_modes = [k for k, n in enumerate(modes) if n != self.time and not self.structure.factors[n].is_weights]
        entries = piece.entries.get(tensor.name, no_entries(len(listed_modes)))
        # One set of types for every slice, so that one kernel serves.
        coords = np.zeros((len(modes), len(entries)), np.uint32)
        coords[listed_modes] = entries.coords
        cells = Cells.of(
            Entries(tuple(backend.xp.asarray(coords)), backend.xp.asarray(entries.values, float)), tensor.absent
        )
        is_present = tensor.name in piece.entries
        stats = TensorStats.of(comm.sum(cells.sums(backend)), math.prod(shape) * is_present, tensor.absent)
        path = tensor.path if is_present else "listed cells"
        rows, counts = [], []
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

    def _layout(self, lengths: Sequence[int]) -> Layout:
        comm = self.comm
        ownership = {
            name: Ownership(length, "allreduce", rows[comm.index :: comm.size], rows, rows % comm.size)
            for name, length, rows in zip(self.structure.names, lengths, map(np.arange, lengths), strict=True)
        }
        return Layout(self.structure, ownership, self.backend, comm)


def _is_here(modes: Sequence[int], comm: Communicator, coords: Sequence[Array]) -> Array:
    return comm.size == 1 or is_home([coords[k] for k in modes], comm)


class Seen(NamedTuple):
    """A slice that has got its time row."""

    number: int
    time_row: np.ndarray
    piece: Slice | None
    """None for a row of a saved model."""


class Updater(ABC):
    """A way to update the model's factors. `options` are the resolved keys under `stream`. Methods are collective."""

    def __init__(self, model: StreamModel, options: Any, key: int) -> None:
        self.model, self.options, self.key = model, options, key

    @property
    def decay(self) -> float:
        """What is left of a time row in the penalties after one more slice, as it is of that slice's loss."""
        return self.options.decay

    @abstractmethod
    def prime(self, past: Sequence[Seen]) -> None:
        """Takes the factors as fitted to these slices."""

    @abstractmethod
    def update(self, seen: Seen, objective: Objective) -> None:
        """Changes the factors, which may have grown since the last call, and leaves the slice's time row set."""

    @abstractmethod
    def freeze(self) -> Any:
        """Its memory, as a tree of plain data, whole arrays and entries."""

    @abstractmethod
    def thaw(self, frozen: Any) -> None: ...
