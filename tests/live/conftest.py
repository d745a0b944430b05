"""A real llama-server and a real Ollama on loopback, with a small real model."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.servers import free_port, require
from treadle import Hook

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FILES = ("config.json", "tokenizer.json", "model.safetensors")
"""Fetched by name, since a mirror of the hub may not list a repository."""
KEY = "key-of-the-live-tests"
WINDOW = 2048
HERE = Path(__file__).parent
WITH_TOOLS = ("--jinja", "--chat-template-file", HERE / "tools.jinja")
"""The model's own chat template knows no tools."""


class FirstCall(Hook):
    """Forces a call in the first reply."""

    async def think(self, request, context, proceed):
        first = not any(message.role == "assistant" for message in request.messages)
        return await proceed(request.replace(tool_choice="required" if first else "auto"))


def is_ready(port, path):
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port, timeout=10)
        try:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        finally:
            connection.close()


@contextmanager
def serving(command, port, health, log, env=None):
    """The server's address, once it answers."""
    with (
        log.open("wb") as output,
        subprocess.Popen([*map(str, command)], stdout=output, stderr=output, env=env) as server,
    ):
        try:
            while not is_ready(port, health):
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()  # If it were killed, Ollama would leave its runner behind.
            with suppress(subprocess.TimeoutExpired):
                server.wait(30)
            server.kill()


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Makes the GGUF file on the first call, so that a test which is skipped downloads nothing."""
    path = tmp_path_factory.mktemp("weights") / "model.gguf"

    def weights():
        from huggingface_hub import hf_hub_download

        from tests.live.convert import convert

        if not path.exists():
            files = [hf_hub_download(MODEL, name) for name in FILES]
            convert(Path(files[0]).parent, path)
        return path

    yield weights
    path.unlink(missing_ok=True)


def llama_server(weights, *flags):
    program, port = require("llama-server"), free_port()
    options = {
        "--model": weights(),
        "--alias": "smol",
        "--host": "127.0.0.1",
        "--port": port,
        "--api-key": KEY,
        "--ctx-size": WINDOW,
        "--parallel": 1,
        "--threads": 1,  # More of them wait for each other on a busy machine.
        "--temp": 0,
    }
    command = [program, "--offline", *flags, *(word for option in options.items() for word in option)]
    return serving(command, port, "/health", weights().with_name(f"llama-{port}.log"))


@contextmanager
def ollama_server(weights, folder, templates):
    """An Ollama that has the model once for each of these names and templates."""
    program, port = require("ollama"), free_port()
    with socket.socket() as dead:  # As its proxy, this keeps Ollama from reaching its maker's service.
        dead.bind(("127.0.0.1", 0))
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_CONTEXT_LENGTH": str(WINDOW),
            "OLLAMA_NO_CLOUD": "1",
            **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], f"http://127.0.0.1:{dead.getsockname()[1]}"),
        }
        with serving([program, "serve"], port, "/api/version", folder / "ollama.log", env) as url:
            for name, template in templates.items():
                (folder / "Modelfile").write_text(
                    f'FROM {weights()}\nTEMPLATE """{template}"""\n'
                    "PARAMETER temperature 0\nPARAMETER num_thread 1\n"
                )
                made = subprocess.run([program, "create", name], cwd=folder, env=env, capture_output=True)
                assert made.returncode == 0, made.stderr
            yield url
