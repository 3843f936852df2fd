"""Factor rows for new data: a fit in which all of a model's other factors are fixed."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from hpctensor.analysis.aligned import read_aligned
from hpctensor.analysis.recorded import check_signs, config_for, keys_for_new_rows, one_tensor
from hpctensor.backends.base import Backend
from hpctensor.config import Config
from hpctensor.config.request import is_configuration, load_config
from hpctensor.config.yaml_text import as_yaml
from hpctensor.cp.constraints import Fixed, Nonnegative, Scaled
from hpctensor.cp.ktensor import Ktensors, LocalRows
from hpctensor.cp.penalties import plain_costs, scaled_constraints, weigh
from hpctensor.cp.structure import Factor, Structure
from hpctensor.errors import InputError
from hpctensor.fitting.driver import Driver, Observer, Progress
from hpctensor.fitting.problem import build_objective, structure_of
from hpctensor.fitting.race import solve
from hpctensor.fitting.resources import check_memory, choose_backend
from hpctensor.fitting.starts import observed_rows
from hpctensor.objective.losses import LOSSES
from hpctensor.objective.objective import Objective
from hpctensor.parallel.blocks import count_rows
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.tensor import Array, Dataset

PROJECTED = "projected"
_SOLVER = {"method": "lbfgs", "tolerance": 1e-12, "max_iterations": 2000}


@dataclass(frozen=True)
class Projection:
    mode: str
    labels: np.ndarray
    rows: np.ndarray
    """On the scale of the model's own factor, so that its weights apply."""
    status: str
    left_out: dict[str, dict[str, int]]
    """For each tensor, what was not used, by cause."""


def project(
    model: Ktensors,
    data: Any,
    mode: str | None,
    tensor: str | None,
    settings: Mapping[str, Any],
    comm: Communicator,
    observer: Observer,
) -> Projection:
    """The rows of `mode` for new data. Collective."""
    mode = _checked_mode(model, mode)
    config = config_for(model, _by_tensor(model, data, mode, tensor, comm), mode, settings, comm)
    solver = _SOLVER | config.solver.model_dump(exclude_unset=True) | {"method": "lbfgs"}
    config = config.model_copy(update={"starts": 1, "solver": config.solver.model_copy(update=solver)})
    backend = choose_backend(config, threads_per_process(comm), comm)
    observer(Progress("reading"))
    dataset = read_aligned(model, config.tensors, mode, comm).dataset
    bins = [source.table_modes[mode] for source in config.tensors.values() if source.table_modes]
    is_new = comm.broadcast(data is not None)
    first = _first_row(dataset, mode, comm) if is_new and any(each.every and not each.part for each in bins) else 0
    model = model.gathered()
    for name, source in config.tensors.items():
        check_signs(model, name, source.loss, [model.factors[each].whole() for each in model.modes[name]])
    structure, factors, to_units = _with_others_fixed(model, config, mode, backend, comm)
    n = structure.names.index(mode)
    factors[mode] = np.broadcast_to(factors[mode].mean(axis=0), (len(dataset.labels[mode]), model.rank))

    def start(objective: Objective, *_: int) -> Array:
        layout = objective.layout
        x = layout.scatter([factors[name] for name in structure.names])
        x[layout.rows[n]] *= backend.xp.asarray(observed_rows(objective)[layout.rows[n]])
        return layout.to_unknowns(x)

    with threadpool_limits(1, "blas"):
        check_memory(config, dataset, backend, comm)
        objective = build_objective(config, structure, dataset, backend, comm)
        run, layout = solve(config, objective, Driver(observer), start).descent, objective.layout
        rows = layout.spread(n, layout.to_factors(run.x)[layout.rows[n]]).whole()[first:] @ to_units
    left_out = {own.name: own.left_out for own in dataset.tensors if own.left_out}
    return Projection(mode, dataset.labels[mode][first:], rows, str(run.status), left_out)


def with_rows(model: Ktensors, found: Projection) -> Ktensors:
    """The model of the tensors that have the projection's mode, with its rows in place of that mode's own."""
    if not isinstance(found, Projection) or found.mode not in model.factors or found.rows.shape[1] != model.rank:
        raise InputError("projection: give what this model's `project` returned.")
    mode, norms = found.mode, np.linalg.norm(found.rows, axis=0)
    modes = {name: own for name, own in model.modes.items() if mode in own}
    labels = {each: found.labels if each == mode else model.labels[each] for own in modes.values() for each in own}
    records = {}
    for name, own in modes.items():
        spans = list(model.fitted_to(name).spans)
        spans[own.index(mode)] = range(len(found.labels))
        records[name] = replace(model.fitted_to(name), spans=tuple(spans), totals=None)
    shapes = {name: {"modes": list(own), "shape": [len(labels[each]) for each in own]} for name, own in modes.items()}
    return Ktensors(
        factors={each: model.factors[each] for each in labels}
        | {mode: LocalRows(found.rows / np.where(norms > 0, norms, 1))},
        labels=labels,
        weights={name: model.weights[name] * norms for name in modes},
        modes=modes,
        losses={name: model.losses[name] for name in modes},
        history={name: own[:0] for name, own in model.history.items()},
        status=PROJECTED,
        config=as_yaml(keys_for_new_rows(model, mode)),
        summary={"status": PROJECTED, "rank": model.rank, "tensors": shapes},
        tensors=records,
        time=model.time if model.time and model.time.mode in labels else None,
        labels_as_written=model.labels_as_written,
        component_names=model.component_names,
    )


