"""The time that counts against `seconds`, and deadlines in it."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable
from typing import Any, cast

from treadle.core.errors import LimitReached

_AGAIN = 0.05  # Seconds until work that swallowed its cancellation is cancelled again.


class Clock:
    """Runs while a process drives the run, except while all that it does is wait in a queue."""

    def __init__(self, elapsed: float) -> None:
        self._zero = time.monotonic() - elapsed
        self._stopped_at: float | None = None
        self._queued = self._working = 0

    def now(self) -> float:
        return (self._stopped_at or time.monotonic()) - self._zero

    def work(self, change: int) -> None:
        """Say that one more part of the run is at work, or one fewer."""
        self._working += change
        if self._queued:
            self._stop_or_run()

    async def queued(self, entry: Awaitable[object]) -> None:
        """Await something that only waits its turn."""
        self._queued += 1
        self._stop_or_run()
        try:
            await entry
        finally:
            self._queued -= 1
            self._stop_or_run()

    def _stop_or_run(self) -> None:
        if self._queued and not self._working:
            self._stopped_at = self._stopped_at or time.monotonic()
        elif self._stopped_at:
            self._zero, self._stopped_at = self._zero + time.monotonic() - self._stopped_at, None


class Deadline:
    """Cancels a block at a time on the clock, and raises `LimitReached` from it.

    It serves the task that made it, block after block, and keeps its timer between them until it is closed.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._at = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._task = cast("asyncio.Task[Any]", asyncio.current_task())
        self._inside = False
        self._cancels = self._before = 0  # Those that this deadline sent, and those pending before the block.

    def at(self, moment: float) -> Deadline:
        if moment < self._at:  # A timer that is too early sets itself again.
            self.close()
        self._at = moment
        return self

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def __enter__(self) -> None:
        if (left := self._at - self._clock.now()) <= 0:
            raise LimitReached("seconds")
        self._inside, self._before = True, self._task.cancelling()
        if not self._timer and left < math.inf:
            self._timer = self._task.get_loop().call_later(left, self._expire)

    def _expire(self) -> None:
        self._timer = None
        if self._inside:
            if (left := self._at - self._clock.now()) <= 0:  # Otherwise the clock stood still meanwhile.
                self._cancels += 1
                self._task.cancel()
            delay = max(left, _AGAIN) if left > 0 else 5 * _AGAIN
            self._timer = self._task.get_loop().call_later(delay, self._expire)

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self._inside = False
        if cancels := self._cancels:
            self._cancels = 0
            for _ in range(cancels):
                self._task.uncancel()
            if kind is asyncio.CancelledError and self._task.cancelling() <= self._before:
                raise LimitReached("seconds") from None
