"""What tools, hooks and instructions may know of the run that they serve."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from treadle.core.errors import ConfigError
from treadle.core.events import Checked, Compacted, HandedOff, Noted, Path, Planned, Stored, decode, encode
from treadle.core.messages import Message, Reply, Request, ToolCall, ToolResult, User
from treadle.core.run import AgentRun, Run
from treadle.core.state import State, Tree
from treadle.core.text import byte_length, clean
from treadle.core.usage import Usage
from treadle.core.view import weight, weight_of_tools
from treadle.ports.tool import Tool

UNKNOWN_WINDOW = 128_000

Proceed = Callable[[Request], Awaitable[Reply]]
CallInner = Callable[[Sequence[ToolCall]], Awaitable[list[ToolResult]]]


class Fold(Protocol):
    def apply(self, event: Stored) -> None: ...


F = TypeVar("F", bound=Fold)


class Scope(Protocol):
    """The engine's side of a `Context`."""

    run_id: str
    deps: Any
    path: Path
    tree: Tree
    state: State
    tools: dict[str, Tool]
    ceilings: list[tuple[str, float, State]]  # Each limit on tokens or dollars that applies, and whose it is.

    @property
    def window(self) -> int | None: ...

    @property
    def agent(self) -> Any: ...

    def seconds(self) -> tuple[float, float]:
        """The time that is left for work, and all that there was."""

    def note(self, event: Stored) -> None: ...

    async def run_agent(self, agent: Any, task: User, call_id: str, seconds: float | None) -> Run[Any]: ...


