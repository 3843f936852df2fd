import os
import shutil
from pathlib import Path

import device_guard
import numpy as np
import pytest
from device_guard.kernels import COMPILER
from hypothesis import HealthCheck, settings
from marks import skip_outside_ci

from hpctensor.backends.choice import gpu_obstacle
from hpctensor.backends.cuda import source
from hpctensor.parallel.communicator import Communicator, world

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--guard", action="store_true", help="run every test of a back end on the stand-in for CuPy too")
    parser.addoption("--every-count", action="store_true", help="run every MPI test on three and four processes too")


def is_quick_tier(config):
    """Whether no test was asked for by its path, its name or a mark."""
    asked = (config.getoption(name) for name in ("keyword", "markexpr", "--only-mpi", "--with-mpi", "--guard"))
    return config.args_source != config.ArgsSource.ARGS and not any(asked)


def pytest_report_header(config):
    return ["This is the quick tier. `pytest tests` runs the slow tests too."] * is_quick_tier(config)


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("slow") and is_quick_tier(config):
            return False
        # A plain run leaves the MPI tests to test_under_mpi.py, which starts them with --only-mpi.
        if not config.getoption("--with-mpi") and ("mpi" in item.keywords) != config.getoption("--only-mpi"):
            return False
        # Whole fits are slow on the guard, so test_device_guard.py has small ones.
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        on_guard = "guard" in (parameters.get("backend_name"), parameters.get("fast_backend"))
        return not on_guard or config.getoption("--guard") or item.path.parent.name == "backends"

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data that lies beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        skip_outside_ci(f"no real data at {folder}")
    return folder


@pytest.fixture(scope="session")
def comm():
    return world()


@pytest.fixture(scope="session", autouse=True)
def reductions_agree(comm):
    """MPI would add integers to floats in silence, as when a process with no entries sums nothing."""
    reduce = Communicator._reduce

    def checked(self, array, operation):
        if self.size > 1:
            kinds = self._mpi.allgather((np.asarray(array).dtype.str, np.shape(array), operation))
            assert len(set(kinds)) == 1, kinds
        return reduce(self, array, operation)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Communicator, "_reduce", checked if comm.size > 1 else reduce)
        yield


@pytest.fixture
def folder(comm, tmp_path):
    """One temporary folder for all the processes of the job."""
    return comm.broadcast(tmp_path)


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script on the PATH, in place of a program such as Slurm's."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def install(name, script):
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)

    return install


@pytest.fixture(params=["alone", pytest.param("job", marks=pytest.mark.mpi)])
def in_any_job():
    """Runs a test on one process, and again on several."""


@pytest.fixture(scope="session")
def gpu():
    if obstacle := gpu_obstacle():
        pytest.skip(f"needs a GPU: {obstacle}")


@pytest.fixture
def guard():
    """The stand-in for CuPy, on which `backend="gpu"` runs during the test."""
    if not shutil.which(COMPILER):
        skip_outside_ci(f"needs {COMPILER}, to compile the CUDA kernels for the host")
    with device_guard.installed() as cupy:
        yield cupy


@pytest.fixture
def plant_in_kernels(guard, monkeypatch):
    """Gives a function that replaces a text in the CUDA sources which the guard then compiles."""
    read = source._read

    def plant(right, wrong):
        assert (read("mttkrp.cu") + read("sampling.cu")).count(right) == 1
        monkeypatch.setattr(source, "_read", lambda name: read(name).replace(right, wrong))

    return plant


@pytest.fixture(params=["numpy", "cpu", "gpu", "guard"])
def backend_name(request):
    return _prepared(request)


@pytest.fixture(params=["cpu", "gpu", "guard"])
def fast_backend(request):
    return _prepared(request)


def _prepared(request):
    if request.param not in ("gpu", "guard"):
        return request.param
    request.getfixturevalue(request.param)
    return "gpu"
