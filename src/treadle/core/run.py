"""A run as its user sees it."""

from __future__ import annotations

import copy
import importlib
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from treadle.core import wording
from treadle.core.errors import NoOutput
from treadle.core.events import PlanItem, Status, Stored
from treadle.core.messages import Message, ToolCall
from treadle.core.output import Output
from treadle.core.state import Tree
from treadle.core.text import clip
from treadle.core.usage import Usage

if TYPE_CHECKING:
    from treadle.engine.ceilings import Budget

T = TypeVar("T")


class Run(Generic[T]):
    """What happened in a run. Everything here is derived from `events`."""

    def __init__(self, id: str, events: Iterable[Stored] | Tree, output: Output[T] | None = None) -> None:
        self.id = id
        self._tree = events if isinstance(events, Tree) else Tree(events)
        self._state = self._tree.root
        self._output = output
        self._budget: Budget | None = None  # No journal can hold one, so the object passes it on to `resume`.

    @property
    def events(self) -> Sequence[Stored]:
        """The whole log, sub-agents included."""
        return self._tree.events

    @property
    def messages(self) -> list[Message]:
        """The whole conversation, never the shortened view. A call that was cut short has an error result."""
        messages = list(self._state.conversation.messages)
        if (calls := self._state.calls) and self.status in ("cancelled", "failed"):
            for call in calls.all:
                messages.append(
                    calls.results.get(call.id) or wording.interrupted(call, call.id in calls.started)
                )
        elif calls:
            messages += [calls.results[call.id] for call in calls.all if call.id in calls.results]
        return messages

    @property
    def task(self) -> str:
        """The task; in a conversation, the latest one."""
        return self._state.task.text

    @property
    def meta(self) -> dict[str, Any]:
        """What the caller stored with the run."""
        return self._state.meta

    @property
    def status(self) -> Status:
        return self._tree.status

    @property
    def reason(self) -> str | None:
        """Which limit ended the run."""
        return self._state.ended.reason if self._state.ended else None

    @property
    def error(self) -> str | None:
        """Why the run failed."""
        return self._state.ended.error if self._state.ended else None

    @cached_property
    def output(self) -> T:
        """The answer. Raises `NoOutput` if there is none. From `Journal.get`, a typed one is plain JSON."""
        ended = self._state.ended
        if not ended or not ended.output:
            raise NoOutput(f"Run {self.id} has no output. {self._headline()} Read run.text, or resume it.")
        if ended.output == "text":
            return ended.text  # type: ignore[return-value]
        return self._output.read(ended.text)[1] if self._output else json.loads(ended.text)

    @property
    def text(self) -> str:
        """The answer as text, or else the best account so far. Never raises."""
        ended = self._state.ended
        return ended.text if ended and ended.text else wording.digest(self._state, self._headline())

    @property
    def usage(self) -> Usage:
        """All that was spent, with sub-agents, summaries and retries."""
        return self._tree.usage

    @property
    def usage_by_agent(self) -> dict[str, Usage]:
        """`usage`, split by the name of the agent that spent it."""
        split: dict[str, Usage] = {}
        for state in self._tree.states.values():
            split[state.agent] = split.get(state.agent, Usage()) + state.own
        return split

    @property
    def pending(self) -> list[ToolCall]:
        """The calls that wait for a person, at any depth."""
        # Copies, so that what is approved stays as asked.
        return [copy.deepcopy(asked.call) for asked in self._state.pending()]

    @property
    def verified(self) -> bool | None:
        """Whether the answer passed its check, or `None` where nothing checked it."""
        return self._state.verified

    @property
    def plan(self) -> Sequence[PlanItem] | None:
        """The plan's items with their states, where there is a planner."""
        return self._state.plan

    def _headline(self) -> str:
        match self.status:
            case "limit":
                return f"It stopped because {wording.why(self.reason or '')}."
            case "paused":
                return f"It waits for approval of {', '.join(map(wording.signature, self.pending))}."
            case "failed":
                return f"It failed: {self.error}"
        return f"It is {self.status}."

    def __repr__(self) -> str:
        status = f"{self.status}/{self.reason}" if self.reason else self.status
        return f"<Run {self.id} {status}, {self.usage}: {clip(self.text, 60)!r}>"

    def _repr_html_(self) -> str:
        # Looked up by name, as the core may not import the layers above it.
        return str(importlib.import_module("treadle.observe.report").notebook(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.id, self._tree.events, self._output)
