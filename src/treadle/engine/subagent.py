"""Running an agent inside a call: the same loop, on the same log, within the caller's limits."""

from __future__ import annotations

import asyncio
import math
from typing import Any

from treadle.core.errors import ModelError
from treadle.core.events import FORMAT, Ended, Resumed, Started
from treadle.core.messages import User
from treadle.core.run import AgentRun, Run
from treadle.engine.filters import record_opening
from treadle.engine.loop import drive
from treadle.engine.scope import AgentScope
from treadle.ports import AgentSpec
from treadle.ports.limits import DEFAULTS, named
from treadle.runtime.keys import redact

ANSWER_BYTES = 1_500
"""What a parent keeps back for reading each sub-agent's answer in its closing turn."""


async def run_agent(
    parent: AgentScope, agent: AgentSpec, task: User, call_id: str, seconds: float | None
) -> Run[Any]:
    scope = AgentScope(agent, parent.run, (*parent.path, f"{agent.name}:{call_id}"))
    scope.locks[None] = parent.lock_inside(call_id)
    if not scope.state.ended or scope.state.ended.status == "paused":
        parent.clock.work(-1)  # The sub-agent says itself when it works and when it queues.
        try:
            await _work(scope, parent, task, seconds)
        finally:
            parent.clock.work(1)
            scope.close()
    return AgentRun(scope.run_id, scope.tree, scope.path, scope.agent.output)


async def _work(scope: AgentScope, parent: AgentScope, task: User, seconds: float | None) -> None:
    own = scope.first.limits
    limits = {"steps": DEFAULTS["steps"]} | named(own)  # Its default time must not cut its parent's short.
    if seconds is not None and seconds < math.inf:
        limits["seconds"] = min(seconds, math.inf if (given := limits.get("seconds")) is None else given)
    first: Started | Resumed = Resumed(limits, format=FORMAT, path=scope.path)
    if not scope.state.events:
        first = Started(task, scope.agent.name, limits, format=FORMAT, path=scope.path)
    if own.budget and own.budget.stored:
        await scope.run.stack.enter_async_context(own.budget)
    now = scope.clock.now()
    await record_opening(scope, [first], lambda trial: trial.limit(own.budget, now, parent, may_queue=False))
    scope.limit(own.budget, scope.state.spending.since, parent, may_queue=False)
    if parent.account and scope.account:
        _hold_closing_turn(parent, ANSWER_BYTES * len(parent.state.calls))
        scope.account.announce()
        await asyncio.sleep(0)  # Sub-agents that start together are all announced before any takes a share.
        _hold_closing_turn(scope, ANSWER_BYTES)
    try:
        await scope.open(scope.due)
        await drive(scope)
    except ModelError as error:
        if error.retryable or error.kind == "auth":  # An outage is no answer: the whole run can resume later.
            raise
        scope.record(Ended("failed", error=redact(str(error))))


def _hold_closing_turn(scope: AgentScope, growth: int) -> None:
    assert scope.account
    request, sent = scope.request(), scope.state.sent
    if sent.sample:  # The hooks will do to the closing turn what they did to the last step.
        request = request.replace(instructions=sent.instructions, tools=sent.tools)
    elif isinstance(given := scope.agent.instructions, str):
        tools = [tool.spec for tool in scope.tools.values() if tool.offered and tool.enabled is True]
        request = request.replace(instructions=given, tools=tools)
    scope.account.hold_closing_turn(scope.agent.models[0], request, growth)
