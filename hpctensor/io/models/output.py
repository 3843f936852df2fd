"""Writes text that the first process of a job puts together."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hpctensor.io.files import compression_of, create_bytes
from hpctensor.io.root_writer import root_writer
from hpctensor.parallel.communicator import Communicator


def write_text(path: Path, pieces: Iterable[str], comm: Communicator) -> None:
    """Compresses as the name says. Collective: every process goes through as many pieces, and the first writes its."""

    @contextmanager
    def opened(temporary: Path) -> Iterator[Callable[[str], Any]]:
        with create_bytes(temporary, compression_of(path)) as file:
            yield lambda piece: file.write(piece.encode())

    with root_writer(path, opened, comm) as write:
        for piece in pieces:
            write(piece)
