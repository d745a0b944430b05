"""An agent as another agent's tool."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from treadle.core import wording
from treadle.events import CallDeferred
from treadle.ports import AgentSpec, AgentTool, Context, Paused, ToolCall, ToolResult, User

MAX_DEPTH = 5

_TASK = {"type": "string", "description": "The whole task. The agent sees nothing else."}
_PARAMETERS = {
    "type": "object",
    "properties": {"task": _TASK},
    "required": ["task"],
    "additionalProperties": False,
}


def sub_agent(agent: AgentSpec, description: str, *, attachments: bool = False) -> SubAgent:
    """With `attachments`, the sub-agent is also shown the images and files of its parent's task."""
    return SubAgent(
        agent.name,
        description,
        _PARAMETERS,
        agent.run,
        validate=_validate,
        agent=agent,
        attachments=attachments,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class SubAgent(AgentTool):
    """Its `timeout` is a limit of the agent's own, so that the agent still answers."""

    attachments: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        # The agent goes on from its log, and repeats nothing.
        object.__setattr__(self, "on_unknown", "retry")

    async def run(self, call: ToolCall, arguments: dict[str, Any], context: Context) -> ToolResult:
        if len(context.path) >= MAX_DEPTH:
            return wording.failure(
                call, "too_deep", f"Sub-agents nest {MAX_DEPTH} deep at most. Do this yourself."
            )
        task = User(arguments["task"])
        if self.attachments:
            given = (
                each
                for each in reversed(context.messages)
                if isinstance(each, User) and each.text == context.task
            )
            task = next(given, task).replace(text=task.text)
        run = await self.agent.run(task, context, self.timeout)
        match run.status:
            case "paused":
                raise Paused(CallDeferred(call.id))
            case "failed":
                return wording.failure(call, "agent_failed", run.digest(f"{run.error}", 1_200))
            case "limit":
                text = f"[Partial answer: {wording.why(run.reason or '')}.]\n{run.text}"
                return ToolResult(call.id, text, cause="agent_limit")
        return ToolResult(call.id, run.text)


def _validate(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments.keys() != {"task"} or not isinstance(task := arguments["task"], str) or not task.strip():
        raise ValueError("task: a string that is not empty is needed, and no other field")
    return arguments
