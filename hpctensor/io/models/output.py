"""Writes text that the first process of a job puts together."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hpctensor.errors import InputError
from hpctensor.io.atomic import whole_file, writing
from hpctensor.io.files import compression_of
from hpctensor.parallel.communicator import Communicator


def check_compression(path: Path) -> None:
    if compression_of(path) == "zip":
        raise InputError(f"{path} cannot be written as a zip file. End the name in .gz, .xz, .bz2 or .zst.")


def write_text(path: Path, pieces: Iterable[str], comm: Communicator) -> None:
    """Compresses as the name says. Collective: every process goes through as many pieces, and the first writes its."""
    from xopen import xopen

    compression: Any = compression_of(path)
    with ExitStack() as stack:
        with comm.agreement():
            if comm.is_root:
                file = stack.enter_context(stack.enter_context(whole_file(path)).open("wb"))
                sink = stack.enter_context(xopen(file, "wb", threads=0, format=compression)) if compression else file
        for piece in pieces:
            with comm.agreement(), writing(path):
                if comm.is_root:
                    sink.write(piece.encode())
        with comm.agreement():
            stack.close()
