"""What the loop says to a model, and for it when it cannot. No code reads these sentences back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import msgspec

from treadle.core.events import CallEnded
from treadle.core.messages import Assistant, Cause, Message, ToolCall, ToolResult
from treadle.core.state import CallState, State
from treadle.core.text import clip

_WHY = {
    "steps": "the step limit was reached",
    "seconds": "the time limit was reached",
    "tokens": "the token limit was reached",
    "usd": "the spending limit was reached",
    "stuck": "the same calls kept giving the same results",
    "length": "the replies kept being cut off at the output limit",
    "refusal": "the model declined",
    "unverified": "no answer passed verification",
    "invalid_output": "the replies were empty or not in the required form",
    "blocked": "a guardrail blocked a message",
    "stopped": "the run was told to stop",
}

CONTINUE = "Your reply was cut off at the output limit. Continue exactly where it stopped, repeating nothing."
REDO = "Your reply was cut off at the output limit, and none of its calls ran. Try again with less output."
EMPTY = "Your reply was empty. Call a tool, or give your answer."
GO_ON = "You may go on now, and call tools again. Continue the task from where you stopped."
WITHHELD_MESSAGE = "[This message was withheld.]"
WITHHELD_REPLY = "The reply did not pass the agent's filters, and was withheld."
UNCHECKED = "The message could not be checked. Send it again."
WAITING = "[The task waits to be checked.]"
EMPTIED = "[This message is empty.]"
LOST = "The process ended."
SAID_INSTEAD = "The user wrote a new message instead."
INTERRUPTED = "The run was interrupted"
TIME_UP = "The time limit was reached (timeout)"


def why(reason: str) -> str:
    return _WHY.get(reason, reason)


def closing(reason: str) -> str:
    return (
        f"You must stop now: {why(reason)}. Call no more tools. Give your best final answer from what you "
        "have, briefly and in the required form, and say what is unfinished."
    )


def edited(arguments: object, inner_call: str | None) -> str:
    which = f"the arguments of {inner_call}" if inner_call else "this call's arguments"
    return f"[A person changed {which} to {msgspec.json.encode(arguments).decode()}.]"


def failure(call: ToolCall, cause: Cause, message: str) -> ToolResult:
    return ToolResult(call.id, f"Error ({cause}): {message}", is_error=True, name=call.name, cause=cause)


def interrupted(call: ToolCall, started: bool, cause: str = INTERRUPTED) -> ToolResult:
    """The result of a call that will get no other."""
    if not started:
        return failure(call, "not_run", f"{cause} before this call started. It had no effect.")
    message = f"{cause} while this call ran. Its outcome is unknown: it may have taken effect."
    return failure(call, "unknown_outcome", f"{message} Check before you repeat it.")


def cut_short(calls: Iterable[CallState], cause: str = INTERRUPTED) -> list[CallEnded]:
    """The events that end these open calls."""
    return [CallEnded(interrupted(each.call, each.started, cause), parent=each.parent) for each in calls]


def signature(call: ToolCall, limit: int = 120) -> str:
    arguments = (f"{name}={msgspec.json.encode(value).decode()}" for name, value in call.arguments.items())
    return clip(f"{call.name}({call.malformed or ', '.join(arguments)})", limit)


def digest(state: State, headline: str, limit: int) -> str:
    """An account of the work on the present task, built without the model: the latest results that fit."""
    messages, pinned = state.conversation.messages, state.conversation.pinned
    work = messages[pinned[0] :] if pinned else []
    for each in state.calls.values():
        if each.result or each.started:
            result = each.result or ToolResult(each.call.id, "It started, and may have taken effect.")
            work += [Assistant("", [each.call]), result]
    lines = result_lines(work, limit + 200)
    return "\n".join(
        [f"{headline} {'Results so far:' if lines else 'There are no results yet.'}", *lines]
    ).strip()


def result_lines(messages: Sequence[Message], limit: int) -> list[str]:
    """A line for each call and its result: the latest, up to the first that passes `limit` characters."""
    calls = {call.id: call for each in messages if isinstance(each, Assistant) for call in each.tool_calls}
    results = [each for each in messages if isinstance(each, ToolResult) and each.call_id in calls]
    width = max(200, (limit - 200) // max(1, len(results)))
    lines: list[str] = []
    for result in reversed(results):
        if limit < 0:
            lines.append(f"- ({len(results) - len(lines)} earlier results left out)")
            break
        lines.append(f"- {signature(calls[result.call_id])}: {clip(result.text, width)}")
        limit -= len(lines[-1])
    return lines[::-1]
