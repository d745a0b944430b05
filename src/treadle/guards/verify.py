"""Checking an answer before it is accepted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from treadle.core.errors import LimitReached
from treadle.core.events import CallEnded, Checked, Limited, Noted, Said, Stored
from treadle.core.state import USER
from treadle.core.text import clean, clip
from treadle.ports import Context, Hook, Say, Stop
from treadle.runtime.keys import redact
from treadle.runtime.threads import call
from treadle.validation.functions import require_function

Check = Callable[[Any, Context], Any]

_PROVE = "Before this answer is accepted, check it with a further tool call. Then give your final answer."


@dataclass(frozen=True)
class Verify(Hook):
    """Sends an answer back until it passes, and ends the run as `unverified` after `attempts` that do not.

    `check(output, context)`, sync or async, returns `None` to accept, or a complaint for the model.
    `False` and an exception are complaints too. With `True`, the model must make one more successful
    tool call before its answer is accepted.
    """

    nonblocking = True  # Between steps it does nothing.
    check: Check | Literal[True] = True
    attempts: int = 3

    def __post_init__(self) -> None:
        if self.check is not True:
            require_function(self.check, "verify is True or", "output", "context")

    async def turn(self, context: Context) -> Say | Stop | None:
        if context.answer is None or context.closing:
            return None
        record = context.fold(_Record)
        if self.check is not True:
            complaint = await _complaint(self.check, context)
        elif record.asked:
            complaint = "" if record.called else f"You made no successful tool call. {_PROVE}"
        else:
            context.record(Noted("verify", "Asked the model to check its answer.", by="Verify"))
            return Say(_PROVE)
        context.record(Checked(not complaint, complaint))
        if not complaint:
            return None
        if record.sent_back + 1 >= self.attempts:
            return Stop("unverified")
        return Say(f"Your answer was not accepted:\n{complaint}\nPut that right, then answer again.")


async def _complaint(check: Check, context: Context) -> str:
    try:
        verdict = await call(check, context.output, context)
    except LimitReached:
        raise
    except Exception as error:  # A check that breaks has not passed.
        verdict = f"{type(error).__name__}: {error}"
    if verdict is None or verdict is True:
        return ""
    text = "It did not pass the check." if verdict is False else str(verdict)
    return redact(clean(clip(text, context.window // 5)))


class _Record:
    """A verdict counts once the model has been told, since a crash before that repeats the review."""

    def __init__(self) -> None:
        self.sent_back, self.asked, self.called = 0, False, False
        self._last: Stored | None = None

    def apply(self, event: Stored) -> None:
        last, self._last = self._last, event
        if isinstance(event, CallEnded):
            self.called |= not event.result.is_error
        elif isinstance(event, Limited) or (isinstance(event, Said) and event.by == USER):
            self.sent_back, self.asked = 0, False
        elif isinstance(event, Said) and isinstance(last, Checked):
            self.sent_back += not last.passed
        elif isinstance(event, Said) and isinstance(last, Noted) and last.by == "Verify":
            self.asked, self.called = True, False
