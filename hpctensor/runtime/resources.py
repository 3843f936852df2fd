"""What a run takes before it begins: its files, a back end, and enough memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.choice import make_backend
from hpctensor.backends.memory import free_host_bytes
from hpctensor.backends.tiling import MOST_TILES_IN_HAND
from hpctensor.config import Config
from hpctensor.errors import InputError
from hpctensor.io.checkpoint import read_record
from hpctensor.io.models import is_model, model_paths
from hpctensor.io.outputs import check_outputs, claimed_outputs, remove_leftovers, with_matches
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.grid import rows_of_whole_slabs
from hpctensor.parallel.ownership import cheaper_route
from hpctensor.problem.formulation import structure_of, visits_zeros
from hpctensor.runtime.checkpoints import read_checkpoint, settled_config
from hpctensor.search.replacement import EXTRA_COMPONENTS
from hpctensor.solvers.lbfgs import DEFAULT_MEMORY
from hpctensor.tensor import Dataset, index_type

_WORKING_VECTORS = 10
# The row, its gradient, and both ends of the message that carries either.
_COPIES_OF_A_ROW = 4
_MOST_PROCESSES = 2**16
PLANNING_BYTES_PER_ROW = 48
"""For each row in a process's even share of a mode, whether or not it has entries."""
_SORTING_BYTES_PER_ENTRY = 48


@contextmanager
def claimed_files(
    config: Config, overwrite: bool, restart: bool, comm: Communicator, streaming: bool = False, following: bool = False
) -> Iterator[tuple[Config, dict[str, Any] | None]]:
    """Claims a run's output and checkpoint for the block.

    It yields the keys to run under, and the record of the checkpoint to resume, if any.
    Entering is collective, and leaving is not.
    """
    checkpoints = [config.checkpoint_path] if config.checkpoint_path else []
    if "checkpoint" in config.model_fields_set and config.checkpoint and not checkpoints:
        raise InputError("checkpoint would be ignored, since there is no output. Give checkpoint.path, or an output.")
    outputs = model_paths(config.output, config.tensors) if config.output else []
    # The claim comes first: until then another job may replace the checkpoint.
    with claimed_outputs(outputs + checkpoints, [], True, comm):
        record = None if restart else read_checkpoint(config, comm)
        config = settled_config(config, record, comm, streaming)
        with comm.agreement():
            if comm.is_root:
                if checkpoints and checkpoints[0].resolve() in (output.resolve() for output in outputs):
                    raise InputError(f"{checkpoints[0]} is named twice, as the output and the checkpoint. Rename one.")
                # A stream that follows files passes over those that it wrote, though its patterns may match them.
                follows = following or is_followed(record)
                inputs = config.inputs if follows and _has_run_before(config) else with_matches(config.inputs)
                check_outputs(outputs, inputs, overwrite or record is not None)
                check_outputs(checkpoints, inputs, overwrite=True)
        if restart:
            discard_checkpoint(config, comm)
        yield config, record


def is_followed(record: dict[str, Any] | None) -> bool:
    """Whether a checkpoint is that of a stream that follows files."""
    return record is not None and bool(record.get("stream", {}).get("followed"))


def discard_checkpoint(config: Config, comm: Communicator) -> None:
    if comm.is_root and (path := config.checkpoint_path):
        path.unlink(missing_ok=True)
        remove_leftovers(path)


def _has_run_before(config: Config) -> bool:
    if config.checkpoint_path and config.checkpoint_path.exists():
        with suppress(InputError):
            return "stream" in read_record(config.checkpoint_path)
        return False
    return bool(config.output and is_model(config.output))


def choose_backend(config: Config, threads: int, comm: Communicator) -> Backend:
    """Makes the back end on every process. `auto` will take GPUs once their back end has been run on one."""
    name = "cpu" if config.backend == "auto" else config.backend
    with comm.agreement():
        return make_backend(name, config.dtype, threads, comm.index_on_node)


