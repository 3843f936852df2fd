"""Starting points. A row's value depends on the seed, the mode and the row, never on who owns it."""

import math
import zlib

import numpy as np

from hpctensor.backends.hashing import derive_key, uniform
from hpctensor.cp.penalties import is_gaussian, pooled_costs
from hpctensor.cp.priors import Shrinkage
from hpctensor.objective.data import TensorStats
from hpctensor.objective.objective import Objective
from hpctensor.search.offsets import variances_left
from hpctensor.tensor import Array

# Of the mean row's mass: no row may start at zero, where a square root would stay for ever.
_LEAST_MASS = 1e-3
# How far the other components together move a model from its baseline, at the start.
_SMALL = 0.3
_LARGE_OFFSET, _OFFSET_UNDER_A_PRIOR = 5, 1
_LEVEL_OF_SHORT_MODES = 2
# Of a random start: what is added to the factors of another descent.
_LIFT = 0.01


def random_factors(objective: Objective, rank: int, key: int) -> Array:
    """Uniform in [0, 1), except in rows of which nothing is observed."""
    layout, xp = objective.layout, objective.backend.xp
    factors = objective.backend.zeros((layout.size, rank))
    for factor, ownership, rows in zip(layout.factors, layout.ownership, layout.rows, strict=True):
        counters = xp.asarray(ownership.owned)[:, None] * rank + xp.arange(rank)
        factors[rows] = uniform(derive_key(key, zlib.crc32(factor.name.encode())), counters)
    factors *= xp.asarray(observed_rows(objective))
    return factors


def observed_rows(objective: Objective) -> np.ndarray:
    """A column that says for each row of the buffer whether any of its cells is observed, or a prior speaks for it."""
    layout = objective.layout
    observed = np.zeros((layout.size, 1), bool)
    for term, modes, spans in zip(objective.terms, layout.modes, layout.spans, strict=True):
        for n, coverage, span in zip(modes, term.data.row_coverage, spans, strict=True):
            ids = layout.ownership[n].owned
            is_seen = (coverage > 0) & (ids >= span.start) & (ids < span.stop)
            observed[layout.rows[n], 0] |= is_seen | layout.factors[n].is_about_mean
    return layout.with_derived(observed)


def marginal_factors(objective: Objective, rank: int, key: int) -> Array:
    """Random factors whose rows follow the data's marginal sums, scaled to the size of the data."""
    layout = objective.layout
    factors, profile = random_factors(objective, rank, key), np.zeros((layout.size, 1))
    if any(needs_offset(objective, t) for t in range(len(objective.terms))):
        return _around_baseline(objective, factors)
    for term, modes, spans in zip(objective.terms, layout.modes, layout.spans, strict=True):
        stats = term.data.stats
        for n, mass, coverage, span in zip(modes, term.data.row_mass, term.data.row_coverage, spans, strict=True):
            relative_coverage = np.maximum(coverage * (stats.cells / stats.total_weight), 1e-300)
            profile[layout.rows[n], 0] += mass * len(span) / stats.mass / relative_coverage + _LEAST_MASS
    factors *= objective.backend.to_device(layout.with_derived(profile))[0]
    return scaled_to_data(objective, factors)


def scaled_to_data(objective: Objective, factors: Array, only_nonnegative: bool = False) -> Array:
    """Matches the mean of each positive model to its baseline, or for real models to the mean size of the data.

    Matching norms would overshoot on sparse data, and the first steps would then wipe out bounded components.
    """
    moments, growth = objective.layout.moments(factors), []
    for t, term in enumerate(objective.terms):
        stats = term.data.stats
        level = term.scales.baseline if term.loss.nonnegative else stats.mass / stats.total_weight
        unchanged = only_nonnegative and not term.loss.nonnegative
        growth.append(1.0 if unchanged else level * stats.cells / moments.product(t)[1].sum())
    balanced(objective, factors, np.log(growth)[:, None])
    for t, term in enumerate(objective.terms):
        # Standardized data add up to rounding error, whose sign depends on the number of processes.
        if term.data.stats.sum < -1e-6 * term.data.stats.mass and not only_nonnegative:
            _negate(objective, factors, t, slice(None))
    return factors


def balanced(objective: Objective, factors: Array, log_growth: Array = 0.0) -> Array:
    """Makes each component's columns as equal in norm as they can be without changing the models.

    Each tensor's model is also multiplied by the exponential of its `log_growth`.
    """
    layout = objective.layout
    moments = layout.moments(factors)
    squares = moments.squared_norms()
    if all(any(isinstance(each, Shrinkage) for each in factor.penalties) for factor in layout.factors):
        # What a constant column costs is far below its norm, and a solver is slow to shift a scale.
        pairs = zip(layout.factors, pooled_costs(moments), strict=True)
        squares = np.array(
            [sum(c for p, c in zip(f.penalties, own, strict=True) if is_gaussian(p)) for f, own in pairs]
        )
    log_norms = np.log(np.where(squares > 0, squares, 1)) / 2
    scales = layout.structure.balanced(layout.structure.incidence @ log_norms + log_growth) / np.exp(log_norms)
    for rows, scale in zip(layout.rows, *objective.backend.to_device(scales), strict=True):
        factors[rows] *= scale
    return factors


