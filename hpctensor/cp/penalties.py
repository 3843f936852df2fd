"""What the penalties of a whole model come to.

If only some modes had a penalty, the others would absorb the scale and the penalty would do nothing. So a
penalised factor is measured as it would be if its tensor's unpenalised columns had unit norm, and their
scale were shared equally among the penalised ones. Where every mode has a penalty, nothing is adjusted.

In a tensor with `shrink`, which a fit may add for itself, that and `ridge` are measured apart from the other penalties.
Each of those then means what it would mean alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.cp.constraints import L1, Constraint, Constraints, Ridge, Scaled, value_of
from hpctensor.cp.factors import Moments
from hpctensor.cp.priors import Perplexity, PseudoEvents, Shrinkage
from hpctensor.cp.structure import Structure
from hpctensor.tensor import Array

Costs = Sequence[Sequence[np.ndarray]]
"""For each factor and each of its penalties, a number for each component."""


@dataclass(frozen=True)
class Penalty:
    value: float
    constraints: list[Constraints]
    """For each factor, constraints that have the penalty's gradient here, whatever the other factors do next."""


def penalty(moments: Moments) -> Penalty:
    """The same on every process, whose powers might otherwise round differently. Collective."""
    layout = moments.layout
    if not layout.structure.is_penalised:
        return Penalty(0.0, [factor.constraints for factor in layout.factors])
    sums = np.array([moments.of(n)[-1] for n in range(len(layout.factors))])
    # Not in the function that is agreed on, since the first count of the rows is collective.
    costs = _pooled(layout.structure, moments.costs, list(sums), layout.row_counts)
    weighed = layout.comm.agreed(lambda: weigh(layout.structure, moments.squared_norms(), costs, sums))
    return scaled_constraints(layout.structure, weighed, layout.backend, sums / np.array(layout.row_counts)[:, None])


def pooled_costs(moments: Moments) -> Costs:
    """The plain value of each penalty on each column."""
    layout = moments.layout
    sums = [moments.of(n)[-1] for n in range(len(layout.factors))]
    return _pooled(layout.structure, moments.costs, sums, layout.row_counts)


def _pooled(structure: Structure, costs: Costs, sums: Sequence[np.ndarray], row_counts: Sequence[int]) -> Costs:
    return [
        [each.pooled(cost, sums[n], row_counts[n]) for each, cost in zip(factor.penalties, costs[n], strict=True)]
        for n, factor in enumerate(structure.factors)
    ]


class Weighed(NamedTuple):
    """The penalties of a model, with a number for each component."""

    value: np.ndarray
    multipliers: Costs
    """What each penalty's plain value is multiplied by."""
    ridge: np.ndarray
    """For each factor, the ridge that has the multipliers' gradient in its squared norms."""
    l1: np.ndarray
    """Likewise for its column sums. It may be negative."""


def weigh(structure: Structure, squares: np.ndarray, costs: Costs, sums: np.ndarray | None = None) -> Weighed:
    """Returns the penalties, from the columns' squared norms and sums, and each penalty's plain value on them.

    With no `sums`, any `prior` is left out. It does not depend on how a component's scale is shared among its columns.
    """
    rank = squares.shape[1]
    multipliers = [[np.zeros(rank) for _ in own] for own in costs]
    weighed = Weighed(np.zeros(rank), multipliers, np.zeros_like(squares), np.zeros_like(squares))
    tensors = [[structure.roots[n] for n in own] for own in structure.modes]
    positive = [modes for modes in tensors if all(structure.factors[n].positive for n in modes)]
    for modes in tensors:
        for n in sorted(modes):
            for each, cost, multiplier in zip(structure.factors[n].penalties, costs[n], multipliers[n], strict=True):
                if not isinstance(each, PseudoEvents | Perplexity):
                    multiplier += _add_penalty(weighed, structure, modes, n, each, cost, squares)
                elif sums is not None and modes in positive:
                    part = 1 / sum(own.count(n) for own in positive)
                    multiplier += _add_prior(weighed, modes, n, each, cost, np.maximum(sums, 1e-300), part)
    return weighed


def _add_penalty(
    weighed: Weighed,
    structure: Structure,
    modes: list[int],
    n: int,
    penalty: Constraint,
    cost: np.ndarray,
    squares: np.ndarray,
) -> np.ndarray:
    """Adds one tensor's part of a penalty on factor n, and returns its multipliers.

    They are (the product of the free modes' norms)^(degree / the number of other modes), over the factor's uses.
    """
    free = _free_modes(structure, modes, penalty)
    power = penalty.degree and penalty.degree / (2 * (len(modes) - len(free)))
    others = squares[free].prod(axis=0)
    common = np.full_like(others, others.mean()) if penalty.mixes_columns else others
    multipliers = common**power / structure.incidence[:, n].sum()
    weighed.value[:] += multipliers * cost
    caused = cost.sum() * others / max(others.sum(), 1e-300) if penalty.mixes_columns else cost
    np.add.at(weighed.ridge, free, power * multipliers * caused / np.maximum(squares[free], 1e-300))
    return multipliers


