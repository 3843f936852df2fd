"""Saves a running stream, and checks that one that is resumed is the same."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpctensor.fitting.checkpoints import refuse_checkpoint
from hpctensor.fitting.identity import settings_difference
from hpctensor.fitting.supervision import Supervision
from hpctensor.streaming.state import save_state
from hpctensor.streaming.tracker import Tracker


class Keeper:
    def __init__(self, tracker: Tracker, state: dict[str, Any], supervision: Supervision) -> None:
        self._tracker, self._supervision = tracker, supervision
        self.state = state
        """What the checkpoint holds. A source may add to it."""
        self.parts: dict[str, Callable[[], Any]] = {"tracker": tracker.freeze}
        """Those that change as the stream runs, and how to get each."""

    def agree_on(self, kind: str, facts: dict[str, Any]) -> None:
        if "tracker" in self.state and (path := self._tracker.config.checkpoint_path):
            stored = self.state.get(kind)
            difference = settings_difference(stored, facts) if stored else "it is that of a replay"
            refuse_checkpoint(path, f"other {kind}", difference)
        self.state[kind] = facts

    def check(self, is_due: bool = False, may_save: bool = True) -> bool:
        """As `Supervision.check`."""
        return self._supervision.check(self._save if may_save else lambda _: None, is_due)

    def _save(self, path: Path) -> None:
        state = self.state | {name: freeze() for name, freeze in self.parts.items()}
        save_state(path, self._tracker.config, state, self._tracker.comm)
