"""Running the cases, and scoring each run."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from treadle import Agent, ConfigError, Journal, JournalError, Limits, NoOutput, Run, RunBusy
from treadle.core.text import clean, clip
from treadle.evals import runs
from treadle.evals.cases import Case, digest, fingerprint, identified
from treadle.evals.checks import Check, called, contains, exact, usual
from treadle.evals.files import read_cases
from treadle.evals.judging import Grading, Judge, grading, judge
from treadle.evals.report import Report
from treadle.evals.results import NoVerdict, Outcome, Result
from treadle.ports.limits import budget_of, named
from treadle.runtime import threads
from treadle.runtime.keys import redact
from treadle.validation.functions import require_function

PASS_MARK = 0.5
NAME_CHARACTERS = 100


async def evaluate(
    agent: Agent[Any],
    cases: Iterable[Case] | str | os.PathLike[str],
    checks: Iterable[Check] = (),
    repeat: int = 1,
    concurrency: int = 8,
    limits: Limits | None = None,
    journal: Journal | str | os.PathLike[str] | None = None,
    name: str | None = None,
    *,
    meta: Mapping[str, Any] | None = None,
    on_result: Callable[[Result], object] | None = None,
) -> Report:
    """Run each case `repeat` times, and score each run. A run that fails is a result, and is not raised.

    Args:
        cases: `Case`s, or the path of a file of them.
        checks: Functions of `(run, case)`, sync or async, that return a bool or a score from 0 to 1. A run
            passes if each gives 0.5 or more. With none, the case's `expected` and `calls` are checked.
        limits: For each run with its judges. Their `budget` is for the whole eval.
        journal: By default the agent's own.
        name: With a journal, an eval of this name goes on where it was. Its finished runs are scored again.
        meta: Stored with each run.
        on_result: Called with each result, as it comes.
    """
    if not isinstance(agent, Agent):
        raise ConfigError(f"evaluate takes an Agent and then the cases, not first {clip(repr(agent), 80)}.")
    require_counts(repeat=repeat, concurrency=concurrency)
    if not isinstance(limits, Limits | None):
        raise ConfigError(f"limits must be a Limits, as in Limits(usd=0.5), not {limits!r}.")
    listed, name = _cases(cases), checked_name(name)
    store = journal if isinstance(journal, Journal | None) else Journal(journal)
    agent = runs.in_journal(agent, store or agent.journal)
    # The command's flags count too, since the instructions that it builds from them are a function.
    built_from = (meta or {}).get("cli")
    marks = {**(meta or {}), "eval": name, "eval_agent": digest(_fingerprint(agent), built_from)}
    work = _Eval(agent, _checks(checks), limits, name, marks)
    ids = identified(listed)
    # Each case once before any twice, so that a budget which runs out has covered as many as it can.
    queue = ((at, number) for number in range(1, repeat + 1) for at in range(len(listed)))
    results: dict[tuple[int, int], Result] = {}

    async def worker() -> None:
        for at, number in queue:
            results[at, number] = result = await work.result(listed[at], ids[at], number)
            if on_result:
                on_result(result)

    async with AsyncExitStack() as stack:
        await work.prepare(stack)
        workers = [asyncio.create_task(worker()) for _ in range(min(concurrency, len(listed) * repeat))]
        try:
            await asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for each in workers:
                each.cancel()
            endings = await asyncio.gather(*workers, return_exceptions=True)
    for ending in endings:
        if isinstance(ending, Exception):
            raise ending
    return Report(name, [results[key] for key in sorted(results)])


def require_counts(**counts: int) -> None:
    for what, number in counts.items():
        if type(number) is not int or number < 1:
            raise ConfigError(f"{what} must be a whole number of 1 or more, not {number!r}.")


def checked_name(name: str | None) -> str:
    if name is None:
        return f"eval-{os.urandom(4).hex()}"
    if not isinstance(name, str) or not 0 < len(name) <= NAME_CHARACTERS or not name.isprintable():
        raise ConfigError(f"An eval's name is 1 to {NAME_CHARACTERS} printable characters, not {name!r}.")
    return name


@dataclass
class _Eval:
    agent: Agent[Any]
    checks: Sequence[Check]
    limits: Limits | None
    name: str
    meta: dict[str, Any]

    async def prepare(self, stack: AsyncExitStack) -> None:
        """Refuse what would fail only after a case has been paid for, and open what all cases share."""
        usd = (named(self.agent.limits) | named(self.limits)).get("usd")
        checks: Sequence[object] = self.checks
        for each in (self.agent, *(check.agent for check in checks if isinstance(check, Judge))):
            each._spec.require_prices(usd, budget_of(self.limits, self.agent.limits.budget))
            await stack.enter_async_context(each)
        if journal := self.agent.journal:
            same = {key: self.meta[key] for key in ("eval", "eval_agent")}
            if len(await journal.runs(meta={"eval": self.name})) > len(await journal.runs(meta=same)):
                logging.getLogger("treadle").warning(
                    "The eval %s was begun with another model, instructions or tools, and keeps the runs of "
                    "those. To measure this agent alone, give the eval a new name.",
                    self.name,
                )

    async def result(self, case: Case, id: str, number: int) -> Result:
        run_id = f"{self.name}-{digest(id, fingerprint(case))}-{number}"
        options = {"history": case.history, "meta": self.meta | {"eval_case": id}}
        options |= {} if case.deps is None else {"deps": case.deps}
        budget = budget_of(self.limits, self.agent.limits.budget)
        # Without the flags of the command, with which `treadle resume` would build the agent for a judge.
        marks = {key: value for key, value in self.meta.items() if key not in ("cli", "cli_folder")}
        grading.set(here := Grading(self.agent.journal, budget, marks))
        scores: dict[str, float] = {}
        outcome: Outcome
        try:
            run = await runs.finish(self.agent, case.task, run_id, self.limits, **options)
            for check in self.checks or usual(case):
                scores[_label(check, scores)] = await _score(check, run, case)
            outcome = "passed" if min(scores.values()) >= PASS_MARK else "wrong"
            detail = "\n".join(here.reasons)
        except NoVerdict as failure:
            run, outcome, detail = failure.run, failure.outcome, str(failure)
        return Result(case, run, id, number, outcome, scores, detail, [*here.judgements.values()])


async def _score(check: Check, run: Run[Any], case: Case) -> float:
    try:
        score = await threads.call(check, run, case)
    except (NoOutput, AssertionError):
        return 0.0
    except (NoVerdict, JournalError, RunBusy):
        raise
    except Exception as error:
        problem = redact(clean(f"The check {_label(check, {})} raised {type(error).__name__}: {error}"))
        raise NoVerdict("error", problem, run) from None
    if not (hasattr(score, "__float__") and 0 <= float(score) <= 1):
        problem = f"returned {clip(redact(repr(score)), 80)}. Return a bool, or a score from 0 to 1."
        raise NoVerdict("error", f"The check {_label(check, {})} {problem}", run)
    return float(score)


def _label(check: Check, taken: Mapping[str, float]) -> str:
    name = getattr(getattr(check, "func", check), "__name__", type(check).__name__).replace(
        "<lambda>", "check"
    )
    labels = (name, *(f"{name}_{number}" for number in range(2, len(taken) + 2)))
    return str(next(label for label in labels if label not in taken))


def _cases(given: Any) -> list[Case]:
    if isinstance(given, str | os.PathLike):
        return read_cases(given)
    cases = [*given] if isinstance(given, Iterable) else [given]
    if not cases:
        raise ConfigError("There are no cases. Give at least one, as in [Case('2 + 3?', expected='5')].")
    if strays := [each for each in cases if not isinstance(each, Case)]:
        raise ConfigError(f"{clip(repr(strays[0]), 80)} is no case. Write Case(task, expected=...).")
    return cases


def _checks(given: Any) -> list[Check]:
    checks = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for check in checks:
        if check in (exact, contains, called, judge):
            raise ConfigError(f"{check.__name__} makes a check. Call it, as in {check.__name__}(...).")
        require_function(check, "A check is", "run", "case")
    return checks


def _fingerprint(agent: Agent[Any]) -> str:
    """Of what can be seen of an agent without running it. The bodies of its functions are not in it."""
    return digest(
        [
            (
                [model.name for model in each.models],
                clean(each.instructions) if isinstance(each.instructions, str) else "",
                [(tool.name, tool.spec.description) for tool in each.tools.values()],
            )
            for each in agent._spec.team()
        ]
    )
