"""Factor rows for new data: a fit in which all of a model's other factors are fixed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from hpctensor.analysis.aligned import Aligned
from hpctensor.analysis.arguments import checked_mode, tensors_with
from hpctensor.analysis.data import read_data, rows_with_values
from hpctensor.analysis.derived import with_new_rows
from hpctensor.analysis.sources import check_constraints_saved, data_by_tensor, with_fitted_sources
from hpctensor.backends.base import Backend
from hpctensor.config import Config
from hpctensor.cp.constraints import Fixed, Nonnegative, Scaled
from hpctensor.cp.penalties import plain_costs, scaled_constraints, weigh
from hpctensor.cp.structure import Factor, Structure
from hpctensor.errors import InputError
from hpctensor.io.models.fitted import FittedModel
from hpctensor.io.models.settings import restricted
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.problem.formulation import build_objective, structure_of
from hpctensor.runtime.resources import check_memory, choose_backend
from hpctensor.search.driver import Driver, Observer, Progress, Stage
from hpctensor.search.offsets import set_offsets
from hpctensor.search.starts import observed_rows
from hpctensor.search.strategy import Limits
from hpctensor.solvers import resolve
from hpctensor.tensor import Array

PROJECTED = "projected"
_SOLVER = {"method": "lbfgs", "tolerance": 1e-12, "max_iterations": 2000}


@dataclass(frozen=True)
class Projection:
    """One mode's factor rows for new data, with their labels and the solver's status."""

    mode: str
    labels: np.ndarray
    rows: np.ndarray
    """On the scale of the model's own factor, so that its weights apply."""
    status: str
    left_out: dict[str, dict[str, int]]
    """For each tensor, what was not used, by cause."""
    offsets: dict[str, np.ndarray] = field(default_factory=dict)
    """For each tensor of the new data that has offsets in the mode, those of the new rows."""


def project(
    model: FittedModel,
    data: Any,
    mode: str | None,
    tensor: str | None,
    settings: Mapping[str, Any],
    comm: Communicator,
    observer: Observer,
) -> Projection:
    """Returns the rows of `mode` that minimise the model's objective on new data, given the others. Collective."""
    mode = _checked_mode(model, mode)
    model = model.gathered()
    tensors = tensors_with(model, mode, tensor)
    given = data_by_tensor(model, data, tensors, comm) or dict.fromkeys(tensors)
    observer(Progress("reading"))
    config, aligned = read_data(model, given, settings, comm, free=mode)
    check_constraints_saved(config)
    dataset = aligned.dataset
    options = _SOLVER | config.solver.model_dump(exclude_unset=True) | {"method": "lbfgs"}
    config = config.model_copy(update={"starts": 1, "solver": config.solver.model_copy(update=options)})
    backend = choose_backend(config, threads_per_process(comm), comm)
    kept = _rows_with_data(config, aligned, mode, comm)
    structure, factors, to_units = _with_others_fixed(model, config, mode, backend, comm)
    config = restricted(config, dataset.modes)
    n = structure.names.index(mode)
    factors[mode] = np.broadcast_to(factors[mode].mean(axis=0), (len(dataset.labels[mode]), model.rank))
    offsets = {name: dict(own) for name, own in model.offsets.items()}
    for own in (own for own in offsets.values() if mode in own):
        own[mode] = np.full(len(dataset.labels[mode]), own[mode].mean())

    def start() -> Array:
        layout = objective.layout
        x = layout.scatter([factors[name] for name in structure.names])
        x[layout.rows[n]] *= backend.xp.asarray(observed_rows(objective)[layout.rows[n]])
        set_offsets(objective, x, offsets)
        return layout.to_unknowns(x)

    with threadpool_limits(1, "blas"):
        check_memory(config, dataset, backend, comm)
        objective = build_objective(config, structure, dataset, backend, comm)
        solver = resolve(config.solver, objective, config.rank)
        limits = Limits(solver.max_iterations, solver.tolerance)
        run = Driver(observer, config.seed).descend(Stage("solve"), objective, solver, start, limits)
        layout = objective.layout
        found = layout.to_factors(run.x)
        rows = layout.spread(n, found[layout.rows[n]]).whole()[kept] @ to_units
        new_offsets = {}
        for placed in (placed for placed in layout.offsets if placed.factor == n):
            # About the mean, which a row with no data then gets.
            changes = layout.spread(n, found[placed.rows] - placed.offset.mean).whole()
            new_offsets[placed.offset.tensor] = changes[kept, 0] + placed.offset.mean
    left_out = {tensor.name: tensor.left_out for tensor in dataset.tensors if tensor.left_out}
    return Projection(mode, dataset.labels[mode].gather()[kept], rows, str(run.status), left_out, new_offsets)


