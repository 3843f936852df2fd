"""One whole stream: replays tensors or follows files, saves its state as it goes, and gives the model."""

import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from hpctensor.config import Config
from hpctensor.errors import InputError, Interrupted
from hpctensor.fitting.checkpoints import open_checkpoint, refuse_checkpoint
from hpctensor.fitting.destinations import claim_destinations, discard_checkpoint
from hpctensor.fitting.driver import Observer, Progress
from hpctensor.fitting.identity import settings_difference
from hpctensor.fitting.interruptions import StopRequests
from hpctensor.fitting.resources import choose_backend
from hpctensor.fitting.supervision import Supervision
from hpctensor.io.models import write_model
from hpctensor.ktensor import Ktensors
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.cores import threads_per_process
from hpctensor.streaming.inbox import Inbox
from hpctensor.streaming.ledger import normalised
from hpctensor.streaming.replay import Replay
from hpctensor.streaming.result import stream_result
from hpctensor.streaming.slices import Slice
from hpctensor.streaming.state import load_state, save_state
from hpctensor.streaming.tracker import Report, Tracker
from hpctensor.streaming.warmup import warmup_config

_POLL_SECONDS = 0.25
_wait = time.sleep


@dataclass(frozen=True)
class Listener:
    progress: Observer
    report: Callable[[Report], None]
    notify: Callable[[str], None]
    """Hears of rows and files that are left out."""


def run_stream(
    config: Config,
    idle: float | None,
    overwrite: bool,
    restart: bool,
    stops: StopRequests,
    comm: Communicator,
    listener: Listener,
) -> Ktensors:
    """With `idle`, follows files until none has come for so many seconds. Collective."""
    tracker = Tracker(config, choose_backend(config, threads_per_process(comm), comm), stops, comm, listener.progress)
    record = None if restart else open_checkpoint(config, comm, streaming=True)
    is_replay = idle is None and not (record and "inbox" in record["stream"])
    claim_destinations(config, overwrite or record is not None, restart, comm, reads_every_match=is_replay)
    if record is None:
        if restart:
            discard_checkpoint(warmup_config(config), comm)
        tracker.open_saved()
        state = {}
    else:
        assert config.checkpoint_path is not None
        listener.progress(Progress(f"resuming from {config.checkpoint_path}"))
        state = load_state(config.checkpoint_path, record, comm)
        tracker.thaw(state["tracker"])
    run = _Run(tracker, state, Supervision(config, stops, comm), listener)
    with threadpool_limits(1, "blas"), stops.listening(signal.SIGINT):
        model = run.replay() if is_replay else run.follow(idle or 0.0)
    if config.output:
        write_model(config.output, model, comm, overwrite=True)
    if is_replay:
        discard_checkpoint(config, comm)
    return model


