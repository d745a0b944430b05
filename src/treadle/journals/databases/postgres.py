"""A database on a Postgres server."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable
from typing import Any, get_args

from treadle.core.errors import ConfigError, TreadleError
from treadle.journals.databases.base import RETRY_SECONDS, Connection, Database, Mode, Request, Schema, T
from treadle.journals.databases.queues import WorkQueue
from treadle.lazy import extra
from treadle.runtime import keys

# A client that freezes inside a transaction must not keep its locks.
_BEGIN = "BEGIN ISOLATION LEVEL {}; SET LOCAL idle_in_transaction_session_timeout = '5s'"
_BEGIN_READ = _BEGIN.format("REPEATABLE READ READ ONLY")
_BEGIN_WRITE = _BEGIN.format("READ COMMITTED") + (
    "; SELECT set_config('synchronous_commit', 'on', true)"
    " WHERE current_setting('synchronous_commit') = 'off'"
)


class Postgres(Database):
    """Connections that ride out a restart of the server. Every write is durable.

    No setting or lock outlasts its transaction, since behind PgBouncer the next one gets another session.
    """

    dialect = "postgres"
    connections = 8

    def __init__(self, url: str, schema: Schema) -> None:
        user, _, place = re.sub(r"[?&](ssl)?password=.*", "", url.partition("://")[2]).rpartition("@")
        super().__init__("postgresql://" + place.partition("?")[0], schema)
        if re.search("[@/]", user):  # libpq would take part of the password for the host, and print it.
            raise self._malformed()
        if where := re.findall(r"[?&]((?:host|hostaddr|port|dbname|service|options)=[^&]*)", place):
            self.place += "?" + "&".join(sorted(where))
        self._url = url
        self._reached = False

    async def run(self, work: Callable[[Connection], T], mode: Mode = "write") -> T:
        try:
            async with asyncio.timeout(RETRY_SECONDS + 15):  # A frozen server never breaks the connection.
                return await super().run(work, mode)
        except TimeoutError:
            raise self._failure("the server does not answer") from None

    def _new_queues(self) -> dict[str, WorkQueue[Request]]:
        return dict.fromkeys(get_args(Mode), WorkQueue(self._serve, self.connections))

    def _connect(self) -> Connection:
        with extra("postgres"):
            import psycopg
        try:
            given: dict[str, Any] = psycopg.conninfo.conninfo_to_dict(self._url)
        except (psycopg.Error, UnicodeError):
            raise self._malformed() from None  # The driver's message quotes the URL.
        keys.remember(given.get("password", ""))
        defaults: dict[str, Any] = {"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 15_000}
        given["client_encoding"] = "utf8"
        return psycopg.connect(autocommit=True, prepare_threshold=None, **defaults | given)

    def _prepare(self, connection: Connection) -> None:
        self._begin(connection, {"write"})
        if version := self._lock_version(connection):
            self._check_version(version)
        else:
            self._migrate(connection)
        connection.commit()
        self._reached = True

    def _lock_version(self, connection: Connection) -> int:
        execute = connection.execute
        execute("SET LOCAL statement_timeout = 0")  # A migration may index a large table.
        execute("SELECT pg_advisory_xact_lock(%s)", [int.from_bytes(b"treadle")])
        if execute("SELECT to_regclass('treadle_formats')").fetchone() == (None,):
            execute("CREATE TABLE treadle_formats (name text PRIMARY KEY, version integer NOT NULL)")
        return self._version(connection)

    def _version(self, connection: Connection) -> int:
        sql = "SELECT version FROM treadle_formats WHERE name = %s"
        found = connection.execute(sql, [self.schema.name]).fetchone()
        return found[0] if found else 0

    def _set_version(self, connection: Connection) -> None:
        connection.execute(
            "INSERT INTO treadle_formats VALUES (%s, %s)"
            " ON CONFLICT (name) DO UPDATE SET version = excluded.version",
            [self.schema.name, self.schema.version],
        )

    def _begin(self, connection: Connection, modes: set[Mode]) -> None:
        connection.execute(_BEGIN_READ if "read" in modes else _BEGIN_WRITE, prepare=False)

    def _retry_seconds(self, error: Exception, connected: bool) -> float:
        state = getattr(error, "sqlstate", "")  # None where the driver failed, not the server.
        lost = not connected and (state is None or state.startswith(("08", "25P", "57")))
        if lost or state in ("40001", "40P01"):  # Or a conflict with another transaction.
            return RETRY_SECONDS if self._reached else 1.0  # A wrong URL should not take long to tell.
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
            f"The URL of the {self.schema.name} is malformed. "
            "Write postgresql://user:password@host:port/name, "
            "with any @ / % & or space in a value percent-encoded."
        )
