"""What an agent has sent its model, and what the replies tell about the size of the next request."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from treadle.core.events import AttemptFailed, Consulted, Replied, Requested
from treadle.core.messages import Reply, ToolSpec
from treadle.core.usage import Usage
from treadle.core.view import weight_of_tools


class Sample(Struct, frozen=True):
    """The input tokens that a model last reported, and the `weight` and encoded `size` of that request.

    `size` is 0 once the next request no longer begins with that one. `fewest` is the lowest count under
    the same instructions and tools, and so a bound on the tokens of those two; or 0 if there is none.
    """

    model: str
    tokens: int
    weight: int
    size: int
    fewest: int


class Sent:
    """Part of an agent's state. `Requested` holds only changes, so this adds them up."""

    def __init__(self) -> None:
        self.instructions = ""
        self.tools: Sequence[ToolSpec] = []
        self.tools_weight = len("[]")
        self._names: set[str] = set()
        self.ranks: dict[str, int] = {}  # Each tool that was ever offered, in the order that they came.
        self.window: int | None = None
        self.server: str | None = None
        self.sample: Sample | None = None
        self.short_views_save = True  # Until one is billed as if it were the whole view.
        # Until one has been seen to save, a short view reserves at least the input that a cache last missed.
        self.short_view_floor = 0
        self._caches = self._seen_to_save = False
        # The output limits that cut replies off: the last, if no whole reply came since, and the highest.
        self.last_cutoff = self.highest_cutoff = 0
        # For each attempt of the present step: the names of its tools, and the others that its reply called.
        self._attempts: dict[int, tuple[Requested, set[str]]] = {}
        self._withheld: dict[int, set[str]] = {}

    def request(self, event: Requested) -> None:
        self.window, self.server = event.window or self.window, event.server or self.server
        if event.instructions is not None or event.tools is not None:
            self._change(event)
        if event.purpose == "step":
            self._attempts[event.seq] = event, self._names

    def _change(self, event: Requested) -> None:
        if event.instructions is not None:
            self.instructions = event.instructions
        if event.tools is not None:
            self.tools, self.tools_weight = event.tools, weight_of_tools(event.tools)
            self._names = {spec.name for spec in event.tools}
            for spec in event.tools:
                self.ranks.setdefault(spec.name, len(self.ranks))
        if self.sample:
            self.sample = replace(self.sample, size=0, fewest=0)

    def prefix_changed(self) -> None:
        if self.sample:
            self.sample = replace(self.sample, size=0)

    def consulted(self, event: Consulted) -> None:
        self._withheld[event.request] = self._not_offered(event.request, event.reply)

    def failed(self, event: AttemptFailed, weight: int) -> None:
        if event.kind == "length" and event.charged:
            self._learn(event.request, event.charged, weight, cut_off=True)
        self._attempts.pop(event.request, None)

    def replied(self, event: Replied, weight: int) -> set[str]:
        """End the step, and return the tools that its reply may not call.

        A hook may call any tool. Where a hook's reply names no attempt, it may stem from any of them.
        """
        reply, withheld = event.reply, self._withheld
        if event.request:
            names = self._not_offered(event.request, reply)
        else:
            names = withheld[reply.request] if reply.request in withheld else set().union(*withheld.values())
        usage = Usage(output_tokens=reply.usage.output_tokens) if reply.estimated else reply.usage
        self._learn(event.request, usage, weight, cut_off=reply.stop_reason == "length")
        self._attempts, self._withheld = {}, {}
        return names

    def _not_offered(self, request: int, reply: Reply) -> set[str]:
        if request not in self._attempts:
            return set()
        return {call.name for call in reply.tool_calls} - self._attempts[request][1]

    def _learn(self, request: int, usage: Usage, weight: int, cut_off: bool) -> None:
        self.last_cutoff = 0
        if request not in self._attempts:
            return
        attempt, names = self._attempts[request]
        if cut_off:
            self.last_cutoff = attempt.max_tokens or usage.output_tokens
            self.highest_cutoff = max(self.highest_cutoff, self.last_cutoff)
        if attempt.short_view and attempt.reserved:
            most = attempt.reserved.input_tokens
            if self.sample and attempt.short_view < self.sample.weight / 3:
                most = min(most, self.sample.tokens)
            self.short_views_save &= usage.input_tokens <= most
            self._seen_to_save |= bool(self.sample and 0 < usage.input_tokens < self.sample.tokens)
        elif (tokens := usage.input_tokens) and names is self._names:
            last = self.sample if self.sample and self.sample.model == attempt.model else None
            fewest = min(tokens, last.fewest or tokens) if last else tokens
            self.sample = Sample(attempt.model, tokens, weight, 0 if attempt.digest else attempt.size, fewest)
        if usage.cached_tokens or self._caches:
            self._caches = True
            self.short_view_floor = 0 if self._seen_to_save else usage.input_tokens - usage.cached_tokens
