"""Reading and writing a journal's rows, within one transaction."""

from __future__ import annotations

import logging
import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from treadle.core.errors import JournalError, RunNotFound
from treadle.core.events import Said, Started, Status, Stored, encode
from treadle.core.messages import ToolCall
from treadle.core.state import Tree
from treadle.core.text import clean, clip
from treadle.core.usage import Usage
from treadle.journals.batches import UNREADABLE, Batch, unpack
from treadle.journals.databases import Connection, Database, Mode
from treadle.journals.meta import Search, digests
from treadle.journals.processes import Process, this_process
from treadle.journals.schema import translate
from treadle.ports.journal import RunStatus, status_of
from treadle.runtime.threads import Job

T = TypeVar("T")

TASK_CHARACTERS = 500
PAGE_ROWS = 200
"""A long log is read and deleted in pages, to stay under a server's statement and idle timeouts."""

COMMON_RUNS = 5_000
"""With a pair of `meta` that so many runs have, a page is found sooner by going through the newest runs."""

_log = logging.getLogger("treadle")


class RunSummary(Struct, frozen=True):
    """A run as `Journal.runs` lists it.

    `task` is the first task, shortened to about 500 characters. `created` and `updated` are Unix times on the
    database's clock. `live` says whether a process owns the run: one that is running but not live awaits a
    `resume`.
    """

    id: str
    status: Status
    reason: str | None
    task: str
    agent: str
    usage: Usage
    pending: list[ToolCall]
    created: float
    updated: float
    live: bool


class Owner(NamedTuple):
    """A lease as stored. It lasts for `seconds` from each renewal, and has `left` of them by the clock."""

    epoch: int
    process: Process
    seconds: float
    expires: float
    left: float
    cancel: bool


class _Duration(Struct):
    """The length of a lease, which is stored in the JSON of its process."""

    seconds: float = math.inf  # Format 1 does not store it.


_OWNER = "epoch, process, expires, expires - {now}, cancel"
_status = msgspec.json.Decoder(RunStatus)


class Storage:
    """A `Database` whose transactions are given the `Tables`."""

    def __init__(self, database: Database) -> None:
        self.database = database

    async def run(self, work: Callable[[Tables], T], mode: Mode) -> T:
        return await self.database.run(lambda connection: work(Tables(self.database, connection)), mode)

    def submit(self, work: Callable[[Tables], T], mode: Mode) -> Job[T]:
        return self.database.submit(lambda connection: work(Tables(self.database, connection)), mode)

    async def run_short(self, work: Callable[[Tables], T], mode: Mode) -> T:
        """`run`, for work so short that the event loop may do it itself. It must not return `None`."""
        result = self.run_inline(work, mode)
        return await self.run(work, mode) if result is None else result

    def run_inline(self, work: Callable[[Tables], T], mode: Mode) -> T | None:
        return self.database.run_inline(lambda connection: work(Tables(self.database, connection)), mode)


