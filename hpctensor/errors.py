"""The errors that users are expected to meet."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_is_command_line = ContextVar("is_command_line", default=False)


class InputError(ValueError):
    """Bad input or configuration. The message says what is wrong, where, and what to do.

    It is raised on every process of a job, and the command line turns it into exit status 2.

    Examples:
        >>> try:
        ...     ht.fit(np.ones((2, 3)), 1, nonnegative=["day"])
        ... except ht.InputError as error:
        ...     print(error)
        nonnegative: there is no mode "day". The modes are mode0, mode1.
    """


class Interrupted(Exception):
    """A signal or a time limit stopped the fit, and a checkpoint was written. The same call goes on from it.

    It is raised on every process of a job, and the command line turns it into exit status 75.

    Examples:
        >>> x = np.random.default_rng(0).random((4, 3, 2))
        >>> try:
        ...     model = ht.fit(x, 1, output="m.h5", time_limit="0s")
        ... except ht.Interrupted:
        ...     model = ht.fit(x, 1, output="m.h5")
        >>> model.status
        'converged'
    """


@contextmanager
def on_command_line() -> Iterator[None]:
    """Has the messages that are raised in the block speak of flags. Anywhere else they speak of Python's keywords."""
    token = _is_command_line.set(True)
    try:
        yield
    finally:
        _is_command_line.reset(token)


def by_front_end(command_line: str, python: str) -> str:
    """Returns the wording that suits the way in which the package was called."""
    return command_line if _is_command_line.get() else python


def argument(name: str, value: object = None) -> str:
    """Returns an argument as the caller would write it: `--tensor x` or `tensor="x"`, `--restart` or `restart=True`."""
    flag = "--" + name.replace("_", "-")
    if value is None or value is True:
        return by_front_end(flag, f"{name}={value or ''}")
    return by_front_end(f"{flag} {value}", f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}")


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
