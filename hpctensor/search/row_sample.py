"""An importance sample of a large tensor's rows, on which to search; and the way back from there to all the rows.

Row i is kept with probability p_i, in proportion to its size, and is scaled so that its loss counts 1 / p_i times. The
sample's loss is then the whole tensor's on average. A row's number decides, so the sample is the same on any number of
processes.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from hpctensor.backends.base import Integrand
from hpctensor.backends.hashing import derive_key, uniform
from hpctensor.cp.factors import Factors, Layout
from hpctensor.objective.arrays import pack_array
from hpctensor.objective.data import PackedTensor, pack_tensor
from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import OverEntries, Summation
from hpctensor.objective.term import Term
from hpctensor.parallel.blocks import Block, count_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import Ownership
from hpctensor.search import strategy
from hpctensor.search.starts import balanced, moved_off_zero
from hpctensor.solvers.als import can_sweep, sweep
from hpctensor.tensor import Array, Entries, SparseTensor

_ONES = Integrand(None, lambda x, m: 1.0)
_MASSES = Integrand(None, lambda x, m: abs(x))
_SQUARES = Integrand(None, lambda x, m: x * x)
# Of the multiplicative updates that give a row its first values. A descent follows at once.
_EM_STEPS = 4


@dataclass(frozen=True)
class RowSample:
    """Its methods are collective."""

    objective: Objective
    whole: Objective
    scales: np.ndarray
    """For each row of the whole objective's buffer, what it was multiplied by, or 0 if it was left out."""
    modes: list[int]
    """Those in which rows were left out."""

    @staticmethod
    def of(whole: Objective, rank: int) -> "RowSample | None":
        """Returns a sample of a lone tensor under least squares or Poisson, if one saves enough work."""
        layout = whole.layout
        term, *others = whole.terms
        is_counts = term.loss.zero_sum == "total" and not term.data.stats.missing and not term.data.stats.is_weighted
        if others or layout.structure.sources or any(factor.keeps_empty_rows for factor in layout.factors):
            return None
        if term.data.stats.listed * strategy.LARGEST_SAMPLE < strategy.SAMPLE_ENTRIES:
            return None
        if not (is_counts or can_sweep(whole, filling_in=True)):
            return None
        sizes = _row_sums(whole, _MASSES if is_counts else _SQUARES)
        if not (chances := _chances_of_rows(whole, sizes, rank)):
            return None
        scales = np.ones(layout.size)
        for n, own in chances.items():
            is_kept = uniform(derive_key(n), layout.ownership[n].owned) < own
            weights = is_kept / np.where(is_kept, own, 1)
            # With few rows, luck alone would change the sample's size by half.
            wanted, found = whole.comm.sum([sizes[n].sum(), sizes[n] @ weights])
            weights *= wanted / found
            scales[layout.rows[n]] = weights if is_counts else np.sqrt(weights)
        data, ownership = _packed(whole, scales)
        owners = dict(zip(layout.structure.names, ownership, strict=True))
        path: Summation = "closed form" if data.stats.zeros else "listed cells"
        objective = replace(
            whole,
            layout=Layout(layout.structure, owners, layout.backend, whole.comm),
            terms=[Term.measured(data, term.loss, term.weight, path)],
        )
        return RowSample(objective, whole, scales, list(chances))

    def extended(self, x: Array) -> Array:
        """Returns unknowns for all the rows. Each sampled mode in turn is fitted to the known rows of the others."""
        whole = self.whole
        layout = whole.layout
        kept = np.flatnonzero(self.scales)
        [scales] = whole.backend.to_device(self.scales[kept, None])
        factors = whole.backend.zeros((layout.size, x.shape[1]))
        factors[whole.backend.xp.asarray(kept)] = self.objective.layout.to_factors(x) / scales
        if whole.terms[0].loss.nonnegative:
            self._maximise_expectation(Factors(layout, factors))
        else:
            factors = sweep(whole, factors, 1 if can_sweep(whole) else 2, is_start=True, modes=self.modes)
        return moved_off_zero(whole, layout.to_unknowns(balanced(whole, factors)))

    def _maximise_expectation(self, factors: Factors) -> None:
        """Makes multiplicative updates (Lee and Seung, 2001) in the sampled modes, from rows that are alike."""
        whole = self.whole
        [term] = whole.terms
        ratios = [[OverEntries(whole.backend, term.data.listed, Integrand(None, term.loss.excess.slope), -1.0)]]
        for n in self.modes:
            sums = term.weight * np.maximum(factors.moments.product(0, without=n)[1], 1e-30)
            factors[n][:], over = whole.backend.to_device(factors.moments.of(n)[-1], sums)
            for _ in range(_EM_STEPS):
                factors.refresh(n)
                factors[n][:] *= whole.factor_gradient(ratios, factors, n) / over
                whole.work.passes += 1
            factors.refresh(n)


def _chances_of_rows(whole: Objective, sizes: list[np.ndarray], rank: int) -> dict[int, np.ndarray]:
    """Returns the probabilities of the rows that are owned here, in each mode that is cut; or none, if no cut will do.

    All long modes are cut to one length: the shortest that leaves entries enough, in all and for each row.
    """
    lengths = whole.layout.row_counts
    listed = whole.terms[0].data.stats.listed
    counts = _row_sums(whole, _ONES)
    least = strategy.least_sample(listed, whole.terms[0].loss)
    length = 2 * rank
    while length < max(lengths):
        chances = {n: _chances(sizes[n], length, whole.comm) for n, rows in enumerate(lengths) if rows > length}
        share = math.prod((whole.comm.sum([counts[n] @ own for n, own in chances.items()]) / listed).tolist())
        if share > strategy.LARGEST_SAMPLE:
            break
        other_rows = sum(min(rows, length) for rows in lengths) - length
        if share * listed >= max(least, strategy.AMPLE * other_rows):
            return chances
        # A tenth more in one mode is under a half more entries in four.
        length = math.ceil(length * 1.1 ** (4 / len(chances)))
    return {}


def _row_sums(whole: Objective, integrand: Integrand) -> list[np.ndarray]:
    """Returns for each mode the sum of an integrand's slope over the listed cells of each row that is owned here."""
    layout = whole.layout
    backend = whole.backend
    [term] = whole.terms
    parts = [[OverEntries(backend, term.data.listed, integrand, 1 / term.weight)]]
    sums = whole.gradient_of(parts, Factors(layout, backend.zeros((layout.size, 1)) + 1))
    return [backend.to_host(sums[rows])[:, 0].astype(float) for rows in layout.rows]


def _chances(sizes: np.ndarray, count: int, comm: Communicator) -> np.ndarray:
    """Returns min(size / threshold, 1) for each row, under the threshold at which all add up to about `count`."""
    threshold = math.inf
    while True:
        rest, certain = comm.sum([sizes[sizes < threshold].sum(), float(np.sum(sizes >= threshold))]).tolist()
        # Rounded, so that the order of the sum does not matter.
        lower = float(f"{rest / max(count - certain, 1):.2g}")
        if not 0 < lower < threshold:
            return np.minimum(sizes / threshold, 1)
        threshold = lower


def _packed(whole: Objective, scales: np.ndarray) -> tuple[PackedTensor, list[Ownership]]:
    """Returns the scaled entries whose rows are all kept, packed; and the owners of the kept rows."""
    layout = whole.layout
    backend = whole.backend
    comm = whole.comm
    [term] = whole.terms
    data = term.data
    local = [backend.to_host(rows)[:, 0] for rows in layout.exchange.expand(backend.to_device(scales[:, None])[0])]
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
