"""How much more of the host's memory a process may take."""

import resource
from contextlib import suppress
from pathlib import Path

import psutil


def free_host_bytes(sharers: int) -> int:
    """Its share of what is free on the node, within its own limits and those of its batch job or container."""
    used = psutil.Process().memory_info()
    room = [psutil.virtual_memory().available // sharers, *(limit // sharers - used.rss for limit in _group_limits())]
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", used.rss))):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room.append(limit - taken)
    return max(min(room), 0)


def _group_limits() -> list[int]:
    """The limits of the version 2 control groups that the process is in."""
    limits = []
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for path in (Path("/sys/fs/cgroup", level, "memory.max") for level in (group, *group.parents)):
            with suppress(OSError, ValueError):
                limits.append(int(path.read_text()))
    return limits
