"""Two evals, case by case."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import msgspec

from treadle.core.errors import ConfigError
from treadle.core.text import plural
from treadle.evals.results import GRADED
from treadle.evals.statistics import LEVEL, p_value
from treadle.observe.report.display import dollars, line

LISTED = 10


@runtime_checkable
class Reported(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


class _Row(msgspec.Struct):
    id: str
    task: str
    outcome: str


class Saved(msgspec.Struct):
    """What a comparison reads of a report's JSON."""

    name: str
    results: list[_Row]
    usd_per_solved: float | None = None


Source = Reported | Saved | Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class Change:
    """The share of a case's runs that passed, in each eval."""

    id: str
    task: str
    before: float
    after: float


@dataclass(frozen=True)
class Comparison:
    """Over the `cases` that both evals have a verdict for. `left_out` counts the others.

    `names` and `usd_per_solved` are pairs, the earlier first. `before` and `after` are pass rates.
    """

    names: tuple[str, str]
    cases: int
    left_out: int
    before: float
    after: float
    p_value: float
    better: Sequence[Change]
    worse: Sequence[Change]
    usd_per_solved: tuple[float | None, float | None]

    @property
    def difference(self) -> float:
        return self.after - self.before

    @property
    def beyond_noise(self) -> bool:
        return self.p_value < LEVEL

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"difference": self.difference, "beyond_noise": self.beyond_noise}

    def __str__(self) -> str:
        lines = [headline(self), *details(self)]
        for label, changes in ("worse", self.worse), ("better", self.better):
            lines += [
                f"  {label:6} {c.before:4.0%} to {c.after:4.0%}  {line(c.task, 70)}" for c in changes[:LISTED]
            ]
            lines += [f"  and {len(changes) - LISTED:,} more"] * (len(changes) > LISTED)
        return "\n".join(lines)


def headline(comparison: Comparison) -> str:
    before, after = comparison.names
    chance = "p < 0.001" if comparison.p_value < 0.001 else f"p = {comparison.p_value:.3f}"
    if not comparison.beyond_noise:
        return f"The difference between {before} and {after} is within noise ({chance})."
    way = "better" if comparison.difference > 0 else "worse"
    return f"{after} is {way} than {before}, beyond noise ({chance})."


def details(comparison: Comparison) -> list[str]:
    lines = [
        f"On {plural(comparison.cases, 'case')}, the pass rate went from {comparison.before:.1%} to "
        f"{comparison.after:.1%}: {len(comparison.better):,} better, {len(comparison.worse):,} worse."
    ]
    before, after = comparison.usd_per_solved
    if before is not None and after is not None:
        lines.append(f"A solved case went from {dollars(before)} to {dollars(after)}.")
    if comparison.left_out:
        lines.append(f"Left out, with no verdict in one of the two: {plural(comparison.left_out, 'case')}.")
    return lines


def compare(before: Source, after: Source) -> Comparison:
    """Pair the cases of two evals by id. Each is a `Report`, its `to_dict()`, or a file that holds this."""
    first, second = load(before), load(after)
    old, new = _shares(first), _shares(second)
    if not (both := [id for id in new if id in old]):
        raise ConfigError(
            f"The evals {first.name} and {second.name} have a verdict for no case in common. "
            "Run both on the same tasks, or give the cases the same ids."
        )
    tasks = {row.id: row.task for row in (*first.results, *second.results)}
    changes = [Change(id, tasks[id], float(old[id]), float(new[id])) for id in both]
    return Comparison(
        names=(first.name, second.name),
        cases=len(both),
        left_out=len(tasks) - len(both),
        before=float(sum(old[id] for id in both) / len(both)),
        after=float(sum(new[id] for id in both) / len(both)),
        p_value=p_value([new[id] - old[id] for id in both]),
        better=[each for each in changes if each.after > each.before],
        worse=[each for each in changes if each.after < each.before],
        usd_per_solved=(first.usd_per_solved, second.usd_per_solved),
    )


def load(source: Source) -> Saved:
    is_file = isinstance(source, str | os.PathLike)
    try:
        if isinstance(source, str | os.PathLike):
            source_data = json.loads(Path(source).expanduser().read_bytes())
        else:
            source_data = source.to_dict() if isinstance(source, Reported) else source
        return msgspec.convert(source_data, Saved)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(
            f"Cannot read an eval from {source if is_file else type(source).__name__}: "
            f"{getattr(error, 'strerror', None) or error}. Give what treadle eval --json printed."
        ) from None


def _shares(saved: Saved) -> dict[str, Fraction]:
    """An outage or an empty budget says nothing about the agent, so only runs with a verdict count."""
    verdicts: dict[str, list[bool]] = {}
    for row in saved.results:
        if row.outcome in GRADED:
            verdicts.setdefault(row.id, []).append(row.outcome == "passed")
    return {id: Fraction(sum(each), len(each)) for id, each in verdicts.items()}
