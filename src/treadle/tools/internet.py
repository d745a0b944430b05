"""Tools that read pages and search the web."""

import asyncio
import ipaddress
import json
import socket
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

from treadle import tls
from treadle.core.errors import ConfigError, ToolError
from treadle.core.text import clip
from treadle.lazy import extra
from treadle.ports import Tool
from treadle.runtime.threads import in_thread
from treadle.tools import media
from treadle.tools.function import tool
from treadle.tools.roots import Approval

MAX_BYTES = 3_000_000
MAX_CHARACTERS = 200_000
MAX_HEADER_BYTES = 65_536  # Real sites send security policies that pass aiohttp's own limit.
MAX_REDIRECTS = 10
MAX_RESULTS = 8
HEADERS = {"User-Agent": "Mozilla/5.0 (compatible; treadle)"}

_HOLDS_IPV4 = [ipaddress.ip_network(prefix) for prefix in ("::ffff:0:0/96", "64:ff9b::/96")]


def web(
    *,
    approval: Approval = False,
    allow_private: bool | Collection[str] = False,
    searxng: str | None = None,
    timeout: float = 30,
) -> list[Tool]:
    """Tools to fetch a page as text, and to search.

    Args:
        approval: Whether a person must approve each fetch or search, or a function that says so.
        allow_private: `True` lets `fetch_url` reach private and loopback addresses. A list allows only
            these host names, addresses and networks, as in `["wiki.internal", "10.1.0.0/16"]`.
        searxng: The URL of a SearXNG server. Without it, the `ddgs` library asks public search engines.
        timeout: Seconds for one fetch or search.
    """
    with extra("web"), warnings.catch_warnings(action="ignore"):  # It warns that SOCKS is missing.
        import trafilatura  # noqa: F401
    if not timeout > 0:
        raise ConfigError(f"The timeout of web must be above 0 seconds, not {timeout!r}.")
    if searxng is not None and not searxng.startswith(("http://", "https://")):
        raise ConfigError("searxng takes the URL of a server, as in http://localhost:8888.")
    allowed = [allow_private] if isinstance(allow_private, str) else allow_private

    async def fetch_url(url: str, start: int = 1, visual: bool = False) -> media.Result:
        """Fetch a web page as readable text, or a PDF or an image.

        Args:
            start: The first page of a PDF.
            visual: Also see a PDF's pages, with their figures.
        """
        with _explained(f"fetch {clip(url, 200)}", timeout):
            async with asyncio.timeout(timeout):
                page = await _get(URL(url.strip() if "://" in url else f"https://{url.strip()}"), allowed)
                if media.media_type(page.body):
                    name = page.url.name[:200]
                    return await in_thread(lambda: media.show(page.body, name, max(start, 1), visual=visual))
                return await in_thread(_readable, page)

    async def web_search(query: str) -> str:
        """Search the web. Gives the title, the URL and an extract of each result."""
        with _explained("search", timeout):
            async with asyncio.timeout(timeout):
                hits = await (_searxng(searxng, query) if searxng else in_thread(_ddgs, query))
        entries = (
            f"{title}\n{url}\n{clip(text or '', 500)}".strip() for title, url, text in hits[:MAX_RESULTS]
        )
        return "\n\n".join(entries) or "No results."

    return [tool(function, on_unknown="retry", approval=approval) for function in (fetch_url, web_search)]


@contextmanager
def _explained(action: str, timeout: float) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise ToolError(f"Cannot {action}: it timed out after {timeout:g} seconds.") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise ToolError(f"Cannot {action}: {str(error).rstrip('.') or type(error).__name__}.") from None


def _permitted(host: str, address: str, allowed: bool | Collection[str]) -> bool:
    ip = ipaddress.ip_address(address)
    if any(ip in prefix for prefix in _HOLDS_IPV4):
        ip = ipaddress.ip_address(ip.packed[-4:])
    local = ip.is_multicast or ip.is_reserved or (ip.version == 6 and (ip.is_site_local or ip.sixtofour))
    if allowed is True or (ip.is_global and not local):
        return True
    for entry in allowed or ():
        with suppress(ValueError):
            if entry.lower() == host or ip in ipaddress.ip_network(entry, strict=False):
                return True
    return False


