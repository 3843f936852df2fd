"""Sets a tenth of a tensor's cells aside, zeros and nonzeros alike, and scores a model on them.

A cell's coordinates decide whether it is held out, and never its value.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hpctensor.backends.hashing import cell_keys, derive_key, uniform
from hpctensor.cp.factors import Factors
from hpctensor.cp.ktensor import values_at
from hpctensor.errors import InputError
from hpctensor.fitting.driver import Descent
from hpctensor.io.cells import distinct_cells
from hpctensor.objective.losses import Loss
from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import OverEntries
from hpctensor.objective.term import Term
from hpctensor.parallel.blocks import count_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import CHUNK_ENTRIES, Entries, SparseTensor

HELD_SHARE = 0.1

_FEWEST_HELD = 10
# Held zeros have to be listed, so all of them are found only where they are not many more than the nonzeros.
_CELLS_ALWAYS_SEARCHED = 2_000_000
_CELLS_SEARCHED_PER_ENTRY = 10
_FEWEST_DRAWS = 2**20


@dataclass(frozen=True)
class HeldOut:
    cells: Entries
    """This process's share of them, each once."""
    count: int
    stand_in: float
    """Where the zeros are too many to list a tenth, how much each one left in counts for those not listed."""


def hold_out(tensor: SparseTensor, shape: Sequence[int], loss: Loss, key: int, comm: Communicator) -> HeldOut:
    """Makes the cells missing in `tensor`. They do not depend on the number of processes. Collective."""
    rows = [np.flatnonzero(comm.sum(counts)) for counts in count_rows(tensor.chunks, shape)]
    listed, cells = int(comm.sum([sum(map(len, tensor.chunks))])[0]), math.prod(map(len, rows))
    is_sampled = tensor.absent == "zero" and cells > max(_CELLS_ALWAYS_SEARCHED, _CELLS_SEARCHED_PER_ENTRY * listed)
    chosen = [Entries((np.zeros(0, np.uint16),) * len(shape), np.zeros(0, np.float32))]
    for n, chunk in enumerate(tensor.chunks):
        is_held = _is_held(chunk.coords, key)
        tensor.chunks[n] = chunk[~is_held]
        chosen.append(chunk[is_held])
    if tensor.absent == "zero":
        # A power of two, so that it hardly depends on how a cell's repeats fall among the processes.
        draws = max(2 ** listed.bit_length(), _FEWEST_DRAWS) if is_sampled else None
        chosen += [zeros[_is_held(zeros.coords, key)].narrowed() for zeros in _zeros(rows, draws, key, comm)]
    held = Entries.join([chosen[0], *filter(None, distinct_cells(chosen, shape, comm))])

    # What the loss does not admit goes back, for the fit to refuse.
    is_usable = ~np.isnan(held.values) & loss.admits(held.values)
    left = Entries(held.coords, np.where(is_usable, np.nan, held.values))
    left = left if tensor.absent == "zero" else left[~is_usable]
    tensor.chunks += [left[at : at + CHUNK_ENTRIES].narrowed() for at in range(0, len(left), CHUNK_ENTRIES)]
    count, nonzeros = comm.sum([is_usable.sum(), np.count_nonzero(held.values[is_usable])]).tolist()
    if listed * HELD_SHARE < _FEWEST_HELD:
        raise InputError(f"Tensor {tensor.name} has only {listed} values, too few to hold some out. Bring more data.")
    found = (count - nonzeros) / (cells - listed) if is_sampled else HELD_SHARE
    return HeldOut(held[is_usable].narrowed(), count, max(HELD_SHARE - found, 0) / (1 - found))


def lottery(coords: Sequence[np.ndarray], key: int) -> np.ndarray:
    """A number in [0, 1) for each cell."""
    return uniform(key, cell_keys(coords))


def _is_held(coords: Sequence[np.ndarray], key: int) -> np.ndarray:
    return lottery(coords, key) < HELD_SHARE


