"""The commands that read and keep the journal."""

from __future__ import annotations

import io
import re
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
from cyclopts import Parameter
from rich.text import Text

import treadle
from treadle.cli import outcome, pending, screen
from treadle.cli.approvals import show_call
from treadle.cli.building import workspace
from treadle.cli.config import NO_CONFIG, stored_config
from treadle.cli.meta import Meta, to_find
from treadle.cli.options import JournalPath, Json, RunId, find_run, journal_flags, open_journal
from treadle.core.errors import ConfigError
from treadle.core.text import plural
from treadle.observe.plain import as_json, summary_as_json

if TYPE_CHECKING:
    from treadle.journals import RunSummary

PAGE = 30
Output = Annotated[str | None, Parameter(alias="-o", allow_leading_hyphen=True, metavar="FILE")]


async def runs(
    *,
    status: Literal["done", "limit", "paused", "failed", "cancelled", "running"] | None = None,
    meta: Meta = None,
    limit: int | None = None,
    json: Json = False,
    journal: JournalPath = None,
) -> None:
    """List runs, the newest first.

    Args:
        status: Only runs in this state.
        meta: Only runs whose meta holds this pair. 42 finds the text and the number. Repeatable.
        limit: How many. By default 30, and with --json all.
    """
    paged = limit is None and not json
    found = await open_journal(journal).runs(status, limit=PAGE + 1 if paged else limit, meta=to_find(meta))
    if json:
        screen.write_json([*map(summary_as_json, found)])
    elif not found:
        which = f"{status} runs" if status else "runs"
        screen.tell(f"There are no {which}{' with that meta' if meta else '' if status else ' yet'}.")
    else:
        _table(found[:PAGE] if paged else found)
        if paged and len(found) > PAGE:
            screen.tell("There are more. --limit shows them.")


def _table(found: list[RunSummary]) -> None:
    rows = [("ID", "STATUS", "STEPS", "COST", "AGE", "TASK")]
    for run in found:
        status = outcome.label(
            run.status, "no owner" if run.status == "running" and not run.live else run.reason
        )
        cost = "-" if run.usage.usd is None else f"${run.usage.usd:.4f}"
        cells = run.id, status, str(run.usage.steps), cost, _age(time.time() - run.created), run.task[:100]
        rows.append(tuple(map(screen.one_line, cells)))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    console = screen.out()
    for row, listed in zip(rows, [None, *found], strict=True):
        id, status, *numbers, task = row
        line = Text.assemble(
            f"{id:{widths[0]}}  ",
            (f"{status:{widths[1]}}  ", outcome.COLORS.get(listed.status, "yellow") if listed else ""),
            *(f"{cell:>{width}}  " for cell, width in zip(numbers, widths[2:], strict=False)),
            task,
            style="" if listed else "bold",
        )
        if console.is_terminal:
            line.truncate(console.width, overflow="ellipsis")
        console.print(line, soft_wrap=True)


def _age(seconds: float) -> str:
    size, unit = next(
        (pair for pair in [(86_400, "d"), (3_600, "h"), (60, "m")] if seconds >= pair[0]), (1, "s")
    )
    return f"{max(seconds, 0) // size:.0f}{unit}"


async def show(
    id: RunId, /, *, full: bool = False, follow: bool = False, json: Json = False, journal: JournalPath = None
) -> None:
    """Show a run step by step, with its answer and any calls that wait.

    Args:
        full: Shorten nothing.
        follow: Keep showing steps until the run stops.
    """
    from treadle.cli.narration import Narrator

    store, console = open_journal(journal), screen.out()
    run = await find_run(store, id)
    narrator = Narrator(console, full=full)
    if not json:
        screen.tell(f"Run {run.id}", "bold", console)
    for event in run.events:
        narrator.tell(event, quietly=json)
    if follow:
        async for event in store.follow(run.id, after=len(run.events)):
            narrator.tell(event, quietly=json)
        run = await store.get(run.id)
    if json:
        events = [msgspec.json.decode(event.to_json()) for event in run.events]
        screen.write_json(as_json(run) | {"task": run.task, "events": events})
        return
    root = None
    with suppress(ConfigError):  # The folder of someone else's run is not looked into.
        root = workspace(stored_config(run, NO_CONFIG, trust=False)) if run.pending else None
    for asked in pending.waiting(run):
        show_call(asked, root, console)
    if run.status in ("done", "limit") or run.error:
        screen.write(f"\n{run.error or run.text}\n\n")
    for line in outcome.next_steps(run, journal_flags(journal)) if run.status != "running" else ():
        screen.tell(line, "", console)
    screen.tell(outcome.summary(run), outcome.COLORS.get(run.status, "yellow"), console)


