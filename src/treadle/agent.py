"""The agent: a model, its tools and its limits."""

from __future__ import annotations

import asyncio
import importlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, TypeVar, Unpack

import msgspec

from treadle import assembly
from treadle.budget import as_recorded, reopened
from treadle.core.errors import ConfigError, RunBusy, RunNotFound
from treadle.core.events import Said, Started, Stored
from treadle.core.inputs import RunInput
from treadle.core.messages import MAX_NESTING, Message, storable
from treadle.core.run import Run
from treadle.core.state import Tree
from treadle.core.text import clean
from treadle.decisions import decisions
from treadle.engine.inbox import Inbox
from treadle.engine.runner import Runner, observers
from treadle.guards import Compaction, Verify
from treadle.guards.verify import Check
from treadle.handle import GRACE_SECONDS, Handle, live
from treadle.history import Task, as_user, conversation, through_step
from treadle.observe.logs import log_progress
from treadle.ports import Hook, Ledger, Model, Tool
from treadle.ports.agent import AgentSpec, Instructions
from treadle.ports.limits import DEFAULTS, Limits, budget_of, named, names_budget
from treadle.runtime.keys import redact
from treadle.runtime.threads import call, run_sync
from treadle.stream import Stream
from treadle.tools.function import Options, tool
from treadle.validation.functions import require_function
from treadle.validation.output import Output

if TYPE_CHECKING:
    from treadle.journals import Journal
    from treadle.memory import Memory

T = TypeVar("T")
Models = str | Model | Sequence[str | Model]

_NO_DEPS: Any = object()  # Unlike `deps=None`, which says that they are not needed.

observers.append(log_progress)


class _Common(TypedDict, total=False):
    deps: Any
    limits: Limits | None


class RunOptions(_Common, total=False):
    id: str | None
    history: Iterable[Message | Mapping[str, Any]]
    meta: Mapping[str, Any] | None


class ResumeOptions(_Common, total=False):
    approve: str | Iterable[str]
    deny: str | Iterable[str] | Mapping[str, str]
    edit: Mapping[str, Mapping[str, Any]] | None
    results: Mapping[str, Any] | None
    by: str | None
    say: Task | None
    afresh: bool


class ForkOptions(_Common, total=False):
    say: Task | None
    id: str | None
    meta: Mapping[str, Any] | None


