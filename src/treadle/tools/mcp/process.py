"""An MCP server's process: it prints nothing to the terminal, and nothing that it starts outlives it."""

import os
import re
import signal
import threading
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from mcp.client.stdio import StdioServerParameters, stdio_client

from treadle.runtime.keys import child_environment, redact

# The first half notices the end of our input, which also comes if we die by kill -9. The second notices
# the end of the server. Either then ends the whole group. `$0` is the mark of this one server.
SUPERVISOR = """
trap : TERM
{
    trap exit TERM; command -p cat; exec >&-; command -p sleep 1
    trap '' TERM; kill 0; command -p sleep 1; kill -9 0
} 2>/dev/null | { trap : TERM; "$@"; echo "$0 $?" >&2; kill 0; }
kill -9 0
"""
TAIL_BYTES = 8_000


class Process:
    """One start of a command."""

    def __init__(self, words: Sequence[str], env: Mapping[str, str], cwd: Path | None) -> None:
        self.exited = threading.Event()
        self._mark = f"TREADLE_MCP_{os.urandom(8).hex()}"
        self._stderr, self._code = b"", ""
        if os.name == "posix":
            words = ["/bin/sh", "-c", SUPERVISOR, self._mark, *words]
        env = {**child_environment(), **env, self._mark: "1"}
        self._parameters = StdioServerParameters(
            command=words[0], args=[*words[1:]], env=env, cwd=cwd and str(cwd)
        )

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        ours, theirs = os.pipe()
        threading.Thread(target=self._listen, args=[ours], name="treadle", daemon=True).start()
        try:
            with os.fdopen(theirs, "w") as stderr:
                async with stdio_client(self._parameters, stderr) as streams:
                    stderr.close()
                    yield streams
        finally:
            self.kill()

    def last_words(self) -> str:
        """Its exit code if it has one, and the end of its stderr, as sentences to add to an error."""
        text = re.sub(
            rf"{self._mark}: (?:(?:line )?\d+: )?", "", redact(self._stderr.decode(errors="replace"))
        )
        text = re.sub(r"\x1b\[[\d;]*\w|[^\S \t\n]|[\0-\x08\x0e-\x1f\x7f-\x9f]", "", text).strip()[-2000:]
        return (self._code and f" It exited with code {self._code}.") + (
            text and f" Its stderr ends:\n{text}"
        )

    def _listen(self, pipe: int) -> None:
        with os.fdopen(pipe, "rb", buffering=0) as stream:
            while not self._code and (chunk := stream.read(65_536)):
                text = self._stderr + chunk
                if end := re.search(rf"{self._mark} (\d+)\n".encode(), text):
                    text = text[: end.start()]
                self._stderr, self._code = text[-TAIL_BYTES:], end[1].decode() if end else ""
        self.exited.set()
        if self._code:
            time.sleep(0.2)  # The group goes first. A daemon that left it may still hold our pipes open.
            self.kill()

    def kill(self) -> None:
        """End every process that inherited the mark, with its group, in whichever session it is by now."""
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if self._mark in (process := psutil.Process(pid)).environ():
                    if os.name == "posix":
                        os.killpg(os.getpgid(pid), signal.SIGKILL)
                    process.kill()
