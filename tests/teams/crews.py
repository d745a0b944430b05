"""Agents for the tests to kill: `python -m tests.teams.crews NAME FOLDER URL` streams the run "r"."""

import asyncio
import sys
from pathlib import Path

from treadle import MCP, Agent, Budget, Context, Limits, Memory, Price, load_model, tool

PRICE = Price(2.5, 10)
TASK = "Settle order 7."


def marks(folder):
    """What the tools did, in order."""
    path = Path(folder, "marks")
    return path.read_text().splitlines() if path.exists() else []


def _mark(folder, text):
    with Path(folder, "marks").open("a") as file:
        file.write(f"{text}\n")


def _model(url):
    return load_model("openai-chat:m", base_url=url, api_key="key", price=PRICE, max_tokens=500)


def counters(folder, url):
    def count(number: int, context: Context) -> str:
        _mark(folder, f"{context.task} {number}")
        return f"Counted {number}."

    counter = Agent(_model(url), tools=[count], name="counter", limits=Limits(steps=10_000))
    return Agent(_model(url), tools=[counter], limits=Limits(usd=0.25), journal=Path(folder, "runs.db"))


def desk(folder, url):
    def order(number: int) -> str:
        _mark(folder, "order")
        return f"Order {number} is a kettle, for $30."

    @tool(approval=True)
    def refund(dollars: int) -> str:
        _mark(folder, "refund")
        return f"Refunded ${dollars}."

    return Agent(
        _model(url),
        planner=True,
        tools=[
            Agent(_model(url), tools=[order], name="archivist"),
            Agent(_model(url), tools=[refund], name="cashier"),
            MCP([sys.executable, str(Path(__file__).parents[1] / "tools/mcp_server.py")]),
        ],
        memory=Memory(Path(folder, "memory.db"), embedder=None),
        limits=Limits(usd=0.5, budget=Budget(usd=1)),
        journal=Path(folder, "runs.db"),
    )


async def main(name, folder, url):
    async with globals()[name](folder, url).stream(TASK, id="r") as stream:
        async for event in stream:
            print(event.to_json(), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
