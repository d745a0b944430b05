"""Spend and context size against their limits: in all, and by step."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from treadle.observe.report.display import count, dollars, duration
from treadle.observe.report.entries import Point
from treadle.observe.report.outline import Outline

REACH = 5
"""A limit more than so many times the peak is named but not drawn, since it would flatten the bars."""


@dataclass(frozen=True)
class Meter:
    key: str
    title: str
    total: str
    caption: str
    percent: int = 0
    unspent: int = 0  # The share of the limit for a worst case: of a step that was refused, or is under way.


@dataclass(frozen=True)
class Column:
    """`pale` is the part of `value` that is drawn faintly: spent earlier, or read from the cache."""

    point: Point
    value: float
    pale: float
    limit: float | None
    tip: str


@dataclass
class Chart:
    title: str
    legend: tuple[str, str, str]  # For the solid part, the pale part and the limit.
    show: Callable[[float], str]
    columns: list[Column]

    @cached_property
    def peak(self) -> Column:
        return max(reversed(self.columns), key=lambda column: column.value)

    @cached_property
    def slots(self) -> int:
        return max(8, len(self.columns))

    @cached_property
    def limits(self) -> list[tuple[int, int, float]]:
        """The stretches of the limit's line: first column, number of columns, and height."""
        lines, first = [], 0
        padded = self.columns + self.columns[-1:] * (self.slots - len(self.columns))
        for limit, same in itertools.groupby(column.limit for column in padded):
            width = len(list(same))
            if limit is not None and limit <= REACH * self.peak.value:
                lines.append((first, width, limit))
            first += width
        return lines

    @cached_property
    def grid(self) -> list[float]:
        highest = max([self.peak.value, *(limit for _, _, limit in self.limits)])
        step = round_step(highest / 4)
        step = max(step, 1) if self.show is count else step
        return [step * at for at in range(math.ceil(highest / step - 1e-9) + 1)]

    def height(self, value: float) -> float:
        return round(100 * value / self.grid[-1], 2)

    def labels(self) -> Iterator[tuple[int, int]]:
        """The columns to label, with the numbers of the run's own steps."""
        own = {each.point.step.number: at for at, each in enumerate(self.columns) if not each.point.path}
        every, last = max(1, int(round_step(max(1, len(own)) / 10))), -math.inf
        for number, at in own.items():
            if number and number % every == 0 and at - last >= self.slots / 16:
                yield (last := at), number


def round_step(least: float) -> float:
    """The smallest 1, 2 or 5 times a power of ten that is at least this."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * (1 - 1e-9))


def meters(outline: Outline) -> Iterator[Meter]:
    """The whole run's totals. A limit counts from the last message, and `steps` leaves out sub-agents.

    In a live view, what is only reserved is kept apart. Else the total would leap and fall at each step.
    """
    state, worst = outline.tree.root, outline.tree.usage
    usage = state.spending.total if outline.live else worst
    rows: list[tuple[str, str, Callable[[float], str], float | None, float]] = [
        ("usd", "Cost", dollars, usage.usd, (usage.usd or 0) - (state.spending.before.usd or 0)),
        ("tokens", "Tokens", "{:,.0f}".format, usage.tokens, usage.tokens - state.spending.before.tokens),
        ("steps", "Steps", "{:,}".format, usage.steps, state.spending.steps),
        ("seconds", "Time", duration, outline.elapsed, outline.elapsed - state.spending.since),
    ]
    for key, title, show, total, counted in rows:
        if total is None:
            yield Meter(key, title, "–", "no known price" if usage.tokens else "nothing spent")
        elif (limit := state.limits.get(key)) is None:
            partial = key == "usd" and outline.unpriced
            yield Meter(key, title, show(total), "some has no price" if partial else "no limit")
        else:
            part = "last message" if outline.messages > 1 else "main agent"
            caption = f"of {show(limit)}" if counted == total else f"{show(counted)} of {show(limit)}, {part}"
            percent = round(100 * counted / limit) if counted < limit else 100
            needed = (
                stop.needed if (stop := outline.stop) and stop.reason == key and stop.budget is None else 0
            )
            if key in ("usd", "tokens"):
                needed += (getattr(worst, key) or 0) - total
            unspent = math.ceil(min(100 - percent, 100 * needed / limit)) if limit else 0
            yield Meter(key, title, show(total), caption, percent, unspent)


def charts(outline: Outline) -> list[Chart]:
    points, made = outline.points, []
    priced = bool(outline.tree.root.spending.total.usd)
    if priced:
        made.append(_running("Cost", "usd", dollars, points))
    if not priced or any("tokens" in point.limits for point in points):
        made.append(_running("Tokens", "tokens", count, points))
    sizes = [
        Column(
            point, usage.input_tokens, usage.cached_tokens, point.window, f"{usage.input_tokens:,} tokens in"
        )
        for point in points
        for usage in [point.step.sent]
    ]
    made.append(Chart("Context size", ("Input", "Cached", "Window"), count, sizes))
    return [chart for chart in made if chart.columns and chart.peak.value > 1e-12]


def _running(title: str, name: str, show: Callable[[float], str], points: list[Point]) -> Chart:
    totals = [getattr(point.total, name) or 0 for point in points]
    columns = [
        Column(point, total, before, point.limits.get(name), _own(point, name, show))
        for point, total, before in zip(points, totals, [0, *totals], strict=False)
    ]
    return Chart(title, ("This step", "Earlier", "Limit"), show, columns)


def _own(point: Point, name: str, show: Callable[[float], str]) -> str:
    usage = point.step.usage
    if not usage.tokens:
        return "no request"
    return "no known price" if (spent := getattr(usage, name)) is None else show(spent)
