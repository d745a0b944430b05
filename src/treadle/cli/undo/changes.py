"""Showing and undoing a run's changes, for the commands and for a chat."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import treadle
from treadle.cli import inputs, screen
from treadle.cli.undo import patches
from treadle.cli.undo.history import Entry, History, Standing
from treadle.cli.undo.restore import restore
from treadle.cli.undo.store import MAX_FILE_BYTES, Edit
from treadle.core.errors import ConfigError
from treadle.core.text import plural


class Changes:
    """What a run has changed in its folder. A `step` means that step and all after it."""

    def __init__(self, run: treadle.Run[Any]) -> None:
        self._run, self.history = run, History.of(run)
        if self.history and not (folder := self.history.store.folder).is_dir():
            raise ConfigError(f"The folder of run {run.id} is gone. To undo its changes, create {folder}.")

    def standing(self) -> Standing:
        if not self.history:
            return Standing(())
        with self.history.store.git.locked():
            return Standing(filter(None, [*self.history.entries(), self.history.unfinished()]))

    def untold(self) -> list[str]:
        return self.history.untold(self._run) if self.history else []

    def as_json(self) -> list[dict[str, str]]:
        return [{"path": edit.path, "change": patches.verb(edit)} for edit in self.standing().since(0)]

    def summarise(self, step: int = 0) -> bool:
        """List the files that changed. Returns whether there are any."""
        standing = self.standing()
        if edits := standing.since(step):
            self._list("Changed", edits)
        _tell_missed(standing.missed(step))
        return bool(edits)

    def diff(self, step: int = 0) -> None:
        standing = self.standing()
        if self.history and (edits := standing.since(step)):
            with self.history.store.git.locked():
                exact = not screen.stdout().isatty()
                data = patches.patch(self.history.store, edits, "--patch", *["--binary"] * exact)
            screen.write(data) if exact else screen.diff(data.decode(errors="replace"), screen.out())
        else:
            screen.tell("No changes to files are on record.", "")
        _tell_missed(standing.missed(step))

    async def undo(self, step: int = 0, *, force: bool = False) -> bool | None:
        """Whether all was put back, or `None` if there is nothing to undo."""
        standing = self.standing()
        _tell_missed(standing.missed(step))
        return await self._revert("undo", step, standing.since(step), force)

    async def redo(self, *, force: bool = False) -> bool | None:
        """`undo`, of the latest undo."""
        undos = self.standing().undos
        return await self._revert("redo", 0, undos[-1].edits if undos else [], force)

    async def _revert(
        self, kind: Literal["undo", "redo"], step: int, edits: Sequence[Edit], force: bool
    ) -> bool | None:
        if not (self.history and edits):
            screen.tell(f"There is nothing to {kind}.", "")
            return None
        store = self.history.store
        with store.git.locked():
            self.history.recover()
            seen = store.versions(store.take(), (edit.path for edit in edits))
        theirs = {
            edit.path
            for edit in edits
            if seen[edit.path] != edit.old and (edit.unsure or seen[edit.path] != edit.new)
        }
        if theirs and not force:
            screen.tell(f"Changed since, outside the run: {_some(sorted(theirs))}", "yellow")
            force = inputs.is_interactive() and await inputs.confirm("Overwrite these changes too?")
        with store.git.locked():
            now = store.versions(store.take(), seen)  # The user may have saved a file while they were asked.
            kept = {path for path in seen if now[path] != seen[path]} | (set() if force else theirs)
            wanted = [replace(each, old=now[each.path], new=each.old, unsure=False) for each in edits]
            made, problems = restore(store, [edit for edit in wanted if edit.path not in kept])
            if made:
                self.history.add(
                    Entry(kind, step, made, notice=_notice(kind, made), seq=len(self._run.events))
                )
        if shown := sorted((edit for edit in made if edit.old != edit.new), key=lambda edit: edit.path):
            self._list("Put back", shown)
        for line in [*problems, *[f"Left as they are: {_some(sorted(kept))}"] * bool(kept)]:
            screen.tell(line, "yellow")
        return len(made) == len(edits)

    def _list(self, verb: str, edits: Sequence[Edit]) -> None:
        assert self.history
        with self.history.store.git.locked():
            lines = patches.listing(self.history.store, edits)
        screen.tell("\n".join([f"{verb} {plural(len(edits), 'file')}:", *lines]), "")


def _notice(kind: str, edits: Sequence[Edit]) -> str:
    what = "undid your changes to" if kind == "undo" else "took an undo back, which restored"
    files = _some([f"{edit.path}{' (now gone)' * (edit.new is None)}" for edit in edits])
    return f"[The user {what} these files: {files}. Read a file again before you rely on it.]"


def _tell_missed(paths: Sequence[str]) -> None:
    if paths:
        size = f"{MAX_FILE_BYTES // 10**6} MB"
        screen.tell(
            f"Changed, but ignored by git, over {size} or unreadable, so undo does not cover: {_some(paths)}",
            "yellow",
        )


def _some(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - patches.LISTED:,} more" * (len(paths) > patches.LISTED)
    return os.fsencode(", ".join(paths[: patches.LISTED])).decode(errors="replace") + more
