"""Follows files as they arrive, and keeps the result current."""

import time
from typing import Any

import numpy as np

from hpctensor.errors import InputError, Interrupted
from hpctensor.fitting.driver import Progress
from hpctensor.io.models import write_model
from hpctensor.ktensor import Ktensors
from hpctensor.streaming.inbox import Inbox
from hpctensor.streaming.keeper import Keeper
from hpctensor.streaming.listener import Listener
from hpctensor.streaming.result import stream_result
from hpctensor.streaming.slices import Slice
from hpctensor.streaming.tracker import Tracker

_POLL_SECONDS = 0.25
_wait = time.sleep


class Follower:
    """Its methods are collective."""

    def __init__(self, tracker: Tracker, keeper: Keeper, listener: Listener) -> None:
        self._tracker, self._keeper, self._listener = tracker, keeper, listener
        keeper.agree_on("reading", _how_files_are_read(tracker))
        self._inbox = Inbox(tracker, listener.notify)
        if "inbox" in keeper.state:
            self._inbox.thaw(keeper.state["inbox"])
        keeper.parts["inbox"] = self._inbox.freeze
        self._published, self._seconds_reading = len(tracker.ledger), 0.0

    def follow(self, idle: float) -> Ktensors:
        """Until no file has come for so many seconds."""
        config = self._tracker.config
        patterns = ", ".join(str(path) for source in config.tensors.values() for path in source.path or [])
        self._listener.progress(Progress(f"following {patterns}"))
        try:
            self._take_files(idle)
        except Interrupted:
            if config.checkpoint_path and config.checkpoint_path.exists():
                self._publish()
            raise
        self._inbox.drop_strays(np.inf)
        self._listener.report_all(self._tracker.warm_up())
        return self._result()

    def _take_files(self, idle: float) -> None:
        last_busy = time.monotonic()
        while True:
            began = time.monotonic()
            taken, are_coming = self._inbox.collect()
            self._seconds_reading += (time.monotonic() - began) * bool(taken)
            last_busy = time.monotonic() if taken or are_coming else last_busy
            is_idle = self._tracker.comm.broadcast(not (taken or are_coming) and time.monotonic() - last_busy >= idle)
            if self._close_slices() or self._keeper.check(is_due=bool(taken) or is_idle):
                return
            if is_idle:
                self._close_slices(is_over=True)
                return
            self._publish()
            _wait(0 if taken else _POLL_SECONDS)

    def _close_slices(self, is_over: bool = False) -> bool:
        """Returns whether to wind up."""
        state = self._keeper.state
        while piece := self._inbox.next_slice(is_over):
            try:
                self._tracker.screen(piece)
            except InputError as error:
                self._listener.notify(f"{error} The slice counts as missing, and the stream goes on.")
                state["rejected_slices"] = [*state.get("rejected_slices", []), piece.label]
                piece = Slice(piece.label, {}, piece.lengths)
            reports = self._tracker.update(piece)
            self._inbox.close()
            self._listener.report_all(reports)
            # The last slices stay open in the checkpoint, since a later run may bring the rest of their rows.
            if self._keeper.check(may_save=not is_over):
                return True
        return False

    def _publish(self) -> None:
        """Only after a checkpoint, or a run that is killed would leave an output that blocks the same command."""
        tracker = self._tracker
        if tracker.config.output and len(tracker.ledger) > self._published:
            self._published = len(tracker.ledger)
            try:
                write_model(tracker.config.output, self._result(), tracker.comm, overwrite=True)
            except InputError as error:
                self._listener.notify(f"{error} The stream goes on.")

    def _result(self) -> Ktensors:
        feeds = self._inbox.feeds.values()
        facts = {
            "files": len({file for feed in feeds for file, facts in feed.files.items() if "rows" in facts}),
            "rejected_files": {file: reason for feed in feeds for file, reason in feed.rejected.items()},
            "rejected_slices": self._keeper.state.get("rejected_slices", []),
            "late_rows": {
                file: facts["late"] for feed in feeds for file, facts in feed.files.items() if "late" in facts
            },
        }
        return stream_result(self._tracker, self._inbox.left_out, facts, None, self._seconds_reading)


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
