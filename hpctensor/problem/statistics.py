"""What a fit knows of its data before it distributes them. None of it depends on the number of processes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hpctensor.backends.hashing import cell_keys, uniform
from hpctensor.parallel.blocks import total_counts, touched_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Dataset, Entries, SparseTensor

# Fibers are counted on a sample of about so many entries, which every process gathers.
_SAMPLE_ENTRIES = 2**16


@dataclass(frozen=True)
class TensorStatistics:
    name: str
    modes: tuple[str, ...]
    shape: tuple[int, ...]
    listed: int
    """The values that were read, without those that are NaN."""
    observed: int
    """The cells that are not missing, zeros included."""
    total: float
    """The sum of the values."""
    least_observed: tuple[int, ...]
    """For each axis, the observed cells of the row that has fewest."""
    missing_along: tuple[int, ...] = ()
    """The axes along which cells are missing together: one for fibers, and all but one for whole rows."""
    mean_weight: float = 1.0
    """Of the listed cells, to two digits."""
    evenness: float = 1
    """Of the observed cells' weights: Kish's effective sample size, (sum w)^2 / sum w^2, as a share of their number."""

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def missing(self) -> int:
        return self.cells - self.observed


def statistics_of(dataset: Dataset, comm: Communicator) -> list[TensorStatistics]:
    """Returns the statistics of each tensor, and leaves its entries as they are. Collective."""
    return [_with_weights(_statistics(tensor, comm), tensor, comm) for tensor in dataset.tensors]


def _with_weights(statistics: TensorStatistics, tensor: SparseTensor, comm: Communicator) -> TensorStatistics:
    if not tensor.is_weighted or not statistics.listed:
        return statistics
    sums = np.zeros(2)
    for chunk in tensor.chunks:
        weights = chunk.weighted(1.0 * ~np.isnan(chunk.values))
        sums += float(weights.sum()), float(weights @ weights)
    total, squares = comm.sum(sums).tolist()
    zeros = statistics.observed - statistics.listed
    evenness = (total + zeros) ** 2 / (squares + zeros) / statistics.observed
    # Rounded, so that the order of the sums does not matter.
    return replace(statistics, mean_weight=float(f"{total / statistics.listed:.2g}"), evenness=float(f"{evenness:.3g}"))


def _statistics(tensor: SparseTensor, comm: Communicator) -> TensorStatistics:
    shape = tuple(map(len, tensor.spans))
    cells = math.prod(shape)
    entries, unknown, total = comm.sum(sum(map(_sums, tensor.chunks), np.zeros(3))).tolist()
    listed = int(entries - unknown)
    observed = max(cells - int(unknown), 0) if tensor.absent == "zero" else min(listed, cells)
    if observed in (0, cells):
        return TensorStatistics(
            tensor.name, tensor.modes, shape, listed, observed, total, tuple(observed // n for n in shape)
        )
    marked = [_marked(chunk.on_host(), tensor) for chunk in tensor.chunks]
    least = _least_observed(marked, tensor, comm)
    along = [axis for axis in range(len(shape)) if _lacks_fibers(marked, tensor, axis, observed, comm)]
    along = along if len(along) < len(shape) else []
    return TensorStatistics(tensor.name, tensor.modes, shape, listed, observed, total, least, tuple(along))


def _sums(chunk: Entries) -> np.ndarray:
    """Returns the number of entries, the number that are NaN, and the sum of the others."""
    values = chunk.values
    unknown = int(np.isnan(values).sum())
    total = (np.nansum if unknown else np.sum)(values, dtype=float)
    return np.array([len(chunk), unknown, float(total)])


def _marked(chunk: Entries, tensor: SparseTensor) -> Entries:
    """Returns the entries that differ from an unlisted cell: the missing among zeros, or the observed among missing."""
    return chunk[np.flatnonzero(np.isnan(chunk.values) == (tensor.absent == "zero"))]


def _least_observed(marked: Sequence[Entries], tensor: SparseTensor, comm: Communicator) -> tuple[int, ...]:
    lengths = [span.stop for span in tensor.spans]
    cells = math.prod(map(len, tensor.spans))
    least = []
    for counts, span in zip(total_counts(touched_rows(marked, lengths), lengths, comm), tensor.spans, strict=True):
        own = counts.own[counts.own_rows >= span.start]
        if tensor.absent == "zero":
            least.append(max(cells // len(span) - int(comm.max([own.max(initial=0)])[0]), 0))
        else:
            least.append(-int(comm.max([-own.min(initial=np.iinfo(np.int64).max)])[0]))
    return tuple(least)


def _lacks_fibers(
    marked: Sequence[Entries], tensor: SparseTensor, axis: int, observed: int, comm: Communicator
) -> bool:
    """Returns whether most missing cells lie in empty fibers along an axis, and its other fibers are mostly full.

    Both follow from the gaps, which are the missing cells in fibers that have an observed one. They are counted in a
    sample of the fibers, chosen by a hash of their coordinates.
    """
    length = len(tensor.spans[axis])
    missing = math.prod(map(len, tensor.spans)) - observed
    share = min(_SAMPLE_ENTRIES / (missing if tensor.absent == "zero" else observed), 1.0)
    fibers = [np.zeros(0, np.uint64)]
    for chunk in marked:
        keys = cell_keys(chunk.coords[:axis] + chunk.coords[axis + 1 :])
        fibers.append(keys[uniform(0, keys) < share])
    _, counts = np.unique(np.concatenate(comm.allgather(np.concatenate(fibers))), return_counts=True)
    lacking = counts if tensor.absent == "zero" else np.maximum(length - counts, 0)
    gaps = lacking[lacking < length].sum() / share
    # A fiber's first observed cell says nothing of how full it is.
    other_cells = (observed + gaps) * (length - 1) / length
    return bool(len(counts)) and 2 * gaps < min(missing, other_cells)
