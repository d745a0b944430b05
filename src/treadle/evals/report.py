"""What the results of an eval add up to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, get_args

from msgspec.structs import asdict

from treadle.core.run import Run
from treadle.core.text import clip, plural
from treadle.core.usage import Usage
from treadle.evals import page, statistics
from treadle.evals.checks import call_text, calls_of, plain
from treadle.evals.comparison import Source, compare
from treadle.evals.results import Outcome, Result
from treadle.history import as_user
from treadle.observe.report.display import dollars

CALL_CHARACTERS = 200


@dataclass(frozen=True, repr=False)
class Report:
    """`results` are in the order of the cases, with the repeats of a case side by side."""

    name: str
    results: Sequence[Result]

    @property
    def pass_rate(self) -> float:
        """The share of all runs that passed. One with no verdict did not, so an outage cannot raise it."""
        return fmean(each.passed for each in self.results)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the pass rate, for more cases like these."""
        return statistics.interval(self._shares(), len(self.results))

    @property
    def passed_every_repeat(self) -> float:
        """The share of the cases of which every run passed."""
        return fmean(share == 1 for share in self._shares())

    @property
    def usage(self) -> Usage:
        """All that was spent, by judges too."""
        return sum((each.usage for each in self.results), Usage())

    @property
    def usd_per_solved(self) -> float | None:
        """All dollars over the runs that passed, or `None` with no price or no such run."""
        usd, solved = self.usage.usd, self.outcomes["passed"]
        return usd / solved if usd is not None and solved else None

    @property
    def outcomes(self) -> dict[str, int]:
        return dict.fromkeys(get_args(Outcome), 0) | Counter(each.outcome for each in self.results)

    @property
    def endings(self) -> dict[str, int]:
        """How many runs ended in each way, such as `done` or `limit/steps`, the commonest first."""
        return dict(Counter(_ending(each.run) for each in self.results).most_common())

    def to_dict(self) -> dict[str, Any]:
        """Plain data, which `compare` takes in place of the report."""
        judges = sum((run.usage for each in self.results for run in each.judgements), Usage())
        return {
            "name": self.name,
            "cases": len(self._shares()),
            "runs": len(self.results),
            "pass_rate": self.pass_rate,
            "interval": [*self.interval],
            "passed_every_repeat": self.passed_every_repeat,
            "outcomes": self.outcomes,
            "endings": self.endings,
            "usage": asdict(self.usage),
            "judge_usage": asdict(judges),
            "usd_per_solved": self.usd_per_solved,
            "results": [*map(_row, self.results)],
        }

    def html(self, *, against: Source | None = None, flags: Sequence[str] = ()) -> str:
        """One page that asks for nothing else. Write it as UTF-8.

        Args:
            against: An earlier eval to compare with.
            flags: Added to each command on the page, such as `["--journal", path]`.
        """
        return page.render(self.to_dict(), None if against is None else compare(against, self), flags)

    def __str__(self) -> str:
        (low, high), usage, cases = self.interval, self.usage, len(self._shares())
        cost = "" if usage.usd is None else f", {dollars(usage.usd)}"
        solved = "" if (each := self.usd_per_solved) is None else f", {dollars(each)} for each solved case"
        rows = {
            "Pass rate": f"{self.pass_rate:.1%} of {plural(len(self.results), 'run')} "
            f"(95% interval {low:.1%} to {high:.1%})",
            "Every repeat": f"{self.passed_every_repeat:.1%} of {plural(cases, 'case')}",
            "Outcomes": ", ".join(f"{n:,} {page.LABELS[name]}" for name, n in self.outcomes.items() if n),
            "Runs ended": ", ".join(f"{n:,} {name}" for name, n in self.endings.items()),
            "Spent": f"{usage.tokens:,} tokens{cost}{solved}",
        }
        if cases == len(self.results):
            del rows["Every repeat"]
        return "\n".join(f"{label:14}{text}" for label, text in rows.items())

    def __repr__(self) -> str:
        return f"<Report {self.name}: {self.outcomes['passed']} of {len(self.results)} passed, {self.usage}>"

    def _shares(self) -> list[float]:
        by_case: dict[str, list[bool]] = {}
        for each in self.results:
            by_case.setdefault(each.id, []).append(each.passed)
        return [*map(fmean, by_case.values())]


def _ending(run: Run[Any]) -> str:
    return f"{run.status}/{run.reason}" if run.reason else run.status


def _row(result: Result) -> dict[str, Any]:
    run = result.run
    return {
        "id": result.id,
        "repeat": result.repeat,
        "task": as_user(result.case.task).text,  # The run has none if a guardrail blocked it.
        "expected": plain(result.case.expected),
        "answer": "" if run.error else run.text,
        "expected_calls": [*map(call_text, result.case.calls)],
        "calls": [clip(call_text(each), CALL_CHARACTERS) for each in calls_of(run)],
        "passed": result.passed,
        "outcome": result.outcome,
        "scores": result.scores,
        "detail": result.detail,
        "run": run.id,
        "ending": _ending(run),
        "usage": asdict(result.usage),
        "seconds": run.events[-1].elapsed,
    }
