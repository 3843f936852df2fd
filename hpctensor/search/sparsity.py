"""Puts exact zeros in a fit: for the components that a tensor lacks, and for entries that L1 has all but removed.

As in ACMTF (Acar and others, 2014), each tensor has its own weight for each component, and weights may be zero. Each
is set to zero on trial, the model is fitted again, and the zero stays if the loss has risen by no more than noise
accounts for. ACMTF's penalty on the weights would shrink the others, and has no one strength for every loss, so it only
chooses among models that fit alike.
"""

import math
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from hpctensor.config import Config
from hpctensor.cp.constraints import L1, Absent
from hpctensor.cp.structure import Structure
from hpctensor.objective.objective import Objective
from hpctensor.search.driver import Descent, Driver, Stage
from hpctensor.search.strategy import Limits
from hpctensor.solvers import SolverConfig, resolve
from hpctensor.tensor import Array

# A trial has to converge to within the noise that it is judged by, and the search for the least weights further.
_TRIAL = Limits(100, 1e-6)
_SEEKING = Limits(300, 1e-8)
# Of a matrix's norm: how much its weights shrink while the least are sought.
_SHRINKAGE = 0.01
# A tensor's components are tried from the smallest up, until so many have proved to be needed.
_MOST_NEEDED = 3
# Beyond the noise's expected spectral norm: Gaussian concentration leaves a chance of exp(-9 / 2), or 1%.
_DEVIATIONS = 3
# Of a tensor's variation. Where there is no noise, a trial converges no closer than this.
_NEGLIGIBLE = 1e-5

Absences = list[tuple[int, int]]
"""Pairs of a tensor and a component that it lacks."""


def with_private_components(config: Config, best: Descent, asked: SolverConfig, driver: Driver) -> Descent:
    """Returns the fit with the weights at zero of the components that a tensor does not need. Collective."""
    if not config.private or driver.hurried:
        return best
    objective = best.objective
    settings = resolve(SolverConfig(method="lbfgs"), objective, config.rank) if asked.method == "als" else asked
    trials = count(1)

    def descend(held: Objective, start: Descent, limits: Limits) -> Descent:
        limits = replace(limits, most_iterations=len(start.trace) + min(limits.most_iterations, asked.max_iterations))
        return driver.descend(Stage("private", next(trials)), held, settings, partial(_copy, start), limits, start)

    orders = driver.journal.components_by_size = driver.journal.components_by_size or _by_size(objective, best)
    allowances = objective.comm.broadcast([_allowance(config, objective, t, best) for t in range(len(orders))])
    absent: Absences = []
    for t, order in enumerate(orders):
        needed = 0
        for r in order[:-1]:
            if needed == _MOST_NEEDED or driver.hurried or sum(own == r for _, own in absent) == len(orders) - 1:
                continue
            trial = descend(_without(objective, [*absent, (t, r)]), best, _TRIAL)
            if objective.weighted(trial.losses) - objective.weighted(best.losses) <= allowances[t]:
                absent.append((t, r))
                best.x, best = None, trial
            else:
                trial.x = None
                needed += 1
    if not absent or driver.hurried:
        return best
    held = _without(objective, absent)
    if matrices := [t for t in range(len(orders)) if _can_turn(objective, t)]:
        lightest = descend(_with_least_weights(held, matrices), best, _SEEKING)
        best.x, best = None, lightest
    return descend(held, best, Limits(asked.max_iterations, asked.tolerance))


def with_exact_zeros(objective: Objective, run: Descent) -> Descent:
    """Square roots only tend to zero, so under L1 those that are all but there are set to it, if that costs nothing."""
    layout = objective.layout
    roots = [
        rows
        for factor, rows in zip(layout.factors, layout.rows, strict=True)
        if factor.sqrt_parametrized and any(isinstance(each, L1) for each in factor.penalties)
    ]
    if not roots:
        return run
    point = objective.evaluate(run.x)
    # Ever smaller shares of a row count as zero, until setting them so costs nothing.
    for share in np.logspace(-3, -9, 7).tolist():
        x = point.x.copy()
        for rows in roots:
            own = point.x[rows] * point.x[rows]
            is_falling = point.gradient[rows] * point.x[rows] > 0
            x[rows] *= ~(is_falling & (own < share * own.sum(axis=1, keepdims=True)))
        with np.errstate(all="ignore"):
            trial = objective.evaluate(x, with_gradient=False)
        if trial.value <= point.value + objective.noise(point):
            return replace(run, x=x, values=[*run.values[:-1], trial.value], losses=trial.losses.tolist())
    return run


def _can_turn(objective: Objective, t: int) -> bool:
    """A matrix fits alike if part of a shared component is moved to one of its own, unless bounds prevent that."""
    own = [objective.layout.factors[n] for n in objective.layout.modes[t][:-1]]
    return len(own) == 2 and not all(factor.nonnegative for factor in own)


def _with_least_weights(objective: Objective, tensors: list[int]) -> Objective:
    """With L1 on these tensors' weights, and no other penalty that would take a part of their scale."""
    layout = objective.layout
    factors = {factor.name: factor for factor in layout.factors}
    for t in tensors:
        term, (*others, last) = objective.terms[t], layout.modes[t]
        for own in (layout.factors[n] for n in others if layout.structure.is_private(n)):
            factors[own.name] = replace(own, given=tuple(each for each in own.given if not each.degree))
        size = math.sqrt(term.model_variance * term.data.stats.cells)
        penalty, weights = L1(2 * _SHRINKAGE * term.weight * term.variation / size), layout.factors[last]
        factors[weights.name] = replace(weights, given=(*weights.given, penalty))
    structure = Structure(
        {name: layout.structure.modes_of(name) for name in layout.structure.tensors}, factors, layout.structure.offsets
    )
    return replace(objective, layout=layout.with_constraints_of(structure))


def _copy(run: Descent) -> Array:
    assert run.x is not None
    return run.x.copy()


def _without(objective: Objective, absent: Absences) -> Objective:
    layout = objective.layout
    lacks = {
        layout.factors[modes[-1]].name: [r for own, r in absent if own == t] for t, modes in enumerate(layout.modes)
    }
    structure = layout.structure.with_constraints(
        lambda factor, each: Absent(tuple(lacks[factor.name])) if isinstance(each, Absent) else each
    )
    return replace(objective, layout=layout.with_constraints_of(structure))


def _by_size(objective: Objective, run: Descent) -> list[list[int]]:
    moments = objective.layout.moments(objective.layout.to_factors(run.x))
    orders = [np.argsort(moments.product(t)[0].diagonal(), kind="stable").tolist() for t in range(len(objective.terms))]
    return objective.comm.broadcast(orders)


def _allowance(config: Config, objective: Objective, t: int, run: Descent) -> float:
    """The most that a tensor's weighted loss may gain from a component that it does not have.

    Fitted to noise, a component gains the square of the noise's spectral norm over the modes that it has to itself.
    In deviations, that norm is at most about the sum of the square roots of their lengths.
    """
    layout, term = objective.layout, objective.terms[t]
    own = [n for n in layout.modes[t] if layout.structure.is_private(n) and not layout.factors[n].is_weights]
    norm = max(sum(math.sqrt(layout.row_counts[n]) for n in own), 1) + _DEVIATIONS
    noise = term.loss.dispersion((run.losses[t] - term.scales.floor) / term.data.stats.observed)
    share = _NEGLIGIBLE if config.private is True else max(config.private or 0, _NEGLIGIBLE)
    return term.weight * max(noise * norm**2 / 2, share * term.variation)
