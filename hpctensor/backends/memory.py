"""The host's memory: how much more a process may take, and large arrays that are used again."""

import ctypes
import resource
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

_CACHE_LINE = 64
_BYTES_WORTH_KEEPING, _MOST_KEPT = 2**20, 4


class Recycler:
    """Keeps the memory of the last few large arrays that were dropped: fresh pages cost more than a pass over them."""

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=_MOST_KEPT)

    def take(self, size: int) -> np.ndarray:
        """So many bytes, aligned so that no vector load straddles two cache lines."""
        if size < _BYTES_WORTH_KEEPING:
            return _aligned(size)
        block = self._find(size)
        # Views refer to this array, and not to the block, so it is dropped only with the last of them.
        lent = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lent, _give_back, weakref.ref(self._spare), block).atexit = False
        return lent

    def _find(self, size: int) -> np.ndarray:
        """One thread at a time has each block, since a deque's ends need no lock."""
        with suppress(IndexError):
            for _ in range(len(self._spare)):
                if len(block := self._spare.pop()) == size:
                    return block
                self._spare.appendleft(block)
            # The oldest makes room, so that the peak does not rise.
            self._spare.popleft()
        return _aligned(size)


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % _CACHE_LINE
    return memory[start : start + size]


def _give_back(spare: "weakref.ref[deque[np.ndarray]]", block: np.ndarray) -> None:
    if (blocks := spare()) is not None:
        blocks.append(block)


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
