"""One think turn, through the hooks."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from msgspec.structs import replace

from treadle.core.events import Consulted, Replied
from treadle.core.history import with_unique_ids
from treadle.core.messages import Reply, ToolCall
from treadle.core.text import clean
from treadle.engine.attempts import checked, consult
from treadle.engine.context import Context, Proceed
from treadle.engine.lane import Lane
from treadle.runtime.threads import call


async def think(lane: Lane) -> None:
    if lane.instructions is None:
        lane.instructions = await _instructions(lane)
    request = 0
    try:
        reply = checked(await _through_hooks(lane)(lane.request()), "A think hook")
        if lane.unsettled and lane.unsettled[-1][1] is reply:
            request = lane.unsettled.pop()[0]
    finally:
        while lane.unsettled:  # Paid for, but a hook put something else in its place.
            seq, paid = lane.unsettled.pop(0)
            lane.record(Consulted(paid, seq))
    lane.record(Replied(_sound(reply, lane), request))


def context_of(lane: Lane, **fields: Any) -> Context:
    return Context(lane, lambda request: _through_hooks(lane)(request), **fields)


def _through_hooks(lane: Lane) -> Proceed:
    proceed: Proceed = partial(consult, lane)
    for hook in reversed(lane.thinkers):
        proceed = _around(hook.think, Context(lane, proceed), proceed)
    return proceed


def _around(think: Any, context: Context, proceed: Proceed) -> Proceed:
    return lambda request: think(request, context, proceed)


async def _instructions(lane: Lane) -> str:
    given, schema = lane.blueprint.instructions, lane.blueprint.output.schema
    text = given if isinstance(given, str) else await call(given, context_of(lane)) or ""
    if schema:
        text += f"\n\nGive your final answer as JSON alone, matching this JSON Schema:\n{json.dumps(schema)}"
    return clean(text).strip() if schema else clean(text)


def _sound(reply: Reply, lane: Lane) -> Reply:
    """The reply with calls that can be stored, under ids that are unique in the whole run."""
    if not reply.tool_calls:
        return reply
    taken = lane.log.tree.call_ids
    calls = [
        call if call.malformed is not None else ToolCall.parse(call.id, call.name, call.arguments)
        for call in reply.tool_calls
    ]
    return replace(reply, tool_calls=with_unique_ids(calls, taken, len(taken)))