class Agent(Generic[T]):
    """Holds no state of any run, and serves many at once, from any thread or event loop.

    It opens connections as needed and closes them by itself; `async with agent:` keeps them open.

    Args:
        model: A string such as `"openai:gpt-6.1-terra"`, a model, or a list of fallbacks, in order.
        tools: Typed functions, `Tool`s, other agents, `MCP` servers, or lists of these.
        instructions: Text, or a function of the `Context`, sync or async.
        output_type: What the answer is validated as. A wrong answer goes back to the model.
        verify: `check(output, context)`, which returns `None` or a complaint; or `True`, to make the
            model check its answer with a tool.
        planner: The model that writes a task list first; `True` for the agent's own.
        memory: A `Memory`, or its path or URL.
        hooks: `Hook`s, the outermost first. A guard replaces the default of its class.
        journal: A `Journal`, or its path or URL.
        name, description: How another agent sees this one, as a tool or a hand-off.
        handoffs: The agents that this one may pass the conversation to, or a function that returns them.
    """

    def __init__(
        self,
        model: Models,
        *,
        tools: Any = (),
        instructions: Instructions = "",
        output_type: type[T] = str,  # type: ignore[assignment]
        limits: Limits | None = Limits(),  # noqa: B008
        verify: Check | bool | None = None,
        planner: Models | bool | None = None,
        memory: Memory | str | os.PathLike[str] | None = None,
        hooks: Iterable[Hook] = (),
        journal: Journal | str | os.PathLike[str] | None = None,
        name: str = "agent",
        description: str = "",
        handoffs: Iterable[Agent[Any]] | Callable[[], Iterable[Agent[Any]]] = (),
    ) -> None:
        self.name, self.description = name, description
        self.limits = _checked(limits) or Limits()
        self.journal: Journal | None = _opened(journal, "treadle.journals", "Journal")
        self.memory: Memory | None = _opened(memory, "treadle.memory", "Memory")
        if not isinstance(instructions, str | None):
            require_function(instructions, "instructions are text or", "context")
        named_tools, toolsets = assembly.tools([tools, self.memory.tools if self.memory else ()])
        guards, own, checks = assembly.hooks(hooks, verify)
        if not (named_tools or toolsets) and any(
            isinstance(each, Verify) and each.check is True for each in checks
        ):
            raise ConfigError("verify=True needs a tool to check with. Add one, or give verify a function.")
        for guard in guards:
            if isinstance(guard, Compaction) and guard.enabled:
                named_tools.setdefault((reader := guard.reader()).name, reader)
        self._spec = AgentSpec(
            name=name,
            models=assembly.models(model),
            tools=named_tools,
            toolsets=toolsets,
            instructions=instructions or "",
            output=Output(str if output_type in (None, Any, object) else output_type),
            limits=self.limits,
            hooks=[*guards, *own, *checks, *([self.memory.hook] if self.memory else ())],
            handoffs=assembly.handoffs(handoffs),
        )
        if planner:
            self._spec = assembly.with_planner(self._spec, planner)
        self._trees: dict[str, Tree] = {}
        self._kept: dict[asyncio.AbstractEventLoop, list[AsyncExitStack]] = {}

    async def run(self, task: Task, **options: Unpack[RunOptions]) -> Run[T]:
        """Work on a task until it is done, reaches a limit, or pauses for a person.

        With a journal and an `id` that it knows, this picks that run up or returns its result, so it is
        safe to repeat. `history` is earlier messages, `deps` is for `Context.deps`, `limits` overrides the
        fields that it names, and `meta` is JSON of your own to store with the run.

        Raises `RunFailed` if the provider cannot be reached or rejects the request.
        """
        return await self._starter(task, **options)()

    async def resume(self, run: Run[Any] | str, /, **options: Unpack[ResumeOptions]) -> Run[T]:
        """Go on after a crash, a failure, a cancellation, a pause or a limit. Spend carries over.

        `approve` and `deny` take ids from `run.pending`, `deny` also as `{id: reason}`; `by` records who
        decided. `edit` is `{id: arguments}`, and approves a call with those. `results` is `{id: value}`, for
        tools that the caller runs. `limits` are totals. `say` adds a user message and denies the undecided
        calls; on a run that is done, or with `afresh`, it is the next task, and the limits start afresh.

        Raises `RunBusy` if the run has a live owner.
        """
        return await self._resumer(run, **options)()

    async def fork(self, run: Run[Any] | str, /, *, step: int, **options: Unpack[ForkOptions]) -> Run[T]:
        """Go on from the end of a step in a copy of a run, with this agent. The original is unchanged."""
        if not isinstance(run, Run):
            run = await self._needs_journal().get(run)
        return await self._forker(run, step, **options)()

    def run_sync(self, task: Task, **options: Unpack[RunOptions]) -> Run[T]:
        """`run` for sync code. It works inside a running event loop too, as in a notebook."""
        return run_sync(self.run(task, **options))

    def resume_sync(self, run: Run[Any] | str, /, **options: Unpack[ResumeOptions]) -> Run[T]:
        return run_sync(self.resume(run, **options))

    def fork_sync(self, run: Run[Any] | str, /, *, step: int, **options: Unpack[ForkOptions]) -> Run[T]:
        return run_sync(self.fork(run, step=step, **options))

    def stream(self, task: Task, **options: Unpack[RunOptions]) -> Stream[T]:
        """`run`, as a stream of its events and of text and reasoning deltas."""
        return Stream(self._starter(task, **options))

    def stream_resume(self, run: Run[Any] | str, /, **options: Unpack[ResumeOptions]) -> Stream[T]:
        return Stream(self._resumer(run, **options))

    async def start(self, task: Task, **options: Unpack[RunOptions]) -> Handle[T]:
        """`run`, in the background. Returns once the run is stored."""
        return await Handle[T](self._starter(task, **options))._begun()

    async def start_resume(self, run: Run[Any] | str, /, **options: Unpack[ResumeOptions]) -> Handle[T]:
        return await Handle[T](self._resumer(run, **options))._begun()

    async def release(self, grace: float = GRACE_SECONDS) -> None:
        """`Handle.release`, for all of this agent's runs in the background."""
        await asyncio.gather(*(each.release(grace) for each in [*live] if each._agent is self._spec))

    async def recover(self, *, deps: Callable[[Run[Any]], Any] | None = None) -> list[Handle[T]]:
        """Go on, in the background, with each run of this agent that is running and has no owner.

        `deps(run)`, sync or async, gives a run's deps. A run that cannot be taken up is logged and left.
        """
        if deps is not None:
            require_function(deps, "deps is", "run")
        handles = []
        async with self._needs_journal() as journal:
            for summary in reversed(await journal.runs("running", agent=self.name)):
                try:
                    # A run with this key is queued for a worker.
                    if summary.live or "temporal" in (run := await journal.get(summary.id)).meta:
                        continue
                    runner = self._resumer(run.id, deps=await call(deps, run) if deps else _NO_DEPS)
                    runner.input = msgspec.structs.replace(runner.input, only_running=True)
                    handles.append(await Handle[T](runner)._begun())
                except (RunBusy, RunNotFound):  # Another process was quicker.
                    continue
                except Exception as error:
                    logging.getLogger("treadle").warning(
                        "run %s is left as it is: %s", summary.id, redact(repr(error))
                    )
        return handles

    def as_tool(self, **options: Unpack[Options]) -> Tool:
        """This agent as a tool. Needed only to set options, such as `approval`."""
        description = self.description or f"Hand a task to the agent {self.name}, and get its answer."
        from treadle.teams import sub_agent

        return tool(sub_agent(self._spec, description), **options)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            parts = [part for each in self._spec.team() for part in (*each.models, *each.toolsets)]
            for part in (*parts, self.journal, self.memory):
                if isinstance(part, AbstractAsyncContextManager):
                    await stack.enter_async_context(part)
            self._kept.setdefault(asyncio.get_running_loop(), []).append(stack.pop_all())
        return self

    async def __aexit__(self, *exc: object) -> None:
        stack = self._kept[loop := asyncio.get_running_loop()].pop()
        if not self._kept[loop]:
            del self._kept[loop]
        await stack.aclose()

    def __repr__(self) -> str:
        return f"<Agent {self.name} on {', '.join(model.name for model in self._spec.models)}>"

    def _starter(
        self,
        task: Task,
        id: str | None = None,
        history: Iterable[Message | Mapping[str, Any]] = (),
        meta: Mapping[str, Any] | None = None,
        deps: Any = _NO_DEPS,
        limits: Limits | None = None,
        **unknown: object,
    ) -> Runner:
        _refuse(unknown, RunOptions)
        message, earlier = as_user(task), conversation(history) if history else ()
        start = Started(message, self.name, {}, history=earlier or (), meta=_storable(meta))
        return self._runner(_run_id(id), (), deps, limits, start=start)

    def _resumer(
        self,
        run: Run[Any] | str,
        approve: str | Iterable[str] = (),
        deny: str | Iterable[str] | Mapping[str, str] = (),
        edit: Mapping[str, Mapping[str, Any]] | None = None,
        results: Mapping[str, Any] | None = None,
        by: str | None = None,
        say: Task | None = None,
        afresh: bool = False,
        deps: Any = _NO_DEPS,
        limits: Limits | None = None,
        **unknown: object,
    ) -> Runner:
        _refuse(unknown, ResumeOptions)
        if not isinstance(run, Run):
            self._needs_journal()
        return self._runner(
            run.id if isinstance(run, Run) else _run_id(run or ""),
            run.events if isinstance(run, Run) else (),
            deps,
            limits,
            run._budget if isinstance(run, Run) else None,
            run._unread if isinstance(run, Run) else (),
            decisions=decisions(approve, deny, edit, results, by),
            by=None if by is None else clean(str(by)),
            say=None if say is None else as_user(say),
            afresh=afresh,
        )

    def _forker(
        self,
        run: Run[Any],
        step: int,
        say: Task | None = None,
        id: str | None = None,
        meta: Mapping[str, Any] | None = None,
        deps: Any = _NO_DEPS,
        limits: Limits | None = None,
        **unknown: object,
    ) -> Runner:
        _refuse(unknown, ForkOptions)
        first, *rest = through_step(run.id, run.events, step)
        seed = [first if meta is None else msgspec.structs.replace(first, meta=_storable(meta)), *rest]
        message = None if say is None else as_user(say)
        return self._runner(_run_id(id), seed, deps, limits, run._budget, say=message, forked_from=run.id)

    def _runner(
        self,
        id: str,
        seed: Sequence[Stored],
        deps: Any,
        limits: Limits | None,
        budget: Ledger | None = None,
        unread: Sequence[Said] = (),
        **wishes: Any,
    ) -> Runner:
        carried = budget and budget.stored
        budget = budget_of(_checked(limits), budget or self.limits.budget)
        wanted = RunInput(
            limits=DEFAULTS | named(self.limits),
            overrides=named(limits),
            shares_budget=bool(budget),
            budget=as_recorded(budget, self.journal),
            budget_from="caller" if names_budget(limits) else "run" if carried else "agent",
            deps=None if deps is _NO_DEPS else deps is not None,
            filtered=any(each.filters["input"] for each in self._spec.peers.values()),
            **wishes,
        )
        return Runner(
            agent=self._spec,
            store=self.journal,
            id=id,
            input=wanted,
            inbox=Inbox(id, unread),
            seed=seed,
            deps=None if deps is _NO_DEPS else deps,
            trees=self._trees,
            budget=budget,
            open_budget=partial(reopened, self.journal, budget),
        )

    def _needs_journal(self) -> Journal:
        if self.journal is None:
            raise ConfigError(
                "This agent has no journal to find a run in. Pass the Run itself, or set journal=."
            )
        return self.journal


