"""The HTTP layer under every protocol: sessions, limits on size and silence, and broken connections."""

from __future__ import annotations

import asyncio
import math
import os
import ssl
from base64 import b64encode
from contextlib import suppress
from importlib import import_module
from io import BytesIO
from typing import Any, NamedTuple, Self

import aiohttp
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDict
from yarl import URL

from treadle import tls
from treadle.core.errors import ConfigError, ModelError
from treadle.core.messages import Reply
from treadle.ports import Emit
from treadle.ports.price import Price
from treadle.providers import endpoint, prices
from treadle.providers.dialect import Dialect, encode
from treadle.providers.failures import failure
from treadle.providers.hosted import MAX_REPLY_BYTES, HostedModel, pass_on, too_large
from treadle.providers.proxies import proxy_for
from treadle.providers.reader import MISSHAPEN, Json, Reader, checked, decode
from treadle.providers.services import SERVICES
from treadle.providers.settings import Settings
from treadle.providers.sse import EventParser, LineParser
from treadle.providers.watchdog import Watch, Watchdog

CONNECT_SECONDS = 30.0
UPLOAD_SECONDS = 60.0
"""For each whole MiB of a request. A server is silent while it waits for the rest."""
MAX_ERROR_BYTES = 1 << 20
MAX_PAGE_BYTES = 8 << 20

_PROXY_LOGIN = "The proxy wants a login. Put it in the proxy's URL, as http://USER:PASSWORD@HOST:PORT."


class _Route(NamedTuple):
    url: URL
    silence: float
    timeout: aiohttp.ClientTimeout  # Only for connecting.


class _Hold:
    """One event loop's session, and how many are using it."""

    def __init__(self, silence: float) -> None:
        self.users = 0
        self.session: aiohttp.ClientSession | None = None
        self.watchdog = Watchdog(tick=min(1.0, silence / 20))

    def open(self, trust: ssl.SSLContext | None) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0, ssl=trust or True)  # Only `concurrency` bounds requests.
        self.session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        return self.session


