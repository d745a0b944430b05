"""`treadle diff` and `treadle undo`."""

from __future__ import annotations

import shlex
from typing import Annotated, Any

from cyclopts import Parameter

import treadle
from treadle.cli import outcome, screen
from treadle.cli.config import latest_run
from treadle.cli.options import JournalPath, find_run, is_live, journal_flags, open_journal
from treadle.core.errors import ConfigError
from treadle.core.text import plural

RunId = Annotated[
    str | None, Parameter(help="A run's id, or a unique start of it. By default the latest in this folder.")
]


async def diff(id: RunId = None, /, *, step: int | None = None, journal: JournalPath = None) -> None:
    """Show what a run's edits and commands changed in its folder, as a patch.

    Args:
        step: Only what this step and those after it changed.
    """
    from treadle.cli.undo.changes import Changes

    run = await _find(open_journal(journal), id)
    Changes(run).diff(checked(step, run))


async def undo(
    id: RunId = None,
    /,
    *,
    step: int | None = None,
    redo: bool = False,
    force: bool = False,
    journal: JournalPath = None,
) -> int:
    """Put back the files that a run's edits and commands changed.

    Files that git ignores, files over 20 MB and .git itself are not covered.

    Args:
        step: Undo only this step and those after it.
        redo: Take the latest undo back.
        force: Overwrite files that you have changed since, without asking.
    """
    from treadle.cli.undo.changes import Changes

    if redo and step is not None:
        raise ConfigError("--redo takes the whole of the latest undo back. Leave out --step.")
    run = await _find(store := open_journal(journal), id)

    def command(name: str, *more: str) -> str:
        return shlex.join(["treadle", name, run.id, *journal_flags(journal), *more])

    if await is_live(store, run.id):
        raise ConfigError(f"Run {run.id} is still at work. Stop it first: {command('cancel')}")
    changes = Changes(run)
    whole = await (changes.redo(force=force) if redo else changes.undo(checked(step, run), force=force))
    if whole and not redo:
        screen.tell(f"To take this back: {command('undo', '--redo')}")
    if whole is False and not force:
        same = ["--redo"] if redo else [] if step is None else ["--step", str(step)]
        screen.tell(f"To overwrite your changes: {command('undo', *same, '--force')}", "")
    return outcome.FAILED if whole is False else 0


async def _find(journal: treadle.Journal, id: str | None) -> treadle.Run[Any]:
    if id is None:
        id = await latest_run(journal, None, "Give the id of one that treadle runs lists.")
        screen.tell(f"Run {id} is the latest in this folder.")
    return await find_run(journal, id)


def checked(step: int | None, run: treadle.Run[Any]) -> int:
    from treadle.cli.undo.hook import Steps

    if step is not None and not 0 <= step <= (count := Steps(run.events).count):
        raise ConfigError(f"Run {run.id} has {plural(count, 'step')}, so there is no step {step}.")
    return step or 0
