"""A run's log, sorted into what a replay asks of it."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from treadle.core import events as ev
from treadle.core.messages import Message, Reply, Request, ToolSpec
from treadle.core.state import State, Tree

Outcome = ev.CallEnded | ev.ApprovalRequested | ev.CallDeferred
Role = tuple[str, ...]
"""The names in a path: which agent of the team it is, whichever call it serves."""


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
class Cutoff:
    """Time or money ran out, when the conversation had `length` messages. A replay uses up neither."""

    reason: str
    length: int


Turn = Exchange | Cutoff | ev.Replied
"""A `Replied` is a step that a hook took in the model's place."""


@dataclass
class Leg:
    """What happened from when a process took the run up until it let go."""

    opening: list[ev.Stored]
    turns: dict[ev.Path, deque[Turn]] = field(default_factory=lambda: defaultdict(deque))
    asides: list[Exchange] = field(default_factory=list)  # Asked from within calls, so in no fixed order.
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # By call id, as are `notes`.
    notes: dict[str, list[ev.Noted]] = field(default_factory=dict)
    started: set[str] = field(default_factory=set)
    delegated: set[str] = field(default_factory=set)  # The calls whose sub-agent was at work.
    windows: dict[Role, int | None] = field(default_factory=dict)
    offered: dict[Role, Sequence[ToolSpec]] = field(default_factory=dict)
    endings: dict[ev.Path, ev.Ended] = field(default_factory=dict)

    def finished(self, path: ev.Path) -> bool:
        return path in self.endings and self.endings[path].status in ("done", "limit")


def legs(events: Sequence[ev.Stored]) -> list[Leg]:
    sorter = _Sorter()
    for event in events:
        sorter.apply(event)
    windows: dict[Role, int | None] = {}
    offered: dict[Role, Sequence[ToolSpec]] = {}
    for leg in reversed(sorter.legs):  # An agent that made no request in a leg is as it was in the next.
        leg.windows, leg.offered = windows, offered = windows | leg.windows, offered | leg.offered
        for path, turns in leg.turns.items():
            leg.turns[path] = deque(turn for turn in turns if _is_repeated(turn))
    return sorter.legs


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
        self.legs: list[Leg] = []
        self._tree = Tree()
        self._exchanges: dict[int, Exchange] = {}
        self._notes: dict[ev.Path, list[ev.Noted]] = defaultdict(list)

    def apply(self, event: ev.Stored) -> None:
        state = self._tree.state(event.path)
        length = len(state.conversation.messages)
        self._tree.apply(event)
        if isinstance(event, ev.Started | ev.Resumed) and not event.path:
            self.legs.append(Leg([event]))
            return
        leg = self.legs[-1]
        turns = leg.turns[event.path]
        if not isinstance(event, ev.Decided | ev.AttemptFailed):  # These two may be part of an opening.
            leg.delegated.update(step.partition(":")[2] for step in event.path)
        match event:
            case ev.Requested():
                self._exchanges[event.seq] = _exchange(leg.asides if state.calls else turns, event, state)
                role = tuple(step.partition(":")[0] for step in event.path)
                leg.windows[role], leg.offered[role] = state.window, state.offered
            case ev.Replied(request=0):
                turns.append(event)
            case ev.Replied() | ev.Consulted():
                self._exchanges[event.request].outcome = event.reply
            case ev.AttemptFailed() if event.kind != "interrupted":
                self._exchanges[event.request].outcome = event
            case ev.Limited(reason="seconds" | "tokens" | "usd"):
                if (failed := _awaiting_retry(turns)) and failed.event.purpose == "step":
                    failed.outcome = None
                turns.append(Cutoff(event.reason, length))
            case ev.Decided():
                leg.opening.append(event)
            case ev.Said(by="user" | "resume"):  # A new message ends the calls that were left open.
                leg.opening += [*leg.outcomes.values(), event]
            case ev.Noted() if state.calls:
                self._notes[event.path].append(event)
            case ev.CallStarted():
                leg.started.add(event.call_id)
                leg.delegated |= state.children.keys() & {event.call_id}  # It may have ended before a crash.
            case ev.CallEnded():
                leg.outcomes[event.result.call_id] = event
                leg.notes[event.result.call_id] = self._notes.pop(event.path, [])
            case ev.ApprovalRequested():
                leg.outcomes[event.call.id] = event
            case ev.CallDeferred():
                leg.outcomes[event.call_id] = event
            case ev.Ended():
                leg.endings[event.path] = event


def _exchange(turns: deque[Turn] | list[Exchange], event: ev.Requested, state: State) -> Exchange:
    last = _awaiting_retry(turns)
    if last and (last.event.purpose == event.purpose == "step" or last.event.digest == event.digest):
        last.outcome = None
        return last
    view = state.conversation.view
    turns.append(exchange := Exchange(event, view, len(view), state.instructions, state.offered))
    return exchange


def _awaiting_retry(turns: Sequence[Turn]) -> Exchange | None:
    last = turns[-1] if turns else None
    if isinstance(last, Exchange) and isinstance(last.outcome, ev.AttemptFailed):
        return None if last.outcome.kind == "overflow" else last
    return None


def _is_repeated(turn: Turn) -> bool:
    """A replay does not make a request that was cut short, nor one that tidies the memory's store."""
    return not isinstance(turn, Exchange) or (turn.outcome is not None and turn.event.purpose != "memory")