def _with_others_fixed(
    model: Ktensors, config: Config, mode: str, backend: Backend, comm: Communicator
) -> tuple[Structure, dict[str, np.ndarray], np.ndarray]:
    """The structure of the tensors that have new data; the factors as they were fitted; and the way to unit columns.

    The free factor's penalties keep the strengths that the whole model gave them, which new rows do not change.
    """
    # A tensor's loss binds the mode even if there are no new data for that tensor.
    others = [name for name in model.modes if name not in config.tensors]
    positive = [name for name in others if getattr(LOSSES.get(model.losses[name]), "nonnegative", False)]
    own = [constraint for constraint in config.constraints.get(mode, []) if not constraint.is_fixed]
    given = config.constraints | ({mode: own} if mode in config.constraints else {})
    whole = structure_of(config.model_copy(update={"constraints": given}), model.modes, positive)
    wholes, n = comm.broadcast(model.as_fitted(whole)), whole.names.index(mode)
    means = np.array([rows.mean(axis=0) for rows in wholes])
    constraints = scaled_constraints(whole, *weigh(whole, *plain_costs(whole, wholes)), backend, means).constraints[n]
    # What holds for the fitted columns as wholes says nothing of new rows. A user's own was passed for them.
    plain = [each.unscaled()[0] if isinstance(each, Scaled) else each for each in constraints]
    kept = [each for each, p in zip(constraints, plain, strict=True) if p.together != "factor" or not p.is_built_in]
    kept += [Nonnegative()] if whole.factors[whole.roots[n]].nonnegative else []
    factors = {name: Factor(name, (Fixed(),)) for name in whole.names}
    factors[mode] = Factor(mode, tuple(kept), any(source.loss.nonnegative for source in config.tensors.values()))
    structure = Structure({name: whole.modes_of(name) for name in config.tensors}, factors)
    return (
        structure,
        dict(zip(whole.names, wholes, strict=True)),
        comm.broadcast(np.linalg.pinv(model.scales_for(whole)[n])),
    )


def _checked_mode(model: Ktensors, mode: str | None) -> str:
    mode = mode or (model.time.mode if model.time and model.stream else None)
    if mode is None or mode not in model.factors:
        cause = "Say which mode has the new rows, with --mode" if mode is None else f'The model has no mode "{mode}"'
        raise InputError(f"{cause}. Choose from {', '.join(model.factors)}.")
    for name in (name for name, modes in model.modes.items() if modes.count(mode) > 1):
        raise InputError(f"Tensor {name} uses mode {mode} twice, so new rows would depend on each other. Fit again.")
    return mode


def _by_tensor(model: Ktensors, data: Any, mode: str, tensor: str | None, comm: Communicator) -> dict[str, Any]:
    users = [name for name, modes in model.modes.items() if mode in modes]
    users = users if tensor is None else [one_tensor(model, tensor, users)]
    if comm.broadcast(data is None):
        return dict.fromkeys(users)
    if isinstance(data, str | os.PathLike) and is_configuration(data):
        named = load_config(data, {"rank": 1}, comm).tensors
        if given := {name: data for name in users if name in named}:
            return given
        raise InputError(f"{data} has none of the tensors that use mode {mode}: {', '.join(users)}. Rename one.")
    names = comm.broadcast(list(data) if isinstance(data, Mapping) else None)
    if not names:
        return {one_tensor(model, None, users): data}
    return {one_tensor(model, name, users): (data or {}).get(name) for name in names}


def _first_row(dataset: Dataset, mode: str, comm: Communicator) -> int:
    """Bins begin at the fit's `from`, which may be long before the new data."""
    counts = np.zeros(len(dataset.labels[mode]), np.int64)
    for tensor in dataset.tensors:
        counts += count_rows(tensor.chunks, [len(dataset.labels[m]) for m in tensor.modes])[tensor.modes.index(mode)]
    return int(np.argmax(comm.sum(counts) > 0))
