"""Scaling studies, made here and through job scripts, and the scripts in jobs/."""

import csv
import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest
from rigs import MPI_ENVIRONMENT
from typer.testing import CliRunner

from hpctensor.cli import app

CELLS = "".join(f"{i} {j} {k} {i * j + k}\n" for i in range(1, 31) for j in range(1, 21) for k in (i % 9 + 1, j + 9))
COUPLED = """
rank: 2
backend: numpy
ridge: {c: 0.1, e: 0.1}
shrink: {d: 0.1}
private: true
constraints: {e: nonnegative}
tensors:
  =SUM(A1): {path: x.tns, modes: [a, b, c]}
  second: {path: x.tns, modes: [a, d, e]}
"""
JOBS = Path(__file__).parents[2] / "jobs"


@pytest.fixture
def scale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in MPI_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    Path("x.tns").write_text(CELLS)
    Path("run.yaml").write_text(COUPLED)
    return lambda line, *more: CliRunner().invoke(app, ["scale", *line.split(), *more])


def table(folder):
    with Path(folder, "scaling.csv").open(newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


@pytest.mark.slow
def test_a_study_is_run_and_collected(scale):
    done = scale("run.yaml --processes 2,1 --series strong,weak --iterations 3 --repeats 1 --timeout 60")
    assert done.exit_code == 0, done.output
    rows = table("run.scaling")
    assert [(row["processes"], row["iterations"]) for row in rows.values()] == [("1", "3"), ("2", "3")] * 2
    assert rows["strong-2"]["nonzeros"] == "2400" and rows["strong-2"]["names"] == "'=SUM(A1) second"
    assert float(rows["strong-2"]["objective"]) == pytest.approx(float(rows["strong-1"]["objective"]), rel=1e-9)
    assert (rows["weak-1"]["shapes"], rows["weak-2"]["shapes"]) == ("30x20x29 30x20x29", "60x20x29 60x20x29")
    assert int(rows["weak-2"]["nonzeros"]) == pytest.approx(4800, rel=0.06)
    assert all(Path(f"run.scaling/{name}.png").read_bytes().startswith(b"\x89PNG") for name in ("strong", "weak"))
    assert not list(Path("run.scaling").glob("*.scratch"))
    assert "--overwrite" in scale("run.scaling").stderr


@pytest.mark.slow
def test_the_table_takes_medians_and_counts_from_the_fewest_processes(scale):
    scale("run.yaml --processes 4,16,64 --slurm")
    assert "has finished" in scale("run.scaling").stderr
    for processes, times in {4: (6, 60, 5), 16: (2, 1, 3)}.items():
        for repeat, seconds in enumerate(times, 1):
            summary = {
                **dict.fromkeys(("rank", "iterations", "passes", "objective"), 1),
                "processes": processes,
                "hardware": "a core",
                "solver": {"method": "lbfgs"},
                "tensors": {"x": {"shape": [9, 9], "nonzeros": 50, "imbalance": 1}},
                "seconds": dict.fromkeys(("reading", "distributing", "computing", "communicating"), seconds),
                "per_iteration": {"seconds": seconds, "collective_calls": 5, "bytes_sent": 8},
            }
            Path(f"run.scaling/strong-{processes}.fit{repeat}.json").write_text(f"A warning\n{json.dumps(summary)}\n")
    facts = json.loads(scale("run.scaling --json").stdout)
    assert [row[key] for row in facts["rows"] for key in ("speed_up", "efficiency")] == pytest.approx([1, 1, 3, 0.75])
    assert facts["unfinished"] == ["strong-64"]
    scale("run.yaml --processes 4,16 --slurm --overwrite")
    assert "has finished" in scale("run.scaling").stderr


@pytest.mark.slow
def test_jobs_run_in_a_folder_of_any_name(scale, program):
    folder = "it's $(touch harm) `touch harm`"
    line = "run.yaml --processes 1 --series nonzeros,tensors --sizes 0.5 --iterations 2 --repeats 1 --slurm --output"
    assert scale(line, folder).exit_code == 0
    program("sbatch", 'bash "${@: -1}"')
    program("srun", 'while [[ $1 == --* ]]; do shift; done; exec "$@"')
    subprocess.run(["bash", f"{folder}/submit.sh", "--partition=short"], check=True, timeout=120, env=os.environ)
    assert scale("", folder).exit_code == 0 and not list(Path().rglob("harm"))
    nonzeros = {name: int(row["nonzeros"]) for name, row in table(folder).items()}
    assert nonzeros == {"nonzeros-0.5": pytest.approx(1200, rel=0.1), "tensors-1": 1200, "tensors-2": 2400}


@pytest.mark.slow
def test_a_launch_that_hangs_is_ended(scale, program):
    program("hang", "sleep 60 & echo $! > child; wait")
    done = scale("run.yaml --processes 1 --launcher hang --timeout 1")
    assert done.exit_code == 2 and "took more than 1 s" in done.stderr
    children = [each for each in psutil.process_iter() if each.pid == int(Path("child").read_text())]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, 1)[1])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run.yaml", "--processes 1,2,4"),
        ("run.yaml --processes 1,0", "--processes 1,0"),
        ("run.yaml --processes 1 --series fast", 'no series "fast"'),
        ("run.yaml --processes 1 --sizes 1,2", "--sizes has no effect"),
        ("run.yaml --processes 1 --launcher no-such-launcher", "was not found"),
        ("run.yaml --processes 1 --output . --overwrite", "holds other files"),
        ("x.tns --processes 1 --rank 2 --series tensors", "several tensors"),
        ("y.tns --processes 1 --rank 2", "no such file"),
        (".", "not a study's folder"),
    ],
)
def test_bad_input_writes_nothing(scale, line, message):
    done = scale(line)
    assert done.exit_code == 2 and message in done.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["run.yaml", "x.tns"]


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"), [(75, 0, True), (75, 1, True), (75, 20, False), (0, 1, False), (1, 0, False)]
)
def test_only_a_fit_that_left_a_checkpoint_is_requeued(program, status, restarts, requeued):
    program("srun", f'echo "$@"; exit {status}')
    program("scontrol", 'echo "$@"')
    variables = os.environ | {"SLURM_CPUS_PER_TASK": "1", "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
    command = ["bash", JOBS / "fit-requeue.sbatch", "run.yaml", "--restart"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=10)
    assert done.returncode == status and ("requeue 7" in done.stdout) == requeued
    assert ("--restart" in done.stdout) == (restarts == 0)
