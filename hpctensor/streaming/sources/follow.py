"""Takes files as they arrive, each once, and gives their slices as those close.

A malformed file is reported, and tried again when it changes and each time the command starts. Its rows are counted
under `left_out`, unless it cannot be cut into rows or was taken before it grew. The order of the files in a backlog
does not matter: all that are ready are read before a slice closes, up to 33 million rows for each process.

Three things about a column are decided once, by the first rows that show them: whether the day or the month comes
first, the decimal mark, and whether `7.0` is the label `7`. A later file that contradicts one is malformed. Until then,
a file that holds only values such as `01/02/2023` waits under `waiting_files`, as do those after it, and no slice
closes. The wait ends when a later file settles the question, the command is started with `format` or `decimal`, or the
file is removed. Leave the other waiting files in place, since the checkpoint has no copy of them.

A later run may change a tensor's `path`. It may add `unit`, `origin` or `encoding`, and a `format` or `decimal` that
agrees with the files taken so far. Any other change to the keys for reading is refused.
"""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.config.modes import Mode
from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.dataset import ReadDataset, count_rows, read_dataset
from hpctensor.io.files import file_label, fixed_folder
from hpctensor.io.reading import HASHES, NoRows
from hpctensor.io.tables.header import plain
from hpctensor.io.tables.spelling import AmbiguousSpelling, Spelling
from hpctensor.labels import Labels, as_text
from hpctensor.objective.domain import check_values
from hpctensor.streaming.slices import Slice
from hpctensor.streaming.sources.buffer import BufferRecord, SliceBuffer
from hpctensor.streaming.sources.read_ahead import ReadAhead
from hpctensor.streaming.sources.slicing import (
    Timeline,
    bins_of,
    schema_of,
    slice_hashes,
    slice_tensor,
    without_empty_bins,
)
from hpctensor.streaming.sources.watch import FileLog, Match, PassedFile, Stamp, Watcher
from hpctensor.streaming.tracker import Tracker
from hpctensor.tensor import Dataset
from hpctensor.words import counted

# For each process. Below it a whole backlog is read before any slice closes, so the files' order does not matter.
_MOST_ROWS_HELD = 2**25
_FILES_CONSULTED = 3
_INDICES = Mode.model_validate({"column": "index", "every": 1})


@dataclass(frozen=True)
class FollowedTensorRecord:
    """What one tensor knows of its files."""

    log: FileLog = field(default_factory=FileLog)
    spelling: Spelling = field(default_factory=Spelling)
    numeric_labels: dict[str, np.ndarray] = field(default_factory=dict)
    """For some modes, labels that are known only by their value, so that any spelling of it is the same label."""
    has_backlog: bool = False
    unmatched: list[tuple[str, str]] | None = None
    """The values of `where` that no row has had, or None before the first file."""


@dataclass(frozen=True)
class FilesRecord:
    """The files that were taken, and their rows in the slices that are open."""

    tensors: dict[str, FollowedTensorRecord]
    buffer: BufferRecord


