import pytest

alone = pytest.mark.parametrize("in_any_job", ["alone"])
"""Keeps a test out of the MPI runs, where others already cover its collective steps."""
