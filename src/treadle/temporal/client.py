"""Handing runs to workers, and steering them from any process."""

from __future__ import annotations

import asyncio
import logging
import shlex
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Generic, Self, TypeVar

from msgspec.structs import replace
from temporalio.client import WorkflowFailureError, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from treadle.agent import Agent, _checked
from treadle.budget import as_recorded
from treadle.core import wording
from treadle.core.errors import ConfigError, RunBusy, RunNotFound
from treadle.core.events import Decided, Said, Started, Stored
from treadle.core.inputs import RunInput
from treadle.core.messages import Message, User
from treadle.core.run import Run, RunFailed
from treadle.core.state import USER, Tree
from treadle.core.text import clean
from treadle.decisions import Denials, Ids, decisions
from treadle.engine.decisions import check_edits
from treadle.engine.log import append
from treadle.history import Task, as_user
from treadle.ports import Lease
from treadle.ports.limits import Limits, budget_of, named, names_budget
from treadle.runtime.threads import in_thread
from treadle.temporal.service import (
    META,
    Location,
    Place,
    Service,
    TemporalError,
    journal_of,
    place_of,
    queue_of,
)
from treadle.temporal.workflow import RUN, WAKE, Job

T = TypeVar("T")

BUSY_SECONDS = 3.0
RPC_TIMEOUT = timedelta(seconds=30)

_log = logging.getLogger("treadle")


