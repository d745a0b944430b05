"""One agent at work in a run. A sub-agent is another lane on the same log."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from treadle.core.errors import LimitReached
from treadle.core.events import Path
from treadle.core.messages import Reply, Request, ToolSpec
from treadle.engine.blueprint import Blueprint
from treadle.engine.ceilings import Account, Budget, Meter
from treadle.engine.clock import Deadline
from treadle.engine.context import Proceed
from treadle.engine.log import E
from treadle.engine.shared import Shared
from treadle.ports import Tool

CLOSING_SHARE, CLOSING_SECONDS = 0.15, 30.0
"""The time that is kept back for a closing turn: this share of the limit, up to so many seconds."""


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

    async def open(self, until: float) -> bool:
        """Load the models that need it, and open the toolsets. Returns whether that was done in time."""
        shared = self.shared
        for model in self.blueprint.models:
            if not model.timed_entry and id(model) not in shared.entered:
                await shared.enter(model)
        try:
            for toolset in self.blueprint.toolsets:
                with closing(Deadline(self.clock).at(until)) as deadline, deadline:
                    for tool in await shared.stack.enter_async_context(toolset):
                        self._add(tool, toolset.name)
        except LimitReached:  # The loop's own deadline will close the run.
            return False
        self.specs = [
            tool.spec if tool.name == name else replace(tool.spec, name=name)
            for name, tool in self.tools.items()
        ]
        return True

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

    def _add(self, tool: Tool, owner: str) -> None:
        name, number = tool.name, 1
        while name in self.tools:
            prefix = re.sub(r"^[^A-Za-z]+|[^A-Za-z0-9_-]", "", owner)[:24] or "tools"
            name = f"{prefix}{number if number > 1 else ''}_{tool.name}"[:64]
            number += 1
        self.tools[name] = tool if name == tool.name else dataclasses.replace(tool, name=name)
