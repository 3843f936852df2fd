"""Draws a planted tensor box by box. Counts in different boxes are independent, so any process can draw any box."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import TypeAlias

import numpy as np

from hpctensor.backends.tiling import run_starts
from hpctensor.cluster.planted import PlantedTensor
from hpctensor.tensor import Entries, index_type

Box: TypeAlias = tuple[range, ...]

# Changing this changes the tensor that a seed gives.
BOX_ENTRIES = 2**20


def cut_boxes(tensor: PlantedTensor, fixed: Box = ()) -> Iterator[Box]:
    """Boxes that cover the cells in order, each with few events or few cells. `fixed` are rows of the first modes."""
    factor, *later = tensor.factors[len(fixed) :]
    whole = tuple(range(other.rows) for other in later)
    components = zip(_events_in(tensor, fixed), factor.cumulative, strict=True)
    events_before = reduce(np.add, (events * running for events, running in components))
    rows_of_few_cells = BOX_ENTRIES // math.prod(map(len, whole))
    start = 0
    while start < factor.rows:
        stop = int(np.searchsorted(events_before, events_before[start] + BOX_ENTRIES, side="right")) - 1
        stop = min(max(stop, start + rows_of_few_cells), factor.rows)
        if stop > start:
            yield (*fixed, range(start, stop), *whole)
        else:
            stop = start + 1
            yield from cut_boxes(tensor, (*fixed, range(start, stop)))
        start = stop


def draw_box(tensor: PlantedTensor, box: Box, rng: np.random.Generator) -> Entries:
    """The box's nonzero counts, each cell once and in order."""
    has_few_cells = math.prod(map(len, box)) <= _events_in(tensor, box).sum()
    offsets, counts = (_draw_cells if has_few_cells else _draw_events)(tensor, box, rng)
    coords = (
        (offset + rows.start).astype(index_type(factor.rows))
        for offset, rows, factor in zip(offsets, box, tensor.factors, strict=True)
    )
    return Entries(tuple(coords), counts)


def _events_in(tensor: PlantedTensor, box: Box) -> np.ndarray:
    """Each component's expected events. Modes that the box does not reach count whole."""
    return tensor.events * math.prod(factor.mass(rows) for factor, rows in zip(tensor.factors, box, strict=False))


def _draw_cells(tensor: PlantedTensor, box: Box, rng: np.random.Generator) -> tuple[list[np.ndarray], np.ndarray]:
    means = np.zeros([len(rows) for rows in box])
    for component, events in enumerate(tensor.events):
        columns = (factor.column(component, rows) for factor, rows in zip(tensor.factors, box, strict=True))
        means += events * reduce(np.multiply.outer, columns)
    counts = rng.poisson(means)
    return list(counts.nonzero()), counts[counts > 0]


def _draw_events(tensor: PlantedTensor, box: Box, rng: np.random.Generator) -> tuple[list[np.ndarray], np.ndarray]:
    counts = rng.poisson(_events_in(tensor, box))
    groups = _packable_modes(box)
    keys = []
    for modes in groups:
        key = np.zeros(counts.sum(), np.int64)
        for component, part in enumerate(np.split(key, counts.cumsum()[:-1])):
            for mode in modes:
                part *= len(box[mode])
                part += tensor.factors[mode].draw(component, box[mode], len(part), rng)
        keys.append(key)
    if len(keys) == 1:
        keys[0].sort()
    else:
        order = np.lexsort(keys[::-1])
        keys = [key[order] for key in keys]
    firsts = run_starts(keys)
    offsets = []
    for key, modes in zip(keys, groups, strict=True):
        offsets += _unpack(key[firsts], [len(box[mode]) for mode in modes])
    return offsets, np.diff(firsts, append=len(keys[0]))


def _packable_modes(box: Box) -> list[list[int]]:
    """Runs of modes whose indices fit in one int64 together. The whole box may have more cells than that."""
    groups: list[list[int]] = [[]]
    for mode in range(len(box)):
        if math.prod(len(box[other]) for other in [*groups[-1], mode]) >= 2**63:
            groups.append([])
        groups[-1].append(mode)
    return groups


def _unpack(keys: np.ndarray, lengths: list[int]) -> list[np.ndarray]:
    indices = []
    for length in reversed(lengths[1:]):
        # NumPy divides by a scalar with SIMD, but not in divmod or unravel_index.
        quotients = keys // length
        indices.append(keys - quotients * length)
        keys = quotients
    return [keys, *reversed(indices)]
