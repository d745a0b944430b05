"""A model that says what it was told to."""

from __future__ import annotations

import asyncio
import inspect
import re
from collections.abc import Iterable
from typing import Any

from treadle.core.errors import ConfigError, ModelError
from treadle.core.events import TextDelta
from treadle.core.messages import Reply, Request, ToolCall
from treadle.core.usage import Usage
from treadle.core.view import weight
from treadle.ports import Emit, Provider
from treadle.ports.price import Price
from treadle.providers.prices import as_price


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A turn that calls a tool. The loop gives it an id."""
    return ToolCall.parse("", name, arguments)


class Script(Provider):
    """A model that gives its `turns` in order. `requests` is what it was sent.

    A turn is a string (an answer), a `call`, a list of calls, a whole `Reply`, an exception to raise, or
    a function of the `Request` that returns one of these. Any iterable will do, also an endless one.
    Usage is reported as a token for every four bytes.
    """

    name = "script"
    price: Price | None = None
    context_window: int | None = None

    def __init__(
        self, turns: Iterable[Any], *, price: Price | None = None, context_window: int | None = None
    ) -> None:
        self._turns = iter(turns if isinstance(turns, Iterable) and not isinstance(turns, str) else [turns])
        self.price, self.context_window = as_price(price), context_window
        self.requests: list[Request] = []

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        self.requests.append(request)
        spent = ModelError(f"The script has no turn left for request {len(self.requests)}.", "bad_request")
        turn = next(self._turns, spent)
        turn = turn(request) if callable(turn) else turn
        turn = await turn if inspect.isawaitable(turn) else turn
        await asyncio.sleep(0)  # As any real model does.
        reply = _reply(turn)
        if emit:
            for word in re.findall(r"\s*\S+|\s+", reply.text):
                emit(TextDelta(word))
        if reply.usage != Usage():
            return reply
        sent = (sum(map(weight, request.messages)) + len(request.instructions)) // 4
        said = min(weight(reply.message) // 4, request.max_tokens or 2**40)
        return reply.replace(usage=Usage(input_tokens=sent, output_tokens=said))


def _reply(turn: Any) -> Reply:
    match turn:
        case BaseException():
            raise turn
        case Reply():
            return turn
        case str():
            return Reply(turn)
        case ToolCall():
            return Reply(tool_calls=[turn])
        case list() | tuple() if all(isinstance(each, ToolCall) for each in turn):
            return Reply(tool_calls=turn)
    raise ConfigError(f"{turn!r} is no turn. Give a string, a call(...), a list of calls, or a function.")
