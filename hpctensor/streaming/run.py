"""One whole stream: replays tensors or follows files, saves its state as it goes, and gives the model."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from hpctensor.config import Config
from hpctensor.errors import InputError, Interrupted
from hpctensor.fitting.result import with_fingerprints
from hpctensor.io.models import write_model
from hpctensor.io.models.fitted import FittedModel
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.runtime.resources import choose_backend, claimed_files, discard_checkpoint, is_followed
from hpctensor.runtime.supervision import StopRequests, Supervision
from hpctensor.search.driver import Observer, Progress
from hpctensor.streaming.checkpoint import FollowedRecord, StreamCheckpointer, reading_keys
from hpctensor.streaming.log import normalised
from hpctensor.streaming.names import Names
from hpctensor.streaming.result import stream_result
from hpctensor.streaming.slices import Slice
from hpctensor.streaming.sources.follow import FollowedFiles
from hpctensor.streaming.sources.replay import Replay
from hpctensor.streaming.tracker import Report, Tracker
from hpctensor.streaming.warmup import warmup_config

_POLL_SECONDS = 0.25
_LONGEST_POLL_SECONDS = 2.0
_wait = time.sleep


@dataclass(frozen=True)
class Listener:
    """The callbacks that hear of a stream as it runs."""

    progress: Observer
    report: Callable[[Report], None]
    notify: Callable[[str], None]
    """Hears of rows and files that are left out."""

    def report_all(self, reports: list[Report]) -> None:
        for report in reports:
            self.report(report)


def run_stream(
    config: Config,
    idle: float | None,
    overwrite: bool,
    restart: bool,
    stops: StopRequests,
    comm: Communicator,
    listener: Listener,
) -> FittedModel:
    """Runs a stream to its end, writes its result, and returns that. Collective.

    With `idle`, it follows files until none has come for so many seconds. Otherwise it replays the tensors.
    """
    backend = choose_backend(config, threads_per_process(comm), comm)
    claim = claimed_files(config, overwrite, restart, comm, streaming=True, following=idle is not None)
    with claim as (config, record):
        tracker = Tracker(config, backend, stops, comm, listener.progress)
        is_replay = idle is None and not is_followed(record)
        if record is None:
            if restart:
                discard_checkpoint(warmup_config(config), comm)
            tracker.open_saved()
        else:
            listener.progress(Progress(f"resuming from {config.checkpoint_path}"))
        checkpointer = StreamCheckpointer(tracker, record, Supervision(config, stops, comm))
        names = Names(tracker, record is not None, listener.notify)
        with threadpool_limits(1, "blas"), stops.listening(signal.SIGINT):
            if is_replay:
                model = _replay(tracker, checkpointer, listener)
            else:
                model = Follower(tracker, checkpointer, names, listener).follow(idle or 0.0)
        model = names.carried_to(model)
        if config.output:
            write_model(config.output, model, comm, overwrite=True)
        if is_replay:
            discard_checkpoint(config, comm)
    return model


def _replay(tracker: Tracker, checkpointer: StreamCheckpointer, listener: Listener) -> FittedModel:
    """Streams the tensors that exist, and then measures every slice's loss under the final factors."""
    began = time.perf_counter()
    listener.progress(Progress("reading"))
    replay = Replay(tracker)
    fingerprint = replay.fingerprint()
    checkpointer.check_replay(fingerprint)
    for piece in replay.slices():
        tracker.screen(piece)
    seconds_reading = time.perf_counter() - began
    for piece in replay.slices(len(tracker.log) + len(tracker.waiting)):
        listener.report_all(tracker.update(piece))
        if checkpointer.check(lambda: fingerprint):
            break
    listener.report_all(tracker.warm_up())
    per_slice = np.full(len(tracker.log), np.nan)
    totals = np.zeros(len(tracker.schemas))
    for number, piece in zip(range(len(per_slice)), replay.slices(), strict=False):
        objective, losses = tracker.losses(piece, number)
        per_slice[number] = np.nan if (loss := normalised(objective, losses)) is None else loss
        totals += losses
    model = stream_result(tracker, replay.left_out, {}, (per_slice, totals), seconds_reading, replay.unmatched)
    return with_fingerprints(model, replay.fingerprints_for(model))


