"""A conversation, and what goes to a model and comes back, in no provider's format."""

from __future__ import annotations

import json
import math
import mimetypes
from collections.abc import Container, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr

from treadle.core.errors import ConfigError
from treadle.core.text import clean
from treadle.core.usage import Usage

StopReason = Literal["end", "tool_calls", "length", "refusal", "pause"]
_STOP_REASONS = get_args(StopReason)

Outcome = Literal["returned", "partial", "failed", "invalid", "denied", "timed_out", "unknown", "not_run"]
Cause = Literal[
    "invalid_json", "invalid_arguments", "unknown_tool", "denied", "exception", "timeout", "unknown_outcome",
    "not_run", "too_deep", "agent_failed", "agent_limit",
]  # fmt: skip
_OUTCOMES: dict[Cause | None, Outcome] = {
    "invalid_json": "invalid",
    "invalid_arguments": "invalid",
    "unknown_tool": "invalid",
    "denied": "denied",
    "timeout": "timed_out",
    "unknown_outcome": "unknown",
    "not_run": "not_run",
    "agent_limit": "partial",
}

MAX_NESTING = 100
"""Arguments nested deeper than this count as malformed."""

_strict = msgspec.json.Decoder(dict[str, Any]).decode
_lenient = json.JSONDecoder(strict=False).decode  # Models do put raw line ends in strings.


class Image(Struct, frozen=True, omit_defaults=True):
    """A picture in a task or a tool's result: its bytes, or a `url` that the provider fetches."""

    data: bytes = b""
    media_type: str = "image/png"
    url: str | None = None

    @classmethod
    def open(cls, path: str | PathLike[str]) -> Image:
        """Read an image file."""
        media_type = mimetypes.guess_type(path)[0] or ""
        if not media_type.startswith("image/"):
            raise ConfigError(f"{path} is not named like an image. Use Image(data, media_type) instead.")
        return cls(Path(path).read_bytes(), media_type)

    def __repr__(self) -> str:
        return f"Image({self.url or f'{len(self.data)} bytes of {self.media_type}'})"


class File(Struct, frozen=True, omit_defaults=True, dict=True):
    """A document, such as a PDF, in a task or a tool's result."""

    data: bytes
    media_type: str
    name: str = ""

    @classmethod
    def open(cls, path: str | PathLike[str]) -> File:
        """Read a file, whose type is taken from its name."""
        if not (media_type := mimetypes.guess_type(path)[0]):
            raise ConfigError(
                f"The name of {path} does not tell its type. Use File(data, media_type) instead."
            )
        return cls(Path(path).read_bytes(), media_type, clean(Path(path).name))

    def __repr__(self) -> str:
        return f"File({self.name}{', ' * bool(self.name)}{len(self.data)} bytes of {self.media_type})"


class ToolCall(Struct, frozen=True, omit_defaults=True):
    """The model asks for a tool. `malformed` holds arguments that were no JSON object, as they came."""

    id: str
    name: str
    arguments: dict[str, Any] = {}
    malformed: str | None = None

    def replace(self, **changes: Any) -> ToolCall:
        """A copy with these fields changed."""
        return msgspec.structs.replace(self, **changes)

    @classmethod
    def parse(cls, id: str | None, name: str | None, arguments: object) -> ToolCall:
        """A call from whatever a model sent: an object, its JSON, that JSON quoted again, or nothing."""
        id, name = clean(id or ""), clean(name or "")
        if type(arguments) is str and arguments.count("{") + arguments.count("[") < MAX_NESTING:
            try:  # The usual case: what this parser accepts can be stored as it is.
                return cls(id, name, _strict(arguments))
            except ValueError:
                pass
        value = arguments
        try:
            for _ in range(2):
                if isinstance(value, str):
                    value = _lenient(value) if value.strip() else None
            if isinstance(value, dict) or value is None or value == []:
                return cls(id, name, storable(value or {}))
        except (ValueError, RecursionError):
            pass
        return cls(id, name, malformed=clean(arguments) if isinstance(arguments, str) else "(no JSON object)")


_decode_calls = msgspec.json.Decoder(list[ToolCall]).decode


def storable_calls(calls: Sequence[ToolCall]) -> list[ToolCall]:
    """The calls as they will read back from JSON, which most do as they are."""
    try:
        data = msgspec.json.encode(calls)
        if data.count(b"{") + data.count(b"[") < MAX_NESTING and (read := _decode_calls(data)) == calls:
            return read
    except (TypeError, ValueError, RecursionError):
        pass
    return [
        each if each.malformed is not None else each.parse(each.id, each.name, each.arguments)
        for each in calls
    ]


def with_unique_ids(calls: Sequence[ToolCall], taken: Container[str], hint: int) -> list[ToolCall]:
    """Replace empty and repeated ids, in the same way on every replay."""
    unique: dict[str, ToolCall] = {}
    for call in calls:
        while not call.id or call.id in taken or call.id in unique:
            call = call.replace(id=f"call_{(hint := hint + 1)}")
        unique[call.id] = call
    return [*unique.values()]


def storable(value: Any, depth: int = MAX_NESTING) -> Any:
    """`value` as it will read back from JSON, so that a resumed run sees what this one does."""
    if isinstance(value, str):
        return clean(value)
    if type(value) is int and value.bit_length() < 64:
        return value
    if depth == 0 or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError("nested too deeply, or a number that JSON lacks")
    if isinstance(value, dict):
        return {clean(str(key)): storable(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item, depth - 1) for item in value]
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=str))


