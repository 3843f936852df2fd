import pytest

from hpctensor.streaming import run
from hpctensor.streaming.sources import watch


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """Takes every file at first sight, if its last line has an end."""
    monkeypatch.setattr(watch, "QUIET_SECONDS", 0.0)
    monkeypatch.setattr(run, "_wait", lambda _: None)
