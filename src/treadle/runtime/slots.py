"""Waiting that works across threads and event loops, which asyncio's own primitives do not."""

import asyncio
import threading
from collections import Counter, deque
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from treadle.core.errors import ConfigError

blocked_loops: ContextVar[tuple[asyncio.AbstractEventLoop, ...]] = ContextVar("blocked_loops", default=())
"""The event loops that stand still until the present work ends."""


def wake(future: asyncio.Future[Any], value: object = None) -> None:
    """Resolve a future from any thread, unless it was cancelled or its loop has closed."""
    with suppress(RuntimeError):
        future.get_loop().call_soon_threadsafe(_resolve, future, value)


def _resolve(future: asyncio.Future[Any], value: object) -> None:
    if not future.done():
        future.set_result(value)


class Slots:
    """A fair semaphore. A task that already holds a slot may enter again.

    So may work that blocks the event loop of a holder or a waiter, as it would otherwise wait for ever.
    """

    def __init__(self, count: int) -> None:
        if not isinstance(count, int) or count < 1:
            raise ConfigError(f"concurrency must be a whole number of 1 or more, not {count!r}.")
        self._free = count
        self._lock = threading.Lock()
        self._queue: deque[asyncio.Future[None]] = deque()
        self._depth: dict[object, int] = {}
        self._loops: Counter[asyncio.AbstractEventLoop] = Counter()  # Of the holders and the waiters.

    async def __aenter__(self) -> None:
        task = asyncio.current_task()
        if task not in self._depth:
            await self._acquire()
        self._depth[task] = self._depth.get(task, 0) + 1

    async def __aexit__(self, *exc: object) -> None:
        task = asyncio.current_task()
        self._depth[task] -= 1
        if not self._depth[task]:
            del self._depth[task]
            self._release()

    async def _acquire(self) -> None:
        loop = asyncio.get_running_loop()
        with self._lock:
            self._loops[loop] += 1
            if self._free > 0 or any(each in self._loops for each in blocked_loops.get()):
                self._free -= 1
                return
            turn = loop.create_future()
            self._queue.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            with self._lock:
                if waiting := turn in self._queue:
                    self._queue.remove(turn)
                    self._loops -= Counter([loop])
            if not waiting:  # The slot was already ours, so pass it on.
                self._release()
            raise

    def _release(self) -> None:
        with self._lock:
            self._loops -= Counter([asyncio.get_running_loop()])
            if self._queue and self._free >= 0:
                wake(self._queue.popleft())
            else:
                self._free += 1