class Native(Struct, frozen=True, omit_defaults=True):
    """A provider's own blocks (reasoning, signatures), kept verbatim for the model named by `source`.

    `refused` has the digests of the parts of the conversation that this model would not take.
    """

    source: str
    data: Any
    refused: tuple[str, ...] = ()


class _Message(Struct, frozen=True, omit_defaults=True, dict=True, tag_field="role"):
    # dict=True gives providers a place to keep a message's encoded bytes for as long as it lives.

    def __post_init__(self: Any) -> None:
        _normalise(self, "images", self.images)
        if self.images or self.files != []:
            _sort_attachments(self)

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return type(self)(**msgspec.structs.asdict(self) | changes)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, which `history=` reads back whole."""
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])


def _normalise(value: Any, name: str, items: Sequence[Any] | None) -> None:
    """Give a message or reply the form in which it reads back from a journal, so that the two are equal."""
    if (text := value.text) != "":
        force_setattr(value, "text", clean(text or ""))
    force_setattr(value, name, [*(items or ())])


def _sort_attachments(message: Any) -> None:
    """Put pictures in `images` and documents in `files`, whichever class they were given as."""
    images, files = [], []
    for part in (*message.images, *(message.files or ())):
        if getattr(part, "url", None) or part.media_type.startswith("image/"):
            images.append(Image(part.data, part.media_type) if isinstance(part, File) else part)
        elif isinstance(part, File) or part.media_type == "application/pdf":
            files.append(part if isinstance(part, File) else File(part.data, part.media_type))
        else:
            images.append(part)
    force_setattr(message, "images", images)
    force_setattr(message, "files", files)


class User(_Message, frozen=True, tag="user"):
    """What the user says, or what the loop says in their place."""

    role: ClassVar[Literal["user"]] = "user"
    text: str
    images: Sequence[Image] = []
    files: Sequence[File] = []


class Assistant(_Message, frozen=True, tag="assistant"):
    """What the model said, and the calls that it made."""

    role: ClassVar[Literal["assistant"]] = "assistant"
    text: str = ""
    tool_calls: Sequence[ToolCall] = []
    reasoning: str = ""
    native: Native | None = None

    def __post_init__(self) -> None:
        _normalise(self, "tool_calls", self.tool_calls)


class ToolResult(_Message, frozen=True, tag="tool"):
    """What came of one call. `cause` is set where the loop wrote the result in the tool's place.

    For an inner call, `is_json` says that the tool returned data, of which `text` is the JSON.
    """

    role: ClassVar[Literal["tool"]] = "tool"
    call_id: str
    text: str = ""
    is_error: bool = False
    name: str = ""
    images: Sequence[Image] = []
    files: Sequence[File] = []
    cause: Cause | None = None
    is_json: bool = False

    @property
    def outcome(self) -> Outcome:
        return _OUTCOMES.get(self.cause) or ("failed" if self.is_error else "returned")


Message = User | Assistant | ToolResult


class ToolSpec(Struct, frozen=True, dict=True):
    """A tool as the model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class Request(Struct, frozen=True):
    """One question to a model.

    `tool_choice` is `"auto"`, `"required"`, the name of the tool to call, or `"none"`, which keeps the tools
    but forbids calls. `max_tokens` overrides the model's own setting.
    `output_schema` is the JSON Schema of the answer. `purpose` is `"step"` for a turn of the conversation,
    and otherwise says what a hook is asking for, such as `"summary"`.
    """

    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    instructions: str = ""
    tool_choice: str = "auto"
    max_tokens: int | None = None
    output_schema: dict[str, Any] | None = None
    purpose: str = "step"

    def replace(self, **changes: Any) -> Request:
        """A copy with these fields changed."""
        return msgspec.structs.replace(self, **changes)


def amended(reply: Reply, name: str, value: object) -> Reply:
    """A copy with a field set to a value that is in its stored form already, so that it needs no checks."""
    copy: Reply = reply.__copy__()  # type: ignore[attr-defined]
    force_setattr(copy, name, value)
    return copy


class Reply(Struct, frozen=True, omit_defaults=True):
    """A model's whole reply. Zero `usage` means that the provider reported none.

    After `"pause"` the reply is sent back as it is, and the model goes on. `id` and `model` are the
    provider's own names for the reply and for the model that made it. The loop sets the other two:
    `estimated` if it had to fill in `usage`, and for hooks `request`, the `seq` of the attempt.
    """

    text: str = ""
    tool_calls: Sequence[ToolCall] = []
    usage: Usage = Usage()
    stop_reason: StopReason = "end"
    reasoning: str = ""
    native: Native | None = None
    id: str = ""
    model: str = ""
    estimated: bool = False
    request: int = 0

    def __post_init__(self) -> None:
        _normalise(self, "tool_calls", self.tool_calls)
        if self.reasoning != "":
            force_setattr(self, "reasoning", clean(self.reasoning or ""))
        if self.stop_reason not in _STOP_REASONS:
            raise ConfigError(f"stop_reason is one of {_STOP_REASONS}, not {self.stop_reason!r}.")
        if self.tool_calls and self.stop_reason == "end":
            force_setattr(self, "stop_reason", "tool_calls")

    @property
    def message(self) -> Assistant:
        """The reply as it joins the conversation."""
        return Assistant(self.text, self.tool_calls, self.reasoning, self.native)

    def replace(self, **changes: Any) -> Reply:
        """A copy with these fields changed."""
        return Reply(**msgspec.structs.asdict(self) | changes)