def _add_prior(
    weighed: Weighed,
    modes: list[int],
    n: int,
    prior: PseudoEvents | Perplexity,
    cost: np.ndarray,
    sums: np.ndarray,
    part: float,
) -> np.ndarray:
    """Adds one tensor's `part` of a prior on factor n, and returns its multipliers.

    A component gets the share of the made-up events that it has of the model's total.
    """
    if isinstance(prior, Perplexity):
        ratios = cost / sums[n]
        weighed.value[:] += part * prior.strength * cost * ratios
        weighed.l1[n] -= part * prior.strength * ratios * ratios
        return 2 * part * prior.strength * ratios
    totals = sums[modes].prod(axis=0)
    shares = totals / max(totals.sum(), 1e-300)
    multipliers = part * len(shares) * shares
    weighed.value[:] += multipliers * cost
    np.add.at(weighed.l1, modes, (multipliers * cost - shares * (multipliers @ cost)) / sums[modes])
    return multipliers


def is_gaussian(penalty: Constraint) -> bool:
    """Returns whether a penalty is `ridge` or `shrink`, which together are a Gaussian prior."""
    return isinstance(penalty, Ridge | Shrinkage)


def _free_modes(structure: Structure, modes: Sequence[int], penalty: Constraint) -> list[int]:
    """Returns those of a tensor's modes into which its scale could escape from a penalty."""
    penalties = {n: structure.factors[n].penalties for n in modes}
    if any(isinstance(each, Shrinkage) for own in penalties.values() for each in own):
        penalties = {
            n: [each for each in own if is_gaussian(each) == is_gaussian(penalty)] for n, own in penalties.items()
        }
    # A penalty of degree 0 does not stop its factor from absorbing the scale.
    return [n for n in modes if not any(each.degree for each in penalties[n])]


def scaled_constraints(
    structure: Structure, weighed: Weighed, backend: Backend, means: np.ndarray | None = None
) -> Penalty:
    """Returns the penalty that `weigh` has found. Some penalties draw the rows towards their `means`."""
    by_factor = zip(weighed.multipliers, weighed.ridge, weighed.l1, strict=True)
    on_host = np.array([row for own, ridge, l1 in by_factor for row in (*own, ridge, l1)])
    on_device, means = backend.to_device(on_host, np.zeros_like(weighed.ridge) if means is None else means)
    rows = zip(on_host, on_device, strict=True)

    def scaled(constraints: Sequence[Constraint], mean: Array) -> tuple[Constraint, ...]:
        return tuple(Scaled(each.about(mean), *next(rows)) if each.is_penalty else each for each in constraints)

    constraints = []
    for factor, mean in zip(structure.factors, means, strict=True):
        smooth = scaled(factor.constraints.smooth, mean)
        nonsmooth = scaled(factor.constraints.nonsmooth, mean)
        induced = [Scaled(each, *next(rows)) for each in (Ridge(1.0), L1(1.0))]
        smooth += tuple(each for each in induced if each.multipliers.any() and not factor.is_fixed)
        constraints.append(Constraints(smooth, nonsmooth))
    return Penalty(float(weighed.value.sum()), constraints)


def plain_costs(structure: Structure, factors: Sequence[np.ndarray]) -> tuple[np.ndarray, Costs]:
    """What `weigh` takes, from whole factors on the host."""
    squares = np.array([np.square(rows, dtype=float).sum(axis=0) for rows in factors])
    pairs = zip(structure.factors, factors, strict=True)
    costs = [[value_of(each, rows) for each in factor.penalties] for factor, rows in pairs]
    return squares, _pooled(structure, costs, [rows.sum(axis=0) for rows in factors], list(map(len, factors)))


def cheapest_scales(structure: Structure, units: Sequence[np.ndarray], scales: np.ndarray) -> np.ndarray:
    """Shares each component's scale among factors with unit columns as a fit would: so as to pay the least penalty."""
    from scipy.linalg import null_space
    from scipy.optimize import minimize

    squares, costs = plain_costs(structure, units)
    slack = null_space(structure.incidence)

    def moved(shifts: np.ndarray) -> np.ndarray:
        return scales * np.exp(slack @ shifts.reshape(slack.shape[1], -1))

    def log_penalty(shifts: np.ndarray) -> tuple[float, np.ndarray]:
        sizes = abs(moved(shifts))
        now = [
            [cost * size**each.degree for each, cost in zip(factor.penalties, own, strict=True)]
            for factor, own, size in zip(structure.factors, costs, sizes, strict=True)
        ]
        value, multipliers, ridge, _ = weigh(structure, squares * sizes**2, now)
        slopes = 2 * ridge * squares * sizes**2
        for n, factor in enumerate(structure.factors):
            slopes[n] += sum(p.degree * m * c for p, m, c in zip(factor.penalties, multipliers[n], now[n], strict=True))
        value = np.maximum(value, 1e-300)
        return np.log(value).sum(), (slack.T @ slopes / value).ravel()

    start = np.zeros(slack.shape[1] * scales.shape[1])
    return moved(minimize(log_penalty, start, jac=True, method="L-BFGS-B", tol=1e-14).x)
