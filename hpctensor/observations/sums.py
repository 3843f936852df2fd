"""Sums over the observed cells of a tensor, for each combination of rows in some of its modes."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from hpctensor.backends.base import slices
from hpctensor.backends.reference import NUMBERS_IN_CACHE
from hpctensor.cp.ktensor import khatri_rao_rows
from hpctensor.objective.losses import Loss, ZeroSum
from hpctensor.tensor import Entries

if TYPE_CHECKING:
    from hpctensor.observations.cells import Observations

_PROBES = np.array([0.1, 2.0, 7.0])


def slope_of_mean(loss: Loss) -> float | None:
    """Returns c if the expected datum is c m for a model value m, and None under any other link."""
    slope = float(loss.mean(np.ones(1))[0])
    return slope if np.allclose(loss.mean(_PROBES), slope * _PROBES) else None


class Groups:
    """Groups of cells that have the same rows in some axes. Each method gives a number for each group, collectively.

    Below, x is a cell's value and m the model's.
    """

    def __init__(self, observations: "Observations", axes: tuple[int, ...]) -> None:
        self._observations = observations
        self._comm = observations.comm
        self._axes = axes
        self._shape = [len(observations.factors[axis]) for axis in axes]
        self._others = [axis for axis in range(len(observations.factors)) if axis not in axes]
        self._listed: np.ndarray | None = None

    def __len__(self) -> int:
        return math.prod(self._shape)

    @cached_property
    def coords(self) -> Sequence[np.ndarray]:
        """For each of the axes, the row of each group."""
        return np.unravel_index(np.arange(len(self)), self._shape) if self._axes else ()

    def listed(self) -> np.ndarray:
        """Returns the number of listed cells."""
        if self._listed is None:
            self._listed = self._count(self._observations.entries())
        return self._listed

    def zeros(self) -> np.ndarray:
        """Returns the number of cells that are zero because they are not listed."""
        if self._observations.tensor.absent != "zero":
            return np.zeros(len(self))
        missing = self._count(self._observations.missing())
        size = math.prod(float(len(self._observations.rows[axis])) for axis in self._others)
        return size * self._are_covered() - self.listed() - missing

    def cells(self) -> np.ndarray:
        """Returns the number of observed cells, listed or zero."""
        return self.listed() + self.zeros()

    def weight(self) -> np.ndarray:
        """Returns the sum of the observed cells' weights, which without weights is their number."""
        return self.weighted_sum(lambda x, m: np.ones(len(x))) + self.zeros()

    def totals(self) -> np.ndarray:
        """Returns the sum of x."""
        return self.sum(lambda x, m: x)

    def loss(self) -> np.ndarray:
        """Returns the sum over the observed cells of the loss f(x, m), times the cell's weight."""
        return self.weighted_sum(self._observations.loss.value) + self._loss_of_zeros()

    def deviance(self) -> np.ndarray:
        """Returns the weighted sum over the observed cells of f(x, m) - min f(x, .), for the loss f."""
        loss, zero = self._observations.loss, np.zeros(1)
        deviance = self.weighted_sum(loss.deviance) + self._loss_of_zeros()
        if loss.zero_sum or not self._observations.counts()[1]:
            return deviance
        return deviance - self.zeros() * loss.value(zero, loss.best_fit(zero))

    def _loss_of_zeros(self) -> np.ndarray:
        loss = self._observations.loss
        if not loss.admits(np.zeros(1)).all() and self._observations.counts()[1]:
            self._observations.refuse_values()
        return self.sum_over_zeros(lambda m: loss.value(0.0, m), loss.zero_sum)

    def sum(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """Returns the sum of `function(x, m)` over the listed cells."""
        listed = self._observations.listed()
        return self._sum_of((self._own(cells.coords), function(cells.values, modelled)) for cells, modelled in listed)

    def weighted_sum(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """Returns the sum over the listed cells of `function(x, m)` times the cell's weight."""
        listed = self._observations.listed()
        return self._sum_of((self._own(cells.coords), cells.weighted(function(cells.values, m))) for cells, m in listed)

    def sum_over_zeros(self, function: Callable[[np.ndarray], np.ndarray], closed_form: ZeroSum = None) -> np.ndarray:
        """Returns the sum of `function(m)` over the zeros.

        `closed_form` says that the function is a multiple of m ("total") or of m^2 ("squares"). Its sum over all cells
        then follows from the factors' column sums or Gram matrices, and the listed and missing cells are taken off.
        Any other sum visits the zeros, and is an estimate unless `Observations.has_few_zeros`.
        """
        observations = self._observations
        if not observations.counts()[1]:
            return np.zeros(len(self))
        if closed_form is None:
            zeros = observations.each_zero(self._axes)
            return self._sum_of((cells.coords, cells.weights * function(cells.modelled)) for cells in zeros)
        power = 1 if closed_form == "total" else 2
        missing = self._sum_of(
            (self._own(cells.coords), observations.values_at(cells.coords) ** power) for cells in observations.missing()
        )
        sums = self._sum_over_all_cells(power) - self.sum(lambda x, m: m**power) - missing
        # Where there are no zeros, the difference is rounding error.
        return np.where(self.zeros() > 0, function(np.ones(1)) * sums, 0.0)

    def _sum_over_all_cells(self, power: int) -> np.ndarray:
        """Returns the sum of m or m^2 over all covered cells.

        With k the weights times a group's own rows, elementwise, that is k . s or k' G k, for the elementwise
        products s of the other factors' column sums and G of their Gram matrices.
        """
        factors, rows = self._observations.factors, self._observations.rows
        weights = self._observations.weights.astype(float)
        moments = np.outer(weights, weights) if power == 2 else weights
        for axis in self._others:
            covered = factors[axis] if len(rows[axis]) == len(factors[axis]) else factors[axis][rows[axis]]
            covered = covered.astype(float, copy=False)
            moments = moments * (covered.T @ covered if power == 2 else covered.sum(axis=0))
        if not self._axes:
            return np.array([moments.sum()])
        sums = np.zeros(len(self))
        for part in slices(len(self), len(weights), NUMBERS_IN_CACHE):
            own = khatri_rao_rows([factors[axis] for axis in self._axes], [index[part] for index in self.coords])
            sums[part] = np.einsum("gr,gr->g", own @ moments, own) if power == 2 else own @ moments
        return sums

    def _are_covered(self) -> np.ndarray:
        are_covered = np.ones(len(self), bool)
        for axis, index in zip(self._axes, self.coords, strict=True):
            is_covered = np.zeros(len(self._observations.factors[axis]), bool)
            is_covered[self._observations.rows[axis]] = True
            are_covered &= is_covered[index]
        return are_covered

    def _own(self, coords: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [coords[axis] for axis in self._axes]

    def _count(self, batches: Iterable[Entries]) -> np.ndarray:
        return self._sum_of((self._own(cells.coords), np.ones(len(cells))) for cells in batches)

    def _sum_of(self, batches: Iterable[tuple[Sequence[np.ndarray], np.ndarray]]) -> np.ndarray:
        """Adds up, over all processes, batches of values that come with their rows in the groups' axes."""
        sums = np.zeros(len(self))
        for coords, values in batches:
            if self._axes:
                groups = coords[0] if len(coords) == 1 else np.ravel_multi_index(tuple(coords), self._shape)
                np.add.at(sums, groups, values.astype(float, copy=False))
            else:
                sums[0] += values.sum()
        return self._comm.sum(sums)
