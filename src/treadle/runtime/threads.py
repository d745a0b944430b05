"""Between sync and async code, on daemon threads, so that a hung function never keeps the process alive."""

import asyncio
import contextvars
import inspect
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

from treadle.runtime.slots import wake

T = TypeVar("T")

MAX_THREADS = 512
IDLE_SECONDS = 5.0
CANCEL_SECONDS = 1.0
"""How long cancelled work may take to clean up before it is left behind."""


class _Pool:
    """Threads that start on demand and end when idle. An abandoned one no longer counts against the bound."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._spare = 0  # Idle threads less waiting jobs.
        self._room = MAX_THREADS

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        self.adjust(spare=-1)

    def adjust(self, spare: int = 0, room: int = 0) -> None:
        with self._lock:
            self._spare += spare
            self._room += room
            if self._spare >= 0 or self._room <= 0:
                return
            self._spare += 1
            self._room -= 1
        threading.Thread(target=self._work, name="treadle", daemon=True).start()

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=IDLE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if self._spare > 0:
                        self._spare -= 1
                        self._room += 1
                        return
            else:
                with self._lock:
                    self._spare += 1


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Run a blocking function with the caller's context variables. Cancelling abandons it."""
    future: asyncio.Future[tuple[T, BaseException | None]] = asyncio.get_running_loop().create_future()
    context = contextvars.copy_context()
    claim = threading.Lock()  # Whoever takes it first, the job's end or its abandonment, wins.

    def job() -> None:
        try:
            if not claim.locked():
                wake(future, (context.run(function, *args, **kwargs), None))
        except BaseException as error:
            wake(future, (None, error))
        if not claim.acquire(blocking=False):
            _pool.adjust(room=-1)

    _pool.submit(job)
    try:
        value, error = await future
    except asyncio.CancelledError:
        if claim.acquire(blocking=False):
            _pool.adjust(room=+1)
        raise
    if error is not None:
        raise error
    return value


async def in_task(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that may ignore cancellation. Cancelling gives it a moment, then abandons it."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        task.cancel()
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        await asyncio.wait([task], timeout=CANCEL_SECONDS / 10)
        raise
    return task.result()


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of a user's function, sync or async, without blocking the event loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    value = await in_thread(function, *args, **kwargs)
    return await value if inspect.isawaitable(value) else value


class _DaemonExecutor(ThreadPoolExecutor):
    """The default executor of our own loops: a hung `asyncio.to_thread` must not block the exit either."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        _pool.submit(job)
        return future


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a loop of its own, even if this thread has one. Ctrl-C cancels it first."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    loop.set_default_executor(_DaemonExecutor())

    def run() -> T:
        try:
            return runner.run(work)
        finally:
            if asyncio.all_tasks(loop):  # Closing waits for leftover tasks, which may never end.
                wait([_DaemonExecutor().submit(runner.close)], CANCEL_SECONDS)
            else:
                runner.close()

    if asyncio._get_running_loop() is None:
        return run()
    outcome = _DaemonExecutor().submit(run)
    try:
        return outcome.result()
    except KeyboardInterrupt:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks()])
        wait([outcome], CANCEL_SECONDS)
        raise
