"""Writing files: which job may write one, and how it appears whole or not at all.

A job claims an output with a lease: a hidden file beside it, which a thread keeps touching. That needs no `flock`,
which Lustre and NFS may lack or honour on one node only, and it lapses when the job is killed.

It needs no agreement between clocks either. After a kill on the same node the next job starts at once, and on another
node once it has watched the lease stand still. A job that was suspended for that long can no longer replace the file.
"""

import glob
import io
import os
import secrets
import socket
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec
from weakref import WeakKeyDictionary

import psutil

from hpctensor.errors import InputError, argument
from hpctensor.io.files import find_files
from hpctensor.parallel.communicator import Communicator
from hpctensor.words import escaped

if TYPE_CHECKING:
    from filelock import SoftFileLease

P = ParamSpec("P")

# Every release has to use the same length of lease, or filelock refuses to compare them.
_LEASE_SECONDS = 60
_HEARTBEAT_SECONDS = 1
# Where its process is not on this node's list. It may still live in another container of the same name.
_HEARTBEATS_MISSED_BY_THE_DEAD = 5

_claiming_threads: WeakKeyDictionary["SoftFileLease", int] = WeakKeyDictionary()


@contextmanager
def claimed_outputs(
    outputs: Iterable[Path], inputs: Iterable[Path], overwrite: bool, comm: Communicator
) -> Iterator[None]:
    """Keeps other jobs from the outputs until the block ends, and first refuses those that `check_outputs` does.

    Entering is collective, and leaving is not. `inputs` may be patterns. A thread may claim its own outputs again.
    """
    with ExitStack() as leases:
        with comm.agreement():
            if comm.is_root:
                paths = list(outputs)
                # In one order, so that of two jobs that start together, one gets them all.
                for path in sorted(paths):
                    lease = leases.enter_context(_leased(path))
                    if lease.lock_counter == 1:
                        _claiming_threads[lease] = threading.get_ident()
                        remove_leftovers(path)
                    elif _claiming_threads.get(lease) != threading.get_ident():
                        raise _taken(path, lease)
                check_outputs(paths, with_matches(inputs), overwrite)
        yield


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuses an output that is one of the input files, or that exists and may not be replaced."""
    protected = {file.resolve() for file in inputs}
    for path in outputs:
        with writing(path):
            if path.resolve() in protected:
                raise InputError(f"{path} is an input. Choose another name to write to.")
            if path.exists() and not overwrite:
                raise InputError(f"{path} already exists. Choose another name, or pass {argument('overwrite', True)}.")


def with_matches(patterns: Iterable[Path]) -> list[Path]:
    """The paths themselves, and the files that they match."""
    paths = []
    for pattern in patterns:
        paths.append(pattern)
        # An input that is absent is for its reader to report, if it is read at all.
        with suppress(InputError):
            paths += find_files([pattern])
    return paths


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yields an empty temporary file, which takes the place of `path` if the block succeeds. It is not collective."""
    with _leased(path) as lease, writing(path):
        # The tempfile module would make it unreadable to the user's group.
        temporary = _sibling(path, f"{secrets.token_hex(4)}.partial")
        temporary.touch(exist_ok=False)
        try:
            yield temporary
            # A job that was suspended for longer than its lease must not replace its successor's work.
            if not lease.is_lock_held_by_us and (lease.owner or path.exists()):
                raise InputError(f"{path} was not saved: another job took it over, or {lease.lock_file} was removed.")
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            with suppress(OSError):
                temporary.unlink()


@contextmanager
def root_writer(
    path: Path, opener: Callable[[Path], AbstractContextManager[Callable[P, None]]], comm: Communicator
) -> Iterator[Callable[P, None]]:
    """Yields a collective form of the function that `opener` yields, which is run on the root alone.

    `opener` gets a temporary file, which takes the place of `path` if all goes well.
    """

    @contextmanager
    def step() -> Iterator[None]:
        with comm.agreement():
            try:
                yield
            except (OSError, InputError):
                # The root removes its file before the others hear of it, since they may end the job.
                with stack:
                    raise

    def write_together(*arguments: P.args, **keywords: P.kwargs) -> None:
        with step():
            if comm.is_root:
                write(*arguments, **keywords)

    with ExitStack() as stack:
        with step():
            if comm.is_root:
                write = stack.enter_context(opener(stack.enter_context(whole_file(path))))
        yield write_together
        with step():
            stack.close()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(f"{path} cannot be written: {reason}. Check the folder's rights and space.") from error


