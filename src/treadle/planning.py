"""Plan-and-Execute: a hook that takes the model's first steps for it, with calls to two sub-agents.

One writes the plan and the other works on an item. So limits, approvals, resume and replay need no
code here: each item is an ordinary call.
"""

from __future__ import annotations

import dataclasses
import graphlib
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, Self

import pydantic
from msgspec.structs import replace

from treadle.core import wording
from treadle.core.events import PlanItem, Planned, Resumed, Stored
from treadle.core.limits import Limits
from treadle.core.messages import Assistant, Message, Reply, Request, ToolCall, ToolResult, User
from treadle.core.output import Output
from treadle.core.text import clip
from treadle.engine.blueprint import Blueprint
from treadle.engine.context import Context, Proceed
from treadle.engine.team import as_tool
from treadle.guards import Compaction, Stuck, Verify, reader
from treadle.ports import Hook, Provider, Say, Stop

MAX_ITEMS = 20
MAX_REPLANS = 2
PLAN, ITEM = "write_plan", "plan_item"
GIVING_UP = "FAILED:"

_PLANNING = (
    "You plan work for an agent that has tools. Split the goal into as few items as will do. Each is one "
    "self-contained instruction; `needs` lists the ids of the items whose results it must see. Items that do "
    "not need each other run at the same time. Add no item for writing the final answer."
)


class Item(pydantic.BaseModel, coerce_numbers_to_str=True):
    id: str
    task: str = pydantic.Field(min_length=1)
    needs: list[str] = []


class Plan(pydantic.BaseModel):
    items: list[Item] = pydantic.Field(max_length=MAX_ITEMS)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_a_plain_list(cls, given: Any) -> Any:
        """Small models write lines where JSON was asked for. Each then needs all before it."""
        if isinstance(given, str):
            given = re.findall(r"^\s*(?:\d+[.)]|[-*])\s+(.+)", given, re.M) or given
        items = given.get("items") if isinstance(given, dict) else given
        if not isinstance(items, list):
            return given
        ids = [str(number + 1) for number in range(len(items))]
        plain = ({"id": ids[at], "task": item, "needs": ids[:at]} for at, item in enumerate(items))
        return {
            "items": [
                full if isinstance(item, str) else item for item, full in zip(items, plain, strict=True)
            ]
        }

    @pydantic.model_validator(mode="after")
    def _can_be_done(self) -> Self:
        needs = {item.id: item.needs for item in self.items}
        if len(needs) < len(self.items):
            raise ValueError("two items have the same id")
        graphlib.TopologicalSorter(needs).prepare()  # Raises a ValueError that names a cycle.
        return self


_reading: Output[Plan] = Output(Plan)


def planned(agent: Blueprint, models: Sequence[Provider] | None) -> Blueprint:
    """The agent, with a plan before its own first step. `models` write the plan."""
    limits = Limits(steps=agent.limits.steps)
    unchecked = [hook for hook in agent.hooks if not isinstance(hook, Verify)]
    worker = dataclasses.replace(agent, name=ITEM, output=Output(), limits=limits, hooks=unchecked)
    writer = Blueprint(
        name=PLAN,
        models=models or agent.models,
        tools={},
        instructions=_PLANNING,
        output=_reading,
        limits=Limits(steps=4),
    )
    guards = [hook for hook in agent.hooks if isinstance(hook, Compaction | Stuck)]
    return dataclasses.replace(
        agent,
        tools={**agent.tools, PLAN: as_tool(writer, ""), ITEM: as_tool(worker, "")},
        hooks=[*guards, _Planner(), *agent.hooks[len(guards) :]],
    )


class _Progress:
    def __init__(self) -> None:
        self.items: list[PlanItem] | None = None
        self.plans = 0  # How many were written for the present task.
        self.planned_around = 0  # How many failures the last one knew of.

    def apply(self, event: Stored) -> None:
        if isinstance(event, Planned):
            self.items = list(event.items)
        elif isinstance(event, Resumed) and event.afresh:
            self.items, self.plans, self.planned_around = None, 0, 0
        elif event.type == "call_ended" and event.result.name == PLAN:  # type: ignore[union-attr]
            self.plans, self.planned_around = self.plans + 1, len(self.where("failed"))

    def where(self, *states: str) -> list[PlanItem]:
        return [item for item in self.items or () if item.state in states]

    def ready(self) -> list[PlanItem]:
        done = {item.id for item in self.where("done")}
        return [item for item in self.where("pending", "running") if done.issuperset(item.needs)]


