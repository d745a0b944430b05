"""What a chat shows of a run."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.core.events import Ended, Replied, Said, Started, Stored
from treadle.core.state import USER, State


def transcript(events: Iterable[Stored]) -> list[dict[str, str]]:
    """From one agent's events: what the user said, the words beside calls, and each accepted answer.

    The text that ends a task at a limit has the `reason`, since it may be a digest that no model wrote.
    """
    state, said, reasons = State(), list[tuple[str, str]](), dict[int, dict[str, str]]()
    for event in events:
        if isinstance(event, Said) and event.by == USER and not state.answered:
            said.append(("assistant", state.draft.text))  # The user spoke as the model answered.
        repeated = state.answered
        state.apply(event)
        match event:
            case Started():
                said += [(each.role, each.text) for each in event.history if each.role != "tool"]
                said += [("user", event.task.text)] * (event.blocked is None and not event.waiting)
            case Said(by="user", blocked=None):
                said.append(("user", event.message.text))
            case Replied() if state.draft.reply is None:
                said.append(("assistant", event.reply.text))
            case Ended(status="done" | "limit") if not repeated:
                reasons[len(said)] = {"reason": event.reason} if event.reason else {}
                said.append(("assistant", event.text))
    return [
        {"role": role, "text": text, **reasons.get(at, {})}
        for at, (role, text) in enumerate(said)
        if text.strip()
    ]
