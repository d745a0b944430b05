"""What a run has used of its limits, and how far to raise one that it has reached."""

from __future__ import annotations

import math
from typing import Any

from treadle.core.run import Run
from treadle.core.state import Tree


def spent(run: Run[Any]) -> dict[str, float]:
    """What has counted against each limit. In a conversation, that is since the latest message."""
    return _spent(Tree(run.events))


def raised(run: Run[Any]) -> dict[str, Any]:
    """Limits with which a run that ended at one can go on: as a rule, twice each that is used up."""
    if run.status != "limit":
        return {}
    tree = Tree(run.events)
    used, stop = _spent(tree), tree.root.limited
    higher: dict[str, Any] = {}
    if stop and stop.budget is not None:  # No limit of the run raises a budget.
        return higher
    for name in ("steps", "seconds", "tokens", "usd"):
        limit, gone = tree.root.limits.get(name), used.get(name, 0)
        if limit is not None and (name == run.reason or gone >= limit):
            higher[name] = 2 * max(limit, gone) or 1
            # Twice a small ceiling may not pay for the step that was refused, let alone for more.
            if stop and name == run.reason and (needed := gone + 2 * stop.needed) > higher[name]:
                higher[name] = math.ceil(needed) if name == "tokens" else math.ceil(needed * 100) / 100
    return higher


def _spent(tree: Tree) -> dict[str, float]:
    spending, now = tree.root.spending, tree.usage
    used = {
        "steps": spending.steps,
        "seconds": round(tree.events[-1].elapsed - spending.since, 1),
        "tokens": now.tokens - spending.before.tokens,
    }
    return used if now.usd is None else used | {"usd": round(now.usd - (spending.before.usd or 0), 4)}
