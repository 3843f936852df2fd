"""Updates the factors from decayed sums over all past slices, in closed form.

A slice's loss leaves, for each row `a`, a stand-in with the same gradient: `a Q a / 2 + L a` under least squares,
and `L a - N log a` under a loss of nonnegative models. Stand-ins add up, so the past is three arrays. For least
squares this is alternating least squares on the past, and for Poisson it is online EM.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import OverEntries, Part
from hpctensor.objective.term import Term
from hpctensor.solvers.als import COORDINATE_SWEEPS, minimise_rows, with_smooth_penalties
from hpctensor.streaming.model import PRIOR, Seen, StreamedTensor, StreamModel, Updater
from hpctensor.tensor import Array


def can_be_summed(tensor: StreamedTensor) -> bool:
    return tensor.loss.nonnegative or (tensor.path == "closed form" and tensor.observed > 0.5)


class RunningSums(Updater):
    def __init__(self, model: StreamModel, options: Any, key: int) -> None:
        super().__init__(model, options, key)
        self._sums: dict[int, dict[str, Array]] = {}
        """For each free factor, `Q` on the host as "quadratic", and its own rows of `L` and `N`."""
        self._lengths = {n: model.length(n) for n in model.free}

    def prime(self, past: Sequence[Seen]) -> None:
        """Starts with the sums that the model itself implies, so that they leave it where it is."""
        model, to_device = self.model, self.model.backend.to_device
        rows = np.array([seen.time_row for seen in past])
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
                    cells = math.prod(float(model.length(other)) for other in model.layout.modes[t] if other != n)
                    mass = tensor.weight * tensor.observed * sums * (shares @ rows)
                    to_level, mass = to_device(sums * rows.mean(axis=0) / cells, mass)
                    level = (factor @ to_level)[:, None]
                    linear += tensor.loss.slope(0.0 * level, level) * ((level > 0) | (tensor.absent == "zero")) * mass
                else:
                    quadratic += 2 * tensor.weight * grams * (rows.T * shares @ rows)
            penalty = sum(each.gradient(factor) for each in model.penalty().constraints[n] if each.is_penalty)
            from_squares = factor @ to_device(quadratic)[0]
            if model.structure.factors[n].positive:
                counts = factor * (linear + penalty)
                self._sums[n] = {"counts": counts, "quadratic": quadratic, "linear": linear - from_squares}
                self._solve(n)
            else:
                self._sums[n] = {"quadratic": quadratic, "linear": -penalty - from_squares}

    def update(self, seen: Seen, objective: Objective) -> None:
        model = self.model
        slopes, pulls = zip(*map(_split, objective.terms), strict=True)
        for n, sums in self._sums.items():
            self._grow(n)
            for array in sums.values():
                array *= self.decay
            [segment] = model.layout.segments_of[n]
            if not any(objective.terms[t].data.stats.cells for t in segment.tensors):
                continue
            quadratic, linear = objective.closed_form(segment, model.factors.moments)
            sums["quadratic"] += quadratic
            sums["linear"] += model.backend.to_device(linear)[0]
            if any(slopes):
                sums["linear"] += objective.factor_gradient(slopes, model.factors, n)
            if "counts" in sums:
                sums["counts"] += model.factors[n] * np.maximum(objective.factor_gradient(pulls, model.factors, n), 0)
            self._solve(n)

    def freeze(self) -> Any:
        model = self.model
        for n in self._sums:
            self._grow(n)
        return {
            model.structure.names[n]: {k: v if k == "quadratic" else model.gathered(n, v) for k, v in sums.items()}
            for n, sums in self._sums.items()
        }

    def thaw(self, frozen: Any) -> None:
        for n in self.model.free:
            sums = frozen[self.model.structure.names[n]]
            self._sums[n] = {k: v if k == "quadratic" else self.model.owned(n, v) for k, v in sums.items()}
            self._lengths[n] = len(sums["linear"])

    def _grow(self, n: int) -> None:
        """A new row has been zero in the past, unless it has been missing."""
        model, sums = self.model, self._sums[n]
        if self._lengths[n] < model.length(n):
            self._lengths[n] = model.length(n)
            tensors = [model.tensors[t] for t in model.layout.segments_of[n][0].tensors]
            was_zero = any(tensor.loss.nonnegative and tensor.absent == "zero" for tensor in tensors)
            fills = {"linear": np.maximum(model.column_means(sums["linear"]), 0) * was_zero, "counts": 0}
            for name in fills.keys() & sums.keys():
                sums[name] = model.extended(n, sums[name], fills[name])

    def _solve(self, n: int) -> None:
        model, sums = self.model, self._sums[n]
        factor, constraints = model.factors[n], model.penalty().constraints[n]
        if "counts" in sums:
            counts = sums["counts"] + PRIOR * model.column_means(sums["counts"])
            linear = sums["linear"] + PRIOR * model.column_means(abs(sums["linear"]))
            hessian, linear = with_smooth_penalties(factor, sums["quadratic"], linear, constraints, model.backend)
            if hessian.any():
                [off_diagonal] = model.backend.to_device(hessian - np.diag(hessian.diagonal()))
                for r in list(range(model.rank)) * COORDINATE_SWEEPS:
                    slope = linear[:, r] + factor @ off_diagonal[r]
                    factor[:, r] = _positive_root(float(hessian[r, r]), slope, counts[:, r], factor[:, r])
            else:
                factor[:] = _positive_root(0.0, linear, counts, factor)
            if model.structure.factors[n].nonsmooth:
                # The step is one over the stand-in's curvature.
                step = constraints.steps(np.maximum(factor * factor / np.maximum(counts, 1e-30), 1e-30))
                factor[:] = constraints.prox(factor, step)
        else:
            minimise_rows(factor, sums["quadratic"], sums["linear"], constraints, model.backend)
        model.factors.refresh(n)


def _split(term: Term) -> tuple[list[Part], list[Part]]:
    """The parts whose gradient goes into `L` beside the closed forms, and those whose gradient gives `N`."""
    listed, *others = term.parts
    assert isinstance(listed, OverEntries)
    others = others if term.data.stats.missing or not term.zero_sum else []
    if not term.loss.nonnegative:
        return [listed, *others], []
    as_zeros = [] if term.zero_sum else [replace(listed, integrand=term.loss.at_zero)]
    return [*as_zeros, *others], [replace(listed, integrand=term.loss.pull)]


def _positive_root(curvature: float, slope: Array, counts: Array, so_far: Array) -> Array:
    """The minimum of `curvature a^2 / 2 + slope a - counts log a`. Sums that have decayed to nothing keep `so_far`."""
    with np.errstate(all="ignore"):
        root = np.sqrt(slope * slope + 4 * curvature * counts) if curvature else slope
        best = np.where(slope > 0, 2 * counts / (slope + root), (root - slope) / (2 * curvature))
    return np.where(np.isfinite(best) & (counts > np.finfo(counts.dtype).tiny ** 0.5), best, so_far)
