"""Ways to make a start out of another fit: one with more components, or with an easier loss."""

import numpy as np

from hpctensor.fitting.initial import balanced, marginal_factors, scaled_to_data
from hpctensor.fitting.problem import Problem
from hpctensor.objective.coupled import Objective
from hpctensor.objective.losses import Poisson
from hpctensor.tensor import Array

_LIFT = 0.01


def poisson_stand_in(problem: Problem, objective: Objective) -> Objective | None:
    """Poisson finds the same patterns as the other losses of nonnegative models, sooner and with no pass over zeros."""
    losses, paths = [], []
    for term in objective.terms:
        totals = term.data.totals
        replaced = term.loss.nonnegative and not term.loss.zero_sum and totals.mass == totals.sum
        losses.append(Poisson() if replaced else term.loss)
        paths.append("closed form" if replaced and totals.zeros else term.path)
    unchanged = losses == [term.loss for term in objective.terms]
    return None if unchanged or "fixed sample" in paths else problem.objective(losses, paths)


def most_useful(objective: Objective, x: Array, rank: int) -> Array:
    """Drops, one by one, the component that the others come closest to making up."""
    moments = objective.moments(x)
    grams = [moments.product(t)[0] for t in range(len(objective.terms))]
    overlap = np.sum([gram / max(gram.trace(), 1e-300) for gram in grams], axis=0)
    inverse, kept = np.linalg.inv(overlap + np.diag(1e-6 * overlap.diagonal() + 1e-30)), list(range(x.shape[1]))
    while len(kept) > rank:
        dropped = kept.pop(int(np.argmax(inverse.diagonal()[kept])))
        # What is left is the inverse of the overlaps of the components that remain.
        inverse -= np.outer(inverse[dropped], inverse[dropped] / inverse[dropped, dropped])
    return x.take(objective.backend.xp.asarray(kept), axis=1)


def lifted(objective: Objective, x: Array, key: int) -> Array:
    """Makes a start of another fit's result, by moving square roots off zero, where they would stay."""
    layout = objective.layout
    if not any(factor.rooted for factor in layout.factors):
        return x
    factors, lift = balanced(objective, layout.to_factors(x)), marginal_factors(objective, x.shape[1], key)
    for factor, rows in zip(layout.factors, layout.rows, strict=True):
        if factor.rooted:
            factors[rows] += _LIFT * lift[rows]
    return layout.to_unknowns(scaled_to_data(objective, factors, only_nonnegative=True))
