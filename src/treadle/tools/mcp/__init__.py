"""The tools of an MCP server. The SDK is imported when the first server is opened."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from treadle.core.errors import ConfigError
from treadle.core.text import clean
from treadle.lazy import extra
from treadle.ports import Tool
from treadle.runtime.keys import redact, remember
from treadle.runtime.threads import in_thread
from treadle.tools.roots import Approval

if TYPE_CHECKING:
    from treadle.tools.mcp.connection import Session, SharedConnection

MAX_INSTRUCTIONS = 8_000
"""Characters of a server's instructions, which are paid for in every request."""

_URL = re.compile(r"[a-z][a-z0-9+]*://", re.I)
_SECRET = re.compile(r"(key|token|secret|password|authorization|cookie)$", re.I)
_LAUNCHER = re.compile(
    r"python[\d.]*|py|uvx?|pipx|npx|npm|pnpm|node|bunx?|deno|docker|podman|run|exec|dlx|env"
)


class MCP:
    """The tools of one MCP server, for `tools=`. Runs that overlap on an event loop share one connection.

    Once it is entered, `instructions` holds what the server asks the model to know, under the server's name.

    Args:
        command_or_url: A command, as a line or a list of words, or the server's http or https URL.
        name: Goes before a tool's name where that is taken. By default it comes from the command or URL.
        include: Offer only these tools. Here and below, a name may hold `*`.
        exclude: Do not offer these tools.
        approval: As for `Tool`, for all tools. Or the names of those that need it, or a setting by name.
        timeout: Seconds for one call. With `None`, the run's deadline bounds it.
        connect_timeout: Seconds for the server to start and list its tools.
        env: Variables to add for a command. It gets those of this process, less any that look like a key.
        cwd: The folder that a command runs in.
        headers: Sent with each request to a URL.
    """

    def __init__(
        self,
        command_or_url: str | Sequence[str | os.PathLike[str]],
        *,
        name: str | None = None,
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        approval: Approval | Collection[str] | Mapping[str, Approval] = False,
        timeout: float | None = 120,
        connect_timeout: float = 60,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._target = _target(command_or_url)
        remote = isinstance(self._target, str)
        if (env or cwd) if remote else headers:
            raise ConfigError("env and cwd are for an MCP command, and headers for a URL. Remove the others.")
        if not connect_timeout > 0 or (timeout is not None and not timeout > 0):
            raise ConfigError("The timeouts of an MCP server must be above 0 seconds.")
        self.name = _identifier(name or _default_name(self._target))[:32]
        self._include = None if include is None else _names(include)
        self._exclude = _names(exclude)
        if isinstance(approval, Collection) and not isinstance(approval, Mapping):
            approval = dict.fromkeys(_names(approval), True)
        self._approval = approval if isinstance(approval, Mapping) else {"*": approval}
        self._timeout, self._connect_timeout = timeout, connect_timeout
        self._env, self._headers = dict(env or {}), {k: v.strip() for k, v in (headers or {}).items()}
        self._cwd = None if cwd is None else Path(cwd).expanduser().absolute()
        for key, value in (self._env | self._headers).items():
            if _SECRET.search(key):
                remember(value.rpartition(" ")[2])
        if not all(f"{key}{value}".isprintable() and value.isascii() for key, value in self._headers.items()):
            raise ConfigError(f"The headers of the MCP server {self.name} must be ASCII, each on one line.")
        self.instructions = ""
        self._connections: dict[asyncio.AbstractEventLoop, SharedConnection] = {}

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> list[MCP]:
        """The servers of an `mcpServers` JSON file, less the disabled ones. `options` apply to each."""
        from treadle.tools.mcp.file import read

        return [cls(**entry | options) for entry in read(Path(path).expanduser())]

    def __repr__(self) -> str:
        return f"MCP(name={self.name!r})"  # A command or a URL may hold a key.

    async def __aenter__(self) -> list[Tool]:
        """Connect if need be, and give the tools. Raises `ConfigError` if the server does not come up."""
        loop = asyncio.get_running_loop()
        if loop not in self._connections:
            with extra("mcp"):  # The import takes long enough to hold up other runs.
                new = (await in_thread(import_module, "treadle.tools.mcp.connection")).SharedConnection
            settings = self._target, self._env, self._cwd, self._headers, self._connect_timeout
            self._connections.setdefault(loop, new(self.name, *settings))
        connection = self._connections[loop]
        connection.users += 1
        try:
            session = await connection.session()
            self.instructions = _attributed(self.name, session.instructions)
            return self._tools(connection, session)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *exc: object) -> None:
        loop = asyncio.get_running_loop()
        self._connections[loop].users -= 1
        if not self._connections[loop].users:
            await self._connections.pop(loop).close()

    def _tools(self, connection: SharedConnection, session: Session) -> list[Tool]:
        offered = {item.name: item for item in session.tools}
        for name, reason in session.unusable.items():
            if self._wanted(name):
                logging.getLogger("treadle").warning(
                    "The tool %r of the MCP server %s is left out: %s.", name, self.name, reason
                )
        for pattern in {*(self._include or ()), *self._approval, *self._exclude} - {"*"}:
            if not any(_matches(name, [pattern]) for name in (*offered, *session.unusable)):
                problem = f"The MCP server {self.name} has no tool {pattern!r}. It has: {', '.join(offered)}."
                if pattern not in self._exclude:
                    raise ConfigError(problem)
                logging.getLogger("treadle").warning("%s", problem)

        from treadle.tools.mcp.connection import CONTEXT
        from treadle.tools.mcp.results import schema_of_data

        tools = []
        taken = {name for name in offered if _identifier(name) == name}
        for original, item in offered.items():
            name, number = _identifier(original), 1
            while name != original and name in taken:
                number += 1
                name = f"{_identifier(original)[:58]}_{number}"
            taken.add(name)
            if not self._wanted(original):
                continue
            rules = (rule for pattern, rule in self._approval.items() if _matches(original, [pattern]))
            read_only = item.annotations and item.annotations.read_only_hint
            description = item.description or item.title or ""
            if not original.isascii():  # The new name has lost its meaning.
                description = f"{original}: {description}".removesuffix(": ")
            tool = Tool(
                name,
                description,
                item.input_schema,
                connection.function(original),
                timeout=self._timeout,
                approval=next(rules, False),
                on_unknown="retry" if read_only else "report",
                context=(CONTEXT,),
                returns=schema_of_data((item.meta or {}).get("returns")),
            )
            tools.append(replace(tool, validate=partial(_checked, tool)))
        return tools

    def _wanted(self, name: str) -> bool:
        return not _matches(name, self._exclude) and (self._include is None or _matches(name, self._include))


