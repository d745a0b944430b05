"""Tool calls from the pieces in which a Chat Completions stream brings them. Servers cut them differently."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby, pairwise
from typing import Any

import msgspec
from msgspec import Struct

from treadle.core.messages import ToolCall
from treadle.providers.call_formats import raw_decode

Offered = Callable[[str], bool]


class CallPieces(Struct):
    """One call so far. Neither list holds an empty piece."""

    id: Any
    names: list[str] = []
    arguments: list[str] = []
    extra: dict[str, Any] | None = None

    @classmethod
    def of(cls, call: dict[str, Any]) -> CallPieces:
        """From an item of `tool_calls`: a whole call, or a piece of one."""
        function = call.get("function") or {}
        name, arguments = function.get("name"), function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else msgspec.json.encode(arguments).decode()
        names, texts = [str(name)] if name else [], [arguments] if arguments else []
        return cls(call.get("id"), names, texts, call.get("extra_content"))

    def extend(self, piece: CallPieces) -> None:
        self.id, self.extra = self.id or piece.id, piece.extra or self.extra
        self.names += piece.names
        self.arguments += piece.arguments

    def precedes(self, index: Any, piece: CallPieces, offered: Offered) -> bool:
        """Whether a piece in this call's place begins another: some servers number every call 0, or none."""
        if not (piece.names and self.names):
            return False
        id, name, arguments = piece.id, piece.names[0], "".join(piece.arguments)
        if id and self.id and (id != self.id or index is not None):
            return bool(id != self.id)
        if name != self.names[-1] and offered(name) and offered(known := self.name(offered)):
            return not (offered(known + name) or (name.startswith(known) and not self.arguments))
        if not (self.arguments and arguments.startswith("{")) or offered(self.name(offered) + name):
            return False
        if index is not None and name == self.names[-1]:  # The same arguments again, or a placeholder.
            if arguments == "{}" or arguments.startswith(self.arguments[-1]):
                return False
            if self.joined() in ("{}", "null", arguments):
                return False
        return _is_object(self.joined())

    def name(self, offered: Offered) -> str:
        """The name, which may have come in parts, again in every piece, or a little longer each time."""
        if len(self.names) < 2:
            return "".join(self.names)
        parts = [name for name, _ in groupby(self.names)]
        grown = all(later.startswith(earlier) for earlier, later in pairwise(parts))
        readings = [parts[-1]] * grown + ["".join(parts), "".join(self.names), parts[0]]
        return next(filter(offered, readings), readings[0])

    def call(self, offered: Offered) -> ToolCall:
        id, name = str(self.id or ""), self.name(offered)
        call = ToolCall.parse(id, name, "".join(self.arguments))
        return call if call.malformed is None else ToolCall.parse(id, name, self.joined())

    def joined(self) -> str:
        """The arguments. A server may open with `{}` or `null`, or send them whole more than once."""
        if len(self.arguments) > 1 and self.arguments[0] == "null":
            del self.arguments[0]
        if _is_object(text := "".join(self.arguments)):
            return text
        *earlier, last = [piece for piece in self.arguments if piece != "{}"] or ["{}"]
        grown = all(_repeats(piece, last) for piece in earlier) or _repeats("".join(earlier), last)
        return last if grown and _is_object(last) else _last_object(text)


def _is_object(text: str) -> bool:
    return ToolCall.parse("", "", text).malformed is None


def _repeats(earlier: str, later: str) -> bool:
    """Whether `later` says all that `earlier` does, which may have been closed to make it valid."""
    return later.startswith(earlier.rstrip('"]} \n'))


def _last_object(text: str) -> str:
    """The last of several objects in a row, if it has all that the others do. Otherwise all of `text`."""
    at, best = 0, "{}"
    kept: dict[str, Any] = {}
    try:
        while at < len(text):
            if text[at].isspace():
                at += 1
                continue
            value, end = raw_decode(text, at)
            if not isinstance(value, dict) or (value and not kept.items() <= value.items()):
                return text
            if value:
                best, kept = text[at:end], value
            at = end
    except (ValueError, RecursionError):
        return text
    return best
