"""The textbook form of the loop, on the same engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from treadle.core.errors import ConfigError
from treadle.core.events import Started
from treadle.core.inputs import RunInput
from treadle.core.messages import Reply, Request, ToolCall, ToolResult, User
from treadle.core.run import RunFailed
from treadle.engine.inbox import Inbox
from treadle.engine.runner import Runner
from treadle.ports import AgentSpec, Emit, Provider, Tool
from treadle.ports.limits import Limits
from treadle.runtime.threads import call, run_sync
from treadle.tools.function import tool
from treadle.validation.output import Output

History = list[dict[str, Any]]


def run_agent(
    goal: str, *, model: Callable[[History], Any], tools: Mapping[str, Callable[..., Any]], max_steps: int = 5
) -> Any:
    """Call `model(history)` until it gives an answer, and return that.

    The model returns `{"type": "tool", "name": ..., "input": {...}}` or `{"type": "final", "answer": ...}`.
    The history starts as `[{"role": "user", "content": goal}]`, and each result joins it as
    `{"role": "tool", "name": ..., "content": value}`; the content of a failed call is an error text.

    Raises `RuntimeError` after `max_steps` calls of the model, and stops for no other limit.
    """
    adapter = _Adapter(model, goal)
    if max_steps > 0:
        blueprint = AgentSpec(
            name="agent",
            models=[adapter],
            tools={name: adapter.tool(function) for name, function in tools.items()},
            limits=Limits(),
            output=Output(),
            closing_turn=False,
        )
        start = Started(User(str(goal)), "agent", {})
        wanted = RunInput(
            limits={"steps": max_steps, "seconds": None, "usd": None}, overrides={}, start=start
        )
        try:
            if (
                run_sync(
                    Runner(agent=blueprint, store=None, id="minimal", input=wanted, inbox=Inbox("minimal"))()
                ).status
                == "done"
            ):
                return adapter.answer
        except RunFailed as failure:
            raise failure.__cause__ or failure from None
    raise RuntimeError("agent did not finish within max_steps")


class _Adapter(Provider):
    """A plain function as a model. Values pass beside the log, which could only hold their text."""

    def __init__(self, model: Callable[[History], Any], goal: str) -> None:
        self._model = model
        self._history: History = [{"role": "user", "content": goal}]
        self._input: dict[str, Any] = {}
        self._value: Any = None
        self.answer: Any = None

    def tool(self, function: Callable[..., Any]) -> Tool:
        try:
            described = tool(function, name="tool")
        except ConfigError:  # Types that JSON lacks are no obstacle here, where no JSON is sent.
            described = Tool("tool", "", {}, function, validate=lambda _: self._input)

        if described.approval:
            raise ConfigError("run_agent cannot pause for an approval. Use Agent for this tool.")

        def validate(arguments: dict[str, Any]) -> dict[str, Any]:
            assert described.validate
            checked = described.validate(arguments)
            # What validation left as it was goes in as the very object that the model gave.
            return {
                name: self._input[name] if name in arguments and value == arguments[name] else value
                for name, value in checked.items()
            }

        async def keep(**arguments: Any) -> None:
            self._value = await call(described.function or described, **arguments)

        return dataclasses.replace(
            described, function=keep, validate=validate if described.parameters else described.validate
        )

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        if isinstance(result := request.messages[-1], ToolResult):
            content = result.text if result.is_error else self._value
            self._history.append({"role": "tool", "name": result.name, "content": content})
        match action := await call(self._model, list(self._history)):
            case {"type": "final", "answer": answer}:
                self.answer = answer
                return Reply("(the answer)")
            case {"type": "tool", "name": str(name)}:
                self._input = action.get("input") or {}
                return Reply(tool_calls=[ToolCall.parse("", name, self._input)])
        raise ConfigError(
            f'The model returned {action!r}. Return {{"type": "tool", "name": ..., "input": {{...}}}} '
            'or {"type": "final", "answer": ...}.'
        )
