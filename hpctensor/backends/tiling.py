"""Sorts a block's entries into bounded tiles, on whichever device the back end uses."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from types import ModuleType

import numpy as np

from hpctensor.backends.base import Arrangement, Backend
from hpctensor.backends.hashing import cell_keys
from hpctensor.tensor import CHUNK_ENTRIES, Array, Entries

_SHORTEST_USEFUL_FIBER = 2.0
_FEWEST_TO_COUNT_FIBERS, _ENTRIES_TO_COUNT = 2**19, 2**15
# What a row that is not in the cache and the end of a run cost, beside the update of a row that is. Rank 16 is assumed.
_MISS, _RUN, _ROWS_IN_CACHE = 1.5, 3.0, 2048
# Each thread has its own copy of the gradient in all modes but the first. This is what a row of that costs.
_COPY = 20.0
_CLEARLY_LESS = 0.9
_WAYS = 64
MOST_TILES_IN_HAND = 4
ENTRIES_WORTH_A_THREAD = 2**14


def arrange(row_counts: Sequence[np.ndarray], chunks: Sequence[Entries] = ()) -> Arrangement:
    """The sort order that keeps the most rows in registers and in the cache.

    The entries in each row give a guess, which holds for independent modes. A large block's `chunks` may refute it.
    """
    longest, others, fibers = estimate_fibers(row_counts)
    along_longest, by_longest = Arrangement(others, inner=(longest,)), Arrangement((longest,), inner=others)
    guess = along_longest if row_counts[0].sum() >= _SHORTEST_USEFUL_FIBER * fibers else by_longest
    if sum(map(len, chunks)) < _FEWEST_TO_COUNT_FIBERS:
        return guess
    lengths = [effective_length(counts) for counts in row_counts]
    of_row = [1 + _MISS * max(1 - _ROWS_IN_CACHE / length, 0) for length in lengths]
    slices = {lead: _some_slices(chunks, lead, row_counts[lead]) for lead in (longest, others[0])}

    def cost(order: Arrangement) -> float:
        """For each entry, in updates of a row that is in the cache. The first outer mode's rows come in order."""
        sample = slices[order.outer[0]].coords
        runs, cells = (len(np.unique(cell_keys([sample[n] for n in modes]))) for modes in (order.outer, order.modes))
        of_run = _RUN + sum(of_row[n] for n in order.outer[1:])
        copies = _COPY * sum(len(row_counts[n]) for n in order.modes[1:]) / row_counts[0].sum()
        return sum(of_row[n] for n in order.inner) + of_run * runs / max(cells, 1) + copies

    along_others = [Arrangement(tuple(m for m in (longest, *others) if m != n), inner=(n,)) for n in others]
    costs = {order: cost(order) for order in (along_longest, by_longest, *along_others)}
    best = min(costs, key=costs.__getitem__)
    return best if costs[best] < _CLEARLY_LESS * costs[guess] else guess


