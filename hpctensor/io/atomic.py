"""Files that appear whole or not at all. Nothing here is collective."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpctensor.errors import InputError


def check_writable(path: Path, overwrite: bool) -> None:
    """Refuses, before any work, an output that could not be written after it."""
    with writing(path):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file to write.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not an ordinary file. Name a file to write.")
        if path.exists() and not overwrite:
            raise InputError(f"{path} already exists. Choose another name, or pass --overwrite.")
        if not path.parent.is_dir():
            raise InputError(f"{path} cannot be written: there is no folder {path.parent}. Create it first.")
        _create_sibling(path).unlink()


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yields an empty temporary file, which takes the place of `path` if the block succeeds."""
    with writing(path):
        temporary = _create_sibling(path)
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            with suppress(OSError):
                temporary.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(
            f"{path} cannot be written: {reason}. Check the folder's rights and space."
        ) from error


def _create_sibling(path: Path) -> Path:
    # The tempfile module would make it unreadable to the user's group.
    sibling = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
    sibling.touch(exist_ok=False)
    return sibling
