"""Between steps and at the end: the hooks' turn, the answer, and the way out at a limit."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from treadle.core import wording
from treadle.core.events import CallEnded, Ended, Limited, Said
from treadle.core.messages import User
from treadle.core.moves import TRIES
from treadle.core.state import CONTINUATION
from treadle.core.text import clean
from treadle.engine.lane import Lane
from treadle.engine.think import context_of
from treadle.ports import Say, Stop


async def between_steps(lane: Lane) -> bool:
    """Give every hook its turn. Returns whether one of them spoke."""
    context, verdicts = context_of(lane), []
    for hook in lane.turners:
        if (verdict := await hook.turn(context)) is not None:
            verdicts.append((hook, verdict))
    for hook, verdict in verdicts:
        if _obey(lane, hook, verdict) and lane.state.limited:
            break
    return bool(verdicts)


async def review(lane: Lane) -> None:
    """Accept the answer, unless it is of the wrong type or a hook objects."""
    try:
        text, value = lane.blueprint.output.read(lane.state.answer)
    except ValueError as error:
        if lane.state.misfits + 1 >= TRIES:
            return close(lane, "invalid_output")
        lane.record(
            Said(
                User(f"Your answer does not match the schema: {error}. Send only the corrected JSON."),
                "output",
            )
        )
        return None
    await lane.log.commit()
    context = context_of(lane, answer=text, output=value)
    for hook in lane.turners:
        if _obey(lane, hook, await hook.turn(context)):
            return None
    lane.record(Ended("done", text=text, output="json" if lane.blueprint.output.schema else "text"))
    return None


def nudge(lane: Lane) -> None:
    reply = lane.state.reply
    if not reply or reply.stop_reason != "length":
        lane.record(Said(User(wording.EMPTY), "loop"))
    elif reply.text.strip() and not reply.tool_calls and not lane.blueprint.output.schema:
        lane.record(Said(User(wording.CONTINUE), CONTINUATION))
    else:
        lane.record(Said(User(wording.REDO), "loop"))


def close(lane: Lane, reason: str) -> None:
    """Stop working. If that was done already, the closing turn itself has failed."""
    state = lane.state
    if state.limited:
        lane.record(_ending(lane))
        return
    if reason == "length" and lane.meter and lane.meter.squeezed:
        reason = lane.meter.squeezed
    if calls := state.calls:
        for call in calls.open:
            cause = (
                f"{wording.why(reason).capitalize()} (timeout)" if reason == "seconds" else "The run stopped"
            )
            lane.record(CallEnded(wording.interrupted(call, call.id in calls.started, cause)))
    pointless = reason in ("refusal", "unverified") or (reason in ("tokens", "usd") and not state.steps)
    wanted = lane.blueprint.closing_turn and not pointless
    lane.record(Limited(reason, wording.closing(reason) if wanted else None))


async def conclude(lane: Lane) -> None:
    """End at a limit. The hooks see the answer, but can no longer send it back."""
    ending = _ending(lane)
    value = lane.blueprint.output.read(ending.text)[1] if ending.output else None
    await lane.log.commit()
    context = context_of(lane, answer=ending.text, output=value)
    for hook in lane.turners:
        await hook.turn(context)
    lane.record(ending)


def _ending(lane: Lane) -> Ended:
    state, output = lane.state, lane.blueprint.output
    assert state.limited
    reason, reply = state.limited.reason, state.reply
    calling = reply and reply.stop_reason == "tool_calls"
    whole = reply and (reply.stop_reason == "end" or (calling and output.schema))
    if (text := state.answer if whole else "").strip() or (text := state.unaccepted).strip():
        with suppress(ValueError):
            return Ended("limit", reason, output.read(text)[0], "json" if output.schema else "text")
    if reason != "refusal" or not text.strip():
        text = wording.digest(
            state, f"{wording.STOPPED} {wording.why(reason)}.", 1_200 if lane.path else 4_000
        )
        if calling and state.answer.strip():  # Words beside a call may be an answer, or only its preamble.
            text = f"{state.answer.strip()}\n\n{text}"
    return Ended("limit", reason, text, None if output.schema else "text")


def _obey(lane: Lane, hook: object, verdict: Any) -> bool:
    if isinstance(verdict, Say):
        lane.record(Said(User(verdict.text), type(hook).__name__))
    elif isinstance(verdict, Stop):
        close(lane, clean(verdict.reason))
    elif verdict is not None:
        raise TypeError(
            f"{type(hook).__name__}.turn returned {verdict!r}. Return Say(text), Stop(reason) or None."
        )
    return verdict is not None
