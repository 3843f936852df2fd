"""Packs a tensor that is mostly full as a dense array, with no coordinates, for one process on the CPU.

The kernel is then matrix products over small boxes (Phan, Tichavsky and Cichocki, 2013). A contiguous array of floats
is not copied, unless cells are held out. Coordinates are used instead where the solver samples, where a mode is used
twice, and where zeros occur under a loss that has no closed form for them.
"""

import math

import numpy as np

from hpctensor.backends.base import Backend, Integrand, Tile
from hpctensor.backends.boxes import boxes_of
from hpctensor.objective.data import PackedTensor, TensorStats
from hpctensor.objective.losses import Loss
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import FEWEST_DENSE_CELLS, Absent, SparseTensor, StoredEntries

# Of the cells. With fewer entries, a pass over those alone is sooner.
_LEAST_FILL = 0.5

_SUM_AND_COUNTS = Integrand(value=lambda x, m: x, slope=lambda x, m: 1.0)
_SQUARES_AND_MASSES = Integrand(value=lambda x, m: x * x, slope=lambda x, m: abs(x))


def as_array(tensor: SparseTensor, loss: Loss, backend: Backend, comm: Communicator) -> np.ndarray | None:
    """The tensor with NaN for its missing cells, if it is better packed so. It then uses up the chunks."""
    shape = tuple(span.stop for span in tensor.spans)
    cells = math.prod(shape)
    if comm.size > 1 or backend.name != "cpu" or tensor.is_weighted or cells < FEWEST_DENSE_CELLS:
        return None
    if sum(map(len, tensor.chunks)) < _LEAST_FILL * cells:
        return None
    array = StoredEntries.array_of(tensor.chunks)
    if array is None:
        array = _scattered(tensor, shape)
    listed = 0
    for part in np.array_split(array.ravel("K"), math.ceil(cells / 2**16)):
        is_unknown = np.isnan(part)
        zeros = int(np.count_nonzero(part == 0)) if tensor.absent == "zero" else 0
        listed += len(part) - zeros - int(np.count_nonzero(is_unknown))
        # The sparse path names a cell that the loss refuses, and visits zeros that have no closed form.
        if not (is_unknown | loss.admits(part)).all() or (zeros and not loss.zero_sum):
            return None
    if listed < _LEAST_FILL * cells:
        return None
    tensor.chunks.clear()
    return array


def _scattered(tensor: SparseTensor, shape: tuple[int, ...]) -> np.ndarray:
    flat, is_listed = np.zeros(math.prod(shape)), np.full(math.prod(shape), tensor.absent == "zero")
    for chunk in tensor.chunks:
        places = np.ravel_multi_index(chunk.coords, shape)
        np.add.at(flat, places, chunk.values.astype(float))
        is_listed[places] = True
    flat[~is_listed] = np.nan
    return flat.reshape(shape)


def pack_array(name: str, array: np.ndarray, absent: Absent, backend: Backend, comm: Communicator) -> PackedTensor:
    """Its tiles are views of the array, which has to stay as it is."""
    ones = [np.ones((length, 1)) for length in array.shape]

    def add_up(tiles: list, integrand: Integrand) -> tuple[float, list[np.ndarray]]:
        """The sum of the integrand's value, and that of its slope in each row."""
        of_rows = list(map(np.zeros_like, ones))
        return backend.mttkrp(tiles, ones, of_rows, integrand, 1.0), [column[:, 0] for column in of_rows]

    listed: list[Tile] = [*boxes_of(array, "nonzero" if absent == "zero" else "known")]
    missing: list[Tile] = []
    total, counts = add_up(listed, _SUM_AND_COUNTS)
    observed = counts
    if counts[0].sum() == array.size:
        listed = [*boxes_of(array, "all")]
    elif absent == "zero":
        marked, unknown = add_up(boxes := boxes_of(array, "unknown"), _SUM_AND_COUNTS)
        missing += boxes if marked else []
        observed = [array.size / len(rows) - rows for rows in unknown]
    squares, masses = add_up(listed, _SQUARES_AND_MASSES)
    entries, mass = int(counts[0].sum()), float(masses[0].sum())
    zeros = int(observed[0].sum()) - entries
    largest = float(max(np.fmax.reduce(array, axis=None), -np.fmin.reduce(array, axis=None)))
    return PackedTensor(
        name,
        absent,
        listed,
        missing,
        None,
        TensorStats(array.size, entries, zeros, total, squares, mass, largest, mass / max(entries + zeros, 1)),
        backend,
        comm,
        grid=(1,) * array.ndim,
        row_mass=masses,
        row_coverage=[rows * len(rows) / array.size for rows in observed],
        array=array,
    )
