"""The errors that users are expected to meet."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """Bad input or configuration. The message says what is wrong, where, and what to do.

    It is raised on every process of a job, and the command line turns it into exit status 2.
    """


class Interrupted(Exception):
    """A signal or a time limit stopped the fit, and a checkpoint was written. The same call goes on from it.

    It is raised on every process of a job, and the command line turns it into exit status 75.
    """


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blames the file for what goes wrong in the block. Every decompressor has errors of its own."""
    try:
        yield
    except (InputError, MemoryError, ImportError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"{path} cannot be read: {reason}. Check that it is whole, readable, and what its name says."
        ) from error
