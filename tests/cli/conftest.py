import pytest

from tests.cli.kit import Cli
from tests.providers.server import Server


@pytest.fixture
def cli(tmp_path):
    with Server() as server:
        user = Cli(tmp_path, server)
        user.script("Done.")
        yield user
