"""Taking a checkpoint of a folder, and finding what differs between two."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import stat
import time
from collections.abc import Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from treadle.cli.options import data_folder
from treadle.cli.undo import ignores
from treadle.cli.undo.git import CheckpointError, Git, replace
from treadle.journals import Journal
from treadle.tools.roots import hidden

MAX_FILE_BYTES = 20_000_000
MAX_NEW_FILES, MAX_NEW_BYTES = 200_000, 2_000_000_000
"""What one checkpoint may add. More than that is no project, but a home folder or a disk."""
FILES_A_PACK = 5_000
"""Git compares each file that it packs with all before it, so one large pack takes quadratic time."""
KEPT_DAYS = 30
_EMPTY_BLOB = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"

Version = str | None
"""A file as `"<octal mode> <blob>"`, or `None` where there is no file."""


@dataclass
class Checkpoint:
    """Git's tree, and what git does not keep."""

    tree: str = ""
    modes: dict[str, int] = field(default_factory=dict)  # Of the files whose permissions are not the usual.
    skipped: dict[str, int] = field(default_factory=dict)  # Files too large or unreadable, with their ctime.
    others: list[str] = field(default_factory=list)  # All else that exists. A folder ends with a slash.
    empty: list[str] = field(default_factory=list)  # The folders among those that hold no file.
    forced: list[str] = field(default_factory=list)  # Ignored, but tracked in the user's repository.
    recent: dict[str, int] = field(default_factory=dict)  # With their ctime, which git has only in seconds.
    private: list[str] = field(default_factory=list)
    umask: int = 0o022

    def version(self, path: str, git_mode: str, blob: str) -> Version:
        if not (mode := int(git_mode, 8)):
            return None
        return f"{self.modes.get(path, self.usual(mode)):o} {blob}"

    def usual(self, mode: int) -> int:
        if stat.S_ISLNK(mode):
            return stat.S_IFLNK
        return stat.S_IFREG | (0o777 if mode & stat.S_IXUSR else 0o666) & ~self.umask


@dataclass
class Edit:
    """One file's change. `within` is a folder that held the new file and was there before, with no files."""

    path: str
    old: Version
    new: Version
    within: str = ""
    unsure: bool = False  # The user may have had a hand in it.


def stores() -> Path:
    return data_folder() / "checkpoints"