class Context:
    """A view of one agent in one run. Its sequences are the engine's own: read them, and change nothing.

    `call_id` is set for a tool and in `Hook.act`. In `Hook.turn`, `answer` is the text of the answer under
    review and `output` its value; between steps both are `None`.
    """

    def __init__(
        self, scope: Scope, ask: Proceed, call_id: str = "", answer: str | None = None, output: Any = None
    ) -> None:
        self._scope, self._state, self._ask = scope, scope.state, ask
        self._output_so_far: Callable[[], str] | None = None
        self._call: CallInner | None = None
        self.call_id, self.answer, self.output = call_id, answer, output

    @property
    def deps(self) -> Any:
        """What the caller passed as `deps=`. It is never stored."""
        return self._scope.deps

    @property
    def run_id(self) -> str:
        return self._scope.run_id

    @property
    def idempotency_key(self) -> str:
        """Unique to this call, and the same when the call is retried after a crash."""
        return f"{self.run_id}:{self.call_id}"

    @property
    def inner(self) -> bool:
        """Whether this is an inner call, whose result goes to another call and not to the model."""
        return self.call_id in self._state.inner_calls

    @property
    def path(self) -> Path:
        """Empty for the run's own agent; one `name:call id` for each level of sub-agent."""
        return self._scope.path

    @property
    def task(self) -> str:
        return self._state.task.text

    @property
    def messages(self) -> Sequence[Message]:
        """This agent's whole conversation."""
        return self._state.conversation.messages

    @property
    def view(self) -> Sequence[Message]:
        """The conversation as the model sees it."""
        return self._state.conversation.view

    @property
    def view_start(self) -> int:
        """The position in `messages` from which the view leaves none of them out."""
        return self._state.conversation.start

    @property
    def compacted(self) -> bool:
        """Whether the view leaves out or shortens anything."""
        return bool(self._state.conversation.start or self._state.conversation.shown)

    @property
    def events(self) -> Sequence[Stored]:
        """This agent's events so far."""
        return self._state.events

    @property
    def usage(self) -> Usage:
        """What this agent and its sub-agents have spent."""
        return self._state.spending.total

    @property
    def tools(self) -> Mapping[str, Tool]:
        return self._scope.tools

    @property
    def window(self) -> int:
        """The model's context window in tokens, or 128,000 where it is not known."""
        return self._scope.window or UNKNOWN_WINDOW

    @property
    def window_known(self) -> bool:
        return self._scope.window is not None

    @property
    def seconds_left(self) -> float:
        return self._scope.seconds()[0]

    @property
    def left(self) -> dict[str, tuple[float, float]]:
        """For each limit in force, by name: how much of it is left, and how much there was.

        A sub-agent gets the tightest of its own and its parents' limits. A shared `Budget` is not counted.
        """
        steps = self._state.limits["steps"] or 0
        left = {"steps": (steps - self._state.spending.steps, steps)}
        if (seconds := self._scope.seconds())[1] < math.inf:
            left["seconds"] = seconds
        for unit, limit, state in self._scope.ceilings:
            here = limit - state.spending.of_task(unit), limit
            left[unit] = min(left.get(unit, here), here)
        return left

    @property
    def parent(self) -> Run[Any] | None:
        """The work so far of the agent whose call this agent serves."""
        return AgentRun(self.run_id, self._scope.tree, self.path[:-1]) if self.path else None

    def child(self, call_id: str) -> Run[Any] | None:
        """The work of the sub-agent that one of this agent's calls started, if it started one."""
        state = self._state.children.get(call_id)
        return (
            AgentRun(self.run_id, self._scope.tree, state.events[0].path) if state and state.events else None
        )

    @property
    def closing(self) -> bool:
        """Whether a limit was reached, so that only the closing turn is left."""
        return self._state.limited is not None

    def estimate(self, request: Request) -> int:
        """About how many input tokens a request has, going by what the model reported for the last step."""
        conversation, sent, sample = self._state.conversation, self._state.sent, self._state.sent.sample
        size = (
            conversation.weight
            if request.messages == conversation.view
            else sum(map(weight, request.messages))
        )
        tools = sent.tools_weight if request.tools == sent.tools else weight_of_tools(request.tools)
        plain = (size + byte_length(request.instructions) + tools) // 4
        if sample is None or request.purpose != "step":
            return plain
        if size >= sample.weight:
            return max(plain, sample.tokens + (size - sample.weight) * 2 // 7)
        return max(plain, sample.tokens * size // sample.weight)

    def shows_whole(self, text: str) -> bool:
        """Whether the model would see all of a result with this text. A tool can size its pages by it."""
        return self.inner or all(hook.shows_whole(text, self) for hook in self._scope.agent.hooks)

    def record(self, event: Noted | Compacted | Checked | Planned | HandedOff) -> None:
        """Add an event to the log: the one place where a hook's state survives a restart.

        Any thread may call this. An event that comes after the agent has ended is dropped.
        """
        if not isinstance(event, Noted | Compacted | Checked | Planned | HandedOff):
            raise ConfigError(
                f"A hook cannot record a {type(event).__name__}. Use context.note(name, **data)."
            )
        try:
            stored = decode(encode(event))  # Now, so that a resumed run reads what this one does.
        except (TypeError, ValueError) as error:
            raise ConfigError(f"An event holds only what JSON can: {error}") from None
        self._scope.note(stored)

    def note(self, name: str, text: str = "", /, **data: Any) -> None:
        """Record a `Noted` event."""
        self.record(Noted(name, clean(text), data))

    def on_interrupt(self, output_so_far: Callable[[], str]) -> None:
        """From a tool: if a timeout, a deadline or a cancellation ends the call, its result has this."""
        self._output_so_far = output_so_far

    def fold(self, kind: type[F]) -> F:
        """An instance of `kind` whose `apply(event)` has seen each of this agent's events once."""
        folds, events = self._state.folds, self._state.events
        fold, seen = folds.get(kind) or (kind(), 0)
        for event in events[seen:]:
            fold.apply(event)
        folds[kind] = fold, len(events)
        return fold

    async def ask(self, request: Request) -> Reply:
        """A side question to the model, under the run's limits and in its log, that is no step.

        It passes through the `think` hooks; from within one, through those inside it. Raises `ModelError`,
        or `LimitReached` if it cannot be paid for.
        """
        return await self._ask(request.replace(purpose="ask") if request.purpose == "step" else request)

    async def call(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        """From a tool: make inner calls, side by side, as the model would. They get ids of their own.

        If one waits for a person, so does the tool. Give it `on_unknown="retry"`: it then runs again after
        a pause or a crash, must make the same calls in the same order, and gets the results that they had.
        """
        if self._call is None:
            raise ConfigError("Only a tool, or a hook in `act`, can make inner calls.")
        return await self._call(calls)

    def __class_getitem__(cls, deps: object) -> type[Context]:
        return cls
