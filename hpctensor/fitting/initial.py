"""Starting points. A row's value depends on the seed, the mode and the row, never on who owns it."""

import zlib

import numpy as np

from hpctensor.backends.hashing import derive_key, uniform
from hpctensor.objective.coupled import Objective
from hpctensor.objective.tally import Totals
from hpctensor.tensor import Array

# Of the mean row's mass: no row may start at zero, where a square root would stay for ever.
_LEAST_MASS = 1e-3
# How far the other components together move a model from its baseline, at the start.
_SMALL = 0.3
_LARGE_OFFSET = 5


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
    balanced(objective, factors, np.log(growth)[:, None])
    for t, term in enumerate(objective.terms):
        if term.data.totals.sum < 0 and not only_nonnegative:
            _negate(objective, factors, t, slice(None))
    return factors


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


def _negate(objective: Objective, factors: Array, t: int, components: slice) -> None:
    """Turns over components of a tensor's model, if it has a signed mode; best one that no other tensor shares."""
    layout = objective.layout
    if signed := [n for n in layout.modes[t] if not layout.factors[n].nonnegative]:
        factors[layout.rows[max(signed, key=layout.is_private)], components] *= -1


def _needs_offset(objective: Objective, t: int) -> bool:
    """True for models of logarithms, and for data that hardly vary about their mean."""
    term = objective.terms[t]
    mean, deviation = _mean_and_deviation(term.data.totals)
    return not term.loss.nonnegative and (term.scales.baseline != 0 or abs(mean) > _LARGE_OFFSET * deviation)


def _mean_and_deviation(totals: Totals) -> tuple[float, float]:
    mean, mean_square = totals.sum / totals.observed, totals.sum_of_squares / totals.observed
    return mean, max(mean_square - mean**2, 1e-12 * mean_square) ** 0.5


def _around_baseline(objective: Objective, factors: Array) -> Array:
    """The first component is each tensor's level, and the others are small, or they would all chase the level."""
    layout = objective.layout
    factors[:, 0] = factors[:, 0] > 0
    for factor, rows in zip(layout.factors, layout.rows, strict=True):
        if not factor.nonnegative:
            factors[rows, 1:] -= 0.5 * factors[rows, :1]
    moments, growth = objective.moments(factors), []
    for t, term in enumerate(objective.terms):
        size = np.sqrt(moments.product(t)[0].diagonal() / term.data.totals.cells)
        mean, deviation = _mean_and_deviation(term.data.totals)
        level = term.scales.baseline or mean or deviation
        spread = _SMALL * (level if term.loss.nonnegative else 1 if term.scales.baseline else deviation)
        growth.append(np.append(abs(level), np.full(len(size) - 1, spread / len(size) ** 0.5)) / size)
        if level < 0:
            _negate(objective, factors, t, slice(1))
    return balanced(objective, factors, np.log(growth))
