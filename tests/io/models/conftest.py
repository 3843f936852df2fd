import pytest


@pytest.fixture(autouse=True)
def everywhere():
    """Models are read by each process alone, so only the tests here that ask for it run on several."""
