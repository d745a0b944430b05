"""What each request must pass before a route sees it: its host, its origin, its user and its size."""

from __future__ import annotations

import hmac
import ipaddress
import json
import os
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.runtime import keys, threads
from treadle.serve.errors import Refused, log, refusal

TOKEN = "TREADLE_TOKEN"
OPERATOR = "operator"
"""The user of a request that has the token."""

MAX_NESTING = 64
USER = "treadle.user"

User = str | int
Authenticate = Callable[[Request], Any]


def is_public(path: str) -> bool:
    """The probe, and the console's static files."""
    return path in ("/", "/healthz") or path.startswith("/static/")


def by_token() -> Authenticate:
    token = os.environ.get(TOKEN, "").strip()
    keys.remember(token)
    if not token:
        log.warning("Every request will be refused. Set %s, or pass authenticate= to create_app.", TOKEN)

    async def authenticate(request: Request) -> str | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        same = hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(token))
        return OPERATOR if token and same and scheme.lower() == "bearer" else None

    return authenticate


def base_url(request: Request) -> str:
    """Where the app is, as its client knows it."""
    return f"{request.url.scheme}://{request.url.netloc}{request.scope.get('root_path', '')}"


def openai_error(refused: Refused) -> dict[str, Any]:
    kind = "server_error" if refused.status >= 500 else "invalid_request_error"
    return {"message": str(refused), "type": kind, "param": None, "code": None}


def error_response(refused: Refused, scope: Scope) -> JSONResponse:
    body: dict[str, Any] = {"detail": str(refused)}
    if get_route_path(scope).startswith("/v1/"):  # Where an OpenAI client looks.
        body["error"] = openai_error(refused)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
    return JSONResponse(body, refused.status, headers.get(refused.status))


class Gate:
    """ASGI middleware. It leaves the user in the scope, under `USER`."""

    def __init__(
        self,
        app: ASGIApp,
        *,
        authenticate: Authenticate,
        hosts: Collection[str],
        origins: Collection[str],
        max_body: int,
    ) -> None:
        self._app, self._authenticate, self._origins, self._max_body = app, authenticate, origins, max_body
        self._hosts = {"localhost", *map(_hostname, hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, self._capped(receive))
        try:
            self._check_address(request)
            if not is_public(get_route_path(scope)):
                scope[USER] = await self._user(request)
            if (length := request.headers.get("content-length", "")).isdecimal():
                self._check_size(int(length[:20]))
            _check_nesting(body := await request.body())
        except ClientDisconnect:
            return None
        except Exception as error:
            return await error_response(refusal(error), scope)(scope, receive, send)
        unread = [{"type": "http.request", "body": body}]

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, again, send)

    def _check_address(self, request: Request) -> None:
        """A page on another site can point its own name at this server, but not an address or `localhost`."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        name, own = _hostname(host), (request.scope.get("server") or [None])[0]
        if not (name and (name in self._hosts or name == own or _is_address(name) or "*" in self._hosts)):
            raise Refused(403, "This Host is not served. Allow it with --allow-host, or allow_hosts=.")
        same = origin is None or origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
        if not (same or origin in self._origins or "*" in self._origins):
            raise Refused(403, "This Origin is not allowed. Allow it with --allow-origin, or allow_origins=.")

    async def _user(self, request: Request) -> User:
        try:
            user = await threads.call(self._authenticate, request)
        except Exception as error:
            if status := getattr(error, "status_code", None):  # An `HTTPException`.
                raise Refused(status, str(getattr(error, "detail", ""))) from None
            raise
        if user is None or user is False or user == "":
            raise Refused(401, "The credentials are missing or wrong. Send Authorization: Bearer TOKEN.")
        if user is True or not isinstance(user, str | int | UUID):
            raise TypeError(f"authenticate must return a user's id or None, not a {type(user).__name__}.")
        return user if isinstance(user, int) else str(user)

    def _capped(self, receive: Receive) -> Receive:
        size = 0

        async def capped() -> Message:
            nonlocal size
            message = await receive()
            self._check_size(size := size + len(message.get("body", b"")))
            return message

        return capped

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise Refused(413, f"The body is over {self._max_body:,} bytes. Send less.")


def _hostname(host: str) -> str:
    try:
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        return bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def _check_nesting(body: bytes) -> None:
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return
    too_deep = Refused(422, f"The body is nested more than {MAX_NESTING} levels deep. Send it flatter.")
    try:
        level = [json.loads(body)]
    except RecursionError:
        raise too_deep from None
    except ValueError:  # The route says what is wrong with it.
        return
    for _ in range(MAX_NESTING):
        parts = (
            each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)
        )
        level = [item for part in parts for item in part if type(item) in (dict, list)]
    if level:
        raise too_deep
