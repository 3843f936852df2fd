"""Signals and time limits that ask a run to stop, and when it saves a checkpoint.

Commands listen for signals before the numerical libraries load, so this module imports none of them.
"""

import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from hpctensor.errors import InputError, Interrupted

if TYPE_CHECKING:
    from hpctensor.config import Config
    from hpctensor.parallel.communicator import Communicator

BATCH_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)

# Left for writing the checkpoint, out of the time that a Slurm job has left at the start.
_SLURM_MARGIN_SHARE, _SLURM_MARGIN_SECONDS = 0.1, 120
# The next checkpoint may hold more, and meet a busier file system.
_MARGIN_IN_CHECKPOINTS = 2
_SQUEUE_SECONDS = 10


class StopRequests:
    """What this process has been told. Processes hear at different times, so they must agree before acting."""

    def __init__(self) -> None:
        self.cause: str | None = None
        self.began = time.time()

    @contextmanager
    def listening(self, *signals: signal.Signals) -> Iterator[None]:
        # Python lets only the main thread have handlers.
        allowed = signals if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._hear) for number in allowed}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _hear(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.cause == "Ctrl-C":
            raise KeyboardInterrupt
        self.cause = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name


class Supervision:
    """Decides, for all the processes at once, when to save a checkpoint and when to stop."""

    def __init__(self, config: "Config", stops: StopRequests, comm: "Communicator") -> None:
        self._path = config.checkpoint_path
        self._stops = stops
        self._comm = comm
        self._every = config.checkpoint.every if config.checkpoint else math.inf
        # One clock decides, so a job of any size asks Slurm once.
        self._end, self._least_margin = _time_limit(config.time_limit if comm.is_root else math.inf, stops.began)
        self._last_saved = self._last_asked = time.time()
        self._seconds_to_save = 0.0

    def after_iteration(self, save: Callable[[Path], None]) -> bool:
        """Does what `check` does. It makes no collective call if the iteration's last reduction carried no request."""
        comm = self._comm
        is_quiet = comm.size > 1 and comm.watched == self._has_request and comm.flag is False
        comm.watched = self._has_request
        comm.flag = None
        if not is_quiet:
            return self.check(save)
        self._last_asked = time.time()
        return False

    def check(self, save: Callable[[Path], None], is_due: bool = False) -> bool:
        """Raises `Interrupted` after saving. With nowhere to save, returns whether to wind up instead. Collective."""
        now = time.time()
        cause = self._cause_to_stop(now)
        stop, due = self._comm.max([int(cause is not None), int(is_due or now - self._last_saved >= self._every)])
        if self._path and stop:
            save(self._path)
            cause = next(filter(None, self._comm.allgather(cause)))
            raise Interrupted(f"Stopped by {cause}. The same command goes on from {self._path}.")
        if self._path and due:
            try:
                save(self._path)
            except InputError as error:
                if self._comm.is_root:
                    print(f"hpctensor: {error} The fit goes on.", file=sys.stderr, flush=True)
            self._last_saved = time.time()
            self._seconds_to_save = self._last_saved - now
        self._last_asked = time.time()
        return bool(stop)

    def _has_request(self) -> bool:
        now = time.time()
        is_due = self._path is not None and now - self._last_saved >= self._every
        return is_due or self._cause_to_stop(now) is not None

    def _cause_to_stop(self, now: float) -> str | None:
        """The time is out if another iteration like the last would not leave enough for a checkpoint."""
        margin = max(self._least_margin, _MARGIN_IN_CHECKPOINTS * self._seconds_to_save)
        is_out_of_time = now + (now - self._last_asked) + margin >= self._end
        return self._stops.cause or ("the time limit" if is_out_of_time else None)


def _time_limit(time_limit: float | str, began: float) -> tuple[float, float]:
    """Returns when a limit in seconds runs out, or for `auto` the Slurm job; and the least to leave before that."""
    if not isinstance(time_limit, str):
        return began + time_limit, 0
    end = _slurm_job_end()
    if end <= began:
        return math.inf, 0
    return end, min(_SLURM_MARGIN_SHARE * (end - began), _SLURM_MARGIN_SECONDS)


def _slurm_job_end() -> float:
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():
        return int(end)
    # One task of an array has the whole array's id, under which squeue would list them all.
    array_task = [os.environ.get(name, "") for name in ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")]
    job = "_".join(array_task) if all(array_task) else os.environ.get("SLURM_JOB_ID")
    return _ask_squeue(job) if job else math.inf


@cache
def _ask_squeue(job: str) -> float:
    """When the job ends, which Slurm before 23.02 does not put in the environment."""
    answer = ""
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["squeue", "--noheader", f"--jobs={job}", "--format=%L"]
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_SQUEUE_SECONDS).stdout.strip()
    if left := re.match(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", answer):
        days, hours, minutes, seconds = map(int, left.groups("0"))
        return time.time() + ((24 * days + hours) * 60 + minutes) * 60 + seconds
    if answer != "UNLIMITED":
        print(
            f"hpctensor: time_limit: auto cannot tell when Slurm job {job} ends, since squeue does not say. "
            "Set time_limit, or have Slurm warn the run with --signal=USR1@180.",
            file=sys.stderr,
            flush=True,
        )
    return math.inf
