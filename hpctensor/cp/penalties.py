"""What the penalties of a whole model come to.

If only some modes had a penalty, the others would absorb the scale and the penalty would do nothing. So a
penalised factor is measured as it would be if its tensor's unpenalised columns had unit norm, and their
scale were shared equally among the penalised ones. Where every mode has a penalty, nothing is adjusted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.cp.constraints import Constraint, Constraints, Ridge, Scaled, value_of
from hpctensor.cp.factors import Moments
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
    weighed = layout.comm.broadcast(weigh(layout.structure, moments.squared_norms(), pooled_costs(moments)))
    means = np.array([moments.of(n)[-1] / count for n, count in enumerate(layout.row_counts)])
    return scaled_constraints(layout.structure, *weighed, layout.backend, means)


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


def weigh(structure: Structure, squares: np.ndarray, costs: Costs) -> tuple[np.ndarray, Costs, np.ndarray]:
    """From the columns' squared norms and the penalties' plain values, three things for each component.

    They are the whole penalty, what each plain value is multiplied by, and the ridge that this puts on each factor.
    """
    multipliers = [[np.zeros(squares.shape[1]) for _ in own] for own in costs]
    value, ridge = np.zeros(squares.shape[1]), np.zeros_like(squares)
    penalised = {n for n, factor in enumerate(structure.factors) if factor.penalties}
    for modes in ([structure.roots[n] for n in own] for own in structure.modes):
        # A penalty of degree 0 does not stop its factor from absorbing the scale.
        free = [n for n in modes if not any(each.degree for each in structure.factors[n].penalties)]
        for n in sorted(n for n in modes if n in penalised):
            for each, cost, multiplier in zip(structure.factors[n].penalties, costs[n], multipliers[n], strict=True):
                power = each.degree and each.degree / (2 * (len(modes) - len(free)))
                others = squares[free].prod(axis=0)
                common = np.full_like(others, others.mean()) if each.mixes_columns else others
                here = common**power / structure.incidence[:, n].sum()
                multiplier += here
                value += here * cost
                caused = cost.sum() * others / max(others.sum(), 1e-300) if each.mixes_columns else cost
                np.add.at(ridge, free, power * here * caused / np.maximum(squares[free], 1e-300))
    return value, multipliers, ridge


def scaled_constraints(
    structure: Structure,
    value: np.ndarray,
    multipliers: Costs,
    ridge: np.ndarray,
    backend: Backend,
    means: np.ndarray | None = None,
) -> Penalty:
    """The penalty that `weigh` has found. `means` are the factors' mean rows, which some penalties draw towards."""
    on_host = np.array([row for own, induced in zip(multipliers, ridge, strict=True) for row in (*own, induced)])
    on_device, means = backend.to_device(on_host, np.zeros_like(ridge) if means is None else means)
    rows = zip(on_host, on_device, strict=True)

    def scaled(constraints: Sequence[Constraint], mean: Array) -> tuple[Constraint, ...]:
        return tuple(Scaled(each.about(mean), *next(rows)) if each.is_penalty else each for each in constraints)

    constraints = []
    for factor, induced, mean in zip(structure.factors, ridge, means, strict=True):
        smooth, nonsmooth = scaled(factor.constraints.smooth, mean), scaled(factor.constraints.nonsmooth, mean)
        unit_ridge = scaled([Ridge(1.0)], mean)
        constraints.append(Constraints(smooth + unit_ridge * bool(induced.any() and not factor.is_fixed), nonsmooth))
    return Penalty(float(value.sum()), constraints)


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
        value, multipliers, ridge = weigh(structure, squares * sizes**2, now)
        slopes = 2 * ridge * squares * sizes**2
        for n, factor in enumerate(structure.factors):
            slopes[n] += sum(p.degree * m * c for p, m, c in zip(factor.penalties, multipliers[n], now[n], strict=True))
        value = np.maximum(value, 1e-300)
        return np.log(value).sum(), (slack.T @ slopes / value).ravel()

    start = np.zeros(slack.shape[1] * scales.shape[1])
    return moved(minimize(log_penalty, start, jac=True, method="L-BFGS-B", tol=1e-14).x)
