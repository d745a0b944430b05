"""A run whose events can be read as they happen."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Any, Generic, Self, TypeVar

from treadle.core.errors import ConfigError
from treadle.core.events import AttemptFailed, Ended, Event, Limited, Replied, Requested, TextDelta
from treadle.core.run import Run, RunFailed
from treadle.engine.runner import Runner
from treadle.history import Task, as_user
from treadle.validation import jsontext

T = TypeVar("T")


class Stream(Generic[T]):
    """Enter it with `async with`, and iterate over it. Leaving early cancels the run.

    A failure is raised from the iteration, after the last event. The run does not wait for its reader.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._events: deque[Event] = deque()
        self._readers: list[asyncio.Future[None]] = []  # Those that wait for the next event.
        self._task: asyncio.Task[Any] | None = None
        self._reported = False
        self._answer: list[str] = []
        self._typed = any(each.output.schema for each in runner.agent.peers.values())
        runner.listener = self._add

    @property
    def id(self) -> str:
        return self._runner.id

    @property
    def run(self) -> Run[T]:
        """The run so far, and after the block the whole of it."""
        return self._runner.run or Run(self.id, ())

    @property
    def partial(self) -> Any:
        """A typed answer as far as the events that were read show it, as plain JSON data; or `None`."""
        typed = self._runner.agent.peers.get(self.run.last_agent, self._runner.agent).output.schema
        return jsontext.partial("".join(self._answer)) if typed else None

    def say(self, text: Task) -> None:
        """Add a user message before the run's next step. Raises `RunEnded` if it has stopped.

        With a journal, this blocks until the message is stored.
        """
        self._runner.inbox.put(as_user(text))

    def cancel(self) -> None:
        """End the run as cancelled. The iteration ends after its last event."""
        self._runner.cancel()

    async def __aenter__(self) -> Self:
        if self._task:
            raise ConfigError("A stream runs once. Call agent.stream(...) again.")
        self._task = asyncio.ensure_future(self._runner())
        self._task.add_done_callback(lambda _: self._add(None))
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        assert self._task
        if not self._task.done():
            self.cancel()
            await asyncio.wait([self._task])
        error = None if self._task.cancelled() else self._task.exception()
        if error and not kind and not self._reported and not isinstance(error, RunFailed):
            raise error

    def __aiter__(self) -> Self:
        if not self._task:
            raise ConfigError("Enter the stream first: async with agent.stream(task) as stream.")
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            assert self._task
            if self._task.done():
                error = None if self._task.cancelled() else self._task.exception()
                self._reported = True
                raise error or StopAsyncIteration
            self._readers.append(woken := self._task.get_loop().create_future())
            await woken
        event = self._events.popleft()
        if self._typed and not event.path:
            self._track_answer(event)
        return event

    def _add(self, event: Event | None) -> None:
        if event:
            self._events.append(event)
        while self._readers:
            if not (woken := self._readers.pop()).done():
                woken.set_result(None)

    def _track_answer(self, event: Event) -> None:
        match event:
            case TextDelta():
                self._answer.append(event.text)
            case Replied():
                self._answer = [] if event.reply.tool_calls else [event.reply.text]
            case Requested(purpose="step") | AttemptFailed() | Limited():
                self._answer = []
            case Ended(output="json"):
                self._answer = [event.text]
