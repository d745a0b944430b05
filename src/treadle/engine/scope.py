"""What the engine keeps while it drives a run, beyond the log: the run's scope, and each agent's."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, closing
from functools import partial
from typing import Any

from msgspec import Struct, field

from treadle.core.errors import LimitReached
from treadle.core.events import Delta, Path, Stored
from treadle.core.messages import Reply, Request, ToolSpec, User
from treadle.core.run import Run
from treadle.core.state import State
from treadle.core.text import clean
from treadle.core.usage import Usage
from treadle.engine.account import Account
from treadle.engine.clock import Deadline
from treadle.engine.inbox import Inbox
from treadle.engine.ledgers import Ceiling
from treadle.engine.log import E, Log
from treadle.ports import AgentSpec, Context, Ledger, Proceed, Provider, Tool
from treadle.runtime.keys import redact
from treadle.runtime.threads import CANCEL_SECONDS

CLOSING_SHARE, CLOSING_SECONDS = 0.15, 30.0
"""The time that is kept back for a closing turn: this share of the limit, up to so many seconds."""

_log = logging.getLogger("treadle")


class RunScope(Struct):
    """What all agents of a run share. `stack` closes its models and toolsets when the run ends."""

    id: str
    log: Log
    deps: Any
    run_agent: Callable[[AgentScope, AgentSpec, User, str, float | None], Awaitable[Run[Any]]]
    inbox: Inbox
    stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    entered: set[int] = set()  # The `id` of each model that is open.

    async def enter(self, model: Provider) -> None:
        await (model.__aenter__() if model.timed_entry else self.log.clock.queued(model.__aenter__()))
        self.stack.push_async_exit(partial(_leave, model))
        self.entered.add(id(model))


async def _leave(model: Provider, *exc: object) -> None:
    """The run has ended, and its caller must get it whatever the model does."""
    try:
        async with asyncio.timeout(CANCEL_SECONDS):
            await model.__aexit__(*exc)
    except Exception as error:
        _log.warning("The model %s did not close: %s", model.name, redact(repr(error)))


class AgentScope:
    """One agent at work. A sub-agent has a scope of its own, on the same log."""

    def __init__(self, agent: AgentSpec, run: RunScope, path: Path = ()) -> None:
        self.first, self.run, self.path = agent, run, path
        self.run_id, self.deps, self.log, self.clock = run.id, run.deps, run.log, run.log.clock
        self.tree, self.state = run.log.tree, run.log.tree.states[path]
        self._adopt(agent.holder(self.state))
        self.filtering = 0  # How many texts are with the filters, whose requests stay out of the log.
        self.unrecorded: dict[int, Reply] = {}  # By request: replies on their way back through those hooks.
        self.output_caps: dict[str, int] = {}  # By model: the output limit to keep to, after one was refused.
        self.account: Account | None = None
        self.ceilings: list[tuple[str, float, State]] = []
        # For the model's exclusive calls, and by exclusive call for those inside it.
        self.locks: dict[str | None, asyncio.Lock] = {None: asyncio.Lock()}
        self.start, self.work_until, self.close_until = 0.0, math.inf, math.inf
        self._deadline = Deadline(self.clock)

    def _adopt(self, agent: AgentSpec) -> None:
        self.agent, self.hooks, self.tools = agent, agent.overriding, dict(agent.all_tools)
        self.specs: Sequence[ToolSpec] = ()
        self.conditional: Sequence[str] = ()  # The tools that are not always enabled.
        self.instructions: str | None = None
        self.context: Context | None = None  # The one that the hooks get between steps.
        self.proceed: Proceed | None = None  # The way to the model through the think hooks.

    async def hand_over(self) -> None:
        """Go on as the agent that the conversation was handed to, within the same limits."""
        self._adopt(self.first.holder(self.state))
        await self.open(self.due)

    def lock_inside(self, call_id: str | None) -> asyncio.Lock:
        """The lock for exclusive calls inside a call. To wait for one that it holds would never end."""
        while call_id not in self.locks and (call := self.state.inner_calls.get(call_id or "")):
            call_id = call.parent
        return self.locks.get(call_id) or self.locks[None]

    def record(self, event: E) -> E:
        return self.log.record(event, self.path)

    def show(self, delta: Delta, request: int) -> None:
        if listener := self.log.listener:
            listener(type(delta)(clean(delta.text), seq=request, path=self.path, parent=self.state.call_id))

    def note(self, event: Stored) -> None:
        self.log.note(event, self.path)

    async def run_agent(self, agent: AgentSpec, task: User, call_id: str, seconds: float | None) -> Run[Any]:
        return await self.run.run_agent(self, agent, task, call_id, seconds)

    async def open(self, until: float) -> bool:
        """Load the models that need it, and open the toolsets. Returns whether that was done in time."""
        for model in self.agent.models:
            if not model.timed_entry and id(model) not in self.run.entered:
                await self.run.enter(model)
        try:
            for toolset in self.agent.toolsets:
                with closing(Deadline(self.clock).at(until)) as deadline, deadline:
                    for tool in await self.run.stack.enter_async_context(toolset):
                        self._add(tool, toolset.name)
        except LimitReached:  # The loop's own deadline will close the run.
            return False
        finally:
            self.specs = [
                tool.spec if tool.name == name else ToolSpec(name, tool.spec.description, tool.parameters)
                for name, tool in self.tools.items()
                if tool.offered
            ]
            self.conditional = [each.name for each in self.specs if self.tools[each.name].enabled is not True]
        return True

    def limit(self, budget: Ledger | None, start: float, parent: AgentScope | None, may_queue: bool) -> None:
        """Put the limits of the state in force, within those of the parent. Time counts from `start`."""
        state = self.state
        seconds, tokens, usd = map(state.limits.get, ("seconds", "tokens", "usd"))
        end = math.inf if seconds is None else start + seconds
        if parent and parent.work_until < end:
            start = self.clock.now()
            end = parent.work_until - min(0.02 * (parent.work_until - start), 1.0)
        self.start, self.close_until = start, end
        self.work_until = end - min(CLOSING_SHARE * max(0, end - start), CLOSING_SECONDS)

        ledgers = [*parent.account.ledgers] if parent and parent.account else []
        if budget and budget not in ledgers:
            ledgers.insert(0, budget)
        own = [(unit, most, state) for unit, most in (("tokens", tokens), ("usd", usd)) if most is not None]
        self.ceilings = own + parent.ceilings if parent else own
        if own:
            used, cost = map(state.spending.of_task, ("tokens", "usd"))
            ledgers.insert(0, Ceiling(tokens, usd, Usage(input_tokens=int(used), usd=cost)))
        self.account = Account(ledgers, state, may_queue) if ledgers else None

    @property
    def window(self) -> int | None:
        return self.agent.models[0].context_window

    @property
    def due(self) -> float:
        """Once there is an answer to review or to give, the time that was kept back may be used."""
        draft = self.state.draft
        return self.close_until if self.state.limited or (draft.reply and draft.text) else self.work_until

    def seconds(self) -> tuple[float, float]:
        return max(0.0, (due := self.due) - self.clock.now()), due - self.start

    def deadline(self) -> Deadline:
        return self._deadline.at(self.due)

    def request(self) -> Request:
        """The next step's request, before any hook."""
        schema = self.agent.output.schema
        return Request(
            list(self.state.conversation.view),
            self.specs,
            self.instructions or "",
            "none" if self.state.limited else "auto",
            output_schema=schema if schema and schema.get("type") == "object" else None,
        )

    def close(self) -> None:
        self.proceed = self.context = None  # They refer to this scope. A cycle would keep the run in memory.
        self._deadline.close()
        if self.account:
            self.account.release()

    def _add(self, tool: Tool, toolset: str) -> None:
        name, number = tool.name, 1
        while name in self.tools:
            prefix = re.sub(r"^[^A-Za-z]+|[^A-Za-z0-9_-]", "", toolset)[:24] or "tools"
            name = f"{prefix}{number if number > 1 else ''}_{tool.name}"[:64]
            number += 1
        self.tools[name] = tool if name == tool.name else dataclasses.replace(tool, name=name)
