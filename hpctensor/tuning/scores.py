"""Scores a model on held-out cells."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from hpctensor.backends.hashing import uniform
from hpctensor.cp.factors import Factors, Layout
from hpctensor.cp.ktensor import values_at
from hpctensor.objective.losses import Loss
from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import OverEntries
from hpctensor.objective.term import Term
from hpctensor.parallel.exchange import RowExchange
from hpctensor.search.driver import Descent
from hpctensor.search.offsets import offsets_of
from hpctensor.tensor import Array, Entries
from hpctensor.tuning.splits import HeldOut, cell_hash

BATCHES = 64
"""The held-out loss is added up in so many parts, whose scatter gives its standard error to within a tenth."""

# Of a typical value. A count where the model is exactly zero would otherwise outweigh hundreds of others.
_LEAST_MODEL = 1e-3
# A loss's parameter is estimated on a sample of so many cells, which every process gathers.
_CELLS_FOR_AN_ESTIMATE = 10**5


@dataclass(frozen=True)
class Score:
    """How a model does on each tensor's held-out cells, as plain data that JSON can hold."""

    batches: list[list[float]]
    """The deviance in random batches of cells. They add up to it, and their scatter shows its error."""
    of_baseline: list[float]
    """The deviance of the constant that a fit is measured against, which for least squares is zero."""
    of_mean: list[float]
    errors: list[float]
    """The standard error of what the model gains on the mean."""
    cells: list[float]
    parameters: list[dict[str, float]]
    """Estimates of each loss's open parameters."""
    offset_variances: list[float] = field(default_factory=list)
    """For each of the model's offsets, an estimate of how much its true values vary."""
    new_rows: "Score | None" = None
    """The same on rows that were held out whole, to be known only through other tensors."""

    def parts(self, tensors: Sequence[int]) -> list[tuple[np.ndarray, float]]:
        """Returns the batches and about the number of independent units, for these tensors' cells and then rows."""
        own = [(np.array(self.batches[t]), self.cells[t]) for t in tensors if self.cells[t]]
        of_rows = self.new_rows.parts(tensors) if self.new_rows else []
        return own + [(batches, float(np.count_nonzero(batches))) for batches, _ in of_rows]

    @property
    def deviances(self) -> list[float]:
        return [total if math.isfinite(total := sum(own)) else math.inf for own in self.batches]


class Scorer:
    """Scores models of the objective that lacks the held-out cells. Its methods are collective."""

    def __init__(
        self, layout: Layout, held: Sequence[HeldOut], losses: Sequence[Loss], new_rows: "Scorer | None" = None
    ) -> None:
        """The `losses` are as they were given, with any open parameters. `new_rows` has the rows that were held out."""
        self._new_rows = new_rows
        self._held, self._losses, self._comm = held, losses, layout.comm
        self.counts = [each.count for each in held]
        self._batches = [(uniform(0, each.units) * BATCHES).astype(np.uint8) for each in held]
        self.by = [each.by for each in held]
        self._rows = RowLookup(
            layout,
            [
                (n, index)
                for each, modes in zip(held, layout.modes, strict=True)
                for n, index in _axes(modes, each.cells)
            ],
        )

    def score(self, run: Descent) -> Score:
        objective = run.objective
        factors = Factors(objective.layout, objective.layout.to_factors(run.x))
        of_zeros = self._fitted_zeros(objective, factors, run)
        score = Score([], [], [], [], [], [], _offset_variances(objective, factors))
        offsets = offsets_of(objective, run.x)
        for t, (term, each, m) in enumerate(zip(objective.terms, self._held, self._values(factors), strict=True)):
            x, stats = each.cells.values.astype(float), term.data.stats
            for mode, values in offsets.get(term.data.name, {}).items():
                m += values[each.cells.coords[objective.modes[term.data.name].index(mode)]]
            if term.loss.nonnegative:
                m = np.maximum(m, _LEAST_MODEL * np.minimum(x, stats.typical_model))
            floor, zeros = _losses(term, x), each.zero_weight * stats.zeros
            zero_floor = zeros and zeros * _losses(term, np.zeros(1))[0]
            batches = self._by_batch(t, _losses(term, x, m) - floor)
            score.batches.append((batches + (each.zero_weight * of_zeros[t] - zero_floor) / BATCHES).tolist())
            levels = term.scales.baseline, term.scales.baseline or stats.mean
            for level, deviances in zip(levels, (score.of_baseline, score.of_mean), strict=True):
                rest = zeros and zeros * _losses(term, np.zeros(1), level)[0] - zero_floor
                own = each.cells.weighted(_losses(term, x, level) - floor).sum()
                deviances.append(float(self._comm.sum([own])[0] + rest) or 1.0)
            of_mean = self._by_batch(t, _losses(term, x, levels[1]) - floor)
            with np.errstate(all="ignore"):
                score.errors.append(float(np.nan_to_num((of_mean - batches).std(ddof=1))) * math.sqrt(BATCHES))
            score.cells.append(each.count + zeros)
            score.parameters.append(self.parameters(term, t, term.loss.mean(m)))
        return replace(self._comm.broadcast(score), new_rows=self._new_rows.score(run) if self._new_rows else None)

    def parameters(self, term: Term, t: int, means: np.ndarray | None = None) -> dict[str, float]:
        """Estimates a loss's open parameters, from the cells' expected values or else from the data's mean."""
        held, stats, loss = self._held[t], term.data.stats, self._losses[t]
        if not loss.is_open:
            return {}
        mean, x = stats.mean, held.cells.values.astype(float)
        is_taken = cell_hash(held.cells.coords, 1) * held.count < _CELLS_FOR_AN_ESTIMATE
        weights = held.cells.weighted(np.ones(len(x)))
        own = np.array([x, np.full(len(x), mean) if means is None else means, weights])[:, is_taken]
        x, means, weights = np.concatenate(self._comm.allgather(own), axis=1)
        if not x.any():
            x = np.full(2, mean) + np.array([0, 2]) * math.sqrt(stats.sum_of_squares / stats.total_weight)
            means = np.full(2, mean)
            weights = np.ones(2)
        # A zero that was found stands for those that were not looked for.
        per_zero = 1 + held.zero_weight * stats.zeros / max(held.count * np.mean(x == 0), 1)
        return loss.estimate(
            x,
            np.maximum(means, 1e-300) if loss.nonnegative else means,
            weights * np.where((x == 0) & (weights == 1), per_zero, 1.0),
        )

    def _by_batch(self, t: int, losses: np.ndarray) -> np.ndarray:
        losses = self._held[t].cells.weighted(losses)
        # Of no cells, bincount gives integers.
        return self._comm.sum(np.bincount(self._batches[t], losses, BATCHES).astype(float))

    def _values(self, factors: Factors) -> Iterator[np.ndarray]:
        fetched = iter(self._rows.fetch(factors.buffer[: factors.layout.offset_rows.start]))
        for modes in factors.layout.modes:
            matrices, coords = zip(*islice(fetched, len(modes)), strict=True)
            yield values_at(matrices, np.ones(matrices[0].shape[1]), coords)

    def _fitted_zeros(self, objective: Objective, factors: Factors, run: Descent) -> list[float]:
        """Each tensor's loss over the zeros that were left in."""
        if not any(each.zero_weight for each in self._held):
            return [0.0] * len(self._held)
        parts = [[OverEntries(objective.backend, term.data.listed, term.loss.whole)] for term in objective.terms]
        return (run.losses - objective.sums(parts, factors) / [term.weight for term in objective.terms]).tolist()


