"""A large tensor on a draw of whole rows, for starts to race on; and the way back from there to all the rows.

A row is kept with a chance in proportion to its size, and is scaled up so that the loss is the same on average. Each
kept row has all its data, so the other factors come out nearly as they would from the whole tensor.
Its number decides, so the draw is the same on any number of processes.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hpctensor.backends.base import Integrand
from hpctensor.backends.hashing import derive_key, uniform
from hpctensor.cp.factors import Factors, Layout
from hpctensor.fitting.starts import balanced
from hpctensor.objective import thinning
from hpctensor.objective.arrays import pack_array
from hpctensor.objective.data import PackedTensor, pack_tensor
from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import OverEntries, Summation
from hpctensor.objective.term import Term
from hpctensor.parallel.blocks import Block, count_rows
from hpctensor.parallel.ownership import Ownership
from hpctensor.solvers.als import can_sweep, sweep
from hpctensor.tensor import Array, Entries, SparseTensor

# A sparse tensor's components may lie in few rows. A dense one's rows each say something of all of them.
FEWEST_ROWS, _DENSE_ROWS_PER_COMPONENT = 1000, 2.5
_ENTRIES_PER_ROW, _LARGEST_SHARE = 100, 1 / 4
_ROUNDS_FOR_A_THRESHOLD, _EM_STEPS = 6, 4
_SQUARES, _MASSES = Integrand(None, lambda x, m: x * x), Integrand(None, lambda x, m: abs(x))


@dataclass(frozen=True)
class FewRows:
    """Its methods are collective."""

    objective: Objective
    whole: Objective
    scales: np.ndarray
    """For each row of the whole objective's buffer, what it was multiplied by, or 0."""
    modes: list[int]
    """Those in which rows were drawn."""

    @staticmethod
    def of(whole: Objective, rank: int) -> "FewRows | None":
        """None unless a lone tensor keeps far fewer entries, and enough for each row."""
        layout, comm, term = whole.layout, whole.comm, whole.terms[0]
        is_counts = term.loss.zero_sum == "total" and not term.data.stats.missing
        if len(whole.terms) > 1 or len(layout.factors) < len(layout.modes[0]):
            return None
        if any(f.keeps_empty_rows for f in layout.factors) or not (is_counts or can_sweep(whole, filling_in=True)):
            return None
        most, wanted = _most_rows(layout.row_counts, term.data, rank), _LARGEST_SHARE * term.data.stats.listed
        if wanted * math.prod(max(rows / most, 1) for rows in layout.row_counts) < term.data.stats.listed:
            return None
        modes, scales = [n for n, rows in enumerate(layout.row_counts) if rows > most], np.ones(layout.size)
        # With two long modes, a sparse tensor's kept rows would have too few entries left.
        if len(modes) > 1 and term.data.array is None:
            return None
        for n in modes:
            chances = _chances(whole, n, _MASSES if is_counts else _SQUARES, most)
            is_kept = uniform(derive_key(n), layout.ownership[n].owned) < chances
            weights = is_kept / np.where(is_kept, chances, 1)
            if term.data.array is not None:
                # With so few rows, luck alone would change the draw's loss by half.
                weights *= len(weights) / max(weights.sum(), 1)
            scales[layout.rows[n]] = weights if is_counts else np.sqrt(weights)
        data, ownership = _packed(whole, scales)
        few = Layout(layout.structure, dict(zip(layout.structure.names, ownership, strict=True)), layout.backend, comm)
        if not _ENTRIES_PER_ROW * (sum(few.row_counts) - max(few.row_counts)) <= data.stats.listed <= wanted:
            return None
        path: Summation = "closed form" if data.stats.zeros else "listed cells"
        objective = replace(whole, layout=few, terms=[Term.measured(data, term.loss, term.weight, path)])
        return FewRows(objective, whole, scales, modes)

    def freedom(self, rank: int) -> float:
        """The draw's unknowns for each of its entries, which is about the share of its noise that a fit takes up."""
        return rank * sum(self.objective.layout.row_counts) / self.objective.terms[0].data.stats.listed

    def cut(self, rows: Array) -> Array:
        """Those that were kept, of rows like the whole objective's unknowns."""
        return rows[self._kept]

    def padded(self, rows: Array) -> Array:
        """The other way, with zeros."""
        padded = self.whole.backend.zeros((len(self.scales), rows.shape[1]))
        padded[self._kept] = rows
        return padded

    def filled_in(self, x: Array) -> Array:
        """Unknowns for all the rows. Each drawn mode in turn is fitted to the rows of the others that are known."""
        whole, layout = self.whole, self.whole.layout
        [scales] = whole.backend.to_device(self.scales[self.scales > 0, None])
        factors = self.padded(self.objective.layout.to_factors(x) / scales)
        if whole.terms[0].loss.nonnegative:
            self._maximise_expectation(Factors(layout, factors))
        else:
            factors = sweep(whole, factors, 1 if can_sweep(whole) else 2, is_start=True, modes=self.modes)
        return layout.to_unknowns(balanced(whole, factors))

    @cached_property
    def _kept(self) -> Array:
        return self.whole.backend.xp.asarray(np.flatnonzero(self.scales))

    def _maximise_expectation(self, factors: Factors) -> None:
        """Multiplicative updates, from rows that are all alike."""
        whole, term = self.whole, self.whole.terms[0]
        ratios = [[OverEntries(whole.backend, term.data.listed, Integrand(None, term.loss.excess.slope), -1.0)]]
        for n in self.modes:
            sums = term.weight * np.maximum(factors.moments.product(0, without=n)[1], 1e-30)
            factors[n][:], over = whole.backend.to_device(factors.moments.of(n)[-1], sums)
            for _ in range(_EM_STEPS):
                factors.refresh(n)
                factors[n][:] *= whole.factor_gradient(ratios, factors, n) / over
                whole.work.passes += 1
            factors.refresh(n)


