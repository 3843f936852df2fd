"""Sets a tenth of a tensor's cells aside, zeros and nonzeros alike, and scores a model on them.

A cell's coordinates decide whether it is held out, and never its value.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from hpctensor.backends.hashing import cell_keys, derive_key, uniform
from hpctensor.cp.factors import Factors, Layout
from hpctensor.cp.ktensor import values_at
from hpctensor.fitting.driver import Descent
from hpctensor.io.cells import distinct_cells
from hpctensor.objective.losses import Loss
from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import OverEntries
from hpctensor.objective.term import Term
from hpctensor.parallel.blocks import total_counts, touched_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.exchange import RowExchange
from hpctensor.parallel.spread_array import SpreadArray, own_share
from hpctensor.tensor import CHUNK_ENTRIES, Dataset, Entries, SparseTensor

HELD_SHARE = 0.1

FEWEST_LISTED = 100
"""A tensor with fewer values has none to spare."""

# Held zeros have to be listed, so all of them are found only where they are not many more than the nonzeros.
_CELLS_ALWAYS_SEARCHED = 2_000_000
_CELLS_SEARCHED_PER_ENTRY = 10
_FEWEST_DRAWS = 2**17
BATCHES = 64
# Of a typical value. A count where the model is exactly zero would otherwise outweigh hundreds of others.
_LEAST_MODEL = 1e-3
_CELLS_FOR_AN_ESTIMATE = 10**5


@dataclass(frozen=True)
class HeldOut:
    cells: Entries
    """This process's share of them, each once."""
    count: int
    stand_in: float
    """Where the zeros are too many to list a tenth, how much each one left in counts for those not listed."""


def split(dataset: Dataset, losses: Sequence[Loss], seed: int, comm: Communicator) -> tuple[Dataset, list[HeldOut]]:
    """A copy of the dataset in which some cells are missing, and those cells. Collective."""
    tensors = [replace(tensor, chunks=[chunk.on_host() for chunk in tensor.chunks]) for tensor in dataset.tensors]
    held = [
        hold_out(tensor, [len(dataset.labels[mode]) for mode in tensor.modes], loss, derive_key(seed, t, 1, 1), comm)
        for t, (tensor, loss) in enumerate(zip(tensors, losses, strict=True))
    ]
    return replace(dataset, tensors=tensors), held


def hold_out(tensor: SparseTensor, shape: Sequence[int], loss: Loss, key: int, comm: Communicator) -> HeldOut:
    """Makes the cells missing in `tensor`. They do not depend on the number of processes. Collective."""
    rows = [counts.nonzero() for counts in total_counts(touched_rows(tensor.chunks, shape), shape, comm)]
    listed, cells = int(comm.sum([sum(map(len, tensor.chunks))])[0]), math.prod(map(len, rows))
    is_sampled = tensor.absent == "zero" and cells > max(_CELLS_ALWAYS_SEARCHED, _CELLS_SEARCHED_PER_ENTRY * listed)
    chosen = [Entries((np.zeros(0, np.uint16),) * len(shape), np.zeros(0, np.float32))]
    if listed < FEWEST_LISTED:
        return HeldOut(chosen[0], 0, 0.0)
    for n, chunk in enumerate(tensor.chunks):
        is_held = _is_held(chunk.coords, key)
        tensor.chunks[n] = chunk[~is_held]
        chosen.append(chunk[is_held])
    if tensor.absent == "zero":
        # A power of two, so that it hardly depends on how a cell's repeats fall among the processes.
        draws = max(2 ** listed.bit_length(), _FEWEST_DRAWS) if is_sampled else None
        chosen += [zeros[_is_held(zeros.coords, key)].narrowed() for zeros in zeros_of(rows, draws, key, comm)]
    held = Entries.join([chosen[0], *filter(None, distinct_cells(chosen, shape, comm))])

    # What the loss does not admit goes back, for the fit to refuse.
    is_usable = ~np.isnan(held.values) & loss.admits(held.values)
    left = Entries(held.coords, np.where(is_usable, np.nan, held.values))
    left = left if tensor.absent == "zero" else left[~is_usable]
    tensor.chunks += [left[at : at + CHUNK_ENTRIES].narrowed() for at in range(0, len(left), CHUNK_ENTRIES)]
    count, nonzeros = comm.sum([is_usable.sum(), np.count_nonzero(held.values[is_usable])]).tolist()
    found = (count - nonzeros) / (cells - listed) if is_sampled else HELD_SHARE
    return HeldOut(held[is_usable].narrowed(), count, max(HELD_SHARE - found, 0) / (1 - found))


