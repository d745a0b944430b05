"""Git, on a repository of treadle's own. None of the user's settings, hooks or filters apply to it."""

from __future__ import annotations

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.core.errors import TreadleError

SECONDS = 120
_SETTINGS = "core.protectNTFS=false core.looseCompression=1 pack.compression=1 core.quotePath=false"
_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "MALLOC_TRIM_THRESHOLD_": "8000000",  # Or glibc returns zlib's buffers to the system after every file.
}
_AS_THEY_ARE = "* -text -filter -ident -working-tree-encoding !eol !diff\n"


class CheckpointError(TreadleError):
    """The folder cannot be checkpointed, or a checkpoint cannot be read."""


class Git:
    """The repository at `path`, with `folder` as its work tree. Commands run inside `locked()`."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.path, self.folder = path, folder
        self._lock: tuple[int, ...] = ()

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with (self.path / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._lock = (lock.fileno(),)  # Git holds it too, and so does a git that outlives this process.
            (self.path / "index.lock").unlink(missing_ok=True)
            if not (attributes := self.path / "info/attributes").exists():
                self("init", "--quiet", "--template=", "--object-format=sha1")
                attributes.parent.mkdir(exist_ok=True)
                replace(attributes, _AS_THEY_ARE.encode())
            yield

    def __call__(self, *words: str, lines: Iterable[str] = (), index: Path | None = None) -> bytes:
        """What a command prints. `lines` are its input, each ended with a zero byte."""
        # The system's own comes first: PATH may begin with a folder that the model can write to.
        if not (git := shutil.which("git", path=os.defpath) or shutil.which("git")):
            raise CheckpointError("git is not installed.")
        settings = [word for each in _SETTINGS.split() for word in ("-c", each)]
        env = {name: os.environ[name] for name in ("PATH", "HOME", "XDG_CONFIG_HOME") if name in os.environ}
        env |= {"GIT_INDEX_FILE": str(index)} if index else {}
        try:
            done = subprocess.run(
                [git, f"--git-dir={self.path}", f"--work-tree={self.folder}", *settings, *words],
                input=b"".join(os.fsencode(line) + b"\0" for line in lines),
                capture_output=True,
                cwd=self.folder,
                env=env | _ENVIRONMENT,
                pass_fds=self._lock,
                start_new_session=True,  # Ctrl-C stops the run, which still needs this checkpoint.
                timeout=SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise CheckpointError(f"git took over {SECONDS} s. Name a smaller --folder.") from None
        if done.returncode:
            raise CheckpointError(f"git failed: {done.stderr.decode(errors='replace').strip()[-300:]}")
        return done.stdout

    def fields(self, command: str, *words: str, index: Path | None = None) -> list[str]:
        return os.fsdecode(self(command, "-z", *words, index=index)).split("\0")[:-1]


def replace(file: Path, data: bytes) -> None:
    """Write one of the store's files all at once."""
    (partial := file.with_name(f"{file.name}.partial")).write_bytes(data)
    partial.replace(file)
