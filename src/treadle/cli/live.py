"""The last lines of a terminal while a run works: the reply as it streams in, and what has been spent."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.text import Text

import treadle
from treadle.cli import screen
from treadle.core import events as ev
from treadle.core.text import plural
from treadle.runtime.keys import redact

if TYPE_CHECKING:
    from treadle.cli.keyboard import Keyboard
    from treadle.cli.workspace.shell import Commands

OUTPUT_LINES = 6

# rich's own parser would drop whatever looks like HTML, and turn entities into the characters that they name.
_PARSER = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"]).disable("entity")


def markdown(text: str) -> Markdown:
    shown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    shown.parsed = _PARSER.parse(screen.visible(text))
    return shown


def context_use(events: Sequence[ev.Event]) -> tuple[int, int | None]:
    """The tokens of the latest step's request and reply, and the model's window if it is known."""
    tokens, summarised = 0, False
    for event in reversed(events):
        if event.path:
            continue
        summarised |= isinstance(event, ev.Compacted) and event.start is not None
        if isinstance(event, ev.Replied) and not (tokens or summarised):
            tokens = event.reply.usage.tokens
        elif isinstance(event, ev.Requested) and event.window and (tokens or summarised):
            return tokens, event.window
    return tokens, None


class StatusArea:
    """Up to `height` lines of the reply, or a command's latest output; a status line; and what is typed."""

    def __init__(
        self, stream: treadle.Stream[Any], height: int, commands: Commands | None, keyboard: Keyboard | None
    ) -> None:
        self._stream, self._height, self._commands, self._keyboard = stream, height, commands, keyboard
        self._text = self._reasoning = self._spent = self._context = self._item = ""
        self._doing, self._since = "thinking", time.monotonic()
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(self, console=screen.err(), transient=True, refresh_per_second=12)
        self._steering: list[str] = []
        self.waiting: list[str] = []

    @property
    def is_open(self) -> bool:
        return self._live.is_started

    def __enter__(self) -> None:
        self._live.start()

    def __exit__(self, *exc: object) -> None:
        self._live.stop()

    def steered(self, line: str) -> None:
        self._steering.append(f"before the next step: {line}")

    def show(self, event: ev.Event) -> None:
        if isinstance(event, ev.TextDelta):
            self._text += "" if event.path else event.text
        elif isinstance(event, ev.ReasoningDelta):
            self._reasoning += "" if event.path else event.text
        else:
            run = self._stream.run
            self._text = self._reasoning = ""
            self._doing = "thinking" if isinstance(event, ev.Requested) else "working"
            self._since = time.monotonic()
            # Unlike `usage`, this leaves out what open attempts have only reserved.
            self._spent = str(sum(run.usage_by_agent.values(), treadle.Usage()))
            self._item = "; ".join(item.task for item in run.plan or () if item.state == "running")
            if isinstance(event, ev.Said) and event.id:
                del self._steering[:1]
            if isinstance(event, ev.Replied | ev.Resumed):
                tokens, window = context_use(run.events)
                self._context = f"context {f'{tokens / window:.0%}' if window else f'{tokens:,}'}" * bool(
                    tokens
                )

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        body = markdown(self._text) if self._text else Text(screen.visible(self._reasoning[-2_000:]), "dim")
        below = [*self._output(), self._status(), *self._typed(options.max_width)]
        if self._text or self._reasoning:
            lines = console.render_lines(body, options.update(height=None), pad=False)
            room = max(1, min(self._height, console.height - 2 - len(below)))
            yield SegmentLines(lines[-room:], new_lines=True)
        for line in below:
            line.truncate(options.max_width, overflow="ellipsis")
            yield line

    def _output(self) -> list[Text]:
        text = redact(self._commands.tail.decode(errors="replace")) if self._commands else ""
        # A progress bar writes over its own line.
        lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n") if line.strip()]
        return [Text(f"{'':12}{screen.visible(line).expandtabs()}", "dim") for line in lines[-OUTPUT_LINES:]]

    def _status(self) -> Text:
        jobs = len(self._commands.jobs.running()) if self._commands and self._commands.jobs else 0
        parts = [
            f" {self._doing} for {time.monotonic() - self._since:.0f} s",
            self._spent,
            self._context,
            plural(jobs, "job") if jobs else "",
            screen.one_line(self._item) or ("type to steer" if self._keyboard else "Ctrl-C stops"),
        ]
        return Text.assemble(self._spinner.render(time.monotonic()), (" · ".join(filter(None, parts)), "dim"))  # type: ignore[arg-type]

    def _typed(self, width: int) -> list[Text]:
        lines = [Text(f"  {screen.one_line(each)}", "cyan") for each in [*self._steering, *self.waiting][-3:]]
        if self._keyboard and (draft := self._keyboard.draft):
            end = screen.visible(draft[-max(1, width - 4) :]).replace("\n", "↵")
            lines.append(Text.assemble(("> ", "bold cyan"), end, (" ", "reverse")))
        return lines
