"""Giving each call of a reply its one result, or making it wait for a person."""

from __future__ import annotations

import asyncio
import difflib
import itertools
from collections.abc import Awaitable, Collection, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from treadle.core.errors import ConfigError, ToolError, wrong_type
from treadle.core.events import ApprovalRequested, CallDeferred, CallEnded, CallRequested, CallStarted
from treadle.core.messages import ToolCall, ToolResult, ToolSpec, storable_calls
from treadle.core.state import CallState
from treadle.core.text import clean, clip
from treadle.core.wording import TIME_UP, cut_short, edited, failure, interrupted, signature
from treadle.engine.scope import AgentScope
from treadle.engine.think import context_of
from treadle.ports import Paused, Tool
from treadle.ports.invoke import error_result
from treadle.runtime import keys, threads

PARALLEL_CALLS = 16


def act(scope: AgentScope, calls: Sequence[ToolCall]) -> Awaitable[None]:
    return _Call(scope, calls[0]).settle() if len(calls) == 1 else _in_groups(scope, calls)


async def _in_groups(scope: AgentScope, calls: Sequence[ToolCall]) -> None:
    """Neighbouring calls run together, and an exclusive one by itself."""
    for exclusive, group in itertools.groupby(calls, lambda call: _exclusive(scope, call)):
        batch = list(group)
        if exclusive or len(batch) == 1:
            for call in batch:
                await _Call(scope, call).settle()
        else:
            await _together(scope, batch)


async def _together(scope: AgentScope, calls: Sequence[ToolCall]) -> None:
    slots = asyncio.Semaphore(PARALLEL_CALLS)

    async def settle(call: ToolCall) -> None:
        async with slots:
            await _Call(scope, call).settle()

    # An error waits for the other calls, whose outcome would otherwise be unknown.
    for outcome in await asyncio.gather(*map(settle, calls), return_exceptions=True):
        if outcome is not None:
            raise outcome


