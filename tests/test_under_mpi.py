"""Starts the tests marked `mpi`, which pytest-mpi would otherwise skip in silence."""

import re
from pathlib import Path

import pytest
from rigs import launch

# More processes than cores are slow. Three share rows and files unevenly, and four cut a tensor in two modes.
SOME = {
    3: [
        "io",
        "observations",
        "analysis/test_random_problems.py",
        "cp",
        "parallel",
        "fitting/test_cell_weights.py",
        "fitting/test_offsets.py",
        "fitting/test_process_counts.py",
        "fitting/test_row_sample.py",
        "streaming/test_tracking.py",
    ],
    4: ["objective", "parallel", "solvers", "cli/test_plan.py", "fitting/test_pitfalls.py"],
}


@pytest.mark.slow
@pytest.mark.parametrize("processes", [2, 3, 4])
def test_the_mpi_tests_pass(processes, request):
    arguments = "-m", "pytest", "--only-mpi", "-q", "-x", "-p", "no:cacheprovider"
    arguments += "-o", "faulthandler_timeout=90", "-o", "faulthandler_exit_on_timeout=true"
    paths = [] if request.config.getoption("--every-count") else [f"tests/{path}" for path in SOME.get(processes, [])]
    done = launch(*arguments, *paths, processes=processes, folder=Path(__file__).parents[1], seconds=900)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    passed = [int(count) for count in re.findall(r"(\d+) passed", done.stdout)]
    assert len(passed) == processes and min(passed) > 200
    skips = re.findall(r"SKIPPED.*", done.stdout)
    assert all("needs a GPU" in skip or "no real data" in skip for skip in skips), skips
