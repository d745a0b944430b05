"""Between steps and at the end: the hooks' turn, the answer, and the way out at a limit."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from treadle.core import wording
from treadle.core.errors import ConfigError
from treadle.core.events import Ended, Limited, Said
from treadle.core.messages import User
from treadle.core.moves import TRIES
from treadle.core.state import BLOCKED, CONTINUATION, OUTPUT
from treadle.core.text import clean
from treadle.engine.filters import filtered_message
from treadle.engine.scope import AgentScope
from treadle.engine.think import context_of
from treadle.ports import Say, Stop


async def between_steps(scope: AgentScope) -> bool:
    """Give every hook its turn. Returns whether one of them spoke."""
    context = scope.context = scope.context or context_of(scope)
    verdicts = []
    for hook in scope.hooks["turn"]:
        if (verdict := await hook.turn(context)) is not None:
            verdicts.append((hook, verdict))
    for hook, verdict in verdicts:
        if _obey(scope, hook, verdict) and scope.state.limited:
            break
    return bool(verdicts)


async def listen(scope: AgentScope, last: bool = False) -> bool:
    """Add the user's messages that wait for the run. Returns whether there were any.

    With `last`, the run is about to end, and refuses messages from now on if there are none.
    """
    state, inbox = scope.state, scope.run.inbox
    if scope.path or (state.limited and not state.awaits_message):
        return False
    messages = await inbox.waiting(state, last)
    if state.awaits_message and not messages:
        raise ConfigError(f"Run {scope.run_id} waits for a message that is not in this journal. Pass say=.")
    for said in messages:
        inbox.taken(scope.record(await filtered_message(scope, said)))
        if state.limited:  # It was blocked. The rest wait for the next task.
            break
    return bool(messages)


async def review(scope: AgentScope) -> None:
    """Accept the answer, unless it is of the wrong type or a hook objects."""
    try:
        text, value = scope.agent.output.read(scope.state.draft.text)
    except ValueError as error:
        if scope.state.draft.invalid_answers + 1 >= TRIES:
            return close(scope, "invalid_output")
        complaint = f"Your answer does not match the schema: {error}. Send only the corrected JSON."
        scope.record(Said(User(complaint), OUTPUT))
        return None
    await scope.log.commit()
    context = context_of(scope, answer=text, output=value)
    for hook in scope.hooks["turn"]:
        if _obey(scope, hook, await hook.turn(context)):
            return None
    if not await listen(scope, last=True):
        scope.record(Ended("done", text=text, output="json" if scope.agent.output.schema else "text"))
    return None


def nudge(scope: AgentScope) -> None:
    draft, reply = scope.state.draft, scope.state.draft.reply
    assert reply
    cut_off = reply.stop_reason == "length"
    text = draft.text.strip() or draft.beginning
    if text and not reply.tool_calls and not scope.agent.output.schema:
        scope.record(Said(User(wording.CONTINUE), CONTINUATION))
    else:
        scope.record(Said(User(wording.REDO if cut_off else wording.EMPTY), "loop"))


def close(
    scope: AgentScope, reason: str, detail: str = "", needed: float = 0.0, budget: str | None = None
) -> None:
    """Stop working. If that was done already, the closing turn itself has failed."""
    state = scope.state
    if state.limited and reason != BLOCKED and not state.awaits_message:
        scope.record(_ending(scope))
        return
    cause = wording.TIME_UP if reason == "seconds" else "The run stopped"
    for ended in wording.cut_short(state.open_calls, cause):
        scope.record(ended)
    nothing_to_say = state.awaits_message or (reason in ("tokens", "usd") and not state.spending.steps)
    final = reason in ("refusal", "unverified", BLOCKED)
    wanted = scope.agent.closing_turn and not (nothing_to_say or final)
    scope.record(Limited(reason, wording.closing(reason) if wanted else None, detail, needed, budget))


async def conclude(scope: AgentScope) -> None:
    """End at a limit. The hooks see the answer, but can no longer send it back."""
    ending = _ending(scope)
    value = scope.agent.output.read(ending.text)[1] if ending.output else None
    await scope.log.commit()
    context = context_of(scope, answer=ending.text, output=value)
    for hook in scope.hooks["turn"]:
        await hook.turn(context)
    scope.record(ending)


def _ending(scope: AgentScope) -> Ended:
    state, output = scope.state, scope.agent.output
    assert state.limited
    reason, reply = state.limited.reason, state.draft.reply
    if reason == BLOCKED:
        return Ended("limit", reason, state.limited.detail, None if output.schema else "text")
    calling = reply and reply.stop_reason == "tool_calls"
    whole = reply and (reply.stop_reason == "end" or (calling and output.schema))
    if (text := state.draft.text if whole else "").strip() or (text := state.draft.unreviewed).strip():
        with suppress(ValueError):
            return Ended("limit", reason, output.read(text)[0], "json" if output.schema else "text")
    if reason != "refusal" or not text.strip():
        text = f"Stopped because {wording.why(reason)}. {state.limited.detail}".strip()
        if not scope.agent.filters["output"]:  # A digest quotes results, which no filter has seen.
            text = wording.digest(state, text, 1_200 if scope.path else 4_000)
        # Words beside a call may be an answer, or only its preamble.
        if calling and state.draft.text.strip():
            text = f"{state.draft.text.strip()}\n\n{text}"
    return Ended("limit", reason, text, None if output.schema else "text")


def _obey(scope: AgentScope, hook: object, verdict: Any) -> bool:
    if isinstance(verdict, Say):
        scope.record(Said(User(verdict.text), type(hook).__name__))
    elif isinstance(verdict, Stop):
        close(scope, clean(verdict.reason))
    elif verdict is not None:
        raise TypeError(
            f"{type(hook).__name__}.turn returned {verdict!r}. Return Say(text), Stop(reason) or None."
        )
    return verdict is not None
