"""Poisson CP models with random factors, from which tensors of counts are drawn."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hpctensor.backends.hashing import derive_key

# Gamma entries of this shape give columns a cosine of about a third, so components can be told apart.
_GAMMA_SHAPE = 0.5
# With no floor, a nearly full tensor would need boundless counts to reach its rarest cells.
_FLOOR = 0.01
_CALIBRATION_CELLS = 2**18
_MOST_DENSITY = 0.999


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
