"""Plan-and-Execute: a hook that takes the model's first steps for it, with calls to two sub-agents.

One writes the plan and the other works on an item. So limits, approvals, resume and replay need no
code here: each item is an ordinary call.
"""

from __future__ import annotations

import dataclasses
import graphlib
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

import pydantic
from msgspec.structs import replace

from treadle.core import wording
from treadle.core.errors import ConfigError
from treadle.core.events import CallEnded, Ended, PlanItem, Planned, Replied, Resumed, Said, Started, Stored
from treadle.core.limits import Limits
from treadle.core.messages import Assistant, Message, Reply, Request, ToolCall, ToolResult, User
from treadle.core.output import Output
from treadle.core.state import State
from treadle.core.text import clip
from treadle.engine.blueprint import Blueprint
from treadle.engine.context import Context, Proceed
from treadle.engine.team import as_tool
from treadle.guards import Compaction, Stuck, Verify, reader
from treadle.ports import Hook, Provider, Say, Stop
from treadle.runtime import threads

MAX_ITEMS = 20
MAX_REPLANS = 2
MAX_RESULT = 8_000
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
            given = _listed(given) or given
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
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            raise ValueError(f"these items need each other: {' -> '.join(error.args[1])}") from None
        return self


def _listed(text: str) -> list[str]:
    """The items of a list, each with the lines below it. Among numbered items, bullets are details."""
    for marker in (r"^\W*\d+[.)]\s|\A.*?:\s*1[.)]\s", r"^\W*?[-*]\s"):
        if items := re.split(marker, text, flags=re.M)[1:]:
            return [item.strip() for item in items if item.strip()]
    return []


_reading: Output[Plan] = Output(Plan)


def planned(agent: Blueprint, models: Sequence[Provider] | None) -> Blueprint:
    """The agent, with a plan before its own first step. `models` write the plan."""
    if taken := agent.tools.keys() & {PLAN, ITEM}:
        raise ConfigError(f"The planner needs the name {taken.pop()!r}. Rename that tool: tool(..., name=).")

    async def instructions(context: Context) -> str:
        given = agent.instructions
        text = given if isinstance(given, str) else await threads.call(given, context)
        return _PLANNING + (f"\n\nThe agent has these instructions:\n{text}" if text else "")

    guards = [hook for hook in agent.hooks if isinstance(hook, Compaction | Stuck)]
    unchecked = [hook for hook in agent.hooks if not isinstance(hook, Verify)]
    limits = Limits(steps=agent.limits.steps)
    worker = dataclasses.replace(agent, name=ITEM, output=Output(), limits=limits, hooks=unchecked)
    thinkers = [Thinking(hook) for hook in agent.overriding("think") if not isinstance(hook, Compaction)]
    writer = Blueprint(
        name=PLAN,
        models=models or agent.models,
        tools={},
        instructions=instructions,
        output=_reading,
        limits=Limits(steps=4),
        hooks=[*thinkers, _KnownNeeds()],
    )
    return dataclasses.replace(
        agent,
        tools={**agent.tools, **{each.name: as_tool(each, "", images=True) for each in (writer, worker)}},
        hooks=[*guards, _Planner(), *agent.hooks[len(guards) :]],
    )


@dataclasses.dataclass(frozen=True)
class Thinking(Hook):
    """Only the `think` of a hook: a plan's request is briefed or redacted, but a plan is no answer."""

    hook: Hook

    async def think(self, request: Request, context: Context, proceed: Proceed) -> Reply:
        return await self.hook.think(request, context, proceed)


class _KnownNeeds(Hook):
    async def turn(self, context: Context) -> Say | None:
        if context.output is None or not (parent := context._lane.parent):
            return None
        known = {item.id for item in parent.state.plan or () if item.state == "done"}
        known |= {item.id for item in context.output.items}
        if unknown := sorted({id for item in context.output.items for id in item.needs} - known):
            return Say(f"`needs` names {unknown}, but may name only {sorted(known)}. Send the plan again.")
        return None


