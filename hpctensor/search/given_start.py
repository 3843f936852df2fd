"""The start that `init` gives: a saved model, or matrices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hpctensor.config import Config
from hpctensor.config.values import Matrices
from hpctensor.cp.ktensor import IMPORTED, Components, Ktensors
from hpctensor.cp.structure import Structure
from hpctensor.errors import InputError
from hpctensor.io.models import read_model
from hpctensor.io.same_files import check_same_files
from hpctensor.labels import Labels
from hpctensor.objective.objective import Objective
from hpctensor.parallel.communicator import Communicator
from hpctensor.search.offsets import Offsets, set_offsets
from hpctensor.search.starts import balanced, log_growth_to_data, marginal_factors, moved_off_zero
from hpctensor.tensor import Array, Dataset, mode_of

# The norm, beside a given column's of 1, of the random column from which its missing rows are taken.
_NEW_ROWS = 0.1


@dataclass(frozen=True)
class GivenStart:
    """The factors that `init` gives, for some modes or for all."""

    factors: dict[str, np.ndarray]
    rows: dict[str, np.ndarray]
    """For each of the data's rows, the given one, or -1."""
    weights: dict[str, np.ndarray]
    offsets: Offsets = field(default_factory=dict)
    """By the data's rows."""

    @staticmethod
    def of(components: Components, offsets: Offsets) -> "GivenStart":
        """Returns the start from a fit of the same rows. Collective."""
        factors = {mode: rows.whole() for mode, rows in components.factors.items()}
        rows = {mode: np.arange(len(own)) for mode, own in factors.items()}
        return GivenStart(factors, rows, components.weights, offsets)

    def applied_to(self, config: Config) -> Config:
        """Returns the keys in which `offsets: auto` stands for those that the start has."""
        tensors = dict(config.tensors)
        for name, own in self.offsets.items():
            if tensors[name].offsets == "auto" and not tensors[name].loss.nonnegative:
                tensors[name] = tensors[name].model_copy(update={"offsets": list(own)})
        return config.model_copy(update={"tensors": tensors})

    def __call__(self, objective: Objective, start: int, key: int) -> Array:
        """The unknowns of a start. All but the first keep only the fixed factors."""
        layout = objective.layout
        backend = objective.backend
        rank = len(next(iter(self.weights.values())))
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
            balanced(objective, factors, log_growth_to_data(objective, factors))
        set_offsets(objective, factors, self.offsets)
        return moved_off_zero(objective, layout.to_unknowns(balanced(objective, factors)))


def _keep_given_norms(objective: Objective, factors: Array, given: Mapping[str, np.ndarray]) -> None:
    """A coarse factor follows from the fine one, and so loses the norms that the weights were meant for."""
    layout = objective.layout
    norms = np.sqrt(layout.moments(factors).squared_norms())
    for t, modes in enumerate(layout.modes):
        for n in (n for n in modes if n in layout.structure.sources and layout.factors[n].name in given):
            ratios = np.linalg.norm(given[layout.factors[n].name], axis=0) / np.where(norms[n] > 0, norms[n], 1)
            factors[layout.rows[layout.structure.scale_takers(t)[-1]]] *= layout.backend.to_device(ratios)[0]


def read_start(init: Path | Ktensors, rank: int, comm: Communicator) -> Ktensors:
    """Collective."""
    if isinstance(init, Path):
        check_same_files([init], comm)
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
    offsets: Offsets = {}
    for tensor in dataset.tensors:
        name = next(iter(model.modes)) if len(model.modes) == len(dataset.tensors) == 1 else tensor.name
        modes = model.modes.get(name, ())
        if len(modes) != len(tensor.modes):
            raise InputError(f"init: {origin} has no tensor like {tensor.name}, of {len(tensor.modes)} modes.")
        weights[tensor.name] = model.weights[name]
        for mode, saved in zip(tensor.modes, tensor.modes if set(modes) == set(tensor.modes) else modes, strict=True):
            factors[mode] = model.factors[saved].whole()
            rows[mode] = _saved_rows(origin, model, saved, mode, dataset.labels)
            if (own := model.offsets.get(name, {}).get(saved)) is not None:
                offsets.setdefault(tensor.name, {})[mode] = np.where(rows[mode] < 0, own.mean(), own[rows[mode]])
    return GivenStart(factors, rows, weights, offsets)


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
