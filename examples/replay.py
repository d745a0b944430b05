"""A recorded run becomes a regression test, which catches a change to a tool."""

import asyncio
import tempfile
from pathlib import Path

from treadle import Agent, Journal
from treadle.testing import ReplayMismatch, Script, call, replay


def shop(tax: float, journal: Journal | None = None) -> Agent[str]:
    def total(dollars: float) -> float:
        """A price with tax."""
        return round(dollars * (1 + tax), 2)

    # A script stands in for the model that production would use. A replay never asks it.
    return Agent(Script([call("total", dollars=50), "It comes to $60."]), tools=[total], journal=journal)


async def record(folder: Path) -> Path:
    async with Journal(folder / "runs.db") as journal:
        run = await shop(0.20, journal).run("What does the $50 kettle cost with tax?")
        await journal.export(run.id, folder / "kettle.jsonl")  # Or: treadle export ID -o FILE
    return folder / "kettle.jsonl"


with tempfile.TemporaryDirectory() as folder:
    recording = asyncio.run(record(Path(folder)))
    print("The same agent:", replay(shop(0.20), recording, tools="real").output)
    try:
        replay(shop(0.02), recording, tools="real")
    except ReplayMismatch as mismatch:
        print("With a slip in the tax:", mismatch)
