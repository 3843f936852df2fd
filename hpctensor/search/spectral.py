"""A start for signed factors from a small share of the cells, where a random one finds nothing.

Each mode's subspace comes from its unfolding's Gram matrix less the diagonal, which sampling inflates (Cai, Li, Poor
and Chen, 2019). The tensor is projected on those, and its small core is decomposed.
"""

import math
from collections.abc import Sequence

import numpy as np

from hpctensor.backends.base import slices
from hpctensor.backends.hashing import cell_keys
from hpctensor.objective.objective import Objective
from hpctensor.search.starts import balanced, marginal_factors, needs_offset
from hpctensor.tensor import Array, Entries

# Of ALS on the core, which costs less than one pass over the data. The columns that are damped have unit norm.
_CORE_SWEEPS = 60
_CORE_DAMPING = 0.01


def spectral_start(objective: Objective, tensor: str, rank: int, key: int, offsets: Array | None = None) -> Array:
    """Returns factors of which one tensor's come from its spectrum, unless its mean would drown that. Collective.

    Any `offsets`, which are in a buffer, are taken off the tensor first.
    """
    layout = objective.layout
    comm = objective.comm
    t = layout.structure.tensors.index(tensor)
    data = objective.terms[t].data
    if needs_offset(objective, t):
        return marginal_factors(objective, rank, key)
    owners = [layout.ownership[n] for n in layout.modes[t]]
    nothing = Entries((np.zeros(0, np.uint16),) * len(owners), np.zeros(0))
    listed = Entries.join([nothing, *(objective.backend.unpack(tile).on_host() for tile in data.listed)])
    if layout.offsets_of[t]:
        local = layout.exchange.expand(offsets)
        for placed in layout.offsets_of[t]:
            index = listed.coords[layout.modes[t].index(placed.factor)]
            listed = listed.with_values(listed.values - objective.backend.to_host(local[placed.number])[index, 0])
    ids = tuple(each.local[index] for each, index in zip(owners, listed.coords, strict=True))
    mean_weight = data.stats.total_weight / data.stats.observed
    parts = comm.gather(Entries(ids, listed.weighted(listed.values.astype(float)) / mean_weight))
    parcels: list[list[np.ndarray]] = [[]] * comm.size
    owned = comm.gather([each.owned for each in owners])
    if comm.is_root:
        share = data.stats.observed / data.stats.cells
        wholes = spectral_factors(Entries.join(parts), [each.length for each in owners], share, rank, key)
        parcels = [[whole[rows] for whole, rows in zip(wholes, own, strict=True)] for own in owned]
    factors = marginal_factors(objective, rank, key)
    for n, rows in zip(layout.modes[t], objective.backend.to_device(*comm.alltoall(parcels)[0]), strict=True):
        factors[layout.rows[n]] = rows
    return balanced(objective, factors)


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
    small = _decomposed(core, rank, rng)
    return [basis @ factor for basis, factor in zip(bases, small, strict=True)]


def _subspace(entries: Entries, mode: int, length: int, rank: int, rng: np.random.Generator) -> np.ndarray:
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import LinearOperator, eigsh

    if length <= rank:
        return np.eye(length)
    _, fibers = np.unique(cell_keys(entries.coords[:mode] + entries.coords[mode + 1 :]), return_inverse=True)
    unfolding = csr_array((entries.values, (entries.coords[mode], fibers)), (length, fibers.max() + 1))
    diagonal = np.bincount(entries.coords[mode], entries.values**2, length)
    # Lanczos' method needs room for twice as many vectors as it finds.
    if length <= 2 * rank + 1:
        vectors = np.linalg.eigh((unfolding @ unfolding.T).toarray() - np.diag(diagonal))[1][:, -rank:]
    else:
        # The shift keeps the operator from being zero where no two entries share a fiber.
        shift = diagonal - diagonal.mean()
        gram = LinearOperator((length, length), lambda v: unfolding @ (unfolding.T @ v) - shift * v, dtype=float)
        vectors = eigsh(gram, rank, which="LA", v0=rng.normal(size=length), tol=1e-6)[1]
    return vectors * np.where(vectors.sum(axis=0) < 0, -1, 1)


def _decomposed(core: np.ndarray, rank: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns the factors of ALS on a small dense tensor, damped so that components do not cancel."""
    factors = [rng.normal(size=(length, rank)) for length in core.shape]
    for n in list(range(core.ndim)) * _CORE_SWEEPS:
        others = np.ones((1, rank))
        for factor in factors[:n] + factors[n + 1 :]:
            factor /= np.maximum(np.linalg.norm(factor, axis=0), 1e-150)
            others = (others[:, None] * factor).reshape(-1, rank)
        unfolding = np.moveaxis(core, n, 0).reshape(core.shape[n], -1)
        factors[n] = np.linalg.solve(others.T @ others + _CORE_DAMPING * np.eye(rank), (unfolding @ others).T).T
    return factors
