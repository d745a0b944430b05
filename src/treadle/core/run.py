"""A run as its user sees it."""

from __future__ import annotations

import copy
import importlib
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar, cast

from treadle.core import wording
from treadle.core.errors import NoOutput, TreadleError
from treadle.core.events import Path, PlanItem, Said, Status, Stored
from treadle.core.messages import Message, ToolCall
from treadle.core.state import State, Tree
from treadle.core.text import clip
from treadle.core.transcript import transcript
from treadle.core.usage import Usage

T = TypeVar("T")


class OutputType(Protocol):
    def load(self, text: str) -> Any: ...


class Run(Generic[T]):
    """What happened in a run. Everything here is derived from `events`."""

    def __init__(self, id: str, events: Iterable[Stored] | Tree, output: OutputType | None = None) -> None:
        self.id = id
        self._folded = events if isinstance(events, Tree) else Tree(events)
        self._events = self._folded.events
        self._path: Path = ()
        self._output = output
        # No log has a `Budget` in memory, or messages that came too late. They go to `resume` from here.
        self._budget: Any = None
        self._unread: Sequence[Said] = ()

    @property
    def _tree(self) -> Tree:
        if self._folded.events is not self._events:  # A later resume has taken the tree over.
            self._folded = Tree(self._events)
            self._events = self._folded.events
        return self._folded

    @property
    def _state(self) -> State:
        return self._tree.states[self._path]

    @property
    def events(self) -> Sequence[Stored]:
        """The whole log, sub-agents included."""
        return self._events

    @property
    def messages(self) -> list[Message]:
        """The whole conversation, never the shortened view. A call that was cut short has an error result."""
        messages, cut_short = list(self._state.conversation.messages), self.status in ("cancelled", "failed")
        for each in self._state.calls.values():
            if each.result or cut_short:
                messages.append(each.result or wording.interrupted(each.call, each.started))
        return messages

    @property
    def transcript(self) -> list[dict[str, str]]:
        """What a chat shows, as dicts of `role` and `text`. A text that a limit ended also has a `reason`."""
        return transcript(self._state.events)

    @property
    def last_agent(self) -> str:
        """The name of the agent that holds the conversation."""
        return self._state.agent

    @property
    def task(self) -> str:
        """The task; in a conversation, the latest one."""
        return self._state.task.text

    @property
    def meta(self) -> dict[str, Any]:
        """What the caller stored with the run."""
        return self._tree.root.meta

    @property
    def status(self) -> Status:
        return self._state.status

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
            return cast(T, ended.text)
        return cast(T, self._output.load(ended.text) if self._output else json.loads(ended.text))

    @property
    def text(self) -> str:
        """The answer as text, or else the best account so far. Never raises."""
        ended = self._state.ended
        return ended.text if ended and ended.text else self.digest(self._headline())

    def digest(self, headline: str = "", limit: int = 4_000) -> str:
        """An account of the calls for the present task, in about `limit` characters. No model is asked."""
        return wording.digest(self._state, headline, limit)

    @property
    def usage(self) -> Usage:
        """All that was spent, with sub-agents, summaries and retries."""
        return self._tree.usage

    @property
    def usage_by_agent(self) -> dict[str, Usage]:
        """`usage`, split by the name of the agent that spent it."""
        split: dict[str, Usage] = {}
        for state in self._tree.states.values():
            for name, usage in (state.spending.by_agent or {state.agent: state.spending.own}).items():
                split[name] = split.get(name, Usage()) + usage
        return split

    @property
    def pending(self) -> list[ToolCall]:
        """The calls that wait for a person, at any depth."""
        # Copies, so that what is approved stays as asked.
        return [copy.deepcopy(asked.call) for asked in self._state.pending()]

    @property
    def verified(self) -> bool | None:
        """Whether the answer passed its check, or `None` where nothing checked it."""
        return self._state.draft.verified

    @property
    def plan(self) -> Sequence[PlanItem] | None:
        """The plan's items with their states, where there is a planner."""
        return self._state.plan

    def _headline(self) -> str:
        match self.status:
            case "limit":
                detail = self._state.limited.detail if self._state.limited else ""
                return f"It stopped because {wording.why(self.reason or '')}. {detail}".strip()
            case "paused":
                asks = any(each.needs == "approval" for each in self._state.pending())
                needs = "approval" if asks else "the result"
                return f"It waits for {needs} of {', '.join(map(wording.signature, self.pending))}."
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
        return Run, (self.id, self._events, self._output)


class AgentRun(Run[T]):
    """One agent's part in a run that is going on. `events` are its own, and `usage` has its sub-agents'."""

    def __init__(self, id: str, tree: Tree, path: Path, output: OutputType | None = None) -> None:
        super().__init__(id, tree, output)
        self._path = path

    @property
    def events(self) -> Sequence[Stored]:
        return self._state.events

    @property
    def usage(self) -> Usage:
        return self._state.spending.total


class RunFailed(TreadleError):
    """The run could not go on. `run` holds all its work, and can be resumed."""

    def __init__(self, message: str, run: Run[Any]) -> None:
        super().__init__(message)
        self.run = run

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.run)
