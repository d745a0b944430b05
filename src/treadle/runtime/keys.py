"""Keeping keys out of results, errors and child processes."""

import os
import re

from treadle.lazy import regex

_SECRET_NAME = regex(
    r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)|^PGPASSWORD$|^TREADLE_JOURNAL$", re.I
)
_LOGIN = regex(r"://[^/@\s]*:[^/\s]+@")
_SHORTEST = 12  # Below this a key is a placeholder such as "ollama", and would match ordinary text.
_known: frozenset[str] = frozenset()


def remember(key: str) -> None:
    """From now on, `redact` hides this key."""
    global _known
    if len(key) >= _SHORTEST:
        _known |= {key}


def redact(text: str) -> str:
    for key in _known:
        text = text.replace(key, "[key]")
    return text


def child_environment() -> dict[str, str]:
    """This process's environment, less each variable that is named like a key, or holds one or a password."""
    return {
        name: value
        for name, value in os.environ.items()
        if not (_SECRET_NAME.search(name) or _LOGIN.search(value)) and redact(value) == value
    }
