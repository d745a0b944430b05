"""A run's events as lines for people: think, act, observe."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from treadle.cli import screen
from treadle.core import events as ev
from treadle.core import wording
from treadle.core.messages import ToolCall, ToolResult, User
from treadle.core.text import clip, plural

LINES, COLUMNS = 4, 240
"""How much of a long text is shown, unless all of it is asked for."""

_STYLES = {
    "think": "magenta",
    "act": "cyan",
    "observe": "green",
    "error": "red",
    "task": "bold",
    "user": "bold",
}
_WRAPPED = (
    "limit",
    "notice",
    "retry",
)  # These end with what matters, so a narrow terminal must not crop them.
_GUARDS = ("LimitNotice", "Stuck")
_MARKS = {"pending": " ", "running": ">", "done": "x", "failed": "!"}


class Narrator:
    """Prints a run's events. The `earlier` ones are only read, for step numbers and the names of calls."""

    def __init__(self, console: Console, earlier: Iterable[ev.Event] = (), *, full: bool = False) -> None:
        self._console, self._full = console, full
        self._steps: Counter[ev.Path] = Counter()
        self._closing: set[ev.Path] = set()
        self._on_short_view: set[ev.Path] = set()
        self._calls: dict[str, ToolCall] = {}
        self._announced: set[str] = set()
        self._inner: set[str] = set()
        self._latest = ""  # The call on the line above, whose result needs no name.
        self._plan: dict[str, ev.PlanItem] = {}
        self._failure = ""
        self.seen = 0
        for event in earlier:
            self.tell(event, quietly=True)

    def tell(self, event: ev.Event, *, quietly: bool = False) -> None:
        self.seen = event.seq
        for kind, text in list(self._lines(event)):
            if not quietly:
                self.print(event.path, kind, text)

    def _lines(self, event: ev.Event) -> Iterator[tuple[str, str]]:
        match event:
            case ev.Started() if not event.path:
                yield from _message("task", event.task, event.blocked)
            case ev.Said():
                self._closing.discard(event.path)
                if event.by == "user":
                    yield from _message("user", event.message, event.blocked)
                elif event.by in _GUARDS:
                    yield "notice", event.message.text
                elif self._full:
                    yield "say", event.message.text
            case ev.Requested(purpose="step", short_view=None):
                self._on_short_view.discard(event.path)
            case ev.Requested(purpose="step") if event.path not in self._on_short_view:
                self._on_short_view.add(event.path)
                yield "context", "The model gets a shorter view, to stay within the limit."
            case ev.Replied(reply=reply):
                self._steps[event.path] += event.path not in self._closing
                self._calls |= {call.id: call for call in reply.tool_calls}
                yield "think", self._thought(event)
            case ev.CallRequested():
                self._calls[event.call.id] = event.call
                self._inner.add(event.call.id)
            case ev.CallStarted():
                yield from self._act(event.call_id)
            case ev.CallEnded(result=result):
                if result.call_id not in self._announced:
                    yield from self._act(result.call_id)
                call = self._calls.get(result.call_id)
                name = f"{wording.signature(call, 40)}: " if call and call.id != self._latest else ""
                self._latest = ""
                yield "error" if result.is_error else "observe", f"{name}{result.text}{_attached(result)}"
            case ev.HandedOff():
                yield "hand-off", f"To {event.agent}."
            case ev.Decided():
                by, reason = event.by and f" by {event.by}", event.reason and f": {event.reason}"
                if event.arguments is not None and (call := self._calls.get(event.call_id)):
                    self._calls[call.id] = call = call.replace(arguments=event.arguments)
                    yield "edited", f"{call.id}{by or ''}: {wording.signature(call, 10**9)}"
                else:
                    verb = "result" if event.result else "approved" if event.approved else "denied"
                    yield verb, f"{event.call_id}{by or ''}{reason}"
            case ev.Limited(reason="blocked"):
                yield "blocked", event.detail
            case ev.Limited():
                self._closing.add(event.path)
                yield "limit", f"Stopping: {wording.why(event.reason)}.\n{event.detail}"
            case ev.AttemptFailed(adjusted=True):
                yield "retry", event.error
            case ev.AttemptFailed() if event.kind not in ("interrupted", "withheld"):
                # These kinds are not retried, and the run prints the error when it ends.
                final = event.kind in ("auth", "bad_request")
                news = not final and event.error != self._failure
                self._failure = event.error
                yield "failed", event.error if news or self._full else f"The attempt failed ({event.kind})."
            case ev.Checked():
                yield "verify", "Passed." if event.passed else event.complaint
            case ev.Compacted():
                yield "context", event.text
            case ev.Noted() if event.text:
                yield "note", f"{event.name}: {event.text}"
            case ev.Planned():
                for item in event.items:
                    if self._plan.get(item.id) != item:
                        yield "plan", f"[{_MARKS[item.state]}] {item.id}. {item.task}"
                self._plan = {item.id: item for item in event.items}
            case ev.Resumed() if event.forked_from:
                yield "fork", f"From run {event.forked_from}."

    def _thought(self, event: ev.Replied) -> str:
        reply = event.reply
        calls = ", ".join(call.name for call in reply.tool_calls)
        cut = " (cut off)" if reply.stop_reason == "length" else ""
        if self._full:
            return (f"{reply.reasoning}\n{reply.text}".strip() or f"(calls {calls or 'nothing'})") + cut
        if calls:
            return (reply.text.strip() or reply.reasoning.strip() or f"(calls {calls})") + cut
        return ("(answers)" if reply.text.strip() else "(no reply)") + cut

    def _act(self, id: str) -> Iterator[tuple[str, str]]:
        self._announced.add(id)
        self._latest = id
        if call := self._calls.get(id):
            mark = "↳ " if id in self._inner else ""
            yield "act", mark + wording.signature(call, 10**9 if self._full else COLUMNS)

    def print(self, path: ev.Path, kind: str, text: str) -> None:
        console = self._console
        step = str(self._steps[path]) if kind == "think" and not path and path not in self._closing else ""
        who = "".join(f"[{screen.one_line(level.partition(':')[0])}] " for level in path)
        head = Text.assemble(
            (f"{step:>2} ", "dim"), (f"{kind:<8} ", _STYLES.get(kind, "yellow")), (who, "dim")
        )
        lines = text.strip("\r\n").split("\n")
        if not self._full:
            lines = [clip(line, COLUMNS) for line in _shortened(lines)]
        cropped = console.is_terminal and not self._full and kind not in _WRAPPED
        fit: dict[str, Any] = {"no_wrap": True, "overflow": "ellipsis"} if cropped else {"soft_wrap": True}
        for line in lines:
            shown = Text(screen.visible(line.rstrip()), "dim" if kind == "observe" else "")
            console.print(Text.assemble(head, shown), **fit)
            head = Text(" " * 12)


def _message(kind: str, message: User, blocked: str | None) -> Iterator[tuple[str, str]]:
    yield kind, message.text + _attached(message)
    if blocked is not None:
        yield "blocked", blocked


def _attached(message: User | ToolResult) -> str:
    names = [plural(len(message.images), "image")] if message.images else []
    names += [each.name or each.media_type for each in message.files]
    return f" [{', '.join(names)}]" if names else ""


def _shortened(lines: list[str]) -> list[str]:
    """The first lines and the last, which is where a command says how it went."""
    lines = [line for line in lines if line.strip()] or [""]
    if len(lines) <= LINES + 1:
        return lines
    return [*lines[: LINES - 2], f"({len(lines) - LINES:,} more lines)", *lines[-2:]]
