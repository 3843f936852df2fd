"""Finds the files whose writers have finished, and tells by their content whether they were taken before. Only the
first process looks at the files. Every process keeps the `FileLog`.

A file is taken once it has been unchanged for a second, and no program on this machine has it open for writing. Text
whose last line has no end has to be unchanged for ten seconds. A file waits for an unfinished one before it in the
order of names, but a log's rotated files do not wait for the log. An empty file is ignored, and so is a name that ends
in `.tmp`, `.part` or the like.

Files of two sources may begin alike. So a file is taken for one already seen only if it has all the same bytes, once
unpacked; or if it begins with them, and the names show that it is that file.

- A file that is renamed, compressed, unpacked or moved is recognised, and counts nothing.
- Of a file that grows, the new rows are taken. If it is then rotated, its name has to extend the old one, as
  `events.csv.1` does, or a new file has to take the old name.
- A whole copy, or a first part under a name such as `events.csv.bak`, is listed under `duplicate_files`.
- A new file under a rotated one's name is taken if the pattern also matches the rotated one, or if all its rows are in
  later slices.
- A file that is edited or replaced in any other way is reported and left out, since its rows may be in the model.
- Under `file_column`, a file that is renamed to another label is a new file, and a rotated one keeps its label. If
  `path` can match files in several folders, the label is always the path from the folder above those.
"""

import hashlib
import math
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import psutil

from hpctensor.errors import InputError, reading
from hpctensor.io.files import compression_of, file_label, find_files, format_of, open_bytes, packing_of
from hpctensor.io.labels.order import natural_order

QUIET_SECONDS = 1.0
# For text whose last line has no end: its writer may be on another machine, and between two writes.
QUIET_SECONDS_IN_MID_LINE = 10.0
PATIENCE_SECONDS = 60.0

_DRAFT_ENDINGS = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".swp", "~")
_HEAD_LINES = 4
_HEAD_BYTES = 2**16


class Stamp(NamedTuple):
    """What shows, without opening a file, that it may have changed."""

    size: int
    modified: int
    inode: int

    @staticmethod
    def of(path: Path) -> "Stamp | None":
        with suppress(OSError):
            status = path.stat()
            return Stamp(status.st_size, status.st_mtime_ns, status.st_ino)
        return None


class Watcher:
    """Polls the files under some patterns."""

    def __init__(self, patterns: list[Path], own_files: list[Path], notify: Callable[[str], None]) -> None:
        self._patterns = patterns
        self._own_files = own_files
        self._notify = notify
        self._blocker = ""
        self._blocked_since = 0.0
        self._changed: dict[str, tuple[Stamp, float]] = {}
        """Each file that waits, and since when it has been as it is."""
        self.present: dict[str, Stamp] = {}
        """Every file that the last poll found."""

    @property
    def is_waiting(self) -> bool:
        return bool(self._changed)

    def ready(self, known: Mapping[str, Stamp | None]) -> list[tuple[str, Stamp]]:
        """The new or changed files in natural order. An unfinished one holds back those that could close its slices."""
        now = time.monotonic()
        self.present = self._stamps()
        self._changed = {
            name: self._changed[name] if name in self._changed and self._changed[name][0] == stamp else (stamp, now)
            for name, stamp in self.present.items()
            if known.get(name) != stamp
        }
        quiet = {name for name, (_, since) in self._changed.items() if _is_quiet(Path(name), now - since)}
        busy = _open_for_writing() if quiet else set()
        finished = {name for name in quiet if os.path.realpath(name) not in busy}
        ready: list[tuple[str, Stamp]] = []
        blockers: list[str] = []
        for name in natural_order(self._changed):
            if name not in finished:
                blockers += [name] * (name not in known)
            elif all(_is_rotated(name, blocker) for blocker in blockers):
                ready.append((name, self.present[name]))
        self._watch_blocker(blockers[0] if blockers else "", now)
        return ready

    def _watch_blocker(self, name: str, now: float) -> None:
        if name != self._blocker:
            self._blocker, self._blocked_since = name, now
        elif name and now - self._blocked_since >= PATIENCE_SECONDS:
            self._blocked_since = math.inf
            self._notify(f"{name} is still being written. It and the files after it wait until it is closed.")

    def _stamps(self) -> dict[str, Stamp]:
        paths = []
        for pattern in self._patterns:
            with suppress(InputError):
                paths += find_files([pattern])
        return {
            str(path): stamp
            for path in paths
            if not path.name.lower().endswith(_DRAFT_ENDINGS)
            and path not in self._own_files
            and (stamp := Stamp.of(path))
        }