class Store:
    """The checkpoints of one folder, which all its runs share. Use it inside `git.locked()`.

    `private` files, such as a journal in the folder, are never looked at, now or by a later command.
    """

    def __init__(self, folder: Path, private: Iterable[Path] = ()) -> None:
        self.folder, self.path = folder, stores() / hashlib.sha256(bytes(folder)).hexdigest()[:16]
        self.git = Git(self.path, folder)
        inside = [
            each for each in (*private, data_folder().resolve(), *hidden(folder)) if folder in each.parents
        ]
        self._private = {f"{each.relative_to(folder)}/" for each in inside}
        self._forced = ignores.Forced(self.git)

    def take(self) -> str:
        """Checkpoint the folder as it is, and return the checkpoint's id."""
        if not (self.path / "folder").exists():
            _drop_unused_stores()
            replace(self.path / "folder", bytes(self.folder))
        replace(
            self.path / "info/exclude", "\n".join(ignores.inherited(self.folder)).encode(errors="replace")
        )
        try:
            now = self._scan()
        except CheckpointError as error:  # A file may have gone while git read it.
            if "index file" in str(error):
                (self.path / "state").unlink(missing_ok=True)
            now = self._scan()
        data = json.dumps(vars(now) | {"recent": {}}).encode()
        (self.path / "checkpoints").mkdir(exist_ok=True)
        replace(self.path / "checkpoints" / (id := hashlib.sha256(data).hexdigest()[:24]), data)
        return id

    def load(self, id: str) -> Checkpoint:
        return _read(self.path / "checkpoints" / id)

    def versions(self, id: str, paths: Iterable[str]) -> dict[str, Version]:
        """These files as a checkpoint has them."""
        checkpoint, found = self.load(id), dict[str, Version].fromkeys(paths)
        for line in self.git.fields("ls-tree", "-r", checkpoint.tree):
            about, _, path = line.partition("\t")
            if path in found:
                found[path] = checkpoint.version(path, about[:6], about[-40:])
        return found

    def content(self, version: Version) -> bytes:
        return self.git("cat-file", "blob", version.split()[1]) if version else b""

    def compare(self, first: str, second: str) -> tuple[list[Edit], list[str]]:
        """The edits between two checkpoints, and the files that are seen to have changed but are not kept."""
        if first == second:
            return [], []
        old, new, edits = self.load(first), self.load(second), {}
        fields = self.git.fields("diff-tree", "-r", old.tree, new.tree)
        for about, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, new_mode, old_blob, new_blob, _ = about[1:].split()
            edits[path] = Edit(
                path, old.version(path, old_mode, old_blob), new.version(path, new_mode, new_blob)
            )
        if chmodded := {path for path, _ in old.modes.items() ^ new.modes.items()} - edits.keys():
            before, after = self.versions(first, chmodded), self.versions(second, chmodded)
            edits |= {path: Edit(path, before[path], after[path]) for path in chmodded}
        missed = {path for path, _ in old.skipped.items() ^ new.skipped.items()}
        others, empty, kept = set(old.others), set(old.empty), []
        new_rules = old.forced != new.forced or any(Path(path).name == ".gitignore" for path in edits)
        taken = (self.path / "checkpoints" / first).stat().st_mtime_ns
        for path, edit in sorted(edits.items()):
            edit.within = _place(path, others) if edit.old is None else ""
            # A file that was ignored until now only seems new, and an undo must not delete it.
            was_ignored = edit.within == path or (
                edit.within and edit.within not in empty and (new_rules or self._ctime(path) < taken)
            )
            if not (path in missed or f"{path}/" in new.private or was_ignored):
                kept.append(edit)
        gone = (path for path in others - empty - {*new.others} if not os.path.lexists(self.folder / path))
        missed |= {path for path in gone if _is_worth_naming(path, new.private)}
        return kept, sorted(missed)

    def leaves_out(self, id: str, file: Path) -> str:
        """The path of a file in the folder that a checkpoint does not hold, or else nothing."""
        if self.folder not in file.parents or not file.is_file():
            return ""
        return path if _place(path := str(file.relative_to(self.folder)), {*self.load(id).others}) else ""

    def _ctime(self, path: str) -> int:
        with suppress(OSError):
            return os.lstat(f"{self.folder}/{path}").st_ctime_ns
        return 0

    def _scan(self) -> Checkpoint:
        git, state = self.git, self.path / "state"
        try:
            last = _read(state)
        except CheckpointError:  # The first checkpoint, or a power cut. Every file is examined afresh.
            last = Checkpoint(umask=_umask())
            (self.path / "index").unlink(missing_ok=True)
        private = sorted(self._private | {*last.private})
        with ThreadPoolExecutor(2) as pool:
            listing = pool.submit(git.fields, "ls-files", "--others", "--directory")
            comparing = pool.submit(git.fields, "diff-files", "--name-status")
            new, fields = self._untracked(tuple(private)), comparing.result()
            forced, others = self._forced.paths(), set(listing.result())
        new = sorted({*new, *(path for path in forced if _place(path, others))})
        changed = dict(zip(fields[1::2], fields[::2], strict=True))
        unnoticed = {
            path for path, at in last.recent.items() if path not in changed and self._ctime(path) != at
        }
        gone = {
            path for path, status in changed.items() if status == "D" or f"{path}/".startswith(tuple(private))
        }
        now = Checkpoint(modes=last.modes, forced=forced, private=private, umask=last.umask)
        changed |= dict.fromkeys(unnoticed, "M")
        seen = self._examine({*new, *changed, *last.recent} - gone, now)
        gone |= changed.keys() - seen.keys()
        now.modes = {path: mode for path, mode in sorted(now.modes.items()) if path not in gone}
        added = [path for path in (*new, *changed) if path in seen]
        if len(added) > MAX_NEW_FILES or sum(seen[path] for path in added) > MAX_NEW_BYTES:
            raise CheckpointError(
                f"the folder has over {MAX_NEW_FILES:,} files or {MAX_NEW_BYTES // 10**9} GB to keep. "
                "List the bulk in .gitignore, or name a smaller --folder."
            )
        # The state first: once the index has a file, it is not examined.
        replace(state, json.dumps(vars(now)).encode())
        if gone or unnoticed:
            git("update-index", "-z", "--force-remove", "--stdin", lines=gone | unnoticed)
        for start in range(0, len(added), FILES_A_PACK):
            some = added[start : start + FILES_A_PACK]
            packed = ["-c", "core.bigFileThreshold=1"] * (len(some) > 500)  # One pack, not a file for each.
            git(*packed, "update-index", "-z", "--add", "--remove", "--replace", "--stdin", lines=some)
        reshaped = gone or any(path in seen for path in new)
        now.others = git.fields("ls-files", "--others", "--directory") if reshaped else listing.result()
        now.empty = [path for path in now.others if path.endswith("/") and _is_empty(self.folder / path)]
        now.tree = (not (gone or added) and last.tree) or git("write-tree").decode().strip()
        replace(state, json.dumps(vars(now)).encode())
        return now

    def _untracked(self, private: tuple[str, ...]) -> list[str]:
        """The new files that are not ignored, those of repositories inside the folder included."""
        opened: list[str] = []
        while True:
            found = self.git.fields("ls-files", "--others", "--exclude-standard")
            found = [path for path in found if not f"{path}/".startswith(private)]
            # Git looks into another repository only if the index has a file there.
            if not (inner := {f"{path}.treadle" for path in found if path.endswith("/")} - {*opened}):
                break
            entries = [f"100644 {_EMPTY_BLOB}\t{path}" for path in inner]
            self.git("update-index", "-z", "--index-info", lines=entries)
            opened += inner
        if opened:
            self.git("update-index", "-z", "--force-remove", "--stdin", lines=opened)
        return found

    def _examine(self, paths: Iterable[str], now: Checkpoint) -> dict[str, int]:
        """The size of each file that can be kept. Notes in `now` what git would not."""
        sizes, lately = {}, time.time() - 2
        for path in sorted(paths):
            with suppress(OSError):
                found = os.lstat(file := f"{self.folder}/{path}")
                if stat.S_ISREG(mode := found.st_mode):
                    if found.st_size > MAX_FILE_BYTES or not os.access(file, os.R_OK):
                        now.skipped[path] = found.st_ctime_ns
                        continue
                elif not stat.S_ISLNK(mode):
                    continue
                now.modes.pop(path, None)
                if stat.S_ISREG(mode) and mode != now.usual(mode):
                    now.modes[path] = mode
                sizes[path] = found.st_size
                if found.st_ctime > lately:
                    now.recent[path] = found.st_ctime_ns
        return sizes


