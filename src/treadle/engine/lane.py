"""One agent at work in a run. A sub-agent is another lane on the same log."""

from __future__ import annotations

import asyncio
import dataclasses
import math
import re
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from treadle.core.events import Path
from treadle.core.messages import Reply, Request, ToolSpec
from treadle.engine.blueprint import Blueprint
from treadle.engine.ceilings import Account, Budget, Meter
from treadle.engine.clock import Deadline
from treadle.engine.context import Proceed
from treadle.engine.log import E, Log
from treadle.ports import Provider, Tool
from treadle.runtime.threads import CANCEL_SECONDS

CLOSING_SHARE, CLOSING_SECONDS = 0.15, 30.0
"""The time that is kept back for a closing turn: this share of the limit, up to so many seconds."""


@dataclasses.dataclass
class Shared:
    """What the lanes of one run have in common while a process drives it."""

    log: Log
    deps: Any
    stack: AsyncExitStack = dataclasses.field(default_factory=AsyncExitStack)
    exclusive: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)
    entered: set[int] = dataclasses.field(default_factory=set)


class Lane:
    def __init__(
        self, blueprint: Blueprint, shared: Shared, path: Path = (), parent: Lane | None = None
    ) -> None:
        self.blueprint, self.shared, self.path, self.parent = blueprint, shared, path, parent
        self.log, self.clock = shared.log, shared.log.clock
        self.state = self.log.tree.state(path)
        self.tools = dict(blueprint.tools)
        self.specs: Sequence[ToolSpec] = ()
        self.instructions: str | None = None
        self.thinkers, self.actors, self.turners = map(blueprint.overriding, ("think", "act", "turn"))
        self.proceed: Proceed | None = None  # The way to the model through the hooks.
        self.meter: Meter | None = None
        self.soft = self.hard = math.inf  # When work stops, and when the closing turn does.
        self._deadline = Deadline(self.clock)
        self.unsettled: list[tuple[int, Reply]] = []  # Replies that are on their way back through the hooks.
        self.folds: dict[type, tuple[Any, int]] = {}

    def record(self, event: E) -> E:
        return self.log.record(event, self.path)

    async def open(self) -> None:
        """Enter the models and toolsets, which stay open until the run ends."""
        shared = self.shared
        for model in self.blueprint.models:
            if id(model) not in shared.entered:
                await self._enter(model)
                shared.entered.add(id(model))
        for toolset in self.blueprint.toolsets:
            for tool in await shared.stack.enter_async_context(toolset):
                self._add(tool, toolset.name)
        self.specs = [
            tool.spec if tool.name == name else replace(tool.spec, name=name)
            for name, tool in self.tools.items()
        ]

    def bind(self, budget: Budget | None, start: float) -> None:
        """Put the limits of the state in force, within those of the parent. Time counts from `start`."""
        state, parent = self.state, self.parent
        seconds, tokens, usd = (state.limits.get(name) for name in ("seconds", "tokens", "usd"))
        self.hard = math.inf if seconds is None else start + seconds
        if parent and parent.soft < self.hard:
            start = self.clock.now()
            self.hard = parent.soft - min(0.02 * (parent.soft - start), 1.0)
        self.soft = self.hard - min(CLOSING_SHARE * max(0, self.hard - start), CLOSING_SECONDS)

        accounts = [*parent.meter.accounts] if parent and parent.meter else []
        accounts += [budget] if budget and budget not in accounts else []
        if tokens is not None or usd is not None:
            spent, base = state.total, state.base
            tokens = None if tokens is None else tokens - spent.tokens + base.tokens
            accounts.append(
                Account(tokens, None if usd is None else usd - (spent.usd or 0) + (base.usd or 0))
            )
        self.meter = Meter(accounts) if accounts else None

    @property
    def due(self) -> float:
        """Once there is an answer to look at or to give, the time kept back is there to be used."""
        return self.hard if self.state.limited or self.state.answer else self.soft

    def deadline(self) -> Deadline:
        return self._deadline.at(self.due)

    def close(self) -> None:
        self.proceed = None  # It refers to the lane, and a cycle would keep an ended run in memory.
        self._deadline.close()
        if self.meter:
            self.meter.close()

    def request(self) -> Request:
        """The next step's request, before any hook."""
        schema = self.blueprint.output.schema
        return Request(
            list(self.state.conversation.view),
            self.specs,
            self.instructions or "",
            "none" if self.state.limited else "auto",
            output_schema=schema if schema and schema.get("type") == "object" else None,
        )

    async def _enter(self, model: Provider) -> None:
        if model.timed_entry:
            await model.__aenter__()
            self.shared.stack.push_async_exit(partial(self._leave, model))
        else:
            with self.clock.queued():
                await self.shared.stack.enter_async_context(model)

    async def _leave(self, model: Provider, *exc: object) -> None:
        left = max(self.hard - self.clock.now(), CANCEL_SECONDS)
        with suppress(TimeoutError):  # The run has ended, and its caller must get it.
            async with asyncio.timeout(left if left < math.inf else None):
                await model.__aexit__(*exc)

    def _add(self, tool: Tool, owner: str) -> None:
        name, number = tool.name, 1
        while name in self.tools:
            prefix = re.sub(r"^[^A-Za-z]+|[^A-Za-z0-9_-]", "", owner)[:24] or "tools"
            name = f"{prefix}{number if number > 1 else ''}_{tool.name}"[:64]
            number += 1
        self.tools[name] = tool if name == tool.name else dataclasses.replace(tool, name=name)
