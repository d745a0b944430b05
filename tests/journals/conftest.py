import pytest

from tests.servers import postgres, postgres_server  # noqa: F401
from treadle.journals import Journal


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """Where a new journal of each kind can go."""
    return str(tmp_path / "runs.db") if request.param == "sqlite" else request.getfixturevalue("postgres")


@pytest.fixture
def journal(location):
    return Journal(location)
