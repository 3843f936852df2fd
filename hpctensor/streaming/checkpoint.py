"""A stream's checkpoint: its record, and the checks that a resumed stream is the same one."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import with_config

from hpctensor.config import Config
from hpctensor.config.sources import Source
from hpctensor.io.checkpoint import read_tree, write_tree
from hpctensor.io.tables.spelling import ColumnSpelling
from hpctensor.runtime.checkpoints import flattened, refuse_checkpoint, settings_difference, settings_of
from hpctensor.runtime.supervision import Supervision
from hpctensor.streaming.slices import owns_cells
from hpctensor.streaming.sources.follow import FilesRecord
from hpctensor.streaming.tracker import Tracker, TrackerRecord
from hpctensor.times import DAY_ORDERS


@dataclass(frozen=True)
class ReplayRecord:
    """The fingerprint of the tensors that are replayed."""

    slices: int
    first_slice: Any
    checksums: dict[str, int]


@dataclass(frozen=True)
class FollowedRecord:
    """The state of a stream's followed files."""

    files: FilesRecord
    keys: dict[str, dict[str, Any]]
    """For each tensor, the keys with which its files were read."""
    rejected_slices: list[Any] = field(default_factory=list)
    """The labels of the slices that a loss could not take."""
    compared_keys: list[str] | None = None
    """If `keys` is not complete: the only keys, with those under them, in which a change can be seen."""


@with_config(arbitrary_types_allowed=True, extra="forbid")
@dataclass(frozen=True)
class StreamRecord:
    """What a checkpoint holds under `stream`. That of an `ht.Stream` has neither source."""

    tracker: TrackerRecord
    replay: ReplayRecord | None = None
    followed: FollowedRecord | None = None


def save_stream(tracker: Tracker, source: ReplayRecord | FollowedRecord | None = None) -> None:
    """Writes the stream's checkpoint. Collective."""
    assert tracker.config.checkpoint_path is not None
    record = StreamRecord(
        tracker.to_record(),
        replay=source if isinstance(source, ReplayRecord) else None,
        followed=source if isinstance(source, FollowedRecord) else None,
    )
    settings = settings_of(tracker.config, streaming=True)
    write_tree(tracker.config.checkpoint_path, {"settings": settings, "stream": record}, tracker.comm)


def restore_stream(tracker: Tracker, record: dict[str, Any]) -> ReplayRecord | FollowedRecord | None:
    """Restores the tracker from what `open_checkpoint` gave, and returns the record of its source. Collective."""
    assert tracker.config.checkpoint_path is not None
    is_own = partial(owns_cells, comm=tracker.comm)
    stream = read_tree(tracker.config.checkpoint_path, record.pop("stream"), StreamRecord, is_own, tracker.comm)
    tracker.restore(stream.tracker)
    return stream.replay or stream.followed


class StreamCheckpointer:
    """Saves a stream when a checkpoint is due or the run has to stop. Its methods are collective."""

    def __init__(self, tracker: Tracker, record: dict[str, Any] | None, supervision: Supervision) -> None:
        """Restores the tracker, if there is a record."""
        self._tracker = tracker
        self._supervision = supervision
        self._is_resumed = record is not None
        self._stored = None if record is None else restore_stream(tracker, record)

    def check_replay(self, present: ReplayRecord) -> None:
        """Refuses a checkpoint that is not that of a replay of the same data."""
        if isinstance(stored := self._stored, ReplayRecord):
            self._refuse("other data", settings_difference(_replay_facts(stored), _replay_facts(present)))
        elif self._is_resumed:
            self._refuse("other data", "it is that of a Stream")

    def resume_following(self) -> FollowedRecord | None:
        """Returns the stored state of the files. It refuses keys under which new files would mean something else."""
        if not isinstance(stored := self._stored, FollowedRecord):
            if self._is_resumed:
                self._refuse("other reading", f"it is that of a {'replay' if stored else 'Stream'}")
            return None
        for name, present in reading_keys(self._tracker.config).items():
            tensor = stored.files.tensors[name]
            if not tensor.log.taken:
                continue
            settled = tensor.spelling.tensors.get(name, {})
            added = {key for key in present.keys() - stored.keys[name].keys() if _may_be_added(key, present, settled)}
            present = {key: value for key, value in present.items() if key not in added}
            if stored.compared_keys is not None:
                prefixes = tuple(f"{key}." for key in stored.compared_keys)
                present = {key: value for key, value in present.items() if f"{key}.".startswith(prefixes)}
            self._refuse("other reading", settings_difference(stored.keys[name], present))
        return stored

    def check(self, source: Callable[[], ReplayRecord | FollowedRecord] | None, is_due: bool = False) -> bool:
        """Saves the stream, with what `source` gives, if that is due. With no `source` it saves nothing.

        Raises `Interrupted` after saving, if asked to stop. With nowhere to save, it returns whether to wind up.
        """
        return self._supervision.check(lambda _: save_stream(self._tracker, source()) if source else None, is_due)

    def _refuse(self, kind: str, difference: str | None) -> None:
        assert self._tracker.config.checkpoint_path is not None
        refuse_checkpoint(self._tracker.config.checkpoint_path, kind, difference)


def reading_keys(config: Config) -> dict[str, dict[str, Any]]:
    """Returns, for each tensor, the keys that say what its files mean."""
    return {name: _reading_keys(name, source) for name, source in config.tensors.items()}


def _replay_facts(record: ReplayRecord) -> dict[str, Any]:
    checksums = {f"the checksum of tensor {name}": value for name, value in record.checksums.items()}
    return {"the number of slices": record.slices, "the first slice": record.first_slice} | checksums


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
