"""What a caller asks of a run, and the events with which a process therefore starts or resumes it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from treadle.core import events as ev
from treadle.core import wording
from treadle.core.errors import ConfigError
from treadle.core.messages import User
from treadle.core.state import BLOCKED, USER, State, Tree
from treadle.core.text import clip

_WAITS_FOR = {"result": "its result: pass results=", "approval": "approval: pass approve= or edit="}


class RunInput(Struct, frozen=True, kw_only=True):
    """`start` begins the run if it is new. `limits` are the agent's own, and `overrides` the caller's.

    `deps` says whether the caller passed any, and is `None` if it did not mention them. `filtered` says
    that the agent filters its input. With `only_running`, a run that has stopped is left as it is.
    `budget` is the stored budget of the agent, the caller or the `Run` object, as `budget_from` says.
    """

    limits: ev.Numbers
    overrides: ev.Numbers
    shares_budget: bool = False
    budget: ev.StoredBudget | None = None
    budget_from: Literal["agent", "caller", "run"] = "agent"
    deps: bool | None = None
    start: ev.Started | None = None
    decisions: Sequence[ev.Decided] = ()
    by: str | None = None
    say: User | None = None
    afresh: bool = False
    forked_from: str | None = None
    filtered: bool = False
    only_running: bool = False

    def events(self, id: str, tree: Tree) -> list[ev.Stored]:
        """The first events to record. An empty list means that there is nothing to do."""
        state, start, overrides = tree.root, self.start, tree.root.overrides | self.overrides
        terms: dict[str, Any] = {"limits": self.limits | overrides, "overrides": overrides}
        terms |= {"deps": bool(self.deps), "budget": self._budget(state.budget), "format": ev.FORMAT}
        if self.only_running and state.status != "running":
            return []
        if start and not tree.events:
            fingerprint = _fingerprint(id, start.task) if self.filtered else ""
            return [replace(start, fingerprint=fingerprint, **terms)]
        broke_off = state.status in ("failed", "cancelled")
        if start and isinstance(first := tree.events[0], ev.Started):
            _require_same_task(id, first, start.task)
            if first.blocked and broke_off and not state.conversation.messages[2:]:
                # The task was withheld only because its check did not end.
                return replace(self, start=None, say=start.task, afresh=True).events(id, tree)
        decisions, goes_on = self._decisions(id, tree), self._goes_on(state, terms["limits"])
        if not (self.say or decisions or goes_on or self.forked_from or broke_off or not state.ended):
            return []
        blocked = bool(state.limited and state.limited.reason == BLOCKED)
        afresh = self.say is not None and (self.afresh or state.status == "done" or blocked)
        resumed = ev.Resumed(afresh=afresh, forked_from=self.forked_from, **terms)
        events: list[ev.Stored] = [resumed, *decisions]
        for seq, lost in state.attempts.items():
            events += [ev.AttemptFailed(seq, "interrupted", wording.LOST, lost.reserved, path=lost.path)]
        if self.say:
            if state.status != "paused" and not decisions:
                events += wording.cut_short(state.open_calls)
            events.append(ev.Said(self.say, USER))
        elif goes_on:
            events.append(ev.Said(User(wording.GO_ON), "resume"))
        return events

    def _budget(self, recorded: ev.StoredBudget | None) -> ev.StoredBudget | None:
        """A run keeps its stored budget until the caller names another. The agent may change its limits."""
        given = self.budget
        if self.budget_from != "agent":
            override = self.budget_from == "caller" or bool(recorded and recorded.override)
            return given and replace(given, override=override)
        same = given and recorded and replace(given, usd=recorded.usd, tokens=recorded.tokens) == recorded
        return given if same or recorded is None else recorded

    def _goes_on(self, state: State, limits: ev.Numbers) -> bool:
        """Whether a run that reached a limit has room again."""
        reason = state.limited.reason if state.limited else None
        if reason is None or reason == BLOCKED or state.spending.steps >= (limits["steps"] or 0):
            return False
        if reason in limits:
            old, new = state.limits.get(reason), limits[reason]
            raised = old is not None and (new is None or new > old)
            has_budget = old is None or self.shares_budget or bool(state.budget)
            return raised or (reason in ("tokens", "usd") and has_budget and not self.start)
        return state.status == "limit" and not self.start

    def _decisions(self, id: str, tree: Tree) -> list[ev.Decided]:
        pending = {asked.call.id: asked for asked in tree.root.pending()}
        wishes = {each.call_id: each for each in self.decisions}
        made = {each.call_id: each for each in tree.events if isinstance(each, ev.Decided)} if wishes else {}
        for call_id, wish in wishes.items():
            asked, before = pending.get(call_id), made.get(call_id)
            if asked and (not wish.approved or bool(wish.result) == (asked.needs == "result")):
                continue
            if before and _substance(before) == _substance(wish):  # Saying the same twice is harmless.
                pending.pop(call_id, None)
                continue
            call = f"The call {call_id!r} of run {id}"
            if asked:
                raise ConfigError(f"{call} waits for {_WAITS_FOR[asked.needs]}, or deny it.")
            how = "differently" if before and before.approved == wish.approved else "the other way"
            why = f"was decided {how} already" if before else "is not pending"
            raise ConfigError(f"{call} {why}. Pending: {sorted(pending) or 'none'}.")
        unnamed = ev.Decided("", False, wording.SAID_INSTEAD, self.by) if self.say else None
        return [
            replace(decision, call_id=call_id, path=asked.path, parent=asked.parent)
            for call_id, asked in pending.items()
            if (decision := wishes.get(call_id, unnamed))
        ]


def _require_same_task(id: str, first: ev.Started, task: User) -> None:
    if first.fingerprint != _fingerprint(id, task) if first.fingerprint else first.task != task:
        raise ConfigError(
            f"Run {id} exists with another task ({clip(first.task.text, 60)!r}). "
            "Use a new id, or resume(id, say=...) to go on with that run."
        )


def _substance(decided: ev.Decided) -> object:
    return decided.approved, decided.arguments, decided.result


def _fingerprint(id: str, task: User) -> str:
    """Enough to notice another task under the same id, and too little to tell what a filter took out."""
    return hashlib.sha256(ev.encode([id, task])).hexdigest()[:4]
