"""Checking a call's arguments against a JSON Schema."""

from __future__ import annotations

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from treadle.core.messages import ToolCall
from treadle.core.text import clip

if TYPE_CHECKING:
    from jsonschema import ValidationError

MAX_PASSES = 10
"""How many times JSON may be encoded inside JSON."""

Repairs = dict[tuple[str | int, ...], Any]
"""New values by their path in the arguments."""
_REMOVE = object()
_BY_NAME = ("properties", "$defs", "definitions")
_NO_SCHEMA = ("default", "examples", "const", "enum", *_BY_NAME)


def checked_against(schema: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with slips of form put right. Raises `ValueError` with what to fix."""
    import jsonschema  # Slow to import, and only tools without a signature need it.
    import referencing

    arguments = copy.deepcopy(arguments)  # A copy, as the history holds the original.
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    if kind is jsonschema.Draft202012Validator and _has_old_tuple(schema):
        kind = jsonschema.Draft201909Validator
    validator = _with_patterns(kind)(schema, registry=referencing.Registry())  # An empty one fetches nothing.
    errors = [*validator.iter_errors(arguments)]
    for _ in range(MAX_PASSES):
        if not (repairs := {path: new for error in errors for path, new in _repairs(error).items()}):
            break
        for (*parents, key), new in repairs.items():
            holder: Any = arguments
            for parent in parents:
                holder = holder[parent]
            if new is _REMOVE:
                del holder[key]
            else:
                holder[key] = new
        errors = [*validator.iter_errors(arguments)]
    if errors:
        raise ValueError("; ".join(": ".join([*map(str, e.path), clip(e.message, 200)]) for e in errors[:10]))
    return arguments


def _has_old_tuple(node: Any) -> bool:
    """Whether `items` is a list anywhere. Many schemas have this form of older drafts, and name no draft."""
    if isinstance(node, list):
        return any(map(_has_old_tuple, node))
    if not isinstance(node, dict):
        return False
    inner = [value for key, value in node.items() if key not in _NO_SCHEMA]
    inner += [value for key in _BY_NAME if isinstance(node.get(key), dict) for value in node[key].values()]
    return isinstance(node.get("items"), list) or any(map(_has_old_tuple, inner))


def _repairs(error: ValidationError) -> Repairs:
    """What may correct an error: dropping a null that means "left out", or decoding a string of JSON."""
    path, value = tuple(error.absolute_path), error.instance
    if "propertyNames" in error.absolute_schema_path:  # The error is about a key, not the value at `path`.
        return {}
    if value is None and path and isinstance(path[-1], str):
        return {path: _REMOVE}
    if error.context:  # anyOf or oneOf. Repairs for one branch could spoil the value for another.
        branches = defaultdict(list)
        for each in error.context:
            branches[tuple(each.relative_schema_path)[:1]].append(_repairs(each))
        complete = (found for found in branches.values() if all(found))
        return {path: new for each in min(complete, key=len, default=[]) for path, new in each.items()}
    if isinstance(value, str) and path and error.validator in ("type", "enum", "const"):
        parsed = ToolCall.parse("", "", f'{{"value": {value}}}').arguments
        if parsed.keys() == {"value"}:
            return {path: parsed["value"]}
    return {}


@functools.cache
def _with_patterns(kind: Any) -> Any:
    import jsonschema

    return jsonschema.validators.extend(kind, {"pattern": _pattern})  # type: ignore[no-untyped-call]


def _pattern(validator: object, pattern: str, value: object, schema: object) -> Iterator[Exception]:
    from jsonschema import ValidationError

    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _matches(pattern: str, text: str) -> bool:
    """pydantic's engine takes linear time and knows Unicode classes. Only `re` can look around."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(text)
    except SchemaError:
        return re.search(pattern, text) is not None
