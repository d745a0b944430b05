"""What a journal must offer the engine."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from treadle.core.events import Said, Status, Stored
from treadle.core.messages import ToolCall
from treadle.core.state import Tree
from treadle.core.usage import Usage


class RunStatus(Struct, frozen=True, omit_defaults=True):
    """What a run's events add up to, stored beside them so that a list of runs need not read them.

    `pending` holds the calls that a paused run waits for, and is empty for any other status.
    """

    status: Status
    reason: str | None
    usage: Usage
    pending: list[ToolCall] = []


def status_of(tree: Tree) -> RunStatus:
    if not (ended := tree.root.ended):
        return RunStatus("running", None, tree.usage)
    pending = [asked.call for asked in tree.root.pending()] if ended.status == "paused" else []
    return RunStatus(ended.status, ended.reason, tree.usage, pending)


class Lease(Protocol):
    """The right to extend one run's log.

    `events` are those that were stored when the lease was taken, and whose `seq` is above `after`.
    """

    after: int
    events: Sequence[Stored]

    async def append(self, events: Sequence[Stored], status: RunStatus, *, durable: bool) -> None:
        """Store all of these events or none; if `durable`, so that they outlive a loss of power.

        The engine makes one call at a time, and never cancels one. Raises `RunBusy` if the run has
        another owner by now, and `JournalError` if the events could not be stored.
        """

    def append_now(self, events: Sequence[Stored], status: RunStatus, *, durable: bool) -> bool:
        """`append`, if it can be done without waiting. Never raises: after False, `append` the events."""

    async def messages(self, *, last: bool) -> Sequence[Said]:
        """The messages that wait for the run, oldest first. `append` removes each whose event it stores.

        With `last`, if there is none, the journal refuses any more until the next call or the lease's end.
        """

    def post(self, said: Said) -> None:
        """Add a message for the run, or replace the one with its `id`. Blocks until that is on disk."""

    async def release(self) -> None:
        """Give the run up. Never raises."""


class Store(Protocol):
    """A journal, as the engine sees it."""

    async def claim(
        self, run_id: str, *, create: bool, on_cancel: Callable[[], None], after: Stored | None = None
    ) -> Lease:
        """Become the run's one owner, or raise `RunBusy`; without `create`, also `RunNotFound`.

        `after` is the last event that the caller already has. If the journal holds the same event at that
        `seq`, only the later ones are read, and `Lease.after` is that `seq`. Otherwise `Lease.after` is 0,
        and the lease has the whole log.

        `on_cancel` is called, from any thread, when someone cancels the run or the lease is lost.
        A lease that is released with nothing appended leaves the run as it found it.
        """
