"""Today's agent against a recorded run: the same loop, with the recording for a model and for tools."""

from __future__ import annotations

import dataclasses
import math
import os
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Literal, NoReturn, TypeVar

from msgspec.structs import replace

from treadle.agent import Agent
from treadle.core import events as ev
from treadle.core.errors import ConfigError, LimitReached, ModelError, ToolError, TreadleError
from treadle.core.inputs import RunInput
from treadle.core.messages import Reply, Request, ToolCall, ToolResult
from treadle.core.run import Run, RunFailed
from treadle.core.state import State, Tree
from treadle.core.wording import signature
from treadle.engine.attempt import fingerprint
from treadle.engine.runner import Runner
from treadle.journals import export
from treadle.memory.hook import OWN_TOOLS, Remembering, Replaying
from treadle.planning import ITEM, ThinkOnly
from treadle.ports import AgentSpec, AgentTool, Context, Emit, Hook, Paused, Proceed, Provider, Tool
from treadle.ports.limits import Limits
from treadle.runtime.threads import run_sync
from treadle.testing.difference import difference, ending
from treadle.testing.guards import RecordedInbox, as_then
from treadle.testing.recording import (
    CallEnding,
    Exchange,
    Halt,
    LimitHit,
    Role,
    Segment,
    Turn,
    as_recorded,
    free,
    handed_to,
    segments,
)

T = TypeVar("T")


class ReplayMismatch(TreadleError, AssertionError):
    """Today's agent did not do what the recorded one did."""


def replay(
    agent: Agent[T],
    path: str | os.PathLike[str] | Run[Any],
    *,
    tools: Literal["recorded", "real"] = "recorded",
    deps: Any = None,
) -> Run[T]:
    """Run `agent` on the task of an exported run, with the recorded replies in place of its model.

    Nothing is sent, paid for or journaled. With `tools="real"` today's tools run, side effects and all.
    Raises `ReplayMismatch`, with a diff, at the first request that differs.
    """
    if not isinstance(agent, Agent):
        raise ConfigError(f"replay takes an Agent and then a recording, not first {agent!r}.")
    if tools not in ("recorded", "real"):
        raise ConfigError(f"tools is 'recorded' or 'real', not {tools!r}.")
    recorded = path if isinstance(path, Run) else export.read(path)
    return run_sync(_replay(agent._spec, recorded, tools == "real", deps))


async def _replay(today: AgentSpec, recorded: Run[Any], real: bool, deps: Any) -> Run[Any]:
    events: Sequence[ev.Stored] = ()
    broken_off = False
    for segment in segments(recorded.events):
        if broken_off:  # The replay may have got a little further than the crash or the fork did.
            events = as_recorded(recorded.events[: segment.input[0].seq - 1], events)
        broken_off = not segment.finished(())
        player = _Player(segment, real, Replaying(recorded.events))
        given = _RecordedInput(
            limits={"steps": today.limits.steps}, overrides={}, deps=False, recorded=segment.input
        )
        runner = Runner(
            agent=player.prepare(today),
            store=None,
            id=recorded.id,
            input=given,
            inbox=RecordedInbox(recorded.id, segment),
            seed=events,
            deps=deps,
        )
        with suppress(Halt):
            try:
                await runner()
            except RunFailed as failure:
                if not isinstance(failure.__cause__, ModelError):
                    raise
        assert runner.run
        player.conclude(runner.run)
        events = runner.run.events
    return _Replayed(recorded.id, events, today.peers.get(recorded.last_agent, today).output)


class _Replayed(Run[T]):
    def __await__(self) -> Generator[None, None, Run[T]]:
        """An async test may await the result, as it does that of `Agent.run`."""
        yield
        return self


class _RecordedInput(RunInput, frozen=True, kw_only=True):
    """Takes the run up as it was then. Of the limits only `steps` holds: the others are in the recording."""

    recorded: Sequence[ev.Stored]

    def events(self, id: str, tree: Tree) -> list[ev.Stored]:
        first, *rest = self.recorded
        assert isinstance(first, ev.Started | ev.Resumed)
        limits = self.limits | first.overrides | dict.fromkeys(("seconds", "tokens", "usd"))
        return [replace(first, limits=limits), *rest]


_due: ContextVar[Reply | ev.AttemptFailed | None] = ContextVar("due")


class _RecordedModel(Provider):
    name, retries = "replay", 0
    max_tokens = 2**20  # A fixed limit, so that a reply that was cut off is not asked for again.
    context_window: int | None = None

    def __init__(self, window: int | None) -> None:
        self.context_window = window

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        if isinstance(outcome := _due.get(), Reply):
            return free(outcome)
        assert outcome
        raise ModelError(outcome.error, outcome.kind)  # type: ignore[arg-type]


@dataclasses.dataclass
class _RecordedToolset:
    """Only a toolset's instructions. No server is started."""

    instructions: str
    name: str = "recorded"

    async def __aenter__(self) -> Sequence[Tool]:
        return ()

    async def __aexit__(self, *exc: object) -> None:
        return None


