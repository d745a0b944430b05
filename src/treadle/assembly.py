"""From what a user passes to `Agent` to the one form that the engine takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

from treadle.core.errors import ConfigError
from treadle.core.messages import Reply, Request
from treadle.guards import Compaction, Guardrail, LimitNotice, Stuck, Verify, reader
from treadle.ports import AgentSpec, AgentTool, Emit, Hook, Limits, Model, Provider, Tool, Toolset
from treadle.tools.function import flatten
from treadle.validation.functions import require_function
from treadle.validation.output import Output

H = TypeVar("H", bound=Hook)

_GUARDS: tuple[type[Hook], ...] = Compaction, Stuck, LimitNotice


class _Plain(Provider):
    """An object that only has `reply`. It may have any of a provider's attributes too."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.name = str(getattr(model, "name", type(model).__name__))
        self.max_tokens = getattr(model, "max_tokens", None)
        self.retries = getattr(model, "retries", self.retries)
        self.price = getattr(model, "price", None)
        self.context_window = getattr(model, "context_window", None)

    price = context_window = None

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        return await (self._model.reply(request, emit=emit) if emit else self._model.reply(request))


def models(given: Any) -> list[Provider]:
    """One model, or a list of them in the order of fallback."""
    if isinstance(given, list | tuple) and given:
        return [model for each in given for model in models(each)]
    if isinstance(given, str):
        from treadle.providers import load_model

        return [load_model(given)]
    if not callable(getattr(given, "reply", None)):
        raise ConfigError(
            f"A {type(given).__name__} is no model. Give a string such as 'openai:gpt-6.1-terra', "
            "or an object with `async def reply(request, emit=None)`."
        )
    return [given if isinstance(given, Provider) else _Plain(given)]


def tools(given: Any) -> tuple[dict[str, Tool], list[Toolset]]:
    named: dict[str, Tool] = {}
    toolsets: list[Toolset] = []
    for each in flatten(given):
        if isinstance(each, Tool):
            named[each.name] = _one_of(named[each.name], each) if each.name in named else each
        else:
            toolsets.append(each)
    return named, toolsets


def _one_of(first: Tool, second: Tool) -> Tool:
    """A tool may be given both to the model and to its scripts, if with the same settings."""
    settings = attrgetter(
        "function", "parameters", "timeout", "approval", "on_unknown", "exclusive", "enabled"
    )
    if (first.offered and second.offered) or settings(first) != settings(second):
        raise ConfigError(
            f"Two tools are named {first.name!r}. Rename one, with tool(function, name=...) "
            "or Agent(name=...)."
        )
    return first if first.offered else second


def handoffs(given: Any) -> Callable[[], Sequence[AgentTool]]:
    """A function is called at the first run, when the agents that it names exist."""

    @cache
    def transfers() -> Sequence[AgentTool]:
        agents = given() if callable(given) else given
        agents = list(agents) if isinstance(agents, Iterable) else [agents]
        if not all(hasattr(each, "_spec") for each in agents):
            raise ConfigError(
                f"handoffs is a list of Agents, or a function that returns one, not {agents!r}."
            )
        if not agents:
            return []
        from treadle.teams import hand_off

        return [hand_off(each._spec, each.description) for each in agents]

    if callable(given):
        require_function(given, "handoffs is a list of Agents, or")
    else:
        transfers()
    return transfers


def hooks(given: Iterable[Hook], verify: Any) -> tuple[list[Hook], list[Hook], list[Hook]]:
    """The guards that shape each step, the user's own hooks, and the checks of an answer."""
    given = [given] if isinstance(given, Hook) else list(given)
    for hook in given:
        if not isinstance(hook, Hook):
            raise ConfigError(f"{hook!r} is no hook. Give an instance of a subclass of treadle.Hook.")
        for method in ("think", "act", "turn"):
            if not inspect.iscoroutinefunction(getattr(hook, method)):
                raise ConfigError(f"{type(hook).__name__}.{method} must be defined with `async def`.")
    guards: list[Hook] = [(_of(kind, given) or [kind()])[-1] for kind in _GUARDS]
    own = [hook for hook in given if not isinstance(hook, (*_GUARDS, Verify))]
    return guards, own, _checks(_of(Verify, given), verify)


def _checks(given: list[Verify], verify: Any) -> list[Hook]:
    """A `Verify` with no function of its own sets the attempts of `verify`. Any other is a further check."""
    if not verify:
        return [*given]
    settings = next((hook for hook in given if hook.check is True), Verify())
    return [replace(settings, check=verify), *(hook for hook in given if hook is not settings)]


def with_planner(agent: AgentSpec, planner: Any) -> AgentSpec:
    """The agent with the planner's hook and its two sub-agents: one writes the plan, one works on an item."""
    from treadle import planning
    from treadle.teams import sub_agent

    if taken := agent.tools.keys() & {planning.PLAN, planning.ITEM}:
        raise ConfigError(f"The planner needs the name {taken.pop()!r}. Rename that tool: tool(..., name=).")
    # An item's task is made of text that has passed the agent's guardrails already.
    unchecked = [
        replace(hook, input=None) if isinstance(hook, Guardrail) else hook
        for hook in agent.hooks
        if not isinstance(hook, Verify) and not (isinstance(hook, Guardrail) and hook.output is None)
    ]
    limits = Limits(steps=agent.limits.steps)
    worker = replace(
        agent, name=planning.ITEM, output=Output(), limits=limits, hooks=unchecked, handoffs=tuple
    )
    thinking = [hook for hook in agent.overriding["think"] if not isinstance(hook, Compaction)]
    writer = AgentSpec(
        name=planning.PLAN,
        models=agent.models if planner is True else models(planner),
        tools={},
        instructions=planning.instructions(agent),
        output=Output(planning.Plan),
        limits=Limits(steps=4),
        hooks=[*map(planning.ThinkOnly, thinking), planning.KnownNeeds()],
    )
    team = {each.name: sub_agent(each, "", attachments=True) for each in (writer, worker)}
    guards, others = agent.hooks[: len(_GUARDS)], agent.hooks[len(_GUARDS) :]
    hook = planning.Planner(unlisted=lambda: [reader.NAME, *(each.name for each in agent.handoffs())])
    return replace(agent, tools={**agent.tools, **team}, hooks=[*guards, hook, *others])


def _of(kind: type[H], given: Sequence[Hook]) -> list[H]:
    return [hook for hook in given if isinstance(hook, kind)]