def _zeros(rows: list[np.ndarray], draws: int | None, key: int, comm: Communicator) -> Iterator[Entries]:
    """This process's share of all the cells that the rows make, or of so many drawn at random."""
    lengths = list(map(len, rows))
    total = draws or math.prod(lengths)
    first, stop = (total * process // comm.size for process in (comm.index, comm.index + 1))
    for start in range(first, stop, CHUNK_ENTRIES):
        numbers = np.arange(start, min(start + CHUNK_ENTRIES, stop))
        places = (
            [(uniform(derive_key(key, n), numbers) * length).astype(np.int64) for n, length in enumerate(lengths)]
            if draws
            else np.unravel_index(numbers, lengths)
        )
        yield Entries(tuple(map(np.take, rows, places)), np.zeros(len(numbers), np.float32))


BATCHES = 64

# Of a typical value. A count where the model is exactly zero would otherwise outweigh hundreds of others.
_LEAST_MODEL = 1e-3


class Scorer:
    """Its losses are relative: 1 is that of a constant model (zero, for least squares), and 0 a perfect one's."""

    def __init__(self, objective: Objective, held: Sequence[HeldOut]) -> None:
        self._objective, self._pairs = objective, list(zip(objective.terms, held, strict=True))
        self._batches = [(lottery(each.cells.coords, 0) * BATCHES).astype(np.uint8) for each in held]
        terms = objective.terms
        self._floor = self._of_constants([None] * len(terms))
        self._spread = float((self._of_constants([term.scales.baseline for term in terms]) - self._floor).sum()) or 1.0
        means = [term.scales.baseline or term.data.stats.sum / term.data.stats.observed for term in terms]
        self.loss_of_mean = float((self._of_constants(means) - self._floor).sum()) / self._spread

    def held_out(
        self, run: Descent, factors: Mapping[str, np.ndarray], weights: Mapping[str, np.ndarray]
    ) -> np.ndarray:
        """The loss in random batches of cells. They add up to it, and their scatter shows its error. Collective."""
        losses = []
        for term, each in self._pairs:
            own = [
                factors[mode] for mode in self._objective.layout.structure.modes_of(term.data.name) if mode in factors
            ]
            x, m = each.cells.values, values_at(own, weights[term.data.name], each.cells.coords)
            if term.loss.nonnegative:
                m = np.maximum(m, _LEAST_MODEL * np.minimum(x, term.data.stats.typical_model))
            losses.append(_losses(term, x, m))
        return (self._by_batch(losses, self._fitted_zeros(run)) - self._floor) / self._spread

    def training(self, run: Descent) -> float:
        terms = self._objective.terms
        excess = sum(term.weight * (loss - term.scales.floor) for term, loss in zip(terms, run.losses, strict=True))
        return max(excess, 0.0) / sum(term.weight * term.scales.spread for term in terms)

    def _of_constants(self, levels: Sequence[float | None]) -> np.ndarray:
        pairs = list(zip(self._pairs, levels, strict=True))
        losses = [_losses(term, each.cells.values, level) for (term, each), level in pairs]
        return self._by_batch(losses, [_loss_of_zeros(term, level) for (term, _), level in pairs])

    def _fitted_zeros(self, run: Descent) -> list[float]:
        """Each tensor's loss over the zeros that were left in."""
        objective = self._objective
        if not any(each.stand_in for _, each in self._pairs):
            return [0.0] * len(self._pairs)
        parts = [[OverEntries(objective.backend, term.data.listed, term.loss.whole)] for term in objective.terms]
        listed = objective.sums(parts, Factors(objective.layout, objective.layout.to_factors(run.x))) / [
            term.weight for term in objective.terms
        ]
        return (run.losses - listed).tolist()

    def _by_batch(self, losses: list[np.ndarray], of_zeros: list[float]) -> np.ndarray:
        own, rest = np.zeros(BATCHES), 0.0
        for (term, each), batches, cells, zeros in zip(self._pairs, self._batches, losses, of_zeros, strict=True):
            own += term.weight * np.bincount(batches, cells, BATCHES)
            rest += term.weight * each.stand_in * zeros
        return self._objective.comm.sum(own) + rest / BATCHES


def _losses(term: Term, x: np.ndarray, m: np.ndarray | float | None = None) -> np.ndarray:
    """With no model, the least that they can be."""
    x = x.astype(float)
    with np.errstate(all="ignore"):
        return term.loss.value(x, term.loss.best_fit(x) if m is None else np.broadcast_to(m, x.shape))


def _loss_of_zeros(term: Term, m: float | None) -> float:
    zeros = term.data.stats.zeros
    return float(zeros) * float(_losses(term, np.zeros(1), m)[0]) if zeros else 0.0
