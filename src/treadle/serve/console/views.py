"""The fragments of HTML that the console's page is filled with."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from treadle.agent import Agent
from treadle.core import events as ev
from treadle.core.run import Run
from treadle.core.state import USER
from treadle.journals import RunSummary
from treadle.observe.headroom import raised
from treadle.observe.report.charts import meters
from treadle.observe.report.display import Room
from treadle.observe.report.outline import Outline
from treadle.observe.report.templates import environment
from treadle.observe.report.timeline import timeline
from treadle.ports import Limits
from treadle.serve.console.edits import fields
from treadle.serve.console.thread import pending, thread

PACKAGE = "treadle.serve.console"

LATEST = 80
"""A live view is sent again as the run goes on, so it holds only this many rows until all are asked for."""
_CALLS_ROOM, _WHOLE = 1_000_000, (10**8,)
_LIMITS = {"usd": "Dollars", "tokens": "Tokens", "steps": "Steps", "seconds": "Seconds"}


def home(agent: Agent[Any]) -> str:
    return _render("home.html", agent=agent, most=_most(agent.limits))


def listing(
    rows: Sequence[RunSummary],
    following: str | None,
    before: str | None,
    filtered: bool,
    paused: Sequence[RunSummary],
) -> str:
    waiting = sum(len(each.pending) for each in paused)
    return _render("runs.html", rows=rows, next=following, before=before, filtered=filtered, waiting=waiting)


def inbox(runs: Sequence[Run[Any]], more: bool, version: str) -> str:
    waiting = [(run, cards) for run in runs if (cards := _approvals(run, Outline(run.events)))]
    return _render("inbox.html", waiting=waiting, more=more, version=version)


def run(run: Run[Any], tab: str, ceiling: Limits, whole: bool) -> str:
    live = run.status == "running"
    outline = Outline(run.events, now=time.time() if live else None)
    root = outline.tree.root
    rows = list(thread(outline)) if tab == "chat" else outline.root.entries
    asking = [each.seq for each in root.attempts.values() if not each.path and each.purpose == "step"]
    return _render(
        "run.html",
        run=run,
        tab=tab,
        title=next((each.text for each in root.conversation.messages if each.role == "user"), ""),
        outline=outline,
        meters=meters(outline),
        timeline=timeline(outline) if tab == "steps" else None,
        rows=rows if whole else rows[-LATEST:],
        earlier=0 if whole else max(0, len(rows) - LATEST),
        room=Room(run.events, in_all=_CALLS_ROOM),
        approvals=_approvals(run, outline),
        asking=max(asking, default=0) if live else 0,
        said=sum(isinstance(each, ev.Said) and each.by == USER for each in root.events),
        higher=_higher(run, root.limits, most := _most(ceiling)),
        most=most,
    )


def _approvals(run: Run[Any], outline: Outline) -> Markup:
    """Rendered apart, as what is to be approved is never shortened."""
    forms = [(asked, fields(outline.tree, asked)) for asked in pending(outline)]
    html = _render("approvals.html", run=run, outline=outline, forms=forms, room=Room((), limits=_WHOLE))
    return Markup(html.strip())


def _most(limits: Limits) -> dict[str, Any]:
    return {name: getattr(limits, name) for name in _LIMITS}


def _higher(run: Run[Any], limits: ev.Numbers, most: dict[str, Any]) -> dict[str, Any] | None:
    """The limits to suggest, or `None` if one that is used up is the most that the server allows."""
    higher = {
        name: value if most[name] is None else min(value, most[name]) for name, value in raised(run).items()
    }
    return higher if all(value > (limits[name] or 0) for name, value in higher.items()) else None


def _age(at: float) -> str:
    seconds = time.time() - at
    for size, unit in ((86_400, "d"), (3_600, "h"), (60, "min")):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
    return "just now"


def _render(name: str, **values: Any) -> str:
    return _environment().get_template(name).render(values)


@cache
def _environment() -> jinja2.Environment:
    made = environment(PACKAGE, style="data-style")  # The page's policy forbids style attributes.
    made.filters["age"] = _age
    made.globals["limit_names"] = _LIMITS
    return made
