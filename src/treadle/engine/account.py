"""One agent's draw on the ledgers above it, and the cheaper ways to make a request before giving up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from treadle.core.errors import LimitReached, ModelError
from treadle.core.messages import Message, Request, ToolSpec, User
from treadle.core.short_view import short_view
from treadle.core.state import State
from treadle.core.usage import Usage
from treadle.ports import Ledger, Provider, Reservation
from treadle.ports.ledger import worst_case
from treadle.ports.price import Price

# Tokens of output: what most replies fit in, what a closing turn needs, and what is worth any input at all.
AMPLE, BRIEF, FEWEST = 1_024, 256, 32
CLOSING_BYTES = 500
"""Room for the closing prompt and a small result, on top of the growth that the last step showed."""
CLOSING_SHARE, CLOSING_VIEW = 0.05, (1_500, 8_000)
"""A closing turn's short view gets this share of the limit, within so many bytes."""
SMALLEST_VIEW = 2_000
"""With fewer bytes of view than this, a model has too little to take another step on."""


class Payment(Struct):
    """A request as it can be paid for. `size` is that of the whole, and `short_view` what it was cut to."""

    request: Request
    reservation: Reservation
    size: int
    short_view: int | None = None


class _Shortened(Struct):
    """A request on a short view, the bound on its input, and the bytes that the view was cut to."""

    request: Request
    tokens: int
    size: int