class HttpModel(HostedModel):
    """A model behind one of the protocols. Its connections stay open while anyone has it entered."""

    dialect_class: type[Dialect] | None = None  # By default, that of the service's protocol.

    def __init__(
        self,
        name: str,
        base_url: str | None,
        api_key: str | None,
        window: int | None,
        price: Price | None,
        given: dict[str, Any],
    ) -> None:
        prefix = name.partition(":")[0]
        self._service = service = SERVICES[prefix]
        base, settings = endpoint.base_url(service, base_url), Settings(given)
        module = import_module(f"treadle.providers.{service.protocol}")
        dialect = self.dialect_class or getattr(module, service.protocol.title())
        super().__init__(dialect(name, endpoint.speaker(prefix, base), settings), settings, window, price)
        self._base, self._origin = base, base.origin()
        self.address = f"{base.host_subcomponent}:{base.port}"
        if endpoint.is_unfamiliar(base):
            self.dialect.bounds.allow_own_prompt()
        self._proxy = proxy_for(base)
        for secret in endpoint.secrets(base) + endpoint.secrets(self._proxy or URL()):
            self.conceal(secret)
        self._routes = {stream: self._route(stream) for stream in (False, True)}
        self._holds: dict[asyncio.AbstractEventLoop, _Hold] = {}
        self._key_source = "api_key" if api_key is not None else ""
        self._headers = self._authorise(api_key)

    def _route(self, stream: bool) -> _Route:
        url = self._origin.join(URL(self.dialect.path(self._base.path.rstrip("/"), stream)))
        silence = self.silence(stream)
        # Not rounded up, so that it comes before the watchdog, and the attempt is known to be free.
        timeout = aiohttp.ClientTimeout(sock_connect=min(CONNECT_SECONDS, silence), ceil_threshold=math.inf)
        return _Route(url.update_query(self._base.query), silence, timeout)

    def _authorise(self, key: str | None) -> CIMultiDict[str] | None:
        """The headers of every request, or `None` if they need a key and there is none."""
        if key is None and (variable := self._service.key_variable()):
            key, self._key_source = os.environ[variable], variable
        if not isinstance(key, str | None) or not (key or "").strip().isprintable():
            raise ConfigError(f"{self._key_source} must be one line of text.")
        key = (key or "").strip()
        self.conceal(key)
        official = self._origin.scheme == "https" and self._origin == URL(self._service.url).origin()
        if official and not (key or self.settings.headers or self._base.query):  # Those may hold one.
            return None
        headers = CIMultiDict({"Content-Type": "application/json", "User-Agent": "treadle"})
        headers.update(self.dialect.headers(key))
        if self._base.user or self._base.password:
            login = b64encode(f"{self._base.user or ''}:{self._base.password or ''}".encode()).decode()
            self.conceal(login)
            headers["Authorization"] = f"Basic {login}"
        headers.update(self.settings.headers)
        return headers

    def _trust(self) -> ssl.SSLContext | None:
        secure = "https" in (self._origin.scheme, self._proxy and self._proxy.scheme)
        return tls.client_context() if secure else None

    def load(self) -> None:
        self._trust()
        super().load()

    def look_up(self) -> tuple[Price | None, int | None]:
        long_cache = "1h" in str(self.settings.fields.get("cache_control"))
        url = "" if endpoint.is_local(self._base) else f"{self._origin}{self._base.path}"
        return prices.look_up(self.dialect.model, self._service.catalogue, url, long_cache)

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        self._take()
        return self

    async def __aexit__(self, *exc: object) -> None:
        if session := self._give_back(self._holds[asyncio.get_running_loop()]):
            await session.close()

    def _take(self) -> _Hold:
        if (hold := self._holds.get(loop := asyncio.get_running_loop())) is None:
            hold = self._holds[loop] = _Hold(self.silence(stream=True))
        hold.users += 1
        return hold

    def _give_back(self, hold: _Hold) -> aiohttp.ClientSession | None:
        """Returns the session if it is to be closed."""
        hold.users -= 1
        return None if hold.users else self._holds.pop(asyncio.get_running_loop()).session

    async def send(
        self, body: bytes, stream: bool, reader: Reader, emit: Emit | None, to: URL | None = None
    ) -> Reply:
        self._headers = self._headers or self._authorise(None)  # The key may have been set since.
        if self._headers is None:
            raise ModelError(f"There is no API key. {self._key_advice()}", "auth")
        url, silence, timeout = self._routes[stream]
        hold, response, mebibytes = self._take(), None, len(body) >> 20
        watch = hold.watchdog.watch(silence, extra=mebibytes * UPLOAD_SECONDS)
        try:
            response = await (hold.session or hold.open(self._trust())).post(
                to or url,
                data=BytesIO(body) if mebibytes else body,  # aiohttp warns of large bytes.
                headers=self._headers,  # Not the session's own, which aiohttp sends to a proxy too.
                timeout=timeout,
                proxy=self._proxy,
                allow_redirects=False,  # The key and the conversation go only where the user said.
            )
            watch.quiet = 0
            if response.status >= 300:
                raise await self._rejection(response, watch)
            if response.headers.get("Server") == "llama.cpp":
                return await _read_llama(response, watch, reader, emit, decode(body))
            return await _read(response, watch, reader, emit)
        except asyncio.CancelledError:
            if not watch.caused_cancellation():
                raise
            error = self._broken(TimeoutError(), stream)
        except (aiohttp.ClientError, HttpProcessingError, ModelError) as cause:
            error = cause if isinstance(cause, ModelError) else self._broken(cause, stream)
        finally:
            hold.watchdog.watches.discard(watch)
            if response is not None and not response.closed:  # At its end, a body releases the connection.
                response.release()
            if session := self._give_back(hold):
                await session.close()
        if response is not None:
            ids = (response.headers.get(name) for name in ("x-request-id", "request-id", "apim-request-id"))
            error.request_id = error.request_id or next(filter(None, ids), None)
        raise error

    async def send_count(self, body: Json) -> object:
        if (counting := self.dialect.counting(self._base.path.rstrip("/"), body)) is None:
            return None
        return await self.fetch(
            self._origin.join(URL(counting[0])).update_query(self._base.query), counting[1]
        )

    async def fetch(self, url: URL, body: Json | None = None) -> Any:
        """Get a page of the server, or post `body` to it. Returns its JSON, or `None` if it is no JSON."""
        self._headers = self._headers or self._authorise(None)
        if self._headers is None:
            raise ModelError("There is no API key.", "auth")
        hold = self._take()
        try:
            async with (hold.session or hold.open(self._trust())).request(
                "GET" if body is None else "POST",
                url,
                data=None if body is None else BytesIO(encode(body)),
                headers=self._headers,
                proxy=self._proxy,
                allow_redirects=False,
            ) as response:
                if response.status >= 300:
                    raise await self._rejection(response)
                return decode(await _start_of(response, MAX_PAGE_BYTES))
        except (aiohttp.ClientError, HttpProcessingError) as cause:
            raise self._broken(cause, False) from None
        except MISSHAPEN:
            return None
        finally:
            if session := self._give_back(hold):
                await session.close()

    def _key_advice(self) -> str:
        if self._key_source:
            return f"Check the key in {self._key_source}."
        return f"Set {' or '.join(self._service.key_variables)}, or pass api_key= to load_model."

    async def _rejection(self, response: aiohttp.ClientResponse, watch: Watch | None = None) -> ModelError:
        if response.status < 400:
            message = (
                f"{self._origin} redirects, and that is not followed. Set base_url to the final address."
            )
            return ModelError(message, "bad_request", status=response.status)
        data = await _start_of(response, MAX_ERROR_BYTES, watch)
        try:
            error = failure(decode(data.strip().removeprefix(b"data:")), response.status, response.headers)
        except MISSHAPEN:
            error = failure(
                " ".join(data.decode(errors="replace").split()), response.status, response.headers
            )
        if response.status == 407:
            error.args = (f"{str(error).rstrip('. ')}. {_PROXY_LOGIN}",)
        elif error.kind == "auth":
            error.args = (f"{str(error).rstrip('. ')}. {self._key_advice()}",)
        return error

    def _broken(self, cause: Exception, stream: bool) -> ModelError:
        where = (
            f"{self._origin} through the proxy {self._proxy.origin()}" if self._proxy else str(self._origin)
        )
        # The text of some of aiohttp's errors has the whole URL in it.
        if isinstance(cause, aiohttp.ClientHttpProxyError):
            advice = f" {_PROXY_LOGIN}" if cause.status == 407 else ""
            return failure(f"Cannot reach {where}: {cause.message}.{advice}", cause.status)
        if isinstance(cause, aiohttp.ClientConnectorCertificateError):
            message = (
                f"The certificate of {where} is not trusted: {cause.certificate_error}. If a proxy or your "
                "own authority signs it, add that root to the system's trust store, or set SSL_CERT_FILE."
            )
            return ModelError(message, retryable=False, free=True)
        if isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            why = getattr(cause, "os_error", "no answer")
            if isinstance(why, ConnectionRefusedError):
                why = "connection refused"
            message = f"Cannot connect to {where}: {why}. Check that the server is up and the address right."
            return ModelError(message, retryable=not isinstance(cause, aiohttp.ClientSSLError), free=True)
        if isinstance(cause, TimeoutError):
            return ModelError(f"{where} sent nothing for {self.silence(stream):g} s. timeout= allows longer.")
        return ModelError(f"The connection to {where} broke off ({type(cause).__name__}).")