def _most_rows(lengths: list[int], data: PackedTensor, rank: int) -> int:
    """The length to which the longer modes are cut, to leave about as many entries as are wanted."""
    most = FEWEST_ROWS if data.array is None else math.ceil(_DENSE_ROWS_PER_COMPONENT * rank)
    while most < max(lengths):
        kept = [min(rows, most) for rows in lengths]
        entries = data.stats.listed * math.prod(kept) / math.prod(lengths)
        if entries >= max(thinning.FEWEST_ENTRIES, _ENTRIES_PER_ROW * (sum(kept) - most)):
            break
        most = math.ceil(1.05 * most)
    return most


def _chances(whole: Objective, n: int, measure: Integrand, count: int) -> np.ndarray:
    """For each of a factor's rows that is owned here. They add up to about `count`, and none is above 1."""
    layout, backend, comm = whole.layout, whole.backend, whole.comm
    parts = [[OverEntries(backend, whole.terms[0].data.listed, measure)]]
    sizes = whole.factor_gradient(parts, Factors(layout, backend.zeros((layout.size, 1)) + 1), n)
    sizes, threshold = backend.to_host(sizes)[:, 0].astype(float), math.inf
    for _ in range(_ROUNDS_FOR_A_THRESHOLD):
        rest, certain = comm.sum([sizes[sizes < threshold].sum(), float(np.sum(sizes >= threshold))]).tolist()
        # Rounded, so that the order of the sum does not matter.
        threshold = float(f"{rest / max(count - certain, 1):.2g}") or threshold
    return np.minimum(sizes / threshold, 1)


def _packed(whole: Objective, scales: np.ndarray) -> tuple[PackedTensor, list[Ownership]]:
    layout, backend, comm, term = whole.layout, whole.backend, whole.comm, whole.terms[0]
    data, exchange = term.data, layout.exchange
    local = [backend.to_host(rows)[:, 0] for rows in exchange.expand(backend.to_device(scales[:, None])[0])]
    ownership = [
        replace(
            each,
            owned=each.owned[scales[rows] > 0],
            local=each.local[own > 0],
            owner_of_local=each.owner_of_local[own > 0],
        )
        for each, rows, own in zip(layout.ownership, layout.rows, local, strict=True)
    ]
    if data.array is not None:
        array = data.array[np.ix_(*map(np.flatnonzero, local))] * math.prod(np.ix_(*(own[own > 0] for own in local)))
        return pack_array(data.name, np.ascontiguousarray(array), data.absent, backend, comm), ownership
    of_rows = [backend.xp.asarray(own) for own in local]
    places = [backend.xp.asarray((np.cumsum(own > 0) - 1).astype(np.uint32)) for own in local]
    drawn = [(n, backend.xp.asarray(own > 0)) for n, own in enumerate(local) if not own.all()]

    def kept(entries: Entries, value: float) -> Entries:
        for n, is_kept in drawn:
            entries = entries[np.flatnonzero(is_kept.take(entries.coords[n]))]
        values = entries.values * math.prod(map(np.take, of_rows, entries.coords), start=value)
        return Entries(tuple(map(np.take, places, entries.coords)), values).narrowed()

    chunks = [kept(backend.unpack(tile), 1.0) for tile in data.listed]
    chunks += [kept(backend.unpack(tile), math.nan) for tile in data.missing]
    lengths = [len(each.local) for each in ownership]
    spans = tuple(map(range, comm.sum([len(each.owned) for each in ownership]).tolist()))
    busy_cells = data.stats.mass / data.stats.typical_model * math.prod(map(len, spans)) / data.stats.cells
    block = Block(data.grid, chunks, count_rows(chunks, lengths), list(map(np.arange, lengths)), busy_cells)
    tensor = SparseTensor(data.name, tuple(layout.structure.names), [], data.absent, spans)
    return pack_tensor(tensor, block, ownership, term.loss, False, backend, comm), ownership
