"""A fitted model as plain data, its standard form, and its values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np

from hpctensor.backends.base import slices
from hpctensor.backends.reference import NUMBERS_IN_CACHE
from hpctensor.cp.penalties import cheapest_scales
from hpctensor.cp.structure import Structure
from hpctensor.labels import Labels
from hpctensor.parallel.ownership import SpreadRows
from hpctensor.tensor import Array, Standardization, mode_of

IMPORTED = "imported"
"""The status of a model that another program fitted. Its names and labels (1, 2, ...) are only stand-ins."""


FORECAST = "forecast"
"""The status of a model of bins that are yet to come."""


# A fiftieth of a sum of squares is a seventh of the values, which is about where a summary stops listing labels.
_NEGLIGIBLE = 0.02


class Rows(Protocol):
    """A factor matrix, which may be spread over the processes of a job. Its methods are then collective."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def pieces(self) -> Iterator[np.ndarray]:
        """Consecutive bounded pieces. Only on the first process do they hold anything."""

    def whole(self) -> np.ndarray: ...


@dataclass(frozen=True)
class LocalRows:
    matrix: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    def pieces(self) -> Iterator[np.ndarray]:
        yield self.matrix

    def whole(self) -> np.ndarray:
        return self.matrix


@dataclass(frozen=True)
class FittedTensor:
    """What a model keeps of a tensor that it was fitted to."""

    spans: tuple[range, ...]
    """For each mode, the rows that the tensor covered."""
    weight: float = 1.0
    """Its weight in the objective."""
    nonzeros: int = 0
    observed: float = 1.0
    """The share of its cells that were not missing."""
    standardization: Standardization | None = None
    totals: np.ndarray | None = None
    """The sum of its values in each row of the model's time mode, where that is known. NaN is a row that it lacks."""
    shares: np.ndarray | None = None
    """Each component's part of what was observed, if that was stored."""
    loss_parameters: dict[str, float] = field(default_factory=dict)
    uncovered: tuple[float, float] = (0.0, 0.0)
    """The shares of the first and of the last bin of the model's time mode that lie outside the table's times."""


@dataclass(frozen=True)
class TimeAxis:
    mode: str
    every: str | None = None
    """The width of a bin, such as 1d, where the rows are bins of time."""