class Tables:
    def __init__(self, database: Database, connection: Connection) -> None:
        self._database, self._connection = database, connection

    def _do(self, sql: str, *values: object) -> Any:
        return self._connection.execute(translate(sql, self._database.dialect), values)

    def _damaged(self, id: str, how: str) -> JournalError:
        return JournalError(
            f"Run {id!r} in the journal {self._database.name} is damaged: {how}. "
            "It was left as it is. Restore a backup, or delete the run."
        )

    # Runs

    def status(self, id: str) -> Status | None:
        row = self._do("SELECT status FROM treadle_runs WHERE id = ?", id).fetchone()
        return row[0] if row else None

    def head(self, id: str) -> tuple[Stored, RunStatus]:
        """The last event and the status of a run that exists."""
        seq, status = self._do("SELECT seq, standing FROM treadle_runs WHERE id = ?", id).fetchone()
        if not isinstance(seq, int) or not (events := self.read(id, seq - 1)):
            raise self._damaged(id, "some of its events are missing")
        return events[0], self._run_status(id, status)

    def _run_status(self, id: str, stored: Any) -> RunStatus:
        try:
            return _status.decode(stored)
        except UNREADABLE:  # The stored status only sums up the events, so it is computed from them again.
            if not (events := self.read(id)):
                raise self._damaged(id, "its events are missing") from None
            return status_of(Tree(events))

    def read(self, id: str, after: int = 0) -> list[Stored]:
        """The events whose `seq` is above `after`, checked to be whole. An unknown run has none."""
        run = self._do("SELECT number, seq FROM treadle_runs WHERE id = ?", id).fetchone()
        if not run:
            return []
        events: list[Stored] = []
        page = "SELECT seq, events FROM treadle_batches WHERE run = ? AND seq > ? ORDER BY seq LIMIT ?"
        rows = self._do(page, run[0], after, PAGE_ROWS).fetchall()
        while rows:
            try:
                for _, row in rows:
                    events += (event for event in unpack(row) if event.seq > after)
            except zlib.error:
                raise self._damaged(
                    id, f"what follows event {after + len(events)} fails its checksum"
                ) from None
            except UNREADABLE as error:
                raise self._damaged(id, str(error)) from None
            rows = self._do(page, run[0], rows[-1][0], PAGE_ROWS).fetchall() if len(rows) == PAGE_ROWS else []
        whole = all(event.seq == seq for seq, event in enumerate(events, after + 1))
        if not whole or not isinstance(run[1], int) or after + len(events) != max(after, run[1]):
            raise self._damaged(id, "some of its events are missing")
        return events

    def append(self, id: str, batch: Batch) -> None:
        """Extend the log, or start it. Repeating the last batch changes nothing."""
        if batch.first.seq == 1:
            started = batch.first if isinstance(batch.first, Started) else None
            moved = self._do(
                "INSERT INTO treadle_runs (id, agent, task, created, updated, seq, status, standing, indexed)"
                " VALUES (?, ?, ?, {now}, {now}, ?, ?, ?, 1) ON CONFLICT (id) DO NOTHING",
                id,
                _column(started.agent if started else ""),
                _column(clip(started.task.text if started else "", TASK_CHARACTERS)),
                *(batch.seq, batch.status, batch.status_json),
            )
            if moved.rowcount and started:
                self._index(id, digests(started.meta))
        else:
            moved = self._do(
                "UPDATE treadle_runs SET updated = {now}, seq = ?, status = ?, standing = ?"
                " WHERE id = ? AND seq = ?",
                *(batch.seq, batch.status, batch.status_json, id, batch.first.seq - 1),
            )
        if moved.rowcount:
            self._insert(id, batch)
        elif self.read(id, batch.first.seq - 1) != batch.events:
            raise JournalError(
                f"Event {batch.first.seq} does not follow on from what the journal {self._database.name} "
                f"holds of run {id!r}. Resume the run, to go on from what is stored."
            )

    def extend(self, id: str, batch: Batch, epoch: int, seconds: float) -> bool:
        """`renew` and `append` in one, if the status stays and the lease has `seconds` left."""
        moved = self._do(
            "UPDATE treadle_runs SET updated = {now}, seq = ?, standing = ?"
            " WHERE id = ? AND seq = ? AND status = ?"
            " AND (SELECT expires FROM treadle_leases WHERE epoch = ? {locked}) > {now} + ?",
            *(batch.seq, batch.status_json, id, batch.first.seq - 1, batch.status, epoch, seconds),
        )
        if moved.rowcount:
            self._insert(id, batch)
        return bool(moved.rowcount)

    def _insert(self, id: str, batch: Batch) -> None:
        for event in batch.events:
            if type(event) is Said and event.id:
                self._do("DELETE FROM treadle_inbox WHERE run = ? AND id = ?", id, event.id)
        for seq, row in batch.rows():
            self._do(
                "INSERT INTO treadle_batches (run, seq, events)"
                " VALUES ((SELECT number FROM treadle_runs WHERE id = ?), ?, ?)",
                *(id, seq, row),
            )

    def delete(self, id: str) -> bool:
        of_run = "run = (SELECT number FROM treadle_runs WHERE id = ?)"
        rows = self._do(f"SELECT seq FROM treadle_batches WHERE {of_run} ORDER BY seq", id).fetchall()
        for start in range(0, len(rows), PAGE_ROWS):
            page = [seq for (seq,) in rows[start : start + PAGE_ROWS]]
            self._do(
                f"DELETE FROM treadle_batches WHERE {of_run} AND seq BETWEEN ? AND ?", id, page[0], page[-1]
            )
        self._do(f"DELETE FROM treadle_meta WHERE {of_run}", id)
        self._do("DELETE FROM treadle_inbox WHERE run = ?", id)
        return bool(self._do("DELETE FROM treadle_runs WHERE id = ?", id).rowcount)

    def is_older(self, id: str, created: float, until: float) -> bool:
        """Whether the run that was `created` then still has this id, and no event since `until`."""
        row = self._do("SELECT created, updated FROM treadle_runs WHERE id = ?", id).fetchone()
        return bool(row) and row[0] == created and row[1] < until

    def ids(self, prefix: str, limit: int) -> list[str]:
        rows = self._do("SELECT id FROM treadle_runs WHERE id >= ? ORDER BY id LIMIT ?", prefix, limit)
        return [id for (id,) in rows.fetchall() if str(id).startswith(prefix)]

    def _number(self, id: str) -> int:
        if not (row := self._do("SELECT number FROM treadle_runs WHERE id = ?", id).fetchone()):
            raise missing(id, self._database)
        return int(row[0])

    def created(self, before: str | None, until: float, search: Search) -> dict[str, float]:
        """By id, when each matching run with no event since `until` was created, damaged or not."""
        matching, values = self._matching(search)
        where = f"number < ? AND updated < ? AND {matching}"
        sql = f"SELECT id, created FROM treadle_runs WHERE {where} ORDER BY number"
        return dict(
            self._do(sql, 2**62 if before is None else self._number(before), until, *values).fetchall()
        )

    def summaries(
        self, status: str | None, agent: str | None, before: str | None, limit: int | None, search: Search
    ) -> list[tuple[RunSummary, Owner | None]]:
        """Runs, newest first, with their leases. Whether one is `live` is for the caller to fill in."""
        number = None if before is None else self._number(before)
        terms = {"status = ?": status, "agent = ?": agent and _column(agent), "number < ?": number}
        terms = {term: value for term, value in terms.items() if value is not None}
        matching, values = self._matching(search)
        rows = self._do(
            f"SELECT id, task, agent, created, updated, standing, {_OWNER}"
            f" FROM treadle_runs LEFT JOIN treadle_leases USING (id) WHERE {' AND '.join([*terms, matching])}"
            " ORDER BY number DESC LIMIT ?",
            *terms.values(),
            *values,
            2**62 if limit is None else min(limit, 2**62),
        )
        found = []
        for id, task, name, created, updated, stored, *lease in rows.fetchall():
            try:
                now = self._run_status(id, stored)
            except JournalError as error:
                _log.warning("A run is left out of the list. %s", error)
                continue
            run = RunSummary(
                id, now.status, now.reason, task, name, now.usage, now.pending, created, updated, False
            )
            found.append((run, None if lease[0] is None else _owner(*lease)))
        return found

    # Meta

    def unindexed(self) -> list[str]:
        """Some of the runs that format 1 stored, and whose `meta` is not in the index yet."""
        sql = "SELECT id FROM treadle_runs WHERE indexed = 0 ORDER BY number LIMIT ?"
        return (
            []
            if self._database.is_outdated(self._connection)
            else [id for (id,) in self._do(sql, PAGE_ROWS).fetchall()]
        )

    def index(self, ids: list[str]) -> None:
        for id in ids:
            if self._do("UPDATE treadle_runs SET indexed = 1 WHERE id = ? AND indexed = 0", id).rowcount:
                self._index(id, self._stored_digests(id))

    def _index(self, id: str, pairs: set[bytes]) -> None:
        for pair in pairs:
            self._do(
                "INSERT INTO treadle_meta (pair, run) SELECT ?, number FROM treadle_runs WHERE id = ?",
                pair,
                id,
            )

    def _stored_digests(self, id: str) -> set[bytes]:
        row = self._do(
            "SELECT events FROM treadle_batches WHERE run = (SELECT number FROM treadle_runs WHERE id = ?)"
            " ORDER BY seq LIMIT 1",
            id,
        ).fetchone()
        try:
            first = unpack(row[0])[0]
        except (zlib.error, IndexError, *UNREADABLE):
            _log.warning("Run %r is damaged, so a search by meta does not find it.", id)
            return set()
        return digests(first.meta) if isinstance(first, Started) else set()

    def _matching(self, search: Search) -> tuple[str, list[object]]:
        """A condition on `treadle_runs`, and its values."""
        if not search:
            return "1 = 1", []
        if self._database.is_outdated(self._connection):  # It has no index, and a read must not migrate it.
            runs = self._do("SELECT number, id FROM treadle_runs").fetchall()
            pairs = ((number, self._stored_digests(id)) for number, id in runs)
            found = [number for number, has in pairs if all(has.intersection(each) for each in search)]
            return "number IN {listed}", [encode(found).decode()]
        # The rarest pair picks the runs, and the others are looked up for each.
        counted = sorted((self._count(each), each) for each in search)
        terms = [f"EXISTS (SELECT 1 {_having(each)} AND run = number)" for _, each in counted]
        if counted[0][0] < COMMON_RUNS:
            terms[0] = f"number IN (SELECT run {_having(counted[0][1])})"
        return " AND ".join(terms), [pair for _, each in counted for pair in each]

    def _count(self, pairs: list[bytes]) -> int:
        sql = f"SELECT count(*) FROM (SELECT 1 {_having(pairs)} LIMIT {COMMON_RUNS}) AS found"
        return int(self._do(sql, *pairs).fetchone()[0])

    # Messages

    def messages(self, id: str) -> list[Said]:
        rows = self._do("SELECT message FROM treadle_inbox WHERE run = ? ORDER BY number", id).fetchall()
        try:
            return [msgspec.json.decode(message, type=Said) for (message,) in rows]
        except UNREADABLE:
            raise self._damaged(id, "a message that waits for it cannot be read") from None

    def post(self, id: str, said: Said) -> None:
        self._do(
            "INSERT INTO treadle_inbox (run, id, message, created) VALUES (?, ?, ?, {now})"
            " ON CONFLICT (run, id) DO UPDATE SET message = excluded.message",
            *(id, said.id, encode(said)),
        )

    def is_closing(self, epoch: int) -> bool:
        return bool(self._do("SELECT closing FROM treadle_leases WHERE epoch = ?", epoch).fetchone()[0])

    def set_closing(self, epoch: int, closing: bool) -> None:
        self._do("UPDATE treadle_leases SET closing = ? WHERE epoch = ?", int(closing), epoch)

    # Leases

    def owner(self, id: str, *, lock: bool = False) -> Owner | None:
        """The run's lease. With `lock`, nobody else can change the run until this transaction ends."""
        if lock and self._database.dialect == "postgres":  # There may be no row to lock yet.
            self._do("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", f"treadle run {id}")
        row = self._do(
            f"SELECT {_OWNER} FROM treadle_leases WHERE id = ?" + " {locked}" * lock, id
        ).fetchone()
        return _owner(*row) if row else None

    def grant(self, id: str, epoch: int, seconds: float) -> None:
        self._do(
            "INSERT INTO treadle_leases (epoch, id, process, expires, cancel) VALUES (?, ?, ?, {now} + ?, 0)",
            *(epoch, id, encode(msgspec.structs.asdict(this_process()) | {"seconds": seconds}), seconds),
        )

    def set_expiry(self, epoch: int, expires: float) -> None:
        self._do("UPDATE treadle_leases SET expires = ? WHERE epoch = ?", expires, epoch)

    def revoke(self, epoch: int) -> None:
        self._do("DELETE FROM treadle_leases WHERE epoch = ?", epoch)

    def ask_to_cancel(self, epoch: int) -> None:
        self._do("UPDATE treadle_leases SET cancel = 1 WHERE epoch = ?", epoch)

    def renew(self, epoch: int, seconds: float) -> bool:
        """Whether the lease still exists. If so, it cannot be taken until this transaction ends."""
        renewed = self._do("UPDATE treadle_leases SET expires = {now} + ? WHERE epoch = ?", seconds, epoch)
        return bool(renewed.rowcount)

    def renew_all(self, epochs: list[int], seconds: float) -> None:
        """Renew these leases. One that a long write has locked is skipped, so as not to delay the others."""
        self._do(
            "UPDATE treadle_leases SET expires = {now} + ?"
            " WHERE epoch IN (SELECT epoch FROM treadle_leases WHERE epoch IN {listed} {unless_locked})",
            *(seconds, encode(epochs).decode()),
        )

    def leases(self, epochs: list[int]) -> dict[int, tuple[float, bool]]:
        """For each of these leases that still exists: its seconds left, and whether it is to be cancelled."""
        sql = "SELECT epoch, expires - {now}, cancel FROM treadle_leases WHERE epoch IN {listed}"
        rows = self._do(sql, encode(epochs).decode()).fetchall()
        return {epoch: (left or 0.0, bool(cancel)) for epoch, left, cancel in rows}


def _having(pairs: list[bytes]) -> str:
    return f"FROM treadle_meta WHERE pair IN ({', '.join('?' * len(pairs))})"


def _owner(epoch: int, stored: bytes, expires: float, left: float | None, cancel: int) -> Owner:
    try:
        process, duration = (
            msgspec.json.decode(stored, type=Process),
            msgspec.json.decode(stored, type=_Duration),
        )
    except UNREADABLE:  # Such a lease still ends in time, like one from another machine.
        process, duration = Process("an unknown host", 0, "", ""), _Duration()
    return Owner(epoch, process, duration.seconds, expires, left or 0.0, bool(cancel))


def missing(id: object, database: Database) -> RunNotFound:
    return RunNotFound(
        f"The journal {database.name} has no run {clip(repr(id), 200)}. List its runs with: treadle runs"
    )


def _column(text: str) -> str:
    return clean(text).replace("\0", "\ufffd")  # Postgres has no NUL in text.
