"""A run as a page: one file that asks for nothing else."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2

from treadle.core.errors import ConfigError
from treadle.core.run import Run
from treadle.observe.report.advice import commands
from treadle.observe.report.charts import charts, meters
from treadle.observe.report.display import Room
from treadle.observe.report.outline import Outline
from treadle.observe.report.templates import asset, environment
from treadle.observe.report.timeline import timeline

__all__ = ["notebook", "render"]


def render(run: Run[Any], *, flags: Sequence[str] = ()) -> str:
    """The whole report of a run of any status, as HTML. Write it as UTF-8.

    Args:
        flags: Added to each `treadle resume` on the page, such as `["--journal", path]`.
    """
    outline, script = _outline(run), asset("page.js")
    return _template("page.html").render(
        run=run,
        outline=outline,
        timeline=timeline(outline),
        charts=charts(outline),
        meters=meters(outline),
        commands=commands(run, outline, flags),
        room=Room(run.events),
        sheet=asset("parts.css") + asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def notebook(run: Run[Any]) -> str:
    """A short card, as a fragment of HTML with no script and no style sheet."""
    return _template("notebook.html").render(run=run, outline=_outline(run))


def _outline(run: Run[Any]) -> Outline:
    if not isinstance(run, Run):
        raise ConfigError(
            f"A report needs a Run, not a {type(run).__name__}. From an id: await journal.get(id)."
        )
    return Outline(run.events)


@cache
def _template(name: str) -> jinja2.Template:
    return environment().get_template(name)
