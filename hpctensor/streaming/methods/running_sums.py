"""Updates the factors in closed form, from decayed sums over all past slices.

For each row `a` of a factor, a slice's loss is replaced by a surrogate with the same gradient: a Q a / 2 + L a under
least squares, and L a - N log a under a loss of nonnegative models. Surrogates add up, so Q, L and N are sufficient
statistics of the past. For least squares this is online alternating least squares, and for Poisson it is online EM
(Cappé and Moulines, 2009).

Of a long factor, only the working set is solved for. The other rows had only zeros, and are scaled by one number for
each column until their turn comes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpctensor.backends.base import Backend, slices
from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import OverEntries, Part
from hpctensor.objective.term import Term
from hpctensor.parallel.ownership import NUMBERS_IN_A_PIECE
from hpctensor.solvers.als import COORDINATE_SWEEPS, minimise_rows, with_smooth_penalties
from hpctensor.streaming.methods.base import Updater
from hpctensor.streaming.model import FLOOR, SolvedSlice, StreamedTensor, StreamModel
from hpctensor.streaming.rows import LazyRows, Matrix
from hpctensor.tensor import Array

_LEAST_LEFT = 1e-3
"""The most that one slice shrinks a row that it does not touch. The pending scale must not reach 0."""


@dataclass(frozen=True)
class SumsRecord:
    """The decayed sums of one factor."""

    quadratic: np.ndarray
    """Q: rank x rank."""
    linear: Matrix
    """L: rows x rank."""
    counts: Matrix | None
    """N: rows x rank, for a positive factor."""


def can_be_summed(tensor: StreamedTensor) -> bool:
    """Returns whether the surrogate suits a tensor. Under least squares all rows share Q, so few may be missing."""
    return tensor.loss.nonnegative or (tensor.path == "closed form" and tensor.observed > 0.5)


class RunningSums(Updater):
    """Adds each slice's surrogate to the decayed sums, and minimises the sum, one factor after another."""

    needs_all_rows = False

    def __init__(self, model: StreamModel, options: Any, key: int) -> None:
        super().__init__(model, options, key)
        self._quadratics: dict[int, np.ndarray] = {}
        self._sums: dict[int, dict[str, LazyRows]] = {}
        """For each free factor, its own rows of `L` as "linear", and of `N` as "counts"."""
        self._lengths = {n: model.lengths[n] for n in model.free}

    def initialize(self, past: Sequence[SolvedSlice]) -> None:
        """Starts with the sums whose minimum is the present model, at the weight of the past slices."""
        model = self.model
        to_device = self.model.backend.to_device
        rows = np.array([solved.time_row for solved in past])
        shares = self.decay ** np.arange(len(past))[::-1]
        model.set_time_row(np.ones(model.rank))
        for n in model.free:
            factor = model.factors[n]
            quadratic = np.zeros((model.rank, model.rank))
            linear = np.zeros_like(factor)
            for t in model.layout.segments_of[n][0].tensors:
                tensor = model.tensors[t]
                grams, sums = model.factors.moments.product(t, without=n)
                if tensor.loss.nonnegative:
                    cells = math.prod(float(model.lengths[other]) for other in model.layout.modes[t] if other != n)
                    mass = tensor.weight * tensor.observed * sums * (shares @ rows)
                    to_level, mass = to_device(sums * rows.mean(axis=0) / cells, mass)
                    level = (factor @ to_level)[:, None]
                    linear += tensor.loss.slope(0.0 * level, level) * ((level > 0) | (tensor.absent == "zero")) * mass
                else:
                    quadratic += 2 * tensor.weight * grams * (rows.T * shares @ rows)
            penalty = sum(each.gradient(factor) for each in model.penalty().constraints[n] if each.is_penalty)
            self._quadratics[n] = quadratic
            own = {"counts": factor * (linear + penalty)} if model.structure.factors[n].positive else {}
            own["linear"] = linear
            linear -= 0 if "counts" in own else penalty
            linear -= factor @ to_device(quadratic)[0]
            if "counts" in own:
                self._solve(n, own)
            self._sums[n] = {name: LazyRows(rows, model.backend) for name, rows in own.items()}

    def update(self, solved: SolvedSlice, objective: Objective) -> None:
        model = self.model
        if solved.weight < 1:
            objective = replace(objective, terms=[replace(t, weight=t.weight * solved.weight) for t in objective.terms])
        slopes, pulls = zip(*map(_split, objective.terms), strict=True)
        for n, lazy in self._sums.items():
            self._grow(n)
            [segment] = model.layout.segments_of[n]
            quadratic, linear = objective.closed_form(segment, model.factors.moments)
            self._quadratics[n] = self.decay * self._quadratics[n] + quadratic
            sums = {name: rows.open(model.positions.get(n)) for name, rows in lazy.items()}
            for name, rows in sums.items():
                rows *= self.decay
                lazy[name].change_others(self.decay, linear * (name == "linear"))
            if any(objective.terms[t].data.stats.cells for t in segment.tensors):
                sums["linear"] += model.backend.to_device(linear)[0]
                if any(slopes):
                    sums["linear"] += objective.factor_gradient(slopes, model.factors, n)
                if "counts" in sums:
                    pull = objective.factor_gradient(pulls, model.factors, n)
                    sums["counts"] += model.factors[n] * np.maximum(pull, 0)
                if n in model.positions:
                    model.scale_other_rows(n, self._left_by_zeros(n, sums["linear"], quadratic, linear))
                self._solve(n, sums, lazy.get("counts") if n in model.positions else None)
            for name, rows in sums.items():
                lazy[name].close(rows)

    def to_record(self) -> dict[str, SumsRecord]:
        model = self.model
        records = {}
        for n, sums in self._sums.items():
            self._grow(n)
            own = {name: model.distributed(n, rows.whole()) for name, rows in sums.items()}
            records[model.structure.names[n]] = SumsRecord(self._quadratics[n], own["linear"], own.get("counts"))
        return records

    def restore(self, record: dict[str, SumsRecord]) -> None:
        model = self.model
        for n in model.free:
            own = record[model.structure.names[n]]
            self._quadratics[n] = own.quadratic
            self._sums[n] = {
                name: LazyRows(model.owned(matrix), model.backend)
                for name, matrix in (("counts", own.counts), ("linear", own.linear))
                if matrix is not None
            }

    def _grow(self, n: int) -> None:
        """Gives the sums rows for factor n's new rows, as if those had been zero in the past, or else missing."""
        model = self.model
        sums = self._sums[n]
        if self._lengths[n] < model.lengths[n]:
            tensors = [tensor for tensor, modes in zip(model.tensors, model.structure.modes, strict=True) if n in modes]
            was_zero = any(tensor.loss.nonnegative and tensor.absent == "zero" for tensor in tensors)
            fill = np.maximum(model.means_of(sums["linear"], self._lengths[n]), 0) * was_zero
            for name, rows in sums.items():
                rows.extend(len(model.stored[n]), fill * (name == "linear"))
            self._lengths[n] = model.lengths[n]

    def _left_by_zeros(self, n: int, rows: Array, quadratic: np.ndarray, linear: np.ndarray) -> np.ndarray:
        """Returns the factor by which a slice shrinks each column in a row of zeros: the past's share of L or Q."""
        if linear.any():
            new = linear
            whole = self.model.backend.to_host(self.model.column_means(rows, self._sums[n]["linear"]))
        else:
            new = quadratic.diagonal()
            whole = self._quadratics[n].diagonal()
        return np.clip(1 - new / np.where(whole > 0, whole, np.inf), _LEAST_LEFT, 1)

    def _solve(self, n: int, sums: dict[str, Array], other_counts: LazyRows | None = None) -> None:
        """Sets the working set of factor n to the minimum of its sums and penalties."""
        model = self.model
        quadratic = self._quadratics[n]
        factor = model.factors[n]
        constraints = model.penalty().constraints[n]
        if "counts" in sums:
            more_counts = FLOOR * model.column_means(sums["counts"], other_counts)
            more_linear = FLOOR * model.column_means(abs(sums["linear"]))
        for part in slices(len(factor), model.rank, NUMBERS_IN_A_PIECE):
            rows = factor[part]
            linear = sums["linear"][part]
            if "counts" not in sums:
                minimise_rows(rows, quadratic, linear, constraints, model.backend)
                continue
            hessian, linear = with_smooth_penalties(rows, quadratic, linear + more_linear, constraints, model.backend)
            counts = sums["counts"][part] + more_counts
            _minimise_positive(rows, hessian, linear, counts, model.backend)
            if model.structure.factors[n].nonsmooth:
                # The step is one over the surrogate's curvature.
                step = constraints.steps(np.maximum(rows * rows / np.maximum(counts, 1e-30), 1e-30))
                rows[:] = constraints.prox(rows, step)
        model.factors.refresh(n)