class Client(Generic[T]):
    """Submits runs to a queue, and steers them. `async with client:` keeps its journal connected.

    The arguments are those of the `Worker`. Only `submit` needs the agent, which is never run here.
    Methods that change a run return it as it then stands, without waiting for a worker. If they raise
    `TemporalError`, they have changed nothing.
    """

    def __init__(
        self,
        agent: Agent[T] | None = None,
        *,
        journal: Location | None = None,
        address: str | None = None,
        namespace: str | None = None,
        queue: str | None = None,
    ) -> None:
        self._agent, self.journal, self._queue = agent, journal_of(agent, journal), queue_of(agent, queue)
        self._service = Service(address, namespace)
        self._checked_queues: set[str] = set()

    async def __aenter__(self) -> Self:
        await self.journal.__aenter__()
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self.journal.__aexit__()

    async def submit(
        self,
        task: Task,
        *,
        id: str | None = None,
        history: Iterable[Message | Mapping[str, Any]] = (),
        meta: Mapping[str, Any] | None = None,
        limits: Limits | None = None,
    ) -> Run[T]:
        """Queue a task. With an `id` it is safe to repeat: there is one run, and one that ended stays so."""
        if self._agent is None:
            raise ConfigError("Submitting needs the agent, for its name and limits: Client(agent).")
        place = Place(self._service.address, self._service.namespace, self._queue)
        runner = self._agent._starter(
            task, id, history, {**(meta or {}), META: place}, None, _sendable(limits)
        )
        budget = as_recorded(runner.budget, self.journal)
        return await self._open(runner.id, replace(runner.input, budget=budget))

    async def resume(
        self,
        id: str,
        *,
        approve: Ids = (),
        deny: Denials = (),
        edit: Mapping[str, Mapping[str, Any]] | None = None,
        results: Mapping[str, Any] | None = None,
        by: str | None = None,
        say: Task | None = None,
        afresh: bool = False,
        limits: Limits | None = None,
    ) -> Run[T]:
        """`Agent.resume`, on a worker.

        While a worker drives the run, a decision waits its turn, and `say` or `limits` raise `RunBusy`.
        """
        wanted = RunInput(
            limits={},
            overrides=named(_sendable(limits)),
            budget=as_recorded(budget_of(limits, None), self.journal),
            budget_from="caller" if names_budget(limits) else "agent",
            decisions=decisions(approve, deny, edit, results, by),
            by=None if by is None else clean(str(by)),
            say=None if say is None else as_user(say),
            afresh=afresh,
        )
        return await self._open(id, wanted)

    async def approve(self, id: str, calls: Ids, *, by: str | None = None) -> Run[T]:
        """Approve calls, by their ids in `run.pending`. Safe to repeat."""
        return await self.resume(id, approve=calls, by=by)

    async def deny(self, id: str, calls: Denials, *, by: str | None = None) -> Run[T]:
        """Deny calls, by their ids or as `{id: reason}`. Safe to repeat."""
        return await self.resume(id, deny=calls, by=by)

    async def say(self, id: str, message: Task) -> Run[T]:
        """Add a user message. It denies undecided calls; on a run that is done, it is the next task."""
        return await self.resume(id, say=message)

    async def cancel(self, id: str) -> bool:
        """`Journal.cancel`, which also ends the workflow. It works while Temporal is down."""
        cancelled = await self.journal.cancel(id)
        try:
            handle = await self._handle(await self.journal.get(id))
            await handle.signal(WAKE, rpc_timeout=timedelta(seconds=5))
        except (TemporalError, RPCError) as error:
            if getattr(error, "status", None) != RPCStatusCode.NOT_FOUND:
                _log.info("The workflow of run %s will end at its next look at the journal: %s", id, error)
        return cancelled

    async def wait(self, id: str) -> Run[T]:
        """The run, once it is done, at a limit, paused or cancelled. Raises `RunFailed` if it failed."""
        async with self:
            tree = Tree((await self.journal.get(id)).events)
            if tree.status == "running":
                async for event in self.follow(id, len(tree.events)):
                    tree.apply(event)
        run = self._run(id, tree)
        if run.status == "failed":
            raise RunFailed(run.error or "", run)
        return run

    async def follow(self, id: str, after: int = 0) -> AsyncIterator[Stored]:
        """`Journal.follow`, which raises `TemporalError` in place of waiting for a workflow that is gone."""
        events = self.journal.follow(id, after)
        lost = asyncio.ensure_future(self._workflow_lost(id))
        try:
            while True:
                coming = asyncio.ensure_future(anext(events, None))
                await asyncio.wait([coming, lost], return_when=asyncio.FIRST_COMPLETED)
                if not coming.done():
                    raise lost.result()
                if (event := coming.result()) is None:
                    return
                yield event
        finally:
            lost.cancel()
            coming.cancel()
            await asyncio.gather(lost, coming, return_exceptions=True)
            await events.aclose()  # type: ignore[attr-defined]

    async def _fork(
        self, run: Run[Any], step: int, id: str, meta: Mapping[str, Any], say: Task | None, limits: Limits
    ) -> None:
        """`Agent.fork`, on a worker, under a new `id`."""
        assert self._agent
        place = Place(self._service.address, self._service.namespace, self._queue)
        runner = self._agent._forker(run, step, say, id, {**meta, META: place}, None, limits)
        await self._service.connect()
        async with self:
            await self._record(id, runner.input, runner.seed)

    async def _open(self, id: str, wanted: RunInput) -> Run[T]:
        await self._service.connect()
        until, pause = time.monotonic() + BUSY_SECONDS, 0.01
        async with self:
            while True:
                try:
                    return await self._record(id, wanted)
                except RunBusy:  # By a worker that is just letting go, or by a repeat of this very request.
                    with suppress(RunNotFound):
                        run = await self.journal.get(id)
                        if not (events := _new_events(id, wanted, Tree(run.events))):
                            await self._wake(run)
                            return self._run(id, Tree(run.events))
                        if any(isinstance(event, Decided) for event in events) and not wanted.say:
                            until = time.monotonic() + BUSY_SECONDS
                    if time.monotonic() > until:
                        raise
                await asyncio.sleep(pause := min(2 * pause, 0.5))

    async def _record(self, id: str, wanted: RunInput, seed: Sequence[Stored] = ()) -> Run[T]:
        lease = await self.journal.claim(id, create=bool(wanted.start or seed), on_cancel=lambda: None)
        try:
            tree = Tree(lease.events or seed)
            events, peers = _new_events(id, wanted, tree), self._agent._spec.peers if self._agent else {}
            check_edits(tree.root, holder.all_tools if (holder := peers.get(tree.root.agent)) else {}, events)
            # Signal first: the lease holds the worker back. The other way round, a client that died in
            # between would leave a run that nobody knows to drive.
            await self._wake(Run(id, tree), anyway=bool(events))
            if events:
                first = tree.events[0] if tree.events else events[0]
                if getattr(first, "fingerprint", "") or any(each.filters["input"] for each in peers.values()):
                    events = await _with_message_waiting(lease, events, len(tree.events))
                await append(lease, tree, events, stored=len(lease.events))
            return self._run(id, tree)
        finally:
            await asyncio.shield(lease.release())

    def _run(self, id: str, tree: Tree) -> Run[T]:
        spec = self._agent._spec if self._agent else None
        return Run(id, tree, spec.peers.get(tree.root.agent, spec).output if spec else None)

    async def _wake(self, run: Run[Any], anyway: bool = False) -> None:
        """Signal the run's workflow, or start one if it has none."""
        if anyway or run.status == "running":
            client, (queue, name) = await self._service.connect(), self._address(run)
            silence = max(self.journal.lease, 3.0)
            with self._service.explained():
                await client.start_workflow(
                    RUN,
                    Job(run.id, silence),
                    id=name,
                    task_queue=queue,
                    start_signal=WAKE,
                    task_timeout=timedelta(seconds=5),  # The delay if a stopping worker takes the task.
                    rpc_timeout=RPC_TIMEOUT,
                )

    async def _workflow_lost(self, id: str) -> TemporalError:
        """Returns only if the run's workflow is gone."""
        await asyncio.sleep(2)  # A short run is over by now.
        run = await self.journal.get(id)
        await self._warn_if_no_worker(run)
        here = (place := place_of(run)) and place.address == self._service.address
        while True:
            try:
                await (await self._handle(run)).result()
            except WorkflowFailureError as error:
                cause = str(error.cause).rstrip(".")
                break
            except (TemporalError, RPCError) as error:  # While the server is down, the journal will do.
                if here and getattr(error, "status", None) == RPCStatusCode.NOT_FOUND:
                    cause = f"the namespace {self._service.namespace} has no record of it"
                    break
            await asyncio.sleep(10)
        await asyncio.sleep(1)  # A workflow that was cancelled is about to end its run, which is no error.
        return TemporalError(
            f"The workflow of run {id} is gone: {cause}. To start another: treadle resume {id}"
        )

    async def _warn_if_no_worker(self, run: Run[Any]) -> None:
        """Once for each queue. A mistyped name would otherwise look like a slow run."""
        if run.status == "running" and (queue := self._address(run)[0]) not in self._checked_queues:
            self._checked_queues.add(queue)
            if await self._service.has_no_worker(queue):
                _log.warning(
                    "No worker serves the queue %s yet, so its runs wait. To start one: "
                    "treadle worker MODULE:AGENT --queue %s",
                    queue,
                    shlex.quote(queue),
                )

    async def _handle(self, run: Run[Any]) -> WorkflowHandle[Any, Any]:
        return (await self._service.connect()).get_workflow_handle(self._address(run)[1])

    def _address(self, run: Run[Any]) -> tuple[str, str]:
        """A run's queue, and the id of its workflow."""
        queue = place.queue if (place := place_of(run)) else self._queue
        return queue, f"{queue}/{run.id}"


