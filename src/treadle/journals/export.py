"""A run as a JSON Lines file: a header, then one event a line."""

from __future__ import annotations

import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Literal, TextIO

import msgspec

from treadle.core.errors import JournalError, NoOutput
from treadle.core.events import FORMAT, Started, Stored, decode, encode
from treadle.core.run import Run
from treadle.journals.formats import upgrade

__all__ = ["read", "save", "write"]

MAX_BYTES = 512 * 2**20
MAX_NESTING = 200
_HEADER_CHARACTERS = 8192
_LATEST = 1e11  # Seconds. A date ends with the year 9999.


class _Version(msgspec.Struct):
    format: Literal["treadle-run"]
    version: int


class _Header(_Version):
    id: str
    events: int


def write(run: Run[Any], to: str | os.PathLike[str] | IO[Any]) -> None:
    """Write a run to an open file, or to a path, which is replaced whole and readable only by its owner."""
    header = encode(_Header("treadle-run", FORMAT, run.id, len(run.events))).decode()
    text = "\n".join([header, *(event.to_json() for event in run.events), ""])
    if isinstance(to, str | os.PathLike):
        save(to, text.encode())
    else:
        to.write(text.encode() if isinstance(to, io.RawIOBase | io.BufferedIOBase) else text)


def save(to: str | os.PathLike[str], data: bytes) -> None:
    """Replace a file whole, unless it is a database. Only its owner can read it."""
    try:
        _save(Path(to).expanduser(), data)
    except OSError as error:
        raise JournalError(f"Cannot write {to}: {error.strerror}. Check the path and the disk.") from None


def _save(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device is written to, not replaced.
        path.write_bytes(data)
        return
    path = path.resolve()
    if path.exists() and _is_database(path):
        raise JournalError(f"{path} is a database, and writing there would destroy it. Name another file.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".treadle-") as folder:
        draft = Path(folder, "export")
        draft.touch(0o600)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def _is_database(path: Path) -> bool:
    # An open database must not be opened here: closing it again would drop this process's locks on it.
    if Path(f"{path}-shm").exists():
        return True
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def read(path: str | os.PathLike[str]) -> Run[Any]:
    """The run in an export. Raises `JournalError` if it is no export, cut short, damaged or too big."""
    source = Path(path).expanduser()
    try:
        if source.stat().st_size > MAX_BYTES:
            raise _too_big(path)
        if Path(f"{source}-shm").exists():  # See `_is_database`.
            raise _foreign(path)
        with source.open(encoding="utf-8-sig") as file:
            return _parse(_lines(file, path), path)
    except OSError as error:
        raise JournalError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise JournalError(f"{path} is not UTF-8 text. Save it as UTF-8, or export the run again.") from None


def _lines(file: TextIO, path: object) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. The first is cut short if it cannot be a header."""
    number, left, longest = 0, MAX_BYTES, _HEADER_CHARACTERS
    while line := file.readline(min(longest, left + 1)):
        number += 1
        if (left := left - len(line)) < 0:  # A pipe has no size to ask for.
            raise _too_big(path)
        if not line.isspace():
            yield number, line
            longest = MAX_BYTES


def _parse(lines: Iterator[tuple[int, str]], path: object) -> Run[Any]:
    header = _header(next(lines, (0, ""))[1], path)
    events: list[Stored] = []
    for number, line in lines:
        try:
            event = _event(line)
        except (ValueError, msgspec.DecodeError) as error:
            raise _damaged(path, f"line {number} is no event ({error})") from None
        if event.seq != len(events) + 1:
            raise _damaged(path, f"line {number} has event {event.seq} in place of {len(events) + 1}")
        if not _in_range(event):
            raise _damaged(path, f"line {number} has a time, a limit or a usage that is out of range")
        events.append(event if header.version == FORMAT else upgrade(event))
    if len(events) != header.events:
        raise _damaged(path, f"it has {len(events)} events, and its header says {header.events}")
    if not events or not isinstance(events[0], Started) or events[0].path:
        raise _damaged(path, "it does not begin with the start of a run")
    try:
        run: Run[Any] = Run(header.id, events)
        _ = run.status, run.usage, run.messages, run.pending, run.text
        with suppress(NoOutput):
            _ = run.output
    except Exception as error:
        raise _damaged(path, f"its events do not fit together ({error!r})") from None
    return run


def _header(line: str, path: object) -> _Header:
    try:
        if (version := msgspec.json.decode(line, type=_Version).version) > FORMAT:
            raise JournalError(
                f"{path} has format {version}, which is newer than this treadle reads ({FORMAT}). "
                "Upgrade treadle to open it."
            )
        return msgspec.json.decode(line, type=_Header)
    except (msgspec.DecodeError, RecursionError):
        raise _foreign(path) from None


def _event(line: str) -> Stored:
    try:
        if line.count("[") + line.count("{") <= MAX_NESTING or _nesting(line) <= MAX_NESTING:
            return decode(line)
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {MAX_NESTING} deep")


def _in_range(event: Stored) -> bool:
    """Whether the event's numbers can be added up and shown."""
    holder = getattr(event, "reply", event)
    usages = filter(None, (getattr(holder, name, None) for name in ("usage", "reserved", "charged")))
    amounts = [amount for usage in usages for amount in msgspec.structs.astuple(usage)]
    return (
        all(0 <= seconds < _LATEST for seconds in (event.at, event.elapsed))
        and all(0 <= (amount or 0) < 2**63 for amount in amounts)
        and all(0 <= (limit or 0) <= sys.float_info.max for limit in getattr(event, "limits", {}).values())
    )


def _nesting(line: str) -> int:
    depth, level = 0, [msgspec.json.decode(line)]
    while level := [value for value in level if isinstance(value, dict | list)]:
        depth += 1
        level = [item for value in level for item in (value.values() if isinstance(value, dict) else value)]
    return depth


def _foreign(path: object) -> JournalError:
    return JournalError(
        f"{path} is not an exported run: its first line is no header like "
        '{"format":"treadle-run",...}. Name a file that `treadle export` wrote.'
    )


def _damaged(path: object, how: str) -> JournalError:
    return JournalError(f"{path} is cut short or damaged: {how}. Export the run again.")


def _too_big(path: object) -> JournalError:
    return JournalError(
        f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Copy the journal itself instead."
    )