class _Progress:
    def __init__(self) -> None:
        self.items: list[PlanItem] | None = None
        self.calls: dict[str, PlanItem] = {}  # What each call of the last step works on.
        self.talk: list[Message] = []  # What the user said and was answered, without the loop's own words.
        self.plans = 0  # How many were written for the present task.
        self.planned_around = 0  # How many failures the last one knew of.

    def apply(self, event: Stored) -> None:
        match event:
            case Planned():
                self.items = list(event.items)
                running = {item.id for item in self.where("running")}
                self.calls = {id: item for id, item in self.calls.items() if item.id in running}
            case Replied():
                ids = [call.id for call in event.reply.tool_calls if call.name == ITEM]
                self.calls = dict(zip(ids, self.where("running"), strict=False))
            case CallEnded(result=result) if result.name == PLAN and not _cut_short(result):
                self.plans, self.planned_around = self.plans + 1, len(self.where("failed"))
            case Resumed(afresh=True):
                self.items, self.plans, self.planned_around = None, 0, 0
            case Started():
                self.talk = [*(each for each in event.history if each.role != "tool"), event.task]
            case Said(by="user"):
                self.talk.append(event.message)
            case Ended(status="done" | "limit"):
                self.talk.append(Assistant(event.text))

    def where(self, *states: str) -> list[PlanItem]:
        return [item for item in self.items or () if item.state in states]

    def ready(self) -> list[PlanItem]:
        done = {item.id for item in self.where("done")}
        return [item for item in self.where("pending") if done.issuperset(item.needs)]


class _Planner(Hook):
    async def think(self, request: Request, context: Context, proceed: Proceed) -> Reply:
        if request.purpose != "step":
            return await proceed(request)
        _put_back(context)
        progress = context.fold(_Progress)
        if not context.closing:
            failed = len(progress.where("failed")) > progress.planned_around
            if progress.items is None or (failed and progress.plans <= MAX_REPLANS):
                return Reply(tool_calls=[ToolCall("", PLAN, {"task": _planning_task(context, progress)})])
            if ready := progress.ready():
                _update(context, [replace(item, state="running") for item in ready])
                prefix = f"item-{len(context._lane.log.tree.call_ids)}"
                calls = [
                    ToolCall(f"{prefix}-{item.id}", ITEM, {"task": _item_task(context, item)})
                    for item in ready
                ]
                return Reply(tool_calls=calls)
        tools = [spec for spec in request.tools if spec.name not in (PLAN, ITEM)]
        return await proceed(request.replace(messages=_retold(request.messages, context), tools=tools))

    async def act(
        self, call: ToolCall, context: Context, proceed: Callable[[ToolCall], Awaitable[ToolResult]]
    ) -> ToolResult:
        result = await proceed(call)
        if call.name == PLAN and not _cut_short(result):
            context.record(Planned(_merged(context, result)))
        elif (item := context.fold(_Progress).calls.get(call.id)) and not _cut_short(result):
            # Markdown is skipped, since models like to write **FAILED:**.
            failed = result.is_error or result.text.lstrip("*# \n").startswith((GIVING_UP, wording.PARTIAL))
            text = clip(result.text, MAX_RESULT)
            _update(context, [replace(item, state="failed" if failed else "done", result=text)])
        return result

    async def turn(self, context: Context) -> Stop | None:
        _put_back(context)
        for message in reversed(context.messages):
            if not isinstance(message, ToolResult):
                return None
            if message.name in (PLAN, ITEM) and (reason := _shared_limit(message)):
                return Stop(reason)
        return None


def _shared_limit(result: ToolResult) -> str | None:
    limits = ("seconds", "tokens", "usd")
    return next((limit for limit in limits if result.text.startswith(wording.partial(limit))), None)


def _cut_short(result: ToolResult) -> bool:
    """Not the sub-agent's fault, so its work is taken up again when the run goes on."""
    return bool(_shared_limit(result)) or result.text.startswith(wording.INTERRUPTED)


def _put_back(context: Context) -> None:
    """Items whose calls were cut short wait again, with an account of what they had done."""
    progress, children = context.fold(_Progress), context._lane.state.children
    lanes = {item.id: children.get(id) for id, item in progress.calls.items()}
    cut = progress.where("running")
    _update(
        context, [replace(each, state="pending", result=_so_far(each, lanes.get(each.id))) for each in cut]
    )


def _so_far(item: PlanItem, worker: State | None) -> str:
    """What the attempts at an item have done, from the log: a closing turn may leave a side effect out."""
    lines = [item.result]
    if worker and worker.steps:
        lines.append(wording.digest(worker, "An attempt was cut short."))
        lines += [f"It said: {worker.answer}"] * bool(worker.answer)
        if calls := worker.calls:
            unknown = [wording.signature(call) for call in calls.open if call.id in calls.started]
            lines += [f"- {call}: It started, and may have taken effect." for call in unknown]
    return clip("\n".join(lines).strip(), MAX_RESULT)


