import os
import subprocess
import sys

import pytest

from tests.local.tiny import build


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return build(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """The name of a model that writes until it is stopped."""
    return f"local:{build(tmp_path_factory.mktemp('endless'), endless=True, window=100_000)}"


@pytest.fixture
def python(tmp_path):
    """Starts a program with an empty model cache, and no hub but the one that it is given."""
    started = []

    def python(code, *arguments, **variables):
        usual = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "RUST_"))}
        own = {"HF_HOME": str(tmp_path / "cache"), "no_proxy": "127.0.0.1"}
        own |= {} if "HF_ENDPOINT" in variables else {"HF_HUB_OFFLINE": "1"}
        command, pipe = [sys.executable, "-c", code, *map(str, arguments)], subprocess.PIPE
        started.append(
            subprocess.Popen(command, env=usual | own | variables, stdout=pipe, stderr=pipe, text=True)
        )
        return started[-1]

    yield python
    for process in started:
        with process:
            process.kill()
