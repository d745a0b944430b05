"""What a ceiling on tokens or dollars must offer: reserve the worst case, settle, release."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from treadle.core.events import StoredBudget
from treadle.core.usage import Usage
from treadle.ports.price import Price


def worst_case(price: Price | None, input_tokens: int, output_tokens: int) -> Usage:
    """The most that a request can cost: no token is read from a cache, and all output is used."""
    usd = None
    if price:
        per_input, per_output = price.worst(input_tokens)
        usd = input_tokens * per_input + output_tokens * per_output + price.request
    return Usage(input_tokens=input_tokens, output_tokens=output_tokens, usd=usd)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Reservation:
    """What one attempt asks of a ledger.

    Args:
        owner: Stands for the agent that asks.
        output_tokens: The output that is wanted. A ledger lowers it to leave something for other attempts,
            but below `ample` only if there is no more, and never below `least`.
        hold: What stays set aside for the agent's closing turn; `None` for as much as before.
        new_run: Nothing is invested yet, so the attempt may wait until other runs have ended.
    """

    owner: object
    price: Price | None
    input_tokens: int
    output_tokens: int
    ample: int
    least: int
    hold: Usage | None
    new_run: bool = False

    @property
    def usage(self) -> Usage:
        return worst_case(self.price, self.input_tokens, self.output_tokens)


class Ledger(ABC):
    """One ceiling of `tokens`, `usd` or both. Its methods never block, and any thread or loop may call them.

    A ledger that outlives the process has `stored`, which runs record. Each run is inside `async with` it.
    """

    tokens: float | None
    usd: float | None
    stored: StoredBudget | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc: object) -> None:
        """Wait until all that was settled and released so far is written."""
        return

    async def usage(self) -> Usage:
        """`spent`, up to date."""
        return self.spent

    @property
    @abstractmethod
    def spent(self) -> Usage:
        """What the attempts that have ended were charged."""

    @abstractmethod
    async def reserve(self, reservation: Reservation) -> None:
        """Set an attempt's worst case aside, or raise `LimitReached`. Waits while money may come back."""

    @abstractmethod
    def settle(self, reservation: Reservation, spent: Usage) -> None:
        """Charge what the attempt cost, and give the rest back. Without a reservation, do nothing."""

    @abstractmethod
    def hold(self, owner: object, wanted: Usage | None) -> None:
        """Set up to `wanted` aside for an agent, within a fair share. `None` only announces the agent."""

    @abstractmethod
    def release(self, owner: object) -> None:
        """Give back what is held for an agent that has stopped."""

    @abstractmethod
    def available(self, owner: object) -> dict[str, float]:
        """By unit, what the agent could reserve now, its own hold included."""
