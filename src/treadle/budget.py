"""The `Budget` that programs hold, and finding a stored one again from a run's log."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING, Self, get_args

from msgspec.structs import replace

from treadle.core.errors import ConfigError, LimitReached
from treadle.core.events import Period, StoredBudget
from treadle.core.text import clip
from treadle.core.usage import Usage
from treadle.engine.ledgers import Ceiling
from treadle.ports import Ledger, Reservation
from treadle.ports.limits import amount

if TYPE_CHECKING:
    from treadle.journals import Journal

KEY_CHARACTERS = 200


class Budget(Ledger):
    """One ceiling for many runs, on any threads: `Limits(budget=Budget(usd=200))`.

    Once it is empty, further runs end without a request.

    Args:
        journal: A `Journal`, or its path or URL, in which the budget is stored for all processes to share.
            Without one, the budget is this object.
        key: The name that it is stored under, such as `"customer:42"`.
        per: A stored budget starts afresh each `"hour"`, `"day"` or `"month"`, in UTC. With `None`, never.
    """

    def __init__(
        self,
        *,
        usd: float | None = None,
        tokens: int | None = None,
        journal: Journal | str | os.PathLike[str] | None = None,
        key: str | None = None,
        per: Period | None = None,
    ) -> None:
        if usd is None and tokens is None:
            raise ConfigError("A Budget needs usd= or tokens=.")
        self.usd, self.tokens, self.key, self.per = amount("usd", usd), amount("tokens", tokens), key, per
        self._ledger: Ledger
        if journal is None:
            if key is not None or per is not None:
                raise ConfigError("A Budget with key= or per= is stored, and needs journal= too.")
            self._ledger = Ceiling(self.tokens, self.usd)
            return
        if not isinstance(key, str) or not 0 < len(key) <= KEY_CHARACTERS or not key.isprintable():
            raise ConfigError(
                f"A stored Budget needs a key of 1 to {KEY_CHARACTERS} printable characters, "
                f"as in key='customer:42', not {clip(repr(key), 80)}."
            )
        if per is not None and per not in get_args(Period):
            raise ConfigError(f"per is 'hour', 'day', 'month' or None, not {per!r}.")
        from treadle.journals.budgets import stored_ledger

        self._ledger = stored_ledger(journal, StoredBudget(key, per, self.usd, self.tokens))
        self.stored = self._ledger.stored

    def __repr__(self) -> str:
        stored = f", key={self.key!r}, per={self.per!r}" if self.stored else ""
        return f"Budget(usd={self.usd}, tokens={self.tokens}{stored})"

    async def usage(self) -> Usage:
        """What this period has spent, in all processes. Attempts that are under way are not in it yet."""
        return await self._ledger.usage()

    @property
    def spent(self) -> Usage:
        """What the attempts that have ended were charged. For a stored budget, as this process last saw."""
        return self._ledger.spent

    async def reserve(self, reservation: Reservation) -> None:
        try:
            await self._ledger.reserve(reservation)
        except LimitReached as refusal:
            refusal.budget = self.key or ""  # So the log tells a budget from the run's own ceiling.
            raise

    def settle(self, reservation: Reservation, spent: Usage) -> None:
        self._ledger.settle(reservation, spent)

    def hold(self, owner: object, wanted: Usage | None) -> None:
        self._ledger.hold(owner, wanted)

    def release(self, owner: object) -> None:
        self._ledger.release(owner)

    def available(self, owner: object) -> dict[str, float]:
        return self._ledger.available(owner)

    async def __aenter__(self) -> Self:
        await self._ledger.__aenter__()
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self._ledger.__aexit__()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Budget) and other._ledger is self._ledger

    def __hash__(self) -> int:
        return id(self._ledger)


def as_recorded(budget: Ledger | None, journal: Journal | None) -> StoredBudget | None:
    """How a run that is kept in `journal` names its budget. Its own journal may move, and so has no name."""
    if not (budget and (stored := budget.stored)):
        return None
    return replace(stored, journal=None) if journal and journal._database.place == stored.journal else stored


def reopened(journal: Journal | None, at_hand: Ledger | None, recorded: StoredBudget) -> Ledger:
    """The budget that a run of `journal` has recorded. It may well be the one `at_hand`."""
    if at_hand and as_recorded(at_hand, journal) == replace(recorded, override=False):
        return at_hand
    from treadle.journals.journal import journal_at

    if not (found := journal if recorded.journal is None else journal_at(recorded.journal)):
        where = f"the journal {recorded.journal}" if recorded.journal else "the journal of the run"
        raise ConfigError(
            f"The run draws on the budget {recorded.key!r}, in {where}, which this process has not opened. "
            "Pass limits=Limits(budget=...) with that Budget, or with None to go on without one."
        )
    usd = math.inf if recorded.usd is None else recorded.usd  # A budget may count without any ceiling.
    return Budget(usd=usd, tokens=recorded.tokens, journal=found, key=recorded.key, per=recorded.per)  # type: ignore[arg-type]
