"""The ASGI app: the gate, and the routes of each protocol behind it."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import platformdirs
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from treadle.agent import Agent
from treadle.core.errors import ConfigError, TreadleError
from treadle.core.text import clip
from treadle.journals import Journal
from treadle.runtime.threads import in_thread
from treadle.serve import console, rest
from treadle.serve.chat import ag_ui, ai_sdk, openai
from treadle.serve.errors import Refused, refusal
from treadle.serve.gate import Gate, by_token, error_response
from treadle.serve.lifecycle import OpenOnRequest, lifespan
from treadle.serve.service import Service
from treadle.validation.functions import require_function

if TYPE_CHECKING:
    from treadle.temporal import Client

MAX_BODY = 4 * 2**20
MAX_LIVE = 2_000


def create_app(
    agent: Agent[Any],
    journal: Journal | str | os.PathLike[str] | None = None,
    authenticate: Callable[[Request], Any] | None = None,
    deps: Callable[[Any], Any] | None = None,
    *,
    budget: Callable[[Any], Any] | None = None,
    allow_hosts: Iterable[str] = (),
    allow_origins: Iterable[str] = (),
    max_body: int = MAX_BODY,
    max_live: int = MAX_LIVE,
    temporal: Client[Any] | None = None,
) -> FastAPI:
    """An ASGI app that serves the agent. It can be mounted in another.

    Args:
        journal: By default the agent's, `TREADLE_JOURNAL`, or the command's own in your data folder.
        authenticate: A function of the request, sync or async, that returns the user's id or `None`.
            Without it, a request needs `Authorization: Bearer $TREADLE_TOKEN`.
        deps: A function of the user's id, sync or async, that returns a run's deps.
        budget: A function of the user's id, sync or async, that returns their stored `Budget` or `None`.
        allow_hosts: The names by which the server may be reached, besides `localhost` and IP addresses.
        allow_origins: The other sites whose pages may call it, such as `"https://app.example.com"`.
        max_body: The most bytes in a request.
        max_live: The most runs that this process drives at a time.
        temporal: A client of the workers that are to drive the runs. Its journal is the server's.
    """
    if not isinstance(agent, Agent):
        raise ConfigError(f"create_app serves an Agent, not a {type(agent).__name__}.")
    for name, function in (("authenticate", authenticate), ("deps", deps), ("budget", budget)):
        if function is not None:
            require_function(function, f"{name} is", "request" if name == "authenticate" else "user")
    if budget and agent.limits.budget:
        raise ConfigError("A run has one budget. Leave out the agent's own, or the one for each user.")
    for name, number in (("max_body", max_body), ("max_live", max_live)):
        if type(number) is not int or number < 1:
            raise ConfigError(f"{name} is a whole number of 1 or more, not {number!r}.")
    if temporal and deps:
        raise ConfigError("Workers make the deps of their runs. Pass deps= to the Worker instead.")
    agent = copy.copy(agent)
    agent.journal = temporal.journal if temporal else _journal(journal or agent.journal)
    service = Service(
        agent=agent,
        journal=agent.journal,
        shared=authenticate is None,
        max_live=max_live,
        deps=deps,
        budget=budget,
        temporal=temporal,
    )
    app = FastAPI(
        title=f"{agent.name}, served by treadle",
        version=version("treadle"),
        lifespan=partial(lifespan, service),
        docs_url=None,  # These pages load their scripts from another site.
        redoc_url=None,
        strict_content_type=False,  # The gate refuses other sites by their Origin.
        exception_handlers={TreadleError: _explain, RequestValidationError: _explain},
    )
    app.state.service = service
    app.add_api_route("/healthz", healthz)
    app.include_router(rest.router)
    for protocol in (ag_ui, ai_sdk, openai):
        app.include_router(protocol.router)
    app.router.routes.append(Route("/mcp", _MCP()))
    app.include_router(console.router)

    origins = [each.rstrip("/") for each in _strings(allow_origins)]
    check = authenticate or by_token()
    app.add_middleware(
        Gate, authenticate=check, hosts=_strings(allow_hosts), origins=origins, max_body=max_body
    )
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-treadle-run", "x-vercel-ai-ui-message-stream"],
            allow_credentials="*" not in origins,
        )
    app.add_middleware(OpenOnRequest, service=service)
    return app


class _MCP:
    """The SDK is large, so it is imported by the first request that needs it."""

    _module: Any = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._module = self._module or await in_thread(import_module, "treadle.serve.chat.mcp")
        await self._module.over_http(scope, receive, send)


async def healthz(request: Request) -> dict[str, str]:
    """For a load balancer. It needs no token, and answers 503 once the server is stopping."""
    if request.app.state.service.local.stopping:
        raise Refused(503, "The server is stopping.")
    return {"status": "ok"}


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError) and isinstance(error.body, bytes):  # As from `curl -d`.
        error = Refused(422, "Send the body as JSON, with Content-Type: application/json.")
    elif isinstance(error, RequestValidationError):  # FastAPI's own answer repeats the whole input.
        faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:3])
        error = Refused(422, f"{clip('; '.join(faults), 500)}. /openapi.json has the schema.")
    return error_response(refusal(error), request.scope)


def _journal(given: Journal | str | os.PathLike[str] | None) -> Journal:
    usual = os.environ.get("TREADLE_JOURNAL") or platformdirs.user_data_path("treadle", False) / "runs.db"
    return given if isinstance(given, Journal) else Journal(given or usual)


def _strings(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)
