"""The one thread pool. Its threads are daemons, so that a hung function never keeps the process alive."""

import asyncio
import contextvars
import inspect
import itertools
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from treadle.runtime.forks import in_forked_child
from treadle.runtime.slots import Slots, blocked_loops, call_on, wake

T = TypeVar("T")

MAX_CALLS = 512
"""How many `in_thread` calls one event loop runs at a time. Calls made from inside them count apart."""

IDLE_SECONDS = 5.0
BRIEF_SECONDS = 0.0005
"""How long the event loop blocks on a call before it awaits it. Blocking is cheaper for a quick call."""
BACKOFF_CALLS = 16
"""After a call that took longer, it blocks on none of the next so many, as long as others are under way."""

CANCEL_SECONDS = 1.0
"""How long cancelled work may take to clean up before it is left behind."""


class Job(Generic[T]):
    """The outcome of work on another thread, for one waiter. A `Future` makes each step slower."""

    done = False
    _value: T
    _error: BaseException | None = None
    _waiter: asyncio.Future[None] | None = None

    def __init__(self) -> None:
        self._running = threading.Lock()
        self._running.acquire()

    def run(self, work: Callable[[], T]) -> None:
        try:
            self.finish(work())
        except BaseException as error:
            self.finish(None, error)

    def finish(self, value: Any, error: BaseException | None = None) -> None:
        self._value, self._error, self.done = value, error, True
        self._running.release()
        if self._waiter:
            wake(self._waiter)

    def join(self, timeout: float = -1) -> bool:
        """Block until the work has ended, or for `timeout` seconds. Says whether it has ended."""
        if not self.done and self._running.acquire(timeout=timeout):
            self._running.release()
        return self.done

    def result(self, timeout: float = -1) -> T:
        """Block for what the work returns or raises."""
        if not self.join(timeout):
            raise TimeoutError
        if self._error is not None:
            raise self._error
        return self._value

    async def wait(self) -> T:
        """`result`, without blocking the event loop. Cancelling leaves the work running."""
        self._waiter = asyncio.get_running_loop().create_future()
        # `done` is read after `_waiter` is set, so `finish` cannot be missed. Other tasks always get a turn.
        await (asyncio.sleep(0) if self.done else self._waiter)
        return self.result()


_Inbox = queue.SimpleQueue[tuple[Job[Any], Callable[[], Any]]]
_idle: list[_Inbox] = []  # The inbox of each thread that waits for work.
in_forked_child(_idle.clear)


def start(work: Callable[[], T]) -> Job[T]:
    """Run `work` on an idle thread of the pool, or on a new one. Callers limit how much they start."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], name="treadle", daemon=True).start()
    job: Job[T] = Job()
    inbox.put((job, work))
    return job


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            Job.run(*inbox.get(timeout=IDLE_SECONDS))  # No variable keeps the last result alive.
            _idle.append(inbox)
        except queue.Empty:
            with suppress(ValueError):  # `start` has just taken this inbox, so work is on its way.
                return _idle.remove(inbox)


# Each event loop and each depth of nesting has its own slots, so a call never waits for its caller's slot.
_depth = contextvars.ContextVar("depth", default=0)
_slots: WeakKeyDictionary[asyncio.AbstractEventLoop, defaultdict[int, Slots]] = WeakKeyDictionary()
_brief_calls = itertools.count()
_awaited = 0  # Calls since the last one that the event loop blocked on in vain.


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Run a blocking function with the caller's context variables. Cancelling abandons it."""
    global _awaited
    loop, depth, context = asyncio.get_running_loop(), _depth.get(), contextvars.copy_context()
    context.run(_depth.set, depth + 1)
    slots = (_slots.get(loop) or _slots.setdefault(loop, defaultdict(partial(Slots, MAX_CALLS))))[depth]
    work = partial(context.run, function, *args, **kwargs)
    may_block = not slots.holders or (_awaited >= BACKOFF_CALLS and len(slots.holders) < MAX_CALLS)
    if (job := start(work) if may_block else None) and job.join(BRIEF_SECONDS):
        # Other tasks get a turn if one is ready, and now and then anyway, for timers and sockets.
        if getattr(loop, "_ready", True) or not next(_brief_calls) % 8:
            await asyncio.sleep(0)
        return job.result()
    _awaited = 0 if job else _awaited + 1
    async with slots:
        return await (job or start(work)).wait()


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
    """The default executor under `run_sync`: a hung `asyncio.to_thread` must not block the exit either."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        asyncio.run_coroutine_threadsafe(in_thread(run), self._loop)
        return future


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a new event loop, even inside another loop. Ctrl-C cancels the coroutine."""
    outer, context = asyncio._get_running_loop(), contextvars.copy_context()
    if outer is not None:
        context.run(blocked_loops.set, (*blocked_loops.get(), outer))
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    loop.set_default_executor(_DaemonExecutor(loop))

    def run() -> T:
        try:
            return runner.run(work, context=context)
        finally:
            if asyncio.all_tasks(loop):  # Closing waits for leftover tasks, which may never end.
                start(runner.close).join(CANCEL_SECONDS)
            else:
                runner.close()

    if outer is None:
        return run()
    job = start(run)
    try:
        return job.result()
    except KeyboardInterrupt:
        call_on(loop, lambda: [task.cancel() for task in asyncio.all_tasks()])
        job.join(CANCEL_SECONDS)
        raise
