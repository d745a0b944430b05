"""All that one user can do with runs. Each protocol is a translation to and from this."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Annotated, Any

from fastapi import Depends, Request
from msgspec.structs import replace

from treadle.core.errors import ConfigError, RunBusy, RunEnded, RunNotFound
from treadle.core.events import Decided, Event, Noted, Requested, Started, Status
from treadle.core.inputs import RunInput
from treadle.core.messages import Message
from treadle.core.run import Run
from treadle.decisions import decisions
from treadle.history import Task, as_user
from treadle.journals import RunSummary
from treadle.ports.limits import DEFAULTS
from treadle.serve import client_tools
from treadle.serve.errors import Refused, not_found
from treadle.serve.gate import USER, User
from treadle.serve.limits import within
from treadle.serve.service import OWNER, Service, agent_of, owner_of

SEARCHED = 5_000
"""How many runs one request searches. Its `next` goes on from there."""

BUSY_SECONDS = 5.0
"""How long a request waits for a run's owner to let go."""

DECISION_SECONDS = 60.0
"""How long a decision waits for the other calls of its step."""


class Runs:
    """A run of another user, or of another agent, is not found. Each change is stored before it returns."""

    def __init__(self, service: Service, user: User) -> None:
        self.service, self.user, self._journal = service, user, service.journal
        self.agent = service.agent

    async def get(self, id: str) -> Run[Any]:
        """The run as this user may see it."""
        return Run(id, [self.shown(event) for event in (await self.stored(id)).events])

    async def stored(self, id: str) -> Run[Any]:
        """The run with the server's own `meta` and the instructions, which are not for a client."""
        if (run := await self.find(id)) is None:
            raise not_found()
        return run

    async def find(self, id: str) -> Run[Any] | None:
        """`stored`, or `None` if the id is free."""
        try:
            return self._owned(await self._journal.get(id))
        except RunNotFound:
            return None

    def _owned(self, run: Run[Any]) -> Run[Any]:
        if agent_of(run) != self.agent.name or not (self.service.shared or run.meta.get(OWNER) == self.user):
            raise not_found()
        return run

    def shown(self, event: Any) -> Any:
        """An event without the server's `meta`, and without instructions unless the user has the token."""
        if type(event) is Started and not event.path:
            return replace(event, meta=_public(event.meta))
        if not self.service.shared and type(event) is Requested and event.instructions:
            return replace(event, instructions=None)
        if not self.service.shared and type(event) is Noted and event.by == "Toolset":
            return replace(event, data={})
        return event

    async def page(
        self, status: Status | None = None, text: str = "", limit: int = 50, before: str | None = None
    ) -> tuple[list[RunSummary], str | None]:
        """Runs, newest first, whose id or first task has each word of `text`; and the next `before`."""
        words, meta = text.casefold().split(), None if self.service.shared else {OWNER: self.user}
        size = SEARCHED if words else limit + 1
        rows = await self._journal.runs(status, agent=self.agent.name, limit=size, before=before, meta=meta)
        found = [row for row in rows if all(word in f"{row.id} {row.task}".casefold() for word in words)]
        if len(found) > limit:
            return found[:limit], found[limit - 1].id
        return found, rows[-1].id if len(rows) == size else None

    def follow(self, id: str, after: int = 0) -> AsyncGenerator[Event]:
        """For a run that this object has just found or started. Pass each event through `shown`."""
        return self.service.follow(id, after)

    async def start(
        self,
        task: Task,
        *,
        id: str | None = None,
        meta: Mapping[str, Any] | None = None,
        limits: Mapping[str, Any] | None = None,
        history: Sequence[Message] = (),
        tools: client_tools.Specs = (),
        notes: Mapping[str, Any] | None = None,
        free: bool = False,
    ) -> str:
        """The id of a new run, or of the one with this id and task.

        `notes` is `meta` of the server's own. `free` says that `find` has just found no run with this id.
        """
        if reserved := sorted((meta or {}).keys() - _public(meta or {}).keys()):
            raise ConfigError(f"The key {reserved[0][:40]!r} of meta is the server's own. Rename it.")
        if id is not None and ("/" in id or id in (".", "..")):
            raise ConfigError("A run's id is part of a URL, so it cannot have a slash or be only dots.")
        own = {**self._own_meta(), **(notes or {}), **({client_tools.KEY: tools} if tools else {})}
        numbers = within(self.agent.limits, dict.fromkeys(DEFAULTS) | dict(limits or {}))
        options = {
            "id": os.urandom(8).hex() if id is None else id,
            "meta": {**(meta or {}), **own},
            "limits": await self.service.limits_of(self.user, numbers),
            "history": history,
        }
        agent, until = self._agent(None, tools), time.monotonic() + BUSY_SECONDS
        while id is None or free or not (run := await self.find(id)):
            try:
                deps = await self.service.deps_of(self.user)
                await self.service.driver.start(agent, task, deps=deps, **options)
            except RunBusy:  # Another request has just claimed this id.
                free = False
                await _again(until)
            else:
                if id is not None:  # It may have been another user's, whose run ended at once.
                    handle = self.service.local.handles.get(id)
                    self._owned(handle._run if handle else await self._journal.get(id))
                return str(options["id"])
        try:
            agent._starter(task, id).input.events(id, run._tree)
        except ConfigError:
            raise Refused(409, "A run with this id has another task. Use a new id, or resume it.") from None
        return id

    async def resume(
        self,
        id: str,
        *,
        say: Task | None = None,
        limits: Mapping[str, Any] | None = None,
        tools: client_tools.Specs | None = None,
        **verdicts: Any,
    ) -> None:
        """`verdicts` are `approve`, `deny`, `edit` and `results`, as in `Agent.resume`. Safe to repeat.

        `say` steers a live run. To one that has ended it is the next task, unless it comes with `limits`.
        """
        wishes, say = decisions(**verdicts), None if say is None else as_user(say)
        asked = within(self.agent.limits, limits or {})
        until = time.monotonic() + (DECISION_SECONDS if wishes else BUSY_SECONDS)
        while True:
            run = await self.stored(id)
            adding = RunInput(limits=run._state.limits, overrides=asked, decisions=wishes).events(
                id, run._tree
            )
            deciding = any(isinstance(event, Decided) for event in adding)
            if run.status == "limit" and asked and not (adding or say):
                raise ConfigError(
                    "These limits leave the run no room, and the server allows no more for one task. "
                    "Send a new message with say, which has limits of its own."
                )
            if wishes and not (deciding or say or asked):
                return None
            try:
                if run.status == "running" and say and not (deciding or asked):
                    return await self._journal.say(id, say)
                return await self._resume(run, say, asked, tools, verdicts if deciding else {})
            except (RunBusy, RunEnded):
                if run.status == "running" and not (deciding or say or asked):
                    return None
                await _again(until)

    async def _resume(
        self,
        run: Run[Any],
        say: Task | None,
        limits: Mapping[str, Any],
        tools: client_tools.Specs | None,
        verdicts: Mapping[str, Any],
    ) -> None:
        self._require_fit(run)
        afresh = say is not None and (
            run.status == "done" or (run.status not in ("paused", "running") and not limits)
        )
        if afresh or run.reason == "blocked":
            limits = within(self.agent.limits, run._state.limits) | dict(limits)
        await self.service.driver.resume(
            self._agent(run, tools),
            run.id,
            say=say,
            afresh=afresh,
            by=str(self.user),
            limits=await self.service.limits_of(owner_of(run), limits),
            deps=await self.service.deps_of(owner_of(run)),
            **verdicts,
        )

    async def fork(self, id: str, step: int, say: Task | None = None) -> str:
        """The id of a copy that goes on from the end of a step."""
        run, copy = await self.stored(id), os.urandom(8).hex()
        self._require_fit(run)
        meta = {key: value for key, value in run.meta.items() if key != "temporal"}
        await self.service.driver.fork(
            self._agent(run, None),
            run,
            step,
            id=copy,
            say=say,
            meta=self._own_meta() | meta,
            limits=await self.service.limits_of(owner_of(run), within(self.agent.limits, run._state.limits)),
            deps=await self.service.deps_of(owner_of(run)),
        )
        return copy

    async def cancel(self, id: str) -> None:
        """Returns once the run has stopped, or after `BUSY_SECONDS`."""
        run = await self.stored(id)
        await self.service.driver.cancel(id)
        with suppress(TimeoutError):
            async with asyncio.timeout(BUSY_SECONDS), aclosing(self.follow(id, len(run.events))) as events:
                async for _ in events:
                    pass

    async def delete(self, id: str) -> None:
        until = time.monotonic() + BUSY_SECONDS
        while True:
            run = await self.stored(id)
            try:
                return await self._journal.delete(id)
            except RunBusy:
                await _again(0 if run.status == "running" else until)

    def _own_meta(self) -> dict[str, Any]:
        return {**self.service.meta, OWNER: "" if self.service.shared else self.user}

    def _agent(self, run: Run[Any] | None, tools: client_tools.Specs | None) -> Any:
        if tools and self.service.temporal:
            raise ConfigError("Workers drive these runs, and offer only their own tools. Send no tools.")
        return client_tools.attached(self.agent, run, tools)

    def _require_fit(self, run: Run[Any]) -> None:
        if not self.service.fits(run.meta) or ("temporal" in run.meta) != bool(self.service.temporal):
            raise Refused(
                409, "This run was started with other tools or workers. Go on with it by treadle resume."
            )


async def _again(until: float) -> None:
    if time.monotonic() > until:
        raise RunBusy
    await asyncio.sleep(0.05)


def _public(meta: Mapping[str, Any]) -> dict[str, Any]:
    own = ("temporal", "cli", "cli_folder")
    return {key: value for key, value in meta.items() if key not in own and not key.startswith("serve.")}


async def _of_user(request: Request) -> Runs:
    return Runs(request.app.state.service, request.scope[USER])


UserRuns = Annotated[Runs, Depends(_of_user)]
"""A route's parameter for the runs of the user who asks."""
