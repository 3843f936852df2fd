"""Gives a model one more component, or takes some away, with as little harm as can be."""

import numpy as np

from hpctensor.cp.constraints import column_sums
from hpctensor.cp.factors import Factors
from hpctensor.fitting.starts import balanced, lifted, signed_factors
from hpctensor.objective.objective import Objective
from hpctensor.solvers.preconditioner import damped_inverse
from hpctensor.tensor import Array

_POWER_STEPS = 4
# Of the smallest component: a probe too small to change the residual, and the size at which a new one starts.
_PROBE, _SEED = 1e-4, 0.3
_CANDIDATES, _SWEEPS_WITHOUT_LAST, _MOST_SWEEPS, _LEAST_GAIN = 6, 10, 50, 0.01
# Above it, the sweeps take longer than a fit's iterations.
_HIGHEST_RANK_TO_REFIT = 128


def widened(objective: Objective, x: Array, probes: int, key: int) -> Array:
    """The unknowns with one more component, along which the loss falls fastest: a rank-one model of the residual.

    It is the best of some runs of the power method, side by side, on the gradient in components too small to count.
    The first run starts from constants, and the others at random.
    """
    layout, backend, rank = objective.layout, objective.backend, x.shape[1]
    factors = backend.zeros((len(x), rank + probes))
    factors[:, :rank] = balanced(objective, layout.to_factors(x).copy())
    norms = np.sqrt(layout.moments(factors).squared_norms()[:, :rank])
    smallest = np.maximum(norms.min(axis=1), 0.1 * np.median(norms, axis=1))[:, None]
    order = max(map(len, layout.modes))
    columns = signed_factors(objective, probes, key)
    columns[:, 0] = columns[:, 0] != 0

    def place(size: float) -> None:
        squares = layout.add_up([column_sums(np.square(columns[rows], dtype=float)) for rows in layout.rows])
        scales = smallest * size ** (1 / order) / np.sqrt(np.maximum(squares, 1e-60)).reshape(-1, probes)
        for rows, scale in zip(layout.rows, *backend.to_device(scales), strict=True):
            factors[rows, rank:] = columns[rows] * scale

    for step in range(order + _POWER_STEPS):
        place(_PROBE)
        descent = -objective.loss_gradient(Factors(layout, factors), range(len(layout.factors)))[:, rank:]
        objective.work.passes += 1
        # All modes at once would swing between two signs, so in the first steps they take turns.
        for n, (factor, rows) in enumerate(zip(layout.factors, layout.rows, strict=True)):
            if step >= order or n % order == step:
                gains = (
                    np.maximum(descent[rows], 0) + _PROBE * abs(descent[rows]) if factor.nonnegative else descent[rows]
                )
                columns[rows] = gains
    best = int(np.argmax(layout.add_up([column_sums(descent * factors[:, rank:])])))

    def with_best(size: float) -> Array:
        place(size)
        return layout.to_unknowns(factors.take(backend.xp.asarray([*range(rank), rank + best]), axis=1))

    def value(size: float) -> float:
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(objective.evaluate(with_best(size), with_gradient=False).value, nan=np.inf))

    # In a model of logarithms, a component that lies in a few cells could overflow.
    is_risky = any(term.is_of_logarithms for term in objective.terms)
    size = min((_SEED / 10**k for k in range(4)), key=value) if is_risky else _SEED
    return lifted(objective, with_best(size), key)


def most_useful(objective: Objective, x: Array, rank: int) -> Array:
    """Drops, one by one, the component that the others come closest to making up."""
    moments = objective.layout.moments(x)
    grams = [moments.product(t)[0] for t in range(len(objective.terms))]
    overlap = np.sum([gram / max(gram.trace(), 1e-300) for gram in grams], axis=0)
    inverse = np.linalg.inv(overlap + np.diag(1e-6 * overlap.diagonal() + 1e-30))
    kept = list(range(x.shape[1]))
    while len(kept) > rank:
        dropped = kept.pop(int(np.argmax(inverse.diagonal()[kept])))
        # What is left is the inverse of the overlaps of the components that remain.
        inverse -= np.outer(inverse[dropped], inverse[dropped] / inverse[dropped, dropped])
    # Two copies of one component tie, and processors may round the tie differently.
    return x.take(objective.backend.xp.asarray(objective.comm.broadcast(kept)), axis=1)


def without_most_redundant(objective: Objective, x: Array) -> Array:
    """Drops the component that costs least once the others have taken it over.

    Unlike `most_useful`, it sees that two components which differ in one mode alone are as good as one. Where factors
    may be mixed freely, it also sees three components that share the work of two.
    """
    layout, rank = objective.layout, x.shape[1]
    moments = layout.moments(x)
    costs = np.zeros((len(layout.factors), rank))
    for t, modes in enumerate(layout.modes):
        for n in range(len(layout.factors)):
            gram = moments.product(t, without=n)[0]
            left = 1 / np.linalg.inv(gram + np.diag(1e-6 * gram.diagonal() + 1e-30)).diagonal()
            sizes = moments.of(n, t).diagonal() if n in modes else 1
            costs[n] += left * sizes / max(moments.product(t)[0].trace(), 1e-300)
    cost = costs.min(axis=0)
    is_free = not any(factor.nonnegative or factor.nonsmooth or factor.fixes_scale for factor in layout.factors)
    if not (is_free and len(layout.modes) == 1 and rank <= _HIGHEST_RANK_TO_REFIT):
        kept = np.delete(np.arange(rank), objective.comm.broadcast(int(cost.argmin())))
        return x.take(objective.backend.xp.asarray(kept), axis=1)
    replaceable = np.argsort(cost / (moments.product(0)[0].diagonal() + 1e-300))[:_CANDIDATES]
    grams = np.array([moments.of(n)[:-1] for n in range(len(layout.factors))])
    mixes = objective.comm.broadcast(_refitted(grams, np.union1d(replaceable, cost.argmin())))
    parts = [x[rows] @ mix for rows, mix in zip(layout.rows, objective.backend.to_device(*mixes), strict=True)]
    return balanced(objective, np.concatenate(parts))


def _refitted(grams: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """For each factor, the mix of its columns that stands best for the model with one component fewer.

    It is ALS on the model itself, through its factors' Gram matrices, from the loss of each candidate in turn.
    """
    mixes = np.array([[np.delete(np.eye(grams.shape[1]), r, axis=1) for r in candidates]] * len(grams))
    cross = grams[:, None] @ mixes
    own = mixes.mT @ cross
    whole = grams.prod(axis=0).sum()
    errors = np.full(len(candidates), np.inf)
    for sweep in range(_MOST_SWEEPS):
        # The last and newest component sits out at first, or it would be drawn into the gap that a large one has left.
        free = slice(None, -1 if sweep < _SWEEPS_WITHOUT_LAST else None)
        for n, gram in enumerate(grams):
            others = np.arange(len(grams)) != n
            products = own[others].prod(axis=0)
            residual = cross[others].prod(axis=0) - mixes[n] @ products
            mixes[n][..., free] += residual[..., free] @ damped_inverse(products[:, free, free], 1e-10)
            cross[n] = gram @ mixes[n]
            own[n] = mixes[n].mT @ cross[n]
        before, errors = errors, whole + (own.prod(axis=0).sum(axis=(1, 2)) - 2 * cross.prod(axis=0).sum(axis=(1, 2)))
        if sweep > _SWEEPS_WITHOUT_LAST and (errors >= (1 - _LEAST_GAIN) * before).all():
            break
    return mixes[:, np.argmin(np.nan_to_num(errors, nan=np.inf))]
