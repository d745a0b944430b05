"""Running a command within bounds of time and output, and ending all that it started."""

import asyncio
import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from treadle.runtime.keys import child_environment, redact

FLOOD_BYTES = 100_000_000
UNATTENDED = {
    **dict.fromkeys(["PAGER", "GIT_PAGER", "MANPAGER", "GH_PAGER", "SYSTEMD_PAGER", "PSQL_PAGER"], "cat"),
    **dict.fromkeys(["EDITOR", "VISUAL", "GIT_EDITOR"], "false"),
    "GIT_TERMINAL_PROMPT": "0",
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PYTHONUNBUFFERED": "1",  # Or a program that times out would seem to have printed nothing.
}
# Our end of this script's stdin closes however we die, even by kill -9. The watcher then ends the group.
SUPERVISOR = """
exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill -9 0) >/dev/null 2>&1 &
trap : TERM
"$@" 3<&-
code=$?
{ kill -9 $!; wait $!; } 2>/dev/null
exit $code
"""


@dataclass(frozen=True)
class Completed:
    """How a command ended. If it had to be stopped, `stopped` says why and `code` is not 0."""

    code: int
    output: str
    stopped: str = ""


class _Capture(asyncio.SubprocessProtocol):
    """Keeps the head and tail of a process's output."""

    def __init__(self, limit: int) -> None:
        self.limit, self.size, self.kept = limit, 0, bytearray()
        self.over, self.exited, self.drained = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.size += len(data)
        self.kept += data
        if (excess := len(self.kept) - self.limit) > 0:
            del self.kept[self.limit // 2 : self.limit // 2 + excess]
        if self.size > FLOOD_BYTES:
            self.over.set()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.drained.set()

    def process_exited(self) -> None:
        self.exited.set()
        self.over.set()

    def text(self) -> str:
        half, lost = self.limit // 2, self.size - len(self.kept)
        gap = f"\n[{lost:,} bytes are left out]\n".encode() if lost else b""
        return redact((self.kept[:half] + gap + self.kept[half:]).decode(errors="replace"))


async def run_command(
    command: str | Sequence[str],
    cwd: str | os.PathLike[str],
    timeout: float | None = None,
    *,
    limit: int = 30_000,
    env: Mapping[str, str] | None = None,
    prefix: Sequence[str] = (),
) -> Completed:
    """Run a shell line or a list of words, with no input and no keys, and end all that it started.

    The output is stdout and stderr together, cut to a head and tail of `limit` bytes in all. `prefix` goes
    before the command, as `sandbox.arguments(root)` does.
    """
    if isinstance(command, str):
        command = [shutil.which("bash", path=os.defpath) or "/bin/sh", "-c", command]
    transport, capture = await asyncio.get_running_loop().subprocess_exec(
        lambda: _Capture(limit),
        *("/bin/sh", "-c", SUPERVISOR, "sh", *prefix, *command),
        stderr=subprocess.STDOUT,
        cwd=cwd,
        env={**child_environment(), **UNATTENDED, **(env or {})},
        start_new_session=True,
    )
    stopped = ""
    try:
        async with asyncio.timeout(timeout):
            await capture.over.wait()
        if not capture.exited.is_set():
            stopped = f"Stopped after {FLOOD_BYTES // 1_000_000} MB of output."
    except TimeoutError:
        stopped = f"Timed out after {timeout:g} seconds."
    finally:
        _end_session(transport.get_pid())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(0.5):  # A daemon that got away may hold the pipe for ever.
                    await capture.exited.wait()
                    await capture.drained.wait()
        finally:
            transport.close()
    return Completed(transport.get_returncode() or int(bool(stopped)), capture.text(), stopped)


def _end_session(leader: int) -> None:
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
    for pid in psutil.pids():  # Job control and `timeout` start groups of their own.
        with suppress(OSError):
            if os.getsid(pid) == leader:
                os.killpg(os.getpgid(pid), signal.SIGKILL)
