import pytest

from treadle.engine import attempts


@pytest.fixture(autouse=True)
def quick_backoff(monkeypatch):
    monkeypatch.setattr(attempts, "BACKOFF", 0.001)
