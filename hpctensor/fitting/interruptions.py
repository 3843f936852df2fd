"""Signals and time limits that ask a fit to stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

BATCH_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)

# Left for writing the checkpoint, out of the time that a Slurm job has left at the start.
_SLURM_MARGIN_SHARE, _SLURM_MARGIN_SECONDS = 0.1, 120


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

    def deadline(self, time_limit: float | str) -> float:
        """A limit in seconds, or `auto` for the end of the Slurm job, as a time on the clock."""
        if not isinstance(time_limit, str):
            return self.began + time_limit
        end = os.environ.get("SLURM_JOB_END_TIME", "")
        if not end.isdecimal() or int(end) <= self.began:
            return float("inf")
        return int(end) - min(_SLURM_MARGIN_SHARE * (int(end) - self.began), _SLURM_MARGIN_SECONDS)

    def _hear(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.cause == "Ctrl-C":
            raise KeyboardInterrupt
        self.cause = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
