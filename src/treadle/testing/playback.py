"""Today's agent against a recorded run: the same loop, with the recording for a model and for tools."""

from __future__ import annotations

import dataclasses
import math
import os
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Literal, NoReturn, TypeVar

from msgspec.structs import replace

from treadle.agent import Agent
from treadle.core import events as ev
from treadle.core.errors import ConfigError, LimitReached, ModelError, RunFailed, ToolError, TreadleError
from treadle.core.limits import Limits
from treadle.core.messages import Reply, Request, ToolCall, ToolResult
from treadle.core.openings import Opening
from treadle.core.run import Run
from treadle.core.state import Tree
from treadle.core.wording import INTERRUPTED, signature
from treadle.engine.act import Waiting
from treadle.engine.attempts import fingerprint
from treadle.engine.blueprint import Blueprint
from treadle.engine.ceilings import Account, Meter
from treadle.engine.context import Context, Proceed
from treadle.engine.runner import Runner
from treadle.journals import export
from treadle.memory.hook import OWN_TOOLS, Remembering, Replaying
from treadle.planning import ITEM, Thinking
from treadle.ports import Emit, Hook, Provider, Tool
from treadle.runtime.threads import run_sync
from treadle.testing.difference import difference, ending
from treadle.testing.recording import Cutoff, Exchange, Leg, Outcome, Role, Turn, as_recorded, free, legs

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
    return run_sync(_replay(agent._blueprint, recorded, tools == "real", deps))


async def _replay(today: Blueprint, recorded: Run[Any], real: bool, deps: Any) -> Run[Any]:
    events: Sequence[ev.Stored] = ()
    broken_off = False
    for leg in legs(recorded.events):
        if broken_off:  # The replay may have got a little further than the crash or the fork did.
            events = as_recorded(recorded.events[: leg.opening[0].seq - 1], events)
        broken_off = not leg.finished(())
        player = _Player(leg, real, Replaying(recorded.events))
        opening = _Reopening(limits={"steps": today.limits.steps}, overrides={}, recorded=leg.opening)
        runner = Runner(
            blueprint=player.cast(today), store=None, id=recorded.id, opening=opening, seed=events, deps=deps
        )
        with suppress(_Halt):
            try:
                await runner()
            except RunFailed as failure:
                if not isinstance(failure.__cause__, ModelError):
                    raise
        assert runner.run
        player.conclude(runner.run)
        events = runner.run.events
    return _Replayed(recorded.id, events, today.output)


class _Replayed(Run[T]):
    def __await__(self) -> Generator[None, None, Run[T]]:
        """An async test may await the result, as it does that of `Agent.run`."""
        yield
        return self


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Reopening(Opening):
    """Takes the run up as it was then. Of the limits only `steps` holds: the others are in the recording."""

    recorded: Sequence[ev.Stored]

    def events(self, id: str, tree: Tree) -> list[ev.Stored]:
        first, *rest = self.recorded
        assert isinstance(first, ev.Started | ev.Resumed)
        limits = self.limits | first.overrides | dict.fromkeys(("seconds", "tokens", "usd"))
        return [replace(first, limits=limits), *rest]


class _Halt(BaseException):
    """The recording goes no further. No hook's `except Exception` can stop this."""


_due: ContextVar[Reply | ev.AttemptFailed | None] = ContextVar("due")


class _Understudy(Provider):
    name, retries = "replay", 0
    context_window: int | None = None

    def __init__(self, window: int | None) -> None:
        self.context_window = window

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        if isinstance(outcome := _due.get(), Reply):
            return free(outcome)
        assert outcome
        raise ModelError(outcome.error, outcome.kind)  # type: ignore[arg-type]


