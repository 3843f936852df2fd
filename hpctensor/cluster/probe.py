"""Surveys the job from a child process, which joins it in its parent's place.

An MPI library that cannot start ends its process, or hangs. The parent lives to say so.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict

from hpctensor.cluster.survey import Process, survey_process
from hpctensor.errors import InputError
from hpctensor.parallel.communicator import Communicator, library_facts, world
from hpctensor.parallel.launcher import this_launch

_SECONDS_TO_START = 180
_LAUNCHER_PREFIXES = ("PMI_", "PMIX_", "OMPI_", "MPI_LOCAL", "PALS_", "SLURM_STEP", "SLURM_PROCID")
_MARK = "hpctensor survey: "
_MOST_CHARACTERS = 400


def probe_job() -> tuple[list[Process], str | None]:
    """The job's processes, on the first of them. If MPI failed to start: this process alone, and the cause."""
    unlaunched = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_PREFIXES)}
    # A lone process must not use up the one start of MPI that a surrounding Slurm step allows.
    outcome = _probe(unlaunched if this_launch().is_alone else os.environ)
    if not isinstance(outcome, str):
        return outcome, None
    alone = _probe(unlaunched)
    return [survey_process(Communicator(), None)] if isinstance(alone, str) else alone, outcome


def _probe(variables: Mapping[str, str]) -> list[Process] | str:
    try:
        # Some launchers speak to their processes through an inherited socket.
        done = subprocess.run(
            [sys.executable, "-m", __name__],
            env=variables,
            close_fds=False,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_TO_START,
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_SECONDS_TO_START} s"
    if _MARK in done.stdout:
        return [Process(**facts) for facts in json.loads(done.stdout.partition(_MARK)[2].splitlines()[0])]
    words = " ".join(word for word in done.stderr.split() if word.strip("-*"))
    half = _MOST_CHARACTERS // 2
    return (
        f"{words[:half]} ... {words[-half:]}" if len(words) > _MOST_CHARACTERS else words or f"status {done.returncode}"
    )


def _report() -> None:
    comm = Communicator()
    # What makes the other commands refuse to start is a finding here.
    with suppress(InputError):
        comm = world()
    with comm.abort_on_fault():
        print(_MARK + json.dumps(comm.gather(asdict(survey_process(comm, library_facts())))), flush=True)


if __name__ == "__main__":
    _report()
