"""A log, folded into the entries that a page shows."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.core import events as ev
from treadle.core.messages import ToolCall, ToolResult
from treadle.core.state import Tree
from treadle.core.usage import Usage
from treadle.observe.report.entries import Agent, Call, Note, Point, Span, Step
from treadle.observe.report.notes import note_for

_STATES = {"returned": "ok", "partial": "limit", "failed": "error", "unknown": "outcome unknown"}


class Outline:
    """With `now`, a Unix time, what is under way lasts until then, and not only until the last event."""

    def __init__(self, events: Iterable[ev.Stored], now: float | None = None) -> None:
        events = list(events)  # The run may be going on.
        self.tree = Tree()
        self.root = Agent("agent")
        self.agents: dict[ev.Path, Agent] = {(): self.root}
        self.calls: dict[str, Call] = {}
        self.steps: list[Step] = []  # Of all agents.
        self.points: list[Point] = []
        self.guards: list[tuple[Note, str]] = []  # Each with where it acted.
        self.models: dict[str, None] = {}
        self.messages = 1
        self.forked_from: str | None = None
        last, self.live = events[-1] if events else ev.Event(), now is not None
        self.elapsed = last.elapsed + (max(0.0, now - last.at) if now else 0.0)
        self._attempts: dict[int, Step] = {}
        self._open: dict[int | str, Span] = {}  # By an attempt's seq or a call's id.
        for event in events:
            self._apply(event)
            self.tree.apply(event)
            if isinstance(event, ev.Replied):
                self._mark(self._attempts.pop(event.request), event.path)
        for span in self._open.values():
            span.end = ev.Event(seq=last.seq, elapsed=self.elapsed)
        for agent in self.agents.values():
            if self.live and agent.thinking and not agent.thinking.spans[-1].failed:
                agent.thinking.title = "Thinking…"
        if self.tree.root.spending.total != (self.points[-1].total if self.points else Usage()):
            self._mark(Step("steps", "After the last step", self.root.name), ())
        self.priced = any(step.usage.usd for step in self.steps)
        self.costliest = max(self.steps, key=self.weight) if len(self.steps) > 1 else None
        # Where nothing has a price, the total says so once.
        unpriced = (
            step for step in self.steps if self.priced and step.usage.tokens and step.usage.usd is None
        )
        self.unpriced = list(dict.fromkeys(step.agent for step in unpriced))

    @property
    def stop(self) -> ev.Limited | None:
        """Why the run is at a limit. If a sub-agent met the ceiling first, its event has the figures."""
        if not (own := self.tree.root.limited) or self.tree.status != "limit":
            return None
        stops = (each for each in reversed(self.tree.events) if isinstance(each, ev.Limited))
        return next((each for each in stops if each.reason == own.reason and each.needed), own)

    def weight(self, step: Step) -> float:
        """What a step's own requests cost, or their tokens in a run with no price."""
        return step.usage.usd or 0.0 if self.priced else step.usage.tokens

    def _apply(self, event: ev.Stored) -> None:
        if not event.path and isinstance(event, ev.Resumed | ev.Ended):
            self._interrupt(event if isinstance(event, ev.Ended) else self.tree.events[-1])
        agent = self.agents.get(event.path) or self.agents.setdefault(event.path, Agent("agent"))
        match event:
            case ev.Started():
                agent.name = event.agent
                if event.path and (call := self.calls.get(event.path[-1].partition(":")[2])):
                    call.agent = agent
            case ev.Resumed():
                self.messages += event.afresh
                self.forked_from = event.forked_from or self.forked_from
            case ev.Requested():
                self._request(agent, event)
            case ev.Replied():
                self._reply(agent, event)
            case ev.Consulted() if step := self._attempts.pop(event.request, None):
                self._close(event.request, event)
                step.usage, step.sent = step.usage + event.reply.usage, event.reply.usage
                step.reply = step.reply if step is agent.thinking else event.reply
            case ev.AttemptFailed() if step := self._attempts.pop(event.request, None):
                self._close(event.request, event, failed=True)
                step.usage += event.charged or Usage()
                if event.kind == "withheld":
                    step.title = "Reply withheld"
                else:
                    step.failed_attempts += 1
            case ev.Limited():
                agent.thinking = None
            case ev.Ended():
                agent.limit = event.reason
            case ev.Planned():
                items = {item.id: item for item in event.items}
                for each in self.tree.states[event.path].open_calls:
                    if (call := self.calls[each.call.id]).item:
                        call.item = items.get(call.item.id, call.item)
            case _:
                self._call(event)
        if note := note_for(event, self.tree.states[event.path]):
            self._add(agent, note)

    def _request(self, agent: Agent, event: ev.Requested) -> None:
        if event.purpose == "step":
            step = agent.thinking = agent.thinking or self._step(agent, event, "No reply")
        else:
            step = self._step(agent, event, f"Side question: {event.purpose}")
        agent.window = event.window or agent.window
        self.models[event.model] = None
        self._attempts[event.seq] = step
        self._open[event.seq] = span = Span(event, event)
        step.requests.append(event)
        step.spans.append(span)

    def _reply(self, agent: Agent, event: ev.Replied) -> None:
        step, agent.thinking = agent.thinking or self._step(agent, event, ""), None
        self._attempts[event.request] = step
        self._close(event.request, event)
        step.reply, step.title = event.reply, "Closing turn"
        if not self.tree.states[event.path].limited:
            step.number = agent.steps = agent.steps + 1
            step.title = f"Step {step.number}"
        if event.request:
            step.usage, step.sent = step.usage + event.reply.usage, event.reply.usage
        step.calls = [Call(f"{step.id}-{at}", call) for at, call in enumerate(event.reply.tool_calls)]
        items = {item.id: item for item in self.tree.states[event.path].plan or ()}
        for each in step.calls:
            self.calls[each.call.id] = each
            each.item = items.get(each.call.id.rpartition("-")[2]) if each.call.name == "plan_item" else None

    def _call(self, event: ev.Stored) -> None:
        match event:
            case ev.CallRequested() if call := self.calls.get(event.parent or ""):
                self.calls[event.call.id] = inner = Call(f"{call.id}-{len(call.inner)}", event.call)
                call.inner.append(inner)
            case ev.CallStarted() if call := self.calls.get(event.call_id):
                self._close(event.call_id, event)
                self._open[event.call_id] = span = Span(event, event)
                call.spans.append(span)
                call.state = "running"
                expected = call.call.name, call.call.arguments if call.edit is None else call.edit
                if event.arguments is not None and (event.name, event.arguments) != expected:
                    call.changed = ToolCall(event.call_id, event.name, event.arguments)
            case ev.CallEnded(result=result) if call := self.calls.get(result.call_id):
                self._close(result.call_id, event, failed=result.is_error)
                call.result, call.state = result, _state(call, result)
                if call.spans and call.state == "failed":
                    call.spans[-1].failed = True
            case ev.ApprovalRequested(call=ToolCall(id=id)) | ev.CallDeferred(call_id=id) if id in self.calls:
                self._close(id, event)
                self.calls[id].state = "waiting"
                if isinstance(event, ev.ApprovalRequested):
                    self.calls[id].asked = event
            case ev.Decided() if call := self.calls.get(event.call_id):
                call.decision = event
                if event.arguments is not None:
                    call.edit = None if event.arguments == call.call.arguments else event.arguments

    def _close(self, key: int | str, event: ev.Event, failed: bool = False) -> None:
        if span := self._open.pop(key, None):
            span.end, span.failed = event, failed
        if isinstance(event, ev.CallEnded):  # A sub-agent that was cut short records no ending.
            inside = (*event.path, f"{event.result.name}:{key}")
            for key, span in list(self._open.items()):
                if span.start.path[: len(inside)] == inside:
                    self._abandon(key, event)

    def _interrupt(self, last: ev.Event) -> None:
        for key in list(self._open):
            self._abandon(key, last)
        for agent in self.agents.values():
            agent.thinking = None

    def _abandon(self, key: int | str, last: ev.Event) -> None:
        span = self._open.pop(key)
        span.end, span.failed = last, True
        if isinstance(key, str):
            self.calls[key].state = "interrupted"

    def _add(self, agent: Agent, note: Note) -> None:
        event, last = note.event, agent.entries[-1] if agent.entries else None
        if isinstance(event, ev.Said) and isinstance(last, Note) and last.who == note.who == "Verify":
            last.text = note.text  # What it told the model belongs to its verdict.
            return
        if (note.who, note.tone) == ("Guardrail", "bad") and self.guards:
            before = self.guards[-1][0]  # The guardrail's own note of a block comes just before it.
            if (
                (before.who, before.tone) == (note.who, "plain")
                and before.event.seq >= event.seq - 2
                and before in agent.entries
            ):
                agent.entries.remove(self.guards.pop()[0])
        if isinstance(event, ev.Decided) and event.call_id in self.calls:
            note.title = f"{self.calls[event.call_id].call.name} was {note.title}"
        if isinstance(event, ev.Resumed) and event.afresh and not event.forked_from:
            return
        agent.entries.insert(len(agent.entries) - (last is agent.thinking), note)  # A retry led to its step.
        if (note.tone != "user" or note.who == "Steering") and not isinstance(event, ev.Resumed | ev.Ended):
            where = f"step {agent.steps + isinstance(event, ev.AttemptFailed)}".replace("step 0", "start")
            self.guards.append((note, f"{agent.name}, {where}" if event.path else where))

    def _mark(self, step: Step, path: ev.Path) -> None:
        root, agent = self.tree.root, self.agents[path]
        spent = {"usd": root.spending.before.usd or 0.0, "tokens": root.spending.before.tokens}
        limits = {name: spent[name] + most for name in spent if (most := root.limits.get(name)) is not None}
        self.points.append(Point(step, path, root.spending.total, agent.window, limits))

    def _step(self, agent: Agent, event: ev.Event, title: str) -> Step:
        agent.entries.append(step := Step(f"s{event.seq}", title, self.tree.states[event.path].agent))
        self.steps.append(step)
        return step


def _state(call: Call, result: ToolResult) -> str:
    if call.item and call.item.state == "failed":  # Its worker may have given up in an ordinary answer.
        return "failed"
    return _STATES.get(result.outcome, result.outcome.replace("_", " "))
