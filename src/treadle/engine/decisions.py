"""Checking, before anything is written, that an agent can go on with a run's open calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from treadle.core.errors import ConfigError
from treadle.core.events import Decided, Stored
from treadle.core.state import State
from treadle.engine.act import require_tool
from treadle.ports import AgentTool, Tool
from treadle.runtime.keys import redact
from treadle.validation.arguments import checked_against


def require_tools(id: str, state: State, tools: Mapping[str, Tool]) -> None:
    for each in state.open_calls:
        require_tool(id, each, each.call.name, tools)
        tool, child = tools.get(each.call.name), state.children.get(each.call.id)
        if child and isinstance(tool, AgentTool) and not (agent := tool.agent.holder(child)).toolsets:
            require_tools(id, child, agent.all_tools)


def check_edits(state: State, tools: Mapping[str, Tool], events: Sequence[Stored]) -> None:
    """Refuse edited arguments that a tool would refuse. For one not at hand, its recorded schema judges."""
    edits = {each.call_id: each.arguments for each in events if isinstance(each, Decided)}
    for each in state.open_calls if edits else ():
        name = (each.asked or each).call.name
        tool, arguments = tools.get(name), edits.get(each.call.id)
        if each.asked and arguments is not None:
            validate = tool.validated if tool else partial(checked_against, state.parameters(each.asked))
            try:
                validate(arguments)
            except Exception as error:
                raise ConfigError(
                    redact(f"The edited arguments of {name} ({each.call.id}) are not valid: {error}. ")
                    + "Give all of its arguments. Nothing was decided."
                ) from None
        elif child := state.children.get(each.call.id):
            inner = tool.agent.holder(child).all_tools if isinstance(tool, AgentTool) else {}
            check_edits(child, inner, events)
