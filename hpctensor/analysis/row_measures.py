"""What each row of a mode holds, and how well a model explains it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpctensor.analysis.aligned import read_aligned
from hpctensor.analysis.recorded import by_tensor, check_signs, config_for, recorded_sources
from hpctensor.cp.ktensor import Ktensors, values_at
from hpctensor.errors import InputError
from hpctensor.expectation.surprise import Measures, exposure_of
from hpctensor.io.cells import distinct_cells
from hpctensor.objective.losses import Loss
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import SparseTensor


def recorded_losses(
    model: Ktensors, tensors: Sequence[str], settings: Mapping[str, Any], comm: Communicator
) -> dict[str, Loss]:
    """Collective."""
    sources = config_for(model, dict.fromkeys(tensors, np.zeros(0)), None, settings, comm).tensors
    return {name: sources[name].loss for name in tensors}


def sizes_of(model: Ktensors, tensor: str, mode: str, as_totals: bool = True) -> np.ndarray:
    """What each component adds to a row's total, or else to its norm, for an entry of 1 in the mode's factor."""
    sizes = model.weights[tensor].astype(float)
    for other, span in zip(model.modes[tensor], model.fitted_to(tensor).spans, strict=True):
        if other != mode:
            rows = model.factors[other].whole()[span.start : span.stop].astype(float)
            sizes = sizes * (rows.sum(axis=0) if as_totals else np.linalg.norm(rows, axis=0))
    return sizes


def totals_along(model: Ktensors, tensor: str, mode: str, models_mean: bool) -> np.ndarray:
    """Each row's observed total where that is stored, or else the model's if that stands for it. NaN is unknown."""
    fitted = model.fitted_to(tensor)
    if fitted.totals is not None and model.time and model.time.mode == mode:
        return fitted.totals
    totals = np.full(len(model.labels[mode]), np.nan)
    if models_mean:
        span = fitted.spans[model.modes[tensor].index(mode)]
        totals[span] = model.factors[mode].whole()[span] @ sizes_of(model, tensor, mode)
    return totals


def fitted_measures(model: Ktensors, mode: str, losses: Mapping[str, Loss]) -> Measures:
    """As much as can be said without the data."""
    totals = np.array([totals_along(model, name, mode, loss.models_mean) for name, loss in losses.items()]).T
    unknown = np.full_like(totals, np.nan)
    return Measures(totals, np.ones_like(totals), unknown, unknown, unknown, unknown)


def observed_measures(
    model: Ktensors, mode: str, tensors: Sequence[str], data: Any, settings: Mapping[str, Any], comm: Communicator
) -> Measures | None:
    """From `data`, or else from the files that were fitted. None if there are neither. Collective."""
    given = by_tensor(model, data, tensors, comm)
    recorded = recorded_sources(model, {}, comm)
    wanted = {name: given.get(name) for name in tensors if name in given or recorded[name].path}
    if not wanted:
        return None
    sources = config_for(model, wanted, None, settings, comm).tensors
    table = np.full((len(Measures._fields), len(model.labels[mode]), len(tensors)), np.nan)
    for tensor in read_aligned(model, sources, None, comm).dataset.tensors:
        table[..., tensors.index(tensor.name)] = _measured(model, mode, tensor, sources[tensor.name].loss, comm)
    return Measures(*table)


def _measured(model: Ktensors, mode: str, tensor: SparseTensor, loss: Loss, comm: Communicator) -> np.ndarray:
    """The `Measures` of each row. Its zeros count in its deviance where their sum has a closed form."""
    name, axis = tensor.name, tensor.modes.index(mode)
    factors = [model.factors[each].whole() for each in tensor.modes]
    check_signs(model, name, loss, factors)
    rows = len(factors[axis])
    has_zeros = tensor.absent == "zero"
    sums, worst, is_admitted = np.zeros((7, rows)), np.zeros(rows), True
    for cells in filter(None, distinct_cells(tensor.chunks, list(map(len, factors)), comm)):
        is_missing = np.isnan(cells.values)
        x, m = np.nan_to_num(cells.values), values_at(factors, model.weights[name], cells.coords)
        is_listed = ~is_missing & ((x != 0) | (not has_zeros))
        is_admitted &= bool(loss.admits(x[is_listed]).all())
        deviance = np.where(is_listed, loss.deviance(x, m), 0)
        as_zero = loss.value(0.0, m) * (is_listed | is_missing) if has_zeros and loss.zero_sum else 0
        addends = (
            x,
            is_missing,
            is_listed,
            deviance - as_zero,
            abs(x),
            x * x,
            m * (is_missing if has_zeros else is_listed),
        )
        sums += [np.bincount(cells.coords[axis], each, rows) for each in addends]
        np.maximum.at(worst, cells.coords[axis], deviance)
    if not all(comm.allgather(is_admitted)):
        raise InputError(f"Tensor {name}: under the {loss.name} loss a value must be {loss.domain}. Check the data.")
    total, missing, listed, deviance, mass, squares, modelled = comm.sum(sums)
    others = [own[span.start : span.stop].astype(float) for own, span in zip(factors, tensor.spans, strict=True)]
    del others[axis]
    weights = factors[axis] * model.weights[name].astype(float)
    whole = weights @ np.prod([own.sum(axis=0) for own in others], axis=0)
    if has_zeros and loss.zero_sum == "total":
        deviance += whole
    elif has_zeros and loss.zero_sum == "squares":
        deviance += (weights @ np.prod([own.T @ own for own in others], axis=0) * weights).sum(axis=1)
    cells_in_a_row = np.prod([float(len(own)) for own in others])
    share = 1 - missing / cells_in_a_row if has_zeros else listed / cells_in_a_row
    exposure = exposure_of(share, whole - modelled if has_zeros else modelled, whole, total, mass, loss)
    size = mass if loss.nonnegative else squares
    is_observed = (share > 0) & np.isin(np.arange(rows), tensor.spans[axis])
    return np.where(is_observed, [total, exposure, listed, deviance, comm.max(worst), size], np.nan)
