"""Puts fitted factors in their standard form: unit columns, settled signs, and the largest component first."""

from dataclasses import dataclass

import numpy as np

from hpctensor.backends.dense import moments
from hpctensor.fitting.placement import WEIGHTS_PREFIX
from hpctensor.objective.coupled import Objective
from hpctensor.parallel.ownership import SpreadRows
from hpctensor.tensor import Array


@dataclass(frozen=True)
class Components:
    factors: dict[str, SpreadRows]
    weights: dict[str, np.ndarray]
    shares: np.ndarray
    """Each component's part of the squared weights, averaged over the tensors."""
    svd_form: bool


def standard_form(objective: Objective, x: Array) -> Components:
    layout, comm = objective.layout, objective.comm
    buffer = layout.to_factors(x)
    factors = [buffer[rows] for rows in layout.rows]
    stars = _stars_of_matrices(objective)
    if stars is not None:
        factors = _rotate_to_svd(objective, factors, stars)
    table = _moments(objective, factors)
    squares, sums = table.diagonal(axis1=1, axis2=2), table[:, -1]
    # Columns are turned to have positive sums; where a weight is then negative, one of them turns back.
    scales = np.sqrt(squares) * np.where(sums < 0, -1, 1)
    for modes in layout.modes:
        if turnable := [n for n in modes if layout.is_private(n) and not layout.factors[n].nonnegative]:
            scales[turnable[-1]] *= np.where(scales[list(modes)].prod(axis=0) < 0, -1, 1)
    weights = np.array([scales[list(modes)].prod(axis=0) for modes in layout.modes])
    for n, factor in enumerate(layout.factors):
        if factor.name.startswith(WEIGHTS_PREFIX):
            t = next(t for t, modes in enumerate(layout.modes) if n in modes)
            weights[t] *= np.sign(sums[n] * scales[n])
    shares = (weights**2 / np.maximum((weights**2).sum(axis=1, keepdims=True), 1e-300)).mean(axis=0)
    order = np.argsort(-shares, kind="stable")
    unit = {
        factor.name: SpreadRows(
            objective.backend.to_host(rows)[:, order] / np.where(scale == 0, 1, scale)[order].astype(rows.dtype),
            factor.ownership.owned,
            factor.ownership.length,
            comm,
        )
        for factor, rows, scale in zip(layout.factors, factors, scales, strict=True)
        if not factor.name.startswith(WEIGHTS_PREFIX)
    }
    names = [term.data.name for term in objective.terms]
    return Components(unit, dict(zip(names, weights[:, order], strict=True)), shares[order], stars is not None)


def _moments(objective: Objective, factors: list[Array]) -> np.ndarray:
    return objective.comm.sum([objective.backend.to_host(moments(objective.backend, rows)) for rows in factors])


def _stars_of_matrices(objective: Objective) -> dict[int, list[int]] | None:
    """For unconstrained least squares of matrices alone: each shared factor, and the factors opposite it."""
    layout = objective.layout
    if any(len(modes) > 2 for modes in layout.modes) or any(f.nonnegative or f.l1 for f in layout.factors):
        return None
    if any(term.loss.zero_sum != "squares" for term in objective.terms):
        return None
    # Every matrix has a factor of its own, or it would have a third mode for its weights.
    stars: dict[int, list[int]] = {}
    for first, second in layout.modes:
        centre, rim = (first, second) if layout.is_private(second) else (second, first)
        stars.setdefault(centre, []).append(rim)
    return stars


def _rotate_to_svd(objective: Objective, factors: list[Array], stars: dict[int, list[int]]) -> list[Array]:
    """The singular vectors of the weighted models laid side by side. The models themselves do not change."""
    grams, rotated = _moments(objective, factors)[:, :-1], list(factors)
    weight = {
        n: term.weight for term, modes in zip(objective.terms, objective.layout.modes, strict=True) for n in modes
    }
    for centre, rim in stars.items():
        norms = np.sqrt(np.where(grams[centre].diagonal() > 0, grams[centre].diagonal(), 1))
        values, vectors = np.linalg.eigh(grams[centre] / norms / norms[:, None])
        alive = values > 100 * np.finfo(factors[0].dtype).eps
        roots = np.sqrt(np.where(alive, values, 1))
        to_orthonormal, compensation = (
            vectors / norms[:, None] / roots * alive,
            vectors * norms[:, None] * roots * alive,
        )
        _, turn = np.linalg.eigh(compensation.T @ sum(weight[n] * grams[n] for n in rim) @ compensation)
        for n in (centre, *rim):
            rotated[n] = factors[n] @ objective.on_device((to_orthonormal if n == centre else compensation) @ turn)
    return rotated
