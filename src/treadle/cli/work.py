"""The commands that drive one run: run, demo, resume and fork."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import treadle
from treadle.cli import demo as example
from treadle.cli import inputs, pending, screen
from treadle.cli.building import resolved
from treadle.cli.config import NO_CONFIG, AgentConfig, stored_config
from treadle.cli.evals import outside_eval
from treadle.cli.loading import load_agent
from treadle.cli.meta import Meta, to_store
from treadle.cli.options import (
    NO_LIMITS,
    JournalPath,
    Json,
    LimitFlags,
    RunId,
    find_run,
    journal_flags,
    open_journal,
)
from treadle.cli.outcome import conclude
from treadle.cli.settings import configured
from treadle.core.errors import ConfigError, RunNotFound

if TYPE_CHECKING:
    from treadle.cli.driver import Driver
    from treadle.core.events import Stored

Say = Annotated[str | None, Parameter(allow_leading_hyphen=True, help="A message to add.")]
Trust = Annotated[bool, Parameter(help="Accept the stored flags of a run that someone else started.")]


async def run(
    task: str | None = None,
    /,
    *,
    config: AgentConfig = NO_CONFIG,
    limits: LimitFlags = NO_LIMITS,
    json: Json = False,
    id: str | None = None,
    meta: Meta = None,
    stdin: Annotated[bool | None, Parameter(negative="--no-stdin")] = None,
    journal: JournalPath = None,
) -> int:
    """Work on a task. The steps go to stderr, and the answer to stdout.

    Args:
        task: What to do. Piped input is added to it.
        id: The run's id. With one that is known, that run is picked up, so the command is safe to repeat.
        meta: A pair of texts to store with the run, by which runs and purge find it. Repeatable.
        stdin: Wait for piped input however late it comes, or do not read it.
    """
    from treadle.cli.driver import Driver

    store, flags, _ = open_journal(journal), journal_flags(journal), limits.limits()
    pairs = to_store(meta)
    text = await inputs.task_from(task, stdin)
    config, limits = await configured(config, limits)
    driver = Driver(config, store, limits.limits())
    stream = driver.agent.stream(
        text, id=id, limits=limits.limits(), meta=pairs | config.meta() | config.place()
    )
    return await _drive(driver, stream, json, flags)


async def demo(
    *,
    model: Annotated[str, Parameter(alias="-m")] = "local",
    limits: LimitFlags = NO_LIMITS,
    json: Json = False,
    journal: JournalPath = None,
) -> int:
    """Watch a model look up a number and add 100 to it. Needs no key.

    It gets 1,800 seconds, since a busy processor slows the local model several times.

    Args:
        model: By default local, whose first use downloads about 6 GB.
    """
    from treadle.cli.driver import Driver

    config = await resolved(AgentConfig(model=model, tools=[example.TOOLS]))
    if limits.seconds is None:
        limits = dataclasses.replace(limits, seconds=example.SECONDS)
    driver = Driver(config, open_journal(journal), limits.limits())
    stream = driver.agent.stream(example.TASK, limits=limits.limits(), meta=config.meta())
    return await _drive(driver, stream, json, journal_flags(journal))


async def resume(
    id: RunId,
    /,
    *,
    approve: Annotated[list[str] | None, Parameter(metavar="CALL")] = None,
    deny: Annotated[list[str] | None, Parameter(metavar="CALL")] = None,
    edit: Annotated[list[str] | None, Parameter(metavar="CALL=JSON")] = None,
    result: Annotated[list[str] | None, Parameter(metavar="CALL=TEXT")] = None,
    reason: str = "",
    by: str | None = None,
    say: Say = None,
    config: AgentConfig = NO_CONFIG,
    limits: LimitFlags = NO_LIMITS,
    json: Json = False,
    trust: Trust = False,
    journal: JournalPath = None,
) -> int:
    """Go on with a run after a pause, a limit, a failure or a crash.

    It keeps the flags and the folder that it was started with. Limits are totals.

    Args:
        approve: The id of a call to allow. May be repeated.
        deny: The id of a call to refuse. May be repeated.
        edit: Allow a call with these arguments in place of all the model's. May be repeated.
        result: The result of a call to a tool that you run. May be repeated.
        reason: Why, for the model to read with each denial.
        by: Who decided. By default your user name.
    """
    from treadle.cli.driver import Driver, user

    if reason and not deny:
        raise ConfigError("--reason goes with --deny. To tell the model something else, use --say.")
    (store, found), flags = await locate(id, journal, config), journal_flags(journal)
    arguments: dict[str, Any] = {
        "approve": approve or [],
        "deny": dict.fromkeys(deny or [], reason),
        "edit": {id: pending.arguments(text) for id, text in pending.by_call("--edit", edit, found).items()},
        "results": pending.by_call("--result", result, found),
        "by": by or user(),
        "say": say,
        "limits": limits.limits(),
    }
    if "temporal" in found.meta:
        from treadle.cli import fleet

        if given := sorted(config.given().keys() - {"agent"}):
            raise ConfigError(f"Workers drive run {found.id} with their own agent. Leave out --{given[0]}.")
        flags += config.with_absolute_paths().flags()
        return conclude(await fleet.hand_over(found, store, **arguments), json=json, flags=flags)
    if found.status == "done" and not (approve or deny or edit or result or say):
        screen.tell("This run is done. To go on with it, add --say.")
        return conclude(found, json=json)
    changes = config.with_absolute_paths()
    config = await resolved(stored_config(found, changes, trust=trust))
    driver = Driver(config, store, limits.limits(), found.events)
    arguments["say"] = say and say.strip() and driver.with_notices(found, say)
    flags += [*changes.flags(), *["--trust"] * trust]
    return await _drive(driver, driver.agent.stream_resume(found.id, **arguments), json, flags, found.events)


async def fork(
    id: RunId,
    /,
    *,
    step: int,
    say: Say = None,
    config: AgentConfig = NO_CONFIG,
    limits: LimitFlags = NO_LIMITS,
    json: Json = False,
    trust: Trust = False,
    journal: JournalPath = None,
) -> int:
    """Go on from a step in a copy of a run, with another message, model or instructions.

    The original stays as it was. Files that its tools changed are not put back: treadle undo does that.

    Args:
        step: The last step to keep. 0 keeps only the task.
    """
    from treadle.cli.driver import Driver
    from treadle.history import through_step

    store, found = await locate(id, journal, config)
    kept = through_step(found.id, found.events, step)
    config = await resolved(stored_config(found, config.with_absolute_paths(), trust=trust))
    driver = Driver(config, store, limits.limits(), kept)
    own, given = outside_eval(found.meta, limits.limits())
    meta = {key: value for key, value in own.items() if key != "temporal"} | config.meta() | config.place()
    stream = treadle.Stream[Any](driver.agent._forker(found, step, say=say, meta=meta, limits=given))
    return await _drive(driver, stream, json, journal_flags(journal), kept)


async def locate(
    id: str, journal: str | None, config: AgentConfig
) -> tuple[treadle.Journal, treadle.Run[Any]]:
    """A run and its journal. One that a program started may be in the journal of its --agent."""
    try:
        return (store := open_journal(journal)), await find_run(store, id)
    except RunNotFound:
        if journal or not config.agent or not (own := load_agent(config.agent).journal):
            raise
    return own, await find_run(own, id)


async def _drive(
    driver: Driver,
    stream: treadle.Stream[Any],
    json: bool,
    flags: Sequence[str],
    earlier: Sequence[Stored] = (),
) -> int:
    from treadle.cli.undo.changes import Changes

    async with driver:
        run = await driver.drive(stream, earlier)
    for line in driver.unsent:
        screen.tell(f"This came too late for the run, and resume --say can add it: {line}", "yellow")
    changes = Changes(run) if driver.toolkit else None
    return conclude(run, json=json, flags=flags, changes=changes)
