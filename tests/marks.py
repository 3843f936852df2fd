import os

import pytest

alone = pytest.mark.parametrize("in_any_job", ["alone"])
"""Keeps a test out of the MPI runs, where others already cover its collective steps."""


def skip_outside_ci(reason):
    """Skips a test that lacks something, or fails it in CI, which has to have everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
