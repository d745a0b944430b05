"""A process's time with a run: claim it, take it up, drive it, and leave it in order whatever happens."""

from __future__ import annotations

import asyncio
import math
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from msgspec import Struct

from treadle.collector import live_runs
from treadle.core.errors import ConfigError, JournalError, RunBusy, TreadleError
from treadle.core.events import Ended, Resumed, Started, Stored, StoredBudget
from treadle.core.inputs import RunInput
from treadle.core.run import Run, RunFailed
from treadle.core.state import Tree
from treadle.core.text import clean
from treadle.engine.decisions import check_edits, require_tools
from treadle.engine.filters import record_opening, unchecked
from treadle.engine.inbox import Inbox
from treadle.engine.log import Listener, Log, Watcher
from treadle.engine.loop import drive
from treadle.engine.scope import AgentScope, RunScope
from treadle.engine.subagent import run_agent
from treadle.ports import AgentSpec, Lease, Ledger, Store
from treadle.runtime.keys import redact
from treadle.runtime.slots import blocked_loops, call_on

Observer = Callable[[str, Tree], Watcher | None]

observers: list[Observer] = []
"""Each gets the id and tree of every run that this process takes up, and may return a watcher of its log."""

KEPT_TREES = 32

_unjournaled: dict[object, Runner] = {}
_inside_run = ContextVar("inside_run", default=False)


