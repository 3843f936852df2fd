"""The observed cells that a model explains worst, by how far their loss lies above that of a perfect fit."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from hpctensor.analysis.aligned import read_aligned
from hpctensor.analysis.peaks import peaks
from hpctensor.analysis.prediction import labels_at, with_values
from hpctensor.analysis.recorded import check_signs, config_for, one_tensor
from hpctensor.analysis.values import values_at
from hpctensor.backends.hashing import cell_keys
from hpctensor.errors import InputError
from hpctensor.io.cells import distinct_cells
from hpctensor.ktensor import Ktensors
from hpctensor.objective.loss import Loss
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries

MOST_CELLS = 10**6


def worst_cells(
    model: Ktensors, data: Any, count: int, tensor: str | None, settings: Mapping[str, Any], comm: Communicator
) -> pl.DataFrame:
    """Their labels, then `observed`, `prediction` and `loss`, worst first. Collective."""
    if not 1 <= count <= MOST_CELLS:
        raise InputError(f"Ask for 1 to {MOST_CELLS:,} cells, not {count}.")
    name, is_own = one_tensor(model, tensor), comm.broadcast(data is None)
    sources = config_for(model, {name: data}, None, settings, comm).tensors
    aligned, loss = read_aligned(model, sources, None, comm), sources[name].loss
    [observed], factors = aligned.dataset.tensors, [model.factors[mode].whole() for mode in model.modes[name]]
    check_signs(model, name, loss, factors)
    at = partial(values_at, factors, model.weights[name])
    worst_of = partial(_worst_of, count=count, excess=lambda cells: _excess(loss, cells.values, at(cells.coords)))

    worst, is_admitted = Entries((np.zeros(0, np.int64),) * len(factors), np.zeros(0)), True
    for cells in filter(None, distinct_cells(observed.chunks, [len(factor) for factor in factors], comm)):
        cells = cells[~np.isnan(cells.values)]
        worst, is_admitted = worst_of([worst, cells]), is_admitted and bool(loss.admits(cells.values).all())
    if not all(comm.allgather(is_admitted)):
        raise InputError(f"Tensor {name}: under the {loss.name} loss a value must be {loss.domain}. Check the data.")
    worst = worst_of(comm.allgather(worst))

    if observed.absent == "zero" and loss.admits(np.zeros(1)).all():
        # Other data may cover a part of the model only, and say nothing of the rest.
        rows = [np.arange(span.start, span.stop) for span in observed.spans] if is_own else aligned.covered[name]
        bar = _excess(loss, worst.values, at(worst.coords))[-1] if len(worst) == count else 0.0
        found = peaks(factors, model.weights[name], rows, partial(_excess, loss, np.zeros(1)), bar)
        keys, is_listed = cell_keys(found), np.zeros(len(found[0]), np.int8)
        for chunk in observed.chunks if len(keys) else []:
            is_listed |= np.isin(keys, cell_keys(chunk.coords))
        worst = worst_of([worst, Entries(found, np.zeros(len(keys)))[comm.max(is_listed) == 0]])
    x, m = worst.values, at(worst.coords)
    return with_values(labels_at(model, name, worst.coords), observed=x, prediction=m, loss=_excess(loss, x, m))


def _excess(loss: Loss, x: np.ndarray, m: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return loss.value(x, m) - loss.value(x, loss.best_fit(x))


def _worst_of(parts: list[Entries], count: int, excess: Callable[[Entries], np.ndarray]) -> Entries:
    """Ties go to the first cell, so that it does not matter which process had which."""
    cells = Entries.join(parts)
    losses = np.nan_to_num(excess(cells))
    if len(cells) > count:
        is_near = losses >= np.partition(losses, -count)[-count]
        cells, losses = cells[is_near], losses[is_near]
    return cells[np.lexsort((*cells.coords[::-1], -losses))[:count]]
