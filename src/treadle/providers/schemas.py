"""JSON Schemas rewritten into what providers accept. Calls and answers are checked against the originals."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

TOO_OLD = re.compile(r"gpt-3|gpt-4(-|$)|gpt-4o-2024-05|chatgpt|o1-(mini|preview)")
"""OpenAI's models that refuse a schema for the answer."""

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_COMBINED = ("allOf", "anyOf", "oneOf")
_MAX_DEPTH, _MAX_NODES, _MAX_UNIONS = 10, 500, 16  # Within both OpenAI's and Anthropic's limits.


def for_tool(schema: Schema) -> Schema:
    """A plain object at the root, and `items` on every array."""
    return _rewrite(_object_root(schema), _portable)


def for_gemini(schema: Schema) -> Schema:
    """Also no `const`, and nothing beside a `$ref` but its description and default."""
    return _rewrite(schema, _gemini)


def closed(schema: Schema) -> Schema | None:
    """The shape of an answer as strict decoding needs it, or `None` if that would rule out valid answers.

    Every object is closed and all its fields are required. Bounds and formats are left to validation.
    """
    nodes = unions = 0

    def close(node: Any, depth: int) -> Schema:
        nonlocal nodes, unions
        nodes += 1
        if not isinstance(node, dict) or depth > _MAX_DEPTH or nodes > _MAX_NODES:
            raise LookupError
        node = _resolve(node, schema)
        kept = {key: node[key] for key in ("type", "description", "enum") if key in node}
        if "const" in node:
            kept["enum"] = [node["const"]]
        if options := node.get("anyOf") or node.get("oneOf"):
            unions += 1
            return kept | {"anyOf": [close(option, depth + 1) for option in options]}
        if "object" in node["type"]:
            if node.get("additionalProperties") or node.get("patternProperties"):
                raise LookupError
            fields = {name: close(field, depth + 1) for name, field in node["properties"].items()}
            kept |= {"properties": fields, "required": list(fields), "additionalProperties": False}
        if "array" in node["type"]:
            kept["items"] = close(None if "prefixItems" in node else node["items"], depth + 1)
        return kept

    try:
        result = close(schema, 0)
    except LookupError:  # Something is open-ended: any value, any keys, a tuple, or recursion.
        return None
    return (
        result
        if result.get("type") == "object" and not result.get("anyOf") and unions <= _MAX_UNIONS
        else None
    )


def _resolve(node: Schema, root: Schema) -> Schema:
    """`node` with what its `$ref` points to laid under it."""
    target: Any = root
    if not str(node.get("$ref")).startswith("#/"):
        return node
    for step in node["$ref"][2:].split("/"):
        target = target.get(step) if isinstance(target, dict) else None
    return target | {k: v for k, v in node.items() if k != "$ref"} if isinstance(target, dict) else node


def _object_root(schema: Schema) -> Schema:
    root = dict(_resolve(schema, schema))
    fields, required = dict(root.get("properties") or {}), list(root.pop("required", None) or ())
    for keyword in _COMBINED:
        for branch in root.pop(keyword, ()):
            branch = _resolve(branch, schema) if isinstance(branch, dict) else {}
            for name, field in (branch.get("properties") or {}).items():
                known = fields.setdefault(name, field)
                if known != field and keyword != "allOf":
                    fields[name] = {"anyOf": [known, field]}
            if keyword == "allOf":
                required += [name for name in branch.get("required", ()) if name not in required]
    root = {key: value for key, value in root.items() if key not in ("enum", "not")}
    return root | {"type": "object", "properties": fields} | ({"required": required} if required else {})


def _rewrite(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Apply `change` to a copy of each subschema. Defaults, enums and the names of fields are data."""

    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return [visit(item) for item in node]
        return _rewrite(node, change) if isinstance(node, dict) else node

    copy = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: visit(item) for name, item in value.items()}
        elif key in _NESTED:
            copy[key] = visit(value)
    return change(copy)


def _portable(node: Schema) -> Schema:
    node.pop("$schema", None)
    if "array" in (node.get("type") or ()):
        node.setdefault("items", {})
    return node


def _gemini(node: Schema) -> Schema:
    node.pop("$schema", None)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "$ref" in node:
        node = {key: value for key, value in node.items() if key not in ("title", "examples", "deprecated")}
        if node.keys() - {"$ref", "description", "default"}:
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return node
