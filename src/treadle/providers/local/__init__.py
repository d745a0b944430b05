"""`local`: a small open model that runs in this process, with no key and no server."""

import asyncio
import threading
from contextlib import suppress
from typing import Any, Self

from treadle.core.errors import ConfigError, ModelError
from treadle.core.events import TextDelta
from treadle.core.messages import Reply, Request, User
from treadle.core.text import byte_length
from treadle.ports import Emit, Provider
from treadle.ports.price import Price
from treadle.providers.attachments import documents_as_text
from treadle.providers.local import grammar, prompt, runner
from treadle.runtime.slots import Slots
from treadle.runtime.threads import in_thread

__all__ = ["LocalModel"]

DEFAULT = "HuggingFaceTB/SmolLM3-3B"
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty")


class LocalModel(Provider):
    """A chat model from the Hugging Face hub or a folder, run on the CPU.

    The first use downloads it, and each process loads it once.

    Args:
        source: A hub id or a folder. By default, SmolLM3-3B.
        context_window: A smaller window than the model's own, which is known once it is loaded.
        price: What to count as its cost. By default nothing.
        force_tool: Whether the first reply of a conversation must call a tool, if there are any. Left to
            choose, a small model guesses. Turn it off for small talk.
        max_tokens: The longest reply.
        settings: `temperature` (0 by default), `top_p`, `top_k`, `min_p`, `frequency_penalty` and
            `presence_penalty`.
    """

    slots = Slots(1)  # One for all local models, since they share the processor.
    timed_entry = False
    max_tokens: int

    def __init__(
        self,
        source: str | None = None,
        *,
        context_window: int | None = None,
        price: Price | None = None,
        force_tool: bool = True,
        max_tokens: int = 1024,
        **settings: Any,
    ) -> None:
        for name, value in settings.items():
            if name not in SAMPLING:
                known = ", ".join(("context_window", "price", "force_tool", "max_tokens", *SAMPLING))
                raise ConfigError(f"A local model has no setting {name!r}. It takes {known}.")
            if not isinstance(value, int if name == "top_k" else int | float):
                raise ConfigError(f"{name} must be a number, not {value!r}.")
        for name, value in ("max_tokens", max_tokens), ("context_window", context_window):
            if value is not None and (not isinstance(value, int) or value < 1):
                raise ConfigError(f"{name} must be a whole number of 1 or more, not {value!r}.")
        self.name = f"local:{source}" if source else "local"
        self.max_tokens = max_tokens or 1024
        self._source = source or DEFAULT
        self._window = context_window
        self._price = price or Price(0, 0)
        self._force_tool = force_tool
        self._sampling = {"temperature": 0} | settings
        self._runner: runner.Runner | None = None

    @property
    def price(self) -> Price:
        return self._price

    @property
    def context_window(self) -> int | None:
        if self._runner is None:
            return self._window
        return min(self._runner.window, self._window or self._runner.window)

    async def measure_async(self, request: Request) -> int:
        if any(getattr(message, "files", ()) for message in request.messages):
            return await in_thread(self.measure, request)
        return self.measure(request)

    def measure(self, request: Request) -> int:
        request = documents_as_text(request, self.context_window)
        return sum(byte_length(text) + runner.TURN_TOKENS for _, text in prompt.turns(request)) + 64

    async def __aenter__(self) -> Self:
        await self._loaded()
        return self

    async def reply(self, request: Request, emit: Emit | None = None) -> Reply:
        if not request.messages:
            raise ModelError("The request has no messages.", "bad_request")
        if any(isinstance(message, User) and message.images for message in request.messages):
            raise ModelError(f"{self.name} reads text only. Use another model for images.", "bad_request")
        await self.measure_async(request)  # Reads the documents on a thread.
        request = documents_as_text(request, self.context_window)
        try:
            return await self._reply(request, emit, exact=True)
        except runner.GrammarRejected:
            return await self._reply(request, emit, exact=False)

    async def _reply(self, request: Request, emit: Emit | None, *, exact: bool) -> Reply:
        model = await self._loaded()
        loop, stop = asyncio.get_running_loop(), threading.Event()
        shown = 0

        def show(written: str) -> None:
            nonlocal shown
            if emit and not stop.is_set() and (news := grammar.answer(request, written)[shown:]):
                shown += len(news)
                emit(TextDelta(news))

        def on_text(written: str) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(show, written)

        try:
            written, usage, cut = await in_thread(
                model.write,
                prompt.turns(request),
                grammar.grammar(request, force_tool=self._force_tool, exact=exact),
                window=self.context_window,
                max_tokens=request.max_tokens or self.max_tokens,
                sampling=self._sampling,
                on_text=on_text,
                stop=stop,
            )
        finally:
            stop.set()
        return grammar.parse(request, written, cut=cut).replace(usage=usage)

    async def _loaded(self) -> runner.Runner:
        if self._runner is None:
            self._runner = await in_thread(runner.load, self._source)
        return self._runner