class FollowedFiles:
    """The files of all the tensors, and the slices that they fill. Every process makes each call."""

    def __init__(self, tracker: Tracker, record: FilesRecord | None, notify: Callable[[str], None]) -> None:
        self._tracker = tracker
        self._notify = notify
        self._tensors = {
            name: _FollowedTensor(name, tracker, record.tensors[name] if record else FollowedTensorRecord(), notify)
            for name in tracker.config.tensors
        }
        timelines = {name: tensor.timeline for name, tensor in self._tensors.items()}
        self._buffer = SliceBuffer(tracker, timelines, record.buffer if record else None)

    def to_record(self) -> FilesRecord:
        tensors = {name: tensor.to_record() for name, tensor in self._tensors.items()}
        return FilesRecord(tensors, self._buffer.to_record())

    def take_ready(self) -> Iterator[None]:
        """Takes the files that are ready, and pauses after each, in a state that a checkpoint can hold."""
        for tensor in self._tensors.values():
            tensor.poll()
        for tensor in self._tensors.values():
            yield from tensor.take_queued(self._buffer)

    @property
    def are_coming(self) -> bool:
        """Whether the last poll found files that were not taken yet."""
        return any(tensor.are_coming for tensor in self._tensors.values())

    def next_slice(self, is_over: bool) -> Slice | None:
        """The next slice that can close, which stays until `close` is called. At the end, all of them can."""
        if not is_over and any(tensor.has_backlog or tensor.log.waiting for tensor in self._tensors.values()):
            return None
        return self._buffer.next_slice(is_over)

    def close(self) -> None:
        self._report_strays(self._buffer.close())

    def finish(self) -> None:
        """Reports the rows that no slice has taken."""
        self._report_strays(self._buffer.drop_strays(np.inf))

    def left_out(self) -> dict[str, dict[str, int]]:
        totals: dict[str, Counter] = {name: Counter() for name in self._tensors}
        for name, tensor in self._tensors.items():
            for file in tensor.log.taken:
                totals[name].update(file.left_out | {"for closed slices": file.late, "at stray times": file.stray})
            for passed in tensor.log.passed.values():
                totals[name].update(passed.left_out)
        return {name: dict(+counts) for name, counts in totals.items()}

    def unmatched(self) -> dict[str, list[tuple[str, str]]]:
        return {name: tensor.unmatched or [] for name, tensor in self._tensors.items()}

    def summary(self) -> dict[str, Any]:
        logs = [tensor.log for tensor in self._tensors.values()]
        late: Counter[str] = Counter()
        for file in (file for log in logs for file in log.taken):
            late[file.name] += file.late
        return {
            "files": len({(file.name, file.content.digest) for log in logs for file in log.taken}),
            "rejected_files": dict(sorted(item for log in logs for item in log.rejected.items())),
            "duplicate_files": dict(sorted(item for log in logs for item in log.duplicates.items())),
            "waiting_files": {name: reason for log in logs for name, reason in log.waiting.items()},
            "late_rows": dict(+late),
        }

    def _report_strays(self, strays: Counter[tuple[str, int]]) -> None:
        for (name, number), rows in strays.items():
            file = self._tensors[name].log.taken[number]
            file.stray += rows
            self._notify(f"{file.name}: {counted(rows, 'row')} at stray times, apart from the stream, left out.")