def with_rows(model: FittedModel, found: Projection) -> FittedModel:
    """Returns the model of the tensors that have the projection's mode, with its rows in place of that mode's own."""
    if not isinstance(found, Projection) or found.mode not in model.factors or found.rows.shape[1] != model.rank:
        raise InputError("projection: give what this model's `project` returned.")
    return with_new_rows(model, found.mode, found.labels, found.rows, PROJECTED, offsets=found.offsets)


def _with_others_fixed(
    model: FittedModel, config: Config, mode: str, backend: Backend, comm: Communicator
) -> tuple[Structure, dict[str, np.ndarray], np.ndarray]:
    """Returns the problem in which only `mode` is free, for the tensors that have new data. Collective.

    That is its structure; every factor at the scale at which it was fitted; and the matrix that takes the free factor's
    rows to the scale of the model's unit columns. The free factor's penalties keep the strengths that the whole model
    gave them, which new rows do not change.
    """
    # A tensor's loss binds the mode even if there are no new data for that tensor.
    of_all = with_fitted_sources(model, config)
    own = [constraint for constraint in config.constraints.get(mode, []) if not constraint.is_fixed]
    given = config.constraints | ({mode: own} if mode in config.constraints else {})
    whole = structure_of(of_all.model_copy(update={"constraints": given}), model.modes)
    wholes, n = comm.broadcast(model.as_fitted(whole)), whole.names.index(mode)
    means = np.array([rows.mean(axis=0) for rows in wholes])
    weighed = weigh(whole, *plain_costs(whole, wholes), np.array([rows.sum(axis=0) for rows in wholes]))
    constraints = scaled_constraints(whole, weighed, backend, means).constraints[n]
    # What holds for the fitted columns as wholes says nothing of new rows. A user's own was passed for them.
    plain = [each.unscaled()[0] if isinstance(each, Scaled) else each for each in constraints]
    kept = [each for each, p in zip(constraints, plain, strict=True) if p.together != "factor" or not p.is_built_in]
    kept += [Nonnegative()] if whole.factors[whole.roots[n]].nonnegative else []
    factors = {name: Factor(name, (Fixed(),)) for name in whole.names}
    factors[mode] = Factor(mode, tuple(kept), any(source.loss.nonnegative for source in config.tensors.values()))
    offsets = [
        replace(each, mean=float(model.offsets[each.tensor][mode].mean()))
        if each.mode == mode
        else replace(each, strength=0.0, is_fixed=True)
        for each in whole.offsets
        if each.tensor in config.tensors
    ]
    structure = Structure({name: whole.modes_of(name) for name in config.tensors}, factors, offsets)
    return (
        structure,
        dict(zip(whole.names, wholes, strict=True)),
        comm.broadcast(np.linalg.pinv(model.scales_for(whole)[n])),
    )


def _checked_mode(model: FittedModel, mode: str | None) -> str:
    streamed = model.time.mode if model.time and model.stream else None
    mode = checked_mode(model, streamed if mode is None else mode, "which mode has the new rows")
    for name in (name for name, modes in model.modes.items() if modes.count(mode) > 1):
        raise InputError(f"Tensor {name} uses mode {mode} twice, so new rows would depend on each other. Fit again.")
    return mode


def _rows_with_data(config: Config, aligned: Aligned, mode: str, comm: Communicator) -> slice:
    """Returns the rows that the data span. New bins begin at their first value, since the fit's `from` is long past."""
    dataset = aligned.dataset
    spans = [tensor.spans[tensor.modes.index(mode)] for tensor in dataset.tensors]
    first, stop = min(span.start for span in spans), max(span.stop for span in spans)
    bins = [source.table_modes[mode] for source in config.tensors.values() if source.table_modes]
    if len(aligned.own) < len(spans) and any(each.every and not each.part for each in bins):
        first = min(rows_with_values(tensor, tensor.modes.index(mode), comm).start for tensor in dataset.tensors)
    return slice(first, stop)
