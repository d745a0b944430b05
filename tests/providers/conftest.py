import os
import socket

import pytest

from tests.providers.protocols import PROTOCOLS
from tests.providers.server import Server
from treadle.providers.services import SERVICES


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    """A developer's keys, base URLs and proxies must play no part in the protocol tests."""
    names = {name for row in SERVICES.values() for name in (*row.key_variables, row.url_variable) if name}
    for name in names:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])))


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def dead_url():
    with socket.socket() as unused:  # Bound, so that nothing else takes the port, but not listening.
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture(params=PROTOCOLS, ids=repr)
def protocol(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def stream(request):
    return request.param


@pytest.fixture
def emit(stream):
    return (lambda delta: None) if stream else None
