"""Token and dollar limits, kept by reserving each attempt's worst case before it is made."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Sequence

from treadle.core.errors import ConfigError, LimitReached
from treadle.core.limits import amount
from treadle.core.usage import Price, Usage
from treadle.runtime.slots import wake

MAX_TOKENS = 8_192
"""The output limit under a ceiling, where the model has none set."""
CLOSING_TOKENS = 256
"""The output that is kept back for a closing turn."""
_FEWEST = 32  # An attempt with less output than this is not worth its input.
_AMPLE = 1_024  # With less than this, an attempt waits for others to give back what they did not use.

Amounts = dict[str, float]  # By unit: "tokens" and "usd".

_lock = threading.Lock()


class Account:
    """One ceiling. `left` is the limit less all that is spent, reserved or held for closing turns."""

    def __init__(self, tokens: float | None, usd: float | None) -> None:
        self.left = {unit: limit for unit, limit in (("tokens", tokens), ("usd", usd)) if limit is not None}
        self._spent = Usage()
        self._flying = self._holders = 0
        self._waiters: list[asyncio.Future[None]] = []


class Budget(Account):
    """One ceiling for many runs in a process, on any threads: `Limits(budget=Budget(usd=200))`.

    Once it is empty, further runs end without a request.
    """

    def __init__(self, *, usd: float | None = None, tokens: int | None = None) -> None:
        if usd is None and tokens is None:
            raise ConfigError("A Budget needs usd= or tokens=.")
        self.usd, self.tokens = amount("usd", usd), amount("tokens", tokens)
        super().__init__(self.tokens, self.usd)

    @property
    def spent(self) -> Usage:
        """What the attempts that have ended were charged."""
        return self._spent

    def __repr__(self) -> str:
        return f"Budget(usd={self.usd}, tokens={self.tokens})"


def _amounts(usage: Usage) -> Amounts:
    return {"tokens": usage.tokens, "usd": usage.usd or 0.0}


def _worst(price: Price | None, input_tokens: int, output_tokens: int) -> Usage:
    usd = None
    if price:
        per_input, per_output = price.worst(input_tokens)
        usd = input_tokens * per_input + output_tokens * per_output + price.request
    return Usage(input_tokens=input_tokens, output_tokens=output_tokens, usd=usd)


def _closing(price: Price | None, input_tokens: int) -> Amounts:
    # Twice the output, because an attempt may reserve only half of what is left.
    return _amounts(_worst(price, input_tokens, 2 * CLOSING_TOKENS))


_NOTHING: Amounts = {"tokens": 0, "usd": 0.0}


class Meter:
    """One agent's draw on all the ceilings above it."""

    def __init__(self, accounts: Sequence[Account]) -> None:
        self.accounts = accounts
        self.squeezed: str | None = None  # The unit that lowered the last step's output limit.
        self._held = _NOTHING

    async def reserve(
        self,
        price: Price | None,
        input_tokens: int,
        wanted: int,
        closing_input: int | None,
        first: bool = False,
    ) -> Usage:
        """Reserve the input and up to `wanted` output, or raise `LimitReached`.

        Enough stays back for a closing turn of `closing_input` tokens: for none at 0, and as much as
        before at `None`. A run's `first` attempt may wait for other runs, and has nothing to close yet.
        """
        if first and self._held is not _NOTHING:
            self.close()  # Or a retry would wait for what its own failed attempt kept back.
        while True:
            with _lock:
                hold = self._held if closing_input is None else _NOTHING
                hold = _closing(price, closing_input) if closing_input else hold
                output, unit, tightest = self._affordable(price, input_tokens, wanted, hold)
                if output >= min(wanted, _AMPLE) or not (tightest._flying or (first and tightest._holders)):
                    if first and output < min(wanted, _FEWEST):
                        hold = _NOTHING
                        output, unit, _ = self._affordable(price, input_tokens, wanted, hold)
                    if output < min(wanted, _FEWEST):
                        raise LimitReached(unit)
                    reserved = _worst(price, input_tokens, output)
                    self.squeezed = unit if output < wanted else None
                    self._hold(hold)
                    self._move(_amounts(reserved), _NOTHING, flying=1)
                    return reserved
                turn = asyncio.get_running_loop().create_future()
                tightest._waiters.append(turn)
            await turn

    def settle(self, reserved: Usage, spent: Usage) -> None:
        with _lock:
            for account in self.accounts:
                account._spent += spent
            self._move(_amounts(spent), _amounts(reserved), flying=-1)
            self._wake()

    def hold(self, price: Price | None, closing_input: int, spare: int) -> None:
        """Before sub-agents spend, keep back a closing turn, if possible with `spare` more input."""
        with _lock:
            least, most = _closing(price, closing_input), _closing(price, closing_input + spare)
            for account in self.accounts:
                for unit, left in account.left.items():
                    free = max(0, left + self._held[unit] - least[unit])
                    most[unit] = min(most[unit], least[unit] + free / 3)
            self._hold(most)

    def close(self) -> None:
        with _lock:
            self._hold(_NOTHING)
            self._wake()

    def _affordable(
        self, price: Price | None, input_tokens: int, wanted: int, hold: Amounts
    ) -> tuple[int, str, Account]:
        fixed = _amounts(_worst(price, input_tokens, 0))
        per_output = {"tokens": 1.0, "usd": price.worst(input_tokens)[1] if price else 0.0}
        best: tuple[int, str, Account] = wanted, "", self.accounts[0]
        for account in self.accounts:
            for unit, left in account.left.items():
                free = left + self._held[unit] - hold[unit] - fixed[unit]
                output = 0 if free < 0 else free / 2 / per_output[unit] if per_output[unit] else math.inf
                if output < best[0]:
                    best = int(output), unit, account
        return best

    def _hold(self, hold: Amounts) -> None:
        self._move(hold, self._held, holders=(hold is not _NOTHING) - (self._held is not _NOTHING))
        self._held = hold

    def _move(self, taken: Amounts, returned: Amounts, flying: int = 0, holders: int = 0) -> None:
        for account in self.accounts:
            account._flying += flying
            account._holders += holders
            for unit in account.left:
                account.left[unit] += returned[unit] - taken[unit]

    def _wake(self) -> None:
        for account in self.accounts:
            waiters, account._waiters = account._waiters, []
            for turn in waiters:
                wake(turn)
