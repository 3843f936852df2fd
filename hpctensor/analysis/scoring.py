"""The loss of a fitted model on the cells that were held out."""

from collections.abc import Mapping, Sequence

import numpy as np

from hpctensor.analysis.holdout import HeldOut, lottery
from hpctensor.analysis.values import values_at
from hpctensor.fitting.driver import Descent
from hpctensor.objective.coupled import Objective
from hpctensor.objective.sums import OverEntries
from hpctensor.objective.term import Term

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
        means = [term.scales.baseline or term.data.totals.sum / term.data.totals.observed for term in terms]
        self.loss_of_mean = float((self._of_constants(means) - self._floor).sum()) / self._spread

    def held_out(
        self, run: Descent, factors: Mapping[str, np.ndarray], weights: Mapping[str, np.ndarray]
    ) -> np.ndarray:
        """The loss in random batches of cells. They add up to it, and their scatter shows its error. Collective."""
        losses = []
        for term, each in self._pairs:
            own = [factors[mode] for mode in term.data.modes if mode in factors]
            x, m = each.cells.values, values_at(own, weights[term.data.name], each.cells.coords)
            if term.loss.nonnegative:
                m = np.maximum(m, _LEAST_MODEL * np.minimum(x, term.data.totals.typical_model))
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
        listed = objective.sums(parts, objective.layout.to_factors(run.x)) / [term.weight for term in objective.terms]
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
    zeros = term.data.totals.zeros
    return float(zeros) * float(_losses(term, np.zeros(1), m)[0]) if zeros else 0.0
