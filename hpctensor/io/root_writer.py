"""One process writes a file for the whole job, and a failure reaches them all."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import ParamSpec

from hpctensor.errors import InputError
from hpctensor.io.atomic import whole_file
from hpctensor.parallel.communicator import Communicator

P = ParamSpec("P")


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
