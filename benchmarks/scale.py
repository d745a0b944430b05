"""Whether the cost of a run stays flat: with 10,000 live at once, and among 100,000 that are stored.

    python benchmarks/scale.py [live] [stored] [--journal postgresql://...]

The model is a function in this process. A journal that is named is filled with made-up runs.
"""

import argparse
import asyncio
import multiprocessing
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from journal import agent, fill

from treadle import Agent, Budget, Journal, Limits, Price, Provider, Reply, ToolCall, Usage, collector

STEPS = 3


class Model(Provider):
    price, max_tokens = Price(input=1, output=4), 1_000

    async def reply(self, request, emit=None):
        await asyncio.sleep(0.01)
        usage, step = Usage(input_tokens=200, output_tokens=20), len(request.messages) // 2
        calls = [ToolCall(f"call_{step}", "wait", {})] if step < STEPS else []
        return Reply("" if calls else "Done.", calls, usage)


async def at_once(runs, usd_each):
    """Seconds of CPU. With ample money, no run leaves its first call until all have reached theirs."""
    arrived, everyone = 0, asyncio.Event()

    async def wait() -> str:
        nonlocal arrived
        if (arrived := arrived + 1) == runs or usd_each < 1:
            everyone.set()
        await everyone.wait()
        return f"Call {arrived}."

    budget = Budget(usd=runs * usd_each)
    crowd = Agent(Model(), tools=[wait], limits=Limits(budget=budget))
    start = time.process_time()
    ended = await asyncio.gather(*(crowd.run("Wait.") for _ in range(runs)))
    cpu = time.process_time() - start
    assert all(run.status == "done" for run in ended) and budget.spent.usd <= budget.usd
    return cpu, psutil.Process().memory_info().rss / 1e6


def alone(runs, usd_each, many_runs):
    collector.MANY_RUNS = many_runs
    asyncio.run(at_once(20, usd_each))
    return asyncio.run(at_once(runs, usd_each))


def live():
    # A run costs $0.0011, and reserves four times that. So with the lower amount, runs have to queue.
    usual = collector.MANY_RUNS
    cases = {"Ample money": (1, usual), "Tight money": (0.0015, usual), "Collector left alone": (1, 10**9)}
    for name, case in cases.items():
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            few = sorted(pool.apply(alone, (1_000, *case))[0] for _ in range(3))[1]
            many, megabytes = pool.apply(alone, (10_000, *case))
        print(f"{name}: {few:.2f} s of CPU for 1,000 runs, {many:.1f} s for 10,000", end="")
        print(f", or {many / few:.1f} times, in {megabytes:.0f} MB", flush=True)


async def follow(journal, id):
    return [event async for event in journal.follow(id)]


async def stored(location):
    async with Journal(location) as journal:
        run, count = await agent(10, journal).run("Look it all up.", meta={"user": "ours"}), 0
        for total in (10_000, 100_000):
            while count < total:
                await journal._storage.run(partial(fill, ["done"] * 500), "write")
                count += 500
            print(f"Among {total:,} runs, the quickest of 100 in ms:", end="")
            for name, work in {
                "listing 50": partial(journal.runs, limit=50),
                "listing by meta": partial(journal.runs, meta={"user": "ours"}),
                "opening": partial(journal.get, run.id),
                "following": partial(follow, journal, run.id),
            }.items():
                times = []
                for _ in range(100):
                    start = time.perf_counter()
                    assert await work()
                    times.append(time.perf_counter() - start)
                print(f"  {name} {1000 * min(times):.2f}", end="")
            print(flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["live", "stored"])
    parser.add_argument("--journal", help="by default, a new SQLite file")
    given = parser.parse_args()
    if "live" in given.parts:
        live()
    if "stored" in given.parts:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(stored(given.journal or Path(folder, "runs.db")))


if __name__ == "__main__":
    main()
