"""A run's log, sorted into what a replay asks of it."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from treadle.core import events as ev
from treadle.core.errors import LimitReached
from treadle.core.messages import Message, Reply, Request, ToolCall, ToolSpec
from treadle.core.state import State, Tree

CallEnding = ev.CallEnded | ev.ApprovalRequested | ev.CallDeferred
Role = tuple[str, ...]
"""The names in a path: which agent of the team it is, whichever call it serves."""


class Halt(BaseException):
    """The recording goes no further. No hook's `except Exception` can stop this."""


@dataclass
class Exchange:
    """A request, and what came of its last attempt. `view` grows later on: `length` of it was sent."""

    event: ev.Requested
    view: Sequence[Message]
    length: int
    instructions: str
    tools: Sequence[ToolSpec]
    outcome: Reply | ev.AttemptFailed | None = None

    @property
    def request(self) -> Request:
        return Request(self.view[: self.length], self.tools, self.instructions, purpose=self.event.purpose)


@dataclass
class LimitHit:
    """Time or money ran out, when the conversation had `length` messages. A replay uses up neither."""

    event: ev.Limited
    length: int

    def error(self) -> LimitReached:
        return LimitReached(self.event.reason, self.event.detail, self.event.needed, self.event.budget)


Turn = Exchange | LimitHit | ev.Replied
"""A `Replied` is a step that a hook took in the model's place."""


@dataclass
class Segment:
    """What happened from when a process took the run up until it let go."""

    input: list[ev.Stored]
    turns: dict[ev.Path, deque[Turn]] = field(default_factory=lambda: defaultdict(deque))
    side_requests: list[Exchange] = field(default_factory=list)  # From within calls, so in no fixed order.
    outcomes: dict[str, CallEnding] = field(default_factory=dict)  # By call id, as are `notes`.
    notes: dict[str, list[ev.Noted | ev.HandedOff]] = field(default_factory=dict)
    inner_calls: dict[str, list[ToolCall]] = field(default_factory=dict)  # By parent; all so far.
    inner_tools: set[str] = field(default_factory=set)  # Of the whole run.
    started: set[str] = field(default_factory=set)
    delegated: set[str] = field(default_factory=set)  # The calls whose sub-agent was at work.
    windows: dict[Role, int | None] = field(default_factory=dict)
    offered: dict[Role, dict[str, ToolSpec]] = field(default_factory=dict)  # In any request, by name.
    endings: dict[ev.Path, ev.Ended] = field(default_factory=dict)
    toolset_instructions: dict[Role, dict[str, None]] = field(default_factory=dict)  # Ordered sets.
    messages: dict[int, deque[ev.Said]] = field(default_factory=dict)  # By the conversation's length.
    tasks: dict[ev.Path, ev.Started] = field(default_factory=dict)  # Of sub-agents, after their filters.
    # What the guards did, by the agent's path, its steps so far and the guard's name.
    guards: dict[tuple[ev.Path, int, str], list[ev.Stored]] = field(default_factory=dict)

    @property
    def version_1(self) -> bool:
        """That release's guards judged otherwise, and it showed a model less of a docstring."""
        return getattr(self.input[0], "format", 0) == 1

    def finished(self, path: ev.Path) -> bool:
        return path in self.endings and self.endings[path].status in ("done", "limit")


def handed_to(role: Role, name: str) -> Role:
    """The role of an agent that took a conversation over."""
    return (*role, f"to {name}")


def segments(events: Sequence[ev.Stored]) -> list[Segment]:
    sorter = _Sorter()
    for event in events:
        sorter.apply(event)
    windows: dict[Role, int | None] = {}
    offered: dict[Role, dict[str, ToolSpec]] = {}
    # An agent that made no request in a segment is as it was in the next.
    for segment in reversed(sorter.segments):
        segment.windows, segment.offered = windows, offered = (
            windows | segment.windows,
            offered | segment.offered,
        )
        for path, turns in segment.turns.items():
            segment.turns[path] = deque(turn for turn in turns if _is_repeated(turn, segment.version_1))
    return sorter.segments


def as_recorded(recorded: Sequence[ev.Stored], today: Sequence[ev.Stored]) -> list[ev.Stored]:
    """The recorded events, with today's results and nothing paid."""
    results = {event.result.call_id: event.result for event in today if isinstance(event, ev.CallEnded)}
    events = []
    for event in recorded:
        match event:
            case ev.CallEnded():
                event = replace(event, result=results.get(event.result.call_id, event.result))
            case ev.Replied() | ev.Consulted():
                event = replace(event, reply=free(event.reply))
            case ev.Requested():
                event = replace(event, reserved=None)
            case ev.AttemptFailed():
                event = replace(event, charged=None)
        events.append(event)
    return events


def free(reply: Reply) -> Reply:
    return reply.replace(usage=replace(reply.usage, usd=0.0))


