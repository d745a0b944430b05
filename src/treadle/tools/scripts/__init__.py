"""Code as action: the model writes Python that calls its tools."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

from treadle.lazy import extra
from treadle.ports import ConfigError, Tool, Toolset
from treadle.tools.function import flatten


def code(tools: Any, *, seconds: float = 5, megabytes: float = 128, calls: int = 1_000) -> list[Any]:
    """For `tools=`: one tool, `run_code(code)`, whose Python calls these tools as functions.

    A script has no files, network or environment. Each call that it makes is checked, approved, journaled
    and shown like one of the model's, and a script that was paused or killed repeats no finished call.

    Args:
        tools: Whatever `Agent(tools=...)` takes.
        seconds: How long one script may compute. The time in its calls does not count.
        megabytes: How much memory it may use.
        calls: How many calls it may make.
    """
    with extra("code"):
        from treadle.tools.scripts.sandbox import Bounds
        from treadle.tools.scripts.tool import script_tool

    for name, value in {"seconds": seconds, "megabytes": megabytes, "calls": calls}.items():
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ConfigError(f"{name} must be a number above 0, not {value!r}.")
    given, bounds = [*flatten(tools)], Bounds(seconds, megabytes, int(calls))
    fixed = [replace(each, offered=False) for each in given if isinstance(each, Tool)]
    if toolsets := [each for each in given if not isinstance(each, Tool)]:
        return [_WithToolsets(toolsets, lambda opened: script_tool(fixed, opened, bounds)), *fixed]
    return [script_tool(fixed, [], bounds), *fixed]


@dataclass(frozen=True)
class _WithToolsets:
    """Gives the script tool once the toolsets have said what they hold."""

    toolsets: Sequence[Toolset]
    script_tool: Callable[[Sequence[Tool]], Tool]
    name = "code"

    @property
    def instructions(self) -> str:
        return "\n\n".join(filter(None, (getattr(each, "instructions", "") for each in self.toolsets)))

    async def __aenter__(self) -> Sequence[Tool]:
        async with AsyncExitStack() as stack:
            opened = [tool for each in self.toolsets for tool in await stack.enter_async_context(each)]
            tools = [self.script_tool(opened), *(replace(each, offered=False) for each in opened)]
            stack.pop_all()
        return tools

    async def __aexit__(self, *exc: object) -> None:
        async with AsyncExitStack() as stack:
            for each in self.toolsets:
                stack.push_async_exit(each)
