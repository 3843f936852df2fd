"""Finds the files under a pattern that are new, or have changed, and whose writers have finished. Local."""

import math
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from hpctensor.errors import InputError
from hpctensor.io.files import compression_of, find_files, format_of, reading
from hpctensor.io.labels import natural_order

QUIET_SECONDS = 1.0
# For text whose last line has no end: its writer may be on another machine, and between two writes.
QUIET_SECONDS_IN_MID_LINE = 10.0
PATIENCE_SECONDS = 60.0

_DRAFT_ENDINGS = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".swp", "~")


class Stamp(NamedTuple):
    size: int
    modified: int


class Watcher:
    def __init__(self, patterns: list[Path], own_files: list[Path], notify: Callable[[str], None]) -> None:
        self._patterns, self._own_files, self._notify = patterns, own_files, notify
        self._blocker, self._blocked_since = "", 0.0
        self._seen: dict[str, tuple[Stamp, float]] = {}
        """Each file that waits, and since when it has been as it is."""

    @property
    def is_waiting(self) -> bool:
        return bool(self._seen)

    def ready(self, taken: dict[str, Stamp]) -> list[tuple[str, Stamp]]:
        """In natural order. A file that is not ready holds back those after it, which could close its slices."""
        now, found = time.monotonic(), self._stamps()
        self._seen = {
            name: self._seen[name] if name in self._seen and self._seen[name][0] == stamp else (stamp, now)
            for name, stamp in found.items()
            if taken.get(name) != stamp
        }
        quiet = {name for name, (_, since) in self._seen.items() if now - since >= _seconds_to_wait(Path(name))}
        finished = quiet - _open_for_writing() if quiet else quiet
        names = natural_order(self._seen)
        waits = np.array([name not in finished and name not in taken for name in names] + [True])
        self._watch_blocker(names[waits.argmax()] if waits[:-1].any() else "", now)
        return [(name, self._seen[name][0]) for name in names[: waits.argmax()] if name in finished]

    def _watch_blocker(self, name: str, now: float) -> None:
        if name != self._blocker:
            self._blocker, self._blocked_since = name, now
        elif name and now - self._blocked_since >= PATIENCE_SECONDS:
            self._blocked_since = math.inf
            self._notify(f"{name} is still being written. It and the files after it wait until it is closed.")

    def _stamps(self) -> dict[str, Stamp]:
        stamps = {}
        for pattern in self._patterns:
            with suppress(InputError):
                for path in find_files([pattern]):
                    if not path.name.lower().endswith(_DRAFT_ENDINGS) and path not in self._own_files:
                        with suppress(OSError):
                            status = path.stat()
                            stamps[str(path)] = Stamp(status.st_size, status.st_mtime_ns)
        return stamps


def checksum(path: Path, size: int) -> int:
    """Of the first `size` bytes."""
    total = 0
    with reading(path), path.open("rb") as file:
        while data := file.read(min(size - file.tell(), 2**22)):
            total = zlib.crc32(data, total)
    return total


def _seconds_to_wait(path: Path) -> float:
    if compression_of(path) or format_of(path) not in (None, "csv", "tns"):
        return QUIET_SECONDS
    with suppress(OSError), path.open("rb") as file:
        file.seek(-1, 2)
        if file.read(1) == b"\n":
            return QUIET_SECONDS
    return QUIET_SECONDS_IN_MID_LINE


def _open_for_writing() -> set[str]:
    """By any process on this machine that the user may look at."""
    names = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            names |= {file.path for file in process.open_files() if getattr(file, "mode", "r") != "r"}
    return names
