"""Sparse tensors as plain data."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from hpctensor.labels import Labels

Array: TypeAlias = Any
"""A NumPy array, or a CuPy array on the GPU back end."""

Absent: TypeAlias = Literal["zero", "missing"]
Measure: TypeAlias = Literal["count", "presence"]

MAX_ORDER = 16
MAX_ROWS = 2**31 - 1
CHUNK_ENTRIES = 2**20
FEWEST_DENSE_CELLS = 2**18
"""A smaller array is as quick by its coordinates."""


@dataclass(frozen=True)
class Entries:
    """Some cells of a tensor: an array of 0-based indices for each mode, the values, and any weights."""

    coords: tuple[Array, ...]
    values: Array
    weights: Array | None = None
    """What each cell's loss is multiplied by. None stands for ones."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, which: Array | slice) -> "Entries":
        return self.map(lambda array: array[which])

    def map(self, function: Callable[[Array], Array]) -> "Entries":
        """Returns the entries with a function applied to each of their arrays."""
        weights = None if self.weights is None else function(self.weights)
        return Entries(tuple(map(function, self.coords)), function(self.values), weights)

    def with_coords(self, coords: Iterable[Array]) -> "Entries":
        return Entries(tuple(coords), self.values, self.weights)

    def with_values(self, values: Array) -> "Entries":
        return Entries(self.coords, values, self.weights)

    def weighted(self, numbers: Array) -> Array:
        """Returns a number for each entry, times the entry's weight."""
        return numbers if self.weights is None else numbers * self.weights

    def are_plain_zeros(self) -> Array:
        """Returns which entries are zeros of weight 1, which a tensor of zeros need not list."""
        return self.values == 0 if self.weights is None else (self.values == 0) & (self.weights == 1)

    @staticmethod
    def join(parts: Sequence["Entries"]) -> "Entries":
        coords = zip(*(part.coords for part in parts), strict=True)
        weights = None
        if any(part.weights is not None for part in parts):
            weights = np.concatenate([part.weighted(np.ones_like(part.coords[0], dtype=np.float32)) for part in parts])
        return Entries(tuple(map(np.concatenate, coords)), np.concatenate([part.values for part in parts]), weights)

    def on_host(self) -> "Entries":
        return self.map(on_host)

    def narrowed(self) -> "Entries":
        """The same entries in the smallest types that hold them exactly."""
        return Entries(
            tuple(index.astype(index_type(int(index.max()) + 1 if len(self) else 0)) for index in self.coords),
            _narrowed(self.values),
            None if self.weights is None else _narrowed(self.weights),
        )


def _narrowed(numbers: Array) -> Array:
    with np.errstate(over="ignore"):
        single = numbers.astype(np.float32)
    return single if ((single == numbers) | np.isnan(single)).all() else numbers.astype(np.float64)


class StoredEntries(Entries):
    """Consecutive cells of a contiguous array, which are given coordinates only when those are asked for."""

    def __init__(self, array: np.ndarray, start: int, with_zeros: bool) -> None:
        self._array, self._start = array, start
        self._order: Literal["C", "F"] = "C" if array.flags.c_contiguous else "F"
        self._cells = array.reshape(-1, order=self._order)[start : start + CHUNK_ENTRIES]
        self._count = len(self._cells) if with_zeros else int(np.count_nonzero(self._cells != 0))

    def __len__(self) -> int:
        return self._count

    @property
    def values(self) -> np.ndarray:
        return self._cells[self._kept()]

    @property
    def coords(self) -> tuple[np.ndarray, ...]:
        return self[:].coords

    def __getitem__(self, which: Array | slice) -> Entries:
        shape, places = self._array.shape, np.arange(len(self._cells))[self._kept()][which]
        coords = np.unravel_index(self._start + places, shape, self._order)
        narrow = (index.astype(index_type(rows)) for index, rows in zip(coords, shape, strict=True))
        return Entries(tuple(narrow), self._cells[places])

    def on_host(self) -> Entries:
        return self

    def _kept(self) -> np.ndarray | slice:
        return slice(None) if self._count == len(self._cells) else self._cells != 0

    @staticmethod
    def array_of(chunks: Sequence[Entries]) -> np.ndarray | None:
        """The array, if these are all its cells and no others."""
        stored = [chunk for chunk in chunks if isinstance(chunk, StoredEntries)]
        is_whole = stored and len(stored) == len(chunks) and sum(len(c._cells) for c in stored) == stored[0]._array.size
        return stored[0]._array if is_whole else None