def _opened(given: Any, module: str, kind: str) -> Any:
    """A journal or memory from its path or URL, imported only then."""
    if given is True:
        raise ConfigError(
            f"{kind.lower()} takes a path, a URL or a {kind}, as in {kind.lower()}='{kind.lower()}.db'."
        )
    if not isinstance(given, str | os.PathLike):
        return given or None
    return getattr(importlib.import_module(module), kind)(given)


def _refuse(unknown: Mapping[str, object], options: type) -> None:
    """Python's own error would name a private method, and none of the options."""
    for name in unknown:
        if name in (*DEFAULTS, "budget"):
            raise TypeError(f"{name} is a limit. Pass limits=Limits({name}=...).")
        raise TypeError(f"There is no option {name!r} here, only {', '.join(options.__annotations__)}.")


def _checked(limits: Limits | None) -> Limits | None:
    if not isinstance(limits, Limits | None):
        raise ConfigError(f"limits must be a Limits, as in Limits(steps=10, usd=0.5), not {limits!r}.")
    return limits


def _run_id(given: str | None) -> str:
    if given is None:
        return os.urandom(6).hex()
    if not isinstance(given, str) or not 0 < len(given) <= 200 or not given.isprintable():
        raise ConfigError(f"A run's id is a string of 1 to 200 printable characters, not {given!r}.")
    return given


def _storable(meta: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return storable(msgspec.json.decode(msgspec.json.encode(dict(meta)))) if meta else {}
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"meta holds only what JSON can, up to {MAX_NESTING} levels deep: {error}"
        ) from None