async def cancel(id: RunId, /, *, journal: JournalPath = None) -> None:
    """Stop a run that is running or paused, in any process. It can still be resumed."""
    store = open_journal(journal)
    run = await find_run(store, id)
    if "temporal" in run.meta:
        from treadle.cli import fleet

        await fleet.cancel(run, store)
    elif await store.cancel(run.id):
        screen.tell(f"Cancelled run {run.id}.", "")
    else:
        screen.tell(f"Run {run.id} had ended already.", "")


async def delete(id: RunId, /, *more: str, journal: JournalPath = None) -> None:
    """Remove runs for good.

    Args:
        more: Further ids.
    """
    async with open_journal(journal) as store:
        for found in dict.fromkeys([await store.find(prefix) for prefix in (id, *more)]):
            await store.delete(found)
            screen.tell(f"Deleted run {found}.", "")


async def purge(
    *,
    meta: Meta = None,
    before: Annotated[str | None, Parameter(metavar="TIME")] = None,
    memory: Annotated[str | None, Parameter(metavar="PATH")] = None,
    journal: JournalPath = None,
) -> None:
    """Remove for good all the runs with some meta, or older than a time.

    Args:
        meta: Only runs whose meta holds this pair, as treadle runs lists them. Repeatable.
        before: Only runs whose last event was before this, as in 2026-12-01 (local) or 2026-12-01T14:00Z.
        memory: The file or URL of a memory, from which to drop what these runs wrote.
    """
    if not meta and before is None:
        raise ConfigError("Say which runs to purge, with --meta, --before or both.")
    try:
        until = None if before is None else datetime.fromisoformat(before).timestamp()
    except (ValueError, OverflowError):
        raise ConfigError(f"--before takes a date or a time, such as 2026-12-01, not {before!r}.") from None
    if memory is not None and "://" not in memory and not Path(memory).expanduser().is_file():
        raise ConfigError(f"There is no memory at {memory!r}. Nothing was purged.")
    store = None if memory is None else treadle.Memory(memory, embedder=None)
    count = await open_journal(journal).purge(to_find(meta), until, memory=store)
    screen.tell(f"Purged {plural(count, 'run')}.", "")


async def export(id: RunId, /, *, output: Output = None, journal: JournalPath = None) -> None:
    """Write a run as JSON Lines, for import or replay.

    Args:
        output: The file to write. By default stdout.
    """
    store, data = open_journal(journal), io.BytesIO()
    await store.export(await store.find(id), data if output in (None, "-") else str(output))
    if output in (None, "-"):
        screen.write(data.getvalue().decode() if screen.stdout().isatty() else data.getvalue())


async def import_(
    file: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    id: str | None = None,
    journal: JournalPath = None,
) -> None:
    """Add an exported run to the journal, and print its id. Nothing in it is executed.

    Args:
        file: What export wrote, or - for stdin.
        id: Another id to give it.
    """
    run = await open_journal(journal).import_("/dev/stdin" if str(file) == "-" else file, id=id)
    screen.write(run.id)


async def report(id: RunId, /, *, output: Output = None, journal: JournalPath = None) -> None:
    """Write a run as one HTML page, with its timeline, costs and every step.

    Args:
        output: The file to write, or - for stdout. By default run-ID.html.
    """
    from treadle.journals.export import save
    from treadle.observe.report import render

    run = await find_run(open_journal(journal), id)
    page = render(run, flags=journal_flags(journal)).encode()
    if output == "-":
        screen.write(page)
    else:
        save(path := output or f"run-{re.sub(r'[^A-Za-z0-9_-]', '_', run.id)}.html", page)
        screen.tell(f"Wrote {path}", "")
