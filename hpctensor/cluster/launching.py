"""Starts other jobs from this process, and ends those that take too long."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from hpctensor.errors import InputError

_SECONDS_TO_END = 3


def find_launcher(line: str) -> list[str]:
    """The launcher's command. Beside Python comes first, since an MPI installed there is the one that it loads."""
    try:
        name, *options = shlex.split(line)
    except ValueError:
        raise InputError(f'--launcher "{line}" is not a command. Give one such as "mpiexec --bind-to core".') from None
    program = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if program is None:
        raise InputError(
            f"{name} was not found. Load your cluster's MPI module, install the extra hpctensor[mpich], "
            "or name another --launcher."
        )
    return [program, *options]


def run_for(command: Sequence[str], seconds: float, **options: Any) -> int | None:
    """The command's exit status, or None if it had to be ended. `options` are those of `subprocess.Popen`."""
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if child.poll() is None:
            _end(child)


def _end(child: subprocess.Popen) -> None:
    # A launcher is asked first, since only it can reach other nodes. A fit that hangs does not heed that.
    descendants = psutil.Process(child.pid).children(recursive=True)
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_SECONDS_TO_END)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    child.kill()
    # A process that is stuck in a driver may never end.
    with suppress(subprocess.TimeoutExpired):
        child.wait(_SECONDS_TO_END)
