"""Saves a running stream as a tree of plain data, arrays and entries, and checks that a resumed one is the same."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.config import Config
from hpctensor.config.sources import Source
from hpctensor.cp.ktensor import LocalRows, Rows
from hpctensor.fitting.checkpoints import flattened, refuse_checkpoint, settings_difference, settings_of
from hpctensor.fitting.supervision import Supervision
from hpctensor.io.checkpoint import read_matrices, write_checkpoint
from hpctensor.io.tables.spelling import ColumnSpelling, Spelling
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import SpreadRows
from hpctensor.streaming.rows import own_ids
from hpctensor.streaming.slices import homes
from hpctensor.streaming.tracker import Tracker
from hpctensor.tensor import Entries
from hpctensor.times import DAY_ORDERS

# No name of a mode or a tensor has a slash, so these cannot be mistaken for one.
_ARRAY, _TEXT, _ENTRIES = "/array", "/text", "/entries"

FOLLOWED = "followed"
"""The part of the state that holds the files that were taken, and the open slices."""


class StreamCheckpointer:
    """Saves the tracker and the source when a checkpoint is due or the run has to stop. All processes call it."""

    def __init__(self, tracker: Tracker, state: dict[str, Any], supervision: Supervision) -> None:
        self._tracker = tracker
        self._supervision = supervision
        self.state = state
        """What the checkpoint holds. A source may add to it."""
        self.parts: dict[str, Callable[[], Any]] = {"tracker": tracker.freeze}
        """The parts of the state that change as the stream runs, and how to get each."""

    def resume_replay(self, fingerprint: dict[str, Any]) -> None:
        """Refuses a checkpoint of other data."""
        if "tracker" in self.state:
            stored = self.state.get("data")
            self._refuse("other data", settings_difference(stored, fingerprint) if stored else "it is that of a Stream")
        self.state["data"] = fingerprint

    def resume_following(self) -> dict[str, Any]:
        """The state of the followed files. It refuses keys under which new files would not mean what old ones did."""
        keys = {name: _reading_keys(name, source) for name, source in self._tracker.config.tensors.items()}
        if "inbox" in self.state:
            _upgrade_followed(self.state, keys, self._tracker.book.labels)
        if "tracker" in self.state and FOLLOWED not in self.state:
            self._refuse("other reading", "it is that of a replay")
        followed = self.state.pop(FOLLOWED, {})
        for name, tensor in followed.get("tensors", {}).items():
            if tensor["log"]["taken"]:
                stored = self.state["keys"][name]
                settled = Spelling.model_validate(tensor.get("spelling", {})).tensors.get(name, {})
                added = {key for key in keys[name].keys() - stored.keys() if _may_be_added(key, keys[name], settled)}
                present = {key: value for key, value in keys[name].items() if key not in added}
                self._refuse("other reading", settings_difference(stored, present))
        self.state["keys"] = keys
        return followed

    def check(self, is_due: bool = False, may_save: bool = True) -> bool:
        """Raises `Interrupted` after saving, if asked to stop. With nowhere to save, returns whether to wind up."""
        return self._supervision.check(self._save if may_save else lambda _: None, is_due)

    def _save(self, path: Path) -> None:
        state = self.state | {name: freeze() for name, freeze in self.parts.items()}
        save_state(path, self._tracker.config, state, self._tracker.comm)

    def _refuse(self, kind: str, difference: str | None) -> None:
        assert self._tracker.config.checkpoint_path is not None
        refuse_checkpoint(self._tracker.config.checkpoint_path, kind, difference)


def save_state(path: Path, config: Config, state: Any, comm: Communicator) -> None:
    """Entries and spread rows are each process's own, and all else is the first one's. Collective."""
    stored: list[np.ndarray | Entries | SpreadRows] = []

    def outline(node: Any) -> Any:
        if isinstance(node, Entries):
            stored.append(node)
            return {_ENTRIES: str(len(stored)), "order": len(node.coords)}
        if isinstance(node, SpreadRows):
            stored.append(node)
            return {_ARRAY: str(len(stored)), "shape": node.shape, "type": node.rows.dtype.name, "spread": True}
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
            if isinstance(node, SpreadRows):
                yield str(number), node
                continue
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
        if _ARRAY in node and node.get("spread"):
            length, rows = node["shape"][0], read(node[_ARRAY], slice(comm.index, None, comm.size))
            return SpreadRows(rows, own_ids(length, comm), length, comm)
        if _ARRAY in node:
            return read(node[_ARRAY], slice(None)).astype(node["type"]).reshape(node["shape"])
        if _ENTRIES in node:
            *coords, values = read(node[_ENTRIES], slice(None)).reshape(-1, node["order"] + 1).T
            entries = Entries(tuple(index.astype(np.uint32) for index in coords), values)
            return entries[homes(entries.coords, comm) == comm.index]
        return {key: restore(value) for key, value in node.items()}

    with comm.agreement(), read_matrices(path) as read:
        return restore(record["stream"])


def _reading_keys(name: str, source: Source) -> dict[str, Any]:
    """The keys that say what a tensor's files mean. They leave out where the files are, since a folder may move."""
    keys = source.model_dump(
        mode="json", by_alias=True, exclude_defaults=True, include=Source.model_fields.keys() - {"path"}
    )
    modes = keys.pop("modes", [])
    if isinstance(modes, list):
        modes = dict((mode, {}) if isinstance(mode, str) else (mode.pop("name"), mode) for mode in modes)
    facts = {f"tensors.{name}.modes": list(modes)} | dict(flattened({f"tensors.{name}": keys | {"modes": modes}}))
    files = set(map(str, source.label_files))
    return {
        key: Path(value).name if isinstance(value, str) and value in files else value for key, value in facts.items()
    }


