"""What can happen in a run. The log of these events is the run; all else is derived from it.

This is also the stored format. A field may be added with a default; any other change needs a new
`FORMAT` and a step in `journals/formats.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr

from treadle.core.messages import Message, Outcome, Reply, ToolCall, ToolResult, ToolSpec, User
from treadle.core.usage import Usage

FORMAT = 2

Path = tuple[str, ...]
Numbers = dict[str, int | float | None]
"""Limits by name: `steps`, `seconds`, `tokens` and `usd`."""
Status = Literal["done", "limit", "paused", "failed", "cancelled", "running"]
Period = Literal["hour", "day", "month"]


class StoredBudget(Struct, frozen=True, omit_defaults=True):
    """A stored `Budget`, as a run records it.

    `journal` is a path, or a URL with no user or password; `None` is the run's own. With `override`, the
    caller named the budget, and not the agent.
    """

    key: str
    per: Period | None = None
    usd: float | None = None
    tokens: float | None = None
    journal: str | None = None
    override: bool = False


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    """The base of all events.

    `seq` counts from 1 through the whole log. `path` is empty for the run's own agent, and has one
    `name:call id` for each level of sub-agent. `parent` is the id of the call inside which the event
    happened, if there is one. `at` is Unix time, and `elapsed` is the time that has counted against
    `seconds`.
    """

    seq: int = 0
    path: Path = ()
    parent: str | None = None
    at: float = 0.0
    elapsed: float = 0.0

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    def to_json(self) -> str:
        """One line of JSON that always has `type`, `seq`, `path` and any `outcome`, and no other default."""
        always = {name: getattr(self, name) for name in ("seq", "path", "outcome") if hasattr(self, name)}
        return msgspec.json.encode(always | msgspec.to_builtins(self)).decode()


class Started(Event, frozen=True, tag="started"):
    """An agent took up a task. `limits` are those in force; `overrides` are those that the caller named.

    `deps` says whether the caller passed any, and `format` which version wrote the events from here on.
    If the agent filters its input, `task` is what passed and `fingerprint` is two bytes of a hash of what was
    given. `blocked` is as for `Said`. With `waiting`, the task waits in the journal, and comes as a `Said`.
    """

    task: User
    agent: str
    limits: Numbers
    overrides: Numbers = {}
    history: Sequence[Message] = ()
    meta: dict[str, Any] = {}
    deps: bool = False
    format: int = 1
    fingerprint: str = ""
    blocked: str | None = None
    waiting: bool = False
    budget: StoredBudget | None = None


class Resumed(Event, frozen=True, tag="resumed"):
    """A process took the run up again. With `afresh`, the limits count from here.

    With `waiting`, it goes on with a message that waits in the journal.
    """

    limits: Numbers
    overrides: Numbers = {}
    afresh: bool = False
    forked_from: str | None = None
    deps: bool = False
    format: int = 1
    waiting: bool = False
    budget: StoredBudget | None = None


class Said(Event, frozen=True, tag="said"):
    """A message for the model. `by` is `"user"`, or names the hook or the part of the loop that spoke.

    A message that waited in the journal for the run has the `id` that it had there. If a filter withheld
    the message, a notice stands in its place, and `blocked` is the answer to it.
    """

    message: User
    by: str
    id: str | None = None
    blocked: str | None = None


class HandedOff(Event, frozen=True, tag="handed_off"):
    """The call `call_id` passed the conversation to another agent, which takes over after this step."""

    agent: str
    call_id: str


class Requested(Event, frozen=True, tag="requested"):
    """An attempt is about to go to a model. `reserved` counts as spent until the attempt is settled.

    The messages are the agent's view, unless `digest` gives the fingerprint of others. `instructions`,
    `tools` and the model's `window` are set when they differ from the last step's. `size` is the request's
    bytes, under a ceiling. With `short_view`, the messages were cut to about so many bytes to save money.
    `max_tokens` is the output limit, if the loop set one. `server` is the model's `host:port`, and is set
    when it changes.
    """

    model: str
    purpose: str = "step"
    reserved: Usage | None = None
    size: int = 0
    instructions: str | None = None
    tools: Sequence[ToolSpec] | None = None
    digest: str | None = None
    window: int | None = None
    short_view: int | None = None
    max_tokens: int | None = None
    server: str | None = None


class Replied(Event, frozen=True, tag="replied"):
    """A step's reply. It settles the attempt whose `seq` is `request`; 0 means that a hook made it."""

    reply: Reply
    request: int = 0


class Consulted(Event, frozen=True, tag="consulted"):
    """A reply that was paid for but is no step: a hook asked for it, or replaced it."""

    reply: Reply
    request: int


class AttemptFailed(Event, frozen=True, tag="attempt_failed"):
    """An attempt brought no usable reply. A reader of the stream discards its deltas."""

    request: int
    kind: str
    error: str
    charged: Usage | None = None
    adjusted: bool = False  # The next attempt differs, as `error` says.


