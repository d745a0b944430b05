"""Checking a call's arguments before its tool runs."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from treadle.core.messages import ToolCall
from treadle.core.text import clip
from treadle.ports import Tool


def validated(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    """The function's arguments. Raises `ValueError` with what to fix."""
    if tool.validate:
        return tool.validate(arguments)
    import jsonschema  # Slow to import, and only tools without a signature need it.
    import referencing

    arguments = copy.deepcopy(arguments)  # A copy, as the history holds the original.
    kind = jsonschema.validators.validator_for(tool.parameters, jsonschema.Draft202012Validator)
    kind = jsonschema.validators.extend(kind, {"pattern": _pattern})  # type: ignore[no-untyped-call]
    validator = kind(tool.parameters, registry=referencing.Registry())  # An empty one fetches nothing.
    for name in {str(error.path[0]) for error in validator.iter_errors(arguments) if len(error.path) == 1}:
        if arguments[name] is None:
            del arguments[name]
        elif isinstance(arguments[name], str):  # Perhaps an object or a number, sent as its JSON.
            parsed = ToolCall.parse("", "", f'{{"value": {arguments[name]}}}')
            arguments[name] = parsed.arguments.get("value", arguments[name])
    errors = itertools.islice(validator.iter_errors(arguments), 10)
    if problems := [": ".join([*map(str, error.path), clip(error.message, 200)]) for error in errors]:
        raise ValueError("; ".join(problems))
    return arguments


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
