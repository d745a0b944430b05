"""How a request is written in one protocol. Each message and tool is encoded once, and its bytes reused."""

from __future__ import annotations

import re
import warnings
from base64 import b64encode
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any, ClassVar

import msgspec
from msgspec import Raw, Struct

from treadle.core.messages import Assistant, File, Image, Message, Native, Request, ToolResult, ToolSpec, User
from treadle.core.text import clean
from treadle.lazy import regex
from treadle.providers.adjustments import Adjustment
from treadle.providers.bounds import LEAST_THINKING, Bounds
from treadle.providers.profiles import Profile, profile_of
from treadle.providers.reader import Json, Reader
from treadle.providers.settings import Settings

encode = msgspec.json.Encoder().encode

EMPTY = "(empty)"
"""Stands in for a text that is blank, where a protocol forbids that."""

THINKING_TOKENS = {"none": 0, "minimal": 1024, "low": 2048, "medium": 6144, "high": 15_000}
"""What `reasoning_effort` means to a model that takes a budget."""

UNSIGNED = "skip_thought_signature_validator"
"""Google's stand-in for the signature of a call that has none, or that another model made."""

_NOT_IN_A_NAME = regex(r"[^A-Za-z0-9_-]")


class Piece(Struct, gc=False):
    """One message, encoded. `later` is what must wait until all of the turn's results are through."""

    role: str
    items: list[Raw]
    later: list[Raw]
    image_tokens: int  # What its images count for, less their bytes.
    basis: Native | None  # A result is written to match its turn, and again if that changes.


class Transcript(Struct, frozen=True):
    """A request's messages, encoded. `joined` is all their items as one, for a protocol with a flat list."""

    rest: Sequence[Message]  # Without the first, which holds this.
    pieces: list[Piece]
    turn: Assistant
    joined: list[Raw]
    images: bool


_BLANK = Transcript([], [], Assistant(), [], False)


