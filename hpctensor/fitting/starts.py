"""Starting points. A row's value depends on the seed, the mode and the row, never on who owns it."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hpctensor.backends.hashing import derive_key, uniform
from hpctensor.config.values import Matrices
from hpctensor.cp.ktensor import IMPORTED, Components, Ktensors
from hpctensor.cp.penalties import pooled_costs
from hpctensor.cp.structure import Structure
from hpctensor.errors import InputError
from hpctensor.fitting.spectral import is_affordable, spectral_factors
from hpctensor.io.models import read_model
from hpctensor.labels import Labels
from hpctensor.objective.data import TensorStats
from hpctensor.objective.objective import Objective
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Array, Dataset, Entries, mode_of

# Of the mean row's mass: no row may start at zero, where a square root would stay for ever.
_LEAST_MASS = 1e-3
# How far the other components together move a model from its baseline, at the start.
_SMALL = 0.3
_LARGE_OFFSET, _OFFSET_UNDER_A_PRIOR = 5, 1
_LEVEL_OF_SHORT_MODES = 2
# Of a random start: what is added to another fit's square roots, and what rows get that a given model lacks.
_LIFT, _NEW_ROWS = 0.01, 0.1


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
    if any(_needs_offset(objective, t) for t in range(len(objective.terms))):
        return _around_baseline(objective, factors)
    for term, modes, spans in zip(objective.terms, layout.modes, layout.spans, strict=True):
        stats = term.data.stats
        for n, mass, coverage, span in zip(modes, term.data.row_mass, term.data.row_coverage, spans, strict=True):
            relative_coverage = np.maximum(coverage * (stats.cells / stats.observed), 1e-300)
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
        level = term.scales.baseline if term.loss.nonnegative else stats.mass / stats.observed
        unchanged = only_nonnegative and not term.loss.nonnegative
        growth.append(1.0 if unchanged else level * stats.cells / moments.product(t)[1].sum())
    balanced(objective, factors, np.log(growth)[:, None])
    for t, term in enumerate(objective.terms):
        if term.data.stats.sum < 0 and not only_nonnegative:
            _negate(objective, factors, t, slice(None))
    return factors


def balanced(objective: Objective, factors: Array, log_growth: Array = 0.0) -> Array:
    """Makes each component's columns as equal in norm as they can be without changing the models.

    Each tensor's model is also multiplied by the exponential of its `log_growth`.
    """
    layout = objective.layout
    moments = layout.moments(factors)
    squares = moments.squared_norms()
    if all(factor.is_about_mean and factor.penalties[0].degree for factor in layout.factors):
        # What a constant column costs is far below its norm, and a solver is slow to shift a scale.
        costs = pooled_costs(moments)
        squares = np.array([sum(own) for own in costs])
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


def _needs_offset(objective: Objective, t: int) -> bool:
    """True for models of logarithms, and for data that hardly vary about their mean."""
    term = objective.terms[t]
    mean, deviation = _mean_and_deviation(term.data.stats)
    is_shrunk = any(objective.layout.factors[n].is_about_mean for n in objective.layout.modes[t])
    limit = _OFFSET_UNDER_A_PRIOR if is_shrunk else _LARGE_OFFSET
    return not term.loss.nonnegative and (term.scales.baseline != 0 or abs(mean) > limit * deviation)


def _mean_and_deviation(stats: TensorStats) -> tuple[float, float]:
    mean, mean_square = stats.sum / stats.observed, stats.sum_of_squares / stats.observed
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


def signed_factors(objective: Objective, rank: int, key: int) -> Array:
    """Random factors about zero in the signed modes, which share no direction with the data's marginals."""
    factors = random_factors(objective, rank, key)
    for factor, rows in zip(objective.layout.factors, objective.layout.rows, strict=True):
        if not factor.nonnegative:
            factors[rows] -= 0.5 * (factors[rows] > 0)
    return balanced(objective, factors, _log_growth_to_data(objective, factors))


def spectral_tensor(objective: Objective, rank: int) -> int | None:
    """The largest tensor that can have a spectral start, if there is one."""
    layout = objective.layout
    suited = [
        t
        for t, (term, modes) in enumerate(zip(objective.terms, layout.modes, strict=True))
        if term.data.cells is not None
        and term.loss.zero_sum == "squares"
        and 2 * term.data.stats.observed <= term.data.stats.cells
        and len(set(modes)) == len(modes)
        and not any(layout.factors[n].nonnegative for n in modes)
        and is_affordable(term.data.stats.listed, len(modes), rank)
        and not _needs_offset(objective, t)
    ]
    return max(suited, key=lambda t: objective.terms[t].data.stats.listed, default=None)