async def _start_of(response: aiohttp.ClientResponse, most: int, watch: Watch | None = None) -> bytes:
    """As much of a short body as arrives."""
    data = b""
    try:
        while len(data) < most and (chunk := await response.content.readany()):
            data += chunk
    except aiohttp.ClientError:
        pass
    except asyncio.CancelledError:
        if not (watch and watch.caused_cancellation()):
            raise
    return data


async def _read(response: aiohttp.ClientResponse, watch: Watch, reader: Reader, emit: Emit | None) -> Reply:
    """Read a reply by its content type, whichever was asked for."""
    if (response.content_length or 0) > MAX_REPLY_BYTES:
        raise too_large()
    kind = response.headers.get("Content-Type", "").lower()
    events = EventParser() if "event-stream" in kind else LineParser() if "ndjson" in kind else None
    content, chunks, size, reply = response.content, [], 0, None
    while reply is None:
        chunk, watch.quiet = await content.readany(), 0
        if (size := size + len(chunk)) > MAX_REPLY_BYTES:
            raise too_large()
        data, ended = chunk, not chunk
        try:
            if events is not None:
                for data in events.feed(chunk):
                    if not reader.closed:
                        reader.read_event(data)
            else:
                chunks.append(chunk)
                if ended := ended or content.at_eof():
                    reader.whole(checked(decode(data := b"".join(chunks))))
            if reader.closed or ended:
                reply = reader.reply()
        except MISSHAPEN:
            text = " ".join(data[:MAX_ERROR_BYTES].decode(errors="replace").split())
            raise ModelError(f"The reply is cut short, or is not of this protocol: {text!r}") from None
        finally:
            pass_on(reader, emit)
    if not content.is_eof():  # A connection can be used again only if it is read to its end.
        watch.limit = math.inf
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(0.1):
                await content.read(MAX_ERROR_BYTES)
    return reply


async def _read_llama(
    response: aiohttp.ClientResponse, watch: Watch, reader: Reader, emit: Emit | None, sent: Any
) -> Reply:
    """`_read`, with allowance for two faults of llama-server."""
    if sent.get("stream") and response.connection and response.connection.protocol is not None:
        response.connection.protocol.force_close()  # It promises to keep the connection, then hangs up.
    reply = await _read(response, watch, reader, emit)
    if (limit := sent.get("max_output_tokens")) and reply.usage.output_tokens >= limit:
        return reply.replace(stop_reason="length")  # Its Responses API calls a cut-off reply completed.
    return reply