class ShieldedFile(io.FileIO):
    """A file for h5py to write to. The HDF5 library can crash after a failed write, so it is told of none.

    The failure is raised by `check`, and on closing.
    """

    def __init__(self, path: Path, mode: str = "w+") -> None:
        self._failure: OSError | None = None
        super().__init__(path, mode)

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        length = len(rest)
        with self._shield():
            while rest:
                rest = rest[super().write(rest) :]
        return length

    def truncate(self, size: int | None = None) -> int:
        with self._shield():
            return super().truncate(size)
        return size or 0

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        if not self.closed:
            super().close()
            self.check()

    @contextmanager
    def _shield(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = self._failure or error


def remove_leftovers(path: Path) -> None:
    """Removes what a process that was killed while writing `path` left behind."""
    for leftover in path.parent.glob(glob.escape(_sibling(path, "").name) + "*.partial"):
        with suppress(OSError):
            leftover.unlink()


@contextmanager
def _leased(path: Path) -> Iterator["SoftFileLease"]:
    """Holds this process's lease on `path`.

    A holder that died on this node is replaced at once. Any other is watched until it shows life or its lease lapses.
    """
    from filelock import SoftFileLease, Timeout

    with writing(path):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file to write.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not an ordinary file. Name a file to write.")
        if not path.parent.is_dir():
            raise InputError(f"{path} cannot be written: there is no folder {path.parent}. Create it first.")
        marker = _sibling(path.parent.resolve() / path.name, "lock")
        lease = SoftFileLease(
            marker,
            lease_duration=_LEASE_SECONDS,
            heartbeat_interval=_HEARTBEAT_SECONDS,
            is_singleton=True,
            thread_local=False,
        )
        heartbeats = set()
        began = time.monotonic()

        def shows_life() -> bool:
            has_lapsed = time.monotonic() - began > _seconds_to_lapse(lease)
            # Opening the file makes NFS ask its server, where `stat` would answer from a cache.
            with suppress(OSError), marker.open("rb") as file:
                heartbeats.add(os.fstat(file.fileno()).st_mtime_ns)
            if has_lapsed and len(heartbeats) == 1:
                # filelock takes over by an atomic exchange of names, which Lustre and NFS refuse.
                marker.unlink(missing_ok=True)
            return len(heartbeats) > 1

        try:
            lease.acquire(timeout=1.5 * _LEASE_SECONDS, cancel_check=shows_life)
        except Timeout:
            raise _taken(path, lease) from None
    try:
        yield lease
    finally:
        with suppress(OSError):
            lease.release()


def _seconds_to_lapse(lease: "SoftFileLease") -> float:
    """Returns how long the present holder may show no life. filelock, whose way is safer, has had its turn by then."""
    grace = _HEARTBEATS_MISSED_BY_THE_DEAD * _HEARTBEAT_SECONDS
    owner = lease.owner
    if owner and owner.hostname.partition("?")[0] == socket.gethostname() and not psutil.pid_exists(owner.pid):
        return grace
    return _LEASE_SECONDS + grace


def _taken(path: Path, lease: "SoftFileLease") -> InputError:
    holder = f"see {lease.lock_file}"
    if owner := lease.owner:
        # filelock adds a container's number to the host's name, after a question mark.
        holder = f"process {owner.pid} on {escaped(owner.hostname.partition('?')[0])}"
    return InputError(f"{path} is being written by another job ({holder}). Choose another name, or let that job end.")


def _sibling(path: Path, ending: str) -> Path:
    """A hidden name beside `path`, which is short enough however long that one is."""
    return path.with_name(f".{path.name[:40]}.{zlib.crc32(os.fsencode(path.name)):08x}.{ending}")
