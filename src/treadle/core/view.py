"""The conversation, and the shorter form of it that the model sees."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from treadle.core.events import Compacted, encode
from treadle.core.messages import Assistant, Message, ToolSpec, User
from treadle.core.text import byte_length

_FRAME = 48  # Bytes of role, id and punctuation around each message and call.
_IMAGE = 6_000  # Bytes of text that take about as many tokens as a picture.


def weight(message: Message) -> int:
    """About how many bytes a message adds to a request."""
    size = _FRAME + byte_length(message.text)
    if message.role != "assistant":
        return size + _IMAGE * (len(message.images) + len(message.files))
    for call in message.tool_calls:
        size += len(encode(call)) + 2 * _FRAME
    return size + (byte_length(message.reasoning) if message.native else 0)


def weight_of_tools(tools: Sequence[ToolSpec]) -> int:
    return len(encode(tools))


class Conversation:
    """`messages` is everything. `view` is the task, a summary of what came before `start`, and the rest."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.view: list[Message] = []
        self.weight = 0  # Of the view.
        self.start = 0
        self.pinned: list[int] = []  # The positions of the task, and of what the user added to it.
        self.shown: dict[int, Message] = {}  # By position: the messages that the view has in another form.
        self._head: list[Message] = []  # What the view has in the place of the messages before `start`.

    def extend(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self.messages.append(message)
            self.view.append(message)
            self.weight += weight(message)

    def compact(self, event: Compacted) -> None:
        changed = min(event.shown, default=0) if self.shown else 0  # The first time, a tool is added too.
        for position, text in event.shown.items():
            self.shown[position] = replace(self.messages[position], text=text, images=[], files=[])
        if event.start is not None:
            self.start, changed = event.start, 0
            self._head = [self.messages[position] for position in self.pinned if position < self.start]
            self._head += [User(event.summary)] * bool(event.summary)
        for position in range(max(changed, self.start), len(self.messages)):
            # A provider may bind its signed reasoning to everything that came before it.
            if isinstance(message := self.messages[position], Assistant) and message.native:
                self.shown[position] = replace(message, native=None)
        rest = [self.shown.get(at) or self.messages[at] for at in range(self.start, len(self.messages))]
        self.view = self._head + rest
        self.weight = sum(map(weight, self.view))
