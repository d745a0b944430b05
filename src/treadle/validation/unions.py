"""Checking that an object in a union is valid as the member that it was meant to be.

pydantic ignores unknown keys. So in `Flight | NoFlightFound`, a `Flight` with one wrong field passes as a
`NoFlightFound` if that has no required fields. The member that was meant is the one with most of the keys.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import pydantic
from pydantic_core import SchemaValidator, core_schema

from treadle.core.text import clip
from treadle.validation.adapters import Location, located, problems

Node = dict[str, Any]
"""A part of pydantic's core schema."""

_WRAPPERS = ("definitions", "default", "nullable", "model", "dataclass", "function-after")
_OBJECTS = ("model-fields", "dataclass-args", "typed-dict")
_ARRAYS = ("list", "set", "frozenset", "tuple")
_OPEN = ("dict", "any", "function-before", "function-wrap", "function-plain")
"""Members that may use any key, so that no key says which member was meant."""


class _Member(NamedTuple):
    node: Node
    fields: dict[str, Node]
    required: set[str]
    open: bool


class Unions:
    """The unions of objects in a type, at any depth."""

    def __init__(self, adapter: pydantic.TypeAdapter[Any]) -> None:
        self._root: Node = dict(adapter.core_schema)
        self._definitions = {each["ref"]: each for each in self._root.get("definitions", ())}
        self._validators: dict[int, SchemaValidator] = {}
        self._needed = self._has_union(self._root)

    def check(self, text: str | bytes) -> None:
        """Given JSON that pydantic accepted, raises `ValueError` if it did so as the wrong member."""
        if self._needed:
            self._visit(self._root, json.loads(text), ())

    def _has_union(self, part: Any) -> bool:
        if isinstance(part, dict):
            if part.get("type") == "union" and sum(bool(self._member(c)) for c in self._choices(part)) > 1:
                return True
            part = [value for key, value in part.items() if key != "default" or _is_node(value)]
        return isinstance(part, list | tuple) and any(map(self._has_union, part))

    def _visit(self, node: Node, value: Any, location: Location) -> None:
        if not isinstance(value, dict | list):
            return
        inner = self._unwrapped(node)
        children: list[tuple[Any, Node | None]] = []
        if inner["type"] in ("union", "tagged-union"):
            if meant := self._meant(self._choices(inner), value, location):
                self._visit(meant, value, location)
        elif isinstance(value, list):
            items = inner.get("items_schema")
            if isinstance(items, list):  # A tuple, whose last type may repeat.
                children = [(at, items[min(at, len(items) - 1)]) for at in range(len(value)) if items]
            else:
                children = [(at, items) for at in range(len(value))]
        else:
            fields = member.fields if (member := self._member(node)) else {}
            children = [(key, fields.get(key) or inner.get("values_schema")) for key in value]
        for key, child in children:
            if child:
                self._visit(child, value[key], (*location, key))

    def _meant(self, choices: list[Node], value: Any, location: Location) -> Node | None:
        """The member that `value` was meant to be, if that is clear. Raises if it is not valid as that."""
        if isinstance(value, list):
            arrays = [each for each in choices if self._unwrapped(each)["type"] in _ARRAYS]
            return arrays[0] if len(arrays) == 1 else None
        members = [member for each in choices if (member := self._member(each))]
        if len(members) < 2 or any(member.open for member in members):
            return members[0].node if len(members) == 1 else None
        members = [each for each in members if not self._tagged_otherwise(each, members, value)] or members
        most = max(len(each.fields.keys() & value) for each in members)
        if value and not most:
            known = " or ".join(", ".join(each.fields) or "none" for each in members)
            raise ValueError(located(location, f"unknown keys {clip(', '.join(value), 80)} (use {known})"))
        best = [each for each in members if len(each.fields.keys() & value) == most]
        others = [each for each in members if len(each.fields.keys() & value) < most]
        fallbacks = [each for each in others if each.required <= value.keys()]
        if any(each.required - best[0].fields.keys() for each in fallbacks):
            return None  # The value has a key that only such a member requires, so it may be meant.
        if fallbacks:
            errors = [self._error(each.node, value) for each in best]
            if errors[0] and all(errors):
                raise ValueError(problems(errors[0], location))
        return best[0].node if len(best) == 1 else None

    def _tagged_otherwise(self, member: _Member, members: list[_Member], value: dict[str, Any]) -> bool:
        """Whether a `Literal` field, such as `kind`, rules this member out and names another."""

        def allows(each: _Member, key: str) -> bool | None:
            field = self._unwrapped(each.fields[key]) if key in each.fields else {}
            return value[key] in field["expected"] if "expected" in field else None

        return any(
            allows(member, key) is False and any(allows(each, key) for each in members)
            for key in member.fields.keys() & value
        )

    def _error(self, node: Node, value: Any) -> pydantic.ValidationError | None:
        if id(node) not in self._validators:
            whole = core_schema.definitions_schema(node, [*self._definitions.values()])
            self._validators[id(node)] = SchemaValidator(whole)
        try:
            self._validators[id(node)].validate_json(json.dumps(value))
        except pydantic.ValidationError as error:
            return error
        return None

    def _choices(self, union: Node) -> list[Node]:
        choices = union["choices"].values() if union["type"] == "tagged-union" else union["choices"]
        return [each[0] if isinstance(each, tuple) else each for each in choices]  # A tuple adds a label.

    def _layers(self, node: Node) -> list[Node]:
        """`node`, and what it wraps or refers to, down to the one that takes the JSON."""
        layers = [node]
        while node["type"] in (*_WRAPPERS, "definition-ref"):
            node = node.get("schema") or self._definitions.get(node["schema_ref"], {"type": "any"})
            layers.append(node)
        return layers

    def _unwrapped(self, node: Node) -> Node:
        return self._layers(node)[-1]

    def _member(self, node: Node) -> _Member | None:
        """How `node` takes an object, or `None` if it takes none."""
        layers = self._layers(node)
        inner = layers[-1]
        if inner["type"] not in _OBJECTS:
            return _Member(node, {}, set(), open=True) if inner["type"] in _OPEN else None
        config: Node = next((each["config"] for each in reversed(layers) if "config" in each), {})
        declared = inner["fields"]
        if isinstance(declared, list):
            declared = {field["name"]: field for field in declared}
        fields: dict[str, Node] = {}
        required = set()
        for name, field in declared.items():
            alias = field.get("validation_alias", name)
            paths = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
            keys = [path[0] for path in paths] + [name] * bool(config.get("validate_by_name"))
            nested = any(len(path) > 1 for path in paths)
            fields |= dict.fromkeys(keys, {"type": "any"} if nested else field["schema"])
            if field.get("required", True) and field["schema"]["type"] != "default" and len({*keys}) == 1:
                required.add(keys[0])
        extra = inner.get("extra_behavior") or config.get("extra_fields_behavior")
        return _Member(node, fields, required, open=extra == "allow")


def _is_node(value: object) -> bool:
    """Tells a field that is named `default` from a field's default value."""
    return isinstance(value, dict) and "type" in value and "schema" in value