def _read(file: Path) -> Checkpoint:
    try:
        fields = json.loads(file.read_bytes())
        return Checkpoint(**fields | {"recent": dict(fields["recent"])})
    except (OSError, ValueError, TypeError, KeyError):
        raise CheckpointError(f"{file} is damaged. Delete its store to start afresh.") from None


def _place(path: str, others: Container[str]) -> str:
    """The file itself or the folder around it that is among a checkpoint's `others`, if any."""
    return next(
        (each for each in (path, *map("{}/".format, PurePosixPath(path).parents)) if each in others), ""
    )


def _is_empty(folder: Path) -> bool:
    return not any(files for _, _, files in os.walk(folder))


def _is_worth_naming(path: str, private: Sequence[str]) -> bool:
    return not (path.endswith("__pycache__/") or f"{path}/".startswith(tuple(private)))


def database_files(database: Journal | str | None) -> Sequence[Path]:
    """To put back the files of an open database would damage it."""
    name = database._database.name if isinstance(database, Journal) else database or ":memory:"
    return [Path(os.path.realpath(name) + ending) for ending in ("", "-wal", "-shm", "-journal")]


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def _drop_unused_stores() -> None:
    for lock in stores().glob("*/lock"):
        with suppress(OSError):
            if lock.stat().st_mtime < time.time() - KEPT_DAYS * 86_400:
                shutil.rmtree(lock.parent)
