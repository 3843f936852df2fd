"""Checks a GPU machine within a time limit: its devices, the GPU tests, compute-sanitizer and the benchmarks.

Each step is a process of its own, so one that crashes or hangs costs only its own row of the table.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from hpctensor.cluster.launching import find_launcher, run_for
from hpctensor.errors import InputError

_FIND_DEVICES = """
import sys
from hpctensor.backends.choice import gpu_obstacle
from hpctensor.cluster.survey import visible_gpus
if obstacle := gpu_obstacle():
    sys.exit(f"No GPU: {obstacle}")
print(", ".join(visible_gpus().values()))
"""
# CuPy's pool hands out parts of large blocks, in which the sanitizer would see no array's bounds.
_PYTEST_WITHOUT_POOL = "import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main(sys.argv[1:]))"
_GPU_TESTS = ("-k", "gpu", "-q", "-ra", "--tb=short", "--color=no", "-p", "no:cacheprovider")
_MOST_LINES_KEPT = 200


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    judge: Callable[[str], tuple[bool, str]]
    """From the output to whether it shows success, and what to say of it. The exit status has to be 0 as well."""
    obstacle: str | None = None
    """Why it cannot run here, and what to do."""


@dataclass(frozen=True)
class Stage:
    """Steps that run side by side, until this share of the whole time has gone."""

    steps: Sequence[Step]
    ends_by: float


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["passed", "failed", "timed out", "not run"]
    seconds: float = 0.0
    detail: str = ""
    figures: list[dict[str, Any]] = field(default_factory=list)
    """The JSON lines that the step printed for its cases, even if it failed later."""
    output: str = ""
    """The end of what it printed, unless it passed."""


def gpu_stages(checkout: Path, launcher: str) -> list[Stage]:
    """The tests share the GPU to save time, and the benchmarks have it to themselves."""
    no_checkout = no_pytest = no_launcher = no_sanitizer = None
    if not (checkout / "benchmarks" / "gpu.py").is_file():
        no_checkout = f"{checkout} is not hpctensor's source. Run this there, or pass --checkout."
    if not (find_spec("pytest") and find_spec("pytest_mpi")):
        no_pytest = 'The test tools are not installed. In the source folder, run: pip install ".[dev]"'
    try:
        two_processes = [*find_launcher(launcher), "-n", "2"]
    except InputError as error:
        two_processes, no_launcher = [], str(error)
    toolkits = [os.environ.get(name, "/usr/local/cuda") for name in ("CUDA_HOME", "CUDA_PATH")]
    folders = os.pathsep.join([*os.get_exec_path(), *(f"{toolkit}/bin" for toolkit in toolkits)])
    if not (sanitizer := shutil.which("compute-sanitizer", path=folders) or ""):
        no_sanitizer = "compute-sanitizer was not found. Load the CUDA toolkit's module, or set CUDA_HOME."

    python, no_tests = sys.executable, no_checkout or no_pytest
    pytest = [python, "-m", "pytest", *_GPU_TESTS]
    memcheck = [sanitizer, "--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "1"]
    kernel_tests = [python, "-c", _PYTEST_WITHOUT_POOL, *_GPU_TESTS, "tests/backends"]
    tests = [
        Step("tests, 1 process", pytest, judge_tests, no_tests),
        Step("tests, 2 processes", [*two_processes, *pytest, "--only-mpi"], judge_tests, no_tests or no_launcher),
        Step("compute-sanitizer", [*memcheck, *kernel_tests], judge_sanitizer, no_tests or no_sanitizer),
    ]
    return [
        Stage([Step("devices", [python, "-c", _FIND_DEVICES], last_line)], 0.15),
        Stage(tests, 0.7),
        Stage([Step("benchmarks", [python, "benchmarks/gpu.py", "--json"], last_line, no_checkout)], 1.0),
    ]


def run_stages(stages: Sequence[Stage], folder: Path, seconds: float, notify: Callable[[str], None]) -> list[Outcome]:
    """Goes on past any failure but that of the first stage, on which the others depend."""
    began = time.monotonic()
    outcomes: list[Outcome] = []
    for stage in stages:
        if outcomes and outcomes[0].status != "passed":
            outcomes += [Outcome(step.name, "not run", detail="It needs a GPU.") for step in stage.steps]
            continue
        notify("; ".join(step.name for step in stage.steps))
        run = partial(_run_step, folder=folder, deadline=began + stage.ends_by * seconds)
        with ThreadPoolExecutor(len(stage.steps)) as pool:
            outcomes += pool.map(run, stage.steps)
    return outcomes


def _run_step(step: Step, folder: Path, deadline: float) -> Outcome:
    if step.obstacle:
        return Outcome(step.name, "not run", detail=step.obstacle)
    began = time.monotonic()
    # Not a pipe, which a process that outlives the step would hold open.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            status = run_for(step.command, deadline - began, stdout=log, stderr=subprocess.STDOUT, cwd=folder)
        except OSError as error:
            return Outcome(step.name, "failed", detail=f"It could not be started: {error}")
        log.seek(0)
        output = log.read()
    seconds = round(time.monotonic() - began, 1)
    figures = [json.loads(line) for line in re.findall(r'^\{"case": .*\}$', output, re.MULTILINE)]
    shows_success, detail = step.judge(output)
    if status == 0 and shows_success:
        return Outcome(step.name, "passed", seconds, detail, figures)
    end = "\n".join(output.splitlines()[-_MOST_LINES_KEPT:])
    if status is None:
        return Outcome(step.name, "timed out", seconds, "It hangs, or needs more --seconds.", figures, end)
    return Outcome(step.name, "failed", seconds, detail or f"It ended with status {status}.", figures, end)


def last_line(output: str) -> tuple[bool, str]:
    return True, output.strip().rpartition("\n")[2]


def judge_tests(output: str) -> tuple[bool, str]:
    """pytest ends with status 0 when it has skipped every test that needs a device."""
    if "needs a GPU" in output:
        return False, "Tests were skipped, because a process found no GPU."
    counts = re.findall(r"(\d+ (?:passed|failed|skipped|deselected|error).*) in [\d.]+s", output)
    return any("passed" in each for each in counts), "; ".join(dict.fromkeys(counts))


def judge_sanitizer(output: str) -> tuple[bool, str]:
    tests_passed, counts = judge_tests(output)
    errors = re.findall(r"ERROR SUMMARY: (\d+) error", output)
    return tests_passed and set(errors) == {"0"}, f"{max(map(int, errors))} errors; {counts}" if errors else counts
