"""Tool calls that a model writes into its text, where the server has not taken them out."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Container
from functools import cached_property

from treadle.core.messages import Request, ToolCall, ToolResult
from treadle.lazy import regex
from treadle.providers import call_formats
from treadle.providers.call_formats import TAGS, Schemas, any_of, plain_name, skip_between
from treadle.providers.quoting import MOST_QUOTES, announces_calls, in_code, introduces_a_quote

# A tag counts anywhere, JSON or Python at the start of a line or sentence, and words only at the very start.
_START = regex(rf"{any_of(*TAGS)}|(?P<bare>[\[{{](?:(?<![^\n].)|(?<=[.:!] .))|\A[act])")
_MAY_START = regex(r"[<\[{]")
_TAG_STARTS = frozenset(tag[:end] for tag in TAGS for end in range(1, len(tag)))
_HARMONY = ("to=functions.", "commentaryto=functions.", "assistantcommentaryto=functions.")
"""How a call of gpt-oss begins where the server drops special tokens."""
_LONGEST_TAG = max(map(len, TAGS))
_LOOK_AHEAD = 160  # Enough for the indentation, the first keys and the name of a bare call.
_INVENTED_RESULT = regex(r"<tool_response>|<tool_result>|\[TOOL_RESULTS\]|<\|start\|>functions|<\|channel\|>")
_SPELLING = regex(r"""\\++[nrt]?|[\s"']+""")
_ESCAPE = regex(r"\\u([0-9a-fA-F]{4})")


