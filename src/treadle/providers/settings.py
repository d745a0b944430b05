"""A model's settings, checked once."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from treadle.core.errors import ConfigError

LIMIT_NAMES = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")


class Settings:
    """What treadle acts on itself, and in `fields` whatever else goes into each request."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        fields = dict(given)
        self.headers = _mapping(fields, "extra_headers") | _mapping(fields, "headers")
        for name, value in self.headers.items():
            if not (isinstance(name, str) and isinstance(value, str) and (name + value).isprintable()):
                raise ConfigError(f"The header {name!r} must be one line of text.")
        self.timeout: float | None = fields.pop("timeout", None)
        if self.timeout is not None and not (
            isinstance(self.timeout, int | float) and 0 < self.timeout < math.inf
        ):
            raise ConfigError(f"timeout is a number of seconds above 0, not {self.timeout!r}.")
        self.retries = (
            _whole(fields, "retries", 0) if "retries" in fields else _whole(fields, "max_retries", 0)
        )
        self.stream: bool | None = fields.pop("stream", None)
        extra = _mapping(fields, "extra_body")
        fields |= extra
        # Under any of its names the output limit must be known here, or a ceiling could not lower it.
        self.limit_name = next((name for name in LIMIT_NAMES if fields.get(name) is not None), None)
        self.max_tokens = next(filter(None, [_whole(fields, name, 1) for name in LIMIT_NAMES]), None)
        for name in ("n", "candidate_count", "candidateCount"):
            if fields.get(name) not in (None, 1):
                raise ConfigError(f"{name} would pay for replies that are never read. Leave it out.")
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        try:
            self.fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(fields))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"A model's settings are sent as JSON, and one cannot be: {error}.") from None


def _mapping(fields: dict[str, Any], name: str) -> dict[str, Any]:
    value = fields.pop(name, None) or {}
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a dict, not a {type(value).__name__}.")
    return dict(value)


def _whole(fields: dict[str, Any], name: str, least: int) -> int | None:
    value = fields.pop(name, None)
    if value is not None and (not isinstance(value, int) or value < least):
        raise ConfigError(f"{name} must be a whole number of {least} or more, not {value!r}.")
    return value


def merge(body: dict[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """`body` with `fields` laid over it: objects merge, lists join, and `None` removes a field."""
    merged = dict(body)
    for name, value in fields.items():
        old = merged.get(name)
        if value is None:
            merged.pop(name, None)
        elif isinstance(old, dict) and isinstance(value, dict):
            merged[name] = merge(old, value)
        elif isinstance(old, list) and isinstance(value, list):
            merged[name] = old + [item for item in value if item not in old]
        else:
            merged[name] = value
    return merged
