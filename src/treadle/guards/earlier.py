"""What the user said for earlier tasks, kept word for word beside a summary."""

from __future__ import annotations

import re
from collections.abc import Sequence

from treadle.core.text import byte_length, clip
from treadle.lazy import regex

_SENTENCE_END = regex(r"(?<=[.!?。])\s+|\n")
_RULE = regex(
    r"\b(never|always|must|only|avoid|not|no|without|keep|remember|prefer|from now on)\b|n['\u2019]t\b", re.I
)
_LONGEST = 400  # Characters of one sentence.


def quoted(texts: Sequence[str], room: int) -> str:
    """The messages as a list of up to `room` bytes. Short of room, sentences like rules come first."""
    lines = [f"- {text}" for text in dict.fromkeys(texts) if text.strip()]
    if sum(byte_length(line) + 1 for line in lines) > room:
        sentences = [(each.strip(), len(text)) for text in texts for each in _SENTENCE_END.split(text)]
        length = {f"- {clip(each, _LONGEST)}": whole for each, whole in sentences if each}
        kept = set()
        # A long message is mostly pasted material, so short ones come before it, the oldest first.
        for line in sorted(length, key=lambda line: (not _RULE.search(line), length[line] > 2 * _LONGEST)):
            if byte_length(line) < room:
                room -= byte_length(line) + 1
                kept.add(line)
        lines = [line for line in length if line in kept]
    return "\n".join(["Earlier, the user said:", *lines]) if lines else ""
