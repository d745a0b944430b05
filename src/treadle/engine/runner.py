"""A process's time with a run: claim it, take it up, drive it, and leave it in order whatever happens."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from treadle.core.errors import ConfigError, JournalError, RunBusy, RunFailed, TreadleError
from treadle.core.events import Ended, Resumed, Started, Stored
from treadle.core.openings import Opening
from treadle.core.run import Run
from treadle.core.state import State
from treadle.core.text import clean
from treadle.engine.act import require
from treadle.engine.blueprint import Blueprint
from treadle.engine.ceilings import Budget
from treadle.engine.lane import Lane
from treadle.engine.log import Listener, Log
from treadle.engine.loop import drive
from treadle.engine.shared import Shared
from treadle.ports import Store
from treadle.runtime.keys import redact

_unjournaled: dict[object, Runner] = {}


@dataclass(kw_only=True)
class Runner:
    """`seed` is the log to start from if the journal has none under this id."""

    blueprint: Blueprint
    store: Store | None
    id: str
    opening: Opening
    seed: Sequence[Stored] = ()
    deps: Any = None
    budget: Budget | None = None
    listener: Listener | None = None
    run: Run[Any] | None = None
    _task: asyncio.Task[Any] | None = None
    _told_to_stop: bool = False
    _key: object = None

    async def __call__(self) -> Run[Any]:
        lease = None
        if self.store:
            create = bool(self.opening.start or self.seed)
            lease = await self.store.claim(self.id, create=create, on_cancel=self._canceller())
        try:
            if self.opening.forked_from and (self.opening.forked_from == self.id or (lease and lease.events)):
                raise ConfigError(f"A fork needs an id of its own, and {self.id!r} is taken. Leave id out.")
            log = Log(self.id, (lease and lease.events) or self.seed, lease, self.listener)
            self.run = Run(self.id, log.tree, self.blueprint.output)
            self.run._budget = self.budget
            if events := self.opening.events(self.id, log.tree):
                shared = Shared(log, self.deps)
                async with shared.stack:
                    await self._conduct(Lane(self.blueprint, shared), events, self.run)
            return self.run
        finally:
            if lease:
                await asyncio.shield(lease.release())

    def cancel(self) -> None:
        """Make the run end as cancelled, and return as usual."""
        if not self._told_to_stop:
            self._told_to_stop = True
            if self._task:
                self._task.cancel()

    async def _conduct(self, lane: Lane, events: Sequence[Stored], run: Run[Any]) -> None:
        log = lane.log
        self._task = task = asyncio.current_task()
        assert task
        if self._told_to_stop:
            task.cancel()
        try:
            await self._take_up(lane, events)
            await drive(lane)
            if self._told_to_stop:
                await asyncio.sleep(0)  # Take the cancellation here, so that it does not reach the caller.
        except asyncio.CancelledError as error:
            if log.recorded and not task.cancelling():  # From something that a hook or a model awaited.
                log.record(Ended("failed", error=(cause := "A hook or the model raised CancelledError.")))
                raise RunFailed(cause, run) from error
            ours = self._told_to_stop and task.uncancel() == 0
            if not log.recorded and ours:
                for event in events:
                    log.record(event, event.path)
            if log.recorded and not lane.state.ended:
                log.record(Ended("cancelled"))
            if not ours:
                raise
        except Exception as error:
            if not log.recorded or isinstance(error, JournalError | RunBusy):
                raise
            cause = redact(
                clean(str(error) if isinstance(error, TreadleError) else f"{type(error).__name__}: {error}")
            )
            log.record(Ended("failed", error=cause))
            if isinstance(error, ConfigError):
                raise
            raise RunFailed(cause, run) from error
        finally:
            self._task = None
            _unjournaled.pop(self._key, None)
            if log.recorded and not lane.state.ended:
                log.abandon("The run was left without an ending in its journal.")
            await log.commit()

    async def _take_up(self, lane: Lane, events: Sequence[Stored]) -> None:
        """Check all that can be checked, and only then write."""
        assert isinstance(events[0], Started | Resumed)
        seconds, usd = events[0].limits["seconds"], events[0].limits["usd"]
        self.blueprint.require_prices(usd, self.budget)
        start = lane.clock.now() if isinstance(events[0], Resumed) and events[0].afresh else lane.state.since
        if await lane.open(math.inf if seconds is None else start + seconds) and not self.opening.say:
            _require_tools(self.id, lane.state, lane.tools)
        if self.seed:
            self._occupy(self.seed[0])
        for event in events:
            lane.log.record(event, event.path)
        if not self.seed:
            self._occupy(lane.state.events[0])
        lane.bind(self.budget, start)

    def _occupy(self, first: Stored) -> None:
        """With no journal to grant a lease, copies of a run are known by the first event that they share."""
        if not self.store:
            if _unjournaled.setdefault(key := (self.id, id(first)), self) is not self:
                raise RunBusy(f"Run {self.id!r} is going on in another task. Wait for it, or cancel it.")
            self._key = key

    def _canceller(self) -> Callable[[], None]:
        loop = asyncio.get_running_loop()

        def from_any_thread() -> None:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self.cancel)

        return from_any_thread


def _require_tools(id: str, state: State, tools: Any) -> None:
    for call in state.calls.open if state.calls else ():
        assert state.calls
        require(id, state.calls, call, tools)
        agent = tools[call.name].agent if call.name in tools else None
        if agent and not agent.toolsets and call.id in state.children:
            _require_tools(id, state.children[call.id], agent.tools)
