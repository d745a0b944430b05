"""One step's request, through the think hooks, and its reply into the log."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from msgspec.structs import force_setattr, replace

from treadle.core.errors import wrong_type
from treadle.core.events import Consulted, Noted, Replied
from treadle.core.messages import Reply, Request, amended, storable_calls, with_unique_ids
from treadle.core.text import clean
from treadle.engine.filters import filtered_reply
from treadle.engine.retries import consult
from treadle.engine.scope import AgentScope
from treadle.ports import Context, Proceed


async def think(scope: AgentScope) -> None:
    if scope.instructions is None:
        scope.instructions = await _instructions(scope)
    scope.proceed, request = scope.proceed or _through_hooks(scope), 0
    asked = await _without_hidden_tools(scope) if scope.conditional else scope.request()
    try:
        if not isinstance(reply := await scope.proceed(asked), Reply):
            raise wrong_type("A think hook", reply, "Reply")
        if scope.unrecorded.get(reply.request) == reply:
            request = scope.unrecorded.pop(reply.request).request
    finally:
        for seq in [*scope.unrecorded]:  # Paid for, but a hook put another reply in its place.
            scope.record(Consulted(replace(scope.unrecorded.pop(seq), request=0), seq))
    taken = scope.state.call_ids
    calls = with_unique_ids(storable_calls(reply.tool_calls), taken, len(taken))
    force_setattr(reply := amended(reply, "tool_calls", calls), "request", 0 if request else reply.request)
    scope.record(Replied(reply, request))


def context_of(
    scope: AgentScope, call_id: str = "", answer: str | None = None, output: Any = None
) -> Context:
    return Context(scope, scope.proceed or _through_hooks(scope), call_id, answer, output)


async def _without_hidden_tools(scope: AgentScope) -> Request:
    """A tool that appears goes last, so that a provider can keep its cache of the others."""
    context, request, ranks = context_of(scope), scope.request(), scope.state.sent.ranks
    hidden = {name for name in scope.conditional if not await scope.tools[name].is_enabled(context)}
    shown = [spec for spec in request.tools if spec.name not in hidden]
    return request.replace(tools=sorted(shown, key=lambda spec: ranks.get(spec.name, len(ranks))))


def _through_hooks(scope: AgentScope) -> Proceed:
    proceed: Proceed = partial(filtered_reply if scope.agent.filters["output"] else consult, scope)
    for hook in reversed(scope.hooks["think"]):
        proceed = _around(hook.think, Context(scope, proceed), proceed)
    return proceed


def _around(think: Any, context: Context, proceed: Proceed) -> Proceed:
    return lambda request: think(request, context, proceed)


async def _instructions(scope: AgentScope) -> str:
    agent = scope.agent
    parts = [await agent.instructions_for(context_of(scope))]
    for toolset in agent.toolsets:
        if text := getattr(toolset, "instructions", ""):
            parts.append(text)
            # Recorded because a replay opens no toolset.
            scope.record(Noted("instructions", data={"text": text}, by="Toolset"))
    if schema := agent.output.schema:
        parts.append(
            f"Give your final answer as JSON alone, matching this JSON Schema:\n{json.dumps(schema)}"
        )
    return clean("\n\n".join(parts).strip() if parts[1:] else parts[0])
