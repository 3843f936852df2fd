"""What a command does with standard output and standard error, and how it shows progress there."""

import io
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, Any, TextIO

from hpctensor.parallel.launcher import this_launch

if TYPE_CHECKING:
    from hpctensor.search.driver import Observer, Progress

_SECONDS_BETWEEN_LINES = 2.0


@contextmanager
def standard_streams() -> Iterator[None]:
    """Within the block, a result that cannot be printed ends the command, and a message that cannot be is dropped."""
    with ExitStack() as stack:
        # Help and usage errors come before MPI starts, and should be printed once all the same.
        is_silent = this_launch().index > 0
        for stream, redirect, on_failure in (
            (sys.__stderr__, redirect_stderr, lambda _: None),
            (sys.__stdout__, redirect_stdout, _exit_without_output),
        ):
            if is_silent:
                stack.enter_context(redirect(io.StringIO()))
            elif stream and stream in (sys.stdout, sys.stderr):
                stack.enter_context(redirect(stack.enter_context(_watched(stream, on_failure))))
        yield


def _watched(stream: TextIO, on_failure: Callable[[OSError], None]) -> TextIO:
    # The buffer finishes a short write, whose rest Python's own stream drops under PYTHONUNBUFFERED.
    file = io.BufferedWriter(_WatchedFile(os.dup(stream.fileno()), on_failure))
    # Labels may hold characters that a batch job's locale cannot write.
    return io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True)


class _WatchedFile(io.FileIO):
    """Hands a failure to write to `on_failure`, and drops the bytes."""

    def __init__(self, descriptor: int, on_failure: Callable[[OSError], None]) -> None:
        super().__init__(descriptor, "w")
        self._on_failure = on_failure

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self._fail(error)
            return len(data)

    def close(self) -> None:
        # NFS may tell of a full disk only now.
        try:
            super().close()
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        on_failure, self._on_failure = self._on_failure, lambda _: None
        on_failure(error)


def _exit_without_output(error: OSError) -> None:
    # A reader such as `head` has had all that it wants. The status is that of any program that SIGPIPE ends.
    if isinstance(error, BrokenPipeError):
        sys.exit(128 + signal.SIGPIPE)
    print(f"hpctensor: standard output cannot be written: {error.strerror}. Check the disk's space.", file=sys.stderr)
    sys.exit(2)


@contextmanager
def progress_display(visible: bool) -> Iterator["Observer"]:
    if visible and sys.stderr.isatty():
        with _bar() as observer:
            yield observer
    else:
        yield Lines(visible)


def _detail(progress: "Progress") -> str:
    return "" if progress.objective is None else f"iteration {progress.iteration}, objective {progress.objective:.8g}"


@contextmanager
def _bar() -> Iterator["Observer"]:
    from rich import progress as bars
    from rich.console import Console

    columns = "{task.description}", bars.BarColumn(), "{task.fields[detail]}", bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None, detail="")
        # One more than the most, because a bar that is full stops its clock.
        yield lambda now: bar.update(
            task,
            description=now.stage,
            completed=now.iteration,
            total=now.most_iterations + 1,
            detail=_detail(now),
        )


class Lines:
    """Progress in a log: a line when a stage without iterations begins, and otherwise one every few seconds."""

    def __init__(self, visible: bool, first_after: float = 0.0) -> None:
        self._visible = visible
        self._began = time.perf_counter()
        self._next = first_after

    def __call__(self, progress: "Progress") -> None:
        if progress.objective is None:
            self._next = 0.0
            self.offer(progress.stage)
            self._next = 0.0
        else:
            self.offer(f"{progress.stage}: {_detail(progress)}")

    def offer(self, text: str) -> None:
        """Prints the text with the time so far, if a line is due."""
        now = time.perf_counter() - self._began
        if self._visible and now >= self._next:
            self._next = now + _SECONDS_BETWEEN_LINES
            print(f"[{now:7.1f} s] {text}", file=sys.stderr, flush=True)
