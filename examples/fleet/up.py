"""Start Postgres, a Temporal dev server and two workers on loopback, and refund some orders on them.

    python examples/fleet/up.py [--stay]

One worker is killed on the way. With --stay the rest keeps running until Ctrl-C. All data is removed at the
end. It needs `initdb`, `postgres` and `temporal`, which docs/temporal.md says how to install.
"""

import argparse
import asyncio
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from shop import agent

from treadle import Journal
from treadle.temporal import Client

HERE = Path(__file__).resolve().parent
INSTALL = "micromamba create -p ./.tools -c conda-forge postgresql pgvector temporalio-cli"


def program(name):
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    if found := shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *debian])):
        return Path(found).absolute()
    sys.exit(f"{name} is not on PATH. Install it, and put its folder there:\n  {INSTALL}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Servers(ExitStack):
    """Processes in a temporary folder, which end when this does."""

    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="treadle-fleet-")))
        return self

    def start(self, name, command, *, ready, **how):
        """Start a process, and wait until `ready` is in its log."""
        log = self.folder / f"{name}.log"
        with log.open("wb") as file:
            # In a session of its own, so that Ctrl-C reaches this program alone, which stops them in order.
            process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True, **how)
        self.callback(process.wait)
        self.callback(process.send_signal, signal.SIGINT)
        while ready not in log.read_text(errors="replace"):
            if process.poll() is not None:
                sys.exit(f"{name} did not start:\n{log.read_text(errors='replace')}")
            time.sleep(0.1)
        return process

    def postgres(self):
        """The URL of a new server. Its password stays in a private file."""
        initdb, port, password = program("initdb").resolve(), free_port(), secrets.token_hex()
        how = {"cwd": self.folder}
        (self.folder / "password").write_text(password)
        (passfile := self.folder / "pgpass").write_text(f"*:*:*:*:{password}\n")
        passfile.chmod(0o600)
        if os.geteuid() == 0:  # Postgres refuses to run as root.
            how |= {"user": "nobody", "group": 65534, "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                shutil.chown(path, "nobody")
        options = "-D data -U treadle -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        subprocess.run([initdb, *options.split()], stdout=subprocess.DEVNULL, check=True, **how)
        options = f"-D data -h 127.0.0.1 -p {port} -c unix_socket_directories="
        self.start(
            "postgres", [initdb.with_name("postgres"), *options.split()], ready="ready to accept", **how
        )
        return f"postgresql://treadle@127.0.0.1:{port}/postgres?passfile={passfile}"

    def temporal(self):
        """The addresses of a new server and of its web page."""
        port, page = free_port(), free_port()
        options = f"server start-dev --ip 127.0.0.1 --port {port} --ui-port {page}"
        self.start("temporal", [program("temporal"), *options.split()], ready="Server:", cwd=self.folder)
        return f"127.0.0.1:{port}", f"http://127.0.0.1:{page}"

    def worker(self, name):
        command = [sys.executable, "-m", "treadle", "worker", "shop:agent", "--concurrency", "4"]
        return self.start(name, command, ready="worker on queue", cwd=HERE)


async def refund_orders(url, doomed):
    async with Client(agent, journal=Journal(url, lease=5)) as client:
        ids = [(await client.submit(f"Refund order {n}.", id=f"order-{n}")).id for n in range(1, 8)]
        await asyncio.sleep(1)
        doomed.kill()
        print("Submitted 7 runs, and killed one of the two workers.")
        for id in ids:
            run = await client.wait(id)
            if run.pending:
                print(f"{id}: waits for a person, who approves {run.pending[0].arguments}")
                await client.approve(id, run.pending[0].id, by="the example")
                run = await client.wait(id)
            print(f"{id}: {run.output}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stay", action="store_true", help="keep the servers and workers running")
    stay = parser.parse_args().stay
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: signal.raise_signal(signal.SIGINT))
    for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "PG"))]:
        del os.environ[name]  # Settings for real servers have no place here.
    os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull
    with suppress(KeyboardInterrupt), Servers() as servers:
        (address, page), url = servers.temporal(), servers.postgres()
        os.environ.update(TEMPORAL_ADDRESS=address, TREADLE_JOURNAL=url)
        workers = [servers.worker("first"), servers.worker("second")]
        asyncio.run(refund_orders(url, doomed=workers[0]))
        if stay:
            servers.worker("third")
            print(f"\nTwo workers are up, and Temporal's page is at {page}. In another terminal:\n")
            print(f"  export TEMPORAL_ADDRESS={address} TREADLE_JOURNAL={shlex.quote(url)}")
            print(f'  treadle submit {shlex.quote(str(HERE / "shop.py"))}:agent "Refund order 9." --wait')
            print("\nCtrl-C stops everything.")
            time.sleep(10**9)


if __name__ == "__main__":
    main()
