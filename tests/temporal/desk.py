"""What the workers of the command-line tests import."""

import asyncio
import os
from pathlib import Path

from tests.temporal.kit import by_step, echo
from treadle import Agent, Context, Price, tool
from treadle.testing import call


@tool(approval=True)
def refund(order: int, context: Context) -> str:
    return f"refunded {order} for {context.deps} by {os.getpid()}"


async def await_file(path: str) -> str:
    while not Path(path).exists():
        await asyncio.sleep(0.05)
    return f"found by {os.getpid()}"


def first(request):
    task = echo(request)
    return call("refund", order=7) if task == "refund" else call("await_file", path=task)


def deps(run):
    return run.id


agent = Agent(by_step(first, echo, price=Price(1, 1)), tools=[refund, await_file], name="desk")
