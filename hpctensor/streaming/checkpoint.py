"""Saves a running stream as a tree of plain data, arrays and entries, and checks that a resumed one is the same."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.config import Config
from hpctensor.fitting.checkpoints import refuse_checkpoint
from hpctensor.fitting.identity import settings_difference, settings_of
from hpctensor.fitting.supervision import Supervision
from hpctensor.io.checkpoint import read_matrices, write_checkpoint
from hpctensor.ktensor import LocalRows, Rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.streaming.slices import homes
from hpctensor.streaming.tracker import Tracker
from hpctensor.tensor import Entries

# No name of a mode or a tensor has a slash, so these cannot be mistaken for one.
_ARRAY, _TEXT, _ENTRIES = "/array", "/text", "/entries"


class Checkpointer:
    """Saves the tracker and the source when a checkpoint is due or the run has to stop. All processes call it."""

    def __init__(self, tracker: Tracker, state: dict[str, Any], supervision: Supervision) -> None:
        self._tracker = tracker
        self._supervision = supervision
        self.state = state
        """What the checkpoint holds. A source may add to it."""
        self.parts: dict[str, Callable[[], Any]] = {"tracker": tracker.freeze}
        """The parts of the state that change as the stream runs, and how to get each."""

    def require_same(self, kind: str, facts: dict[str, Any]) -> None:
        """Refuses to resume a checkpoint that holds other facts of this kind, and keeps them for the next one."""
        if "tracker" in self.state and (path := self._tracker.config.checkpoint_path):
            stored = self.state.get(kind)
            difference = settings_difference(stored, facts) if stored else "it is that of a replay"
            refuse_checkpoint(path, f"other {kind}", difference)
        self.state[kind] = facts

    def check(self, is_due: bool = False, may_save: bool = True) -> bool:
        """Raises `Interrupted` after saving, if asked to stop. With nowhere to save, returns whether to wind up."""
        return self._supervision.check(self._save if may_save else lambda _: None, is_due)

    def _save(self, path: Path) -> None:
        state = self.state | {name: freeze() for name, freeze in self.parts.items()}
        save_state(path, self._tracker.config, state, self._tracker.comm)


def save_state(path: Path, config: Config, state: Any, comm: Communicator) -> None:
    """Entries are each process's own, and all else is the first one's. Collective."""
    stored: list[np.ndarray | Entries] = []

    def outline(node: Any) -> Any:
        if isinstance(node, Entries):
            stored.append(node)
            return {_ENTRIES: str(len(stored)), "order": len(node.coords)}
        if isinstance(node, np.ndarray) and node.dtype == object:
            return {_TEXT: node.tolist()}
        if isinstance(node, np.ndarray):
            stored.append(node)
            return {_ARRAY: str(len(stored)), "shape": node.shape, "type": node.dtype.name}
        if isinstance(node, dict):
            return {key: outline(value) for key, value in node.items()}
        return [outline(item) for item in node] if isinstance(node, list | tuple) else node

    def matrices() -> Iterator[tuple[str, Rows]]:
        for number, node in enumerate(stored, 1):
            if isinstance(node, Entries):
                shares = comm.gather(np.column_stack([*node.coords, node.values.astype(float)]))
                matrix = np.concatenate(shares) if shares else np.zeros(0)
            else:
                matrix = node.reshape(-1, 1)
            if comm.broadcast(matrix.size):
                yield str(number), LocalRows(matrix if comm.is_root else np.zeros((1, 1)))

    write_checkpoint(
        path, {"settings": settings_of(config, streaming=True), "stream": outline(state)}, matrices(), comm
    )


def load_state(path: Path, record: dict[str, Any], comm: Communicator) -> Any:
    """On any number of processes. Collective."""

    def restore(node: Any) -> Any:
        if not isinstance(node, dict):
            return [restore(item) for item in node] if isinstance(node, list) else node
        if _TEXT in node:
            return np.array(node[_TEXT], object)
        if _ARRAY in node:
            return read(node[_ARRAY]).astype(node["type"]).reshape(node["shape"])
        if _ENTRIES in node:
            *coords, values = read(node[_ENTRIES]).reshape(-1, node["order"] + 1).T
            entries = Entries(tuple(index.astype(np.uint32) for index in coords), values)
            return entries[homes(entries.coords, comm) == comm.index]
        return {key: restore(value) for key, value in node.items()}

    with comm.agreement(), read_matrices(path) as read:
        return restore(record["stream"])
