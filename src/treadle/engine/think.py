"""One think turn, through the hooks."""

from __future__ import annotations

import json
from collections.abc import Collection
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
        lane.proceed = lane.proceed or _through_hooks(lane)
        reply = checked(await lane.proceed(lane.request()), "A think hook")
        if lane.unsettled and lane.unsettled[-1][1] is reply:
            request = lane.unsettled.pop()[0]
    finally:
        while lane.unsettled:  # Paid for, but a hook put something else in its place.
            seq, paid = lane.unsettled.pop(0)
            lane.record(Consulted(paid, seq))
    if reply.tool_calls:
        reply = _sound(reply, lane.state.call_ids, parsed=bool(request) and lane.blueprint.all_is_ours)
    lane.record(Replied(reply, request))


def context_of(lane: Lane, **fields: Any) -> Context:
    return Context(lane, lane.proceed or _through_hooks(lane), **fields)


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


def _sound(reply: Reply, taken: Collection[str], parsed: bool) -> Reply:
    """The reply with calls that can be stored, under ids that are unique in the whole run."""
    calls = with_unique_ids(
        reply.tool_calls if parsed else [*map(_parsed, reply.tool_calls)], taken, len(taken)
    )
    return reply if parsed and calls == reply.tool_calls else replace(reply, tool_calls=calls)


def _parsed(call: ToolCall) -> ToolCall:
    return call if call.malformed is not None else ToolCall.parse(call.id, call.name, call.arguments)
