"""The commands for runs on Temporal workers: worker and submit, and their side of resume and cancel."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import treadle
from treadle.cli import inputs, pending, screen
from treadle.cli.approvals import show_call
from treadle.cli.limits import default_ceiling
from treadle.cli.loading import load_agent, load_object
from treadle.cli.options import NO_LIMITS, Json, LimitFlags, journal_flags
from treadle.cli.outcome import INTERRUPTED, conclude
from treadle.core.errors import ConfigError
from treadle.observe.plain import as_json
from treadle.runtime.keys import redact

if TYPE_CHECKING:
    from treadle.temporal import Client

Reference = Annotated[str, Parameter(help="Your Agent, as module:name.")]
Address = Annotated[
    str | None,
    Parameter(metavar="HOST:PORT", help="The server. By default TEMPORAL_ADDRESS, or localhost:7233."),
]
Namespace = Annotated[str | None, Parameter(help="By default TEMPORAL_NAMESPACE, or default.")]
Queue = Annotated[str | None, Parameter(help="By default treadle- and the agent's name.")]
SharedJournal = Annotated[
    str | None,
    Parameter(help="A postgresql:// URL or SQLite file. By default the agent's, or TREADLE_JOURNAL."),
]


async def worker(
    agent: Reference,
    /,
    *,
    temporal: Address = None,
    namespace: Namespace = None,
    queue: Queue = None,
    concurrency: int = 100,
    deps: str | None = None,
    patience: float = 3_600,
    grace: float = 25,
    journal: SharedJournal = None,
) -> None:
    """Drive submitted runs. SIGTERM or Ctrl-C hands them over to the other workers.

    Args:
        concurrency: The most runs at a time. By default 100.
        deps: A function of the run that makes its deps, as module:name.
        patience: Seconds for which an outage is waited out. By default 3600.
        grace: Seconds that requests and calls get to finish when the worker stops. By default 25.
    """
    from treadle.temporal import Worker

    serving = asyncio.ensure_future(
        Worker(
            load_agent(agent),
            journal=journal,
            address=temporal,
            namespace=namespace,
            queue=queue,
            concurrency=concurrency,
            deps=None if deps is None else load_object(deps),
            patience=patience,
            grace=grace,
        ).run()
    )
    _log_to_stderr()
    signals: list[int] = []

    def stop(number: int, frame: object) -> None:
        if signal.SIGINT == number in signals:  # A second Ctrl-C. The journal is safe from a sudden exit.
            os._exit(INTERRUPTED)
        if not signals:
            serving.get_loop().call_soon_threadsafe(serving.cancel)
        signals.append(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    with suppress(asyncio.CancelledError):
        await serving


async def submit(
    agent: Reference,
    task: str,
    /,
    *,
    temporal: Address = None,
    namespace: Namespace = None,
    queue: Queue = None,
    id: str | None = None,
    wait: bool = False,
    json: Json = False,
    limits: LimitFlags = NO_LIMITS,
    journal: SharedJournal = None,
) -> int:
    """Queue a task for the workers, and print its run's id.

    Args:
        task: What to do, or - to read it from stdin.
        id: The run's id. With one, the command is safe to repeat.
        wait: Follow the run, and end as treadle run does.
    """
    from treadle.ports.limits import named
    from treadle.temporal import Client

    loaded = load_agent(agent)
    client = Client(loaded, journal=journal, address=temporal, namespace=namespace, queue=queue)
    flags = journal_flags(journal or (loaded.journal._database.name if loaded.journal else None))
    given: dict[str, Any] = named(limits.limits())
    overrides = treadle.Limits(**default_ceiling(loaded, given) | given)
    usd = (named(loaded.limits) | named(overrides)).get("usd")
    loaded._spec.require_prices(usd)  # Now, and not as a failed run later.
    text = await inputs.task_from(task, True) if task == "-" else task
    async with client:
        run = await client.submit(text, id=id, limits=overrides)
        if wait:
            return conclude(await _watch(client, run), json=json, flags=flags)
        await client._warn_if_no_worker(run)
    screen.write_json(as_json(run)) if json else screen.write(run.id)
    return 0


async def hand_over(run: treadle.Run[Any], journal: treadle.Journal, **options: Any) -> treadle.Run[Any]:
    """Resume a submitted run on its workers, and wait for it. A failure is not raised."""
    async with _client_of(run, journal) as client:
        run = await client.resume(run.id, **options)
        return await _watch(client, run)


async def cancel(run: treadle.Run[Any], journal: treadle.Journal) -> None:
    """Cancel a submitted run, and say so."""
    try:
        canceller: Client[Any] | treadle.Journal = _client_of(run, journal)
    except ConfigError:  # The journal alone stops the run, and its workflow finds that out later.
        canceller = journal
    cancelled = await canceller.cancel(run.id)
    screen.tell(f"Cancelled run {run.id}." if cancelled else f"Run {run.id} had ended already.", "")


def _client_of(run: treadle.Run[Any], journal: treadle.Journal) -> Client[Any]:
    from treadle.temporal import Client
    from treadle.temporal.service import place_of, settings

    screen.stdout()  # Temporal's own warnings must not land in the answer.
    place, own = place_of(run), settings()
    if place is None:
        raise ConfigError(f"The meta of run {run.id} has a key 'temporal' that names no server. Rename it.")
    # The server may have moved, or go by another name from here.
    if (address := own.get("target_host")) and address != place.address:
        screen.tell(f"Run {run.id} was submitted at {place.address}. Using {address}, as your settings say.")
    # Anyone may have written the journal, so a key is never sent to an address that only it names.
    if not address and (own.get("api_key") or own.get("rpc_metadata")):
        raise ConfigError(
            f"Run {run.id} was submitted to Temporal at {place.address}. "
            "To use your key there, set TEMPORAL_ADDRESS to that address."
        )
    return Client(journal=journal, address=address or place.address, namespace=place.namespace)


async def _watch(client: Client[Any], run: treadle.Run[Any]) -> treadle.Run[Any]:
    from treadle.cli.narration import Narrator

    narrator = Narrator(screen.err(), run.events)
    try:
        if run.status == "running":
            screen.tell(f"Run {run.id} is with the workers of {client._address(run)[0]}.")
            async for event in client.follow(run.id, len(run.events)):
                narrator.tell(event)
        run = await client.wait(run.id)
        for asked in pending.waiting(run):
            show_call(asked, None, screen.err())
        return run
    except treadle.RunFailed as failure:
        return failure.run
    except asyncio.CancelledError:
        screen.tell(f"The run goes on. To stop it: treadle cancel {run.id}", "")
        raise


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return screen.visible(redact(super().format(record)))


def _log_to_stderr() -> None:
    logger = logging.getLogger("treadle")
    if not logger.hasHandlers():  # Or the agent's module has set logging up its own way.
        logger.addHandler(handler := logging.StreamHandler(sys.stderr))
        handler.setFormatter(_Lines("%(asctime)s %(message)s"))
        logger.setLevel(logging.INFO)
