"""What passes between the host and the stand-in device."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from traceback import walk_stack
from typing import NamedTuple

_OPEN = []


class Event(NamedTuple):
    bytes: int
    where: str
    """The package's innermost lines that led to a transfer or a wait."""
    kernel: str
    """The name of a raw kernel that was launched."""


@dataclass
class Counts:
    reads: list[Event] = field(default_factory=list)
    """Each makes the host wait for the device, as do those that CuPy makes for itself."""
    uploads: list[Event] = field(default_factory=list)
    launches: list[Event] = field(default_factory=list)
    """One for each call that does work on the device, however many kernels CuPy takes for it."""
    waits: list[Event] = field(default_factory=list)
    """Synchronisations that read nothing."""


@contextmanager
def counting():
    """Gives the counts of a block, which grow as it runs. Blocks may nest."""
    _OPEN.append(counts := Counts())
    try:
        yield counts
    finally:
        _OPEN.pop()


def record(kind, size=0, kernel=""):
    if not _OPEN:
        return
    frames = ((frame.f_globals.get("__name__", ""), line) for frame, line in walk_stack(sys._getframe()))
    lines = (f"{module}:{line}" for module, line in frames if module.startswith("hpctensor."))
    where = " < ".join(islice(lines, 3)) if kind != "launches" else ""
    for counts in _OPEN:
        getattr(counts, kind).append(Event(size, where, kernel))
