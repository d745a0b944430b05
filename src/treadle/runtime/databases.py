"""Transactions on a private SQLite file or a Postgres server, from any thread or event loop."""

from __future__ import annotations

import asyncio
import os
import re
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

from treadle.core.errors import ConfigError, TreadleError
from treadle.runtime import keys
from treadle.runtime.extras import extra
from treadle.runtime.lanes import Lane

T = TypeVar("T")

Connection = Any
"""A `sqlite3.Connection` or a `psycopg.Connection`, inside a transaction."""

Mode = Literal["read", "write", "durable"]
"""A `"write"` outlives the process, and a `"durable"` one a loss of power."""

PATIENCE = 30.0
"""Seconds for which a transaction waits for a locked file, or for a server to come back."""

_files = threading.Lock()


@dataclass(frozen=True)
class Schema:
    """What a database holds: its `name` in messages, and the statements that create it.

    `magic` is four bytes that mark a SQLite file as this kind. Every failure is raised as `error`.
    """

    name: str
    version: int
    magic: bytes
    sqlite: Sequence[str]
    postgres: Sequence[str]
    error: Callable[[str], TreadleError]


class _Job(NamedTuple):
    work: Callable[[Connection], Any]
    mode: Mode
    future: Future[Any]
    since: float


def database(location: str | os.PathLike[str], schema: Schema) -> Database:
    """The database at a path or a `postgresql://` URL. Nothing is opened before the first transaction."""
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else ""
    if re.match(r"postgres(ql)?://", text):
        return Postgres(text, schema)
    if text in ("", ":memory:") or re.search(r"://|^postgres(ql)?:/|password=|\0", text):
        raise ConfigError(f"A {schema.name} needs the path of a file, or a URL that starts postgresql://.")
    return SQLite(Path(text).expanduser().absolute(), schema)


