"""How to fill a number of nodes: with many processes, or with fewer that have threads."""

from dataclasses import dataclass
from typing import Any

from hpctensor.cluster.plan import Network, estimate_job
from hpctensor.config import Config
from hpctensor.errors import InputError
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Dataset

# A process should stay within one memory domain, which on today's largest nodes has about so many cores.
_MOST_THREADS = 16


@dataclass(frozen=True)
class Cluster:
    """The nodes that a job is planned for."""

    cores: int
    """Of one node."""
    latency: float
    """Seconds for each message."""
    node_bandwidth: float
    """Bytes a second, which a node's processes share."""
    process_bandwidth: float | None = None
    """What each process gets, if that is known."""

    def network(self, processes_on_node: int) -> Network:
        return Network(self.latency, self.process_bandwidth or self.node_bandwidth / processes_on_node)


def plan_job(
    config: Config, dataset: Dataset, cluster: Cluster, nodes: int | None, processes: int | None, comm: Communicator
) -> dict[str, Any]:
    """Returns the estimate for a job, as plain data. Collective.

    With `processes` alone, each has one core and they fill the nodes. With `nodes` alone, it tries numbers of threads
    that double, returns the estimate for the quickest, and lists them all under `layouts`.
    """
    if nodes is None:
        assert processes is not None
        return estimate_job(config, dataset, processes, cluster.network(min(processes, cluster.cores)), comm)
    if processes and (processes % nodes or processes > nodes * cluster.cores):
        raise InputError(
            f"{processes:,} processes cannot be shared evenly among {nodes:,} nodes of {cluster.cores} cores. "
            "Give a multiple of the nodes, with at most one for each core."
        )
    estimates: list[dict[str, Any]] = []
    for on_node in [processes // nodes] if processes else _processes_to_try(cluster.cores):
        threads = cluster.cores // on_node
        estimate = estimate_job(config, dataset, nodes * on_node, cluster.network(on_node), comm, threads)
        estimates.append(estimate | {"nodes": nodes, "processes_per_node": on_node})
    layouts = [
        {
            "processes_per_node": each["processes_per_node"],
            "threads": each["threads"],
            "seconds_per_iteration": sum(each["seconds_per_iteration"].values()),
            "memory_per_node": each["processes_per_node"] * each["memory_per_process"],
        }
        for each in estimates
    ]
    quickest = min(range(len(layouts)), key=lambda n: layouts[n]["seconds_per_iteration"])
    return estimates[quickest] | {"layouts": layouts}


def _processes_to_try(cores: int) -> list[int]:
    """Returns numbers of processes for a node that leave no core idle, each with at least twice the last's threads."""
    threads = [1]
    for count in range(2, min(cores, _MOST_THREADS) + 1):
        if cores % count == 0 and count >= 2 * threads[-1]:
            threads.append(count)
    return [cores // count for count in threads]