def _offset_variances(objective: Objective, factors: Factors) -> list[float]:
    """Returns each offset's sum of squares over the number of its rows that the data determine (MacKay, 1992).

    A row with the loss's curvature h counts for h / (h + 2 * strength).
    """
    if not objective.layout.offsets:
        return []
    pairs = zip(objective.layout.structure.offsets, objective.offset_curvatures, strict=True)
    counts = objective.comm.sum([(h[h > 0] / (h[h > 0] + 2 * offset.strength)).sum() for offset, h in pairs])
    return (factors.offset_moments.squares / np.maximum(counts, 1e-300)).tolist()


def _losses(term: Term, x: np.ndarray, m: np.ndarray | float | None = None) -> np.ndarray:
    """With no model, the least that they can be."""
    with np.errstate(all="ignore"):
        return term.loss.value(x, term.loss.best_fit(x) if m is None else np.broadcast_to(m, x.shape))


def _axes(modes: Sequence[int], cells: Entries) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each factor of a tensor with the cells' rows in it. A factor of weights has only row 0."""
    return zip(modes, (*cells.coords, np.zeros(len(cells), np.uint16)), strict=False)


class RowLookup:
    """Brings each process the rows that it asks for, whoever owns them. Its methods are collective."""

    def __init__(self, layout: Layout, wanted: Sequence[tuple[int, np.ndarray]]) -> None:
        """`wanted` pairs the numbers of factors with ids of their rows. It has every factor at least once."""
        self._backend = layout.backend
        borrowed = [
            own.borrowed(np.concatenate([np.unique(ids).astype(np.int64) for m, ids in wanted if m == n]), layout.comm)
            for n, own in enumerate(layout.ownership)
        ]
        self._exchange = RowExchange(borrowed, layout.backend, layout.comm)
        self._places = []
        for n, ids in wanted:
            known = np.append(borrowed[n].local, -1)
            places = np.searchsorted(known[:-1], ids)
            self._places.append((n, np.where(known[places] == ids, places, len(known) - 1).astype(np.uint32)))

    def fetch(self, buffer: Array) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns for each request a matrix on the host, and the rows' places in it. A row with no owner is zero."""
        local = map(self._backend.to_host, self._exchange.expand(buffer))
        padded = [np.vstack([rows, np.zeros((1, rows.shape[1]))]) for rows in local]
        return [(padded[n], places) for n, places in self._places]
