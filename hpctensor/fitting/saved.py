"""A saved model as the start of a fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hpctensor.errors import InputError
from hpctensor.fitting.initial import balanced, marginal_factors
from hpctensor.fitting.placement import WEIGHTS_PREFIX
from hpctensor.io.labels import are_indices, match_rows
from hpctensor.io.models import goes_by_position, read_model
from hpctensor.ktensor import Ktensors
from hpctensor.objective.coupled import Objective
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Array, Dataset

# Of a random start, for rows that the model does not have.
_NEW_ROWS = 0.1


def read_start(path: Path, rank: int, comm: Communicator) -> Ktensors:
    """Collective."""
    with comm.agreement():
        model = read_model(path)
    if (saved_rank := len(next(iter(model.weights.values())))) != rank:
        raise InputError(f"init: {path} has rank {saved_rank}, not {rank}. Set rank to {saved_rank}.")
    return model


@dataclass(frozen=True)
class SavedStart:
    factors: dict[str, np.ndarray]
    rows: dict[str, np.ndarray]
    """For each of the data's rows, the saved one, or -1."""
    weights: dict[str, np.ndarray]

    def to_factors(self, objective: Objective, rank: int, key: int) -> Array:
        layout, factors = objective.layout, marginal_factors(objective, rank, key)
        norms = np.sqrt(objective.moments(factors).squared_norms())
        for factor, rows, norm in zip(layout.factors, layout.rows, norms, strict=True):
            if factor.name.startswith(WEIGHTS_PREFIX):
                factors[rows] = 1
            else:
                saved = self.rows[factor.name][factor.ownership.owned]
                new = objective.backend.to_host(factors[rows]) * (_NEW_ROWS / np.where(norm > 0, norm, 1))
                factors[rows] = objective.on_device(np.where(saved[:, None] < 0, new, self.factors[factor.name][saved]))
        for term, modes in zip(objective.terms, layout.modes, strict=True):
            own = max(modes, key=lambda n: (layout.is_private(n), not layout.factors[n].nonnegative))
            factors[layout.rows[own]] *= objective.on_device(self.weights[term.data.name])
        for factor, rows in zip(layout.factors, layout.rows, strict=True):
            if factor.nonnegative:
                factors[rows] = abs(factors[rows])
        return balanced(objective, factors)


def match_start(path: Path, model: Ktensors, dataset: Dataset) -> SavedStart:
    """Tensors and modes go by name, and rows by label. A lone tensor may have another name, and `ktensor` text any."""
    factors, rows, weights = {}, {}, {}
    for tensor in dataset.tensors:
        name = next(iter(model.modes)) if len(model.modes) == len(dataset.tensors) == 1 else tensor.name
        modes = model.modes.get(name, ())
        if len(modes) != len(tensor.modes):
            raise InputError(f"init: {path} has no tensor like {tensor.name}, of {len(tensor.modes)} modes.")
        weights[tensor.name] = model.weights[name]
        for mode, saved in zip(tensor.modes, tensor.modes if set(modes) == set(tensor.modes) else modes, strict=True):
            factors[mode] = model.factors[saved].whole()
            rows[mode] = _saved_rows(path, model, saved, mode, dataset.labels)
    return SavedStart(factors, rows, weights)


def _saved_rows(path: Path, model: Ktensors, saved: str, mode: str, labels: Mapping[str, np.ndarray]) -> np.ndarray:
    theirs, ours = model.labels[saved], labels[mode]
    if len(theirs) == len(ours) and (goes_by_position(model) or (are_indices(theirs) and are_indices(ours))):
        return np.arange(len(ours))
    if goes_by_position(model):
        raise InputError(f"init: {path} has {len(theirs):,} rows for mode {mode}, and the data have {len(ours):,}.")
    rows = match_rows(ours, theirs)
    if (rows < 0).all():
        raise InputError(f"init: {path} has none of the labels of mode {mode}. Start from a model of such data.")
    return rows