@dataclass(frozen=True)
class _Page:
    url: URL
    media_type: str
    charset: str | None
    body: bytes


async def _get(url: URL, allowed: bool | Collection[str]) -> _Page:
    def checked_socket(target: Any) -> socket.socket:
        # This checks the address of the connection itself, so DNS cannot give the check another answer.
        family, kind, protocol, _, (address, *_) = target
        if not _permitted(url.host or "", address, allowed):
            raise PermissionError(0, f"refused, as {address} is a private address that is not allowed")
        return socket.socket(family, kind, protocol)

    connector = aiohttp.TCPConnector(
        resolver=aiohttp.ThreadedResolver(),
        socket_factory=checked_socket,
        ssl=await in_thread(tls.client_context),
    )
    async with aiohttp.ClientSession(
        connector=connector, headers=HEADERS, max_line_size=MAX_HEADER_BYTES, max_field_size=MAX_HEADER_BYTES
    ) as session:
        for _ in range(MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https") or not url.host:
                raise ValueError(f"{clip(str(url), 200)} is no http or https URL")
            async with session.get(url, allow_redirects=False) as response:
                if response.status // 100 == 3 and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"]))
                    continue
                if response.status >= 300:
                    raise ValueError(f"the server answered HTTP {response.status} {response.reason or ''}")
                body = await _read(response, MAX_BYTES + 1)
                if media.media_type(body):  # Unlike a page, a part of a PDF or an image is of no use.
                    body += await _read(response, media.MAX_BYTES + 1 - len(body))
                    if len(body) > media.MAX_BYTES:
                        raise ValueError(f"it is a PDF or an image of more than {media.MAX_BYTES:,} bytes")
                return _Page(url, response.content_type, response.charset, body)
    raise ValueError(f"it redirects more than {MAX_REDIRECTS} times")


async def _read(response: aiohttp.ClientResponse, limit: int) -> bytes:
    try:
        return await response.content.readexactly(limit)
    except asyncio.IncompleteReadError as end:
        return end.partial


def _readable(page: _Page) -> str:
    import trafilatura

    body, kind = page.body[:MAX_BYTES], page.media_type
    try:
        text = body.decode(page.charset or "undeclared", "replace")
    except (LookupError, UnicodeError):
        text = trafilatura.utils.decode_file(body)
    text = text.removeprefix("\ufeff")
    if "\0" in text[:8000] or kind.startswith(("audio/", "video/")):
        raise ValueError(f"it is {kind}, and only text, PDF, PNG, JPEG, GIF and WebP can be read")
    if "html" in kind:
        whole = text if "<html" in text[:8000].lower() else f"<html><body>{text}</body></html>"
        article = trafilatura.extract(whole, url=str(page.url), output_format="markdown", include_links=True)
        text = article or trafilatura.html2txt(whole)
    if len(page.body) > MAX_BYTES or len(text) > MAX_CHARACTERS:
        return f"{text[:MAX_CHARACTERS]}\n[The page is too long, and is cut off here.]"
    return text if text.strip() else "[The page has no text. It may need JavaScript.]"


async def _searxng(server: str, query: str) -> list[tuple[str, str, str]]:
    url = URL(server)
    url = url.with_path(url.path.rstrip("/").removesuffix("/search") + "/search", keep_query=True)
    try:
        page = await _get(url.update_query(q=query, format="json"), True)
        return [
            (hit.get("title", ""), hit["url"], hit.get("content")) for hit in json.loads(page.body)["results"]
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"SearXNG gave no results as JSON ({error}). Its search.formats must list json"
        ) from None


def _ddgs(query: str) -> list[tuple[str, str, str]]:
    with extra("web"):
        from ddgs import DDGS
        from ddgs.exceptions import DDGSException
    try:
        return [
            (hit["title"], hit["href"], hit["body"]) for hit in DDGS().text(query, max_results=MAX_RESULTS)
        ]
    except DDGSException as error:
        if str(error).startswith("No results"):
            return []
        raise ValueError(str(error)) from None