class _Call:
    """A call on its way through the act hooks, the checks and its tool. `original` is the model's."""

    def __init__(self, scope: AgentScope, original: ToolCall) -> None:
        self.scope, self.original = scope, original
        self.state = scope.state.calls.get(original.id) or scope.state.inner_calls[original.id]
        self.context = context_of(scope, original.id)
        self.context._call = _InnerCalls(scope, original.id)
        self.cancellation: asyncio.CancelledError | None = None  # Held back while a result goes to the log.

    async def settle(self) -> None:
        scope, call = self.scope, self.original
        if self.state.edit is not None:
            call = replace(call, arguments=self.state.edit, malformed=None)
        try:
            result = await self._through_hooks(0, call)
        except Paused as paused:
            scope.record(replace(paused.event, parent=self.state.parent))
            return
        except ToolError as error:
            result = error_result(call, error)
        if not isinstance(result, ToolResult):
            raise wrong_type("An act hook", result, "ToolResult")
        if scope.hooks["act"] or result.name != call.name:  # A hook's result may be another call's.
            result = result.replace(call_id=call.id, is_error=bool(result.is_error), name=call.name)
        if result.is_json and not self.state.parent:
            result = replace(result, is_json=False)
        if scope.state.inner_calls:
            for ended in cut_short([each for each in self._inner() if not each.result], f"{call.name} ended"):
                scope.record(ended)
        scope.record(CallEnded(result, parent=self.state.parent))
        if self.cancellation:
            raise self.cancellation
        if scope.state.calls or not scope.agent.nonblocking:  # Else the next request's write stores it too.
            await scope.log.commit()

    def _through_hooks(self, depth: int, call: ToolCall) -> Awaitable[ToolResult]:
        if depth < len(hooks := self.scope.hooks["act"]):
            return hooks[depth].act(call, self.context, partial(self._through_hooks, depth + 1))
        return self._check_and_run(call if call is self.original else replace(call, id=self.original.id))

    async def _check_and_run(self, call: ToolCall) -> ToolResult:
        scope, state, tool = self.scope, self.state, self.scope.tools.get(call.name)
        if self.cancellation:  # A hook tries again.
            raise self.cancellation
        if tool is None or (state.withheld and call.name == self.original.name):
            require_tool(scope.run_id, state, call.name, scope.tools)
            return _unknown_tool(call, (scope.state.sent.tools if state.withheld else scope.specs))
        if state.decided and state.decided.result:
            return self._with_edits(replace(state.decided.result, name=call.name))
        # No request has just offered the tool of a call that waited, or of an inner call.
        if (state.asked or state.parent) and not await tool.is_enabled(self.context):
            return _unknown_tool(call, [each for each in scope.state.sent.tools if each.name != call.name])
        if state.unknown and (result := self._after_crash(tool, call)):
            return result
        if call.malformed is not None:
            message = f"The arguments are no JSON object: {clip(call.malformed, 200)}. Send the call again."
            return failure(call, "invalid_json", message)
        try:
            arguments = tool.validated(call.arguments)
        except Exception as error:
            takes = ", ".join(tool.parameters.get("properties") or ["no arguments"])
            message = f"{error}. {call.name} takes: {takes}. It did not run."
            return failure(call, "invalid_arguments", keys.redact(message))
        if (tool.approval or state.asked) and (denial := await self._approval(tool, call, arguments)):
            return denial
        if tool.function is None and type(tool).run is Tool.run:
            raise Paused(self._request(tool, call, needs="result"))
        if not tool.exclusive:
            return await self._run(tool, call, arguments)
        self._wait_for_earlier_calls()
        async with scope.lock_inside(state.parent):
            scope.locks[call.id] = asyncio.Lock()
            try:
                return await self._run(tool, call, arguments)
            finally:
                del scope.locks[call.id]

    def _inner(self) -> list[CallState]:
        """The calls inside this one at any depth, the latest first."""
        calls = reversed(self.scope.state.inner_calls.values())
        return [each for each in calls if each.call.id.startswith(f"{self.original.id}.")]

    def _wait_for_earlier_calls(self) -> None:
        state, parent = self.scope.state, self.state.parent
        calls = (state.inner_calls if parent else state.calls).values()
        for other in itertools.takewhile(lambda other: other is not self.state, calls):
            if not other.result and other.parent == parent and _exclusive(self.scope, other.call):
                raise Paused(CallDeferred(self.original.id))

    def _request(self, tool: Tool, call: ToolCall, **fields: Any) -> ApprovalRequested:
        return ApprovalRequested(call, parameters=tool.parameters if self.state.parent else None, **fields)

    def _with_edits(self, result: ToolResult) -> ToolResult:
        """The model must know what ran, or it would report what it had asked for."""
        notes = [
            edited(each.edit, signature(each.call) if each.parent else None)
            for each in (self.state, *self._inner())
            if each.edit is not None and each.edit != each.call.arguments and not self.state.parent
        ]
        return replace(result, text="\n".join([result.text, *notes])) if notes else result

    async def _run(self, tool: Tool, call: ToolCall, arguments: dict[str, Any]) -> ToolResult:
        scope = self.scope
        changed = None if call == self.original else call.arguments
        scope.record(CallStarted(call.id, call.name, changed, parent=self.state.parent))
        await scope.log.commit()
        scope.clock.work(1)
        try:
            result = await tool.run(call, arguments, self.context)
        except asyncio.CancelledError as cancellation:
            time_up = not self.context.seconds_left
            # A result would end a call that `on_unknown` wants retried, or asked about, after a resume.
            if not (self.context._output_so_far and (time_up or tool.on_unknown == "report")):
                raise
            self.cancellation = cancellation
            result = interrupted(call, True, TIME_UP) if time_up else interrupted(call, True)
        finally:
            scope.clock.work(-1)
        output_so_far = self.context._output_so_far
        if output_so_far and result.cause in ("timeout", "unknown_outcome") and (output := output_so_far()):
            result = replace(result, text=f"{result.text}\nIts output so far:\n{keys.redact(clean(output))}")
        return self._with_edits(result) if self.state.edit is not None or scope.state.inner_calls else result

    def _after_crash(self, tool: Tool, call: ToolCall) -> ToolResult | None:
        """What to say of a call that started and never ended, or nothing if it may run again."""
        asked, decided = self.state.asked, self.state.decided
        if tool.on_unknown == "retry":
            return None
        if tool.on_unknown == "ask":
            if not (asked and asked.again and decided):
                raise Paused(self._request(tool, call, again=True))
            if decided.approved:
                return None
        result = interrupted(call, started=True)
        if decided and not decided.approved:
            return replace(
                result, text=f"{result.text} A person chose not to run it again. {decided.reason}".strip()
            )
        return result

    async def _approval(self, tool: Tool, call: ToolCall, arguments: dict[str, Any]) -> ToolResult | None:
        """A denial, or nothing if the call may run. Raises `Paused` if a person has yet to decide."""
        asked, decided = self.state.asked, self.state.decided
        if asked and decided:
            if not decided.approved:
                reason = f" Reason: {decided.reason}" if decided.reason else ""
                return failure(call, "denied", f"A person denied this call, so it did not run.{reason}")
            approved = asked.call.arguments if decided.arguments is None else decided.arguments
            if call == replace(asked.call, arguments=approved):
                return None
        elif callable(tool.approval):
            try:
                if not await threads.call(tool.approval, arguments, self.context):
                    return None
            except Exception as error:  # When in doubt, ask.
                self.context.note(
                    "approval", keys.redact(f"The approval rule of {tool.name} raised {error!r}.")
                )
        if tool.precheck and (obstacle := await threads.call(tool.precheck, arguments)):
            self._wait_for_earlier_calls()  # They may clear the way.
            return error_result(call, ToolError(obstacle))
        raise Paused(self._request(tool, call))


