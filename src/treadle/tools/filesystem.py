"""Tools that read, write and search the files under one folder."""

import difflib
import json
import os
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pathspec

from treadle.core.errors import ToolError
from treadle.core.messages import ToolCall
from treadle.core.text import clean, clip
from treadle.ports import Tool
from treadle.tools import finder
from treadle.tools.commands import run_command
from treadle.tools.edits import replace_once
from treadle.tools.function import tool
from treadle.tools.roots import Approval, folder, hidden, protected

MAX_CHARACTERS = 100_000
SEARCH_SECONDS = 15.0

_editing = threading.Lock()  # Agents that run at once must not undo each other's edits.


def files(root: str | os.PathLike[str], *, approval: Approval = False) -> list[Tool]:
    """Tools to read, write, edit, list and search the files under `root`, and no others.

    Args:
        approval: Whether a person must approve each write or edit, or a function that says so.
    """
    base = folder(root)

    def read_file(path: str, start: int = 1, end: int | None = None) -> str:
        """Read a text file, or a range of its lines.

        Args:
            path: Relative to the working folder.
            start: The first line, counted from 1.
            end: The last line.
        """
        with _explained("read", path):
            lines = finder.lines_of(finder.load(_inside(base, path))[0])
            return _excerpt(lines, max(start, 1), None if end == -1 else end)  # Models write -1 for the last.

    def write_file(path: str, content: str) -> str:
        """Create a file and its folders, or replace all that it holds."""
        with _explained("write", path), _editing:
            data = content.encode()
            _store(_writable(base, path), data)
        return f"Wrote {len(data):,} bytes to {path}."

    def edit_file(path: str, old: str, new: str) -> str:
        """Replace one passage of a file.

        Args:
            old: The exact text to replace, with enough around it to occur only once.
            new: The text to put in its place.
        """
        with _explained("edit", path), _editing:
            file = _writable(base, path)
            text, codec = finder.load(file)
            _store(file, replace_once(text, old, new).encode(*codec))
        return f"Edited {path}."

    async def list_files(path: str = ".", glob: str = "") -> str:
        """List the files in a folder and below it, less those that git ignores.

        Args:
            glob: Only such files, as in *.py.
        """
        return await _find(base, path, glob, None) or "No files."

    async def search_files(pattern: str, path: str = ".", glob: str = "") -> str:
        """Find the lines that match a pattern, in a file or below a folder.

        Args:
            pattern: A Python regular expression. Begin it with (?i) to ignore case.
            glob: Only such files, as in *.py.
        """
        return await _find(base, path, glob, pattern) or "No matches."

    return [
        tool(read_file, on_unknown="retry"),
        tool(write_file, exclusive=True, approval=approval),
        tool(edit_file, exclusive=True, approval=approval),
        tool(list_files, on_unknown="retry"),
        tool(search_files, on_unknown="retry"),
    ]


def preview(root: str | os.PathLike[str], call: ToolCall) -> str:
    """The unified diff that a pending `write_file` or `edit_file` would make, or why it would fail."""
    arguments = call.arguments
    path = str(arguments.get("path"))
    try:
        with _explained("change", path):
            base = folder(root)
            file = _writable(base, path)
            if call.name == "edit_file":
                before = finder.load(file)[0]
                after = replace_once(before, str(arguments.get("old", "")), str(arguments.get("new", "")))
            else:
                after = str(arguments.get("content", ""))
                try:
                    before = finder.load(file)[0] if file.exists() else ""
                except ValueError as error:
                    before = f"(not shown: {error})\n"
    except ToolError as error:
        return str(error)
    path = file.relative_to(base).as_posix()  # The file that really changes, should the path be a link.
    source = f"a/{path}" if file.exists() else "/dev/null"
    diff = difflib.unified_diff(finder.lines_of(before), finder.lines_of(after), source, f"b/{path}")
    text = "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in diff
    )
    return clean(text) or f"{path} is written with no change to its lines."


@contextmanager
def _explained(verb: str, path: str) -> Iterator[None]:
    """Turns what can go wrong with a file into words for the model."""
    try:
        yield
    except UnicodeEncodeError as error:
        odd = error.object[error.start : error.end]
        raise ToolError(
            f"Cannot {verb} {path}: its encoding has no {odd!r}. write_file saves UTF-8."
        ) from None
    except FileNotFoundError:
        raise ToolError(f"Cannot {verb} {path}: it does not exist. list_files shows what does.") from None
    except (OSError, ValueError) as error:
        raise ToolError(f"Cannot {verb} {path}: {getattr(error, 'strerror', None) or error}.") from None


def _inside(root: Path, path: str) -> Path:
    file = Path(os.path.realpath(root / (Path(path).expanduser() if path.startswith("~/") else path)))
    # After a loop of links, realpath leaves the rest of the path unresolved.
    if not file.is_relative_to(root) or any(part.is_symlink() for part in (file, *file.parents)):
        raise ValueError("it leads outside the working folder. Use a path inside it")
    if any(map(file.is_relative_to, hidden(root))):
        raise ValueError("it holds the user's credentials")
    return file


def _writable(root: Path, path: str) -> Path:
    file = _inside(root, path)
    in_git = ".git" in map(str.lower, file.relative_to(root).parts)
    if in_git or any(map(file.is_relative_to, protected(root))):
        raise ValueError("it is read-only, as is all that git, a login or this agent would run")
    if path.endswith("/") or (file.exists() and not file.is_file()):
        raise ValueError("it is not a regular file")
    if file.exists() and not os.access(file, os.W_OK):
        raise ValueError("it is read-only")
    return file


def _store(file: Path, data: bytes) -> None:
    """Replace a file all at once, so that a crash leaves the old content or the new."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".treadle-{os.urandom(6).hex()}")
    try:
        with draft.open("xb") as stream:
            if file.exists():
                before = file.stat()
                with suppress(OSError):
                    os.chown(draft, before.st_uid, before.st_gid)
                draft.chmod(stat.S_IMODE(before.st_mode))
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _excerpt(lines: list[str], start: int, end: int | None) -> str:
    if not lines:
        return "[The file is empty.]"
    if start > len(lines) or (end is not None and end < start):
        raise ValueError(f"it has lines 1 to {len(lines)}. Give a start among them, and an end after that")
    text, last = "", start - 1
    for line in lines[last:end]:
        if text and len(text) + len(line) > MAX_CHARACTERS:
            break
        text += clip(line, MAX_CHARACTERS, " [the middle of this line is left out] ")
        last += 1
    if (start, last) != (1, len(lines)):
        onward = f" Read on with start={last + 1}." if last < len(lines) else ""
        text += f"\n[Lines {start} to {last} of {len(lines)}.{onward}]"
    return clean(text)


async def _find(root: Path, path: str, glob: str, pattern: str | None) -> str:
    with _explained("look in", path):
        start = _inside(root, path)
        start.stat()
        job = json.dumps([root, start, hidden(root), glob, pattern], default=str)
        # These flags keep Python from importing anything that the model may have written.
        command = [sys.executable, "-SP", finder.__file__, job]
        env = {"PYTHONPATH": str(Path(pathspec.__file__).parents[1])}
        done = await run_command(command, root, SEARCH_SECONDS, limit=MAX_CHARACTERS, env=env)
    if done.stopped:
        raise ToolError(f"{done.output}[{done.stopped} Narrow the path, or simplify the pattern.]")
    if done.code:
        raise ToolError(done.output.strip())
    return done.output.rstrip("\n")