class Runner(Struct, kw_only=True, eq=False):
    """`seed` is the log to start from if the journal has none under this id.

    `trees` keeps the latest resumed runs, so that a conversation's next turn reads only what is new. With
    `outlives_task`, cancelling the task leaves the run as it is, for another process; only `cancel` ends it.
    """

    agent: AgentSpec
    store: Store | None
    id: str
    input: RunInput
    inbox: Inbox
    seed: Sequence[Stored] = ()
    deps: Any = None
    budget: Ledger | None = None
    open_budget: Callable[[StoredBudget], Ledger] | None = None
    trees: dict[str, Tree] = {}
    listener: Listener | None = None
    outlives_task: bool = False
    run: Run[Any] | None = None
    _task: asyncio.Task[Any] | None = None
    _wanted_to_stop: bool = False
    _told_to_stop: bool = False  # `_task` has been cancelled for it.
    _key: object = None

    async def __call__(self) -> Run[Any]:
        lease, kept = None, self.trees.pop(self.id, None)
        live_runs.add(self)
        try:
            if self.store:
                create, after = bool(self.input.start or self.seed), kept.events[-1] if kept else None
                lease = await self.store.claim(self.id, create=create, on_cancel=self.cancel, after=after)
            log = self._log(lease, kept)
            self.run = Run(self.id, log.tree, self.agent.output)
            self.run._budget = self.budget
            if events := self.input.events(self.id, log.tree):
                log.watchers = [watcher for observer in observers if (watcher := observer(self.id, log.tree))]
                run_scope = RunScope(self.id, log, self.deps, run_agent, self.inbox)
                async with run_scope.stack:
                    await self._conduct(AgentScope(self.agent, run_scope), events, self.run)
                if lease and isinstance(events[0], Resumed):
                    self.trees[self.id] = log.tree
                    for oldest in [*self.trees][:-KEPT_TREES]:
                        self.trees.pop(oldest, None)
            if (holder := self.agent.peers.get(log.tree.root.agent)) and log.tree.root.handed_off:
                self.run._output = holder.output
            return self.run
        finally:
            live_runs.discard(self)
            unread = self.inbox.close()
            if self.run:
                self.run._unread = unread
            if lease:
                await asyncio.shield(lease.release())

    def _log(self, lease: Lease | None, kept: Tree | None) -> Log:
        stored = lease.after + len(lease.events) if lease else len(self.seed)
        if self.input.forked_from and (self.input.forked_from == self.id or (lease and stored)):
            raise ConfigError(f"A fork needs an id of its own, and {self.id!r} is taken. Leave id out.")
        tree = kept if kept and lease and lease.after else Tree()
        tree.events = list(tree.events)  # The `Run` that was returned last time keeps the list that it had.
        for event in lease.events if lease and stored else self.seed:
            tree.apply(event)
        return Log(tree, lease, stored, self.listener)

    def cancel(self) -> None:
        """From any thread: make the run end as cancelled, and return as usual."""
        self._wanted_to_stop = True
        if task := self._task:
            call_on(task.get_loop(), self._stop)

    def _stop(self) -> None:
        if self._task and not self._told_to_stop:
            self._told_to_stop = True
            self._task.cancel()

    async def _conduct(self, scope: AgentScope, events: Sequence[Stored], run: Run[Any]) -> None:
        log = scope.log
        self._task = task = asyncio.current_task()
        assert task
        if self._wanted_to_stop:
            self._stop()
        # A run that another run waits for must not wait for that one to give a shared budget back.
        may_queue, outer = not (_inside_run.get() or blocked_loops.get()), _inside_run.get()
        _inside_run.set(True)
        try:
            await self._take_up(scope, events, may_queue)
            if log.lease:
                self.inbox.attach(log.lease)
            await drive(scope)
            if self._told_to_stop:
                await asyncio.sleep(0)  # Take the cancellation here, so that it does not reach the caller.
        except asyncio.CancelledError as error:
            if log.recorded and not task.cancelling():  # From something that a hook or a model awaited.
                log.record(Ended("failed", error=(cause := "A hook or the model raised CancelledError.")))
                raise RunFailed(cause, run) from error
            ours = self._told_to_stop and task.uncancel() == 0
            if not log.recorded and ours:
                for event in unchecked(scope, events):
                    log.record(event, event.path)
            if log.recorded and not scope.state.ended and (self._told_to_stop or not self.outlives_task):
                log.record(Ended("cancelled"))
            if not ours:
                raise
        except Exception as error:
            if not log.recorded or isinstance(error, JournalError | RunBusy):
                raise
            kind = "" if isinstance(error, TreadleError) else f"{type(error).__name__}: "
            log.record(Ended("failed", error=(cause := redact(clean(f"{kind}{error}")))))
            if isinstance(error, ConfigError):
                raise
            raise RunFailed(cause, run) from error
        finally:
            self._task = None
            _unjournaled.pop(self._key, None)
            _inside_run.set(outer)
            log.close()
            await log.commit()

    async def _take_up(self, scope: AgentScope, events: Sequence[Stored], may_queue: bool) -> None:
        """Check all that can be checked, and only then write."""
        first = events[0]
        assert isinstance(first, Started | Resumed)
        if first.budget and self.open_budget and self.run:
            ledger = self.open_budget(first.budget)
            self.budget = self.run._budget = await scope.run.stack.enter_async_context(ledger)
        self.agent.require_prices(first.limits["usd"], self.budget)
        if scope.state.had_deps and self.input.deps is None:
            advice = "Deps are never stored: pass deps= again, or deps=None if the run needs them no more."
            warnings.warn(
                f"Run {self.id} was started with deps, and is resumed without. {advice}", stacklevel=5
            )
        afresh, seconds = isinstance(first, Resumed) and first.afresh, first.limits["seconds"]
        start = scope.clock.now() if afresh else scope.state.spending.since
        if await scope.open(math.inf if seconds is None else start + seconds) and not self.input.say:
            require_tools(self.id, scope.state, scope.tools)
        check_edits(scope.state, scope.tools, events)
        if self.seed:
            self._occupy(self.seed[0])
        await record_opening(scope, events, lambda trial: trial.limit(self.budget, start, None, may_queue))
        if not self.seed:
            self._occupy(scope.state.events[0])
        scope.limit(self.budget, start, None, may_queue)

    def _occupy(self, first: Stored) -> None:
        """With no journal to grant a lease, copies of a run are known by the first event that they share."""
        if not self.store:
            if _unjournaled.setdefault(key := (self.id, id(first)), self) is not self:
                raise RunBusy(f"Run {self.id!r} is going on in another task. Wait for it, or cancel it.")
            self._key = key
