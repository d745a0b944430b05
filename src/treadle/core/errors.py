"""Every error that treadle raises. Each message names the cause and the next step."""

from __future__ import annotations

from typing import Literal

from treadle.core.usage import Usage

ErrorKind = Literal["overflow", "auth", "rate_limit", "server", "bad_request"]


class TreadleError(Exception):
    """The base of all errors."""


class ConfigError(TreadleError, ValueError):
    """An agent, model, tool or call is set up wrongly. Trying again unchanged will not help."""


class ToolError(TreadleError):
    """Raise this in a tool to give the model exactly this message as an error result.

    With `timed_out`, the call's outcome is `"timed_out"` instead of `"failed"`.
    """

    timed_out = False

    def __init__(self, *args: object, timed_out: bool = False) -> None:
        super().__init__(*args)
        self.timed_out = timed_out


class JournalError(TreadleError):
    """The journal cannot be read or written. What it held before is unchanged."""


class RunNotFound(JournalError, LookupError):
    """The journal has no run with this id."""


class RunBusy(TreadleError):
    """Another live process or task owns the run."""


class RunEnded(TreadleError):
    """A message came for a run that has stopped, and was not stored."""


class NoOutput(TreadleError):
    """`Run.output` was read on a run that has no answer."""


class LimitReached(TreadleError):
    """A model call cannot be paid for, or time is up. The loop turns this into the closing turn."""

    def __init__(self, reason: str, detail: str = "", needed: float = 0.0, budget: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.detail, self.needed, self.budget = reason, detail, needed, budget


class ModelError(TreadleError):
    """One attempt at a reply failed.

    Args:
        kind: What went wrong. A broken connection is `"server"`.
        status: The HTTP error status, if there was one.
        retryable: Whether another attempt may succeed. By default rate limits and server errors may.
        retry_after: Seconds that the provider asked us to wait.
        free: Whether the attempt certainly cost nothing. By default all did but a server error with no
            error status, whose outcome is unknown.
        feedback: What to tell the model on the next attempt, where its own reply was at fault.
        adjusted: The model has changed what it will send, as the message says. The next attempt is made at
            once, and does not count against `retries`.
        usage: What the provider reported for a reply that cannot be used.
    """

    def __init__(
        self,
        message: str = "",
        kind: ErrorKind = "server",
        *,
        status: int | None = None,
        request_id: str | None = None,
        retryable: bool | None = None,
        retry_after: float | None = None,
        free: bool | None = None,
        feedback: str | None = None,
        adjusted: bool = False,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        self.request_id = request_id
        self.retryable = kind in ("rate_limit", "server") if retryable is None else retryable
        self.retry_after = retry_after
        self.free = (kind != "server" or (status or 0) >= 400) if free is None else free
        self.feedback = feedback
        self.adjusted = adjusted
        self.usage = usage


def wrong_type(source: str, value: object, needed: str) -> TypeError:
    return TypeError(f"{source} returned {type(value).__name__}, where a treadle.{needed} is needed.")