class _Planner(Hook):
    async def think(self, request: Request, context: Context, proceed: Proceed) -> Reply:
        progress = context.fold(_Progress)
        if request.purpose != "step":
            return await proceed(request)
        if not context.closing:
            failed = len(progress.where("failed")) > progress.planned_around
            if progress.items is None or (failed and progress.plans <= MAX_REPLANS):
                return Reply(tool_calls=[ToolCall("", PLAN, {"task": _planning_task(context, progress)})])
            if ready := progress.ready():
                _update(context, [replace(item, state="running") for item in ready])
                prefix = f"item-{len(context.messages)}"
                calls = [
                    ToolCall(f"{prefix}-{item.id}", ITEM, {"task": _item_task(context, item)})
                    for item in ready
                ]
                return Reply(tool_calls=calls)
        tools = [spec for spec in request.tools if spec.name not in (PLAN, ITEM)]
        return await proceed(request.replace(messages=list(_retold(request.messages, progress)), tools=tools))

    async def act(
        self, call: ToolCall, context: Context, proceed: Callable[[ToolCall], Awaitable[ToolResult]]
    ) -> ToolResult:
        result = await proceed(call)
        if call.name == PLAN:
            context.record(Planned(_merged(context, result)))
        elif call.name == ITEM:
            cut_short = _shared_limit(result.text)  # Not the item's fault: with higher limits it runs again.
            failed = result.is_error or result.text.lstrip().startswith((GIVING_UP, wording.partial("")[:15]))
            state = "pending" if cut_short else "failed" if failed else "done"
            item = [
                each for each in context.fold(_Progress).where("running") if call.id.endswith(f"-{each.id}")
            ]
            _update(context, [replace(each, state=state, result=clip(result.text, 8_000)) for each in item])
        return result

    async def turn(self, context: Context) -> Say | Stop | None:
        _update(
            context, [replace(item, state="pending") for item in context.fold(_Progress).where("running")]
        )
        for message in reversed(context.messages):
            if not isinstance(message, ToolResult):
                return None
            if message.name in (PLAN, ITEM) and (reason := _shared_limit(message.text)):
                return Stop(reason)
        return None


def _shared_limit(result: str) -> str | None:
    return next(
        (limit for limit in ("seconds", "tokens", "usd") if result.startswith(wording.partial(limit))), None
    )


def _update(context: Context, changed: Sequence[PlanItem]) -> None:
    if changes := {item.id: item for item in changed}:
        context.record(Planned([changes.get(item.id, item) for item in context.fold(_Progress).items or ()]))


def _merged(context: Context, result: ToolResult) -> list[PlanItem]:
    """Finished work, then the new items. They are numbered on, so that no id ever means two things."""
    progress = context.fold(_Progress)
    kept = progress.where("done", "failed")
    try:
        new = _reading.read(
            result.text.partition("]\n")[2] if result.text.startswith("[Partial") else result.text
        )[1].items
    except ValueError:
        context.note("plan", "The planner gave no usable plan.")
        return progress.items or [PlanItem("1", context.task)]
    done = {item.id: item for item in progress.where("done")}
    new = [item for item in new if item.id not in done or done[item.id].task != item.task]
    first = max((int(item.id) for item in kept), default=0) + 1
    ids = {id: id for id in done} | {item.id: str(number) for number, item in enumerate(new, first)}
    return [
        *kept,
        *(PlanItem(ids[item.id], item.task, [ids[id] for id in item.needs if id in ids]) for item in new),
    ]


def _goal(context: Context) -> str:
    talk = [each for each in context.messages if not isinstance(each, ToolResult) and each.text]
    others = "\n".join(f"{each.role}: {each.text}" for each in talk if each.text != context.task)
    return f"Goal: {context.task}" + (
        f"\n\nAlso said in this conversation:\n{others[-4_000:]}" if others else ""
    )


def _planning_task(context: Context, progress: _Progress) -> str:
    tools = [tool for tool in context.tools.values() if tool.name not in (PLAN, ITEM, reader.NAME)]
    listing = "\n".join(f"- {tool.name}: {clip(tool.description, 200)}" for tool in tools) or "(none)"
    task = f"{_goal(context)}\n\nThe agent's tools:\n{listing}"
    if progress.items:
        task += f"\n\nSo far:\n{_report(progress.items, 1_000)}\n\nPlan only what is left, in a way "
        task += "that avoids the failure. Use new ids; `needs` may name items that are done."
    return task


def _item_task(context: Context, item: PlanItem) -> str:
    needed = [each for each in context.fold(_Progress).where("done") if each.id in item.needs]
    results = f"\n\nResults to build on:\n{_report(needed, 8_000)}" if needed else ""
    return (
        f"{_goal(context)}{results}\n\nDo only this part of it: {item.task}\n\n"
        f"Answer with what you found or did. If you cannot do it, begin your answer with {GIVING_UP}"
    )


def _report(items: Sequence[PlanItem], limit: int) -> str:
    return "\n".join(
        f"{item.id}. [{item.state}] {item.task}\n{clip(item.result, limit)}".strip() for item in items
    )


def _retold(messages: Sequence[Message], progress: _Progress) -> Iterator[Message]:
    """The conversation with one report in place of the calls that this hook made."""
    ours = [
        at
        for at, message in enumerate(messages)
        if (isinstance(message, ToolResult) and message.name in (PLAN, ITEM))
        or (isinstance(message, Assistant) and any(call.name in (PLAN, ITEM) for call in message.tool_calls))
    ]
    for at, message in enumerate(messages):
        if at not in ours:
            yield message
        elif at == ours[-1] and progress.items:
            report = _report(progress.items, 40_000 // len(progress.items))
            yield User(
                f"The plan was worked through:\n{report}\n\nNow give the final answer. Say what is not done."
            )
