"""Reading a model's answer as a given type."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any, Generic, TypeVar

import pydantic

from treadle.core.errors import ConfigError
from treadle.validation import jsontext
from treadle.validation.adapters import adapter_for, json_schema, problems
from treadle.validation.unions import Unions

T = TypeVar("T")

MAX_CANDIDATES = 20
"""How many JSON values of one reply are validated, counted from its end."""


class Output(Generic[T]):
    """Reads answers as `type`. `schema` is `None` for plain text."""

    def __init__(self, type: Any = str) -> None:
        self.type = type
        self.schema: dict[str, Any] | None = None
        if type is str:
            return
        try:
            self._adapter: pydantic.TypeAdapter[T] = adapter_for(type)
            self.schema = json_schema(self._adapter)
        except pydantic.PydanticUserError:
            raise ConfigError(
                f"output_type={type!r} has no form in JSON. Use a dataclass, pydantic model or plain type."
            ) from None
        self._unions = Unions(self._adapter)
        self._options = _options(self.schema, self.schema.get("$defs", {}))

    def read(self, text: str) -> tuple[str, T]:
        """The part of `text` that is the answer, and its value. Raises `ValueError` with what to fix."""
        if self.schema is None:
            return text, text  # type: ignore[return-value]
        text = text.strip()
        if not jsontext.is_json(text):
            text = jsontext.without_thinking(text)
        if not jsontext.is_json(text):
            return self._from_prose(text)
        return self._validate(text) if self._resembles(text) else self._first_valid(text, json.dumps(text))

    def load(self, text: str) -> T:
        """The value of an answer that `read` has accepted, in this or an earlier version."""
        return text if self.schema is None else self._adapter.validate_json(text)  # type: ignore[return-value]

    def _from_prose(self, text: str) -> tuple[str, T]:
        found = [each for each in jsontext.values(text) if self._resembles(each.text)]
        if set_apart := [each.text for each in found if each.set_apart]:
            return self._only_valid(set_apart)

        readings = [json.dumps(text)]  # A choice, a date or a string, without its quotes.
        if block := jsontext.code_block(text):
            # Where any text is an answer, a code block in it is a part of that answer.
            keep_prose = not block.set_apart and any(map(_is_free_text, self._options))
            readings.insert(int(keep_prose), json.dumps(block.text))
            if jsontext.is_json(block.text):
                readings.insert(0, block.text)
        with suppress(ValueError):
            return self._first_valid(*readings)

        if found:
            return self._only_valid([each.text for each in found])
        return self._validate(block.text if block else text)

    def _resembles(self, text: str) -> bool:
        """Whether `text` is an object or array that was meant as this type, valid or not."""
        kind = {"{": "object", "[": "array"}.get(text[:1])
        for option in self._options:
            if kind and option.get("type", kind) == kind:
                fields = option.get("properties")
                if fields is None or not text.strip("{} \t\r\n") or any(f'"{n}"' in text for n in fields):
                    return True
        return False

    def _only_valid(self, candidates: list[str]) -> tuple[str, T]:
        """The last candidate, unless an earlier one is a different valid answer."""
        answer = self._validate(candidates[-1])
        for earlier in candidates[-MAX_CANDIDATES:-1]:
            try:
                self._validate(earlier)
            except ValueError:
                continue
            if json.loads(earlier) != json.loads(answer[0]):
                raise ValueError("it holds several JSON values, and only one is wanted")
        return answer

    def _first_valid(self, first: str, *others: str) -> tuple[str, T]:
        try:
            return self._validate(first)
        except ValueError:
            for other in others:
                with suppress(ValueError):
                    return self._validate(other)
            raise

    def _validate(self, text: str) -> tuple[str, T]:
        try:
            value = self._adapter.validate_json(text)
            self._unions.check(text)
        except pydantic.ValidationError as error:
            raise ValueError(problems(error)) from None
        except ValueError:
            raise
        except Exception as error:  # pydantic lets any other error of a user's validator through.
            raise ValueError(f"it raised {type(error).__name__}: {error}") from None
        return text, value

    def __reduce__(self) -> tuple[Any, ...]:
        return Output, (self.type,)


def _options(schema: dict[str, Any], definitions: dict[str, Any]) -> list[dict[str, Any]]:
    """The members of a union, or else the schema itself, with references followed."""
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return _options(definitions.get(name, {}), {k: v for k, v in definitions.items() if k != name})
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return [option for member in members for option in _options(member, definitions)]
    return [schema]


def _is_free_text(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "string" and not schema.keys() & {"enum", "const", "format"}
