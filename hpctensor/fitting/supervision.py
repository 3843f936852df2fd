"""Decides, for all the processes at once, when to save a checkpoint and when to stop."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from hpctensor.config import Config
from hpctensor.errors import InputError, Interrupted
from hpctensor.fitting.interruptions import StopRequests
from hpctensor.parallel.communicator import Communicator


class Supervision:
    def __init__(self, config: Config, stops: StopRequests, comm: Communicator) -> None:
        self._path, self._stops, self._comm = config.checkpoint_path, stops, comm
        self._every = config.checkpoint.every if config.checkpoint else float("inf")
        self._deadline = stops.deadline(config.time_limit)
        self._last_saved = self._last_asked = time.time()

    def check(self, save: Callable[[Path], None], is_due: bool = False) -> bool:
        """Raises `Interrupted` after saving. With nowhere to save, returns whether to wind up instead. Collective."""
        now = time.time()
        out_of_time = now + (now - self._last_asked) >= self._deadline
        cause = self._stops.cause or ("the time limit" if out_of_time else None)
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
        self._last_asked = time.time()
        return bool(stop)
