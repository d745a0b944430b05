"""A real llama-server on loopback, with a small real model."""

import subprocess
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.servers import free_port, require

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
KEY = "key-of-the-live-tests"
WINDOW = 2048


def is_ready(port):
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port, timeout=10)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        finally:
            connection.close()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The server's address."""
    program = require("llama-server")
    from huggingface_hub import snapshot_download

    from tests.live.convert import convert

    folder, port = tmp_path_factory.mktemp("llama"), free_port()
    model, log = folder / "model.gguf", folder / "server.log"
    convert(Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])), model)
    options = {
        "--model": model,
        "--host": "127.0.0.1",
        "--port": port,
        "--api-key": KEY,
        "--ctx-size": WINDOW,
        "--parallel": 1,
        "--threads": 1,  # More of them wait for each other on a busy machine.
        "--chat-template-file": Path(__file__).with_name("tools.jinja"),
    }
    command = [program, "--jinja", *(str(word) for option in options.items() for word in option)]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not is_ready(port):
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()
            model.unlink()