class _InnerCalls:
    """`Context.call`. The calls are numbered, so a tool that runs again finds those that it made before."""

    def __init__(self, scope: AgentScope, parent: str) -> None:
        self.scope, self.parent, self.count = scope, parent, 0

    async def __call__(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        scope, states = self.scope, [*map(self._next, storable_calls(calls))]
        scope.clock.work(-1)  # The inner calls say themselves when they work.
        try:
            await act(scope, [each.call for each in states if each.ready])
        finally:
            scope.clock.work(1)
        if not all(each.result for each in states):
            raise Paused(CallDeferred(self.parent))
        return [each.result for each in states if each.result]

    def _next(self, call: ToolCall) -> CallState:
        scope, made = self.scope, self.scope.state.inner_calls
        if not (parent := scope.state.call(self.parent)) or parent.result:
            raise ToolError("This call has ended, and can make no more calls.")
        self.count += 1
        call = replace(call, id=f"{self.parent}.{self.count}")
        while call.id in scope.state.call_ids and call.id not in made:  # A model chose this id.
            call = replace(call, id=f"{call.id}_")
        if call.id not in made:
            scope.record(CallRequested(call, parent=self.parent))
        elif (before := made[call.id].call) != call:
            raise ToolError(
                f"After a resume, call {self.count} was {signature(call)}, and no longer "
                f"{signature(before)}. The calls before it have taken effect."
            )
        return made[call.id]


def require_tool(run_id: str, state: CallState, name: str, tools: Collection[str]) -> None:
    """Refuse to go on without a tool that an earlier agent had begun on."""
    if name not in tools and (state.asked or state.started):
        raise ConfigError(
            f"Run {run_id} is waiting on the tool {name!r}, but this agent has only {sorted(tools)}. "
            f"Add {name!r} to tools=[...] and resume again."
        )


def _unknown_tool(call: ToolCall, offered: Sequence[ToolSpec]) -> ToolResult:
    names = [spec.name for spec in offered]
    nearest = difflib.get_close_matches(call.name[:100].lower(), names, n=1, cutoff=0.3)
    advice = f"Did you mean {nearest[0]!r}? " if nearest else ""
    have = f"The tools are: {', '.join(names)}." if names else "There are no tools."
    return failure(call, "unknown_tool", f"There is no tool {clip(call.name, 100)!r}. {advice}{have}")


def _exclusive(scope: AgentScope, call: ToolCall) -> bool:
    return call.name in scope.tools and scope.tools[call.name].exclusive
