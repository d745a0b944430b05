"""Getting one reply out of an agent's models, with retries and fallback."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack

from treadle.core.errors import ModelError
from treadle.core.messages import Reply, Request, User
from treadle.engine.attempt import attempt
from treadle.engine.scope import AgentScope
from treadle.ports import Provider

BACKOFF, LONGEST_BACKOFF = 0.5, 30.0
MAX_ADJUSTMENTS = 16


async def consult(scope: AgentScope, request: Request) -> Reply:
    """Try each model in order, and then again whichever has waited long enough."""
    models, asked = scope.agent.models, request
    ready = dict.fromkeys(models, 0.0)  # When each may be tried, on the monotonic clock.
    failures: dict[Provider, list[ModelError]] = {}
    while ready:
        model = min(ready, key=ready.__getitem__) if failures else models[0]
        if ready[model]:
            await asyncio.sleep(ready[model] - time.monotonic())
        try:
            if id(model) not in scope.run.entered:  # Here, so that it fails or hangs as an attempt does.
                await scope.run.enter(model)
            return await (_queued if model.slots else attempt)(scope, model, asked)
        except ModelError as error:
            failures.setdefault(model, []).append(error)
            if (wait := _wait(scope, model, request, failures[model])) is None:
                del ready[model]
            else:
                ready[model] = wait and time.monotonic() + wait  # An adjusted attempt precedes any fallback.
            if error.feedback:
                asked = request.replace(messages=[*request.messages, User(error.feedback)])
        # The view is cut to fit the first model, or a fallback once there is no other to try.
        latest = [errors[-1] for errors in failures.values()]
        overflows = [each for each in latest if each.kind == "overflow" and not each.adjusted]
        if overflows and len(failures) in (1, len(set(models))):
            raise overflows[0]
    *earlier, last = latest
    if earlier:
        last.args = ("; then ".join(map(str, latest)),)
        last.retryable = any(each.retryable for each in latest)
    raise last


def _wait(scope: AgentScope, model: Provider, request: Request, errors: Sequence[ModelError]) -> float | None:
    """The seconds until a model's next attempt, or `None` if it gets no more."""
    error, asked_for = errors[-1], errors[-1].retry_after or 0
    if error.adjusted and len(errors) <= MAX_ADJUSTMENTS:
        return 0
    errors = [each for each in errors[:-1] if not each.adjusted] + [error]
    retries = min(model.retries, 1) if request.purpose == "summary" else model.retries
    if not error.retryable or len(errors) > retries or asked_for > scope.due - scope.clock.now():
        return None
    backoff = min(BACKOFF * 2.0 ** min(len(errors) - 1, 30), LONGEST_BACKOFF) * random.uniform(0.5, 1)
    return max(backoff, asked_for + backoff / 4)


async def _queued(scope: AgentScope, model: Provider, request: Request) -> Reply:
    async with AsyncExitStack() as stack:
        await scope.clock.queued(stack.enter_async_context(model.slots))  # type: ignore[arg-type]
        return await attempt(scope, model, request)