class Content(NamedTuple):
    """What a file holds once it is unpacked."""

    size: int
    digest: str
    head: str
    """The digest of its first lines. It is empty if `digest` is the CRC-32 of the file as it was stored."""


@dataclass
class TakenFile:
    """A file that the stream has taken, and what became of its rows."""

    name: str
    """Where it was last seen."""
    content: Content
    parts: list[str] = field(default_factory=list)
    """The digests of shorter copies."""
    last: float = -math.inf
    """The position of its latest slice."""
    is_edited: bool = False
    """Whether a file that begins alike has replaced it. That one is refused under any name that it gets later."""
    rows: int = 0
    late: int = 0
    stray: int = 0
    left_out: dict[str, int] = field(default_factory=dict)


class PassedFile(NamedTuple):
    """A file none of whose rows were taken."""

    digest: str
    left_out: dict[str, int]


class Match(NamedTuple):
    """How a file stands to the taken file `number`: the `same`, a `part` from its start, `grown`, or in its place."""

    content: Content
    relation: Literal["new", "same", "part", "grown", "replaces"]
    number: int = -1
    is_copy: bool = False
    """Whether a file that is the `same` is a second one, and not the taken one under another name."""
    is_doubtful: bool = False
    """Whether finding a taken file under another name could change the answer."""


