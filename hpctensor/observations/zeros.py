"""Visits the cells of a sparse tensor that are zero because they are not listed: all of them, or a sample."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpctensor.backends.hashing import derive_key, uniform
from hpctensor.cp.ktensor import khatri_rao_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries

# A block's temporaries stay in the cache.
_CELLS_IN_A_BLOCK = 2**16
# With a relative standard deviation of about 1 for one draw, the sum's is from 0.3% to 0.14%.
_FEWEST_DRAWS = 2**17
_MOST_DRAWS = 2**19
# The uniform part of the proposal, which bounds the weight of a draw. A fit's sampler has the same.
_UNIFORM_SHARE = 1 / 9


class WeightedCells(NamedTuple):
    coords: Sequence[np.ndarray]
    modelled: np.ndarray
    """The model's value at each cell."""
    weights: np.ndarray | float
    """The number of zeros that each one stands for."""


def enumerated_zeros(
    parts: Sequence[Sequence[Entries]],
    rows: Sequence[np.ndarray],
    factors: Sequence[np.ndarray],
    weights: np.ndarray,
    axes: Sequence[int],
    comm: Communicator,
) -> Iterator[WeightedCells]:
    """Returns blocks of the cells among `rows` that no process has in `parts`, with their coordinates in `axes`.

    Each part holds sorted cells of one range of the lexicographic order, and its process visits that range. The
    model's values come from one matrix product for each block of fibers. Calling is collective; iterating is not.
    """
    shape = [len(own) for own in rows]
    taken = [np.sort(np.concatenate([_linear_index(cells, rows) for cells in part])) for part in parts]
    taken = [places for places in taken if len(places)]
    firsts = sorted(first for own in comm.allgather([int(places[0]) for places in taken]) for first in own)
    bounds = [0, *firsts[1:], math.prod(shape)]
    ranges = [(firsts.index(places[0]), places) for places in taken]
    if not firsts and comm.is_root:
        ranges = [(0, np.zeros(0, np.int64))]
    last = (factors[-1][rows[-1]] * weights.astype(float)).T

    def block(start: int, stop: int, places: np.ndarray) -> WeightedCells:
        fibers = np.arange(start // shape[-1], (stop - 1) // shape[-1] + 1)
        outer = [own[index] for own, index in zip(rows, np.unravel_index(fibers, shape[:-1]), strict=False)]
        offset = start % shape[-1]
        columns = last[:, offset : offset + stop - start] if len(fibers) == 1 else last
        modelled = (khatri_rao_rows(factors[:-1], outer) @ columns).ravel()
        modelled = modelled if len(fibers) == 1 else modelled[offset : offset + stop - start]
        is_zero = np.ones(stop - start, bool)
        is_zero[places[slice(*np.searchsorted(places, [start, stop]))] - start] = False
        coords = []
        if axes:
            fiber, column = np.divmod(offset + np.flatnonzero(is_zero), shape[-1])
            coords = [outer[n][fiber] if n < len(outer) else rows[-1][column] for n in axes]
        return WeightedCells(coords, modelled[is_zero], 1.0)

    return (
        block(start, min(start + _CELLS_IN_A_BLOCK, bounds[number + 1]), places)
        for number, places in ranges
        for start in range(bounds[number], bounds[number + 1], _CELLS_IN_A_BLOCK)
    )


def _linear_index(cells: Entries, rows: Sequence[np.ndarray]) -> np.ndarray:
    """Returns each cell's place in the lexicographic order of the cells that `rows` make."""
    places = np.zeros(len(cells), np.int64)
    for index, own in zip(cells.coords, rows, strict=True):
        is_range = own[-1] - own[0] == len(own) - 1
        places = places * len(own) + (index.astype(np.int64) - own[0] if is_range else np.searchsorted(own, index))
    return places


def sampled_zeros(
    rows: Sequence[np.ndarray], counts: Sequence[np.ndarray], seed: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns an importance sample of the cells among `rows`, and each draw's weight. The caller rejects listed ones.

    A model is largest in busy rows, so row i of a mode with I rows is drawn with the probability
    p_i = u / I + (1 - u) c_i / sum(c), for its `counts` c of listed cells. One of n draws has the weight
    1 / (n prod p), which makes a weighted sum over them unbiased (Kolda and Hong, 2020).
    """
    draws = int(np.clip(counts[0].sum(), _FEWEST_DRAWS, _MOST_DRAWS))
    coords, weights = [], np.full(draws, 1 / draws)
    for axis, (own, busy) in enumerate(zip(rows, counts, strict=True)):
        probabilities = _UNIFORM_SHARE / len(own) + (1 - _UNIFORM_SHARE) * busy / max(busy.sum(), 1)
        probabilities /= probabilities.sum()
        # Evenly spaced quantiles give each row its due number of draws, and a shuffle makes the modes independent.
        quantiles = (np.arange(draws) + uniform(derive_key(seed, axis), np.zeros(1))) / draws
        drawn = np.searchsorted(np.cumsum(probabilities), quantiles).clip(max=len(own) - 1)
        drawn = np.random.default_rng(derive_key(seed, axis)).permutation(drawn)
        coords.append(own[drawn])
        weights /= probabilities[drawn]
    return coords, weights