def check_memory(config: Config, dataset: Dataset, backend: Backend, comm: Communicator) -> None:
    """Refuses on every process a problem that would not fit, before anything as long as a factor is allocated."""
    listed = comm.sum([sum(map(len, tensor.chunks)) for tensor in dataset.tensors]).tolist()
    rows = dict.fromkeys(dataset.labels, 0)
    held = 0
    for tensor, count in zip(dataset.tensors, listed, strict=True):
        lengths = [len(dataset.labels[mode]) for mode in tensor.modes]
        held += count * (entry_bytes(lengths) + np.dtype(float).itemsize * tensor.is_weighted)
        keys = config.tensors[tensor.name]
        all_rows = tensor.absent == "zero" and (bool(keys.given_offsets) or not keys.loss.favours_zero)
        for mode, length in zip(tensor.modes, lengths, strict=True):
            rows[mode] = length if all_rows else min(rows[mode] + count, length)
    structure = structure_of(config, dataset.modes)
    undivided = [rows[f.name] for f in structure.factors if f.is_undivided and f.name in rows and comm.size > 1]
    of_offsets = sum(rows.get(mode, 0) for keys in config.tensors.values() for mode in keys.given_offsets)
    factor_bytes = (sum(rows.values()) + of_offsets - sum(undivided)) * solver_bytes_per_row(config)
    gram_bytes = 8 * config.rank**2 * 4 * len(rows)
    planning_bytes = PLANNING_BYTES_PER_ROW * sum(map(len, dataset.labels.values())) // comm.size

    # On the host the entries are in memory already, and packing frees as much as it takes.
    on_gpu = backend.name == "gpu"
    shared = factor_bytes + 2 * held * on_gpu
    in_hand = backend.tile_entries * min(backend.threads, MOST_TILES_IN_HAND)
    each = gram_bytes + _SORTING_BYTES_PER_ENTRY * min(in_hand, max(listed) // comm.size)
    each += max(undivided, default=0) * solver_bytes_per_row(config)

    def bytes_needed(processes: int) -> int:
        copies = _rows_of_whole_blocks(config, dataset, rows, processes) * _COPIES_OF_A_ROW * widest_row_bytes(config)
        return shared // processes + each + copies

    sharers = comm.allgather(backend.location).count(backend.location)
    free = min(comm.allgather(backend.free_bytes(sharers)))
    host_free = min(comm.allgather(free_host_bytes(comm.size_on_node)))
    if planning_bytes > host_free:
        longest = max(dataset.labels, key=lambda mode: len(dataset.labels[mode]))
        raise InputError(
            f"Mode {longest} has {len(dataset.labels[longest]):,} rows, too many for this machine's memory. "
            "Number its rows without gaps."
        )
    if (needed := bytes_needed(comm.size)) > free:
        units = "GPUs" if on_gpu else "processes with this much memory each"
        enough = ""
        if each < free:
            fewest = max(math.ceil(shared / (free - each)), comm.size + 1)
            counts = [fewest, *(2**power for power in range(fewest.bit_length(), _MOST_PROCESSES.bit_length()))]
            if count := next((count for count in counts if bytes_needed(count) <= free), None):
                enough = f", or run on {count:,} {units}"
        raise InputError(
            f"rank: {config.rank} needs about {_gigabytes(needed)} on each {'GPU' if on_gpu else 'process'}, and "
            f"{_gigabytes(free)} is free. Lower the rank, use dtype: float32{enough}."
        )


def _rows_of_whole_blocks(config: Config, dataset: Dataset, rows: Mapping[str, int], processes: int) -> int:
    """Returns how many rows a process copies, where zeros are sampled or visited and so its block needs them all."""
    with_zeros = [tensor for tensor in dataset.tensors if tensor.absent == "zero"]
    if processes == 1 or not visits_zeros(config, with_zeros):
        return 0
    local = dict.fromkeys(rows, 0)
    for tensor in with_zeros:
        in_block = rows_of_whole_slabs([rows[mode] for mode in tensor.modes], processes)
        for mode, count in zip(tensor.modes, in_block, strict=True):
            local[mode] = min(local[mode] + count, rows[mode])
    return sum(
        rows[mode] if cheaper_route(rows[mode], count * processes, processes) == "allreduce" else count
        for mode, count in local.items()
        if count * processes > rows[mode] + processes
    )


def entry_bytes(shape: Sequence[int]) -> int:
    """While loading, which is when entries take the most room. Values are taken to fit a float32."""
    return 4 + sum(index_type(rows).itemsize for rows in shape)


def widest_row_bytes(config: Config) -> int:
    """Returns the bytes of a row while a replacement tries more components."""
    widest = config.rank if config.starts == 1 else config.rank + EXTRA_COMPONENTS
    return widest * np.dtype(config.dtype).itemsize


def solver_bytes_per_row(config: Config) -> int:
    return (_WORKING_VECTORS + 2 * (config.solver.model_dump()["memory"] or DEFAULT_MEMORY)) * widest_row_bytes(config)


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB of memory"
