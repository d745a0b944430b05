"""A function's signature as a JSON Schema, and a model's arguments as that function's."""

from __future__ import annotations

import functools
import inspect
import json
import sys
import traceback
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any

import msgspec
import pydantic
from pydantic.fields import FieldInfo

from treadle.core.errors import ConfigError
from treadle.ports import Context
from treadle.tools.docstrings import describe
from treadle.validation.adapters import adapter_for, json_schema, problems
from treadle.validation.unions import Unions

_LEFT_OUT = object()  # The default of a TypedDict's optional key, which the function does not get.


class Signature:
    """A function's name, description and schema, and the validation of a model's arguments for it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        source, fixed = _origin(function)
        self.name: str = getattr(source, "__name__", type(source).__name__)
        try:
            found = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise self._undescribable("it is no function with a signature") from None
        free = [each for each in found if each.name not in fixed]
        if free and free[0].name == "self" and inspect.isfunction(function):
            free.pop(0)  # A decorated method, which is bound later.
        named = [each for each in free if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
        open_ended = next((each for each in free if each.kind is Parameter.VAR_KEYWORD), None)
        if free and not named and not open_ended:
            raise self._undescribable(f"a model cannot fill *{free[0].name}")
        if open_ended and (keys := self._unpacked(open_ended, source)) is not None:
            named, open_ended = [*named, *(each for each in keys if each.name not in fixed)], None
        hints = {each.name: self._hint(each, source) for each in named}
        self.context = tuple(
            name for name, hint in hints.items() if Context in (hint, *typing.get_args(hint))
        )
        self._reserved = {*self.context, *fixed}  # No model sets these, not even through **keywords.
        self.positional = [each.name for each in named if each.kind is Parameter.POSITIONAL_ONLY]
        # The fields are numbered, since a parameter may have a name that pydantic keeps for itself.
        self._fields = {f"p{at}": each for at, each in enumerate(named) if each.name not in self.context}
        self._names = {field: each.name for field, each in self._fields.items()}
        self._defaulted = {
            field: each
            for field, each in self._fields.items()
            if each.default is not Parameter.empty and not isinstance(each.default, FieldInfo)
        }
        self._keywords = self._keywords_of(open_ended, source) if open_ended else None
        self._build(hints, bool(open_ended))
        docstring = inspect.getdoc(source) or inspect.getdoc(type(source).__call__) or ""
        self._describe(hints, "" if docstring == type.__call__.__doc__ else docstring, bool(open_ended))

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments in their annotated types, defaults included. Raises `ValueError` with what to fix."""
        while True:
            encoded = msgspec.json.encode(arguments)
            try:
                model = self._validator.validate_json(encoded)
                extra = self._keywords.validate_json(self._extra(model)) if self._keywords else {}
                break
            except pydantic.ValidationError as error:
                arguments = msgspec.json.decode(encoded)  # A copy, as the history holds the original.
                if not sum(_repair(arguments, each["loc"]) for each in error.errors()):
                    raise ValueError(problems(error)) from None
        self._unions.check(encoded)
        values = {self._names[field]: value for field, value in model.__dict__.items()}
        for field, each in self._defaulted.items():  # The function's own default, not pydantic's copy of it.
            if field not in model.model_fields_set:
                values[each.name] = each.default
                if each.default is _LEFT_OUT:
                    del values[each.name]
        return extra | values

    def _extra(self, model: pydantic.BaseModel) -> bytes:
        given = {
            name: value for name, value in (model.model_extra or {}).items() if name not in self._reserved
        }
        return msgspec.json.encode(given)

    def _unpacked(self, parameter: Parameter, source: Any) -> list[Parameter] | None:
        """The keys of `**keywords: Unpack[SomeTypedDict]` as parameters, or `None` for another annotation."""
        with suppress(ConfigError, NameError, TypeError, ValueError):  # Then any keyword passes.
            hint = self._hint(parameter, source)
            # By name, since typing_extensions has an Unpack of its own on Python 3.11.
            if getattr(typing.get_origin(hint), "_name", "") == "Unpack":
                return _keys(typing.get_args(hint)[0], _locals(source))
        return None

    def _keywords_of(self, parameter: Parameter, source: Any) -> pydantic.TypeAdapter[dict[str, Any]]:
        """The check of `**keywords`. Any value passes where the annotation has no form in JSON."""
        with suppress(ConfigError):
            if _describable(hint := self._hint(parameter, source)):
                return adapter_for(dict[str, hint])  # type: ignore[valid-type]
        return pydantic.TypeAdapter(dict[str, Any])

    def _hint(self, parameter: Parameter, source: Any) -> Any:
        """One annotation at a time, so that a return type that exists only for type checkers does no harm."""
        if parameter.annotation is Parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
        module = getattr(source, "__globals__", None) or vars(sys.modules[source.__module__])
        try:
            return typing.get_type_hints(holder, module, _locals(source), include_extras=True)["hint"]
        except Exception as error:
            raise self._undescribable(f"the type of {parameter.name} does not resolve ({error})") from None

    def _build(self, hints: dict[str, Any], open_ended: bool) -> None:
        fields: dict[str, Any] = {}
        for field, each in self._fields.items():
            hint = Annotated[hints[each.name], pydantic.Field(alias=each.name)]  # type: ignore[name-defined, valid-type]
            fields[field] = hint if each.default is Parameter.empty else (hint, each.default)
        config = pydantic.ConfigDict(extra="allow" if open_ended else "forbid")
        try:
            adapter = adapter_for(__config__=config, **fields)
            self.parameters, self._validator = json_schema(adapter), adapter.validator
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, TypeError) as error:
            culprits = [name for name in hints if name not in self.context and not _describable(hints[name])]
            cause = f"JSON has no form for {culprits[0]}: {hints[culprits[0]]}" if culprits else str(error)
            raise self._undescribable(cause) from None
        self.parameters.pop("title", None)
        self._unions = Unions(adapter)

    def _describe(self, hints: dict[str, Any], docstring: str, open_ended: bool) -> None:
        self.description, entries = describe(docstring, {*hints, *self._reserved}, open_ended=open_ended)
        for name, schema in self.parameters["properties"].items():
            notes = [each for each in getattr(hints.get(name), "__metadata__", ()) if isinstance(each, str)]
            if description := " ".join(notes) or entries.get(name):
                schema.setdefault("description", description)

    def _undescribable(self, cause: str) -> ConfigError:
        return ConfigError(
            f"Cannot describe {self.name} as a tool: {cause}. Give it named parameters of types that JSON "
            "can hold, fix the others with functools.partial, or use Tool(...) with a schema of your own."
        )


