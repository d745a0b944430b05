"""Timeouts on silence, with one timer for all requests. aiohttp's `sock_read` sets one for every chunk."""

from __future__ import annotations

import asyncio
from typing import Any

from msgspec import Struct


class Watch(Struct, eq=False):
    """One request. Its reader sets `quiet` to 0 whenever bytes come."""

    task: asyncio.Task[Any]
    limit: float
    quiet: float
    cancelling: int  # The task's cancellations that were pending before the request.
    expired: bool = False

    def caused_cancellation(self) -> bool:
        """Take the watchdog's cancellation back, and say whether it was the only one."""
        expired, self.expired = self.expired, False
        return expired and self.task.uncancel() <= self.cancelling


class Watchdog:
    """Cancels the task of each of its `watches` that has been quiet for its limit, up to two ticks late.

    It counts ticks and reads no clock, so the time for which the event loop is blocked is not held against a
    server whose bytes wait to be read.
    """

    def __init__(self, tick: float) -> None:
        self.watches: set[Watch] = set()
        self._tick, self._ticking = tick, False

    def watch(self, limit: float, extra: float) -> Watch:
        """Watch the current task until it is taken from `watches`. Its first bytes may take `extra` more."""
        task = asyncio.current_task()
        assert task
        self.watches.add(watch := Watch(task, limit, -extra, task.cancelling()))
        if not self._ticking:
            self._ticking = True
            task.get_loop().call_later(self._tick, self._check)
        return watch

    def _check(self) -> None:
        for watch in [*self.watches]:
            if watch.quiet > watch.limit + self._tick / 2:  # A timeout on connecting comes first.
                self.watches.remove(watch)
                watch.expired = watch.task.cancel()
            watch.quiet += self._tick
        if self.watches:
            asyncio.get_running_loop().call_later(self._tick, self._check)
        self._ticking = bool(self.watches)
