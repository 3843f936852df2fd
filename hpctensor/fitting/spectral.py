"""A start for signed factors from a small share of the cells, where a random one finds nothing.

Each mode's subspace comes from its unfolding's Gram matrix less the diagonal, which sampling inflates (Cai, Li, Poor
and Chen, 2019). The tensor is projected on those, and its small core is decomposed.
"""

import math
from collections.abc import Sequence

import numpy as np

from hpctensor.backends.base import slices
from hpctensor.backends.hashing import cell_keys
from hpctensor.tensor import Entries

MOST_ENTRIES = 2**21
"""One process does the work, so larger tensors do without. They have cells enough for the other starts."""

_MOST_CORE_CELLS, _MOST_PRODUCTS = 2**18, 10**10
_ROWS_FOR_A_DENSE_GRAM = 300
_CORE_STARTS, _CORE_SWEEPS, _CORE_DAMPING = 4, 60, 0.01


def is_affordable(entries: int, order: int, rank: int) -> bool:
    return entries <= MOST_ENTRIES and rank**order <= min(_MOST_CORE_CELLS, _MOST_PRODUCTS / entries)


def spectral_factors(entries: Entries, shape: Sequence[int], share: float, rank: int, key: int) -> list[np.ndarray]:
    """Factors for a tensor of which this share of the cells is listed, in any order."""
    rng = np.random.default_rng(key)
    entries = entries[np.lexsort(entries.coords)]
    # Products of factors have heavy tails, and a few large cells would decide the spectrum.
    size = np.sqrt(np.mean(entries.values**2))
    entries = Entries(entries.coords, size * np.tanh(entries.values / size))
    bases = [_subspace(entries, n, length, rank, rng) for n, length in enumerate(shape)]
    core = np.zeros((bases[0].shape[1], math.prod(basis.shape[1] for basis in bases[1:])))
    for part in slices(len(entries), core.shape[1], 2**20):
        first, *others = (basis[index[part]] for basis, index in zip(bases, entries.coords, strict=True))
        rest = entries.values[part, None] / share
        for rows in others:
            rest = (rest[:, :, None] * rows[:, None]).reshape(len(rows), -1)
        core += first.T @ rest
    core = core.reshape([basis.shape[1] for basis in bases])
    _, small = min((_decomposed(core, rank, rng) for _ in range(_CORE_STARTS)), key=lambda fit: fit[0])
    return [basis @ factor for basis, factor in zip(bases, small, strict=True)]


def _subspace(entries: Entries, mode: int, length: int, rank: int, rng: np.random.Generator) -> np.ndarray:
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import LinearOperator, eigsh

    if length <= rank:
        return np.eye(length)
    _, fibers = np.unique(cell_keys(entries.coords[:mode] + entries.coords[mode + 1 :]), return_inverse=True)
    unfolding = csr_array((entries.values, (entries.coords[mode], fibers)), (length, fibers.max() + 1))
    diagonal = np.bincount(entries.coords[mode], entries.values**2, length)
    if length <= max(_ROWS_FOR_A_DENSE_GRAM, 2 * rank + 1):
        vectors = np.linalg.eigh((unfolding @ unfolding.T).toarray() - np.diag(diagonal))[1][:, -rank:]
    else:
        # The shift keeps the operator from being zero where no two entries share a fiber.
        shift = diagonal - diagonal.mean()
        gram = LinearOperator((length, length), lambda v: unfolding @ (unfolding.T @ v) - shift * v, dtype=float)
        vectors = eigsh(gram, rank, which="LA", v0=rng.normal(size=length), tol=1e-6)[1]
    return vectors * np.where(vectors.sum(axis=0) < 0, -1, 1)


def _decomposed(core: np.ndarray, rank: int, rng: np.random.Generator) -> tuple[float, list[np.ndarray]]:
    """The squared error and the factors of ALS on a small dense tensor, damped so that components do not cancel."""
    factors = [rng.normal(size=(length, rank)) for length in core.shape]
    for n in list(range(core.ndim)) * _CORE_SWEEPS:
        others = np.ones((1, rank))
        for factor in factors[:n] + factors[n + 1 :]:
            factor /= np.maximum(np.linalg.norm(factor, axis=0), 1e-150)
            others = (others[:, None] * factor).reshape(-1, rank)
        unfolding = np.moveaxis(core, n, 0).reshape(core.shape[n], -1)
        factors[n] = np.linalg.solve(others.T @ others + _CORE_DAMPING * np.eye(rank), (unfolding @ others).T).T
    error = np.square(unfolding - factors[n] @ others.T).sum() + _CORE_DAMPING * np.square(factors[n]).sum()
    return float(error), factors