def _some_slices(chunks: Sequence[Entries], mode: int, counts: np.ndarray) -> Entries:
    """All the entries of evenly spaced rows, from the emptiest to the fullest."""
    rows = np.argsort(counts, kind="stable")[np.count_nonzero(counts == 0) :]
    step = min(max(int(counts.sum()) // _ENTRIES_TO_COUNT, 1), len(rows))
    is_taken = np.zeros(len(counts), bool)
    is_taken[rows[step // 2 :: step]] = True
    return Entries.join([chunk[np.flatnonzero(is_taken.take(chunk.coords[mode]))] for chunk in chunks])


def estimate_fibers(row_counts: Sequence[np.ndarray]) -> tuple[int, tuple[int, ...], float]:
    """The mode that is longest in effect, the others from long to short, and how many fibers run along it."""
    lengths = [effective_length(counts) for counts in row_counts]
    longest, *others = sorted(range(len(lengths)), key=lambda mode: -lengths[mode])
    return longest, tuple(others), math.prod(lengths[mode] for mode in others)


def sorted_tiles(
    chunks: list[Entries], row_counts: Sequence[np.ndarray], arrangement: Arrangement, backend: Backend
) -> Iterator[Entries]:
    """Yields each cell once, with its values added up. Empties `chunks`, to save memory.

    Tiles are cut along the first outer mode, so copies of a cell meet, and threads never share its rows.
    """
    xp, lead, shape = backend.xp, arrangement.outer[0], [len(counts) for counts in row_counts]
    tile_of_row = _cut(row_counts[lead], backend)

    def sort(parts: list[Entries]) -> Entries:
        entries = Entries.join(parts)
        parts.clear()
        return _add_duplicates(entries[_sort_order(entries, shape, arrangement.modes, xp)])

    if not tile_of_row.any():
        parts = [chunk for chunk in _batches(chunks, xp) if len(chunk)]
        return map(sort, [parts] if parts else [])
    groups = _group(chunks, lead, xp.asarray(tile_of_row), range(int(tile_of_row.max()) + 1), xp)
    return _ahead(sort, groups, min(backend.threads, MOST_TILES_IN_HAND) - 1)


def _ahead(
    sort: Callable[[list[Entries]], Entries], groups: Iterator[list[Entries]], helpers: int
) -> Iterator[Entries]:
    """Other threads sort the next tiles while the caller packs this one."""
    if not helpers:
        yield from map(sort, groups)
        return
    with ThreadPoolExecutor(helpers) as pool:
        pending = deque(pool.submit(sort, parts) for parts in islice(groups, helpers))
        while pending:
            pending.extend(pool.submit(sort, parts) for parts in islice(groups, 1))
            yield pending.popleft().result()


def _group(
    chunks: list[Entries], lead: int, tile_of_row: Array, tiles: range, xp: ModuleType
) -> Iterator[list[Entries]]:
    """The pieces of each tile in turn.

    It splits a few ways at a time, so that pieces stay large, and each reuses memory that a chunk has freed.
    """
    width = math.ceil(len(tiles) / _WAYS)
    ranges = [tiles[start : start + width] for start in range(0, len(tiles), width)]
    groups: list[list[Entries]] = [[] for _ in ranges]
    # NumPy sorts small keys by radix, in linear time.
    group_of_row = ((tile_of_row - tiles.start) // width).astype(np.uint8)
    for chunk in _batches(chunks, xp):
        keys = group_of_row.take(chunk.coords[lead])
        order = xp.argsort(keys, kind="stable")
        bounds = xp.searchsorted(keys.take(order), xp.arange(len(groups) + 1, dtype=np.uint8)).tolist()
        for group, (start, stop) in zip(groups, pairwise(bounds), strict=True):
            if stop > start:
                group.append(chunk[order[start:stop]])
    for group, within in zip(groups, ranges, strict=True):
        if group:
            yield from _group(group, lead, tile_of_row, within, xp) if len(within) > 1 else [group]


def _batches(chunks: list[Entries], xp: ModuleType) -> Iterator[Entries]:
    """Moves the chunks to the device, small ones together, and empties their list."""
    while chunks:
        batch = [chunks.pop()]
        while chunks and sum(map(len, batch)) + len(chunks[-1]) <= CHUNK_ENTRIES:
            batch.append(chunks.pop())
        chunk = Entries.join(batch) if len(batch) > 1 else batch[0]
        yield chunk.map(xp.asarray)


def run_starts(coords: Sequence[Array]) -> Array:
    """Where sorted entries begin, or differ from the one before in any of the given modes."""
    differs = np.zeros_like(coords[0], dtype=bool)
    differs[:1] = True
    for index in coords:
        differs[1:] |= index[1:] != index[:-1]
    return np.flatnonzero(differs)


def run_sums(values: Array, starts: Array) -> Array:
    """Returns the sum of each run of consecutive values, or of rows. The first run starts at 0, and none is empty."""
    if isinstance(values, np.ndarray):
        return np.add.reduceat(values, starts)
    # CuPy's reduceat subtracts cumulative sums, which loses a small run after large ones.
    is_start = np.zeros_like(starts, shape=(len(values),))
    is_start[starts[1:]] = 1
    sums = np.zeros_like(values, shape=(len(starts), *values.shape[1:]))
    np.add.at(sums, np.cumsum(is_start), values)
    return sums


def effective_length(counts: np.ndarray, rows: np.ndarray | None = None) -> float:
    """The number of equally busy rows that has the same entropy. Each count is that of so many `rows`, or of one."""
    masses = counts if rows is None else counts * rows
    total, is_busy = max(masses.sum(), 1), counts > 0
    return float(np.exp(-(masses[is_busy] / total) @ np.log(counts[is_busy] / total)))


def _cut(counts: np.ndarray, backend: Backend) -> np.ndarray:
    total = max(int(counts.sum()), 1)
    threads = min(backend.threads, max(total // ENTRIES_WORTH_A_THREAD, 1))
    tiles = threads * math.ceil(total / (threads * backend.tile_entries))
    middles = np.cumsum(counts) - counts / 2
    return np.minimum(middles * (tiles / total), tiles - 1).astype(np.int32)


def _sort_order(entries: Entries, shape: Sequence[int], modes: Sequence[int], xp: ModuleType) -> Array:
    """Sorts by one 63-bit key at a time, least significant modes first."""
    position_bits = len(entries).bit_length()
    order = positions = xp.arange(len(entries))
    waiting = list(modes)
    while waiting:
        keys, room = positions.copy(), 2**position_bits
        while waiting and (room == 2**position_bits or room * shape[waiting[-1]] <= 2**63):
            mode = waiting.pop()
            index = entries.coords[mode] if order is positions else entries.coords[mode].take(order)
            keys += index.astype(np.int64) * room
            room *= shape[mode]
        # With the position in its low bits, a plain sort is stable, and several times faster than argsort.
        keys.sort()
        keys &= 2**position_bits - 1
        order = keys if order is positions else order.take(keys)
    return order


def _add_duplicates(entries: Entries) -> Entries:
    starts = run_starts(entries.coords)
    if len(starts) == len(entries):
        return entries
    sums = run_sums(entries.values.astype(float), starts)
    weights = None if entries.weights is None else run_sums(entries.weights.astype(float), starts)
    return Entries((), sums, weights).narrowed().with_coords(entries[starts].coords)