class Follower:
    """Feeds the tracker from files as they arrive, and keeps the result current. Every process makes each call."""

    def __init__(self, tracker: Tracker, checkpointer: StreamCheckpointer, names: Names, listener: Listener) -> None:
        self._names = names
        self._tracker = tracker
        self._checkpointer = checkpointer
        self._listener = listener
        stored = checkpointer.resume_following()
        self._files = FollowedFiles(tracker, stored.files if stored else None, listener.notify)
        self._rejected_slices = stored.rejected_slices if stored else []
        self._published = len(tracker.log)
        self._seconds_reading = 0.0

    def follow(self, idle: float) -> FittedModel:
        """Goes on until no file has come for so many seconds, and returns the model."""
        config = self._tracker.config
        patterns = ", ".join(str(path) for source in config.tensors.values() for path in source.path or [])
        self._listener.progress(Progress(f"following {patterns}"))
        try:
            self._run(idle)
        except Interrupted:
            if config.checkpoint_path and config.checkpoint_path.exists():
                self._publish()
            raise
        self._listener.report_all(self._tracker.warm_up())
        return self._result()

    def _run(self, idle: float) -> None:
        last_busy = time.monotonic()
        while True:
            began, has_taken = time.monotonic(), False
            for _ in self._files.take_ready():
                has_taken = True
                if self._checkpointer.check(self._record):
                    # With nowhere to save, the run winds up with the model that it has, which needs a slice.
                    if not (len(self._tracker.log) or self._tracker.waiting):
                        self._close_slices(is_over=True)
                    return
            seconds = time.monotonic() - began
            self._seconds_reading += seconds * has_taken
            is_busy = has_taken or self._files.are_coming
            last_busy = time.monotonic() if is_busy else last_busy
            is_idle = self._tracker.comm.broadcast(not is_busy and time.monotonic() - last_busy >= idle)
            if self._close_slices() or self._checkpointer.check(self._record, is_due=has_taken or is_idle):
                return
            if is_idle:
                if not self._close_slices(is_over=True):
                    self._files.finish()
                return
            self._publish()
            # Listing many thousands of files should not keep a core and the file server busy.
            _wait(0 if has_taken else min(max(_POLL_SECONDS, 10 * seconds), _LONGEST_POLL_SECONDS))

    def _close_slices(self, is_over: bool = False) -> bool:
        """Gives the tracker every slice that can close, and returns whether to wind up."""
        while piece := self._files.next_slice(is_over):
            try:
                self._tracker.screen(piece)
            except InputError as error:
                self._listener.notify(f"{error} The slice counts as missing, and the stream goes on.")
                self._rejected_slices.append(piece.label)
                piece = Slice(piece.label, {}, piece.lengths)
            reports = self._tracker.update(piece)
            self._files.close()
            self._listener.report_all(reports)
            # The last slices stay open in the checkpoint, since a later run may bring the rest of their rows.
            if self._checkpointer.check(None if is_over else self._record):
                return True
        return False

    def _publish(self) -> None:
        """Writes the result. Call it after a checkpoint, or a kill would leave an output that blocks a rerun."""
        tracker = self._tracker
        if tracker.config.output and len(tracker.log) > self._published:
            self._published = len(tracker.log)
            try:
                write_model(tracker.config.output, self._names.carried_to(self._result()), tracker.comm, overwrite=True)
            except InputError as error:
                self._listener.notify(f"{error} The stream goes on.")

    def _record(self) -> FollowedRecord:
        return FollowedRecord(self._files.to_record(), reading_keys(self._tracker.config), self._rejected_slices)

    def _result(self) -> FittedModel:
        facts = self._files.summary() | {"rejected_slices": list(self._rejected_slices)}
        left_out, unmatched = self._files.left_out(), self._files.unmatched()
        return stream_result(self._tracker, left_out, facts, None, self._seconds_reading, unmatched)
