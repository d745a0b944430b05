"""Finding and downloading a model, from a hub on loopback."""

import hashlib
import json
import shutil
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.servers import free_port
from treadle import Agent, ConfigError

ASK = """
import sys
from treadle import Agent, Limits, TreadleError
try:
    print(Agent(sys.argv[1], limits=Limits(seconds=5)).run_sync("Hello").output)
except TreadleError as error:
    sys.exit(str(error))
"""


class Hub(BaseHTTPRequestHandler):
    """Serves the server's `files` as the model acme/tiny."""

    def do_HEAD(self):
        files, path = self.server.files, self.path.partition("?")[0]
        if path == "/api/models/acme/tiny":
            body = b'{"id": "acme/tiny"}'
        elif path == "/api/models/acme/tiny/tree/main":
            sizes = {name: len(data) for name, data in files.items()} | self.server.sizes
            body = json.dumps(
                [{"type": "file", "path": n, "size": s, "oid": "0"} for n, s in sizes.items()]
            ).encode()
        else:
            body = files.get(path.removeprefix("/acme/tiny/resolve/main/"), b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        if self.path.endswith(".safetensors"):
            self.server.sending.set()
            time.sleep(self.server.delay)
        self.wfile.write(body)

    def log_message(self, *words):
        pass


@pytest.fixture
def hub(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        server.sizes, server.delay, server.url = {}, 0, f"http://127.0.0.1:{server.server_port}"
        server.sending = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def complaint(process):
    out, error = process.communicate(timeout=120)
    assert (process.returncode, out, error.count("\n")) == (1, "", 1), error
    return error


def test_the_download_is_shown_takes_none_of_the_runs_time_and_happens_once(python, hub):
    hub.delay = 6
    out, error = python(ASK, "local:acme/tiny", HF_ENDPOINT=hub.url).communicate(timeout=120)
    assert out == "Hé!\n", error
    assert error.startswith("Downloading acme/tiny (1 MB)")
    assert "100%" in error
    assert python(ASK, "local:acme/tiny").communicate(timeout=120) == ("Hé!\n", "")


def test_an_interrupted_download_exits_and_is_finished_by_the_next_use(python, hub):
    hub.delay = 600
    listening = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process = python(listening + ASK, "local:acme/tiny", HF_ENDPOINT=hub.url)
    assert hub.sending.wait(120)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=120)[1]
    hub.delay = 0
    assert python(ASK, "local:acme/tiny", HF_ENDPOINT=hub.url).communicate(timeout=120)[0] == "Hé!\n"


def test_offline_there_is_one_message(python):
    for variables in ({}, {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}):
        message = complaint(python(ASK, "local", **variables))
        assert message.startswith("Could not download HuggingFaceTB/SmolLM3-3B")
        assert "local:<folder>" in message


@pytest.mark.parametrize("package", ["mistralrs", "huggingface_hub"])
def test_without_the_extra_there_is_one_message(python, package):
    assert "[local]" in complaint(python(f"import sys; sys.modules[{package!r}] = None{ASK}", "local"))


def test_a_model_that_cannot_be_had_is_refused_before_the_download(python, hub):
    assert "no such model" in complaint(python(ASK, "local:acme/other", HF_ENDPOINT=hub.url))
    hub.sizes["model.safetensors"] = 10**18
    assert "of disk" in complaint(python(ASK, "local:acme/tiny", HF_ENDPOINT=hub.url))
    del hub.sizes["model.safetensors"], hub.files["model.safetensors"]
    assert "no safetensors" in complaint(python(ASK, "local:acme/tiny", HF_ENDPOINT=hub.url))


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
)
@pytest.mark.parametrize("fault", ["missing", "cut"])
async def test_a_broken_folder_is_named(folder, tmp_path, capfd, name, fault):
    file = shutil.copytree(folder, tmp_path / "copy") / name
    file.unlink() if fault == "missing" else file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(ConfigError, match="copy"):
        await Agent(f"local:{file.parent}").run("Hello")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("source", ["./nowhere", "not a name", __file__])
async def test_what_is_no_folder_is_named(source):
    with pytest.raises(ConfigError, match="a folder"):
        await Agent(f"local:{source}").run("Hello")
