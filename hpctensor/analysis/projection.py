"""Factor rows for new data, with a model's other modes held fixed."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from hpctensor.analysis.aligned import read_aligned
from hpctensor.analysis.one_factor import fit_one_factor
from hpctensor.analysis.recorded import check_signs, config_for, one_tensor
from hpctensor.analysis.strengths import strengths
from hpctensor.errors import InputError
from hpctensor.fitting.driver import Observer, Progress
from hpctensor.fitting.placement import for_each_mode
from hpctensor.fitting.problem import build_problem
from hpctensor.fitting.request import is_configuration, load_config
from hpctensor.fitting.resources import check_memory, choose_backend
from hpctensor.ktensor import Ktensors
from hpctensor.objective.losses import LOSSES
from hpctensor.parallel.blocks import count_rows
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.tensor import Dataset, Entries, SparseTensor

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
    """Collective."""
    mode, threads = _checked_mode(model, mode), threads_per_process(comm)
    given = _by_tensor(model, data, mode, tensor, comm)
    config, factors = config_for(model, given, mode, settings, comm), {m: f.whole() for m, f in model.factors.items()}
    backend = choose_backend(config, threads, comm)
    observer(Progress("reading"))
    dataset = read_aligned(model, config.tensors, mode, comm).dataset
    bins = [source.table_modes[mode] for source in config.tensors.values() if source.table_modes]
    is_new = comm.broadcast(data is not None)
    first = _first_row(dataset, mode, comm) if is_new and any(each.every and not each.part for each in bins) else 0
    for own in dataset.tensors:
        check_signs(model, own.name, config.tensors[own.name].loss, [factors[m] for m in own.modes])
        if own.absent == "zero" and comm.is_root:
            own.chunks.append(_zeros_in_every_row(own, mode))
    dataset, held = _apart(dataset, mode, factors, model.weights)
    solver = config.solver.model_copy(
        update=_SOLVER | config.solver.model_dump(exclude_unset=True) | {"method": "lbfgs"}
    )
    plain = config.model_copy(update={"nonnegative": False, "ridge": 0.0, "l1": 0.0, "starts": 1, "solver": solver})
    with threadpool_limits(1, "blas"):
        check_memory(plain, dataset, backend, comm)
        problem, start = build_problem(plain, dataset, backend, comm), factors[mode].mean(axis=0, dtype=float)
        is_nonnegative = _is_nonnegative(model, mode, config.nonnegative)
        rows, run = fit_one_factor(
            problem, held, start, is_nonnegative, strengths(model, factors, config, mode), observer
        )
    left_out = {own.name: own.left_out for own in dataset.tensors if own.left_out}
    return Projection(mode, dataset.labels[mode][first:], rows.whole()[first:], str(run.status), left_out)


def _checked_mode(model: Ktensors, mode: str | None) -> str:
    mode = mode or model.summary.get("stream", {}).get("mode")
    if mode is None or mode not in model.factors:
        cause = "Say which mode has the new rows, with --mode" if mode is None else f'The model has no mode "{mode}"'
        raise InputError(f"{cause}. Choose from {', '.join(model.factors)}.")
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


def _apart(
    dataset: Dataset, free: str, factors: dict[str, np.ndarray], weights: dict[str, np.ndarray]
) -> tuple[Dataset, dict[str, np.ndarray]]:
    """Gives each tensor fixed modes of its own, so that one can take its weights. Also returns their factors."""
    tensors, labels, held = [], {free: dataset.labels[free]}, {}
    for tensor in dataset.tensors:
        names = {m: f"{m} of {tensor.name}" if len(dataset.tensors) > 1 else m for m in tensor.modes if m != free}
        for n, (mode, name) in enumerate(names.items()):
            labels[name], held[name] = (
                dataset.labels[mode],
                factors[mode] if n else factors[mode] * weights[tensor.name],
            )
        tensors.append(replace(tensor, modes=tuple(names.get(mode, mode) for mode in tensor.modes)))
    return Dataset(tensors, labels), held


def _is_nonnegative(model: Ktensors, mode: str, asked: bool | list[str]) -> bool:
    """A tensor's loss binds the mode even if there are no new data for that tensor."""
    losses = (LOSSES.get(model.losses[name]) for name, modes in model.modes.items() if mode in modes)
    return for_each_mode("nonnegative", asked, list(model.factors)).get(mode) or any(
        f and f.nonnegative for f in losses
    )


def _first_row(dataset: Dataset, mode: str, comm: Communicator) -> int:
    """Bins begin at the fit's `from`, which may be long before the new data."""
    counts = np.zeros(len(dataset.labels[mode]), np.int64)
    for tensor in dataset.tensors:
        counts += count_rows(tensor.chunks, [len(dataset.labels[m]) for m in tensor.modes])[tensor.modes.index(mode)]
    return int(np.argmax(comm.sum(counts) > 0))


def _zeros_in_every_row(tensor: SparseTensor, free: str) -> Entries:
    """A fit leaves out the rows that no entry touches, but here the model's mass in them counts."""
    spans = [span[:1] if mode == free else span for mode, span in zip(tensor.modes, tensor.spans, strict=True)]
    count = max(map(len, spans))
    return Entries(tuple(span.start + np.arange(count) % len(span) for span in spans), np.zeros(count)).narrowed()
