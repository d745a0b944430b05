"""One owner for each run: taking a lease, keeping it alive, and giving it up."""

from __future__ import annotations

import asyncio
import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from treadle.core.errors import RunBusy, TreadleError
from treadle.core.events import Ended, Said, Stored, decode, encode
from treadle.journals.batches import Batch
from treadle.journals.databases import Mode
from treadle.journals.processes import this_process
from treadle.journals.tables import Owner, Storage, Tables, missing
from treadle.ports.journal import RunStatus
from treadle.runtime import threads
from treadle.runtime.forks import reset_after_fork

T = TypeVar("T")

POLL_SECONDS = 0.4
"""How often an owner reads its leases, to renew them and to find requests to cancel."""

PROBE_POLLS = 4
"""How many polls an owner whose lease seems over is given to renew it."""

RELEASE_SECONDS = 5.0
"""How long a run that has ended waits for its lease to go. After that, the lease expires by itself."""

SMALL_BYTES = 2**16
"""Up to this size, a write may be done on the event loop."""

_log = logging.getLogger("treadle")


class _OwnLeases:
    """This process's leases by epoch. Held weakly, so that a lease that is never released expires."""

    def __init__(self) -> None:
        self.leases: WeakValueDictionary[int, Lease] = WeakValueDictionary()
        self.lock = threading.RLock()


_own = reset_after_fork(_OwnLeases(), _OwnLeases.__init__)


def is_live(owner: Owner | None) -> bool:
    return owner is not None and _may_be_live(owner) and (owner.process == this_process() or owner.left > 0)


def _may_be_live(owner: Owner) -> bool:
    return owner.epoch in _own.leases if owner.process == this_process() else not owner.process.has_ended()


def _poll_seconds(lease_seconds: float) -> float:
    return min(POLL_SECONDS, lease_seconds / 6)


async def with_run_locked(
    storage: Storage, id: str, work: Callable[[Tables, Owner | None, bool], T], mode: Mode
) -> T:
    """What `work(tables, owner, live)` returns, in a transaction in which nobody else can change the run.

    The clock alone never ends a lease, as it may have been set, or the machine may have slept. An owner whose
    expiry is past, or too far ahead, is probed: the expiry is set to a negative mark, and the owner counts as
    live if its heartbeat soon overwrites the mark.
    """
    probed: Owner | None = None

    def attempt(tables: Tables) -> T | Owner:
        owner = tables.owner(id, lock=True)
        if owner is None or not _may_be_live(owner):
            return work(tables, owner, False)
        if probed and owner.epoch == probed.epoch:
            return work(tables, owner, owner.expires != probed.expires)
        if owner.process == this_process() or 0 < owner.left < owner.seconds + 1:
            return work(tables, owner, True)
        mark = min(owner.expires, 0) or -1 - secrets.randbits(48)  # Reuses the mark of another probe.
        tables.set_expiry(owner.epoch, mark)
        return owner._replace(expires=mark)

    while isinstance(outcome := await storage.run(attempt, mode), Owner):
        probed = outcome
        await asyncio.sleep(PROBE_POLLS * _poll_seconds(outcome.seconds))
    return outcome


def busy(id: str, owner: Owner) -> RunBusy:
    if owner.process == this_process():
        return RunBusy(f"Run {id!r} is owned by another task of this process. Wait for it, or cancel it.")
    return RunBusy(
        f"Run {id!r} is owned by {owner.process}. Wait for it, or cancel it. "
        f"If that process is frozen or gone, its lease ends in {min(abs(owner.left), owner.seconds):.0f} s."
    )


def _evict(tables: Tables, id: str, owner: Owner) -> None:
    """Remove a lease. A request to cancel that its owner did not act on is carried out here."""
    tables.revoke(owner.epoch)
    if owner.cancel:
        end_as_cancelled(tables, id)


