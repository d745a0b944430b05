"""How a run's command ends: the answer on stdout, a summary on stderr, and the exit code."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import treadle
from treadle.cli import pending, screen
from treadle.observe.plain import as_json

if TYPE_CHECKING:
    from treadle.cli.undo.changes import Changes

FAILED, WRONG_USAGE, LIMIT, PAUSED, INTERRUPTED = 1, 2, 3, 4, 130
CODES = {"done": 0, "failed": FAILED, "limit": LIMIT, "paused": PAUSED}
COLORS = {"done": "green", "failed": "red", "running": "cyan"}


def conclude(
    run: treadle.Run[Any], *, json: bool = False, flags: Sequence[str] = (), changes: Changes | None = None
) -> int:
    """Print the answer, or one JSON object, and then how the run ended. Returns the exit code.

    `flags` are what a `treadle resume` of this run would need, such as `options.journal_flags(...)`.
    """
    if json:
        screen.write_json(as_json(run) | ({"changed": changes.as_json()} if changes else {}))
    elif run.status in ("done", "limit"):
        screen.write(run.text)
    if run.error:
        screen.error(run.error)
    if changes and changes.summarise():
        journal = flags[:2] if "--journal" in flags[:1] else ()
        see, undo = (shlex.join(["treadle", name, run.id, *journal]) for name in ("diff", "undo"))
        screen.tell(f"{see} shows the changes, and {undo} takes them back.")
    for line in next_steps(run, flags):
        screen.tell(line, "")
    screen.tell(summary(run), COLORS.get(run.status, "yellow"))
    return exit_code(run)


def exit_code(run: treadle.Run[Any]) -> int:
    return CODES.get(run.status, INTERRUPTED)


def label(status: str, reason: str | None) -> str:
    return f"{status}/{reason}" if reason else status


def summary(run: treadle.Run[Any]) -> str:
    verified = ", verified" if run.verified else ""
    seconds = run.events[-1].elapsed if run.events else 0
    return f"{label(run.status, run.reason)}{verified}: {run.usage}, {seconds:.1f} s"


def next_steps(run: treadle.Run[Any], flags: Sequence[str] = ()) -> list[str]:
    """The commands with which a run that is not done goes on."""
    from treadle.observe import headroom

    def resume(*more: str) -> str:
        return shlex.join(["treadle", "resume", run.id, *flags, *more])

    if run.status == "done" or not run.events:
        return []
    if run.status == "paused":
        return [f"To {what}: {resume(*words)}" for what, words in pending.choices(run).items()]
    if run.reason == "blocked":
        return [f"To go on with another message: {resume('--say', 'TEXT')}"]
    if higher := headroom.raised(run):
        words = (word for name, value in higher.items() for word in (f"--{name}", f"{value:.12g}"))
        return [f"To go on with a higher limit: {resume(*words)}"]
    return [f"The run is saved. To go on: {resume()}"]
