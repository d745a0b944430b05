"""One run of an eval, the agent's or a judge's: started, taken up again, or read from the journal."""

from __future__ import annotations

import copy
from typing import Any

from treadle import Agent, Journal, Limits, ModelError, Run, RunFailed
from treadle.evals.results import NoVerdict
from treadle.events import Limited
from treadle.history import Task


def in_journal(agent: Agent[Any], journal: Journal | None) -> Agent[Any]:
    agent = copy.copy(agent)
    agent.journal = journal
    return agent


async def finish(agent: Agent[Any], task: Task, id: str, limits: Limits | None, **options: Any) -> Run[Any]:
    """The run with this id once it has stopped. Raises `NoVerdict` if the agent had no fair chance."""
    try:
        known = agent.journal and await _earlier(agent.journal, id)
        if agent.journal and known and _starved(known):  # The budget may have been raised since.
            if known.usage.tokens:
                deps = {"deps": options["deps"]} if "deps" in options else {}
                return _fair(await agent.resume(id, limits=limits, **deps))
            await agent.journal.delete(id)  # Afresh, since a resumed run is told that it had been stopped.
        return _fair(await agent.run(task, id=id, limits=limits, **options))
    except RunFailed as failure:
        by_provider = isinstance(failure.__cause__, ModelError)
        raise NoVerdict("provider_failed" if by_provider else "error", str(failure), failure.run) from None


async def _earlier(journal: Journal, id: str) -> Run[Any] | None:
    try:
        return await journal.get(id)
    except LookupError:
        return None


def _fair(run: Run[Any]) -> Run[Any]:
    if _starved(run):
        raise NoVerdict("out_of_budget", "The eval's budget was used up.", run)
    if run.status == "cancelled":
        raise NoVerdict("error", "The run was cancelled.", run)
    return run


def _starved(run: Run[Any]) -> bool:
    """Whether the budget that all cases share stopped the run, and not the run's own ceiling."""
    if run.status != "limit" or run.reason not in ("usd", "tokens"):
        return False
    stop = next(each for each in reversed(run.events) if isinstance(each, Limited) and not each.path)
    return stop.budget is not None