def lottery(coords: Sequence[np.ndarray], key: int) -> np.ndarray:
    """A number in [0, 1) for each cell."""
    return uniform(key, cell_keys(coords))


def _is_held(coords: Sequence[np.ndarray], key: int) -> np.ndarray:
    return lottery(coords, key) < HELD_SHARE


def zeros_of(
    rows: Sequence[np.ndarray | SpreadArray], draws: int | None, key: int, comm: Communicator
) -> Iterator[Entries]:
    """This process's share of all the cells that the rows make, or of so many drawn at random. Collective."""
    lengths = list(map(len, rows))
    total = draws or math.prod(lengths)
    share = own_share(total, comm)
    for start in range(share.start, share.start + math.ceil(total / comm.size), CHUNK_ENTRIES):
        numbers = np.arange(start, min(start + CHUNK_ENTRIES, share.stop))
        places = (
            [(uniform(derive_key(key, n), numbers) * length).astype(np.int64) for n, length in enumerate(lengths)]
            if draws
            else np.unravel_index(numbers, lengths)
        )
        coords = tuple(own.take(place) for own, place in zip(rows, places, strict=True))
        yield Entries(coords, np.zeros(len(numbers), np.float32))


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

    @property
    def deviances(self) -> list[float]:
        return [total if math.isfinite(total := sum(own)) else math.inf for own in self.batches]


