"""Who drives the runs: this process, or Temporal's workers."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Protocol

from msgspec.structs import replace

from treadle.agent import Agent
from treadle.core.errors import RunBusy, RunNotFound, TreadleError
from treadle.core.events import CallEnded, Ended, Replied, Resumed, Said
from treadle.core.run import Run, RunFailed
from treadle.engine.runner import Runner
from treadle.handle import Handle
from treadle.history import Task
from treadle.journals import Journal
from treadle.runtime.keys import redact
from treadle.serve.errors import Refused, log, stopping

if TYPE_CHECKING:
    from treadle.temporal import Client

LOST_SERVERS = 10
RETRY_SECONDS = 60.0
"""How long a run that could not be taken up is left alone."""


class Driver(Protocol):
    """Each method returns once its change is stored. `options` are those of the `Agent` method."""

    async def start(self, agent: Agent[Any], task: Task, **options: Any) -> None: ...

    async def resume(self, agent: Agent[Any], id: str, **options: Any) -> None: ...

    async def fork(self, agent: Agent[Any], run: Run[Any], step: int, **options: Any) -> None: ...

    async def cancel(self, id: str) -> None: ...


class Local:
    """Drives up to `most` runs on this event loop. `on_begin` hears the id of each."""

    def __init__(self, journal: Journal, most: int, on_begin: Callable[[str], None]) -> None:
        self._journal, self._most, self._on_begin = journal, most, on_begin
        self.handles: dict[str, Handle[Any]] = {}  # The runs that this process owns.
        self._live: set[Handle[Any]] = set()  # With those that are still being claimed.
        self._left: dict[str, float] = {}  # When to look at each run again.
        self.stopping = False

    async def start(self, agent: Agent[Any], task: Task, **options: Any) -> None:
        await self._begin(agent._starter(task, **options))

    async def resume(self, agent: Agent[Any], id: str, **options: Any) -> None:
        await self._begin(agent._resumer(id, **options))

    async def fork(self, agent: Agent[Any], run: Run[Any], step: int, **options: Any) -> None:
        await self._begin(agent._forker(run, step, **options))

    async def cancel(self, id: str) -> None:
        await self._journal.cancel(id)  # First, so that a crash cannot undo it.
        if handle := self.handles.get(id):
            handle.cancel()

    async def release(self, grace: float) -> None:
        self.stopping = True
        await asyncio.gather(*(each.release(grace) for each in [*self._live]))

    async def recover(
        self, name: str, prepare: Callable[[Run[Any]], Awaitable[tuple[Agent[Any], Any] | None]]
    ) -> None:
        """Take up the running runs that have no owner. `prepare` gives the agent and deps for one, if any."""
        orphans = [each.id for each in await self._journal.runs("running", agent=name) if not each.live]
        self._left = {id: due for id in orphans if (due := self._left.get(id, 0)) > time.monotonic()}
        waiting = (id for id in reversed(orphans) if id not in self._left)

        async def work() -> None:
            for id in waiting:
                try:
                    if not await self._recover(await self._journal.get(id), prepare):
                        self._left[id] = time.monotonic() + RETRY_SECONDS
                except Refused:  # This server is full, or stopping.
                    return
                except (RunBusy, RunNotFound):  # Another was quicker.
                    continue
                except Exception as error:
                    self._left[id] = time.monotonic() + RETRY_SECONDS
                    log.warning("run %s is left as it is: %s", id, redact(repr(error)))

        await asyncio.gather(*(work() for _ in orphans[:16]))

    async def _recover(
        self, run: Run[Any], prepare: Callable[[Run[Any]], Awaitable[tuple[Agent[Any], Any] | None]]
    ) -> bool:
        if not (prepared := await prepare(run)):
            return False
        progress = Replied | CallEnded | Said | Ended
        latest = itertools.takewhile(lambda event: not isinstance(event, progress), reversed(run.events))
        if sum(isinstance(event, Resumed) and not event.path for event in latest) >= LOST_SERVERS:
            raise TreadleError(
                f"{LOST_SERVERS} servers in a row were lost on the same step. "
                "See whether a tool ends its process, then resume the run."
            )
        runner = prepared[0]._resumer(run.id, deps=prepared[1])
        runner.input = replace(runner.input, only_running=True)
        await self._begin(runner)
        return True

    async def _begin(self, runner: Runner) -> None:
        if self.stopping:
            raise stopping()
        if len(self._live) >= self._most:
            raise Refused(429, f"The server has {self._most:,} live runs, its most. Try again shortly.")
        self._live.add(handle := Handle[Any](runner))
        handle._task.add_done_callback(lambda _: self._ended(handle))
        await handle._begun()
        if handle in self._live:
            self.handles[handle.id] = handle
            self._on_begin(handle.id)

    def _ended(self, handle: Handle[Any]) -> None:
        self._live.discard(handle)
        if self.handles.get(handle.id) is handle:
            del self.handles[handle.id]
        if handle._stored and not handle._task.cancelled() and (error := handle._task.exception()):
            how = "failed" if isinstance(error, RunFailed) else "was interrupted"
            log.warning("run %s %s: %s", handle.id, how, redact(str(error)))


class Queued:
    """Hands runs to the workers, which have their own agent and deps."""

    def __init__(self, client: Client[Any]) -> None:
        self._client = client

    async def start(self, agent: Agent[Any], task: Task, deps: Any = None, **options: Any) -> None:
        await self._client.submit(task, **options)

    async def resume(self, agent: Agent[Any], id: str, deps: Any = None, **options: Any) -> None:
        await self._client.resume(id, **options)

    async def fork(self, agent: Agent[Any], run: Run[Any], step: int, **options: Any) -> None:
        await self._client._fork(run, step, options["id"], options["meta"], options["say"], options["limits"])

    async def cancel(self, id: str) -> None:
        await self._client.cancel(id)
