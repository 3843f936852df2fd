"""The memory, traffic and time of a job that has not been run."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from hpctensor.config import Config
from hpctensor.fitting.problem import placement_of, structure_of
from hpctensor.fitting.resources import PLANNING_BYTES_PER_ROW, entry_bytes, solver_bytes_per_row
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.forecast import forecast
from hpctensor.tensor import Dataset

_SMALL_REDUCTIONS = 4
_PROGRAM_BYTES = 260e6
# Measured on one core of an AMD EPYC (Zen 5), for least squares.
_SECONDS_PER_ENTRY_AND_COMPONENT, _SECONDS_PER_UNKNOWN = 0.25e-9, 25e-9


@dataclass(frozen=True)
class Network:
    latency: float
    """Seconds for each message."""
    bandwidth: float
    """Bytes a second, for each process."""


def estimate_job(
    config: Config, dataset: Dataset, processes: int, network: Network, comm: Communicator
) -> dict[str, Any]:
    """Plain data that JSON can hold. An iteration is one of L-BFGS, with one gradient. Collective."""
    placement = placement_of(config, structure_of(config, dataset.modes), dataset)
    row_bytes = config.rank * np.dtype(config.dtype).itemsize
    loads, factors = forecast(placement, processes, comm)
    owned, local, sent = (
        np.sum([getattr(f, part) for f in factors.values()], axis=0) for part in ("owned", "local", "rows_sent")
    )
    entries = np.sum([load.ravel() for load in loads], axis=0)
    held = np.sum(
        [load.ravel() * entry_bytes(placement.shape(t)) for load, t in zip(loads, placement.tensors, strict=True)],
        axis=0,
    )
    memory = held * (1 + placement.visit_zeros) + owned * solver_bytes_per_row(config) + 4 * local * row_bytes
    memory = memory + PLANNING_BYTES_PER_ROW * sum(placement.lengths.values()) + _PROGRAM_BYTES

    # A collective takes log2(processes) messages; point to point, each link carries one each way.
    collectives = _SMALL_REDUCTIONS + 2 * any(factor.route == "allreduce" for factor in factors.values())
    links = np.unique(np.concatenate([factor.links for factor in factors.values()]))
    messages = collectives * math.ceil(math.log2(processes)) + np.bincount(
        np.concatenate(np.divmod(links, processes)), minlength=processes
    )
    seconds = {
        "computing": config.rank * (_SECONDS_PER_ENTRY_AND_COMPONENT * entries + _SECONDS_PER_UNKNOWN * owned).max(),
        "communicating": (network.latency * messages + sent * row_bytes / network.bandwidth).max(),
    }
    return {
        "processes": processes,
        "tensors": {
            tensor.name: {"grid": list(load.shape[: len(tensor.modes)]), "imbalance": float(load.max() / load.mean())}
            for tensor, load in zip(dataset.tensors, loads, strict=True)
        },
        "exchange": {mode: factors[mode].route for mode in dataset.labels},
        "memory_per_process": int(memory.max()),
        "rows_per_gradient": int(sent.sum()),
        "bytes_per_gradient": int(sent.sum()) * row_bytes,
        "messages_per_iteration": int(messages.sum()),
        "network": asdict(network),
        "seconds_per_iteration": {phase: float(time) for phase, time in seconds.items()},
    }
