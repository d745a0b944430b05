"""A database in a private SQLite file."""

from __future__ import annotations

import sqlite3
from contextlib import suppress
from pathlib import Path

from treadle.core.errors import TreadleError
from treadle.runtime.databases.base import PATIENCE, Connection, Database, Job, Mode, Schema, files_lock
from treadle.runtime.databases.crews import Crew


class SQLite(Database):
    """A file that only its owner can read. Writes that wait together share one commit, and one fsync."""

    dialect = "sqlite"

    def __init__(self, path: Path, schema: Schema) -> None:
        super().__init__(str(path), schema)
        self.path = path

    def _new_crews(self) -> tuple[Crew[Job], Crew[Job]]:
        return Crew(self._serve, 2), Crew(self._serve, 1, batch=256)

    def _connect(self) -> Connection:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # Closing any descriptor of a file drops all of the process's locks on it, so open only a new one.
        with files_lock, suppress(FileExistsError):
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
