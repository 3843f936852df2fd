"""Poisson CP models with random factors, and tensors of counts drawn from them.

A tensor is drawn box by box. Counts in different boxes are independent, so any process can draw any box.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import numpy as np

from hpctensor.backends.hashing import derive_key
from hpctensor.backends.tiling import run_starts
from hpctensor.tensor import Entries, index_type

# Gamma entries of this shape give columns a cosine of about a third, so components can be told apart.
_GAMMA_SHAPE = 0.5
# With no floor, a nearly full tensor would need boundless counts to reach its rarest cells.
_FLOOR = 0.01
_CALIBRATION_CELLS = 2**18
_MOST_DENSITY = 0.999

Box: TypeAlias = tuple[range, ...]

# Changing this changes the tensor that a seed gives.
BOX_ENTRIES = 2**20


def generator(*key: int) -> np.random.Generator:
    return np.random.default_rng(derive_key(*key))


class PlantedFactor:
    """For each component, a probability distribution over a mode's rows."""

    def __init__(self, rows: int, rank: int, rng: np.random.Generator) -> None:
        self.rows = rows
        self.cumulative = np.zeros((rank, rows + 1))
        for running in self.cumulative:
            np.cumsum(rng.standard_gamma(_GAMMA_SHAPE, rows) + _FLOOR, out=running[1:])
            running /= running[-1]

    def column(self, component: int, rows: range) -> np.ndarray:
        return np.diff(self.cumulative[component, rows.start : rows.stop + 1])

    def mass(self, rows: range) -> np.ndarray:
        """Each component's probability of these rows."""
        return self.cumulative[:, rows.stop] - self.cumulative[:, rows.start]

    def draw(self, component: int, rows: range, count: int, rng: np.random.Generator) -> np.ndarray:
        """Independent draws among `rows`, counted from the first of them."""
        if len(rows) == 1:
            return np.zeros(count, np.int64)
        # Drawing in order and then shuffling is several times faster than searching at random.
        if count > 2 * len(rows):
            column = self.column(component, rows)
            drawn = np.repeat(np.arange(len(rows)), rng.multinomial(count, column / column.sum()))
        else:
            edges = self.cumulative[component, rows.start : rows.stop + 1]
            drawn = np.searchsorted(edges[1:-1], np.sort(rng.uniform(edges[0], edges[-1], count)), side="right")
        rng.shuffle(drawn)
        return drawn


@dataclass(frozen=True)
class PlantedTensor:
    """A cell's count is Poisson, with the mean sum_r events[r] * prod_modes factor[row, r]."""

    factors: Sequence[PlantedFactor]
    events: np.ndarray
    """Each component's expected number of events."""

    @property
    def largest_mean(self) -> float:
        """A bound on the mean of any cell."""
        peaks = [[np.diff(running).max() for running in factor.cumulative] for factor in self.factors]
        return float((self.events * np.prod(peaks, axis=0)).sum())


def plant_factors(lengths: Mapping[str, int], rank: int, seed: int) -> dict[str, PlantedFactor]:
    return {
        mode: PlantedFactor(rows, rank, generator(seed, 0, number))
        for number, (mode, rows) in enumerate(lengths.items())
    }


def plant_tensor(factors: Sequence[PlantedFactor], nonzeros: int, rng: np.random.Generator) -> PlantedTensor:
    """The model with these factors under which `nonzeros` cells are expected to hold an event."""
    shares = rng.uniform(1, 2, len(factors[0].cumulative))
    shares /= shares.sum()
    cells = float(math.prod(factor.rows for factor in factors))
    intensities = _sample_intensities(factors, shares, rng)
    importance = 2 / (1 + intensities)
    # Bisects for the mean count of a cell. Events that meet in one cell put it above the density.
    density = min(nonzeros / cells, _MOST_DENSITY)
    low, high = density / 2, density * 1e12
    while high > low * 1.00001:
        mean = math.sqrt(low) * math.sqrt(high)
        filled = np.average(-np.expm1(-mean * intensities), weights=importance)
        low, high = (mean, high) if filled < density else (low, mean)
    return PlantedTensor(factors, high * cells * shares)


def _sample_intensities(factors: Sequence[PlantedFactor], shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The model over its mean, at cells drawn half from the model and half uniformly.

    The first half measures a sparse tensor well, and the second a nearly full one.
    """
    half = _CALIBRATION_CELLS // 2
    counts = rng.multinomial(half, shares)
    coords = []
    for factor in factors:
        likely = [factor.draw(component, range(factor.rows), count, rng) for component, count in enumerate(counts)]
        coords.append(np.concatenate([*likely, rng.integers(factor.rows, size=half)]))
    intensities = np.zeros(_CALIBRATION_CELLS)
    for component, share in enumerate(shares):
        intensities += share * math.prod(
            factor.rows * (factor.cumulative[component, rows + 1] - factor.cumulative[component, rows])
            for factor, rows in zip(factors, coords, strict=True)
        )
    return intensities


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