class _Player:
    """Plays one segment: results from outside all other hooks, and replies from inside them."""

    def __init__(self, segment: Segment, real: bool, memory: Hook) -> None:
        self.segment, self.real, self._memory = segment, real, memory
        self.replies: dict[int, Reply] = {}  # As the model gave them, by request.
        self._mismatches: list[tuple[float, str]] = []

    def prepare(self, agent: AgentSpec, place: Role = (), first: str = "") -> AgentSpec:
        """`place` is that of the conversation in the team, and `first` names the agent that began it."""
        tools, first = dict(agent.tools), first or agent.name
        role = place if agent.name == first else handed_to(place, agent.name)
        for name, tool in agent.tools.items():
            if isinstance(tool, AgentTool):
                inner = self.prepare(tool.agent, (*place, tool.agent.name))
                tools[name] = dataclasses.replace(tool, agent=inner, timeout=None)
        # A plan's items ask the model before the planning agent does, and have the same tools.
        like = role if role in self.segment.offered else (*place, ITEM)
        if agent.toolsets and not self.real:  # No server is started: its tools are taken as they were.
            for name, spec in self.segment.offered.get(like, {}).items():
                if name not in agent.all_tools:
                    enabled = partial(self._was_offered, name)
                    tools[name] = Tool(name, spec.description, spec.parameters, _absent, enabled=enabled)
            for name in self.segment.inner_tools - {*tools, *agent.all_tools}:
                tools[name] = Tool(name, "", {}, _absent, offered=False)
        hooks = [
            self._memory
            if isinstance(each.hook if isinstance(each, ThinkOnly) else each, Remembering)
            else as_then(each, self.segment)
            for each in agent.hooks
        ]
        instructions = self.segment.toolset_instructions.get(role, ())
        return dataclasses.replace(
            agent,
            models=[_RecordedModel(self.segment.windows.get(like))],
            tools=tools,
            handoffs=cache(
                lambda: [
                    dataclasses.replace(each, agent=self.prepare(each.agent, place, first))
                    for each in agent.handoffs()
                ]
            ),
            toolsets=agent.toolsets if self.real else [*map(_RecordedToolset, instructions)],
            limits=Limits(steps=agent.limits.steps),
            hooks=[_Results(self), *hooks, _Replies(self)],
        )

    async def _was_offered(self, name: str, context: Context) -> bool:
        turns = self.segment.turns[context.path]
        step = next(
            (each for each in turns if isinstance(each, Exchange) and each.event.purpose == "step"), None
        )
        return step is None or any(spec.name == name for spec in step.tools)

    def mismatch(self, text: str, seq: float = math.inf) -> NoReturn:
        """Stop this agent. Others go on, so that the difference reported is the first of the recording."""
        self._mismatches.append((seq, text))
        raise Halt

    def conclude(self, run: Run[Any]) -> None:
        left = [turn for turns in self.segment.turns.values() for turn in turns if isinstance(turn, Exchange)]
        then, now = _verdict(self.segment.endings.get(())), _verdict(run._state.ended)
        if self._mismatches:
            problem = min(self._mismatches)[1]
        elif left:
            problem = f"Today's agent stopped as {now}, with {len(left)} recorded request(s) to go."
        elif self.segment.finished(()) and then != now:
            problem = f"The run ended as {then}, but today as {now}."
        else:
            return
        raise ReplayMismatch(f"{problem}\nIf the change is meant, record the run again.")


class _Replies(Hook):
    def __init__(self, player: _Player) -> None:
        self._player, self._segment = player, player.segment

    async def think(self, request: Request, context: Context, proceed: Proceed) -> Reply:
        in_call = context.fold(State).calls
        _due.set((self._side_request(request) if in_call else self._next(request, context)).outcome)
        reply = await proceed(request)
        self._player.replies[reply.request] = reply
        return reply

    def _next(self, request: Request, context: Context) -> Exchange:
        turns = self._segment.turns[context.path]
        turn = turns[0] if turns else None
        if request.purpose != "step" and not (isinstance(turn, Exchange) and turn.event.purpose != "step"):
            if turn is None and not self._segment.finished(context.path):
                raise Halt
            if request.purpose == "summary":  # If that was not why there was none, the next step will differ.
                raise LimitReached("usd")
        if isinstance(turn, LimitHit):
            raise turn.error()
        if not isinstance(turn, Exchange):
            if turn is None and not self._segment.finished(context.path):
                raise Halt
            if context.closing and turn is None and self._segment.endings[context.path].status == "limit":
                raise LimitReached("usd")  # There was no closing turn to be had.
            self._player.mismatch(f"{_where(context)} is not in the recording. It ends:\n{ending(request)}")
        request = _stand_ins_in_order(request, turn, context)
        if diff := difference(turn, request, context.view, self._segment.version_1):
            self._player.mismatch(f"{_where(context)} differs:\n{diff}", turn.event.seq)
        turns.popleft()
        return turn

    def _side_request(self, request: Request) -> Exchange:
        digest = fingerprint(request)
        exchange = next(
            (each for each in self._segment.side_requests if each.event.digest == digest and each.outcome),
            None,
        )
        if exchange is None:
            self._player.mismatch(f"A tool or hook asks the model what it did not then:\n{ending(request)}")
        self._segment.side_requests.remove(exchange)
        return exchange