class Database(ABC):
    """Runs transactions on threads that each hold one connection, and close it when idle.

    `async with` counts users. When the last one leaves, a file is checkpointed and closed.
    """

    dialect: Literal["sqlite", "postgres"]

    def __init__(self, name: str, schema: Schema) -> None:
        self.name = name  # Never holds a password.
        self.schema = schema
        self._lock = threading.RLock()
        self._users = 0
        self._pid = os.getpid()
        self._lanes = self._new_lanes()

    async def run(self, work: Callable[[Connection], T], mode: Mode = "write") -> T:
        """What `work(connection)` returns, in a transaction. An exception from it rolls back.

        `work` must be safe to repeat: it runs again after a conflict or a lost connection, even one that was
        lost during a commit that succeeded.
        """
        return await self.wait(self.submit(work, mode))

    def submit(self, work: Callable[[Connection], T], mode: Mode = "write") -> Future[T]:
        """Start `run` from synchronous code. It cannot be cancelled."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._pid != os.getpid():  # A fork has none of its parent's threads.
                self._pid, self._lanes = os.getpid(), self._new_lanes()
            self._lanes[mode != "read"].put(_Job(work, mode, future, time.monotonic()))
        return future

    async def wait(self, future: Future[T]) -> T:
        """The outcome of `submit`."""
        return await asyncio.wrap_future(future)

    def disconnect(self) -> list[Future[None]]:
        """Start to close every connection, once the work so far is done. Later work opens new ones."""
        with self._lock:
            lanes, self._lanes = self._lanes, self._new_lanes()
        return [ended for lane in set(lanes) for ended in lane.stop() if self._pid == os.getpid()]

    async def close(self) -> None:
        """`disconnect`, and wait for it."""
        for ended in self.disconnect():
            await self.wait(ended)

    async def __aenter__(self) -> Self:
        with self._lock:
            self._users += 1
        return self

    async def __aexit__(self, *exc: object) -> None:
        with self._lock:
            self._users -= 1
            last = not self._users
        if last and self.dialect == "sqlite":
            await self.close()

    def _serve(self, batches: Iterator[list[_Job]]) -> None:
        held: list[Connection] = []  # This thread's connection, while it has one.
        for jobs in batches:
            self._settle(held, jobs)
        self._drop(held)

    def _settle(self, held: list[Connection], jobs: list[_Job]) -> None:
        try:
            results = self._commit(held, jobs)
        except Exception as error:
            if len(jobs) == 1:
                return jobs[0].future.set_exception(self._explain(error) or error)
            for job in jobs:  # One job's failure is not the others'.
                self._settle(held, [job])
        else:
            for job, result in zip(jobs, results, strict=True):
                job.future.set_result(result)

    def _commit(self, held: list[Connection], jobs: list[_Job]) -> list[Any]:
        pause = 0.002
        while True:
            try:
                if not held:
                    held.append(self._open())
                self._begin(held[0], {job.mode for job in jobs})
                results = [job.work(held[0]) for job in jobs]
                held[0].commit()
                return results
            except Exception as error:
                try:
                    for connection in held:
                        connection.rollback()
                except Exception:
                    self._drop(held)
                if time.monotonic() - jobs[0].since >= self._patience(error, connected=bool(held)):
                    raise
            time.sleep(pause := min(2 * pause, 0.25))

    def _open(self) -> Connection:
        connection = self._connect()
        try:
            self._prepare(connection)
        except BaseException:
            self._drop([connection])
            raise
        return connection

    def _drop(self, held: list[Connection]) -> None:
        # In turn: two that close together would each leave the checkpoint to the other.
        while held:
            with _files:
                held.pop().close()

    def _check(self, version: int) -> None:
        if version > self.schema.version:
            raise self.schema.error(
                f"The {self.schema.name} {self.name} has format {version}, which is newer than this treadle "
                f"reads ({self.schema.version}). Upgrade: pip install -U treadle"
            )

    @abstractmethod
    def _new_lanes(self) -> tuple[Lane[_Job], Lane[_Job]]:
        """The lanes for reads and for writes."""

    @abstractmethod
    def _connect(self) -> Connection: ...

    @abstractmethod
    def _prepare(self, connection: Connection) -> None:
        """Check the schema, or create it."""

    @abstractmethod
    def _begin(self, connection: Connection, modes: set[Mode]) -> None: ...

    @abstractmethod
    def _patience(self, error: Exception, connected: bool) -> float:
        """For how long to try again after this error."""

    @abstractmethod
    def _explain(self, error: Exception) -> TreadleError | None:
        """The error to raise in place of one from the driver."""


class SQLite(Database):
    """A file that only its owner can read. Writes that wait together share one commit, and one fsync."""

    dialect = "sqlite"

    def __init__(self, path: Path, schema: Schema) -> None:
        super().__init__(str(path), schema)
        self.path = path

    def _new_lanes(self) -> tuple[Lane[_Job], Lane[_Job]]:
        return Lane(self._serve, 2), Lane(self._serve, 1, batch=256)

    def _connect(self) -> Connection:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # Closing any descriptor of a file drops all of the process's locks on it, so open only a new one.
        with _files, suppress(FileExistsError):
            self.path.touch(0o600, exist_ok=False)
        if not self.path.is_file() or self.path.stat().st_size == 1:  # SQLite takes one byte for none.
            raise self._foreign()
        return sqlite3.connect(self.path, timeout=1.0, isolation_level=None)

    def _prepare(self, connection: Connection) -> None:
        connection.execute("PRAGMA fullfsync = ON")
        connection.execute("PRAGMA secure_delete = ON")
        if not self._blank(connection):
            return
        self.path.chmod(0o600)  # SQLite gives the -wal and -shm files the same mode.
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("BEGIN IMMEDIATE")
        if self._blank(connection):
            for statement in self.schema.sqlite:
                connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {int.from_bytes(self.schema.magic)}")
            connection.execute(f"PRAGMA user_version = {self.schema.version}")
        connection.commit()

    def _blank(self, connection: Connection) -> bool:
        """Whether the file holds nothing yet. Raises if it holds anything but this schema."""
        [(magic, version, tables)] = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if not (magic or version or tables):
            return True
        if magic != int.from_bytes(self.schema.magic):
            raise self._foreign()
        self._check(version)
        return False

    def _begin(self, connection: Connection, modes: set[Mode]) -> None:
        connection.execute(f"PRAGMA synchronous = {'FULL' if 'durable' in modes else 'NORMAL'}")
        connection.execute("BEGIN" if "read" in modes else "BEGIN IMMEDIATE")

    def _patience(self, error: Exception, connected: bool) -> float:
        return PATIENCE if _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL) else 0

    def _explain(self, error: Exception) -> TreadleError | None:
        if not isinstance(error, sqlite3.Error | OSError):
            return None
        if _code(error) == sqlite3.SQLITE_NOTADB:
            return self._foreign()
        advice = {
            sqlite3.SQLITE_BUSY: "Another process keeps it locked; let that one go on, or end it.",
            sqlite3.SQLITE_CORRUPT: "It is damaged. Restore a backup, or try sqlite3's .recover on a copy.",
        }.get(_code(error), "Check that the disk is not full and that the path can be written, then retry.")
        return self.schema.error(f"Cannot use the {self.schema.name} {self.name}: {error}. {advice}")

    def _foreign(self) -> TreadleError:
        return self.schema.error(
            f"{self.name} is not a treadle {self.schema.name}, or its start is damaged. "
            "It was left as it is. Name another file."
        )


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class Postgres(Database):
    """A pool of connections that rides out a restart of the server. Every write is durable."""

    dialect = "postgres"
    connections = 8

    def __init__(self, url: str, schema: Schema) -> None:
        user, _, place = re.sub(r"[?&](ssl)?password=.*", "", url.partition("://")[2]).rpartition("@")
        super().__init__("postgresql://" + place.partition("?")[0], schema)
        if re.search("[@/]", user):  # libpq would take part of the password for the host, and print it.
            raise self._malformed()
        self._url = url
        self._reached = False

    async def wait(self, future: Future[T]) -> T:
        try:
            async with asyncio.timeout(PATIENCE + 15):  # A frozen server never breaks the connection.
                return await super().wait(future)
        except TimeoutError:
            raise self._failure("the server does not answer") from None

    def _new_lanes(self) -> tuple[Lane[_Job], Lane[_Job]]:
        lane = Lane(self._serve, self.connections)
        return lane, lane

    def _connect(self) -> Connection:
        with extra("postgres"):
            import psycopg
        try:
            given: dict[str, Any] = psycopg.conninfo.conninfo_to_dict(self._url)
        except (psycopg.Error, UnicodeError):
            raise self._malformed() from None  # The driver's message quotes the URL.
        keys.remember(given.get("password", ""))
        defaults: dict[str, Any] = {"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 15_000}
        return psycopg.connect(autocommit=True, **defaults | given | {"client_encoding": "utf8"})

    def _prepare(self, connection: Connection) -> None:
        execute, name = connection.execute, self.schema.name
        # A client that freezes inside a transaction must not keep its locks.
        execute("SET idle_in_transaction_session_timeout = '5s'")
        if execute("SHOW synchronous_commit").fetchone() == ("off",):
            execute("SET synchronous_commit = on")
        self._begin(connection, {"write"})
        execute("SELECT pg_advisory_xact_lock(%s)", [int.from_bytes(b"treadle")])
        if execute("SELECT to_regclass('treadle_formats')").fetchone() == (None,):
            execute("CREATE TABLE treadle_formats (name text PRIMARY KEY, version integer NOT NULL)")
        if found := execute("SELECT version FROM treadle_formats WHERE name = %s", [name]).fetchone():
            self._check(found[0])
        else:
            for statement in self.schema.postgres:
                execute(statement)
            execute("INSERT INTO treadle_formats VALUES (%s, %s)", [name, self.schema.version])
        connection.commit()
        self._reached = True

    def _begin(self, connection: Connection, modes: set[Mode]) -> None:
        level = "REPEATABLE READ READ ONLY" if "read" in modes else "READ COMMITTED"
        connection.execute(f"BEGIN ISOLATION LEVEL {level}", prepare=False)

    def _patience(self, error: Exception, connected: bool) -> float:
        state = getattr(error, "sqlstate", "")  # None where the driver failed, not the server.
        lost = not connected and (state is None or state.startswith(("08", "25P", "57")))
        if lost or state in ("40001", "40P01"):  # Or a conflict with another transaction.
            return PATIENCE if self._reached else 1.0  # A wrong URL should not take long to tell.
        return 0

    def _explain(self, error: Exception) -> TreadleError | None:
        return self._failure(" ".join(str(error).split())) if hasattr(error, "sqlstate") else None

    def _failure(self, cause: str) -> TreadleError:
        return self.schema.error(
            f"Cannot use the {self.schema.name} at {self.name}: {keys.redact(cause).rstrip('.?')}. "
            "Check the server and the URL, then retry."
        )

    def _malformed(self) -> ConfigError:
        return ConfigError(
            f"The URL of the {self.schema.name} is malformed. Write postgresql://user:password@host:port/name, "
            "with any @ / % & or space in a value percent-encoded."
        )