class Dialect:
    """One model's way of writing requests. It does no I/O."""

    reader: ClassVar[type[Reader]]
    flat = False  # Whether the protocol takes the items as one list.

    def __init__(self, name: str, service: str, settings: Settings) -> None:
        self.name = name
        self.model = name.partition(":")[2]
        self.service = service
        self.fields = dict(settings.fields)
        self._warned: set[str] = set()
        self.adopt(profile_of(service, self.model))
        self.bounds = Bounds(self.profile)

    def adopt(self, profile: Profile) -> None:
        """Write by this profile from now on. What was encoded by another is not reused."""
        self.profile = profile
        self._key = f"{self.name} at {self.service} by {hash(profile)}"
        self._last = f"last request of {self._key}"
        self._format: tuple[Json | None, Raw | None] = (None, None)
        self._sent_fields: dict[bool, Json] = {}

    def warn(self, text: str) -> None:
        """Say once what the model gets in place of what the user asked for."""
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"{self.name} {text}", stacklevel=2)

    def fields_for(self, request: Request) -> Json:
        """The settings that the model takes, under the protocol's names."""
        if (tools := bool(request.tools)) not in self._sent_fields:
            self._sent_fields[tools] = self.translate(self.profile.accepted(self.fields, tools, self.warn))
        return self._sent_fields[tools]

    def translate(self, fields: Json) -> Json:
        return fields

    def path(self, base: str, stream: bool) -> str:
        """Where requests go, given the path of the base URL."""
        raise NotImplementedError

    def headers(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    def body(self, request: Request, limit: int | None, stream: bool) -> Json:
        raise NotImplementedError

    def counting(self, base: str, body: Json) -> tuple[str, Json] | None:
        """Where the input tokens of a request are counted free of charge, and what to send there."""
        return None

    def adjustment(self, refusal: str, profile: Profile, request: Request) -> Adjustment | None:
        """What a refusal shows about the model, where only this protocol can act on it."""
        return None

    def user(self, message: User) -> list[Json]:
        raise NotImplementedError

    def assistant(self, message: Assistant) -> list[Json]:
        raise NotImplementedError

    def result(self, message: ToolResult, turn: Assistant) -> tuple[list[Json], list[Json]]:
        """The result's own items, and those that follow the turn's last result."""
        raise NotImplementedError

    def tool(self, spec: ToolSpec) -> Json:
        raise NotImplementedError

    def format(self, schema: Json) -> Json | None:
        """The protocol's way to demand this schema, if it can."""
        raise NotImplementedError

    def transcript(self, messages: Sequence[Message]) -> Transcript:
        """The first message keeps the last one that began with it, which the next mostly extends."""
        key, kept = self._key, messages[0].__dict__ if messages else {}
        last: Transcript = kept.get(self._last, _BLANK)
        if messages[1 : len(last.pieces)] != last.rest:
            last = _BLANK
        elif len(messages) == len(last.pieces):
            return last
        turn, pieces, items, images = last.turn, [*last.pieces], [*last.joined], last.images
        for message in messages[len(last.pieces) :]:
            if type(message) is Assistant:
                turn = message
            piece = message.__dict__.get(key)
            if piece is None or piece.basis is not turn.native:
                piece = message.__dict__[key] = self._piece(message, turn)
            pieces.append(piece)
            items += piece.items
            if piece.later or piece.image_tokens:
                images = True
        joined = [Raw(b",".join(items))] if items and self.flat else []
        kept[self._last] = last = Transcript(messages[1:], pieces, turn, joined, images)
        return last

    def _piece(self, message: Message, turn: Assistant) -> Piece:
        if message.role == "assistant":
            return Piece("assistant", _raw(self.assistant(message)), [], 0, turn.native)
        items, later = (self.user(message), []) if message.role == "user" else self.result(message, turn)
        if not message.images:
            return Piece(message.role, _raw(items), _raw(later) if later else [], 0, turn.native)
        tokens = sum(
            self.profile.image_tokens - len((inline(image) or ("", ""))[1]) for image in message.images
        )
        return Piece(message.role, _raw(items), _raw(later), tokens, turn.native)

    def tools(self, specs: Sequence[ToolSpec]) -> list[Raw]:
        return [spec.__dict__.get(self._key) or self._encode_tool(spec) for spec in specs]

    def _encode_tool(self, spec: ToolSpec) -> Raw:
        encoded = spec.__dict__[self._key] = Raw(encode(self.tool(spec)))
        return encoded

    def answer_format(self, schema: Json | None) -> Raw | None:
        """`format`, encoded and kept, since a run asks for the same schema at every step."""
        if schema is None or not self.profile.answer_schema:
            return None
        known, encoded = self._format
        if known is not schema:
            value = self.format(schema)
            encoded = None if value is None else Raw(encode(value))
            self._format = (schema, encoded)
        return encoded

    def own(self, message: Assistant) -> Any:
        """The message's native data, if this model made it."""
        return message.native.data if message.native and message.native.source == self.name else None

    def can_think(self, messages: Sequence[Message], limit: int | None) -> bool:
        """Whether Claude takes a thinking budget in this request. If not, the user is warned."""
        if limit and limit <= LEAST_THINKING:
            self.warn(f"cannot think within an output limit of {LEAST_THINKING:,} or less, so it does not.")
            return False
        signed = True  # Of the earliest reply so far.
        for message in reversed(messages):
            if isinstance(message, Assistant):
                if not message.tool_calls:
                    break
                signed = bool(self.own(message))
            elif not signed and isinstance(message, User):
                break
        if not signed:
            self.warn("cannot think amid calls that began without signed thinking, so it does not.")
        return signed

    def weave(self, message: Assistant) -> Iterator[tuple[str, Json, Any]]:
        """A turn in the order that the model wrote it: each part's kind, native fields and content.

        Text and calls come from the message, not from the layout, since a hook or the engine may have
        changed them.
        """
        layout = self.own(message) or ()
        text, calls = message.text, list(message.tool_calls)
        slots = sum(kind == "text" for kind, _, _ in layout)
        for kind, fields, size in layout:
            if kind == "block":
                yield kind, fields, None
            elif kind == "text":
                slots -= 1
                part, text = (text[:size], text[size:]) if slots else (text, "")
                if part:
                    yield kind, fields, part
            elif calls:
                if text and not slots:
                    yield "text", {}, text
                    text = ""
                yield kind, fields, calls.pop(0)
        if text:
            yield "text", {}, text
        for call in calls:
            yield "call", {}, call

    def takes(self, id: str) -> bool:
        """Whether the provider accepts this as a call's id."""
        return 0 < len(id) <= 64 and not _NOT_IN_A_NAME.search(id)

    def call_id(self, id: str) -> str:
        """`id` if the provider takes it, and otherwise a stand-in that is the same every time."""
        if self.takes(id):
            return id
        # Nine letters and digits suit every provider.
        return re.sub(r"\W", "", b64encode(sha256(id.encode(errors="replace")).digest()).decode())[:9]


def call_name(name: str) -> str:
    """A name that a model made up must not get the whole history refused."""
    plain = name.isascii() and name.isidentifier()
    return (name if plain else _NOT_IN_A_NAME.sub("_", name))[:64] or "_"


def said(message: User) -> str:
    """The user's text. It is empty only beside an image or a document."""
    return message.text if message.text.strip() else "" if media(message) else EMPTY


def media(message: User | ToolResult) -> list[Image | File]:
    """A message's images and documents. By now each document is a PDF that the model takes."""
    return [*message.images, *message.files]


def inline(image: Image | File) -> tuple[str, str] | None:
    """The media type and base64, unless the provider is to fetch the image."""
    if isinstance(image, File) or not image.url:
        return image.media_type, b64encode(image.data).decode()
    header, base64, data = image.url.partition(";base64,")
    return (header[5:], data) if base64 and header.startswith("data:") else None


def image_url(image: Image) -> str:
    return image.url or f"data:{image.media_type};base64,{b64encode(image.data).decode()}"


def file_fields(file: File) -> Json:
    """A PDF as both of OpenAI's protocols take it. They tell its type by its name."""
    name = clean(file.name) or "document"
    return {
        "filename": name if name.endswith(".pdf") else f"{name}.pdf",
        "file_data": f"data:{file.media_type};base64,{b64encode(file.data).decode()}",
    }


def _raw(items: list[Json]) -> list[Raw]:
    return [*map(Raw, map(encode, items))]
