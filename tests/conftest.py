import os
from pathlib import Path

import pytest
from hypothesis import settings

from hpctensor.parallel.communicator import world

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data that lies beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no real data at {folder}")
    return folder


@pytest.fixture(scope="session")
def comm():
    return world()


@pytest.fixture
def folder(comm, tmp_path):
    """One temporary folder for all the processes of the job."""
    return comm.broadcast(tmp_path)
