"""Messages in the JSON of the GenAI conventions, short enough for a collector to take."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from treadle.core.messages import Assistant, Message, ToolResult
from treadle.core.text import clip
from treadle.runtime.keys import redact

LONGEST_TEXT, ALL_MESSAGES = 8_000, 32_000
"""Characters. Every step's span repeats the conversation, so only its latest messages are kept."""


def text(whole: str) -> str:
    return clip(redact(whole), LONGEST_TEXT)


def arguments(given: dict[str, Any]) -> str:
    return text(_json(given))


def instructions(given: str) -> str | None:
    return _json([{"type": "text", "content": text(given)}]) if given else None


def messages(given: Sequence[Message], **fields: str) -> str:
    kept: list[str] = []
    room = ALL_MESSAGES
    for message in reversed(given):
        kept.append(_json({"role": message.role, "parts": list(_parts(message)), **fields}))
        if (room := room - len(kept[-1])) <= 0:
            break
    return f"[{','.join(reversed(kept))}]"


def _parts(message: Message) -> Iterator[dict[str, Any]]:
    if isinstance(message, ToolResult):
        yield {"type": "tool_call_response", "id": message.call_id, "response": text(message.text)}
        return
    if isinstance(message, Assistant) and message.reasoning:
        yield {"type": "reasoning", "content": text(message.reasoning)}
    if message.text:
        yield {"type": "text", "content": text(message.text)}
    for call in message.tool_calls if isinstance(message, Assistant) else ():
        short = arguments(call.arguments)
        whole = short == _json(call.arguments)
        yield {
            "type": "tool_call",
            "id": call.id,
            "name": call.name,
            "arguments": call.arguments if whole else short,
        }


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
