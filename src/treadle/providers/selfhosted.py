"""A model on a server that the user runs. No catalogue knows its context window, so the server is asked."""

from __future__ import annotations

import asyncio
import math
import time
from contextlib import suppress
from typing import Any, Self

from msgspec.structs import replace
from yarl import URL

from treadle.core.errors import ModelError
from treadle.core.messages import Reply
from treadle.ports import Emit
from treadle.ports.price import Price
from treadle.providers import profiles, windows
from treadle.providers.hosted import PLAIN_SILENCE
from treadle.providers.http import HttpModel
from treadle.providers.reader import Json, Reader
from treadle.providers.windows import Served
from treadle.runtime.slots import Slots

ASK_SECONDS, ASK_AGAIN_SECONDS = 1.0, 5.0
"""How long the server has to answer. The first is short, as a run waits for it before its clock starts."""
FRESH_SECONDS = 60.0
"""After this long a new run asks again, since the server may have been restarted with another window."""
OLLAMA_WINDOW = 4_096
"""Ollama's default below 24 GiB of video memory."""


class SelfHostedModel(HttpModel):
    _raise_window = "Write ollama: as the prefix, and set context_window= or OLLAMA_CONTEXT_LENGTH."

    def __init__(
        self,
        name: str,
        base_url: str | None,
        api_key: str | None,
        window: int | None,
        price: Price | None,
        given: dict[str, Any],
    ) -> None:
        super().__init__(name, base_url, api_key, window, price, given)
        self._given_window = window
        self._root = self._base.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self._asking = Slots(1)
        self._ask_at = 0.0
        self._told: int | None = None  # The last window that the server gave.
        self._unsettled = False  # A reply will show that the server is up and has loaded the model.

    def silence(self, stream: bool) -> float:
        # On a CPU, loading the model and reading a long prompt can take minutes before the first byte.
        return self.settings.timeout or (
            PLAIN_SILENCE if self._service.self_hosted else super().silence(stream)
        )

    async def __aenter__(self) -> Self:
        if not self._loaded:
            await self._load()
        await self._ask_if_due()
        return await super().__aenter__()

    async def send(
        self, body: bytes, stream: bool, reader: Reader, emit: Emit | None, to: URL | None = None
    ) -> Reply:
        try:
            reply = await super().send(body, stream, reader, emit, to)
        except ModelError as error:
            if error.kind == "overflow" and self._ask_at != math.inf:
                await self._ask(loaded=True)
            raise
        if self._unsettled:
            await self._ask(loaded=True)
        return reply

    async def _ask_if_due(self) -> None:
        if time.monotonic() >= self._ask_at:
            async with self._asking:  # One run asks, however many start at once.
                if time.monotonic() >= self._ask_at:
                    await self._ask(loaded=False)

    async def _ask(self, loaded: bool) -> None:
        """`loaded` says that the server has just worked with the model."""
        wait, self._unsettled = FRESH_SECONDS, not loaded
        with suppress(ModelError, TimeoutError):  # The request itself will say what is wrong.
            async with asyncio.timeout(ASK_AGAIN_SECONDS if loaded else ASK_SECONDS):
                served = await self._served()
            self._unsettled = bool(served and served.unloaded and not loaded)
            if served:
                self._adopt(served)
            else:
                wait = math.inf
        self._ask_at = time.monotonic() + wait

    async def _served(self) -> Served | None:
        versioned = self._base.path.rstrip("/").endswith(("/v1", "/v1/chat/completions"))
        listing = "/v1/models" if versioned or not self._root else "/models"
        served = await windows.served(self._page, listing, self.dialect.model)
        if served and served.ollama and not served.window and not self._in_the_cloud():
            return served._replace(window=self._assumed_window())
        return served

    def _adopt(self, served: Served) -> None:
        self._told = served.window or self._told
        self._window = self._given_window or self._told or self._window
        facts = profiles.OLLAMA if served.ollama else profiles.LLAMA_CPP if served.llama_cpp else {}
        profile = replace(self.dialect.profile, **facts)
        if not served.takes_tools:
            profile = replace(profile, takes_tools=False)
        if not served.takes_images:
            profile = replace(profile, image_types=())
        if profile != self.dialect.profile:
            self.dialect.adopt(profile)

    def _in_the_cloud(self) -> bool:
        """Whether Ollama's own service runs the model. It has the full window, and refuses what is beyond."""
        return self._base.host == "ollama.com" or self.dialect.model.endswith((":cloud", "-cloud"))

    def _assumed_window(self) -> int:
        if not (known := self._given_window or self._told):
            self.dialect.warn(
                f"is taken to have a window of {OLLAMA_WINDOW:,} tokens until Ollama reports one, because it "
                f"would cut a longer prompt without an error. {self._raise_window}"
            )
        return known or OLLAMA_WINDOW

    def _url(self, path: str) -> URL:
        return self._origin.with_path(f"{self._root}{path}").update_query(self._base.query)

    async def _page(self, path: str, body: Json | None = None, query: dict[str, str] | None = None) -> Any:
        try:
            return await self.fetch(self._url(path).update_query(query or {}), body)
        except ModelError as error:
            if error.status is None or error.status in (429, 502, 503, 504):  # It may answer later.
                raise
            return None
