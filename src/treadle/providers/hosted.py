"""What all models outside this process share: settings, a price, a window, and one attempt's frame."""

from __future__ import annotations

import asyncio
import logging
import math
import re
import threading
import time
from typing import Self

from msgspec.structs import force_setattr, replace

from treadle.core.errors import ModelError
from treadle.core.messages import Reply, Request
from treadle.core.text import clean, clip
from treadle.core.usage import Usage
from treadle.lazy import regex
from treadle.ports import Emit, Provider
from treadle.ports.price import Price
from treadle.providers.adjustments import adjustment, without
from treadle.providers.attachments import pdf_tokens
from treadle.providers.dialect import Dialect, encode
from treadle.providers.failures import Flagged
from treadle.providers.fitting import Fitted, Fitter
from treadle.providers.output_limit import highest_output, room_in_window
from treadle.providers.profiles import Profile
from treadle.providers.reader import Json, Reader, decode
from treadle.providers.settings import Settings
from treadle.runtime import keys
from treadle.runtime.slots import Slots
from treadle.runtime.threads import in_thread

MAX_REPLY_BYTES = 64 << 20
STREAM_SILENCE, PLAIN_SILENCE = 120.0, 600.0
"""Seconds without a byte after which an attempt has stalled. A plain reply is silent until it is complete."""

COUNT_SECONDS, COUNT_PAUSE = 3.0, 60.0
"""How long a count of tokens may take, and for how long a server that was slower is not asked."""

_log = logging.getLogger("treadle")
_loading = Slots(1)
# Ollama and llama.cpp refuse an image with a 500. OpenRouter does with a 404, as OpenAI does an old item.
_REFUSAL_IN_WORDS = regex(
    r"no endpoints found that|image input is not supported|failed to (load|process|decode).{0,30}image"
    r"|item with id \S+ not found|requires --jinja",
    re.I,
)