def servers(value: str, **options: Any) -> list[MCP]:
    """The servers that a `--mcp` value names: a command, a URL, or the path of an `mcpServers` file."""
    path = os.path.expanduser(value)  # noqa: PTH111
    named_json = value.lower().endswith((".json", ".jsonc"))
    if os.path.exists(path):  # noqa: PTH110
        is_file = named_json or not os.access(path, os.X_OK)
    else:
        is_file = named_json and len(value.split()) == 1 and not _URL.match(value)
    return MCP.from_file(value, **options) if is_file else [MCP(value, **options)]


def _attributed(name: str, instructions: str) -> str:
    """A server's instructions as a quotation, so that no line of them passes for the user's own."""
    if not (text := redact(clean(instructions)).strip()):
        return ""
    quoted = "\n".join(f"> {line}" for line in text.splitlines())
    if len(quoted) > MAX_INSTRUCTIONS:
        quoted = f"{quoted[:MAX_INSTRUCTIONS]}\n[The rest is left out.]"
    return f"The MCP server {name} says this about its tools:\n{quoted}"


def _checked(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return tool.validated(arguments)
    except ValueError:
        raise
    except Exception:  # The schema is at fault, as with a JavaScript pattern. The server has its own check.
        return dict(arguments)


def _target(given: str | Sequence[str | os.PathLike[str]]) -> str | list[str]:
    """A URL as a string, or a command as its words."""
    try:
        if not isinstance(given, str):
            words = [os.fspath(word) for word in given]
        elif _URL.match(given := given.strip()):
            if (url := urlsplit(given)).scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError("a URL begins with http:// or https:// and a host")
            return given
        else:
            words = [given] if os.path.isfile(given) else shlex.split(given)  # noqa: PTH113
        if not words or not words[0]:
            raise ValueError("it is empty")
    except (ValueError, TypeError) as error:
        raise ConfigError(f"MCP takes a command or a URL, and this is neither: {error}.") from None
    return [str(Path.home() / word[2:]) if word.startswith("~/") else word for word in words]


def _default_name(target: str | list[str]) -> str:
    """`time` for `uvx mcp-server-time`, and `example` for `https://mcp.example.com/v1`."""
    if isinstance(target, str):
        labels = (urlsplit(target).hostname or "").split(".")
        return "mcp" if not labels[-1].isalpha() else labels[max(len(labels) - 2, 0)]
    words = [word for word in target if re.fullmatch(r"[^-=][^=]*", word) and "://" not in word]
    words = [word for word in words if not _LAUNCHER.fullmatch(PurePosixPath(word).stem)]
    word = next((word for word in words if re.search("mcp|server", word)), words[0] if words else "")
    for part in reversed(re.sub(r"(\.\w{1,3}|(?<=\w)[@:][\w.]+)$", "", word).split("/")):
        plain = {"", "mcp", "server", "index", "main", "dist", "build", "src", "bin"}
        if kept := [piece for piece in re.split(r"[\W_]+", part) if piece.lower() not in plain]:
            return "_".join(kept)
    return "mcp"


def _identifier(name: str) -> str:
    """The nearest name that every provider accepts."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return (name if re.match(r"[A-Za-z_]", name) else f"_{name}")[:64]


def _names(names: Collection[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(form, pattern) for pattern in patterns for form in (name, _identifier(name)))
