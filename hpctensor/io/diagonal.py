"""Makes the diagonal of a tensor missing: the cells in which two axes of one factor have the same row."""

import math
from itertools import combinations

import numpy as np

from hpctensor.backends.memory import free_host_bytes
from hpctensor.errors import InputError
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.spread_array import own_share
from hpctensor.tensor import CHUNK_ENTRIES, Entries, SparseTensor, on_host

# Twice for the packed tiles and the cells that a sampler keeps, and twice more while they are sorted.
_BYTES_PER_AXIS = 16


def leave_out_diagonal(tensor: SparseTensor, comm: Communicator) -> None:
    """Changes the tensor in place. Collective."""
    pairs = [(a, b) for a, b in combinations(range(len(tensor.modes)), 2) if tensor.modes[a] == tensor.modes[b]]
    if not pairs:
        raise InputError(f"tensors.{tensor.name}.diagonal is for a tensor that uses one factor twice. Remove it.")
    chunks = [chunk.map(on_host) for chunk in tensor.chunks]
    kept = [chunk[np.all([chunk.coords[a] != chunk.coords[b] for a, b in pairs], axis=0)] for chunk in chunks]
    if lost := int(comm.sum([sum(map(len, chunks)) - sum(map(len, kept))])[0]):
        tensor.left_out = tensor.left_out | {"cells on the diagonal": lost}
    tensor.chunks = [chunk for chunk in kept if len(chunk)]
    for a, b in pairs if tensor.absent == "zero" else ():
        tensor.chunks += _unknown_cells(tensor, a, b, comm)


def _unknown_cells(tensor: SparseTensor, a: int, b: int, comm: Communicator) -> list[Entries]:
    """This process's share of the cells in which these two axes agree."""
    spans = tensor.spans[:b] + tensor.spans[b + 1 :]
    count = math.prod(map(len, spans))
    with comm.agreement():
        if count * _BYTES_PER_AXIS * (len(tensor.spans) + 1) > comm.size * free_host_bytes(comm.size_on_node):
            raise InputError(
                f"tensors.{tensor.name}.diagonal: the diagonal has {count:,} cells, which is more than there is memory "
                "for. Widen the bins of the other modes, use more nodes, or keep the diagonal."
            )
    chunks = []
    mine = own_share(count, comm)
    for start in mine[::CHUNK_ENTRIES]:
        rows = np.unravel_index(np.arange(start, min(start + CHUNK_ENTRIES, mine.stop)), list(map(len, spans)))
        coords = [index + span.start for index, span in zip(rows, spans, strict=True)]
        coords.insert(b, coords[a])
        chunks.append(Entries(tuple(coords), np.full(len(coords[0]), np.nan, np.float32)).narrowed())
    return chunks
