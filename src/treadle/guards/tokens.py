"""How much of a window a text takes, with no tokenizer at hand."""

from __future__ import annotations

from treadle.core.text import byte_length, clip
from treadle.lazy import regex

BYTES = 4
"""To a token of prose. Numbers, hashes and tables have as few as 1.5."""

# About one match to a token: part of a word, two digits, a few signs, an indent, or one CJK character.
_PIECE = regex(
    r"[A-Z]?[a-z]{1,8}|[A-Z]{1,4}|[0-9]{1,2}|[!-/:-@\[-`{-~]{1,3}|\s{2,16}|[\x80-\u07ff]{1,3}|[^ ]"
)


def tokens(text: str) -> int:
    return max(byte_length(text) // BYTES, len(_PIECE.findall(text)))


def fits(text: str, limit: int) -> bool:
    """Whether a text has at most `limit` tokens. Most are settled by their length alone."""
    return byte_length(text) <= limit or (len(text) <= limit * BYTES and tokens(text) <= limit)


def shortened(text: str, limit: int, gap: str | None = None) -> str:
    """At most `limit` tokens: the start of a text, or its head and tail around `gap`."""
    length = min(len(text), limit * BYTES)
    while True:
        short = text[:length] if gap is None else clip(text, length, gap)
        if not length or (count := tokens(short)) <= limit:
            return short
        length = length * limit // (count + 4)
