"""A run's events on their way to its state, its journal and its readers, in that order."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from math import floor
from typing import TypeVar

from msgspec.structs import replace

from treadle.core.events import CallStarted, Ended, Event, Path, Stored
from treadle.core.state import Tree
from treadle.engine.clock import Clock
from treadle.ports import Lease, RunStatus
from treadle.ports.journal import status_of

E = TypeVar("E", bound=Stored)
Listener = Callable[[Event], None]
Watcher = Callable[[Stored], None]


class Log:
    """The one writer of a run's events. The first `stored` events of `tree` are in the journal already.

    `listener` sees an event only once it is stored, so that no caller sees what a crash could lose.
    `watchers` see it at once, in the task where it happens, and must not raise.
    """

    def __init__(
        self, tree: Tree, lease: Lease | None, stored: int, listener: Listener | None = None
    ) -> None:
        self.tree, self.listener, self.lease, self._stored = tree, listener, lease, stored
        self.watchers: Sequence[Watcher] = ()
        self.clock = Clock(tree.events[-1].elapsed if tree.events else 0.0)
        self.recorded = self._closed = False
        self._loop, self._lock = asyncio.get_running_loop(), threading.RLock()
        self._due: asyncio.Handle | None = None
        self._writer: asyncio.Task[None] | None = None

    def record(self, event: E, path: Path = (), flush: bool = True) -> E:
        """Add an event. It is written as soon as this task yields, together with any that follow it."""
        tree = self.tree
        with self._lock:
            seq, parent = len(tree.events) + 1, event.parent or tree.states[path].call_id
            at, elapsed = floor(time.time() * 1000) / 1000, floor(self.clock.now() * 1000) / 1000
            tree.apply(event := replace(event, seq=seq, path=path, parent=parent, at=at, elapsed=elapsed))
            self.recorded = True
            for watcher in self.watchers:
                watcher(event)
        if self.lease and flush:
            self._due = self._due or self._loop.call_soon(self._flush_if_open)
        elif self.listener and flush:
            self._announce(tree.events[self._stored :])
        return event

    def note(self, event: Stored, path: Path) -> None:
        """`record`, for a user's code: from any thread, and even from a tool that its run has abandoned."""
        with self._lock:
            if not (self._closed or self.tree.states[path].ended):
                self.record(event, path, flush=False)
                self._loop.call_soon_threadsafe(self._flush_if_open)

    def close(self) -> None:
        """Take no more notes. Watchers are told if the run is left without an ending."""
        with self._lock:
            self._closed = True
        for watcher in self.watchers if self.recorded and not self.tree.root.ended else ():
            watcher(Ended("failed", error="The run was left without an ending in its journal."))

    async def commit(self) -> None:
        """Wait until all events so far are stored. After one failure it always raises."""
        if (self.lease or (self.listener and self._stored < len(self.tree.events))) and self.recorded:
            last = self.tree.events[-1]
            if isinstance(last, CallStarted) and len(self.tree.states[last.path].calls) > 1:
                await asyncio.sleep(0)  # Calls that start together share one fsync.
            self._flush()
        if self._writer:
            await asyncio.shield(self._writer)

    def _flush_if_open(self) -> None:
        self._due = None
        if not self._closed:  # By then the last commit has stored all, and the tree may have another writer.
            self._flush()

    def _flush(self) -> None:
        if self._writer or not (batch := self.tree.events[self._stored :]):
            return
        if not self.lease or self.lease.append_now(batch, status_of(self.tree), durable=_durable(batch)):
            self._announce(batch)
        else:
            self._writer = asyncio.ensure_future(self._write(self.lease, batch, status_of(self.tree)))
            self._writer.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _write(self, lease: Lease, batch: Sequence[Stored], status: RunStatus) -> None:
        while batch:
            await lease.append(batch, status, durable=_durable(batch))
            self._announce(batch)
            batch, status = self.tree.events[self._stored :], status_of(self.tree)
        self._writer = None

    def _announce(self, stored: Sequence[Stored]) -> None:
        self._stored += len(stored)
        if listener := self.listener:
            for event in stored:
                listener(event)


async def append(lease: Lease, tree: Tree, events: Sequence[Stored], stored: int | None = None) -> None:
    """Add events to a run that no loop is driving. The journal has all of `tree`, or its first `stored`."""
    log = Log(tree, lease, len(tree.events) if stored is None else stored)
    for event in events:
        log.record(event, event.path, flush=False)
    await lease.append(tree.events[log._stored :], status_of(tree), durable=True)


def _durable(batch: Sequence[Stored]) -> bool:
    """Whether the batch must outlast a power cut: a tool is about to act, or a caller to be answered."""
    return not {CallStarted, Ended}.isdisjoint(map(type, batch))
