"""A run as plain JSON data, in the one form that the command prints and the server sends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from treadle.core.errors import NoOutput

if TYPE_CHECKING:  # The command imports this module for --help, which must stay quick.
    from treadle.core.messages import ToolCall
    from treadle.core.run import Run


def as_json(run: Run[Any]) -> dict[str, Any]:
    try:
        output = type(run)(run.id, run._tree).output  # Without its type, it is plain JSON.
    except NoOutput:
        output = None
    return {
        "id": run.id,
        "status": run.status,
        "reason": run.reason,
        "output": output,
        "usage": msgspec.structs.asdict(run.usage),
        "verified": run.verified,
        "error": run.error,
        "pending": [
            calls_as_json([each.call])[0] | ({"needs": "result"} if each.needs == "result" else {})
            for each in run._state.pending()
        ],
        "last_agent": run.last_agent,
        "usage_by_agent": {name: msgspec.structs.asdict(each) for name, each in run.usage_by_agent.items()},
        "transcript": run.transcript,
    }


def summary_as_json(summary: Any) -> dict[str, Any]:
    """A row of `Journal.runs`."""
    plain = {"usage": msgspec.structs.asdict(summary.usage), "pending": calls_as_json(summary.pending)}
    return msgspec.structs.asdict(summary) | plain


def calls_as_json(calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
    return [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in calls]
