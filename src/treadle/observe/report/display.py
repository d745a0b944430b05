"""Text, numbers and pictures in the form that a page shows."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from treadle.core.events import Stored, encode
from treadle.core.messages import Image
from treadle.core.text import clean, clip, plural
from treadle.runtime.keys import redact

TEXT_LIMITS, ALL_TEXT = (100_000, 20_000, 5_000, 2_000), 10_000_000
"""One text gets the first of these numbers of characters at which all of them fit."""
LARGEST_IMAGE, ALL_IMAGES = 2_000_000, 10_000_000

_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # Not SVG, which is markup.


class Room:
    """What one page can hold, so that it opens however large the run is."""

    def __init__(
        self, events: Sequence[Stored], limits: Sequence[int] = TEXT_LIMITS, in_all: int = ALL_TEXT
    ) -> None:
        sizes = [len(encode(event)) for event in events]
        fitting = (most for most in limits if sum(min(size, most) for size in sizes) <= in_all)
        self._characters = next(fitting, limits[-1])
        self._bytes = ALL_IMAGES

    def text(self, value: Any) -> str:
        text = redact(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2))
        gap = f"\n\n[… {len(text) - self._characters:,} characters left out here …]\n\n"
        return clip(text, self._characters, gap)

    def source(self, image: Image) -> str | None:
        """The image as a data URL, if it is one to show."""
        if image.media_type not in _PICTURES or not 0 < len(image.data) <= min(LARGEST_IMAGE, self._bytes):
            return None
        self._bytes -= len(image.data)
        return f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"


def visible(value: object) -> object:
    """Every value passes here on its way into a page: control characters become signs, and keys go."""
    return value if not isinstance(value, str) or hasattr(value, "__html__") else shown(value)


def shown(text: str) -> str:
    return _UNSEEN.sub(_sign, redact(clean(text)).replace("\r\n", "\n"))


def _sign(match: re.Match[str]) -> str:
    code = ord(match[0])
    return chr(0x2400 + code) if code < 0x20 else f"\\u{code:04x}"


def line(text: str, limit: int = 160) -> str:
    words = " ".join(redact(text).lstrip()[: 4 * limit].split())
    return words if len(words) <= limit else words[:limit].rstrip() + "…"


def dollars(usd: float) -> str:
    places = 2 if usd >= 1 or round(usd, 2) == round(usd, 7) else 4 if usd >= 0.0005 else 6
    return f"${usd:,.{places}f}"


def count(number: float) -> str:
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{round(number / size, 1 if number < 100 * size else 0):g}{unit}"
    return f"{number:.0f}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{round(seconds, 1):g} s"
    minutes, rest = divmod(round(seconds), 60)
    parts = [(minutes // 60, "h"), (minutes % 60, "min"), (rest if minutes < 60 else 0, "s")]
    return " ".join(f"{number} {unit}" for number, unit in parts if number)


def indented(text: str) -> str:
    """JSON with a line for each value, or else the text as it is."""
    try:
        return msgspec.json.format(text)
    except (ValueError, RecursionError):
        return text


def date(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%d %b %Y, %H:%M UTC")


FILTERS: dict[str, Callable[..., str]] = {
    "line": line,
    "dollars": dollars,
    "count": count,
    "duration": duration,
    "plural": plural,
    "date": date,
    "indented": indented,
    "clip": lambda text, limit: clip(redact(text), limit),
}
