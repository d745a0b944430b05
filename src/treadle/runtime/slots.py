"""Waiting that works across threads and event loops, which asyncio's own primitives do not."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from treadle.core.errors import ConfigError
from treadle.runtime.forks import reset_after_fork

blocked_loops: ContextVar[tuple[asyncio.AbstractEventLoop, ...]] = ContextVar("blocked_loops", default=())
"""The event loops that are blocked in a `run_sync` call, of which the current task is a part."""


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> None:
    """From any thread: call `function` on this event loop, at once if it is the present one."""
    with suppress(RuntimeError):  # The loop has closed.
        function() if loop is asyncio._get_running_loop() else loop.call_soon_threadsafe(function)


def wake(future: asyncio.Future[Any], value: object = None) -> None:
    """Resolve a future from any thread, unless it was cancelled or its loop has closed."""
    call_on(future.get_loop(), lambda: None if future.done() else future.set_result(value))


class Slots:
    """A first-come, first-served semaphore for any thread or event loop. A forked child gets all slots free.

    Two kinds of task enter without a free slot, as they would wait for ever: one that already holds a slot,
    and one under a `run_sync` that blocks the event loop of a holder or a waiter.
    """

    def __init__(self, count: int) -> None:
        if not isinstance(count, int) or count < 1:
            raise ConfigError(f"concurrency must be a whole number of 1 or more, not {count!r}.")
        self._count = count
        self._reset()
        reset_after_fork(self, Slots._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self.holders: dict[Any, int] = {}  # How many times each task has entered.
        self._waiters: OrderedDict[Any, asyncio.Future[None]] = OrderedDict()

    @property
    def _free(self) -> int:
        return self._count - len(self.holders)

    async def __aenter__(self) -> None:
        task = asyncio.current_task()
        with self._lock:
            if self._free > 0 or task in self.holders or self._blocks_another_task():
                self.holders[task] = self.holders.get(task, 0) + 1
                return
            turn = self._waiters[task] = asyncio.get_running_loop().create_future()
        try:
            await turn
        except asyncio.CancelledError:
            await self.__aexit__()  # The slot may have been granted just before the cancellation.
            raise

    async def __aexit__(self, kind: object = None, *exc: object) -> None:
        if kind is GeneratorExit and not asyncio._get_running_loop():  # Python is shutting down.
            return
        task = asyncio.current_task()
        with self._lock:
            self._waiters.pop(task, None)
            if (entries := self.holders.pop(task, 0)) > 1:
                self.holders[task] = entries - 1
            elif self._waiters and self._free > 0:
                waiter, turn = self._waiters.popitem(last=False)
                self.holders[waiter] = 1
                wake(turn)

    def _blocks_another_task(self) -> bool:
        blocked = blocked_loops.get()
        return bool(blocked) and any(task.get_loop() in blocked for task in (*self.holders, *self._waiters))