@dataclass
class FileLog:
    """The files that one tensor has taken, known by their content, and the names under which they were seen."""

    taken: list[TakenFile] = field(default_factory=list)
    numbers: dict[str, int] = field(default_factory=dict)
    """For each name, the taken file that it last held."""
    rejected: dict[str, str] = field(default_factory=dict)
    duplicates: dict[str, str] = field(default_factory=dict)
    waiting: dict[str, str] = field(default_factory=dict)
    """A file that can be read in two ways, and then the files that came after it, each with the reason."""
    stamps: dict[str, Stamp | None] = field(default_factory=dict)
    """For each name, the file as it was last examined, or None if it is to be examined again."""
    passed: dict[str, PassedFile] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A key such as `format` may have been put right since.
        self.stamps |= dict.fromkeys([*self.rejected, *list(self.waiting)[:1], *(() if self.taken else self.passed)])
        self._by_digest: dict[str, int] = {}
        self._by_head: dict[str, set[int]] = defaultdict(set)
        for number in range(len(self.taken)):
            self._index(number)

    def recognize(self, name: str, place: str, present: Mapping[str, Stamp]) -> Match:
        """Reads a file through, and compares it with those taken. `place` is what its path adds to its meaning.

        Files of two sources may well begin alike. So short of being equal to a taken file in every byte, a file is
        taken for that one only if their names show it too.
        """

        def holds(other: str, number: int) -> bool:
            is_unchanged = other in present and present[other] == self.stamps.get(other)
            return other != name and self.numbers.get(other) == number and is_unchanged

        def is_succeeded(number: int) -> bool:
            """Whether another file has got its name, as when a log is rotated."""
            former = self.taken[number]
            is_changed = former.name in present and not holds(former.name, number)
            return is_changed and not _starts_with(former.name, place, former.content)

        path = Path(name)
        heads = _heads(path, place)
        own = [self.numbers[name]] if name in self.numbers else []
        alike = [*own, *sorted({number for head in heads for number in self._by_head.get(head, ())}, reverse=True)]
        digests = _digests(path, place, {self.taken[number].content.size for number in alike})
        content = Content(*max(digests.items()), heads[-1])
        renamed = [number for number in alike if self._is_renamed(self.taken[number].name, name, present)]
        for number in [*renamed, *alike]:
            start = self.taken[number].content
            if digests.get(start.size) == start.digest and (number in renamed or is_succeeded(number)):
                is_copy = holds(self.taken[number].name, number)
                return Match(content, "same" if start == content else "grown", number, is_copy)
        if (equal := self._by_digest.get(content.digest)) is not None:
            return Match(content, "same" if self.taken[equal].content == content else "part", equal, is_copy=True)
        if found := self._recognize_by_crc(name):
            return Match(content, *found)
        for number in renamed:
            if self.taken[number].name != name and _starts_with(self.taken[number].name, place, content):
                return Match(content, "part", number)
        for number in (number for number in alike if self.taken[number].is_edited):
            if any(self._is_renamed(old, name, present) for old, held in self.numbers.items() if held == number):
                return Match(content, "replaces", number)
        last = None if name in self.duplicates else self.numbers.get(name, self._packed_by_crc(name))
        if last is not None:
            former = self.taken[last]
            has_moved = name in self.numbers and former.name != name
            # A copy may be a backup, made before an edit. Then the two begin alike.
            if former.content.head == content.head or not (has_moved or any(holds(n, last) for n in self.numbers)):
                return Match(content, "replaces", last, is_doubtful=True)
        return Match(content, "new")

    def _is_renamed(self, old: str, new: str, present: Mapping[str, Stamp]) -> bool:
        """Whether a name is an older one, or what rotating, packing or moving a file makes of that."""
        if _is_rotated(new, old):
            return True
        if old in present:
            return False
        before, now = self.stamps.get(old), present.get(new)
        old_stem, new_stem = (file_label(Path(Path(each).name)) for each in (old, new))
        is_near = Path(old).parent == Path(new).parent or not Path(old).parent.exists()
        is_moved = is_near or (before is not None and now is not None and before.inode == now.inode)
        return before == now or (is_moved and _is_rotated(new_stem, old_stem))

    def note(self, name: str, stamp: Stamp, match: Match) -> int:
        """Records that `name` holds a file whose rows are in the stream, and returns the file's number."""
        number = match.number
        if match.relation in ("new", "replaces"):
            number = len(self.taken)
            self.taken.append(TakenFile(name, match.content))
        taken = self.taken[number]
        self.pass_over(name, stamp)
        self.numbers[name] = number
        if taken.name != name and taken.name in self.rejected:
            # What stands in the file's old place may have been refused only because the file had not been found.
            self.stamps[taken.name] = None
        if match.relation == "part":
            taken.parts = list({*taken.parts, match.content.digest})
        else:
            if match.relation == "grown" and number in map(self.numbers.get, self.duplicates):
                taken.parts.append(taken.content.digest)
            elif match.relation == "grown":
                self._by_digest.pop(taken.content.digest, None)
            self._by_head[taken.content.head].discard(number)
            taken.content = match.content
        if match.relation == "part" or (match.relation == "same" and match.is_copy):
            self.duplicates[name] = taken.name
        else:
            taken.name = name
        self._index(number)
        return number

    def pass_over(self, name: str, stamp: Stamp, reason: str | None = None) -> None:
        """Leaves a file alone until it changes."""
        self.stamps[name] = stamp
        if self.duplicates.pop(name, None):
            self.numbers.pop(name, None)
        self.rejected.pop(name, None)
        self.waiting.pop(name, None)
        self.passed.pop(name, None)
        if reason:
            self.rejected[name] = reason

    def count_passed(self, name: str, passed: PassedFile, gone: Iterable[str]) -> None:
        """Records the rows of a file that was passed over, in place of any record under a name that is `gone`."""
        for other in gone:
            if self.passed[other].digest == passed.digest:
                del self.passed[other]
        self.passed[name] = passed

    def hold(self, name: str, stamp: Stamp, reason: str) -> None:
        """Lets a file wait until it changes, or until `release` is called."""
        self.stamps[name] = stamp
        self.rejected.pop(name, None)
        self.waiting[name] = reason

    def release(self) -> None:
        """Makes the waiting files arrive again."""
        for name in self.waiting:
            del self.stamps[name]
        self.waiting = {}

    def _index(self, number: int) -> None:
        taken = self.taken[number]
        self._by_head[taken.content.head].add(number)
        self._by_digest |= dict.fromkeys([taken.content.digest, *taken.parts], number)

    def _recognize_by_crc(self, name: str) -> tuple[Any, int] | None:
        """Looks among the taken files that are known only by the CRC-32 of their stored bytes."""
        path, unseen = Path(name), self._by_head[""]
        for numbers in (unseen & {self.numbers.get(name)}, unseen) if unseen else ():
            known = {self.taken[number].content[:2]: number for number in numbers}
            for opener in (_open_content, _open_stored) if known else ():
                with reading(path), opener(path) as file:
                    sums = _running(_Crc32(), file, {size for size, _ in known})
                for size, crc in sorted(sums.items(), reverse=True):
                    if (size, crc) in known:
                        return "same" if size == max(sums) else "grown", known[size, crc]
        return None

    def _packed_by_crc(self, name: str) -> int | None:
        """A compressed file that is known only by its CRC-32, and may have been unpacked to `name`."""
        names = ((Path(self.taken[number].name), number) for number in self._by_head[""])
        return next((number for path, number in names if compression_of(path) and path.stem == Path(name).name), None)


