"""Starting points. A row's value depends on the seed, the mode and the row, never on who owns it."""

import zlib

import numpy as np

from hpctensor.backends.hashing import derive_key, uniform
from hpctensor.objective.coupled import Objective
from hpctensor.tensor import Array

# Of the mean row's mass: no row may start at zero, where a square root would stay for ever.
_LEAST_MASS = 1e-3


def random_factors(objective: Objective, rank: int, key: int) -> Array:
    """Uniform in [0, 1), except in rows of which nothing is observed."""
    layout, xp = objective.layout, objective.backend.xp
    factors = objective.backend.zeros((layout.size, rank))
    for factor, rows in zip(layout.factors, layout.rows, strict=True):
        counters = xp.asarray(factor.ownership.owned)[:, None] * rank + xp.arange(rank)
        factors[rows] = uniform(derive_key(key, zlib.crc32(factor.name.encode())), counters)
    observed = np.zeros((layout.size, 1), bool)
    for term, modes in zip(objective.terms, layout.modes, strict=True):
        for n, coverage, span in zip(modes, term.data.row_coverage, term.data.spans, strict=True):
            ids = layout.factors[n].ownership.owned
            observed[layout.rows[n], 0] |= (coverage > 0) & (ids >= span.start) & (ids < span.stop)
    factors *= xp.asarray(observed)
    return factors


def marginal_factors(objective: Objective, rank: int, key: int) -> Array:
    """Random factors whose rows follow the data's marginal sums, scaled to the size of the data."""
    layout = objective.layout
    factors, profile = random_factors(objective, rank, key), np.zeros((layout.size, 1))
    if any(_needs_offset(objective, t) for t in range(len(objective.terms))):
        return _around_baseline(objective, factors)
    for term, modes in zip(objective.terms, layout.modes, strict=True):
        totals = term.data.totals
        for n, mass, coverage, span in zip(
            modes, term.data.row_mass, term.data.row_coverage, term.data.spans, strict=True
        ):
            relative_coverage = np.maximum(coverage * (totals.cells / totals.observed), 1e-300)
            profile[layout.rows[n], 0] += mass * len(span) / totals.mass / relative_coverage + _LEAST_MASS
    factors *= objective.on_device(profile)
    return scaled_to_data(objective, factors)


def scaled_to_data(objective: Objective, factors: Array, only_nonnegative: bool = False) -> Array:
    """Matches the mean of each positive model to its baseline, or for real models to the mean size of the data.

    Matching norms would overshoot on sparse data, and the first steps would then wipe out bounded components.
    """
    moments, growth = objective.moments(factors), []
    for t, term in enumerate(objective.terms):
        totals = term.data.totals
        level = term.scales.baseline if term.loss.nonnegative else totals.mass / totals.observed
        unchanged = only_nonnegative and not term.loss.nonnegative
        growth.append(1.0 if unchanged else level * totals.cells / moments.product(t)[1].sum())
    return balanced(objective, factors, np.log(growth)[:, None])


def balanced(objective: Objective, factors: Array, log_growth: Array = 0.0) -> Array:
    """Makes each component's columns as equal in norm as they can be without changing the models.

    Each tensor's model is also multiplied by the exponential of its `log_growth`.
    """
    layout = objective.layout
    incidence = np.array([[n in modes for n in range(len(layout.factors))] for modes in layout.modes], float)
    squares = objective.moments(factors).squared_norms()
    log_norms = np.log(np.where(squares > 0, squares, 1)) / 2
    scales = np.exp(np.linalg.pinv(incidence) @ (incidence @ log_norms + log_growth) - log_norms)
    for rows, scale in zip(layout.rows, scales, strict=True):
        factors[rows] *= objective.on_device(scale)
    return factors


def _needs_offset(objective: Objective, t: int) -> bool:
    term = objective.terms[t]
    return not term.loss.nonnegative and term.scales.baseline != 0


def _around_baseline(objective: Objective, factors: Array) -> Array:
    """For models of logarithms: the first component is each tensor's baseline, and the others are small."""
    layout = objective.layout
    factors[:, 0] = factors[:, 0] > 0
    for factor, rows in zip(layout.factors, layout.rows, strict=True):
        if not factor.nonnegative:
            factors[rows, 1:] -= 0.5 * factors[rows, :1]
    moments, growth = objective.moments(factors), []
    for t, (term, modes) in enumerate(zip(objective.terms, layout.modes, strict=True)):
        totals, size = term.data.totals, np.sqrt(moments.product(t)[0].diagonal() / term.data.totals.cells)
        level = term.scales.baseline or totals.sum / totals.observed or 1.0
        spread = 0.3 if _needs_offset(objective, t) else 0.3 * abs(level)
        growth.append(np.append(abs(level), np.full(len(size) - 1, spread / len(size) ** 0.5)) / size)
        private = [n for n in modes if layout.is_private(n)]
        signed = [n for n in private + list(modes) if not layout.factors[n].nonnegative]
        if level < 0 and signed:
            factors[layout.rows[signed[0]], 0] *= -1
    return balanced(objective, factors, np.log(growth))
