"""What a tool must offer. A function, an MCP tool and a sub-agent all run through `Tool.run`."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, Protocol, runtime_checkable

from treadle.core.errors import ConfigError
from treadle.core.events import ApprovalRequested, CallDeferred
from treadle.core.messages import ToolCall, ToolResult, ToolSpec
from treadle.core.text import clean
from treadle.ports.invoke import invoke
from treadle.runtime import threads
from treadle.validation.arguments import checked_against
from treadle.validation.functions import require_function


class Paused(BaseException):
    """Ends a call with no result, past any hook's `except Exception`. `event` says what it waits for.

    The call is run again when the run is resumed.
    """

    def __init__(self, event: ApprovalRequested | CallDeferred) -> None:
        self.event = event


@dataclass(frozen=True, eq=False)
class Tool:
    """A tool from a JSON Schema and a function, sync or async, that takes keyword arguments.

    With no function, the caller runs the tool: the run pauses, and `resume(results=...)` gives the result.

    Args:
        timeout: Seconds for one call. Without it, the run's deadline bounds the call.
        approval: Whether a person must approve each call, or a function of the validated arguments and
            the context that says so.
        on_unknown: What a resumed run does with a call that started and never ended: `"report"` that to
            the model, `"retry"` it with the same `idempotency_key`, or `"ask"` a person.
        polling: Repeating this call with the same result is not being stuck.
        exclusive: The call runs alone, in call order.
        enabled: A function of the context, asked at each step. A tool that it hides cannot be called.
        offered: Whether the model is offered the tool. If not, only other tools and hooks can call it.
        validate: Turns the model's arguments into the function's, or raises `ValueError`. By default they
            are checked against `parameters`.
        precheck: From the validated arguments, why the call would fail, if it would. The model then gets
            that as an error, and nobody is asked to approve the call.
        returns: The JSON Schema of the result, for a model that writes a script.
        context: The names of the function's parameters that take the `Context`.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    function: Callable[..., Any] | None = None
    _: KW_ONLY
    timeout: float | None = None
    approval: bool | Callable[[dict[str, Any], Any], bool | Awaitable[bool]] = False
    on_unknown: Literal["report", "retry", "ask"] = "report"
    polling: bool = False
    exclusive: bool = False
    enabled: bool | Callable[[Any], bool | Awaitable[bool]] = True
    validate: Callable[[dict[str, Any]], dict[str, Any]] | None = field(default=None, repr=False)
    context: tuple[str, ...] = ()
    precheck: Callable[[dict[str, Any]], str | None] | None = field(default=None, repr=False)
    offered: bool = True
    returns: dict[str, Any] | None = field(default=None, repr=False)
    spec: ToolSpec = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", self.name):
            raise ConfigError(
                f"{self.name!r} cannot name a tool. Use up to 64 ASCII letters, digits, _ and -, "
                "as in @tool(name=...) or Agent(name=...)."
            )
        if not isinstance(self.parameters, dict):
            raise ConfigError(f"The parameters of {self.name} must be a JSON Schema, as a dict.")
        if not isinstance(self.approval, bool | None):
            require_function(self.approval, "approval is True, False or", "arguments", "context")
        if not isinstance(self.enabled, bool):
            require_function(self.enabled, "enabled is True, False or", "context")
        if self.on_unknown not in ("report", "retry", "ask"):
            raise ConfigError(f"on_unknown is 'report', 'retry' or 'ask', not {self.on_unknown!r}.")
        if self.timeout is not None and not 0 < self.timeout <= math.inf:
            raise ConfigError(f"The timeout of {self.name} must be above 0 seconds, not {self.timeout!r}.")
        object.__setattr__(self, "spec", ToolSpec(self.name, clean(self.description), self.parameters))

    def validated(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The function's arguments, from the model's. Raises `ValueError` with what to fix."""
        return self.validate(arguments) if self.validate else checked_against(self.parameters, arguments)

    def run(self, call: ToolCall, arguments: dict[str, Any], context: Any) -> Awaitable[ToolResult]:
        """Run a call that is valid, approved and journaled. It ends with a result, or raises `Paused`."""
        if self.context:
            arguments = arguments | dict.fromkeys(self.context, context)
        return invoke(call, partial(self.function or self, **arguments), self._is_async, self.timeout)

    async def is_enabled(self, context: Any) -> bool:
        return bool(await threads.call(self.enabled, context) if callable(self.enabled) else self.enabled)

    @cached_property
    def _is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.function is None:
            raise ConfigError(f"The tool {self.name} has no function. Its caller runs it.")
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Tool:
        """Bind a decorated method."""
        if instance is None or not inspect.isfunction(self.function):
            return self
        is_method = next(iter(inspect.signature(self.function).parameters), None) == "self"
        return replace(self, function=self.function.__get__(instance)) if is_method else self


@runtime_checkable
class Toolset(Protocol):
    """Tools that exist only while something is open, such as an MCP server.

    Every run enters it, many at a time and from any event loop, and may leave from another task. A tool
    whose name is taken is offered with the toolset's `name` before it. If the toolset has `instructions`
    once it is open, they are added to the agent's.
    """

    name: str

    async def __aenter__(self) -> Sequence[Tool]: ...

    async def __aexit__(self, *exc: object) -> None: ...