def result_schema(function: Any) -> dict[str, Any] | None:
    """The JSON Schema of what a function says that it returns, if JSON has a form for that."""
    with suppress(Exception):
        source = _origin(function)[0]
        holder = SimpleNamespace(__annotations__={"hint": inspect.signature(function).return_annotation})
        module = getattr(source, "__globals__", None) or vars(sys.modules[source.__module__])
        if (hint := typing.get_type_hints(holder, module, _locals(source))["hint"]) is not Parameter.empty:
            return adapter_for(hint).json_schema(mode="serialization")
    return None


def _keys(typed_dict: Any, names: Mapping[str, Any]) -> list[Parameter]:
    keys = []
    for name, hint in typing.get_type_hints(typed_dict, localns=names or None, include_extras=True).items():
        # With postponed annotations, __required_keys__ does not see Required and NotRequired.
        required = name in getattr(typed_dict, "__required_keys__", ())
        if (marker := typing.get_origin(hint)) in (typing.Required, typing.NotRequired):
            required, hint = marker is typing.Required, typing.get_args(hint)[0]
        default = Parameter.empty if required else _LEFT_OUT
        keys.append(Parameter(name, Parameter.KEYWORD_ONLY, annotation=hint, default=default))
    return keys


def _origin(function: Any) -> tuple[Any, set[str]]:
    """The function under any partials and decorators, and the keywords that the partials fix."""
    fixed: set[str] = set()
    while isinstance(function := inspect.unwrap(function), functools.partial):
        fixed |= function.keywords.keys()
        function = function.func
    return function, fixed


def _locals(function: Any) -> Mapping[str, Any]:
    """The names around a nested function, where postponed annotations may point."""
    scope = getattr(function, "__qualname__", "").rpartition(".<locals>")[0]
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_qualname == scope)
    return dict(frame.f_locals) if scope and (frame := next(frames, None)) else {}


def _describable(hint: Any) -> bool:
    with suppress(Exception):
        return bool(adapter_for(hint).json_schema()) or True
    return False


def _repair(arguments: Any, location: tuple[int | str, ...]) -> bool:
    """Where validation failed, drop a null that means "left out", or decode JSON that came as a string."""
    for key in location:
        try:
            value = arguments[key]
        except (LookupError, TypeError):
            continue  # Not a key but the name of a union's branch.
        if value is None and isinstance(arguments, dict):
            del arguments[key]
            return True
        if isinstance(value, str):
            with suppress(ValueError, RecursionError):
                if isinstance(inner := json.loads(value), dict | list | None):
                    msgspec.json.encode(inner)
                    arguments[key] = inner
                    return True
            return False
        arguments = value
    return False
