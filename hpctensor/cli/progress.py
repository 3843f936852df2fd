"""Progress on standard error: a live bar on a terminal, and plain lines in a batch log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from hpctensor.fitting.driver import Observer, Progress

_SECONDS_BETWEEN_LINES = 2.0


@contextmanager
def progress_display(visible: bool) -> Iterator[Observer]:
    if not visible:
        yield lambda _: None
    elif sys.stderr.isatty():
        with _bar() as observer:
            yield observer
    else:
        yield Lines()


def _detail(progress: Progress) -> str:
    return "" if progress.objective is None else f"iteration {progress.iteration}, objective {progress.objective:.8g}"


@contextmanager
def _bar() -> Iterator[Observer]:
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
    """A line when a stage without iterations begins, and otherwise one every few seconds."""

    def __init__(self) -> None:
        self._began, self._next = time.perf_counter(), 0.0

    def __call__(self, progress: Progress) -> None:
        now = time.perf_counter() - self._began
        if progress.objective is None or now >= self._next:
            self._next = 0.0 if progress.objective is None else now + _SECONDS_BETWEEN_LINES
            print(
                f"[{now:7.1f} s] {progress.stage}: {_detail(progress)}".removesuffix(": "),
                file=sys.stderr,
                flush=True,
            )
