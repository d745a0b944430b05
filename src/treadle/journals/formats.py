"""How the events of an earlier format are read."""

import re
from typing import Any, get_args

from msgspec.structs import replace

from treadle.core.events import CallEnded, Compacted, Noted, Stored
from treadle.core.messages import Cause, ToolResult


def upgrade(event: Stored) -> Stored:
    """An event of version 1, with the fields that version 2 has.

    Version 1 kept these facts only in its sentences, so this is the one place that reads them back.
    """
    if event.path:
        event = replace(event, parent=event.path[-1].partition(":")[2])
    match event:
        case CallEnded():
            result = replace(event.result, cause=_cause(event.result))
            return replace(event, result=result, outcome=result.outcome)
        case Compacted():
            return replace(event, notes=event.summary.partition("\n\n")[2])
        case Noted(name="window", data={"tokens": int()}) if event.text.startswith("The request was too"):
            return replace(event, by="Compaction")
        case Noted(name="verify", text="Asked the model to check its answer."):
            return replace(event, by="Verify")
        case Noted(name="memory", data={"scope": str(), "instructions": str()}):
            return replace(event, by="Memory")
    return event


def _cause(result: ToolResult) -> Any:
    if not result.is_error:
        return "agent_limit" if re.match(r"\[Partial answer: .*\.\]\n", result.text) else None
    named = re.match(r"Error \((\w+)\): ", result.text)
    return named[1] if named and named[1] in get_args(Cause) else None
