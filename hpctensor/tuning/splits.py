"""Sets a tenth of a tensor's cells aside, zeros and nonzeros alike, and scores a model on them.

A cell's coordinates decide whether it is held out, and never its value.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hpctensor.backends.hashing import cell_keys, derive_key, uniform
from hpctensor.io.cells import distinct_cells
from hpctensor.objective.losses import Loss
from hpctensor.objective.sums import are_enumerated
from hpctensor.parallel.blocks import total_counts, touched_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.spread_array import SpreadArray, own_share
from hpctensor.search.strategy import FEWEST_VALUES, HeldOutBy
from hpctensor.tensor import CHUNK_ENTRIES, Dataset, Entries, SparseTensor

HELD_SHARE = 0.1

# Of cells, where zeros are sampled. A tenth of them is held out, which tells their mean loss to within 1%.
_FEWEST_DRAWS = 2**17


@dataclass(frozen=True)
class HeldOut:
    cells: Entries
    """This process's share of them, each once."""
    count: int
    zero_weight: float
    """Where the zeros are too many to list a tenth, how much each one left in counts for those not listed."""
    by: HeldOutBy
    units: np.ndarray
    """For each of the cells, a key that it shares with those that were held out with it."""


def split(
    dataset: Dataset, losses: Sequence[Loss], along: Mapping[str, tuple[int, ...]], seed: int, comm: Communicator
) -> tuple[Dataset, list[HeldOut]]:
    """A copy of the dataset in which some cells are missing, and those cells. Collective.

    Only the tensors in `along` lose any.
    """
    tensors = [replace(tensor, chunks=[chunk.on_host() for chunk in tensor.chunks]) for tensor in dataset.tensors]
    held = [
        hold_out(
            tensor,
            [len(dataset.labels[mode]) for mode in tensor.modes],
            loss,
            along.get(tensor.name),
            derive_key(seed, t, 1, 1),
            comm,
        )
        for t, (tensor, loss) in enumerate(zip(tensors, losses, strict=True))
    ]
    return replace(dataset, tensors=tensors), held


def hold_out(
    tensor: SparseTensor, shape: Sequence[int], loss: Loss, along: tuple[int, ...] | None, key: int, comm: Communicator
) -> HeldOut:
    """Makes the cells missing in `tensor`. They do not depend on the number of processes. Collective."""
    listed = int(comm.sum([sum(map(len, tensor.chunks))])[0])
    cells = math.prod(map(len, tensor.spans))
    # Held zeros have to be listed. Where they are too many, some are drawn from the rows that have entries.
    is_sampled = tensor.absent == "zero" and not are_enumerated(cells - listed, listed)
    rows: Sequence[np.ndarray | SpreadArray] = []
    if is_sampled:
        rows = [counts.nonzero() for counts in total_counts(touched_rows(tensor.chunks, shape), shape, comm)]
    elif tensor.absent == "zero":
        rows = [np.arange(span.start, span.stop) for span in tensor.spans]
    chosen = [Entries((np.zeros(0, np.uint16),) * len(shape), np.zeros(0, np.float32))]
    if listed < FEWEST_VALUES or along is None:
        return HeldOut(chosen[0], 0, 0.0, "cells", np.zeros(0, np.uint64))
    # A fiber's zeros can be held out only where all are listed.
    along = () if is_sampled else along

    def is_held(cells: Entries) -> np.ndarray:
        return uniform(key, _unit_keys(cells, tensor.modes, along)) < HELD_SHARE

    for n, chunk in enumerate(tensor.chunks):
        chunk = chunk[:]
        is_chosen = is_held(chunk)
        tensor.chunks[n] = chunk[~is_chosen]
        chosen.append(chunk[is_chosen])
    if tensor.absent == "zero":
        # A power of two, so that it hardly depends on how a cell's repeats fall among the processes.
        draws = max(2 ** listed.bit_length(), _FEWEST_DRAWS) if is_sampled else None
        zeros = [each[is_held(each)].narrowed() for each in zeros_of(rows, draws, key, comm)]
        # They add nothing to a listed cell's value, nor to its weight.
        chosen += [replace(each, weights=each.values) for each in zeros] if tensor.is_weighted else zeros
    held = Entries.join([chosen[0], *filter(None, distinct_cells(chosen, shape, comm))])
    if held.weights is not None:
        held = replace(held, weights=np.where(held.weights > 0, held.weights, 1.0))

    # What the loss does not admit goes back, for the fit to refuse.
    is_usable = ~np.isnan(held.values) & loss.admits(held.values)
    left = held.with_values(np.where(is_usable, np.nan, held.values))
    left = left if tensor.absent == "zero" else left[~is_usable]
    tensor.chunks += [left[at : at + CHUNK_ENTRIES].narrowed() for at in range(0, len(left), CHUNK_ENTRIES)]
    count, nonzeros = comm.sum([is_usable.sum(), np.count_nonzero(is_usable & ~held.are_plain_zeros())]).tolist()
    found = (count - nonzeros) / (cells - listed) if is_sampled else HELD_SHARE
    held = held[is_usable].narrowed()
    by: HeldOutBy = "cells" if not along else "rows" if len(along) == len(shape) - 1 else "fibers"
    return HeldOut(held, count, max(HELD_SHARE - found, 0) / (1 - found), by, _unit_keys(held, tensor.modes, along))


def cell_hash(coords: Sequence[np.ndarray], key: int) -> np.ndarray:
    """A number in [0, 1) for each cell."""
    return uniform(key, cell_keys(coords))


def _unit_keys(cells: Entries, modes: Sequence[str], along: Sequence[int]) -> np.ndarray:
    """Returns a key for each cell that ignores the axes `along`, and the order of the axes that share a mode.

    The model is symmetric in those, so a cell's mirror image would give it away.
    """
    by_mode: dict[str, list[np.ndarray]] = {}
    for axis, (mode, index) in enumerate(zip(modes, cells.coords, strict=True)):
        if axis not in along:
            by_mode.setdefault(mode, []).append(index)
    return cell_keys([index for own in by_mode.values() for index in (own if len(own) == 1 else np.sort(own, axis=0))])


def zeros_of(
    rows: Sequence[np.ndarray | SpreadArray], draws: int | None, key: int, comm: Communicator
) -> Iterator[Entries]:
    """This process's share of all the cells that the rows make, or of so many drawn at random. Collective."""
    lengths = list(map(len, rows))
    total = draws or math.prod(lengths)
    share = own_share(total, comm)
    for start in range(share.start, share.start + math.ceil(total / comm.size), CHUNK_ENTRIES):
        numbers = np.arange(start, min(start + CHUNK_ENTRIES, share.stop))
        places = (
            [(uniform(derive_key(key, n), numbers) * length).astype(np.int64) for n, length in enumerate(lengths)]
            if draws
            else np.unravel_index(numbers, lengths)
        )
        coords = tuple(own.take(place) for own, place in zip(rows, places, strict=True))
        yield Entries(coords, np.zeros(len(numbers), np.float32))
