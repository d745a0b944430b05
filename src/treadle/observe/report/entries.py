"""What a reader looks for in a run: agents, their steps and calls, and what came between."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.core import events as ev
from treadle.core.messages import File, Image, Reply, ToolCall, ToolResult
from treadle.core.text import plural
from treadle.core.usage import Usage
from treadle.observe.report.display import line
from treadle.observe.report.markup import edit_of

_TONES = {"ok": "good", "running": "model", "waiting": "warn", "limit": "warn", "not run": "plain"}
"""Of a call's states. All others are bad."""


@dataclass(eq=False)
class Span:
    """A stretch of work. `end` is the last event of the log for one that is still open."""

    start: ev.Event
    end: ev.Event
    failed: bool = False

    @property
    def seconds(self) -> float:
        return self.end.elapsed - self.start.elapsed


@dataclass(eq=False)
class Call:
    id: str
    call: ToolCall
    state: str = "not run"
    spans: list[Span] = field(default_factory=list)
    changed: ToolCall | None = None  # What ran, if a hook changed it.
    asked: ev.ApprovalRequested | None = None
    decision: ev.Decided | None = None
    edit: dict[str, Any] | None = None  # A person's arguments, in the place of the model's.
    result: ToolResult | None = None
    agent: Agent | None = None
    item: ev.PlanItem | None = None  # The part of a plan that it works on.
    inner: list[Call] = field(default_factory=list)

    @property
    def turns(self) -> list[Step]:
        """The steps of its sub-agent, and of those of its inner calls."""
        return [
            *(self.agent.turns if self.agent else ()),
            *(step for call in self.inner for step in call.turns),
        ]

    @property
    def gist(self) -> str:
        given = self.call.arguments if self.edit is None else self.edit
        values = [value for name, value in given.items() if name not in (edit_of(given) or ())]
        texts = (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in values)
        return line(self.item.task if self.item else self.call.malformed or ", ".join(texts))

    @property
    def tone(self) -> str:
        return _TONES.get(self.state, "bad")

    @property
    def failures(self) -> int:
        """The calls and attempts that failed inside it, at any depth."""
        steps = self.agent.turns if self.agent else []
        calls = [*self.inner, *(call for step in steps for call in step.calls)]
        return sum(step.failed_attempts for step in steps) + sum(
            (call.tone == "bad") + call.failures for call in calls
        )

    def tags(self) -> Iterator[tuple[str, str]]:
        """The tone and the words of all that is not as planned."""
        if self.agent and self.agent.limit and self.state in ("limit", "failed"):
            yield "warn", f"limit: {self.agent.limit}"
            if self.state == "failed":
                yield "bad", "failed"
        elif self.state not in ("ok", "running"):
            yield self.tone, self.state
        if failures := self.failures:
            yield "warn", f"{plural(failures, 'failure')} inside"
        if self.edit is not None:
            yield "model", "edited"


@dataclass(eq=False)
class Step:
    """A think turn with its attempts and calls, or a side question. Only a true step has a `number`."""

    id: str
    title: str
    agent: str
    number: int | None = None
    requests: list[ev.Requested] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    reply: Reply | None = None
    calls: list[Call] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)  # Of all its attempts.
    sent: Usage = field(default_factory=Usage)  # Of the last that was answered.
    failed_attempts: int = 0
    kind = "step"

    @property
    def unpriced(self) -> bool:
        """Whether its cost leaves out tokens that have no price, its sub-agents' included."""
        inside = (step for call in self.calls for step in call.turns)
        return bool(self.usage.tokens and self.usage.usd is None) or any(step.unpriced for step in inside)

    @property
    def trouble(self) -> bool:
        return any(span.failed for span in self.spans) or any(tone != "model" for tone, _ in self.tags())

    def tags(self) -> list[tuple[str, str]]:
        odd = {"length": "cut off", "refusal": "refused"}.get(self.reply.stop_reason) if self.reply else None
        return [
            *dict.fromkeys(tag for call in self.calls for tag in call.tags()),
            *([("bad", odd)] if odd else []),
        ]

    @property
    def total(self) -> Usage:
        """With the sub-agents that it called."""
        return sum((step.total for call in self.calls for step in call.turns), self.usage)

    @property
    def seconds(self) -> float:
        spans = [*self.spans, *(span for call in self.calls for span in call.spans)]
        return max(span.end.elapsed for span in spans) - spans[0].start.elapsed if spans else 0.0


@dataclass(eq=False)
class Note:
    """What happened between steps. `tone` is user, agent, plain, good, warn or bad."""

    event: ev.Event
    tone: str
    who: str
    title: str
    text: str = ""
    images: Sequence[Image] = ()
    files: Sequence[File] = ()
    kind = "note"

    @property
    def id(self) -> str:
        return f"e{self.event.seq}"


@dataclass(eq=False)
class Agent:
    name: str
    entries: list[Step | Note] = field(default_factory=list)
    steps: int = 0
    window: int | None = None
    thinking: Step | None = None
    limit: str | None = None  # The reason for which it stopped, if it ended at a limit.

    @property
    def turns(self) -> list[Step]:
        return [entry for entry in self.entries if isinstance(entry, Step)]


@dataclass(frozen=True)
class Point:
    """The run at the end of a think turn. The limits are totals, since each message has its own."""

    step: Step
    path: ev.Path
    total: Usage
    window: int | None
    limits: dict[str, float]
