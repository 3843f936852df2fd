"""The factors as one buffer on each process, which holds the rows that it owns; and their moments."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.dense import elementwise, moments, sum_over_pieces
from hpctensor.cp.constraints import Constraint, value_of
from hpctensor.cp.offsets import OffsetMoments
from hpctensor.cp.structure import Offset, Structure
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.exchange import RowExchange, RowSums
from hpctensor.parallel.ownership import Ownership, SpreadRows
from hpctensor.tensor import Array


@dataclass(frozen=True)
class Segment:
    """Rows of one factor that the same tensors cover. Most factors are a single segment."""

    number: int
    factor: int
    rows: slice
    tensors: tuple[int, ...]


@dataclass(frozen=True)
class PlacedOffset:
    """An offset's place in the buffer. Its rows have the owners of its mode's, and its number follows the factors'."""

    offset: Offset
    number: int
    tensor: int
    factor: int
    rows: slice


class Layout:
    """Where each row of a structure's factors lies. Methods that add over processes are collective."""

    def __init__(
        self,
        structure: Structure,
        ownership: Mapping[str, Ownership],
        backend: Backend,
        comm: Communicator,
        spans: Sequence[Sequence[range]] | None = None,
        groups: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """`spans` are the rows that each tensor covers in each of its modes. By default it covers all.

        `groups` has for each factor that is made of another its row for each row of that, or -1.
        """
        self.structure, self.backend, self.comm = structure, backend, comm
        self.factors, self.modes = structure.factors, structure.modes
        self.ownership = [ownership[name] for name in structure.names]
        self.spans = spans or [[range(self.ownership[n].length) for n in modes] for modes in self.modes]
        starts = np.cumsum([0, *(len(each.owned) for each in self.ownership)]).tolist()
        self.rows = [slice(start, stop) for start, stop in pairwise(starts)]
        self._place_offsets()
        self.segments: list[Segment] = []
        for n in range(len(self.factors)):
            self._add_segments(n)
        self.segments_of = [[s for s in self.segments if s.factor == n] for n in range(len(self.factors))]
        self._roots = [rows for rows, factor in zip(self.rows, self.factors, strict=True) if factor.sqrt_parametrized]
        self._maps = [
            (n, m, RowSums(self.ownership[m], self.ownership[n], (groups or {})[structure.names[n]], backend, comm))
            for n, m in structure.sources.items()
        ]

    @cached_property
    def exchange(self) -> RowExchange:
        of_offsets = [self.ownership[placed.factor] for placed in self.offsets]
        return RowExchange(self.ownership + of_offsets, self.backend, self.comm)

    @cached_property
    def exchanges(self) -> list[RowExchange]:
        """One for each factor alone."""
        return [RowExchange([each], self.backend, self.comm) for each in self.ownership]

    @cached_property
    def row_counts(self) -> list[int]:
        """For each factor, the rows that are part of the problem, over all processes."""
        return self.comm.sum([len(each.owned) for each in self.ownership]).tolist()

    def with_constraints_of(self, structure: Structure) -> "Layout":
        """The same rows, for the same factors under other penalties, and with other offsets."""
        layout = copy.copy(self)
        layout.structure, layout.factors = structure, structure.factors
        layout._place_offsets()
        if [placed.factor for placed in layout.offsets] != [placed.factor for placed in self.offsets]:
            vars(layout).pop("exchange", None)
        return layout

    def parts_of(self, buffer: Array) -> list[Array]:
        """Returns a view of the rows of each factor, and then of each offset."""
        return [buffer[rows] for rows in (*self.rows, *(placed.rows for placed in self.offsets))]

    def spanned(self, t: int, n: int) -> slice:
        """Returns those of the rows of factor n that are owned here which tensor t covers."""
        span = self.spans[t][self.modes[t].index(n)]
        return slice(*np.searchsorted(self.ownership[n].owned, [span.start, span.stop]).tolist())

    def set_offset(self, buffer: Array, placed: PlacedOffset, whole: np.ndarray) -> None:
        """Puts an offset into the buffer, from a value for each of its mode's rows on the host."""
        [buffer[placed.rows, 0]] = self.backend.to_device(whole[self.ownership[placed.factor].owned])

    def _place_offsets(self) -> None:
        structure = self.structure
        self.size = self.rows[-1].stop
        self.offsets: list[PlacedOffset] = []
        for number, offset in enumerate(structure.offsets, len(self.factors)):
            n = structure.names.index(offset.mode)
            rows = slice(self.size, self.size + len(self.ownership[n].owned))
            self.offsets.append(PlacedOffset(offset, number, structure.tensors.index(offset.tensor), n, rows))
            self.size = rows.stop
        self.offsets_of = [[placed for placed in self.offsets if placed.tensor == t] for t in range(len(self.modes))]
        self.offset_rows = slice(self.rows[-1].stop, self.size)

    def scatter(self, wholes: Sequence[np.ndarray]) -> Array:
        """The buffer, from whole factors on the host. Any offsets are zero."""
        owned = np.concatenate([whole[each.owned] for whole, each in zip(wholes, self.ownership, strict=True)])
        buffer = self.backend.zeros((self.size, owned.shape[1]))
        [buffer[: len(owned)]] = self.backend.to_device(owned)
        return buffer

    def spread(self, n: int, rows: Array) -> SpreadRows:
        """The rows that are owned here of factor `n`, or of any array like it, as part of a whole on the host."""
        return SpreadRows(self.backend.to_host(rows), self.ownership[n].owned, self.ownership[n].length, self.comm)

    def to_factors(self, unknowns: Array) -> Array:
        if not self._roots and not self._maps:
            return unknowns
        if len(self._roots) == len(self.factors) and not self.offsets:
            return elementwise(self.backend, np.multiply, unknowns, unknowns, self.backend.empty(unknowns.shape))
        factors = unknowns.copy()
        for rows in self._roots:
            factors[rows] *= unknowns[rows]
        self.derive(factors)
        return factors

    def to_unknowns(self, factors: Array) -> Array:
        unknowns = factors.copy() if self._roots else factors
        for rows in self._roots:
            unknowns[rows] = np.sqrt(factors[rows])
        return unknowns

    def with_derived(self, column: np.ndarray) -> np.ndarray:
        """From a number for each row of the buffer, each one's sum with those of the rows that are made of it."""
        if not self._maps:
            return column
        [sums] = self.backend.to_device(column.astype(float))
        for n, source, plan in reversed(self._maps):
            plan.add_transposed(sums[self.rows[source]], sums[self.rows[n]])
        return self.backend.to_host(sums).astype(column.dtype)

    def uses(self, segment: Segment) -> list[tuple[int, int]]:
        """The tensors whose models depend on a segment's unknowns, each with the factor through which it does."""
        derived = [n for n in self.structure.sources if self.structure.roots[n] == segment.factor]
        own = [] if segment.factor in self.structure.sources else [(t, segment.factor) for t in segment.tensors]
        return own + [(t, n) for t, modes in enumerate(self.modes) for n in derived if n in modes]

    def apply_chain_rule(self, gradient: Array, unknowns: Array) -> None:
        for n, source, plan in reversed(self._maps):
            if not self.factors[source].is_fixed:
                plan.add_transposed(gradient[self.rows[source]], gradient[self.rows[n]])
            gradient[self.rows[n]] = 0
        for rows in self._roots:
            elementwise(self.backend, _through_square, gradient[rows], unknowns[rows], gradient[rows])

    def add_up(self, pieces: Sequence[Array]) -> np.ndarray:
        """Joins small device arrays, and adds them over processes: one read and one collective call."""
        return self.comm.sum_with_flag(self.backend.to_host(np.concatenate(pieces)))

    def moments(self, buffer: Array) -> "Moments":
        """The factors that are made of others are first brought up to date, in place."""
        self.derive(buffer)
        return Moments(self, self.add_up(self.local_moments(buffer)), buffer.shape[1])

    def local_moments(self, buffer: Array, factors: Sequence[int] | None = None) -> list[Array]:
        """This process's share of the `Moments` of some factors, or of all, ready to be added up."""
        chosen = range(len(self.factors)) if factors is None else factors
        tables = [moments(self.backend, buffer[s.rows]).ravel() for n in chosen for s in self.segments_of[n]]
        return tables + [self._cost(each, buffer[self.rows[n]]) for n in chosen for each in self.factors[n].penalties]

    def derive(self, buffer: Array) -> None:
        """Sets the factors that are made of others."""
        for n, source, plan in self._maps:
            buffer[self.rows[n]] = plan.apply(buffer[self.rows[source]])

    def _cost(self, penalty: Constraint, rows: Array) -> Array:
        if penalty.together == "factor":
            return value_of(penalty, rows)
        return sum_over_pieces(self.backend, lambda part: value_of(penalty, rows[part]), rows.shape)

    def _add_segments(self, n: int) -> None:
        spans = {t: self.spans[t][modes.index(n)] for t, modes in enumerate(self.modes) if n in modes}
        edges = sorted({edge for span in spans.values() for edge in (span.start, span.stop)})
        starts = (self.rows[n].start + np.searchsorted(self.ownership[n].owned, edges)).tolist()
        for edge, bounds in zip(edges[:-1], pairwise(starts), strict=True):
            tensors = tuple(t for t, span in spans.items() if edge in span)
            self.segments.append(Segment(len(self.segments), n, slice(*bounds), tensors))


def _through_square(slopes: Array, roots: Array, out: Array) -> None:
    np.multiply(slopes, 2 * roots, out=out)


class Moments:
    """Rank-sized sums over the rows of all processes, from which every closed form follows."""

    def __init__(self, layout: Layout, flat: np.ndarray, rank: int) -> None:
        self.layout, self.rank = layout, rank
        size = len(layout.segments) * (rank + 1) * rank
        self.table = flat[:size].reshape(-1, rank + 1, rank)
        """For each segment, its Gram matrix above its column sums."""
        costs = iter(flat[size:].reshape(-1, rank))
        self.costs = [[next(costs) for _ in factor.penalties] for factor in layout.factors]
        """For each factor and each of its penalties, the value on each column."""
        self._products: dict[tuple[int, int | None], tuple[np.ndarray, np.ndarray]] = {}

    def of(self, factor: int, tensor: int | None = None) -> np.ndarray:
        """A factor's Gram matrix above its column sums, over the tensor's rows or over all."""
        segments = self.layout.segments_of[factor]
        if len(segments) == 1:
            return self.table[segments[0].number]
        tables = [self.table[s.number] for s in segments if tensor in (None, *s.tensors)]
        return sum(tables[1:], tables[0])

    def product(self, tensor: int, without: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The elementwise products, over the tensor's factors, of their Gram matrices and of their sums."""
        if (tensor, without) not in self._products:
            product = np.ones(self.table.shape[1:])
            for factor in self.layout.modes[tensor]:
                if factor != without:
                    product *= self.of(factor, tensor)
            product.flags.writeable = False
            self._products[tensor, without] = product[:-1], product[-1]
        return self._products[tensor, without]

    def squared_norms(self) -> np.ndarray:
        """The squared norm of each column of each factor."""
        return np.array([self.of(factor).diagonal() for factor in range(len(self.layout.factors))])

    def replace(self, factor: int, flat: np.ndarray) -> None:
        """Takes the sums of one factor's `local_moments`."""
        segments = self.layout.segments_of[factor]
        size = len(segments) * (self.rank + 1) * self.rank
        self.table[segments[0].number : segments[-1].number + 1] = flat[:size].reshape(-1, self.rank + 1, self.rank)
        self._products = {}
        self.costs[factor] = list(flat[size:].reshape(-1, self.rank))


class Factors:
    """A buffer with its moments, and with the rows that the local entries touch.

    Its methods are collective, and so is the first use of `local` and of the moments.
    """

    def __init__(self, layout: Layout, buffer: Array) -> None:
        self.layout, self.buffer = layout, buffer

    def __getitem__(self, n: int) -> Array:
        return self.buffer[self.layout.rows[n]]

    @cached_property
    def local(self) -> list[Array]:
        return self.layout.exchange.expand(self.buffer)

    @cached_property
    def moments(self) -> Moments:
        return self.layout.moments(self.buffer)

    @cached_property
    def offset_moments(self) -> OffsetMoments:
        return OffsetMoments(self.layout, self.buffer)

    def add_up(self, sums: Sequence[Array]) -> np.ndarray:
        """Adds numbers over processes. If the moments are not known yet, the same call finds them."""
        layout = self.layout
        # A tensor with no entries here gives a plain 0, which would have to be uploaded.
        scalars = [layout.backend.xp.zeros(1) + total for total in sums]
        if "moments" in vars(self):
            return layout.add_up(scalars)
        flat = layout.add_up(scalars + layout.local_moments(self.buffer))
        self.moments = Moments(layout, flat[len(sums) :], self.buffer.shape[1])
        return flat[: len(sums)]

    def assign(self, n: int, whole: np.ndarray) -> None:
        """Sets a short factor of one segment, which every process knows whole, with no communication."""
        layout, ownership = self.layout, self.layout.ownership[n]
        self[n][:], local = layout.backend.to_device(whole[ownership.owned], whole[ownership.local])
        if "local" in vars(self):
            self.local[n] = local
        if "moments" in vars(self):
            costs = [value_of(each, whole) for each in layout.factors[n].penalties]
            self.moments.replace(n, np.concatenate([(whole.T @ whole).ravel(), whole.sum(axis=0), *costs]))

    def refresh(self, n: int) -> None:
        """Brings the copies and the moments up to date, after factor `n` has been changed in place."""
        layout = self.layout
        if "local" in vars(self):
            [self.local[n]] = layout.exchanges[n].expand(self[n])
        if "moments" in vars(self):
            self.moments.replace(n, layout.add_up(layout.local_moments(self.buffer, [n])))
