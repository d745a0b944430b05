"""Finding JSON in a reply that also holds prose, code fences or thinking. All of it takes linear time."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pydantic_core

from treadle.lazy import regex

_TAG_NAME = "(?:think|thinking|thought|reasoning)"
_OPENING_TAG = rf"<{_TAG_NAME}>|\[THINK\]|◁think▷"
_CLOSING_TAG = rf"</{_TAG_NAME}>|\[/THINK\]|◁/think▷"
_ANY_TAG = f"(?:{_OPENING_TAG}|{_CLOSING_TAG})"
_QUOTED_TAG = rf"""(?<=["'`]){_ANY_TAG}(?:["']|`(?!`))|(?<=\w ){_ANY_TAG}(?: [a-z]|[.,])"""
_TAG = regex(f"(?!{_QUOTED_TAG})(?:(?P<opening>{_OPENING_TAG})|{_CLOSING_TAG})")
_FENCE = r"^[ \t]*+(?:```|~~~)"

# A bracket starts a value only if JSON could follow, so "{name}" and "[0, 1)" in prose start none.
_START = regex(r"""\{(?=\s*+(?:["'}]|\w++\s*+:|/[/*]))|\[(?=(?:[-+\d\s.,eE]|true|false|null)*+[\[\]{"])""")
_NUMBERS_SO_FAR = regex(r"\s*+\[[-+\w\s.,]*+")
_TOKEN = regex(
    rf'"(?:[^"\\\n]|\\.)*+"?|(?P<open>[\[{{])|(?P<close>[\]}}])|(?P<end>{_FENCE}|{_CLOSING_TAG})', re.M
)
_BEGINS_LINE = regex(r"(?:[\n:：]|```\w*)[ \t*`]*\Z")
_ENDS_LINE = regex(r"[ \t\r.。*`]*+(?:\n|\Z)")
_ENDS_REPLY = regex(r"[\s.。*`]*+\Z")
_PUNCTUATION = regex(r"\[[\d\s,]*+\]|\{\s*+\}")  # A citation, a check box or a placeholder.
_BLOCK_START = regex(r"^[ \t]*+(`{3,}+|~{3,}+)[\w+-]*+[ \t\r]*+\n", re.M)


class Passage(NamedTuple):
    """A part of a reply. `set_apart` is false if it is only mentioned in the prose around it."""

    text: str
    set_apart: bool


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def without_thinking(text: str) -> str:
    """`text` less the think blocks that a provider left in it. A tag inside a JSON string is data."""
    if not _TAG.search(text):
        return text
    if (first := _TAG.match(text)) and first["opening"]:  # A draft in there may leave a string open.
        closing = next((tag for tag in _TAG.finditer(text) if not tag["opening"]), None)
        if closing is None:
            raise ValueError("it ends inside its thinking")
        text = text[closing.end() :]

    spans = (span for span in _spans(text) if is_json(text[slice(*span)]))
    kept: list[str] = []
    start = end = position = 0
    opened: int | None = None
    for tag in _TAG.finditer(text):
        while end <= tag.start():
            start, end = next(spans, (len(text), len(text)))
        if start <= tag.start():
            continue
        if tag["opening"]:
            opened = tag.start() if opened is None else opened
            continue
        if opened is None:  # Some chat templates put the opening tag in the prompt.
            kept.clear()
        else:
            kept.append(text[position:opened])
        position, opened = tag.end(), None
    return "".join([*kept, text[position:]]).strip()


def partial(text: str) -> Any:
    """The object or array that `text` has begun, with what it holds so far; or `None`."""
    try:
        text = without_thinking(text)
        bare = [(0, len(text))] if _NUMBERS_SO_FAR.fullmatch(text) else []
        start, end = max(bare or _spans(text), key=lambda span: span[1] - span[0])
        value = pydantic_core.from_json(text[start:end], allow_partial="trailing-strings")
        json.dumps(value, allow_nan=False)  # That parser reads NaN and 1e999, which JSON cannot hold.
    except ValueError:
        return None
    return value


def values(text: str) -> Iterator[Passage]:
    """The outermost objects and arrays. A broken one comes whole, so that no part of it passes for all."""
    for start, end in _spans(text):
        value = text[start:end]
        before = "\n" + text[max(start - 40, 0) : start]
        alone = bool(_BEGINS_LINE.search(before) and _ENDS_LINE.match(text, end))
        if alone or not _PUNCTUATION.fullmatch(value):
            yield Passage(value, alone or start == 0 or bool(_ENDS_REPLY.match(text, end)))


def code_block(text: str) -> Passage | None:
    """What the first fence holds, closed or not. It is `set_apart` if the reply holds nothing else."""
    if not (opening := _BLOCK_START.search(text)):
        return None
    mark = opening[1][0]
    closing = re.compile(rf"(?<!{mark}){mark}{{{len(opening[1])},}}+[ \t\r]*+$", re.M)
    found = closing.search(text, opening.end())
    end, after = found.span() if found else (len(text), len(text))
    return Passage(text[opening.end() : end].strip(), opening.start() == 0 and after == len(text))


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """From each opening bracket to its match, or else to the next fence or closing tag."""
    end = 0
    while start := _START.search(text, end):
        depth, end = 0, len(text)
        for token in _TOKEN.finditer(text, start.start()):
            depth += (token.lastgroup == "open") - (token.lastgroup == "close")
            if token.lastgroup == "end" or not depth:
                end = token.start() if depth else token.end()
                break
        yield start.start(), end