class _Crc32:
    """CRC-32 with the interface of hashlib's hashes."""

    total = 0

    def update(self, data: bytes) -> None:
        self.total = zlib.crc32(data, self.total)

    def hexdigest(self) -> str:
        return f"{self.total:x}"


def _open_stored(path: Path) -> IO[bytes]:
    return path.open("rb")


def _open_content(path: Path) -> AbstractContextManager[IO[bytes]]:
    # A workbook is a zip archive too, but no compressed file.
    return _open_stored(path) if packing_of(path) == "zip" and not compression_of(path) else open_bytes(path)


def _heads(path: Path, place: str) -> list[str]:
    """The digests of a file's first line, first two lines and so on. One is the head of any file that it grew from."""
    with reading(path), _open_content(path) as file:
        lines = [line for line in file.read(_HEAD_BYTES).splitlines() if not line.startswith((b"#", b"%"))]
    heads = (b"\n".join([place.encode(), *lines[:count]]) for count in range(1, _HEAD_LINES + 1))
    return [hashlib.sha256(head).hexdigest()[:16] for head in heads]


def _digests(path: Path, place: str, sizes: Iterable[int], to_end: bool = True) -> dict[int, str]:
    with reading(path), _open_content(path) as file:
        return _running(hashlib.sha256(place.encode()), file, sizes, to_end)


def _starts_with(name: str, place: str, start: Content) -> bool:
    with suppress(InputError):
        return start.digest in _digests(Path(name), place, [start.size], to_end=False).values()
    return False


def _running(digest: Any, file: IO[bytes], sizes: Iterable[int], to_end: bool = True) -> dict[int, str]:
    """In one pass, the digest of so many first bytes for each size that the file reaches, and that of all of them."""
    digests, position = {}, 0
    for size in [*sorted(sizes), *[2**63] * to_end]:
        while data := file.read(min(size - position, 2**20)):
            digest.update(data)
            position += len(data)
        digests[position] = digest.hexdigest()[:32]
        if position < size:
            break
    return digests


def _is_rotated(name: str, log: str) -> bool:
    """Whether a name is a log's, or one such as events.csv.1, which comes after it although its rows come before."""
    return name.startswith(log) and not name[len(log) : len(log) + 1].isalnum()


def _is_quiet(path: Path, seconds_unchanged: float) -> bool:
    if seconds_unchanged < QUIET_SECONDS:
        return False
    if seconds_unchanged >= QUIET_SECONDS_IN_MID_LINE or format_of(path) not in (None, "csv", "jsonl", "tns"):
        return True
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(file.seek(0, 2) - 1, 0))
        return file.read(1) in (b"\n", b"") or bool(packing_of(path))
    return False


def _open_for_writing() -> set[str]:
    """The files that any process on this machine is writing, of the processes that the user may look at."""
    names = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            names |= {file.path for file in process.open_files() if getattr(file, "mode", "r") != "r"}
    return names
