"""Streams, as Python users meet them."""

import math
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from pydantic import TypeAdapter, ValidationError
from threadpoolctl import ThreadpoolController

from hpctensor.config.fields import Duration
from hpctensor.config.request import load_stream_config
from hpctensor.errors import InputError
from hpctensor.fitting.driver import Observer
from hpctensor.fitting.resources import choose_backend, claimed_files
from hpctensor.fitting.supervision import BATCH_SIGNALS, StopRequests
from hpctensor.model import Model
from hpctensor.parallel.communicator import job_of, threads_per_process
from hpctensor.streaming.checkpoint import load_state, save_state
from hpctensor.streaming.result import stream_result
from hpctensor.streaming.run import Listener, run_stream
from hpctensor.streaming.sources.memory import slice_from_memory
from hpctensor.streaming.tracker import Report, Tracker


def stream(
    source: Any,
    rank: int | None = None,
    *,
    follow: bool = False,
    idle: str | float | None = None,
    on_slice: Callable[[Report], None] | None = None,
    comm: Any = None,
    overwrite: bool = False,
    restart: bool = False,
    progress: Observer | None = None,
    **settings: Any,
) -> Model:
    """Does what `hpctensor stream` does. It takes what `fit` takes, and the keys under `stream`.

    Args:
        follow: whether to take new files as they appear, until stopped.
        idle: follow, and finish once no file has come for so many seconds, or for a duration such as "10min".
        on_slice: called on every process with each slice's report.
    """
    job = job_of(comm)
    with job.abort_on_fault():
        config, stops = (
            load_stream_config(source, settings if rank is None else {"rank": rank, **settings}, job),
            StopRequests(),
        )
        listener = Listener(progress or _ignore, on_slice or _ignore, warnings.warn if job.is_root else _ignore)
        with stops.listening(*(BATCH_SIGNALS if config.checkpoint_path else ())):
            content = run_stream(config, seconds_to_follow(follow, idle), overwrite, restart, stops, job, listener)
        return Model(content, job)


class Stream:
    """A model that is updated one slice at a time. Under MPI, every process must make each call.

    It takes a configuration, or none, and keys as `stream` does. The streamed mode is "time" unless `mode` is given.
    If the checkpoint that `save` writes exists, it goes on from there, unless `restart` is true.
    """

    def __init__(
        self, source: Any = None, rank: int | None = None, *, comm: Any = None, restart: bool = False, **settings: Any
    ) -> None:
        self._comm = job_of(comm)
        self._threads = ThreadpoolController()
        with self._comm.abort_on_fault(), ExitStack() as claim:
            source = {"tensors": {"x": {}}} if source is None else source
            if isinstance(source, Mapping) and "stream" not in {*source, *settings}:
                settings = {"mode": "time", **settings}
            config = load_stream_config(source, settings if rank is None else {"rank": rank, **settings}, self._comm)
            backend = choose_backend(config, threads_per_process(self._comm), self._comm)
            self._tracker = Tracker(config, backend, StopRequests(), self._comm, _ignore)
            record = claim.enter_context(
                claimed_files(config, True, restart, self._comm, streaming=True, following=True)
            )
            if record and config.checkpoint_path:
                self._tracker.thaw(load_state(config.checkpoint_path, record, self._comm)["tracker"])
            else:
                self._tracker.open_saved()
            weakref.finalize(self, claim.pop_all().close)

    def __len__(self) -> int:
        """The slices taken so far."""
        return len(self._tracker.log) + len(self._tracker.waiting)

    def update(self, data: Any, label: Any = None) -> Report | None:
        """Takes the next slice, and returns its report, or None while the warm-up waits for more.

        Args:
            data: an array, a `Share` or a table; or for coupled tensors, a mapping from their names to such.
            label: by default, the table's own, or the slice's number.

        Raises:
            InputError: for a slice that cannot be taken, which leaves the model as it was.
        """
        with self._comm.abort_on_fault(), self._threads.limit(limits=1, user_api="blas"):
            tracker = self._tracker
            known = dict(tracker.book.labels), dict(tracker.outlines)
            try:
                tracker.screen(piece := slice_from_memory(data, label, tracker))
            except InputError:
                tracker.book.labels, tracker.outlines = known
                raise
            reports = tracker.update(piece)
        return reports[-1] if reports else None

    def model(self) -> Model:
        """The model so far. If the warm-up still waits for slices, it ends here."""
        with self._comm.abort_on_fault():
            self._tracker.warm_up()
            return Model(stream_result(self._tracker), self._comm)

    def save(self) -> None:
        """Writes the whole state to `checkpoint.path`."""
        config = self._tracker.config
        if not config.checkpoint_path:
            raise InputError('There is nowhere to save. Make the stream with checkpoint={"path": ...}.')
        with self._comm.abort_on_fault():
            save_state(config.checkpoint_path, config, {"tracker": self._tracker.freeze()}, self._comm)


def seconds_to_follow(follow: bool, idle: str | float | None) -> float | None:
    if idle is None:
        return math.inf if follow else None
    try:
        return TypeAdapter(Duration).validate_python(idle) if isinstance(idle, str) else idle
    except ValidationError:
        raise InputError(f"idle: give a duration such as 30s or 10min, not {idle!r}.") from None


def _ignore(_: Any) -> None:
    pass
