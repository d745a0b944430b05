"""A throw-away Temporal server on loopback, a proxy for it, and `treadle` in processes of its own."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from types import SimpleNamespace

from tests.servers import free_port, require

ROOT = Path(__file__).resolve().parents[2]
TREADLE = [sys.executable, "-m", "treadle"]


def environment(**more):
    """This process's, without any setting that could lead to another server or journal."""
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(("TEMPORAL_", "TREADLE_J"))
    }
    return kept | {"TEMPORAL_CONFIG_FILE": os.devnull} | more


class TemporalServer:
    """`with TemporalServer() as server:` starts one, and removes it afterwards."""

    def __init__(self):
        self.program = require("temporal")
        self.port, self.metrics_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="treadle-temporal-"))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        options = (
            f"--headless --ip 127.0.0.1 --port {self.port} --metrics-port {self.metrics_port} "
            "--db-filename temporal.db --sqlite-pragma journal_mode=WAL --sqlite-pragma synchronous=NORMAL"
        )
        with (self.folder / "log").open("ab") as log:
            command = [self.program, "server", "start-dev", *options.split()]
            self.process = subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log, env=environment()
            )
        deadline = time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.3)
            if self.command("workflow", "count").returncode == 0:
                return
        raise RuntimeError(f"Temporal did not start:\n{(self.folder / 'log').read_text()}")

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def restart(self, down=0.0):
        self.stop()
        time.sleep(down)
        self.start()

    def command(self, *words):
        command = [self.program, *words, "--address", self.address]
        return subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=60)


@asynccontextmanager
async def forwarded(address, tls=None):
    """A second `address` for a server, which may speak TLS. `heard` has what each client sent."""
    heard, writers = [], []

    async def pump(reader, writer, copy):
        with suppress(OSError), closing(writer):
            while data := await reader.read(2**16):
                copy += data
                writer.write(data)

    async def serve(reader, writer):
        answers, onward = await asyncio.open_connection(*address.split(":"))
        writers.extend([writer, onward])
        heard.append(sent := bytearray())
        await asyncio.gather(pump(reader, onward, sent), pump(answers, writer, bytearray()))

    with closing(await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)) as server:
        try:
            yield SimpleNamespace(address=f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heard=heard)
        finally:
            for writer in writers:
                writer.transport.abort()


class WorkerProcess(subprocess.Popen):
    """`treadle worker`, which writes to the file `log`. Leaving its `with` block kills it."""

    def __init__(self, *arguments, log, **variables):
        self.log = log
        with log.open("wb") as file:
            command = [*TREADLE, "worker", *map(str, arguments)]
            super().__init__(command, cwd=ROOT, stdout=file, stderr=file, env=environment(**variables))

    def ready(self):
        deadline = time.monotonic() + 90
        while "worker on queue" not in self.log.read_text():
            assert self.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)
        return self

    def __exit__(self, *exc):
        self.kill()
        self.wait()