def _new_events(id: str, wanted: RunInput, tree: Tree) -> list[Stored]:
    """The events that a request adds to a run: none, if it only repeats what was asked before."""
    events = (wanted if wanted.start else replace(wanted, limits=tree.root.limits)).events(id, tree)
    if wanted.start:
        return [] if tree.events else events
    asks = wanted.say or wanted.overrides or wanted.budget_from == "caller"
    asks = asks or any(isinstance(event, Decided) for event in events)
    return events if asks or not (tree.status == "running" or wanted.decisions) else []


async def _with_message_waiting(lease: Lease, events: list[Stored], after: int) -> list[Stored]:
    """The events without the user's message, which goes to the run's inbox: only a worker can check it."""
    first, *rest = events
    if isinstance(first, Started):
        message, first = first.task, replace(first, task=User(wording.WAITING))
    elif isinstance(last := events[-1], Said) and last.by == USER:
        message, rest = last.message, rest[:-1]
    else:
        return events
    await in_thread(lease.post, Said(message, USER, f"after-{after}"))
    return [replace(first, waiting=True), *rest]


def _sendable(limits: Limits | None) -> Limits | None:
    if _checked(limits) and limits and limits.budget and not limits.budget.stored:
        raise ConfigError(
            "A Budget stays in its process unless it is stored. "
            "Give it journal= and key=, or set it on the agent."
        )
    return limits