class _Player:
    """Plays one leg: results from outside all other hooks, and replies from inside them."""

    def __init__(self, leg: Leg, real: bool, memory: Hook) -> None:
        self.leg, self.real, self._memory = leg, real, memory
        self._mismatches: list[tuple[float, str]] = []

    def cast(self, agent: Blueprint, role: Role = ()) -> Blueprint:
        tools = dict(agent.tools)
        for name, tool in agent.tools.items():
            if tool.agent:
                inner = self.cast(tool.agent, (*role, tool.agent.name))
                tools[name] = dataclasses.replace(tool, agent=inner, timeout=None)
        like = (
            role if role in self.leg.offered else (*role, ITEM)
        )  # A plan's items ask before its agent does.
        if agent.toolsets and not self.real:  # No server is started: its tools are taken as they were.
            for spec in self.leg.offered.get(like, ()):
                tools.setdefault(spec.name, Tool(spec.name, spec.description, spec.parameters, _absent))
        hooks = [
            self._memory
            if isinstance(each.hook if isinstance(each, Thinking) else each, Remembering)
            else each
            for each in agent.hooks
        ]
        return dataclasses.replace(
            agent,
            models=[_Understudy(self.leg.windows.get(like))],
            tools=tools,
            toolsets=agent.toolsets if self.real else (),
            limits=Limits(steps=agent.limits.steps),
            hooks=[_Course(self), *hooks, _Replies(self)],
        )

    def mismatch(self, text: str, seq: float = math.inf) -> NoReturn:
        """Stop this agent. Others go on, so that the difference reported is the first of the recording."""
        self._mismatches.append((seq, text))
        raise _Halt

    def conclude(self, run: Run[Any]) -> None:
        left = [turn for turns in self.leg.turns.values() for turn in turns if isinstance(turn, Exchange)]
        then, now = _verdict(self.leg.endings.get(())), _verdict(run._state.ended)
        if self._mismatches:
            problem = min(self._mismatches)[1]
        elif left:
            problem = f"Today's agent stopped as {now}, with {len(left)} recorded request(s) to go."
        elif self.leg.finished(()) and then != now:
            problem = f"The run ended as {then}, but today as {now}."
        else:
            return
        raise ReplayMismatch(f"{problem}\nIf the change is meant, record the run again.")


class _Replies(Hook):
    def __init__(self, player: _Player) -> None:
        self._player, self._leg = player, player.leg

    async def think(self, request: Request, context: Context, proceed: Proceed) -> Reply:
        turn = self._aside(request) if context._lane.state.calls else self._next(request, context)
        _due.set(turn.outcome)
        reply = await proceed(request)
        turns = self._leg.turns[context.path]
        if reply.stop_reason == "length" and turns and isinstance(cutoff := turns[0], Cutoff):
            context._lane.meter = meter = Meter([Account(None, None)])
            meter.squeezed = cutoff.reason  # It was the ceiling that cut the replies off.
        return reply

    def _next(self, request: Request, context: Context) -> Exchange:
        turns = self._leg.turns[context.path]
        turn = turns[0] if turns else None
        if request.purpose != "step" and not (isinstance(turn, Exchange) and turn.event.purpose != "step"):
            if turn is None and not self._leg.finished(context.path):
                raise _Halt
            if request.purpose == "summary":  # If that was not why there was none, the next step will differ.
                raise LimitReached("usd")
        if isinstance(turn, Cutoff):
            raise LimitReached(turn.reason)
        if not isinstance(turn, Exchange):
            if turn is None and not self._leg.finished(context.path):
                raise _Halt
            if context.closing and turn is None and self._leg.endings[context.path].status == "limit":
                raise LimitReached("usd")  # There was no closing turn to be had.
            self._player.mismatch(f"{_where(context)} is not in the recording. It ends:\n{ending(request)}")
        if diff := difference(turn, request, context.view):
            self._player.mismatch(f"{_where(context)} differs:\n{diff}", turn.event.seq)
        turns.popleft()
        return turn

    def _aside(self, request: Request) -> Exchange:
        digest = fingerprint(request)
        aside = next(
            (each for each in self._leg.asides if each.event.digest == digest and each.outcome), None
        )
        if aside is None:
            self._player.mismatch(f"A tool or hook asks the model what it did not then:\n{ending(request)}")
        self._leg.asides.remove(aside)
        return aside