class Account:
    """`ledgers` are in the order in which they are asked. With `may_queue`, a new run waits for others."""

    def __init__(self, ledgers: Sequence[Ledger], state: State, may_queue: bool) -> None:
        self.ledgers, self._state, self._may_queue = ledgers, state, may_queue
        self._closing_views: dict[Provider, int] = {}  # The bytes of a closing turn's short view.
        self._bare_tokens: tuple[object, int] = None, 0  # Its other input, and what that depends on.
        self._empty_size: tuple[object, int] = None, 0

    async def pay(self, model: Provider, request: Request, extends: bool, wanted: int, least: int) -> Payment:
        """Reserve a request with up to `wanted` output, or raise `LimitReached`.

        `extends` says that the request begins with the last step's. `least` is the output that a cut-off
        reply has shown to be needed, or 0.
        """
        request = replace(request, max_tokens=wanted)
        state, size = self._state, await model.measure_async(request)
        tokens, growth = self._bound(model, size, extends)
        step = request.purpose == "step"
        closing, first = step and bool(state.limited), step and not (state.spending.steps or state.limited)
        hold = Usage() if closing else self._closing_cost(model, request, tokens + growth) if step else None
        refusals: list[LimitReached] = []

        async def reserve(tokens: int, floor: int, hold: Usage | None) -> Reservation | None:
            ample, floor = wanted if least or closing else AMPLE, min(wanted, max(floor, least))
            queues = first and self._may_queue
            reservation = Reservation(self, model.price, tokens, wanted, ample, floor, hold, queues)
            try:
                for ledger in self.ledgers:
                    await ledger.reserve(reservation)
            except BaseException as error:
                self.settle(reservation, Usage())
                if not isinstance(error, LimitReached):
                    raise
                refusals.append(LimitReached(error.reason, error.detail, error.needed, error.budget))
                return None
            return reservation

        if paid := await reserve(tokens, AMPLE, hold):
            return Payment(request, paid, size)
        with suppress(ModelError):
            if counted := await model.count_tokens(request):  # Providers call their counts estimates.
                tokens = min(tokens, int(counted * 1.02) + 64)
        # A brief reply is soon cut off, and on a long view it saves little of the cost.
        long_view = step and not (first or closing) and tokens > CLOSING_VIEW[1]
        if paid := await reserve(tokens, AMPLE if long_view else BRIEF, hold):
            return Payment(request, paid, size)
        short = hold and self._shortened(model, request, hold, min(wanted, max(BRIEF, least)))
        if short and (paid := await reserve(max(short.tokens, state.sent.short_view_floor), BRIEF, hold)):
            return Payment(short.request, paid, size, short.size)
        if first or (step and not state.sent.short_views_save):
            hold = Usage()  # There is no work to report yet, or the hold cannot pay for a closing turn.
        if paid := await reserve(tokens, BRIEF if step and not (first or closing) else FEWEST, hold):
            return Payment(request, paid, size)
        raise refusals[0]

    def settle(self, reservation: Reservation, spent: Usage) -> None:
        for ledger in self.ledgers:
            ledger.settle(reservation, spent)

    def announce(self) -> None:
        for ledger in self.ledgers:
            ledger.hold(self, None)

    def hold_closing_turn(self, model: Provider, request: Request, growth: int) -> None:
        """Keep other agents from spending what this one needs for one more brief request."""
        tokens, _ = self._bound(model, model.measure(request), extends=True)
        for ledger in self.ledgers:
            ledger.hold(self, self._closing_cost(model, request, tokens + growth))

    def release(self) -> None:
        for ledger in self.ledgers:
            ledger.release(self)

    def _bound(self, model: Provider, size: int, extends: bool) -> tuple[int, int]:
        """The most input tokens that a request of `size` bytes can have, and how many of them are new."""
        sample = self._state.sent.sample
        if sample and extends and sample.model == model.name and 0 < sample.size <= size:
            return sample.tokens + size - sample.size, size - sample.size
        return size, 0

    def _closing_cost(self, model: Provider, request: Request, whole_view: int) -> Usage:
        """The worst case of a closing turn, on the whole view or on a short one, whichever is less."""
        if (view := self._closing_views.get(model)) is None:
            limits = ({"tokens": ledger.tokens, "usd": ledger.usd} for ledger in self.ledgers)
            most = min(_input_for(each, model.price, Usage(), CLOSING_VIEW[1]) for each in limits)
            view = int(min(max(CLOSING_SHARE * most, CLOSING_VIEW[0]), CLOSING_VIEW[1]))
            self._closing_views[model] = view
        if (tokens := whole_view + CLOSING_BYTES) > view:
            sample = self._state.sent.sample
            key = model, request.instructions, request.tools[:1], sample and (sample.model, sample.fewest)
            if key != self._bare_tokens[0]:
                self._bare_tokens = key, self._overhead(model, _bare(request))[0]
            tokens = min(tokens, view + self._bare_tokens[1])
        return worst_case(model.price, tokens, BRIEF)

    def _overhead(self, model: Provider, request: Request) -> tuple[int, int]:
        """The most tokens, and the bytes, that a request has apart from its messages."""
        sent, key = self._state.sent, (model, request.instructions, request.tools)
        if key != self._empty_size[0]:
            self._empty_size = key, model.measure(request.replace(messages=[User(".")]))
        size, sample = self._empty_size[1], sent.sample
        known = sample and sample.model == model.name and request.instructions == sent.instructions
        if sample and known and (len(request.tools) <= 1 or request.tools == sent.tools):
            return min(size, sample.fewest or size), size
        return size, size

    def _shortened(self, model: Provider, request: Request, hold: Usage, output: int) -> _Shortened | None:
        """The request on a view that can be paid for, if there is one."""
        if not self._state.sent.short_views_save:
            return None
        closing = bool(self._state.limited)
        request = _bare(request) if closing else request
        overhead, empty = self._overhead(model, request)
        reach = model.measure(request)
        needed = hold + worst_case(model.price, 0, 0) + _output_cost(model.price, reach, output)
        most = min(_input_for(each.available(self), model.price, needed, reach) for each in self.ledgers)
        room = most - overhead
        # Part of the money is left for a longer reply, and for the steps after this one.
        size = int(min(room, reach, max(room * 2 / 3, CLOSING_VIEW[1] if closing else SMALLEST_VIEW)))
        while size >= (CLOSING_BYTES if closing else SMALLEST_VIEW):
            messages = short_view(request.messages, self._state.task, size, whole_task=not closing)
            if not closing and _has_step(request.messages) and not _has_step(messages):
                break  # A model that cannot see what it just did would do it again.
            short = request.replace(messages=messages)
            if (tokens := model.measure(short) - empty) <= room:
                return _Shortened(short, overhead + tokens, size)
            size = size * 3 // 4
        return None


def _has_step(messages: Sequence[Message]) -> bool:
    return any(each.role == "assistant" for each in messages)


def _bare(request: Request) -> Request:
    """Without the tools, which a closing turn may not call. One name stays, as some APIs need one."""
    return request.replace(tools=[ToolSpec(each.name, "", {"type": "object"}) for each in request.tools[:1]])


def _output_cost(price: Price | None, input_tokens: int, output: int) -> Usage:
    return Usage(output_tokens=output, usd=output * price.worst(input_tokens)[1] if price else None)


def _input_for(
    amounts: dict[str, float] | dict[str, float | None], price: Price | None, less: Usage, reach: int
) -> float:
    """The input tokens that `amounts` pay for after `less`, at the prices of a request of up to `reach`."""
    tokens, usd, per_token = amounts.get("tokens"), amounts.get("usd"), price.worst(reach)[0] if price else 0
    by_usd = (usd - (less.usd or 0)) / per_token if usd is not None and per_token else math.inf
    return min(by_usd, math.inf if tokens is None else tokens - less.tokens)