class _Sorter:
    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self._tree = Tree()
        self._exchanges: dict[int, Exchange] = {}
        self._short: set[int] = set()
        self._inner_tools: set[str] = set()
        self._notes: dict[ev.Path, list[ev.Noted | ev.HandedOff]] = defaultdict(list)

    def apply(self, event: ev.Stored) -> None:
        state = self._tree.states[event.path]
        length = len(state.conversation.messages)
        was_blocked = state.limited and state.limited.reason == "blocked"
        self._tree.apply(event)
        if isinstance(event, ev.Started | ev.Resumed) and not event.path:
            self.segments.append(Segment([event], inner_tools=self._inner_tools))
            return
        segment = self.segments[-1]
        turns = segment.turns[event.path]
        if not isinstance(event, ev.Decided | ev.AttemptFailed):  # These two may be part of an opening.
            segment.delegated.update(step.partition(":")[2] for step in event.path)
        role = tuple(step.partition(":")[0] for step in event.path)
        if state.handed_off and state.agent != getattr(state.events[0], "agent", None):
            role = handed_to(role, state.agent)
        if guard := _guard_of(event):
            segment.guards.setdefault((event.path, state.spending.total.steps, guard), []).append(event)
        match event:
            case ev.Requested(purpose="filter"):  # A replay has not the text to filter again.
                self._exchanges[event.seq] = Exchange(event, (), 0, "", ())
            case ev.Started():
                segment.tasks[event.path] = event
            case ev.Requested():
                self._exchanges[event.seq] = _exchange(
                    segment.side_requests if state.calls else turns, event, state
                )
                self._short.update([event.seq] if event.short_view else ())
                segment.windows[role] = state.sent.window
                segment.offered.setdefault(role, {}).update({each.name: each for each in state.sent.tools})
            case ev.Replied(request=0):
                turns.append(event)
            case ev.Replied() | ev.Consulted():
                exchange = self._exchanges[event.request]
                # The count of a view that was cut to save money says nothing about the size of the whole.
                exchange.outcome = (
                    replace(event.reply, estimated=True) if event.request in self._short else event.reply
                )
            case ev.AttemptFailed() if event.kind != "interrupted":
                self._exchanges[event.request].outcome = event
            case ev.Limited(reason="seconds" | "tokens" | "usd" | "blocked") if not was_blocked:
                if (failed := _awaiting_retry(turns)) and failed.event.purpose == "step":
                    failed.outcome = None
                turns.append(LimitHit(event, length))
            case ev.Limited(reason="seconds" | "tokens" | "usd"):  # It cut the check of a message short.
                if not event.path:
                    segment.input.append(event)
            case ev.Said(id=str()):
                segment.messages.setdefault(length, deque()).append(event)
            case ev.Decided():
                segment.input.append(event)
            case ev.Said(by="user" | "resume"):  # A new message ends the calls that were left open.
                segment.input += [*segment.outcomes.values(), event]
            case ev.Noted(by="Toolset"):
                segment.toolset_instructions.setdefault(role, {})[event.data["text"]] = None
            case ev.Noted() | ev.HandedOff() if state.calls:
                self._notes[event.path].append(event)
            case ev.CallRequested():
                self._inner_tools.add(event.call.name)
                segment.inner_calls.setdefault(event.parent or "", []).append(event.call)
            case ev.CallStarted():
                segment.started.add(event.call_id)
                if earlier := [
                    each.call for each in state.inner_calls.values() if each.parent == event.call_id
                ]:
                    segment.inner_calls[event.call_id] = earlier
                # Its sub-agent may have ended before a crash.
                segment.delegated |= state.children.keys() & {event.call_id}
            case ev.CallEnded():
                segment.outcomes[event.result.call_id] = event
                segment.notes[event.result.call_id] = self._notes.pop(event.path, [])
            case ev.ApprovalRequested():
                segment.outcomes[event.call.id] = event
            case ev.CallDeferred():
                segment.outcomes[event.call_id] = event
            case ev.Ended():
                segment.endings[event.path] = event


def _exchange(turns: deque[Turn] | list[Exchange], event: ev.Requested, state: State) -> Exchange:
    last = _awaiting_retry(turns)
    if last and (last.event.purpose == event.purpose == "step" or last.event.digest == event.digest):
        last.outcome = None
        return last
    view = state.conversation.view
    turns.append(exchange := Exchange(event, view, len(view), state.sent.instructions, state.sent.tools))
    return exchange


def _awaiting_retry(turns: Sequence[Turn]) -> Exchange | None:
    last = turns[-1] if turns else None
    if isinstance(last, Exchange) and isinstance(last.outcome, ev.AttemptFailed):
        return None if last.outcome.kind == "overflow" and not last.outcome.adjusted else last
    return None


def _guard_of(event: ev.Stored) -> str | None:
    match event:
        case ev.Said(by="LimitNotice" | "Stuck"):
            return event.by
        case ev.Limited(reason="stuck"):
            return "Stuck"
    return "Compaction" if isinstance(event, ev.Compacted) else None


def _is_repeated(turn: Turn, version_1: bool) -> bool:
    """A replay makes no request that was cut short, that tidies a memory, or of a recorded compaction."""
    if not isinstance(turn, Exchange):
        return True
    overflow = isinstance(turn.outcome, ev.AttemptFailed) and turn.outcome.kind == "overflow"
    compacting = version_1 and (overflow or turn.event.purpose == "summary")
    return turn.outcome is not None and turn.event.purpose != "memory" and not compacting