def spectral_start(objective: Objective, t: int, rank: int, key: int) -> Array:
    """One tensor's factors come from its spectrum, and any others from the marginals. Collective."""
    layout, comm, data = objective.layout, objective.comm, objective.terms[t].data
    assert data.cells is not None
    listed, owners = data.cells.listed.on_host(), [layout.ownership[n] for n in layout.modes[t]]
    ids = tuple(each.local[index] for each, index in zip(owners, listed.coords, strict=True))
    parts = comm.gather(Entries(ids, listed.values.astype(float)))
    parcels: list[list[np.ndarray]] = [[]] * comm.size
    owned = comm.gather([each.owned for each in owners])
    if comm.is_root:
        share = data.stats.observed / data.stats.cells
        wholes = spectral_factors(Entries.join(parts), [each.length for each in owners], share, rank, key)
        parcels = [[whole[rows] for whole, rows in zip(wholes, own, strict=True)] for own in owned]
    factors = marginal_factors(objective, rank, key)
    for n, rows in zip(layout.modes[t], objective.backend.to_device(*comm.alltoall(parcels)[0]), strict=True):
        factors[layout.rows[n]] = rows
    return balanced(objective, factors)


def lifted(objective: Objective, x: Array, key: int) -> Array:
    """Makes a start of another fit's result, by moving square roots off zero, where they would stay."""
    layout = objective.layout
    if not any(factor.sqrt_parametrized for factor in layout.factors):
        return x
    factors = balanced(objective, layout.to_factors(x))
    lift = marginal_factors(objective, x.shape[1], key)
    for factor, rows in zip(layout.factors, layout.rows, strict=True):
        if factor.is_scaled_as_em:
            factors[rows] += _LIFT * lift[rows]
    return layout.to_unknowns(scaled_to_data(objective, factors, only_nonnegative=True))


@dataclass(frozen=True)
class GivenStart:
    """The factors that `init` gives, for some modes or for all."""

    factors: dict[str, np.ndarray]
    rows: dict[str, np.ndarray]
    """For each of the data's rows, the given one, or -1."""
    weights: dict[str, np.ndarray]

    @staticmethod
    def of(components: Components) -> "GivenStart":
        """From a fit of the same rows. Collective."""
        factors = {mode: rows.whole() for mode, rows in components.factors.items()}
        return GivenStart(factors, {mode: np.arange(len(rows)) for mode, rows in factors.items()}, components.weights)

    def __call__(self, objective: Objective, rank: int, start: int, key: int) -> Array:
        """The unknowns of a start. All but the first keep only the fixed factors."""
        layout, backend = objective.layout, objective.backend
        factors = marginal_factors(objective, rank, key)
        norms = np.sqrt(layout.moments(factors).squared_norms())
        taken = [
            factor.name for factor in layout.factors if factor.name in self.factors and (factor.is_fixed or not start)
        ]
        is_whole = len(taken) == len({mode_of(factor.name) for factor in layout.factors if not factor.is_weights})
        for factor, ownership, rows, norm in zip(layout.factors, layout.ownership, layout.rows, norms, strict=True):
            if factor.name in taken:
                given = self.rows[factor.name][ownership.owned]
                new = backend.to_host(factors[rows]) * (_NEW_ROWS / np.where(norm > 0, norm, 1))
                [factors[rows]] = backend.to_device(np.where(given[:, None] < 0, new, self.factors[factor.name][given]))
            elif is_whole:
                factors[rows] = 1
        if layout.structure.sources and is_whole:
            _keep_given_norms(objective, factors, self.factors)
        for term, modes in zip(objective.terms, layout.modes, strict=True):
            free = [n for n in modes if not layout.factors[n].is_fixed]
            own = max(free, key=lambda n: (layout.structure.is_private(n), not layout.factors[n].nonnegative))
            factors[layout.rows[own]] *= backend.to_device(self.weights[term.data.name] if is_whole else np.ones(rank))[
                0
            ]
        for factor, rows in zip(layout.factors, layout.rows, strict=True):
            if factor.nonnegative:
                factors[rows] = abs(factors[rows])
        if not is_whole:
            balanced(objective, factors, _log_growth_to_data(objective, factors))
        return lifted(objective, layout.to_unknowns(balanced(objective, factors)), key)


def _keep_given_norms(objective: Objective, factors: Array, given: Mapping[str, np.ndarray]) -> None:
    """A coarse factor follows from the fine one, and so loses the norms that the weights were meant for."""
    layout = objective.layout
    norms = np.sqrt(layout.moments(factors).squared_norms())
    for t, modes in enumerate(layout.modes):
        for n in (n for n in modes if n in layout.structure.sources and layout.factors[n].name in given):
            ratios = np.linalg.norm(given[layout.factors[n].name], axis=0) / np.where(norms[n] > 0, norms[n], 1)
            factors[layout.rows[layout.structure.scale_takers(t)[-1]]] *= layout.backend.to_device(ratios)[0]


