"""A scaling study's runs and folder, and how the runs are made: one after another from here, or as Slurm jobs."""

import json
import math
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from hpctensor.cluster.launching import run_for
from hpctensor.config import Config
from hpctensor.errors import InputError, reading
from hpctensor.io.outputs import claimed_outputs, whole_file, writing
from hpctensor.parallel.communicator import Communicator
from hpctensor.problem.hyperparameters import AUTOMATIC_PENALTIES

SERIES = ("strong", "weak", "nonzeros", "tensors")
FIXED_SETTINGS = {"starts": 1, "init": "random", "private": None, "solver.tolerance": 0}
"""These leave one descent of a set length, with no search or warm-up before it, and no trials after."""

_RECORD = "study.json"


_SUBMIT = """\
#!/bin/bash
# Submits the study. Arguments go to sbatch:  bash submit.sh --partition=short --ntasks-per-node=64
set -euo pipefail
cd "$(dirname "$0")"
for job in {jobs}; do
    sbatch "$@" "$job"
done
"""

# No path stands in an #SBATCH line, where the shell's quoting does not hold. The log's starts at submit.sh.
_JOB = """\
#!/bin/bash
#SBATCH --job-name=hpctensor-{name}
#SBATCH --ntasks={processes}
#SBATCH --cpus-per-task={threads}
#SBATCH --exclusive
#SBATCH --time={minutes}
#SBATCH --output={name}.log
set -euo pipefail
export OMP_NUM_THREADS={threads}
scratch={scratch}
mkdir -p "$scratch"
trap 'rm -rf "$scratch"' EXIT

# Its first argument is the file for the output, which appears whole or not at all.
launch() {{
    srun --ntasks={processes} --cpus-per-task={threads} --time={launch_minutes} --kill-on-bad-exit \\
        "${{@:2}}" > "$scratch/partial"
    mv "$scratch/partial" "$1"
}}

{launches}
"""


@dataclass(frozen=True)
class Run:
    series: str
    processes: int
    tensors: int
    """How many of the configuration's tensors, from the first."""
    size: float | None = None
    """For planted tensors, their nonzeros as a multiple of the real ones'."""

    @property
    def name(self) -> str:
        step = {"nonzeros": self.size, "tensors": self.tensors}.get(self.series, self.processes)
        return f"{self.series}-{step:.12g}"


@dataclass(frozen=True)
class LaunchCommand:
    """A command for the launcher, and the file that takes its standard output."""

    command: list[str]
    output: Path


@dataclass(frozen=True)
class Study:
    folder: Path
    runs: list[Run]
    threads: int
    repeats: int

    def configuration(self, run: Run) -> Path:
        return self.folder / f"first-{run.tensors}.yaml"

    def scratch(self, run: Run) -> Path:
        """A folder for the planted tensors and the models, which lasts as long as the run."""
        return self.folder / f"{run.name}.scratch"

    def log(self, run: Run) -> Path:
        return self.folder / f"{run.name}.log"

    def summaries(self, run: Run) -> list[Path]:
        return [self.folder / f"{run.name}.fit{repeat + 1}.json" for repeat in range(self.repeats)]

    def launches(self, run: Run) -> Iterator[LaunchCommand]:
        program, source, scratch = [sys.executable, "-m", "hpctensor"], self.configuration(run), self.scratch(run)
        if run.size is not None:
            growth = "--longer" if run.series == "weak" else "--denser"
            like = ["--like", str(source), growth, repr(run.size), "--overwrite"]
            yield LaunchCommand([*program, "generate", str(scratch / "data.h5"), *like], scratch / "generated.txt")
            source = scratch / "data.yaml"
        options = ["--set", "checkpoint=false", "--output", str(scratch / "model.h5"), "--overwrite", "--json"]
        for summary in self.summaries(run):
            yield LaunchCommand([*program, "fit", str(source), *options], summary)


def plan_runs(series: Sequence[str], processes: Sequence[int], sizes: Sequence[float], tensors: int) -> list[Run]:
    """Series that do not vary the processes use the most."""
    runs = {
        "strong": [Run("strong", count, tensors) for count in processes],
        "weak": [Run("weak", count, tensors, count / min(processes)) for count in processes],
        "nonzeros": [Run("nonzeros", max(processes), tensors, size) for size in sizes],
        "tensors": [Run("tensors", max(processes), count + 1) for count in range(tensors)],
    }
    for name in series:
        if name not in SERIES:
            raise InputError(f'--series: there is no series "{name}". Choose from {", ".join(SERIES)}.')
    if "tensors" in series and tensors == 1:
        raise InputError(
            "--series tensors needs a configuration with several tensors. `hpctensor generate --tensors 7` writes one."
        )
    return [run for name in SERIES if name in series for run in runs[name]]