def module_of(array: Array) -> Any:
    """NumPy, or CuPy for an array on a GPU."""
    return np if isinstance(array, np.ndarray) else sys.modules["cupy"]


def on_host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


def index_type(rows: int) -> np.dtype:
    return np.dtype(np.uint16 if rows <= 2**16 else np.uint32)


def axes_of(modes: Sequence[str], mark: str = "/") -> tuple[str, ...]:
    """A name for each axis of a tensor. A mode's second use is `mode/2`, since no user's mode has a slash."""
    uses = [modes[: n + 1].count(mode) for n, mode in enumerate(modes)]
    return tuple(mode if use == 1 else f"{mode}{mark}{use}" for mode, use in zip(modes, uses, strict=True))


def mode_of(axis: str) -> str:
    return axis.partition("/")[0]


@dataclass(frozen=True)
class Share:
    """This process's own part of a tensor that is spread over an MPI job.

    Args:
        coords: a row of 0-based indices for each value.
        values: the values of this process's cells. Those of a cell that is listed more than once add up.
        shape: that of the whole tensor.

    Examples:
        >>> share = ht.Share(coords=np.array([[0, 1], [2, 1]]), values=np.array([3.0, 4.0]), shape=(3, 2))
        >>> ht.fit(share, 1).weights["x"].round(2)
        array([5.])
    """

    coords: Array
    values: Array
    shape: Sequence[int]


@dataclass(frozen=True)
class WeightedData:
    """An array or a `Share` in memory with its `cell_weights`, both as the user gave them."""

    data: Any
    cell_weights: Any


@dataclass
class SparseTensor:
    """The entries of a tensor that this process has read.

    They come in any order. A cell may be listed more than once, here or on other processes: its values
    add up. A NaN marks a missing cell.
    """

    name: str
    modes: tuple[str, ...]
    chunks: list[Entries]
    absent: Absent
    spans: tuple[range, ...]
    """For each mode, the rows that the tensor covers. Cells outside them are missing, not zero."""
    left_out: dict[str, int] = field(default_factory=dict)
    """Table rows that were not used, by cause, over all processes."""
    measure: Measure | None = None
    """What the values are known to be: counts of a table's rows or distinct values, or 1 where a cell has any row."""
    unmatched: list[tuple[str, str]] = field(default_factory=list)
    """The values under `where` that no row has, each after its column."""
    uncovered: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For a mode of bins of time, the shares of the first and of the last that lie outside the table's times."""
    is_weighted: bool = False
    """Whether entries have weights, on any process. A cell that has a value is then listed once."""


@dataclass(frozen=True)
class Standardization:
    """How a tensor's values were changed, for each row of one mode: to (value - mean) / deviation."""

    mode: str
    labels: np.ndarray
    means: np.ndarray
    deviations: np.ndarray
    """Infinite for a row whose values were all the same, or that had none."""


@dataclass
class Dataset:
    """Tensors whose indices point into one list of labels for each mode."""

    tensors: list[SparseTensor]
    labels: dict[str, Labels]
    """Whole on every process, unless they were read with `keep_spread`."""
    overlaps: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each shared mode and each tensor, how many of the tensor's labels another tensor has too."""
    standardizations: dict[str, Standardization] = field(default_factory=dict)
    """For each tensor that was standardized, what was applied, with a row for each of the mode's labels."""
    groups: dict[str, np.ndarray] = field(default_factory=dict)
    """For each mode that is made `of` a finer one, its row for each row of that, or -1."""

    @property
    def modes(self) -> dict[str, tuple[str, ...]]:
        return {tensor.name: tensor.modes for tensor in self.tensors}
