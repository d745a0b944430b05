"""An answer of a given type, and pydantic's verdicts in words that a model can act on."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any, Generic, TypeVar

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from treadle.core.errors import ConfigError
from treadle.core.text import clip

T = TypeVar("T")

_FENCED = re.compile(r"^```[a-zA-Z]*[ \t\r]*\n(.*?)```", re.S | re.M)


class Output(Generic[T]):
    """Reads answers as `type`. `schema` is `None` for plain text."""

    def __init__(self, type: Any = str) -> None:
        self.type = type
        self.schema: dict[str, Any] | None = None
        if type is str:
            return
        try:
            self._adapter: pydantic.TypeAdapter[T] = pydantic.TypeAdapter(type)
            self.schema = json_schema(self._adapter)
        except pydantic.PydanticUserError:
            raise ConfigError(
                f"output_type={type!r} has no form in JSON. Use a dataclass, pydantic model or plain type."
            ) from None

    def read(self, text: str) -> tuple[str, T]:
        """The part of `text` that is the answer, and its value. Raises `ValueError` with what to fix."""
        if self.schema is None:
            return text, text  # type: ignore[return-value]
        text = text.strip()
        if text[:1] not in '{["' and (fenced := _FENCED.search(text)):
            text = fenced[1].strip()
        try:
            return self._validate(text)
        except ValueError:
            raise
        except Exception as error:  # pydantic lets any other error of a user's validator through.
            raise ValueError(f"it raised {type(error).__name__}: {error}") from None

    def _validate(self, text: str) -> tuple[str, T]:
        try:
            return text, self._adapter.validate_json(text)
        except pydantic.ValidationError as error:
            with suppress(pydantic.ValidationError):  # A choice or a date, without its quotes.
                return (quoted := json.dumps(text)), self._adapter.validate_json(quoted)
            raise ValueError(problems(error)) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Output, (self.type,)


class _Lean(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # A title repeats the name, and is paid for in every request.


def json_schema(adapter: pydantic.TypeAdapter[Any]) -> dict[str, Any]:
    return adapter.json_schema(schema_generator=_Lean)


def problems(error: pydantic.ValidationError) -> str:
    """Each wrong field, what it needs and what it got."""
    lines = []
    for each in error.errors()[:10]:
        where = ".".join(map(str, each["loc"]))
        got = "" if each["type"] == "missing" else f" (got {clip(repr(each['input']), 80)})"
        lines.append(f"{where}{': ' * bool(where)}{each['msg']}{got}")
    return "; ".join(lines)
