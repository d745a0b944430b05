"""An agent as the engine needs it: checked, and in one form."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from treadle.core.errors import ConfigError
from treadle.core.messages import User
from treadle.core.run import Run
from treadle.core.state import State
from treadle.ports.context import Context
from treadle.ports.hook import SIDES, Filter, Hook, Side
from treadle.ports.ledger import Ledger
from treadle.ports.limits import Limits
from treadle.ports.model import Provider
from treadle.ports.tool import Tool, Toolset
from treadle.runtime import threads
from treadle.validation.output import Output

Instructions = str | Callable[[Context], str | Awaitable[str]]


@dataclass(frozen=True, kw_only=True)
class AgentSpec:
    """`models` are in the order of fallback, and `hooks` from the outermost in.

    `handoffs` gives the tools that pass the conversation on. It is a function so that agents can form cycles.
    """

    name: str
    models: Sequence[Provider]
    tools: Mapping[str, Tool]
    limits: Limits
    output: Output[Any]
    toolsets: Sequence[Toolset] = ()
    instructions: Instructions = ""
    hooks: Sequence[Hook] = ()
    closing_turn: bool = True
    handoffs: Callable[[], Sequence[AgentTool]] = tuple
    key: object = field(default_factory=object, repr=False)  # The same in each copy of one agent.

    async def run(self, task: User, context: Context, seconds: float | None = None) -> Run[Any]:
        """From `Tool.run`: work on a task inside that call, in the same log and within the same limits.

        If the call ran before, this goes on where the agent was, or returns what it ended with.
        """
        return await context._scope.run_agent(self, task, context.call_id, seconds)

    async def instructions_for(self, context: Context) -> str:
        given = self.instructions
        return given if isinstance(given, str) else await threads.call(given, context) or ""

    @cached_property
    def nonblocking(self) -> bool:
        return all(hook.nonblocking for hook in self.hooks)

    @cached_property
    def overriding(self) -> dict[str, list[Hook]]:
        """For each method of a hook, the hooks that have something to do in it."""
        return {
            name: [each for each in self.hooks if getattr(type(each), name) is not getattr(Hook, name)]
            for name in ("think", "act", "turn")
        }

    @cached_property
    def filters(self) -> dict[Side, list[Filter]]:
        found = [hook for hook in self.hooks if isinstance(hook, Filter)]
        return {side: [each for each in found if side in each.sides] for side in SIDES}

    @cached_property
    def all_tools(self) -> Mapping[str, Tool]:
        """`tools` and `handoffs`."""
        transfers = {tool.name: tool for tool in self.handoffs()}
        if taken := transfers.keys() & self.tools.keys():
            raise ConfigError(
                f"A hand-off needs the name {taken.pop()!r}. Rename that tool: tool(..., name=)."
            )
        return {**self.tools, **transfers}

    @cached_property
    def peers(self) -> Mapping[str, AgentSpec]:
        """By name, this agent and each that its conversation can be handed to, directly or not."""
        found, queue = {self.name: self}, [self]
        for agent in queue:
            for other in (tool.agent for tool in agent.handoffs()):
                if other.name not in found:
                    queue.append(found.setdefault(other.name, other))
                elif found[other.name].key is not other.key:
                    raise ConfigError(
                        f"Two agents that hand off are named {other.name!r}. Rename one: Agent(name=...)."
                    )
        return found

    def holder(self, state: State) -> AgentSpec:
        """The agent that holds a conversation which this one began."""
        if state.handed_off and state.agent not in self.peers:
            raise ConfigError(
                f"The conversation was handed to the agent {state.agent!r}, which {self.name!r} does not "
                "lead to. Add it to handoffs=[...] and resume again."
            )
        return self.peers[state.agent] if state.handed_off else self

    def team(self) -> Iterator[AgentSpec]:
        """This agent, and all that it can call or hand off to."""
        return (agent for agent, _ in self._reach(None))

    def with_hook(self, hook: Hook) -> AgentSpec:
        """A copy in which `hook` is the outermost hook of this agent and of all its team."""

        def hooked(tool: AgentTool) -> AgentTool:
            return replace(tool, agent=tool.agent.with_hook(hook))

        below = {name: hooked(tool) for name, tool in self.tools.items() if isinstance(tool, AgentTool)}
        handoffs = cache(lambda: [*map(hooked, self.handoffs())])
        return replace(self, tools={**self.tools, **below}, hooks=[hook, *self.hooks], handoffs=handoffs)

    def require_prices(self, usd: float | None, budget: Ledger | None = None) -> None:
        """Refuse a dollar limit, this agent's or one below it, that covers a model with no price."""
        for model in self._priced_models[usd is not None or bool(budget and budget.usd is not None)]:
            if model.price is None:
                raise ConfigError(
                    f"A dollar limit needs a price, and none is known for {model.name}. Give one, "
                    "as in load_model(..., price=Price(input=2.5, output=10)), or limit tokens instead."
                )

    @cached_property
    def _priced_models(self) -> dict[bool, list[Provider]]:
        """The team's models that a dollar limit covers, by whether this agent has one."""
        return {
            usd is not None: [
                model for agent, limit in self._reach(usd) if limit is not None for model in agent.models
            ]
            for usd in (None, 1.0)
        }

    def _reach(self, usd: float | None) -> Iterator[tuple[AgentSpec, float | None]]:
        """The team, each with a dollar limit that covers it, given this agent's."""
        queue, seen = [(self, usd)], set()
        for first, limit in queue:
            for agent in first.peers.values():
                if (mark := (agent.key, agent.name, limit is None)) not in seen:
                    seen.add(mark)
                    yield agent, limit
                    for inner in (tool.agent for tool in agent.tools.values() if isinstance(tool, AgentTool)):
                        own = (
                            inner.limits.usd
                            if inner.limits.usd is not None
                            else getattr(inner.limits.budget, "usd", None)
                        )
                        queue.append((inner, own if limit is None else limit))


@dataclass(frozen=True, eq=False)
class AgentTool(Tool):
    """A tool that runs an agent. It names the agent, so that a whole team can be checked before a run."""

    agent: AgentSpec = field(kw_only=True, repr=False)