class TextCalls:
    """Finds the calls in one reply to `request`, and holds back from a stream what may be a call."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._rest = ""  # What may begin a call.
        self._before = ""  # The last characters that were let through.
        self._holding = False

    def feed(self, piece: str) -> str:
        """The part of a stream that is surely text. From a call's start on, all is left to `extract`."""
        if self._holding:
            return ""
        if self._before and not self._rest and not _MAY_START.search(piece):
            self._before = (self._before + piece)[-2:]
            return piece
        text, at = self._before + self._rest + piece, len(self._before)
        stop, self._holding = self._next_start(text, at, last=False)
        if not self._before and text[:stop].isspace() and stop < _LOOK_AHEAD:
            stop = 0  # Space before a call is no text.
        self._before, self._rest = text[max(0, stop - 2) : stop], text[stop:]
        return text[at:stop]

    def extract(self, text: str) -> tuple[str, list[ToolCall]]:
        """The text before the calls, and the calls. A reply that only quotes calls comes back whole."""
        at = 0
        if not _MAY_START.search(text):
            return text, []
        for _ in range(MOST_QUOTES):
            start, found = self._next_start(text, at, last=True)
            if not found:
                break
            lead, at = text[:start], start + 1
            if in_code(lead):
                continue
            calls, spans, end = self._read(text, start)
            if not calls:
                continue
            rest = text[end:] if lead.strip() else text[end:].strip().removeprefix(".")
            own_lines = "\n" in text[len(text[:end].rstrip()) : end] and not lead.rpartition("\n")[2].strip()
            alone = not rest or _INVENTED_RESULT.match(rest) or (own_lines and announces_calls(lead, rest))
            if not alone or introduces_a_quote(lead) or self._echoes(spans):
                break
            return lead if lead.strip() else "", calls
        return text, []

    @cached_property
    def _schemas(self) -> Schemas:
        return {spec.name: spec.parameters for spec in self._request.tools}

    @cached_property
    def _bare_starts(self) -> list[str]:
        """How a call with no tag around it begins, written without spaces."""
        objects = ['{"type":"function",', '{"function":{"name":', '{"tool_calls":[', '{"arguments":']
        if "name" not in ((self._request.output_schema or {}).get("properties") or ()):
            objects += [
                f'{{"name":"{space}{name}","{key}":'
                for name in self._schemas
                for space in ("", "functions.")
                for key in ("arguments", "parameters")
            ]
        lists = [f"[{start}" for start in objects] + [f"[{name}(" for name in self._schemas]
        return sorted([*objects, *lists, *_HARMONY])

    def _next_start(self, text: str, at: int, last: bool) -> tuple[int, bool]:
        """Where a call begins, and `True`. Or else `False`, and where one may yet begin as more comes."""
        for found in _START.finditer(text, at):
            if not found["bare"]:
                return found.start(), True
            ahead = text[found.start() : found.start() + _LOOK_AHEAD]
            seen, starts = "".join(ahead.split()), self._bare_starts
            place = bisect_left(starts, seen)
            if seen in starts[place : place + 1] or (place and seen.startswith(starts[place - 1])):
                return found.start(), True
            if not last and len(ahead) < _LOOK_AHEAD and "".join(starts[place : place + 1]).startswith(seen):
                return found.start(), False
        if not last:
            for found in _MAY_START.finditer(text, max(at, len(text) - _LONGEST_TAG)):
                if text[found.start() :] in _TAG_STARTS:
                    return found.start(), False
        return len(text), False

    def _read(self, text: str, start: int) -> tuple[list[ToolCall], set[str], int]:
        """The calls that follow each other from `start`, their texts, and the position after them."""
        tagged = text.startswith(TAGS, start)
        calls: list[ToolCall] = []
        spans: set[str] = set()
        at, broken = skip_between(text, end := start), False
        while at < len(text):
            wrapped = (tagged and not calls) or any(tag in text[end:at] for tag in call_formats.WRAPPERS)
            if calls and not (wrapped or text.startswith(("{", "[", *TAGS), at)):
                break
            found = call_formats.read(text, at, self._schemas)
            if found is None and (wrapped or not calls) and (tagged or _is_unfinished(text, at)):
                if broken:  # A failure to read may cost a pass over the text, so one ends the reading.
                    return calls, spans, len(text)
                found, broken = call_formats.read_broken(text, at, self._schemas), True
            if found is None:
                break
            made = [
                ToolCall.parse("", offered_name(name, self._schemas), arguments)
                for name, arguments in found[0]
            ]
            if not tagged and any(call.name not in self._schemas for call in made):
                break
            if sound := [call for call in made if call.malformed is None]:  # The others never run.
                written = text[at : found[1]]
                # GLM's call without arguments is only a name, which any result may hold.
                spans.add(f"<tool_call>{written}" if written.strip().isidentifier() else written)
                spans.update(spelling for call in sound for spelling in _as_json(call))
            calls += made
            at = skip_between(text, end := found[1])
        return calls, spans, at

    def _echoes(self, spans: set[str]) -> bool:
        """Whether the model repeats a call from a tool's result, which anyone may have written."""
        results = (each.text for each in self._request.messages if isinstance(each, ToolResult))
        known = _squeezed("\0".join(results)) if spans else ""
        return any(_squeezed(span) in known for span in spans)


def offered_name(name: str, offered: Container[str]) -> str:
    """The offered tool that a name with a model's own markup in it stands for, or else the name."""
    return plain if name not in offered and (plain := plain_name(name)) in offered else name


def _as_json(call: ToolCall) -> list[str]:
    """The usual spellings of a call, by which it is known again though the model changed its form."""
    arguments = json.dumps(call.arguments)
    return [f"name:{call.name},{key}:{arguments}" for key in ("arguments", "parameters")]


def _squeezed(text: str) -> str:
    """`text` without what differs between two spellings of it: space, quotes and JSON's escapes."""
    text = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text)
    return _SPELLING.sub("", text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _is_unfinished(text: str, at: int) -> bool:
    """Whether an object begins here that is no valid JSON, and has no prose after it."""
    if not text.startswith("{", at):
        return False
    try:
        call_formats.raw_decode(text, at)
    except (ValueError, RecursionError):
        return "\n\n" not in text[at:].rstrip()
    return False
