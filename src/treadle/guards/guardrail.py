"""Checks that block or rewrite what the user and the model say."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from treadle.ports import Block, ConfigError, Context, Filter, Side
from treadle.runtime import threads
from treadle.validation.functions import require_function

Verdict = str | Block | None
Check = Callable[[str, Context], Verdict | Awaitable[Verdict]]


@dataclass(frozen=True, kw_only=True)
class Guardrail(Filter):
    """`input` sees each message of the user, and `output` each text of the model, before anyone else does.

    Each is `check(text, context)`, sync or async, and returns a replacement, a `Block`, or `None` to let the
    text pass. What was blocked or replaced reaches neither the model, a stream nor the log.
    """

    nonblocking = True
    input: Check | None = None
    output: Check | None = None

    def __post_init__(self) -> None:
        if self.input is None and self.output is None:
            raise ConfigError("A Guardrail needs a check, as input= or output=.")
        for side in self.sides:
            require_function(getattr(self, side), f"A guardrail's {side} is", "text", "context")

    @property
    def sides(self) -> tuple[Side, ...]:
        sides = super().sides
        return tuple(side for side in sides if getattr(self, side) is not None)

    async def filter(self, side: Side, text: str, context: Context) -> Verdict:
        verdict: Verdict = await threads.call(getattr(self, side), text, context)
        if not isinstance(verdict, Verdict):
            raise TypeError(
                f"A guardrail's {side} check returned a {type(verdict).__name__}. "
                "Return a replacement, Block(message) or None."
            )
        if verdict not in (None, text):
            verb = "Blocked" if isinstance(verdict, Block) else "Rewrote"
            context.note("guardrail", f"{verb} {'a message' if side == 'input' else 'a reply'}.", side=side)
        return verdict
