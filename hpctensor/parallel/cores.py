"""How many threads a process may use."""

import os
import socket

from hpctensor.parallel.communicator import Communicator


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def threads_per_process(comm: Communicator) -> int:
    """The cores that this process may run on, shared among the processes that may run there too."""
    cores = usable_cores()
    host = socket.gethostname()
    rivals = sum(where == host and not cores.isdisjoint(theirs) for where, theirs in comm.allgather((host, cores)))
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(min(len(cores) // rivals, int(limit) if limit.isdecimal() else len(cores)), 1)
