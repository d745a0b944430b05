"""A Chat Completions request, rewritten for a chat template that is strict about roles or knows no tools."""

from __future__ import annotations

import re
from collections.abc import Sequence

from treadle.core.messages import Request, ToolResult, ToolSpec
from treadle.lazy import regex
from treadle.providers import schemas
from treadle.providers.adjustments import Adjustment
from treadle.providers.dialect import EMPTY, encode
from treadle.providers.profiles import Profile
from treadle.providers.reader import Json

BRIDGE: Json = {"role": "assistant", "content": "Noted."}
"""Stands between a result and a user's message, where one may not follow the other."""

_ORDER = regex(
    r"\b(roles?|messages?|turns?|user|assistant)\b[^.]{0,60}\balternat(e|ing)\b|\balternat(e|ing|ion)\b[^.]{0,40}"
    r"\b(roles?|user|turns)\b|(successive|consecutive) \W?(user|assistant|messages|roles|turns)"
    r"|role \W?\w+\W? after role|(user|assistant)\W? (role |message )?(cannot|can't|must not) follow"
    r"|must (start|begin) with (a |the )?\W?user|first message must be (from |a |the )*\W?user",
    re.I,
)
_NO_TOOLS = regex(
    r"(not|n't) support (tools|tool (use|call)|function call)(?!\w* (with|and|in) )"
    r"|tool(s| use| call\w*) (is|are) not supported(?! (with|in|when) )"
    r"|requires --jinja|requires --enable-auto-tool-choice|requires --tool-call-parser"
    r"|only (\w+,? ){1,4}roles are supported|(unknown|unsupported|invalid) role\W+tool",
    re.I,
)
_HOW_TO_CALL = (
    "You can call these tools:\n{tools}\n\nTo call a tool, reply with only this, once for each call:\n"
    '<tool_call>\n{{"name": "the name", "arguments": {{...}}}}\n</tool_call>\n'
    "Each result comes back in a <tool_response>. When you need no more tools, give your answer."
)


def adjustment(refusal: str, profile: Profile, request: Request) -> Adjustment | None:
    """What a template's refusal shows about it."""
    disordered = _ORDER.search(refusal)
    if disordered and not profile.alternating_roles:
        return Adjustment({"alternating_roles": True}, "Messages are joined so that the roles alternate.")
    results = any(isinstance(message, ToolResult) for message in request.messages)
    # A template that still finds the order wrong counts a result as a turn, as Gemma's does.
    if profile.takes_tools and (
        (disordered and results) or (_NO_TOOLS.search(refusal) and (request.tools or results))
    ):
        return Adjustment({"takes_tools": False}, "Tools, calls and results are now sent as text.")
    return None


def alternating(messages: list[Json]) -> list[Json]:
    """User and assistant in turn, for a template that passes over calls and results when it counts."""
    ordered: list[Json] = []
    for message in messages:
        role, last = message["role"], ordered[-1]["role"] if ordered else "system"
        if role == last and role in ("user", "assistant"):
            earlier = ordered.pop()
            message = earlier | message | {"content": _joined(earlier.get("content"), message.get("content"))}
        elif (last, role) == ("tool", "user"):
            ordered.append(BRIDGE)
        elif (last, role) == ("system", "assistant"):
            ordered.append({"role": "user", "content": EMPTY})
        ordered.append(message)
    return ordered


def tools_as_text(messages: list[Json], tools: Sequence[ToolSpec]) -> list[Json]:
    """The tools in the instructions, and calls and results in the form that most open models have seen."""
    plain: list[Json] = []
    if tools:
        listed = "\n".join(
            encode({"name": t.name, "description": t.description, "parameters": t.parameters}).decode()
            for t in tools
        )
        plain.append({"role": "system", "content": _HOW_TO_CALL.format(tools=listed)})
    for message in messages:
        role, content = message["role"], message.get("content")
        if role == "system" and plain:
            content = _joined(content, plain.pop()["content"])
        elif role == "tool":  # A result must not be able to end its tag and go on as the user.
            quoted = re.sub(r"(?i)<(?=\s*/\s*tool_response)", "&lt;", str(content))
            role, content = "user", f"<tool_response>\n{quoted}\n</tool_response>"
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            written = f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
            content = _joined(content, written)
        plain.append({"role": role, "content": content})
    return plain


def forced_call(request: Request) -> Json | None:
    """A schema that only a call fits, for a server that can hold a reply to a schema but not force a call."""
    if "name" in ((request.output_schema or {}).get("properties") or ()):
        return None  # Such a call would be read as the answer.
    options = [
        {
            "type": "object",
            "properties": {"name": {"enum": [spec.name]}, "arguments": schemas.inlined(spec.parameters)},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for spec in request.tools
        if request.tool_choice in ("required", spec.name)
    ]
    return {"anyOf": options} if options and b'"$ref"' not in encode(options) else None


def _joined(*contents: str | list[Json] | None) -> str | list[Json]:
    given = [content for content in contents if content]
    if all(isinstance(content, str) for content in given):
        return "\n\n".join(map(str, given))
    lists = [[{"type": "text", "text": each}] if isinstance(each, str) else each for each in given]
    return [part for parts in lists for part in parts]
