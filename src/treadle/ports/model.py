"""What a model must offer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, Self

import msgspec

from treadle.core.events import Delta
from treadle.core.messages import Reply, Request
from treadle.ports.price import Price
from treadle.runtime.slots import Slots

Emit = Callable[[Delta], None]

IMAGE_TOKENS = 5_000
"""What one image is assumed to cost at most, unless the model knows better."""


class Model(Protocol):
    """Anything that can reply. Subclass `Provider` to tell the engine more."""

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        """Make one attempt, or raise `ModelError`. Passing `emit` asks for a stream of deltas."""


class Provider:
    """A model, with what the engine can use beyond its replies.

    A run enters it with `async with` before its first attempt, many at a time and from any event loop.
    With `timed_entry` false, as for weights to load, that is at the start and takes no part of `seconds`.
    """

    name: str = "model"
    address: str | None = None
    max_tokens: int | None = None
    retries: int = 4
    slots: Slots | None = None
    timed_entry: bool = True

    @property
    def price(self) -> Price | None:
        return None

    @property
    def context_window(self) -> int | None:
        return None

    @property
    def max_output_tokens(self) -> int | None:
        """The highest output limit that the model accepts, where that is known."""
        return None

    async def count_tokens(self, request: Request) -> int | None:
        """The provider's own count of the request's input, if it gives one free of charge."""
        return None

    async def measure_async(self, request: Request) -> int:
        """`measure`, for a request that is new. Override it to do slow work, such as on a PDF, elsewhere."""
        return self.measure(request)

    def measure(self, request: Request) -> int:
        """A bound on the request's input tokens: its encoded bytes, and a fixed figure for each image."""
        size = len(msgspec.json.encode([request.instructions, request.tools, request.output_schema]))
        for message in request.messages:
            if message.role != "assistant" and message.images:
                size += IMAGE_TOKENS * len(message.images)
                message = msgspec.structs.replace(message, images=())
            size += len(msgspec.json.encode(message))
        return size

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        raise NotImplementedError

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc: object) -> None:
        return None
