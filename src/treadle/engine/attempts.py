"""Getting one reply out of the models: reserved, recorded, retried."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import random
from contextlib import AsyncExitStack

from msgspec.structs import replace

from treadle.core.errors import ModelError
from treadle.core.events import AttemptFailed, Consulted, Delta, Requested, encode
from treadle.core.messages import Reply, Request, User
from treadle.core.text import clean
from treadle.core.usage import Usage
from treadle.engine.ceilings import MAX_TOKENS
from treadle.engine.lane import Lane
from treadle.ports import Emit, Provider
from treadle.runtime.keys import redact

BACKOFF, LONGEST_BACKOFF = 0.5, 30.0
CLOSING_BYTES = 500
"""Room for the closing prompt and a small result, on top of the growth that the last step showed."""


async def consult(lane: Lane, request: Request) -> Reply:
    """Try each model in order, then back off and try again those that may yet succeed."""
    models, asked = list(lane.blueprint.models), request
    errors: dict[Provider, ModelError] = {}
    for round in itertools.count():
        for model in list(models):
            try:
                return await (_queued if model.slots else _attempt)(lane, model, asked)
            except ModelError as error:
                if error.kind == "overflow":
                    raise
                errors[model] = error
                too_late = (error.retry_after or 0) > lane.due - lane.clock.now()
                retries = min(model.retries, 1) if request.purpose == "summary" else model.retries
                if not error.retryable or round >= retries or too_late:
                    models.remove(model)
                if error.feedback:
                    asked = request.replace(messages=[*request.messages, User(error.feedback)])
        if not models:
            break
        backoff = min(BACKOFF * 2**round, LONGEST_BACKOFF) * random.uniform(0.5, 1)
        await asyncio.sleep(
            max(backoff, *((errors[model].retry_after or 0) + backoff / 4 for model in models))
        )
    *earlier, last = errors.values()
    if earlier:
        last.args = ("; then ".join(str(each) for each in errors.values()),)
        last.retryable = any(each.retryable for each in errors.values())
    raise last


async def _queued(lane: Lane, model: Provider, request: Request) -> Reply:
    async with AsyncExitStack() as stack:
        with lane.clock.queued():
            await stack.enter_async_context(model.slots)  # type: ignore[arg-type]
        return await _attempt(lane, model, request)


async def _attempt(lane: Lane, model: Provider, request: Request) -> Reply:
    event = describe(lane, model, request)
    reserved = None
    if lane.meter:
        size = model.measure(request)
        tokens, growth = bound(lane, model, event, size)
        wanted = (
            request.max_tokens or model.max_tokens or min(MAX_TOKENS, (model.context_window or 2**20) // 4)
        )
        closing = (
            None
            if request.purpose != "step"
            else 0
            if lane.state.limited
            else tokens + growth + CLOSING_BYTES
        )
        first = not lane.path and not lane.state.steps and not lane.state.limited
        reserved = await lane.meter.reserve(model.price, tokens, wanted, closing, first)
        request, event = (
            request.replace(max_tokens=reserved.output_tokens),
            replace(event, reserved=reserved, size=size),
        )
    seq, spent = lane.record(event).seq, None
    lane.clock.count(working=1)
    try:
        await lane.log.commit()
        spent = reserved  # From here on the outcome is unknown until we hear otherwise.
        reply = await model.reply(request, _emitter(lane, seq) if request.purpose == "step" else None)
        reply = _priced(checked(reply, f"The model {model.name}"), model, reserved)
        spent = reply.usage
    except BaseException as error:
        known = isinstance(error, ModelError)
        spent = None if isinstance(error, ModelError) and error.free else spent
        kind = error.kind if isinstance(error, ModelError) else "interrupted"
        lane.record(
            AttemptFailed(seq, kind, redact(clean(str(error) if known else type(error).__name__)), spent)
        )
        raise
    finally:
        lane.clock.count(working=-1)
        if lane.meter and reserved:
            lane.meter.settle(reserved, spent or Usage())
    if request.purpose == "step":
        lane.unsettled.append((seq, reply))
    else:
        lane.record(Consulted(reply, seq))
    return reply


def describe(lane: Lane, model: Provider, request: Request) -> Requested:
    """The event for a request, which holds only what the log does not say already."""
    if request.purpose != "step":
        return Requested(model.name, request.purpose, digest=fingerprint(request))
    state, instructions, tools = lane.state, clean(request.instructions), list(request.tools)
    window = lane.blueprint.models[0].context_window
    return Requested(
        model.name,
        instructions=instructions if instructions != state.instructions else None,
        tools=tools if tools != state.offered else None,
        digest=fingerprint(request) if request.messages != state.conversation.view else None,
        window=window if window != state.window else None,
    )


def fingerprint(request: Request) -> str:
    said = [request.messages, "" if request.purpose == "step" else clean(request.instructions)]
    return hashlib.sha256(encode(said)).hexdigest()[:16]


def bound(lane: Lane, model: Provider, event: Requested, size: int) -> tuple[int, int]:
    """The most input tokens that a request of `size` bytes can have, and how many of them are new."""
    sample = lane.state.sample
    extends = event.digest is None and event.instructions is None and event.tools is None
    if sample and extends and sample.model == model.name and 0 < sample.size <= size:
        return sample.tokens + size - sample.size, size - sample.size
    return size, 0


def checked(reply: object, source: str) -> Reply:
    if not isinstance(reply, Reply):
        raise TypeError(f"{source} returned {type(reply).__name__}, where a treadle.Reply is needed.")
    return reply


def _priced(reply: Reply, model: Provider, reserved: Usage | None) -> Reply:
    usage = reply.usage
    if reserved and not usage.input_tokens:  # The provider kept quiet, so assume the worst.
        usage = (
            replace(reserved, output_tokens=usage.output_tokens, usd=None)
            if usage.output_tokens
            else reserved
        )
    if usage.usd is None and model.price:
        usage = replace(usage, usd=model.price.cost(usage))
    return reply if usage is reply.usage else reply.replace(usage=usage)


def _emitter(lane: Lane, seq: int) -> Emit | None:
    if (listener := lane.log.listener) is None:
        return None

    def emit(delta: Delta) -> None:
        listener(type(delta)(clean(delta.text), seq=seq, path=lane.path))

    return emit
