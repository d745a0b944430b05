"""The commands of evals: eval, compare and case."""

from __future__ import annotations

import asyncio
import json as jsonlib
import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import treadle
from treadle.cli import screen
from treadle.cli.building import build, workspace
from treadle.cli.config import NO_CONFIG, AgentConfig
from treadle.cli.limits import amount, amounts
from treadle.cli.loading import load_object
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
from treadle.cli.outcome import FAILED, LIMIT
from treadle.cli.settings import configured
from treadle.core.errors import ConfigError, NoOutput
from treadle.core.text import plural
from treadle.runtime import threads
from treadle.validation.functions import require_function

if TYPE_CHECKING:
    from treadle.evals import Case, Report, Result

CONCURRENCY = 8
File = Annotated[Path | None, Parameter(alias="-o", metavar="FILE")]


async def eval_(
    cases: Path,
    /,
    *,
    check: list[str] | None = None,
    judge: Annotated[str | None, Parameter(metavar="MODEL")] = None,
    rubric: str | None = None,
    deps: Annotated[str | None, Parameter(metavar="MODULE:NAME")] = None,
    repeat: int = 1,
    concurrency: int | None = None,
    name: str | None = None,
    total_usd: float | None = None,
    min_pass: Annotated[float | None, Parameter(metavar="SHARE")] = None,
    against: Annotated[Path | None, Parameter(metavar="FILE")] = None,
    output: File = None,
    config: AgentConfig = NO_CONFIG,
    limits: LimitFlags = NO_LIMITS,
    json: Json = False,
    meta: Meta = None,
    journal: JournalPath = None,
) -> int:
    """Run the cases of a file, and report how many passed. The limits are for each run.

    Args:
        cases: JSON Lines or CSV, with task and expected.
        check: exact, contains, called, done, or MODULE:NAME of your own. Repeatable. By default exact.
        judge: A model that grades each answer, in place of exact. Its cost counts.
        rubric: What the judge asks of an answer. By default, that it says what is expected.
        deps: A function of the case that makes its runs' deps.
        repeat: Runs of each case. By default 1.
        concurrency: Runs at a time. By default 8, or 1 if the built-in tools can change the folder.
        name: The eval's name. With one that is known, that eval goes on, and pays for nothing twice.
        total_usd: A ceiling on dollars for the whole eval, over all the times that it is started.
        min_pass: Exit with 1 if the pass rate is under this share, such as 0.9.
        against: What an earlier eval printed with --json, to compare with.
        output: Write the report as one HTML page.
        meta: A pair of texts to store with each run. Repeatable.
    """
    from treadle import evals
    from treadle.evals import comparison, files, running
    from treadle.journals.export import save
    from treadle.ports.limits import named

    screen.stdout()
    if min_pass is not None and not 0 <= min_pass <= 1:
        raise ConfigError(f"--min-pass is a share from 0 to 1, such as 0.9, not {min_pass:g}.")
    if rubric is not None and not judge:
        raise ConfigError("--rubric is for a judge. Add --judge MODEL.")
    # All paths are read or made absolute first, since --folder changes the working directory.
    cases, page = cases.expanduser(), output and output.expanduser().absolute()
    if page and (page.is_dir() or not page.parent.is_dir() or page.resolve() == cases.resolve()):
        raise ConfigError(f"The page cannot be written to {page}. Name a new file in a folder that exists.")
    numbered, source = files.numbered_cases(cases), cases.resolve()
    _require_expected(numbered, cases, check or [], judged=bool(judge), has_rubric=bool(rubric))
    if deps:
        numbered = await _with_deps(numbered, load_object(deps))
    earlier = against and comparison.load(against)
    checks = [*map(_check, check or ())]
    checks += [evals.judge(judge, rubric)] if judge else []
    if (check or judge) and "called" not in (check or ()) and any(case.calls for _, case in numbered):
        checks.append(evals.called())
    store, flags, pairs = open_journal(journal), journal_flags(journal), to_store(meta)
    name, (config, limits) = running.checked_name(name), await configured(config, limits)
    agent = build(config, store, given := limits.limits())
    if total_usd is not None:
        budget = await _budget(agent, store, name, total_usd)
        given, pairs = treadle.Limits(**named(given), budget=budget), pairs | {"eval_total": "yes"}  # type: ignore[arg-type]
    if concurrency is None:
        concurrency = 1 if workspace(config) and config.mode != "read-only" else CONCURRENCY
    running.require_counts(repeat=repeat, concurrency=concurrency)

    total = len(numbered) * repeat
    bounds = (
        {"steps": agent.limits.steps, "seconds": agent.limits.seconds} | named(agent.limits) | named(given)
    )
    most = min(total * (bounds.get("usd") or math.inf), math.inf if total_usd is None else total_usd)
    each, in_all = amounts(bounds), f", and {amount('usd', most)} in all" if most < math.inf else ""
    on = config.agent or config.model
    screen.tell(f"Eval {name} on {on}: {plural(total, 'run')}, each for up to {each}{in_all}")
    screen.tell(again := f"To go on after a stop, give the same command with --name {shlex.quote(name)}")
    if (root := workspace(config)) and source.is_relative_to(Path(root).resolve()):
        screen.tell(
            f"The agent can read {cases}, answers and all. --folder gives it another folder.", "yellow"
        )
    try:
        with _progress(total) as show:
            listed, marks = [case for _, case in numbered], pairs | config.meta()
            report = await evals.evaluate(
                agent, listed, checks, repeat, concurrency, given, store, name, meta=marks, on_result=show
            )
    except asyncio.CancelledError:
        screen.tell(again, "")
        raise

    compared = None
    try:
        compared = evals.compare(earlier, report) if earlier else None
    except ConfigError as error:  # The eval has been paid for, so its report still comes.
        screen.tell(str(error), "yellow")
    if json:
        screen.write_json(report.to_dict() | ({"comparison": compared.to_dict()} if compared else {}))
    else:
        screen.write(f"{report}\n\n{compared}" if compared else str(report))
    if page:
        save(page, report.html(against=earlier if compared else None, flags=flags).encode())
        screen.tell(f"Wrote {output}", "")
    return _conclude(report, min_pass)


