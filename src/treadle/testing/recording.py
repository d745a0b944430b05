"""A run's log, sorted into what a replay asks of it."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle.core import events as ev
from treadle.core.messages import Message, Reply, Request, ToolSpec
from treadle.core.state import State, Tree

Outcome = ev.CallEnded | ev.ApprovalRequested | ev.CallDeferred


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
class Leg:
    """What happened from when a process took the run up until it let go."""

    opening: list[ev.Stored]
    turns: dict[ev.Path, deque[Exchange | ev.Limited]] = field(default_factory=lambda: defaultdict(deque))
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # By call id.
    delegated: set[str] = field(default_factory=set)  # The calls whose sub-agent was at work.
    windows: dict[str, int | None] = field(default_factory=dict)  # By agent.
    offered: dict[str, Sequence[ToolSpec]] = field(default_factory=dict)
    ending: ev.Ended | None = None


def legs(events: Sequence[ev.Stored]) -> list[Leg]:
    tree = Tree()
    found: list[Leg] = []
    exchanges: dict[int, Exchange] = {}
    for event in events:
        tree.apply(event)
        if isinstance(event, ev.Started | ev.Resumed) and not event.path:
            found.append(Leg([event]))
            continue
        leg, state = found[-1], tree.states[event.path]
        leg.delegated.update(step.partition(":")[2] for step in event.path)
        match event:
            case ev.Requested():
                exchanges[event.seq] = _exchange(leg.turns[event.path], event, state)
                leg.windows[state.agent], leg.offered[state.agent] = state.window, state.offered
            case ev.Replied() | ev.Consulted() if event.request:
                exchanges[event.request].outcome = event.reply
            case ev.AttemptFailed() if event.kind != "interrupted":
                exchanges[event.request].outcome = event
            case ev.Limited(reason="seconds" | "tokens" | "usd"):
                leg.turns[event.path].append(event)
            case ev.Decided() | ev.Said(by="user" | "resume"):
                leg.opening.append(event)
            case ev.CallEnded():
                leg.outcomes[event.result.call_id] = event
            case ev.ApprovalRequested():
                leg.outcomes[event.call.id] = event
            case ev.CallDeferred():
                leg.outcomes[event.call_id] = event
            case ev.Ended(path=()):
                leg.ending = event
    for leg in found:
        for path, turns in leg.turns.items():
            leg.turns[path] = deque(turn for turn in turns if _is_repeated(turn))
    return found


def _exchange(turns: deque[Exchange | ev.Limited], event: ev.Requested, state: State) -> Exchange:
    last = turns[-1] if turns else None
    if (
        isinstance(last, Exchange)
        and isinstance(last.outcome, ev.AttemptFailed)
        and last.outcome.kind != "overflow"
        and last.event.purpose == event.purpose
    ):
        last.outcome = None  # Another attempt at the same request.
        return last
    view = state.conversation.view
    turns.append(exchange := Exchange(event, view, len(view), state.instructions, state.offered))
    return exchange


def _is_repeated(turn: Exchange | ev.Limited) -> bool:
    """A replay does not make a request that was cut short, nor one that tidies the memory's store."""
    return isinstance(turn, ev.Limited) or (turn.outcome is not None and turn.event.purpose != "memory")
