"""Driving a run in front of the user: telling each event, asking for approvals, and stopping on a signal."""

from __future__ import annotations

import asyncio
import getpass
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any, Self

import treadle
from treadle.cli import inputs, screen
from treadle.cli.approvals import BUILT_IN, Approver
from treadle.cli.building import workspace
from treadle.cli.live import Foot
from treadle.cli.narration import Narrator
from treadle.cli.outcome import INTERRUPTED
from treadle.cli.recipe import Recipe
from treadle.core import events as ev
from treadle.core.errors import RunFailed

_UNITS = {"steps": "{:,} steps", "seconds": "{:,.12g} s", "tokens": "{:,.0f} tokens", "usd": "${:,.2f}"}


def user() -> str | None:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None


class Driver:
    """`signal` is the one that stopped the last run, if any did."""

    def __init__(self, agent: treadle.Agent[Any], recipe: Recipe, *, chat: bool = False) -> None:
        self._agent, self._chat = agent, chat
        self._name = recipe.agent or recipe.model
        root = workspace(recipe)
        self._approver = Approver(root, set(BUILT_IN) if root and recipe.yes else set())
        self._stack = AsyncExitStack()
        self._introduced = chat
        self.signal: int | None = None

    async def __aenter__(self) -> Self:
        if self._chat or inputs.attended():  # MCP servers keep their state while the user thinks.
            await self._stack.enter_async_context(self._agent)
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self._stack.aclose()

    async def drive(self, stream: treadle.Stream[Any], earlier: Iterable[ev.Event] = ()) -> treadle.Run[Any]:
        """The run when it has ended, or waits for someone who is not here. A failure is not raised."""
        narrator = Narrator(screen.err(), earlier)
        self.signal = None
        while True:
            run = await self._watch(stream, narrator)
            if run.status != "paused" or self.signal:
                return run
            try:
                decision = await self._approver.decide(run)
            except asyncio.CancelledError:  # A signal, while the question was open.
                self.signal = signal.SIGTERM
                return run
            if not decision:
                return run
            stream = self._agent.stream_resume(run.id, by=user(), **decision)

    async def _watch(self, stream: treadle.Stream[Any], narrator: Narrator) -> treadle.Run[Any]:
        foot = Foot(stream, 1_000 if self._chat else 6) if screen.err().is_interactive else None
        try:
            with self._stopping(stream), suppress(RunFailed):
                async with stream:
                    async for event in stream:
                        if event.seq <= narrator.seen and not isinstance(event, ev.Delta):
                            continue  # What a fork has copied.
                        if not self._introduced and isinstance(event, ev.Started | ev.Resumed):
                            self._introduce(stream.id, event)
                        if foot:
                            foot.show(event)
                        if not isinstance(event, ev.Delta):
                            narrator.tell(event, quietly=self._chat and _on_screen_anyway(event))
        finally:
            if foot:
                foot.close()
        return stream.run

    def _introduce(self, id: str, event: ev.Started | ev.Resumed) -> None:
        self._introduced = True
        limits = [form.format(limit) for name, form in _UNITS.items() if (limit := event.limits.get(name))]
        if 0 < (usd := event.limits.get("usd") or 0) != round(usd, 2):
            limits[-1] = f"${usd:f}".rstrip("0")
        screen.tell(f"Run {id} on {self._name}, for up to {', '.join(limits)}")

    @contextmanager
    def _stopping(self, stream: treadle.Stream[Any]) -> Iterator[None]:
        loop = asyncio.get_running_loop()

        def stop(number: int, frame: object) -> None:
            if self.signal == number == signal.SIGINT:  # A tool blocks the loop. The journal survives this.
                os.write(2, b"\x1b[?25h\n" if screen.err().is_interactive else b"")
                os.write(2, screen.visible(f"Stopped. To go on: treadle resume {stream.id}\n").encode())
                os._exit(INTERRUPTED)
            self.signal = number
            loop.call_soon_threadsafe(stream.cancel)

        before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _on_screen_anyway(event: ev.Event) -> bool:
    """In a chat: what the user typed, the answer, and a turn that says nothing beside its calls."""
    if isinstance(event, ev.Replied):
        return not (event.reply.tool_calls and event.reply.text.strip())
    return isinstance(event, ev.Started | ev.Said)