class _FollowedTensor:
    """Reads one tensor's files into the buffer. Every process makes each call."""

    def __init__(
        self, name: str, tracker: Tracker, record: FollowedTensorRecord, notify: Callable[[str], None]
    ) -> None:
        config, streamed = tracker.config, tracker.settings.mode
        self._name = name
        self._tracker = tracker
        self._comm = tracker.comm
        self._notify = notify
        self._source = source = config.tensors[name]
        _check_source(f"tensors.{name}", source, streamed)
        bins = bins_of(source, streamed) if source.table_modes or streamed in source.labelled_modes else _INDICES
        self.timeline = Timeline(bins, source.timezone, f"tensors.{name}.modes.{streamed}")
        own_files = [path.absolute() for path in (config.output, config.checkpoint_path) if path]
        self._watcher = Watcher(source.path or [], own_files, notify)
        self.log = record.log
        self._spelling = record.spelling
        self._numeric_labels = record.numeric_labels
        self.unmatched = (record.unmatched or []) if record.log.taken else None
        self._queue: deque[tuple[str, Stamp]] = deque()
        self._read_ahead = ReadAhead(source, streamed, lambda paths: self._read(*paths, by_file=True), self._comm)
        self.are_coming = False
        self.has_backlog = record.has_backlog
        """Whether files that were ready are still to be read. They may have rows for any open slice."""

    def to_record(self) -> FollowedTensorRecord:
        return FollowedTensorRecord(self.log, self._spelling, self._numeric_labels, self.has_backlog, self.unmatched)

    def poll(self) -> None:
        ready = self._watcher.ready(self.log.stamps) if self._comm.is_root else []
        has_left = self._blocker is not None and self._blocker not in self._watcher.present
        ready, self.are_coming, has_left = self._comm.broadcast((ready, self._watcher.is_waiting, has_left))
        self._queue = deque(ready)
        self.has_backlog = bool(ready) or (self.has_backlog and self.are_coming)
        if has_left:
            self._release()

    def take_queued(self, buffer: SliceBuffer) -> Iterator[None]:
        held, deferred = 0, set()
        while self._queue:
            file, stamp = self._queue.popleft()
            blocker, spelling, match = self._blocker, self._spelling, None
            try:
                match = self._recognize(file)
                # Log rotation renames several files at once, and the rest of the queue may show where one went.
                if match.is_doubtful and self._queue and file not in deferred:
                    deferred.add(file)
                    self._queue.append((file, stamp))
                    continue
                held += self._take(file, stamp, match, buffer)
            except AmbiguousSpelling as error:
                self._hold(file, stamp, str(error))
            except InputError as error:
                if self._is_still_there(file, stamp):
                    self._pass_over(file, stamp, match, error)
            if held >= _MOST_ROWS_HELD * self._comm.size:
                self._queue.clear()
            self.has_backlog = bool(self._queue)
            if self.log.waiting and (spelling != self._spelling or blocker not in (None, self._blocker)):
                self._release()
            yield

    def _pass_over(self, file: str, stamp: Stamp, match: Match | None, error: InputError) -> None:
        """Leaves a file that has no row for the stream, or else is rejected, and counts its rows."""
        reason = str(error) if Path(file).name in str(error) else f"{file}: {error}"
        if isinstance(error, NoRows):
            self.log.pass_over(file, stamp)
            self._note_unmatched(error.unmatched)
            left_out = error.left_out
        else:
            self.log.pass_over(file, stamp, reason)
            # The first rows of a file that has grown are in the stream.
            left_out = self._rows(file, "in rejected files") if match and match.relation != "grown" else {}
        if match and left_out:
            self._count_passed(file, match, left_out)
        if left_out or file in self.log.rejected:
            self._notify(f"{reason} The file is passed over, and the stream goes on.")

    def _count_passed(self, file: str, match: Match, left_out: dict[str, int]) -> None:
        gone = self._comm.broadcast([name for name in self.log.passed if name not in self._watcher.present])
        self.log.count_passed(file, PassedFile(match.content.digest, left_out), gone)

    def _rows(self, file: str, cause: str) -> dict[str, int]:
        """A file's rows under a cause, if it is a table that can be cut into rows."""
        with suppress(InputError):
            return (
                {cause: count_rows(self._name, self._source, Path(file), self._comm)}
                if self._source.table_modes
                else {}
            )
        return {}

    def _note_unmatched(self, own: list[tuple[str, str]]) -> None:
        self.unmatched = [each for each in own if self.unmatched is None or each in self.unmatched]

    @property
    def _blocker(self) -> str | None:
        """The file that can be read in two ways, behind which others wait."""
        return next(iter(self.log.waiting), None)

    def _hold(self, file: str, stamp: Stamp, reason: str) -> None:
        """Lets an ambiguous file wait, having tried it together with files that may rule out the other reading."""
        is_first, spelling = self._blocker in (None, file), self._spelling
        for other in [taken.name for taken in self.log.taken[-_FILES_CONSULTED:]] if is_first else [self._blocker]:
            with suppress(InputError):
                self._spelling = self._read(Path(str(other)), Path(file))[0].spelling
        self.log.hold(file, stamp, reason)
        if is_first and spelling == self._spelling:
            self._notify(f"{reason} This file and those after it wait until then, or until a later file settles it.")

    def _release(self) -> None:
        """The next poll finds the files that waited, and those of the queue, in their order."""
        self.log.release()
        self._queue.clear()
        self.has_backlog = self.are_coming = True

    def _recognize(self, file: str) -> Match:
        with self._comm.agreement():
            is_root = self._comm.is_root
            match: Any = self.log.recognize(file, self._partition(file), self._watcher.present) if is_root else None
        return self._comm.broadcast(match)

    def _partition(self, file: str) -> str:
        """What a file's path says of its rows: its folders called key=value, and its label under `file_column`."""
        folders = Path(file).parent.parts[::-1]
        nearest = list(takewhile(lambda folder: "=" in folder, folders))
        columns = {plain(column) for mode in self._source.table_modes.values() for column in mode.own_columns}
        columns |= set(map(plain, self._source.derived_from))
        further = (folder for folder in folders[len(nearest) :] if "=" in folder)
        named = [folder for folder in further if plain(folder.split("=")[0]) in columns]
        return "/".join([*nearest, *named, *self._labels([Path(file)]).values()])

    def _labels(self, paths: Sequence[Path]) -> dict[Path, str]:
        """Those of `file_column`. Files in several folders may come to repeat their names, so the folders count."""
        if not self._source.file_column:
            return {}
        top = os.path.commonpath(list(map(fixed_folder, self._source.path or [])))
        return {path: file_label(Path(os.path.relpath(path, top))) for path in paths}

    def _is_still_there(self, file: str, stamp: Stamp) -> bool:
        """Whether the name has held one file since the poll. If not, the next poll finds what became of it."""
        now = self._comm.broadcast(Stamp.of(Path(file)) if self._comm.is_root else None)
        return now is not None and now.inode == stamp.inode and now.size >= stamp.size

    def _take(self, file: str, stamp: Stamp, match: Match, buffer: SliceBuffer) -> int:
        """Returns how many rows it has read. A file that has grown is read again, in place of what it brought."""
        if not match.content.size:
            self.log.pass_over(file, stamp)
            return 0
        if match.relation in ("same", "part"):
            self.log.note(file, stamp, match)
            if original := self.log.duplicates.get(file):
                self._count_passed(file, match, self._rows(file, "in copies of files"))
                advice = f"If it is another source's, name the sources with tensors.{self._name}.file_column."
                self._notify(f"{file} repeats {original}, and its rows are not counted again. {advice}")
            return 0
        if match.relation == "replaces":
            datasets = self._read_replacement(file, match)
        else:
            later = (queued for queued in self._queue if queued[0] not in self.log.numbers)
            datasets = self._read_ahead.take(file, stamp, later, self._spelling) or self._read(Path(file))
        if not self._is_still_there(file, stamp):
            return 0
        self._spelling = datasets[0].spelling
        if self._blocker not in (None, file):
            self.log.hold(file, stamp, f"{file} waits behind {self._blocker}.")
            return 0
        tracker, [tensor] = self._tracker, datasets[0].tensors
        number = self.log.note(file, stamp, match)
        taken = self.log.taken[number]
        taken.last = self._span(datasets[0])[1]
        tracker.schemas[self._name] = schema_of(tensor, datasets[0], tracker)
        cut = slice_hashes if self._source.statistic[0] == "distinct" else slice_tensor
        parts = [cut(dataset.tensors[0], dataset, tracker) for dataset in datasets]
        self._note_unmatched(tensor.unmatched)
        spent = taken.rows and taken.rows - buffer.tensors[self._name].withdraw(number)
        _, uncovered = tensor.uncovered.get(tracker.settings.mode, (0.0, 0.0))
        late = buffer.add(self._name, number, parts, datasets[0].labels[tracker.settings.mode].gather(), uncovered)
        late -= spent
        taken.rows = int(parts[0].rows.sum())
        taken.left_out = tensor.left_out
        if late > 0:
            taken.late += late
            rows = counted(late, "row")
            self._notify(f"{file}: {rows} for closed slices left out. stream.lateness keeps slices open longer.")
        return taken.rows

    def _read_replacement(self, file: str, match: Match) -> list[ReadDataset]:
        """Reads a file that has replaced a taken one, if it is all later. Any other could repeat that one's rows."""
        former = self.log.taken[match.number]
        former.is_edited |= former.content.head == match.content.head
        rewritten = f"{file} was rewritten after it was taken"
        try:
            datasets = self._read(Path(file))
        except (AmbiguousSpelling, NoRows):
            raise
        except InputError as error:
            raise InputError(f"{rewritten}, and cannot be read: {error}") from error
        if self._span(datasets[0])[0] <= former.last:
            raise InputError(
                f"{rewritten}, and may repeat its rows. Append new rows, or give them a file of their own. "
                f"If logs are rotated, have tensors.{self._name}.path match the rotated ones too."
            )
        return datasets

    def _span(self, dataset: Dataset) -> tuple[float, float]:
        """The positions of the first and the last slice in which a file has cells."""
        streamed, [tensor] = self._tracker.settings.mode, dataset.tensors
        positions = self.timeline.positions(dataset.labels[streamed].gather())
        own = [positions[chunk.coords[tensor.modes.index(streamed)]] for chunk in tensor.chunks if len(chunk)]
        before, last = self._comm.max(np.max([(-np.inf, -np.inf), *((-at.min(), at.max()) for at in own)], axis=0))
        return float(-before), float(last)

    def _read(self, *paths: Path, by_file: bool = False) -> list[ReadDataset]:
        """One dataset, or for a mean its sums and its counts. It leaves the tracker as it was."""
        tracker, streamed = self._tracker, self._tracker.settings.mode
        source = without_empty_bins(self._source.unstandardized(), streamed).model_copy(update={"path": list(paths)})
        statistic, column = source.statistic
        sources = [source]
        if statistic == "mean":
            sources = [
                source.model_copy(update={"value": {part: column} if column else part, "absent": "missing"})
                for part in ("sum", "count")
            ]
        elif statistic == "distinct":
            sources = [source.model_copy(update={"value": {HASHES: column}})]
        read = partial(read_dataset, spelling=self._spelling, by_file=by_file, file_labels=self._labels(paths))
        datasets = [read({self._name: each}, self._comm, tracker.backend.threads, may_be_zero=True) for each in sources]
        for dataset in datasets:
            for mode in dataset.labels.keys() & self._numeric_labels.keys():
                dataset.labels[mode] = _respelled_as(dataset.labels[mode], self._numeric_labels[mode])
        [tensor], labels = datasets[0].tensors, datasets[0].labels
        tensor.absent = source.absent or tensor.absent
        if not self._comm.sum([sum(map(len, tensor.chunks))])[0]:
            raise NoRows(f"{paths[-1]} has no value other than zero.", tensor.left_out, tensor.unmatched)
        if not by_file:
            schema_of(tensor, datasets[0], tracker)
        self.timeline.positions(labels[streamed].gather())
        with self._comm.agreement():
            for chunk in tensor.chunks if statistic not in ("mean", "distinct") else []:
                check_values(str(paths[-1]), chunk, tensor.modes, self._source.loss, labels, tracker.config.dtype)
        return datasets


def _respelled_as(labels: Labels, numbers: np.ndarray) -> Labels:
    """Gives a label such as "1.50" the spelling of its number, if that is among `numbers`."""
    if labels.dtype != object:
        return labels
    rows = Labels(numbers).find(labels.gather())
    return Labels(np.where(rows < 0, labels.gather(), as_text(numbers[rows])))


def _check_source(key: str, source: Source, streamed: str) -> None:
    if not source.path:
        raise InputError(f"{key}.path: following needs a pattern, such as incoming/*.csv.")
    if source.modes and streamed not in source.modes:
        raise InputError(f'stream.mode: {key} has no mode "{streamed}".')
    for name, mode in source.table_modes.items():
        if name == streamed and mode.part:
            raise InputError(f"{key}.modes.{name}: a part of the calendar comes round again. Follow bins: use `every`.")