class _Run:
    def __init__(self, tracker: Tracker, state: dict[str, Any], supervision: Supervision, listener: Listener) -> None:
        self._tracker, self._state, self._supervision, self._listener = tracker, state, supervision, listener
        self._path = tracker.config.checkpoint_path
        self._inbox: Inbox | None = None
        self._seconds_reading = 0.0

    def replay(self) -> Ktensors:
        tracker, began = self._tracker, time.perf_counter()
        self._listener.progress(Progress("reading"))
        replay = Replay(tracker)
        self._agree_on("data", replay.fingerprint())
        for piece in replay.slices():
            tracker.screen(piece)
        self._seconds_reading = time.perf_counter() - began
        for piece in replay.slices(len(tracker.ledger) + len(tracker.waiting)):
            self._report(tracker.update(piece))
            if self._supervision.check(self._save):
                break
        self._report(tracker.warm_up())
        per_slice, totals = np.full(len(tracker.ledger), np.nan), Counter(dict.fromkeys(tracker.outlines, 0.0))
        for number, piece in zip(range(len(per_slice)), replay.slices(), strict=False):
            terms, losses = tracker.losses(piece, number)
            per_slice[number] = np.nan if (loss := normalised(terms, losses)) is None else loss
            totals.update(dict(zip(piece.entries, losses.tolist(), strict=True)))
        return stream_result(tracker, replay.left_out, {}, (per_slice, dict(totals)), self._seconds_reading)

    def follow(self, idle: float) -> Ktensors:
        tracker, comm = self._tracker, self._tracker.comm
        self._agree_on("reading", _how_files_are_read(tracker))
        self._inbox = inbox = Inbox(tracker, self._listener.notify)
        if "inbox" in self._state:
            inbox.thaw(self._state["inbox"])
        patterns = ", ".join(str(path) for source in tracker.config.tensors.values() for path in source.path or [])
        self._listener.progress(Progress(f"following {patterns}"))
        last_busy, published = time.monotonic(), len(tracker.ledger)
        try:
            while True:
                began = time.monotonic()
                taken, are_coming = inbox.collect()
                self._seconds_reading += (time.monotonic() - began) * bool(taken)
                last_busy = time.monotonic() if taken or are_coming else last_busy
                is_idle = comm.broadcast(not (taken or are_coming) and time.monotonic() - last_busy >= idle)
                if self._close_slices(inbox) or self._supervision.check(self._save, bool(taken) or is_idle):
                    break
                if is_idle:
                    self._close_slices(inbox, is_over=True)
                    break
                if len(tracker.ledger) > published:
                    published = self._publish(inbox)
                _wait(0 if taken else _POLL_SECONDS)
        except Interrupted:
            if self._path and self._path.exists() and len(tracker.ledger) > published:
                self._publish(inbox)
            raise
        inbox.drop_strays(np.inf)
        self._report(tracker.warm_up())
        return self._result(inbox)

    def _close_slices(self, inbox: Inbox, is_over: bool = False) -> bool:
        # The last slices stay open in the checkpoint, since a later run may bring the rest of their rows.
        save = (lambda _: None) if is_over else self._save
        while piece := inbox.next_slice(is_over):
            try:
                self._tracker.screen(piece)
            except InputError as error:
                self._listener.notify(f"{error} The slice counts as missing, and the stream goes on.")
                self._state["rejected_slices"] = [*self._state.get("rejected_slices", []), piece.label]
                piece = Slice(piece.label, {}, piece.lengths)
            reports = self._tracker.update(piece)
            inbox.close()
            self._report(reports)
            if self._supervision.check(save):
                return True
        return False

    def _publish(self, inbox: Inbox) -> int:
        """Only after a checkpoint, or a run that is killed would leave an output that blocks the same command."""
        if output := self._tracker.config.output:
            try:
                write_model(output, self._result(inbox), self._tracker.comm, overwrite=True)
            except InputError as error:
                self._listener.notify(f"{error} The stream goes on.")
        return len(self._tracker.ledger)

    def _result(self, inbox: Inbox) -> Ktensors:
        feeds = inbox.feeds.values()
        facts = {
            "files": len({file for feed in feeds for file, facts in feed.files.items() if "rows" in facts}),
            "rejected_files": {file: reason for feed in feeds for file, reason in feed.rejected.items()},
            "rejected_slices": self._state.get("rejected_slices", []),
            "late_rows": {
                file: facts["late"] for feed in feeds for file, facts in feed.files.items() if "late" in facts
            },
        }
        return stream_result(self._tracker, inbox.left_out, facts, None, self._seconds_reading)

    def _agree_on(self, kind: str, facts: dict[str, Any]) -> None:
        if "tracker" in self._state and self._path:
            stored = self._state.get(kind)
            difference = settings_difference(stored, facts) if stored else "it is that of a replay"
            refuse_checkpoint(self._path, f"other {kind}", difference)
        self._state[kind] = facts

    def _save(self, path: Path) -> None:
        tracker = self._tracker
        state = self._state | {"tracker": tracker.freeze()} | ({"inbox": self._inbox.freeze()} if self._inbox else {})
        save_state(path, tracker.config, state, tracker.comm)

    def _report(self, reports: list[Report]) -> None:
        for report in reports:
            self._listener.report(report)


def _how_files_are_read(tracker: Tracker) -> dict[str, Any]:
    """What has to stay as it was, for new files to mean what the old ones did."""
    facts: dict[str, Any] = {}
    for name, source in tracker.config.tensors.items():
        own = source.model_dump(mode="json", by_alias=True, exclude_none=True)
        modes = own.get("modes")
        for mode, keys in modes.items() if isinstance(modes, dict) else []:
            facts |= {f"tensors.{name}.modes.{mode}.{key}": keys.get(key) for key in ("part", "every", "edges", "from")}
        facts |= {f"tensors.{name}.{key}": own.get(key) for key in ("value", "timezone", "where", "absent")}
    return facts
