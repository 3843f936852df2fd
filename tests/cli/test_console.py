"""Standard streams that cannot be written."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import hpctensor as ht


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    (folder / "x.tns").write_text("1 1 1 1\n2 2 2 2\n1 2 1 3\n" * 1000)
    ht.fit(folder / "x.tns", 1, output=folder / "m.h5", backend="numpy", starts=1)
    return folder


def run(line, folder, **streams):
    command = [sys.executable, "-m", "hpctensor", *line.split()]
    options = {"stderr": subprocess.PIPE, "env": os.environ | {"PYTHONUNBUFFERED": "1"}} | streams
    return subprocess.run(command, cwd=folder, text=True, timeout=60, **options)


@pytest.mark.slow
@pytest.mark.parametrize("line", ["--help", "--version", "schema", "info m.h5 --json"])
def test_a_full_disk_gets_one_message_and_status_2(folder, line):
    with Path("/dev/full").open("w") as full:
        done = run(line, folder, stdout=full)
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1 and "standard output cannot be written: No space left" in done.stderr


@pytest.mark.slow
def test_a_disk_that_fills_part_way_is_noticed(folder, monkeypatch):
    # Under the limit, bytecode and coverage would be cut short, and later processes would read them.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)
    with (folder / "out.csv").open("w") as output:
        limit = resource.RLIMIT_FSIZE, (4096, 4096)
        done = run("predict m.h5 x.tns", folder, stdout=output, preexec_fn=lambda: resource.setrlimit(*limit))
    assert done.returncode == 2 and "standard output cannot be written" in done.stderr


def test_a_closed_pipe_ends_the_command_quietly(folder):
    reader, writer = os.pipe()
    os.close(reader)
    done = run("predict m.h5 x.tns", folder, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.slow
def test_a_log_that_cannot_be_written_costs_no_fit(folder):
    with Path("/dev/full").open("w") as full:
        done = run("fit x.tns --rank 1 --backend numpy", folder, stdout=subprocess.PIPE, stderr=full)
    assert done.returncode == 0 and "Saved" in done.stdout and ht.load(folder / "x.model.h5").rank == 1


def test_help_loads_no_numerical_library():
    script = "import sys, hpctensor.cli; print({'numpy', 'pydantic', 'filelock', 'psutil'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
