"""What an open model leaves in its text when the server does not parse it: thinking, and tool calls."""

from __future__ import annotations

from functools import lru_cache

from treadle.core.messages import Request, StopReason, ToolCall
from treadle.lazy import regex
from treadle.providers.text_calls import TextCalls, offered_name
from treadle.providers.thinking import ThinkSplitter, split

_CLOSED = regex(r"claude|gemini|(^|[/:])(gpt-\d|o\d|chatgpt)")


@lru_cache(maxsize=256)
def may_write_markup(model: str) -> bool:
    """Whether a model of this name may be an open one. The others run only at their makers' services."""
    return not _CLOSED.search(model)


class Markup:
    """Takes the markup out of one reply: in `feed` while it streams, and in `settle` once it is whole."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._splitter: ThinkSplitter | None = None
        self._gate: TextCalls | None = None
        self._shown: list[str] = []

    def feed(self, piece: str, reasoned: bool, last: bool = False) -> tuple[str, str]:
        """The thinking and the text that can be shown now. If `reasoned`, the server parses thinking."""
        if (splitter := self._splitter) is None:
            splitter = self._splitter = ThinkSplitter(unopened=not reasoned)
        restarts = splitter.restarts
        thinking, text = splitter.feed(piece, last)
        if splitter.restarts != restarts:
            self._gate, self._shown = None, []
        if text and self._request.tools:
            self._gate = self._gate or TextCalls(self._request)
            text = self._gate.feed(text)
        self._shown.append(text)
        return thinking, text

    def settle(
        self, text: str, calls: list[ToolCall], stop: StopReason, reasoned: bool
    ) -> tuple[str, str, list[ToolCall]]:
        """The thinking, the text and the calls of the whole reply. `calls` are the server's own finds."""
        thinking, text = split(text, unopened=not reasoned)
        if self._request.tools and stop != "refusal":
            text, written = TextCalls(self._request).extract(text)
            if stop == "length":
                written = [call for call in written if call.malformed is None]
            calls = calls or written  # Some servers leave a copy of each call in the text.
        return thinking, text, calls

    def unshown(self, text: str) -> tuple[str, str]:
        """The thinking, and the part of the settled `text`, that `feed` has held back."""
        thinking, more = self.feed("", reasoned=False, last=True)
        shown = "".join(self._shown).removesuffix(more)
        return thinking, text[len(shown) :] if text.startswith(shown) else ""

    def renamed(self, call: ToolCall) -> ToolCall:
        return call.replace(name=offered_name(call.name, {spec.name for spec in self._request.tools}))
