"""How a reply is read, whole or from a stream. Each protocol has its subclass."""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any, Protocol

import msgspec

from treadle.core.errors import ModelError
from treadle.core.events import Delta, ReasoningDelta, TextDelta
from treadle.core.messages import Native, Reply, Request, StopReason, ToolCall
from treadle.core.text import clean
from treadle.core.usage import Usage
from treadle.providers.failures import failure
from treadle.providers.markup import Markup, may_write_markup

Json = dict[str, Any]

MISSHAPEN = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
"""What reading raises when a reply is not of the protocol's shape."""

_MOST = 1 << 40
_decode = msgspec.json.Decoder().decode


def decode(data: bytes) -> Any:
    try:
        return _decode(data)
    except ValueError:  # Servers do cut an emoji in half, which only the standard parser lets through.
        return json.loads(data.decode("utf-8-sig", "replace"))


def count(figures: Json | None, name: str) -> int:
    """A token count that may be absent or null."""
    return as_count(figures and figures.get(name))


def as_count(figure: Any) -> int:
    if type(figure) is int and 0 <= figure < _MOST:
        return figure
    return min(max(0, int(figure or 0)), _MOST)


class Source(Protocol):
    """What a reader needs to know of the model whose reply it reads."""

    name: str
    model: str
    service: str

    def takes(self, id: str) -> bool: ...


class Reader:
    """Gathers one reply.

    `layout` lists its parts in order, each as `[kind, native fields, characters]`. A `"block"` is kept
    verbatim; `"text"` and `"call"` only mark places, so that nothing is stored twice.
    """

    serves_open_models = False  # Whether a model's name is no sign of what it is.

    def __init__(self, dialect: Source, request: Request, live: bool) -> None:
        self.dialect = dialect
        self.request = request
        self.live = live
        self.deltas: list[Delta] = []
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[ToolCall] = []
        self.layout: list[list[Any]] = []
        self.stop: StopReason | None = None  # Until the provider says that the reply is complete.
        self.closed = False  # Nothing more will come.
        self.id = self.model = ""
        self._halves: dict[type[Delta], str] = {}

    @cached_property
    def _markup(self) -> Markup | None:
        open_model = self.serves_open_models or may_write_markup(self.dialect.model)
        return Markup(self.request) if open_model else None

    def event(self, event: Json) -> None:
        """Take one event of a stream."""
        raise NotImplementedError

    def whole(self, body: Any) -> None:
        """Take a reply that was not streamed."""
        raise NotImplementedError

    def finish(self) -> tuple[Usage, Any]:
        """Complete `text`, `reasoning` and `calls`. Returns the usage, and native data if any is needed."""
        raise NotImplementedError

    def read_event(self, data: bytes) -> None:
        if data == b"[DONE]":
            self.done()
        else:
            self.event(checked(decode(data)))

    def done(self) -> None:
        self.closed = True

    def identify(self, id: object, model: object) -> None:
        """Keep the provider's names for the reply and for the model, if it gave them."""
        if id and type(id) is str:
            self.id = clean(id)
        if model and type(model) is str:
            self.model = clean(model)

    def say(self, text: str) -> None:
        self.text.append(text)
        if not self.live:
            return
        if self._markup:
            thinking, text = self._markup.feed(text, reasoned=bool(self.reasoning))
            if thinking:
                self.show(ReasoningDelta, thinking)
        self.show(TextDelta, text)

    def think(self, text: str) -> None:
        self.reasoning.append(text)
        if self.live:
            self.show(ReasoningDelta, text)

    def show(self, kind: type[Delta], text: str) -> None:
        text = self._halves.pop(kind, "") + text
        if "\ud800" <= text[-1:] <= "\udbff":  # The emoji's other half is in the next delta.
            text, self._halves[kind] = text[:-1], text[-1]
        if text:
            self.deltas.append(kind(clean(text)))

    def call(self, id: Any, name: Any, arguments: object, cut: bool = False) -> bool:
        return self.add(ToolCall.parse(str(id or ""), str(name or ""), arguments), cut, arguments)

    def add(self, call: ToolCall, cut: bool, arguments: object) -> bool:
        """Add a call, unless the token limit may have `cut` its `arguments` short."""
        if cut and (call.malformed is not None or not arguments):
            return False
        if not call.name.isidentifier() and self._markup:
            call = self._markup.renamed(call)
        self.calls.append(call)
        return True

    def reply(self) -> Reply:
        if self.stop is None:
            raise ModelError("The reply broke off before its end.")
        usage, data = self.finish()
        native = None
        if data:  # In the form that it will have when it is read back from a journal.
            native = Native(self.dialect.name, _decode(clean(json.dumps(data, ensure_ascii=False))))
        text, reasoning = "".join(self.text), "".join(self.reasoning)
        if text and self._markup:
            thinking, text, self.calls = self._markup.settle(text, self.calls, self.stop, bool(reasoning))
            reasoning = f"{reasoning}\n\n{thinking}" if reasoning and thinking else reasoning or thinking
            if self.live:
                thinking, rest = self._markup.unshown(text)
                self.show(ReasoningDelta, thinking)
                self.show(TextDelta, rest)
        return Reply(text, self.calls, usage, self.stop, reasoning, native, self.id, self.model)


def checked(body: Any) -> Any:
    """`body`, unless it is an error that came under status 200."""
    if isinstance(body, dict) and (body.get("error") or body.get("type") == "error"):
        raise failure(body)
    return body