def _negate(objective: Objective, factors: Array, t: int, components: slice) -> None:
    """Turns over components of a tensor's model, if it has a signed mode; best one that no other tensor shares."""
    layout = objective.layout
    if signed := [n for n in layout.modes[t] if not layout.factors[n].fixes_sign]:
        factors[layout.rows[max(signed, key=layout.structure.is_private)], components] *= -1


def needs_offset(objective: Objective, t: int) -> bool:
    """True for models of logarithms, and for data that hardly vary about their mean, unless offsets take the level."""
    if objective.layout.offsets_of[t]:
        return False
    term = objective.terms[t]
    mean, deviation = _mean_and_deviation(term.data.stats)
    is_shrunk = any(objective.layout.factors[n].is_about_mean for n in objective.layout.modes[t])
    limit = _OFFSET_UNDER_A_PRIOR if is_shrunk else _LARGE_OFFSET
    return not term.loss.nonnegative and (term.scales.baseline != 0 or abs(mean) > limit * deviation)


def _mean_and_deviation(stats: TensorStats) -> tuple[float, float]:
    mean, mean_square = stats.mean, stats.sum_of_squares / stats.total_weight
    return mean, math.sqrt(max(mean_square - mean * mean, 1e-12 * mean_square))


def _around_baseline(objective: Objective, factors: Array) -> Array:
    """The first component is each tensor's level, and the others are small, or they would all chase the level."""
    layout = objective.layout
    factors[:, 0] = factors[:, 0] > 0
    # Under a prior, a component that varies in every mode would fade before it had found the modes that matter.
    longest = {n for modes in layout.modes for n in sorted(modes, key=lambda n: layout.ownership[n].length)[-2:]}
    for n, (factor, rows) in enumerate(zip(layout.factors, layout.rows, strict=True)):
        if factor.is_about_mean and n not in longest:
            factors[rows, 1:] += _LEVEL_OF_SHORT_MODES
        elif not factor.nonnegative:
            factors[rows, 1:] -= 0.5 * factors[rows, :1]
    moments, growth = objective.layout.moments(factors), []
    for t, term in enumerate(objective.terms):
        size = np.sqrt(moments.product(t)[0].diagonal() / term.data.stats.cells)
        mean, deviation = _mean_and_deviation(term.data.stats)
        level = term.scales.baseline or mean or deviation
        spread = _SMALL * (level if term.loss.nonnegative else 1 if term.scales.baseline else deviation)
        growth.append(np.append(abs(level), np.full(len(size) - 1, spread / len(size) ** 0.5)) / size)
        if level < 0:
            _negate(objective, factors, t, slice(1))
    return balanced(objective, factors, np.log(growth))


def beside_offsets(objective: Objective, factors: Array, offsets: Array) -> Array:
    """Returns the factors with the `backfitted` offsets, and with components that are small beside what those leave."""
    layout = objective.layout
    moments = layout.moments(factors)
    growth = np.ones((len(objective.terms), 1))
    for t, (term, variance) in enumerate(zip(objective.terms, variances_left(objective, offsets), strict=True)):
        if layout.offsets_of[t]:
            squares = max(moments.product(t)[0].sum(), 1e-300)
            growth[t] = _SMALL * math.sqrt(variance * term.data.stats.cells / squares)
    factors[layout.offset_rows] = offsets[layout.offset_rows]
    return balanced(objective, factors, np.log(growth))


def signed_factors(objective: Objective, rank: int, key: int) -> Array:
    """Returns uniform random factors, about zero in the signed modes, that ignore the data's marginals."""
    factors = random_factors(objective, rank, key)
    for factor, rows in zip(objective.layout.factors, objective.layout.rows, strict=True):
        if not factor.nonnegative:
            factors[rows] -= 0.5 * (factors[rows] > 0)
    return balanced(objective, factors, log_growth_to_data(objective, factors))


def moved_off_zero(objective: Objective, x: Array) -> Array:
    """Makes a start of another fit's result, by moving square roots off zero, where they would stay."""
    layout = objective.layout
    if not any(factor.sqrt_parametrized for factor in layout.factors):
        return x
    factors = balanced(objective, layout.to_factors(x))
    lift = marginal_factors(objective, x.shape[1], key=0)
    for factor, rows in zip(layout.factors, layout.rows, strict=True):
        if factor.is_scaled_as_em:
            factors[rows] += _LIFT * lift[rows]
    return layout.to_unknowns(scaled_to_data(objective, factors, only_nonnegative=True))


def log_growth_to_data(objective: Objective, factors: Array) -> np.ndarray:
    """What gives each model the root mean square of its data's mean. It takes factors of any signs."""
    moments = objective.layout.moments(factors)
    stats = [term.data.stats for term in objective.terms]
    sizes = [math.sqrt(max(moments.product(t)[0].sum() / own.cells, 1e-300)) for t, own in enumerate(stats)]
    return np.log([[own.mass / own.total_weight / size] for own, size in zip(stats, sizes, strict=True)])


def warm_start(objective: Objective, x: Array) -> Array:
    """Returns a start from the unknowns that a descent has left on an objective of other losses or penalties."""
    x = moved_off_zero(objective, x)
    return x if any(factor.positive for factor in objective.layout.factors) else balanced(objective, x)
