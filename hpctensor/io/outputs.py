"""Refuses, before any work, outputs that would replace an input or could not be written."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hpctensor.errors import InputError
from hpctensor.io.atomic import check_writable
from hpctensor.io.files import find_files
from hpctensor.parallel.communicator import Communicator


def claim_outputs(outputs: Iterable[Path], inputs: Iterable[Path], overwrite: bool, comm: Communicator) -> None:
    """`check_outputs`, by the process that will write. Collective."""
    with comm.agreement():
        if comm.is_root:
            check_outputs(outputs, inputs, overwrite)


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    """`inputs` may be patterns."""
    files = with_matches(inputs)
    for output in outputs:
        check_not_an_input(output, files)
        check_writable(output, overwrite)


def check_not_an_input(output: Path, files: Iterable[Path]) -> None:
    if output.resolve() in (file.resolve() for file in files):
        raise InputError(f"{output} is an input. Choose another name to write to.")


def with_matches(patterns: Iterable[Path]) -> list[Path]:
    """The paths themselves, and the files that they match."""
    paths = []
    for pattern in patterns:
        paths.append(pattern)
        # An input that is absent is for its reader to report, if it is read at all.
        with suppress(InputError):
            paths += find_files([pattern])
    return paths
