"""What the objective and the solvers ask of a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from hpctensor.backends.dense import Products
from hpctensor.tensor import Array, Entries

T = TypeVar("T")

Formula: TypeAlias = Callable[[Array, Array], Array]
"""An elementwise function of an entry's stored value and the model's value there."""

# Asking a dtype for its name takes longer than a small kernel runs.
TYPE_NAMES = {np.dtype(name): name for name in ("uint16", "uint32", "float32", "float64")}


@dataclass(frozen=True)
class Integrand:
    """A function to add up over entries, and its derivative in the model's value.

    An entry of weight w adds w times the function, and w - 1 times `counted`.
    """

    value: Formula | None
    slope: Formula
    counted: "Integrand | None" = None
    """What a sum over all cells has already added for each entry, with the weight 1."""

    def formulas(self, is_weighted: bool) -> tuple[Callable[..., Array] | None, Callable[..., Array]]:
        """Returns the value and the slope as functions of x and m, and for weighted entries of w too."""
        return self._weighted_formulas if is_weighted else (self.value, self.slope)

    @cached_property
    def _weighted_formulas(self) -> tuple[Callable[..., Array] | None, Callable[..., Array]]:
        def weighted(own: Formula, counted: Formula | None) -> Callable[..., Array]:
            if counted is None:
                return lambda x, m, w: w * own(x, m)
            return lambda x, m, w: w * own(x, m) + (w - 1) * counted(x, m)

        value, slope = (self.counted.value, self.counted.slope) if self.counted else (None, None)
        return self.value and weighted(self.value, value), weighted(self.slope, slope)


INNER_PRODUCT = Integrand(value=lambda x, m: x * m, slope=lambda x, m: x)
"""The inner product of data and model. Its gradient is the plain MTTKRP."""


@dataclass(frozen=True)
class Arrangement:
    """A sort order of the modes. Entries that agree in all the outer modes form a run."""

    outer: tuple[int, ...]
    inner: tuple[int, ...]

    @property
    def modes(self) -> tuple[int, ...]:
        return self.outer + self.inner

    @staticmethod
    def unsorted(order: int) -> "Arrangement":
        return Arrangement((), tuple(range(order)))


def slices(rows: int, width: int, numbers: int) -> list[slice]:
    """At least one slice of rows, each of about so many numbers."""
    step = max(numbers // max(width, 1), 1)
    return [slice(start, start + step) for start in range(0, max(rows, 1), step)]


class Tile(Protocol):
    """A bounded number of entries, in a back end's own layout."""

    @property
    def values(self) -> Array: ...

    @property
    def weights(self) -> Array | None: ...


@dataclass(frozen=True)
class CellDistribution:
    """A distribution over the cells of a block: each mode's row is that of a uniformly drawn slot."""

    rows: Array
    """The row in each slot, mode after mode."""
    odds: Array
    """One over the probability of each slot's row."""
    starts: Array
    """Where each mode's slots begin, and the last one's end."""
    rejected: Array
    """The sorted `hashing.cell_keys` of the cells whose draws do not count."""


class Backend(Protocol):
    """An array module and the operations that touch every entry."""

    name: str
    description: str
    location: str
    """Names the node or the device, whose memory the processes there share."""
    xp: ModuleType
    dtype: np.dtype
    threads: int
    tile_entries: int

    def zeros(self, shape: tuple[int, ...]) -> Array:
        """An array of `dtype`, placed so that the kernels run fastest on it."""

    def empty(self, shape: tuple[int, ...]) -> Array:
        """The same, for a caller that writes all of it."""

    def to_device(self, *arrays: np.ndarray) -> list[Array]:
        """Gives host arrays in `dtype` on the device, with their shapes, in one transfer. They may share memory."""

    def to_host(self, array: Array) -> np.ndarray: ...

    def synchronize(self) -> None:
        """Waits until the work asked for so far is done."""

    def staging(self, shape: tuple[int, ...]) -> np.ndarray:
        """Host memory through which rows pass to and from MPI."""

    def free_bytes(self, sharers: int) -> int:
        """This process's share of the memory left on the node or the device."""

    def over_pieces(self, task: Callable[[slice], T], rows: int, width: int) -> list[T]:
        """Runs a task on one or more slices that cover the rows, sized and scheduled to suit the hardware."""

    def products(self, shape: tuple[int, ...]) -> Products:
        """For the pieces of C-contiguous arrays of this shape."""

    def add_rows(self, target: Array, positions: Array, rows: Array, picks: Array) -> None:
        """Adds `rows[picks]` to a C-contiguous target at `positions`, of which equal ones have to be adjacent."""

    def pack(self, entries: Entries, arrangement: Arrangement) -> list[Tile]:
        """Lays out entries that are sorted as the arrangement says."""

    def unpack(self, tile: Tile) -> Entries:
        """The entries of a tile that `pack` has made."""

    def mttkrp(
        self,
        tiles: Sequence[Tile],
        factors: Sequence[Array],
        gradients: Sequence[Array | None],
        integrand: Integrand,
        scale: float,
    ) -> Array:
        """Returns `scale` times the integrand's sum, and adds its gradient in each mode that is not None.

        No two tiles may share a row of the first outer mode. The sum stays on the device.
        """

    def sample_entries(self, entries: Entries, count: int, key: int) -> Entries:
        """Draws uniformly, with replacement. One key gives one sample, on every back end."""

    def sample_cells(self, cells: CellDistribution, count: int, key: int) -> Entries:
        """Draws cells. Each one's value is one over its probability, or 0 if it is rejected."""
