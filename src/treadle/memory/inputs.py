"""Checks on what people, models and scope functions hand in."""

import json
from uuid import UUID

from treadle.core.errors import ConfigError
from treadle.core.text import clean

MAX_NAME = 256
MAX_TEXT = 1_000_000
MAX_QUERY = 2_000
"""More of a query than this is not read."""


def checked_text(what: str, text: object, limit: int = MAX_TEXT) -> str:
    if not isinstance(text, str):
        raise ConfigError(f"{what} must be a string, not {type(text).__name__}.")
    if len(text) > limit:
        raise ConfigError(
            f"{what} may have up to {limit:,} characters, not {len(text):,}. Shorten or split it."
        )
    if not text.strip():
        raise ConfigError(f"{what} must not be blank.")
    return text


def checked_key(key: object) -> str:
    return checked_text("A key", key, MAX_NAME)


def checked_value(value: object) -> str:
    """The value's JSON."""
    try:
        return checked_text("A fact", json.dumps(value, ensure_ascii=False))
    except ConfigError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"A fact must be text or fit in JSON: {error}.") from None


def checked_scope(scope: object) -> str:
    """Ids count as their text. Nothing else does: a stray `None` must not become a scope that all share."""
    name = checked_text("A scope", str(scope) if type(scope) in (int, UUID) else scope, MAX_NAME)
    if clean(name) != name:  # It is recorded in the run's log, where two such names would become one.
        raise ConfigError(f"The scope {name!a} holds surrogates. Use valid Unicode.")
    return name


def checked_count(what: str, count: object, least: int = 0) -> int:
    if not isinstance(count, int) or isinstance(count, bool) or count < least:
        raise ConfigError(f"{what} must be a whole number, {least} or more, not {count!r}.")
    return min(count, 2**62)
