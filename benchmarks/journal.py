"""What the journal costs: CPU and bytes for each step, time to resume, time to list, and idle leases.

    python benchmarks/journal.py [--runs 100000] [--journal postgresql://...]

The model is a function in this process, so a step's CPU is the loop's and the journal's, on all threads.
A journal that is named must be one that can be filled with made-up runs.
"""

import argparse
import asyncio
import itertools
import random
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path

import msgspec

from treadle import Agent, Budget, Journal, Limits, Provider, Reply, ToolCall, Usage
from treadle.core.events import Ended, Started
from treadle.core.messages import User
from treadle.journals.batches import Batch
from treadle.ports import RunStatus


def lookup(key: str, page: int) -> str:
    """Look up one page of a record."""
    return f"Record {key}, page {page}: " + "a line of some thirty letters " * 6


class Model(Provider):
    context_window = 10**9  # So that no time goes into compaction.

    def __init__(self, steps):
        self.pages = iter(range(steps))

    async def reply(self, request, emit=None):
        usage = Usage(input_tokens=100 * len(request.messages), output_tokens=20)
        if (page := next(self.pages, None)) is None:
            return Reply("Done.", usage=usage)
        call = ToolCall(f"call_{uuid.uuid4().hex[:24]}", "lookup", {"key": "a-record-key", "page": page})
        return Reply(tool_calls=[call], usage=usage)


def agent(steps, journal, budget=None):
    return Agent(Model(steps), tools=[lookup], journal=journal, limits=Limits(steps=steps + 2, budget=budget))


async def timed(work):
    """Its result, and milliseconds of CPU and on the clock."""
    cpu, clock = time.process_time(), time.perf_counter()
    return await work, 1000 * (time.process_time() - cpu), 1000 * (time.perf_counter() - clock)


async def quickest(work, times=5):
    return min([(await timed(work()))[2] for _ in range(times)])


async def one_run(steps, location):
    _, bare, _ = await timed(agent(steps, None).run("Look it all up."))
    run, cpu, clock = await timed(agent(steps, str(location)).run("Look it all up."))
    assert run.status == "done" and run.usage.steps == steps + 1, run
    print(f"{steps} steps: {cpu / steps:.2f} ms of CPU a step ({bare / steps:.2f} with no journal)", end="")
    print(f", {clock / steps:.2f} ms on the clock", end="")
    if isinstance(location, Path):
        size = location.stat().st_size
        print(
            f"; {size:,} bytes, {size / len(msgspec.json.encode(run.messages)):.2f} times the conversation",
            end="",
        )
    resume = await quickest(lambda: agent(0, str(location)).resume(run.id, say="And now?"))
    print(f"; resumed and answered in {resume:.0f} ms")


async def under_a_budget(steps, location):
    for name, stored in {"in memory": {}, "stored": {"journal": location, "key": uuid.uuid4().hex}}.items():
        run = agent(steps, str(location), Budget(tokens=10**12, **stored)).run("Look it all up.")
        _, cpu, clock = await timed(run)
        print(f"A budget {name}: {cpu / steps:.2f} ms of CPU a step, {clock / steps:.2f} ms on the clock")


class SlowModel(Model):
    async def reply(self, request, emit=None):
        await asyncio.sleep(random.uniform(2, 8))
        return await super().reply(request, emit)


async def crowd_under_a_budget(runs, location):
    async with Journal(location) as journal:
        for name, stored in {
            "in memory": {},
            "stored": {"journal": journal, "key": uuid.uuid4().hex},
        }.items():
            limits = Limits(budget=Budget(tokens=10**12, **stored))
            agents = [
                Agent(SlowModel(2), tools=[lookup], journal=journal, limits=limits) for _ in range(runs)
            ]
            ended, cpu, _ = await timed(asyncio.gather(*(each.run("Look it all up.") for each in agents)))
            steps = sum(run.usage.steps for run in ended)
            print(
                f"{runs:,} live runs with a slow model, a budget {name}: {cpu / steps:.2f} ms of CPU a step"
            )


USERS = itertools.cycle(range(1000))


def made_up(status):
    meta = {"user": str(next(USERS)), "shop": "main"}
    events = [Started(User("Look it all up."), "agent", {}, meta=meta, seq=1), Ended(status, seq=2)]
    return events, RunStatus(status, None, Usage(steps=1))


async def begin(journal, status):
    lease = await journal.claim(uuid.uuid4().hex, create=True, on_cancel=print)
    await lease.append(*made_up(status), durable=False)
    return lease


def fill(statuses, tables):
    for status in statuses:
        tables.append(uuid.uuid4().hex, Batch(*made_up(status)))


async def many_runs(count, location):
    async with Journal(location) as journal:
        leases = await asyncio.gather(*(begin(journal, "done") for _ in range(min(count, 2000))))
        _, cpu, clock = await timed(asyncio.sleep(10))
        print(f"{len(leases):,} idle leases: {cpu / clock:.1%} of a core")
        await asyncio.gather(*(lease.release() for lease in leases))
        for made in range(len(leases), count, 500):
            statuses = ["paused"] + ["done"] * (min(500, count - made) - 1)
            await journal._storage.run(partial(fill, statuses), "write")
    for name, work in {
        "the newest 50": lambda: journal.runs(limit=50),
        "the paused ones (1 in 500)": lambda: journal.runs("paused"),
        "one user's (1 in 1,000)": lambda: journal.runs(meta={"user": "42"}),
        "that user's in a shop that all runs name": lambda: journal.runs(meta={"shop": "main", "user": "42"}),
        "the newest 50 of that shop": lambda: journal.runs(meta={"shop": "main"}, limit=50),
        "one by its prefix": lambda: journal.find(leases[0].id[:12]),
    }.items():
        print(f"{count:,} runs, {name}: {await quickest(work, 20):.0f} ms, connecting included")
    print(f"{count:,} runs, all: {(await timed(journal.runs()))[2]:.0f} ms, connecting included")
    purged, _, clock = await timed(journal.purge(meta={"user": "42"}))
    size = f" from {location.stat().st_size / 1e6:.0f} MB" if isinstance(location, Path) else ""
    print(f"Purging one user's {purged} runs{size}: {clock:.0f} ms")


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--journal", help="by default, new SQLite files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        await agent(10, options.journal or Path(folder, "warm.db")).run("Warm up.")
        for steps in (200, 2000):
            await one_run(steps, options.journal or Path(folder, f"{steps}.db"))
        await under_a_budget(200, options.journal or Path(folder, "budget.db"))
        await crowd_under_a_budget(1000, options.journal or Path(folder, "crowd.db"))
        if options.runs:
            await many_runs(options.runs, options.journal or Path(folder, "many.db"))


if __name__ == "__main__":
    asyncio.run(main())