class _Course(Hook):
    """Keeps the run on its recorded course where no model is asked: results, ids, limits and crashes."""

    def __init__(self, player: _Player) -> None:
        self._player, self._leg = player, player.leg

    async def think(self, request: Request, context: Context, proceed: Proceed) -> Reply:
        if request.purpose != "step":
            return await proceed(request)
        turns = self._turns(context)
        if not turns and not self._leg.finished(context.path):
            raise _Halt
        if turns and isinstance(turns[0], Cutoff) and ITEM in context.tools and not context.closing:
            raise LimitReached(turns[0].reason)  # Before the planner starts items that never started.
        reply = await proceed(request)
        if turns and isinstance(made := turns[0], ev.Replied) and not _is_models(reply, context):
            turns.popleft()
            if len(made.reply.tool_calls) == len(reply.tool_calls):  # New ids depend on who came first.
                pairs = zip(reply.tool_calls, made.reply.tool_calls, strict=True)
                return reply.replace(tool_calls=[replace(now, id=then.id) for now, then in pairs])
        return reply

    async def turn(self, context: Context) -> None:
        turns = self._turns(context)
        cutoff = turns[0] if turns and not context.closing else None
        if (
            isinstance(cutoff, Cutoff)
            and cutoff.length == len(context.messages)
            and context.answer is not None
        ):
            raise LimitReached(cutoff.reason)

    def _turns(self, context: Context) -> deque[Turn]:
        turns = self._leg.turns[context.path]
        if context.closing and turns and isinstance(turns[0], Cutoff):
            turns.popleft()
        return turns

    async def act(
        self, call: ToolCall, context: Context, proceed: Callable[[ToolCall], Awaitable[ToolResult]]
    ) -> ToolResult:
        outcome = self._leg.outcomes.get(call.id)
        cut_short = isinstance(outcome, ev.CallEnded) and outcome.result.text.startswith(INTERRUPTED)
        if call.id in self._leg.delegated and (tool := context.tools.get(call.name)) and tool.agent:
            with suppress(_Halt):
                result = await proceed(call)
                if outcome and not cut_short:
                    return result
            if not cut_short:
                raise _Halt
        if outcome is None:
            if self._leg.finished(context.path):
                self._player.mismatch(f"Today's agent calls {signature(call)}, which was not called then.")
            raise _Halt
        self._compare_approval(call, context, outcome)
        if not isinstance(outcome, ev.CallEnded):
            context._lane.record(outcome)
            raise Waiting
        if self._player.real and not cut_short and call.name not in OWN_TOOLS:
            return await proceed(call)
        for note in self._leg.notes.get(call.id, ()):  # A hook may go by what was noted during the call.
            context.record(note)
        return outcome.result

    def _compare_approval(self, call: ToolCall, context: Context, outcome: Outcome) -> None:
        tool, calls = context.tools.get(call.name), context._lane.state.calls
        if not (tool and calls) or tool.function is _absent or call.id in calls.asked:
            return
        if isinstance(outcome, ev.ApprovalRequested):
            if outcome.call.name == call.name and not (outcome.again or tool.approval):
                self._player.mismatch(f"{signature(call)} needed approval then, but not today.", outcome.seq)
        elif tool.approval is True and call.id in self._leg.started:
            self._player.mismatch(f"{signature(call)} needs approval today, but did not then.", outcome.seq)


def _absent() -> NoReturn:
    raise ToolError("No server is started in a replay with recorded tools.")


def _is_models(reply: Reply, context: Context) -> bool:
    return any(reply is paid for _, paid in context._lane.unsettled)


def _where(context: Context) -> str:
    step = "The closing turn" if context.closing else f"Step {context._lane.state.own.steps + 1}"
    return step + "".join(f" in {each}" for each in reversed(context.path))


def _verdict(ended: ev.Ended | None) -> str:
    return "/".join(filter(None, (ended.status, ended.reason))) if ended else "unfinished"