class CallRequested(Event, frozen=True, tag="call_requested"):
    """The call `parent` made an inner call, as a script does. Its result goes there, and not to the model."""

    call: ToolCall


class CallStarted(Event, frozen=True, tag="call_started"):
    """A tool is about to run. `arguments` is set if a hook changed them."""

    call_id: str
    name: str
    arguments: dict[str, Any] | None = None


class CallEnded(Event, frozen=True, tag="call_ended"):
    """A call got its one result. `outcome` is always that of the result."""

    result: ToolResult
    outcome: Outcome = "returned"

    def __post_init__(self) -> None:
        force_setattr(self, "outcome", self.result.outcome)


class ApprovalRequested(Event, frozen=True, tag="approval_requested"):
    """A call waits for the caller, who must give what it `needs`.

    With `again`, it started once before and its outcome is unknown. `parameters` is the tool's schema, for
    an inner call: no request has it.
    """

    call: ToolCall
    again: bool = False
    needs: Literal["approval", "result"] = "approval"
    parameters: dict[str, Any] | None = None


class CallDeferred(Event, frozen=True, tag="call_deferred"):
    """A call waits for an approval elsewhere: inside it, or of an earlier exclusive call."""

    call_id: str


class Decided(Event, frozen=True, tag="decided"):
    """A person approved or denied a call.

    `arguments` take the place of the model's, and `result` is that of a tool which the caller ran.
    """

    call_id: str
    approved: bool
    reason: str = ""
    by: str | None = None
    arguments: dict[str, Any] | None = None
    result: ToolResult | None = None


class Limited(Event, frozen=True, tag="limited"):
    """The agent must stop. `prompt` asks for the closing turn; without one there is none.

    `detail` gives the figures, for people. `needed` is the dollars or tokens, whichever `reason` names, that
    the next step could have cost. `budget` is the key of the `Budget` that could not pay them, or empty for
    one in memory.
    """

    reason: str
    prompt: str | None = None
    detail: str = ""
    needed: float = 0.0
    budget: str | None = None


class Compacted(Event, frozen=True, tag="compacted"):
    """The model's view got shorter. Numbers are positions in the whole conversation.

    `shown` replaces the text of results. With `start`, the messages before it give way to `summary`,
    except for the task. `notes` is the part of the summary that a model wrote.
    """

    text: str
    shown: dict[int, str] = {}
    start: int | None = None
    summary: str = ""
    notes: str = ""


class Checked(Event, frozen=True, tag="checked"):
    """An answer was verified, or `complaint` says why not."""

    passed: bool
    complaint: str = ""


class PlanItem(Struct, frozen=True, omit_defaults=True):
    """One task of a plan. It starts when the items that it `needs` are done."""

    id: str
    task: str
    needs: Sequence[str] = ()
    state: Literal["pending", "running", "done", "failed"] = "pending"
    result: str = ""


class Planned(Event, frozen=True, tag="planned"):
    """The plan as it now stands."""

    items: Sequence[PlanItem]


class Noted(Event, frozen=True, tag="noted"):
    """A hook's own record: `text` is for people, and `data` is for the hook.

    A hook that reads its notes back can sign them with `by`, so as not to take another's for its own.
    """

    name: str
    text: str = ""
    data: dict[str, Any] = {}
    by: str = ""


class Ended(Event, frozen=True, tag="ended"):
    """The agent stopped, for good or until it is resumed.

    `output` says whether `text` is the answer itself, its JSON, or only an account of the work so far.
    """

    status: Status
    reason: str | None = None
    text: str = ""
    output: Literal["text", "json"] | None = None
    error: str | None = None


class TextDelta(Event, frozen=True, tag="text_delta"):
    """A piece of a reply's text. Deltas are streamed and never stored; `seq` is their attempt's."""

    text: str


class ReasoningDelta(Event, frozen=True, tag="reasoning_delta"):
    """A piece of a reply's reasoning."""

    text: str


Delta = TextDelta | ReasoningDelta
Stored = (
    Started
    | Resumed
    | Said
    | HandedOff
    | Requested
    | Replied
    | Consulted
    | AttemptFailed
    | CallRequested
    | CallStarted
    | CallEnded
    | ApprovalRequested
    | CallDeferred
    | Decided
    | Limited
    | Compacted
    | Checked
    | Planned
    | Noted
    | Ended
)


encode = msgspec.json.Encoder().encode


@cache
def _decoder() -> msgspec.json.Decoder[Stored]:
    return msgspec.json.Decoder(Stored)  # Slow to build, and most runs need none.


def decode(data: bytes | str) -> Stored:
    """The event that `encode` or `to_json` wrote. Raises `msgspec.DecodeError` for anything else."""
    return _decoder().decode(data)