class HostedModel(Provider):
    """A subclass sends the request, in `send`, and knows where to find the price, in `look_up`."""

    timed_entry = False  # Entering waits for no server, only for slow imports.

    def __init__(self, dialect: Dialect, settings: Settings, window: int | None, price: Price | None) -> None:
        self.name = dialect.name
        self.dialect = dialect
        self.settings = settings
        self._fitter = Fitter(dialect)
        self._adjusting = threading.Lock()
        self.max_tokens = self._valid(settings.max_tokens)
        if self.max_tokens != settings.max_tokens:
            dialect.warn(f"does not take max_tokens={settings.max_tokens}, so it gets {self.max_tokens}.")
        if settings.retries is not None:
            self.retries = settings.retries
        self._window, self._price = window, price
        self._loaded = False
        self._no_count_until = 0.0
        self._room = f"room for {self.name}"
        self._secrets: set[str] = set()
        for name, value in settings.headers.items():
            if any(word in name.lower() for word in ("auth", "key", "token", "secret", "cookie")):
                self.conceal(value.rpartition(" ")[2])

    def __repr__(self) -> str:
        return f"<model {self.name}>"

    def look_up(self) -> tuple[Price | None, int | None]:
        raise NotImplementedError

    async def send(self, body: bytes, stream: bool, reader: Reader, emit: Emit | None) -> Reply:
        raise NotImplementedError

    async def send_count(self, body: Json) -> object:
        """The server's answer when it is asked to count the input of this request, if it can be asked."""
        return None

    def load(self) -> None:
        """The slow part of setting up. It blocks, and may run twice."""
        if self._price is None or self._window is None:
            price, window = self.look_up()
            self._price, self._window = self._price or price, self._window or window
        self._loaded = True

    @property
    def price(self) -> Price | None:
        if self._price is None and not self._loaded:
            self.load()
        return self._price

    @property
    def context_window(self) -> int | None:
        if self._window is None and not self._loaded:
            self.load()
        return self._window

    @property
    def max_output_tokens(self) -> int | None:
        return self.dialect.profile.max_output

    async def __aenter__(self) -> Self:
        if not self._loaded:
            await self._load()
        return self

    async def _load(self) -> None:
        async with _loading:  # One thread does it, however many runs start at once.
            if not self._loaded:
                await in_thread(self.load)

    def measure(self, request: Request) -> int:
        if fitted := self._fitter.unchanged(request):
            return self._size(request, fitted)
        fitted = self._fitter.fit(request, self._window)
        return self._size(request, fitted) + self._attachment_tokens(fitted)

    async def measure_async(self, request: Request) -> int:
        if fitted := self._fitter.unchanged(request):
            return self._size(request, fitted)
        if self._fitter.may_block(request):
            return await in_thread(self.measure, request)
        return self.measure(request)

    def _size(self, request: Request, fitted: Fitted) -> int:
        bounds = self.dialect.bounds
        hidden = bounds.hidden_for_tools if request.tools or request.output_schema else bounds.hidden
        return len(encode(self._body(fitted, self._limit(request), True))) + hidden

    def _attachment_tokens(self, fitted: Fitted) -> int:
        """What images and documents count for, less their bytes."""
        tokens = sum(piece.image_tokens for piece in self.dialect.transcript(fitted.request.messages).pieces)
        for file in fitted.documents:
            tokens += pdf_tokens(file, self.dialect.profile) - len(file.data) * 4 // 3
        return tokens

    def _valid(self, limit: int | None) -> int | None:
        return limit and max(min(limit, self.max_output_tokens or limit), self.dialect.bounds.least_output)

    def _limit(self, request: Request) -> int | None:
        limit = self._valid(request.max_tokens or self.max_tokens)
        room = request.messages[-1].__dict__.get(self._room) if request.messages else None
        return min(limit or room, room) if room else limit

    def _lower_limit(self, request: Request, sent: int, refusal: str) -> int | None:
        if room := room_in_window(refusal, sent):
            request.messages[-1].__dict__[self._room] = room
        elif most := highest_output(refusal, sent):
            self.dialect.adopt(replace(self.dialect.profile, max_output=most))
        return room or highest_output(refusal, sent)

    async def count_tokens(self, request: Request) -> int | None:
        if time.monotonic() < self._no_count_until:
            return None
        body = self._body(await self._fit(request), self._limit(request), False)
        try:
            async with asyncio.timeout(COUNT_SECONDS):
                answer = await self.send_count(body)
        except TimeoutError:
            self._no_count_until = time.monotonic() + COUNT_PAUSE
            return None
        except ModelError as error:
            if error.status in (404, 405, 501):
                self._no_count_until = math.inf
            return None
        tokens = answer.get("input_tokens", answer.get("totalTokens")) if isinstance(answer, dict) else None
        if tokens is None:
            self._no_count_until = math.inf
        return tokens if type(tokens) is int and 0 < tokens < 1 << 40 else None

    async def _fit(self, request: Request) -> Fitted:
        if self._fitter.may_block(request):
            return await in_thread(self._fitter.fit, request, self._window)
        return self._fitter.fit(request, self._window)

    def _body(self, fitted: Fitted, limit: int | None, stream: bool) -> Json:
        body = self.dialect.body(fitted.request, limit, stream)
        if unknown := self.dialect.profile.unknown_fields:
            body = without(decode(encode(body)), unknown)
        return body

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        if self.slots and asyncio.current_task() not in self.slots.holders:  # A run takes the slot itself.
            async with self.slots:
                return await HostedModel.reply(self, request, emit)
        stream = emit is not None if self.settings.stream is None else self.settings.stream
        if not self._loaded:
            await self._load()
        profile, limit = self.dialect.profile, self._limit(request)
        fitted = self._fitter.unchanged(request) or await self._fit(request)
        reader = self.dialect.reader(self.dialect, fitted.request, emit is not None)
        body = encode(self._body(fitted, limit, stream))
        try:
            reply = await self.send(body, stream, reader, emit)
        except Flagged as flagged:
            return Reply(self._scrub(str(flagged)), stop_reason="refusal")
        except ModelError as error:
            refused = error.kind in ("bad_request", "overflow") and error.status != 404 and not error.feedback
            note = None
            if request.messages and (refused or _REFUSAL_IN_WORDS.search(str(error))):
                note = await in_thread(self._adjust, error, request, fitted, profile, limit, body)
            if error.usage:
                error.usage = self._priced(error.usage)
            raise self._explained(error, note) from None
        if self._price is not None and reply.usage.tokens:
            force_setattr(reply, "usage", self._priced(reply.usage))
        return self._fitter.restore(reply, fitted) if fitted.renames or fitted.refused else reply

    def _priced(self, usage: Usage) -> Usage:
        return usage if self._price is None else replace(usage, usd=self._price.cost(usage))

    def _adjust(
        self,
        error: ModelError,
        request: Request,
        sent: Fitted,
        profile: Profile,
        limit: int | None,
        data: bytes,
    ) -> str | None:
        """Change what the next attempt sends, if the refusal shows how, and say what has changed."""
        body, refusal = decode(data), str(error)
        if (limit := limit or body.get("max_tokens")) and (
            lower := self._lower_limit(request, limit, refusal)
        ):
            return f"The output limit is lowered to {lower}."
        with self._adjusting:
            # Judged by the profile of that request: another run may have met the same refusal since.
            if error.kind != "overflow" and (
                found := self.dialect.adjustment(refusal, profile, sent.request)
                or adjustment(refusal, profile, body, self.settings.fields, sent.request)
            ):
                self.dialect.adopt(found.applied(self.dialect.profile))
                return found.note
            refused = self._fitter.refused_parts(request)
            if not refused.digests <= sent.refused:
                return "What another run has left out is left out here too."
            note = refused.leave_out_more(error, sent.request, body, self.name)
            if not note and error.kind == "overflow":
                note = refused.shorten_documents(request, sent.request, len(data))
            if note:
                _log.warning("%s: %s %s", self.name, clip(self._scrub(refusal), 300), note)
            return note

    def silence(self, stream: bool) -> float:
        return self.settings.timeout or (STREAM_SILENCE if stream else PLAIN_SILENCE)

    def conceal(self, secret: str) -> None:
        keys.remember(secret)
        if len(secret) >= 6:  # Anything shorter is a placeholder, and would match ordinary words.
            self._secrets.add(secret)

    def _scrub(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "[key]")
        return keys.redact(clean(text))

    def _explained(self, error: ModelError, adjusted: str | None = None) -> ModelError:
        """The error, saying whose it is and what was adjusted, and without any key that the server echoed."""
        if adjusted:
            error.adjusted, error.args = True, (f"{str(error).rstrip('. ')}. {adjusted}",)
        elif "tools with reasoning_effort" in str(error).lower():
            error.args = (f"{error} Write openai:{self.dialect.model}, whose protocol takes both.",)
        error.request_id = error.request_id and self._scrub(error.request_id)[:200]
        error.feedback = error.feedback and self._scrub(error.feedback)
        facts = [
            f"HTTP {error.status}" if error.status else "",
            error.request_id and f"request {error.request_id}",
        ]
        note = f" ({', '.join(filter(None, facts))})" if any(facts) else ""
        error.args = (f"{self.name}: {clip(self._scrub(str(error)).strip(), 2000)}{note}",)
        error.__context__ = None  # The client's own error holds the request's headers.
        return error


def too_large() -> ModelError:
    return ModelError(
        f"The reply is larger than {MAX_REPLY_BYTES >> 20} MiB, and was refused.", retryable=False
    )


def pass_on(reader: Reader, emit: Emit | None) -> None:
    """Emit what the reader has gathered. Apart from reading, so that the caller's errors stay theirs."""
    if emit is not None:
        for delta in reader.deltas:
            emit(delta)
        reader.deltas.clear()
