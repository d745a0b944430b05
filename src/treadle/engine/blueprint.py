"""An agent as the engine needs it: checked, and in one form."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.core.errors import ConfigError
from treadle.core.limits import Limits
from treadle.core.output import Output
from treadle.ports import Hook, Provider, Tool, Toolset

if TYPE_CHECKING:
    from treadle.engine.ceilings import Budget
    from treadle.engine.context import Context

Instructions = str | Callable[["Context"], str | Awaitable[str]]


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """`models` are in the order of fallback, and `hooks` from the outermost in."""

    name: str
    models: Sequence[Provider]
    tools: Mapping[str, Tool]
    limits: Limits
    output: Output[Any]
    toolsets: Sequence[Toolset] = ()
    instructions: Instructions = ""
    hooks: Sequence[Hook] = ()
    closing_turn: bool = True

    @cached_property
    def hooks_are_ours(self) -> bool:
        """Whether no hook can block, or end the process, before the loop next writes to the journal."""
        ours = ("treadle.guards.", "treadle.temporal.")
        return all(type(hook).__module__.startswith(ours) for hook in self.hooks)

    @cached_property
    def all_is_ours(self) -> bool:
        """Whether no code of a user's stands between the loop and a provider.

        Then a reply's calls are as `ToolCall.parse` made them, and nothing shields a request from a deadline.
        """
        ours = (type(model).__module__.startswith("treadle.providers.") for model in self.models)
        return self.hooks_are_ours and all(ours)

    def overriding(self, method: str) -> list[Hook]:
        """The hooks that have something to do in this method."""
        default = getattr(Hook, method)
        return [hook for hook in self.hooks if getattr(type(hook), method, default) is not default]

    def team(self) -> Iterator[Blueprint]:
        """This agent and all below it."""
        yield self
        for tool in self.tools.values():
            yield from tool.agent.team() if tool.agent else ()

    def require_prices(self, usd: float | None, budget: Budget | None = None) -> None:
        """Refuse a dollar limit, this agent's or one below it, that covers a model with no price."""
        if usd is None and budget:
            usd = budget.usd
        for model in self.models if usd is not None else ():
            if model.price is None:
                raise ConfigError(
                    f"A dollar limit needs a price, and none is known for {model.name}. Give one, "
                    "as in load_model(..., price=Price(input=2.5, output=10)), or limit tokens instead."
                )
        for tool in self.tools.values():
            if child := tool.agent:
                child.require_prices(child.limits.usd if usd is None else usd, child.limits.budget)
