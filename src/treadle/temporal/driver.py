"""Driving one run on a worker: the agent's own loop, and the ways to give the run back to the queue."""

from __future__ import annotations

import asyncio
import itertools
import logging
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from treadle.agent import Agent
from treadle.budget import as_recorded, reopened
from treadle.core.errors import ConfigError, JournalError, ModelError, RunBusy, TreadleError
from treadle.core.events import CallEnded, Ended, Noted, Replied, Resumed, Said, Stored
from treadle.core.messages import Reply, Request
from treadle.core.run import Run, RunFailed
from treadle.core.state import Tree
from treadle.core.text import clean
from treadle.engine.log import append
from treadle.handle import Released, Shutdown
from treadle.journals import Journal
from treadle.ports import Context, Lease, Proceed, RunStatus
from treadle.runtime import keys, threads
from treadle.temporal.workflow import Outcome

BACKOFF = 2.0, 300.0
"""The shortest and the longest wait in an outage. In between, each is as long as the outage so far."""

PAUSED_BACKOFF = 3_600.0, 86_400.0
"""The same for a paused run, which may be cancelled, finished or deleted without a word to Temporal."""

DEPS_SECONDS = 60
LOST_WORKERS = 10
OUTAGE = "outage"

DepsFactory = Callable[[Run[Any]], Any]

_log = logging.getLogger("treadle")


class _Outage(Released):
    def __init__(self, error: ModelError) -> None:
        self.error = error


class _RequeueHook(Shutdown):
    """Leaves the loop when the worker stops, and also when the model is down."""

    nonblocking = True

    async def think(self, request: Request, context: Context, proceed: Proceed) -> Reply:
        try:
            return await super().think(request, context, proceed)
        except ModelError as error:
            if error.retryable and request.purpose == "step" and not context.closing:
                raise _Outage(error) from None
            raise


class _HeldLease:
    """The engine's `Store` and `Lease`, over a lease that the driver takes earlier and releases later."""

    _lease: Lease
    after = 0
    events: Sequence[Stored]

    def __init__(self) -> None:
        self._cancelled = False
        self._on_cancel: Callable[[], None] = lambda: None

    async def take(self, journal: Journal, id: str) -> Lease:
        self._lease = await journal.claim(id, create=False, on_cancel=self._cancel)
        self.events = self._stored = list(self._lease.events)
        return self._lease

    def _cancel(self) -> None:
        self._cancelled = True
        self._on_cancel()

    async def claim(
        self, run_id: str, *, create: bool, on_cancel: Callable[[], None], after: Stored | None = None
    ) -> Lease:
        self._on_cancel = on_cancel
        if self._cancelled:
            on_cancel()
        return self

    async def append(self, events: Sequence[Stored], status: RunStatus, *, durable: bool) -> None:
        await self._lease.append(events, status, durable=durable)
        self._stored += events

    async def messages(self, *, last: bool) -> Sequence[Said]:
        return await self._lease.messages(last=last)

    def post(self, said: Said) -> None:
        self._lease.post(said)

    def append_now(self, events: Sequence[Stored], status: RunStatus, *, durable: bool) -> bool:
        return False

    async def release(self) -> None:
        return None


