"""What the model may write, and how that reads as a reply.

With tools it writes `{"tool": <a real name>, "arguments": <that tool's schema>}` or `{"answer": ...}`, with
no free whitespace. Without tools it writes the answer bare.
"""

import json
import re
import uuid
from typing import Any

from treadle.core.messages import Reply, Request, ToolCall
from treadle.core.text import clean

_ANSWER = '{"answer": '
_CALL = re.compile(r'\{"tool": "([^"]*)", "arguments": (.*)', re.DOTALL)
# The whole characters at the start of a JSON string. Half of a surrogate pair waits for what follows it.
_STRING = re.compile(r'"((?:[^"\\]|\\[^u]|\\u(?![dD][89abAB]..(?:\\u?.{0,3})?$)[0-9a-fA-F]{4})*+)')
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")

# `lenient` skips the keywords that a grammar cannot express. The loop still validates against them.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}

_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}


def grammar(request: Request, *, force_tool: bool, exact: bool = True) -> dict[str, Any] | None:
    """The JSON Schema of the model's next turn, or `None` for free text.

    Without `exact`, arguments and typed answers may be any JSON, for schemas that the runtime rejects.
    """
    definitions: dict[str, Any] = {}

    def embed(schema: dict[str, Any], otherwise: dict[str, Any]) -> dict[str, Any]:
        name = f"s{len(definitions)}"
        # Closing each part of an intersection would leave no value that fits them all.
        close = '"allOf"' not in json.dumps(schema)
        definitions[name] = _moved(schema, f"#/$defs/{name}", close) if exact else otherwise
        return {"$ref": f"#/$defs/{name}"}

    if not request.tools:
        if request.output_schema is None:
            return None
        choices = [embed(request.output_schema, {})]
    else:
        first_step = not any(message.role == "assistant" for message in request.messages)
        choice = request.tool_choice
        choices = [
            _object(
                tool={"const": tool.name},
                arguments=embed({"type": "object"} | tool.parameters, {"type": "object"}),
            )
            for tool in (request.tools if choice != "none" else ())
        ]
        if choice == "none" or (choice == "auto" and not (force_tool and first_step)):
            typed = request.output_schema
            choices.append(_object(answer={"type": "string"} if typed is None else embed(typed, {})))
    return {"x-guidance": _OPTIONS, "anyOf": choices, "$defs": definitions}


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def _moved(schema: Any, root: str, close: bool) -> Any:
    """`schema` as it must read at `root` of a larger one. With `close`, objects get no invented keys."""
    if isinstance(schema, list):
        return [_moved(item, root, close) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved: dict[str, Any] = {}
    for key, value in schema.items():
        if key in ("$id", "$schema") or (key == "pattern" and _NOT_REGULAR.search(value)):
            continue
        if key == "$ref" and value.startswith("#"):
            value = root + value[1:]
        elif key in _SCHEMA_MAPS:
            value = {name: _moved(item, root, close) for name, item in value.items()}
        elif key in _SCHEMAS:
            value = _moved(value, root, close)
        moved["anyOf" if key == "oneOf" else key] = value
    if close and "properties" in moved and not moved.keys() & {"anyOf", "$ref"}:
        moved.setdefault("additionalProperties", False)
    return moved


def answer(request: Request, written: str) -> str:
    """The answer's text in what is written so far. More writing only ever extends it."""
    if not request.tools:
        return written
    if not written.startswith(_ANSWER):
        return ""
    value = written.removeprefix(_ANSWER)
    if request.output_schema is not None:
        return value.removesuffix("}")  # That brace may be the envelope's.
    match = _STRING.match(value)
    return clean(json.loads(f'"{match[1]}"', strict=False)) if match else ""


def parse(request: Request, written: str, *, cut: bool) -> Reply:
    """The reply in what was written. `cut` says that the writing was stopped at a limit."""
    if request.tools:
        try:
            json.loads(written, strict=False)
            cut = False  # All that the limit took was the end-of-turn token.
        except (ValueError, RecursionError):
            cut = True
    calls = []
    if request.tools and (call := _CALL.match(written)):
        arguments = call[2] if cut else call[2].removesuffix("}")
        calls.append(ToolCall.parse(f"call_{uuid.uuid4().hex[:12]}", call[1], arguments))
    return Reply(answer(request, written), calls, stop_reason="length" if cut else "end")
