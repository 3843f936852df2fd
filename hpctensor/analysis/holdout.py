"""Sets a tenth of a tensor's cells aside, zeros and nonzeros alike. A cell's coordinates decide, never its value."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hpctensor.backends.hashing import cell_keys, derive_key, uniform
from hpctensor.errors import InputError
from hpctensor.io.cells import distinct_cells
from hpctensor.objective.loss import Loss
from hpctensor.parallel.blocks import count_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import CHUNK_ENTRIES, Entries, SparseTensor

HELD_SHARE = 0.1

_FEWEST_HELD = 10
# Held zeros have to be listed, so all of them are found only where they are not many more than the nonzeros.
_CELLS_ALWAYS_SEARCHED = 2_000_000
_CELLS_SEARCHED_PER_ENTRY = 10
_FEWEST_DRAWS = 2**20


@dataclass(frozen=True)
class HeldOut:
    cells: Entries
    """This process's share of them, each once."""
    count: int
    stand_in: float
    """Where the zeros are too many to list a tenth, how much each one left in counts for those not listed."""


def hold_out(tensor: SparseTensor, shape: Sequence[int], loss: Loss, key: int, comm: Communicator) -> HeldOut:
    """Makes the cells missing in `tensor`. They do not depend on the number of processes. Collective."""
    rows = [np.flatnonzero(comm.sum(counts)) for counts in count_rows(tensor.chunks, shape)]
    listed, cells = int(comm.sum([sum(map(len, tensor.chunks))])[0]), math.prod(map(len, rows))
    is_sampled = tensor.absent == "zero" and cells > max(_CELLS_ALWAYS_SEARCHED, _CELLS_SEARCHED_PER_ENTRY * listed)
    chosen = [Entries((np.zeros(0, np.uint16),) * len(shape), np.zeros(0, np.float32))]
    for n, chunk in enumerate(tensor.chunks):
        is_held = _is_held(chunk.coords, key)
        tensor.chunks[n] = chunk[~is_held]
        chosen.append(chunk[is_held])
    if tensor.absent == "zero":
        # A power of two, so that it hardly depends on how a cell's repeats fall among the processes.
        draws = max(2 ** listed.bit_length(), _FEWEST_DRAWS) if is_sampled else None
        chosen += [zeros[_is_held(zeros.coords, key)].narrowed() for zeros in _zeros(rows, draws, key, comm)]
    held = Entries.join([chosen[0], *filter(None, distinct_cells(chosen, shape, comm))])

    # What the loss does not admit goes back, for the fit to refuse.
    is_usable = ~np.isnan(held.values) & loss.admits(held.values)
    left = Entries(held.coords, np.where(is_usable, np.nan, held.values))
    left = left if tensor.absent == "zero" else left[~is_usable]
    tensor.chunks += [left[at : at + CHUNK_ENTRIES].narrowed() for at in range(0, len(left), CHUNK_ENTRIES)]
    count, nonzeros = comm.sum([is_usable.sum(), np.count_nonzero(held.values[is_usable])]).tolist()
    if listed * HELD_SHARE < _FEWEST_HELD:
        raise InputError(f"Tensor {tensor.name} has only {listed} values, too few to hold some out. Bring more data.")
    found = (count - nonzeros) / (cells - listed) if is_sampled else HELD_SHARE
    return HeldOut(held[is_usable].narrowed(), count, max(HELD_SHARE - found, 0) / (1 - found))


def lottery(coords: Sequence[np.ndarray], key: int) -> np.ndarray:
    """A number in [0, 1) for each cell."""
    return uniform(key, cell_keys(coords))


def _is_held(coords: Sequence[np.ndarray], key: int) -> np.ndarray:
    return lottery(coords, key) < HELD_SHARE


def _zeros(rows: list[np.ndarray], draws: int | None, key: int, comm: Communicator) -> Iterator[Entries]:
    """This process's share of all the cells that the rows make, or of so many drawn at random."""
    lengths = list(map(len, rows))
    total = draws or math.prod(lengths)
    first, stop = (total * process // comm.size for process in (comm.index, comm.index + 1))
    for start in range(first, stop, CHUNK_ENTRIES):
        numbers = np.arange(start, min(start + CHUNK_ENTRIES, stop))
        places = (
            [(uniform(derive_key(key, n), numbers) * length).astype(np.int64) for n, length in enumerate(lengths)]
            if draws
            else np.unravel_index(numbers, lengths)
        )
        yield Entries(tuple(map(np.take, rows, places)), np.zeros(len(numbers), np.float32))