def _split(term: Term) -> tuple[list[Part], list[Part]]:
    """Returns the parts of a term whose gradient goes into L beside the closed forms, and those that give N."""
    listed, *others = term.parts
    assert isinstance(listed, OverEntries)
    others = others if term.data.stats.missing or not term.zero_sum else []
    if not term.loss.nonnegative:
        return [listed, *others], []
    as_zeros = [] if term.zero_sum else [replace(listed, integrand=term.loss.at_zero)]
    return [*as_zeros, *others], [replace(listed, integrand=term.loss.pull)]


def _minimise_positive(rows: Array, hessian: np.ndarray, linear: Array, counts: Array, backend: Backend) -> None:
    """Lowers `a @ hessian @ a / 2 + linear @ a - counts @ log(a)` in each row `a`, in place."""
    if not hessian.any():
        rows[:] = _positive_root(0.0, linear, counts, rows)
        return
    [off_diagonal] = backend.to_device(hessian - np.diag(hessian.diagonal()))
    for r in list(range(len(hessian))) * COORDINATE_SWEEPS:
        slope = linear[:, r] + rows @ off_diagonal[r]
        rows[:, r] = _positive_root(float(hessian[r, r]), slope, counts[:, r], rows[:, r])


def _positive_root(curvature: float, slope: Array, counts: Array, so_far: Array) -> Array:
    """Returns the a > 0 that minimises curvature a^2 / 2 + slope a - counts log a.

    It is a root of a quadratic, in the form that does not cancel. Sums that have decayed to nothing keep `so_far`.
    """
    with np.errstate(all="ignore"):
        root = np.sqrt(slope * slope + 4 * curvature * counts) if curvature else slope
        best = np.where(slope > 0, 2 * counts / (slope + root), (root - slope) / (2 * curvature))
    return np.where(np.isfinite(best) & (counts > np.finfo(counts.dtype).tiny ** 0.5), best, so_far)
