"""The control flow of `check-gpu`, with mock steps. No name here holds the word that selects the device's tests."""

import json
import sys
import time
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from hpctensor.cli import app
from hpctensor.cluster import gpu_check
from hpctensor.cluster.gpu_check import Stage, Step, judge_sanitizer, judge_tests, last_line, run_stages

CASE = {"case": "tiny", "milliseconds": {"kernel": 1.5}}


def shell(name, script):
    return Step(name, ["bash", "-c", script], last_line)


def check(*options):
    return CliRunner().invoke(app, ["check-gpu", *map(str, options)])


@pytest.mark.slow
def test_it_goes_on_past_a_failure_a_crash_and_a_hang_and_keeps_to_its_time(tmp_path, monkeypatch):
    monkeypatch.setattr("hpctensor.cluster.launching._SECONDS_TO_END", 0.2)
    middle = [
        shell("fails", "echo first; echo wrong >&2; exit 3"),
        shell("crashes", "kill -KILL $$"),
        shell("hangs", f"trap '' TERM; echo '{json.dumps(CASE)}'; sleep 100 & echo $! > pid; wait"),
        Step("absent", ["/no/such/program"], last_line),
        Step("barred", ["true"], last_line, "Install it."),
    ]
    stages = [Stage([shell("first", "true")], 0.3), Stage(middle, 0.3), Stage([shell("last", "echo fine")], 1)]
    began = time.monotonic()
    _, fails, crashes, hangs, absent, barred, last = run_stages(stages, tmp_path, 5, lambda _: None)
    assert time.monotonic() - began < 5
    assert (fails.status, fails.detail, fails.output) == ("failed", "wrong", "first\nwrong")
    assert (crashes.status, crashes.detail) == ("failed", "It ended with status -9.")
    assert (hangs.status, hangs.figures) == ("timed out", [CASE])
    assert (absent.status, barred.status, barred.detail) == ("failed", "not run", "Install it.")
    assert (last.status, last.detail) == ("passed", "fine")
    sleeper = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(sleeper) or psutil.Process(sleeper).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("judge", "output", "passes"),
    [
        (judge_tests, "..\n2 passed, 7 deselected in 0.31s\n", True),
        (judge_tests, "SKIPPED [9] t.py:1: needs a GPU: none\n1 passed, 9 skipped in 0.31s\n", False),
        (judge_tests, "9 skipped in 0.31s\n", False),
        (judge_tests, "", False),
        (judge_sanitizer, "2 passed in 61.00s (0:01:01)\n========= ERROR SUMMARY: 0 errors\n", True),
        (judge_sanitizer, "2 passed in 1.00s\n========= ERROR SUMMARY: 10 errors\n", False),
        (judge_sanitizer, "2 passed in 1.00s\n", False),
    ],
    ids=range(7),
)
def test_status_0_alone_is_no_pass(judge, output, passes):
    assert judge(output)[0] is passes


def test_with_no_device_the_table_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = check()
    _, devices, *others = done.stdout.splitlines()
    assert done.exit_code == 1 and "failed" in devices and "No GPU" in devices and "hpctensor[cuda13]" in devices
    assert len(others) == 4 and all("not run" in row for row in others)


@pytest.mark.slow
def test_the_real_steps_run_on_a_mock_checkout(tmp_path, monkeypatch, program):
    for name, text in {
        "benchmarks/gpu.py": f"print({json.dumps(CASE)!r}); print('a mock')",
        "tests/backends/test_it.py": "import pytest\n@pytest.mark.mpi\ndef test_gpu_job(): pass\ndef test_gpu(): pass",
        "cupy.py": "class cuda: set_allocator = print",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    program(
        "compute-sanitizer", f'while [[ $1 != "{sys.executable}" ]]; do shift; done; "$@"; echo ERROR SUMMARY: 0 errors'
    )
    monkeypatch.setattr(gpu_check, "_FIND_DEVICES", "print('a mock device')")
    done = check("--checkout", tmp_path)
    assert done.exit_code == 0, done.output
    assert done.stdout.count(" passed  ") == 5 and "kernel 1.50 ms" in done.stdout

    facts = json.loads(check("--checkout", tmp_path / "tests", "--json").stdout)
    assert not facts["passed"] and [step["status"] for step in facts["steps"]] == ["passed"] + ["not run"] * 4
    assert "pass --checkout" in facts["steps"][-1]["detail"]


def test_the_steps_name_files_that_exist():
    checkout = Path(__file__).parents[2]
    commands = [step.command for stage in gpu_check.gpu_stages(checkout, "mpiexec") for step in stage.steps]
    named = [word for command in commands for word in command if word.startswith(("tests/", "benchmarks/"))]
    assert len(named) == 2 and all((checkout / word).exists() for word in named)
