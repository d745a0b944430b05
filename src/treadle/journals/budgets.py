"""The ledger that lives in a journal, where every process reserves against it."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import os
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary, WeakValueDictionary

from msgspec.structs import replace

from treadle.core.errors import ConfigError, JournalError, LimitReached
from treadle.core.events import StoredBudget
from treadle.core.usage import Usage
from treadle.engine.ledgers import Balance
from treadle.journals.budget_tables import BudgetTables, SetAside, period_at, period_end
from treadle.journals.databases import Connection
from treadle.journals.databases.base import RETRY_SECONDS
from treadle.journals.journal import Journal
from treadle.journals.leases import RELEASE_SECONDS
from treadle.ports import Ledger, Reservation
from treadle.runtime import threads
from treadle.runtime.forks import fork_safe_lock, in_forked_child, reset_after_fork
from treadle.runtime.slots import blocked_loops, wake

POLL_SECONDS = 0.005, 0.2
"""The first and the longest pause before an attempt that waits for other processes' money asks again."""
REST_SECONDS = 50e-6, 0.05
"""The pause after a transaction, for each live agent and at most.

A transaction reads every live agent's rows, so with many of them it pays to let changes gather.
"""

_log = logging.getLogger("treadle")

_lock = fork_safe_lock()
_journals: WeakValueDictionary[str, Journal] = WeakValueDictionary()
_ledgers: WeakValueDictionary[tuple[Journal, StoredBudget], StoredLedger] = WeakValueDictionary()
_ids: WeakKeyDictionary[object, int] = WeakKeyDictionary()
in_forked_child(_ids.clear)


def stored_ledger(journal: Journal | str | os.PathLike[str], budget: StoredBudget) -> StoredLedger:
    """Equal budgets share a ledger, and those at one location share its connections."""
    if isinstance(journal, str | os.PathLike):
        opened = Journal(journal)
        location = opened._database.name if opened._database.dialect == "sqlite" else os.fspath(journal)
        with _lock:
            journal = _journals.setdefault(location, opened)
    if not isinstance(journal, Journal):
        raise ConfigError(f"journal takes a Journal, or its path or URL, not a {type(journal).__name__}.")
    with _lock:
        return _ledgers.setdefault((journal, budget), StoredLedger(journal, budget))


def _id(reservation_or_owner: object) -> int:
    """The id of its row. It is the same in every ledger, so two limits on one key charge an attempt once."""
    with _lock:
        return _ids.get(reservation_or_owner) or _ids.setdefault(reservation_or_owner, secrets.randbits(63))


class _Settle(NamedTuple):
    """Remove a reservation and charge `spent`, or remove a hold."""

    id: int
    spent: Usage = Usage()


class _Hold(NamedTuple):
    id: int
    wanted: Usage
    announced: int  # How many other agents hold nothing yet.


class _Waiter(NamedTuple):
    """`asked` is a copy of the reservation, whose owner is an id. The answer is its output, or an error."""

    id: int
    asked: Reservation
    blocked: tuple[asyncio.AbstractEventLoop, ...]
    answer: asyncio.Future[int | Exception]


class _Round(NamedTuple):
    """What one transaction is to do. `own` has this ledger's rows, and for an attempt its event loop."""

    changes: Sequence[_Settle | _Hold]
    waiters: Sequence[_Waiter]
    own: dict[int, asyncio.AbstractEventLoop | None]
    renew: bool


