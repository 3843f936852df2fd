"""Writes a study's runs as Slurm jobs."""

import math
import shlex
from pathlib import Path

from hpctensor.cluster.scaling.study import Run, Study, write_text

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
