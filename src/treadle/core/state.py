"""Where a run stands: a pure fold over its events, kept up one event at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, assert_never

from msgspec import Struct
from msgspec.structs import replace

from treadle.core import events as ev
from treadle.core.messages import Assistant, Reply, ToolCall, ToolResult, User
from treadle.core.sent import Sent
from treadle.core.usage import Usage
from treadle.core.view import Conversation

USER, CONTINUATION, OUTPUT = "user", "continuation", "output"
"""`Said.by` for the user, for a request to go on with cut-off text, and for a complaint about the schema."""

BLOCKED = "blocked"
"""The reason of a run that a filter ended."""


class CallState(Struct):
    """A call of the last reply, or an inner call of one, until the step has ended."""

    call: ToolCall
    withheld: bool  # The model called a tool that it was not offered.
    parent: str | None = None  # The call that made this inner call.
    started: bool = False
    unknown: bool = False  # It started before the run was last resumed.
    deferred: bool = False
    asked: ev.ApprovalRequested | None = None
    decided: ev.Decided | None = None
    edit: dict[str, Any] | None = None  # A person's arguments, in the place of the model's.
    result: ToolResult | None = None

    @property
    def ready(self) -> bool:
        """Whether the call has no result yet, and waits for nobody."""
        return not (self.result or self.deferred or (self.asked and not self.decided))


class Draft(Struct):
    """The answer in the making, and how often the model has failed to give one."""

    reply: Reply | None = None  # The last reply, if it made no calls and nothing was said since.
    beginning: str = ""  # Text that was cut off, and that the model was asked to continue.
    unreviewed: str = ""  # A whole answer that was under review when a limit came.
    truncated_replies: int = 0
    empty_replies: int = 0
    invalid_answers: int = 0
    verified: bool | None = None

    @property
    def text(self) -> str:
        """The last reply's text, joined to what it continues unless the model started over."""
        text = self.reply.text if self.reply else ""
        if not (text and (beginning := self.beginning.strip())):
            return text
        # Text that repeats itself, such as equal rows, has a continuation that looks like a new start.
        repeats = beginning.find(beginning[: len(beginning) // 3 + 1], 1) > 0
        return text if text.lstrip().startswith(beginning) and not repeats else self.beginning + text


class Spending(Struct):
    """`own` is without sub-agents and `total` with them. An attempt with no outcome yet is in neither."""

    own: Usage = Usage()
    total: Usage = Usage()
    # The limits count from the start of the present task: its steps, and `total` and the time before it.
    steps: int = 0
    before: Usage = Usage()
    since: float = 0.0
    by_agent: dict[str, Usage] = {}  # `own`, split by name. Empty until a hand-off.

    def of_task(self, unit: str) -> float:
        """The `"tokens"` or `"usd"` that count against the limits."""
        return float((getattr(self.total, unit) or 0) - (getattr(self.before, unit) or 0))


class State:
    """One agent in a run. A sub-agent has a `parent`, and the `call_id` of the call that started it."""

    def __init__(self, parent: State | None = None, call_id: str | None = None) -> None:
        self.parent, self.call_id = parent, call_id
        # All agents of a run share these two: the ids that calls have, and the attempts with no outcome yet.
        self.call_ids: set[str] = parent.call_ids if parent else set()
        self.attempts: dict[int, ev.Requested] = parent.attempts if parent else {}
        self.children: dict[str, State] = {}  # By the id of the call that started each.
        self.events: list[ev.Stored] = []
        self.folds: dict[type, tuple[Any, int]] = {}  # The hooks' folds, and how many events each has seen.
        self.agent = ""
        self.handed_off = False  # Whether `agent` got the conversation from another.
        self._next_agent: str | None = None
        self.awaits_message = False  # The run goes on with a message that is still in the journal.
        self.answered = False  # The task has ended, and the model and the user have said nothing since.
        self.task = User("")
        self.meta: dict[str, Any] = {}
        self.limits: ev.Numbers = {}
        self.overrides: ev.Numbers = {}
        self.budget: ev.StoredBudget | None = None
        self.had_deps = False
        self.conversation = Conversation()
        self.sent = Sent()
        self.spending = Spending()
        self.draft = Draft()
        self.calls: dict[str, CallState] = {}
        self.inner_calls: dict[str, CallState] = {}
        self.between_steps = False  # A step has just ended, and the hooks have not had their turn.
        self.plan: Sequence[ev.PlanItem] | None = None
        self.limited: ev.Limited | None = None
        self.ended: ev.Ended | None = None
        self._unheard: list[ev.Said] = []  # Nothing may come between a call and its result.

    def apply(self, event: ev.Stored) -> None:
        self.events.append(event)
        match event:
            case ev.Requested():
                self.attempts[event.seq] = event
                self.sent.request(event)
                self.between_steps &= event.purpose != "step"
            case ev.Replied():
                self._reply(event)
            case ev.CallStarted():
                if call := self.call(event.call_id):
                    call.started, call.unknown = True, False
                    if call.asked:  # Permission to run a call again holds only once.
                        call.asked = replace(call.asked, again=False)
            case ev.CallEnded():
                if call := self.call(event.result.call_id):
                    call.result = event.result
                    self._end_step_if_complete()
            case ev.CallRequested():
                self.inner_calls[event.call.id] = CallState(event.call, False, event.parent)
                self.call_ids.add(event.call.id)
            case ev.ApprovalRequested():
                if call := self.call(event.call.id):
                    call.asked, call.decided = event, None
            case ev.CallDeferred():
                if call := self.call(event.call_id):
                    call.deferred = True
            case ev.Decided():
                if call := self.call(event.call_id):
                    call.decided, call.edit = event, call.edit if event.arguments is None else event.arguments
            case ev.Started():
                self._start(event)
            case ev.Resumed():
                self._resume(event)
            case ev.HandedOff():
                self._next_agent = event.agent
            case ev.Said():
                self.awaits_message &= event.by != USER
                self._unheard.append(event) if self.calls else self._hear(event)
            case ev.Consulted():
                self.sent.consulted(event)
                self._settle(event.request, event.reply.usage)
            case ev.AttemptFailed():
                self.sent.failed(event, self.conversation.weight)
                self._settle(event.request, event.charged or Usage())
            case ev.Limited():
                draft, self.awaits_message = self.draft, False
                draft.unreviewed = draft.text if draft.reply and draft.reply.stop_reason != "length" else ""
                self.limited, self.between_steps, draft.reply, draft.beginning = event, False, None, ""
                self.conversation.extend([User(event.prompt)] if event.prompt else ())
                self.conversation.extend([Assistant(event.detail)] if event.reason == BLOCKED else ())
            case ev.Compacted():
                self.conversation.compact(event)
                self.sent.prefix_changed()
            case ev.Checked():
                self.draft.verified = event.passed
            case ev.Planned():
                self.plan = event.items
            case ev.Ended():
                self.ended = event
                self.answered |= event.status in ("done", "limit")
            case ev.Noted():
                pass
            case _:
                assert_never(event)

    def call(self, id: str) -> CallState | None:
        return self.calls.get(id) or self.inner_calls.get(id)

    @property
    def status(self) -> ev.Status:
        return self.ended.status if self.ended else "running"

    @property
    def open_calls(self) -> list[CallState]:
        """Inner calls come first, as they must end before their parents do."""
        return [each for each in (*self.inner_calls.values(), *self.calls.values()) if not each.result]

    def parameters(self, asked: ev.ApprovalRequested) -> dict[str, Any]:
        """The recorded schema of the tool that a call waits for."""
        offered = (spec.parameters for spec in self.sent.tools if spec.name == asked.call.name)
        return asked.parameters or next(offered, {})

    def pending(self) -> Iterator[ev.ApprovalRequested]:
        """The calls that wait for a person, here and in sub-agents."""
        for each in self.open_calls:
            if each.asked and not each.decided:
                yield each.asked
            elif child := self.children.get(each.call.id):
                yield from child.pending()

    def _reply(self, event: ev.Replied) -> None:
        reply, draft, step = event.reply, self.draft, int(self.limited is None)
        withheld = self.sent.replied(event, self.conversation.weight)
        self.spending.steps += step
        self._settle(event.request, replace(reply.usage if event.request else Usage(), steps=step))
        self.between_steps = self.answered = False
        calls = {call.id: CallState(call, call.name in withheld) for call in reply.tool_calls}
        self.call_ids.update(calls)
        whole = reply.stop_reason in ("end", "tool_calls")
        if step and reply.stop_reason == "pause":
            self.conversation.extend([replace(reply.message, tool_calls=[])])
            draft.reply = None
        elif step and whole and calls:
            self.conversation.extend([reply.message])
            self.calls = calls
            self.draft = Draft(invalid_answers=draft.invalid_answers, verified=draft.verified)
        else:
            draft.reply = reply
            draft.truncated_replies += reply.stop_reason == "length"
            draft.empty_replies = 0 if reply.text.strip() or not whole else draft.empty_replies + 1
            if reply.text.strip():  # Calls that will never run stay out of the conversation.
                intact = whole and not reply.tool_calls
                message = reply.message if intact else Assistant(reply.text, (), reply.reasoning)
                self.conversation.extend([message])

    def _end_step_if_complete(self) -> None:
        results = []
        for each in reversed(self.calls.values()):  # The last call is the likeliest to be open.
            if not each.result:
                return
            results.append(each.result)
        self.conversation.extend(reversed(results))
        self.calls, self.inner_calls, self.between_steps = {}, {}, True
        if self._next_agent is not None:
            self.spending.by_agent = self.spending.by_agent or {self.agent: self.spending.own}
            self.agent, self.handed_off, self._next_agent = self._next_agent, True, None
        while self._unheard:
            self._hear(self._unheard.pop(0))

    def _hear(self, event: ev.Said) -> None:
        if event.by == USER:
            if not self.conversation.pinned:
                self.task = event.message
            self.conversation.pinned.append(len(self.conversation.messages))
        if event.by == USER or self.limited:
            self.draft = Draft()
        draft = self.draft
        draft.invalid_answers += event.by == OUTPUT
        if draft.text.strip():  # After an empty reply, the beginning still waits to be continued.
            draft.beginning = draft.text if event.by == CONTINUATION else ""
        self.conversation.extend([event.message])
        draft.reply, self.limited, self.between_steps, self.answered = None, None, False, False
        if event.blocked is not None:
            self.limited = ev.Limited(BLOCKED, detail=event.blocked)
            self.conversation.extend([Assistant(event.blocked)])

    def _take_up(self, event: ev.Started | ev.Resumed) -> None:
        self.limits, self.overrides, self.budget = event.limits, event.overrides, event.budget
        self.had_deps |= event.deps
        self.awaits_message |= event.waiting
        self.ended = None

    def _start(self, event: ev.Started) -> None:
        self._take_up(event)
        self.agent, self.meta = event.agent, event.meta
        self.spending.since = event.elapsed if event.path else 0.0
        self.conversation.extend(event.history)
        self.call_ids.update(call.id for each in event.history for call in getattr(each, "tool_calls", ()))
        if not event.waiting:
            self._hear(ev.Said(event.task, USER, blocked=event.blocked))

    def _resume(self, event: ev.Resumed) -> None:
        self._take_up(event)
        if event.afresh:
            spending = self.spending
            spending.steps, spending.before, spending.since = 0, spending.total, event.elapsed
            self.conversation.pinned, self.plan = [], None
        for each in self.open_calls:
            each.unknown, each.deferred = each.started, False

    def _settle(self, request: int, usage: Usage) -> None:
        self.attempts.pop(request, None)
        self.spending.own += usage
        if split := self.spending.by_agent:
            split[self.agent] = split.get(self.agent, Usage()) + usage
        state: State | None = self
        while state:
            state.spending.total = state.spending.total + usage if state.children else state.spending.own
            state = state.parent


class _States(dict[ev.Path, State]):
    def __missing__(self, path: ev.Path) -> State:
        parent, call_id = self[path[:-1]], path[-1].partition(":")[2]
        state = self[path] = parent.children[call_id] = State(parent, call_id)
        return state


class Tree:
    """A whole run: its log, and by path the state of each agent in it."""

    def __init__(self, events: Iterable[ev.Stored] = ()) -> None:
        self.events: list[ev.Stored] = []
        self.root = State()
        self.states = _States({(): self.root})
        for event in events:
            self.apply(event)

    def apply(self, event: ev.Stored) -> None:
        self.events.append(event)
        self.states[event.path].apply(event)

    @property
    def usage(self) -> Usage:
        """All that was spent. An attempt with no outcome yet counts at its worst case."""
        usage = self.root.spending.total
        for each in self.root.attempts.values():
            usage = usage + each.reserved if each.reserved else usage
        return usage

    @property
    def status(self) -> ev.Status:
        return self.root.status
