"""Today's agent against a recorded run: the same loop, with the recording for a model and for tools."""

from __future__ import annotations

import dataclasses
import difflib
import json
import os
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from treadle.agent import Agent
from treadle.core import events as ev
from treadle.core.errors import ConfigError, LimitReached, ModelError, RunFailed, TreadleError
from treadle.core.limits import Limits
from treadle.core.messages import Assistant, Reply, Request, ToolCall, ToolResult
from treadle.core.openings import Opening
from treadle.core.run import Run
from treadle.core.state import Tree
from treadle.core.text import clean, clip
from treadle.core.wording import signature
from treadle.engine.act import Waiting
from treadle.engine.attempts import fingerprint
from treadle.engine.blueprint import Blueprint
from treadle.engine.context import Context, Proceed
from treadle.engine.runner import Runner
from treadle.engine.team import as_tool
from treadle.journals import export
from treadle.memory.hook import OWN_TOOLS, Remembering, Replaying
from treadle.ports import Emit, Hook, Provider, Tool
from treadle.runtime.threads import run_sync
from treadle.testing.recording import Exchange, Leg, legs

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
    if tools not in ("recorded", "real"):
        raise ConfigError(f"tools is 'recorded' or 'real', not {tools!r}.")
    recorded = path if isinstance(path, Run) else export.read(path)
    return run_sync(_replay(agent._blueprint, recorded, tools == "real", deps))


async def _replay(today: Blueprint, recorded: Run[Any], real: bool, deps: Any) -> Run[Any]:
    events: Sequence[ev.Stored] = ()
    for leg in legs(recorded.events):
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
            return outcome.replace(usage=replace(outcome.usage, usd=0.0))
        assert outcome
        raise ModelError(outcome.error, outcome.kind)  # type: ignore[arg-type]


class _Player:
    """Plays one leg: results from outside all other hooks, and replies from inside them."""

    def __init__(self, leg: Leg, real: bool, memory: Hook) -> None:
        self.leg, self.real, self._memory = leg, real, memory
        self.mismatches: list[tuple[int, str]] = []

    def cast(self, agent: Blueprint) -> Blueprint:
        tools = dict(agent.tools)
        for name, tool in agent.tools.items():
            if tool.agent:
                double = as_tool(self.cast(tool.agent), "")
                tools[name] = dataclasses.replace(tool, function=double.function, agent=double.agent)
        if agent.toolsets and not self.real:  # No server is started: its tools are taken as they were.
            for spec in self.leg.offered.get(agent.name, ()):
                tools.setdefault(spec.name, Tool(spec.name, spec.description, spec.parameters, dict))
        hooks = [self._memory if isinstance(hook, Remembering) else hook for hook in agent.hooks]
        return dataclasses.replace(
            agent,
            models=[_Understudy(self.leg.windows.get(agent.name))],
            tools=tools,
            toolsets=agent.toolsets if self.real else (),
            limits=Limits(steps=agent.limits.steps),
            hooks=[_Results(self), *hooks, _Replies(self)],
        )

    def conclude(self, run: Run[Any]) -> None:
        left = [turn for turns in self.leg.turns.values() for turn in turns if isinstance(turn, Exchange)]
        then, now = self.leg.ending, run._state.ended
        if self.mismatches:
            raise ReplayMismatch(min(self.mismatches)[1])
        if left:
            raise ReplayMismatch(
                f"Today's agent stopped with {len(left)} recorded request(s) to go: {run!r}. {_ADVICE}"
            )
        if then and then.status in ("done", "limit") and _verdict(then) != _verdict(now):
            raise ReplayMismatch(
                f"The run ended as {_verdict(then)}, but today as {_verdict(now)}. {_ADVICE}"
            )


class _Replies(Hook):
    def __init__(self, player: _Player) -> None:
        self._player, self._leg = player, player.leg

    async def think(self, request: Request, context: Context, proceed: Proceed) -> Reply:
        turns = self._leg.turns[context.path]
        turn = turns[0] if turns else None
        if request.purpose == "summary" and not (isinstance(turn, Exchange) and turn.event.purpose != "step"):
            raise LimitReached("usd")  # If that was not why there was none, the next request will differ.
        if isinstance(turn, ev.Limited):
            turns.popleft()
            raise LimitReached(turn.reason)
        where = f"Request {context.usage.steps + 1}" + "".join(f" in {step}" for step in context.path[::-1])
        if turn is None:
            if context.closing:
                raise LimitReached("usd")  # There was no closing turn to be had.
            if not context.path and self._leg.ending and self._leg.ending.status in ("done", "limit"):
                last = "\n".join(_lines(Request(request.messages[-1:])))
                self._player.mismatches.append((2**62, f"{where} is not in the recording. It ends:\n{last}"))
            raise _Halt
        if diff := _difference(turn, request, context):
            self._player.mismatches.append((turn.event.seq, f"{where} differs:\n{diff}\n{_ADVICE}"))
            raise _Halt
        turns.popleft()
        _due.set(turn.outcome)
        return await proceed(request)


class _Results(Hook):
    def __init__(self, player: _Player) -> None:
        self._real, self._leg = player.real, player.leg

    async def act(
        self, call: ToolCall, context: Context, proceed: Callable[[ToolCall], Awaitable[ToolResult]]
    ) -> ToolResult:
        outcome = self._leg.outcomes.get(call.id)
        if call.id in self._leg.delegated:
            with suppress(_Halt):
                return await proceed(call)
        if outcome is None:
            raise _Halt
        if not isinstance(outcome, ev.CallEnded):
            context._lane.record(outcome)
            raise Waiting
        cut_short = outcome.result.text.startswith(("Error (unknown_outcome)", "Error (not_run)"))
        again = self._real and not cut_short and call.name not in OWN_TOOLS
        return await proceed(call) if again else outcome.result


_ADVICE = "If the change is meant, record the run again."


def _verdict(ended: ev.Ended | None) -> str:
    return "/".join(filter(None, (ended.status, ended.reason))) if ended else "unfinished"


def _difference(turn: Exchange, request: Request, context: Context) -> str:
    then, now = turn.request, request.replace(instructions=clean(request.instructions))
    rewritten = turn.event.digest and turn.event.digest != fingerprint(request)
    if turn.event.digest:  # Of messages that a hook wrote, the log holds only a fingerprint.
        now = now.replace(messages=context.view)
    if then.purpose == now.purpose != "step":
        now = now.replace(instructions=then.instructions, tools=then.tools)
    if _essence(then) == _essence(now):
        return "A hook wrote other messages than it did then." if rewritten else ""
    diff = difflib.unified_diff([*_lines(then)], [*_lines(now)], "recorded", "today", lineterm="", n=2)
    return clip("\n".join(diff), 6_000, "\n…\n") or "Only an id, an image or reasoning has changed."


def _essence(request: Request) -> tuple[object, ...]:
    return request.purpose, request.instructions, list(request.tools), list(request.messages)


def _lines(request: Request) -> Iterator[str]:
    parts = [
        ("purpose", request.purpose * (request.purpose != "step")),
        ("instructions", request.instructions),
    ]
    for spec in request.tools:
        parts.append((f"tool {spec.name}", f"{spec.description}\n{json.dumps(spec.parameters, indent=1)}"))
    for message in request.messages:
        parts.append((f"result of {message.name}" if message.role == "tool" else message.role, message.text))
        if isinstance(message, Assistant):
            parts += [("call", signature(call, 10_000)) for call in message.tool_calls]
    for label, text in parts:
        for line in text.split("\n") if text else ():
            yield from (f"{label}: {line[at : at + 200]}" for at in range(0, len(line) or 1, 200))
