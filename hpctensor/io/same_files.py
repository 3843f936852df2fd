"""Checks that a path names the same data on every node, as one on a node's own disk need not."""

import hashlib
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpctensor.errors import InputError
from hpctensor.parallel.communicator import Communicator
from hpctensor.words import escaped


def check_same_files(paths: Sequence[Path], comm: Communicator) -> None:
    """Refuses a file that has other content on some node than on the first process's. Collective.

    The processes of a node share the work. Only a file that is not the first process's own, by its inode, size and
    time, is read. One that a node lacks is left for its reader to report, since that node may not need it.
    """
    if comm.size == 1:
        return
    views = comm.allgather(_view())
    if len(set(views)) == 1:
        return
    paths = comm.broadcast([path for path in paths if comm.is_root and path.is_file()])
    peers = [process for process, view in enumerate(views) if view == views[comm.index]]
    own = set() if 0 in peers else set(paths[peers.index(comm.index) :: len(peers)])

    def compare(files: Sequence[Path], look: Callable[[Path], Any]) -> tuple[dict[Path, str], dict[Path, Any]]:
        """Returns a node for each file that looks different there, and what the first process saw of each."""
        seen = {path: _unless_unreadable(look, path) for path in files if comm.is_root or path in own}
        expected = comm.broadcast(seen)
        odd = [path for path, found in seen.items() if found is not None and found != expected[path]]
        nodes = {path: view[0] for view, theirs in zip(views, comm.allgather(odd), strict=True) for path in theirs}
        return nodes, expected

    copies, identities = compare(paths, _identity)
    if not copies:
        return
    for look in (os.path.getsize, _digest):
        different, _ = compare(list(copies), look)
        # A shared file that is being written, such as a log, differs from one moment to the next.
        changing = comm.broadcast(
            {path for path in different if comm.is_root and _unless_unreadable(_identity, path) != identities[path]}
        )
        for path, node in different.items():
            if path not in changing:
                raise InputError(
                    f"{path} is a different file on node {escaped(node)} than for the first process, on "
                    f"{escaped(views[0][0])}. Put it on a file system that they share, or copy it to every node."
                )
        copies = {path: node for path, node in copies.items() if path not in changing}


def _view() -> tuple[str, Any, Any]:
    """Returns what processes have in common if every path means the same to them: host, mounts and folder."""
    mounts, folder = (_unless_unreadable(os.readlink, Path("/proc/self", name)) for name in ("ns/mnt", "cwd"))
    return socket.gethostname(), mounts, folder


def _identity(path: Path) -> tuple[int, int, int]:
    # Opening the file makes NFS ask its server, where `stat` would answer from a cache.
    with path.open("rb") as file:
        facts = os.fstat(file.fileno())
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _unless_unreadable(look: Callable[[Path], Any], path: Path) -> Any:
    with suppress(OSError):
        return look(path)
    return None
