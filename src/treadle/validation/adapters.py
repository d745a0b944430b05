"""Describing and checking a type with pydantic, for an answer or a tool's arguments."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from treadle.core.text import clip

Location = tuple[str | int, ...]


def adapter_for(type: Any = None, **model: Any) -> pydantic.TypeAdapter[Any]:
    """A validator for `type`, or for the model that `pydantic.create_model` makes of the keywords."""
    token = _building.set(True)
    try:
        if sys.version_info < (3, 12):
            from pydantic._internal import _generate_schema

            vars(_generate_schema)["_SUPPORTS_TYPEDDICT"] = _WhileBuilding()
        return pydantic.TypeAdapter(pydantic.create_model("Arguments", **model) if model else type)
    finally:
        _building.reset(token)


_building = ContextVar("building", default=False)


class _WhileBuilding:
    """Makes pydantic take `typing.TypedDict` on Python 3.11, only inside `adapter_for`.

    pydantic refuses it there because it cannot find validators on the class's bases, and has no public
    switch. Fields, inherited ones included, are all found.
    """

    def __bool__(self) -> bool:
        return _building.get()


class _WithoutTitles(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title repeats the name, and is paid for in every request.


def json_schema(adapter: pydantic.TypeAdapter[Any]) -> dict[str, Any]:
    return adapter.json_schema(schema_generator=_WithoutTitles)


def problems(error: pydantic.ValidationError, prefix: Location = ()) -> str:
    """Each wrong field, what it needs and what it got."""
    lines = []
    for each in error.errors()[:10]:
        got = "" if each["type"] == "missing" else f" (got {clip(repr(each['input']), 80)})"
        lines.append(located((*prefix, *each["loc"]), f"{each['msg']}{got}"))
    return "; ".join(lines)


def located(location: Location, message: str) -> str:
    return f"{'.'.join(map(str, location))}: {message}" if location else message