@dataclass(frozen=True)
class Ktensors:
    """Kruskal tensors that share factors. `io.models.fitted.FittedModel` adds how they were read and fitted."""

    factors: Mapping[str, Rows]
    labels: dict[str, Labels]
    weights: dict[str, np.ndarray]
    modes: dict[str, tuple[str, ...]]
    losses: dict[str, str]
    history: dict[str, np.ndarray]
    status: str
    scales: dict[str, np.ndarray] = field(default_factory=dict)
    """For each factor of the structure, what its unit columns were multiplied by in the fit, if that is known.

    It is a vector, or a matrix where the factor has been turned to SVD form since.
    """
    tensors: dict[str, FittedTensor] = field(default_factory=dict)
    time: TimeAxis | None = None
    offsets: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    """For each tensor that has any, and each of their modes, what each row adds to the model. They are whole."""

    @property
    def rank(self) -> int:
        return len(next(iter(self.weights.values())))

    def fitted_to(self, tensor: str) -> FittedTensor:
        """Where nothing is recorded, the tensor is taken to have covered every row."""
        return self.tensors.get(tensor) or FittedTensor(tuple(range(len(self.labels[m])) for m in self.modes[tensor]))

    def shares_of(self, tensor: str) -> np.ndarray:
        """Each component's part of what was observed. Where that was not stored, its part of the squared weights."""
        stored, squares = self.fitted_to(tensor).shares, np.square(self.weights[tensor], dtype=float)
        return squares / max(squares.sum(), 1e-300) if stored is None else stored

    @property
    def shares(self) -> np.ndarray:
        """Each component's part of what was observed, as a mean over the tensors."""
        return np.mean([self.shares_of(tensor) for tensor in self.modes], axis=0)

    def tensors_of(self, component: int) -> list[str]:
        """Returns the tensors in which a component, counted from 0, is not negligible."""
        return tensors_of({tensor: self.shares_of(tensor) for tensor in self.modes}, component)

    def gathered(self) -> Self:
        """The model with whole factors on every process. Collective."""
        return replace(self, factors={mode: LocalRows(factor.whole()) for mode, factor in self.factors.items()})

    def expanded(self) -> Self:
        """Returns the same values as plain Kruskal tensors, with each offset as one more component. Collective.

        That has constant columns in the tensor's other modes, and the weight 0 in other tensors.
        """
        offsets = [(name, mode, values) for name, own in self.offsets.items() for mode, values in own.items()]
        if not offsets:
            return self
        columns = {mode: np.zeros((factor.shape[0], len(offsets))) for mode, factor in self.factors.items()}
        weights = {name: np.zeros(len(offsets)) for name in self.weights}
        for k, (name, own_mode, values) in enumerate(offsets):
            weights[name][k] = 1
            for mode in self.modes[name]:
                column = values if mode == own_mode else np.ones(len(columns[mode]))
                norm = np.linalg.norm(column)
                columns[mode][:, k] = column / (norm or 1)
                weights[name][k] *= norm
        factors = {}
        for mode, factor in self.factors.items():
            whole = factor.whole()
            factors[mode] = LocalRows(np.hstack([whole, columns[mode].astype(whole.dtype)]))
        tensors = {}
        for name, added in weights.items():
            squares = np.append(self.shares_of(name) * np.square(self.weights[name], dtype=float).sum(), added * added)
            tensors[name] = replace(self.fitted_to(name), shares=squares / max(squares.sum(), 1e-300))
        weights = {name: np.append(own, weights[name].astype(own.dtype)) for name, own in self.weights.items()}
        return replace(self, factors=factors, weights=weights, scales={}, tensors=tensors, offsets={})

    def stored_scales(self, structure: Structure) -> list[np.ndarray] | None:
        """The `scales` of the structure's factors as matrices, if they are known and suit it."""
        if set(self.scales) != set(structure.names):
            return None
        stored = [own if own.ndim == 2 else np.diag(own) for own in map(self.scales.__getitem__, structure.names)]
        suit = all(not f.nonnegative or (own >= 0).all() for f, own in zip(structure.factors, stored, strict=True))
        return stored if suit else None

    def as_fitted(self, structure: Structure) -> list[np.ndarray]:
        """The structure's factors with the weights shared among them, as the fit left them. Collective."""
        return [unit @ scale for unit, scale in zip(self._units(structure), self.scales_for(structure), strict=True)]

    def scales_for(self, structure: Structure) -> list[np.ndarray]:
        """For each factor, the matrix that takes its unit columns to those of `as_fitted`. Collective."""
        if stored := self.stored_scales(structure):
            return stored
        weights = np.array([self.weights[tensor] for tensor in structure.tensors])
        sizes = np.maximum(abs(weights), 1e-12 * abs(weights).max(axis=1, keepdims=True) + 1e-300)
        scales = structure.balanced(np.log(sizes)) * structure.signs(weights < 0)
        if structure.is_penalised:
            scales = cheapest_scales(structure, self._units(structure), scales)
        return list(map(np.diag, scales))

    def _units(self, structure: Structure) -> list[np.ndarray]:
        return [
            np.ones((1, self.rank)) if factor.is_weights else self.factors[mode_of(factor.name)].whole().astype(float)
            for factor in structure.factors
        ]


@dataclass(frozen=True)
class Components:
    """Factors in their standard form: unit columns, settled signs, and the largest component first."""

    factors: dict[str, SpreadRows]
    weights: dict[str, np.ndarray]
    scales: dict[str, np.ndarray]
    order: np.ndarray
    """For each component, its place before they were sorted."""
    tensor_shares: dict[str, np.ndarray]
    """Each component's part of what was observed of each tensor."""

    @property
    def shares(self) -> np.ndarray:
        return np.mean(list(self.tensor_shares.values()), axis=0)


def tensors_of(shares: Mapping[str, np.ndarray], component: int) -> list[str]:
    """Returns the tensors in which a component is not negligible, from each tensor's `shares` of the components.

    It is negligible where its share is far below both an even share and its own largest one. The data of such a
    tensor have hardly shaped its columns, so their leading labels mean nothing.
    """
    largest = max(own[component] for own in shares.values())
    return [name for name, own in shares.items() if own[component] > _NEGLIGIBLE * min(largest, 1 / len(own))]


