"""How today's request differs from a recorded one, for a person to read."""

from __future__ import annotations

import difflib
import json
import zlib
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from treadle.core.messages import Assistant, Message, Request
from treadle.core.text import clean, clip
from treadle.core.wording import signature
from treadle.engine.attempt import fingerprint
from treadle.testing.recording import Exchange

WIDTH = 200


def difference(turn: Exchange, request: Request, view: Sequence[Message], version_1: bool) -> str:
    """A diff, or nothing if the two are the same. `view` is today's conversation before any hook."""
    then, now = turn.request, request.replace(instructions=clean(request.instructions))
    if turn.event.digest:  # Of messages that a hook wrote, the log holds only a fingerprint.
        now = now.replace(messages=view)
    if version_1:  # It ended a tool's description at the docstring's first section.
        earlier = {spec.name: spec.description for spec in then.tools}
        tools = [
            replace(spec, description=short)
            if spec.description.startswith(short := earlier.get(spec.name, "\0"))
            else spec
            for spec in now.tools
        ]
        now = now.replace(tools=tools)
    if then.purpose == now.purpose != "step":
        now = now.replace(instructions=then.instructions, tools=then.tools)
    if _essence(then) != _essence(now):
        diff = difflib.unified_diff([*_lines(then)], [*_lines(now)], "recorded", "today", lineterm="", n=2)
        return clip("\n".join(diff), 6_000, "\n…\n") or "Only an id, an error flag or reasoning has changed."
    if turn.event.digest and turn.event.digest != fingerprint(request):
        return f"The hooks write other messages than they did then. Today's request ends:\n{ending(request)}"
    return ""


def ending(request: Request) -> str:
    return clip("\n".join(_lines(Request(request.messages[-1:]))), 2_000, "\n…\n")


def _essence(request: Request) -> tuple[object, ...]:
    tools = [(spec.name, spec.description, _schema(spec.parameters)) for spec in request.tools]
    return request.purpose, request.instructions, tools, list(request.messages)


def _schema(parameters: object) -> str:
    """As text, since a schema that has been through a file has lists where it had tuples."""
    return json.dumps(parameters, indent=1, sort_keys=True, default=str)


def _lines(request: Request) -> Iterator[str]:
    parts = [
        ("purpose", request.purpose * (request.purpose != "step")),
        ("instructions", request.instructions),
    ]
    for spec in request.tools:
        parts.append((f"tool {spec.name}", f"{spec.description}\n{_schema(spec.parameters)}"))
    for message in request.messages:
        parts.append((f"result of {message.name}" if message.role == "tool" else message.role, message.text))
        if isinstance(message, Assistant):
            parts += [("call", signature(call, 10_000)) for call in message.tool_calls]
        else:
            parts += [("image", f"{image!r}, CRC {zlib.crc32(image.data):08x}") for image in message.images]
            parts += [("file", f"{file!r}, CRC {zlib.crc32(file.data):08x}") for file in message.files]
    for label, text in parts:
        for line in text.split("\n") if text else ():
            yield from (f"{label}: {line[at : at + WIDTH]}" for at in range(0, len(line) or 1, WIDTH))