class Driver:
    """Drives one run for the length of one Temporal activity."""

    def __init__(
        self, agent: Agent[Any], journal: Journal, deps: DepsFactory | None, patience: float
    ) -> None:
        self._agent, self._journal, self._deps, self._patience = agent, journal, deps, patience
        self._hook = _RequeueHook()

    def stop(self) -> None:
        """Finish the requests and calls that are under way, and start no more."""
        self._hook.stopping = True

    async def work(self, id: str) -> Outcome:
        """Drive the run if it is running. Raises `RunBusy` and `JournalError`, and records all else."""
        if self._hook.stopping:
            return Outcome("running", wait=0)
        self._held = _HeldLease()  # Not reused, since a lost lease stays marked as cancelled.
        lease = await self._held.take(self._journal, id)
        try:
            run: Run[Any] = Run(id, lease.events)
            return _outcome(await self._drive(run) if run.status == "running" else run)
        except _Outage as outage:
            return await self._retry_or_fail(id, outage.error)
        except Released:
            return Outcome("running", wait=0)
        except (RunBusy, JournalError):
            raise
        except Exception as error:
            return await self._retry_or_fail(id, error)
        finally:
            await asyncio.shield(lease.release())

    async def _drive(self, run: Run[Any]) -> Run[Any]:
        if (name := getattr(run.events[0], "agent", None)) != self._agent.name:
            raise ConfigError(
                f"The run is for the agent {name!r}, but its queue is served by {self._agent.name!r}. "
                "Give each agent a queue of its own."
            )
        tries = itertools.takewhile(lambda event: not _is_outage(event), _since_progress(run.events))
        if sum(isinstance(event, Resumed) and not event.path for event in tries) >= LOST_WORKERS:
            raise ConfigError(
                f"{LOST_WORKERS} workers in a row were lost on the same step. "
                "See whether a tool ends its process, then resume the run."
            )
        runner = self._agent._resumer(run, deps=await self._make_deps(run))
        runner.agent, runner.store = runner.agent.with_hook(self._hook), self._held
        runner.outlives_task = True
        # The worker's journal need not be the agent's.
        runner.input = replace(runner.input, budget=as_recorded(runner.budget, self._journal))
        runner.open_budget = partial(reopened, self._journal, runner.budget)
        return await runner()

    async def _make_deps(self, run: Run[Any]) -> Any:
        try:
            async with asyncio.timeout(DEPS_SECONDS):
                return await threads.call(self._deps, run) if self._deps else None
        except Exception as error:
            cause = f"took over {DEPS_SECONDS} s" if isinstance(error, TimeoutError) else f"raised {error!r}"
            raise TreadleError(f"The worker's deps factory {cause}.") from error

    async def _retry_or_fail(self, id: str, error: Exception) -> Outcome:
        """Note a failure that may pass, and say when to try again; or end the run as failed."""
        tree = Tree(self._held.events)
        cause = str(error) if isinstance(error, TreadleError) else f"{type(error).__name__}: {error}"
        cause = keys.redact(clean(cause))
        began = min((each.at for each in _since_progress(tree.events) if _is_outage(each)), default=None)
        lasted = 0.0 if began is None else time.time() - began
        if tree.status == "running" and not isinstance(error, ConfigError | RunFailed):
            if lasted < self._patience:
                wait = _clamp(BACKOFF, lasted) * random.uniform(0.75, 1)
                wait = min(max(wait, getattr(error, "retry_after", 0) or 0), self._patience - lasted)
                _log.warning("run %s is tried again in %.0f s: %s", id, wait, cause)
                await append(self._held, tree, [Noted(OUTAGE, f"Trying again in {wait:.0f} s: {cause}")])
                return Outcome("running", wait=wait)
            cause = f"Gave up after {lasted:.0f} s of trying: {cause}"
        _log.warning("run %s failed: %s", id, cause)
        if tree.status == "running":
            await append(self._held, tree, [Ended("failed", error=cause)])
        return Outcome(tree.status)


def _outcome(run: Run[Any]) -> Outcome:
    if run.status == "paused":
        return Outcome("paused", wait=_clamp(PAUSED_BACKOFF, time.time() - run.events[-1].at))
    return Outcome(run.status)


def _since_progress(events: Sequence[Stored]) -> list[Stored]:
    """The events since the run last got anywhere, newest first."""
    progress = Replied | CallEnded | Said | Ended
    return list(itertools.takewhile(lambda event: not isinstance(event, progress), reversed(events)))


def _is_outage(event: Stored) -> bool:
    return isinstance(event, Noted) and event.name == OUTAGE


def _clamp(bounds: tuple[float, float], seconds: float) -> float:
    return min(max(seconds, bounds[0]), bounds[1])
