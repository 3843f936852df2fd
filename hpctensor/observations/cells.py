"""A tensor's observed cells, each with the model's value there."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from hpctensor.backends.hashing import cell_keys
from hpctensor.cp.ktensor import values_at
from hpctensor.errors import InputError
from hpctensor.io.cells import distinct_cells
from hpctensor.objective.losses import Loss
from hpctensor.objective.sums import are_enumerated
from hpctensor.observations.peaks import peaks
from hpctensor.observations.sums import Groups
from hpctensor.observations.zeros import WeightedCells, enumerated_zeros, sampled_zeros
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries, SparseTensor

Score = Callable[[Entries, np.ndarray], np.ndarray]
"""Takes some cells and the model's values at them, and gives a number for each."""


class _Part(NamedTuple):
    """The cells that lie in one range of the lexicographic order, sorted and each once."""

    listed: Entries
    missing: Entries
    """Those marked NaN, in a tensor whose unlisted cells are zeros."""


@dataclass(frozen=True)
class Observations:
    """One tensor's data beside a model of them. Every method is collective, and the results are on every process.

    A cell that the data cover is *listed*, with a value; or *missing*; or, where `tensor.absent` says so, a *zero*
    because nothing is listed there. Listed cells and zeros are the *observed* ones.
    """

    tensor: SparseTensor
    """This process's entries, by the rows of `factors`. All of them lie in `rows`."""
    rows: Sequence[np.ndarray]
    """For each axis, the ascending rows that the data cover."""
    factors: Sequence[np.ndarray]
    weights: np.ndarray
    loss: Loss
    comm: Communicator
    zeros: Literal["all", "sample"] | None = None
    """How to take a sum over the zeros that has no closed form. By default it goes by their number."""
    seed: int = 0
    """Chooses the sample of zeros."""

    def with_model(self, factors: Sequence[np.ndarray], weights: np.ndarray | None = None) -> "Observations":
        """Returns the same data beside another model, without sorting them again."""
        other = replace(self, factors=factors, weights=self.weights if weights is None else weights)
        vars(other)["_parts"] = self._parts
        return other

    def within(self, at: Mapping[int, int]) -> "Observations":
        """Returns the slice in which each axis of `at` is held at the given row."""
        chunks, rows = self.tensor.chunks, list(self.rows)
        for axis, row in at.items():
            if row not in rows[axis]:
                raise InputError(f"The data of tensor {self.tensor.name} do not cover that {self.tensor.modes[axis]}.")
            chunks = [kept for chunk in chunks if len(kept := chunk[chunk.coords[axis] == row])]
            rows[axis] = np.array([row])
        return replace(self, tensor=replace(self.tensor, chunks=chunks), rows=rows)

    def values_at(self, coords: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the model's value at each cell. It is not collective."""
        return values_at(self.factors, self.weights, coords) if len(coords[0]) else np.zeros(0)

    def entries(self) -> list[Entries]:
        """Returns this process's listed cells, each once, in sorted batches."""
        return [part.listed for part in self._parts]

    def listed(self) -> Iterator[tuple[Entries, np.ndarray]]:
        """Returns each batch of `entries` with the model's values."""
        return zip(self.entries(), self._modelled, strict=True)

    def missing(self) -> list[Entries]:
        """Returns this process's cells that are marked as missing among zeros, in batches."""
        return [part.missing for part in self._parts if len(part.missing)]

    def cells(self) -> Iterator[tuple[Entries, np.ndarray]]:
        """Returns the `listed` cells and then the `missing` ones, whose value is NaN, with the model's values."""
        return chain(self.listed(), ((cells, self.values_at(cells.coords)) for cells in self.missing()))

    def counts(self) -> tuple[int, int]:
        """Returns the numbers of listed cells and of zeros, which may exceed 64 bits."""
        own = [sum(len(part.listed) for part in self._parts), sum(map(len, self.missing()))]
        listed, missing = self.comm.sum(own).tolist()
        return listed, math.prod(map(len, self.rows)) - listed - missing if self.tensor.absent == "zero" else 0

    def grouped(self, axes: Sequence[int] = ()) -> Groups:
        """Returns the cells in groups that have the same rows in `axes`, to be summed over the other axes.

        There is a group for every combination of the factors' rows, with the last axis running fastest. It is not
        collective.
        """
        return Groups(self, tuple(axes))

    def has_few_zeros(self) -> bool:
        """Returns whether `each_zero` gives all the zeros, and not a sample."""
        listed, zeros = self.counts()
        return are_enumerated(zeros, listed, self.zeros)

    def each_zero(self, axes: Sequence[int]) -> Iterator[WeightedCells]:
        """Returns this process's share of the zeros, or of a sample of them, with their coordinates in `axes`."""
        if not self.has_few_zeros():
            cells = self._sampled_zeros
            return iter([cells._replace(coords=[cells.coords[n] for n in axes])])
        taken = [[part.listed, part.missing] for part in self._parts]
        return enumerated_zeros(taken, self.rows, self.factors, self.weights, axes, self.comm)

    def highest(self, score: Score, count: int) -> Entries:
        """Returns the `count` listed cells with the highest scores, in that order."""
        best = [_highest(cells, score(cells, modelled), count) for cells, modelled in self.listed()]
        gathered = [cells for own in self.comm.gather(best) for cells in own]
        return self.comm.broadcast(self._highest_of(gathered, score, count))

    def worst(self, count: int) -> Entries:
        """Returns the `count` observed cells with the highest weighted deviance, in that order. Zeros count too."""

        def deviance(cells: Entries, modelled: np.ndarray) -> np.ndarray:
            return cells.weighted(self.loss.deviance(cells.values.astype(float), modelled))

        worst = self.highest(deviance, count)
        if self.tensor.absent != "zero" or not self.loss.admits(np.zeros(1)).all():
            return worst
        bar = deviance(worst, self.values_at(worst.coords))[-1] if len(worst) == count else 0.0
        cost = partial(self.loss.deviance, np.zeros(1))
        # One process searches, since near the bar another's rounding would find other cells.
        found = self.comm.broadcast(
            peaks(self.factors, self.weights, self.rows, cost, bar) if self.comm.is_root else ()
        )
        zeros = Entries(found, np.zeros(len(found[0])))[self._are_zeros(found)]
        return self._highest_of([worst, zeros], deviance, count)

    def _highest_of(self, parts: Sequence[Entries], score: Score, count: int) -> Entries:
        cells = Entries.join([_no_cells(len(self.factors)), *parts])
        return _highest(cells, score(cells, self.values_at(cells.coords)), count)

    def _are_zeros(self, coords: Sequence[np.ndarray]) -> np.ndarray:
        """Returns whether each of these cells, which every process has to give alike, is neither listed nor missing."""
        keys = self._keys(coords)
        order = np.argsort(keys)
        ordered = keys[order]
        is_taken = np.zeros(len(keys), np.int8)
        for cells in (cells for part in self._parts for cells in part if len(cells) and len(keys)):
            # This sort has nothing to do unless the keys are hashes.
            own = np.sort(self._keys(cells.coords), kind="stable")
            near = slice(np.searchsorted(ordered, own[0]), np.searchsorted(ordered, own[-1], "right"))
            is_taken[order[near]] |= own[np.searchsorted(own, ordered[near])] == ordered[near]
        return self.comm.max(is_taken) == 0

    def _keys(self, coords: Sequence[np.ndarray]) -> np.ndarray:
        """Returns each cell's linear index, or a hash where the tensor has too many cells for that."""
        shape = list(map(len, self.factors))
        return np.ravel_multi_index(tuple(coords), shape) if math.prod(shape) < 2**63 else cell_keys(coords)

    @cached_property
    def _parts(self) -> list[_Part]:
        parts, is_admitted = [], True
        for cells in filter(None, distinct_cells(self.tensor.chunks, list(map(len, self.factors)), self.comm)):
            is_missing = np.isnan(cells.values)
            has_zeros = self.tensor.absent == "zero"
            is_listed = ~is_missing & ~cells.are_plain_zeros() if has_zeros else ~is_missing
            listed = cells if is_listed.all() else cells[is_listed]
            parts.append(_Part(listed, cells[is_missing] if has_zeros else cells[:0]))
            is_admitted &= bool(self.loss.admits(listed.values).all())
        if not all(self.comm.allgather(is_admitted)):
            self.refuse_values()
        return parts

    def refuse_values(self) -> None:
        """Raises the error for data that lie outside the loss's domain."""
        rule = f"under the {self.loss.name} loss a value must be {self.loss.domain}"
        raise InputError(f"Tensor {self.tensor.name}: {rule}. Check the data.")

    @cached_property
    def _modelled(self) -> list[np.ndarray]:
        return [self.values_at(part.listed.coords) for part in self._parts]

    @cached_property
    def _sampled_zeros(self) -> WeightedCells:
        counts = [self.grouped([axis]).listed()[rows] for axis, rows in enumerate(self.rows)]
        coords, weights = sampled_zeros(self.rows, counts, self.seed)
        own = np.flatnonzero(self._are_zeros(coords))[self.comm.index :: self.comm.size]
        coords = [index[own] for index in coords]
        return WeightedCells(coords, self.values_at(coords), weights[own])


def _no_cells(order: int) -> Entries:
    return Entries((np.zeros(0, np.int64),) * order, np.zeros(0))


def _highest(cells: Entries, scores: np.ndarray, count: int) -> Entries:
    """Returns the cells with the highest scores. Ties go to the first cell, whichever process had it."""
    scores = np.nan_to_num(scores)
    if len(cells) > count:
        is_near = scores >= np.partition(scores, -count)[-count]
        cells, scores = cells[is_near], scores[is_near]
    return cells[np.lexsort((*cells.coords[::-1], -scores))[:count]]