def _update(context: Context, changed: Sequence[PlanItem]) -> None:
    if changes := {item.id: item for item in changed}:
        context.record(Planned([changes.get(item.id, item) for item in context.fold(_Progress).items or ()]))


def _merged(context: Context, result: ToolResult) -> list[PlanItem]:
    """Finished work, then the new items. They are numbered on, so that no id ever means two things."""
    progress = context.fold(_Progress)
    if (written := _written(result)) is None:
        context.note("plan", f"The planner gave no usable plan. {clip(result.text, 300)}")
        return progress.items or [PlanItem("1", context.task or "Answer.")]
    items, done = progress.where("done", "failed"), progress.where("done")
    ids, finished = {item.id: item.id for item in done}, {item.task: item.id for item in done}
    # An item that is listed again is not done again, unless it now follows new work.
    by_id, repeats = {item.id: item for item in written}, set[str]()
    for id in graphlib.TopologicalSorter({item.id: item.needs for item in written}).static_order():
        item = by_id.get(id)
        if item is None or (item.task in finished and repeats.issuperset(item.needs)):
            repeats.add(id)
            ids |= {id: finished[item.task]} if item else {}
    new = [item for item in written if item.id not in repeats]
    first = max((int(item.id) for item in items), default=0) + 1
    ids |= {item.id: str(number) for number, item in enumerate(new, first)}
    return items + [
        PlanItem(ids[each.id], each.task, [ids[id] for id in each.needs if id in ids]) for each in new
    ]


def _written(result: ToolResult) -> list[Item] | None:
    text = result.text.partition("\n")[2] if result.text.startswith(wording.PARTIAL) else result.text
    if result.is_error or text.startswith(wording.STOPPED):  # The lines of a digest are no items.
        return None
    try:
        return _reading.read(text)[1].items
    except ValueError:
        return None


def _goal(context: Context) -> str:
    talk = [each for each in context.fold(_Progress).talk if each.text and each.text != context.task]
    others = "\n".join(f"{each.role}: {each.text}" for each in talk)[-4_000:]
    return f"Goal: {context.task}" + (f"\n\nAlso said in this conversation:\n{others}" if others else "")


def _planning_task(context: Context, progress: _Progress) -> str:
    tools = [tool for tool in context.tools.values() if tool.name not in (PLAN, ITEM, reader.NAME)]
    listing = "\n".join(f"- {tool.name}: {clip(tool.description, 200)}" for tool in tools) or "(none)"
    task = f"{_goal(context)}\n\nThe agent's tools:\n{listing}"
    if progress.items:
        task += f"\n\nSo far:\n{_report(context, progress.items, 1_000)}\n\nPlan only what is left, in a way "
        task += "that avoids the failure. Use new ids; `needs` may name items that are done."
    return task


def _item_task(context: Context, item: PlanItem) -> str:
    needed = [each for each in context.fold(_Progress).where("done") if each.id in item.needs]
    parts = [
        _goal(context),
        needed and f"Results to build on:\n{_report(context, needed)}",
        f"Do only this part of it: {item.task}",
        item.result and f"Go on from here, and repeat nothing:\n{item.result}",
        f"Answer with what you found or did. If you cannot do it, begin your answer with {GIVING_UP}",
    ]
    return "\n\n".join(part for part in parts if isinstance(part, str) and part)


def _report(context: Context, items: Sequence[PlanItem], limit: int = MAX_RESULT) -> str:
    # A character for each token of the window is about a quarter of it. Compaction cannot shorten this text.
    limit = min(limit, context.window // len(items))
    return "\n".join(
        f"{item.id}. [{item.state}] {item.task}\n{clip(item.result, limit)}".strip() for item in items
    )


def _retold(messages: Sequence[Message], context: Context) -> list[Message]:
    """The view with one report in place of the calls that this hook made, even if those are out of view."""
    ours = [at for at, message in enumerate(messages) if _is_ours(message)]
    retold = [message for message in messages if not _is_ours(message)]
    if items := context.fold(_Progress).items:
        report = f"The plan was worked through:\n{_report(context, items)}"
        first_step = next((at for at, each in enumerate(retold) if each.role != "user"), len(retold))
        at = ours[-1] + 1 - len(ours) if ours else first_step
        retold.insert(at, User(f"{report}\n\nNow give the final answer. Say what is not done."))
    return retold


def _is_ours(message: Message) -> bool:
    if isinstance(message, Assistant):
        return any(call.name in (PLAN, ITEM) for call in message.tool_calls)
    return isinstance(message, ToolResult) and message.name in (PLAN, ITEM)