def compare(before: Path, after: Path, /, *, json: Json = False) -> None:
    """Compare two evals case by case, and say whether the difference is beyond noise.

    Args:
        before: What the earlier eval printed with --json.
        after: The same, of the later one.
    """
    from treadle import evals

    compared = evals.compare(before, after)
    screen.write_json(compared.to_dict()) if json else screen.write(str(compared))


async def case(
    id: RunId,
    /,
    *,
    expected: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    calls: bool = False,
    output: File = None,
    journal: JournalPath = None,
) -> None:
    """Make a case for treadle eval of a run: its last task, what was said before, and its answer.

    Args:
        expected: The right answer, where the run's was not.
        calls: Also expect calls to the tools that the run called for that task.
        output: The JSON Lines or CSV file to add the case to. By default it is printed.
    """
    from treadle.evals import files, recorded

    run = await find_run(open_journal(journal), id)
    try:
        record = recorded.as_record(run, expected, calls)
    except NoOutput:
        raise ConfigError(
            f"Run {run.id} is {run.status}, and not done. Give the answer with --expected."
        ) from None
    if output is None or str(output) == "-":
        screen.write(jsonlib.dumps(record))
    elif files.append(output.expanduser(), record):
        screen.tell(f"Added a case to {output}.", "")
    else:
        screen.tell(f"{output} has this case already.", "")


async def _with_deps(cases: Sequence[tuple[int, Case]], make: Any) -> list[tuple[int, Case]]:
    require_function(make, "--deps names", "case")
    return [(line, replace(case, deps=await threads.call(make, case))) for line, case in cases]


def _check(name: str) -> Any:
    from treadle.evals import checks

    known = {
        "exact": checks.exact(),
        "contains": checks.contains(),
        "called": checks.called(),
        "done": checks.done,
    }
    if name not in known and ":" not in name:
        raise ConfigError(f"There is no check {name!r}. Give one of {', '.join(known)}, or MODULE:NAME.")
    return known.get(name) or load_object(name)


def _require_expected(
    cases: Sequence[tuple[int, Case]], path: Path, checks: Sequence[str], judged: bool, has_rubric: bool
) -> None:
    """A case with nothing to check would pass, and a misspelt column would make all of them pass."""
    for line, case in cases:
        needed = {"exact", "contains"} & {*checks} or not (
            checks or has_rubric or (case.calls and not judged)
        )
        if needed and case.expected is None:
            others = f" Its other fields: {', '.join(case.meta)}." if case.meta else ""
            raise ConfigError(
                f"The case at line {line} of {path} has nothing under expected.{others} "
                "Fill that in, or choose a --check or a --rubric that needs none."
            )
    if "called" in checks and not any(case.calls for _, case in cases):
        raise ConfigError(f"--check called needs the names of tools under calls, and {path} has none.")


