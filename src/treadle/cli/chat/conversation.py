"""The state of a chat, and one turn of it."""

from __future__ import annotations

import dataclasses
import math
import signal
from typing import Any, Self

import treadle
from treadle.cli import inputs, limits, outcome, screen
from treadle.cli.chat import mentions
from treadle.cli.config import AgentConfig
from treadle.cli.driver import Driver
from treadle.cli.live import markdown
from treadle.cli.undo.changes import Changes
from treadle.cli.undo.hook import Steps
from treadle.core.text import plural
from treadle.ports.limits import named


class Conversation:
    """`flags` are what another command needs to go on with it, and `asides` go with the next message."""

    def __init__(
        self,
        config: AgentConfig,
        journal: treadle.Journal,
        given: treadle.Limits,
        run: treadle.Run[Any] | None,
        flags: list[str],
        *,
        typed: bool,
    ) -> None:
        self.run, self.flags, self.typed = run, flags, typed
        self.driver = Driver(config, journal, given, run.events if run else (), chat=True)
        self.driver.attach = self._with_files
        self.asides: list[str] = []
        self.code, self.over = 0, False
        self._usual: dict[str, Any] = named(given)

    async def __aenter__(self) -> Self:
        await self.driver.__aenter__()
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self.driver.__aexit__()

    @property
    def changes(self) -> Changes:
        return Changes(self.run or treadle.Run("", ()))

    async def say(self, text: str) -> None:
        message = self._with_files(text)
        text = self.driver.with_notices(self.run, "\n\n".join([*self.asides, message.text]))
        await self.turn(self.driver.agent, message.replace(text=text))
        self.asides = []

    async def turn(self, agent: treadle.Agent[Any], message: treadle.User) -> None:
        config, earlier, given = self.driver.config, self.run, treadle.Limits(**self._usual)
        if earlier:
            stream = agent.stream_resume(earlier.id, say=message, afresh=True, limits=given)
        else:
            stream = agent.stream(message, limits=given, meta=config.meta() | config.place())
        self.run = run = await self.driver.drive(stream, earlier.events if earlier else ())
        self._usual |= (
            self.driver.raised_from
        )  # A run keeps a raised limit, but it was meant for one message.
        _show_ending(run)
        self.changes.summarise(Steps(earlier.events if earlier else ()).count + 1)
        _show_spend(earlier.usage if earlier else treadle.Usage(), run.usage)
        if run.status == "limit" and not inputs.is_interactive():
            screen.tell("\n".join(outcome.next_steps(run, self.flags)), "")
        self.code = 0 if self.typed and self.driver.signal != signal.SIGTERM else outcome.exit_code(run)
        self.over = self.code in (outcome.PAUSED, outcome.INTERRUPTED)

    async def restart(self) -> None:
        if self.run:  # The new run has the limits that the old one began with.
            began = limits.last_start(self.run.events[:1]).overrides
            self._usual = {
                name: math.inf if value is None else value for name, value in began.items()
            } | self._usual
        self.run, self.asides = None, []
        if self.driver.toolkit:
            await self.driver.toolkit.close()

    async def change(self, name: str, value: Any) -> None:
        """Go on with another value for one of the agent's flags."""
        await self.driver.use(
            self.driver.config.under(dataclasses.replace(AgentConfig(), **{name: value})), self.run
        )
        if (flag := f"--{name}") in self.flags:
            del self.flags[(at := self.flags.index(flag)) : at + 2]
        self.flags += [flag, value]

    def _with_files(self, text: str) -> treadle.User:
        return mentions.attached(text, anywhere=self.typed)


def _show_ending(run: treadle.Run[Any]) -> None:
    if run.error:
        screen.error(run.error)
    elif run.status == "cancelled":
        screen.tell(
            "Stopped. The conversation is kept. A request cut short counts at its worst case.", "yellow"
        )
    elif run.status == "paused":
        screen.tell("Paused. A new message denies what waits.", "yellow")
    elif screen.out().is_terminal:
        screen.out().print(markdown(run.text))
    else:
        screen.write(run.text)


def _show_spend(before: treadle.Usage, total: treadle.Usage) -> None:
    cost = "" if total.usd is None else f", ${total.usd - (before.usd or 0):.4f}"
    this = f"{plural(total.steps - before.steps, 'step')}, {total.tokens - before.tokens:,} tokens{cost}"
    screen.tell(f"{this} · in all {f'{total.tokens:,} tokens' if total.usd is None else f'${total.usd:.4f}'}")