def _log_growth_to_data(objective: Objective, factors: Array) -> np.ndarray:
    """What gives each model the root mean square of its data's mean. It takes factors of any signs."""
    moments = objective.layout.moments(factors)
    stats = [term.data.stats for term in objective.terms]
    sizes = [math.sqrt(max(moments.product(t)[0].sum() / own.cells, 1e-300)) for t, own in enumerate(stats)]
    return np.log([[own.mass / own.observed / size] for own, size in zip(stats, sizes, strict=True)])


def read_start(init: Path | Ktensors, rank: int, comm: Communicator) -> Ktensors:
    """Collective."""
    with comm.agreement():
        model = read_model(init) if isinstance(init, Path) else init
    if model.rank != rank:
        raise InputError(f"init: {name_of(init)} has rank {model.rank}, not {rank}. Set rank to {model.rank}.")
    return model


def name_of(init: object) -> str:
    return str(init) if isinstance(init, Path) else "the model"


def given_start(
    init: str | Path | Ktensors | Matrices, rank: int, structure: Structure, dataset: Dataset, comm: Communicator
) -> GivenStart | None:
    """What `init` gives for these data, unless it only names a kind of start. Collective."""
    start: GivenStart | None
    if isinstance(init, Matrices):
        start = _from_matrices(init, rank, dataset)
    else:
        start = None if isinstance(init, str) else _from_model(name_of(init), read_start(init, rank, comm), dataset)
    for factor in (factor for factor in structure.factors if factor.is_fixed):
        if start is None or (mode := factor.name) not in start.factors:
            raise InputError(f"constraints.{factor.name}: fixed needs its values. Give them as init.")
        if (lacking := start.rows[mode] < 0).any():
            refuse_new_row(mode, dataset.labels[mode].item(lacking.argmax()))
        if factor.nonnegative and (start.factors[mode] < 0).any():
            raise InputError(f"constraints.{mode}: it is fixed at negative values, but has to be nonnegative.")
    return start


def refuse_new_row(mode: str, label: object) -> None:
    raise InputError(f'constraints.{mode}: it is fixed, but init has no row "{label}". Leave that out of the data.')


def _from_matrices(given: Matrices, rank: int, dataset: Dataset) -> GivenStart:
    """Matrices go by their modes' names, or in the order in which the modes are first named. Rows go by position."""
    by_name = given.by_name(list(dataset.labels))
    for mode, matrix in by_name.items():
        if matrix.shape != (shape := (len(dataset.labels[mode]), rank)):
            raise InputError(f"init: the matrix for mode {mode} has the shape {matrix.shape}, not {shape}.")
    rows = {mode: np.arange(len(matrix)) for mode, matrix in by_name.items()}
    return GivenStart(by_name, rows, {tensor.name: np.ones(rank) for tensor in dataset.tensors})


def _from_model(origin: str, model: Ktensors, dataset: Dataset) -> GivenStart:
    """Tensors and modes go by name, and rows by label. A lone tensor may have another name, and an imported one any."""
    factors, rows, weights = {}, {}, {}
    for tensor in dataset.tensors:
        name = next(iter(model.modes)) if len(model.modes) == len(dataset.tensors) == 1 else tensor.name
        modes = model.modes.get(name, ())
        if len(modes) != len(tensor.modes):
            raise InputError(f"init: {origin} has no tensor like {tensor.name}, of {len(tensor.modes)} modes.")
        weights[tensor.name] = model.weights[name]
        for mode, saved in zip(tensor.modes, tensor.modes if set(modes) == set(tensor.modes) else modes, strict=True):
            factors[mode] = model.factors[saved].whole()
            rows[mode] = _saved_rows(origin, model, saved, mode, dataset.labels)
    return GivenStart(factors, rows, weights)


def _saved_rows(origin: str, model: Ktensors, saved: str, mode: str, labels: Mapping[str, Labels]) -> np.ndarray:
    theirs, ours = model.labels[saved], labels[mode].gathered()
    if len(theirs) == len(ours) and (model.status == IMPORTED or (theirs.are_indices() and ours.are_indices())):
        return np.arange(len(ours))
    if model.status == IMPORTED:
        raise InputError(f"init: {origin} has {len(theirs):,} rows for mode {mode}, and the data have {len(ours):,}.")
    rows = theirs.find(ours.gather())
    if (rows < 0).all():
        raise InputError(f"init: {origin} has none of the labels of mode {mode}. Start from a model of such data.")
    return rows
