"""What a caller asks of a run, and the events with which a process therefore starts or resumes it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from treadle.core import wording
from treadle.core.errors import ConfigError
from treadle.core.events import (
    FORMAT,
    AttemptFailed,
    Decided,
    Ended,
    Numbers,
    Replied,
    Resumed,
    Said,
    Started,
    Stored,
    StoredBudget,
    encode,
)
from treadle.core.messages import User
from treadle.core.state import BLOCKED, USER, Tree
from treadle.core.text import clip


class RunInput(Struct, frozen=True, kw_only=True):
    """`start` begins the run if it is new. `limits` are the agent's own, and `overrides` the caller's.

    `deps` says whether the caller passed any, and is `None` if it did not mention them. `filtered` says
    that the agent filters its input. With `only_running`, a run that has stopped is left as it is.
    `budget` is the stored budget of the agent, the caller or the `Run` object, as `budget_from` says.
    """

    limits: Numbers
    overrides: Numbers
    shares_budget: bool = False
    budget: StoredBudget | None = None
    budget_from: Literal["agent", "caller", "run"] = "agent"
    deps: bool | None = None
    start: Started | None = None
    decisions: Sequence[Decided] = ()
    by: str | None = None
    say: User | None = None
    afresh: bool = False
    forked_from: str | None = None
    filtered: bool = False
    only_running: bool = False

    def events(self, id: str, tree: Tree) -> list[Stored]:
        """The first events to record. An empty list means that there is nothing to do."""
        overrides = tree.root.overrides | self.overrides
        limits, deps = self.limits | overrides, bool(self.deps)
        budget = self._budget(tree.root.budget)
        if self.only_running and tree.status != "running":
            return []
        if self.start and not tree.events:
            start = replace(
                self.start, fingerprint=_fingerprint(id, self.start.task) if self.filtered else ""
            )
            return [
                replace(start, limits=limits, overrides=overrides, deps=deps, format=FORMAT, budget=budget)
            ]
        if self.start and isinstance(first := tree.events[0], Started):
            task = self.start.task
            if first.fingerprint != _fingerprint(id, task) if first.fingerprint else first.task != task:
                raise ConfigError(
                    f"Run {id} exists with another task ({clip(first.task.text, 60)!r}). "
                    "Use a new id, or resume(id, say=...) to go on with that run."
                )
            if (
                first.blocked
                and tree.status in ("failed", "cancelled")
                and not tree.root.conversation.messages[2:]
            ):
                # The task was withheld only because its check did not end.
                return replace(self, start=None, say=task, afresh=True).events(id, tree)
        decisions = self._decisions(id, tree)
        goes_on = self._goes_on(tree, limits)
        if not (
            self.say
            or decisions
            or goes_on
            or self.forked_from
            or tree.status in ("running", "failed", "cancelled")
        ):
            return []
        blocked = bool(tree.root.limited and tree.root.limited.reason == BLOCKED)
        afresh = self.say is not None and (self.afresh or tree.status == "done" or blocked)
        events: list[Stored] = [
            Resumed(limits, overrides, afresh, self.forked_from, deps, FORMAT, budget=budget),
            *decisions,
        ]
        for seq, attempt in tree.root.attempts.items():
            events.append(
                AttemptFailed(seq, "interrupted", "The process ended.", attempt.reserved, path=attempt.path)
            )
        if self.say:
            if tree.status != "paused" and not decisions:
                events += wording.cut_short(tree.root.open_calls)
            events.append(Said(self.say, USER))
        elif goes_on:
            events.append(Said(User(wording.GO_ON), "resume"))
        return events

    def _budget(self, recorded: StoredBudget | None) -> StoredBudget | None:
        """A run keeps its stored budget until the caller names another. The agent may change its limits."""
        given = self.budget
        if self.budget_from != "agent":
            override = self.budget_from == "caller" or bool(recorded and recorded.override)
            return given and replace(given, override=override)
        if recorded is None or (
            given and replace(given, usd=recorded.usd, tokens=recorded.tokens) == recorded
        ):
            return given
        return recorded

    def _goes_on(self, tree: Tree, limits: Numbers) -> bool:
        """Whether a run that reached a limit has room again."""
        state = tree.root
        if (
            not state.limited
            or state.limited.reason == BLOCKED
            or state.spending.steps >= (limits["steps"] or 0)
        ):
            return False
        reason = state.limited.reason
        if reason in limits:
            old, new = state.limits.get(reason), limits[reason]
            raised = old is not None and (new is None or new > old)
            by_budget = reason in ("tokens", "usd") and (
                old is None or self.shares_budget or bool(tree.root.budget)
            )
            return raised or (by_budget and not self.start)
        return tree.status == "limit" and not self.start

    def _decisions(self, id: str, tree: Tree) -> list[Decided]:
        pending = {asked.call.id: asked for asked in tree.root.pending()}
        wishes = {each.call_id: each for each in self.decisions}
        made = {each.call_id: each for each in tree.events if isinstance(each, Decided)} if wishes else {}
        for call_id, wish in wishes.items():
            asked, before = pending.get(call_id), made.get(call_id)
            fits = asked and (not wish.approved or bool(wish.result) == (asked.needs == "result"))
            if fits:
                continue
            if before and _substance(before) == _substance(wish):  # Saying the same twice is harmless.
                pending.pop(call_id, None)
            elif asked:
                advice = (
                    "its result: pass results="
                    if asked.needs == "result"
                    else "approval: pass approve= or edit="
                )
                raise ConfigError(f"The call {call_id!r} of run {id} waits for {advice}, or deny it.")
            else:
                how = "differently" if before and before.approved == wish.approved else "the other way"
                why = f"was decided {how} already" if before else "is not pending"
                raise ConfigError(
                    f"The call {call_id!r} of run {id} {why}. Pending: {sorted(pending) or 'none'}."
                )
        unnamed = Decided("", False, "The user wrote a new message instead.", self.by) if self.say else None
        return [
            replace(decision, call_id=call_id, path=asked.path, parent=asked.parent)
            for call_id, asked in pending.items()
            if (decision := wishes.get(call_id, unnamed))
        ]


def _substance(decided: Decided) -> object:
    return decided.approved, decided.arguments, decided.result


def _fingerprint(id: str, task: User) -> str:
    """Enough to notice another task under the same id, and too little to tell what a filter took out."""
    return hashlib.sha256(encode([id, task])).hexdigest()[:4]


def through_step(id: str, events: Sequence[Stored], step: int) -> Sequence[Stored]:
    """The log up to the end of a step of the run's own agent, results included. Step 0 is the task alone."""
    tree, steps = Tree(), 0
    for count, event in enumerate(events):
        if steps == step and count and not (tree.root.calls or tree.root.awaits_message):
            done = next(
                (each for each in events[count:] if not each.path and isinstance(each, Ended | Replied)), None
            )
            answered = tree.root.draft.reply and isinstance(done, Ended) and done.status == "done"
            return events[: done.seq if answered and done else count]
        steps += isinstance(event, Replied) and not event.path and not tree.root.limited
        tree.apply(event)
    if steps != step:
        raise ConfigError(f"Run {id} has {steps} steps, so step must be from 0 to {steps}, not {step!r}.")
    return events