@contextmanager
def claimed_study(study: Study, config: Config, overwrite: bool) -> Iterator[None]:
    """Sets up the study's folder, and keeps other studies out of it until the block ends."""
    folder = study.folder
    with writing(folder):
        folder.mkdir(exist_ok=True)
    with claimed_outputs([folder / _RECORD], [], True, Communicator()):
        with writing(folder):
            # The claim itself is a hidden file.
            if any(not path.name.startswith(f".{_RECORD}") for path in folder.iterdir()):
                if not (folder / _RECORD).is_file():
                    raise InputError(f"{folder} holds other files than a study's. Choose another --output.")
                if not overwrite:
                    raise InputError(f"{folder} already exists. Choose another --output, or pass --overwrite.")
                _discard(read_study(folder))
        record = {"runs": list(map(asdict, study.runs)), "threads": study.threads, "repeats": study.repeats}
        write_text(folder / _RECORD, json.dumps(record, indent=1))
        for run in study.runs:
            write_text(study.configuration(run), _with_first_tensors(config, run.tensors).to_yaml())
        yield


def read_study(folder: Path) -> Study:
    path = folder / _RECORD
    if not path.is_file():
        raise InputError(f"{folder} is not a study's folder. Name a configuration, or a folder that `scale` wrote.")
    with reading(path):
        text = path.read_bytes()
    try:
        record = json.loads(text)
        return Study(folder, [Run(**run) for run in record["runs"]], record["threads"], record["repeats"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Remove the folder, and make the study again.") from None


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def _discard(study: Study) -> None:
    """Old times must not be taken for new ones. Files that the study did not write stay."""
    names = ["scaling.csv", "submit.sh", *(f"{series}.png" for series in SERIES)]
    paths = [study.folder / name for name in names]
    for run in study.runs:
        paths += [*study.summaries(run), study.configuration(run), study.log(run), study.folder / f"{run.name}.sbatch"]
    for path in paths:
        path.unlink(missing_ok=True)


def _with_first_tensors(config: Config, count: int) -> Config:
    tensors = dict(list(config.tensors.items())[:count])
    kept = {mode for tensor in tensors.values() for mode in tensor.modes or ()}
    gone = {mode for tensor in config.tensors.values() for mode in tensor.modes or ()} - kept
    update: dict = {"tensors": tensors}
    # A setting for a mode that no tensor has would be refused.
    for key in (*AUTOMATIC_PENALTIES, "l1", "constraints", "exchange", "nonnegative"):
        if isinstance(given := getattr(config, key), dict):
            update[key] = {mode: value for mode, value in given.items() if mode not in gone}
        elif isinstance(given, list):
            update[key] = [mode for mode in given if mode not in gone]
    return config.model_copy(update=update)


def make_run(study: Study, run: Run, launcher: list[str], seconds: float) -> None:
    variables = os.environ | {"OMP_NUM_THREADS": str(study.threads)}
    with writing(study.folder), study.log(run).open("w") as log:
        study.scratch(run).mkdir(exist_ok=True)
        try:
            for launch in study.launches(run):
                command = [*launcher, "-n", str(run.processes), *launch.command]
                print(shlex.join(command), file=log, flush=True)
                with whole_file(launch.output) as temporary, temporary.open("w") as output:
                    if (status := run_for(command, seconds, stdout=output, stderr=log, env=variables)) != 0:
                        raise InputError(_failure(study, run, status, seconds))
        finally:
            shutil.rmtree(study.scratch(run), ignore_errors=True)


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


def write_jobs(study: Study, seconds: float) -> Path:
    """Returns the script that submits them. `seconds` is the time allowed to each launch."""
    for run in study.runs:
        write_text(study.folder / f"{run.name}.sbatch", _job(study, run, math.ceil(seconds / 60)))
    submit = study.folder / "submit.sh"
    write_text(submit, _SUBMIT.format(jobs=shlex.join(f"{run.name}.sbatch" for run in study.runs)))
    return submit


def _job(study: Study, run: Run, launch_minutes: int) -> str:
    launches = [shlex.join(["launch", str(launch.output), *launch.command]) for launch in study.launches(run)]
    return _JOB.format(
        name=run.name,
        processes=run.processes,
        threads=study.threads,
        minutes=launch_minutes * len(launches),
        launch_minutes=launch_minutes,
        scratch=shlex.quote(str(study.scratch(run))),
        launches="\n".join(launches),
    )
