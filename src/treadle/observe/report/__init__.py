"""A run as a page: one file that asks for nothing else."""

from __future__ import annotations

import base64
import hashlib
from functools import cache
from importlib import resources
from typing import Any

import jinja2

from treadle.core import wording
from treadle.core.errors import ConfigError
from treadle.core.run import Run
from treadle.observe.report import display
from treadle.observe.report.charts import charts, meters
from treadle.observe.report.outline import Outline
from treadle.observe.report.timeline import timeline

__all__ = ["notebook", "render"]


def render(run: Run[Any]) -> str:
    """The whole report of a run of any status, as HTML. Write it as UTF-8."""
    outline = _outline(run)
    style, script = _asset("page.css"), _asset("page.js")
    return _template("page.html").render(
        run=run,
        outline=outline,
        timeline=timeline(outline),
        charts=charts(outline),
        meters=meters(outline),
        room=display.Room(run.events),
        style=style,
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


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        finalize=display.visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(display.FILTERS, why=wording.why)
    return environment.get_template(name)