class _Results(Hook):
    """Gives what was recorded wherever no model is asked: results, ids, limits and crashes."""

    def __init__(self, player: _Player) -> None:
        self._player, self._segment = player, player.segment

    async def think(self, request: Request, context: Context, proceed: Proceed) -> Reply:
        if request.purpose != "step":
            return await proceed(request)
        turns = self._turns(context)
        if not turns and not self._segment.finished(context.path):
            raise Halt
        if turns and isinstance(turns[0], LimitHit) and ITEM in context.tools and not context.closing:
            raise turns[0].error()  # Before the planner starts items that never started.
        reply = await proceed(request)
        by_hook = self._player.replies.get(reply.request) != reply
        if turns and isinstance(made := turns[0], ev.Replied) and by_hook:
            turns.popleft()
            if len(made.reply.tool_calls) == len(reply.tool_calls):  # New ids depend on who came first.
                pairs = zip(reply.tool_calls, made.reply.tool_calls, strict=True)
                return reply.replace(tool_calls=[replace(now, id=then.id) for now, then in pairs])
        return reply

    async def turn(self, context: Context) -> None:
        turns = self._turns(context)
        hit = turns[0] if turns and not context.closing else None
        if isinstance(hit, LimitHit) and hit.length == len(context.messages) and context.answer is not None:
            raise hit.error()

    def _turns(self, context: Context) -> deque[Turn]:
        turns = self._segment.turns[context.path]
        if context.closing and turns and isinstance(turns[0], LimitHit):
            turns.popleft()
        return turns

    async def act(
        self, call: ToolCall, context: Context, proceed: Callable[[ToolCall], Awaitable[ToolResult]]
    ) -> ToolResult:
        outcome = self._segment.outcomes.get(call.id)
        cut_short = isinstance(outcome, ev.CallEnded) and outcome.outcome in ("unknown", "not_run")
        if call.id in self._segment.delegated and isinstance(context.tools.get(call.name), AgentTool):
            with suppress(Halt):
                result = await proceed(call)
                if outcome and not cut_short:
                    return result
            if not cut_short:
                raise Halt
        runs = self._player.real and call.name not in OWN_TOOLS and not cut_short
        if (inner := self._segment.inner_calls.get(call.id)) and not (
            runs and isinstance(outcome, ev.CallEnded)
        ):
            with suppress(Paused, Halt):  # The call's own outcome says what follows.
                await context.call(inner)
        if outcome is None:
            if self._segment.finished(context.path):
                self._player.mismatch(f"Today's agent calls {signature(call)}, which was not called then.")
            raise Halt
        self._compare_approval(call, context, outcome)
        if not isinstance(outcome, ev.CallEnded):
            raise Paused(outcome)
        if runs:
            return await proceed(call)
        for note in self._segment.notes.get(call.id, ()):  # A hook may go by what was noted during the call.
            context.record(note)
        return outcome.result

    def _compare_approval(self, call: ToolCall, context: Context, outcome: CallEnding) -> None:
        tool, state = context.tools.get(call.name), context.fold(State).call(call.id)
        if not (tool and state) or tool.function is _absent or state.asked:
            return
        if isinstance(outcome, ev.ApprovalRequested):
            expected = outcome.again or tool.approval or (outcome.needs == "result" and tool.function is None)
            if outcome.call.name == call.name and not expected:
                self._player.mismatch(f"{signature(call)} needed approval then, but not today.", outcome.seq)
        elif tool.approval is True and call.id in self._segment.started:
            self._player.mismatch(f"{signature(call)} needs approval today, but did not then.", outcome.seq)


def _absent() -> NoReturn:
    raise ToolError("No server is started in a replay with recorded tools.")


def _stand_ins_in_order(request: Request, turn: Exchange, context: Context) -> Request:
    """Put the stand-ins for a toolset's tools where the recorded request had them."""
    placed = {name for name, tool in context.tools.items() if tool.function is _absent and tool.offered}
    if not placed:
        return request
    # A stand-in has `enabled`, which makes the engine move the tools that it has offered before to the front.
    placed.update(context.fold(State).sent.ranks)
    today, recorded = {spec.name: spec for spec in request.tools}, [spec.name for spec in turn.tools]
    placed.intersection_update(today, recorded)
    tools = [spec for spec in request.tools if spec.name not in placed]
    for position, name in enumerate(recorded):
        if name in placed:
            tools.insert(position, today[name])
    return request.replace(tools=tools)


def _where(context: Context) -> str:
    step = "The closing turn" if context.closing else f"Step {context.fold(State).spending.own.steps + 1}"
    return step + "".join(f" in {each}" for each in reversed(context.path))


def _verdict(ended: ev.Ended | None) -> str:
    return "/".join(filter(None, (ended.status, ended.reason))) if ended else "unfinished"