async def _budget(agent: treadle.Agent[Any], store: treadle.Journal, name: str, usd: float) -> treadle.Budget:
    """Stored under the eval's name, so that what was spent or under way before a crash still counts."""
    if not usd >= 0:
        raise ConfigError(f"--total-usd must be a number of 0 or more, not {usd:g}.")
    if agent.limits.budget:
        raise ConfigError("The agent has a Budget of its own, which --total-usd would lift. Leave one out.")
    counted = {run.id for run in await store.runs(meta={"eval": name, "eval_total": "yes"})}
    before = sum(run.usage.usd or 0 for run in await store.runs(meta={"eval": name}) if run.id not in counted)
    return treadle.Budget(usd=max(0.0, usd - before), journal=store, key=f"eval:{name}")


def outside_eval(meta: Mapping[str, Any], limits: treadle.Limits) -> tuple[dict[str, Any], treadle.Limits]:
    """The meta and limits for a copy of a run that is no part of its eval, whose total may be used up."""
    from treadle.ports.limits import named

    if "eval_total" in meta:
        limits = treadle.Limits(**named(limits), budget=None)  # type: ignore[arg-type]
    marks = "eval", "eval_agent", "eval_case", "eval_total"
    return {key: value for key, value in meta.items() if key not in marks}, limits


@contextmanager
def _progress(total: int) -> Iterator[Callable[[Result], None]]:
    """A line for each result. In a terminal, a bar stands for those that passed."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    from treadle.evals.page import LABELS
    from treadle.observe.report.display import line

    live, seen, passed, spent = screen.err().is_interactive, 0, 0, treadle.Usage()
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    bar = Progress(*columns, console=screen.err(), transient=True, disable=not live, redirect_stdout=False)
    task = bar.add_task("", total=total)

    def show(result: Result) -> None:
        nonlocal seen, passed, spent
        seen, passed, spent = seen + 1, passed + result.passed, spent + result.usage
        bar.update(task, advance=1, description=f"{passed:,} passed, {spent}")
        if not (live and result.outcome in ("passed", "out_of_budget")):
            style = {"passed": "dim", "wrong": "red"}.get(result.outcome, "yellow")
            screen.tell(f"{seen}/{total} {LABELS[result.outcome]}: {line(result.run.task, 60)}", style)
            if result.outcome not in ("passed", "out_of_budget"):
                screen.tell(f"    {_why(result)} (run {result.run.id})")

    with bar:
        yield show


def _why(result: Result) -> str:
    from treadle.evals.checks import as_text, call_text, calls_of
    from treadle.evals.running import PASS_MARK
    from treadle.observe.report.display import line

    run, case = result.run, result.case
    if result.outcome != "wrong" or run.status != "done":
        return line(result.detail or run.text, 200)
    failed = [name for name, score in result.scores.items() if score < PASS_MARK]
    if failed == ["called"]:
        wanted, made = (line(", ".join(map(call_text, each)), 100) for each in (case.calls, calls_of(run)))
        return f"Expected calls to {wanted}, got {made or 'none'}"
    expected = "" if case.expected is None else f'expected "{line(as_text(case.expected), 100)}", '
    reason = f" {line(result.detail, 200)}" if "judge" in failed else ""
    return f'Failed {", ".join(failed)}: {expected}got "{line(run.text, 100)}".{reason}'


def _conclude(report: Report, min_pass: float | None) -> int:
    counts, again = report.outcomes, f"--name {shlex.quote(report.name)}"
    failed = counts["provider_failed"] + counts["error"]
    if failed:
        screen.tell(f"No verdict for {plural(failed, 'run')}. To try again, add {again}", "yellow")
    if counts["out_of_budget"]:
        screen.tell(f"The budget is used up. To go on, raise --total-usd and add {again}", "yellow")
    if paused := sum(each.run.status == "paused" and not each.passed for each in report.results):
        advice = "For the built-in tools, --mode auto asks for less."
        screen.tell(f"Counted as wrong: {plural(paused, 'run')} that paused. {advice}", "yellow")
    if min_pass is None:
        return FAILED if failed else LIMIT if counts["out_of_budget"] else 0
    if report.pass_rate < min_pass:
        screen.tell(f"The pass rate of {report.pass_rate:.1%} is under {min_pass:.1%}.", "red")
    return FAILED if report.pass_rate < min_pass else 0
