"""Noticing a run that brings no news."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import msgspec

from treadle.core.errors import ConfigError
from treadle.core.events import CallEnded, Limited, Replied, Said, Stored
from treadle.core.messages import ToolCall, ToolResult
from treadle.core.state import USER
from treadle.engine.context import Context
from treadle.ports import Hook, Say, Stop

SAME_ERRORS = 5
"""After so many in a row from one tool, the same error is no news even with new arguments."""

_canonical = msgspec.json.Encoder(order="sorted").encode


@dataclass(frozen=True, kw_only=True)
class Stuck(Hook):
    """Warns the model after `warn` steps in a row without news, and closes the run after `stop`.

    A step has no news if each of its calls was made before with the same result, or failed before and
    failed again. That also catches cycles. A step that calls a `polling` tool always counts as news.
    """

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
        stale = 0
        for names in reversed(context.fold(_News).stale):
            if any(name in context.tools and context.tools[name].polling for name in names):
                break
            stale += 1
        if stale >= self.stop:
            return Stop("stuck")
        if stale == self.warn:
            return Say(
                f"Your last {stale} steps repeated earlier calls and brought nothing new. "
                "Try a different approach, or answer with what you have."
            )
        return None


class _News:
    """`stale` has the tool names of each step since the last one with news."""

    def __init__(self) -> None:
        self.stale: list[set[str]] = []
        self._seen: set[int] = set()
        self._errors: dict[str, Counter[int]] = {}
        self._calls: dict[str, ToolCall] = {}
        self._results: list[ToolResult] = []

    def apply(self, event: Stored) -> None:
        if type(event) is Replied:
            self._calls, self._results = {call.id: call for call in event.reply.tool_calls}, []
        elif type(event) is CallEnded:
            self._results.append(event.result)
            if len(self._results) == len(self._calls):
                self._end_step()
        elif type(event) is Limited:
            self.stale = []
        elif type(event) is Said and event.by == USER:
            self.stale, self._seen, self._errors = [], set(), {}

    def _end_step(self) -> None:
        keys, news = set(), False
        for result in self._results:
            call = self._calls[result.call_id]
            outcome = None if result.is_error else (result.text, *result.images)
            keys.add(key := hash((call.name, _canonical(call.arguments), call.malformed, outcome)))
            if result.is_error:
                errors = self._errors.setdefault(call.name, Counter())
                errors[hash(result.text)] += 1
                news |= key not in self._seen and errors[hash(result.text)] <= SAME_ERRORS
            else:
                self._errors.pop(call.name, None)
                news |= key not in self._seen
        self._seen |= keys
        self.stale = [] if news else [*self.stale, {call.name for call in self._calls.values()}]
