"""Takes files as they arrive, and closes slices when later ones have come."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.dataset import read_dataset
from hpctensor.io.modes import Mode
from hpctensor.io.sources import Source
from hpctensor.parallel.communicator import Communicator
from hpctensor.streaming.screening import check_values
from hpctensor.streaming.slices import Slice
from hpctensor.streaming.sources.buffer import TensorBuffer, merged
from hpctensor.streaming.sources.slicing import Timeline, bins_of, outline_of, slice_tensor, without_empty_bins
from hpctensor.streaming.sources.watch import Stamp, Watcher, checksum
from hpctensor.streaming.tracker import Tracker
from hpctensor.tensor import Dataset
from hpctensor.words import counted

# For each process. Below it a whole backlog is read before any slice closes, so the files' order does not matter.
_MOST_ROWS_HELD = 2**25
_INDICES = Mode.model_validate({"column": "index", "every": 1})


class FollowedFiles:
    """Its methods are collective."""

    def __init__(self, tracker: Tracker, notify: Callable[[str], None]) -> None:
        self._tracker, self._notify, config, streamed = tracker, notify, tracker.config, tracker.settings.mode
        self.feeds = {name: TensorBuffer() for name in config.tensors}
        self.closed, self._lengths = -np.inf, tracker.book.lengths
        own_files = [path.absolute() for path in (config.output, config.checkpoint_path) if path]
        self._arrivals, self._timelines = {}, {}
        for name, source in config.tensors.items():
            check_source(f"tensors.{name}", source, streamed)
            bins = bins_of(source, streamed) if source.table_modes or streamed in source.labelled_modes else _INDICES
            self._timelines[name] = Timeline(bins, source.timezone, f"tensors.{name}.modes.{streamed}")
            self._arrivals[name] = Watcher(source.path or [], own_files, notify)

    def collect(self) -> tuple[int, bool]:
        """Takes the files that are ready. Returns how many, and whether others are on their way."""
        comm, taken = self._tracker.comm, 0
        for name, feed in self.feeds.items():
            stamps = {file: Stamp(*facts["stamp"]) for file, facts in feed.files.items()}
            held = 0
            for file, stamp in comm.broadcast(self._arrivals[name].ready(stamps) if comm.is_root else None) or []:
                if held < _MOST_ROWS_HELD * comm.size:
                    held, taken = held + self._take(name, file, stamp), taken + 1
        return taken, comm.broadcast(any(arrivals.is_waiting for arrivals in self._arrivals.values()))

    def next_slice(self, is_over: bool) -> Slice | None:
        """The next one that can close. It stays until `close` is called, so that a checkpoint holds it."""
        frontiers = [feed.frontier for feed in self.feeds.values() if feed.frontier is not None]
        if not frontiers or (len(frontiers) < len(self.feeds) and not is_over):
            return None
        timeline, starts = next(iter(self._timelines.values())), self._starts()
        if self.closed == -np.inf:
            position = min(starts.values())
        elif timeline.has_bins:
            position = timeline.following(self.closed)
        else:
            position = min((at for feed in self.feeds.values() for at in feed.pieces), default=np.inf)
        if position > max(frontiers):
            return None
        end = timeline.following(position) if timeline.has_bins else position
        if not is_over and (min(frontiers) <= position or min(frontiers) - end < self._tracker.settings.lateness):
            return None
        self._next, label, entries = position, timeline.label(position) if timeline.has_bins else None, {}
        for name, feed in self.feeds.items():
            pieces = feed.pieces.get(position, [])
            for piece in pieces:
                label = label if timeline.has_bins else piece["label"]
                self._lengths |= {
                    mode: max(rows, self._lengths.get(mode, 0)) for mode, rows in piece["lengths"].items()
                }
            if feed.frontier is not None and starts[name] <= position <= feed.frontier:
                statistic, outline = self._tracker.config.tensors[name].statistic[0], self._tracker.outlines[name]
                entries[name] = merged(pieces, statistic, len(outline.modes) - 1)
        return Slice(label, entries, self._tracker.book.lengths | self._lengths)

    def close(self) -> None:
        self.closed, starts = self._next, self._starts()
        for name, feed in self.feeds.items():
            if feed.frontier is not None and starts[name] <= self.closed <= feed.frontier:
                feed.pieces.pop(self.closed, None)
        self.drop_strays(self.closed)

    def drop_strays(self, last: float) -> None:
        for feed in self.feeds.values():
            strays: Counter[str] = Counter()
            for position in [at for at in feed.pieces if at <= last]:
                for piece in feed.pieces.pop(position):
                    strays[piece["file"]] += piece["rows"]
            for file, rows in strays.items():
                feed.files[file]["stray"] = feed.files[file].get("stray", 0) + rows
                self._notify(f"{file}: {counted(rows, 'row')} at stray times, apart from the stream, left out.")

    @property
    def left_out(self) -> dict[str, dict[str, int]]:
        totals: dict[str, Counter] = {name: Counter() for name in self.feeds}
        for name, feed in self.feeds.items():
            for facts in feed.files.values():
                totals[name].update(facts.get("left_out", {}))
                totals[name].update(
                    {"for closed slices": facts.get("late", 0), "at stray times": facts.get("stray", 0)}
                )
        return {name: dict(+counts) for name, counts in totals.items()}

    def freeze(self) -> dict[str, Any]:
        feeds = {name: feed.freeze() for name, feed in self.feeds.items()}
        return {"feeds": feeds, "closed": self.closed, "lengths": self._lengths}

    def thaw(self, frozen: dict[str, Any]) -> None:
        self.feeds = {name: TensorBuffer.thaw(feed) for name, feed in frozen["feeds"].items()}
        self.closed, self._lengths = frozen["closed"], frozen["lengths"]
        # They are tried again, since a key such as `format` may have been put right.
        for feed in self.feeds.values():
            for file in feed.rejected:
                feed.files[file]["stamp"] = 0, 0

    def _starts(self) -> dict[str, Any]:
        starts = {name: self._timelines[name].start for name in self.feeds}
        return {n: f.first if starts[n] is None else starts[n] for n, f in self.feeds.items() if f.first is not None}

    def _take(self, name: str, file: str, stamp: Stamp) -> int:
        """A file that has grown is read again, in place of what it brought before."""
        tracker, feed = self._tracker, self.feeds[name]
        facts = feed.files.setdefault(file, {})
        facts["stamp"] = stamp
        try:
            digest = grown_checksum(Path(file), stamp.size, facts.get("checksum"), tracker.comm)
            datasets = read_file(name, Path(file), self._timelines[name], tracker)
        except InputError as error:
            feed.rejected[file] = str(error) if Path(file).name in str(error) else f"{file}: {error}"
            self._notify(f"{feed.rejected[file]} The file is passed over, and the stream goes on.")
            return 0
        feed.rejected.pop(file, None)
        tensor, labels = datasets[0].tensors[0], datasets[0].labels[tracker.settings.mode]
        tracker.outlines[name] = outline_of(tensor, datasets[0], tracker)
        cuts, spent = [slice_tensor(dataset.tensors[0], dataset, tracker) for dataset in datasets], feed.withdraw(file)
        lengths = {mode: rows for mode, rows in tracker.book.lengths.items() if mode in tensor.modes}
        late = feed.add(file, cuts, labels, lengths, len(tensor.modes) - 1, self.closed, self._timelines[name]) - spent
        facts |= {"checksum": [stamp.size, digest], "rows": int(cuts[0].rows.sum()), "left_out": tensor.left_out}
        if late > 0:
            facts["late"] = facts.get("late", 0) + late
            rows = counted(late, "row")
            self._notify(f"{file}: {rows} for closed slices left out. stream.lateness keeps slices open longer.")
        return facts["rows"]


def check_source(key: str, source: Source, streamed: str) -> None:
    if not source.path:
        raise InputError(f"{key}.path: following needs a pattern, such as incoming/*.csv.")
    if source.modes and streamed not in source.modes:
        raise InputError(f'stream.mode: {key} has no mode "{streamed}".')
    for name, mode in source.table_modes.items():
        if name == streamed and mode.part:
            raise InputError(f"{key}.modes.{name}: a part of the calendar comes round again. Follow bins: use `every`.")
        if mode.standardize:
            raise InputError(f"{key}.modes.{name}.standardize needs all the data at once. Remove it, to follow files.")


def grown_checksum(path: Path, size: int, earlier: list[int] | None, comm: Communicator) -> int:
    """Refuses a file that no longer begins with what was taken from it. Collective."""
    with comm.agreement():
        if comm.is_root and earlier and checksum(path, earlier[0]) != earlier[1]:
            raise InputError(f"{path} was rewritten after it was taken. Give new rows a new file, or append them.")
        digest = checksum(path, size) if comm.is_root else 0
    return comm.broadcast(digest)


def read_file(name: str, path: Path, timeline: Timeline, tracker: Tracker) -> list[Dataset]:
    """One dataset, or for a mean its sums and its counts. It leaves the tracker as it was. Collective."""
    streamed = tracker.settings.mode
    source = without_empty_bins(tracker.config.tensors[name], streamed).model_copy(update={"path": [path]})
    sources, (statistic, column) = [source], source.statistic
    if statistic == "mean":
        sources = [
            source.model_copy(update={"value": {part: column} if column else part, "absent": "missing"})
            for part in ("sum", "count")
        ]
    datasets = [read_dataset({name: each}, tracker.comm, tracker.backend.threads) for each in sources]
    [tensor] = datasets[0].tensors
    tensor.absent = source.absent or tensor.absent
    outline_of(tensor, datasets[0], tracker)
    timeline.positions(datasets[0].labels[streamed])
    with tracker.comm.agreement():
        for chunk in tensor.chunks if statistic != "mean" else []:
            check_values(
                str(path),
                chunk,
                tensor.modes,
                tracker.config.tensors[name].loss,
                datasets[0].labels,
                tracker.config.dtype,
            )
    return datasets


def how_files_are_read(tracker: Tracker) -> dict[str, Any]:
    """What has to stay as it was, for new files to mean what the old ones did."""
    facts: dict[str, Any] = {}
    for name, source in tracker.config.tensors.items():
        own = source.model_dump(mode="json", by_alias=True, exclude_none=True)
        modes = own.get("modes")
        for mode, keys in modes.items() if isinstance(modes, dict) else []:
            facts |= {f"tensors.{name}.modes.{mode}.{key}": keys.get(key) for key in ("part", "every", "edges", "from")}
        facts |= {f"tensors.{name}.{key}": own.get(key) for key in ("value", "timezone", "where", "absent")}
    return facts
