"""The two output streams. Control characters are escaped, so that no text can style or control a terminal."""

import functools
import json
import logging
import os
import re
import sys
from contextlib import suppress
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from treadle.runtime.keys import redact

# Controls, except for tabs and line ends, and the marks that reorder text.
_UNSEEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


def visible(text: str) -> str:
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return " ".join(visible(text).split())


class _Console(Console):
    def __init__(self, file: TextIO) -> None:
        colors: Any = None if os.environ.get("NO_COLOR") else "auto"
        super().__init__(file=file, color_system=colors, markup=False, emoji=False, highlight=False)

    def on_broken_pipe(self) -> None:
        _discard(self.file)  # A reader that has left is no reason to stop a run.


@functools.cache
def stdout() -> TextIO:
    """The real stdout. From the first call on, all else that prints, such as a tool, goes to stderr."""
    file = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return file


@functools.cache
def out() -> Console:
    return _Console(stdout())


@functools.cache
def err() -> Console:
    return _Console(sys.stderr)


def write(data: str | bytes) -> None:
    """Put lines of text on stdout, or bytes as they are."""
    file = stdout()
    try:
        if isinstance(data, str):
            file.write(visible(data).removesuffix("\n") + "\n")
        else:
            file.buffer.write(data)
        file.flush()
    except OSError as problem:
        _discard(file)
        if not isinstance(problem, BrokenPipeError):
            raise


def write_json(value: object) -> None:
    write(json.dumps(value))


def tell(text: str, style: str = "dim", console: Console | None = None) -> None:
    """Lines for the user, left to the terminal to wrap so that a command in them can be copied."""
    (console or err()).print(Text(visible(text), style), soft_wrap=True)


def diff(text: str, console: Console, indent: str = "") -> None:
    styles = {"+": "green", "-": "red", "@": "cyan"}
    for line in text.removesuffix("\n").split("\n"):
        style = "bold" if line.startswith("diff --git ") else styles.get(line[:1], "")
        tell(indent + line.removesuffix("\r"), style, console)


def error(text: str) -> None:
    tell(f"Error: {redact(text)}", "red")


class Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(redact(record.getMessage()), "yellow")


def _discard(file: Any) -> None:
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())
