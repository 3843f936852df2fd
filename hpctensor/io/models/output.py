"""Writes text that the first process of a job puts together."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hpctensor.errors import InputError
from hpctensor.io.files import compression_of
from hpctensor.io.root_writer import root_writer
from hpctensor.parallel.communicator import Communicator


def check_compression(path: Path) -> None:
    if compression_of(path) == "zip":
        raise InputError(f"{path} cannot be written as a zip file. End the name in .gz, .xz, .bz2 or .zst.")


def write_text(path: Path, pieces: Iterable[str], comm: Communicator) -> None:
    """Compresses as the name says. Collective: every process goes through as many pieces, and the first writes its."""

    @contextmanager
    def opened(temporary: Path) -> Iterator[Callable[[str], Any]]:
        from xopen import xopen

        compression: Any = compression_of(path)
        with xopen(temporary, "wb", threads=0, format=compression) as file:
            yield lambda piece: file.write(piece.encode())

    with root_writer(path, opened, comm) as write:
        for piece in pieces:
            write(piece)
