"""Updates the factors from decayed sums over all past slices, in closed form.

A slice's loss leaves, for each row `a`, a stand-in with the same gradient: `a Q a / 2 + L a` under least squares,
and `L a - N log a` under a loss of nonnegative models. Stand-ins add up, so the past is three arrays. For least
squares this is alternating least squares on the past, and for Poisson it is online EM.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpctensor.solvers.rows import minimise_rows
from hpctensor.streaming.basis import PRIOR, Basis, Member, column_means, extended
from hpctensor.streaming.terms import Term
from hpctensor.streaming.updater import Seen
from hpctensor.tensor import Array

_COORDINATE_SWEEPS = 3


def can_be_summed(member: Member) -> bool:
    return member.loss.nonnegative or (member.zero_sum == "squares" and member.observed > 0.5)


class RunningSums:
    def __init__(self, basis: Basis, decay: float) -> None:
        self._basis, self._decay = basis, decay
        self._sums: dict[str, dict[str, Array]] = {}

    def prime(self, past: Sequence[Seen]) -> None:
        """With the sums that the model itself implies, so that they leave it where it is."""
        basis, rows = self._basis, np.array([seen.time_row for seen in past])
        shares = self._decay ** np.arange(len(past))[::-1]
        for mode, factor in basis.factors.items():
            quadratic, linear = np.zeros((rows.shape[1],) * 2), np.zeros_like(factor)
            for member in (member for member in basis.members.values() if mode in member.modes):
                grams, sums = basis.moments(member, without=mode)
                if member.loss.nonnegative:
                    cells = np.prod([float(len(basis.factors[other])) for other in member.modes if other != mode])
                    level = (factor @ basis.on_device(sums * rows.mean(axis=0) / cells))[:, None]
                    slope = member.loss.slope(0.0 * level, level) * ((level > 0) | (member.absent == "zero"))
                    linear += slope * basis.on_device(member.weight * member.observed * sums * (shares @ rows))
                else:
                    quadratic += 2 * member.weight * grams * (rows.T * shares @ rows)
            penalty = 2 * basis.ridge * factor + basis.l1 * np.sign(factor)
            if mode in basis.positive:
                self._sums[mode] = {"counts": factor * (linear + penalty)}
            else:
                self._sums[mode], linear = {}, -penalty
            self._sums[mode] |= {"quadratic": quadratic, "linear": linear - factor @ basis.on_device(quadratic)}
            if mode in basis.positive:
                self._solve(mode)

    def update(self, seen: Seen, terms: Sequence[Term]) -> None:
        for mode, sums in self._sums.items():
            self._grow(mode)
            for array in sums.values():
                array *= self._decay
            if touching := [term for term in terms if mode in term.member.modes]:
                self._add(mode, seen.time_row, touching)
                self._solve(mode)

    def freeze(self) -> Any:
        to_host = self._basis.backend.to_host
        return {mode: {name: to_host(array) for name, array in sums.items()} for mode, sums in self._sums.items()}

    def thaw(self, frozen: Any) -> None:
        for mode, sums in frozen.items():
            self._sums[mode] = {name: self._basis.on_device(array) for name, array in sums.items()}
            self._sums[mode]["quadratic"] = sums["quadratic"]

    def _grow(self, mode: str) -> None:
        """A new row has been zero in the past, unless it has been missing."""
        basis, sums = self._basis, self._sums[mode]
        if (length := len(basis.factors[mode])) > len(sums["linear"]):
            members = [member for member in basis.members.values() if mode in member.modes]
            was_zero = any(member.loss.nonnegative and member.absent == "zero" for member in members)
            fills = {"linear": np.maximum(column_means(sums["linear"], basis.backend), 0) * was_zero, "counts": 0}
            for name in fills.keys() & sums.keys():
                sums[name] = extended(sums[name], length, fills[name], basis.backend)

    def _add(self, mode: str, time_row: np.ndarray, terms: Sequence[Term]) -> None:
        basis, sums, factor = self._basis, self._sums[mode], self._basis.factors[mode]
        both = basis.backend.zeros((2, *factor.shape))
        slopes, pulls = both
        for term in terms:
            member = term.member
            if member.loss.nonnegative:
                term.add_gradient(time_row, {mode: slopes}, member.weight, None if member.zero_sum else "as if zero")
                term.add_listed(time_row, {mode: pulls}, member.weight, "pull")
            else:
                term.add_gradient(time_row, {mode: slopes}, member.weight)
                quadratic = 2 * member.weight * basis.moments(member, without=mode)[0] * np.outer(time_row, time_row)
                sums["quadratic"] += quadratic
                sums["linear"] -= factor @ basis.on_device(quadratic)
        slopes, pulls = basis.add_up(both)
        sums["linear"] += slopes
        if "counts" in sums:
            sums["counts"] += factor * np.maximum(pulls, 0)

    def _solve(self, mode: str) -> None:
        basis, sums, factor = self._basis, self._sums[mode], self._basis.factors[mode]
        hessian = sums["quadratic"] + 2 * basis.ridge * np.eye(factor.shape[1])
        if "counts" not in sums:
            l1 = np.full(len(hessian), basis.l1)
            minimise_rows(factor, hessian, sums["linear"], l1, mode in basis.nonnegative, basis.backend)
            return
        counts = sums["counts"] + PRIOR * column_means(sums["counts"], basis.backend)
        linear = sums["linear"] + (basis.l1 + PRIOR * column_means(abs(sums["linear"]), basis.backend))
        if not hessian.any():
            factor[:] = _positive_root(0.0, linear, counts, factor)
            return
        off_diagonal = basis.on_device(hessian - np.diag(hessian.diagonal()))
        for r in list(range(len(hessian))) * _COORDINATE_SWEEPS:
            slope = linear[:, r] + factor @ off_diagonal[r]
            factor[:, r] = _positive_root(float(hessian[r, r]), slope, counts[:, r], factor[:, r])


def _positive_root(curvature: float, slope: Array, counts: Array, so_far: Array) -> Array:
    """The minimum of `curvature a^2 / 2 + slope a - counts log a`. Sums that have decayed to nothing keep `so_far`."""
    with np.errstate(all="ignore"):
        root = np.sqrt(slope * slope + 4 * curvature * counts) if curvature else slope
        best = np.where(slope > 0, 2 * counts / (slope + root), (root - slope) / (2 * curvature))
    return np.where(np.isfinite(best) & (counts > np.finfo(counts.dtype).tiny ** 0.5), best, so_far)
