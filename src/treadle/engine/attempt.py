"""One attempt at a reply: reserve its worst case, record it, send it, and settle what it cost."""

from __future__ import annotations

import hashlib
from functools import partial

from msgspec.structs import replace

from treadle.core.errors import ModelError, wrong_type
from treadle.core.events import AttemptFailed, Consulted, Delta, Requested, encode
from treadle.core.messages import Reply, Request, ToolResult, amended
from treadle.core.text import byte_length, clean
from treadle.core.usage import Usage
from treadle.core.view import weight, weight_of_tools
from treadle.engine import output_limit
from treadle.engine.scope import AgentScope
from treadle.ports import Provider
from treadle.ports.ledger import worst_case
from treadle.runtime.keys import redact


async def attempt(scope: AgentScope, model: Provider, request: Request) -> Reply:
    """Raises `ModelError`, or `LimitReached` if the attempt cannot be paid for."""
    asked, event, step = request, _describe(scope, model, request), request.purpose == "step"
    wanted, least = output_limit.choose(scope, model, request)
    account, payment = scope.account, None
    if account:
        extends = event.digest is None and event.instructions is None and event.tools is None
        payment = await account.pay(model, request, extends, wanted or output_limit.default(model), least)
        wanted, paid = payment.reservation.output_tokens, payment.reservation.usage
        request, size, short = replace(payment.request, max_tokens=wanted), payment.size, payment.short_view
        event = replace(event, reserved=paid, size=size, short_view=short, max_tokens=wanted)
    elif wanted and wanted != (request.max_tokens or model.max_tokens):
        request, event = request.replace(max_tokens=wanted), replace(event, max_tokens=wanted)
    seq, spent = scope.record(event).seq, None
    scope.clock.work(1)
    try:
        await scope.log.commit()
        spent = event.reserved  # From here on the outcome is unknown until the model says otherwise.
        emit = partial(_show, scope, seq) if step and scope.log.listener else None
        if not isinstance(reply := await model.reply(request, emit), Reply):
            raise wrong_type(f"The model {model.name}", reply, "Reply")
        reply = _priced(reply, model, request, event.reserved)
        spent = reply.usage
    except BaseException as error:
        kind, text, adjusted = "interrupted", type(error).__name__, False
        if isinstance(error, ModelError):
            output_limit.lower_if_refused(scope, model, asked, wanted, error)
            kind, text, adjusted = error.kind, str(error), error.adjusted
            spent = error.usage or (None if error.free else spent)
        # A provider's error may quote the request or the reply.
        text = kind if scope.filtering else redact(clean(text))
        scope.record(AttemptFailed(seq, kind, text, spent, adjusted))
        raise
    finally:
        scope.clock.work(-1)
        if account and payment:
            account.settle(payment.reservation, spent or Usage())
    if not step:
        scope.record(Consulted(Reply(usage=reply.usage) if scope.filtering else reply, seq))
    elif reply.stop_reason == "length" and output_limit.more_would_help(scope, model, asked, wanted, reply):
        text = f"The reply was cut off at {wanted or spent.output_tokens:,} tokens. Asking again with more."
        scope.record(AttemptFailed(seq, "length", text, spent, adjusted=True))
        raise ModelError(text, adjusted=True, free=False)
    else:
        reply = scope.unrecorded[seq] = amended(reply, "request", seq)
    return reply


def _describe(scope: AgentScope, model: Provider, request: Request) -> Requested:
    """The event for a request, which holds only what the log does not say already."""
    state, sent = scope.state, scope.state.sent
    server = model.address if model.address != sent.server else None
    if request.purpose != "step":
        if scope.filtering:  # Even a fingerprint could give the text away.
            return Requested(model.name, "filter", digest="", server=server)
        return Requested(model.name, request.purpose, digest=fingerprint(request), server=server)
    instructions, tools, window = clean(request.instructions), list(request.tools), scope.window
    return Requested(
        model.name,
        instructions=instructions if instructions != sent.instructions else None,
        tools=tools if tools != sent.tools else None,
        digest=fingerprint(request) if request.messages != state.conversation.view else None,
        window=window if window != sent.window else None,
        server=server,
    )


def fingerprint(request: Request) -> str:
    """Of what the model reads, and so without a result's `cause`."""
    messages = [
        replace(each, cause=None) if isinstance(each, ToolResult) and each.cause else each
        for each in request.messages
    ]
    said = [messages, "" if request.purpose == "step" else clean(request.instructions)]
    return hashlib.sha256(encode(said)).hexdigest()[:16]


def _show(scope: AgentScope, request: int, delta: Delta) -> None:
    if not scope.agent.filters["output"]:  # These show a text once it has passed.
        scope.show(delta, request)


def _priced(reply: Reply, model: Provider, request: Request, reserved: Usage | None) -> Reply:
    """With a cost. Usage that the provider left out is the worst case under a ceiling, else an estimate."""
    usage = reply.usage
    has_output = reply.text or reply.tool_calls or reply.reasoning or reply.stop_reason == "length"
    if missing := not usage.input_tokens or bool(has_output and not usage.output_tokens):
        assumed = reserved or _estimate(request, reply)
        usage = replace(
            usage,
            input_tokens=usage.input_tokens or assumed.input_tokens,
            output_tokens=usage.output_tokens or assumed.output_tokens,
        )
    if model.price and (missing or usage.usd is None):
        cost = model.price.cost(usage)
        if reserved and not reply.usage.input_tokens:
            cost = worst_case(model.price, usage.input_tokens, usage.output_tokens).usd or 0
        usage = replace(usage, usd=max(cost, usage.usd or 0))
    return reply if usage is reply.usage else replace(reply, usage=usage, estimated=missing)


def _estimate(request: Request, reply: Reply) -> Usage:
    overhead = byte_length(request.instructions) + weight_of_tools(request.tools)
    read = overhead + sum(map(weight, request.messages))
    return Usage(input_tokens=read // 4, output_tokens=(weight(reply.message) + len(reply.reasoning)) // 4)
