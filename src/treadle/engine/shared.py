"""What the lanes of one run have in common while a process drives it."""

from __future__ import annotations

import asyncio
import logging
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from treadle.engine.log import Log
from treadle.ports import Provider
from treadle.runtime.keys import redact
from treadle.runtime.threads import CANCEL_SECONDS


@dataclass
class Shared:
    log: Log
    deps: Any
    stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    exclusive: asyncio.Lock = field(default_factory=asyncio.Lock)
    entered: set[int] = field(default_factory=set)

    async def enter(self, model: Provider) -> None:
        """Enter a model, which stays open until the run ends."""
        with nullcontext() if model.timed_entry else self.log.clock.queued():
            await model.__aenter__()
        self.stack.push_async_exit(partial(_leave, model))
        self.entered.add(id(model))


async def _leave(model: Provider, *exc: object) -> None:
    """The run has ended, and its caller must get it whatever the model does."""
    try:
        async with asyncio.timeout(CANCEL_SECONDS):
            await model.__aexit__(*exc)
    except Exception as error:
        cause = redact(repr(error))
        logging.getLogger("treadle").warning("The model %s did not close: %s", model.name, cause)
