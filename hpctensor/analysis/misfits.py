"""The observed cells that a model explains worst, by how far their loss lies above that of a perfect fit."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from hpctensor.analysis.aligned import read_aligned
from hpctensor.analysis.prediction import labels_at, with_values
from hpctensor.analysis.recorded import check_signs, config_for, one_tensor
from hpctensor.backends.base import slices
from hpctensor.backends.hashing import cell_keys
from hpctensor.cp.ktensor import Ktensors, values_at
from hpctensor.errors import InputError
from hpctensor.io.cells import distinct_cells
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
    worst_of = partial(_worst_of, count=count, excess=lambda cells: loss.deviance(cells.values, at(cells.coords)))

    worst, is_admitted = Entries((np.zeros(0, np.int64),) * len(factors), np.zeros(0)), True
    for cells in filter(None, distinct_cells(observed.chunks, [len(factor) for factor in factors], comm)):
        cells = cells[~np.isnan(cells.values)]
        worst, is_admitted = worst_of([worst, cells]), is_admitted and bool(loss.admits(cells.values).all())
    if not all(comm.allgather(is_admitted)):
        raise InputError(f"Tensor {name}: under the {loss.name} loss a value must be {loss.domain}. Check the data.")
    worst = comm.broadcast(worst_of([worst[:0], *comm.gather(worst)]))

    if observed.absent == "zero" and loss.admits(np.zeros(1)).all():
        # Other data may cover a part of the model only, and say nothing of the rest.
        rows = [np.arange(span.start, span.stop) for span in observed.spans] if is_own else aligned.covered[name]
        bar = loss.deviance(worst.values, at(worst.coords))[-1] if len(worst) == count else 0.0
        # One process searches, since near the bar another's rounding would find other cells.
        cost = partial(loss.deviance, np.zeros(1))
        found = comm.broadcast(peaks(factors, model.weights[name], rows, cost, bar) if comm.is_root else ())
        keys, is_listed = cell_keys(found), np.zeros(len(found[0]), np.int8)
        for chunk in observed.chunks if len(keys) else []:
            is_listed |= np.isin(keys, cell_keys(chunk.coords))
        worst = worst_of([worst, Entries(found, np.zeros(len(keys)))[comm.max(is_listed) == 0]])
    x, m = worst.values, at(worst.coords)
    return with_values(labels_at(model, name, worst.coords), observed=x, prediction=m, loss=loss.deviance(x, m))


def _worst_of(parts: list[Entries], count: int, excess: Callable[[Entries], np.ndarray]) -> Entries:
    """Ties go to the first cell, so that it does not matter which process had which."""
    cells = Entries.join(parts)
    losses = np.nan_to_num(excess(cells))
    if len(cells) > count:
        is_near = losses >= np.partition(losses, -count)[-count]
        cells, losses = cells[is_near], losses[is_near]
    return cells[np.lexsort((*cells.coords[::-1], -losses))[:count]]


_MOST_NUMBERS_KEPT, _MOST_TRIED, _TRIED_AT_ONCE = 2**23, 2**26, 2**20


def peaks(
    factors: Sequence[np.ndarray],
    weights: np.ndarray,
    rows: Sequence[np.ndarray],
    cost: Callable[[np.ndarray], np.ndarray],
    bar: float,
) -> tuple[np.ndarray, ...]:
    """The cells among `rows` whose value has a `cost` above `bar`. The cost must have no maximum between two values.

    It is branch and bound, a mode at a time. Where too many branches are left, the most promising go on.
    """
    order = sorted(range(len(rows)), key=lambda n: len(rows[n]))
    matrices = [factors[n][rows[n]].astype(float) for n in order]
    places, products = np.zeros((1, 0), np.int64), weights[None].astype(float)
    for step, matrix in enumerate(matrices):
        later, (low, high) = matrices[step + 1 :], _range_of_product(matrices[step + 1 :], len(weights))
        room = max(min(_MOST_NUMBERS_KEPT // len(weights), _MOST_TRIED // (len(later[0]) if later else 1)), 1)
        branches, bounds = np.zeros(0, np.int64), np.zeros(0)
        for some in slices(len(products), len(matrix), _TRIED_AT_ONCE):
            centre = (products[some] * ((high + low) / 2)) @ matrix.T
            reach = (abs(products[some]) * ((high - low) / 2)) @ abs(matrix).T
            # fmax, since rounding may take a nonnegative model below zero, where its cost is not a number.
            bound = np.fmax(cost((centre + reach).ravel()), cost((centre - reach).ravel()))
            alive = np.flatnonzero(bound > bar)
            branches, bounds = np.append(branches, some.start * len(matrix) + alive), np.append(bounds, bound[alive])
            if len(bounds) > room:
                best = np.argpartition(-bounds, room)[:room]
                branches, bounds = branches[best], bounds[best]
        parents, children = np.divmod(branches, len(matrix))
        places, products = np.column_stack([places[parents], children]), products[parents] * matrix[children]
    return tuple(rows[n][places[:, order.index(n)]] for n in range(len(rows)))


def _range_of_product(matrices: Sequence[np.ndarray], rank: int) -> tuple[np.ndarray, np.ndarray]:
    """For each component, the least and the greatest product of one entry from each matrix."""
    low = high = np.ones(rank)
    for matrix in matrices:
        corners = [end * extreme for end in (low, high) for extreme in (matrix.min(axis=0), matrix.max(axis=0))]
        low, high = np.min(corners, axis=0), np.max(corners, axis=0)
    return low, high