class StoredLedger(Ledger):
    """No caller touches the database. One thread writes the changes in order, many to a transaction.

    That thread lives while anything is set aside, and renews those rows as a heartbeat renews leases.
    """

    stored: StoredBudget

    def __init__(self, journal: Journal, budget: StoredBudget) -> None:
        self.tokens, self.usd = budget.tokens, budget.usd
        self.stored = replace(budget, journal=journal._database.place)
        self._journal, self._database = journal, journal._database
        self._balance = Balance(self.tokens, self.usd)  # As of the last transaction.
        self._spent = Usage()
        self._reset()
        reset_after_fork(self, StoredLedger._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._changes: list[_Settle | _Hold] = []  # Until they are committed.
        self._waiters: dict[int, _Waiter] = {}
        self._flushes: list[asyncio.Future[None]] = []
        self._own: dict[int, asyncio.AbstractEventLoop | None] = {}
        self._announced: set[int] = set()
        self._writing = self._has_news = False

    async def __aenter__(self) -> Self:
        await self._database.__aenter__()
        return self

    async def __aexit__(self, *exc: object) -> None:
        with suppress(TimeoutError):  # The thread goes on trying.
            async with asyncio.timeout(RELEASE_SECONDS):
                try:
                    await self._flush()
                finally:
                    await self._database.__aexit__()

    @property
    def spent(self) -> Usage:
        return self._spent

    async def usage(self) -> Usage:
        def read(connection: Connection) -> Usage:
            if self._database.is_outdated(connection):
                return Usage()
            tables = BudgetTables(self._database, connection, self.stored)
            return tables.standing(period_at(self.stored.per, time.time()))[0]

        async with self._database:
            await self._flush()
            self._spent = spent = (
                Usage() if self._journal._absent() else await self._database.run(read, "read")
            )
        return spent

    async def reserve(self, reservation: Reservation) -> None:
        id, owner, loop = _id(reservation), _id(reservation.owner), asyncio.get_running_loop()
        asked = dataclasses.replace(reservation, owner=owner)
        waiter = _Waiter(id, asked, blocked_loops.get(), loop.create_future())
        with self._changed:
            self._own[id], self._own[owner], self._waiters[id] = loop, None, waiter
            self._notify()
        try:
            answer = await waiter.answer
        except asyncio.CancelledError:
            self.settle(reservation, Usage())  # It may be granted at this very moment.
            raise
        if isinstance(answer, LimitReached):
            with self._changed:
                self._own.pop(id, None)
        if isinstance(answer, Exception):
            self.settle(reservation, Usage())
            raise answer
        reservation.output_tokens = answer

    def settle(self, reservation: Reservation, spent: Usage) -> None:
        self._remove(_Settle(_id(reservation), spent))

    def release(self, owner: object) -> None:
        self._remove(_Settle(_id(owner)))

    def hold(self, owner: object, wanted: Usage | None) -> None:
        id = _id(owner)
        with self._changed:
            if wanted is None:
                self._announced.add(id)
                return
            self._announced.discard(id)
            self._own[id] = None
            self._changes.append(_Hold(id, wanted, len(self._announced)))
            self._notify()

    def available(self, owner: object) -> dict[str, float]:
        return self._balance.available(_id(owner))

    def _remove(self, change: _Settle) -> None:
        with self._changed:
            self._announced.discard(change.id)
            self._waiters.pop(change.id, None)
            if change.id in self._own:
                del self._own[change.id]
                self._changes.append(change)
                self._notify()

    async def _flush(self) -> None:
        with self._changed:
            if not self._changes:
                return
            self._flushes.append(written := asyncio.get_running_loop().create_future())
            self._notify()
        await written

    def _notify(self) -> None:
        self._has_news = True
        self._changed.notify()
        if not self._writing:
            threads.start(self._write)
            self._writing = True

    def _write(self) -> None:
        beat, renewed, pause = self._journal.lease / 4, time.monotonic(), POLL_SECONDS[0]
        while True:
            with self._changed:
                if not (self._has_news or self._own):
                    self._writing = False
                    return
                until_beat = renewed + beat - time.monotonic()
                self._changed.wait_for(
                    lambda: self._has_news, min(pause, until_beat) if self._waiters else until_beat
                )
                pause = min(2 * pause, POLL_SECONDS[1]) if not self._has_news else POLL_SECONDS[0]
                if renew := time.monotonic() >= renewed + beat:
                    renewed = time.monotonic()
                work = _Round([*self._changes], [*self._waiters.values()], dict(self._own), renew)
                flushes, self._flushes, self._has_news = self._flushes, [], False
            answers = self._commit(work) if work.changes or work.waiters or renew else {}
            with self._changed:
                del self._changes[: len(work.changes)]
                for id, answer in answers.items():
                    if waiter := self._waiters.pop(id, None):
                        wake(waiter.answer, answer)
            for flush in flushes:
                wake(flush)
            if (rest := len(self._balance.held) * REST_SECONDS[0]) > 0.001:
                time.sleep(min(rest, REST_SECONDS[1]))

    def _commit(self, work: _Round) -> dict[int, Any]:
        """The answers to waiters, by id. Without the database, nothing is granted."""
        try:
            job = self._database.submit(partial(self._transact, work), "durable")
            self._balance, answers = job.result(RETRY_SECONDS + 15)
        except Exception as error:
            frozen = JournalError(f"The journal {self._database.name} does not answer. Check it, then retry.")
            failure = frozen if isinstance(error, TimeoutError) else error
            if any(isinstance(change, _Settle) and change.spent != Usage() for change in work.changes):
                _log.warning(
                    "The budget %r will be charged an attempt's worst case. %s", self.stored.key, failure
                )
            return {waiter.id: failure for waiter in work.waiters}
        self._spent = self._balance.spent
        return answers

    def _transact(self, work: _Round, connection: Connection) -> tuple[Balance, dict[int, Any]]:
        """Safe to repeat: a charge goes with the removal of a row, and a grant replaces its own row."""
        tables = BudgetTables(self._database, connection, self.stored)
        tables.lock()
        if work.renew:
            tables.renew(work.own, self._journal.lease)
        rows, period = tables.set_aside(), period_at(self.stored.per, time.time())
        ended = {id: row.usage for id, row in rows.items() if row.lost and id not in work.own}
        ended.update(change for change in work.changes if isinstance(change, _Settle))
        for id, spent in ended.items():
            if row := rows.pop(id, None):
                tables.remove(id)
                if row.period is not None and spent != Usage():
                    tables.charge(row.period, spent)

        balance = Balance(self.tokens, self.usd, tables.spent(period))
        reserved = {id: row.usage for id, row in rows.items() if row.period == period}
        for id, row in rows.items():
            if row.period is None:
                balance.set_hold(id, row.usage)
        balance.exchange(Usage(), sum(reserved.values(), Usage()))
        for change in work.changes:
            if isinstance(change, _Hold) and change.id in work.own:
                balance.hold_share(*change)

        answers = self._serve(work, balance, reserved, period)
        if granted := [id for id, answer in answers.items() if isinstance(answer, int)]:
            tables.charge(period, Usage())  # So that the period is listed, with today's limits.
        for id in granted:
            tables.put(id, SetAside(period, reserved[id]), self._journal.lease)
        for id in work.own.keys() & balance.held.keys():
            if id not in rows or rows[id].usage != balance.held[id]:
                tables.put(id, SetAside(None, balance.held[id]), self._journal.lease)
        return balance, answers

    def _serve(
        self, work: _Round, balance: Balance, reserved: dict[int, Usage], period: str
    ) -> dict[int, Any]:
        """Answer the waiters up to the first that has to go on waiting. Runs that have begun come first."""

        def is_new(waiter: _Waiter) -> bool:
            return waiter.asked.new_run and waiter.asked.owner not in balance.held

        answers: dict[int, int | LimitReached] = {}
        for waiter in sorted(work.waiters, key=lambda waiter: (waiter.id not in reserved, is_new(waiter))):
            asked, earlier = dataclasses.replace(waiter.asked), reserved.get(waiter.id)
            balance.exchange(earlier or Usage(), Usage())
            if isinstance(outcome := balance.grant(asked), Usage):
                answers[waiter.id], reserved[waiter.id] = asked.output_tokens, outcome
                continue
            balance.exchange(Usage(), earlier or Usage())
            in_flight = any(work.own.get(id) not in waiter.blocked for id in reserved)
            may_get_more = in_flight or (is_new(waiter) and balance.held)
            hopeless = isinstance(Balance(self.tokens, self.usd, balance.spent).grant(asked), LimitReached)
            # Attempts that waited with a reservation in hand could wait for each other.
            if may_get_more and not hopeless and earlier is None:
                break
            answers[waiter.id] = self._named(outcome, period)
        return answers

    def _named(self, refusal: LimitReached, period: str) -> LimitReached:
        key, per = self.stored.key, self.stored.per
        detail = f"The budget {key!r} is used up. {refusal.detail}"
        if per:
            detail += f" It starts afresh at {period_end(per, period):%Y-%m-%d %H:%M} UTC."
        return LimitReached(refusal.reason, detail, refusal.needed, key)
