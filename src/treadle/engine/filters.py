"""Passing the user's and the model's words through an agent's filters, before the log has them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import TypeVar

from msgspec.structs import replace

from treadle.core import wording
from treadle.core.errors import LimitReached
from treadle.core.events import AttemptFailed, Consulted, Limited, Resumed, Said, Started, Stored, TextDelta
from treadle.core.messages import Reply, Request, User
from treadle.core.state import BLOCKED, Spending, Tree
from treadle.core.text import clean
from treadle.engine.log import Log
from treadle.engine.retries import consult
from treadle.engine.scope import AgentScope
from treadle.ports import Block, Context, Side

M = TypeVar("M", bound=Started | Said)


async def filtered_message(scope: AgentScope, event: M) -> M:
    message = _message(event)
    verdict = await _verdict(scope, "input", message.text) if event.blocked is None else message.text
    if isinstance(verdict, Block):
        return _withheld(event, verdict.message)
    changed = verdict != message.text
    return _with(event, message.replace(text=verdict or wording.EMPTIED)) if changed else event


async def filtered_reply(scope: AgentScope, request: Request) -> Reply:
    """`consult`, for an agent with output filters. A reply that does not pass is paid for, and not kept."""
    reply = await consult(scope, request)
    if request.purpose != "step" or not reply.text.strip():
        return reply
    del scope.unrecorded[reply.request]
    whole = replace(scope.state.draft, reply=reply).text  # With the cut-off text that the reply continues.
    try:
        if isinstance(verdict := await _verdict(scope, "output", whole), Block):
            raise LimitReached(BLOCKED, verdict.message)
    except BaseException:
        scope.record(AttemptFailed(reply.request, "withheld", wording.WITHHELD_REPLY, reply.usage))
        raise
    if verdict != whole:
        shown = len(commonprefix([whole.removesuffix(reply.text), verdict]))  # noqa: RUF071 (not paths)
        reply = reply.replace(text=verdict[shown:], reasoning="", native=None)
    await scope.log.commit()
    scope.show(TextDelta(reply.text), reply.request)
    scope.unrecorded[reply.request] = reply
    return reply


def unchecked(scope: AgentScope, events: Sequence[Stored]) -> list[Stored]:
    """An agent's opening events, as they may be recorded if its filters have not seen the message in them."""
    given = _opening_message(scope, events)
    return [_withheld(given, wording.UNCHECKED) if given and each is given else each for each in events]


async def record_opening(
    scope: AgentScope, events: Sequence[Stored], limit: Callable[[AgentScope], None]
) -> None:
    """Record an agent's first events in this process. `limit` puts the limits of a scope in force.

    The filters work on a log of their own, whose events follow the message. So the message is stored in one
    write with the events before it, and no crash leaves a run that has begun and lacks its task.
    """
    if (given := _opening_message(scope, events)) is None:
        for event in events:
            scope.log.record(event, event.path)
        return
    trial, checked = _trial_scope(scope, events[0], _message(given)), None
    ending: list[Stored] = []
    try:
        limit(trial)
        with trial.deadline():
            checked = await filtered_message(trial, given)
    except LimitReached as reached:
        ending = [Limited(reached.reason, None, reached.detail, reached.needed, reached.budget)]
    finally:
        trial.log.close()
        trial.close()
        for event in events:
            event = (checked or _withheld(given, wording.UNCHECKED)) if event is given else event
            scope.log.record(event, event.path)
        offset = len(scope.tree.events)
        for event in (*trial.tree.events, *ending):
            settles = isinstance(event, Consulted | AttemptFailed)
            scope.record(replace(event, request=event.request + offset) if settles else event)  # type: ignore[union-attr]


def _trial_scope(scope: AgentScope, first: Stored, message: User) -> AgentScope:
    assert isinstance(first, Started | Resumed)
    log = Log(Tree(), None, 0)
    log.clock = scope.clock
    trial = AgentScope(scope.agent, replace(scope.run, log=log), scope.path)
    state, real = trial.state, scope.state
    state.task, state.limits = message, first.limits
    state.conversation.extend(first.history if isinstance(first, Started) else real.conversation.messages)
    if isinstance(first, Resumed) and not first.afresh:
        state.spending = Spending(real.spending.total, real.spending.total, before=real.spending.before)
    return trial


async def _verdict(scope: AgentScope, side: Side, text: str) -> str | Block:
    """The text as the last filter leaves it, or the first `Block`."""
    scope.filtering += 1
    try:
        for each in scope.agent.filters[side]:
            verdict = await each.filter(side, text, Context(scope, lambda request: consult(scope, request)))
            if isinstance(verdict, Block):
                return verdict
            text = text if verdict is None else clean(verdict)
    finally:
        scope.filtering -= 1
    return text


def _opening_message(scope: AgentScope, events: Sequence[Stored]) -> Started | Said | None:
    """The event that has the user's message, if the agent filters those."""
    for event in events if scope.agent.filters["input"] else ():
        match event:
            case Started(waiting=False) | Said(by="user"):
                return event
    return None


def _message(event: Started | Said) -> User:
    return event.task if isinstance(event, Started) else event.message


def _with(event: M, message: User) -> M:
    return replace(event, **{"task" if isinstance(event, Started) else "message": message})


def _withheld(event: M, answer: str) -> M:
    return replace(_with(event, User(wording.WITHHELD_MESSAGE)), blocked=answer)
