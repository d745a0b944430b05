"""The ledger that lives in memory, for a run's own ceiling and for a `Budget` that is not stored."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import threading
from typing import NamedTuple

from treadle.core.errors import LimitReached
from treadle.core.usage import Usage
from treadle.ports.ledger import Ledger, Reservation, worst_case
from treadle.runtime.slots import blocked_loops, wake

_NOTHING = Usage()


class _Waiter(NamedTuple):
    """Runs that have begun come before new ones, and otherwise the first to ask is the first served."""

    new_run: bool
    ticket: int
    reservation: Reservation
    blocked: tuple[asyncio.AbstractEventLoop, ...]  # Attempts on these loops cannot end while it waits.
    answer: asyncio.Future[LimitReached | None]


class Balance:
    """Every ledger's sums. `left` is, by unit, the limit less all that is spent, reserved or held."""

    def __init__(self, tokens: float | None, usd: float | None, spent: Usage = _NOTHING) -> None:
        self.tokens, self.usd, self._spent = tokens, usd, spent
        limits = {"tokens": tokens, "usd": usd}
        self.left = {unit: most - _in(unit, spent) for unit, most in limits.items() if most is not None}
        self.held: dict[object, Usage] = {}

    @property
    def spent(self) -> Usage:
        """What the attempts that have ended were charged."""
        return self._spent

    def available(self, owner: object) -> dict[str, float]:
        held = self.held.get(owner, _NOTHING)
        return {unit: left + _in(unit, held) for unit, left in self.left.items()}

    def hold_share(self, owner: object, wanted: Usage, announced: int) -> None:
        """Hold up to `wanted`, and leave as much for each of the `announced` agents that hold nothing yet."""
        held = self.held.get(owner, _NOTHING)
        fair = {unit: _in(unit, wanted) for unit in ("tokens", "usd")}
        for unit, left in self.left.items():
            fair[unit] = max(_in(unit, held), min(fair[unit], (left + _in(unit, held)) / (announced + 2)))
        self.set_hold(owner, Usage(input_tokens=int(fair["tokens"]), usd=fair["usd"]))

    def grant(self, asked: Reservation) -> Usage | LimitReached:
        """Take the attempt's worst case from what is left and return it, or say why not."""
        held, price, output = self.held.get(asked.owner, _NOTHING), asked.price, asked.output_tokens
        hold = held if asked.hold is None else asked.hold
        for unit, left in self.left.items():
            per_input, per_token, fee = (
                (*price.worst(asked.input_tokens), price.request) if unit == "usd" and price else (1, 1, 0)
            )
            free = left + _in(unit, held) - _in(unit, hold) - asked.input_tokens * per_input - fee
            if free < per_token * asked.least:
                return self._refusal(unit, asked)
            if per_token:  # At most half, since an attempt whose outcome is lost is charged in full.
                affordable = free / per_token
                share = max(affordable / max(2, len(self.held)), asked.ample)
                output = min(output, max(asked.least, int(min(affordable, share))))
        asked.output_tokens = output
        self.exchange(_NOTHING, usage := asked.usage)
        if hold != held or asked.owner not in self.held:
            self.set_hold(asked.owner, hold)
        return usage

    def _refusal(self, unit: str, asked: Reservation) -> LimitReached:
        form = "${:,.4f}" if unit == "usd" else "{:,.0f} tokens"
        cost = _in(unit, worst_case(asked.price, asked.input_tokens, asked.least))
        figures = map(form.format, (_in(unit, self._spent), getattr(self, unit), cost))
        return LimitReached(unit, "Spent {} of {}; the next step could have cost {}.".format(*figures), cost)

    def set_hold(self, owner: object, hold: Usage) -> None:
        self.exchange(self.held.get(owner, _NOTHING), hold)
        self.held[owner] = hold

    def exchange(self, returned: Usage, taken: Usage) -> None:
        for unit in self.left:
            self.left[unit] += (getattr(returned, unit) or 0) - (getattr(taken, unit) or 0)


class Ceiling(Balance, Ledger):
    def __init__(self, tokens: float | None, usd: float | None, spent: Usage = _NOTHING) -> None:
        super().__init__(tokens, usd, spent)
        self._lock = threading.Lock()
        self._reserved: dict[Reservation, tuple[Usage, asyncio.AbstractEventLoop]] = {}
        self._announced: set[object] = set()  # Agents that hold nothing yet.
        self._queue: list[_Waiter] = []
        self._tickets = itertools.count()

    async def reserve(self, reservation: Reservation) -> None:
        loop = asyncio.get_running_loop()
        with self._lock:
            if not self._queue and isinstance(granted := self.grant(reservation), Usage):
                self._reserved[reservation] = granted, loop
                return
            answer: asyncio.Future[LimitReached | None] = loop.create_future()
            new_run = reservation.new_run and reservation.owner not in self.held
            waiter = _Waiter(new_run, next(self._tickets), reservation, blocked_loops.get(), answer)
            heapq.heappush(self._queue, waiter)
            self._serve()
        try:
            refusal = await answer
        except asyncio.CancelledError:
            self.settle(reservation, _NOTHING)  # It may have been granted just before the cancellation.
            raise
        if refusal:
            raise refusal

    def settle(self, reservation: Reservation, spent: Usage) -> None:
        with self._lock:
            if reserved := self._reserved.pop(reservation, None):
                self._spent += spent
                self.exchange(reserved[0], spent)
            if self._queue:
                self._serve()

    def hold(self, owner: object, wanted: Usage | None) -> None:
        with self._lock:
            if wanted is None:
                self._announced.add(owner)
                return
            self._announced.discard(owner)
            self.hold_share(owner, wanted, len(self._announced))

    def release(self, owner: object) -> None:
        with self._lock:
            self._announced.discard(owner)
            self.exchange(self.held.pop(owner, _NOTHING), _NOTHING)
            self._serve()

    def _serve(self) -> None:
        """Answer the waiters in order, up to the first that has to go on waiting."""
        while self._queue:
            waiter = self._queue[0]
            loop = waiter.answer.get_loop()
            if not (waiter.answer.done() or loop.is_closed()):
                outcome = self.grant(waiter.reservation)
                refusal = outcome if isinstance(outcome, LimitReached) else None
                if isinstance(outcome, Usage):
                    self._reserved[waiter.reservation] = outcome, loop
                elif self._may_get_more(waiter):
                    return
                wake(waiter.answer, refusal)
            heapq.heappop(self._queue)

    def _may_get_more(self, waiter: _Waiter) -> bool:
        in_flight = any(loop not in waiter.blocked for _, loop in self._reserved.values())
        return in_flight or (waiter.new_run and bool(self.held))


def _in(unit: str, usage: Usage) -> float:
    return usage.tokens if unit == "tokens" else usage.usd or 0.0
