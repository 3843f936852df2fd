"""Starts the tests marked `mpi`, which pytest-mpi would otherwise skip in silence."""

import re
from pathlib import Path

import pytest
from rigs import launch


@pytest.mark.parametrize("processes", [2, 3, 4])
def test_the_mpi_tests_pass(processes):
    arguments = "-m", "pytest", "--only-mpi", "-q", "-x", "-p", "no:cacheprovider"
    arguments += "-o", "faulthandler_timeout=90", "-o", "faulthandler_exit_on_timeout=true"
    done = launch(*arguments, processes=processes, folder=Path(__file__).parents[1], seconds=400)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    passed = [int(count) for count in re.findall(r"(\d+) passed", done.stdout)]
    assert len(passed) == processes and min(passed) > 200
    skips = re.findall(r"SKIPPED.*", done.stdout)
    assert all("needs a GPU" in skip or "no real data" in skip for skip in skips), skips
