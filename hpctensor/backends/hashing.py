"""Random numbers as a function of a key and a counter, so that they never depend on who computes them."""

import hashlib
from collections.abc import Sequence

import numpy as np

from hpctensor.tensor import Array

# The constants of SplitMix64 (Steele, Lea and Flood).
STRIDE = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def scramble(key: Array, counter: Array) -> Array:
    """64 random bits from two unsigned 64-bit integers, or arrays of them."""
    bits = key + (counter + np.uint64(1)) * STRIDE
    bits = (bits ^ (bits >> np.uint64(30))) * MULTIPLIERS[0]
    bits = (bits ^ (bits >> np.uint64(27))) * MULTIPLIERS[1]
    return bits ^ (bits >> np.uint64(31))


def uniform(key: int, counters: Array) -> Array:
    """A number in [0, 1) for each counter."""
    return (scramble(np.uint64(key), counters.astype(np.uint64)) >> np.uint64(11)) * 2.0**-53


def derive_key(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr([int(part) for part in parts]).encode(), digest_size=8).digest())


def cell_keys(coords: Sequence[Array]) -> Array:
    """A 64-bit name for each cell. A linear index would not do: a tensor may have more than 2^64 cells."""
    keys = np.uint64(0)
    for index in coords:
        keys = scramble(keys, index.astype(np.uint64))
    return keys
