"""Tool search: the model is offered a search, and then the tools that it found."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from treadle.core.view import weight_of_tools
from treadle.embedder import Embedder, embedder_of
from treadle.events import Event, Noted, Started
from treadle.ports import ConfigError, Context, Tool, Toolset
from treadle.runtime import threads
from treadle.tools.function import flatten, tool
from treadle.tools.search.ranking import Ranking, name_words

NAME, NOTE = "find_tools", "tools_found"
HITS, TOPICS = 5, 30

DESCRIPTION = (
    "Search for a tool. There are many more than you can see, so search before you say that something cannot "
    "be done. What you find can be called from the next step on. If you need several kinds, search for each "
    "in the same step."
)


def searchable(
    tools: Any, *, trigger: float = 0, embedder: str | os.PathLike[str] | Embedder | None = None
) -> list[Any]:
    """For `tools=`: one tool, `find_tools(query)`. What it finds of these tools is offered from then on.

    Args:
        tools: Whatever `Agent(tools=...)` takes.
        trigger: A share of the context window. If the schemas take no more, all are offered at once.
        embedder: To match by meaning too: a hub id or folder of an ONNX model, or a function from a list of
            texts to their vectors.
    """
    if not isinstance(trigger, int | float) or not 0 <= trigger < 1:
        raise ConfigError(f"trigger is a share of the context window, from 0 to below 1, not {trigger!r}.")
    given = [*flatten(tools)]
    fixed = [each for each in given if isinstance(each, Tool)]
    toolsets = [each for each in given if not isinstance(each, Tool)]
    if trigger and any(each.name == NAME for each in fixed):  # They bring a search of their own.
        return given
    search = tool(
        partial(find_tools, Ranking(embedder_of(embedder))),
        name=NAME,
        description=" ".join([DESCRIPTION, _topics(fixed, toolsets)]).strip(),
        on_unknown="retry",
        enabled=_Threshold(trigger).is_passed if trigger else True,
    )
    # A replay opens no toolset, so it could not weigh their tools. It takes this one as recorded too.
    return [_Opened([search]) if toolsets else search, *map(_hide, fixed), *map(_HiddenToolset, toolsets)]


async def find_tools(ranking: Ranking, query: str, context: Context) -> str:
    """Search for a tool.

    Args:
        query: A few keywords: the action, its object, and the service if you know it.
    """
    hidden = [
        (each, rule.source)
        for each in context.tools.values()
        if (rule := _rule(each)) and await rule.original.is_enabled(context)
    ]
    if not (found := await threads.call(ranking.best, query, hidden, HITS)):
        return "No tool matches. Try other words for the action or its object."
    context.note(NOTE, names=found)
    return f"You can now call: {', '.join(found)}. If none fits, search again in other words."


def _topics(fixed: Sequence[Tool], toolsets: Sequence[Toolset]) -> str:
    """A model searches only for what it believes may be there."""
    common = Counter(word for each in fixed for word in name_words(each.name) if word.isalpha())
    topics = dict.fromkeys([*(each.name for each in toolsets), *dict(common.most_common(TOPICS))])
    return f"Some of the topics: {', '.join(topics)}." if topics else ""


class _Found:
    """The names of the tools that a search found, or that the conversation used before this run."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def apply(self, event: Event) -> None:
        if isinstance(event, Noted) and event.name == NOTE:
            self.names.update(event.data["names"])
        elif isinstance(event, Started):
            self.names.update(call.name for each in event.history for call in getattr(each, "tool_calls", ()))


@dataclass(frozen=True, eq=False)
class _OnceFound:
    """The rule for when one tool is offered. `source` is the name of its toolset."""

    original: Tool
    source: str

    async def is_enabled(self, context: Context) -> bool:
        tools, search = context.tools, context.tools.get(NAME)
        # The agent may know the tool by another name, if its own was taken.
        found = any(_rule(tools[name]) is self for name in context.fold(_Found).names if name in tools)
        shown = found or not (search and await search.is_enabled(context))
        return shown and await self.original.is_enabled(context)


def _hide(original: Tool, source: str = "") -> Tool:
    return (
        replace(original, enabled=_OnceFound(original, source).is_enabled) if original.offered else original
    )


def _rule(given: Tool) -> _OnceFound | None:
    rule = getattr(given.enabled, "__self__", None)
    return rule if isinstance(rule, _OnceFound) else None


class _Threshold:
    def __init__(self, share: float) -> None:
        self._share = share
        self._passed: WeakKeyDictionary[Context, bool] = WeakKeyDictionary()  # Each tool asks, at each step.

    async def is_passed(self, context: Context) -> bool:
        if context not in self._passed:
            specs = [each.spec for each in context.tools.values() if _rule(each)]
            tokens = weight_of_tools(specs) / 4
            self._passed[context] = len(specs) > HITS and tokens > self._share * context.window
        return self._passed[context]


@dataclass(frozen=True)
class _Opened:
    tools: Sequence[Tool]
    name = "search"

    async def __aenter__(self) -> Sequence[Tool]:
        return self.tools

    async def __aexit__(self, *exc: object) -> None:
        pass


class _HiddenToolset:
    def __init__(self, toolset: Toolset) -> None:
        self._toolset, self.name = toolset, toolset.name

    @property
    def instructions(self) -> str:
        return getattr(self._toolset, "instructions", "")

    async def __aenter__(self) -> Sequence[Tool]:
        return [_hide(each, self.name) for each in await self._toolset.__aenter__()]

    async def __aexit__(self, *exc: object) -> None:
        await self._toolset.__aexit__(*exc)
