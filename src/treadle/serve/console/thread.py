"""A run as a chat: the transcript, with the calls and the notes that a reader wants beside it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from treadle.core import events as ev
from treadle.core.messages import User
from treadle.core.state import USER, State
from treadle.observe.report.entries import Call, Note
from treadle.observe.report.outline import Outline

_NOTED = (ev.HandedOff, ev.AttemptFailed, ev.Limited, ev.Compacted, ev.Resumed, ev.Checked)


@dataclass
class Message:
    """`form` is that of `Ended.output`."""

    key: str
    kind: str
    text: str
    form: str | None = "text"
    reasoning: str = ""
    calls: Sequence[Call] = ()
    sent: User | None = None
    label: str = ""


def pending(outline: Outline) -> list[ev.ApprovalRequested]:
    """The calls that can be decided. One may wait while others of its step still run."""
    return list(outline.tree.root.pending()) if outline.tree.status in ("paused", "running") else []


def thread(outline: Outline) -> Iterator[Message | Note]:
    """Without the calls that are `pending`, which have cards of their own."""
    notes = {each.event.seq: each for each in outline.root.entries if isinstance(each, Note)}
    state, waiting = State(), {asked.call.id for asked in pending(outline)}
    for event in outline.tree.root.events:
        key, note, answered = f"m{event.seq}", notes.get(event.seq), state.answered
        if isinstance(event, ev.Said) and event.by == USER and not answered and state.draft.text.strip():
            yield Message(f"{key}-draft", "assistant", state.draft.text)  # The user spoke as it answered.
        state.apply(event)
        if isinstance(event, ev.Started):
            earlier = [each for each in event.history if each.role != "tool" and each.text.strip()]
            yield from (Message(f"h{at}", each.role, each.text) for at, each in enumerate(earlier))
        match event:
            case ev.Started(task=sent, blocked=None, waiting=False) | ev.Said(sent, "user", blocked=None):
                label = "Steering" if note and note.who == "Steering" else ""
                yield Message(key, "user", sent.text, sent=sent, label=label)
            case ev.Replied(reply) if state.draft.reply is None:
                calls = [outline.calls[id] for id in state.calls if id not in waiting]
                if calls or reply.text.strip() or reply.reasoning:
                    yield Message(key, "assistant", reply.text, reasoning=reply.reasoning, calls=calls)
            case ev.Ended("done" | "limit") if not answered:
                reasoning = state.draft.reply.reasoning if state.draft.reply else ""
                yield Message(key, "assistant", event.text, event.output, reasoning)
            case _ if note and (note.who == "Guardrail" or _worth_a_line(event)):
                yield note
    text = state.draft.text or state.draft.beginning
    if text and outline.tree.status == "running" and not state.answered:  # It is being checked, or continued.
        yield Message("unreviewed", "assistant", text)


def _worth_a_line(event: ev.Event) -> bool:
    return bool(event.forked_from) if isinstance(event, ev.Resumed) else isinstance(event, _NOTED)
