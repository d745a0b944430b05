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
from functools import partial
from typing import Any, Generic, TypeVar

from treadle.runtime.slots import blocked_loops, wake

T = TypeVar("T")

MAX_THREADS = 512
IDLE_SECONDS = 5.0
BRIEF_SECONDS = 0.0005
"""How long the event loop stands still for a function, as that is cheaper than being woken by a quick one."""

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

    @property
    def idle(self) -> bool:
        """Whether there are threads, and none has work."""
        return 0 < self._spare >= MAX_THREADS - self._room

    def submit(self, job: Callable[[], None]) -> None:
        self.adjust(spare=-1)
        self._jobs.put(job)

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
    job = _Job(partial(contextvars.copy_context().run, function, *args, **kwargs))
    alone = _pool.idle
    _pool.submit(job)
    ended = alone and job.running.acquire(timeout=BRIEF_SECONDS)
    await (asyncio.sleep(0) if ended else job.wait())  # Either way, other tasks get a turn.
    if job.error is not None:
        raise job.error
    return job.value


class _Job(Generic[T]):
    value: T
    error: BaseException | None = None
    _waiter: asyncio.Future[None] | None = None

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._claim = threading.Lock()  # Whoever takes it first, the job's end or its abandonment, wins.
        self.running = threading.Lock()
        self.running.acquire()

    def __call__(self) -> None:
        try:
            if not self._claim.locked():
                self.value = self._work()
        except BaseException as error:
            self.error = error
        if not self._claim.acquire(blocking=False):
            _pool.adjust(room=-1)
        self.running.release()
        if self._waiter:
            wake(self._waiter)

    async def wait(self) -> None:
        self._waiter = asyncio.get_running_loop().create_future()
        try:
            if self.running.locked():  # Looked at only now, so that the job's end cannot slip between.
                await self._waiter
        except asyncio.CancelledError:
            if self._claim.acquire(blocking=False):
                _pool.adjust(room=+1)
            raise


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
    outer, context = asyncio._get_running_loop(), contextvars.copy_context()
    if outer is not None:
        context.run(blocked_loops.set, (*blocked_loops.get(), outer))
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    loop.set_default_executor(_DaemonExecutor())

    def run() -> T:
        try:
            return runner.run(work, context=context)
        finally:
            if asyncio.all_tasks(loop):  # Closing waits for leftover tasks, which may never end.
                wait([_DaemonExecutor().submit(runner.close)], CANCEL_SECONDS)
            else:
                runner.close()

    if outer is None:
        return run()
    outcome = _DaemonExecutor().submit(run)
    try:
        return outcome.result()
    except KeyboardInterrupt:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks()])
        wait([outcome], CANCEL_SECONDS)
        raise
