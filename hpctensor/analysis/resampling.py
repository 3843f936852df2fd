"""Cuts a tensor into two random halves, each of which has its patterns and noise of its own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import binom

from hpctensor.io.cells import distinct_cells
from hpctensor.objective.losses import Loss
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries, SparseTensor
from hpctensor.tuning.splits import cell_hash, zeros_of

# A zero that is to be missing has to be listed, which pays only where zeros are few.
_CELLS_PER_ENTRY, _CELLS_ALWAYS_LISTED = 4, 10**6


def half_of(
    tensor: SparseTensor, shape: Sequence[int], loss: Loss, key: int, side: bool, comm: Communicator
) -> SparseTensor:
    """One of the two halves that a key gives. They do not depend on the number of processes. Collective.

    The other half's cells become missing. Where they are too many to list, they become zero and the values that are
    left are doubled. Counts are then shared out event by event.
    """
    chunks = [chunk.on_host() for chunk in tensor.chunks]
    if tensor.absent == "missing":
        return replace(tensor, chunks=_narrowed(chunk[_is_in(chunk, key, side)] for chunk in chunks))
    cells = list(filter(None, distinct_cells(chunks, shape, comm)))
    may_double = bool(loss.admits(np.array([2.0]))[0])
    are_counts = loss.counts_events and may_double
    most = max(_CELLS_PER_ENTRY * comm.sum([sum(map(len, cells))])[0], 0 if are_counts else _CELLS_ALWAYS_LISTED)
    if math.prod(map(len, tensor.spans)) <= most:
        zeros = zeros_of([np.arange(span.start, span.stop) for span in tensor.spans], None, key, comm)
        others = (Entries(each.coords, each.values + np.nan)[~_is_in(each, key, side)] for each in zeros)
        return replace(tensor, chunks=_narrowed(each[_is_in(each, key, side)] for each in cells) + _narrowed(others))
    halves = (each.with_values(_thinned(each, key, side, are_counts) * (1 + may_double)) for each in cells)
    return replace(tensor, chunks=_narrowed(each[~each.are_plain_zeros()] for each in halves))


def _is_in(cells: Entries, key: int, side: bool) -> np.ndarray:
    return (cell_hash(cells.coords, key) < 0.5) == side


def _thinned(cells: Entries, key: int, side: bool, are_counts: bool) -> np.ndarray:
    """Binomial thinning makes two independent Poisson counts of one. Any other value goes to one side whole."""
    values = cells.values * _is_in(cells, key, side)
    several = cells[is_count := are_counts & (cells.values > 1) & (cells.values % 1 == 0)]
    drawn = binom.ppf(np.maximum(cell_hash(several.coords, key), 1e-300), several.values, 0.5)
    values[is_count] = drawn if side else several.values - drawn
    return values


def _narrowed(chunks: Iterator[Entries]) -> list[Entries]:
    return [chunk.narrowed() for chunk in chunks if len(chunk)]
