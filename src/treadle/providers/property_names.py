"""Parameters whose names a provider refuses, renamed in a tool's schema and restored in its calls."""

from __future__ import annotations

import re
from typing import Any

from treadle.lazy import regex
from treadle.providers.schemas import Schema, named, resolve, rewrite

_UNFIT = regex(r"[^A-Za-z0-9_.-]")
_LONGEST = 64


def stand_ins(schema: Schema) -> dict[str, str]:
    """For each property name that does not match `[A-Za-z0-9_.-]{1,64}`, one that clashes with no other."""
    names: dict[str, None] = {}

    def collect(node: Schema) -> Schema:
        names.update(dict.fromkeys(named(node, "properties")))
        return node

    rewrite(schema, collect)
    found: dict[str, str] = {}
    for name in [name for name in names if not 0 < len(name) <= _LONGEST or _UNFIT.search(name)]:
        new = stem = _UNFIT.sub("_", name).strip("_")[: _LONGEST - 6] or "field"
        number = 1
        while new in names:
            new = f"{stem}_{(number := number + 1)}"
        names[new], found[name] = None, new
    return found


def renamed_schema(schema: Schema, names: dict[str, str]) -> Schema:
    def rename(node: Schema) -> Schema:
        if fields := named(node, "properties"):
            node["properties"] = {names.get(old, old): described(old, each) for old, each in fields.items()}
        if isinstance(node.get("required"), list):
            node["required"] = [names.get(str(old), old) for old in node["required"]]
        if isinstance(ref := node.get("$ref"), str):
            node["$ref"] = re.sub(r"(?<=/properties/)[^/]+", lambda old: names.get(old[0], old[0]), ref)
        return node

    def described(name: str, field: Any) -> Any:
        """Nothing of a name in another script is left in its stand-in."""
        if name.isascii() or not isinstance(field, dict):
            return field
        return field | {"description": f"{name}. {field.get('description', '')}".strip()}

    return rewrite(schema, rename)


def renamed_arguments(arguments: dict[str, Any], schema: Schema, names: dict[str, str]) -> dict[str, Any]:
    """Only keys that `schema` declares are renamed. Those of a free-form object are data."""

    def visit(value: Any, given: list[Any]) -> Any:
        if not isinstance(value, dict | list) or not (nodes := _alternatives(given, schema)):
            return value
        if isinstance(value, list):
            inner = [node.get(key) for node in nodes for key in ("items", "prefixItems", "additionalItems")]
            return [visit(item, inner) for item in value]
        result, fields = {}, [named(node, "properties") for node in nodes]
        for key, item in value.items():
            if declared := [each[key] for each in fields if key in each]:
                result[names.get(key, key)] = visit(item, declared)
            else:
                inner = [node.get("additionalProperties") for node in nodes]
                inner += [each for node in nodes for each in named(node, "patternProperties").values()]
                result[key] = visit(item, inner)
        return result

    return dict(visit(arguments, [schema]))


def _alternatives(given: list[Any], root: Schema) -> list[Schema]:
    """These subschemas, and all that they refer to or combine."""
    nodes, waiting, followed = [], [*given], set()
    while waiting:
        if isinstance(node := waiting.pop(), list):
            waiting += node
        elif isinstance(node, dict):
            nodes.append(node)
            waiting += [node.get(key) for key in ("anyOf", "oneOf", "allOf", "then", "else")]
            if isinstance(ref := node.get("$ref"), str) and ref not in followed:
                followed.add(ref)
                waiting.append(root if ref == "#" else resolve({"$ref": ref}, root))
    return nodes