def end_as_cancelled(tables: Tables, id: str) -> bool:
    """End a run that has no owner, unless it has ended already."""
    if tables.status(id) not in ("running", "paused"):
        return False
    last, status = tables.head(id)
    ended = Ended("cancelled", seq=last.seq + 1, at=round(time.time(), 3), elapsed=last.elapsed)
    tables.append(id, Batch([ended], RunStatus("cancelled", None, status.usage)))
    return True


def _read_after(tables: Tables, id: str, after: Stored | None) -> tuple[int, list[Stored]]:
    """The `seq` of `after` and the later events, if the log has that very event. Else 0 and the whole log."""
    if after and after.seq > 0:
        events = tables.read(id, after.seq - 1)
        if events and events[0] == decode(encode(after)):  # Storing turns a tuple into a list.
            return after.seq, events[1:]
    return 0, tables.read(id)


class Lease:
    """Implements `ports.Lease`. Every write names its `epoch`, a number that each claim draws anew."""

    def __init__(self, heartbeat: Heartbeat, id: str, on_cancel: Callable[[], None]) -> None:
        self.heartbeat, self.id, self.epoch = heartbeat, id, secrets.randbits(63)
        self.after = 0
        self.events: Sequence[Stored] = ()
        self.granted = self._closing = False
        self._storage, self._seconds = heartbeat.storage, heartbeat.seconds
        self._on_cancel: Callable[[], None] | None = on_cancel

    async def take(self, *, create: bool, after: Stored | None) -> None:
        def claim(tables: Tables, owner: Owner | None, live: bool) -> tuple[int, list[Stored]]:
            if owner:
                if live and owner.epoch != self.epoch:
                    raise busy(self.id, owner)
                _evict(tables, self.id, owner)
            known, events = _read_after(tables, self.id, after)
            if not (known or events or create):
                raise missing(self.id, self._storage.database)
            if self.epoch in _own.leases:  # Unless the caller has given up meanwhile.
                tables.grant(self.id, self.epoch, self._seconds)
            return known, events

        def claim_new(tables: Tables) -> bool:
            """There is no log to read and no owner to probe, so the event loop may do this."""
            new = not (tables.owner(self.id, lock=True) or tables.status(self.id))
            return new and bool(claim(tables, None, False))

        await self._storage.database.__aenter__()
        with _own.lock:
            _own.leases[self.epoch] = self
        try:
            if not (create and self._storage.run_inline(claim_new, "write")):
                self.after, self.events = await with_run_locked(self._storage, self.id, claim, "write")
        except BaseException as error:  # After a cancellation, the claim may still be committed.
            await self._release(delete_row=not isinstance(error, TreadleError))
            raise
        self.granted = True
        self.heartbeat.start()

    def append_now(self, events: Sequence[Stored], status: RunStatus, *, durable: bool) -> bool:
        def store(tables: Tables) -> bool:
            if small := (batch := Batch(events, status)).size <= SMALL_BYTES:
                self._store(batch, tables)
            return small

        if durable and len(_own.leases) > 1:  # An fsync here would hold up the other runs.
            return False
        began = time.time()
        try:
            stored = self._storage.run_inline(store, "durable" if durable else "write")
        except Exception:  # `append` meets the error again, and raises it.
            return False
        return bool(stored) and not self._stalled(began)

    async def append(self, events: Sequence[Stored], status: RunStatus, *, durable: bool) -> None:
        batch, began = Batch(events, status), time.time()
        await self._storage.run(partial(self._store, batch), "durable" if durable else "write")
        if self._stalled(began):
            await self._storage.run(self._renew, "write")

    async def messages(self, *, last: bool) -> Sequence[Said]:
        mode: Mode = "write" if last or self._closing else "read"

        def read(tables: Tables) -> list[Said]:
            if mode == "write":  # First, since it locks the row that `Journal.say` looks at.
                tables.set_closing(self.epoch, last)
            if (messages := tables.messages(self.id)) and last:
                tables.set_closing(self.epoch, False)
            return messages

        self._closing = last
        return await self._storage.run_short(read, mode)

    def post(self, said: Said) -> None:
        self._storage.submit(lambda tables: tables.post(self.id, said), "durable").result()

    def _stalled(self, began: float) -> bool:
        """A process that froze just after its commit must learn of a new owner before it starts a tool."""
        # Not the monotonic clock, which stands still while a machine sleeps.
        return time.time() - began > self._seconds / 2

    def _store(self, batch: Batch, tables: Tables) -> None:
        if not tables.extend(self.id, batch, self.epoch, 0.6 * self._seconds):
            self._renew(tables)
            tables.append(self.id, batch)

    def _renew(self, tables: Tables) -> None:
        if not tables.renew(self.epoch, self._seconds):
            raise RunBusy(
                f"This process no longer owns run {self.id!r}: its lease ran out, and the run was taken "
                "over, cancelled or deleted. Leave the run to its new owner."
            )

    async def release(self) -> None:
        await self._release(delete_row=True)

    async def _release(self, *, delete_row: bool) -> None:
        def release(tables: Tables) -> bool:
            if (owner := tables.owner(self.id, lock=True)) and owner.epoch == self.epoch:
                _evict(tables, self.id, owner)
            return True

        with _own.lock:
            if _own.leases.pop(self.epoch, None) is None:
                return
        self._on_cancel = None
        try:
            async with asyncio.timeout(RELEASE_SECONDS):
                try:
                    if delete_row:
                        await self._storage.run_short(release, "write")
                finally:
                    await self._storage.database.__aexit__()
        except (TreadleError, TimeoutError) as error:
            _log.debug("The lease of run %r is left to expire: %r", self.id, error)

    def interrupt(self) -> None:
        on_cancel, self._on_cancel = self._on_cancel, None
        try:
            if on_cancel:
                on_cancel()
        except Exception:  # One run's callback must not stop the others' heartbeat.
            _log.exception("Run %r could not be told to stop", self.id)


