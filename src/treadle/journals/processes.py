"""Naming a process so that another can tell for certain that it has ended."""

from __future__ import annotations

import functools
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from msgspec import Struct


class Process(Struct, frozen=True):
    """`pid` means one process only within `space`, and only together with the time it `started`."""

    host: str
    pid: int
    space: str
    started: str

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def has_ended(self) -> bool:
        """False where that cannot be seen from here, as for another machine or container."""
        me = this_process()
        if not self.space or (self.host, self.space) != (me.host, me.space):
            return False
        try:
            return _start(self.pid) != self.started
        except OSError:
            return False


def this_process() -> Process:
    return _describe(os.getpid())


@functools.cache
def _describe(pid: int) -> Process:
    try:
        return Process(socket.gethostname(), pid, _space(), _start(pid) or "")
    except OSError:
        return Process(socket.gethostname(), pid, "", "")


if sys.platform == "linux":

    def _space() -> str:
        if Path("/proc/self").readlink().name != str(os.getpid()):
            return ""  # This /proc shows another namespace's processes.
        parts = [Path("/proc/sys/kernel/random/boot_id").read_text().strip()]
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
        with suppress(FileNotFoundError):  # A time namespace shifts the start times that /proc shows.
            parts.append(str(Path("/proc/self/ns/time").readlink()))
        return " ".join(parts)

    def _start(pid: int) -> str | None:
        # In ticks since boot. psutil's start time moves when the clock is set, which would look like death.
        try:
            os.kill(pid, 0)  # /proc may hide another user's process; this does not.
        except ProcessLookupError:
            return None
        except PermissionError:
            pass
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if fields[0] in (b"Z", b"X") else fields[19].decode()

else:

    def _space() -> str:
        import uuid

        return f"{sys.platform} {uuid.getnode():x}"

    def _start(pid: int) -> str | None:
        import psutil

        try:
            process = psutil.Process(pid)
            return None if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())
        except psutil.NoSuchProcess:
            return None
        except psutil.Error as error:
            raise OSError(error) from error