class Scorer:
    """Scores models of the objective that lacks the held-out cells. Its methods are collective."""

    def __init__(self, layout: Layout, held: Sequence[HeldOut], losses: Sequence[Loss]) -> None:
        """The `losses` are as they were given, with any open parameters."""
        self._held, self._losses, self._comm = held, losses, layout.comm
        self.counts = [each.count for each in held]
        self._batches = [(lottery(each.cells.coords, 0) * BATCHES).astype(np.uint8) for each in held]
        # Each process fetches only the rows of its own cells.
        wanted = [[np.zeros(0, np.int64)] for _ in layout.factors]
        for each, modes in zip(held, layout.modes, strict=True):
            for n, index in zip_longest(modes, each.cells.coords, fillvalue=np.zeros(1, np.int64)):
                wanted[n].append(np.unique(index))
        self._rows = [
            own.borrowed(np.concatenate(ids), self._comm) for own, ids in zip(layout.ownership, wanted, strict=True)
        ]
        self._exchange = RowExchange(self._rows, layout.backend, self._comm)

    def score(self, objective: Objective, run: Descent) -> Score:
        factors = Factors(objective.layout, objective.layout.to_factors(run.x))
        of_zeros = self._fitted_zeros(objective, factors, run)
        score = Score([], [], [], [], [], [])
        for t, (term, each, m) in enumerate(zip(objective.terms, self._held, self._values(factors), strict=True)):
            x, stats = each.cells.values.astype(float), term.data.stats
            if term.loss.nonnegative:
                m = np.maximum(m, _LEAST_MODEL * np.minimum(x, stats.typical_model))
            floor, zeros = _losses(term, x), each.stand_in * stats.zeros
            zero_floor = zeros and zeros * _losses(term, np.zeros(1))[0]
            batches = self._by_batch(t, _losses(term, x, m) - floor)
            score.batches.append((batches + (each.stand_in * of_zeros[t] - zero_floor) / BATCHES).tolist())
            levels = term.scales.baseline, term.scales.baseline or stats.sum / stats.observed
            for level, deviances in zip(levels, (score.of_baseline, score.of_mean), strict=True):
                rest = zeros and zeros * _losses(term, np.zeros(1), level)[0] - zero_floor
                deviances.append(float(self._comm.sum([(_losses(term, x, level) - floor).sum()])[0] + rest) or 1.0)
            of_mean = self._by_batch(t, _losses(term, x, levels[1]) - floor)
            with np.errstate(all="ignore"):
                score.errors.append(float(np.nan_to_num((of_mean - batches).std(ddof=1))) * math.sqrt(BATCHES))
            score.cells.append(each.count + zeros)
            score.parameters.append(self.parameters(term, t, term.loss.mean(m)))
        return self._comm.broadcast(score)

    def parameters(self, term: Term, t: int, means: np.ndarray | None = None) -> dict[str, float]:
        """Estimates a loss's open parameters, from the cells' expected values or else from the data's mean."""
        held, stats, loss = self._held[t], term.data.stats, self._losses[t]
        if not loss.is_open:
            return {}
        mean, x = stats.sum / stats.observed, held.cells.values.astype(float)
        is_taken = lottery(held.cells.coords, 1) * held.count < _CELLS_FOR_AN_ESTIMATE
        own = np.array([x, np.full(len(x), mean) if means is None else means])[:, is_taken]
        x, means = np.concatenate(self._comm.allgather(own), axis=1)
        if not x.any():
            x = np.full(2, mean) + np.array([0, 2]) * math.sqrt(stats.sum_of_squares / stats.observed)
            means = np.full(2, mean)
        # A zero that was found stands for those that were not looked for.
        per_zero = 1 + held.stand_in * stats.zeros / max(held.count * np.mean(x == 0), 1)
        return loss.estimate(
            x, np.maximum(means, 1e-300) if loss.nonnegative else means, np.where(x == 0, per_zero, 1.0)
        )

    def _by_batch(self, t: int, losses: np.ndarray) -> np.ndarray:
        # Of no cells, bincount gives integers.
        return self._comm.sum(np.bincount(self._batches[t], losses, BATCHES).astype(float))

    def _values(self, factors: Factors) -> Iterator[np.ndarray]:
        layout = factors.layout
        local = list(map(layout.backend.to_host, self._exchange.expand(factors.buffer)))
        for each, modes in zip(self._held, layout.modes, strict=True):
            matrices, coords = [], []
            for n, index in zip_longest(modes, each.cells.coords, fillvalue=np.zeros(len(each.cells), np.int64)):
                # A row that is no part of the problem is zero.
                matrices.append(np.vstack([local[n], np.zeros((1, local[n].shape[1]))]))
                ids = np.append(self._rows[n].local, -1)
                places = np.searchsorted(ids[:-1], index)
                coords.append(np.where(ids[places] == index, places, len(ids) - 1))
            yield values_at(matrices, np.ones(matrices[0].shape[1]), coords)

    def _fitted_zeros(self, objective: Objective, factors: Factors, run: Descent) -> list[float]:
        """Each tensor's loss over the zeros that were left in."""
        if not any(each.stand_in for each in self._held):
            return [0.0] * len(self._held)
        parts = [[OverEntries(objective.backend, term.data.listed, term.loss.whole)] for term in objective.terms]
        return (run.losses - objective.sums(parts, factors) / [term.weight for term in objective.terms]).tolist()


def _losses(term: Term, x: np.ndarray, m: np.ndarray | float | None = None) -> np.ndarray:
    """With no model, the least that they can be."""
    with np.errstate(all="ignore"):
        return term.loss.value(x, term.loss.best_fit(x) if m is None else np.broadcast_to(m, x.shape))
