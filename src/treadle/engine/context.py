"""What tools, hooks and instructions may know of the run that they serve."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from treadle.core.errors import ConfigError
from treadle.core.events import Checked, Compacted, Noted, Path, Planned, Stored, decode, encode
from treadle.core.messages import Message, Reply, Request
from treadle.core.text import byte_length, clean
from treadle.core.usage import Usage
from treadle.core.view import weight, weight_of_tools

if TYPE_CHECKING:
    from treadle.engine.lane import Lane
    from treadle.ports import Tool

UNKNOWN_WINDOW = 128_000

Proceed = Callable[[Request], Awaitable[Reply]]


class Fold(Protocol):
    def apply(self, event: Stored) -> None: ...


F = TypeVar("F", bound=Fold)


class Context:
    """A view of one agent in one run. Its sequences are the engine's own: read them, and change nothing.

    `call_id` is set for a tool and in `Hook.act`. In `Hook.turn`, `answer` is the text of the answer under
    review and `output` its value; between steps both are `None`.
    """

    def __init__(
        self, lane: Lane, ask: Proceed, *, call_id: str = "", answer: str | None = None, output: Any = None
    ) -> None:
        self._lane, self._state, self._ask = lane, lane.state, ask
        self.call_id, self.answer, self.output = call_id, answer, output

    @property
    def deps(self) -> Any:
        """What the caller passed as `deps=`. It is never stored."""
        return self._lane.shared.deps

    @property
    def run_id(self) -> str:
        return self._lane.log.id

    @property
    def idempotency_key(self) -> str:
        """Unique to this call, and the same when the call is retried after a crash."""
        return f"{self.run_id}:{self.call_id}"

    @property
    def path(self) -> Path:
        """Empty for the run's own agent; one `name:call id` for each level of sub-agent."""
        return self._lane.path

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
    def events(self) -> Sequence[Stored]:
        """This agent's events so far."""
        return self._state.events

    @property
    def usage(self) -> Usage:
        """What this agent and its sub-agents have spent."""
        return self._state.total

    @property
    def tools(self) -> Mapping[str, Tool]:
        return self._lane.tools

    @property
    def window(self) -> int:
        """The model's context window in tokens, or 128,000 where it is not known."""
        return self._lane.blueprint.models[0].context_window or UNKNOWN_WINDOW

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._lane.due - self._lane.clock.now())

    @property
    def closing(self) -> bool:
        """Whether a limit was reached, so that only the closing turn is left."""
        return self._state.limited is not None

    def estimate(self, request: Request) -> int:
        """About how many input tokens a request has, going by what the model reported for the last step."""
        state = self._state
        conversation, sample = state.conversation, state.sample
        size = (
            conversation.weight
            if request.messages == conversation.view
            else sum(map(weight, request.messages))
        )
        tools = state.offered_weight if request.tools == state.offered else weight_of_tools(request.tools)
        plain = (size + byte_length(request.instructions) + tools) // 4
        if sample is None or request.purpose != "step":
            return plain
        if size >= sample.weight:
            return max(plain, sample.tokens + (size - sample.weight) * 2 // 7)
        return max(plain, sample.tokens * size // sample.weight)

    def record(self, event: Noted | Compacted | Checked | Planned) -> None:
        """Add an event to the log: the one place where a hook's state survives a restart."""
        if not isinstance(event, Noted | Compacted | Checked | Planned):
            raise ConfigError(
                f"A hook cannot record a {type(event).__name__}. Use context.note(name, **data)."
            )
        try:
            stored = decode(encode(event))  # Now, so that a resumed run reads what this one does.
        except (TypeError, ValueError) as error:
            raise ConfigError(f"An event holds only what JSON can: {error}") from None
        self._lane.record(stored)

    def note(self, name: str, text: str = "", /, **data: Any) -> None:
        """Record a `Noted` event."""
        self.record(Noted(name, clean(text), data))

    def fold(self, kind: type[F]) -> F:
        """An instance of `kind` whose `apply(event)` has seen each of this agent's events once."""
        folds, events = self._lane.folds, self._state.events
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

    def __class_getitem__(cls, deps: object) -> type[Context]:
        return cls
