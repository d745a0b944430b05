"""The journal that programs hold."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any, Self, TypeVar, get_args
from weakref import WeakSet

from msgspec.structs import replace

from treadle.core.errors import ConfigError, JournalError, RunEnded, RunNotFound
from treadle.core.events import Said, Status, Stored
from treadle.core.run import Run
from treadle.core.state import USER
from treadle.core.text import clip
from treadle.history import Task, as_user
from treadle.journals import export
from treadle.journals.databases import SQLite, database
from treadle.journals.leases import Heartbeat, Lease, busy, end_as_cancelled, is_live, with_run_locked
from treadle.journals.meta import search_for
from treadle.journals.purge import Forgetful, purge, unix_time
from treadle.journals.schema import SCHEMA
from treadle.journals.tables import Owner, RunSummary, Storage, Tables, missing
from treadle.ports import journal as port
from treadle.ports.journal import status_of
from treadle.runtime.forks import fork_safe_lock
from treadle.runtime.threads import in_thread

T = TypeVar("T")

ID_CHARACTERS = 200

_instances: WeakSet[Journal] = WeakSet()
_instances_lock = fork_safe_lock()


class Journal:
    """Runs, kept in a SQLite file or at a `postgresql://` URL. Use it from any process, thread or loop.

    It connects as needed and disconnects when nothing uses it; `async with journal:` keeps it connected.
    The file is created by the first run. Every method raises `JournalError` if the journal cannot be used,
    and those that take an id raise `RunNotFound` if it has no such run.

    Args:
        lease: Seconds after which a run can be taken from an owner that has fallen silent. An owner that
            has died on this machine is not waited for.
    """

    def __init__(self, path_or_url: str | os.PathLike[str], *, lease: float = 15.0) -> None:
        if not isinstance(lease, int | float) or not 0 < lease < math.inf:
            raise ConfigError(f"lease is a number of seconds above 0, not {lease!r}.")
        self._database = database(path_or_url, SCHEMA)
        self.lease = float(lease)
        self._storage = Storage(self._database)
        self._heartbeat = Heartbeat(self._storage, self.lease)
        with _instances_lock:
            _instances.add(self)

    def __repr__(self) -> str:
        return f"Journal({self._database.name!r})"

    async def __aenter__(self) -> Self:
        await self._database.__aenter__()
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self._database.__aexit__()

    async def get(self, id: str) -> Run[Any]:
        """The run as it stands, with all its events."""
        self._expect(id)
        if not (events := await self._read(lambda tables: tables.read(id))):
            raise missing(id, self._database)
        return Run(id, events)

    async def runs(
        self,
        status: Status | None = None,
        *,
        agent: str | None = None,
        limit: int | None = None,
        before: str | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> list[RunSummary]:
        """The runs, newest first, without their events. For the next page, pass the last id as `before`.

        With `meta`, only the runs whose own holds all these pairs. Values match as JSON: `"42"` is not `42`.
        """
        search = [] if meta is None else search_for(meta)
        if status is not None and status not in get_args(Status):
            raise ConfigError(f"status is one of {', '.join(get_args(Status))}, not {status!r}.")
        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise ConfigError(f"limit is a whole number, 0 or more, not {limit!r}.")
        if before is not None:
            self._expect(before)
        if self._absent():
            return []

        def select(tables: Tables) -> list[RunSummary]:
            found = tables.summaries(status, agent, before, limit, search)
            return [replace(run, live=True) if is_live(owner) else run for run, owner in found]

        async with self:
            if search:
                await self._complete_index()
            return await self._read(select)

    async def find(self, prefix: str) -> str:
        """The id that is `prefix`, or else the only one that starts so. `RunNotFound` if none or many do."""
        self._expect(prefix)
        ids = await self._read(lambda tables: tables.ids(prefix, 6))
        if not ids:
            raise missing(prefix, self._database)
        if len(ids) > 1 and ids[0] != prefix:
            shown = ", ".join(map(repr, ids[:5])) + " and more" * (len(ids) > 5)
            raise RunNotFound(f"Several runs start with {prefix!r}: {shown}. Give more of the id.")
        return ids[0]

    async def follow(self, id: str, after: int = 0) -> AsyncIterator[Stored]:
        """The events whose `seq` is above `after`, as they are stored, until the run is no longer running.

        A run whose owner has died is still running, so this waits for whoever resumes or cancels it.
        """

        def poll(tables: Tables) -> tuple[Status | None, list[Stored]]:
            # A run that has been claimed is about to have its first event.
            status = tables.status(id) or ("running" if is_live(tables.owner(id)) else None)
            return status, tables.read(id, after)

        if not isinstance(after, int) or not 0 <= after < 2**63:
            raise ConfigError(f"after is the seq of an event, or 0 for all of them, not {after!r}.")
        self._expect(id)
        pause = 0.0
        async with self:
            while True:
                status, events = await self._read(poll)
                if status is None:
                    raise missing(id, self._database)
                for event in events:
                    yield event
                if status != "running":
                    return
                after += len(events)
                await asyncio.sleep(pause := 0.02 if events else min(pause + 0.02, 0.25))

    async def say(self, id: str, text: Task) -> None:
        """Store a user message for a run that is running or paused. It joins the run before its next step.

        Raises `RunEnded` if the run has ended, or has given its answer and is about to.
        """
        said = Said(as_user(text), USER, os.urandom(8).hex())

        def post(tables: Tables, owner: Owner | None, live: bool) -> None:
            if (status := tables.status(id) or ("running" if live else None)) is None:
                raise missing(id, self._database)
            if status not in ("running", "paused") or (owner and live and tables.is_closing(owner.epoch)):
                raise RunEnded(f"Run {id} has ended. Go on with resume({id!r}, say=...).")
            tables.post(id, said)

        self._expect(id)
        async with self:
            await with_run_locked(self._storage, id, post, "durable")

    async def cancel(self, id: str) -> bool:
        """Cancel a run that is running or paused. False if it had ended already.

        A live owner stops within about a second, which this does not wait for; `follow` does.
        """

        def cancel(tables: Tables, owner: Owner | None, live: bool) -> bool:
            if owner and live:
                tables.ask_to_cancel(owner.epoch)
                return True
            if tables.status(id) is None:
                raise missing(id, self._database)
            if owner:
                tables.revoke(owner.epoch)
            return end_as_cancelled(tables, id)

        self._expect(id)
        async with self:
            return await with_run_locked(self._storage, id, cancel, "durable")

    async def delete(self, id: str) -> None:
        """Remove a run and its events for good. Raises `RunBusy` while it has a live owner.

        When this returns, a SQLite journal's files hold nothing of the run. One of over 16 MiB can keep a
        stale copy of a row until its next `VACUUM`.
        """
        found = False

        def delete(tables: Tables, owner: Owner | None, live: bool) -> None:
            nonlocal found  # The transaction may be repeated after it has succeeded.
            if owner:
                if live:
                    raise busy(id, owner)
                tables.revoke(owner.epoch)
            found |= tables.delete(id)

        self._expect(id)
        async with self:
            await with_run_locked(self._storage, id, delete, "durable")
            if not found:
                raise missing(id, self._database)
            if erasing := self._database.erase():
                await erasing.wait()

    async def purge(
        self,
        meta: Mapping[str, Any] | None = None,
        before: datetime | float | str | None = None,
        *,
        memory: Forgetful | None = None,
    ) -> int:
        """Delete runs for good, with the messages that wait for them, and return how many. Safe to repeat.

        It takes the runs whose `meta` holds these pairs, and whose last event was `before` a time; an id
        there means what it does for `runs`. One of the two is needed. What the runs wrote to `memory` goes
        too. A run with a live owner is left: once the others are gone, this raises `RunBusy`.

        When this returns, a SQLite journal's files hold nothing of the runs, whatever their size.
        """
        search = [] if meta is None else search_for(meta)
        if not search and before is None:
            raise ConfigError("Say which runs to purge, with meta=, before= or both.")
        if memory is not None and not hasattr(memory, "forget_runs"):
            raise ConfigError(f"memory takes a Memory, not a {type(memory).__name__}.")
        id, until = (before, math.inf) if isinstance(before, str | None) else (None, unix_time(before))
        if self._absent():
            return 0
        async with self:
            if search:
                await self._complete_index()
            found = await self._read(lambda tables: tables.created(id, until, search))
            return await purge(self._storage, found, until, memory)

    async def export(self, id: str, to: str | os.PathLike[str] | IO[Any]) -> None:
        """Write a run as JSON Lines, to a path or an open file."""
        await in_thread(export.write, await self.get(id), to)

    async def import_(self, path: str | os.PathLike[str], *, id: str | None = None) -> Run[Any]:
        """Add an exported run, under its own id or `id`. Safe to repeat; it never replaces another run."""
        run = await in_thread(export.read, path)
        run = run if id is None else Run(id, run.events)
        lease = await self.claim(run.id, create=True, on_cancel=lambda: None)
        try:
            if not lease.events:
                await lease.append(run.events, status_of(run._tree), durable=True)
            elif list(lease.events) != list(run.events):
                raise JournalError(
                    f"The journal {self._database.name} has a different run {run.id!r}. "
                    "Import this one under another id, or delete that one first."
                )
        finally:
            await lease.release()
        return run

    async def claim(
        self, run_id: str, *, create: bool, on_cancel: Callable[[], None], after: Stored | None = None
    ) -> port.Lease:
        """For the engine: become the run's one owner, or raise `RunBusy`. See `ports.Store`."""
        if not create:
            self._expect(run_id)
        elif not _is_id(run_id):
            raise ConfigError(
                f"{clip(repr(run_id), 80)} cannot be a run's id. "
                f"Use a string of 1 to {ID_CHARACTERS} printable characters."
            )
        lease = Lease(self._heartbeat, run_id, on_cancel)
        await lease.take(create=create, after=after)
        return lease

    async def _complete_index(self) -> None:
        while ids := await self._read(Tables.unindexed):
            await self._storage.run(lambda tables: tables.index(ids), "write")

    async def _read(self, work: Callable[[Tables], T]) -> T:
        async with self:
            return await self._storage.run(work, "read")

    def _absent(self) -> bool:
        """Whether there is no file yet. Looking for a run should not leave one behind."""
        return isinstance(self._database, SQLite) and self._database.absent()

    def _expect(self, id: str) -> None:
        if not _is_id(id) or self._absent():
            raise missing(id, self._database)


def journal_at(place: str) -> Journal | None:
    """The journal that a log names: one that this process holds, or a file that exists.

    A log may come from anywhere, so it never makes this process connect to a server or create a file.
    """
    with _instances_lock:
        if held := [each for each in _instances if each._database.place == place]:
            return held[0]
    with suppress(OSError, ValueError):
        if (path := Path(place)).is_absolute() and path.is_file() and path.stat().st_size:
            return Journal(path)
    return None


def _is_id(id: object) -> bool:
    return isinstance(id, str) and 0 < len(id) <= ID_CHARACTERS and id.isprintable()
