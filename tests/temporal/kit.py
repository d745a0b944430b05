import asyncio
import inspect

from treadle.testing import Script


def by_step(*turns, **options):
    """A model that picks its turn by the conversation's length, so that any worker can take any run."""

    def turn(request):
        chosen = turns[min(sum(message.role == "assistant" for message in request.messages), len(turns) - 1)]
        return chosen(request) if callable(chosen) else chosen

    return Script(iter(lambda: turn, None), **options)


def echo(request):
    return request.messages[-1].text


async def until(condition):
    async with asyncio.timeout(90):
        while not (await found if inspect.isawaitable(found := condition()) else found):
            await asyncio.sleep(0.05)


def kinds(history):
    """The type of each event in a workflow's history."""
    return [event.WhichOneof("attributes").removesuffix("_event_attributes") for event in history.events]
