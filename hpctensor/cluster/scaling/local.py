"""Makes a study's runs one after another, from this process."""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from hpctensor.cluster.scaling.study import Run, Study
from hpctensor.errors import InputError
from hpctensor.io.outputs import whole_file, writing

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


def make_run(study: Study, run: Run, launcher: list[str], seconds: float) -> None:
    variables = os.environ | {"OMP_NUM_THREADS": str(study.threads)}
    with writing(study.folder), study.log(run).open("w") as log:
        study.scratch(run).mkdir(exist_ok=True)
        try:
            for launch in study.launches(run):
                command = [*launcher, "-n", str(run.processes), *launch.command]
                print(shlex.join(command), file=log, flush=True)
                with whole_file(launch.output) as temporary, temporary.open("w") as output:
                    if (status := _wait_for(command, variables, output, log, seconds)) != 0:
                        raise InputError(_failure(study, run, status, seconds))
        finally:
            shutil.rmtree(study.scratch(run), ignore_errors=True)


def _wait_for(command: list[str], variables: dict[str, str], output: IO, log: IO, seconds: float) -> int | None:
    """The exit status, or None after the time-out."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=log, env=variables) as launcher:
        try:
            return launcher.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if launcher.poll() is None:
                _end(launcher)


def _end(launcher: subprocess.Popen) -> None:
    # The launcher is asked first, since only it can reach other nodes. A fit that hangs does not heed that.
    descendants = psutil.Process(launcher.pid).children(recursive=True)
    launcher.terminate()
    with suppress(subprocess.TimeoutExpired):
        launcher.wait(_SECONDS_TO_END)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    launcher.kill()


def _failure(study: Study, run: Run, status: int | None, seconds: float) -> str:
    lines = study.log(run).read_text(errors="replace").splitlines()
    messages = [line.removeprefix("hpctensor: ") for line in lines if line.startswith("hpctensor: ")]
    if status is None:
        cause = f"took more than {seconds:g} s. Raise --timeout, or lower --iterations."
    else:
        cause = f"was refused: {messages[0]}" if messages else f"ended with status {status}. See {study.log(run)}."
    if any(path.exists() for each in study.runs for path in study.summaries(each)):
        cause += f" `hpctensor scale {shlex.quote(str(study.folder))}` collects the runs that finished."
    return f"The run {run.name} {cause}"
