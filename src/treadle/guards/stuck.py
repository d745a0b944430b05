"""Noticing a run that brings no news."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from treadle.events import CallEnded, CallRequested, Event, Limited, Replied, Said
from treadle.ports import ConfigError, Context, Hook, Say, Stop, ToolCall, ToolResult

SAME_ERRORS = 5
"""After one tool has given the same error so often, that error is no news even with new arguments."""

_canonical = msgspec.json.Encoder(order="sorted").encode


@dataclass(frozen=True, kw_only=True)
class Stuck(Hook):
    """Warns the model after `warn` steps in a row without news, and closes the run after `stop`.

    A step has no news if each of its calls was made before with the same result, apart from the times and
    ids in a failure. After any news, such as an edit, each earlier call may be made once more: the steps
    count only when a call comes round again. A step that calls a `polling` tool always counts as news.
    """

    nonblocking = True
    warn: int = 2
    stop: int = 3
    enabled: bool = True

    def __post_init__(self) -> None:
        if not all(isinstance(steps, int) and steps > 0 for steps in (self.warn, self.stop)):
            raise ConfigError(
                "warn and stop are numbers of steps, 1 or more. To switch off: Stuck(enabled=False)."
            )

    async def turn(self, context: Context) -> Say | Stop | None:
        if not self.enabled or context.answer is not None:
            return None
        stale = rechecks = 0
        for step in reversed(context.fold(_News).stale):
            if any(name in context.tools and context.tools[name].polling for name in step.tools):
                break
            stale, rechecks = (stale + rechecks + 1, 0) if step.loops else (stale, rechecks + 1)
        if not stale:
            return None
        # The rechecks before the loop showed itself count too, but never so that the warning is skipped.
        stale += min(rechecks, self.warn - 1)
        if stale >= self.stop:
            return Stop("stuck")
        if stale == self.warn:
            return Say(
                f"Your last {stale} steps repeated earlier calls and brought nothing new. "
                "Try a different approach, or answer with what you have."
            )
        return None


class _StaleStep(NamedTuple):
    tools: set[str]
    loops: bool  # False for a recheck: something new has happened since each of its calls was last made.


class _News:
    """`stale` has each step since the last one with news."""

    def __init__(self) -> None:
        self._open: dict[str, ToolCall] = {}
        self._ended: list[tuple[ToolCall, ToolResult]] = []
        self._inner: set[str] = set()  # The tools that this step's scripts called.
        self._step = self._last_news = 0
        self._forget()

    def _forget(self) -> None:
        self.stale: list[_StaleStep] = []
        # Most calls are made once, so a result is read only when its call is made again.
        self._first: dict[int, tuple[ToolResult, int] | None] = {}
        self._last_seen: dict[tuple[int, int], int] = {}  # The step, by call and fingerprint of the result.
        self._errors: defaultdict[str, _Errors] = defaultdict(_Errors)

    def apply(self, event: Event) -> None:
        if type(event) is CallEnded:
            if call := self._open.pop(event.result.call_id, None):
                self._ended.append((call, event.result))
                if not self._open:
                    self._end_step()
        elif type(event) is Replied:
            self._open, self._ended = {call.id: call for call in event.reply.tool_calls}, []
            self._inner = set()
        elif type(event) is CallRequested:
            self._inner.add(event.call.name)
        elif type(event) is Limited:
            self.stale = []
        elif type(event) is Said and event.by == "user":
            self._forget()

    def _end_step(self) -> None:
        self._step += 1
        news, loops = False, True
        for call, result in self._ended:
            seen = self._see(call, result)
            if self._errors[call.name].is_outage(result) and not seen:
                continue
            news |= not seen
            loops &= seen >= self._last_news
        if news:
            self.stale, self._last_news = [], self._step
        else:
            self.stale.append(_StaleStep({call.name for call, _ in self._ended} | self._inner, loops))

    def _see(self, call: ToolCall, result: ToolResult) -> int:
        """Note a result, and return the last step in which this call had the same one, or 0."""
        key = hash((call.name, _canonical(call.arguments), call.malformed))
        if key not in self._first:
            self._first[key] = result, self._step
            return 0
        if first := self._first[key]:
            self._last_seen[key, _fingerprint(first[0])], self._first[key] = first[1], None
        outcome = key, _fingerprint(result)
        seen, self._last_seen[outcome] = self._last_seen.get(outcome, 0), self._step
        return seen


class _Errors:
    """The errors that one tool has given, whatever the arguments, since it last returned something new."""

    def __init__(self) -> None:
        self._returned: str | None = None
        self._unread: list[ToolResult] = []
        self._counts: Counter[int] = Counter()

    def is_outage(self, result: ToolResult) -> bool:
        """Add a result, and say whether it is an error that has come so often that the tool must be down."""
        if not (result.is_error or result.text[:7].lower().startswith(_ERROR_WORDS)):
            if result.text != self._returned:
                self._returned = result.text
                self._unread.clear()
                self._counts.clear()
            return False
        self._unread.append(result)
        if len(self._unread) <= SAME_ERRORS and not self._counts:
            return False
        prints = [*map(_fingerprint, self._unread)]
        self._counts.update(prints)
        self._unread.clear()
        return self._counts[prints[-1]] > SAME_ERRORS and not _found_nothing(result.text)


_compiled = functools.cache(functools.partial(re.compile, flags=re.VERBOSE | re.IGNORECASE | re.ASCII))

_ERROR_WORDS = "error", "failed", "invalid"  # Many tools return their errors, and do not raise them.
_VERDICT = r"fail | error | invalid | exception | traceback | timed\ out | passed"
_FOUND_NOTHING = r"""
    ^\W*+ (exit(ed)? \ (with\ )? ((code|status):?\ )? 1 \W*+)? $        # As grep ends.
  | (?<!command\ ) not\ ?found | \b(nothing|none|404|empty)\b | (not|n't)\ (find|exist|match|in\b)
  | \b(no|0|zero)\ (\w++\ ){0,2}? (such|match|result|hit|record|entr|item|row|file|document|data\b|found)
"""
# Each repetition is bounded, or possessive from the start of a word, so that matching takes linear time.
_NOISE = r"""
    (?<![a-z\d]) (?:
        (request|req|trace|span|correlation|transaction|ray|job|run|session) [ _-]? id
            ["':=\# ]{1,4} [\w.:/=+-]{1,100}
      | (request|req|ref|reference|pid|process|thread|port|seed|attempt|retry|retry[ _-]after|time|timestamp
          |ts|took|elapsed|duration|latency) (_[a-z]{1,7})? ["':=\#_ -]{1,4} [a-z_-]{0,40} \d [\w.:-]{0,100}
      | \d{4}-\d\d-\d\d [T ] \d\d:\d\d (:\d\d ([.,]\d{1,9})?)?          # Timestamps.
      | (?<![:.]) \d\d?:\d\d:\d\d ([.,]\d{1,9})? | at\ \d\d?:\d\d (:\d\d ([.,]\d{1,9})?)?
      | (?<!\.) 1[6-9]\d{8} (\d{3}|\.\d{1,9})? \b                       # Unix time.
      | (\d{1,9} (\.\d{1,20})? \ ?                                      # Durations.
            ((milli)?sec(ond)?s? | min(ute)?s? | [nuµm]?s | [mh](?=\ ?\d)) \ ?){1,3} \b
      | [\da-f]{8} (-[\da-f]{4}){3} -[\da-f]{12}                        # UUIDs.
      | (?=\d{0,63}[a-f]) (?=[a-f]{0,63}\d) [\da-f]{8,64} \b            # Other ids.
      | (?=\d{0,63}[a-z]) (?=([a-z]{0,20}\d){3}) [a-z\d]{16,64} \b
      | 0x[\da-f]{6,16} | \d{1,3}(\.\d{1,3}){3} (:\d{1,5})? | localhost:\d{1,5}
      | tmp[a-z\d_]{8}\b | tmp\.[a-z\d]{10}\b | pytest-\d{1,9}          # Temporary folders.
    )
"""
_ENDS = 8_000
"""A long result is read closely for about so many characters at each end."""


def _fingerprint(result: ToolResult) -> int:
    """The same for results that a person would call the same."""
    text, rest = result.text, _canonical(msgspec.structs.replace(result, call_id="", text=""))
    # Elsewhere a time or an id may be the very thing that was asked for.
    if not (result.is_error or _compiled(_VERDICT).search(text[:_ENDS] + text[-_ENDS:])):
        return hash((text, rest))
    mask = functools.partial(_compiled(_NOISE).sub, "")
    if len(text) <= 4 * _ENDS:
        return hash((mask(text), rest))
    # Cut again after masking, since a duration with one more digit moves the first cut.
    head, tail = mask(text[: 2 * _ENDS])[: _ENDS // 2], mask(text[-2 * _ENDS :])[-_ENDS // 2 :]
    return hash((head, tail, text.encode().translate(None, b"0123456789abcdef"), rest))


def _found_nothing(error: str) -> bool:
    """Whether an error is a search's way to say that nothing matched. That rules something out."""
    return len(error) <= 300 and _compiled(_FOUND_NOTHING).search(error) is not None
