"""The command that serves an agent over HTTP."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import secrets
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from cyclopts import Group, Parameter

import treadle
from treadle.cli import screen
from treadle.cli.building import build
from treadle.cli.config import NO_CONFIG, AgentConfig
from treadle.cli.fleet import Namespace, Queue
from treadle.cli.loading import load_agent, load_object
from treadle.cli.options import NO_LIMITS, JournalPath, LimitFlags, open_journal
from treadle.cli.settings import configured
from treadle.core.errors import ConfigError
from treadle.lazy import extra

_SERVER = Group("Server", sort_key=0)


async def serve(
    *,
    port: Annotated[int, Parameter(group=_SERVER)] = 8000,
    host: Annotated[str, Parameter(group=_SERVER)] = "127.0.0.1",
    allow_host: Annotated[list[str] | None, Parameter(group=_SERVER, metavar="NAME")] = None,
    allow_origin: Annotated[list[str] | None, Parameter(group=_SERVER, metavar="URL")] = None,
    authenticate: Annotated[str | None, Parameter(group=_SERVER, metavar="MODULE:NAME")] = None,
    deps: Annotated[str | None, Parameter(group=_SERVER, metavar="MODULE:NAME")] = None,
    budget: Annotated[str | None, Parameter(group=_SERVER, metavar="MODULE:NAME")] = None,
    max_live: Annotated[int, Parameter(group=_SERVER)] = 2_000,
    max_body: Annotated[int, Parameter(group=_SERVER, metavar="BYTES")] = 4 * 2**20,
    grace: Annotated[float, Parameter(group=_SERVER)] = 25,
    stdio: Annotated[bool, Parameter(group=_SERVER)] = False,
    temporal: Annotated[list[str] | None, Parameter(consume_multiple=(0, 1), metavar="[HOST:PORT]")] = None,
    namespace: Namespace = None,
    queue: Queue = None,
    config: AgentConfig = NO_CONFIG,
    limits: LimitFlags = NO_LIMITS,
    journal: JournalPath = None,
) -> None:
    """Serve the agent over HTTP, with a console. Its runs outlive their connections and the server.

    Requests need TREADLE_TOKEN as a bearer token. If none is set, one is made and printed.
    The limits are the most that a client can ask for.

    Args:
        port: By default 8000. 0 picks a free one.
        host: The address to listen on. By default loopback.
        allow_host: A name by which the server may be reached, besides localhost. May be repeated.
        allow_origin: Another site whose pages may call the server. May be repeated.
        authenticate: A function of the request that returns the user's id or None, in place of the token.
        deps: A function of the user's id that makes a run's deps.
        budget: A function of the user's id that gives their stored Budget.
        max_live: The most runs at a time. By default 2000.
        max_body: The largest request. By default 4 MiB.
        grace: Seconds that requests and calls get to finish when the server stops. By default 25.
        stdio: Be an MCP server on stdin and stdout, and listen on no port.
        temporal: Send the runs to the workers of --agent. By default at TEMPORAL_ADDRESS.
    """
    with extra("serve"):
        from treadle.serve import create_app
    from treadle.ports.limits import named

    if temporal is None and (namespace or queue):
        raise ConfigError("--namespace and --queue say where the workers are. Add --temporal.")
    if temporal is not None and not config.agent:
        raise ConfigError("Workers drive an agent of your own. Name it with --agent MODULE:NAME.")
    if not grace >= 0:
        raise ConfigError(f"--grace is a number of seconds, 0 or more, not {grace}.")
    if stdio and authenticate:
        raise ConfigError("With --stdio, whoever starts the command is the user. Leave out --authenticate.")
    pipes = _take_pipes() if stdio else None
    store = open_journal(journal)
    config, limits = await configured(config, limits)
    if config.agent and not journal:
        store = load_agent(config.agent).journal or store
    agent = build(config, store, limits.limits())
    numbers: dict[str, Any] = named(agent.limits) | named(limits.limits())
    agent.limits = treadle.Limits(**numbers, budget=agent.limits.budget)
    agent._spec.require_prices(agent.limits.usd, agent.limits.budget)  # Now, and not at each request.
    client = None
    if temporal is not None:
        from treadle.temporal import Client

        client = Client(agent, address=temporal[-1] if temporal else None, namespace=namespace, queue=queue)
        await client._service.check()
    await store.runs(limit=1)

    made = not (authenticate or os.environ.get("TREADLE_TOKEN", "").strip())
    if made:
        os.environ["TREADLE_TOKEN"] = secrets.token_urlsafe(24)
    app = create_app(
        agent,
        authenticate=load_object(authenticate) if authenticate else None,
        deps=load_object(deps) if deps else None,
        budget=load_object(budget) if budget else None,
        allow_hosts=allow_host or (),
        allow_origins=allow_origin or (),
        max_body=max_body,
        max_live=max_live,
        temporal=client,
    )
    service, own = app.state.service, config.meta()
    service.meta, service.grace, service.fits = own, grace, lambda meta: _tools(meta) == _tools(own)
    if pipes:
        from treadle.serve.chat.stdio import serve

        with suppress(asyncio.CancelledError):  # By a signal, which is how a client may stop its server.
            await serve(service, *pipes)
        return
    with _listen(host, port) as listener:
        name, port = listener.getsockname()[:2]
        url = f"http://{f'[{name}]' if ':' in name else name}:{port}"
        screen.tell(f"Serving {config.agent or config.model} at {url}", "")
        if made:
            screen.tell(f"Token: {os.environ['TREADLE_TOKEN']}", "")
            screen.tell(f"Console: {url}/#token={os.environ['TREADLE_TOKEN']}", "")
            screen.tell("The token lasts until the server stops. Set TREADLE_TOKEN to keep one.")
        await _run(app, listener, grace)


def _tools(meta: Mapping[str, Any]) -> object:
    """What tells the tools of a run apart. A file may move between deploys, but a workspace may not."""
    flags = cli.get("recipe") if isinstance(cli := meta.get("cli"), dict) else None
    if not isinstance(flags, dict) or flags.get("agent"):
        return None
    return [Path(each).name for each in flags.get("tools", ())] or flags.get("folder")


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """The real stdin and stdout, which a tool or a child process can then neither read nor print to."""
    stdin = os.fdopen(os.dup(0), "rb", closefd=False)
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return stdin, screen.stdout().buffer


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=4_096)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0].rstrip(".")
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {cause}. Name another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Each connection inherits it.
    return listener


async def _run(app: Any, listener: socket.socket, grace: float) -> None:
    import uvicorn

    _allow_more_files()
    gc.set_threshold(20_000)  # At the usual 700, the objects of live runs are searched again and again.
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has stopped.
        signal.signal(number, lambda *_: None)
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level=logging.WARNING,
        access_log=False,
        ws="none",
        backlog=4_096,
        timeout_keep_alive=75,  # Longer than a proxy's, which would otherwise reuse a closed connection.
        timeout_graceful_shutdown=int(min(grace, 86_400)) + 3,
    )
    await uvicorn.Server(config).serve([listener])


def _allow_more_files() -> None:
    """Each streaming run holds two sockets, and the usual soft limit is 1,024 files."""
    if os.name == "posix":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
        if 0 < soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