def _may_be_added(key: str, keys: dict[str, Any], settled: dict[str, ColumnSpelling]) -> bool:
    """Whether a key only helps to read a file that waits or was refused, and agrees with the files taken so far."""
    owner, _, word = key.rpartition(".")
    if word == "decimal":
        return all(not column.decimal_marks or keys[key] in column.decimal_marks for column in settled.values())
    if word == "format":
        parts = re.findall("%[-_0]?([dmyY])", keys[key].replace("%e", "%d").replace("%D", "%m/%d/%y"))
        order = "".join(parts).lower()
        column = settled.get(keys.get(f"{owner}.column", owner.partition(".where.")[2]), ColumnSpelling())
        return len(parts) < 3 or parts == ["Y", "m", "d"] or order in (column.day_orders or DAY_ORDERS)
    return word in ("unit", "origin", "encoding")


def _upgrade_followed(state: dict[str, Any], keys: dict[str, dict[str, Any]], labels: dict[str, np.ndarray]) -> None:
    """Rewrites the state of the first layout, which knew a file by its name, its size and its CRC-32."""
    inbox, reading = state.pop("inbox"), state.pop("reading")
    tensors: dict[str, dict[str, Any]] = {}
    buffers = {}
    for name, feed in inbox["feeds"].items():
        files = {file: facts for file, facts in feed["files"].items() if "checksum" in facts}
        numbers = {file: number for number, file in enumerate(files)}
        taken = [
            {"name": file, "content": (facts["checksum"][0], f"{facts['checksum'][1]:x}", "")}
            | {"last": max([feed["frontier"] or -np.inf, *(position for position, _ in feed["pieces"])])}
            | {key: facts[key] for key in ("rows", "late", "stray", "left_out") if key in facts}
            for file, facts in files.items()
        ]
        # With no stamps, every file is examined again, and gets its digest.
        tensors[name] = {"log": {"taken": taken, "numbers": numbers, "rejected": feed["rejected"]}}
        tensors[name]["old_labels"] = {mode: own for mode, own in labels.items() if own.dtype != object and len(own)}
        for piece in (piece for _, pieces in feed["pieces"] for piece in pieces):
            piece["file"] = numbers[piece["file"]]
        buffers[name] = {key: feed[key] for key in ("pieces", "first", "claimed", "sizes")}
        buffers[name]["watermark"] = feed["frontier"]
    buffer = {"tensors": buffers, "closed": inbox["closed"], "lengths": inbox["lengths"]}
    state[FOLLOWED] = {"tensors": tensors, "buffer": buffer}
    # It kept only some of the keys. The others are taken to be as they are now.
    kept = tuple(f"{key}." for key in reading)
    stored = {key: value for key, value in flattened(reading) if value is not None}
    state["keys"] = {
        name: {key: value for key, value in own.items() if not f"{key}.".startswith(kept)}
        | {key: value for key, value in stored.items() if key.startswith(f"tensors.{name}.")}
        for name, own in keys.items()
    }
