"""The limits that a command takes when none is given, and how far to raise one that a run has reached."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import treadle
from treadle.cli import screen
from treadle.core import events as ev
from treadle.core.text import plural

WORKSPACE_STEPS, WORKSPACE_SECONDS = 200, 3_600
"""With the built-in file and shell tools. Any other agent keeps the library's defaults."""
DEFAULT_USD = 1.0
DEFAULT_TOKENS = 2_000_000
"""In place of `DEFAULT_USD` where a price is missing. As many recorded coding runs fit under either."""

Numbers = Mapping[str, int | float | None]
_FORMS = {"steps": "{:,} steps", "seconds": "{:,.12g} s", "tokens": "{:,.0f} tokens", "usd": "${:,.2f}"}


def amount(name: str, value: float) -> str:
    if name == "usd" and value != round(value, 2):
        return f"${value:f}".rstrip("0")
    return plural(int(value), "step") if name == "steps" else _FORMS[name].format(value)


def amounts(limits: Numbers) -> str:
    return ", ".join(amount(name, value) for name in _FORMS if (value := limits.get(name)))


def is_self_hosted(prefix: str) -> bool:
    """Whether a prefix stands for a server that users run themselves, such as Ollama."""
    from treadle.providers.services import SERVICES

    return prefix in SERVICES and SERVICES[prefix].self_hosted


def _may_bill(model: treadle.Provider) -> bool:
    from treadle.providers.services import SERVICES

    # The address does not tell: a server on this machine may be a gateway to a paid service.
    prefix = model.name.partition(":")[0]
    return prefix == "litellm" or (prefix in SERVICES and not is_self_hosted(prefix))


def default_ceiling(agent: treadle.Agent[Any], given: Numbers) -> dict[str, Any]:
    """The ceiling for an agent that sets none. `given` are the limits that will override it."""
    from treadle.ports.limits import named

    own = named(agent.limits)
    if "usd" in own:
        return {}
    models = [model for member in agent._spec.team() for model in member.models]
    if not (unpriced := [model.name for model in models if model.price is None]):
        return {"usd": DEFAULT_USD}
    if "tokens" in own or agent.limits.budget or not any(map(_may_bill, models)):
        return {}
    if "tokens" not in given and not given.get("usd"):  # A dollar limit is refused, and says why.
        screen.tell(
            f"No price is known for {unpriced[0]}, so the ceiling is {DEFAULT_TOKENS:,} tokens. "
            "--tokens changes it.",
            "yellow",
        )
    return {"tokens": DEFAULT_TOKENS}


def last_start(events: Iterable[ev.Event]) -> ev.Started | ev.Resumed:
    """The latest start or resume of the run, which has the limits now in force."""
    return [each for each in events if not each.path and isinstance(each, ev.Started | ev.Resumed)][-1]