class Heartbeat:
    """Renews all of a journal's leases at once, on a thread, so that a blocked event loop loses none."""

    def __init__(self, storage: Storage, seconds: float) -> None:
        self.storage, self.seconds = storage, seconds
        self._job: threads.Job[None] | None = None
        reset_after_fork(self, Heartbeat._stopped)

    def start(self) -> None:
        with _own.lock:
            if self._job is None or self._job.done:
                self._job = threads.start(self._run)

    def _stopped(self) -> None:
        self._job = None

    def _run(self) -> None:
        renewed, going = time.monotonic(), True
        while going:
            time.sleep(_poll_seconds(self.seconds))
            if due := time.monotonic() - renewed > self.seconds / 4:
                renewed = time.monotonic()
            with suppress(TreadleError):  # The next append reports a journal that stays out of reach.
                going = self._beat(due)

    def _beat(self, renew: bool) -> bool:
        """Tell the runs that were cancelled or taken over. False once there are no leases to keep."""

        def beat(tables: Tables) -> dict[int, tuple[float, bool]]:
            if renew:
                tables.renew_all(list(leases), self.seconds)
            return tables.leases(list(leases))

        with _own.lock:  # Without the lock, this could reopen a database that the last release just closed.
            held = _own.leases.values()
            leases = {lease.epoch: lease for lease in held if lease.heartbeat is self and lease.granted}
            if not leases:
                self._stopped()
                return False
            job = self.storage.submit(beat, "write" if renew else "read")
        found = job.result()
        for epoch, lease in leases.items():
            if epoch not in found or found[epoch][1]:
                lease.interrupt()
        # A lease has too little time or too much if the clock was set, or if another process probes it.
        on_time = renew or all(self.seconds / 2 < left < self.seconds + 1 for left, _ in found.values())
        return on_time or self._beat(renew=True)
