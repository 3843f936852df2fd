"""The observed cells that a model explains worst, by how far their loss lies above that of a perfect fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from hpctensor.analysis.aligned import read_aligned
from hpctensor.analysis.prediction import with_values
from hpctensor.analysis.queries import labels_at
from hpctensor.analysis.recorded import check_signs, config_for, one_tensor
from hpctensor.backends.base import slices
from hpctensor.backends.hashing import cell_keys
from hpctensor.config import TensorConfig
from hpctensor.cp.ktensor import Ktensors, values_at
from hpctensor.errors import InputError
from hpctensor.io.cells import distinct_cells
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries, SparseTensor

MOST_CELLS = 10**6


def worst_cells(
    model: Ktensors, data: Any, count: int, tensor: str | None, settings: Mapping[str, Any], comm: Communicator
) -> pl.DataFrame:
    """Their labels, then `observed`, `prediction` and `loss`, worst first. Collective."""
    check_count(count)
    name = one_tensor(model, tensor)
    observed = Observed.read(model, name, data, settings, comm)
    worst = observed.worst(count, comm)
    x, m = worst.values, values_at(observed.factors, observed.weights, worst.coords)
    loss = observed.source.loss.deviance(x, m)
    return with_values(labels_at(model, name, worst.coords), observed=x, prediction=m, loss=loss)


def check_count(count: int) -> None:
    if not hasattr(count, "__index__") or not 1 <= count <= MOST_CELLS:
        raise InputError(f"Ask for 1 to {MOST_CELLS:,} cells, not {count}.")


@dataclass(frozen=True)
class Observed:
    """One tensor's data, beside a model of them. Its methods are collective."""

    tensor: SparseTensor
    source: TensorConfig
    rows: list[np.ndarray]
    """For each mode, the rows in which a cell that is not listed may be a zero."""
    factors: list[np.ndarray]
    weights: np.ndarray

    @staticmethod
    def read(model: Ktensors, name: str, data: Any, settings: Mapping[str, Any], comm: Communicator) -> "Observed":
        is_own = comm.broadcast(data is None)
        sources = config_for(model, {name: data}, None, settings, comm).tensors
        aligned = read_aligned(model, sources, None, comm)
        [tensor], factors = aligned.dataset.tensors, [model.factors[mode].whole() for mode in model.modes[name]]
        check_signs(model, name, sources[name].loss, factors)
        # Other data may cover a part of the model only, and say nothing of the rest.
        rows = [np.arange(span.start, span.stop) for span in tensor.spans] if is_own else aligned.covered[name]
        return Observed(tensor, sources[name], rows, factors, model.weights[name])

    def highest(self, score: Callable[[Entries], np.ndarray], count: int, comm: Communicator) -> Entries:
        """The listed cells with the highest scores, in that order."""
        name, loss = self.tensor.name, self.source.loss
        best, is_admitted = Entries((np.zeros(0, np.int64),) * len(self.factors), np.zeros(0)), True
        for cells in filter(None, distinct_cells(self.tensor.chunks, list(map(len, self.factors)), comm)):
            cells = cells[~np.isnan(cells.values)]
            best = _highest_of([best, cells], count, score)
            is_admitted &= bool(loss.admits(cells.values).all())
        if not all(comm.allgather(is_admitted)):
            raise InputError(
                f"Tensor {name}: under the {loss.name} loss a value must be {loss.domain}. Check the data."
            )
        return comm.broadcast(_highest_of([best[:0], *comm.gather(best)], count, score))

    def worst(self, count: int, comm: Communicator) -> Entries:
        """The cells with the highest deviance, in that order, zeros included."""
        loss = self.source.loss

        def deviance(cells: Entries) -> np.ndarray:
            return loss.deviance(cells.values, values_at(self.factors, self.weights, cells.coords))

        worst = self.highest(deviance, count, comm)
        if self.tensor.absent != "zero" or not loss.admits(np.zeros(1)).all():
            return worst
        bar = deviance(worst)[-1] if len(worst) == count else 0.0
        # One process searches, since near the bar another's rounding would find other cells.
        cost = partial(loss.deviance, np.zeros(1))
        found = comm.broadcast(peaks(self.factors, self.weights, self.rows, cost, bar) if comm.is_root else ())
        keys, is_listed = cell_keys(found), np.zeros(len(found[0]), np.int8)
        for chunk in self.tensor.chunks if len(keys) else []:
            is_listed |= np.isin(keys, cell_keys(chunk.coords))
        return _highest_of([worst, Entries(found, np.zeros(len(keys)))[comm.max(is_listed) == 0]], count, deviance)


def _highest_of(parts: list[Entries], count: int, score: Callable[[Entries], np.ndarray]) -> Entries:
    """Ties go to the first cell, so that it does not matter which process had which."""
    cells = Entries.join(parts)
    scores = np.nan_to_num(score(cells))
    if len(cells) > count:
        is_near = scores >= np.partition(scores, -count)[-count]
        cells, scores = cells[is_near], scores[is_near]
    return cells[np.lexsort((*cells.coords[::-1], -scores))[:count]]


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
