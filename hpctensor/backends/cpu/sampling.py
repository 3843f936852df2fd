"""Compiled samplers. They draw exactly what the reference back end draws.

`cache.compiled` loads a copy of this file, so that its machine code is kept beside the other kernels'.
"""

import numpy as np
from numba import njit

from hpctensor.backends import hashing

scramble = njit(inline="always")(hashing.scramble)


@njit(inline="always")
def _below(bound: int, key: np.uint64, counter: int) -> np.int64:
    return np.int64(np.int64(scramble(key, np.uint64(counter)) >> np.uint64(11)) * 2.0**-53 * bound)


@njit("void(int64, uint64, int64[::1])", nogil=True, cache=True)
def draw_positions(bound: int, key: np.uint64, positions: np.ndarray) -> None:
    for draw in range(len(positions)):
        positions[draw] = _below(bound, key, draw)


@njit(
    "void(uint32[::1], float64[::1], int64[::1], uint64[::1], uint64, uint32[:, ::1], float64[::1])",
    nogil=True,
    cache=True,
)
def draw_cells(
    rows: np.ndarray,
    odds: np.ndarray,
    starts: np.ndarray,
    rejected: np.ndarray,
    key: np.uint64,
    coords: np.ndarray,
    weights: np.ndarray,
) -> None:
    order, count = coords.shape
    weights[:] = 1.0
    for mode in range(order):
        start, slots = starts[mode], starts[mode + 1] - starts[mode]
        for draw in range(count):
            slot = np.uint64(start + _below(slots, key, mode * count + draw))
            coords[mode, draw] = rows[slot]
            weights[draw] *= odds[slot]
    if len(rejected):
        for draw in range(count):
            cell = np.uint64(0)
            for mode in range(order):
                cell = scramble(cell, np.uint64(coords[mode, draw]))
            low, length = 0, len(rejected)
            while length > 1:
                half = length // 2
                low += half * (rejected[low + half] <= cell)
                length -= half
            weights[draw] *= rejected[low] != cell