def standard_form(structure: Structure, factors: Sequence[SpreadRows], sizes: np.ndarray | None = None) -> Components:
    """Collective.

    `sizes` are the sums, over each tensor's observed cells, of each component: of its values where the model has to be
    positive, and else of their squares. By default every cell is taken as observed.
    """
    comm = factors[0].comm
    own = [
        [np.einsum("ir,ir->r", f.rows, f.rows, dtype=float), np.einsum("ir->r", f.rows, dtype=float)] for f in factors
    ]
    squares, sums = comm.sum(own).transpose(1, 0, 2)
    # Columns are turned to have positive sums; where a weight is then negative, one of them turns back.
    may_turn = np.array([[not factor.fixes_sign] for factor in structure.factors])
    scales = np.sqrt(squares) * np.where(may_turn & (sums < 0), -1, 1)[structure.roots]
    for modes in structure.modes:
        signed = [n for n in modes if may_turn[n] and not structure.factors[n].is_weights]
        if turnable := [n for n in signed if structure.is_private(n) and not structure.factors[n].is_fixed]:
            scales[turnable[-1]] *= np.where(scales[list(modes)].prod(axis=0) < 0, -1, 1)
    weights = np.array([scales[list(modes)].prod(axis=0) for modes in structure.modes])
    if sizes is None:
        positive = [all(structure.factors[n].positive for n in modes) for modes in structure.modes]
        sizes = np.array(
            [(sums if own else squares)[list(m)].prod(axis=0) for m, own in zip(structure.modes, positive, strict=True)]
        )
    shares = sizes / np.maximum(sizes.sum(axis=1, keepdims=True), 1e-300)
    order = np.argsort(-shares.mean(axis=0), kind="stable")
    divisors = np.where(scales == 0, 1, scales)
    for t, modes in enumerate(structure.modes):
        if structure.factors[modes[-1]].is_weights:
            # Nothing has shaped a tensor's own columns of a component that it lacks.
            divisors[np.ix_(structure.scale_takers(t), scales[modes[-1]] == 0)] = np.inf
    units = {
        factor.name: replace(own, rows=own.rows[:, order] / divisor.astype(own.rows.dtype))
        for factor, own, divisor in zip(structure.factors, factors, divisors[:, order], strict=True)
        if factor.name == mode_of(factor.name)
    }
    return Components(
        factors=units,
        weights=dict(zip(structure.tensors, weights[:, order], strict=True)),
        scales=dict(zip(structure.names, scales[:, order], strict=True)),
        order=order,
        tensor_shares=dict(zip(structure.tensors, shares[:, order], strict=True)),
    )


def imported(weights: np.ndarray, factors: Sequence[np.ndarray]) -> Ktensors:
    """A model of bare matrices, with unit columns and the largest component first. Its signs are left alone."""
    norms = [np.hypot.reduce(factor, axis=0, initial=0.0) for factor in factors]
    weights = weights * np.prod(norms, axis=0)
    order = np.argsort(-abs(weights), kind="stable")
    modes = tuple(f"mode{n}" for n in range(len(factors)))
    shape = [len(factor) for factor in factors]
    return Ktensors(
        factors={
            mode: LocalRows((factor / np.where(norm > 0, norm, 1))[:, order])
            for mode, factor, norm in zip(modes, factors, norms, strict=True)
        },
        labels={mode: Labels(np.arange(1, rows + 1)) for mode, rows in zip(modes, shape, strict=True)},
        weights={"x": weights[order]},
        modes={"x": modes},
        losses={"x": "gaussian"},
        history={name: np.zeros(0) for name in ("objective", "seconds", "passes")},
        status=IMPORTED,
    )


def khatri_rao_rows(factors: Sequence[Array], coords: Sequence[Array]) -> Array:
    """For each cell, the elementwise product of its factors' rows: cells x rank, in float64."""
    product = factors[0].take(coords[0], axis=0).astype(float, copy=False)
    for factor, index in zip(factors[1:], coords[1:], strict=True):
        product *= factor if len(factor) == 1 else factor.take(index, axis=0)
    return product


def values_at(factors: Sequence[Array], weights: Array, coords: Sequence[Array]) -> Array:
    """The model's value at each cell, a few cells at a time."""
    parts = slices(len(coords[0]), len(weights), NUMBERS_IN_CACHE)
    return np.concatenate([khatri_rao_rows(factors, [index[part] for index in coords]) @ weights for part in parts])
