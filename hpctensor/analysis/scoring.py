"""How well a model predicts other data, by the objective that a fit of them would have."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from hpctensor.analysis.aligned import Aligned, read_aligned
from hpctensor.analysis.queries import as_frame
from hpctensor.analysis.recorded import by_tensor, check_signs, config_for, one_tensor
from hpctensor.config.sources import Source
from hpctensor.cp.constraints import Fixed
from hpctensor.cp.factors import Factors
from hpctensor.cp.ktensor import Ktensors
from hpctensor.cp.structure import Factor, Structure
from hpctensor.fitting.problem import build_objective
from hpctensor.fitting.resources import check_memory, choose_backend
from hpctensor.io.diagonal import leave_out_diagonal
from hpctensor.objective.losses import Gaussian, Loss
from hpctensor.objective.sums import exact_parts
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.tensor import Array, Dataset, Entries, axes_of


class _SquaredError(Gaussian):
    """The square of a datum's distance from what a loss expects it to be."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss

    def value(self, x: Array, m: Array) -> Array:
        return np.square(x - self._loss.mean(m))


def score(
    model: Ktensors,
    data: Any,
    tensor: str | None,
    settings: Mapping[str, Any],
    comm: Communicator,
    fitted_data: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Facts that JSON can hold. With no `data`, the fitted files or else `fitted_data` are read. Collective."""
    if comm.broadcast(isinstance(data, Mapping) and bool(data) and set(data) <= set(model.modes)):
        given = by_tensor(model, data, model.modes, comm)
        tensor = one_tensor(model, tensor, given)
        data = given[tensor]
    name, is_own = one_tensor(model, tensor), comm.broadcast(data is None)
    with comm.agreement():
        data = as_frame(data, "data") if isinstance(data, dict) else data
    config = config_for(model, {name: (fitted_data or {}).get(name) if is_own else data}, None, settings, comm)
    source = config.tensors[name].model_copy(update={"weight": 1.0})
    config = config.model_copy(update={"tensors": {name: source}})
    backend = choose_backend(config, threads_per_process(comm), comm)
    aligned = read_aligned(model, {name: source.model_copy(update={"diagonal": None})}, None, comm, is_lenient=True)
    spans = aligned.dataset.tensors[0].spans
    rows = (
        [np.arange(span.start, span.stop) for span in spans] if is_own else _rows_judged(model, aligned, source, comm)
    )
    factors = [model.factors[mode].whole()[own] for mode, own in zip(model.modes[name], rows, strict=True)]
    check_signs(model, name, source.loss, factors)
    factors[0] = factors[0] * model.weights[name]
    dataset = _restricted(aligned.dataset, rows, source, comm)
    structure = Structure(dataset.modes, {axis: Factor(axis, (Fixed(),)) for axis in dataset.labels})
    with threadpool_limits(1, "blas"):
        check_memory(config, dataset, backend, comm)
        objective = build_objective(config, structure, dataset, backend, comm)
        [term], fixed = objective.terms, Factors(objective.layout, objective.layout.scatter(factors))
        [loss_value] = objective.losses(fixed).tolist()
        error = Gaussian() if term.zero_sum else _SquaredError(term.loss)
        parts = [] if term.path == "fixed sample" else exact_parts(term.data, error, term.path)
        squared = replace(objective, terms=[replace(term, loss=error, parts=parts)]).resampled(None, config.seed, 0)
        [squares] = squared.losses(fixed).tolist()
    deviance, cells = max(loss_value - term.scales.floor, 0.0), term.data.stats.observed
    facts = {
        "tensor": name,
        "loss": term.loss.name,
        "cells": cells,
        "zeros": term.data.stats.zeros,
        "exact": term.path != "fixed sample",
        "loss_value": loss_value,
        "deviance": deviance,
        "unexplained": deviance / term.scales.spread,
        "rmse": math.sqrt(max(squares, 0.0) / cells),
        "left_out": dataset.tensors[0].left_out,
    }
    return comm.broadcast(facts)


def _rows_judged(model: Ktensors, aligned: Aligned, source: Source, comm: Communicator) -> list[np.ndarray]:
    """A zone that a table never names had no trips. But data say nothing of other times, nor an array of other rows."""
    [tensor], rows = aligned.dataset.tensors, []
    for n, (mode, span) in enumerate(zip(tensor.modes, tensor.spans, strict=True)):
        is_time, covered = model.time and model.time.mode == mode, np.unique(aligned.covered[tensor.name][n])
        if is_time and source.table_modes:
            # Its bins run from the fit's `from` to its `until`, wherever these data lie.
            own = [np.unique(chunk.coords[n]) for chunk in tensor.chunks]
            used = np.concatenate([part for parts in comm.allgather(own) for part in parts])
            covered = covered[(covered >= used.min()) & (covered <= used.max())]
        has_own_rows = is_time or (mode in source.labelled_modes and not source.path)
        rows.append(covered if has_own_rows else np.arange(span.start, span.stop))
    return rows


def _restricted(dataset: Dataset, rows: list[np.ndarray], source: Source, comm: Communicator) -> Dataset:
    """The one tensor with those rows alone, and with a mode of its own for each axis."""
    [tensor] = dataset.tensors
    axes = axes_of(tensor.modes, "_")
    for c, chunk in enumerate(tensor.chunks):
        tensor.chunks[c] = Entries(tuple(map(np.searchsorted, rows, chunk.coords)), chunk.values).narrowed()
    tensor.spans = tuple(range(len(own)) for own in rows)
    if source.diagonal == "missing":
        # Only now, since it has to cover the rows that the data do not name.
        leave_out_diagonal(tensor, comm)
    labels = {axis: dataset.labels[mode][own] for axis, mode, own in zip(axes, tensor.modes, rows, strict=True)}
    return Dataset([replace(tensor, modes=axes)], labels)
